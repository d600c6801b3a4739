"""The whole compiler, top to bottom."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from importlib import import_module

from xdsl.dialects.builtin import ModuleOp

from idxc.autodiff.links import gradients_in, jvps_in
from idxc.codegen.host import generate
from idxc.dialects.builder import functions
from idxc.dialects.cofactors import drop_cofactors
from idxc.errors import UnsupportedError
from idxc.program.artifact import Program
from idxc.targets import Target

# Each pass is the function `run(module, target)` in the file of its name under `idxc/passes`.
TENSOR_PASSES = (
    "require-sizes",
    "simplify",
    "index-gemm",
    "fold-permutes",
    "scatter-to-segments",
    "cache-plans",
    "split-gradient",
)
KERNEL_PASSES = ("fuse", "group")
LOWERING = (*TENSOR_PASSES, *KERNEL_PASSES)
PASSES = ("name-sizes", "differentiate", "jvp", *LOWERING)


def run_passes(module: ModuleOp, names: Iterable[str], target: Target, verify: bool = True) -> None:
    for name in names:
        if name not in PASSES:
            raise UnsupportedError(f"unknown pass {name!r}: choose from {', '.join(PASSES)}")
        import_module(f"idxc.passes.{name.replace('-', '_')}").run(module, target)
        if verify:
            module.verify()


def compile_module(
    module: ModuleOp, target: Target, grad: bool = False, jvp: bool = False
) -> Program:
    """Lower a verified module, in place, to kernels and the host steps that launch them."""
    run_passes(module, ["differentiate"] * grad + ["jvp"] * jvp, target, verify=False)
    compile_tensors(module, target)
    return compile_kernels(module, target)


def compile_tensors(
    module: ModuleOp, target: Target, passes: Iterable[str] = TENSOR_PASSES
) -> None:
    """The first half, for a module that has all its derivatives."""
    for function in functions(module):
        drop_cofactors(function.body.block)
    run_passes(module, passes, target, verify=False)


def compile_kernels(module: ModuleOp, target: Target) -> Program:
    """The second half, for a module that has been through `TENSOR_PASSES`."""
    run_passes(module, KERNEL_PASSES, target, verify=False)
    module.verify()  # only once, since it costs as much as a pass
    return replace(generate(module, target), gradients=gradients_in(module), jvps=jvps_in(module))
