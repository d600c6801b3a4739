"""Optimisers for large tables, which update only the rows that a batch has touched."""

from idxc.optim.clipping import clip_grad_norm_
from idxc.optim.optimizers import SGD, Adagrad, AdamW, RowwiseAdagrad, SparseAdam

__all__ = ["SGD", "Adagrad", "AdamW", "RowwiseAdagrad", "SparseAdam", "clip_grad_norm_"]
