"""Runs the body of a checkpoint so that its writes in place are eager's, in both passes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import checkpoint

from idxc import torch_private as private
from idxc.frontend.split.nodes import example_of
from idxc.torch_private.dynamo import CHECKPOINT_ARGUMENTS


def save_something() -> None:
    """A node's target."""
    torch.ones((), device="cpu", requires_grad=True).exp()


def _requires_grad(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def mark_last_save(body: Graph) -> None:
    """The backward pass runs a body again, but only until it has saved all that it did before.

    A stretch saves first and writes afterwards, so it would never reach writes that eager does.
    """

    def is_tracked(node: Node) -> bool:
        values = private.tree_leaves(example_of(node)) if node.op.startswith("call") else []
        return any(map(_requires_grad, values))

    last = next(filter(is_tracked, reversed(body.nodes)), None)
    if last is not None and last.next.target is not save_something:
        with body.inserting_after(last):
            body.call_function(save_something)


def checkpointed(node: Node, body: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo passes a body all that it reads, and torch forbids changes to what is passed.

    So what the program did not pass, such as a buffer, reaches the body as in eager: by a closure.
    """
    examples = [example_of(v) if isinstance(v, Node) else v for v in node.args[1:]]
    arguments = node.meta.get(CHECKPOINT_ARGUMENTS, examples)
    # There Dynamo may have dropped the one argument that needs a gradient, if it is not read.
    passes_tracked = node.kwargs.get("use_reentrant") and any(map(_requires_grad, arguments))
    held = [
        all(example is not given for given in arguments)
        and not (passes_tracked and _requires_grad(example))
        for example in examples
    ]

    def call(*operands: Any, **options: Any) -> Any:
        kept = {k: operand for k, operand in enumerate(operands) if held[k]}

        def run(*passed: Any) -> Any:
            rest = iter(passed)
            return body(*(kept[k] if k in kept else next(rest) for k in range(len(held))))

        passed = (operand for k, operand in enumerate(operands) if k not in kept)
        return checkpoint(run, *passed, **{"use_reentrant": False, **options})

    return call
