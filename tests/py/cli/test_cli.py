"""The `idxc` command, mostly called in this process, since torch is slow to import."""

import io
import os
import pickle
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from paths import EXAMPLES

import idxc
from idxc.cli import main
from idxc.cli.arguments import make_parser
from idxc.pipeline import LOWERING
from idxc.program.arrays import load_arrays, save_arrays

COMMANDS = ["compile", "opt", "run", "import", "explain", "bench", "doctor"]
RANDOM = np.random.default_rng(0)
X, COTANGENT = RANDOM.standard_normal((2, 6, 64), dtype=np.float32)
SOURCES, ENDS = RANDOM.integers(6, size=(2, 20))
INPUTS = {"arg0": X, "arg1": SOURCES, "arg2": ENDS, "arg3": RANDOM.random(20, dtype=np.float32)}


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("IDXC_TRACEBACK", raising=False)
    shutil.copy(EXAMPLES / "gcn.mlir", tmp_path)
    np.savez("in.npz", **INPUTS)


@pytest.fixture
def succeed(capsys):
    def run(line):
        status, printed = main(line.split()), capsys.readouterr()
        assert status == 0, printed.err
        return printed

    return run


@pytest.fixture
def fail(capsys):
    def run(line):
        status, printed = main(line.split()), capsys.readouterr()
        assert status == 1, printed.err
        return printed.err

    return run


def gcn(x, weight):
    return torch.zeros_like(x).index_add(0, torch.tensor(ENDS), x[SOURCES] * weight[:, None])


def exact(*arrays):
    return tuple(torch.tensor(array, dtype=torch.float64) for array in arrays)


def assert_saved(**wanted):
    saved = np.load("out.npz")
    assert set(saved) == set(wanted)
    for name, value in wanted.items():
        np.testing.assert_allclose(saved[name], value, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_has_an_example(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), "--help"])
    examples = capsys.readouterr().out.partition("example:\n")[2]
    assert examples.startswith(f"  idxc {command}")
    for example in examples.splitlines():
        make_parser().parse_args(shlex.split(re.split("[|>]", example)[0])[1:])


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"idxc {idxc.__version__}\n"


@pytest.mark.parametrize(
    "line",
    [
        "",
        "compile",
        "compile a --target tpu",
        "bench a --size N",
        f"bench a --size N={2**64}",
        "bench a --seconds nan",
    ],
)
def test_bad_usage_has_status_2(line):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())


def test_compiling_needs_neither_torch_nor_a_compiler_and_is_repeatable():
    code = """
import sys
from idxc.cli import main
for target in ("cpu", "triton", "hip"):
    flags = ["--grad", "--jvp", "--target", target, "-o", f"{sys.argv[1]}/{target}"]
    assert main(["compile", "gcn.mlir", *flags]) == 0
assert main(["explain", "gcn.mlir", "--grad"]) == 0
assert not {"torch", "triton"} & set(sys.modules)
"""
    for seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": seed, "CC": "false"}
        subprocess.run([sys.executable, "-c", code, seed], env=environment, check=True)
    first, second = ({p.name: p.read_bytes() for p in Path(seed).glob("*/*")} for seed in "12")
    assert first == second and len(first) > 3


def test_a_wrong_module_has_a_caret_and_no_traceback_and_leaves_the_output(succeed, fail):
    succeed("compile gcn.mlir")
    succeed("opt gcn.mlir -o printed.mlir")
    Path("gcn.mlir").write_text("func.func @f() {\n  %y = idx.neg %x : tensor<f32>\n}")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    assert Path("gcn.idxc/manifest.json") in before
    process = subprocess.run(
        [sys.executable, "-m", "idxc", "compile", "gcn.mlir"], capture_output=True, text=True
    )
    assert process.returncode == 1 and process.stderr == (
        "gcn.mlir:2:16: error: %x is undefined, or is used before its definition\n"
        "  %y = idx.neg %x : tensor<f32>\n"
        "               ^\n"
    )
    for line in ["opt gcn.mlir -o printed.mlir", "run gcn.mlir -o in.npz", "explain gcn.mlir"]:
        assert fail(line) == process.stderr
    assert before == {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("opt gcn.mlir -p simplify,fuze", "unknown pass 'fuze': choose from"),
        ("opt gcn.mlir -o no/such/file", "cannot write no/such/file"),
        ("explain gcn.mlir --size Q=3", "no size named Q: it has N, E"),
        ("opt .", "cannot read it: Is a directory"),
        ("compile gcn.mlir --target hip --arch gfx1", "gfx90a, gfx942"),
        ("compile gcn.mlir -o in.npz", "in.npz: it exists, and is not a folder"),
        ("compile in.npz", "in.npz: error: this is a binary file"),
        ("run .", "has no manifest.json"),
        ("run gcn.mlir", "give arg0, ... in --inputs"),
        ("run gcn.mlir --inputs none.npz", "cannot read none.npz: No such file"),
        ("run gcn.mlir --inputs in.npz --grad", "in.npz lacks cotangent0"),
        ("run gcn.mlir --inputs in.npz --function g", "no function is called 'g'"),
        ("import none.pt2", "none.pt2"),
        ("import none.pt2 -o .", "-o must name a file"),
        ("opt gcn.mlir -o folder/", "cannot write folder/: Is a directory"),
        ("run gcn.mlir --inputs in.npz -o /dev/full", "cannot write /dev/full: No space left"),
    ],
)
def test_a_mistake_is_named(line, complaint, fail):
    assert complaint in fail(line)


