"""`--print-ir-after-all`, `--remarks` and `--timing`, which all write to standard error."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager

from xdsl.dialects.builtin import ModuleOp

from idxc.cli.terminal import report
from idxc.passes.instrumentation import instrumented


@contextmanager
def showing_work(options: Namespace) -> Iterator[None]:
    with instrumented(_print_ir if options.print_ir_after_all else None) as seen:
        yield
    if options.remarks:
        for remark in seen.remarks:
            report(str(remark))
    if options.timing:
        total = sum(seen.seconds.values())
        for name, seconds in (*seen.seconds.items(), ("all passes", total)):
            report(f"{seconds * 1e3:9.1f} ms {seconds / (total or 1):5.0%}  {name}")


def _print_ir(name: str, module: ModuleOp) -> None:
    """With the separator that `--split-input-file` reads."""
    report(f"// IR after {name}\n{module!s}\n// -----")
