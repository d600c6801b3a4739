"""A module as a callable on torch's tensors, which compiles on first use."""
