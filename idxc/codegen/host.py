"""Turns a fused module into a program: kernel sources, and the steps that allocate and launch."""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Operation, SSAValue

from idxc.codegen import views
from idxc.codegen.kernel import Call, Fused, Gemm, describe_fused, describe_gemm
from idxc.codegen.payload import payload_of
from idxc.codegen.reuse import overwritable
from idxc.dialects.builder import functions, returned
from idxc.dialects.gemm import BmmOp
from idxc.dialects.indexing import PlanOp, SegmentIdsOp
from idxc.dialects.kernels import FusedOp, GroupOp
from idxc.dialects.shapes import ConcatOp, RequireOp, ReshapeOp, SizeOp, ViewOp
from idxc.dialects.sizes import Dim, Shape, format_shape, is_never_negative
from idxc.dialects.types import PlanType, SizeType, dtype_of, is_tensor, shape_of
from idxc.errors import UnsupportedError
from idxc.program import artifact
from idxc.program.artifact import PlanSlot, SizeSlot, TensorSlot, View
from idxc.targets import Target


def generate(module: ModuleOp, target: Target) -> artifact.Program:
    library = _Library(target)
    compiled = tuple(_Host(function, library).function() for function in functions(module))
    kernels = tuple(library.kernels.values())
    return artifact.Program(
        target.name, target.architecture.name, target.atomics, compiled, kernels
    )


