"""The dialects' ops and types, and a context that can parse them."""

from xdsl.context import Context
from xdsl.dialects.builtin import Builtin
from xdsl.dialects.func import Func
from xdsl.ir import Dialect

from idxc.dialects import (
    choices,
    cofactors,
    data_sizes,
    elementwise,
    gemm,
    indexing,
    kernels,
    launches,
    lookup,
    nesting,
    scan,
    schedule,
    shapes,
    sort,
    types,
    volatile,
)

Idx = Dialect(
    "idx",
    [
        elementwise.ConstantOp,
        elementwise.ExtentOp,
        elementwise.IotaOp,
        *elementwise.ELEMENTWISE.values(),
        shapes.PermuteOp,
        shapes.ReshapeOp,
        shapes.BroadcastOp,
        shapes.SliceOp,
        shapes.UpdateSliceOp,
        shapes.ConcatOp,
        *shapes.DENSE_REDUCTIONS.values(),
        scan.CumsumOp,
        sort.ArgsortOp,
        data_sizes.BindSizeOp,
        shapes.SizeOp,
        shapes.RequireOp,
        indexing.GatherOp,
        lookup.SparseLookupOp,
        *indexing.SCATTERS.values(),
        indexing.CheckIndexOp,
        indexing.CheckDivisorOp,
        indexing.SegmentIdsOp,
        indexing.PlanOp,
        indexing.SegmentReduceOp,
        gemm.BmmOp,
        cofactors.CofactorsOp,
        volatile.SnapshotOp,
        kernels.FusedOp,
        kernels.LoadOp,
        kernels.ReduceOp,
        kernels.KeyOp,
        kernels.SegmentSizeOp,
        kernels.StoreOp,
        kernels.GroupOp,
        kernels.YieldOp,
    ],
    [types.DimsAttr, types.SizeType, types.PlanType],
)
schedule.KernelOp.traits.add_trait(nesting.WellNested())  # which inspects all the other ops
Sched = Dialect(
    "sched", [*schedule.OPS, *launches.OPS], [schedule.ArrayType, choices.WrittenChoices]
)


def make_context() -> Context:
    context = Context()
    for dialect in (Builtin, Func, Idx, Sched):
        context.load_dialect(dialect)
    return context
