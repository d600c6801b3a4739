"""Describes what the pipeline makes of a module, by reading it before and after fusion."""

from __future__ import annotations

from collections.abc import Iterator

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import BlockArgument, Operation, SSAValue

from idxc.dialects.builder import functions, returned
from idxc.dialects.contents import contents_of
from idxc.dialects.elementwise import ConstantOp, ExtentOp, IotaOp
from idxc.dialects.gemm import BmmOp
from idxc.dialects.indexing import OCCUPIED, PlanOp
from idxc.dialects.kernels import FusedOp, GroupOp
from idxc.dialects.locations import line_of
from idxc.dialects.shapes import ConcatOp, SliceOp, ViewOp
from idxc.dialects.sizes import Dim, format_shape, product, total
from idxc.dialects.types import PlanType, SizeType, dtype_of, is_tensor, shape_of
from idxc.pipeline import DERIVED, FUSED, SPLIT, lower
from idxc.program import artifact
from idxc.report.explanation import Function, Kernel, Loop, Plan, Value
from idxc.report.work import Work, works_of
from idxc.targets import Target


def describe_module(
    source: ModuleOp,
    target: Target,
    grad: bool = False,
    jvp: bool = False,
    has_names: bool = False,
    start_after: str | None = None,
) -> tuple[Function, ...]:
    module = source.clone()
    lower(module, target, grad=grad, jvp=jvp, start_after=start_after, stop_after=DERIVED)
    unfused = {function.sym_name.data: _temporary_bytes(function) for function in functions(module)}
    lower(module, target, start_after=DERIVED, stop_after=SPLIT)
    # Only now are the two passes of a gradient functions of their own.
    later = {f.sym_name.data: _temporary_bytes(f) for f in functions(module)}
    unfused = later if grad or jvp else later | unfused
    lower(module, target, start_after=SPLIT, stop_after=FUSED)
    return tuple(
        _Describer(function, has_names).describe(work, unfused[work.function.name])
        for function, work in zip(functions(module), works_of(module, target), strict=True)
    )


def _base(value: SSAValue) -> SSAValue:
    while isinstance(value.owner, ViewOp):
        value = value.owner.source
    return value


def _whole(value: SSAValue) -> SSAValue:
    """A piece of a concatenation is written in place."""
    while isinstance(user := value.get_user_of_unique_use(), ConcatOp):
        value = user.result
    return value


def _bytes(value: SSAValue) -> Dim:
    return product(shape_of(value)) * dtype_of(value).itemsize


def _temporary_bytes(function: FuncOp) -> Dim:
    results = {_base(value) for value in returned(function).operands}
    return total(
        _bytes(value)
        for op in function.body.block.ops
        if not isinstance(op, ViewOp | ConstantOp | ExtentOp | IotaOp)
        for value in op.results
        if is_tensor(value) and value not in results
    )


def _allocated_bytes(function: artifact.Function) -> Dim:
    results = {slot.buffer for slot in function.results if isinstance(slot, artifact.TensorSlot)}
    return total(
        product(step.tensor.shape) * step.tensor.dtype.itemsize
        for step in function.steps
        if isinstance(step, artifact.Allocate | artifact.SegmentIds)
        and step.tensor.buffer not in results
    )


