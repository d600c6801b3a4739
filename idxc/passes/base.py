"""What every pass shares: its options, and which phases of a module it takes."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from idxc.dialects.builder import functions
from idxc.dialects.data_sizes import order_stages
from idxc.dialects.inference import name_sizes
from idxc.errors import UnsupportedError
from idxc.passes.instrumentation import running
from idxc.targets import Target, find_target

SCHEDULED_FOR = "idx.scheduled_for"


@dataclass(frozen=True)
class IdxPass(ModulePass):
    """The options are those of `idxc opt`: `xdsl-opt` takes `fuse{target=hip arch=gfx90a}`."""

    target: str = "cpu"
    arch: str | None = None
    atomics: bool = True

    summary: ClassVar[str] = ""  # its line in `idxc opt --list-passes`
    # What it does with a module that is already scheduled: "skips", "refuses" or "runs".
    once_scheduled: ClassVar[str] = "skips"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        name_sizes(op)  # as idxc's own reader does
        self.apply_for(op, find_target(self.target, self.arch, self.atomics))

    def apply_for(self, module: ModuleOp, target: Target) -> None:
        """For a verified module whose sizes have names."""
        scheduled = module.attributes.get(SCHEDULED_FOR)
        if scheduled is not None:
            if self.once_scheduled == "refuses":
                raise UnsupportedError(f"{self.name} must come before the module is scheduled")
            if scheduled != (wanted := describe(target)):
                raise UnsupportedError(
                    f"the module was scheduled for {scheduled}, not for {wanted}"
                )
        if scheduled is None or self.once_scheduled == "runs":
            with running(self.name, module):
                self.run(module, target)
                for function in () if SCHEDULED_FOR in module.attributes else functions(module):
                    order_stages(function.body.block)

    @abstractmethod
    def run(self, module: ModuleOp, target: Target) -> None: ...


def describe(target: Target) -> StringAttr:
    words = [target.name]
    if target.architecture.is_gpu:
        words += [target.architecture.name, "with atomics" if target.atomics else "with no atomics"]
    return StringAttr(" ".join(words))


def replace_function(old: FuncOp, new: FuncOp) -> None:
    if new is not old:
        Rewriter.replace_op(old, new)
