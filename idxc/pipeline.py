"""The whole compiler, top to bottom."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.universe import Universe

from idxc.autodiff.links import gradients_in, jvps_in
from idxc.codegen.host import generate
from idxc.dialects.base import IdxOp
from idxc.dialects.builder import functions
from idxc.dialects.cofactors import drop_cofactors
from idxc.dialects.context import Idx, Sched
from idxc.dialects.schedule import inside
from idxc.errors import UnsupportedError
from idxc.passes.base import IdxPass
from idxc.passes.before_derivatives.defer_softmax import DeferSoftmax
from idxc.passes.before_derivatives.join_lookups import JoinLookups
from idxc.passes.cache_plans import CachePlans
from idxc.passes.differentiate import Differentiate, Jvp
from idxc.passes.fold_permutes import FoldPermutes
from idxc.passes.fuse import Fuse
from idxc.passes.fuse.split_sums import SplitSums
from idxc.passes.group import Group
from idxc.passes.index_gemm import IndexGemm
from idxc.passes.merge_products import MergeProducts
from idxc.passes.move_products import MoveProducts
from idxc.passes.name_sizes import NameSizes
from idxc.passes.plan_buffers import PlanBuffers
from idxc.passes.require_sizes import RequireSizes
from idxc.passes.scatter_to_segments import ScatterToSegments
from idxc.passes.schedule import Schedule
from idxc.passes.simplify import Simplify
from idxc.passes.split_gradient import SplitGradient
from idxc.passes.unroll_products import UnrollProducts
from idxc.program.artifact import Program
from idxc.targets import Target

PASSES: dict[str, type[IdxPass]] = {}


def _phase(*passes: type[IdxPass]) -> tuple[str, ...]:
    PASSES.update((each.name, each) for each in passes)
    return tuple(each.name for each in passes)


_phase(NameSizes)
BEFORE_DERIVATIVES = _phase(DeferSoftmax, MoveProducts, JoinLookups)
_phase(Differentiate, Jvp)
TENSOR_PASSES = _phase(
    RequireSizes,
    Simplify,
    IndexGemm,
    FoldPermutes,
    UnrollProducts,
    MergeProducts,
    ScatterToSegments,
    CachePlans,
    SplitGradient,
)
KERNEL_PASSES = _phase(MergeProducts, Fuse, SplitSums, Group)
SCHEDULE_PASSES = _phase(Schedule, PlanBuffers)
LOWERING = (*TENSOR_PASSES, *KERNEL_PASSES, *SCHEDULE_PASSES)


def run_passes(module: ModuleOp, names: Iterable[str], target: Target, verify: bool = True) -> None:
    for name in names:
        if name not in PASSES:
            raise UnsupportedError(f"unknown pass {name!r}: choose from {', '.join(PASSES)}")
        PASSES[name]().apply_for(module, target)
        if verify:
            module.verify()


def compile_module(
    module: ModuleOp, target: Target, grad: bool = False, jvp: bool = False
) -> Program:
    """Lower a verified module, in place, to kernels and the host steps that launch them."""
    text = f"{module!s}\n"
    differentiate(module, target, grad, jvp)
    compile_tensors(module, target)
    compile_kernels(module, target)
    return replace(compile_schedules(module, target), module=text)


def differentiate(module: ModuleOp, target: Target, grad: bool, jvp: bool) -> None:
    """The rewrites that derivatives should follow, and then those derivatives."""
    wanted = dict.fromkeys(BEFORE_DERIVATIVES, True)
    wanted |= {"join-lookups": grad, "differentiate": grad, "jvp": jvp}
    run_passes(module, filter(wanted.get, wanted), target, verify=False)


def compile_tensors(
    module: ModuleOp, target: Target, passes: Iterable[str] = TENSOR_PASSES
) -> None:
    """For a module that has all its derivatives."""
    for function in functions(module):
        drop_cofactors(function.body.block)
    run_passes(module, passes, target, verify=False)


def compile_kernels(module: ModuleOp, target: Target) -> None:
    run_passes(module, KERNEL_PASSES, target, verify=False)
    # Only once, and without IRDL's own checks, which only text in the generic form can fail.
    for op in inside(module, IdxOp):
        op.check(operator.eq)


def compile_schedules(module: ModuleOp, target: Target) -> Program:
    run_passes(module, SCHEDULE_PASSES, target, verify=False)
    return replace(generate(module, target), gradients=gradients_in(module), jvps=jvps_in(module))


def _given(value: Any) -> Any:
    return value


# What `xdsl-opt` finds, through the entry point `xdsl.universe`.
UNIVERSE = Universe(
    all_dialects={dialect.name: partial(_given, dialect) for dialect in (Idx, Sched)},
    all_passes={name: partial(_given, each) for name, each in PASSES.items()},
)
