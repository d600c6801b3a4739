"""The whole compiler, top to bottom."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.universe import Universe

from idxc.autodiff.links import gradients_in, jvps_in
from idxc.codegen.host import generate
from idxc.dialects.base import IdxOp
from idxc.dialects.context import Idx, Sched
from idxc.dialects.schedule import inside
from idxc.errors import UnsupportedError
from idxc.passes.base import IdxPass
from idxc.passes.before_derivatives.assume_sizes import AssumeSizes
from idxc.passes.before_derivatives.defer_softmax import DeferSoftmax
from idxc.passes.before_derivatives.find_contractions import FindContractions
from idxc.passes.before_derivatives.join_lookups import JoinLookups
from idxc.passes.before_derivatives.join_types import JoinTypes
from idxc.passes.before_derivatives.skip_unread_rows import SkipUnreadRows
from idxc.passes.cache_plans import CachePlans
from idxc.passes.differentiate import Differentiate, Jvp
from idxc.passes.drop_cofactors import DropCofactors
from idxc.passes.fold_permutes import FoldPermutes
from idxc.passes.fuse import Fuse
from idxc.passes.fuse.split_sums import SplitSums
from idxc.passes.group import Group
from idxc.passes.index_gemm import IndexGemm
from idxc.passes.lookups_to_gathers import LookupsToGathers
from idxc.passes.merge_products import MergeProducts
from idxc.passes.move_products import MoveProducts
from idxc.passes.name_sizes import NameSizes
from idxc.passes.plan_buffers import PlanBuffers
from idxc.passes.require_sizes import RequireSizes
from idxc.passes.scatter_to_segments import ScatterToSegments
from idxc.passes.schedule import Schedule
from idxc.passes.simplify import Simplify
from idxc.passes.split_gradient import SplitGradient
from idxc.passes.transpose_narrow import TransposeNarrow
from idxc.passes.unroll_products import UnrollProducts
from idxc.passes.write_rows import WriteRows
from idxc.program.artifact import Program
from idxc.targets import Target

PASSES: dict[str, type[IdxPass]] = {}


def _phase(*passes: type[IdxPass]) -> tuple[str, ...]:
    PASSES.update((each.name, each) for each in passes)
    return tuple(each.name for each in passes)


_phase(NameSizes)  # which reading a module runs
# The rewrites that derivatives should follow. They are the same for every target.
EARLY_PASSES = _phase(
    AssumeSizes,
    FindContractions,
    JoinTypes,
    DeferSoftmax,
    MoveProducts,
    SkipUnreadRows,
    JoinLookups,
)
DERIVATIVE_PASSES = _phase(LookupsToGathers, Differentiate, Jvp)
_CLEANING = _phase(DropCofactors, RequireSizes, Simplify)
# These choose how each GEMM and scatter runs, and make the plans for that.
PLANNING_PASSES = _phase(
    IndexGemm,
    FoldPermutes,
    UnrollProducts,
    TransposeNarrow,
    MergeProducts,
    ScatterToSegments,
    CachePlans,
)
TENSOR_PASSES = (*_CLEANING, *PLANNING_PASSES, *_phase(SplitGradient))
KERNEL_PASSES = _phase(MergeProducts, Fuse, SplitSums, WriteRows, Group)
SCHEDULE_PASSES = _phase(Schedule, PlanBuffers)
LOWERING = (*TENSOR_PASSES, *KERNEL_PASSES, *SCHEDULE_PASSES)
ORDER = (*EARLY_PASSES, *DERIVATIVE_PASSES, *LOWERING)

# The last pass of each phase, where `lower` is commonly stopped and started again.
PREPARED, DERIVED, SPLIT, FUSED = (
    phase[-1] for phase in (EARLY_PASSES, DERIVATIVE_PASSES, TENSOR_PASSES, KERNEL_PASSES)
)


def default_passes(grad: bool = False, jvp: bool = False) -> tuple[str, ...]:
    wanted = {Differentiate.name: grad, Jvp.name: jvp}
    return tuple(name for name in ORDER if wanted.get(name, True))


def run_passes(module: ModuleOp, names: Iterable[str], target: Target, verify: bool = True) -> None:
    """Every pass that idxc runs is run from here."""
    for name in names:
        _check_name(name, PASSES)
        PASSES[name]().apply_for(module, target)
        if verify:
            module.verify()


def lower(
    module: ModuleOp,
    target: Target,
    *,
    grad: bool = False,
    jvp: bool = False,
    start_after: str | None = None,
    stop_after: str | None = None,
    skip: Collection[str] = (),
) -> ModuleOp:
    """Run the default passes on a verified module, in place. Nothing but its text and these
    arguments decides the outcome.

    A pass that runs twice stands for its first place.
    """
    for name in filter(None, (start_after, stop_after, *skip)):
        _check_name(name, dict.fromkeys(ORDER))
    start = ORDER.index(start_after) + 1 if start_after else 0
    stop = ORDER.index(stop_after) + 1 if stop_after else len(ORDER)
    wanted = set(default_passes(grad, jvp)).difference(skip)
    for name in filter(wanted.__contains__, ORDER[start:stop]):
        run_passes(module, [name], target, verify=False)
        # Only once, and without IRDL's own checks, which only text in the generic form can fail.
        for op in inside(module, IdxOp) if name == FUSED else ():
            op.check(operator.eq)
    return module


def compile_module(
    module: ModuleOp, target: Target, grad: bool = False, jvp: bool = False
) -> Program:
    """Lower a verified module, in place, to kernels and the host steps that launch them."""
    text = f"{module!s}\n"
    return replace(program_of(lower(module, target, grad=grad, jvp=jvp), target), module=text)


def compile_schedules(module: ModuleOp, target: Target) -> Program:
    """The same, for a module that is already fused."""
    return program_of(lower(module, target, start_after=FUSED), target)


def program_of(module: ModuleOp, target: Target) -> Program:
    """Print a module that is fully lowered."""
    return replace(generate(module, target), gradients=gradients_in(module), jvps=jvps_in(module))


def _check_name(name: str, known: Collection[str]) -> None:
    if name not in known:
        raise UnsupportedError(f"unknown pass {name!r}: choose from {', '.join(known)}")


def _given(value: Any) -> Any:
    return value


# What `xdsl-opt` finds, through the entry point `xdsl.universe`.
UNIVERSE = Universe(
    all_dialects={dialect.name: partial(_given, dialect) for dialect in (Idx, Sched)},
    all_passes={name: partial(_given, each) for name, each in PASSES.items()},
)
