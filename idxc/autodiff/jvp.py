"""Forward mode: each op's tangent, as ops that are linear in the tangents of its operands."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from xdsl.ir import Operation, SSAValue

from idxc.autodiff.cofactors import cofactors_jvp
from idxc.autodiff.elementwise import Tangent, add, elementwise_jvp
from idxc.autodiff.functions import is_float
from idxc.autodiff.reductions import Reduction, extremum_jvp, product_jvp
from idxc.dialects.base import IdxOp
from idxc.dialects.builder import Builder
from idxc.dialects.cofactors import CofactorsOp
from idxc.dialects.elementwise import ElementwiseOp
from idxc.dialects.gemm import BmmOp
from idxc.dialects.indexing import GatherOp, ScatterOp, SegmentReduceOp
from idxc.dialects.kernels import inputs_of
from idxc.dialects.scan import CumsumOp
from idxc.dialects.shapes import ConcatOp, DenseReduceOp, UpdateSliceOp, ViewOp
from idxc.dialects.volatile import SnapshotOp
from idxc.errors import UnsupportedError


def push_tangents(b: Builder, ops: Iterable[Operation], tangents: dict[SSAValue, SSAValue]) -> None:
    """Extend `tangents` over the results of `ops`. A value that it lacks has a zero tangent."""
    for op in ops:
        if not tangents.keys().isdisjoint(op.results):
            continue
        if any(value in tangents for value in inputs_of(op)) and any(map(is_float, op.results)):
            b.location = op.location
            tangent = _jvp(b, op, [tangents.get(operand) for operand in op.operands])
            if tangent is not None:
                tangents[op.results[0]] = tangent


def _jvp(b: Builder, op: Operation, tangents: Sequence[Tangent]) -> Tangent:
    match op:
        case ElementwiseOp():
            return elementwise_jvp(b, op, tangents)
        case ViewOp() | GatherOp() | ConcatOp() | UpdateSliceOp() | CumsumOp():
            return _linear_jvp(b, op, tangents)
        case ScatterOp(kind="add") | SegmentReduceOp(kind="add") if tangents[1] is None:
            return tangents[0]
        case DenseReduceOp() | ScatterOp() | SegmentReduceOp():
            if op.kind in ("add", "last"):
                return _linear_jvp(b, op, tangents)
            reduction = Reduction(b, op)
            tangents = tangents[: len(reduction.candidates)]
            if op.kind == "mul":
                return product_jvp(reduction, tangents)
            return extremum_jvp(reduction, tangents)
        case SnapshotOp():
            return tangents[0]
        case CofactorsOp():
            return cofactors_jvp(b, op, tangents)
        case BmmOp():
            s, t = tangents[:2]
            left = None if s is None else b.bmm(s, op.rhs, op.layout, op.plan, op.pairing)
            right = None if t is None else b.bmm(op.lhs, t, op.layout, op.plan, op.pairing)
            of_bias = None if op.bias is None else tangents[op.operands.index(op.bias)]
            return add(b, add(b, left, right), of_bias)
    raise UnsupportedError(
        f"cannot differentiate {op.name}: differentiate a module before its kernels are fused"
    )


def _linear_jvp(b: Builder, op: IdxOp, tangents: Sequence[Tangent]) -> SSAValue:
    """The same op, on the tangents of its float operands."""
    operands = [
        tangent if tangent is not None else b.full_like(value, 0) if is_float(value) else value
        for value, tangent in zip(op.operands, tangents, strict=True)
    ]
    types, properties = op.result_types, dict(op.properties)
    return b.insert(op.create(operands=operands, result_types=types, properties=properties))
