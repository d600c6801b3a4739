"""Compiles a rule into kernels that update rows where they lie. Alike tables share a launch."""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from xdsl.ir import SSAValue

from idxc.autodiff.functions import dims_of, size_type
from idxc.dialects.builder import Builder, build_function
from idxc.dialects.dtypes import F64, I32, I64
from idxc.dialects.sizes import Size, product
from idxc.dialects.types import dtype_of, shape_of, tensor_type
from idxc.frontend.rules.terms import Term
from idxc.jit.compiled import load_function, lower_tensors, target_for
from idxc.jit.put_rows import load_row_writer, squeezed
from idxc.optim.rounding import rounded, uniform
from idxc.passes.group import MAX_MEMBERS
from idxc.runtime.autograd import Run
from idxc.runtime.dtypes import dtype_for
from idxc.runtime.gpu.devices import is_capturing
from idxc.targets import Target

T = TypeVar("T")
_Row = tuple[torch.dtype, tuple[int, ...]]  # a tensor's type, and the shape of its rows


@dataclass(frozen=True)
class Rule:
    formula: Callable[..., list[Term]]
    keywords: tuple[tuple[str, bool], ...] = ()


@dataclass
class Update:
    rule: Rule
    tables: list[Tensor]  # the weights, and then their states
    ids: Tensor  # distinct, and in range
    gradient: Tensor
    numbers: list[float]
    key: int = 0  # of the rounding, in a half table
    first_row: int = 0  # of a shard, in the whole table


def _batches(items: list[T]) -> Iterator[list[T]]:
    """Of a power of two each, so that few kernels serve whichever tables have gradients."""
    while items:
        count = min(1 << len(items).bit_length() - 1, MAX_MEMBERS)
        yield items[:count]
        items = items[count:]


def apply_updates(updates: Sequence[Update], target: str | None) -> None:
    alike: dict[Any, list[tuple[Update, list[Tensor]]]] = defaultdict(list)
    for update in updates:
        tensors = [squeezed(tensor) for tensor in (*update.tables, update.gradient)]
        rows = tuple([(tensor.dtype, tuple(tensor.shape[1:])) for tensor in tensors])
        alike[update.rule, rows, len(update.numbers), update.ids.device].append((update, tensors))
    for (rule, rows, count, device), members in alike.items():
        for batch in _batches(members):
            run = _updater(rule, rows, count, len(batch), target_for(device, target))
            numbers = _table([[*u.numbers, u.key, u.first_row] for u, _ in batch], device)
            run(numbers, *[t for update, tensors in batch for t in (update.ids, *tensors)])
    increment_version([table for update in updates for table in update.tables])


def _table(rows: list[list[float]], device: torch.device) -> Tensor:
    """The driver takes its own copy of memory that is not pinned, so no GPU is waited for.

    A CUDA graph would keep only the address, so there torch is left to refuse.
    """
    numbers = torch.frombuffer(array("d", chain(*rows)), dtype=torch.float64).view(len(rows), -1)
    return numbers.to(device, non_blocking=not is_capturing(device))


@cache
def _updater(rule: Rule, rows: tuple[_Row, ...], numbers: int, members: int, target: Target) -> Run:
    *tables, gradient = [(dtype_for(dtype), row) for dtype, row in rows]
    types, places = [tensor_type([members, numbers + 2], F64)], []
    for k in range(members):
        height, touched, ids = Size.named(f"height{k}"), Size.named(f"touched{k}"), len(types)
        places += [(ids + 1 + n, ids) for n in range(len(tables))]
        types.append(tensor_type([touched], I64))
        types += [tensor_type([height, *row], dtype) for dtype, row in tables]
        types.append(tensor_type([touched, *gradient[1]], gradient[0]))

    def body(b: Builder, given: SSAValue, *arguments: SSAValue) -> list[SSAValue]:
        each, results = len(rows) + 1, []
        for k in range(members):
            own = [Term.of(b, given).at(0, k).at(0, n) for n in range(numbers + 2)]
            results += _new_rows(b, rule, own, *arguments[k * each : (k + 1) * each])
        return results

    return load_row_writer(build_function("update", types, body), places, target)


def _new_rows(
    b: Builder, rule: Rule, numbers: list[Term], ids: SSAValue, *tensors: SSAValue
) -> list[SSAValue]:
    *tables, gradient = tensors
    *scalars, key, first_row = numbers
    dtype, (touched, *row) = dtype_of(tables[0]), shape_of(gradient)
    old, *states = (Term.of(b, b.gather(table, [ids], 0)).widened() for table in tables)
    operands = [Term.of(b, gradient), *states, *scalars]
    new, *states = rule.formula(
        old, *(x.to(dtype.computed) for x in operands), **dict(rule.keywords)
    )
    if dtype.is_half:
        rows = (Term.of(b, ids) + first_row.to(I64)).reshape([touched, *[1] * len(row)])
        columns = Term.iota(b, [product(row)], 0).reshape(row)
        new = rounded(new, dtype, uniform(key, rows, columns))
    return [term.dense() for term in (new, *states)]


def are_coalesced(
    indices: Sequence[Tensor], heights: Sequence[int], target: str | None
) -> list[bool]:
    """Whether each vector of ids increases, and lies within its table. A GPU is waited for."""
    by_device, found = defaultdict(list), dict[int, bool]()
    for number, index in enumerate(indices):
        by_device[index.device].append(number)
    for device, numbers in by_device.items():
        for batch in _batches(numbers):
            run = _checker(len(batch), target_for(device, target))
            [faults] = run(*[value for k in batch for value in (indices[k], heights[k])])
            found.update(zip(batch, [not fault for fault in faults.tolist()], strict=True))
    return [found[number] for number in range(len(indices))]


@cache
def _checker(members: int, target: Target) -> Run:
    def faults(b: Builder, ids: SSAValue, height: SSAValue) -> SSAValue:
        place = b.iota(shape_of(ids), 0)
        before = b.gather(ids, [b.apply("maximum", b.apply("sub", place, 1), 0)], 0)
        before = b.apply("select", b.apply("eq", place, 0), -1, before)
        is_beyond = b.apply("ge", ids, dims_of(height.type)[0])
        is_bad = b.apply("or", b.apply("le", ids, before), is_beyond)
        return b.reshape(b.reduce("max", b.cast(is_bad, I32), [0]), [1])

    def body(b: Builder, *arguments: SSAValue) -> list[SSAValue]:
        pairs = zip(arguments[::2], arguments[1::2], strict=True)
        return [b.concat([b.apply("maximum", faults(b, *pair), 0) for pair in pairs], 0)]

    types = [
        kind
        for k in range(members)
        for kind in (tensor_type([Size.named(f"ids{k}")], I64), size_type(f"height{k}"))
    ]
    return load_function(lower_tensors(build_function("check", types, body), target)[0], target)
