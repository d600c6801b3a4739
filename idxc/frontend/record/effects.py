"""A recorded function, in three parts: a pure graph, writes to its inputs, and views of results."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from idxc import torch_private as private
from idxc.frontend.record.failures import Timeline, check_unused, timeline_of
from idxc.frontend.record.held import Holds
from idxc.frontend.record.recorder import DRAWS, Recorder, Value, Write, new_leaf, with_defaults
from idxc.frontend.strides import is_dense, repeated_axes
from idxc.torch_private import FakeTensor, OpOverload

aten = torch.ops.aten
View = tuple[Callable[..., Any], Sequence[Any], int | None]  # op, arguments, which result
# Larger constants are arguments, which cost nothing in a kernel.
MAX_INLINE_RUNS = 4


@dataclass(frozen=True)
class Output:
    """A tensor that the function gives out: an input or a result, and then views of it."""

    base: Node
    views: tuple[View, ...]


@dataclass(frozen=True)
class Recording:
    graph: Graph
    inputs: list[Node]
    results: list[Node]
    writes: list[Write]
    outputs: dict[int, Output]  # by the identity of the fake
    timeline: Timeline | None  # if an error could follow a write
    volatile: frozenset[Node]  # inputs and results that eager lets change before a backward pass
    private: frozenset[Node] = frozenset()  # results that only idxc's own code goes on to use

    @property
    def is_tracked(self) -> bool:
        return any(node.meta.get("is_tracked") for node in self.graph.nodes)


def finish(recorder: Recorder, given_out: Sequence[Tensor]) -> Recording:
    """Tensors that share memory in eager are views of one result, and so share it here."""
    values = {id(fake): recorder.value_of(fake) for fake in given_out}
    inputs = {value: node for node, value in recorder.inputs.items()}
    histories = Counter(base.root for base in set(map(_base_of, values.values())))
    # A tensor with a history of its own is a result by itself, unless another shows its memory.
    bases = {
        value: value.root if value.root in inputs or histories[value.root] > 1 else _base_of(value)
        for value in values.values()
    }
    sharing = Counter(bases[value] for value in values.values())
    outputs = {}
    for key, value in values.items():
        root = bases[value]
        is_whole = statically_known_true(value.fake.numel() == root.fake.numel())
        is_untracked_view = value is not root and value.stops and value.fake.requires_grad
        if root in inputs or root.node.target is new_leaf:
            outputs[key] = Output(inputs.get(root, root.node), _views(recorder, value, root))
        elif sharing[root] == 1 and is_whole and is_dense(value.fake) and not is_untracked_view:
            outputs[key] = Output(recorder.node_of(value.fake), ())
        else:
            outputs[key] = Output(recorder.current(root), _views(recorder, value, root))
    writes = [Write(n, v.node, v.has_history) for n, v in recorder.inputs.items() if v.is_written]
    read = private.tree_leaves([(output.base, output.views) for output in outputs.values()])
    made = [node for node in read if isinstance(node, Node) and node.op != "placeholder"]
    results = list(dict.fromkeys([*made, *(write.result for write in writes)]))
    timeline = timeline_of(recorder)
    with apart_from_caller():
        results += check_unused(recorder.graph, _needed_for(recorder.graph, results), results)
    _close(recorder.graph, results)
    volatile: set[Node] = set()
    if torch.is_grad_enabled() or any(node.meta.get("is_tracked") for node in recorder.graph.nodes):
        holds, volatile = eager_holds(recorder, [value.fake for value in values.values()])
        for key, output in outputs.items():
            base = bases[values[key]]
            # A checkpoint's hooks are off while it is recorded, so its ops only seem to hold it.
            node = base.root.node
            is_held = not node.meta.get("in_checkpoint") and holds.result(base.fake, node)
            if output.base.op != "placeholder" and not is_held:
                volatile.add(output.base)
    return Recording(
        recorder.graph,
        list(recorder.inputs),
        results,
        writes,
        outputs,
        timeline,
        frozenset(volatile),
    )


def eager_holds(recorder: Recorder, results: Sequence[Tensor]) -> tuple[Holds, set[Node]]:
    """What eager's backward passes would hold, and the inputs that it lets a program change."""
    values = [*map(recorder.value_of, results), *recorder.inputs.values()]
    # An input that is not written, or a view of one, has no backward pass within this function.
    given = {id(value) for value in recorder.inputs.values() if not value.is_written}
    roots = [(value.fake, value.root.node) for value in values if id(value.root) not in given]
    holds = Holds(recorder.graph, roots, lambda saved: [*filter(is_plain, plain_tensors(saved))])
    return holds, {n for n, v in recorder.inputs.items() if v.is_written or not holds.uses_of(n)}


def _needed_for(graph: Graph, results: Sequence[Node]) -> set[Node]:
    """The nodes that these, or an effect, depend on."""
    needed = set(results)
    for node in reversed(graph.nodes):
        if node in needed or node.meta.get("val") is None or is_random(node) or binds_size(node):
            needed.update([node, *node.all_input_nodes])
    return needed