def test_a_fault_of_idxcs_own_says_so(monkeypatch, capsys):
    monkeypatch.setattr("idxc.cli.opt.read_text", lambda path: {}["key"])
    assert main(["opt", "gcn.mlir"]) == 3
    assert "gcn.mlir: internal error: KeyError" in capsys.readouterr().err


def test_run_gives_results_gradients_and_tangents(succeed, fail):
    primals = exact(X, INPUTS["arg3"])
    out, pullback = torch.func.vjp(gcn, *primals)
    grad0, grad3 = pullback(*exact(COTANGENT))
    _, tangent = torch.func.jvp(gcn, primals, exact(COTANGENT, np.zeros(20)))
    np.savez("seeded.npz", **INPUTS, cotangent0=COTANGENT, tangent0=COTANGENT)

    succeed("run gcn.mlir --inputs in.npz -o out.npz")
    assert_saved(out0=out)
    printed = succeed("run gcn.mlir --grad --inputs seeded.npz -o out.npz")
    assert_saved(out0=out, grad0=grad0, grad3=grad3)
    assert "were not used: 'tangent0'" in printed.err
    succeed("compile gcn.mlir --grad --jvp -o both")
    succeed("run both --inputs seeded.npz -o out.npz")
    assert_saved(out0=out, grad0=grad0, grad3=grad3, out_tangent0=tangent)
    assert succeed("run both --inputs in.npz").out.startswith("out0: float32[6, 64]\n[[")

    succeed("compile gcn.mlir -o plain")
    assert "compiled without --grad" in fail("run plain --grad --inputs seeded.npz")
    assert "compiled without --target hip" in fail("run plain --target hip --inputs in.npz")


@pytest.mark.parametrize("last", ["differentiate", "cache-plans", "split-gradient", "group"])
def test_compiling_resumes_from_any_pass(last, succeed, fail):
    passes = ["differentiate", *LOWERING]
    succeed(f"opt gcn.mlir -p {','.join(passes[: passes.index(last) + 1])} -o part.mlir")
    np.savez("seeded.npz", **INPUTS, cotangent0=COTANGENT)
    succeed("run part.mlir --inputs seeded.npz -o out.npz")
    out, pullback = torch.func.vjp(gcn, *exact(X, INPUTS["arg3"]))
    grad0, grad3 = pullback(*exact(COTANGENT))
    assert_saved(out0=out, grad0=grad0, grad3=grad3)
    text = Path("part.mlir").read_text()
    Path("part.mlir").write_text(text.replace("idx.inputs = [0", "idx.inputs = [9"))
    assert "part.mlir: error" in fail("compile part.mlir")


def test_an_output_may_be_a_link_or_a_stream(succeed):
    Path("link").symlink_to("real")
    Path("real").touch(mode=0o600)
    succeed("opt gcn.mlir -o link")
    assert Path("link").is_symlink() and Path("real").stat().st_mode & 0o777 == 0o600
    with open("held", "w+") as held:
        print("// before", file=held, flush=True)
        succeed(f"opt gcn.mlir -o /dev/fd/{held.fileno()}")
    assert Path("held").read_text() == "// before\n" + Path("real").read_text()
    succeed("run gcn.mlir --inputs in.npz -o /dev/null")
    with open("out.npz", "ab") as appended:
        succeed(f"run gcn.mlir --inputs in.npz -o /dev/fd/{appended.fileno()}")
    assert_saved(out0=gcn(*exact(X, INPUTS["arg3"])))


