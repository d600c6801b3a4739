"""What the C compiler says that it did with each of a kernel's vector loops."""

import re
import subprocess
from typing import NamedTuple

from idxc.runtime.cpu.toolchain import find_toolchain

PRAGMA = "#pragma omp simd"


class Loop(NamedTuple):
    """One that is unrolled whole is neither vectorised nor missed."""

    header: str
    is_vectorised: bool
    is_missed: bool


def vector_loops(source, flags):
    is_gcc = "-fno-tree-pre" in flags
    asking = "-fopt-info-vec-optimized-missed" if is_gcc else "-Rpass=loop-vectorize"
    command = [*find_toolchain().command, *flags, asking, "-S", "-xc", "-", "-o", "-"]
    report = subprocess.run(command, input=source, capture_output=True, text=True, check=True)
    done, missed = (
        {*map(int, re.findall(rf":(\d+):\d+: \w+: (?:{words})", report.stderr))}
        for words in ("loop vectorized|vectorized loop", "couldn't vectorize|loop not vectorized")
    )
    lines = source.splitlines()
    for n in (n for n, line in enumerate(lines) if line.strip() == PRAGMA):
        header = lines[n + 1]
        close = header[: -len(header.lstrip())] + "}"
        end = lines.index(close, n) if header.endswith("{") else n + 1
        own = {*range(n + 1, end + 2)}
        yield Loop(header.strip(), bool(done & own), bool(missed & own))