class _Library:
    """Emits each distinct kernel once, and names it after its contents."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.emitter = import_module(f"idxc.codegen.{target.name}")
        self.kernels: dict[str, artifact.Kernel] = {}
        self._names: dict[tuple[Fused | Gemm, ...], str] = {}

    def name_of(self, records: tuple[Fused | Gemm, ...]) -> str:
        if records not in self._names:
            if isinstance(records[0], Gemm):
                kind, source = "gemm", self.emitter.emit_gemm(records[0], self.target)
            else:
                kind, source = "fused", self.emitter.emit_fused(records, self.target)
            contents = source.text + json.dumps(source.details, sort_keys=True)
            name = f"{kind}_{hashlib.sha256(contents.encode()).hexdigest()[:12]}"
            suffix = self.emitter.SUFFIX
            self.kernels[name] = artifact.Kernel(name, kind, suffix, source.text, source.details)
            self._names[records] = name
        return self._names[records]


class _Host:
    def __init__(self, function: FuncOp, library: _Library) -> None:
        self.source, self.library = function, library
        self.steps: list[artifact.Step] = []
        self.views: dict[SSAValue, View] = {}
        self.plans: dict[SSAValue, int] = {}
        self.payload: dict[SSAValue | None, tuple[SSAValue, ...]] = {}  # of each plan
        self.lowered: set[Operation] = set()
        self.slots: dict[int | None, TensorSlot] = {}  # buffers that were allocated here
        self.buffers = itertools.count()
        self.required: set[object] = set()
        # A kernel's result that is returned through reshapes is allocated in the returned shape.
        self.returned_shapes: dict[SSAValue, Shape] = {}
        for value in filter(is_tensor, returned(function).operands):
            whole = value
            while isinstance(whole.owner, ReshapeOp):
                whole = whole.owner.source
            self.returned_shapes[whole] = shape_of(value)

    def function(self) -> artifact.Function:
        block = self.source.body.block
        for argument in block.args:
            if is_tensor(argument):
                self._adopt(argument)
            elif isinstance(argument.type, PlanType):
                self.plans[argument] = len(self.plans)
        for op in block.ops:
            self._lower(op)
            self.lowered.add(op)
        arguments = tuple(map(self._slot, block.args))
        results = tuple(map(self._slot, returned(self.source).operands))
        return artifact.Function(self.source.sym_name.data, arguments, tuple(self.steps), results)

    def _slot(self, value: SSAValue) -> artifact.Slot:
        if isinstance(value.type, SizeType):
            return SizeSlot(value.type.dim)
        if isinstance(value.type, PlanType):
            return PlanSlot(self.plans[value], value.type.entries, value.type.segments)
        return TensorSlot(self.views[value].buffer, dtype_of(value), shape_of(value))

    def _adopt(self, value: SSAValue) -> TensorSlot:
        """A buffer whose strides only the run knows."""
        buffer, shape = next(self.buffers), shape_of(value)
        strides = tuple(artifact.stride_of(buffer, axis) for axis in range(len(shape)))
        self.views[value] = View(buffer, 0, shape, strides)
        return TensorSlot(buffer, dtype_of(value), shape)

    def _fresh(self, value: SSAValue) -> TensorSlot:
        buffer = next(self.buffers)
        self.views[value] = views.whole(buffer, shape_of(value))
        return TensorSlot(buffer, dtype_of(value), self.returned_shapes.get(value, shape_of(value)))

    def _require_sizes(self, shape: Shape) -> None:
        for dim in shape:
            if not is_never_negative(dim) and dim not in self.required:
                self.required.add(dim)
                message = f"the shape {format_shape(shape)} has a negative size"
                self.steps.append(artifact.Require(dim, message))

    def _destination(self, value: SSAValue, spares: Sequence[SSAValue] = ()) -> View:
        """Where `value` is written: its place in a concatenation, or else a buffer of its own."""
        if value in self.views:
            return self.views[value]
        self._require_sizes(shape_of(value))
        user = value.get_user_of_unique_use()
        if isinstance(user, ConcatOp):
            joined = self._destination(user.result)
            start: Dim = 0
            for piece in user.pieces:
                length = shape_of(piece)[user.axis]
                self.views.setdefault(piece, views.window(joined, user.axis, start, length))
                start += length
        else:
            slot = self._fresh(value)
            fitting = (
                self.views[old].buffer
                for old in spares
                if self.slots.get(self.views[old].buffer)
                == replace(slot, buffer=self.views[old].buffer)
            )
            spare = next(fitting, None)
            self.slots.pop(spare, None)
            self.slots[slot.buffer] = slot
            self.steps.append(artifact.Allocate(slot, spare))
        return self.views[value]

    def _lower(self, op: Operation) -> None:
        match op:
            case ViewOp():
                source = self.views[op.source]
                if view := views.view_after(op, source):
                    self.views[op.result] = view
                else:
                    self.steps.append(artifact.Reshape(self._adopt(op.result), source))
            case RequireOp():
                self.steps.append(artifact.Require(op.margin, op.message))
            case PlanOp():
                self._plan(op)
            case SegmentIdsOp():
                self._require_sizes(op.shape)
                offsets = self.views[op.offsets]
                self.steps.append(artifact.SegmentIds(self._fresh(op.result), offsets, op.label))
            case BmmOp():
                self._destination(op.result)
                self._launch([describe_gemm(op)])
            case FusedOp():
                self._launch_fused([op], op.results)
            case GroupOp():
                self._launch_fused(op.members, op.results)
            case ConcatOp() if self._is_in_place(op):
                pass
            case SizeOp() | ReturnOp():
                pass
            case _:
                raise UnsupportedError(f"{op.name} has no kernel: run the lowering passes first")

    def _is_in_place(self, concat: ConcatOp) -> bool:
        joined = self.views.get(concat.result)
        return bool(joined and all(self.views[v].buffer == joined.buffer for v in concat.pieces))

    def _plan(self, op: PlanOp) -> None:
        assert isinstance(op.result.type, PlanType)
        number = self.plans[op.result] = len(self.plans)
        segments, is_sorted = op.result.type.segments, isinstance(op.index.owner, SegmentIdsOp)
        self._require_sizes((segments,))
        # Waves hide the wait for memory, and a sorted index reads in sequence already.
        if self.library.target.architecture.wave_width == 1 and not is_sorted:
            self.payload[op.result] = payload_of(op.result, self.lowered)
        payload = tuple(self.views[column] for column in self.payload.get(op.result, ()))
        request = artifact.PlanRequest(
            number, self.views[op.index], segments, op.wrap, op.cached, is_sorted, op.label, payload
        )
        earlier: tuple[artifact.PlanRequest, ...] = ()
        if self.steps and isinstance(last := self.steps[-1], artifact.MakePlans):
            earlier = last.requests
            self.steps.pop()
        self.steps.append(artifact.MakePlans((*earlier, request)))

    def _launch_fused(self, members: Sequence[FusedOp], results: Sequence[SSAValue]) -> None:
        # The lanes of a wave may read an element again after another has written it.
        outer, in_order = iter(results), self.library.target.architecture.wave_width == 1
        for member in members:
            if member.keys and not in_order:
                raise UnsupportedError("only the cpu target has idx.key: compile before fusion")
            self._require_sizes(tuple(axis.extent for axis in member.axes))
            for number, inner in enumerate(member.results):
                result = next(outer)
                if member.into:
                    self._take_over(member.into[number], result)
                spares = overwritable(member, number) if in_order else []
                self.views[inner] = self._destination(result, spares)
        self._launch([describe_fused(m, self.payload.get(m.plan, ())) for m in members])

    def _take_over(self, start: SSAValue, result: SSAValue) -> None:
        """Atomics add in place, so `result` lives in the buffer of `start`."""
        if not (start.has_one_use() and isinstance(start.owner, FusedOp | GroupOp)):
            raise UnsupportedError("`into` must be the result of a kernel, and have no other use")
        view = self.views[result] = self.views[start]
        if result in self.returned_shapes:
            slot = TensorSlot(view.buffer, dtype_of(result), shape_of(start))
            wanted = TensorSlot(view.buffer, slot.dtype, self.returned_shapes[result])
            self.steps[self.steps.index(artifact.Allocate(slot))] = artifact.Allocate(wanted)

    def _launch(self, calls: Sequence[Call]) -> None:
        members = tuple(
            artifact.Member(
                tuple(self.views[tensor] for tensor in call.tensors),
                call.sizes,
                None if call.plan is None else self.plans[call.plan],
                call.origins,
            )
            for call in calls
        )
        name = self.library.name_of(tuple(call.kernel for call in calls))
        self.steps.append(artifact.Launch(name, members))