def _close(graph: Graph, results: Sequence[Node]) -> None:
    """Gives the graph its results, and drops what is not needed."""
    for node in graph.find_nodes(op="call_function", target=new_leaf):
        if node not in results:
            node.replace_all_uses_with(node.all_input_nodes[0])
    needed = _needed_for(graph, results)
    graph.output(list(results))
    for node in reversed(graph.nodes):
        if node.op == "call_function" and node not in needed:
            graph.erase_node(node)


def _base_of(value: Value) -> Value:
    """What it is a view of, to autograd."""
    return value if value.parent is None or value.has_own_history else _base_of(value.parent)


def _views(recorder: Recorder, value: Value, base: Value) -> tuple[View, ...]:
    if value is base or value.parent is None or value.view is None:
        return ()
    views: tuple[View, ...] = (*_views(recorder, value.parent, base), value.view)
    if value.has_own_history:  # The values are there already, so this only brings the history.
        return *views, (Tensor.copy_, [recorder.current(value)], None)
    is_stopped = value.stops and value.view[0] is not aten.detach.default
    return *views, *[(_untracked_view, (), None)] * is_stopped


def _untracked_view(tensor: Tensor) -> Tensor:
    """No gradient passes it, but unlike a detached tensor it keeps `requires_grad`, as in eager."""
    with torch.no_grad():
        return tensor.view_as(tensor)


def is_random(node: Node) -> bool:
    op = node.target
    if isinstance(op, OpOverload) and torch.Tag.nondeterministic_seeded in op.tags:
        return bool(with_defaults(op, node.args, node.kwargs).get("dropout_p", 1) != 0)
    return op in DRAWS


def unbacked_symbols(node: Node) -> set[Any]:
    """The numbers that the node has or takes, and that depend on data."""
    leaves = private.tree_leaves([node.meta.get("val"), [*node.args], {**node.kwargs}])
    kinds = Tensor, torch.SymInt, torch.SymFloat, torch.SymBool
    return set(free_unbacked_symbols([leaf for leaf in leaves if isinstance(leaf, kinds)]))


def binds_size(node: Node) -> bool:
    """Whether the node may be the first to know a number that depends on data."""
    tags = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
    if tags.isdisjoint(getattr(node.target, "tags", ())):
        return False
    known = free_unbacked_symbols([operand.meta["val"] for operand in node.all_input_nodes])
    return not set(free_unbacked_symbols(node.meta["val"])).issubset(known)


def new_fake(like: Tensor, shape: Sequence[Any], strides: Sequence[Any]) -> Tensor:
    """Under a fake mode. It is no leaf, so it can be written to: the real one is the judge."""
    fake = torch.empty_strided(shape, strides, dtype=like.dtype, device=like.device)
    if not like.requires_grad or repeated_axes(fake):
        return fake.requires_grad_(like.requires_grad)
    with torch.enable_grad():
        return fake.fill_(fake.new_empty(()).requires_grad_())


def is_plain(tensor: Tensor) -> bool:
    """Whether it is an array in memory, or a fake or a transform's wrapper of one."""
    is_array = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return is_array and (isinstance(tensor, FakeTensor) or not private.has_own_dispatch(tensor))


def parts_of(tensor: Tensor) -> dict[str, Tensor] | None:
    """The plain tensors inside a subclass such as PyG's `EdgeIndex`, if they can stand for it.

    They cannot for floats, since autograd records the subclass and not its parts.
    """
    if not private.is_flattenable(tensor) or tensor.is_floating_point() or tensor.is_complex():
        return None
    parts = {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}  # type: ignore[attr-defined]
    return parts if all(isinstance(p, Tensor) and is_plain(p) for p in parts.values()) else None


def plain_tensors(value: Any) -> list[Tensor]:
    """The fakes in a result, with each subclass as its parts."""
    tensors = [leaf for leaf in private.tree_leaves(value) if isinstance(leaf, Tensor)]
    return [part for tensor in tensors for part in (parts_of(tensor) or {"": tensor}).values()]


def rebuilder(like: Any) -> Callable[..., Tensor]:
    """Makes a subclass as `like` is, from its parts, its shape and its strides."""
    kind, context = type(like), like.__tensor_flatten__()[1]
    return lambda parts, shape, strides: kind.__tensor_unflatten__(parts, context, shape, strides)


@contextmanager
def apart_from_caller() -> Iterator[None]:
    """Recording sees none of the caller's modes, transforms or hooks, and leaves nothing cached."""
    was_suspended, was_cached = private.suspend_saved_hooks(True), torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with (
            torch.set_grad_enabled(is_on := torch.is_grad_enabled()),
            private.without_modes(),
            private.without_transforms(),
            torch.inference_mode(False),
            torch.set_grad_enabled(is_on),
            torch.autograd.set_multithreading_enabled(False),
            private.allow_forward_mode(True),
        ):
            yield
    finally:
        private.suspend_saved_hooks(was_suspended)
        torch.set_autocast_cache_enabled(was_cached)
