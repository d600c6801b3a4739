"""Runs a case, on a backend or on the interpreter, and compares it with float64 torch."""

import math
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module

import pytest
import torch
from cases import CASES, Case
from torch.overrides import TorchFunctionMode

from idxc.autodiff.links import gradients_in
from idxc.dialects.builder import functions
from idxc.dialects.types import dtype_of
from idxc.errors import IndexRangeError
from idxc.pipeline import compile_module, run_passes
from idxc.program.artifact import Program
from idxc.reference import interpret
from idxc.runtime.host import load_functions
from idxc.targets import DEFAULT_ARCHITECTURES, Target

VARIANTS = [(case, grad) for case in CASES for grad in (False, True) if case.grad or not grad]
TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


@dataclass(frozen=True, repr=False)
class Backend:
    """One way to run compiled programs. `backend_<target>.py` lists them in `backends()`."""

    name: str
    target: Target
    device: str = "cpu"
    load: Callable[[Program], dict[str, Callable]] = load_functions
    session: Callable[[], AbstractContextManager] = nullcontext  # around loading and all calls
    guard_zones: bool = True
    is_quick: Callable[[Case], bool] = lambda case: True  # the others are left to CI
    max_entries: int = 10**9  # inputs with more run only in the `long` tests
    skip: str = ""  # why it cannot run here

    def __repr__(self):
        return self.name


def find_backends():
    chosen = os.environ.get("IDXC_TEST_BACKENDS")
    names = chosen.split(",") if chosen else DEFAULT_ARCHITECTURES
    return [backend for name in names for backend in import_module(f"backend_{name}").backends()]


def variant_id(case, grad):
    return case.name + "-grad" * grad


@cache
def compile_case(case, target, grad):
    return compile_module(case.module(), target, grad=grad)


class GuardZones(TorchFunctionMode):
    """Puts tensors between poisoned zones: a stray read gives NaN or -1, and a stray write shows.

    While it is active it does so for what `torch.empty` and its kin allocate, which start poisoned.
    """

    BYTES = 512
    ALLOCATORS = (torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty)

    def __init__(self):
        super().__init__()
        self.blocks = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        is_plain = function in self.ALLOCATORS and not (kwargs or {}).get("pin_memory")
        return self.allocate(result, result.device) if is_plain else result

    def allocate(self, like, device):
        """A tensor with the strides and the alignment of `like`."""
        size = like.untyped_storage().nbytes()
        block = torch.full([size + 2 * self.BYTES], 0xFF, dtype=torch.uint8, device=device)
        self.blocks.append(block)
        offset = self.BYTES // like.element_size() + like.storage_offset()
        empty = torch.empty(0, dtype=like.dtype, device=device)
        return empty.set_(block.untyped_storage(), offset, like.shape, like.stride())

    def place(self, tensor, device):
        placed = self.allocate(tensor, device)
        distinct = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
        placed[distinct] = tensor[distinct].to(device)
        return placed

    def check(self):
        for block in self.blocks:
            zones = torch.cat([block[: self.BYTES], block[-self.BYTES :]])
            assert (zones == 0xFF).all(), "a kernel wrote outside its buffer"


def _call_guarded(function, backend, *arguments):
    zones = GuardZones()
    should_place = backend.guard_zones or backend.device != "cpu"
    placed = [
        zones.place(a, backend.device) if should_place and torch.is_tensor(a) else a
        for a in arguments
    ]
    try:
        with zones if backend.guard_zones else nullcontext():
            results = function(*placed)
    finally:
        zones.check()
    for before, after in zip(arguments, placed, strict=True):
        if torch.is_tensor(before):
            assert_same_bits(after, before, "an argument was changed")
    assert all(result.is_contiguous() for result in results if torch.is_tensor(result))
    return results


def call_interpreter(function, *arguments):
    """`interpret`, on torch tensors."""

    def to_array(tensor):
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().numpy()

    results = interpret(function, [to_array(a) if torch.is_tensor(a) else a for a in arguments])
    return [
        torch.from_numpy(result).to(getattr(torch, dtype_of(kind).torch_name))
        if hasattr(result, "dtype")
        else result
        for result, kind in zip(results, function.function_type.outputs, strict=True)
    ]


@dataclass(frozen=True)
class Runner:
    """A module's functions, whether interpreted or compiled."""

    functions: dict[str, Callable]
    gradients: tuple
    result_count: int

    @staticmethod
    def interpreting(module):
        calls = {f.sym_name.data: partial(call_interpreter, f) for f in functions(module)}
        return Runner(
            calls, gradients_in(module), len(next(functions(module)).function_type.outputs)
        )

    @staticmethod
    def running(program, backend):
        loaded = backend.load(program)
        calls = {name: partial(_call_guarded, loaded[name], backend) for name in loaded}
        return Runner(calls, program.gradients, len(program.functions[0].results))

    def __call__(self, arguments, cotangents=None):
        """The results of `main`, and then, given cotangents, the gradients."""
        if cotangents is None:
            return list(self.functions["main"](*arguments))
        if not self.gradients:
            return list(self.functions["main_vjp"](*arguments, *cotangents))
        [gradient] = self.gradients
        outputs = self.functions[gradient.forward](*arguments)
        saved = [[*arguments, *outputs][position] for position in gradient.saved]
        gradients = self.functions[gradient.backward](*saved, *cotangents)
        return [*outputs[: self.result_count], *gradients]


