"""Runs programs on the emulator in a child process that has ASan preloaded.

The child loads them with the real host code. It makes each call at both wave widths and in both
warp orders, and gives the results only if all four agree: bit for bit, unless floats were added
atomically. Fresh memory there is full of NaN, so an element that is never written shows too.
"""

import atexit
import copyreg
import os
import pickle
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

import emulator
from idxc.errors import IdxcError
from idxc.runtime.gpu import Plan

CONFIGURATIONS = [(32, False), (64, True), (32, True), (64, False)]
_OPTIONS = (
    "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16:redzone=128:handle_sigill=1:"
    "detect_stack_use_after_return=0:malloc_fill_byte=255:max_malloc_fill_size=16777216"
)

copyreg.pickle(Plan, lambda plan: (Plan, (plan.order, plan.keys, plan.offsets)))


class _Child:
    def __init__(self):
        # torch throws C++ exceptions, so ASan must find libstdc++ at once.
        libraries = [
            subprocess.check_output([emulator.COMPILER, f"-print-file-name={name}"], text=True)
            for name in ("libasan.so", "libstdc++.so")
        ]
        environment = os.environ | {
            "LD_PRELOAD": " ".join(map(str.strip, libraries)),
            "ASAN_OPTIONS": _OPTIONS,
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path]),
        }
        self.log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            env=environment,
        )
        atexit.register(self.process.communicate)

    def ask(self, *request):
        try:
            self.process.stdin.write(pickle.dumps(request))
            self.process.stdin.flush()
            answer = pickle.load(self.process.stdout)
        except (EOFError, BrokenPipeError):
            self.process.wait()
            self.log.seek(0)
            raise AssertionError(f"the emulator died:\n{self.log.read()[:6000]}") from None
        if isinstance(answer, Exception):
            raise answer
        return answer


_children = []


def load(program):
    """As `load_functions`."""
    if not _children or _children[-1].process.poll() is not None:
        _children.append(_Child())
    child = _children[-1]
    number = child.ask("load", program)
    return {f.name: partial(_call, child, number, f.name) for f in program.functions}


def _call(child, number, name, *arguments):
    return child.ask("call", number, name, arguments)


def _bits(tensor):
    return tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _call_in_each_configuration(function, arguments):
    tensors = [argument for argument in arguments if torch.is_tensor(argument)]
    before, outcomes = list(map(_bits, tensors)), []
    for configuration in CONFIGURATIONS:
        with emulator.emulate(*configuration) as device:
            atomics = device.atomics
            try:
                outcomes.append(function(*arguments))
            except IdxcError as error:
                outcomes.append(error)
    assert all(map(torch.equal, before, map(_bits, tensors))), "an argument was changed"
    first, *others = outcomes
    assert all(type(other) is type(first) for other in others), outcomes
    for other in others if isinstance(first, tuple) else ():
        for one, two in zip(first, other, strict=True):
            if not torch.is_tensor(one) or torch.equal(_bits(one), _bits(two)):
                continue
            assert device.atomics > atomics, "the wave's width or the warps' order changed the bits"
            scale = one.nan_to_num(0, 0, 0).abs().max().clamp(min=1).item()
            margin = scale * max(
                1e3 * torch.finfo(torch.promote_types(one.dtype, torch.float)).eps,
                2 * torch.finfo(one.dtype).eps,
            )
            torch.testing.assert_close(one, two, rtol=0, atol=margin, equal_nan=True)
    return first


def _serve():
    from idxc.runtime.host import load_functions

    assert emulator.IS_SANITIZED
    loaded = []
    while sys.stdin.buffer.peek(1):
        try:
            match pickle.load(sys.stdin.buffer):
                case "load", program:
                    loaded.append(load_functions(program))
                    answer = len(loaded) - 1
                case "call", number, name, arguments:
                    answer = _call_in_each_configuration(loaded[number][name], arguments)
        except Exception as error:
            answer = error
        sys.stdout.buffer.write(pickle.dumps(answer))
        sys.stdout.buffer.flush()
    os._exit(0)  # tearing torch down is slow under ASan


if __name__ == "__main__":
    _serve()
