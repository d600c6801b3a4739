"""The fake tensors that stand for a call's real ones while it is traced."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo.source import ConstantSource
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from idxc.errors import UnsupportedError
from idxc.frontend.captures import Captures, Place
from idxc.frontend.recorder import Recorder, Value
from idxc.frontend.signature import memory_order, repeated_axes
from idxc.frontend.symbols import dtype_for

# Given a tensor's key, the tensor, and whether it is an argument: the axes that are symbolic.
Policy = Callable[[str, torch.Tensor, bool], Sequence[int]]


@dataclass(eq=False)
class StandIn:
    real: torch.Tensor
    key: str  # says where the tensor was found, alike in every trace of one function
    sizes: list[Any]  # an int, or a symbol of its own
    order: tuple[int, ...]
    repeated: list[int]
    value: Value

    def __post_init__(self) -> None:
        self.node = self.value.node


def row_policy(earlier: Sequence[Mapping[str, tuple[int, ...]]], dynamic: bool) -> Policy:
    """Row counts are symbolic, and so is any size that differs from an earlier trace's."""

    def symbolic_axes(key: str, tensor: torch.Tensor, is_argument: bool) -> Sequence[int]:
        shape = tuple(tensor.shape)
        axes = set(range(len(shape))) if dynamic else {0}
        if shape and not tensor.is_floating_point():
            lengths = [
                size * (stride != 0) for size, stride in zip(shape, tensor.stride(), strict=True)
            ]
            longest = lengths.index(max(lengths))
            axes.add(longest)
            # The two rows of an edge list are not a count.
            axes -= {0} if longest and shape[0] == 2 and not dynamic else set()
        if not is_argument or isinstance(tensor, torch.nn.Parameter):
            axes = set()
        for shapes in earlier:
            if len(former := shapes.get(key, ())) == len(shape):
                axes |= {axis for axis, size in enumerate(shape) if former[axis] != size}
        return sorted(axes)

    return symbolic_axes


def static_policy(key: str, tensor: torch.Tensor, is_argument: bool) -> Sequence[int]:
    return ()


def _select_scalars(tensor: torch.Tensor, index: Any) -> tuple[torch.Tensor, Any]:
    """Applies the scalar tensors in `tensor[index]`, whose values torch would ask for."""

    def is_scalar(item: Any) -> bool:
        is_index = isinstance(item, FakeTensor) and item.dtype in (torch.int32, torch.int64)
        return is_index and item.dim() == 0

    def axes_taken(item: Any) -> int:
        if isinstance(item, torch.Tensor) and item.dtype in (torch.bool, torch.uint8):
            return item.dim()
        return not (item is None or item is ... or isinstance(item, bool))

    items = index if type(index) is tuple else (index,)
    if not any(map(is_scalar, items)):
        return tensor, index
    axis, elided = 0, tensor.dim() - sum(map(axes_taken, items))
    for item in items:
        if is_scalar(item):
            tensor = tensor.select(axis, item.item())
        else:
            axis += elided if item is ... else axes_taken(item)
    return tensor, tuple(item for item in items if not is_scalar(item)) or ...


class StandIns(TorchFunctionMode):
    """Replaces each real tensor that reaches torch, however the function got hold of it."""

    def __init__(self, captures: Captures, policy: Policy, max_runs: int, as_given: bool) -> None:
        super().__init__()
        self.shape_env = ShapeEnv(duck_shape=False)
        self.fake_mode = FakeTensorMode(shape_env=self.shape_env, allow_non_fake_inputs=True)
        self.recorder = Recorder(self.fake_of, max_runs)
        self.captures, self.policy, self.as_given = captures, policy, as_given
        self.reads_requires_grad = False
        self.all: list[StandIn] = []
        self.by_id: dict[int, StandIn] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__set__" and func.__self__.__name__ == "data":
            raise UnsupportedError("assigning to .data cannot be traced: use copy_()")
        if name in ("numpy", "__array__", "data_ptr"):
            raise UnsupportedError(f"{name}() reads a tensor's memory, which cannot be traced")
        if name == "__get__" and getattr(func.__self__, "__name__", "") == "requires_grad":
            self.reads_requires_grad = True
        if name == "backward":
            raise UnsupportedError("backward() cannot be traced: return torch.autograd.grad(...)")
        args, kwargs = tree_map_only(torch.Tensor, self.fake_of, (args, kwargs or {}))
        if name in ("__getitem__", "__setitem__"):
            args = (*_select_scalars(*args[:2]), *args[2:])
        return func(*args, **kwargs)

    def fake_of(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in self.by_id:
            return self.by_id[id(tensor)].value.fake
        # A transform inside the function wraps tensors, which are replaced when it unwraps them.
        is_wrapper = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        if isinstance(tensor, FakeTensor) or (
            is_wrapper and id(tensor) not in self.captures.tensors
        ):
            return tensor
        return self.add(tensor)

    def add(self, tensor: torch.Tensor, place: Place | None = None) -> torch.Tensor:
        """A new stand-in, even for a tensor that has one."""
        place = place or next(iter(self.captures.tensors.get(id(tensor), [])), None)
        key = re.sub(r"held\d+", "", place.path) if place else ""
        with (
            torch._C.DisableTorchFunction(),
            temporarily_clear_interpreter_stack(),
            _disable_current_modes(),
            torch.enable_grad(),
        ):
            if tensor.layout != torch.strided or tensor.is_nested:
                raise UnsupportedError("sparse and nested tensors are not supported")
            dtype_for(tensor.dtype)
            axes = self.policy(key, tensor, bool(place and place.is_argument))
            sizes = [
                self._symbol(size, axis) if axis in axes and size > 1 else size
                for axis, size in enumerate(tensor.shape)
            ]
            # Every element of a float tensor has a gradient of its own, whatever its strides.
            is_plain = tensor.is_floating_point() or self.as_given
            repeated, order = [] if is_plain else repeated_axes(tensor), memory_order(tensor)
            with self.fake_mode:
                fake = self._make(tensor, sizes, order)
        stand_in = StandIn(tensor, key, sizes, order, repeated, self.recorder.add_input(fake))
        self.all.append(stand_in)
        self.by_id.setdefault(id(tensor), stand_in)
        return fake

    def _symbol(self, size: int, axis: int) -> Any:
        source = ConstantSource(f"size_{len(self.all)}_{axis}")
        symbol = self.shape_env.create_symbol(size, source, DimDynamic.DYNAMIC)
        return self.shape_env.create_symintnode(symbol, hint=size, source=source)

    @staticmethod
    def _make(tensor: torch.Tensor, sizes: list[Any], order: Sequence[int]) -> torch.Tensor:
        """With gaps where the tensor has them, since they decide what is a view and what a copy."""
        strides: list[Any] = [0] * len(sizes)
        stride, dense = 1, 1
        for axis in reversed(order):
            size, real = tensor.shape[axis], tensor.stride(axis)
            if size > 1 and real == 0:
                continue
            strides[axis] = stride * 2 if size > 1 and real != dense else stride
            if size > 1:
                stride, dense = strides[axis] * sizes[axis], real * size
        fake = torch.empty_strided(sizes, strides, dtype=tensor.dtype, device=tensor.device)
        if not tensor.requires_grad or repeated_axes(tensor):
            return fake.requires_grad_(tensor.requires_grad)
        # This is no leaf, so it may be written to, as the real one may under no_grad.
        return fake.copy_(fake.new_empty(()).requires_grad_())
