"""What a pure graph would lose: the errors of unused ops, and the writes before an error."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import (
    ShapeEnv,
    free_unbacked_symbols,
    statically_known_true,
)

from idxc.frontend.record.functionalize import name_of
from idxc.frontend.record.recorder import DRAWS, Recorder, Write, aten, with_defaults
from idxc.frontend.rules.checks import ZERO_UNLESS
from idxc.frontend.rules.registry import RULES, OpClass, overloads
from idxc.limits import MAX_RANK
from idxc.torch_private import OpOverload, tree_leaves

_TEST_CLASSES = set(overloads("nll_loss_forward nll_loss2d_forward _grouped_mm"))
_DIVISIONS = set(
    overloads("div.Tensor_mode floor_divide remainder.Tensor remainder.Scalar_Tensor fmod.Tensor")
)
EXTREMES = {"max", "min", "amax", "amin", "argmax", "argmin", "aminmax"}
_WRAP = {"index", "index_put", "_index_put_impl", "index_fill", "take", "put"}
_SPLITS = {"split", "split_with_sizes", "unbind"}
_PICKS = {"index", "index_select", "embedding", "gather", "take", "slice", "select", *_SPLITS}
_SAME_ELEMENTS = {"view", "_unsafe_view", "expand", "unsqueeze", "squeeze", "alias", "detach"}


def _tests_indices(node: Node) -> bool:
    """A gradient's indices have been tested on the way forward."""
    op = node.target
    if op not in RULES or not isinstance(op, OpOverload) or "backward" in name_of(op):
        return False
    return op in _TEST_CLASSES or (RULES[op].kind is OpClass.INDEXING and name_of(op) != "flip")


def _tests_values(node: Node) -> bool:
    if node.target in _DIVISIONS:
        return isinstance(node.args[1], Node) and not node.meta["val"].is_floating_point()
    return node.target in (aten.binary_cross_entropy.default, ZERO_UNLESS)


def _may_fail(node: Node) -> bool:
    is_unknown = isinstance(node.target, OpOverload) and node.target not in RULES
    return (is_unknown and node.target not in DRAWS) or _tests_indices(node) or _tests_values(node)


def _identity(index: Any) -> Any:
    """Equal for two nodes that hold the same set of values, as far as their views show."""
    if not isinstance(index, Node):
        return repr(index)
    if not isinstance(index.target, OpOverload) or not index.target.is_view:
        return index
    if name_of(index.target) in _SAME_ELEMENTS:
        return _identity(index.args[0])
    return index.target, *map(_identity, index.args)


def _tests_of(node: Node) -> Iterator[tuple[Any, str, bool]]:
    """Each index that the op tests, with its bound, and whether it may be negative."""
    assert isinstance(node.target, OpOverload)
    name, given = name_of(node.target), with_defaults(node.target, node.args, node.kwargs)
    shape = node.all_input_nodes[0].meta["val"].shape
    if name == "embedding":
        indices = {0: given["indices"]}
    elif isinstance(given.get("indices"), list | tuple) and name in _WRAP:
        indices = dict(enumerate(given["indices"]))
    elif "index" in given and "dim" in given and shape:
        indices = {given["dim"]: given["index"]}
    else:
        yield node, "", False
        return
    for axis, index in indices.items():
        if index is not None and index.meta["val"].dtype not in (torch.bool, torch.uint8):
            yield _identity(index), str(shape[axis]), name in _WRAP


def _indexed_axes(node: Node) -> set[int]:
    """Of a gather's or a slice's first operand, counted from the end. Other ops have none."""
    name = name_of(node.target) if isinstance(node.target, OpOverload) else ""
    if name not in _PICKS:
        return set()
    assert isinstance(node.target, OpOverload)
    given = with_defaults(node.target, node.args, node.kwargs)
    rank = node.all_input_nodes[0].meta["val"].dim()
    if name == "index":
        return {axis - rank for axis, index in enumerate(given["indices"]) if index is not None}
    if name in ("gather", "take") or not rank:
        return set(range(-rank, 0))
    is_whole = name in _SPLITS and all(piece.users for piece in node.users)
    return set() if is_whole else {given.get("dim", 0) % rank - rank}


def _entry_axes(gather: Node, picked: set[int]) -> range:
    """Of its result, counted from the end. With several indices, all that they could be."""
    added = gather.meta["val"].dim() - gather.all_input_nodes[0].meta["val"].dim()
    return range(max(picked) - added if len(picked) == 1 else -MAX_RANK, max(picked) + 1)


