"""Finds tensors that a kernel can write its result over, which saves memory and a trip to it."""

from __future__ import annotations

from xdsl.ir import Operation, SSAValue

from idxc.dialects.kernels import FusedOp, GroupOp, LoadOp, StoreOp


def overwritable(kernel: FusedOp, number: int) -> list[SSAValue]:
    """The results of earlier kernels whose last reads are each of the very element that this
    kernel then stores in its result `number`.
    """
    store = next(op for op in kernel.body.ops if isinstance(op, StoreOp) and op.number == number)
    return [
        tensor
        for tensor in kernel.loaded
        if isinstance(tensor.owner, FusedOp | GroupOp) and is_last_read_before(tensor, store)
    ]


def is_last_read_before(tensor: SSAValue, store: StoreOp) -> bool:
    launch = _launch_of(store.kernel)

    def is_harmless(user: Operation) -> bool:
        if not isinstance(user, LoadOp):
            return False
        if user.kernel is store.kernel:
            return user.coordinates == store.coordinates
        return _is_recent_before(_launch_of(user.kernel), launch)

    return not store.atomic and all(is_harmless(use.operation) for use in tensor.uses)


def _launch_of(kernel: FusedOp) -> Operation:
    parent = kernel.parent_op()
    return parent if isinstance(parent, GroupOp) else kernel


def _is_recent_before(earlier: Operation, later: Operation, reach: int = 256) -> bool:
    """Looks back only so far, to keep compile time linear."""
    op: Operation | None = later
    for _ in range(reach):
        op = op.prev_op if op is not None else None
        if op is earlier:
            return True
    return False
