"""Finds the tensors and Python values that a call can reach, and how to reach them again.

The search follows arguments, closures, globals, attributes and containers. It keeps to the names
that the reachable code mentions, so a change to anything else never causes a new trace.
"""

from __future__ import annotations

import enum
import functools
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves

from idxc.errors import UnsupportedError
from idxc.frontend.locations import is_user_file

MAX_PLACES = 200_000
_VALUES = (int, float, complex, str, bytes, range, slice, np.generic, torch.device, frozenset)
_SINGLETONS = (bool, type(None), enum.Enum, torch.dtype, torch.layout, torch.memory_format)
_MODULE_STATE = ("training", "_modules", "_parameters", "_buffers")
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_ENTRY_POINTS = {"forward", "__call__", "__getattr__", "__getitem__", "__iter__", "__len__"}


@dataclass(eq=False)
class Place:
    """Where a value lies: `access` is Python source with `{}` for the parent's value."""

    value: Any
    parent: Place | None
    access: str
    is_argument: bool = False
    test: str | None = None  # source with `{}` for this value, which must stay true
    twin: Place | None = None  # an earlier place that must hold the same object
    names_seen: set[str] = field(default_factory=set)

    @property
    def path(self) -> str:
        return self.access.replace("{}", self.parent.path, 1) if self.parent else self.access


