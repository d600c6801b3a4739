"""Loads compiled programs and runs them on torch tensors. Never imports xDSL."""
