"""Generated source as people read it. `EXPECTTEST_ACCEPT=1` writes the snapshots again."""

import os
import re
import subprocess

import pytest
import torch
from harness import find_backends
from paths import ROOT

import idxc
from idxc.pipeline import compile_module
from idxc.program.folder import read_program, write_program
from idxc.source import parse_module, read_module
from idxc.targets import DEFAULT_ARCHITECTURES, find_target

SNAPSHOTS = ROOT / "tests/snapshots"
every_target = pytest.mark.parametrize("target", DEFAULT_ARCHITECTURES)
GCN = (ROOT / "examples/gcn.mlir").read_text()


def kernels_of(text, target, name="gcn.mlir"):
    return compile_module(parse_module(text, name), find_target(target, atomics=False)).kernels


@every_target
@pytest.mark.parametrize(("example", "atomics"), [("gcn", False), ("embedding", True)])
def test_snapshot(example, atomics, target):
    module = read_module(ROOT / f"examples/{example}.mlir")
    program = compile_module(module, find_target(target, atomics=atomics), grad=True)
    for number, kernel in enumerate(program.kernels):
        path = SNAPSHOTS / f"{example}_{number}{kernel.suffix}.txt"
        text = kernel.source.partition("\n\nINTERPRETED = ")[0]  # Triton's helpers follow
        if os.environ.get("EXPECTTEST_ACCEPT"):
            path.write_text(text)
        assert text == path.read_text()


@every_target
def test_it_starts_with_the_kernel_and_has_the_programs_names_and_lines(target):
    [kernel] = kernels_of(GCN, target)
    head = "\n".join(kernel.source.splitlines()[:30])
    assert all(re.search(rf"\b{name}\b", head) for name in ("x", "src", "weight", "out"))
    assert re.search(r"from gcn.mlir:11\n(.*\n){,6}.*\bneighbours\b", kernel.source)


@every_target
def test_names_and_lines_do_not_reach_the_kernel_cache(target):
    other = "\n" + GCN.replace("%x", "%table").replace("%neighbours", "%rows")
    [first], [second] = kernels_of(GCN, target), kernels_of(other, target, "other.mlir")
    assert first.source != second.source
    assert (first.name, first.code) == (second.name, second.code)


@pytest.mark.parametrize(
    "backend", [b for b in find_backends() if "atomic" not in b.name], ids=repr
)
@pytest.mark.parametrize(
    "names",
    [("int", "line", "lambda", "order", "_1"), ("NULL", "linux", "entry", "x_stride0", "X")],
    ids=" ".join,
)
def test_a_folder_builds_whatever_the_names(backend, names, tmp_path):
    if backend.skip:
        pytest.skip(backend.skip)
    text = GCN
    for old, new in zip(("x", "src", "weight", "neighbours", "out"), names, strict=True):
        text = re.sub(rf"%{old}\b", f"%{new}", text)
    module = parse_module(text, 'odd name */ "\\\n.mlir')
    write_program(compile_module(module, backend.target), tmp_path)
    x, weight, (src, dst) = torch.randn(3, 64), torch.rand(9), torch.randint(3, (2, 9))
    with backend.session():
        arguments = (t.to(backend.device) for t in (x, src, dst, weight))
        [found] = backend.load(read_program(tmp_path))["gcn"](*arguments)
    wanted = torch.zeros_like(x).index_add(0, dst, x[src] * weight[:, None])
    torch.testing.assert_close(found.cpu(), wanted)


def test_a_folders_c_builds_as_it_lies(tmp_path):
    write_program(compile_module(parse_module(GCN), find_target("cpu")), tmp_path)
    subprocess.run(["cc", "-fsyntax-only", "-fopenmp", *tmp_path.glob("*.c")], check=True)


@pytest.mark.parametrize("pure", [False, True])
def test_a_torch_program_gives_its_names_and_lines(pure, monkeypatch, capsys, built):
    def propagate(features, source, target):
        messages = features[source].sin()
        return torch.zeros_like(features).index_add(0, target, messages)

    monkeypatch.setenv("IDXC_DEBUG", "2")
    idxc.compile(propagate, pure=pure)(torch.randn(4, 16 + pure), *torch.randint(4, (2, 9)))
    line, printed = propagate.__code__.co_firstlineno + 1, capsys.readouterr().err
    assert re.search(rf"from test_source_text.py:{line}\n(.*\n){{,3}}.*= features\[", printed)
