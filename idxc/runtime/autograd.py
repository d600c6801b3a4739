"""Joins compiled functions to autograd, forward mode and `torch.func`.

An ordinary call that needs a gradient runs a forward that saves what its backward needs. Any other
derivative (`create_graph`, a tangent, a batch) is a call of another `Differentiable`, which can
therefore be differentiated in its turn.

Snapshots, which stand in for volatile arguments, are results that the caller never sees. A gradient
is a function of them, so a higher derivative flows back through them to those arguments.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from operator import itemgetter
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import torch
from torch import Tensor, is_grad_enabled, strided
from torch.autograd import Function
from torch.compiler import is_dynamo_compiling

from idxc import torch_private as private
from idxc.errors import ArgumentError, UnsupportedError
from idxc.runtime.fork import Fork, add_into, used_by_engine
from idxc.torch_private import (
    dispatch_mode_count,
    has_hidden_axis,
    is_traced,
    is_transformed,
    uses_all_gradients,
)

Run: TypeAlias = Callable[..., tuple[Any, ...]]
Positions: TypeAlias = tuple[int, ...]

# Asking the engine whether it will use a gradient can take tens of microseconds, which a backward
# on fewer elements than this, for each of its gradients, cannot win back.
WORTH_ASKING = 1 << 15
# What Dynamo may put in a graph as one call, by the `id` that the graph holds.
IN_GRAPH: WeakValueDictionary[int, Callable[..., Any]] = WeakValueDictionary()


@dataclass(frozen=True)
class Interface:
    """What autograd has to know of a function."""

    name: str
    is_tensor: tuple[bool, ...]  # for each argument
    gives_tensor: tuple[bool, ...]  # for each result
    influences: tuple[
        frozenset[int], ...
    ]  # for each result, the arguments that it has gradients for

    def outputs_of(self, inputs: Sequence[int]) -> Positions:
        return tuple(k for k, found in enumerate(self.influences) if not found.isdisjoint(inputs))

    def inputs_of(self, outputs: Sequence[int]) -> Positions:
        return tuple(sorted(frozenset[int]().union(*(self.influences[k] for k in outputs))))


@dataclass(frozen=True)
class Residuals:
    """What a recomputed gradient needs: some arguments and snapshots, and sizes of others."""

    kept: Positions = ()  # among the arguments and then the results
    extents: tuple[tuple[int, int], ...] = ()  # an argument and an axis
    taken_for: Positions = ()  # the inputs whose gradients the snapshots serve
    influences: tuple[frozenset[int], ...] = ()  # of each snapshot that is a new result
    copies: tuple[tuple[int, int], ...] = ()  # such a result, and the argument that it is

    def sizes(self, arguments: Sequence[Any]) -> list[int]:
        return [arguments[position].shape[axis] for position, axis in self.extents]


@dataclass(frozen=True)
class Reuse:
    """Lets a second derivative start from the values that the forward saved, as eager's does.

    They become results that the caller never sees. A gradient under `create_graph` is a function of
    them, and what flows back to them joins the forward's one backward pass.
    """

    exposed: Positions  # among the forward's results
    forward: Callable[[], Differentiable]
    backward: Callable[[Positions, Positions], Run]  # as in `Split`, but differentiable
    merged: Callable[[Positions, Residuals, Positions, Positions], Run]  # see `vjp_from_saved`


@dataclass(frozen=True)
class Split:
    """A forward and its backward, as in `idxc.program.artifact.Gradient`.

    `backward(inputs, outputs)` takes cotangents for those results only, and gives gradients for
    those arguments only.
    """

    forward: Run
    is_tensor: tuple[bool, ...]  # for each result of `forward`
    saved: Positions
    backward: Callable[[Positions, Positions], Run]
    overwritten: Positions = ()  # results that are arguments, changed in place
    reuse: Reuse | None = None
    needs: Mapping[int, Positions] | None = None  # if results are separate, what each one's reads


class Differentiable(ABC):
    """A function of tensors and sizes, and the derivatives that it can supply."""

    can_be_traced = False

    def __init__(self, interface: Interface, device: torch.device | None = None) -> None:
        self.interface = interface
        self.inputs = interface.inputs_of(range(len(interface.influences)))
        self._device = device or torch.device("cpu")
        is_tensor = interface.is_tensor
        self._first_tensor = is_tensor.index(True) if device is None and any(is_tensor) else None
        device_key = "" if self._first_tensor is None else f"a[{self._first_tensor:d}].device, "
        needs = "".join(f"grad and a[{i:d}].requires_grad, " for i in self.inputs)
        self._key = eval(
            f"lambda a, grad: ({device_key}{needs}is_fixed())",
            {"is_fixed": private.is_deterministic},
        )
        self._runs: dict[Hashable, Run] = {}
        self._id, IN_GRAPH[id(self)] = id(self), self

    @abstractmethod
    def primal(self, device: torch.device) -> Run: ...

    @abstractmethod
    def split(self, device: torch.device, inputs: Positions) -> Split: ...

    @abstractmethod
    def residuals(self, inputs: Positions, taken_for: Positions) -> Residuals:
        """For the gradients of `inputs`, given the snapshots that are taken for some."""

    def showing_snapshots(self, inputs: Positions) -> Differentiable:
        """This function, with the snapshots for these inputs as further results."""
        return self

    @abstractmethod
    def pullback(self, residuals: Residuals, inputs: Positions, outputs: Positions) -> Run:
        """From the residuals and the cotangents of `outputs` to the gradients of `inputs`."""

    @abstractmethod
    def pushforward(self, inputs: Positions, outputs: Positions) -> Run:
        """From the arguments and the tangents of `inputs` to the tangents of `outputs`."""

    @abstractmethod
    def batched(self, mapped: Positions, innermost: bool) -> tuple[Run, tuple[bool, ...]]:
        """This function over a first or last axis of some arguments, and which results have it."""

    @abstractmethod
    def call_traced(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """A call that a tracer can record, on tensors that may have no memory."""

    def __call__(self, *arguments: Any) -> Any:
        """One result bare, and several as a tuple."""
        results = self.call(*arguments)
        return results[0] if len(results) == 1 else results

    def call(self, *arguments: Any) -> tuple[Any, ...]:
        results: tuple[Any, ...]
        if is_dynamo_compiling():
            if self.can_be_traced and not is_transformed():
                results = in_graph(self._id, *arguments)
                return results if len(self.interface.influences) > 1 else (results,)
            results = outside_dynamo(self.call, *arguments)
        elif dispatch_mode_count() and is_traced():
            self.check_arguments(arguments)
            results = self.call_traced(arguments)
        elif is_transformed():
            self.check_arguments(arguments)
            inputs = self.inputs if is_grad_enabled() else ()
            whole = self.showing_snapshots(tuple(i for i in inputs if arguments[i].requires_grad))
            results = Transformed.apply(whole, *arguments)[: len(self.interface.influences)]
        else:
            results = self.run_for(arguments, is_grad_enabled())(*arguments)
        return results

    def needs_gradient(self, arguments: Sequence[Any]) -> bool:
        return is_grad_enabled() and True in [arguments[i].requires_grad for i in self.inputs]

    def run_for(self, arguments: tuple[Any, ...], grad: bool) -> Run:
        """What to call on these arguments, outside any transform."""
        try:
            return self._runs[self._key(arguments, grad)]
        except (LookupError, AttributeError):
            pass
        self.check_arguments(arguments)
        device = (
            self._device if self._first_tensor is None else arguments[self._first_tensor].device
        )
        inputs = tuple(i for i in self.inputs if grad and arguments[i].requires_grad)
        run = _Recording(self, device, inputs).build() if inputs else self.primal(device)
        return self._runs.setdefault(self._key(arguments, grad), run)

    def check_arguments(self, arguments: Sequence[Any]) -> None:
        name, is_tensor = self.interface.name, self.interface.is_tensor
        if len(arguments) != len(is_tensor):
            raise ArgumentError(
                f"{name} takes {len(is_tensor)} arguments, but got {len(arguments)}"
            )
        for position, argument in enumerate(arguments):
            if is_tensor[position] and not isinstance(argument, Tensor):
                kind = type(argument).__name__
                raise ArgumentError(f"argument {position} of {name} must be a tensor, not {kind}")


def in_graph(key: int, /, *args: Any) -> Any:
    """Under Dynamo, have the graph hold this call. The import is not traced, but run."""
    from idxc.runtime.in_graph import call

    return call(key, *args)


@private.disable_dynamo  # type: ignore[untyped-decorator]
def outside_dynamo(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Under `torch.compile`, break the graph and call."""
    return function(*args, **kwargs)


