"""Runs torch code on fake tensors, and records it as a graph of pure ATen ops.

Writes in place become new values, through any chain of views. The graph also says where
gradients stop, which `make_fx` does not: it has a `detach` where eager's gradient ends, and none
for those that autograd makes when it saves a result.
"""

from __future__ import annotations

import operator
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true, sym_eq
from torch.fx.node import map_aggregate, map_arg
from torch.utils import checkpoint

from idxc import torch_private as private
from idxc.errors import ArgumentError, IdxcError, UnsupportedError
from idxc.frontend.locations import blamed
from idxc.frontend.record.functionalize import (
    name_of,
    out_names,
    pure_twin,
    undo_view,
    writes_first,
)
from idxc.frontend.rules.constants import runs_of
from idxc.frontend.rules.decomposed import rounding_once
from idxc.frontend.rules.registry import RULES, OpClass, overloads
from idxc.frontend.rules.symbols import SYMBOLIC
from idxc.torch_private import FakeTensor, OpOverload, TorchDispatchMode, schema_of, tree_map_only

aten = torch.ops.aten
MAX_CONSTANT_RUNS = 256

# These write to running statistics, though not all of their schemas say so.
_BATCH_NORMS = set(overloads("native_batch_norm _native_batch_norm_legit"))
_PLAIN = (FakeTensor, torch.Tensor, torch.nn.Parameter)


def constant(runs: Any) -> None:
    """A node's target: a tensor whose elements `constants.emit_runs` writes."""


