"""What the tests of the torch.compile backend share."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

ATEN_INDEXING = {
    f"aten::{name}"
    for name in (
        *("index", "index_select", "gather", "take", "embedding", "_embedding_bag"),
        *("index_add", "index_add_", "index_copy", "index_reduce", "index_put", "index_put_"),
        *("_index_put_impl_", "scatter", "scatter_", "scatter_add", "scatter_add_"),
        *("scatter_reduce", "scatter_reduce_", "segment_reduce", "embedding_dense_backward"),
        *("_embedding_bag_backward", "bmm", "baddbmm"),
    )
}


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()
    torch.manual_seed(0)


def compiled(fn, *, fullgraph=True, dynamic=None, **options):
    options = {"rest": "eager", "strict": True, **options}
    return torch.compile(fn, backend="idxc", fullgraph=fullgraph, dynamic=dynamic, options=options)


def parameter(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def smoothed(x):
    """A convolution along the last axis. A graph that has one leaves its dense work to Inductor."""
    rows = x.reshape(-1, 1, x.shape[-1])
    return torch.conv1d(rows, x.new_full((1, 1, 3), 0.5), padding=1).reshape(x.shape)


def step(fn, *args):
    """The outputs, and the gradients for cotangents that depend only on the outputs' shapes."""
    outputs = tree_leaves(fn(*args))
    live = [output for output in outputs if output.requires_grad]
    generator = torch.Generator().manual_seed(1)
    cotangents = [torch.randn(o.shape, generator=generator).to(o.dtype) for o in live]
    sources = [t for t in tree_leaves(args) if isinstance(t, torch.Tensor) and t.requires_grad]
    gradients = (
        torch.autograd.grad(live, sources, cotangents, materialize_grads=True) if live else ()
    )
    return [*outputs, *gradients]


def widened(args):
    def widen(tensor):
        copy = tensor.detach().to(torch.float64 if tensor.is_floating_point() else None, copy=True)
        return copy.requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, widen, args)


def check(ours, fn, *args, tolerance=1e-4):
    wanted = step(fn, *widened(args))
    found = step(ours, *args)
    torch.testing.assert_close(found, wanted, check_dtype=False, atol=tolerance, rtol=tolerance)
    return found


def profiled(call):
    with torch.profiler.profile(record_shapes=True, profile_memory=True) as profile:
        call()
    return profile.events()


def indexing_ops(call):
    """The ATen indexing ops that a call runs, less those that apply a boolean mask."""

    def is_masked(event):
        children = event.cpu_children
        return event.name == "aten::nonzero" or any(is_masked(child) for child in children)

    def outermost(event):
        return (
            event
            if event.cpu_parent is None or "aten::" not in event.cpu_parent.name
            else outermost(event.cpu_parent)
        )

    events = profiled(call)
    return sorted(
        {e.name for e in events if e.name in ATEN_INDEXING and not is_masked(outermost(e))}
    )


def saved_shapes(fn, *args):
    shapes = []

    def pack(tensor):
        shapes.append(tuple(tensor.shape))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        fn(*args)
    return shapes
