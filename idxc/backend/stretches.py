"""Splits Dynamo's graph into stretches that can be recorded, and the nodes between them.

A node between two stretches runs just as Dynamo wrote it, on tensors that are as they would be in
eager. That serves whatever ATen ops cannot say: a hook, a change of grad mode, a custom backward.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import filterfalse
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg
from torch.nn.attention import SDPBackend, sdpa_kernel

from idxc import torch_private as private
from idxc.backend.carve import Carved, carve
from idxc.backend.options import Options
from idxc.backend.ownership import is_mostly_indexing
from idxc.backend.roles import Role, aten, has_sparse_gradient, role_of, tensors_of
from idxc.backend.steps import plain_tensors
from idxc.errors import UnsupportedError
from idxc.frontend.calls import Calls
from idxc.frontend.code import symbols_held
from idxc.frontend.recorder import DRAWS, Recorder, new_leaf, run_recorded
from idxc.frontend.recording import (
    MAX_INLINE_RUNS,
    Recording,
    apart_from_caller,
    binds_size,
    finish,
    is_plain,
    is_random,
    new_fake,
    parts_of,
    rebuilder,
)
from idxc.frontend.symbols import SYMBOLIC
from idxc.torch_private import HigherOrderOperator, OpOverload, tree_leaves, tree_map_only

# A region's results are fresh, so it would rewrite a whole table where torch writes a few rows.
MIN_TABLE_BYTES, MIN_TABLE_TO_UPDATE = 1 << 20, 8
_OF_AUTOGRAD = ("torch._functorch", "torch._C._functorch", "torch.autograd", "torch.distributed")
_AUTOGRAD_NAMES = {"_make_dual", "_unpack_dual", "requires_grad_", "detach_", "_set_data"}
CHECKPOINT = "tag_activation_checkpoint"
_QUERIES = {"_are_functorch_transforms_active", "_log_api_usage_once"}
_OBSERVERS = {"register_hook", "retain_grad", "grad", "_autograd_grad"}
_TRANSFORM_EDGES = ("crement_nesting", "_dual_level", "_hooks_disable", "_hooks_enable")
_SIZE_DEPENDS = "the size of its result depends on data, as with a boolean mask"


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


@dataclass(eq=False)
class Between:
    node: Node
    reason: str
    bodies: list[Split]  # of a higher-order op
    is_compiled: bool  # whether idxc's bodies take the place of those


@dataclass(eq=False)
class Split:
    module: GraphModule
    given: list[Node]  # what is known before anything runs
    parts: list[Stretch | Between]
    has_transform: bool


class _Trouble(Exception):
    def __init__(self, position: int, reason: str) -> None:
        self.position, self.reason = position, reason


def example_of(node: Node) -> Any:
    return node.meta.get("example_value")


def name_of(node: Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def is_number_argument(node: Node) -> bool:
    """Dynamo passes a float that changes as a tensor, and reads it where it is first used."""
    return (
        name_of(node) == "item"
        and node.all_input_nodes[0].op == "placeholder"
        and (isinstance(number := example_of(node), SYMBOLIC) and number.node.hint is not None)
    )


def _reason_to_leave(node: Node) -> str | None:
    """Why a node cannot be recorded, where that shows without trying."""
    if isinstance(node.target, HigherOrderOperator):
        return f"it is in the body of the higher-order op {name_of(node)}"
    if node.op == "call_module":
        return "it is in a module that Dynamo did not trace"
    if node.meta.get("unbacked_bindings"):
        return _SIZE_DEPENDS
    for tensor in tree_leaves([example_of(n) for n in (node, *node.all_input_nodes)]):
        if isinstance(tensor, Tensor) and not is_plain(tensor) and not parts_of(tensor):
            return f"it works on a {type(tensor).__name__} with layout {tensor.layout}"
    return None


def _is_tensor_op(node: Node) -> bool:
    """As against one that changes a mode, or works on autograd's graph."""
    home = getattr(node.target, "__module__", None) or ""
    is_autograds = home.startswith(_OF_AUTOGRAD) or name_of(node) in _AUTOGRAD_NAMES
    has_value = any(isinstance(v, (Tensor, *SYMBOLIC)) for v in tree_leaves(example_of(node)))
    return (
        has_value or node.target is operator.setitem or name_of(node) == "size"
    ) and not is_autograds