class Captures:
    """Every place that is reachable from a function and its arguments, parents first."""

    def __init__(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.scope: dict[str, Any] = {"np": np}
        self.places: list[Place] = []
        self.tensors: dict[int, list[Place]] = {}
        self.globals: list[dict[str, Any]] = []  # of the user's functions
        self._containers: dict[int, Any] = {}
        self._names = set(_ENTRY_POINTS)
        self._first: dict[int, Place] = {}
        self._codes: set[tuple[types.CodeType, int]] = set()
        self._objects: list[Place] = []
        self._queue: deque[Place] = deque()
        for value, source in ((args, "args"), (kwargs, "kwargs")):
            self._queue.append(Place(value, None, source, is_argument=True))
        self._queue.append(Place(fn, None, self.hold(fn)))
        known = 0
        while self._queue or known != len(self._names):
            while self._queue:
                self._visit(self._queue.popleft())
            known = len(self._names)
            for place in self._objects:
                self._visit_attributes(place)

    def hold(self, value: Any) -> str:
        """A name by which generated source can use the value."""
        name = f"held{len(self.scope)}"
        self.scope[name] = value
        return name

    def _add(self, parent: Place | None, value: Any, access: str) -> None:
        is_argument = bool(parent and parent.is_argument and not callable(parent.value))
        self._queue.append(Place(value, parent, access, is_argument))

    def _visit(self, place: Place) -> None:
        value = place.value
        self.places.append(place)
        if len(self.places) > MAX_PLACES:
            raise UnsupportedError(f"the function can reach more than {MAX_PLACES} Python values")
        if isinstance(value, torch.Tensor):
            self.tensors.setdefault(id(value), []).append(place)
        elif isinstance(value, _SINGLETONS):
            place.test = f"{{}} is {self.hold(value)}"
        elif isinstance(value, (*_VALUES, set)) or _is_plain_sequence(value):
            place.test = self._equality(value)
            self._containers[id(value)] = value
        elif isinstance(value, np.ndarray):
            place.test = (
                f"np.array_equal({{}}, {self.hold(value.copy())}, {value.dtype.kind == 'f'})"
            )
        elif id(value) in self._first and not isinstance(value, tuple):
            place.twin = self._first[id(value)]
        else:
            self._first[id(value)] = place
            self._visit_compound(place)

    def _equality(self, value: Any) -> str:
        kind = f"type({{}}) is {self.hold(type(value))}"
        if isinstance(value, float | np.floating) and value != value:
            return f"{kind} and {{}} != {{}}"
        if isinstance(value, list | tuple) and value:  # 1 == 1.0, but they promote differently
            kind += f" and [*map(type, {{}})] == {self.hold([*map(type, value)])}"
        kept = value.copy() if isinstance(value, list | set) else value
        return f"{kind} and {{}} == {self.hold(kept)}"

    def _visit_compound(self, place: Place) -> None:
        value = place.value
        same_type = f"type({{}}) is {self.hold(type(value))}"
        if isinstance(value, list | tuple | dict):
            self._containers[id(value)] = value
            keys = list(value) if isinstance(value, dict) else range(len(value))
            place.test = f"{same_type} and len({{}}) == {len(value)}"
            if isinstance(value, dict) and len(value) > 1:
                place.test = f"{same_type} and [*{{}}] == {self.hold(keys)}"
            for key in keys:
                is_literal = type(key) is int or (type(key) is str and key.isidentifier())
                self._add(place, value[key], f"{{}}[{repr(key) if is_literal else self.hold(key)}]")
        elif isinstance(value, types.FunctionType):
            place.test = f"{{}}.__code__ is {self.hold(value.__code__)}"
            self._visit_function(place)
        elif isinstance(value, types.MethodType | functools.partial):
            place.test = same_type
            is_method = isinstance(value, types.MethodType)
            for name in ("__func__", "__self__") if is_method else ("func", "args", "keywords"):
                self._add(place, getattr(value, name), f"{{}}.{name}")
        elif isinstance(value, types.ModuleType | type):
            place.test = f"{{}} is {self.hold(value)}"
            if not _is_library(value):
                self._objects.append(place)
        elif type(value).__module__.startswith("idxc.") and hasattr(value, "__wrapped__"):
            self._add(place, value.__wrapped__, "{}.__wrapped__")  # A compiled function is inlined.
        elif _is_opaque(value):
            place.test = f"{{}} == {self.hold(value)}"
        else:
            place.test = same_type
            self._objects.append(place)

    def _visit_function(self, place: Place) -> None:
        function = place.value
        for number, cell in enumerate(function.__closure__ or ()):
            if _contents(cell) is not _EMPTY:
                self._containers[id(cell)] = cell
                self._add(place, cell.cell_contents, f"{{}}.__closure__[{number}].cell_contents")
        if is_user_file(function.__code__.co_filename):
            for name in ("__defaults__", "__kwdefaults__"):
                if getattr(function, name):
                    self._add(place, getattr(function, name), f"{{}}.{name}")
        self._read_code(function)

    def _read_code(self, function: types.FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        if (code, id(scope)) in self._codes:
            return
        self._codes.add((code, id(scope)))
        names = set(_names_in(code))
        self._names |= names
        if is_user_file(code.co_filename):
            self._containers[id(scope)] = scope
            self.globals.append(scope)
            for name in sorted(names & scope.keys()):
                if not name.startswith("__") and not _is_library(scope[name]):
                    self._add(None, scope[name], f"{self.hold(scope)}[{name!r}]")

    def _visit_attributes(self, place: Place) -> None:
        value, wanted = place.value, self._names
        own = getattr(value, "__dict__", {})
        if isinstance(own, dict):
            self._containers[id(own)] = own
        if not place.names_seen:
            wanted = wanted | {name for name, item in own.items() if torch.is_tensor(item)}
            if isinstance(value, torch.nn.Module):
                wanted = wanted | {*_MODULE_HOOKS, *(n for n in _MODULE_STATE if own[n] != {})}
        ancestors = value.__mro__ if isinstance(value, type) else type(value).__mro__
        classes = [kind for kind in ancestors if kind not in (object, torch.nn.Module)]
        known = own.keys() | {name for kind in classes for name in vars(kind)}
        for name in sorted(wanted & known - place.names_seen):
            definitions = [vars(kind)[name] for kind in classes if name in vars(kind)]
            functions = [f for definition in definitions for f in _functions_in(definition)]
            for function in functions:
                self._visit_method(function)
            is_dunder = name.startswith("__") and name != "__wrapped__"
            if name in own and not functions and not is_dunder:
                self._add(place, own[name], f"{{}}.__dict__[{name!r}]")
            elif name in own and not isinstance(value, type) and name == "forward":
                self._add(place, own[name], "{}.forward")
            elif not functions and not is_dunder and name.isidentifier():
                is_slot = isinstance(definitions[0], types.MemberDescriptorType)
                if (is_slot or not hasattr(definitions[0], "__get__")) and hasattr(value, name):
                    self._add(place, getattr(value, name), f"{{}}.{name}")
        place.names_seen |= {"", *(wanted & known)}

    def _visit_method(self, function: Any) -> None:
        while isinstance(function, types.FunctionType):
            code = function.__code__
            is_new = (code, id(function.__globals__)) not in self._codes
            if is_new and set(code.co_freevars) - {"__class__"} and is_user_file(code.co_filename):
                self._add(None, function, self.hold(function))
            self._read_code(function)
            function = getattr(function, "__wrapped__", None)

    def snapshot(self) -> Callable[[Callable[[Any, Any], None]], None]:
        """A function that takes fake tensors out of whatever a trace has stored them in.

        It tells its argument of each old value and the new one that it drops.
        """
        saved = [
            (box, _contents(box) if isinstance(box, types.CellType) else box.copy())
            for box in self._containers.values()
            if isinstance(box, list | types.CellType)
            or type(box).__name__ in ("dict", "OrderedDict")
        ]

        def restore(report: Callable[[Any, Any], None]) -> None:
            for box, old in saved:
                if isinstance(box, types.CellType):
                    if _contents(box) is not old and _holds_fake(_contents(box)):
                        report(old, box.cell_contents)
                        box.cell_contents = old
                elif isinstance(box, list):
                    if _holds_fake(box):
                        for before, after in zip(old, box, strict=False):
                            report(before, after)
                        box[:] = old
                else:
                    for key, new in list(box.items()):
                        if new is not old.get(key) and _holds_fake(new):
                            report(old.get(key), new)
                            box.update({key: old[key]}) if key in old else box.pop(key)

        return restore


_EMPTY = object()


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _EMPTY


def _holds_fake(value: Any) -> bool:
    fakes = (FakeTensor, torch.SymInt, torch.SymFloat)
    return any(isinstance(leaf, fakes) for leaf in tree_leaves(value))


def _is_plain_sequence(value: Any) -> bool:
    return type(value) in (list, tuple, torch.Size) and all(
        type(item) in (int, float, str, bool) and item == item for item in value
    )


def _is_library(value: Any) -> bool:
    """Whether this is code that is installed, which is taken not to change."""
    if isinstance(value, types.FunctionType):
        return not is_user_file(value.__code__.co_filename) and not value.__closure__
    if isinstance(value, type):
        value = sys.modules.get(value.__module__)
        if value is None or value.__name__ == "__main__":
            return False
    if isinstance(value, types.ModuleType):
        return not is_user_file(vars(value).get("__file__") or "<frozen>")
    return isinstance(value, types.BuiltinFunctionType)


def _is_opaque(value: Any) -> bool:
    is_op = isinstance(value, torch._ops.OperatorBase | torch._ops.OpOverloadPacket)
    return is_op or not (hasattr(value, "__dict__") or hasattr(type(value), "__slots__"))


def _functions_in(definition: Any) -> list[types.FunctionType]:
    found = [definition, *(getattr(definition, n, None) for n in ("__func__", "fget", "func"))]
    return [function for function in found if isinstance(function, types.FunctionType)]


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for item in code.co_consts:
        if isinstance(item, types.CodeType):
            yield from _names_in(item)
        elif isinstance(item, str) and item.isidentifier():
            yield item
