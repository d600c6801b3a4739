"""From torch.fx graphs to the idx dialect."""
