"""Where every public function goes. A graph holds the call as one op, which TorchScript and
`torch.export` can save, and which comes back to `calls` when it is run or traced further.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling, is_exporting

from idxc.errors import ArgumentError
from idxc.jit import torch_op  # noqa: F401 (its op is what a saved graph may call)
from idxc.scatter import calls
from idxc.scatter.lengths import length_for
from idxc.torch_private import is_transformed

_LIBRARY = torch.library.Library("idxc", "FRAGMENT")
_LIBRARY.define(
    "by_index(str name, str formula, Tensor src, Tensor index, int? dim, Tensor? out,"
    " SymInt? length, float option) -> Tensor[]"
)
_LIBRARY.define(
    "by_offsets(str name, str formula, Tensor src, Tensor indptr, Tensor? out,"
    " SymInt? length, float option) -> Tensor[]"
)
_LIBRARY.impl("by_index", calls.by_index, "CompositeImplicitAutograd")
_LIBRARY.impl("by_offsets", calls.by_offsets, "CompositeImplicitAutograd")


def _is_captured() -> bool:
    if is_dynamo_compiling():
        return not is_transformed()
    return bool(is_exporting() or torch.jit.is_tracing())


def _length(given: Any, is_needed: bool, index: Tensor, are_offsets: bool) -> Any:
    """As a node of its own, so that the op after it can fuse with its neighbours."""
    if not is_dynamo_compiling():
        return given
    if given is not None:
        return int(given)  # It may be a tensor, as `index.max() + 1` is.
    return length_for(index, are_offsets) if is_needed else None


def _delivered(results: list[Tensor], out: Tensor | None) -> list[Tensor]:
    if out is not None:
        results[0] = out.copy_(results[0])
    return results


def by_index(
    name: str,
    formula: str,
    src: Tensor,
    index: Tensor,
    dim: int | None,
    out: Tensor | None,
    length: int | None,
    option: float = 0.0,
) -> list[Tensor]:
    if not torch.jit.is_scripting():
        if not _is_captured():
            made = calls.by_index(name, formula, src, index, dim, out, length, option)
            return _delivered(made, out)
        length = _length(length, out is None and formula != "gather", index, False)
    made = torch.ops.idxc.by_index(name, formula, src, index, dim, out, length, option)
    return _delivered(made, out)


def by_offsets(
    name: str, formula: str, src: Tensor, indptr: Tensor, out: Tensor | None, option: float = 0.0
) -> list[Tensor]:
    length: int | None = None
    if not torch.jit.is_scripting():
        if not _is_captured():
            return _delivered(calls.by_offsets(name, formula, src, indptr, out, None, option), out)
        length = _length(None, out is None and formula == "gather", indptr, True)
    made = torch.ops.idxc.by_offsets(name, formula, src, indptr, out, length, option)
    return _delivered(made, out)


def formula_of(name: str, reduce: str, has_product: bool) -> str:
    """The formula that `reduce=` asks for."""
    choices = ["sum", "add", "mul", "mean", "min", "max"]
    if not has_product:
        choices.remove("mul")
    if reduce not in choices:
        raise ArgumentError(
            f"{name}: reduce is '{reduce}', but must be one of {', '.join(choices)}"
        )
    return "sum" if reduce == "add" else reduce