def _partly_read(graph: Graph, used: Collection[Node], results: Collection[Node]) -> set[Node]:
    """The gathers of which a fused kernel may compute, and so test, only some entries."""
    skipped: dict[Node, set[int]] = {node: set() for node in results}  # axes, from the end
    found = set()
    for node in filter(used.__contains__, reversed(graph.nodes)):
        axes, picked, fake = skipped.get(node, set()), _indexed_axes(node), node.meta.get("val")
        every = set(range(-MAX_RANK, 0))
        if isinstance(fake, Tensor) and statically_known_true(fake.numel() == 0):
            axes = every
        if picked and _tests_indices(node) and not axes.isdisjoint(_entry_axes(node, picked)):
            found.add(node)
        kind = RULES[node.target].kind if node.target in RULES else None
        if kind is not OpClass.ELEMENTWISE and axes:
            is_fused = picked or kind in (OpClass.VIEW, OpClass.REDUCTION)
            axes = every if is_fused or node.target is operator.getitem else set()
        for number, operand in enumerate(node.all_input_nodes):
            own = axes | picked if number == 0 else axes
            skipped[operand] = skipped.get(operand, own) & own
    return found


def check_unused(graph: Graph, used: Collection[Node], results: Collection[Node]) -> list[Node]:
    """Adds a scalar for each op, unused or partly used, whose error no other op would raise.

    An indexing op is given zeros for its floats, so only its indices have to be computed.
    """
    used = {*used} - _partly_read(graph, used, results)
    unused = [n for n in graph.nodes if n not in used and (_tests_indices(n) or _tests_values(n))]
    tested = {test for n in used if unused and _tests_indices(n) for test in _tests_of(n)}
    scalars = []

    def add(target: Any, args: Any, kwargs: Any, fake: Any) -> Node:
        made = graph.create_node("call_function", target, name="op")
        made.args, made.kwargs = tuple(args), kwargs
        made.meta.update(val=fake, stack_trace=node.meta["stack_trace"])
        return made

    def stand_in(operand: Node) -> Node:
        fake = operand.meta["val"]
        if not fake.is_floating_point():
            return operand
        if _tests_values(node):
            return add(aten.detach.default, [operand], {}, fake.detach())
        kind = {"dtype": fake.dtype, "device": fake.device}
        return add(aten.zeros.default, [[*fake.shape]], kind, fake.new_zeros(fake.shape))

    for node in unused:
        if _tests_indices(node):
            tests = {t for t in _tests_of(node) if tested.isdisjoint([t, (*t[:2], False)])}
            if not tests:
                continue
            tested |= tests
        with graph.inserting_before(node):
            fakes = node.meta["val"]
            is_one = isinstance(fakes, Tensor)
            fakes = fakes.detach() if is_one else [fake.detach() for fake in fakes]
            made = add(node.target, *map_arg((node.args, node.kwargs), stand_in), fakes)
            made = made if is_one else add(operator.getitem, [made, 0], {}, fakes[0])
            scalars.append(add(aten.any.default, [made], {}, made.meta["val"].any()))
    return scalars


def assumed_of_data(graph: Graph, shape_env: ShapeEnv) -> list[sympy.Basic]:
    """What the recording takes for granted about sizes that depend on data, such as a mask's."""
    facts = [each.expr for group in shape_env.deferred_runtime_asserts.values() for each in group]
    equal = shape_env.replacements.items()
    facts += [sympy.Eq(a, b, evaluate=False) for a, b in equal if free_unbacked_symbols(a)]
    for node in graph.nodes:
        name = name_of(node.target) if isinstance(node.target, OpOverload) else ""
        if name == "squeeze" or name in EXTREMES:  # of which torch makes no note
            shape = node.all_input_nodes[0].meta["val"].shape
            dims = node.args[1] if node.args[1:] and not isinstance(node.args[1], Node) else None
            sizes = [shape[dim] for dim in tree_leaves(dims) if dim is not None and shape] or shape
            unknown = [size.node.expr for size in sizes if free_unbacked_symbols(size)]
            facts += [sympy.Ne(size, int(name == "squeeze")) for size in unknown]
    return [*dict.fromkeys(facts)]


@dataclass(frozen=True)
class Timeline:
    """A function as it ran, as far as the last write to an input that an error could follow."""

    copies: dict[Node, Node]  # of the recorded nodes, in order
    writes: dict[Node, list[Write]]  # those that come after each recorded node
    graph: Graph


def timeline_of(recorder: Recorder) -> Timeline | None:
    """Only the CPU raises an error at the op that meets it."""
    if not recorder.writes or not all(value.fake.is_cpu for value in recorder.inputs.values()):
        return None
    nodes = list(recorder.graph.nodes)
    last = max((k for k, node in enumerate(nodes) if _may_fail(node)), default=-1)
    early = [(count, write) for count, write in recorder.writes if count <= last]
    if not early:
        return None
    timeline = Timeline({}, {}, Graph())
    for node in nodes[: early[-1][0]]:
        copy = timeline.copies[node] = timeline.graph.create_node(node.op, node.target, name="op")
        copy.args, copy.kwargs = map_arg((node.args, node.kwargs), timeline.copies.__getitem__)
        copy.meta = node.meta
    for count, write in early:
        timeline.writes.setdefault(nodes[count - 1], []).append(write)
    return timeline
