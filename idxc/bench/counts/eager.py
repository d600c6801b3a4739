"""Counts the ATen ops that a step runs, on CPU tensors, as CUDA would run them."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch import Tensor

from idxc.bench.counts.aten import cost_of
from idxc.bench.counts.tally import TALLY, Seen
from idxc.report.cost import Cost
from idxc.report.waits import is_wait
from idxc.torch_private import OpOverload, TorchDispatchMode

# Inside a graph of Inductor's these stay ATen calls.
FALLBACKS = {"mm", "addmm", "bmm", "baddbmm", "sort", "topk", "histc", "nonzero"}
FALLBACKS |= {"_grouped_mm", "grouped_mm_fallback", "grouped_mm_fallback_backward"}
FALLBACKS |= {"_embedding_bag", "_embedding_bag_backward", "_embedding_bag_forward_only"}
FALLBACKS |= {f"_scaled_dot_product_flash_attention_for_cpu{end}" for end in ("", "_backward")}
FALLBACKS |= {"_local_scalar_dense"}
# The numbers that these files read, such as a count of steps, are on the host even with a GPU.
_ON_THE_HOST = ("optimizer.py", "optimizers.py", "attention.py")
_DISPATCHING = (__file__, "/_ops.py", "_dynamo", "_compile")


class Counter(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, OpOverload) or op.namespace == "idxc":  # which counts itself
            return op(*args, **kwargs)
        with TALLY.seeing(Seen.NONE):
            result = op(*args, **kwargs)
        name = op.overloadpacket.__name__
        if TALLY.seen is Seen.ALL or (TALLY.seen is Seen.FALLBACKS and name in FALLBACKS):
            TALLY.add(f"aten {name}", cost_of(op, args, kwargs, result))
            # A tensor that is made from Python's numbers is copied to the GPU.
            if name == "lift_fresh" or is_wait(op, args):
                _wait(name)
        return result


def _wait(reason: str) -> None:
    frames = traceback.walk_stack(sys._getframe())
    places = ((frame.f_code.co_filename, line) for frame, line in frames)
    file, line = next(p for p in places if not any(part in p[0] for part in _DISPATCHING))
    if reason != "_local_scalar_dense" or Path(file).name not in _ON_THE_HOST:
        TALLY.add(f"wait for {reason} at {Path(file).name}:{line}", Cost(waits=1))


@contextmanager
def counting_ops() -> Iterator[None]:
    real = Tensor.tolist

    def tolist(tensor: Tensor) -> Any:
        """On a CPU this reaches no dispatcher."""
        if TALLY.seen is Seen.ALL:
            _wait("tolist")
        return real(tensor)

    with patch.object(Tensor, "tolist", tolist), Counter():
        yield
