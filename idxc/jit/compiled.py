"""A function of a module, callable on tensors. It and its derivatives compile on first use."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from functools import cache, cached_property
from operator import or_
from typing import Any, TypeVar

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, BlockArgument, SSAValue

from idxc.autodiff.batch import batch_function
from idxc.autodiff.derive import jvp_function, vjp_function
from idxc.autodiff.functions import (
    ancestors,
    body_of,
    dims_of,
    influences,
    restrict,
    results_of,
    size_type,
    unbound_names,
)
from idxc.autodiff.links import link, positions_of
from idxc.autodiff.saved import (
    backward_for,
    may_reuse,
    read_by_seeds,
    vjp_from_saved,
    worth_reusing,
)
from idxc.autodiff.snapshots import with_snapshots
from idxc.dialects.builder import functions
from idxc.dialects.sizes import Size, names_in
from idxc.dialects.types import is_tensor
from idxc.dialects.volatile import SnapshotOp, volatile_of
from idxc.pipeline import FUSED, PREPARED, SPLIT, compile_schedules, lower
from idxc.runtime import progress
from idxc.runtime.autograd import Differentiable, Interface, Positions, Residuals, Reuse, Run, Split
from idxc.runtime.host import load_functions
from idxc.targets import Target, find_target

T = TypeVar("T")
Influences = tuple[frozenset[int], ...]


@progress.stage("rewriting")
def prepare(function: FuncOp) -> FuncOp:
    """After the passes that derivatives should follow, which ask nothing of the target.

    It consumes `function`.
    """
    [prepared] = _detached(lower(ModuleOp([function]), find_target(), stop_after=PREPARED))
    return prepared


@progress.stage("rewriting")
def lower_tensors(function: FuncOp, target: Target, skip: Collection[str] = ()) -> list[FuncOp]:
    """A copy of `function`, ready to fuse. A joint gradient comes out as its two halves."""
    module = ModuleOp([function.clone()])
    _debug("before lowering", module)
    return _detached(lower(module, target, start_after=PREPARED, stop_after=SPLIT, skip=skip))


def _detached(module: ModuleOp) -> list[FuncOp]:
    found = list(functions(module))
    for function in found:
        function.detach()
    return found


@progress.stage("fusing")
def load_function(function: FuncOp, target: Target) -> Run:
    """Fuse and build, in place, what `lower_tensors` gave."""
    module = lower(ModuleOp([function]), target, start_after=SPLIT, stop_after=FUSED)
    return load_kernels(module, target)


def load_kernels(module: ModuleOp, target: Target) -> Run:
    """Schedule and build, in place, a module of one function that is already fused."""
    _debug(f"lowered for {target.name}", module)
    program = compile_schedules(module, target)
    for kernel in program.kernels if debug_level() > 1 else ():
        if kernel.kind == "fused":
            print(f"// ----- idxc: {kernel.name}\n{kernel.source}", file=sys.stderr, flush=True)
    [run] = load_functions(program).values()
    return run


def target_for(device: torch.device, name: str | None, atomics: bool = False) -> Target:
    if device.type == "cpu" and name in (None, "cpu"):
        return find_target("cpu")
    from idxc.runtime import gpu

    return gpu.target_for(device, name, atomics)


def debug_level() -> int:
    """IDXC_DEBUG=1 prints each function before and after lowering; 2 adds generated source."""
    setting = os.environ.get("IDXC_DEBUG") or "0"
    return int(setting) if setting.isdigit() else 1


def _debug(title: str, module: ModuleOp) -> None:
    if debug_level():
        print(f"// ----- idxc: {title}\n{module!s}", file=sys.stderr, flush=True)


class CompiledModule(Differentiable):
    """`function` is at the tensor level, and is never changed.

    `paths` gives each result more arguments to have a gradient for, which is then zeros. If it
    `is_separate`, each result is a node of its own to autograd.
    """

    def __init__(
        self,
        function: FuncOp,
        *,
        target: str | None = None,
        atomics: bool = True,
        device: torch.device | None = None,
        paths: Influences = (),
        is_derived: bool = False,
        tunes: bool = False,
        is_separate: bool = False,
    ) -> None:
        if target is not None:
            find_target(target)
        kinds, gives = (tuple(map(is_tensor, vs)) for vs in (function.args, results_of(function)))
        found = influences(function, through_masks=is_derived)
        found = tuple(map(or_, found, paths)) if paths else found
        super().__init__(Interface(function.sym_name.data, kinds, gives, found), device)
        self.function, self.is_separate = function, is_separate
        self.settings: dict[str, Any] = {"target": target, "atomics": atomics, "device": device}
        self.settings["tunes"] = tunes
        self.can_be_traced = all(gives) and not any(op.regions for op in body_of(function))
        self._made: dict[Hashable, Any] = {}

    def __repr__(self) -> str:
        return f"<idxc function @{self.interface.name}: {self.function.function_type}>"

    def remember(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._made:
            self._made.setdefault(key, make())
        made: T = self._made[key]
        return made

    def derive(self, transform: Callable[[FuncOp], FuncOp]) -> CompiledModule:
        return CompiledModule(transform(self.function), **self.settings, is_derived=True)

    def target_for(self, device: torch.device) -> Target:
        target = target_for(device, self.settings["target"], self.settings["atomics"])
        return replace(target, tunes=True) if self.settings["tunes"] else target

    def load(
        self, function: FuncOp, target: Target, inputs: Positions = (), saved: Positions = ()
    ) -> tuple[Run, Positions]:
        """The primal, or the forward for `inputs`, and which results overwrite their arguments."""
        return load_function(function, target), ()

    def call_traced(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        from idxc.jit.torch_op import call_traced

        return call_traced(self, arguments)

    def sizes_in(self, arguments: Sequence[Any]) -> dict[str, Any]:
        """The value that these arguments give each size's name."""
        return {
            name: arguments[i].shape[axis] if self.interface.is_tensor[i] else arguments[i]
            for name, (i, axis) in self._extents.items()
        }

    def primal(self, device: torch.device) -> Run:
        target = self.target_for(device)

        def make() -> Run:
            return self.load(lower_tensors(self.function, target)[0], target)[0]

        return self.remember(("primal", target), make)

    def with_snapshots(self, inputs: Positions) -> FuncOp:
        return self.remember(("snapshots", inputs), lambda: with_snapshots(self.function, inputs))

    def showing_snapshots(self, inputs: Positions) -> CompiledModule:
        def make() -> CompiledModule:
            whole, paths = self.with_snapshots(inputs), self.interface.influences
            paths += (frozenset(),) * (len(results_of(whole)) - len(paths))
            return self._showing(inputs, **self.settings, paths=paths)

        if self.with_snapshots(inputs) is self.function:
            return self
        return self.remember(("showing", inputs), make)

    def _showing(self, inputs: Positions, **settings: Any) -> CompiledModule:
        return CompiledModule(self.with_snapshots(inputs), **settings)

    def joint(self, inputs: Positions) -> FuncOp:
        name, outputs = self.interface.name, self.interface.outputs_of(inputs)
        return self.remember(
            ("joint", inputs),
            lambda: link(
                vjp_function(self.with_snapshots(inputs), f"{name}_vjp", inputs, outputs),
                "vjp",
                name,
                inputs=inputs,
                outputs=outputs,
            ),
        )

    def described(self, device: torch.device, inputs: Positions) -> list[FuncOp]:
        """Copies of what a call compiles, if it wants the gradients of `inputs`."""
        return [self.joint(inputs).clone()]

    def split(self, device: torch.device, inputs: Positions) -> Split:
        target, joint = self.target_for(device), self.joint(inputs)
        can_reuse = self.can_be_traced and may_reuse(joint)
        # Halves that may be differentiated again keep their hints.
        forward, backward = lower_tensors(joint, target, ["drop-cofactors"] * can_reuse)
        saved = positions_of(backward, "saved")

        def load_backward(wanted: Positions, present: Positions) -> Run:
            return load_function(backward_for(backward, wanted, present), target)

        kinds = tuple(map(is_tensor, results_of(forward)))
        reuse, count = None, len(self.interface.influences)
        if can_reuse and (exposed := worth_reusing(forward, backward, count)):
            reuse = self._reuse(forward.clone(), backward, target, exposed)
        kept = (*saved, *self.residuals(inputs, inputs).kept)
        run, overwritten = self.load(forward, target, inputs, kept)
        reuse, needs = None if overwritten else reuse, self._needs(inputs, backward)
        return Split(run, kinds, saved, load_backward, overwritten, reuse, needs)

    def _needs(self, inputs: Positions, backward: FuncOp) -> dict[int, Positions] | None:
        """For each separate result, the values that its derivatives of any order read."""
        outputs, first = self.interface.outputs_of(inputs), len(self.function.args)
        if not self.is_separate or len(outputs) < 2:
            return None
        saved, residuals = positions_of(backward, "saved"), self.residuals(inputs, inputs)
        direct = read_by_seeds(backward, backward.args[len(saved) :], backward.args[: len(saved)])
        seeded = self._seeded(inputs, inputs)
        again = self._recomputed(residuals, inputs, seeded)
        found = read_by_seeds(again, again.args[-len(seeded) :], again.args[: len(residuals.kept)])
        reads = {
            first + k: {residuals.kept[n] for n in own}
            for k, own in zip(seeded, found, strict=True)
        }
        needs = {}
        for k, own in zip(outputs, direct, strict=True):
            needed = {saved[n] for n in own} | reads[first + k]
            # A second derivative goes on from each result that the first reads.
            while more := set[int]().union(*(reads.get(p, ()) for p in needed)) - needed:
                needed |= more
            needs[k] = tuple(sorted(needed))
        return needs

    def _reuse(
        self, forward: FuncOp, backward: FuncOp, target: Target, exposed: Positions
    ) -> Reuse:
        paths = self.interface.influences
        paths += (frozenset(),) * (len(results_of(forward)) - len(paths))

        def differentiable(wanted: Positions, present: Positions) -> Run:
            return self.derive(lambda _: backward_for(backward, wanted, present)).call

        def merged(
            kept: Positions, residuals: Residuals, wanted: Positions, present: Positions
        ) -> Run:
            made = vjp_from_saved(forward, kept, self._size_types(residuals), wanted, present)
            return load_function(lower_tensors(made, target)[0], target)

        whole = CompiledModule(forward, **self.settings, paths=paths)
        return Reuse(exposed, whole, cache(differentiable), cache(merged))

    def _size_types(self, residuals: Residuals) -> list[Attribute]:
        dims = [dims_of(self.function.args[i].type)[axis] for i, axis in residuals.extents]
        return [*map(size_type, names_in(*dims))]

    @cached_property
    def _extents(self) -> dict[str, tuple[int, int]]:
        """For each size's name, an argument and an axis that have it."""
        return {
            dim.name: (argument.index, axis)
            for argument in self.function.args
            for axis, dim in enumerate(dims_of(argument.type))
            if isinstance(dim, Size) and dim.name
        }

    def _seeded(self, inputs: Positions, taken_for: Positions) -> Positions:
        """The results that can have a cotangent, snapshots included."""
        count = len(self.interface.influences)
        hidden = enumerate(influences(self.with_snapshots(taken_for))[count:], count)
        snapshots = (k for k, found in hidden if not found.isdisjoint(inputs))
        return (*self.interface.outputs_of(inputs), *snapshots)

    def residuals(self, inputs: Positions, taken_for: Positions) -> Residuals:
        def make() -> Residuals:
            whole, count = self.with_snapshots(taken_for), len(self.interface.influences)
            seeded, first = self._seeded(inputs, taken_for), len(whole.args)
            if taken_for == inputs and seeded == self.interface.outputs_of(inputs):
                joint = self.joint(inputs)
            else:
                joint = vjp_function(whole, self.interface.name, inputs, seeded)
            arguments, results = joint.args[:first], results_of(joint)[: -len(inputs)]
            places: dict[SSAValue, int] = {argument: argument.index for argument in arguments}
            for k, result in enumerate(results):
                if isinstance(result.owner, SnapshotOp) and k not in volatile_of(whole).results:
                    places.setdefault(result, first + k)
            _, sources = ancestors(results_of(joint)[-len(inputs) :], places.__contains__)
            kept = [value for value in places if value in sources or not is_tensor(value)]
            extents = tuple(self._extents[name] for name in unbound_names(kept, (), arguments))
            hidden = [(k, result.owner) for k, result in enumerate(results) if k >= count]
            copied = [(k, op.source) for k, op in hidden if isinstance(op, SnapshotOp)]
            copies = tuple(
                (k, source.index) for k, source in copied if isinstance(source, BlockArgument)
            )
            positions = tuple(places[value] for value in kept)
            return Residuals(positions, extents, taken_for, influences(whole)[count:], copies)

        return self.remember(("residuals", inputs, taken_for), make)

    def _recomputed(self, residuals: Residuals, inputs: Positions, outputs: Positions) -> FuncOp:
        whole, sizes = self.with_snapshots(residuals.taken_for), self._size_types(residuals)
        return vjp_from_saved(whole, residuals.kept, sizes, inputs, outputs)

    def pullback(self, residuals: Residuals, inputs: Positions, outputs: Positions) -> Run:
        def make() -> CompiledModule:
            return self.derive(lambda _: self._recomputed(residuals, inputs, outputs))

        return self.remember(("pullback", residuals, inputs, outputs), make).call

    def pushforward(self, inputs: Positions, outputs: Positions) -> Run:
        def transform(function: FuncOp) -> FuncOp:
            joint = jvp_function(function, f"{self.interface.name}_jvp", inputs, outputs)
            return restrict(joint, joint.args, results_of(joint)[-len(outputs) :])

        return self.remember(("pushforward", inputs, outputs), lambda: self.derive(transform)).call

    def batched(self, mapped: Positions, innermost: bool) -> tuple[Run, tuple[bool, ...]]:
        def make() -> tuple[Run, tuple[bool, ...]]:
            size = self.fresh_size("_batch")
            _, has_axis = batch_function(self.function, mapped, size, innermost)
            module = self.derive(lambda f: batch_function(f, mapped, size, innermost)[0])
            return module.call, has_axis

        return self.remember(("batched", mapped, innermost), make)

    def fresh_size(self, name: str) -> Size:
        taken = unbound_names((), (), self.function.args)
        while name in taken:
            name += "_"
        return Size.named(name)
