"""Turns a module whose buffers are planned into a program: kernel sources, and the host's steps."""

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
from idxc.codegen.names import Names
from idxc.codegen.printer import KernelInfo
from idxc.dialects.builder import functions, returned
from idxc.dialects.data_sizes import BindSizeOp
from idxc.dialects.indexing import PlanOp, SegmentIdsOp
from idxc.dialects.launches import (
    AllocOp,
    FilledOp,
    FixedKernelOp,
    LaunchOp,
    kernels_in,
    returned_shapes,
)
from idxc.dialects.schedule import KernelOp
from idxc.dialects.shapes import RequireOp, SizeOp, ViewOp
from idxc.dialects.sizes import Dim, Shape, Size, format_shape, is_never_negative, names_in
from idxc.dialects.sort import ArgsortOp
from idxc.dialects.types import PlanType, SizeType, dtype_of, is_tensor, plan_type_of, shape_of
from idxc.dialects.verifier import argument_names
from idxc.errors import UnsupportedError
from idxc.program import artifact
from idxc.program.artifact import PlanSlot, SizeSlot, TensorSlot, View
from idxc.targets import Target


def generate(module: ModuleOp, target: Target) -> artifact.Program:
    files = _Files(module, target)
    compiled = tuple(_Host(function, files).function() for function in functions(module))
    kernels = tuple(files.kernels.values())
    return artifact.Program(
        target.name, target.architecture.name, target.atomics, compiled, kernels, tunes=target.tunes
    )


class _Files:
    """Prints each distinct launch once, and names it after its contents."""

    def __init__(self, module: ModuleOp, target: Target) -> None:
        self.target, self.ops = target, kernels_in(module)
        self.language = import_module(f"idxc.codegen.{target.name}")
        self.kernels: dict[str, artifact.Kernel] = {}
        self._names: dict[tuple[str, ...], str] = {}

    def name_of(self, symbols: tuple[str, ...]) -> str:
        if symbols not in self._names:
            kernel = self._print([self.ops[symbol] for symbol in symbols])
            self._names[symbols] = self.kernels.setdefault(kernel.name, kernel).name
        return self._names[symbols]

    def _print(self, ops: Sequence[KernelOp | FixedKernelOp]) -> artifact.Kernel:
        names = Names()
        if len(ops) == 1 and isinstance(ops[0], FixedKernelOp):
            kind, source = ops[0].KIND, getattr(self.language, f"print_{ops[0].KIND}")(ops[0])
            readable = plain = source.text
        else:
            kernels = {
                op: KernelInfo(op, names) for op in dict.fromkeys(ops) if isinstance(op, KernelOp)
            }
            if kernels.keys() != set(ops):
                raise UnsupportedError("a GEMM or a scan cannot share a launch")
            kind, members = "fused", [kernels[op] for op in ops if isinstance(op, KernelOp)]
            source = self.language.print_launch(members, self.target)
            readable, plain = names.readable(source.text, source.header), names.plain(source.text)
        readable, plain = readable + source.footer, plain + source.footer
        contents = plain + source.header + json.dumps(source.details, sort_keys=True)
        name = f"{kind}_{hashlib.sha256(contents.encode()).hexdigest()[:12]}"
        suffix = self.language.SUFFIX
        return artifact.Kernel(name, kind, suffix, readable, source.details, source.header, plain)


