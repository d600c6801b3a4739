"""Rewrites that a function's derivatives should follow, and which therefore come first."""
