"""Transforms of tensor-level functions: forward mode, reverse mode and batching."""
