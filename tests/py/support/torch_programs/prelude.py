"""The names that a program starts with."""

# ruff: noqa: F401

import random
from collections import defaultdict
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import idxc
import idxc.scatter

WIDTH = 3  # of every tensor, so that programs share kernels


def seed(number):
    torch.default_generator.manual_seed(number)
    random.seed(number)


def rows(count):
    return torch.randn(count, WIDTH, dtype=torch.float64)


def leaf(count):
    return rows(count).requires_grad_()


def ids(bound, count):
    return torch.randint(max(bound, 1), (count,))


def picks(count, picked):
    return torch.randperm(count) < picked


def spoiled(tensor, value):
    copy = tensor.clone()
    copy[:1] = value
    return copy


def inference(tensor):
    with torch.inference_mode():
        return tensor.clone()


def typed_index(index):
    from torch_geometric import Index

    return Index(index)


def typed_graph(x):
    from torch_geometric.data import HeteroData

    return HeteroData(paper={"x": x})


def smoothed(x):
    """A graph that has a convolution leaves its dense work to Inductor."""
    return torch.conv1d(x[:, None], x.new_full((1, 1, 3), 0.5), padding=1)[:, 0]


def slope(value, source):
    """A gradient within the model, as a force field takes one. Autograd promises it no strides."""
    if not (torch.is_grad_enabled() and value.requires_grad and source.requires_grad):
        return source * value.sum()
    return torch.autograd.grad(value.sin().sum(), source, create_graph=True)[0].contiguous()


class Halved(torch.autograd.Function):
    """Its backward is not its derivative, so it shows whether that was used."""

    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a * b

    @staticmethod
    def backward(ctx, g):
        a, b = ctx.saved_tensors
        return g * b / 2, g * a


class Lookup(torch.autograd.Function):
    """It indexes in both directions, and saves only the index."""

    @staticmethod
    def forward(ctx, table, index):
        ctx.save_for_backward(index)
        ctx.height = table.shape[0]
        return table[index]

    @staticmethod
    def backward(ctx, g):
        return g.new_zeros(ctx.height, WIDTH).index_add(0, *ctx.saved_tensors, g * 3), None


def _losses(values):
    live = [value.to_dense() for value in values if value is not None and value.requires_grad]
    return [(value + 0.5).sin().sum() for value in live]


def backward(*values, **options):
    if losses := _losses(values):
        sum(losses).backward(**options)


def gradients(values, sources, **options):
    losses, sources = _losses(values), [source for source in sources if source.requires_grad]
    if not (losses and sources):
        return ()
    return torch.autograd.grad(sum(losses), sources, allow_unused=True, **options)


def hook(tensor, notes):
    """Adds a hook that notes what it is given, and changes it."""

    def note(gradient):
        notes.append(None if gradient is None else gradient.detach().clone())
        return None if gradient is None else gradient * 2

    _ = tensor.grad_fn  # or torch crashes on a view whose base has been written
    tensor.register_hook(note)


@contextmanager
def raising(notes):
    """Notes whether the block raises. idxc's errors have their own classes and words."""
    try:
        yield
    except (IndexError, RuntimeError, ValueError, idxc.IdxcError):
        notes.append("raised")
    else:
        notes.append("returned")
