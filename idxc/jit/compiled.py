"""A function of a module, callable on tensors. It and its derivatives compile on first use."""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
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
    counts_in,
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
from idxc.dialects.data_sizes import binds_in
from idxc.dialects.sizes import Size, names_in
from idxc.dialects.types import is_tensor
from idxc.dialects.verifier import bound_names
from idxc.dialects.volatile import SnapshotOp, volatile_of
from idxc.garbage import collecting_rarely
from idxc.jit import lowered
from idxc.pipeline import FUSED, PREPARED, SPLIT, compile_schedules, lower
from idxc.program.artifact import Program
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
@collecting_rarely()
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
@collecting_rarely()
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
    return _run_of(program)


def _run_of(program: Program) -> Run:
    [run] = load_functions(program).values()
    vars(run)["program"] = program
    return run


@collecting_rarely()
def load_kept(key: Hashable, make: Callable[[], tuple[list[Run], T]]) -> tuple[list[Run], T]:
    """What `make` loads, and the facts that it gives, from an earlier process if one kept them."""
    if kept := lowered.recall(key):
        return [*map(_run_of, kept[0])], kept[1]
    runs, facts = make()
    if all(programs := [getattr(run, "program", None) for run in runs]):
        lowered.keep(key, (programs, facts))
    return runs, facts


def digest_of(function: FuncOp | str) -> str:
    return hashlib.sha256(str(function).encode()).hexdigest()


@dataclass(frozen=True)
class Deferred:
    """A function that is not made unless something has to be lowered. Its key decides it."""

    key: Hashable
    make: Callable[[], FuncOp]

    @cached_property
    def function(self) -> FuncOp:
        return self.make()