class _Host:
    def __init__(self, function: FuncOp, files: _Files) -> None:
        self.source, self.files = function, files
        self.steps: list[artifact.Step] = []
        self.views: dict[SSAValue, View] = {}
        self.plans: dict[SSAValue, int] = {}
        self.buffers = itertools.count()
        self.required: set[object] = set()
        self.joined: list[LaunchOp] = []
        self.returned = returned_shapes(function)
        self.bound = argument_names(function)
        self.untested: dict[Dim, Dim] = {}  # extents of arguments, with what each must equal

    def function(self) -> artifact.Function:
        block = self.source.body.block
        for argument in block.args:
            if is_tensor(argument):
                self._adopt(argument)
            elif isinstance(argument.type, PlanType):
                self.plans[argument] = len(self.plans)
        arguments = tuple(self._given(self._slot(argument)) for argument in block.args)
        for op in block.ops:
            self._lower(op)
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

    def _fresh(self, value: SSAValue, shape: Shape) -> TensorSlot:
        """A contiguous buffer, which the caller sees in `shape`."""
        self._require_sizes(shape_of(value))
        self.views[value] = views.whole(buffer := next(self.buffers), shape_of(value))
        return TensorSlot(buffer, dtype_of(value), shape)

    def _require_sizes(self, shape: Shape) -> None:
        for dim in shape:
            if not is_never_negative(dim):
                self._require(dim, f"the shape {format_shape(shape)} has a negative size")

    def _require(self, margin: Dim, message: str) -> None:
        if not is_never_negative(margin) and margin not in self.required:
            self.required.add(margin)
            self.steps.append(artifact.Require(margin, message))

    def _given(self, slot: artifact.Slot) -> artifact.Slot:
        """An extent such as `K+1`, where data gives K, has a name of its own until then."""
        if not isinstance(slot, TensorSlot):
            return slot
        shape = list(slot.shape)
        for axis, dim in enumerate(shape):
            if not self.bound.issuperset(names_in(dim)):
                shape[axis] = Size.named(f"_extent{slot.buffer}_{axis}")
                self.untested[shape[axis]] = dim
        return replace(slot, shape=tuple(shape))

    def _bind_size(self, op: BindSizeOp) -> None:
        assert isinstance(op.size, Size)
        is_known = str(op.size) in self.bound
        self.steps.append(artifact.BindSize(op.size, self.views[op.count], is_known, op.label))
        self.bound.add(str(op.size))
        for given, dim in self.untested.items():
            for margin in (given - dim, dim - given) * self.bound.issuperset(names_in(dim)):
                self._require(margin, f"an argument must have the size {dim}")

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
                slot = self._fresh(op.result, self.returned.get(op.result, op.shape))
                self.steps.append(artifact.SegmentIds(slot, self.views[op.offsets], op.label))
            case ArgsortOp():
                self._require(op.margin, f"{op.name}: its result is longer than its source")
                slot = self._fresh(op.result, self.returned.get(op.result, op.shape))
                source = self.views[op.source]
                self.steps.append(
                    artifact.Argsort(slot, source, op.shape[-1], op.descending, op.unstable)
                )
            case BindSizeOp():
                self._bind_size(op)
            case AllocOp():
                slot = self._fresh(op.result, self.returned.get(op.result, op.shape))
                spare = None if op.reusing is None else self.views[op.reusing].buffer
                self.steps.append(artifact.Allocate(slot, spare))
            case FilledOp():
                self.views[op.result] = self.views[op.whole]
            case LaunchOp() if op.into:
                self._launch(op)
            case SizeOp() | ReturnOp():
                pass
            case _:
                raise UnsupportedError(f"{op.name} has no kernel: run the lowering passes first")

    def _plan(self, op: PlanOp) -> None:
        number = self.plans[op.result] = len(self.plans)
        segments, is_sorted = (
            plan_type_of(op.result).segments,
            isinstance(op.index.owner, SegmentIdsOp),
        )
        self._require_sizes((segments,))
        payload = tuple(self.views[column] for column in op.payload)
        request = artifact.PlanRequest(
            number, self.views[op.index], segments, op.wrap, op.cached, is_sorted, op.label, payload
        )
        earlier: tuple[artifact.PlanRequest, ...] = ()
        if self.steps and isinstance(last := self.steps[-1], artifact.MakePlans):
            earlier = last.requests
            self.steps.pop()
        self.steps.append(artifact.MakePlans((*earlier, request)))

    def _launch(self, op: LaunchOp) -> None:
        self.views.update(zip(op.results, (self.views[place] for place in op.into), strict=True))
        if isinstance(kernel := self.files.ops[op.kernel], KernelOp):
            self._require_sizes(op.sizes[: len(kernel.roles)])
        self.joined.append(op)
        if isinstance(op.next_op, LaunchOp) and op.next_op.joins:
            return
        members = tuple(
            artifact.Member(
                tuple(self.views[tensor] for tensor in (*member.reads, *member.results)),
                member.sizes,
                None if member.plan is None else self.plans[member.plan],
                member.origins,
            )
            for member in self.joined
        )
        name = self.files.name_of(tuple(member.kernel for member in self.joined))
        label = "+".join(dict.fromkeys(member.label for member in self.joined))
        self.steps.append(artifact.Launch(name, members, label))
        self.joined.clear()
