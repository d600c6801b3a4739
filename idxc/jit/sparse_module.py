"""A compiled module whose tables get sparse gradients, already coalesced."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, cast

import torch
from torch import Tensor
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from idxc.autodiff.functions import restrict, results_of
from idxc.autodiff.links import link, positions_of
from idxc.autodiff.saved import backward_for, from_saved
from idxc.autodiff.snapshots import with_snapshots
from idxc.autodiff.sparse import sparse_vjp, summed_by_id
from idxc.dialects.builder import Builder, functions, returned
from idxc.dialects.elementwise import ConstantOp
from idxc.dialects.lookup import lookups_in
from idxc.dialects.types import is_tensor
from idxc.jit import lowered
from idxc.jit.coalesce import merge_duplicates, sparse_rows
from idxc.jit.compiled import (
    CompiledModule,
    Deferred,
    digest_of,
    load_function,
    load_kept,
    lower_tensors,
)
from idxc.pipeline import DERIVED, PREPARED, lower
from idxc.runtime.autograd import Positions, Residuals, Run, Split
from idxc.runtime.occupied import Occupied, last_row, occupied
from idxc.targets import Target, find_target
from idxc.torch_private import is_transformed

_ORIGIN = "a sparse gradient"


def module_for(function: FuncOp, **settings: Any) -> CompiledModule:
    return (SparseModule if lookups_in(function) else CompiledModule)(function, **settings)


@dataclass(frozen=True)
class _Parts:
    """Where the gradients of some inputs come from, for some cotangents."""

    dense: list[int]  # the inputs that have a dense part
    sparse: dict[int, list[int]]  # the tables, each with the lookups that its gradient comes from

    @staticmethod
    def of(inputs: Positions, tables: Positions, gradients: Sequence[SSAValue]) -> _Parts:
        """`gradients` are those of the inputs, and then of the lookups in these tables."""
        is_reached = [
            not isinstance(value.owner, ConstantOp) or value.owner.value != 0 for value in gradients
        ]
        dense = [i for i, has in zip(inputs, is_reached, strict=False) if has or i not in tables]
        sparse = {}
        for table in dict.fromkeys(tables):
            own = [k for k, other in enumerate(tables) if other == table]
            # Eager lists no row of a lookup that the loss does not depend on.
            reached = [k for k in own if is_reached[len(inputs) + k]]
            if reached or table not in dense:
                sparse[table] = reached or own
        return _Parts(dense, sparse)

    def gradients(
        self, inputs: Positions, dense: Sequence[Tensor], sparse: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        found = dict(zip(self.dense, dense, strict=True))
        for table, rows in zip(self.sparse, sparse, strict=True):
            found[table] = found[table] + rows if table in found else rows
        return tuple(found[i] for i in inputs)


@dataclass(frozen=True)
class _Backward:
    parts: _Parts
    ids: FuncOp  # gives each table's ids, and then each one's height
    sums: FuncOp  # also takes their plans, and gives the dense parts and then the tables' rows


def _dense(marked: FuncOp) -> FuncOp:
    dense = ModuleOp([marked.clone()])
    return next(functions(lower(dense, find_target(), start_after=PREPARED, stop_after=DERIVED)))


class SparseModule(CompiledModule):
    """`marked` holds `idx.sparse_lookup`. Under `torch.func` the gradients are dense."""

    def __init__(self, marked: FuncOp | Deferred, **settings: Any) -> None:
        if not isinstance(source := marked, Deferred):
            source = Deferred(digest_of(source), partial(cast, FuncOp, marked))
        self._source = source
        super().__init__(Deferred((source.key, "dense"), lambda: _dense(self.marked)), **settings)
        self.can_be_traced = False

    @property
    def marked(self) -> FuncOp:
        return self._source.function

    @cached_property
    def is_padded(self) -> bool:
        def look() -> bool:
            return any(op.padding >= 0 for op in lookups_in(self.marked))

        return lowered.recalled((self.key, "is padded"), look)

    def _marked(self, inputs: Positions) -> FuncOp:
        return self.remember(("marked", inputs), lambda: with_snapshots(self.marked, inputs))

    def with_snapshots(self, inputs: Positions) -> FuncOp:
        if self._marked(inputs) is self.marked:
            return self.function
        return self.remember(("snapshots", inputs), lambda: _dense(self._marked(inputs)))

    def _showing(self, inputs: Positions, **settings: Any) -> CompiledModule:
        return SparseModule(self._marked(inputs), **settings)

    def _halves(self, inputs: Positions, target: Target) -> tuple[FuncOp, FuncOp, Positions]:
        """The backward's results are numbered as if each were the gradient of an argument."""
        name, outputs = self.interface.name, self.interface.outputs_of(inputs)
        joint, first = (
            sparse_vjp(self._marked(inputs), f"{name}_vjp", inputs, outputs),
            len(self.marked.args),
        )
        numbers = (*inputs, *range(first, first + 3 * len(joint.tables)))
        linked = link(joint.function, "vjp", name, inputs=numbers, outputs=outputs)
        forward, backward = lower_tensors(linked, target)
        return forward, backward, joint.tables

    def _backward(
        self, backward: FuncOp, tables: Positions, wanted: Positions, present: Positions
    ) -> _Backward:
        own = [k for k, table in enumerate(tables) if table in wanted]
        half = backward_for(backward, [*wanted, *(len(self.marked.args) + k for k in own)], present)
        gradients = results_of(half)
        parts = _Parts.of(wanted, tuple(tables[k] for k in own), gradients)
        dense = [gradients[wanted.index(i)] for i in parts.dense]
        rows = [[gradients[len(wanted) + n] for n in lookups] for lookups in parts.sparse.values()]

        whole, count = backward.clone(), len(tables)
        listed, b = results_of(whole)[-2 * count :], Builder.before(returned(whole))
        chosen = [[own[n] for n in lookups] for lookups in parts.sparse.values()]
        ids = [b.concat([listed[k] for k in lookups], 0) for lookups in chosen]
        heights = [listed[count + lookups[0]] for lookups in chosen]
        saved, outputs = len(positions_of(whole, "saved")), positions_of(whole, "outputs")
        given = [*whole.args[:saved], *(whole.args[saved + outputs.index(k)] for k in present)]
        listing = restrict(whole, given, [*ids, *heights])
        return _Backward(parts, listing, summed_by_id(half, dense, rows))

    def described(self, device: torch.device, inputs: Positions) -> list[FuncOp]:
        forward, backward, tables = self._halves(inputs, self.target_for(device))
        present = self.interface.outputs_of(inputs)
        return [forward, self._backward(backward, tables, inputs, present).sums]

    def split(self, device: torch.device, inputs: Positions) -> Split:
        target = self.target_for(device)
        key = self.key, "split", inputs, target.key
        halves = cache(partial(self._halves, inputs, target))

        def lower_forward() -> tuple[list[Run], tuple[Any, ...]]:
            forward, backward, tables = halves()
            kinds = tuple(map(is_tensor, results_of(forward)))
            facts = kinds, positions_of(backward, "saved"), tables, self._needs(inputs, backward)
            return [load_function(forward, target)], facts

        def lower_backward(wanted: Positions, present: Positions) -> tuple[list[Run], _Parts]:
            made = self._backward(halves()[1], tables, wanted, present)
            ready = (lower_tensors(function, target)[0] for function in (made.ids, made.sums))
            return [load_function(function, target) for function in ready], made.parts

        def load_backward(wanted: Positions, present: Positions) -> Run:
            how = key, wanted, present
            if set(wanted).isdisjoint(tables):
                return self.load(how, target, lambda: backward_for(halves()[1], wanted, present))
            runs, parts = load_kept(how, partial(lower_backward, wanted, present))
            return self._joined(runs, parts, wanted, target)

        [run], (kinds, saved, tables, needs) = load_kept(key, lower_forward)
        return Split(run, kinds, saved, load_backward, needs=needs)

    def _joined(self, runs: list[Run], parts: _Parts, wanted: Positions, target: Target) -> Run:
        (list_ids, add_up), count = runs, len(parts.sparse)

        def gradient(found: Occupied, sums: Tensor, height: int) -> Tensor:
            if self.is_padded and last_row(target.name, found) == height:
                return sparse_rows(found.rows[:-1], sums[:-1], height)
            return sparse_rows(found.rows, sums, height)

        def run(*arguments: Any, donated: list[Any] | None = None) -> tuple[Any, ...]:
            given = donated or [*arguments]
            listed = list_ids(*given)
            heights, bounds = listed[count:], [height + 1 for height in listed[count:]]
            found = occupied(target.name, listed[:count], bounds, _ORIGIN) if count else []
            given += [plan for _, plan in found]
            results = add_up(donated=given)
            sparse = [*map(gradient, found, results[len(parts.dense) :], heights)]
            return parts.gradients(wanted, results[: len(parts.dense)], sparse)

        return run

    def pullback(self, residuals: Residuals, inputs: Positions, outputs: Positions) -> Run:
        if is_transformed():
            return super().pullback(residuals, inputs, outputs)
        key = ("sparse pullback", residuals, inputs, outputs)
        return self.remember(key, lambda: self._pullback(residuals, inputs, outputs))

    def _pullback(self, residuals: Residuals, inputs: Positions, outputs: Positions) -> Run:
        """Its module keeps the lookups, so that a second derivative is sparse too."""
        marked = self._marked(residuals.taken_for)
        joint = sparse_vjp(marked, f"{self.interface.name}_vjp", inputs, outputs)
        function, count = joint.function, len(joint.tables)
        gradients = results_of(function)[len(results_of(marked)) :]
        parts = _Parts.of(inputs, joint.tables, gradients[: len(inputs) + count])
        results = [*(gradients[inputs.index(i)] for i in parts.dense), *gradients[len(inputs) :]]
        sizes = self._size_types(residuals)
        derived = from_saved(function, len(marked.args), residuals.kept, sizes, results)
        module = module_for(derived, **self.settings, is_derived=True)

        def merged(lookups: list[int], listed: Sequence[Any]) -> Tensor:
            rows = torch.cat([listed[k].reshape(-1, listed[k].shape[-1]) for k in lookups])
            ids, height = (
                torch.cat([listed[count + k] for k in lookups]),
                listed[2 * count + lookups[0]],
            )
            pair = merge_duplicates(ids, rows, height + 1, _ORIGIN, self.target_for(ids.device))
            return sparse_rows(*pair, height, self.is_padded)

        def run(*values: Any) -> tuple[Any, ...]:
            found, first = module.call(*values), len(parts.dense)
            sparse = [merged(lookups, found[first:]) for lookups in parts.sparse.values()]
            return parts.gradients(inputs, found[:first], sparse)

        return run
