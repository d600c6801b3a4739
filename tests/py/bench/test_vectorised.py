"""By the C compiler's own report, the benchmark's vector loops are vectorised. `CC` chooses it."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from backend_checks import fresh_dynamo  # noqa: F401

from idxc.bench.models import MODELS
from idxc.bench.zoo.example import MissingLibraryError
from idxc.runtime.cpu import toolchain

PRAGMA = "#pragma omp simd"
# The end of a row, the last fold of its lanes, and the indirect reads of an unsorted scatter.
MAY_BE_SCALAR = re.compile(r"lane < .* % \d+;|lane < [12];|k < owned;")


def loops_of(source):
    """The header of each vector loop, and the numbers of its lines."""
    lines = source.splitlines()
    for n in (n for n, line in enumerate(lines) if line.strip() == PRAGMA):
        header = lines[n + 1]
        close = header[: -len(header.lstrip())] + "}"
        end = lines.index(close, n) if header.endswith("{") else n + 1
        yield header.strip(), range(n + 1, end + 2)


def scalar_loops(source, flags):
    """A loop that is unrolled whole is in neither list."""
    is_gcc = "-fno-tree-pre" in flags
    asking = "-fopt-info-vec-optimized-missed" if is_gcc else "-Rpass=loop-vectorize"
    command = [*toolchain.find_toolchain().command, *flags, asking, "-S", "-xc", "-", "-o", "-"]
    report = subprocess.run(command, input=source, capture_output=True, text=True, check=True)
    done, missed = (
        {*map(int, re.findall(rf":(\d+):\d+: \w+: (?:{words})", report.stderr))}
        for words in ("loop vectorized|vectorized loop", "couldn't vectorize|loop not vectorized")
    )
    return [
        header
        for header, lines in loops_of(source)
        if done.isdisjoint(lines) and missed & {*lines} and not MAY_BE_SCALAR.search(header)
    ]


def test_a_scalar_loop_is_seen():
    header = "for (int l = 0; l < n; ++l) x[l] = opaque(x[l]);"
    source = f"float opaque(float);\nvoid f(float *x, int n) {{\n  {PRAGMA}\n  {header}\n}}"
    assert scalar_loops(source, toolchain.usual_flags()) == [header]


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MODELS)
def test_a_training_step(name, monkeypatch):
    try:
        example = MODELS[name](True)
    except MissingLibraryError as error:
        pytest.skip(str(error))
    built, build = {}, toolchain.built_file

    def noting(source, flags, suffix):
        built[source] = flags
        return build(source, flags, suffix)

    monkeypatch.setattr(toolchain, "built_file", noting)
    monkeypatch.setattr(toolchain, "_libraries", {})
    run = torch.compile(example.model, backend="idxc", options={"rest": "eager"})
    example.loss(run(*example.inputs(0))).backward()
    kernels = {source: flags for source, flags in built.items() if "idx_launch" in source}
    with ThreadPoolExecutor() as pool:
        found = [*pool.map(scalar_loops, kernels, kernels.values())]
    assert any(PRAGMA in source for source in kernels) and not any(found)
