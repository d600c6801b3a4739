"""`idxc compile --library`."""

import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from c_library import Library
from cases import CASES
from harness import Runner, check_runner
from paths import EXAMPLES, ROOT
from xdsl.dialects.builtin import ModuleOp

import idxc
from idxc.cli import main
from idxc.dialects.builder import build_function
from idxc.dialects.dtypes import F32
from idxc.dialects.sizes import Size
from idxc.dialects.types import SizeType, tensor_type

GCN = str(EXAMPLES / "gcn.mlir")
# Between them these have every kind of host step, and every way to launch.
IN_CI = "add_width_1_f64 bag_mean weights_by_kind permuted_bmm views unequal_tables two_indices"
IN_CI += " positions_and_checks sorts masked_rows"


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build(module, *flags):
    assert main(["compile", str(module), "--library", "-o", "lib", *flags]) == 0
    return Library("lib", Path(module).stem)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(c, marks=pytest.mark.ci if c.name in IN_CI.split() else pytest.mark.long)
        for c in CASES
    ],
    ids=repr,
)
def test_it_agrees_with_torch(case):
    Path("m.mlir").write_text(str(module := case.module()))
    library = build("m.mlir", "--native", *["--grad"] * case.grad)
    kinds = [argument.type for argument in module.body.block.first_op.args]

    def calling(name):
        def call(*arguments):
            pairs = zip(kinds, arguments, strict=False)
            sizes = {str(kind.dim): value for kind, value in pairs if isinstance(kind, SizeType)}
            if case.name == "masked_rows":
                sizes["K"] = int(arguments[1].sum())
            return library.call(name, *filter(torch.is_tensor, arguments), **sizes)

        return call

    runner = Runner({"main": calling("main"), "main_vjp": calling("main_grad")}, (), 0)
    for grad in {False, case.grad}:
        check_runner(runner, case, grad, range(10**9))


@pytest.mark.ci
def test_a_result_whose_size_is_from_data_takes_the_room_that_it_is_given():
    Path("m.mlir").write_text(str(idxc.import_fx(lambda x: x[x > 0].sort().values, torch.randn(9))))
    library, x = build("m.mlir", "--native"), torch.tensor([3.0, -1, 2, 5])
    assert library.call("main", x, N1=4)[0].tolist() == [2, 3, 5]
    result, count = torch.zeros(3), torch.tensor(2)
    with pytest.raises(idxc.ArgumentError, match="more room"):
        library.raw("main", 4, x, result, count)
    assert count == 3 and not result.any()
    library.raw("main", 4, x, result, count)
    assert result.tolist() == [2, 3, 5]


def gcn_inputs(nodes=50, edges=400):
    return torch.randn(nodes, 64), *torch.randint(nodes, (2, edges)), torch.rand(edges)


def gcn(x, source, target, weight):
    return torch.zeros_like(x).index_add(0, target, x[source] * weight[:, None])


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    assert main(["compile", GCN, "--library", "--grad", "--jvp", "-o", str(folder)]) == 0
    return Library(folder, "gcn")


@pytest.mark.ci
def test_every_set_of_instructions_and_both_derivatives(library):
    x, source, target, weight = inputs = gcn_inputs()
    seed, best = torch.randn_like(x), library["instructions"](library.handle)
    of_floats = lambda x, weight: gcn(x, source, target, weight)  # noqa: E731
    result, pull = torch.func.vjp(of_floats, x, weight)
    for name in (b"baseline", best):
        assert library["use_instructions"](library.handle, name) == 0
        torch.testing.assert_close(library.call("gcn_grad", *inputs, seed), [result, *pull(seed)])
    pushed = torch.func.jvp(of_floats, (x, weight), (seed, weight))
    torch.testing.assert_close(library.call("gcn_jvp", *inputs, seed, weight), [*pushed])
    assert library["use_instructions"](library.handle, b"mmx") == 2
    needed = subprocess.check_output(["ldd", library.library._name], text=True)
    assert "torch" not in needed and "libpython" not in needed


@pytest.mark.ci
def test_a_handle_follows_a_changed_index_and_outlives_errors(library):
    x, source, target, weight = inputs = gcn_inputs()
    out = torch.empty_like(x)
    bad_calls = {
        "the size N cannot be -1": (-1, 400, *inputs, out),
        "the size E cannot be": (50, 1 << 62, *inputs, out),
        "these sizes need": (1 << 47, 400, *inputs, out),
        "src is NULL": (50, 400, x, 0, target, weight, out),
        "x is misaligned": (50, 400, x.data_ptr() + 1, source, target, weight, out),
        "out0 overlaps x": (50, 400, *inputs, x),
        "index 77 is out of range for an axis of size 50": (
            50,
            400,
            x,
            source * 0 + 77,
            target,
            weight,
            out,
        ),
        "index -9 is out of range": (50, 400, x, source, target * 0 - 9, weight, out),
    }
    for complaint, words in bad_calls.items():
        with pytest.raises(idxc.IdxcError, match=complaint):
            library.raw("gcn", *words)
        library.raw("gcn", 50, 400, *inputs, 0)
        target[torch.randint(400, ())] = torch.randint(50, ())
        torch.testing.assert_close(library.call("gcn", *inputs), [gcn(*inputs)])
    assert library["gcn"](None, *[0] * 7) == 2


