"""No command replaces its input, or a file of the user's that was not named as its output."""

import json
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from paths import ROOT

from idxc.bench import __main__ as benchmark
from idxc.cli import main
from idxc.errors import IdxcError

MODULE = """func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
  %y = idx.neg %x : tensor<2xf32>
  func.return %y : tensor<2xf32>
}
"""
MODEL = """import torch
def make():
    table = torch.nn.Embedding.from_pretrained(torch.ones(4, 2, dtype=torch.bfloat16))
    return table, (torch.tensor([3, 0, 3]),)
"""
IMPORT = "import m.py:make -o cora.mlir"


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("IDXC_TRACEBACK", raising=False)
    Path("m.mlir").write_text(MODULE)
    Path("m.py").write_text(MODEL)
    Path("m.pt2").write_text("never read")
    np.savez("in.npz", arg0=np.ones(2, np.float32))


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def succeed(line):
    assert main(line.split()) == 0


@pytest.fixture
def refuse(capsys):
    def run(line, complaint):
        before = contents()
        assert main(line.split()) == 1
        assert complaint in capsys.readouterr().err
        assert contents() == before

    return run


@pytest.mark.parametrize("alias", ["{}", "./{}", "none/../{}", "symbolic", "hard"])
@pytest.mark.parametrize(
    ("line", "source"),
    [
        ("opt m.mlir", "m.mlir"),
        ("run m.mlir --inputs in.npz", "m.mlir"),
        ("run m.mlir --inputs in.npz", "in.npz"),
        ("import m.py:make", "m.py"),
        ("import m.pt2", "m.pt2"),
    ],
)
def test_an_input_is_not_an_output(line, source, alias, refuse):
    os.symlink(source, "symbolic")
    os.link(source, "hard")
    refuse(f"{line} -o {alias.format(source)}", f"would replace the input {source}")


def test_standard_input_is_an_input(refuse, monkeypatch):
    with open("m.mlir") as file:
        monkeypatch.setattr("sys.stdin", file)
        refuse("opt - -o m.mlir", "would replace standard input")
        succeed("opt - -o other.mlir")
    assert Path("m.mlir").read_text() == MODULE


def test_a_folder_that_runs_is_an_input(refuse):
    succeed("compile m.mlir -o out")
    for file in Path("out").iterdir():
        for source in ("out", "out/manifest.json"):
            refuse(f"run {source} --inputs in.npz -o {file}", "would replace the input")
    before = contents()
    for output in ("out/results.npz", "out/results.npz", "/dev/null"):
        succeed(f"run out --inputs in.npz -o {output}")
    assert before.items() <= contents().items()


def test_import_keeps_a_data_set_and_runs_nothing(refuse):
    Path("m.py").write_text("open('ran', 'w').close()")
    np.savez("cora.npz", edge_index=np.arange(4))
    refuse(IMPORT, "cora.npz is not idxc's")
    Path("cora.npz").write_text("not a zip file")
    refuse(IMPORT, "cora.npz is not idxc's")
    Path("cora.npz").unlink()
    Path("cora.npz").symlink_to("m.py")
    refuse(IMPORT, "would replace the input m.py")
    refuse("import m.py:make -o in.mlir", "in.npz is not idxc's")
    refuse("import m.py:make -o m.npz", "that name is needed")


def test_import_keeps_what_the_factory_saves():
    Path("m.py").write_text(MODEL + "with open('cora.npz', 'w') as file: file.write('mine')")
    assert main(IMPORT.split()) == 1
    assert Path("cora.npz").read_text() == "mine"


def test_import_replaces_its_own_values_until_they_change(refuse):
    succeed(IMPORT)
    Path("cora.mlir").unlink()
    succeed(IMPORT)
    succeed("run cora.mlir --inputs cora.npz")
    values = dict(np.load("cora.npz"))
    assert list(values) == ["arg0", "arg1"]
    with zipfile.ZipFile("cora.npz", "a") as archive:  # this keeps the comment
        archive.writestr("labels.npy", "mine")
    refuse(IMPORT, "cora.npz is not idxc's")
    np.savez("cora.npz", **values | {"arg1": values["arg1"] * 2})
    refuse(IMPORT, "cora.npz is not idxc's")


def test_import_keeps_the_weights_of_another_module(refuse):
    succeed("import m.py:make -o net.v1")
    refuse("import m.py:make -o net.v2", "net.npz holds the weights of net.v1")
    succeed("import m.py:make -o net.v1")
    succeed("import m.py:make -o net.v2.mlir")


@pytest.mark.parametrize("text", ['{"x": {"generator": "idxc 1"}}', "{}", "// mine\n{}", MODULE])
def test_compile_keeps_a_manifest_of_the_users(text, refuse):
    succeed("compile m.mlir -o out")
    for folder in ("out", "."):
        Path(folder, "manifest.json").write_text(text)
        refuse(f"compile m.mlir -o {folder}", "manifest.json is not idxc's")
        refuse(f"compile {folder}/manifest.json -o {folder}", "would replace the input")


@pytest.mark.filterwarnings("default:.*was edited or damaged")
def test_compile_keeps_an_edited_kernel(refuse, capsys):
    before = contents()
    succeed("compile m.mlir -o .")
    [kernel] = Path().glob("*.c")
    for number in (1, 2):
        kernel.write_text(f"tuned {number}")
        succeed("compile m.mlir -o .")
        assert f"kept as {kernel}.saved{number}" in capsys.readouterr().err
    assert [Path(f"{kernel}.saved{k}").read_text() for k in (1, 2)] == ["tuned 1", "tuned 2"]
    assert before.items() <= contents().items()
    Path("manifest.json").unlink()
    kernel.write_text("mine")
    refuse("compile m.mlir -o .", f"{kernel} is not idxc's")


@pytest.mark.parametrize("name", ["results.json", "results.svg"])
def test_the_benchmark_keeps_results_of_the_users(name, monkeypatch):
    if name.endswith(".svg"):
        pytest.importorskip("matplotlib")
    Path(name).write_text('{"accuracy": 0.8}')
    before = contents()
    monkeypatch.setattr("sys.argv", ["bench", "no-such-workload", "-o", "."])
    with pytest.raises(IdxcError, match=f"{name} is not idxc's"):
        benchmark.main()
    assert contents() == before
    figures = {"machine": "", "workloads": {"gcn": {"from_floor": 1}}}
    Path("results.json").write_text(json.dumps(figures))
    shutil.copy(ROOT / "docs/performance.svg", "results.svg")
    with pytest.raises(SystemExit):  # it gets as far as the workload's name
        benchmark.main()
