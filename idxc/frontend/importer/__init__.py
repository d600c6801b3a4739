"""Writes recorded ATen ops as a function of the idx dialect."""
