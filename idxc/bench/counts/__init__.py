"""Counts what a training step does on a GPU, with no GPU: `python -m idxc.bench.counts`.

It replaces Inductor's code generator and idxc's GPU runtime for the rest of the process.
"""
