"""The table of rules, and what a rule is told about the call that it imports."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypeVar

import torch

from idxc.dialects.builder import Builder
from idxc.dialects.dtypes import DType
from idxc.dialects.sizes import Dim, Shape
from idxc.errors import ArgumentError
from idxc.frontend.rules.symbols import Symbols
from idxc.frontend.rules.terms import Operand, Term
from idxc.torch_private import OpOverload

Function = TypeVar("Function", bound=Callable[..., Any])


class OpClass(Enum):
    INDEXING = "indexing"
    BATCHED_GEMM = "batched GEMM"
    VIEW = "view"
    ELEMENTWISE = "elementwise"
    REDUCTION = "reduction"
    CREATION = "creation"
    OTHER = "other"


@dataclass(frozen=True)
class Call:
    builder: Builder
    symbols: Symbols
    fakes: Sequence[Any]  # the arguments as torch saw them
    shapes: Sequence[Shape]  # of the results
    dtypes: Sequence[DType]
    origin: str
    has_sparse_gradient: bool = False
    in_batch_norm: bool = False  # so it is one step of an op

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    @property
    def dtype(self) -> DType:
        return self.dtypes[0]

    def full(
        self, value: Operand, shape: Sequence[Dim] | None = None, dtype: DType | None = None
    ) -> Term:
        """A constant, by default of the result's shape and type."""
        shape = self.shape if shape is None else shape
        return Term.full(self.builder, value, shape, dtype or self.dtype)

    def iota(self, shape: Sequence[Dim], axis: int) -> Term:
        return Term.iota(self.builder, shape, axis)


@dataclass(frozen=True)
class Rule:
    """`emit(call, *arguments)` takes every argument of the op's schema, by position.

    Its results are cast and broadcast to torch's. Without `emit`, torch's decomposition is used.
    """

    kind: OpClass
    emit: Callable[..., Term | Sequence[Term]] | None
    reads_first: bool = True  # false where the first argument only lends its shape and type


class _Rules(dict[Any, Rule]):
    """Another library's ops are known by name, since it may define them at any time."""

    def __init__(self) -> None:
        self.by_name: dict[str, Rule] = {}

    def __missing__(self, op: OpOverload) -> Rule:
        return self.by_name[op.name()]

    def __contains__(self, op: object) -> bool:
        return super().__contains__(op) or (
            isinstance(op, OpOverload) and op.name() in self.by_name
        )


RULES = _Rules()


def overloads(names: str) -> Iterator[OpOverload]:
    """Reads "gather add.Tensor prims::add", and skips what this version of torch lacks."""
    for name in names.split():
        namespace, _, name = name.rpartition("::")
        packet, _, overload = name.partition(".")
        found = getattr(getattr(torch.ops, namespace or "aten"), packet, None)
        if found is not None and (overload or "default") in found.overloads():
            yield getattr(found, overload or "default")


def rule(names: str, kind: OpClass, reads_first: bool = True) -> Callable[[Function], Function]:
    def register(emit: Function) -> Function:
        RULES.update(dict.fromkeys(overloads(names), Rule(kind, emit, reads_first)))
        return emit

    return register


def axis_of(dim: int, rank: int) -> int:
    """Torch's `dim`, which may be negative, and which treats a scalar as a vector."""
    rank = max(rank, 1)
    check(-rank <= dim < rank, f"dimension {dim} is out of range for a tensor of rank {rank}")
    return dim % rank


def check(holds: object, complaint: str) -> None:
    """For mistakes that eager rejects, and that torch lets through while it traces."""
    if not holds:
        raise ArgumentError(complaint)
