"""Transforms of tensor-level functions: forward mode, reverse mode derived from it, and batching."""
