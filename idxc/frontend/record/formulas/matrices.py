"""Determinants, inverses and solutions of matrices up to 4 x 4, element by element.

Rows are exchanged for the largest pivot, as in LAPACK, so the errors are of the same size.
"""

from __future__ import annotations

from functools import cache, reduce
from operator import add, mul, or_

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, sym_eq

from idxc.errors import SingularMatrixError
from idxc.frontend.rules.checks import ZERO_UNLESS

MAX_ORDER = 4
Rows = list[list[Tensor]]


def _rows_of(matrix: Tensor) -> Rows | None:
    """An order that is symbolic is fixed here: it is no count of rows."""
    if matrix.dim() < 2 or matrix.dtype not in (torch.float32, torch.float64):
        return None
    height, width = matrix.shape[-2:]
    if not all(map(guard_or_false, (height == width, height > 0, height <= MAX_ORDER))):
        return None
    order = range(int(height))
    return [[matrix[..., i, j] for j in order] for i in order]


def _triangular(rows: Rows) -> tuple[Rows, list[Tensor]]:
    """Each row from its diagonal on, and where each exchange was made.

    After a row's elements may come one tensor more, with a last axis of right-hand sides.
    """
    done, exchanges = [], []
    while rows:
        top, *rest = rows
        for number, row in enumerate(rest):
            exchanges.append(is_larger := row[0].abs() > top[0].abs())
            pairs = [(_beside(is_larger, a), a, b) for a, b in zip(top, row, strict=True)]
            top = [torch.where(chosen, b, a) for chosen, a, b in pairs]
            rest[number] = [torch.where(chosen, a, b) for chosen, a, b in pairs]
        done.append(top)
        pivot = torch.where(top[0] == 0, 1, top[0])
        rows = []
        for first, *others in rest:
            factor = first / pivot
            rows.append([a - _beside(factor, b) * b for a, b in zip(others, top[1:], strict=True)])
    return done, exchanges


def _beside(number: Tensor, other: Tensor) -> Tensor:
    return number.unsqueeze(-1) if other.dim() > number.dim() else number


def _expansion(rows: Rows) -> Tensor:
    """The determinant by minors."""

    @cache
    def minor(columns: tuple[int, ...]) -> Tensor:
        row = rows[-len(columns)]
        if len(columns) == 1:
            return row[columns[0]]
        terms = [row[j] * minor(tuple(k for k in columns if k != j)) for j in columns]
        return reduce(add, terms[::2]) - reduce(add, terms[1::2])

    return minor(tuple(range(len(rows))))


def det(matrix: Tensor) -> Tensor | None:
    """Minors give the derivatives, which exist at a singular matrix too."""
    if not (rows := _rows_of(matrix)):
        return None
    result = _expansion(rows).clone(memory_format=torch.contiguous_format)
    if len(rows) > 2:
        upper, exchanges = _triangular([[a.detach() for a in row] for row in rows])
        value = reduce(mul, (row[0] for row in upper))
        result.detach().copy_(torch.where(reduce(torch.ne, exchanges), -value, value))
    return result


def _solved(rows: Rows, sides: Tensor, name: str) -> list[Tensor]:
    """The rows of the solution. `sides` has the matrices' batch."""
    upper, _ = _triangular([[*row, sides[..., i, :]] for i, row in enumerate(rows)])
    is_singular = reduce(or_, (row[0] == 0 for row in upper))
    zero = ZERO_UNLESS(is_singular, SingularMatrixError.PREFIX, name)
    found: list[Tensor] = []
    for pivot, *factors, side in reversed(upper):
        for factor, known in zip(factors, found, strict=True):
            side = side - factor.unsqueeze(-1) * known
        found.insert(0, side / (pivot + zero).unsqueeze(-1))
    return found


def inv(matrix: Tensor) -> Tensor | None:
    if not (rows := _rows_of(matrix)):
        return None
    eye = torch.eye(len(rows), dtype=matrix.dtype, device=matrix.device)
    return torch.stack(_solved(rows, eye.expand(matrix.shape), "linalg.inv"), -1).mT


def solve(matrix: Tensor, sides: Tensor, *, left: bool = True) -> Tensor | None:
    """The result's columns are contiguous, as eager's are."""
    if not left or matrix.dim() < 2:
        return None
    is_batch = sides.dim() == matrix.dim() - 1
    is_vector = sides.dim() == 1 or (
        is_batch and guard_or_false(sym_eq(sides.shape, matrix.shape[:-1]))
    )
    sides = sides.unsqueeze(-1) if is_vector else sides
    batch = torch.broadcast_shapes(matrix.shape[:-2], sides.shape[:-2])
    if not (rows := _rows_of(matrix)):
        return None
    rows = [[element.expand(batch) for element in row] for row in rows]
    found = _solved(rows, sides.expand(*batch, *sides.shape[-2:]), "linalg.solve")
    result = torch.stack(found, -1).mT
    return result.squeeze(-1) if is_vector else result