def _changes_shape(node: Node) -> bool:
    name = name_of(node).partition(".")[0]
    op = getattr(aten, name, None) if name.endswith("_") else None
    overloads = [getattr(op, overload) for overload in op.overloads()] if op else []
    return any(torch.Tag.inplace_view in overload.tags for overload in overloads)


def _observed(nodes: list[Node]) -> set[int]:
    """Where a stretch must end, since autograd may be asked about a value that it goes on to use.

    A hook on that tensor, or a gradient with respect to it, has to see those uses.
    """
    last: dict[int, int] = {}  # for each tensor, the last node that makes or changes it
    handed_over, used = set[int](), dict[int, int]()
    for position, node in enumerate(nodes):
        if any(getattr(v, "requires_grad", False) for v in tree_leaves(example_of(node))):
            used.update({id(example_of(operand)): position for operand in node.all_input_nodes})
        if _is_tensor_op(node) and not isinstance(node.target, HigherOrderOperator):
            last.update({id(example_of(n)): position for n in (node, *_written_by(node))})
        is_read = any(u.op == "output" or name_of(u) in _OBSERVERS for u in node.users)
        if is_read and getattr(example_of(node), "requires_grad", False):
            handed_over.add(id(example_of(node)))
    return {last[key] for key in handed_over & last.keys() if used.get(key, 0) > last[key]}


def split(module: GraphModule, options: Options, is_transformed: bool) -> Split:
    splitter = _Splitter(module, options, is_transformed)
    with apart_from_caller(), ExitStack() as contexts:
        parts = list(splitter.parts(contexts))
        stretches = [part for part in parts if isinstance(part, Stretch)]
        nodes = [node for stretch in stretches for node in stretch.recording.graph.nodes]
        if is_mostly_indexing(nodes, options):
            options = replace(options, takes_all=True)
        for stretch in stretches:
            stretch.carved = carve(stretch.recording, options)
    written: set[int] = set()
    for part in reversed(parts):
        if isinstance(part, Stretch):
            part.changed_later = {n for n in part.inputs if _storages([n]) & written}
            written |= _storages(_written_inputs(part))
        else:
            written |= _storages(_written_by(part.node))
    return Split(module, splitter.given, parts, splitter.has_transform and not splitter.span)


