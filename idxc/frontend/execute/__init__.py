"""Runs a partitioned graph, as straight-line Python or through Inductor."""
