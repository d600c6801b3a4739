"""The fake tensors and symbols that stand for a call's real values while its Python is recorded."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from idxc import torch_private as private
from idxc.errors import UnsupportedError
from idxc.frontend.record.effects import is_plain, new_fake, parts_of, rebuilder
from idxc.frontend.record.recorder import Recorder
from idxc.frontend.strides import memory_order
from idxc.torch_private import FakeTensor, FakeTensorMode

# Given where a tensor was found, the tensor, and whether it is an argument: its symbolic axes.
Policy = Callable[[str, Tensor, bool], Sequence[int]]


@dataclass(eq=False)
class StandIn:
    real: Tensor
    fake: Tensor
    node: Node
    key: str  # says where the tensor was found, alike in every recording of one function
    sizes: list[Any]  # an int, or a symbol of its own


def row_policy(earlier: Sequence[Mapping[str, Any]]) -> Policy:
    """Row counts are symbolic, and so is any size that differs from an earlier recording's."""

    def symbolic_axes(key: str, tensor: Tensor, is_argument: bool) -> Sequence[int]:
        shape = tuple(tensor.shape)
        axes = {0} if shape else set()
        if shape and not tensor.is_floating_point():
            lengths = [
                size * (stride != 0) for size, stride in zip(shape, tensor.stride(), strict=True)
            ]
            longest = lengths.index(max(lengths))
            axes.add(longest)
            # The two rows of an edge list are not a count.
            axes -= {0} if longest and shape[0] == 2 else set()
        if not is_argument or isinstance(tensor, torch.nn.Parameter):
            axes = set()
        for shapes in earlier:
            if len(former := shapes.get(key, ())) == len(shape):
                axes |= {axis for axis, size in enumerate(shape) if former[axis] != size}
        return sorted(axes)

    return symbolic_axes


def static_policy(key: str, tensor: Tensor, is_argument: bool) -> Sequence[int]:
    return ()


class StandIns:
    def __init__(
        self, policy: Policy, max_runs: int, recorder: Callable[..., Recorder] = Recorder
    ) -> None:
        self.shape_env = ShapeEnv(duck_shape=False)
        self.fake_mode = FakeTensorMode(shape_env=self.shape_env, allow_non_fake_inputs=True)
        self.recorder = recorder(self.fake_of, max_runs)
        self.policy = policy
        self.all: list[StandIn] = []
        self.keys: dict[int, str] = {}  # of the tensors that are known to be within reach
        self.fakes: dict[int, tuple[Tensor, Tensor]] = {}  # each with its real one, kept alive

    def fake_of(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self.fakes:
            return self.fakes[id(tensor)][0]
        with private.without_overrides():
            parts = parts_of(tensor) or {"": tensor}
        # A transform inside the function wraps tensors, which are replaced when it unwraps them.
        is_wrapper = private.is_wrapper(tensor) and id(tensor) not in self.keys
        if is_wrapper or any(isinstance(part, FakeTensor) for part in parts.values()):
            return tensor
        return self.add(tensor, self.keys.get(id(tensor), ""), is_argument=False)

    def add(self, tensor: Tensor, key: str, is_argument: bool) -> Tensor:
        """A new stand-in, even for a tensor that has one."""
        with private.without_overrides(), private.without_transforms(), private.without_modes():
            if parts := parts_of(tensor):
                fakes = {n: self.add(part, f"{key}.{n}", is_argument) for n, part in parts.items()}
                like = next((fakes[n] for n in parts if parts[n].shape == tensor.shape), tensor)
                fake = rebuilder(tensor)(fakes, like.shape, like.stride())
            elif is_plain(tensor) and type(tensor) in (Tensor, torch.nn.Parameter):
                axes = self.policy(key, tensor, is_argument)
                sizes = [
                    self._size(size) if axis in axes and size > 1 else size
                    for axis, size in enumerate(tensor.shape)
                ]
                with self.fake_mode:
                    fake = new_fake(tensor, sizes, _strides(tensor, sizes))
                self.all.append(StandIn(tensor, fake, self.recorder.add_input(fake), key, sizes))
            else:
                kind = type(tensor).__name__ if tensor.layout is torch.strided else "sparse tensor"
                raise UnsupportedError(f"a {kind} cannot be recorded")
        self.fakes.setdefault(id(tensor), (fake, tensor))
        return fake

    def _source(self) -> Any:
        return private.ConstantSource(f"symbol_{len(self.shape_env.var_to_range)}")

    def _size(self, size: int) -> Any:
        symbol = self.shape_env.create_symbol(size, source := self._source(), DimDynamic.DYNAMIC)
        return self.shape_env.create_symintnode(symbol, hint=size, source=source)

    def number(self, value: float) -> Any:
        """A symbol that may have any sign."""
        env, source = self.shape_env, self._source()
        symbol = env.create_unspecified_symbol(value, source, DimDynamic.DYNAMIC)
        if isinstance(value, int):
            return env.create_symintnode(symbol, hint=value, source=source)
        return env.create_symfloatnode(symbol, hint=value, source=source)


def _strides(tensor: Tensor, sizes: list[Any]) -> list[Any]:
    """With gaps where the tensor has them, since they decide what is a view and what a copy."""
    strides: list[Any] = [0] * len(sizes)
    stride, dense = 1, 1
    for axis in reversed(memory_order(tensor)):
        size, real = tensor.shape[axis], tensor.stride(axis)
        if size > 1 and real == 0:
            continue
        strides[axis] = stride * 2 if size > 1 and real != dense else stride
        if size > 1:
            stride, dense = strides[axis] * sizes[axis], real * size
    return strides