def _spread(values: Sequence[Any], positions: Positions, count: int) -> tuple[Any, ...]:
    """`values` at these positions, and None at the others."""
    return tuple(map(dict(zip(positions, values, strict=True)).get, range(count)))


def _refusing(function: Differentiable, device: torch.device, reason: str) -> Split:
    """Running forward is no fault, so the error waits until a gradient is asked for."""

    def backward(inputs: Positions, outputs: Positions) -> Run:
        raise UnsupportedError(reason)

    return Split(function.primal(device), function.interface.gives_tensor, (), backward)


class _Recording:
    """The `autograd.Function` of an ordinary call.

    On small tensors its Python is most of the time, so the usual path is straight-line code. Values
    are named by their position among the arguments and the forward's results.
    """

    def __init__(self, function: Differentiable, device: torch.device, inputs: Positions) -> None:
        try:
            self.split = function.split(device, inputs)
            self.residuals = function.residuals(inputs, inputs)
        except UnsupportedError as error:
            self.split, self.residuals = _refusing(function, device, str(error)), Residuals()
        self.function, self.interface, self.inputs = function, function.interface, inputs
        self.outputs = self.interface.outputs_of(inputs)
        self.is_tensor = self.interface.is_tensor + self.split.is_tensor
        kept = sorted({*self.split.saved, *self.residuals.kept})
        self.tensors = [k for k in kept if self.is_tensor[k]]
        self.others = [k for k in kept if not self.is_tensor[k]]
        self.influences = self.interface.influences + self.residuals.influences
        hidden = range(len(self.interface.influences), len(self.influences))
        snapshots = tuple(k for k in hidden if not self.influences[k].isdisjoint(inputs))
        self.exposed = self.split.reuse.exposed if self.split.reuse else snapshots
        # Torch loses track of `retain_grad` at a write to any result but a node's first.
        visible = sorted(range(len(self.interface.influences)), key=lambda k: k not in self.outputs)
        self.order = (*visible, *self.exposed)
        self.worth_asking = WORTH_ASKING * len(inputs)
        self.backward_for, self.reached = cache(self.split.backward), cache(self._reached)
        self.scope: dict[str, Any] = {
            **{f.__name__: f for f in (is_grad_enabled, is_transformed)},
            "has_hidden_axis": has_hidden_axis,
            "uses_all_gradients": uses_all_gradients,
            "run_forward": self.split.forward,
            "run_backward": self._first_backward,
            "unusual": self._unusual_backward,
        }

    def build(self) -> Run:
        if self.split.needs and len(self.outputs) > 1:
            return _Separate(self, self.split.needs)
        exec(compile(self._forward() + self._backward(), "<idxc autograd>", "exec"), self.scope)
        methods = {name: staticmethod(self.scope[name]) for name in ("forward", "backward")}
        # `Differentiable.call` has made the checks that this skips.
        apply: Run = private.direct_apply(type("Compiled", (Function,), methods))
        count = len(self.interface.influences)
        if self.order[:count] != tuple(range(count)):
            in_order = itemgetter(*map(self.order.index, range(count)))
            return lambda *arguments: in_order(apply(*arguments))
        return (lambda *arguments: apply(*arguments)[:count]) if self.exposed else apply

    def _forward(self) -> str:
        first, count = len(self.interface.is_tensor), len(self.interface.influences)
        arguments, results = _names("v", range(first)), range(first, first + count)
        constants = [k for k in results if k - first not in self.outputs and self.is_tensor[k]]
        dirty = [first + k for k in self.split.overwritten]
        sizes = "".join(f"v{k}.shape[{axis}], " for k, axis in self.residuals.extents)
        return _function(
            f"forward(ctx, {arguments})",
            f"({_names('v', range(first, len(self.is_tensor)))}) = run_forward({arguments})",
            f"ctx.to_save = ({_names('v', self.tensors)})" if self.tensors else "",
            f"ctx.others = ({_names('v', self.others)}{sizes})" if self.others or sizes else "",
            f"ctx.mark_dirty({_names('v', dirty)})" if dirty else "",
            f"ctx.mark_non_differentiable({_names('v', constants)})" if constants else "",
            "ctx.materialize_grads = False",
            f"return ({_names('v', (first + k for k in self.order))})",
        )

    def _backward(self) -> str:
        tensors, cotangents = _names("v", self.tensors), _names("g", self.outputs)
        everything = _names("g", self.order)
        sizes = "_, " * len(self.residuals.extents)
        guards = ["is_grad_enabled() or is_transformed()"]
        for g in (f"g{k}" for k in self.outputs):
            guards.append(f"{g} is None or {g}.is_sparse or has_hidden_axis({g})")
        guards += [f"g{k} is not None" for k in self.exposed]
        if len(self.inputs) > 1:
            read = [*(f"v{k}" for k in self.tensors), *(f"g{k}" for k in self.outputs)]
            work = f"sum(({''.join(f'{name}.numel(), ' for name in read)}))"
            guards.append(f"not uses_all_gradients() and {work} >= {self.worth_asking}")
        count = len(self.interface.is_tensor)
        gradients = "".join(f"d{k}, " if k in self.inputs else "None, " for k in range(count))
        given, release = _names("v", self.split.saved) + cotangents, ""
        if any(k >= count + len(self.interface.influences) for k in self.tensors):
            # Unless the graph is retained, each saved tensor is freed after its last use.
            release = f"donated = [{given}]; del {tensors}; ctx.{private.RELEASE_SAVED}()"
            given = "donated=donated"
        return _function(
            f"backward(ctx, {everything})",
            f"({tensors}) = ctx.saved_tensors" if tensors else "",
            f"if {' or '.join(guards)}: return unusual(ctx, ({tensors}), ({everything}))",
            f"({_names('v', self.others)}{sizes}) = ctx.others" if self.others or sizes else "",
            release,
            f"({_names('d', self.inputs)}) = run_backward({given})",
            f"return ({gradients})",
        )

    def _first_backward(self, *arguments: Any, **options: Any) -> tuple[Any, ...]:
        run = self.scope["run_backward"] = self.backward_for(self.inputs, self.outputs)
        return run(*arguments, **options)

    def _unusual_backward(
        self, ctx: Any, tensors: Sequence[Tensor], cotangents: Sequence[Any]
    ) -> tuple[Tensor | None, ...]:
        others = getattr(ctx, "others", ())
        values = dict(zip(self.tensors + self.others, (*tensors, *others), strict=False))
        given = dict(zip(self.order, cotangents, strict=True))
        seeds = {k: given[k] for k in (*self.outputs, *self.exposed) if given[k] is not None}
        wanted = self.inputs
        may_drop = len(wanted) > 1 and not uses_all_gradients()
        if may_drop and sum(map(Tensor.numel, (*tensors, *seeds.values()))) >= self.worth_asking:
            wanted = _used_by_engine(ctx, self.interface, wanted)
        return self.gradients(values, others[len(self.others) :], seeds, wanted)

    def gradients(
        self,
        values: dict[int, Any],
        sizes: Sequence[int],
        seeds: dict[int, Tensor],
        wanted: Positions,
        stand_ins: Mapping[int, Tensor] = {},
    ) -> tuple[Tensor | None, ...]:
        """One, or None, for each argument. `stand_ins` are for what these seeds do not read."""
        reuse, count = self.split.reuse, len(self.interface.is_tensor)
        copies = () if reuse else self.residuals.copies
        direct = {i: seeds.pop(k) for k, i in copies if k in seeds}
        present = tuple(sorted(seeds))
        given = [_dense(seeds[k]) for k in present]
        is_merged = not seeds.keys().isdisjoint(self.exposed)
        is_plain = not (is_transformed() or any(map(has_hidden_axis, given)))
        # Any other stand-in would be taken for the value, where that can be computed again.
        values.update((k, stand_ins[k]) for k in self.residuals.kept if k not in values)

        def saved() -> list[Any]:
            return [values[k] if k in values else stand_ins[k] for k in self.split.saved]

        found: tuple[Any, ...]
        if not (inputs := self.reached(present, wanted)):
            found = ()
        elif is_plain and not is_merged and not is_grad_enabled():
            donated = [*saved(), *given]
            values.clear()
            found = self.backward_for(inputs, present)(donated=donated)
        elif is_plain and reuse and not is_merged:
            found = reuse.backward(inputs, present)(*saved(), *given)
        elif is_plain and reuse and not is_grad_enabled():
            kept = tuple(sorted(values))
            run = reuse.merged(kept, self.residuals, inputs, present)
            found = run(*map(values.get, kept), *sizes, *given)
        else:
            function = reuse.forward() if reuse and is_merged else self.function
            run = function.pullback(self.residuals, inputs, present)
            found = _call(run, [*map(values.get, self.residuals.kept), *sizes, *given])
        add_into(direct, dict(zip(inputs, found, strict=True)))
        return tuple(map(direct.get, range(count)))

    def _reached(self, present: Positions, wanted: Positions) -> Positions:
        reuse = self.split.reuse
        influences = reuse.forward().interface.influences if reuse else self.influences
        return tuple(i for i in wanted if any(i in influences[k] for k in present))