def keep_gradient(new: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
    """A node's target: a write that autograd does not see, so `old` still gets the gradient."""
    result = old.clone()
    result.detach().copy_(new.detach())
    return result


def new_leaf(tensor: torch.Tensor) -> torch.Tensor:
    """A node's target: a tensor of the function's own, on which it calls `requires_grad_()`."""
    return tensor.detach().requires_grad_()


OWN_BACKWARD = "a torch.autograd.Function has a backward of its own"


def own_backward(tensor: torch.Tensor) -> torch.Tensor:
    """A node's target: an operand in a custom function, whose backward the graph does not hold."""
    return tensor


def dropout_mask(like: torch.Tensor, p: float) -> torch.Tensor:
    """A node's target: what a GPU's fused dropout keeps."""
    return torch.native_dropout(like, p, True)[1]


# Random ops that read no elements, and so can be drawn before anything else runs.
DRAWS = {
    dropout_mask,
    *overloads("""
        bernoulli_.float bernoulli.p uniform_ normal_ exponential_ random_ random_.to random_.from
        rand randn randint randint.low randperm rand_like randn_like randint_like
        rand.generator randn.generator randint.generator randint.low_generator randperm.generator
    """),
}


def with_defaults(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument of the op's schema, in order."""
    return {
        argument.name: args[k]
        if k < len(args)
        else kwargs.get(argument.name, argument.default_value)
        for k, argument in enumerate(schema_of(op).arguments)
    }


@dataclass(eq=False)
class Value:
    """What a fake tensor holds now. A view is read again from its parent after any write."""

    fake: torch.Tensor
    node: Node
    parent: Value | None = None
    view: tuple[OpOverload, list[Any], int | None] | None = None  # op, arguments, which result
    stops: bool = False  # whether gradients stop between this view and its parent
    writes: int = 0  # of a root: how many there were; of a view: how many `node` has seen
    is_written: bool = False
    has_history: bool = False  # whether autograd saw any write to it
    given: Node | None = None  # of an input: the node of its first value

    @property
    def root(self) -> Value:
        return self.parent.root if self.parent else self

    @property
    def has_own_history(self) -> bool:
        """A write can give a detached tensor a history, apart from the one that its memory has."""
        return self.stops and self.has_history and self.fake.grad_fn is not None


@dataclass(frozen=True)
class Write:
    target: Node
    result: Node
    has_history: bool


class Recorder(TorchDispatchMode):
    """`lift` gives the fake that stands for a real tensor, having called `add_input` for it.

    With `is_tracking` false, `no_grad` stops no gradient: the graph will itself be run under it.
    """

    def __init__(
        self, lift: Callable[[torch.Tensor], torch.Tensor], max_runs: int, is_tracking: bool = True
    ) -> None:
        super().__init__()
        self.graph = Graph()
        self.lift, self.max_runs, self.is_tracking = lift, max_runs, is_tracking
        self.values: dict[int, Value] = {}
        self.inputs: dict[Node, Value] = {}
        self.new_leaves: set[Node] = set()  # inputs that were made to require a gradient
        self.writes: list[tuple[int, Write]] = []  # to inputs, each after so many nodes
        self.stack_trace = ""
        self.fixed_trace: str | None = None  # set while a graph, rather than source, is run
        self.called: Any = None  # what that graph calls: a custom op brings its own derivative
        self.grad_modes: set[bool] = set()  # those that ops have run under
        self.writes_in_checkpoint = False  # which eager makes again in the backward pass
        self.is_in_batch_norm = self._is_in_checkpoint = self._is_paused = False
        # Whether torch can run no part of the graph, not even a custom function.
        self.stands_alone = False
        # If a list, it gets the place of each op in a custom function, which is then no error.
        self.in_functions: list[str] | None = None

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def add_input(self, fake: torch.Tensor) -> Node:
        node = self.graph.placeholder("input")
        node.meta["val"] = fake
        self.inputs[node] = self._bind(fake, node)
        self.inputs[node].given = node
        return node

    def make_leaf(self, fake: torch.Tensor) -> None:
        """After `fake.requires_grad_()`. For an input the caller does that, before the graph."""
        value = self.values.get(id(fake))
        if value is not None and value.given is not None:
            self.new_leaves.add(value.given)
        elif value is not None:
            self._bind(fake, self._add(new_leaf, [self.current(value)], {}, fake))

    def _bind(self, fake: torch.Tensor, node: Node) -> Value:
        self.values[id(fake)] = value = Value(fake, node)
        return value

    def _add(self, target: Any, args: Sequence[Any], kwargs: Any, fake: Any) -> Node:
        node = self.graph.create_node("call_function", target, name="op")
        # Set afterwards, since sizes stay symbols here, and are not nodes as fx expects.
        node.args, node.kwargs = tuple(args), kwargs
        node.meta.update(val=fake, stack_trace=self.stack_trace)
        node.meta["in_batch_norm"] = self.is_in_batch_norm
        node.meta["in_checkpoint"] = self._is_in_checkpoint
        return node

    def _stopped(self, node: Node) -> Node:
        fake = node.meta["val"]
        return (
            self._add(aten.detach.default, [node], {}, fake) if fake.is_floating_point() else node
        )

    def current(self, value: Value) -> Node:
        if value.parent and value.view and value.writes != value.root.writes:
            op, arguments, piece = value.view
            node = self._add(op, [self.current(value.parent), *arguments], {}, value.fake)
            if piece is not None:
                node.meta["val"] = value.node.meta["pieces"]
                node = self._piece(node, piece)
            if _is_detached(value) and value.has_own_history:
                node = self._add(keep_gradient, [node, value.node], {}, value.fake)
            value.node, value.writes = node, value.root.writes
        return value.node

    def _piece(self, node: Node, number: int) -> Node:
        piece = self._add(operator.getitem, [node, number], {}, node.meta["val"][number])
        piece.meta["pieces"] = node.meta["val"]
        return piece

    def value_of(self, tensor: torch.Tensor) -> Value:
        if id(tensor) not in self.values:
            raise UnsupportedError("a tensor was made in a way that tracing cannot follow")
        value = self.values[id(tensor)]
        # A detached tensor with a history that no write gave it is one that autograd saved.
        if _is_detached(value) and not value.is_written and tensor.grad_fn is not None:
            while value.parent and _is_detached(value):
                value = value.parent
        return value

    def node_of(self, tensor: torch.Tensor) -> Node:
        value = self.value_of(tensor)
        node = self.current(value)
        return self._stopped(node) if value.stops and not _is_detached(value) else node

    def write(self, value: Value, node: Node, is_seen: bool) -> None:
        """`is_seen` says whether autograd knows of the write."""
        if value.parent and value.view:
            op, arguments, piece = value.view
            parent = value.parent
            if op is aten.detach.default:
                whole = node
            elif undone := undo_view(op, arguments, piece, parent.fake):
                inverse, takes_parent, rest = undone
                operands = [self.current(parent), node] if takes_parent else [node]
                whole = self._add(inverse, [*operands, *rest], {}, parent.fake)
            else:
                raise UnsupportedError(f"a write through {op.overloadpacket} is not supported")
            if value.stops:
                whole = self._unseen(parent, whole)
            self.write(parent, whole, is_seen and not value.stops)
            value.writes = value.root.writes
            if piece is not None:
                node.meta["pieces"] = value.node.meta["pieces"]
        else:
            value.writes += 1
        value.node, value.is_written = node, True
        value.has_history |= is_seen
        if value.given is not None:
            self.writes_in_checkpoint |= self._is_in_checkpoint
            self.writes.append((len(self.graph.nodes), Write(value.given, node, value.has_history)))

    def _unseen(self, value: Value, node: Node) -> Node:
        if not value.fake.is_floating_point():
            return node
        return self._add(keep_gradient, [node, self.current(value)], {}, value.fake)

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(kind not in _PLAIN for kind in types):
            return NotImplemented  # The subclass comes back with ops on its plain tensors.
        if self._is_paused or op.namespace == "prim" or name_of(op).startswith(("sym_", "is_")):
            return op(*args, **(kwargs or {}))
        if op in (aten.lift_fresh.default, aten.lift_fresh_copy.default):
            if not isinstance(args[0], FakeTensor):
                return self._constant(args[0])
            if op is aten.lift_fresh.default:
                return args[0]
        args, kwargs = map_aggregate((args, kwargs or {}), self._fake)
        if (expanded := self._expand(op, args, kwargs)) is not NotImplemented:
            return expanded
        is_tracked = self._is_tracked(op)
        self._locate()
        _equate_index_sizes(op, args)
        if torch.Tag.inplace_view in op.tags:
            return self._change_view(op, args, kwargs)
        if schema_of(op).is_mutable:
            return self._mutate(op, args, kwargs, is_tracked)
        result = op(*args, **kwargs)
        if self._fold(op, args, kwargs, result):
            return result
        if op is aten._local_scalar_dense.default or result is None or _tensors_in(result):
            node = self._record(op, args, kwargs, result, is_tracked or op.is_view)
            pieces = enumerate(result) if isinstance(result, list | tuple) else [(None, result)]
            for number, fake in pieces:
                if isinstance(fake, torch.Tensor):
                    value = self._bind(fake, node if number is None else self._piece(node, number))
                    if op.is_view:
                        self._mark_view(value, op, args, kwargs, number, is_tracked)
        return result

    def _fake(self, argument: Any) -> Any:
        is_real = isinstance(argument, torch.Tensor) and not isinstance(argument, FakeTensor)
        if is_real and private.is_zero_tensor(argument):
            with self:
                return torch.zeros(argument.shape, dtype=argument.dtype, device=argument.device)
        return self.lift(argument) if is_real else argument

    def _expand(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs the op as the ops that it is made of, if that is how it is to be recorded."""
        if op is aten.native_dropout.default:
            return self._dropout(*args, **kwargs)
        if op is aten.miopen_batch_norm.default:  # ROCm's, which takes the same arguments
            op = aten.native_batch_norm.default
        if op in _BATCH_NORMS:
            self.is_in_batch_norm = True
            try:
                with self:
                    result, *statistics = _decomposition(op)(*args, **kwargs)
                    is_packed = result.is_cpu and result.dim() < 4  # whatever the input's strides
                    return result.contiguous() if is_packed else result, *statistics
            finally:
                self.is_in_batch_norm = False
        if op in RULES or not private.is_composite(op):
            return NotImplemented
        with self:
            return op.decompose(*args, **kwargs)

    def _dropout(self, x: torch.Tensor, p: float, train: bool | None) -> tuple[Any, Any]:
        """Draws its mask as eager does, so that one seed gives both the same."""
        if train is False or p == 0:
            with self:
                return x.clone(), torch.ones_like(x, dtype=torch.bool)
        if x.is_cuda:
            kept = torch.empty_like(x, dtype=torch.bool)
            self._bind(kept, self._add(dropout_mask, [self._blank(x), p], {}, kept))
        with self:
            kept = kept if x.is_cuda else torch.empty_like(x).bernoulli_(1 - p)
            return x * kept * (1 / (1 - p) if p < 1 else 0), kept.bool()

    def _constant(self, real: torch.Tensor) -> torch.Tensor:
        with private.without_modes():
            runs = runs_of(real, self.max_runs)
        if runs is None:
            with self:
                return self.lift(real).clone()
        fake: torch.Tensor = aten.lift_fresh.default(real)
        self._bind(fake, self._add(constant, [], {}, fake)).node.meta.update(runs=runs, real=real)
        return fake

    def _fold(self, op: OpOverload, args: Any, kwargs: Any, fake: Any) -> bool:
        """Works out arithmetic on constant scalars now, so that any device's kernel can hold it."""
        is_scalar = isinstance(fake, torch.Tensor) and fake.is_cpu and fake.dim() == 0
        if not is_scalar or torch.Tag.pointwise not in op.tags:
            return False
        leaves = private.tree_leaves((args, kwargs))
        nodes = {id(tensor): self.node_of(tensor) for tensor in _tensors_in(leaves)}
        is_known = all(node.target is constant for node in nodes.values())
        if not (nodes and is_known) or any(isinstance(leaf, SYMBOLIC) for leaf in leaves):
            return False
        args, kwargs = tree_map_only(
            torch.Tensor, lambda tensor: nodes[id(tensor)].meta["real"], (args, kwargs)
        )
        with private.without_modes():
            real = op(*args, **kwargs)
            runs = runs_of(real, 1)
        if runs is not None:
            node = self._bind(fake, self._add(constant, [], {}, fake)).node
            node.meta.update(runs=runs, real=real)
        return runs is not None

    def _is_tracked(self, op: OpOverload) -> bool:
        """Whether autograd follows the op."""
        is_on = torch.is_grad_enabled()
        if _is_in_custom_function():
            if self.stands_alone or self.called in (op, op.overloadpacket):
                return True
            if self.in_functions is None:
                raise UnsupportedError(OWN_BACKWARD)
            self.in_functions.append(self.stack_trace)
            return False
        self.grad_modes.add(is_on)
        return is_on or not self.is_tracking

    def _locate(self) -> None:
        places: list[tuple[str, int]] = []
        for frame, line in () if self.fixed_trace else traceback.walk_stack(sys._getframe(1)):
            if frame.f_code is run_recorded.__code__:
                break
            places.insert(0, (frame.f_code.co_filename, line))
        self._is_in_checkpoint = any(file == checkpoint.__file__ for file, _ in places)
        file, line = blamed(places) or ("", 0)
        self.stack_trace = self.fixed_trace or (file and f'File "{file}", line {line}')

    def _blank(self, like: torch.Tensor, has_shape: bool = True) -> Node:
        """Stands for an operand that only lends its type and layout, and so is never computed."""
        layout = [[*like.shape], [*like.stride()]] if has_shape else [[0], [1]]
        kind = {"dtype": like.dtype, "device": like.device}
        return self._add(
            aten.empty_strided.default, layout, kind, aten.empty_strided(*layout, **kind)
        )

    def _record(self, op: OpOverload, args: Any, kwargs: Any, fake: Any, is_tracked: bool) -> Node:
        def operand(argument: Any) -> Any:
            if not isinstance(argument, torch.Tensor):
                return argument
            node = self.node_of(argument)
            if is_opaque and argument.is_floating_point():
                return self._add(own_backward, [node], {}, node.meta["val"])
            return node if is_tracked else self._stopped(node)

        is_opaque = self.stands_alone and _is_in_custom_function()
        only_lends = op in DRAWS or (op in RULES and not RULES[op].reads_first)
        if only_lends and args and isinstance(args[0], torch.Tensor):
            args = (self._blank(args[0], not name_of(op).startswith("new_")), *args[1:])
        node = self._add(op, map_aggregate(args, operand), map_aggregate(kwargs, operand), fake)
        # Whether autograd records it in eager, which the fake learns only once the op has returned.
        node.meta["is_tracked"] = torch.is_grad_enabled() and any(
            tensor.requires_grad for tensor in _tensors_in(args)
        )
        return node

    def _mark_view(
        self, value: Value, op: OpOverload, args: Any, kwargs: Any, piece: Any, is_tracked: bool
    ) -> None:
        value.parent = self.value_of(args[0])
        given = with_defaults(op, args, kwargs)
        names = [argument.name for argument in schema_of(op).arguments if not argument.kwarg_only]
        value.view = op, [given[name] for name in names[1:]], piece
        # A view made under no_grad passes that on, where `detach` has a node to say it.
        inherited = value.parent.stops and not _is_detached(value.parent)
        value.stops = op is aten.detach.default or not is_tracked or inherited
        value.writes = value.root.writes

    def _change_view(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """`squeeze_` and the like: the tensor becomes a view of what it was."""
        tensor, twin = args[0], pure_twin(op)
        value = self.value_of(tensor)
        if twin is None or not twin.is_view or value in self.inputs.values():
            raise UnsupportedError(f"{op} changes the shape of a tensor in place")
        value.fake = former = aten.alias.default(tensor)
        self.values[id(former)] = value
        for node in self.graph.nodes:
            node.meta["val"] = map_aggregate(
                node.meta["val"], lambda v: former if v is tensor else v
            )
        op(*args, **kwargs)
        args = (former, *args[1:])
        changed = self._bind(tensor, self._record(twin, args, kwargs, tensor, True))
        self._mark_view(changed, twin, args, kwargs, None, True)
        return tensor

    def _mutate(self, op: OpOverload, args: Any, kwargs: Any, is_tracked: bool) -> Any:
        names, twin = out_names(op), pure_twin(op)
        targets = [kwargs[name] for name in names] or [args[0]]
        if not (names or writes_first(op)) or not all(map(torch.is_tensor, targets)):
            raise UnsupportedError(f"cannot import {op}: it writes to its arguments")
        if op is aten.copy_.default and self._is_same_view(*args[:2]):
            return args[0]
        for target in targets:
            if any(
                statically_known_true(stride == 0) and statically_known_true(size > 1)
                for size, stride in zip(target.shape, target.stride(), strict=True)
            ):
                raise ArgumentError(f"{op} writes to a tensor whose elements share memory")
        if twin in RULES and RULES[twin].kind is OpClass.INDEXING:
            for operand in _tensors_in(args[not names :]):
                is_related = self.value_of(operand).root is self.value_of(targets[0]).root
                if is_related and (names or self._is_same_view(targets[0], operand)):
                    raise ArgumentError(f"{op} writes to a tensor that it also reads")
        kept = {name: value for name, value in kwargs.items() if name not in names}
        if op in DRAWS:
            twin, results = op, targets
        elif twin is None:
            raise UnsupportedError(f"cannot import {op}: it works only in place")
        elif not names and self._write_rows(twin, args, kwargs, is_tracked):
            return op(*args, **kwargs)
        else:
            results = _tensors_in(twin(*args, **kept))
        node = self._record(
            twin, args, kept, results if len(results) > 1 else results[0], is_tracked
        )
        shapes = [target.shape for target in targets]
        returned = op(*args, **kwargs)
        for number, (target, shape) in enumerate(zip(targets, shapes, strict=True)):
            new = self._piece(node, number) if len(targets) > 1 else node
            value = self.value_of(target)
            if len(shape) != target.dim() or not statically_known_true(sym_eq(shape, target.shape)):
                # Torch hands out what a factory makes as a detached alias.
                is_view = value.parent is not None and not _is_detached(value)
                if is_view or value.root in self.inputs.values():
                    raise UnsupportedError(f"{op} changes the shape of a tensor in place")
                self._bind(target, new)
                continue
            if not _has_layout_of(new.meta["val"], target):
                new = self._add(aten.copy.default, [self._blank(target), new], {}, target)
            is_seen = is_tracked and not (self.is_in_batch_norm and not value.root.has_history)
            self._store(target, new, is_seen)
        return returned

    def _store(self, target: torch.Tensor, new: Node, is_seen: bool) -> None:
        value = self.value_of(target)
        self.write(value, new if is_seen else self._unseen(value, new), is_seen)

    def _write_rows(self, twin: OpOverload, args: Any, kwargs: Any, is_tracked: bool) -> bool:
        """Returns whether it has recorded a write in some better way than as a new value."""
        return False

    def _is_same_view(self, a: torch.Tensor, b: Any) -> bool:
        """`x[i] += v` ends by copying `x[i]` onto itself."""
        if not isinstance(b, torch.Tensor):
            return False
        first, second = self.value_of(a), self.value_of(b)
        return first.root is second.root and first.stops == second.stops and _has_layout_of(a, b)


def _is_in_custom_function() -> bool:
    """Its forward runs with both modes of differentiation off."""
    is_on = torch.is_grad_enabled() or private.is_forward_mode_allowed()
    return not (is_on or torch.is_inference_mode_enabled())


def _has_layout_of(a: torch.Tensor, b: torch.Tensor) -> bool:
    layouts = [(*t.shape, *t.stride(), t.storage_offset()) for t in (a, b)]
    is_alike = (a.dim(), a.dtype, a.device) == (b.dim(), b.dtype, b.device)
    return is_alike and statically_known_true(sym_eq(*layouts))


def _equate_index_sizes(op: OpOverload, args: Sequence[Any]) -> None:
    """An index may be shorter than its source, so torch does not equate their sizes.

    Comparing them leaves a guard, and where they are equal spares the module a slice.
    """
    named = dict(zip((argument.name for argument in schema_of(op).arguments), args, strict=False))
    index, source = named.get("index"), named.get("src", named.get("source"))
    if not isinstance(index, torch.Tensor) or "dim" not in named or not index.dim():
        return
    pairs = []
    if name_of(op).startswith("index_"):
        pairs = [(index, 0, source, named["dim"])]
    elif index.dim() == args[0].dim():
        axes = range(index.dim())
        pairs = [(index, a, args[0], a) for a in axes if a != named["dim"] % index.dim()]
        pairs += [(index, a, source, a) for a in axes]
    for first, a, second, b in pairs:
        if isinstance(second, torch.Tensor) and -second.dim() <= b < second.dim():
            guard_or_false(first.shape[a] == second.shape[b])


def _is_detached(value: Value) -> bool:
    return value.view is not None and value.view[0] is aten.detach.default


def _tensors_in(result: Any) -> list[Any]:
    items = result if isinstance(result, list | tuple) else [result]
    return [item for item in items if isinstance(item, torch.Tensor)]


def _decomposition(op: OpOverload) -> Callable[..., Any]:
    found: Callable[..., Any] | None = private.get_decompositions([op]).get(op)
    if found is None:
        raise UnsupportedError(f"this version of torch has no decomposition of {op}")
    return found


def run_recorded(recorder: Recorder, fake_mode: Any, function: Callable[[], Any]) -> Any:
    with fake_mode, private.python_dispatcher(), recorder:
        return function()


def decompose(node: Node) -> tuple[Graph, dict[Node, Node], Any]:
    """The node by torch's decomposition: a graph, the node that each input is, and its results."""

    def refuse(real: torch.Tensor) -> torch.Tensor:
        raise UnsupportedError("its decomposition holds a large constant")

    assert isinstance(node.target, OpOverload)
    recorder, inputs = Recorder(refuse, MAX_CONSTANT_RUNS, is_tracking=False), {}
    fake_mode = _tensors_in(node.meta["val"])[0].fake_mode
    recorder.is_in_batch_norm = "batch_norm" in node.target.name()
    function = rounding_once(node.target, _decomposition(node.target), node.meta["val"])

    def operand(outer: Node) -> Any:
        fake = outer.meta["val"]
        if isinstance(fake, torch.Tensor):
            # Two nodes may share one fake, so each use gets its own.
            fake = aten.detach.default(fake)
            inputs[recorder.add_input(fake)] = outer
        return fake

    def run() -> Any:
        results = function(*args, **kwargs)
        return tree_map_only(torch.Tensor, recorder.node_of, results)

    try:
        with private.without_modes(), torch.no_grad(), private.without_autocast():
            args, kwargs = map_arg((node.args, node.kwargs), operand)
            return recorder.graph, inputs, run_recorded(recorder, fake_mode, run)
    except IdxcError:
        raise
    except Exception as error:
        raise UnsupportedError(f"torch cannot decompose it: {error}") from error
