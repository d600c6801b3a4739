"""By the C compiler's own report, the benchmark's vector loops are vectorised. `CC` chooses it."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from backend_checks import fresh_dynamo  # noqa: F401
from vector_report import PRAGMA, vector_loops

from idxc.bench.models import MODELS
from idxc.bench.zoo.example import MissingLibraryError
from idxc.runtime.cpu import toolchain

# The end of a row, the last fold of its lanes, and the indirect reads of an unsorted scatter.
MAY_BE_SCALAR = re.compile(r"lane < .* % \d+;|lane < [12];|k < owned;")


def scalar_loops(source, flags):
    return [
        loop.header
        for loop in vector_loops(source, flags)
        if loop.is_missed and not loop.is_vectorised and not MAY_BE_SCALAR.search(loop.header)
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