FACTORY = """
import torch

class Scorer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layer = torch.nn.Embedding(9, 4), torch.nn.Linear(4, 1)

    def forward(self, ids, scale):
        return self.layer(self.table(ids))[:, 0] * scale

def make():
    torch.manual_seed(0)
    return Scorer(), (torch.tensor([1, 2, 1]), torch.ones(3))
"""


@pytest.mark.ci
def test_an_imported_model_takes_its_weights_along(capsys):
    Path("model.py").write_text(FACTORY)
    assert main(["import", "model.py:make", "-o", "model.mlir"]) == 0
    library = build("model.mlir", "--grad", "--native")
    exec(FACTORY, scope := {})
    ids, scale, model = torch.tensor([8, 0, 3, 3, 5]), torch.rand(5), scope["make"]()[0]
    wanted = [model(ids, scale), model(ids, torch.ones(5))]
    torch.testing.assert_close(library.call("main_grad", ids, scale, torch.ones(5)), wanted)
    assert "gradient of scale" in library.header

    arrays = dict(np.load("model.npz"))
    np.savez("short.npz", arg2=arrays["arg2"])
    np.savez("wide.npz", **arrays | {"arg2": np.ones((9, 5), np.float32)})
    os.remove("model.npz")
    for flags, complaint in [
        ([], "weights are not beside it"),
        (["--weights", "short.npz"], "lacks the weights arg3, arg4"),
        (["--weights", "wide.npz"], "must have the shape [9, 4]"),
    ]:
        assert main(["compile", "model.mlir", "--library", *flags]) == 1
        assert complaint in capsys.readouterr().err and not Path("model.idxc").exists()


@pytest.mark.parametrize("name", ["gcn.h", "libgcn.so"])
def test_a_file_of_the_users_is_not_replaced(name, capsys):
    Path(name).write_text("mine")
    assert main(["compile", GCN, "--library", "-o", "."]) == 1
    assert "not idxc's" in capsys.readouterr().err and os.listdir() == [name]


@pytest.mark.ci
def test_its_own_files_are_replaced_unless_edited():
    build(GCN, "--native")
    assert "gcn_grad" in build(GCN, "--native", "--grad").header
    with open("lib/gcn.h", "a") as header:
        header.write("/* mine */")
    assert main(["compile", GCN, "--library", "-o", "lib"]) == 1


def test_what_needs_torch_is_refused(capsys):
    assert main(["compile", GCN, "--library", "--target", "triton"]) == 1
    assert "idxc.load" in capsys.readouterr().err
    Path("plans.mlir").write_text(
        """func.func @planner(%i: tensor<5xi64>) -> !idx.plan<5, 3> {
          %p = idx.plan %i : !idx.plan<5, 3>
          return %p : !idx.plan<5, 3>
        }"""
    )
    assert main(["compile", "plans.mlir", "--library"]) == 1
    assert "@planner takes or returns a plan" in capsys.readouterr().err


@pytest.mark.ci
def test_the_c_example_is_right_and_clean_on_two_threads():
    flags = "-fsanitize=address"
    environment = os.environ | {"IDXC_CFLAGS": f"{flags} -O1"}
    subprocess.run(
        [sys.executable, EXAMPLES / "forces/check.py", flags], env=environment, check=True
    )


@pytest.mark.ci
def test_a_gemm_is_right_where_its_sizes_are_zero_or_one():
    def body(b, x, y):
        return [b.bmm(x, y, "imjk,ijkn->mn")]

    i, j, k, m, n = map(Size.named, "IJKMN")
    types = [tensor_type(shape, F32) for shape in ([i, m, j, k], [i, j, k, n])]
    Path("status.mlir").write_text(str(ModuleOp([build_function("main", types, body)])))
    library = build("status.mlir", "--native")  # a word that the library uses itself
    for i, j, k, m, n in itertools.product((0, 1, 19), repeat=5):
        x, y = torch.randn(i, m, j, k), torch.randn(i, j, k, n)
        wanted = torch.einsum("imjk,ijkn->mn", x.double(), y.double()).float()
        torch.testing.assert_close(library.call("main", x, y), [wanted], atol=1e-3, rtol=1e-4)


def test_no_kernel_runs_code_as_it_is_loaded():
    """It would do so before the library has asked what the processor can run."""
    sources = [path for path in ROOT.glob("idxc/codegen/**/*.*") if path.suffix in (".h", ".py")]
    assert sources and [path for path in sources if "((constructor" in path.read_text()] == []


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="it needs qemu-user")
def test_the_c_example_runs_on_the_oldest_x86_64():
    subprocess.run([sys.executable, EXAMPLES / "forces/check.py"], check=True)
    printed = (
        subprocess.check_output([*way, "./forces"])
        for way in ([], ["qemu-x86_64", "-cpu", "qemu64"])
    )
    native, oldest = (
        [float(word) for word in text.split() if not word.isalpha()] for text in printed
    )
    torch.testing.assert_close(oldest, native, atol=1e-6, rtol=1e-5)