@dataclass(frozen=True)
class _Outline:
    """What is known of a gradient's two halves, once they are lowered."""

    kinds: tuple[bool, ...]
    saved: Positions
    needs: dict[int, Positions] | None
    places: dict[int, int]
    exposed: Positions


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
        function: FuncOp | Deferred,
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
        self.source, self.is_separate = function, is_separate
        self.settings: dict[str, Any] = {"target": target, "atomics": atomics, "device": device}
        self.settings["tunes"] = tunes
        self._made: dict[Hashable, Any] = {}

        def describe() -> tuple[Interface, bool]:
            made = self.function
            kinds, gives = (tuple(map(is_tensor, vs)) for vs in (made.args, results_of(made)))
            found = influences(made, through_masks=is_derived)
            found = tuple(map(or_, found, (*paths, *[frozenset[int]()] * len(found))))
            is_plain = all(gives) and not any(op.regions for op in body_of(made))
            is_plain &= not (counts_in(made) and unbound_names(made.args, (), results_of(made)))
            return Interface(made.sym_name.data, kinds, gives, found), is_plain

        if isinstance(function, Deferred):
            key = function.key, [*map(sorted, paths)], is_derived
            interface, self.can_be_traced = lowered.recalled(repr(key), describe)
        else:
            interface, self.can_be_traced = describe()
        super().__init__(interface, device)

    @property
    def function(self) -> FuncOp:
        return self.source.function if isinstance(self.source, Deferred) else self.source

    @cached_property
    def key(self) -> Hashable:
        """All that decides what is lowered from it, but for the target."""
        source = self.source
        own = source.key if isinstance(source, Deferred) else digest_of(source)
        facts = own, [*map(sorted, self.interface.influences)], self.is_separate
        return digest_of(repr(facts))

    def __repr__(self) -> str:
        return f"<idxc function @{self.interface.name}: {self.function.function_type}>"

    def remember(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._made:
            self._made.setdefault(key, make())
        made: T = self._made[key]
        return made

    def derive(self, how: Hashable, transform: Callable[[], FuncOp]) -> CompiledModule:
        return CompiledModule(
            Deferred((self.key, how), transform), **self.settings, is_derived=True
        )

    def target_for(self, device: torch.device) -> Target:
        target = target_for(device, self.settings["target"], self.settings["atomics"])
        return replace(target, tunes=True) if self.settings["tunes"] else target

    def places_in(
        self, forward: FuncOp, target: Target, inputs: Positions = (), saved: Positions = ()
    ) -> dict[int, int]:
        """The results of a lowered primal or forward that can overwrite an argument each."""
        return {}

    def overwriting(self, run: Run, places: dict[int, int], count: int, is_recorded: bool) -> Run:
        """`run`, which has `count` results, with those in their places."""
        return run

    def load(self, how: Hashable, target: Target, make: Callable[[], FuncOp]) -> Run:
        """`make` gives a function that is ready to fuse."""
        key = self.key, how, target.key
        return load_kept(key, lambda: ([load_function(make(), target)], None))[0][0]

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

        def lower_primal() -> tuple[list[Run], dict[int, int]]:
            [function] = lower_tensors(self.function, target)
            return [load_function(function, target)], self.places_in(function, target)

        def make() -> Run:
            [run], places = load_kept((self.key, "primal", target.key), lower_primal)
            return self.overwriting(run, places, len(self.interface.influences), False)

        return self.remember(("primal", target), make)

    def with_snapshots(self, inputs: Positions) -> FuncOp:
        return self.remember(("snapshots", inputs), lambda: with_snapshots(self.function, inputs))

    def showing_snapshots(self, inputs: Positions) -> CompiledModule:
        def make() -> CompiledModule:
            return self._showing(inputs, **self.settings, paths=self.interface.influences)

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
        target = self.target_for(device)
        how = "split", inputs, target.key

        @cache
        def halves() -> tuple[FuncOp, FuncOp, bool]:
            can_reuse = self.can_be_traced and may_reuse(self.joint(inputs))
            # Halves that may be differentiated again keep their hints.
            skipped = ["drop-cofactors"] * can_reuse
            forward, backward = lower_tensors(self.joint(inputs), target, skipped)
            return forward, backward, can_reuse

        def lower_forward() -> tuple[list[Run], _Outline]:
            forward, backward, can_reuse = halves()
            count, saved = len(self.interface.influences), positions_of(backward, "saved")
            exposed = worth_reusing(forward, backward, count) if can_reuse else ()
            kinds = tuple(map(is_tensor, results_of(forward)))
            fused = forward.clone() if exposed else forward
            run, kept = load_function(fused, target), self.residuals(inputs, inputs).kept
            places = self.places_in(fused, target, inputs, (*saved, *kept))
            needs = self._needs(inputs, backward)
            return [run], _Outline(kinds, saved, needs, places, () if places else exposed)

        def backward(wanted: Positions, present: Positions) -> FuncOp:
            return backward_for(halves()[1], wanted, present)

        def load_backward(*asked: Positions) -> Run:
            return self.load((how, asked), target, partial(backward, *asked))

        def differentiable(*asked: Positions) -> Run:
            return self.derive((how, asked), partial(backward, *asked)).call

        def merged(kept: Positions, residuals: Residuals, *asked: Positions) -> Run:
            def make() -> FuncOp:
                made = vjp_from_saved(halves()[0], kept, self._size_types(residuals), *asked)
                return lower_tensors(made, target)[0]

            return self.load((how, kept, residuals, asked), target, make)

        @cache
        def whole() -> CompiledModule:
            forward = Deferred((self.key, how), lambda: halves()[0])
            return CompiledModule(forward, **self.settings, paths=self.interface.influences)

        [run], found = load_kept((self.key, how), lower_forward)
        run = self.overwriting(run, found.places, len(found.kinds), True)
        reuse = Reuse(found.exposed, whole, cache(differentiable), cache(merged))
        rest = tuple(found.places), reuse if found.exposed else None, found.needs
        return Split(run, found.kinds, found.saved, load_backward, *rest)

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
            wanted = [*results_of(joint)[-len(inputs) :], *counts_in(joint)]
            _, sources = ancestors(wanted, places.__contains__)
            kept = [value for value in places if value in sources or not is_tensor(value)]
            names = unbound_names(kept, binds_in(joint.body.block), arguments)
            extents = tuple(map(self._extents.__getitem__, names))
            hidden = [(k, result.owner) for k, result in enumerate(results) if k >= count]
            copied = [(k, op.source) for k, op in hidden if isinstance(op, SnapshotOp)]
            copies = tuple(
                (k, source.index) for k, source in copied if isinstance(source, BlockArgument)
            )
            positions = tuple(places[value] for value in kept)
            return Residuals(positions, extents, taken_for, influences(whole)[count:], copies)

        how = "residuals", inputs, taken_for
        return self.remember(how, lambda: lowered.recalled((self.key, how), make))

    def _recomputed(self, residuals: Residuals, inputs: Positions, outputs: Positions) -> FuncOp:
        whole, sizes = self.with_snapshots(residuals.taken_for), self._size_types(residuals)
        return vjp_from_saved(whole, residuals.kept, sizes, inputs, outputs)

    def pullback(self, residuals: Residuals, inputs: Positions, outputs: Positions) -> Run:
        how = "pullback", residuals, inputs, outputs
        make = partial(self.derive, how, partial(self._recomputed, *how[1:]))
        return self.remember(how, make).call

    def pushforward(self, inputs: Positions, outputs: Positions) -> Run:
        def transform() -> FuncOp:
            joint = jvp_function(self.function, f"{self.interface.name}_jvp", inputs, outputs)
            return restrict(joint, joint.args, results_of(joint)[-len(outputs) :])

        how = "pushforward", inputs, outputs
        return self.remember(how, partial(self.derive, how, transform)).call

    def batched(self, mapped: Positions, innermost: bool) -> tuple[Run, tuple[bool, ...]]:
        def make() -> tuple[Run, tuple[bool, ...]]:
            size = self.fresh_size("_batch")
            function, has_axis = batch_function(self.function, mapped, size, innermost)
            return self.derive(how, lambda: function).call, has_axis

        how = "batched", mapped, innermost
        return self.remember(how, make)

    def fresh_size(self, name: str) -> Size:
        taken = bound_names(self.function)
        while name in taken:
            name += "_"
        return Size.named(name)
