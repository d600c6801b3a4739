"""The CPU target at run time."""