@pytest.mark.parametrize(
    ("line", "status", "said"),
    [
        ("ulimit -f 1; PYTHONUNBUFFERED=1 idxc run --help >help", 1, "output: File too large"),
        ("PYTHONUNBUFFERED= idxc --version >/dev/full", 1, "output: No space left on device"),
        ("idxc --version >&-", 1, "output: Bad file descriptor"),
        ("idxc opt none.mlir 2>&-", 1, ""),
        ("PYTHONIOENCODING=ascii idxc compile gcn.mlir -o \u00e9", 0, r"manifest to \\xe9"),
    ],
)
def test_a_standard_stream_may_be_full_closed_or_ascii(line, status, said):
    line = line.replace("idxc", f"{shlex.quote(sys.executable)} -m idxc")
    process = subprocess.run(line, shell=True, capture_output=True, text=True)
    assert process.returncode == status
    assert re.fullmatch(said and f".*{said}\n", process.stdout + process.stderr)


def test_an_error_names_an_input_whose_name_is_part_of_a_word(fail):
    shutil.copy("gcn.mlir", "n")
    assert fail("opt n -p none").startswith("n: error: unknown pass")


def test_explain_prints_no_control_codes(succeed):
    Path("m.mlir").write_text(Path("gcn.mlir").read_text().replace("@gcn", r'@"\1B[2J"'))
    assert succeed("explain m.mlir").out.startswith("@?[2J")


def test_run_takes_sizes_bfloat16_and_any_byte_order(succeed):
    Path("m.mlir").write_text("""
func.func @unused() { func.return }
func.func @main(%n: !idx.size<"N">, %i: tensor<?xi16>, %u: tensor<?xbf16>) -> tensor<?x2xbf16> {
  %zeros = idx.constant 0.0 : tensor<?xbf16, #idx.dims<"N">>
  %sums = idx.scatter_add %zeros[%i], %u axis 0 : tensor<?xbf16>
  %pairs = idx.reshape %sums : tensor<?x2xbf16>
  func.return %pairs : tensor<?x2xbf16>
}""")
    index, updates = np.array([3, 0, 3], ">i2"), np.array([1, 2, 0.5], "f4")
    np.savez_compressed("in.npz", arg0=4, arg1=index, arg2=updates)
    succeed("run m.mlir --inputs in.npz -o out.npz")
    assert_saved(out0=[[2, 0], [0, 1.5]])
    np.savez("in.npz", arg0=5, arg1=index, arg2=updates)
    assert main(["run", "m.mlir", "--inputs", "in.npz"]) == 1


@pytest.mark.parametrize(
    ("change", "complaints"),
    [
        ({"arg0": X.astype("f8")}, ["arg0 of in.npz", "float32", "float64"]),
        ({"arg0": X[:, :5]}, ["[6, 5]", "in.npz"]),
        ({"arg3": INPUTS["arg3"][1:]}, ["19", "20"]),
        ({"arg1": np.full(20, 77)}, ["index 77", "size 6", "in.npz"]),
        ({"arg4": X}, ["in.npz has arg4"]),
        ({"arg2": None}, ["in.npz lacks arg2"]),
        ({"arg0": None, "arr_0": X}, ["'arr_0'", "numpy.savez(file, arg0="]),
        ({"cotangent0": X[1:]}, ["cotangent0 of in.npz", "[6, 64]", "[5, 64]"]),
        ({"arg0": np.array(["a"])}, ["'arg0' of in.npz", "only arrays of numbers"]),
    ],
)
def test_a_bad_input_is_named(change, complaints, fail):
    arrays = INPUTS | {"cotangent0": COTANGENT} | change
    np.savez("in.npz", **{name: array for name, array in arrays.items() if array is not None})
    message = fail("run gcn.mlir --grad --inputs in.npz -o out.npz")
    assert all(complaint in message for complaint in complaints), message
    assert not Path("out.npz").exists()


@pytest.mark.parametrize(
    ("size", "value", "complaint"),
    [
        ("N-5", 3, "the size N-5 is negative"),
        ("N*N*N*N", 2**16, "is above 2^60"),
        ("N", 2**58, "out of memory"),
        ("N", -1, "-1"),
    ],
)
def test_an_impossible_size_is_an_error(size, value, complaint, fail):
    Path("m.mlir").write_text(f"""
func.func @f(%n: !idx.size<"N">) -> tensor<?xf32> {{
  %ones = idx.constant 1.0 : tensor<?xf32, #idx.dims<"{size}">>
  func.return %ones : tensor<?xf32>
}}""")
    np.savez("in.npz", arg0=value)
    assert complaint in fail("run m.mlir --inputs in.npz")


class LeavesATrace:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_nothing_is_unpickled():
    np.savez("objects.npz", arg0=np.array([LeavesATrace()], dtype=object))
    Path("pickle.npz").write_bytes(pickle.dumps(LeavesATrace()))
    torch.save(LeavesATrace(), "torch.npz")
    for name in ("objects.npz", "pickle.npz", "torch.npz"):
        with pytest.raises(idxc.ArgumentError, match=name):
            load_arrays(name)
    assert not Path("unpickled").exists()


