"""Turn each fused op into loops, tiles, accumulators and partial results, for one target.

Each distinct kernel becomes a `sched.kernel` of the module, and each op a `sched.launch` of one.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue

from idxc.dialects.builder import Builder, functions
from idxc.dialects.contents import label_of
from idxc.dialects.gemm import BmmOp
from idxc.dialects.indexing import PlanOp, SegmentIdsOp
from idxc.dialects.kernels import FusedOp, GroupOp, LoadOp, StoreOp
from idxc.dialects.launches import GemmOp, LaunchOp, ScanOp
from idxc.dialects.rewiring import Rewiring
from idxc.dialects.scan import CumsumOp
from idxc.dialects.sizes import product
from idxc.errors import UnsupportedError
from idxc.passes.base import SCHEDULED_FOR, IdxPass, describe
from idxc.passes.schedule import cpu, hip, triton
from idxc.passes.schedule.shared.kernel import Call, Fused, describe_fused
from idxc.passes.schedule.shared.payload import payload_of
from idxc.targets import Target


class Schedule(IdxPass):
    name = "schedule"
    summary = "Turn each kernel into loops, tiles and accumulators for one target"

    def run(self, module: ModuleOp, target: Target) -> None:
        outliner = _Outliner(module, target)
        for function in functions(module):
            outliner.outline(function)
        module.attributes[SCHEDULED_FOR] = describe(target)


class _Outliner:
    def __init__(self, module: ModuleOp, target: Target) -> None:
        self.module, self.target = module, target
        self.names: dict[Hashable, str] = {}
        self.taken = {function.sym_name.data for function in functions(module)}

    def _symbol(self, stem: str, key: Hashable, make: Callable[[str], Operation]) -> str:
        if key not in self.names:
            name = f"{stem}{len(self.names)}"
            while name in self.taken:
                name += "_"
            self.module.body.block.add_op(make(name))
            self.names[key] = name
        return self.names[key]

    def outline(self, function: FuncOp) -> None:
        block = function.body.block
        if self.target.architecture.carries_payload:
            _add_payloads(block)
        with Rewiring() as rewiring:
            for op in list(block.ops):
                if isinstance(op, CumsumOp):
                    rewiring.settle(op)
                    rewiring.replace_op(op, self._scan(op))
                elif isinstance(op, BmmOp | FusedOp | GroupOp):
                    launches = [self._gemm(op)] if isinstance(op, BmmOp) else self._fused(op)
                    block.insert_ops_before(launches, op)
                    results = (result for launch in launches for result in launch.results)
                    op.detach()
                    op.drop_all_references()
                    for old, new in zip(op.results, results, strict=True):
                        rewiring.replace(old, new)

    def _scan(self, op: CumsumOp) -> SSAValue:
        build, shape, axis = Builder.before(op), op.shape, op.axis
        fields = {"element": op.dtype.name, "reversed": op.reversed}
        name = self._symbol(
            "scan", tuple(fields.values()), lambda name: ScanOp.make(None, sym_name=name, **fields)
        )
        sizes = product(shape[:axis]), shape[axis], product(shape[axis + 1 :])
        source = build.reshape(op.source, sizes)
        launch = LaunchOp.of(
            [source.type], kernel=name, reads=[source], sizes=sizes, label="cumsum"
        )
        return build.reshape(build.insert(launch), shape)

    def _gemm(self, op: BmmOp) -> LaunchOp:
        bias = [] if op.bias is None else [op.bias]
        fields = {
            "layout": op.layout,
            "pairing": op.pairing,
            "element": op.dtype.name,
            "biased": bool(bias),
        }
        name = self._symbol(
            "gemm", tuple(fields.values()), lambda name: GemmOp.make(None, sym_name=name, **fields)
        )
        sizes = tuple(op.extents().values())
        label = "gemm" if op.plan is None else "indexed_gemm"
        return LaunchOp.of(
            op.result_types,
            kernel=name,
            reads=[*bias, op.lhs, op.rhs],
            plan=op.plan,
            sizes=sizes,
            label=label,
        )

    def _scheduler(self, members: Sequence[Fused]) -> tuple[Callable[[Fused, str], Operation], int]:
        """The target's scheduler, and the one option that its kernels depend on."""
        if self.target.name == "cpu":
            return cpu.schedule, 0
        if self.target.name == "hip":
            return partial(hip.schedule, self.target), 0
        threads = max(map(triton.wanted_threads, dict.fromkeys(members)))  # a launch has one count
        return partial(triton.schedule, threads), threads

    def _require_support(self, op: Operation, call: Call) -> None:
        machine, kernel = self.target.architecture, call.kernel
        if kernel.revisits_rows and not machine.revisits_rows:
            raise UnsupportedError(
                "only a GPU's kernel can use a reduction of features along those features: "
                "compile before fusion"
            )
        if kernel.key is not None and not machine.runs_keys:
            raise UnsupportedError("only the cpu target has idx.key: compile before fusion")
        for axis in () if machine.stores_beside_empty_axes else kernel.axes_that_a_store_lacks():
            size, name = call.sizes[axis], self.target.name
            message = f"the {name} target cannot run this idx.fused when {size} is 0"
            Builder.before(op).require(size - 1, message)

    def _fused(self, op: FusedOp | GroupOp) -> list[LaunchOp]:
        members = op.members if isinstance(op, GroupOp) else [op]
        inner = (result for member in members for result in member.results)
        for own, outer in zip(inner, op.results, strict=True):
            own.name_hint = own.name_hint or outer.name_hint
        calls = [describe_fused(member, _payload(member.plan)) for member in members]
        for call in calls:
            self._require_support(op, call)
        if self.target.atomics:  # the user has not asked for reproducible sums
            calls = [replace(c, kernel=replace(c.kernel, may_regroup=True)) for c in calls]
        schedule, option = self._scheduler([call.kernel for call in calls])
        return [
            LaunchOp.of(
                member.result_types,
                kernel=self._symbol(
                    "kernel", (call.kernel, option), partial(schedule, call.kernel)
                ),
                reads=call.reads,
                plan=member.plan,
                into=member.into,
                adds=bool(member.into) and not member.is_in_place,
                sizes=call.sizes,
                origins=call.origins,
                overwrites=_overwrites(member, call.reads),
                joins=member is not members[0],
                label=label_of(member),
            )
            for member, call in zip(members, calls, strict=True)
        ]


def _add_payloads(block: Block) -> None:
    earlier = set[Operation]()
    for op in block.ops:
        # A sorted index needs none: its entries are read in sequence already.
        if isinstance(op, PlanOp) and not isinstance(op.index.owner, SegmentIdsOp):
            op.operands = [op.index, *payload_of(op.result, earlier)]
        earlier.add(op)


def _payload(plan: SSAValue | None) -> Sequence[SSAValue]:
    return plan.owner.payload if plan is not None and isinstance(plan.owner, PlanOp) else ()


def _overwrites(kernel: FusedOp, reads: Sequence[SSAValue]) -> tuple[int, ...]:
    """Pairs of a result, and a tensor whose loads are all of the element that is then stored."""
    places: dict[SSAValue, set[Sequence[SSAValue]]] = {tensor: set() for tensor in reads}
    stores = []
    for op in kernel.body.ops:
        if isinstance(op, LoadOp):
            places[op.tensor].add(op.coordinates)
        elif isinstance(op, StoreOp) and not op.atomic:
            stores.append(op)
    return tuple(
        number
        for store in stores
        for read, tensor in enumerate(reads)
        if places[tensor] == {store.coordinates}
        for number in (store.number, read)
    )
