"""Turns a program's host steps into straight-line Python, so that a call costs microseconds. For a
GPU that code checks the arguments, and hands the steps to `gpu.host_program`.

Nothing from the program is pasted into that code but integers: names and messages stay data.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, cast

import torch

from idxc import torch_private as private
from idxc.dialects.sizes import Dim, Size, dense_strides, names_in, render
from idxc.errors import ArtifactError
from idxc.program import artifact
from idxc.program.artifact import Function, PlanSlot, Program, SizeSlot, Step, TensorSlot, View
from idxc.runtime import arguments
from idxc.runtime.driver import Driver, HostFunction, ProgramDriver, StepDriver, Watch, driver_for
from idxc.runtime.events import with_event


def load_functions(program: Program, watch: Watch | None = None) -> dict[str, HostFunction]:
    """Each function takes tensors, ints and plans, returns a tuple, and knows nothing of autograd.

    `out` may hold, for each result, a contiguous destination or None. `scratch` is a dict in which
    the other buffers are kept from one call to the next. In place of arguments, `donated` may be a
    list of them, which is emptied, so that each can be freed after its last use.
    """
    driver = driver_for(program)
    kernels = {kernel.name: kernel for kernel in program.kernels}
    return {f.name: _HostCode(f, kernels, driver, watch).build() for f in program.functions}


def _tuple(texts: Iterable[str]) -> str:
    return "(" + "".join(f"{text}, " for text in texts) + ")"


def _used(step: Step) -> list[str]:
    """The variables for buffers and plans that a step reads or writes."""
    return [f"{kind[0]}{number:d}" for kind, number in artifact.used_by(step)]


def _watched(step: Callable[..., Any], context: Callable[[], Any]) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        with context():
            return step(*arguments)

    return run


class _HostCode:
    def __init__(
        self,
        function: Function,
        kernels: dict[str, artifact.Kernel],
        driver: Driver,
        watch: Watch | None,
    ) -> None:
        self.function, self.kernels, self.driver, self.watch = function, kernels, driver, watch
        self.lines = ["if donated: args, donated[:] = (*donated,), ()"]
        self.labels: dict[str, str] = {}  # for each variable that holds a launcher or a planner
        self.variables: dict[str, str] = {}  # for each size's name
        self.wholes: set[View] = set()  # views that are just the tensor in a variable
        used = dict.fromkeys(s.kernel for s in function.steps if isinstance(s, artifact.Launch))
        self.scope: dict[str, Any] = {
            "strided": torch.strided,
            "empty": torch.empty,
            "empty_cpu": private.empty_on_cpu,
            "is_overridden": private.has_function_mode,
            "is_profiling": private.is_profiling,
            "is_zero": private.is_zero_tensor,
            "plain": arguments.PLAIN,
            "quotient": lambda dividend, divisor: dividend // divisor if divisor else 0,
            "signature": arguments.Signature(function, driver, [kernels[name] for name in used]),
            "segment_ids": driver.segment_ids,
            "argsort": driver.argsort,
            "read_size": arguments.read_size,
        }

    def build(self) -> HostFunction:
        self._bind_arguments()
        self.lines.append("if out is not None: signature.check_out(args, out, device)")
        if isinstance(self.driver, ProgramDriver):
            steps = self.driver.host_program(self.scope["signature"], [*self.variables], self.watch)
            numbers = _tuple(self.variables.values())
            self.lines.append(
                f"return {self._constant(steps)}(args, {numbers}, device, out, scratch)"
            )
        else:
            self._write_steps()
        source = "\n    ".join(
            ["def run(*args, out=None, scratch=None, donated=None):", *self.lines]
        )
        code = compile(source, "<idxc host code>", "exec")
        # Under a profiler the same code runs with other globals, so no step has to ask.
        events = {name: with_event(label, self.scope[name]) for name, label in self.labels.items()}
        exec(code, profiled := self.scope | events | {"is_profiling": bool})
        exec(code, self.scope)
        self.scope["profiled"] = profiled["run"]
        return self.driver.supervise(self.function, self.scope["run"])

    def _write_steps(self) -> None:
        function = self.function
        self.lines = [
            "if is_profiling(): return profiled(*args, out=out, scratch=scratch, donated=donated)",
            *self.lines,
            "quick = not is_overridden() and empty_cpu",
        ]
        kept = {self._variable(s) for s in function.results if not isinstance(s, SizeSlot)}
        last_use = {name: n for n, step in enumerate(function.steps) for name in _used(step)}
        tests = [n for n, step in enumerate(function.steps) if isinstance(step, artifact.Require)]
        for number, step in enumerate(function.steps):
            if number == max(tests, default=-1) + 1:
                self.lines.append("del args")
            self._run(step)
            dead = {name for name in _used(step) if last_use[name] == number} - kept
            if dead and number + 1 < len(function.steps):
                self.lines.append(f"del {', '.join(sorted(dead))}")
        self.lines.append(f"return {_tuple(map(self._variable, function.results))}")

    def _callee(self, step: artifact.Launch | artifact.MakePlans, label: str, run: Any) -> str:
        name = self._constant(_watched(run, self.watch(step)) if self.watch else run)
        self.labels[name] = label
        return name

    def _constant(self, value: object) -> str:
        name = f"c{len(self.scope)}"
        self.scope[name] = value
        return name

    def _size(self, dim: Dim) -> str:
        for name in names_in(dim):
            if name not in self.variables:
                raise ArtifactError(f"{self.function.name}: no argument gives the size {name}")
        return render(dim, self.variables.__getitem__, "quotient({}, {})")

    def _sizes(self, dims: Iterable[Dim]) -> str:
        return _tuple(map(self._size, dims))

    def _declare(self, size: Size) -> str:
        assert size.name is not None
        return self.variables.setdefault(size.name, f"n{len(self.variables)}")

    def _variable(self, slot: artifact.Slot) -> str:
        if isinstance(slot, SizeSlot):
            return self._size(slot.size)
        return f"t{slot.buffer:d}" if isinstance(slot, TensorSlot) else f"p{slot.plan:d}"

    def _read_strides(self, slot: TensorSlot) -> str:
        strides = tuple(artifact.stride_of(slot.buffer, axis) for axis in range(len(slot.shape)))
        self.wholes.add(View(slot.buffer, 0, slot.shape, strides))
        return f"{_tuple(map(self._declare, strides))} = t{slot.buffer:d}.stride()"

    def _bind_arguments(self) -> None:
        """If a guard fails, `Signature.check` converts the argument or raises."""
        slots = self.function.arguments
        names = [
            f"a{n}" if isinstance(slot, SizeSlot) else self._variable(slot)
            for n, slot in enumerate(slots)
        ]
        tensors = [n for n, slot in zip(names, slots, strict=True) if isinstance(slot, TensorSlot)]
        reads = [f"{_tuple(names)} = args"]
        reads.append(f"device = {tensors[0]}.device" if tensors else "device = signature.default()")
        guards = [f"{name}.device != device" for name in tensors[1:]]
        extents: list[tuple[str, Dim]] = []
        for name, slot in zip(names, slots, strict=True):
            if isinstance(slot, TensorSlot):
                own = [f"{name}_{axis}" for axis in range(len(slot.shape))]
                reads += [f"{_tuple(own)} = {name}.shape", self._read_strides(slot)]
                dtype = self._constant(getattr(torch, slot.dtype.torch_name))
                guards.append(f"{name}.dtype is not {dtype} or {name}.layout is not strided")
                guards.append(f"type({name}) not in plain")
                if slot.dtype.is_float:  # these hold other values than their memory does
                    guards.append(f"{name}.is_neg() or is_zero({name})")
                extents += zip(own, slot.shape, strict=True)
            elif isinstance(slot, PlanSlot):
                extents += [(f"{name}.entries", slot.entries), (f"{name}.segments", slot.segments)]
            else:
                guards.append(f"type({name}) is not int or {name} < 0")
                extents.append((name, slot.size))
        others = []
        for found, dim in extents:
            if isinstance(dim, Size) and dim.name and dim.name not in self.variables:
                reads.append(f"{self._declare(dim)} = {found}")
            else:
                others.append((found, dim))
        guards += [f"{found} != {self._size(dim)}" for found, dim in others]
        self.lines += [
            "try:",
            *(f"    {line}" for line in reads),
            f"    failed = any({_tuple(guards)})" if len(guards) > 200 else
            f"    failed = {' or '.join(guards) or 'False'}",
            "except (ValueError, TypeError, AttributeError, RuntimeError):",
            "    failed = True",
            "if failed: return run(*signature.check(args), out=out, scratch=scratch)",
            "if device != signature.device: signature.accept(device)",
        ]  # fmt: skip

    def _tensor(self, view: View) -> str:
        name = f"t{view.buffer:d}"
        if view in self.wholes:
            return name
        start = f"{name}.storage_offset() + {self._size(view.offset)}"
        return f"{name}.as_strided({self._sizes(view.shape)}, {self._sizes(view.strides)}, {start})"

    def _out(self, slot: TensorSlot) -> str:
        """The user's destination for this buffer, or None."""
        for position, result in enumerate(self.function.results):
            if isinstance(result, TensorSlot) and result.buffer == slot.buffer:
                return f"out and out[{position}]"
        return ""

    def _allocate(self, slot: TensorSlot, spare: int | None) -> None:
        name, shape = self._variable(slot), self._sizes(slot.shape)
        dtype = self._constant(getattr(torch, slot.dtype.torch_name))
        fresh = f"empty({shape[1:-3] or '()'}, dtype={dtype}, device=device)"
        # Inductor's allocator is quicker, and never fills a buffer as deterministic mode does.
        strides = self._sizes(dense_strides(slot.shape))
        fresh = f"(quick({shape}, {strides}, {dtype}) if quick else {fresh})"
        if spare is not None:
            fresh = f"(t{spare:d} if scratch is None else {fresh})"
        if given := self._out(slot):
            self.lines += [f"{name} = {given}", f"if {name} is None: {name} = {fresh}"]
        else:
            kept = f"signature.scratch(scratch, {slot.buffer:d}, {shape}, {dtype}, device)"
            self.lines.append(f"{name} = {fresh} if scratch is None else {kept}")

    def _run(self, step: Step) -> None:
        add = self.lines.append
        match step:
            case artifact.Require(margin, message):
                add(f"if {self._size(margin)} < 0: signature.fail(args, {self._constant(message)})")
            case artifact.Allocate(slot, spare):
                self._allocate(slot, spare)
            case artifact.Reshape(slot, source):
                shape = self._sizes(slot.shape)
                add(f"{self._variable(slot)} = {self._tensor(source)}.detach().reshape({shape})")
                add(self._read_strides(slot))
            case artifact.SegmentIds(slot, offsets, origin):
                name, count = (
                    self._variable(slot),
                    "*".join(f"({self._size(d)})" for d in slot.shape),
                )
                ids = (
                    f"segment_ids({self._tensor(offsets)}, {count or 1}, {self._constant(origin)})"
                )
                add(f"{name} = {ids}")
                if given := self._out(slot):
                    add(f"{name} = signature.deliver({name}, {self._sizes(slot.shape)}, {given})")
            case artifact.Argsort(slot, source, kept):
                order = (
                    f"argsort({self._tensor(source)}, {self._size(kept)}, {self._constant(step)})"
                )
                shape, given = self._sizes(slot.shape), self._out(slot) or "None"
                add(f"{self._variable(slot)} = signature.deliver({order}, {shape}, {given})")
            case artifact.BindSize(size, count, is_known, origin):
                rest = f"{self._size(size) if is_known else -1}, {self._constant(origin)}"
                add(f"{self._declare(size)} = read_size({self._tensor(count)}, {rest})")
            case artifact.MakePlans(requests):
                planner = self._callee(step, "plan", self.driver.planner(requests))
                indices = _tuple(map(self._tensor, step.views))
                counts = self._sizes(request.segments for request in requests)
                call = f"{planner}({indices}, {counts})"
                add(f"{_tuple(f'p{r.plan:d}' for r in requests)} = {call}")
            case artifact.Launch(name, members, label):
                run = cast(StepDriver, self.driver).launcher(self.kernels[name], step)
                launcher = self._callee(step, label or self.kernels[name].kind, run)
                tensors = _tuple(f"t{view.buffer:d}" for m in members for view in m.views)
                numbers = self._sizes(number for member in members for number in member.numbers)
                plans = _tuple(f"p{m.plan:d}" for m in members if m.plan is not None)
                add(f"{launcher}({tensors}, {numbers}, {plans})")
