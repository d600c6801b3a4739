"""Functions that are written directly in the dialect."""
