"""Runs an accepted launch from the source that its machine code was built from."""

import ctypes
import re
import threading
import time
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import emulator
import numpy as np
import torch

from idxc.runtime.hip.compilers import Compiler
from idxc.runtime.triton import driver, native, variants

_SLEEPS_IN_ONE = 4096  # which saves the interpreter a long loop


class Trap(Exception):
    pass


class Kernels:
    def __init__(self, is_nvidia):
        self._is_nvidia, self._code, self._lock = is_nvidia, {}, threading.Lock()
        compile_variant, build = native.compile_variant, Compiler.build

        def note_variant(variant, target):
            with self._lock:  # the interpreter changes Triton's language while it runs
                kernel = compile_variant(variant, target)
            self._code[kernel.kernel] = partial(self._interpret, variant)
            return kernel

        def note_source(compiler, source, architecture, defines):
            image = build(compiler, source, architecture, defines)
            self._code[image.rstrip(b"\0")] = partial(self._emulate, source, defines)
            return image

        native.compile_variant, Compiler.build = note_variant, note_source
        driver.GUARD_SLEEPS //= _SLEEPS_IN_ONE

    def code_of(self, image):
        return self._code.get(image) or self._code.get(image.rstrip(b"\0"))

    def run(self, launch):
        with self._lock, torch._C.DisableTorchFunction():
            launch.function.module.code(launch)

    def _interpret(self, variant, launch):
        from triton import knobs
        from triton.runtime.interpreter import InterpreterBuilder

        from idxc.runtime.triton import interpreter

        *words, _, _ = (int.from_bytes(p, "little", signed=True) for p in launch.parameters)
        passed = [n for n, p in enumerate(variant.parameters) if p.type != "constexpr"]
        given = dict(zip(passed, words, strict=True))  # Triton has added two of its own
        values = [interpreter._typed(p, given.get(n)) for n, p in enumerate(variant.parameters)]
        traps = []
        with (
            knobs.runtime.scope(),
            patch.object(InterpreterBuilder, "create_inline_asm", partial(_assembly, traps)),
            _restoring_tensor_methods(),
        ):
            knobs.runtime.interpret = True
            interpreter.function_of(variant)
            module = variants.load_source(variant.source, True)
            module.is_nvidia = lambda: self._is_nvidia
            with interpreter._interpreting():
                getattr(module, variant.function)[launch.grid](*values)
        if traps:
            raise Trap

    def _emulate(self, source, defines, launch):
        with emulator.emulate(32 if self._is_nvidia else 64) as device:
            function = device.load(source, defines, launch.function.name, torch.device("cpu"))
            ctypes.c_int.in_dll(device.library, "emulator_stops_at_once").value = self._is_nvidia
        [words] = launch.parameters
        shape = (*launch.grid, launch.threads, 1, 1)
        if status := device.launch(function, *shape, 0, 0, ctypes.c_char_p(words), None):
            error = device.api.error(launch.function.name, status)
            raise Trap if "trapped" in str(error) else error


@contextmanager
def _restoring_tensor_methods():
    """The compiler shares this process, and the interpreter leaves some of its patches behind."""
    import triton.language as tl

    owners = (tl, tl.core, tl.math, tl.tensor, tl.dtype)
    before = [dict(vars(owner)) for owner in owners]
    try:
        yield
    finally:
        for owner, names in zip(owners, before, strict=True):
            for name, value in list(vars(owner).items()):
                if name not in names:
                    delattr(owner, name)
                elif value is not names[name]:
                    setattr(owner, name, names[name])


def _assembly(traps, text, constraints, operands, results, is_pure, pack):
    """The few instructions that kernels spell out. A trap loses stores that no fence has sent."""
    from triton.runtime.interpreter import TensorHandle

    columns = np.broadcast_arrays(*(operand.data for operand in operands))
    threads = set(zip(*(column.ravel().tolist() for column in columns), strict=True)) or {()}
    statements = [part.strip(" {}") for part in text.split(";")]
    for registers in () if traps else threads:
        predicates, unsent = {}, {}

        def value(operand, registers=registers):
            terms = (term.strip() for term in operand.split("+"))
            return sum(registers[int(t[1:]) - 1] if t[0] == "$" else int(t) for t in terms)

        for instruction in statements:
            if match := re.fullmatch(r"@!(\w+) bra (\w+)", instruction):
                assert statements[-1] == f"{match[2]}:"
                if not predicates[match[1]]:
                    break
            elif match := re.fullmatch(r"setp\.ne\.b32 (\w+), (.+), (.+)", instruction):
                predicates[match[1]] = value(match[2]) != value(match[3])
            elif match := re.fullmatch(r"st\.global\.b64 \[(.+)\], (.+)", instruction):
                unsent[value(match[1])] = value(match[2])
            elif instruction == "membar.sys":
                for address, word in unsent.items():
                    ctypes.c_int64.from_address(address).value = word
            elif match := re.fullmatch(r"s_sleep (\d+)", instruction):
                time.sleep(int(match[1]) * 32e-9 * _SLEEPS_IN_ONE)
            elif instruction in ("trap", "s_trap 2"):
                traps.append(instruction)
                break
            else:
                assert re.fullmatch(r"|\.reg .*|mov\.b32 \$0, 0", instruction), instruction
    [kind] = results
    result = TensorHandle(np.zeros(columns[0].shape if columns else 1, np.int32), kind.scalar)
    return SimpleNamespace(get_result=lambda number: result)