class _Separate(Fork):
    """An ordinary call whose results are separate nodes."""

    def __init__(self, recording: _Recording, needs: Mapping[int, Positions]) -> None:
        interface, self.recording = recording.interface, recording
        super().__init__(
            len(interface.is_tensor),
            len(interface.influences),
            {k: recording.reached((k,), recording.inputs) for k in recording.outputs},
            {k: tuple(p for p in own if recording.is_tensor[p]) for k, own in needs.items()},
            {*recording.outputs, *recording.exposed},
        )
        shared = set(recording.tensors).intersection(*needs.values())
        self.optional = [p for p in recording.tensors if p not in shared]

    def forward(self, *arguments: Any) -> tuple[Sequence[Any], Any]:
        recording = self.recording
        results = recording.split.forward(*arguments)
        values = (*arguments, *results)
        others = {p: values[p] for p in recording.others}
        kinds = {p: (values[p].shape, values[p].dtype) for p in self.optional}
        return results, (others, recording.residuals.sizes(arguments), kinds)

    def backward(
        self, state: Any, values: dict[int, Any], seeds: dict[int, Tensor], wanted: Positions
    ) -> Sequence[Tensor | None]:
        others, sizes, kinds = state
        device = next(iter(seeds.values())).device
        stand_ins = {
            p: torch.zeros((), dtype=dtype, device=device).expand(shape)
            for p, (shape, dtype) in kinds.items()
            if p not in values
        }
        values.update(others)
        return self.recording.gradients(values, sizes, seeds, wanted, stand_ins)


