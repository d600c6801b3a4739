"""Runs torch code on fake tensors, and keeps it as pure ATen ops and their side effects."""