class _Describer:
    def __init__(self, function: FuncOp, has_names: bool) -> None:
        """With `has_names` the arguments' hints are the user's own names, and get no `%`."""
        self.function = function
        self.names: dict[SSAValue, str] = {
            a: a.name_hint for a in function.args if has_names and a.name_hint
        }

    def describe(self, work: Work, unfused: Dim) -> Function:
        block, compiled = self.function.body.block, work.function
        arguments = tuple(map(self._value, block.args))
        launches = [step for step in compiled.steps if isinstance(step, artifact.Launch)]
        launched = [op for op in block.ops if isinstance(op, FusedOp | GroupOp | BmmOp)]
        plans = tuple(self._plans())
        kernels = tuple(
            Kernel(launch.kernel, tuple(self._loops(op)))
            for launch, op in zip(launches, launched, strict=True)
        )
        results = tuple(map(self._name, returned(self.function).operands))
        allocated = _allocated_bytes(compiled)
        name, target = f"@{compiled.name}", work.target.name
        return Function(
            name, target, arguments, results, plans, kernels, unfused, allocated, work=work
        )

    def _name(self, value: SSAValue) -> str:
        value = _whole(_base(value))
        if value not in self.names:
            hint = value.name_hint if isinstance(value, BlockArgument) else None
            self.names[value] = f"%{hint or len(self.names)}"
        return self.names[value]

    def _value(self, value: SSAValue) -> Value:
        if isinstance(value.type, PlanType):
            return Value(self._name(value), "plan")
        if isinstance(value.type, SizeType):
            return Value(self._name(value), f"size {value.type.dim}")
        shape = format_shape(shape_of(_whole(value)))
        return Value(self._name(value), f"{dtype_of(value)}{shape}")

    def _plans(self) -> Iterator[Plan]:
        block = self.function.body.block
        for value in (*block.args, *(result for op in block.ops for result in op.results)):
            if isinstance(value.type, PlanType):
                is_occupied = str(value.type.segments).startswith(OCCUPIED)
                index, origin = "", "occupied" if is_occupied else "argument"
                if isinstance(op := value.owner, PlanOp):
                    index, origin = self._index(op.index), "cached" if op.cached else "fresh"
                yield Plan(self._name(value), index, *value.type.data, origin)  # type: ignore[arg-type, call-arg]

    def _index(self, index: SSAValue) -> str:
        """An index's name, with the part of it that is meant, as in `edge_index[1]`."""
        starts, value = [], index
        while isinstance(op := value.owner, ViewOp):
            starts += [op.start] if isinstance(op, SliceOp) else []
            value = op.source
        return self._name(index) + "".join(f"[{start}:]" for start in reversed(starts))

    def _loops(self, op: Operation) -> Iterator[Loop]:
        if isinstance(op, BmmOp):
            yield self._gemm(op)
            return
        assert isinstance(op, FusedOp | GroupOp)
        results = iter(op.results)
        for member in op.members if isinstance(op, GroupOp) else [op]:
            writes = tuple(self._value(next(results)) for _ in member.results)
            reads = tuple(dict.fromkeys(map(self._name, (*member.loaded, *member.into))))
            plan = None if member.plan is None else self._name(member.plan)
            fused, lines = tuple(contents_of(member)), _lines(member)
            yield Loop(_schedule(member, plan), fused, reads, writes, plan, lines)

    def _gemm(self, op: BmmOp) -> Loop:
        plan = None if op.plan is None else self._name(op.plan)
        sizes = ", ".join(f"{letter}={size}" for letter, size in op.extents().items())
        kind = "strided GEMM" if plan is None else f"a GEMM for each segment of plan {plan}"
        fused = ("gather or scatter",) * (plan is not None) + (f"bmm {op.layout}",)
        fused += ("bias",) * (op.bias is not None)
        reads = tuple(self._name(value) for value in op.operands if is_tensor(value))
        return Loop(f"{kind}, {sizes}", fused, reads, (self._value(op.result),), plan, _lines(op))


def _lines(op: Operation) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, (line_of(inner.location) for inner in op.walk()))))


def _schedule(op: FusedOp, plan: str | None) -> str:
    axes = ", ".join(f"{axis.role} {axis.extent}" for axis in op.axes) or "one element"
    if plan is not None:
        return f"sorted by plan {plan}; {axes}"
    if op.keys:
        return f"each row's entries in order, with no sort; {axes}"
    kind = "in place" if op.is_in_place else "atomic adds" if op.into else "dense"
    return f"{kind}; {axes}"
