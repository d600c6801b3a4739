"""Describes what the pipeline makes of a module, by reading it before and after fusion."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import BlockArgument, Operation, SSAValue

from idxc.dialects.builder import functions, returned
from idxc.dialects.contents import contents_of
from idxc.dialects.elementwise import ConstantOp, ExtentOp, IotaOp
from idxc.dialects.gemm import BmmOp
from idxc.dialects.indexing import OCCUPIED, PlanOp
from idxc.dialects.kernels import FusedOp, GroupOp
from idxc.dialects.launches import LAUNCHED
from idxc.dialects.locations import line_of
from idxc.dialects.scan import CumsumOp
from idxc.dialects.shapes import ConcatOp, SliceOp, ViewOp
from idxc.dialects.sizes import Dim, format_shape, product, substitute, total
from idxc.dialects.types import PlanType, SizeType, dtype_of, is_tensor, shape_of
from idxc.dialects.typical import estimate, typical_sizes
from idxc.pipeline import DERIVED, FUSED, SPLIT, lower
from idxc.program import artifact
from idxc.report.explanation import (
    FunctionReport,
    KernelReport,
    LoopReport,
    PlanReport,
    ValueReport,
)
from idxc.report.work import Work, works_of
from idxc.targets import Target


class Lowered:
    """A copy of a module, fused. It can then be described at any sizes."""

    def __init__(
        self,
        source: ModuleOp,
        target: Target,
        grad: bool = False,
        jvp: bool = False,
        start_after: str | None = None,
    ) -> None:
        module = source.clone()
        lower(module, target, grad=grad, jvp=jvp, start_after=start_after, stop_after=DERIVED)
        unfused = {f.sym_name.data: _temporary_bytes(f) for f in functions(module)}
        self.typical = {n: size for f in functions(module) for n, size in typical_sizes(f).items()}
        lower(module, target, start_after=DERIVED, stop_after=SPLIT)
        # Only now are the two passes of a gradient functions of their own.
        later = {f.sym_name.data: _temporary_bytes(f) for f in functions(module)}
        self._unfused = later if grad or jvp else later | unfused
        lower(module, target, start_after=SPLIT, stop_after=FUSED)
        self._functions, self.works = list(functions(module)), works_of(module, target)

    def describe(
        self, sizes: Mapping[str, int], has_names: bool = False
    ) -> tuple[FunctionReport, ...]:
        """A size that is not given keeps its name in shapes, and is typical in counts of bytes."""
        return tuple(
            _Describer(function, sizes, has_names).describe(work, self._unfused[work.function.name])
            for function, work in zip(self._functions, self.works, strict=True)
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
        if isinstance(step, artifact.Allocate | artifact.SegmentIds | artifact.Argsort)
        and step.tensor.buffer not in results
    )


class _Describer:
    def __init__(self, function: FuncOp, sizes: Mapping[str, int], has_names: bool) -> None:
        """With `has_names` the arguments' hints are the user's own names, and get no `%`."""
        self.function, self.sizes = function, dict(sizes)
        # How many rows a sparse gradient has depends on data: at most one for each entry.
        for plan in (a.type for a in function.args if isinstance(a.type, PlanType)):
            entries = substitute(plan.entries, sizes)
            if str(plan.segments).startswith(OCCUPIED) and isinstance(entries, int):
                self.sizes[str(plan.segments)] = entries
        self.names: dict[SSAValue, str] = {
            a: a.name_hint for a in function.args if has_names and a.name_hint
        }

    def describe(self, work: Work, unfused: Dim) -> FunctionReport:
        block, compiled = self.function.body.block, work.function
        arguments = tuple(map(self._value, block.args))
        launches = [step for step in compiled.steps if isinstance(step, artifact.Launch)]
        launched = [op for op in block.ops if isinstance(op, LAUNCHED)]
        plans = tuple(self._plans())
        kernels = tuple(
            KernelReport(launch.kernel, tuple(self._loops(op)))
            for launch, op in zip(launches, launched, strict=True)
        )
        results = tuple(map(self._name, returned(self.function).operands))
        counts = unfused, _allocated_bytes(compiled)
        name, target = f"@{compiled.name}", work.target.name
        before, after = (estimate(self._dim(count), self.function) for count in counts)
        return FunctionReport(
            name, target, arguments, results, plans, kernels, before, after, work=work
        )

    def _dim(self, dim: Dim) -> Dim:
        return substitute(dim, self.sizes)

    def _name(self, value: SSAValue) -> str:
        value = _whole(_base(value))
        if value not in self.names:
            hint = value.name_hint if isinstance(value, BlockArgument) else None
            self.names[value] = f"%{hint or len(self.names)}"
        return self.names[value]

    def _value(self, value: SSAValue) -> ValueReport:
        if isinstance(value.type, PlanType):
            return ValueReport(self._name(value), "plan")
        if isinstance(value.type, SizeType):
            return ValueReport(self._name(value), f"size {self._dim(value.type.dim)}")
        shape = format_shape(map(self._dim, shape_of(_whole(value))))
        return ValueReport(self._name(value), f"{dtype_of(value)}{shape}")

    def _plans(self) -> Iterator[PlanReport]:
        block = self.function.body.block
        for value in (*block.args, *(result for op in block.ops for result in op.results)):
            if isinstance(value.type, PlanType):
                is_occupied = str(value.type.segments).startswith(OCCUPIED)
                index, origin = "", "occupied" if is_occupied else "argument"
                if isinstance(op := value.owner, PlanOp):
                    index, origin = self._index(op.index), "cached" if op.cached else "fresh"
                entries, segments = map(self._dim, (value.type.entries, value.type.segments))
                yield PlanReport(self._name(value), index, entries, segments, origin)

    def _index(self, index: SSAValue) -> str:
        """An index's name, with the part of it that is meant, as in `edge_index[1]`."""
        starts, value = [], index
        while isinstance(op := value.owner, ViewOp):
            starts += [self._dim(op.start)] if isinstance(op, SliceOp) else []
            value = op.source
        return self._name(index) + "".join(f"[{start}:]" for start in reversed(starts))

    def _loops(self, op: Operation) -> Iterator[LoopReport]:
        if isinstance(op, BmmOp):
            yield self._gemm(op)
            return
        if isinstance(op, CumsumOp):
            schedule = f"{'reversed ' * op.reversed}scan along {op.shape[op.axis]}"
            read, written = self._name(op.source), self._value(op.result)
            yield LoopReport(schedule, ("cumsum",), (read,), (written,), None, _lines(op))
            return
        assert isinstance(op, FusedOp | GroupOp)
        results = iter(op.results)
        for member in op.members if isinstance(op, GroupOp) else [op]:
            writes = tuple(self._value(next(results)) for _ in member.results)
            reads = tuple(dict.fromkeys(map(self._name, (*member.loaded, *member.into))))
            plan = None if member.plan is None else self._name(member.plan)
            fused, lines = tuple(contents_of(member)), _lines(member)
            yield LoopReport(_schedule(member, plan, self.sizes), fused, reads, writes, plan, lines)

    def _gemm(self, op: BmmOp) -> LoopReport:
        plan = None if op.plan is None else self._name(op.plan)
        sizes = ", ".join(f"{letter}={self._dim(size)}" for letter, size in op.extents().items())
        kind = "strided GEMM" if plan is None else f"a GEMM for each segment of plan {plan}"
        fused = ("gather or scatter",) * (plan is not None) + (f"bmm {op.layout}",)
        fused += ("bias",) * (op.bias is not None)
        reads = tuple(self._name(value) for value in op.operands if is_tensor(value))
        return LoopReport(
            f"{kind}, {sizes}", fused, reads, (self._value(op.result),), plan, _lines(op)
        )


def _lines(op: Operation) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, (line_of(inner.location) for inner in op.walk()))))


def _schedule(op: FusedOp, plan: str | None, sizes: Mapping[str, int]) -> str:
    extents = (f"{axis.role} {substitute(axis.extent, sizes)}" for axis in op.axes)
    axes = ", ".join(extents) or "one element"
    if plan is not None:
        return f"sorted by plan {plan}; {axes}"
    if op.keys:
        return f"each row's entries in order, with no sort; {axes}"
    kind = "in place" if op.is_in_place else "atomic adds" if op.into else "dense"
    return f"{kind}; {axes}"
