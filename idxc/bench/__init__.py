"""Benchmarks: `python -m idxc.bench` for the workloads, and `idxc bench` for a module."""
