"""`(a * x[i]).split(n)` becomes a product for each window, and so does a thin layer's result.

Each window then fuses with its own users, and its gradient is not padded to the whole row. Only the
tables and the weights are cut.
"""

from __future__ import annotations

from itertools import pairwise

from xdsl.ir import Block, Operation, SSAValue

from idxc.dialects.base import IdxOp
from idxc.dialects.builder import Builder
from idxc.dialects.elementwise import ElementwiseOp, StoredOp
from idxc.dialects.gemm import BmmOp
from idxc.dialects.indexing import GatherOp
from idxc.dialects.shapes import BroadcastOp, ReshapeOp, SliceOp, ViewOp
from idxc.dialects.sizes import product
from idxc.dialects.types import shape_of
from idxc.passes.move_products.factors import is_movable

MIN_WIDTH = 16  # fewer would not fill the vector lanes
MAX_WINDOWS = 32


def split_into_windows(block: Block) -> bool:
    """Works on the last axis. Returns whether anything moved."""
    wide = set[SSAValue]()  # values that only an entries x features tensor could hold
    for op in block.ops:
        if _cut_operands(op) and (
            isinstance(op, GatherOp | BmmOp) or not wide.isdisjoint(op.operands)
        ):
            wide.add(op.results[0])
    has_changed = False
    for op in reversed(list(block.ops)):
        if isinstance(op, IdxOp) and wide.intersection(op.results) and (windows := _windows(op)):
            for window in windows:
                window.result.replace_all_uses_with(_window_of(op, window))
                block.erase_op(window)
            block.erase_op(op)
            has_changed = True
    return has_changed


def _cut_operands(op: Operation) -> list[tuple[int, int]]:
    """Each operand that has the result's last axis, and where. None has if the op cannot be cut."""
    if not isinstance(op, ElementwiseOp | ViewOp | GatherOp | BmmOp):
        return []
    last = len(shape_of(op.operands[0])) - 1
    match op:
        case ElementwiseOp() if last >= 0 and not isinstance(op, StoredOp):
            return [(n, last) for n in range(len(op.operands))]
        case ReshapeOp() if shape_of(op.source)[-1:] == op.shape[-1:] != ():
            return [(0, last)]
        case BroadcastOp() if len(op.shape) - 1 not in op.axes:
            return [(0, last)]
        case SliceOp() if op.step == 1 and isinstance(op.start, int):
            return [(0, last)]
        case GatherOp() if op.axis + len(op.indices) <= last:
            return [(0, last)]
        # In a half type, each window's share of the input's gradient would be rounded.
        case BmmOp() if is_movable(op) and op.shape and not op.dtype.is_half:
            *letters, result = op.letters
            return [
                (n, own.index(result[-1])) for n, own in enumerate(letters) if result[-1] in own
            ]
    return []


def _windows(op: IdxOp) -> list[SliceOp]:
    """Its users, if they are windows that do not overlap, and worth computing apart."""
    if isinstance(op, BmmOp) and any(_is_gathered(op.operands[n]) for n, _ in _cut_operands(op)):
        return []  # the gradient of a table of matrices would be padded instead, and is larger
    users = [use.operation for use in op.result.uses]
    spans = set[tuple[int, int]]()
    for user in users:
        if not isinstance(user, SliceOp) or (user.axis, user.step) != (len(op.shape) - 1, 1):
            return []
        start, width, whole = user.start, user.shape[-1], op.shape[-1]
        if not (isinstance(start, int) and isinstance(width, int) and isinstance(whole, int)):
            return []
        # Each window of a layer reads the input again, and adds to the input's gradient.
        terms = product(op.summed().values()) if isinstance(op, BmmOp) else 0
        if width < MIN_WIDTH or terms not in range(width // 2 + 1):
            return []
        spans.add((start, start + width))
    is_apart = all(end <= start for (_, end), (start, _) in pairwise(sorted(spans)))
    is_worth_it = is_apart and 1 < len(spans) <= MAX_WINDOWS
    return [user for user in users if isinstance(user, SliceOp)] if is_worth_it else []


def _is_gathered(value: SSAValue) -> bool:
    while isinstance(value.owner, ViewOp):
        value = value.owner.source
    return isinstance(value.owner, GatherOp)


def _window_of(op: IdxOp, window: SliceOp) -> SSAValue:
    """It stands where the window did, so that few are in memory at once."""
    build, width, operands = Builder.before(window), window.shape[-1], list(op.operands)
    build.location = op.location
    if isinstance(op, SliceOp) and op.axis == window.axis:
        return build.slice(op.source, op.axis, op.start + window.start, width)
    for number, axis in _cut_operands(op):
        operands[number] = build.slice(operands[number], axis, window.start, width)
    types = [window.result.type]
    return build.insert(
        op.create(operands=operands, result_types=types, properties=dict(op.properties))
    )
