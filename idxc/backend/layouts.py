"""Chooses the layout of gradients, which autograd leaves free."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor
from torch.fx import GraphModule, Node

from idxc.backend.roles import value_of
from idxc.backend.strides import memory_order, same_sizes


def gradient_layouts(forward: GraphModule, backward: GraphModule) -> dict[Node, Tensor]:
    """Each gradient in the layout of its input, into which autograd would otherwise copy it."""
    gradients = backward.graph.output_node().args[0]
    assert isinstance(gradients, Sequence)
    inputs = forward.graph.find_nodes(op="placeholder")
    layouts = {}
    for source, gradient in zip(inputs, gradients, strict=False):
        if not isinstance(gradient, Node) or len(gradient.users) > 1:
            continue
        wanted, traced = value_of(source), value_of(gradient)
        if not all(isinstance(value, Tensor) for value in (wanted, traced)):
            continue
        if traced.is_sparse or wanted.is_sparse or not same_sizes(wanted.shape, traced.shape):
            continue
        new, old = memory_order(wanted), memory_order(traced)
        # A GEMM writes rows or columns equally fast, but not a result whose batch is innermost.
        if new and old and new != old and new[-1] in old[-2:]:
            layouts[gradient] = traced.new_empty_strided(traced.shape, wanted.stride())
    return layouts
