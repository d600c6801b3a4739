"""Sees the indexing, sparse products and batched GEMMs that torch runs outside idxc's graphs."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from functools import wraps
from typing import Any, NoReturn

import torch

from idxc import torch_private as private
from idxc.errors import UnsupportedError
from idxc.frontend.importer.subgraph import classify
from idxc.frontend.locations import spell
from idxc.frontend.rules.registry import OpClass
from idxc.report.explanation import LeftOp
from idxc.torch_private import TorchDispatchMode

_OUTSIDE = "it runs outside any graph: at a graph break, or in a frame that Dynamo skipped"
_SPARSE = "it is a sparse product that idxc does not take, or it runs outside any graph"
_PRODUCTS = {"mm", "addmm", "mv", "addmv", "_sparse_addmm", "_sparse_mm_reduce_impl"}


def refuse(*left: LeftOp) -> NoReturn:
    lines = [f"  {op}" for op in left]
    raise UnsupportedError("\n".join(["strict is set, and these ops are left to torch:", *lines]))


class Watch(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(
        self, report: Callable[[LeftOp], None] = refuse, reason: str = _OUTSIDE, line: str = ""
    ) -> None:
        super().__init__()
        self.report, self.reason, self.line = report, reason, line

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or Dynamo would skip every frame

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # A gradient's ops are put down to the op that they are the gradient of.
        is_sparse = op.__name__.partition(".")[0] in _PRODUCTS and any(
            isinstance(arg, torch.Tensor) and arg.layout is not torch.strided for arg in args
        )
        is_watched = is_sparse or classify(op) in (OpClass.INDEXING, OpClass.BATCHED_GEMM)
        if is_watched and private.backward_pass_id() == -1 and not private.is_traced():
            stack = traceback.walk_stack(sys._getframe())
            frames = [(frame.f_code.co_filename, line) for frame, line in stack][::-1]
            if not any(file == "<idxc host code>" for file, _ in frames):
                reason = _SPARSE if is_sparse else self.reason
                self.report(LeftOp(str(op), reason, self.line or spell(frames)))
        return op(*args, **(kwargs or {}))


def unwatched(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def run(*arguments: Any) -> Any:
        if not isinstance(private.top_dispatch_mode(), Watch):
            return function(*arguments)
        with private.without_top_mode():
            return function(*arguments)

    return run
