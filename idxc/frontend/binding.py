"""Writes the Python that runs around each call of a trace: its guards, and its results."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_flatten, tree_unflatten

from idxc.errors import UnsupportedError
from idxc.frontend.captures import Captures, Place
from idxc.frontend.recorder import constant
from idxc.frontend.signature import define, permuted_source
from idxc.frontend.sparse import Lookups, wants_gradient
from idxc.frontend.standins import StandIn, StandIns
from idxc.frontend.symbols import SYMBOLIC, python_source

_is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]
_RESHAPES = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)


def autocast_state() -> tuple[Any, ...]:
    return tuple(
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        for kind in ("cpu", "cuda")
    )


def expression(value: Any) -> str:
    """A size or a guard, in terms of the variables that `bind` gives to symbols."""
    return python_source(value.node.expr if isinstance(value, SYMBOLIC) else value, str)


class Binder:
    """The source of `bind(args, kwargs)`."""

    def __init__(self, captures: Captures, stand_ins: StandIns, device: torch.device) -> None:
        self.captures, self.hold = captures, captures.hold
        self.lines: list[str] = []
        self.steps: list[str] = []  # what runs once the guards have passed
        self.variables: dict[Place, str] = {}
        self.tensors: dict[StandIn, str] = {}
        for place in captures.places:
            if place.twin:
                self._test(f"{self._read(place)} is {self._read(place.twin)}")
            elif place.test and not _is_held(place):
                self._test(place.test.replace("{}", self._read(place)))
        for stand_in in stand_ins.all:
            if id(stand_in.real) in stand_ins.recorder.constants:
                self.tensors[stand_in] = self.hold(stand_in.real.to(device))
            else:
                self._bind_tensor(stand_in)
        # Whether a write gives its target a history depends on these flags too.
        has_float_write = any(
            s.value.has_history and s.real.is_floating_point() for s in stand_ins.all
        )
        for stand_in, name in self.tensors.items():
            if (
                stand_ins.reads_requires_grad or has_float_write
            ) and stand_in.real.is_floating_point():
                self._test(f"{name}.requires_grad is {stand_in.real.requires_grad}")
        for stand_in in stand_ins.all:
            for size in stand_in.sizes:
                if isinstance(size, torch.SymInt) and size.node.expr != size.node._expr:
                    self._test(f"{size.node._expr} == {expression(size)}")
        for guard in dict.fromkeys(guard.expr for guard in stand_ins.shape_env.guards):
            self._test(expression(guard))
        if torch._C._is_any_autocast_enabled():
            self._test(f"{self.hold(autocast_state)}() == {self.hold(autocast_state())}")
        else:
            self._test(f"not {self.hold(torch._C._is_any_autocast_enabled)}()")
        self._test(
            f"{self.hold(torch.get_default_dtype)}() is {self.hold(torch.get_default_dtype())}"
        )

    def _test(self, condition: str) -> None:
        self.lines.append(f"if not ({condition}): return None")

    def _read(self, place: Place) -> str:
        if place not in self.variables:
            source = place.access
            if place.parent:
                source = source.replace("{}", self._read(place.parent), 1)
            self.variables[place] = source if source.isidentifier() else f"v{len(self.variables)}"
            if not source.isidentifier():
                self.lines.append(f"{self.variables[place]} = {source}")
        return self.variables[place]

    def _bind_tensor(self, stand_in: StandIn) -> None:
        real = stand_in.real
        # A tensor that the search did not find is held: its elements are still read afresh.
        name, *others = [*map(self._read, self.captures.tensors.get(id(real), []))] or [
            self.hold(real)
        ]
        self.tensors[stand_in] = name
        tests = [
            f"{name}.dtype is {self.hold(real.dtype)}",
            f"{name}.is_cpu" if real.is_cpu else f"{name}.device == {self.hold(real.device)}",
            f"{name}.layout is {self.hold(torch.strided)}",
            *(f"{other} is {name}" for other in others),
        ]
        if all(isinstance(size, int) for size in stand_in.sizes):
            tests.append(f"{name}.shape == {tuple(stand_in.sizes)}")
        else:
            targets = []
            for axis, size in enumerate(stand_in.sizes):
                targets.append(f"d{axis}" if isinstance(size, int) else str(size.node._expr))
                tests.append(
                    f"d{axis} == {size}" if isinstance(size, int) else f"{targets[-1]} > 1"
                )
            self.lines.append(f"{', '.join(targets)}, = {name}.shape")
        tests += [f"{name}.stride({axis}) == 0" for axis in stand_in.repeated]
        if not real.is_contiguous():
            tests.append(f"not {name}.is_contiguous()")
        elif stand_in.value.is_written:
            tests.append(f"{name}.is_contiguous()")
        self._test(" and ".join(tests))

    def _call(self, target: Any, node: Node, tensor: Callable[[Node], str]) -> str:
        def source(argument: Any) -> str:
            if isinstance(argument, Node):
                return tensor(argument)
            if isinstance(argument, list | tuple):
                return f"[{', '.join(map(source, argument))}]"
            return expression(argument) if isinstance(argument, SYMBOLIC) else self.hold(argument)

        arguments = [*map(source, node.args), *(f"{k}={source(v)}" for k, v in node.kwargs.items())]
        return f"{self.hold(target)}({', '.join(arguments)})"

    def draw(self, node: Node) -> str:
        """A call of a random op, with an empty tensor for any that lends it a shape."""

        def empty(lender: Node) -> str:
            fake = lender.meta["val"]
            kind = f"dtype={self.hold(fake.dtype)}, device={self.hold(fake.device)}"
            return f"torch.empty([{', '.join(map(expression, fake.shape))}], {kind})"

        return self._call(node.target, node, empty)

    def look_up(self, lookups: Lookups) -> list[str]:
        """Has torch run the lookups, and gives the variables that hold their rows."""
        names = {stand_in.node: name for stand_in, name in self.tensors.items()}
        for table in sorted(lookups.tables):
            real = next(stand_in.real for stand_in in self.tensors if stand_in.node is table)
            self._test(f"{self.hold(wants_gradient)}({names[table]}) is {wants_gradient(real)}")
        for node in sorted(lookups.steps - names.keys()):
            names[node] = f"step{len(names)}"
            if node.target is constant:
                source = self.hold(node.meta["real"])
            else:
                # The guards do not fix every stride, so what was a view may need a copy.
                target = torch.reshape if node.target in _RESHAPES else node.target
                source = self._call(target, node, names.__getitem__)
            self.steps.append(f"{names[node]} = {source}")
        return [names[node] for node in lookups.rows]

    def function(
        self, orders: dict[StandIn, Sequence[int]], extras: Sequence[str]
    ) -> Callable[..., Any]:
        arguments = [permuted_source(self.tensors[s], order) for s, order in orders.items()]
        written = [self.tensors[s] for s in orders if s.value.is_written]
        others = [self.tensors[s] for s in orders if not s.value.is_written]
        lines = [
            "def bind(args, kwargs):",
            "    try:",
            *(f"        {line}" for line in self.lines),
            "    except (AttributeError, LookupError, TypeError, ValueError, ZeroDivisionError):",
            "        return None",
        ]
        if written and len(orders) > 1:
            lines.append(
                f"    {self.hold(check_apart)}({len(written)}, {', '.join(written + others)})"
            )
        lines += [f"    {step}" for step in self.steps]
        lines.append(f"    return ({''.join(f'{a}, ' for a in [*arguments, *extras])})")
        return define("\n".join(lines), "bind", self.captures.scope)


def _is_held(place: Place) -> bool:
    return place.parent is None and place.access.startswith("held") and place.access.isidentifier()


def check_apart(written: int, *tensors: torch.Tensor) -> None:
    """A trace takes its tensors to be separate, so a write to one would not show in another."""
    for number, target in enumerate(tensors[:written]):
        for other in tensors[number + 1 :]:
            if _is_alias(target, other) and _overlap(target, other):
                raise UnsupportedError(
                    "the function writes to a tensor that shares memory with another of its"
                    " tensors: pass a clone of one"
                )


def _overlap(*pair: torch.Tensor) -> bool:
    spans = [
        (
            start := t.storage_offset(),
            start + sum((n - 1) * s for n, s in zip(t.shape, t.stride(), strict=True)),
        )
        for t in pair
    ]
    return all(t.numel() for t in pair) and max(s[0] for s in spans) <= min(s[1] for s in spans)


def rebuild_source(result: Any, leaf: Callable[[Any], str], hold: Callable[[Any], str]) -> str:
    """Python that builds `result` again, with `leaf` giving each tensor and symbolic number."""

    def source(item: Any) -> str:
        if isinstance(item, (torch.Tensor, *SYMBOLIC)):
            return leaf(item)
        if type(item) in (list, tuple, torch.Size):
            items = "".join(f"{source(part)}, " for part in item)
            return f"{hold(type(item))}([{items}])" if type(item) is not list else f"[{items}]"
        if type(item) is dict:
            return "{" + "".join(f"{hold(k)}: {source(v)}, " for k, v in item.items()) + "}"
        leaves, spec = tree_flatten(item)
        if not spec.is_leaf():
            return f"{hold(tree_unflatten)}({source(leaves)}, {hold(spec)})"
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            fields = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
            return f"{hold(_dataclass)}({hold(type(item))}, {source(fields)})"
        if _holds_traced_tensor(item):
            raise UnsupportedError(
                f"the function returns tensors inside a {type(item).__name__}: use a tuple, list,"
                " dict or dataclass, or register the class with torch.utils._pytree"
            )
        return hold(item)

    return source(result)


def _dataclass(kind: Any, fields: dict[str, Any]) -> Any:
    made = object.__new__(kind)
    for name, value in fields.items():
        object.__setattr__(made, name, value)
    return made


def _holds_traced_tensor(item: Any, depth: int = 4) -> bool:
    if isinstance(item, torch.Tensor):
        return isinstance(item, torch._subclasses.FakeTensor)
    parts = tree_flatten(dict(getattr(item, "__dict__", {})))[0] if depth else []
    return any(_holds_traced_tensor(part, depth - 1) for part in parts)
