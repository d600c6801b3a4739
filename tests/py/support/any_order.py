"""Compares a compiled torch function with eager, to several orders."""

import torch
from torch.utils._pytree import tree_leaves


def floats(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def derivatives(function, arguments, orders):
    """Each order's loss also holds the results, so one backward pass serves several uses."""
    sources = [a for a in arguments if isinstance(a, torch.Tensor) and a.requires_grad]
    found = tree_leaves(function(*arguments))
    for order in reversed(range(orders)):
        loss = sum((t * 0.1).sin().sum() for t in found)
        found += torch.autograd.grad(loss, sources, create_graph=order > 0, materialize_grads=True)
    return found


def check_orders(compiled, function, arguments, orders=2):
    found, wanted = (derivatives(f, arguments, orders) for f in (compiled, function))
    torch.testing.assert_close(found, wanted)


def watch_rewrite(monkeypatch, module, name):
    """A list that says, for each region, whether this rewrite changed it."""
    found, rewrite = [], getattr(module, name)

    def watched(function, *rest):
        changed = rewrite(function, *rest)
        changed.verify()
        found.append(changed is not function)
        return changed

    monkeypatch.setattr(module, name, watched)
    return found
