"""Finds what a plan can carry: tensors with one value for each entry, such as a graph's other index
and its weights. Sorted along with the entries, they are read in sequence and not at random.
"""

from __future__ import annotations

from collections.abc import Container

from xdsl.ir import Block, SSAValue

from idxc.dialects.dtypes import F64
from idxc.dialects.elementwise import ConstantOp
from idxc.dialects.kernels import FusedOp, LoadOp
from idxc.dialects.sizes import product
from idxc.dialects.types import dtype_of, plan_type_of, shape_of

MAX_COLUMNS = 4


def payload_of(plan: SSAValue, computed: Container[object]) -> tuple[SSAValue, ...]:
    """`computed` holds the ops that run before the plan is made."""
    columns: dict[SSAValue, None] = {}
    for kernel in (use.operation for use in plan.uses):
        if not isinstance(kernel, FusedOp):
            return ()  # a GEMM, or another function, expects the bare order
        for load in kernel.body.ops:
            if isinstance(load, LoadOp) and reads_column(load):
                owner = load.tensor.owner
                if isinstance(owner, Block) or owner in computed:
                    columns[load.tensor] = None
    return tuple(columns)[:MAX_COLUMNS]


def reads_column(load: LoadOp) -> bool:
    """Whether it reads element `e` for entry `e`, of a type that a plan's 32-bit words can hold."""
    kernel = load.kernel
    if kernel.plan is None or load.guard is not None or dtype_of(load.tensor) == F64:
        return False
    moving = tuple(at for at in load.coordinates if not isinstance(at.owner, ConstantOp))
    entries = plan_type_of(kernel.plan).entries
    return moving == kernel.positions("entry") and product(shape_of(load.tensor)) == entries
