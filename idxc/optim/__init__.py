"""Optimisers for large tables, which update only the rows that a batch has touched."""

from idxc.optim.optimizers import SGD, Adagrad, RowwiseAdagrad, SparseAdam

__all__ = ["SGD", "Adagrad", "RowwiseAdagrad", "SparseAdam"]