class _Splitter:
    def __init__(self, module: GraphModule, options: Options, is_transformed: bool) -> None:
        self.module, self.options, self.is_transformed = module, options, is_transformed
        self.fake_mode = private.TracingContext.get().fake_mode
        nodes = list(module.graph.nodes)[:-1]
        self.given = [n for n in nodes if n.op in ("placeholder", "get_attr")]
        self.given += [
            n for n in nodes if is_number_argument(n) or (name_of(n) in _QUERIES and not n.users)
        ]
        self.nodes = [*filterfalse(set(self.given).__contains__, nodes)]
        self.holders: dict[Any, Node] = {}
        for node in reversed([*self.given, *self.nodes]):
            self.holders.update(dict.fromkeys(symbols_held(example_of(node)), node))
        self.reasons = {
            position: reason
            for position, node in enumerate(self.nodes)
            if (reason := _reason_to_leave(node))
        }
        self.cuts = _observed(self.nodes)
        # Dynamo's examples have the shapes that `squeeze_` and the like leave behind.
        self.reshaped = {
            id(example_of(node)): position
            for position, node in enumerate(self.nodes)
            if _changes_shape(node)
        }
        # A transform inside the function is recorded through. If it cannot be, or there is another
        # around it, its own calls are left to torch and the stretches in it get wrapped tensors.
        edges = [k for k, n in enumerate(self.nodes) if name_of(n).endswith(_TRANSFORM_EDGES)]
        self.has_transform = is_transformed or bool(edges)
        self.span = range(edges[0], edges[-1] + 1) if edges and not is_transformed else range(0)

    def parts(self, contexts: ExitStack) -> Iterator[Stretch | Between]:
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
                _follow_state(node, contexts)
                start += 1
            else:
                try:
                    stretch = self._record(start, end)
                except _Trouble as trouble:
                    if trouble.position in self.span or (self.span and trouble.position == end):
                        self.span = range(0)
                    else:
                        self.reasons[min(trouble.position, end - 1)] = trouble.reason
                else:
                    yield stretch
                    start = end

    def _reason(self, position: int) -> str | None:
        node = self.nodes[position]
        is_recordable = position in self.span or _is_tensor_op(node)
        return self.reasons.get(
            position, None if is_recordable else f"it is part of {name_of(node)}"
        )

    def _between(self, node: Node, reason: str) -> Between:
        named = [n for n in node.all_input_nodes if n.op == "get_attr"]
        found = [attrgetter(name_of(n))(self.module) for n in named]
        bodies = [body for body in found if isinstance(body, GraphModule)]
        is_function = name_of(node) == "autograd_function_apply"
        if is_function:
            _follow_callers_grad_mode(bodies[1])
        # Autocast is off in a backward pass, but Dynamo traces a custom one with it on.
        is_compiled = name_of(node) == CHECKPOINT or (is_function and not private.has_autocast())
        with torch.set_grad_enabled(torch.is_grad_enabled() and not is_function):
            splits = [split(body, self.options, self.has_transform) for body in bodies]
        return Between(node, reason, splits, is_compiled)

    def _inputs(self, nodes: list[Node]) -> list[Node]:
        """With whatever holds a symbol that their sizes are made of."""
        inside = set(nodes)
        inputs = [*dict.fromkeys(v for n in nodes for v in n.all_input_nodes if v not in inside)]
        examples = [example_of(node) for node in inputs]
        held = {symbol for example in examples for symbol in symbols_held(example)}
        numbers = [
            number
            for leaf in tree_leaves(examples)
            for number in ((*leaf.shape, *leaf.stride()) if isinstance(leaf, Tensor) else [leaf])
        ]
        needed = {s for n in numbers if isinstance(n, SYMBOLIC) for s in n.node.expr.free_symbols}
        extra = [self.holders[s] for s in sorted(needed - held, key=str) if s in self.holders]
        return [*dict.fromkeys([*inputs, *(node for node in extra if node not in inside)])]

    def _record(self, start: int, end: int) -> Stretch:
        nodes, constants = self.nodes[start:end], dict[Node, Tensor]()
        inputs, inside, position = self._inputs(nodes), set(nodes), start
        outputs = [node for node in nodes if not inside.issuperset(node.users)]

        def fresh(like: Tensor) -> Tensor:
            with private.without_modes(), private.without_overrides(), self.fake_mode:
                if parts := parts_of(like):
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
                if node.op == "call_method":
                    target, args = getattr(args[0], name_of(node)), args[1:]
                else:
                    target = node.target
                recorder.fixed_trace, recorder.called = node.meta.get("stack_trace"), target
                last = next(iter(reversed(recorder.graph.nodes)), None)
                for operand in set(node.all_input_nodes) - inside:
                    if self.reshaped.get(id(example_of(operand)), -1) >= start:
                        raise UnsupportedError("its operand changes shape in place")
                values[node] = target(*args, **kwargs)
                if getattr(values[node], "dtype", 0) != getattr(example_of(node), "dtype", 0):
                    raise UnsupportedError("it runs under a mode that idxc does not follow")
                with private.without_overrides():
                    self._check(recorder, last, position in self.span)
            position = end

        recorder = Recorder(lift, MAX_INLINE_RUNS, is_tracking=torch.is_grad_enabled())
        recorder.keeps_sparse = not self.is_transformed
        arguments = [tree_map_only(Tensor, fresh, example_of(node)) for node in inputs]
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
        except Exception as error:  # Dynamo has run the node, so torch can.
            if position == end and not isinstance(error, UnsupportedError):
                raise
            raise _Trouble(position, str(error).partition("\n")[0]) from error
        modes = torch.is_grad_enabled(), private.has_autocast()
        return Stretch(nodes, inputs, outputs, arguments, returned, constants, recording, *modes)

    def _check(self, recorder: Recorder, last: Node | None, is_in_transform: bool) -> None:
        """Refuses those of the ops after `last` that a pure and repeatable graph cannot hold."""
        added: list[Node] = []
        for node in reversed(recorder.graph.nodes):
            if node is last:
                break
            added.insert(0, node)
        for node in added:
            op = node.target
            if binds_size(node):
                raise UnsupportedError(_SIZE_DEPENDS)
            if has_sparse_gradient(node):
                raise UnsupportedError("its gradient is a sparse tensor")
            if is_random(node) and (op not in DRAWS or (self.has_transform and not self.span)):
                raise UnsupportedError("it draws random numbers")
            is_strided = op in (aten.as_strided.default, aten.as_strided_scatter.default)
            is_collective = isinstance(op, OpOverload) and "c10d" in op.namespace
            has_effect = node.meta["val"] is None or (op is new_leaf and not is_in_transform)
            if (
                is_strided
                or is_collective
                or has_effect
                or not all(map(is_plain, tensors_of(node)))
            ):
                raise UnsupportedError(f"it is part of {op}")
        if not (self.options.strict or is_in_transform) and _is_small_update(recorder, added):
            raise UnsupportedError("it updates a small part of a large input, in place")