def _dense(cotangent: Any) -> Any:
    return cotangent if cotangent.layout is strided else cotangent.to_dense()


def _names(prefix: str, positions: Iterable[int]) -> str:
    return "".join(f"{prefix}{position:d}, " for position in positions)


def _function(header: str, *lines: str) -> str:
    return f"def {header}:\n" + "".join(f"    {line}\n" for line in lines if line)


def _used_by_engine(ctx: Any, interface: Interface, inputs: Positions) -> Positions:
    """Those inputs whose gradients lead to what `autograd.grad` was asked for."""
    # True in a plain `backward()`, and false where `autograd.grad` names what it wants.
    if uses_all_gradients():
        return inputs
    edges, places = ctx.next_functions, [*accumulate(interface.is_tensor, initial=0)]
    return used_by_engine({position: edges[places[position]] for position in inputs})


def _call(run: Run, arguments: Sequence[Any]) -> tuple[Any, ...]:
    """Call on what autograd hands over, which under `is_grads_batched` has a hidden axis."""
    arguments = private.unwrap_dead_wrappers(tuple(arguments))
    hidden = [isinstance(a, Tensor) and has_hidden_axis(a) for a in arguments]
    if not any(hidden):
        return run(*arguments)
    # Revealing a level that a tensor lacks gives an axis of the size asked for: here 0.
    probe = arguments[hidden.index(True)]
    level = next(n for n in range(1, 64) if private.reveal_axis(probe, n, 0, 0).shape[0])
    size = private.reveal_axis(probe, level, 0, 0).shape[0]
    pairs = zip(arguments, hidden, strict=True)
    plain = [private.reveal_axis(a, level, size, 0) if has else a for a, has in pairs]
    results = torch.vmap(run, tuple(0 if has else None for has in hidden))(*plain)
    return tuple(private.hide_axis(result, 0, level) for result in results)


