"""Counts a frame's compilations for idxc, in Dynamo's place."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch

from idxc import torch_private as private
from idxc.torch_private.dynamo import any_size, failures, names
from idxc.torch_private.dynamo.frames import Frame

# idxc's limit stands in for torch's, unless the user has changed that.
TORCH_LIMIT, LIMIT = 8, 64


@contextmanager
def counting(frame: Frame) -> Iterator[Callable[..., Any]]:
    """Gives the backend to trace with. Dynamo's limit applies once idxc's count has reached it.

    That count leaves out other backends, and starts anew for each choice of sizes that are 0 or 1.
    """
    history, backend = frame.history, frame.given["compiler_fn"]
    limit = LIMIT if names.limit == TORCH_LIMIT else names.limit
    is_spent = max([len(history.failures), *history.compilations.values()]) >= limit
    settings = {"recompile_limit": limit if is_spent else sys.maxsize}
    if not is_spent:
        settings["accumulated_recompile_limit"] = sys.maxsize
    small = frozenset[tuple[Any, int, int]]()

    @wraps(backend)
    def noting(graph: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal small
        small = frozenset(_small_sizes())
        history.small_axes.update((source, axis) for source, axis, _ in small)
        if getattr(getattr(graph, "compile_subgraph_reason", None), "graph_break", False):
            if any_size.is_trying_any_size() and not history.has_broken:
                raise any_size.CompileApart  # It broke at a test of a size that it left open.
            history.has_broken = True
        return backend(graph, *args, **kwargs)

    vars(noting)["_torchdynamo_orig_backend"] = backend
    with private.dynamo_config.patch(settings):
        is_over, _ = names.exceeds_limit(frame.given["cache_size"], frame.given["compile_id"])
        if is_over and not frame.given["one_graph"]:
            message = "{} has used up its compilations, so torch runs the calls that fit none"
            failures.warn_of(frame.code, f"{message}: see torch._dynamo.config.recompile_limit")
        yield noting
    history.compilations[small] += 1


def _small_sizes() -> Iterator[tuple[Any, int, int]]:
    """Of the tensors that the trace has read, even those that its graph does not take."""
    for tracked in private.TracingContext.get().fake_mode.shape_env.tracked_fakes or ():
        sizes = tracked.fake.shape if isinstance(tracked.fake, torch.Tensor) else ()
        for axis, size in enumerate(sizes):
            if (known := size if isinstance(size, int) else size.node.hint) in (0, 1):
                yield tracked.source, axis, known
