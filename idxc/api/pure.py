"""`idxc.compile(fn, pure=True)`: records a call, and writes the guards under which it holds."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from enum import Enum
from functools import partial
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor, nn

from idxc import torch_private as private
from idxc.api.function import MISS, UNFIT
from idxc.errors import ArgumentError, UnsupportedError
from idxc.frontend.execute import steps
from idxc.frontend.execute.code import Code
from idxc.frontend.execute.replay import keeping_earlier_writes
from idxc.frontend.locations import user_name
from idxc.frontend.options import Options
from idxc.frontend.partition.carve import Carved, carve
from idxc.frontend.partition.keys import draw_from_keys
from idxc.frontend.partition.regions import Region
from idxc.frontend.record.assumptions import Assumptions
from idxc.frontend.record.effects import (
    MAX_INLINE_RUNS,
    binds_size,
    finish,
    is_random,
    parts_of,
    plain_tensors,
)
from idxc.frontend.record.failures import assumed_of_data
from idxc.frontend.record.recorder import OWN_BACKWARD, Recorder
from idxc.frontend.record.standins import Policy, StandIn, StandIns, row_policy, static_policy
from idxc.frontend.record.table_ops import StepRecorder
from idxc.frontend.record.trace import modules_behind, record, with_static_fallback
from idxc.frontend.rules.symbols import SYMBOLIC
from idxc.frontend.strides import repeated_axes
from idxc.runtime.arguments import PLAIN
from idxc.torch_private import first_symbol, is_transformed, tree_leaves

# A width is compiled in until the function has been recorded with this many sets of shapes.
SPECIALIZED_SHAPES = 2
_CONSTANTS = (
    bool,
    int,
    float,
    str,
    bytes,
    type(None),
    Enum,
    torch.dtype,
    torch.device,
    slice,
    EllipsisType,
)


@dataclass(frozen=True)
class Trace:
    run: Callable[[tuple[Any, ...], dict[str, Any]], Any]
    carved: Carved
    shapes: dict[str, tuple[int, ...]]  # of the tensors that it was recorded with
    numbers: dict[str, float]


def trace(fn: Any, args: Any, kwargs: Any, options: Options, earlier: Sequence[Trace]) -> Trace:
    """Row counts are symbolic, and so is a size or a number that differs from one in `earlier`."""
    shapes = [t.shapes for t in earlier]
    is_varied = len({tuple(known.items()) for known in shapes}) >= SPECIALIZED_SHAPES

    def attempt(policy: Policy) -> Trace:
        make = partial(_Tracer, policy, () if policy is static_policy else earlier, options.target)
        tracer = make(torch.is_grad_enabled())
        result = tracer.record(fn, args, kwargs)
        if not tracer.recorder.is_tracking and True in tracer.recorder.grad_modes:
            tracer = make(True)
            result = tracer.record(fn, args, kwargs)
        return tracer.write(result, options)

    return with_static_fallback(attempt, row_policy(shapes if is_varied else []))


def _autocast() -> list[Any]:
    return [torch.is_autocast_enabled(k) and torch.get_autocast_dtype(k) for k in ("cpu", "cuda")]


_MODES = torch.is_grad_enabled, torch.get_default_dtype, is_transformed, private.is_deterministic


class _Tracer:
    def __init__(
        self, policy: Policy, earlier: Sequence[Trace], target: str | None, is_tracking: bool
    ) -> None:
        kind = Recorder if is_transformed() else partial(StepRecorder, target=target)
        self.stand_ins, self.earlier = StandIns(policy, MAX_INLINE_RUNS, kind), earlier
        self.recorder: Recorder = self.stand_ins.recorder
        self.recorder.is_tracking = is_tracking
        self.recorder.in_functions = None if is_transformed() or private.has_dual_level() else []
        self.assumed = Assumptions(self.stand_ins, gives_numbers=False)
        self.code = Code()
        self.guards: list[str] = []  # lines, which return at once where a test fails
        self.sources: dict[int, list[str]] = {}  # the variables that hold each real tensor
        self.numbers: dict[str, float] = {}
        self.modules: dict[nn.Module, None] = {}
        # For each list and dict of the caller's: the one that the function gets, and a copy.
        self.containers: dict[str, tuple[Any, Any]] = {}

    def _test(self, condition: str) -> None:
        self.guards.append(f"if not ({condition}): return {self.code.hold(MISS)}")

    def _read(self, source: str) -> str:
        self.guards.append(f"g{len(self.guards)} = {source}")
        return f"g{len(self.guards) - 1}"

    def _enter(self, value: Any, source: str, key: str) -> Any:
        """What the function gets in place of an argument."""
        hold, kind = self.code.hold, type(value)
        if isinstance(value, Tensor):
            name = self._read(source)
            self._locate(value, name, key)
            known = self.stand_ins.fakes.get(id(value))
            return known[0] if known else self.stand_ins.add(value, key, is_argument=True)
        if kind in (list, tuple, dict, OrderedDict) or hasattr(value, "_fields"):
            return self._enter_container(value, source, key)
        if isinstance(value, nn.Module):
            self.modules.update(dict.fromkeys(value.modules()))
        elif not isinstance(value, _CONSTANTS):
            raise UnsupportedError(f"{key} is a {kind.__name__}, whose contents cannot be guarded")
        self._test(f"type({source}) is {hold(kind)}")
        if kind in (int, float):
            self.numbers[key] = value
            if any(t.numbers.get(key, value) != value for t in self.earlier):
                number = self.stand_ins.number(value)
                self.code.bind(number, source, self.guards)
                return number
        spell = "repr" * (kind is float)  # since 0.0 equals -0.0, and a NaN equals nothing
        self._test(f"{spell}({source}) == {hold(repr(value) if spell else value)}")
        return value

    def _enter_container(self, value: Any, source: str, key: str) -> Any:
        hold, kind = self.code.hold, type(value)
        name = source if source.isidentifier() else self._read(source)
        keys = list(value) if isinstance(value, dict) else range(len(value))
        if name != source:
            self._test(f"type({name}) is {hold(kind)}")
        has_keys = keys and isinstance(value, dict)
        self._test(f"[*{name}] == {hold(keys)}" if has_keys else f"len({name}) == {len(keys)}")
        items = [self._enter(value[k], f"{name}[{hold(k)}]", f"{key}[{k!r}]") for k in keys]
        if isinstance(value, tuple):
            return tuple(items) if kind is tuple else kind(*items)
        made = kind(zip(keys, items, strict=True)) if isinstance(value, dict) else items
        self.containers[name] = made, made.copy()
        return made

    def _locate(self, tensor: Tensor, source: str, key: str) -> None:
        self.sources.setdefault(id(tensor), []).append(source)
        self.stand_ins.keys.setdefault(id(tensor), key)
        if parts := parts_of(tensor):
            flattened = self.code.hold(tensor.__tensor_flatten__())  # type: ignore[attr-defined]
            self._test(f"type({source}) is {self.code.hold(type(tensor))}")
            self._test(f"{source}.__tensor_flatten__() == {flattened}")
            for name, part in parts.items():
                self._locate(part, f"getattr({source}, {self.code.hold(name)})", f"{key}.{name}")

    def record(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        hold = self.code.hold
        self.modules = dict.fromkeys(m for root in modules_behind(fn) for m in root.modules())
        args, kwargs = self._enter(args, "args", "args"), self._enter(kwargs, "kwargs", "kwargs")
        for number, module in enumerate(self.modules):
            *members, children = private.members_of(module)
            self._test(f"{hold(module)}.training is {module.training}")
            if type(children) is dict and children:
                self._test(f"{hold(children)} == {hold(dict(children))}")
            for held, name, tensor in [(own, *item) for own in members for item in own.items()]:
                if tensor is None:
                    self._test(f"{hold(held)}[{hold(name)}] is None")
                else:
                    self._locate(tensor, f"{hold(held)}[{hold(name)}]", f"{number}.{name}")

        def call() -> Any:
            with self.assumed.answering():
                result, fake_of = fn(*args, **kwargs), self.stand_ins.fake_of
            return private.tree_map_only(Tensor, fake_of, result, is_leaf=self._name_of)

        for stand_in in self.stand_ins.all:
            stand_in.node.meta["name"] = user_name(stand_in.key, fn)
        result, changed = record(self.stand_ins, call, fn, self.modules)
        if changed:
            raise UnsupportedError(f"it sets the attribute {changed[0]}")
        if self.recorder.writes_in_checkpoint and self.recorder.is_tracking:
            raise UnsupportedError(
                "a checkpoint writes in place, and would again in the backward pass"
            )
        return result

    def _name_of(self, value: Any) -> Any:
        return next((name for name, (given, _) in self.containers.items() if given is value), None)

    def _guard_tensor(self, stand_in: StandIn) -> str:
        hold, real = self.code.hold, stand_in.real
        first, *others = self.sources.get(id(real)) or [hold(real)]
        name = first if first.isidentifier() else self._read(first)
        is_float = real.is_floating_point() or real.is_complex()
        tests = [
            f"type({name}) in {hold(PLAIN)} and {name}.dtype is {hold(real.dtype)}",
            f"{name}.is_cpu" if real.is_cpu else f"{name}.device == {hold(real.device)}",
            *[f"{name}.requires_grad is {real.requires_grad}"] * is_float,
            *(f"{other} is {name}" for other in others),
        ]
        if all(isinstance(size, int) for size in stand_in.sizes):
            tests.append(f"{name}.shape == {tuple(stand_in.sizes)}")
        else:
            sizes = dict(enumerate(stand_in.sizes))
            symbols = {k: first_symbol(n) for k, n in sizes.items() if not isinstance(n, int)}
            self.code.holders.update({symbol: str(symbol) for symbol in symbols.values()})
            targets = "".join(f"{symbols.get(k, f'd{k}')}, " for k in sizes)
            self.guards.append(f"{targets} = {name}.shape")
            tests += [f"{symbols[k]} > 1" if k in symbols else f"d{k} == {sizes[k]}" for k in sizes]
        tests += [f"{name}.stride({axis}) == 0" for axis in repeated_axes(real)]
        tests.append(f"{'' if real.is_contiguous() else 'not '}{name}.is_contiguous()")
        self._test(" and ".join(tests))
        return name

    def _call_of(self, region: Region) -> Callable[..., Any]:
        """The guards fix all that decides what a module runs, so that is looked up only once."""
        scope = self.code.scope

        def first(*arguments: Any) -> Any:
            run = region.module.run_for(arguments, torch.is_grad_enabled())
            scope.update({name: run for name, held in scope.items() if held is first})
            return run(*arguments)

        return region.module.call if is_transformed() else first

    def write(self, result: Any, options: Options) -> Trace:
        code, hold, stand_ins = self.code, self.code.hold, self.stand_ins
        edited = {name: new for name, (new, old) in self.containers.items() if _differs(new, old)}
        given_out = [result, *edited.values()]
        for leaf in tree_leaves(given_out):
            if not isinstance(leaf, (Tensor, *SYMBOLIC, *_CONSTANTS)):
                raise UnsupportedError(f"it returns a {type(leaf).__name__}")
        if places := self.recorder.in_functions:  # Nothing may be differentiated through those.
            written = [value.fake for value in self.recorder.inputs.values() if value.is_written]
            if any(tensor.requires_grad for tensor in (*plain_tensors(given_out), *written)):
                raise UnsupportedError(f"{OWN_BACKWARD}, and a result needs it: {places[0]}")
            self._test(f"not {hold(private.has_dual_level)}()")
        recording = finish(self.recorder, plain_tensors(given_out))
        draw_from_keys(recording.graph, options)
        carved = carve(recording, options, shows_data=bool(self.assumed.facts))
        inputs = {stand_in.node: self._guard_tensor(stand_in) for stand_in in stand_ins.all}

        # Forward mode passes through `no_grad`, and `vmap` has its own rules for random numbers.
        has_stops = self.recorder.is_tracking and False in self.recorder.grad_modes
        is_unfit = is_transformed() and (
            has_stops or any(map(is_random, self.recorder.graph.nodes))
        )
        if guard := is_unfit or steps.aliasing_test(code, carved, inputs):
            code.lines.append(f"if {guard}: return {hold(UNFIT)}")
        code.lines += [f"{inputs[node]}.requires_grad_()" for node in self.recorder.new_leaves]
        code.assumed = assumed_of_data(carved.recording.graph, stand_ins.shape_env)
        code.assumed += self.assumed.facts
        if code.assumed and carved.changed_by_steps:  # A call could not start again.
            raise UnsupportedError(f"it writes to an input, and holds only for {code.assumed[0]}")
        names = steps.write_draws(code, carved, inputs)
        is_forced = self.recorder.is_tracking and not torch.is_grad_enabled()
        with code.block("with torch.enable_grad():") if is_forced else nullcontext():
            with (
                code.block("try:"),
                steps.without_autocast(code, private.has_autocast()),
                keeping_earlier_writes(code, carved.recording, names),
            ):
                steps.write_eager_steps(code, carved, names, call_of=self._call_of)
                if untested := self.assumed.facts.keys() & code.assumed:
                    raise UnsupportedError(
                        f"it branches on data{self.assumed.facts[untested.pop()]}"
                    )
            retry = "raise" if carved.changed_by_steps else f"return {hold(UNFIT)}"
            # A region refuses sizes from data that eager would broadcast, and Dynamo's way tells.
            has_sizes = any(map(binds_size, carved.recording.graph.nodes))
            unfit = (UnsupportedError, *[ArgumentError] * has_sizes)
            code.lines.append(f"except {hold(unfit)}: {retry}")
            spell = steps.write_effects(code, carved, inputs, names)
            build = partial(code.build, known=lambda value: self._name_of(value) or spell(value))
            for name, container in edited.items():
                refill = "update" if isinstance(container, dict) else "extend"
                contents = code.assign(build(container.copy()))
                code.lines.append(f"{name}.clear(); {name}.{refill}({contents})")
            code.lines.append(f"return {build(result)}")

        # Last, since compiling may have taken more about the sizes for granted.
        for size in (size for stand_in in stand_ins.all for size in stand_in.sizes):
            if isinstance(size, torch.SymInt) and size.node.expr != first_symbol(size):
                self._test(f"{first_symbol(size)} == {code.expression(size.node.expr)}")
        for guard in dict.fromkeys(guard.expr for guard in stand_ins.shape_env.guards):
            self._test(code.expression(guard))
        for mode in (*_MODES, _autocast if private.has_autocast() else private.has_autocast):
            self._test(f"{hold(mode)}() == {hold(mode())}")
        guards = ["try:", *(f"    {line}" for line in self.guards)]
        code.lines[:0] = [*guards, f"except Exception: return {hold(MISS)}"]  # of other arguments
        shapes = {stand_in.key: tuple(stand_in.real.shape) for stand_in in stand_ins.all}
        return Trace(code.define("args, kwargs"), carved, shapes, self.numbers)


def _differs(new: Any, old: Any) -> bool:
    if isinstance(new, dict):
        return list(new) != list(old) or _differs([*new.values()], [*old.values()])
    return len(new) != len(old) or any(a is not b for a, b in zip(new, old, strict=True))
