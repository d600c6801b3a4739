"""The length of a result that only its index knows."""

import torch
from torch import Tensor

from idxc import torch_private as private

# It gives an empty tensor with that many rows, which every backend can take a size from.
_LIBRARY = torch.library.Library("idxc", "FRAGMENT")
_LIBRARY.define(
    "measure(Tensor index, bool are_offsets) -> Tensor",
    tags=[torch.Tag.dynamic_output_shape, torch.Tag.cudagraph_unsafe],
)


def length_for(index: Tensor, are_offsets: bool) -> int:
    """The largest index plus one, or the last offset. In a graph it is a symbol."""
    if torch.compiler.is_dynamo_compiling() or private.is_traced():
        length: int = torch.ops.idxc.measure(index, are_offsets).shape[0]
        return length
    return _read(index, are_offsets)


def _read(index: Tensor, are_offsets: bool) -> int:
    if not index.numel():
        return 0
    return max(int(index[..., -1].max()) if are_offsets else int(index.max()) + 1, 0)


def _measure(index: Tensor, are_offsets: bool) -> Tensor:
    return index.new_empty(_read(index, are_offsets), 0)


def _fake(index: Tensor, _: bool) -> Tensor:
    return index.new_empty(torch.library.get_ctx().new_dynamic_size(), 0)


_LIBRARY.impl("measure", _measure, "CompositeExplicitAutograd")
torch.library.register_fake("idxc::measure", _fake, lib=_LIBRARY)
