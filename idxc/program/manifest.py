"""A `Program` as JSON, and back. Reading checks every value against the records' annotations.

The records of `artifact.py` are the schema, so a field that is added there needs nothing here.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from idxc.dialects.dtypes import DTYPES, DType
from idxc.dialects.sizes import Size, names_in, parse_size
from idxc.errors import ArtifactError, UnsupportedError
from idxc.program.artifact import (
    Allocate,
    Argsort,
    BindSize,
    Function,
    Gradient,
    Jvp,
    Launch,
    MakePlans,
    Member,
    PlanSlot,
    Program,
    Reshape,
    SegmentIds,
    TensorSlot,
    View,
    stride_of,
)
from idxc.targets import find_target

_TAG = "is"
_KERNEL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,199}")
_SUFFIXES = (".c", ".hip", ".py")


def encode(value: Any) -> Any:
    if isinstance(value, DType | Size):
        return str(value)
    if dataclasses.is_dataclass(value):
        record: Any = type(value)
        fields = {key: encode(getattr(value, f.name)) for key, f in _fields(record).items()}
        return {_TAG: record.__name__, **fields}
    return [encode(item) for item in value] if isinstance(value, tuple) else value


def decode_program(data: Any) -> Program:
    """Raises ArtifactError, with the path to the value at fault."""
    program: Program = _decode(data, Program, "program")
    _check_program(program)
    return program


_hints: Callable[[Any], dict[str, Any]] = cache(get_type_hints)


@cache
def _fields(record: Any) -> dict[str, dataclasses.Field[Any]]:
    """By their keys in the JSON, which a saved format fixes."""
    stored = (field for field in dataclasses.fields(record) if field.metadata.get("stored", True))
    return {field.metadata.get("key", field.name): field for field in stored}


def _looks_like(data: Any, kind: Any) -> bool:
    """Whether `data` is meant as a `kind`. This looks at its top level only."""
    origin = get_origin(kind) or kind
    if origin is Literal:
        return any(type(data) is type(choice) and data == choice for choice in get_args(kind))
    if origin in (Size, DType):
        return type(data) is str
    if dataclasses.is_dataclass(origin):
        return type(data) is dict and data.get(_TAG) == kind.__name__
    if origin is int:
        return type(data) is int and abs(data) < 1 << 63
    return origin is Any or type(data) is (list if origin is tuple else origin)


def _decode(data: Any, kind: Any, path: str) -> Any:
    choices = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
    kind = next((choice for choice in choices if _looks_like(data, choice)), None)
    if kind is None:
        wanted = " or ".join("null" if c is NoneType else c.__name__ for c in choices)
        raise ArtifactError(f"{path} must be {wanted}")
    if kind is Size:
        try:
            return _parse_size(data)
        except ValueError as error:
            raise ArtifactError(f"{path}: {error}") from None
    if kind is DType:
        _require(data in DTYPES, f"{path} must be one of {', '.join(DTYPES)}")
        return DTYPES[data]
    if get_origin(kind) is tuple:
        items = get_args(kind)
        items = items[:1] * len(data) if items[-1] is Ellipsis else items
        _require(len(items) == len(data), f"{path} must hold {len(items)} values")
        return tuple(_decode(data[k], item, f"{path}[{k}]") for k, item in enumerate(items))
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints, fields = _hints(kind), _fields(kind)
        fields = {k: f for k, f in fields.items() if k in data or not f.metadata.get("optional")}
        for key in (data.keys() - {_TAG}) ^ fields.keys():
            fault = "lacks the field" if key in fields else "has the unknown field"
            raise ArtifactError(f"{path} {fault} {key[:60]!r}")
        values = {f.name: _decode(data[k], hints[f.name], f"{path}.{k}") for k, f in fields.items()}
        return kind(**values)
    return data


_parse_size = lru_cache(maxsize=4096)(parse_size)


def _require(holds: object, complaint: str) -> None:
    if not holds:
        raise ArtifactError(complaint)


def _parts(value: Any) -> Iterator[Any]:
    """`value` and everything inside it."""
    yield value
    if isinstance(value, tuple):
        for item in value:
            yield from _parts(item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, Size | DType):
        for name in _hints(type(value)):
            yield from _parts(getattr(value, name))


def _check_program(program: Program) -> None:
    try:
        find_target(program.target, program.architecture)
    except UnsupportedError as error:
        raise ArtifactError(str(error)) from None
    for kernel in program.kernels:
        is_plain = _KERNEL_NAME.fullmatch(kernel.name) and kernel.suffix in _SUFFIXES
        _require(is_plain, f"{(kernel.name + kernel.suffix)[:80]!r} cannot be a kernel's name")
    kernels = {kernel.name for kernel in program.kernels}
    functions = {function.name: function for function in program.functions}
    _require(0 < len(functions) == len(program.functions), "its functions are missing or repeated")
    for function in program.functions:
        _check_function(function, kernels)
    check_derivatives(program)


def check_derivatives(program: Program) -> None:
    """The functions that stand as derivatives fit those that they are derived from."""
    functions = {function.name: function for function in program.functions}
    links: list[Gradient | Jvp] = [*program.gradients, *program.jvps]
    for link in links:
        for name in (part for part in _parts(link) if isinstance(part, str)):
            _require(name in functions, f"a derivative names the missing function {name[:80]!r}")
        primal = functions[link.function]
        for positions, slots in ((link.inputs, primal.arguments), (link.outputs, primal.results)):
            fits = all(0 <= k < len(slots) and isinstance(slots[k], TensorSlot) for k in positions)
            _require(fits, f"a derivative of {primal.name!r} is of a tensor that it does not have")
    for gradient in program.gradients:
        forward = functions[gradient.forward]
        count = len(forward.arguments) + len(forward.results)
        fits = all(0 <= position < count for position in gradient.saved)
        _require(fits, f"the gradient of {gradient.function!r} saves a value that does not exist")
        primal, backward = functions[gradient.function], functions[gradient.backward]
        fits = len(backward.arguments) == len(gradient.saved) + len(gradient.outputs)
        fits &= len(backward.results) == len(gradient.inputs)
        fits &= len(forward.results) >= len(primal.results)
        _require(fits, f"the gradient of {primal.name!r} has the wrong arguments or results")
    for jvp in program.jvps:
        primal, derived = functions[jvp.function], functions[jvp.name]
        fits = len(derived.arguments) == len(primal.arguments) + len(jvp.inputs)
        fits &= len(derived.results) == len(primal.results) + len(jvp.outputs)
        _require(fits, f"the JVP of {primal.name!r} has the wrong arguments or results")


def _check_function(function: Function, kernels: set[str]) -> None:
    """Every buffer, plan, size and kernel is defined before it is used."""
    buffers: set[int] = set()
    plans: set[int | None] = {None}
    sizes: set[str | None] = set()

    def define(slot: object) -> None:
        if isinstance(slot, TensorSlot):
            _require(slot.buffer >= 0, "a buffer's number is negative")
            buffers.add(slot.buffer)
            sizes.update(stride_of(slot.buffer, axis).name for axis in range(len(slot.shape)))
        elif isinstance(slot, PlanSlot):
            plans.add(slot.plan)

    def use(value: object) -> None:
        missing = f"function {function.name[:80]!r} uses an undefined"
        for part in _parts(value):
            if isinstance(part, View | TensorSlot):
                _require(part.buffer in buffers, f"{missing} buffer, {part.buffer}")
            if isinstance(part, View):
                _require(
                    len(part.shape) == len(part.strides), "a view needs a stride for each axis"
                )
            elif isinstance(part, Member | PlanSlot):
                _require(part.plan in plans, f"{missing} plan, {part.plan}")
            elif isinstance(part, Launch):
                _require(part.kernel in kernels, f"{missing} kernel, {part.kernel[:80]!r}")
                _require(part.members, "a launch has no arguments")
            elif isinstance(part, Size):
                _require(sizes.issuperset(names_in(part)), f"{missing} size, in {part}")

    for slot in function.arguments:
        define(slot)
        sizes.update(part.name for part in _parts(slot) if isinstance(part, Size))
    use(function.arguments)
    for step in function.steps:
        if isinstance(step, Allocate) and step.spare is not None:
            _require(step.spare in buffers, f"buffer {step.spare} is reused before it is made")
        if isinstance(step, Allocate | Reshape | SegmentIds | Argsort):
            define(step.tensor)
        elif isinstance(step, BindSize) and not step.is_known:
            sizes.add(step.size.name)
        elif isinstance(step, MakePlans):
            plans.update(request.plan for request in step.requests)
        use(step)
    use(function.results)
