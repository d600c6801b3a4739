"""Chooses the regions of a recorded graph that idxc compiles."""
