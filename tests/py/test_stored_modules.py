"""Modules as the first release printed them, after each pass that changed `source.mlir`.

Never print them again: users cannot be made to.
"""

import pytest
import torch
from backend_triton import DEVICE, session
from harness import Runner
from paths import SAVED

from idxc.cli import main
from idxc.pipeline import compile_module
from idxc.program.arrays import load_arrays
from idxc.runtime.host import load_functions
from idxc.source import read_module
from idxc.targets import find_target


def reference(x, src, dst, w, kind, scores, picks):
    sums = x.index_add(0, dst, torch.einsum("ek,enk->en", x[src], w[kind]).tanh())
    most = sums.scatter_reduce(0, dst.long()[:, None].expand(-1, 4), x[src], "amax")
    return most, scores.gather(1, picks)


@pytest.mark.parametrize("path", sorted(SAVED.glob("modules/*_*.mlir")), ids=lambda path: path.stem)
def test_a_module_of_any_phase_runs_with_its_gradient(path):
    torch.manual_seed(0)
    x, w, scores = torch.randn(5, 4), torch.randn(3, 4, 4), torch.randn(10, 9)
    src, dst, kind = torch.randint(-5, 5, (30,)), torch.randint(5, (30,)), torch.randint(3, (30,))
    arguments = [x, src, dst.int(), w, kind, scores, torch.randint(9, (10, 3))]
    wide = [a.double().requires_grad_() if a.is_floating_point() else a for a in arguments]
    results, seeds = reference(*wide), [torch.randn(5, 4), torch.randn(10, 3)]
    wanted = [*results, *torch.autograd.grad(results, [a for a in wide if a.requires_grad], seeds)]

    target = find_target(path.stem.partition("_")[0])
    device = "cpu" if target.name == "cpu" else DEVICE
    program = compile_module(read_module(path), target, grad=True)
    with session():
        run = Runner(load_functions(program), program.gradients, 2)
        found = run([a.to(device) for a in arguments], [seed.to(device) for seed in seeds])
    torch.testing.assert_close([f.cpu().double() for f in found], wanted, atol=1e-4, rtol=1e-4)


def test_an_imported_module_runs_on_the_weights_that_were_saved_with_it(tmp_path):
    module, values, out = SAVED / "imported.mlir", SAVED / "imported.npz", tmp_path / "out.npz"
    assert main(["run", str(module), "--inputs", str(values), "-o", str(out)]) == 0
    kind, src, dst, table, weight, bias = load_arrays(values).values()
    messages = (table[kind][src] @ weight.T + bias).tanh()
    wanted = torch.zeros(len(kind), 3).index_add(0, dst, messages)
    torch.testing.assert_close(load_arrays(out)["out0"], wanted)
