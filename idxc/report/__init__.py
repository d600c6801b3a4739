"""What `idxc.explain` says about a lowered module, as text and as a graph."""