def assert_close(actual, expected, label, slack=1):
    """Within rounding of each element, or of a typical one, since sums cancel."""
    if not torch.is_tensor(expected):
        assert actual == expected, label
        return
    actual, expected = actual.cpu(), expected.detach().cpu()
    if not expected.is_floating_point():
        torch.testing.assert_close(actual, expected, msg=lambda text: f"{label}: {text}")
        return
    tolerance, finite = slack * TOLERANCES[actual.dtype], expected[expected.isfinite()].double()
    typical = max(1, finite.norm().item() / math.sqrt(max(1, finite.numel())))
    torch.testing.assert_close(
        actual.double(),
        expected.double(),
        rtol=tolerance,
        atol=tolerance * typical,
        equal_nan=True,
        msg=lambda text: f"{label}: {text}",
    )


def assert_same_bits(actual, expected, label):
    if torch.is_tensor(expected):
        actual, expected = (
            t.cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
            for t in (actual, expected)
        )
        assert torch.equal(actual, expected), label


@cache
def trials(case, grad):
    """Each input, with cotangents if they are wanted, and float64 torch's answer."""
    found = []
    result_types = next(functions(case.module())).function_type.outputs
    for inputs in case.inputs():
        if inputs.bad_index is not None:
            found.append((inputs, None, None))
            continue
        wide = [_widen(a, p) for a, p in zip(inputs.arguments, case.parameters, strict=True)]
        expected, cotangents = case.reference(*wide), None
        if grad and inputs.has_gradient:
            generator = torch.Generator().manual_seed(0)
            cotangents = [
                torch.randn(e.shape, generator=generator).to(getattr(torch, dtype.torch_name))
                for e, dtype in zip(expected, map(dtype_of, result_types), strict=True)
            ]
            floats = [a for a in wide if torch.is_tensor(a) and a.requires_grad]
            seeds = [cotangent.double() for cotangent in cotangents]
            expected = [*expected, *torch.autograd.grad(expected, floats, seeds)]
        found.append((inputs, cotangents, expected))
    return found


def _widen(argument, parameter):
    if torch.is_tensor(argument) and argument.is_floating_point():
        return argument.double().clone().requires_grad_()
    return argument.long() if parameter.is_index else argument


def check_runner(
    runner, case, grad, entries=range(10**9), oracle=None, atomic=False, is_wanted=None
):
    """With an oracle the runner is compiled, and unless `atomic` must also repeat its bits."""
    for inputs, cotangents, expected in trials(case, grad):
        if inputs.entries not in entries or (is_wanted and not is_wanted(inputs)):
            continue
        if inputs.bad_index is not None:
            with pytest.raises(IndexRangeError, match=f"index {inputs.bad_index} is out of range"):
                forward = runner.gradients[0].forward if runner.gradients else "main"
                runner.functions[forward](*inputs.arguments)
            continue
        results = runner(inputs.arguments, cotangents)
        # Atomics add a long row term by term, so its error grows as the root of its length.
        slack = max(1, math.sqrt(inputs.entries / 50)) if atomic else 1
        for number, (result, wanted) in enumerate(zip(results, expected, strict=True)):
            assert_close(result, wanted, f"{inputs.label}, result {number}, against torch", slack)
        if oracle is not None:
            for number, wanted in enumerate(oracle(inputs.arguments, cotangents)):
                label = f"{inputs.label}, result {number}, against the interpreter"
                assert_close(results[number], wanted, label, slack)
                assert getattr(results[number], "dtype", 0) == getattr(wanted, "dtype", 0), label
        if oracle is not None and not atomic:
            for again, first in zip(runner(inputs.arguments, cotangents), results, strict=True):
                assert_same_bits(again, first, f"{inputs.label}: a second call gave other bits")


def check_backend(backend, case, grad, entries=None):
    """`entries` is the range of input sizes to run: by default, those up to the backend's limit."""
    if backend.skip:
        pytest.skip(backend.skip)
    module = case.module()
    run_passes(module, ["differentiate"] * grad, backend.target)
    program = compile_case(case, backend.target, grad)
    with backend.session():
        check_runner(
            Runner.running(program, backend),
            case,
            grad,
            range(backend.max_entries + 1) if entries is None else entries,
            oracle=Runner.interpreting(module),
            atomic=bool(backend.target.atomics and backend.target.architecture.atomic_adds),
            # A bad index stops a GPU, so there gpu_stopping_cases.py tries one in each process.
            is_wanted=lambda inputs: backend.device == "cpu" or inputs.bad_index is None,
        )
