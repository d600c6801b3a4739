"""Runs a program a statement at a time, in eager torch and by idxc, and finds where they part."""

import ast
import linecache
import logging
import re
import sys
import warnings
from contextlib import closing, contextmanager
from dataclasses import dataclass
from types import ModuleType

import numpy as np
import pytest
import torch

from torch_programs import prelude
from torch_programs.observe import is_gradient, observe
from torch_programs.true_norms import use_true_norms

TOLERANCE = 1e-8


@dataclass(frozen=True)
class Mismatch:
    statement: str
    what: str
    detail: str = ""

    def __str__(self):
        return f"after {self.statement}: {self.what} {self.detail}"


def find_mismatch(source, builds_kernels=True):
    """The first one, or None. The interpreter can take the kernels' place, at half the cost."""
    mismatch = _compare(source, list(_history(_in_eager(source))), builds_kernels)
    if mismatch and "norm(" in source:
        with pytest.MonkeyPatch.context() as patch:
            use_true_norms(patch)
            wanted = list(_history(_in_eager(source)))
        return _compare(source, wanted, builds_kernels) and mismatch
    return mismatch


def _compare(source, wanted, builds_kernels):
    torch.compiler.reset()
    with (
        pytest.MonkeyPatch.context() as patch,
        _dynamos_warnings() as messages,
        closing(_history(source)) as history,
    ):
        if not builds_kernels:
            from derivative_cases import use_interpreter  # which needs private names

            use_interpreter(patch)
        for statement, expected in wanted:
            try:
                _, seen = next(history)
            except Exception as error:
                reason = str(error).strip().partition("\n")[0][:200]
                return Mismatch(statement, f"raises {type(error).__name__}:", reason)
            if any("recompile_limit" in message for message in messages):
                return Mismatch(statement, "Dynamo's compilations", "are used up")
            if difference := _difference(seen, expected):
                return Mismatch(statement, *difference)
    return None


def eager_allows(source):
    """Whether eager runs it, and the program writes nothing that eager's backward pass will read.

    Autograd sees a write through `detach()` where it misses one through `.data`. It also misses a
    write to a parameter that a checkpoint reads again, unless that is among the arguments.
    """
    source = _in_eager(source).replace(".data.", ".detach().")
    source = re.sub(r"(checkpoint\(lambda [^:]*):", r"\1, *_:", source)
    source = source.replace(
        "use_reentrant", "*[p.detach() for p in self.parameters()], use_reentrant"
    )
    try:
        with _isolated():
            exec(source, {})
    except Exception:
        return False
    return True


def _in_eager(source):
    source = re.sub(r"(?m)^call = .*", "call = model", source)
    return source.replace("idxc.explain(model, ", "model(")  # since `explain` runs the model


@contextmanager
def _isolated():
    dtype = torch.get_default_dtype()
    try:
        with warnings.catch_warnings(action="ignore"), torch.enable_grad():
            yield
    finally:
        torch.set_default_dtype(dtype)


def _history(source, file="program.py"):
    """Each statement that does more than make an input, with what can be seen after it."""
    lines = source.splitlines(keepends=True)
    linecache.cache[file] = len(source), None, lines, file
    module = sys.modules["program"] = ModuleType("program")  # where Dynamo looks for its globals
    scope, hidden = vars(module), {*vars(prelude), "call", "Model"}
    with _isolated():
        for statement in ast.parse(source).body:
            exec(compile(ast.Module([statement], []), file, "exec"), scope)
            text = lines[statement.lineno - 1].strip()
            if re.search(r"call\(|backward\(|gradients\(|_\(|^after", text):
                names = [name for name in scope if name[0] != "_" and name not in hidden]
                yield (
                    f"line {statement.lineno}, `{text}`",
                    observe({name: scope[name] for name in names}),
                )


@contextmanager
def _dynamos_warnings():
    """Dynamo only logs that it has given up on a frame."""
    messages, logger = [], logging.getLogger("torch._dynamo.convert_frame")

    def note(record):
        messages.append(record.getMessage())
        return False

    logger.addFilter(note)
    try:
        yield messages
    finally:
        logger.removeFilter(note)


def _difference(seen, expected):
    for name, wanted in expected.items():
        found = seen.get(name, "missing")
        if not isinstance(wanted, np.ndarray):
            if found != wanted:
                return name, f"is {found}, and in eager {wanted}"
        elif found.tobytes() != wanted.tobytes():
            is_close = np.isclose(found, wanted, TOLERANCE, TOLERANCE, equal_nan=True)
            if is_gradient(name):  # Eager's NaN is not the derivative, so idxc may know better.
                is_close |= np.isnan(wanted)
            if not is_close.all():
                count = f"{(~is_close).sum()} of {wanted.size}"
                return name, f"differs in {count}: {found[~is_close][0]} for {wanted[~is_close][0]}"
    return None
