"""Sees torch's Python functions while they are recorded, for what their ATen ops do not show."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from idxc.errors import UnsupportedError
from idxc.frontend.record.formulas import FORMULAS, is_faster_in_torch
from idxc.frontend.record.recorder import Recorder
from idxc.torch_private import FakeTensor, tree_map_only

_ON_MEMORY = {"numpy", "__array__", "data_ptr", "untyped_storage", "storage_offset", "__dlpack__"}
_ON_AUTOGRAD = {"backward", "register_hook", "register_post_accumulate_grad_hook", "retain_grad"}


class Calls(TorchFunctionMode):
    """`fake_of` replaces each real tensor that reaches torch, however the function came by it."""

    def __init__(self, recorder: Recorder, fake_of: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.recorder, self.fake_of = recorder, fake_of

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            field = getattr(func.__self__, "__name__", "")
            if field == "grad" or (name, field) == ("__set__", "data"):
                raise UnsupportedError(f"the use of .{field} cannot be recorded")
            name = f"{field}_" if name == "__set__" else name
        if name in _ON_MEMORY or name in _ON_AUTOGRAD:
            raise UnsupportedError(f"{name}() cannot be recorded")
        args, kwargs = tree_map_only(Tensor, self.fake_of, (args, kwargs or {}))
        if name in ("__getitem__", "__setitem__"):
            args = (*_select_scalars(*args[:2]), *args[2:])
        if func is torch.nn.functional.one_hot:
            return _one_hot(*args, **kwargs)
        if (
            func in FORMULAS
            and (result := _by_formula(self.recorder, func, args, kwargs)) is not None
        ):
            return result
        was_tracked = name == "requires_grad_" and args[0].requires_grad
        result = func(*args, **kwargs)
        if name == "requires_grad_" and args[0].requires_grad and not was_tracked:
            self.recorder.make_leaf(args[0])
        elif (
            kwargs.get("requires_grad") and isinstance(result, Tensor) and name != "requires_grad_"
        ):
            self.recorder.make_leaf(result)  # a factory's, such as `x.new_zeros`
        return result


def _by_formula(recorder: Recorder, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """Torch's own op goes first, for its errors."""
    formula = FORMULAS[func]
    try:
        given = inspect.signature(formula).bind(*args, **kwargs)
    except TypeError:  # such as with `out=`
        return None
    with recorder.unrecorded(), torch.no_grad():
        func(*args, **kwargs)
    is_left = not recorder.stands_alone and is_faster_in_torch(formula, given.args[0])
    return None if is_left else formula(*args, **kwargs)


def _one_hot(tensor: Tensor, num_classes: Any = -1) -> Tensor:
    """As torch does it on fake tensors, but with the gather that checks each class."""
    if tensor.dtype is torch.int64 and isinstance(num_classes, int) and num_classes == -1:
        num_classes = tensor.max().item() + 1
    if tensor.dtype is not torch.int64 or (isinstance(num_classes, int) and num_classes < 1):
        return torch.nn.functional.one_hot(tensor, num_classes)
    classes = torch.arange(num_classes, device=tensor.device)
    return (torch.embedding(classes[:, None], tensor) == classes).long()


def _select_scalars(tensor: torch.Tensor, index: Any) -> tuple[torch.Tensor, Any]:
    """Applies the scalar tensors in `tensor[index]`, whose values torch would ask for."""

    def is_scalar(item: Any) -> bool:
        is_index = isinstance(item, FakeTensor) and item.dtype in (torch.int32, torch.int64)
        return is_index and item.dim() == 0

    def axes_taken(item: Any) -> int:
        if isinstance(item, torch.Tensor) and item.dtype in (torch.bool, torch.uint8):
            return item.dim()
        return not (item is None or item is ... or isinstance(item, bool))

    def with_numbers(item: Any) -> Any:
        if not isinstance(item, slice):
            return item
        start, stop = (n.item() if is_scalar(n) else n for n in (item.start, item.stop))
        return slice(start, stop, item.step)

    items = tuple(map(with_numbers, index if type(index) is tuple else (index,)))
    if not any(map(is_scalar, items)):
        return tensor, items if type(index) is tuple else items[0]
    axis, elided = 0, tensor.dim() - sum(map(axes_taken, items))
    for item in items:
        if is_scalar(item):
            tensor = tensor.select(axis, item.item())
        else:
            axis += elided if item is ... else axes_taken(item)
    return tensor, tuple(item for item in items if not is_scalar(item)) or ...
