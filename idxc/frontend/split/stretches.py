"""Splits Dynamo's graph into stretches that can be recorded, and the nodes between them.

A node between two stretches runs just as Dynamo wrote it, on tensors that are as they would be in
eager. That serves whatever ATen ops cannot say: a hook, a change of grad mode, a custom backward.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import filterfalse, islice, takewhile
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import free_symbols

from idxc import torch_private as private
from idxc.errors import UnsupportedError
from idxc.frontend.importer.hints import note_masks
from idxc.frontend.locations import user_name
from idxc.frontend.options import Options
from idxc.frontend.partition.carve import Carved, carve
from idxc.frontend.partition.keys import draw_from_keys
from idxc.frontend.partition.ownership import is_large_lookup, is_taken_whole
from idxc.frontend.partition.roles import (
    PRODUCTS,
    SPARSE_GRADIENT,
    Role,
    aten,
    has_sparse_gradient,
    needs_eager_steps,
    packet_of,
    role_of,
    tensors_of,
)
from idxc.frontend.record.calls import Calls
from idxc.frontend.record.effects import (
    MAX_INLINE_RUNS,
    Recording,
    apart_from_caller,
    binds_size,
    finish,
    is_plain,
    is_random,
    new_fake,
    parts_of,
    plain_tensors,
    rebuilder,
)
from idxc.frontend.record.recorder import DRAWS, Recorder, new_leaf, run_recorded
from idxc.frontend.record.table_ops import StepRecorder
from idxc.frontend.rules.symbols import SYMBOLIC, symbols_held
from idxc.frontend.split import nodes as dynamo
from idxc.frontend.split.checkpoints import mark_last_save
from idxc.frontend.split.cuda_graphs import wants_cuda_graphs
from idxc.frontend.split.late import put_off_arrivals
from idxc.frontend.split.nodes import example_of, name_of
from idxc.torch_private import OpOverload, tree_leaves, tree_map_only

_TRANSFORM_EDGES = ("crement_nesting", "_dual_level", "_hooks_disable", "_hooks_enable")


@dataclass(eq=False)
class Stretch:
    nodes: list[Node]
    inputs: list[Node]  # of Dynamo's graph, as are the outputs
    outputs: list[Node]
    arguments: list[Any]  # the fakes of the inputs
    returned: list[Any]  # and of the outputs
    constants: dict[Node, Tensor]  # inputs of the recording that the stretch itself makes
    recording: Recording
    is_grad_enabled: bool
    has_autocast: bool
    changed_later: set[Node] = field(default_factory=set)  # inputs that a later node writes to
    carved: Carved = field(init=False)

    @property
    def is_eager(self) -> bool:
        return any(map(_keeps_from_inductor, self.recording.graph.nodes))


@dataclass(eq=False)
class Between:
    node: Node
    reason: str
    bodies: list[SplitGraph]  # of a higher-order op
    is_compiled: bool  # whether idxc's bodies take the place of those


@dataclass(eq=False)
class SplitGraph:
    module: GraphModule
    given: list[Node]  # what is known before anything runs
    parts: list[Stretch | Between]
    has_transform: bool
    written: set[int]  # the storages that it may write to
    rollback: Callable[[Any], Any] | None = None  # wraps its code, if that tests guesses


class _TroubleError(Exception):
    """Holds the position of the node that could not be recorded, and the reason.

    With no reason, the node only has to start another stretch.
    """


class _MixedError(Exception):
    """The stretch has both dense work, and ops that would keep it from Inductor."""


def split(
    module: GraphModule, options: Options, is_transformed: bool, isolates: bool = False
) -> SplitGraph:
    """Where Inductor has work to fuse or to capture, it `isolates` the ops that it cannot take."""
    dynamo.drop_unused_arithmetic(module.graph)
    put_off_arrivals(module.graph)
    note_masks(module.graph)
    splitter = _Splitter(module, options, is_transformed, isolates)
    with apart_from_caller(), ExitStack() as contexts:
        parts = list(splitter.parts(contexts))
        written = _note_changes(
            parts, [*splitter.given, *module.graph.output_node().all_input_nodes]
        )
        stretches = [part for part in parts if isinstance(part, Stretch)]
        nodes = [node for stretch in stretches for node in stretch.recording.graph.nodes]
        if not options.takes_all and is_taken_whole(nodes):
            options = replace(options, takes_all=True, leaves_tuned=True)
        is_eager = [stretch.is_eager for stretch in stretches]
        needs_inductor = not options.takes_all or wants_cuda_graphs(nodes, options)
        is_mixed = options.rest == "inductor" and needs_inductor and any(is_eager) and not isolates
        for stretch, takes_all in zip(stretches, is_eager, strict=True) if not is_mixed else ():
            own = replace(options, takes_all=True) if takes_all and isolates else options
            draw_from_keys(stretch.recording.graph, options)
            stretch.carved = carve(stretch.recording, own)
    if is_mixed:
        return split(module, options, is_transformed, isolates=True)
    has_transform = splitter.has_transform and not splitter.span
    return SplitGraph(module, splitter.given, parts, has_transform, written)


def _note_changes(parts: list[Stretch | Between], ends: list[Node]) -> set[int]:
    """Gives the storages that are written. One that only this graph sees is volatile only then."""
    written: set[int] = set()
    for part in reversed(parts):
        if isinstance(part, Stretch):
            part.changed_later = {n for n in part.inputs if dynamo.storages_of([n]) & written}
            written |= dynamo.storages_of(written_inputs(part))
        else:
            written |= dynamo.storages_of(dynamo.written_by(part.node))
            written.update(*(body.written for body in part.bodies))
    # A node that is run as it is written may keep its tensors, or change them, unless it is a mask.
    opaque = [p.node for p in parts if isinstance(p, Between) and p.reason != dynamo.SIZE_DEPENDS]
    shown = [*ends, *opaque, *(operand for node in opaque for operand in node.all_input_nodes)]
    exposed = written | dynamo.storages_of(shown)
    for part in parts:
        if isinstance(part, Stretch):
            part.recording = _with_exposure(part, exposed)
    return written


def _with_exposure(stretch: Stretch, exposed: set[int]) -> Recording:
    recording = stretch.recording
    places = {id(node.meta["val"]): node for node in recording.inputs}
    places |= {key: output.base for key, output in recording.outputs.items() if key not in places}
    reached, changed = set(stretch.constants), set[Node]()
    values = (*stretch.arguments, *stretch.returned)
    for owner, value in zip((*stretch.inputs, *stretch.outputs), values, strict=True):
        nodes = [places[id(fake)] for fake in plain_tensors(value) if id(fake) in places]
        reached.update(nodes if dynamo.storages_of([owner]) & exposed else ())
        changed.update(nodes if owner in stretch.changed_later else ())
    volatile = (recording.volatile & reached) | (changed if recording.is_tracked else set())
    return replace(recording, volatile=volatile, private=frozenset(places.values()) - reached)


class _Splitter:
    def __init__(
        self, module: GraphModule, options: Options, is_transformed: bool, isolates: bool
    ) -> None:
        self.module, self.options, self.is_transformed = module, options, is_transformed
        self.isolates = isolates
        self.fake_mode = private.TracingContext.get().fake_mode
        nodes = list(module.graph.nodes)[:-1]
        self.given = [*filter(dynamo.is_given, nodes)]
        self.nodes = [*filterfalse(dynamo.is_given, nodes)]
        self.holders: dict[Any, Node] = {}
        for node in reversed([*self.given, *self.nodes]):
            self.holders.update(dict.fromkeys(symbols_held(example_of(node)), node))
        self.reasons = [*map(dynamo.reason_to_leave, self.nodes)]
        self.cuts = dynamo.observed(self.nodes)
        # Dynamo's examples have the shapes that `squeeze_` and the like leave behind.
        changes = [(k, node) for k, node in enumerate(self.nodes) if dynamo.changes_shape(node)]
        self.reshaped = {id(example_of(node)): position for position, node in changes}
        # A transform inside the function is recorded through. If it cannot be, or there is another
        # around it, its own calls are left to torch and the stretches in it get wrapped tensors.
        edges = [k for k, n in enumerate(self.nodes) if name_of(n).endswith(_TRANSFORM_EDGES)]
        self.has_transform = is_transformed or bool(edges)
        self.span = range(edges[0], edges[-1] + 1) if edges and not is_transformed else range(0)

    def parts(self, contexts: ExitStack) -> Iterator[Stretch | Between]:
        for fake, flag in dynamo.flagged_in(self.module.graph).values():
            fake.requires_grad_(flag)  # Dynamo leaves it as it is at the end.
        start = 0
        while start < len(self.nodes):
            end = start
            while end < len(self.nodes) and not self._reason(end):
                end += 1
                if end - 1 in self.cuts and end not in self.span[1:]:
                    break
            if end in self.span and self._reason(end):
                self.span = range(0)
            elif end == start:
                node, reason = self.nodes[start], self._reason(start) or ""
                yield self._between(node, reason)
                dynamo.follow_state(node, contexts)
                start += 1
            else:
                try:
                    stretch = self._record(start, end)
                except _TroubleError as trouble:
                    position, reason = trouble.args
                    if reason is None:
                        self.cuts.add(position - 1)
                    elif position in self.span or (self.span and position == end):
                        self.span = range(0)
                    else:
                        self.reasons[min(position, end - 1)] = reason
                else:
                    yield stretch
                    start = end

    def _reason(self, position: int) -> str | None:
        node = self.nodes[position]
        is_recordable = position in self.span or dynamo.is_tensor_op(node)
        return self.reasons[position] or (None if is_recordable else f"it is in {name_of(node)}")

    def _between(self, node: Node, reason: str) -> Between:
        named = [n for n in node.all_input_nodes if n.op == "get_attr"]
        found = [attrgetter(name_of(n))(self.module) for n in named]
        bodies = [body for body in found if isinstance(body, GraphModule)]
        is_function = name_of(node) == "autograd_function_apply"
        if is_function:
            dynamo.follow_callers_grad_mode(bodies[1])
        elif name_of(node) == dynamo.CHECKPOINT:
            mark_last_save(bodies[0].graph)
        # Autocast is off in a backward pass, but Dynamo traces a custom one with it on.
        is_compiled = name_of(node) == dynamo.CHECKPOINT or (
            is_function and not private.has_autocast()
        )
        with torch.set_grad_enabled(torch.is_grad_enabled() and not is_function):
            splits = [split(body, self.options, self.has_transform) for body in bodies]
        return Between(node, reason, splits, is_compiled)

    def _inputs(self, nodes: list[Node]) -> list[Node]:
        """With whatever holds a symbol that their sizes are made of."""
        inside = set(nodes)
        inputs = [*dict.fromkeys(v for n in nodes for v in n.all_input_nodes if v not in inside)]
        examples = [example_of(node) for node in inputs]
        held = {symbol for example in examples for symbol in symbols_held(example)}
        needed = free_symbols(
            [v for v in tree_leaves(examples) if isinstance(v, (Tensor, *SYMBOLIC))]
        )
        extra = [self.holders[s] for s in sorted(needed - held, key=str) if s in self.holders]
        return [*dict.fromkeys([*inputs, *(node for node in extra if node not in inside)])]

    def _record(self, start: int, end: int) -> Stretch:
        nodes, constants = self.nodes[start:end], dict[Node, Tensor]()
        inputs, inside, position = self._inputs(nodes), set(nodes), start
        kinds = set[str]()  # of the work that it has so far
        outputs = [node for node in nodes if not inside.issuperset(node.users)]

        def fresh(like: Tensor) -> Tensor:
            with private.without_modes(), private.without_overrides(), self.fake_mode:
                if parts := parts_of(like):
                    # At a graph break, torch 2.11 would trace the subclass's own ops, and fail.
                    private.hide_from_dynamo(type(like).__torch_dispatch__)
                    made = {name: fresh(part) for name, part in parts.items()}
                    return rebuilder(like)(made, like.shape, like.stride())
                recorder.add_input(fake := new_fake(like, like.shape, like.stride()))
            return fake

        def lift(real: Tensor) -> Tensor:
            fake = fresh(real)
            constants[[*recorder.inputs][-1]] = real
            return fake

        def run() -> None:
            nonlocal position
            for position, node in enumerate(nodes, start):
                args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                recorder.fixed_trace, recorder.called = node.meta.get("stack_trace"), node.target
                last = next(iter(reversed(recorder.graph.nodes)), None)
                for operand in set(node.all_input_nodes) - inside:
                    if self.reshaped.get(id(example_of(operand)), -1) >= start:
                        raise UnsupportedError("its operand changes shape in place")
                values[node] = dynamo.run_node(node, args, kwargs)
                if getattr(values[node], "dtype", 0) != getattr(example_of(node), "dtype", 0):
                    raise UnsupportedError("it runs under a mode that idxc does not follow")
                with private.without_overrides():
                    added = self._check(recorder, last, position in self.span)
                    for new in added if torch.is_grad_enabled() else ():
                        new.meta["is_large_lookup"] = is_large_lookup(new)
                    if any(map(_keeps_from_inductor, added)):
                        kinds.add("eager")
                    elif any(map(_is_dense_work, added)):
                        kinds.add("dense")
                if self.isolates and len(kinds) > 1:
                    raise _MixedError
            position = end

        is_wrapped = self.is_transformed or any(k in self.span for k in range(start, end))
        kind = Recorder if is_wrapped else partial(StepRecorder, target=self.options.target)
        recorder = kind(lift, MAX_INLINE_RUNS, is_tracking=torch.is_grad_enabled())
        arguments = []
        for node in inputs:
            earlier = len(recorder.inputs)
            arguments.append(tree_map_only(Tensor, fresh, example_of(node)))
            for made in islice(recorder.inputs, earlier, None):
                made.meta["name"] = node.meta.get("name") or user_name(node.name)
        values = dict(zip(inputs, arguments, strict=True))
        try:
            with (
                self.fake_mode.shape_env.ignore_fresh_unbacked_symbols(),
                private.restoring_transforms(),
                torch.set_grad_enabled(torch.is_grad_enabled()),
                Calls(recorder, lambda tensor: tensor),
            ):
                run_recorded(recorder, self.fake_mode, run)
            returned = [values[node] for node in outputs]
            recording = finish(recorder, plain_tensors(returned))
        except private.RestartAnalysis:
            raise
        except _MixedError:
            raise _TroubleError(position, None) from None
        except Exception as error:  # Dynamo has run the node, so torch can.
            if position == end and not isinstance(error, UnsupportedError):
                raise
            raise _TroubleError(position, str(error).partition("\n")[0]) from error
        modes = torch.is_grad_enabled(), private.has_autocast()
        return Stretch(nodes, inputs, outputs, arguments, returned, constants, recording, *modes)

    def _check(self, recorder: Recorder, last: Node | None, is_in_transform: bool) -> list[Node]:
        """The ops after `last`. It refuses those that a recording cannot hold."""
        added = [*takewhile(lambda node: node is not last, reversed(recorder.graph.nodes))]
        for node in added:
            op = node.target
            if binds_size(node):
                raise UnsupportedError(dynamo.SIZE_DEPENDS)
            if has_sparse_gradient(node):
                raise UnsupportedError(SPARSE_GRADIENT)
            if is_random(node) and not self._can_draw(op):
                raise UnsupportedError("it draws random numbers")
            is_strided = op in (aten.as_strided.default, aten.as_strided_scatter.default)
            is_collective = isinstance(op, OpOverload) and "c10d" in op.namespace
            has_effect = node.meta["val"] is None or (op is new_leaf and not is_in_transform)
            has_arrays = all(map(is_plain, tensors_of(node)))
            if is_strided or is_collective or has_effect or not has_arrays:
                raise UnsupportedError(f"it is part of {op}")
        return added

    def _can_draw(self, op: Any) -> bool:
        """An op that reads its operands is a step, if the recording has the op that eager ran."""
        if op in DRAWS:
            return bool(self.span) or not self.has_transform
        return not (self.has_transform or torch.Tag.generated in op.tags)


def _keeps_from_inductor(node: Node) -> bool:
    """Inductor's graphs get copies of their volatile inputs, so they get no large table."""
    return needs_eager_steps(node) or bool(node.meta.get("is_large_lookup"))


def _is_dense_work(node: Node) -> bool:
    return role_of(node) in (Role.FOREIGN, Role.GEMM) or packet_of(node) in PRODUCTS


def written_inputs(stretch: Stretch) -> list[Node]:
    written = {id(write.target.meta["val"]) for write in stretch.recording.writes}
    return [node for k, node in enumerate(stretch.inputs) if id(stretch.arguments[k]) in written]