def _only_tensors(values: Iterable[Any]) -> list[Tensor | None]:
    return [value if isinstance(value, Tensor) else None for value in values]


class Transformed(Function):
    """A call under `torch.func` or forward mode. Its first argument is the `Differentiable`."""

    @staticmethod
    def forward(function: Differentiable, *arguments: Any) -> tuple[Any, ...]:
        return function.run_for(arguments, grad=False)(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        ctx.function, *arguments = inputs
        ctx.others = [None if isinstance(a, Tensor) else a for a in arguments]
        ctx.inputs = tuple(i for i in ctx.function.inputs if ctx.needs_input_grad[i + 1])
        try:
            residuals = ctx.function.residuals(ctx.inputs, ()) if ctx.inputs else Residuals()
        except UnsupportedError:  # which the backward raises, if there is one
            residuals = Residuals()
        values = (*arguments, *output)
        ctx.residuals, ctx.sizes = residuals, residuals.sizes(arguments)
        ctx.save_for_backward(*_only_tensors(values[k] for k in residuals.kept))
        ctx.save_for_forward(*_only_tensors(arguments))
        ctx.set_materialize_grads(False)
        pairs = zip(output, ctx.function.interface.influences, strict=True)
        ctx.mark_non_differentiable(
            *[r for r, found in pairs if isinstance(r, Tensor) and not found]
        )

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        interface, residuals, wanted = ctx.function.interface, ctx.residuals, ctx.inputs
        wanted = _used_by_engine(ctx, interface, wanted) if len(wanted) > 1 else wanted
        present = tuple(k for k in interface.outputs_of(wanted) if cotangents[k] is not None)
        inputs = tuple(i for i in interface.inputs_of(present) if i in wanted)
        pairs = zip(residuals.kept, ctx.saved_tensors, strict=True)
        values = [ctx.others[k] if tensor is None else tensor for k, tensor in pairs]
        values += [*ctx.sizes, *(_dense(cotangents[k]) for k in present)]
        found = _call(ctx.function.pullback(residuals, inputs, present), values) if inputs else ()
        return None, *_spread(found, inputs, len(interface.is_tensor))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        function = ctx.function
        inputs = tuple(i for i in function.inputs if tangents[i] is not None)
        outputs = function.interface.outputs_of(function.inputs)
        values = [o if t is None else t for t, o in zip(ctx.saved_tensors, ctx.others, strict=True)]
        values += [tangents[i] for i in inputs]
        pushed = _call(function.pushforward(inputs, outputs), values) if outputs else ()
        return _spread(pushed, outputs, len(function.interface.influences))

    @staticmethod
    def vmap(
        info: Any, in_dims: tuple[int | None, ...], function: Differentiable, *arguments: Any
    ) -> tuple[tuple[Any, ...], tuple[int | None, ...]]:
        axes = {position: axis for position, axis in enumerate(in_dims[1:]) if axis is not None}
        # The new axis goes where the largest argument has it in memory.
        largest = max(axes, key=lambda position: arguments[position].numel())
        innermost = arguments[largest].dim() > 1 and arguments[largest].stride(axes[largest]) == 1
        run, has_axis = function.batched(tuple(axes), innermost)
        place = -1 if innermost else 0
        results = run(
            *(a.movedim(axes[i], place) if i in axes else a for i, a in enumerate(arguments))
        )
        pairs = zip(results, has_axis, strict=True)
        return results, tuple(place % result.dim() if has else None for result, has in pairs)


private.hide_from_dynamo(Transformed.backward, Transformed.jvp, Transformed.vmap)