def test_a_damaged_npz_is_refused_or_reads_rightly():
    save_arrays("whole.npz", {"arg0": torch.arange(6.0)})
    whole = Path("whole.npz").read_bytes()
    flips = [whole[:k] + bytes([whole[k] ^ 0x55]) + whole[k + 1 :] for k in range(len(whole))]
    for data in [*(whole[:end] for end in range(len(whole))), *flips]:
        Path("bad.npz").write_bytes(data)
        try:
            assert all(t.tolist() == list(range(6)) for t in load_arrays("bad.npz").values())
        except idxc.ArgumentError as error:
            assert "bad.npz" in str(error)


def test_a_header_cannot_claim_more_memory_than_the_file_holds():
    header = io.BytesIO()
    fields = {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)}
    np.lib.format.write_array_header_1_0(header, fields)
    with zipfile.ZipFile("huge.npz", "w") as archive:
        archive.writestr("arg0.npy", header.getvalue())
    with pytest.raises(idxc.ArgumentError, match="too short for its shape"):
        load_arrays("huge.npz")


AWKWARD = r"../a b*/ \"\"\" \n#error x\n{x} %s %n ??/ \\"


@pytest.mark.parametrize("target", ["cpu", "triton", "hip"])
def test_names_and_strings_stay_text(target, succeed, fail):
    Path("m.mlir").write_text(f"""
func.func @"{AWKWARD}"(%int: tensor<?x2xf32, #idx.dims<"double">>,
                       %a.b-c: tensor<?xi64, #idx.dims<"torch">>) -> tensor<?x2xf32> {{
  idx.require "torch-2" else "{AWKWARD}"
  %y = idx.gather %int[%a.b-c] axis 0 origin "{AWKWARD}" : tensor<?x2xf32>
  func.return %y : tensor<?x2xf32>
}}""")
    succeed(f"compile m.mlir --grad --target {target} -o deep/out")
    assert [path.name for path in Path("deep").iterdir()] == ["out"]
    kernels = [path for path in Path("deep/out").iterdir() if path.suffix not in (".json", ".mlir")]
    assert kernels and not any("#error x" in path.read_text() for path in kernels)
    if target == "cpu":
        for index in ([9, 0], [0]):
            np.savez("in.npz", arg0=X[:, :2], arg1=np.array(index))
            assert '../a b*/ """ \n#error x\n{x} %s %n' in fail("run deep/out --inputs in.npz")
        np.savez("in.npz", arg0=X[:, :2], arg1=np.array([5, 0]))
        succeed("run deep/out --inputs in.npz -o out.npz")
        assert_saved(out0=X[[5, 0], :2])


def test_import_then_run(succeed):
    Path("model.py").write_text(
        "import torch\n"
        "def make():\n"
        "    table = torch.nn.Embedding.from_pretrained(torch.arange(8.0).view(4, 2))\n"
        "    return table, (torch.tensor([3, 0, 3]),)\n"
    )
    succeed("import model.py:make -o model.mlir")
    succeed("run model.mlir --inputs model.npz -o out.npz")
    assert_saved(out0=[[6, 7], [0, 1], [6, 7]])


def test_explain_and_bench(succeed):
    assert "kernel" in succeed("explain gcn.mlir --grad").out
    assert "cost:" not in succeed("explain gcn.mlir --size N=6").out
    assert "\ncost: 2 launches" in succeed("explain gcn.mlir --size N=6 --size E=20").out
    assert succeed("explain gcn.mlir --dot").out.startswith("digraph")
    assert "gcn.mlir:" in succeed("explain gcn.mlir --html").out.partition("<svg")[2]
    assert "fused_" in succeed("bench gcn.mlir --size N=6 --size E=20 --seconds 0.01").out


def test_doctor_reports_everything_and_gives_remedies(succeed, monkeypatch, capsys):
    report = succeed("doctor").out
    for topic in ["compiler", "instruction set", "threads", "BLAS", "Triton", "ROCm", "cache"]:
        assert f"\n{topic}: " in report
    monkeypatch.setenv("CC", "no-such-cc")
    monkeypatch.setenv("CXX", "no-such-c++")
    monkeypatch.setenv("IDXC_CACHE_DIR", "in.npz")
    monkeypatch.setitem(sys.modules, "triton", None)
    assert main(["doctor"]) == 1
    report = capsys.readouterr().out
    for remedy in ["apt install gcc", "install g++", "pip install triton", "set IDXC_CACHE_DIR"]:
        assert remedy in report


def test_doctor_goes_on_past_a_broken_package(succeed, monkeypatch, tmp_path):
    Path("triton.py").write_text("raise RuntimeError('half installed')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "triton", raising=False)
    assert re.search(r"(?s)Triton: .*half installed.*\ncache: ", succeed("doctor").out)
