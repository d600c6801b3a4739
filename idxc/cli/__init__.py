"""The `idxc` command. Each subcommand imports what it needs only when it runs."""

from __future__ import annotations

import gc
import os
import re
import warnings
from collections.abc import Sequence
from importlib import import_module

from idxc.cli.arguments import make_parser
from idxc.cli.terminal import checked_output, report
from idxc.errors import IdxcError, InvalidModuleError


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 for bad input, 2 for bad usage, 3 for a fault in idxc."""
    options = None
    # Imports and passes make millions of objects that live long, and little cyclic garbage.
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        with checked_output(), warnings.catch_warnings():
            options = make_parser().parse_args(argv)
            warnings.showwarning = lambda message, *_, **__: report(f"idxc: warning: {message}")
            status: int = import_module(f"idxc.cli.{options.handler}").main(options)
        return status
    except BrokenPipeError:  # as in `idxc opt ... | head`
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
    where = "<stdin>" if source == "-" else source
    if not where or re.search(rf"(?<![\w./-]){re.escape(where)}(?![\w.-])", text):
        where = "idxc"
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