def _bytes(node: Node) -> float:
    """At the sizes that were traced, and without bound if those depend on data."""
    counts = [tensor.numel() * tensor.itemsize for tensor in tensors_of(node)]
    hints = [count.node.hint if isinstance(count, torch.SymInt) else count for count in counts]
    return float("inf") if None in hints else sum(hints)


def _is_small_update(recorder: Recorder, added: list[Node]) -> bool:
    tables = [n for n, value in recorder.inputs.items() if value.is_written and value.node in added]
    if not tables or _bytes(tables[0]) <= MIN_TABLE_BYTES:
        return False
    whole = _bytes(tables[0])
    work = [n for n in added if role_of(n) is not Role.VIEW and "scatter" not in str(n.target)]
    scatters = [node for node in added if role_of(node) is Role.SCATTER]
    touched = [operand for node in scatters for operand in node.all_input_nodes[1:]] or work
    return max(map(_bytes, touched), default=0) * MIN_TABLE_TO_UPDATE < whole


def _written_by(node: Node) -> list[Node]:
    """What a node may write to, going by how torch names such ops."""
    name = name_of(node)
    is_operator = getattr(node.target, "__module__", "") == "_operator"
    is_in_place = name.partition(".")[0].endswith("_") and not name.endswith("__")
    if is_in_place or (is_operator and name.startswith(("i", "set"))) or "out" in node.kwargs:
        return [
            n for n in tree_leaves([node.args[:1], node.kwargs.get("out")]) if isinstance(n, Node)
        ]
    return []


def _written_inputs(stretch: Stretch) -> list[Node]:
    written = {id(write.target.meta["val"]) for write in stretch.recording.writes}
    return [
        n for n, fake in zip(stretch.inputs, stretch.arguments, strict=True) if id(fake) in written
    ]


def _storages(nodes: list[Node]) -> set[int]:
    tensors = plain_tensors([example_of(node) for node in nodes])
    return {id(torch.func.debug_unwrap(t).untyped_storage()) for t in tensors if is_plain(t)}


def _follow_callers_grad_mode(backward: GraphModule) -> None:
    """Dynamo puts a custom backward under `no_grad`, which would lose its second derivative."""
    switches = [node for node in backward.graph.nodes if name_of(node) == "_set_grad_enabled"]
    if switches and switches[0].args == (False,):
        for node in (switches[0], switches[-1]):
            backward.graph.erase_node(node)
        backward.recompile()


def _follow_state(node: Node, contexts: ExitStack) -> None:
    """Enters, for the stretches that follow, the modes that decide which ATen ops are run."""
    name = name_of(node)
    if name == "_set_grad_enabled":
        contexts.enter_context(torch.set_grad_enabled(bool(node.args[0])))
    elif name == "_enter_autocast":
        kind = str(node.args[0])
        before = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        node.meta["idxc_state"] = torch.autocast(kind, *before, cache_enabled=False)
        contexts.enter_context(torch.autocast(*node.args[:3], cache_enabled=False))  # type: ignore[arg-type, misc]
    elif name == "_exit_autocast":
        contexts.enter_context(node.all_input_nodes[0].meta["idxc_state"])
    elif name == "_sdpa_kernel":
        backends = [getattr(SDPBackend, str(n.args[0])) for n in node.all_input_nodes]
        contexts.enter_context(sdpa_kernel(backends))
