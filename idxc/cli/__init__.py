"""The `idxc` command. Each subcommand imports what it needs only when it runs."""

from __future__ import annotations

import gc
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from idxc.cli.arguments import make_parser
from idxc.errors import IdxcError, InvalidModuleError


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 for bad input, 2 for bad usage, 3 for a fault in idxc."""
    options = make_parser().parse_args(argv)
    # Imports and passes make millions of objects that live long, and little cyclic garbage.
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: report(f"idxc: warning: {message}")
            status: int = import_module(f"idxc.cli.{options.handler}").main(options)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as in `idxc opt ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if os.environ.get("IDXC_TRACEBACK"):
            raise
        if isinstance(error, ModuleNotFoundError) and error.name in ("numpy", "torch", "xdsl"):
            error = IdxcError(f"this command needs {error.name}: pip install {error.name}")
        report(describe(error, getattr(options, "input", None)))
        return 1 if isinstance(error, IdxcError | OSError) or _is_out_of_memory(error) else 3
    finally:
        gc.set_threshold(*thresholds)


def report(message: str) -> None:
    """A module's own strings may be in it, and must not reach a terminal as control codes."""
    print("".join(c if c.isprintable() or c == "\n" else "?" for c in message), file=sys.stderr)


def _is_out_of_memory(error: Exception) -> bool:
    """Torch's allocators raise a plain RuntimeError."""
    signs = ("allocate memory", "out of memory", "size calculation overflowed")
    said = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return said or isinstance(error, MemoryError)


def describe(error: Exception, source: str | None) -> str:
    """An error's message, with the name of the input if it does not give one."""
    text = str(error)
    if isinstance(error, InvalidModuleError) and ": error: " in text:
        return text
    where = "idxc" if source is None or source in text else "<stdin>" if source == "-" else source
    if _is_out_of_memory(error):
        return f"{where}: error: out of memory" + "".join(
            f" ({line})" for line in text.splitlines()[:1]
        )
    if isinstance(error, IdxcError | OSError):
        return f"{where}: error: {text}"
    return (
        f"{where}: internal error: {type(error).__name__}: {text[:2000]}\n"
        "This is a fault in idxc. IDXC_TRACEBACK=1 shows where it happened."
    )
