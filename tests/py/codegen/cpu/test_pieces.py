"""Kernels whose feature loops are cut where the pieces of a concatenation or a padding meet."""

import pytest
import torch
import torch.nn.functional as F
from backend_checks import check, parameter
from harness import Runner

import idxc
from idxc.dialects import schedule as sched
from idxc.pipeline import LOWERING, run_passes
from idxc.source import parse_module
from idxc.targets import find_target


def joined(a, b, i, j):
    """As in the gradient of a split."""
    return F.pad(a[i], (0, 49)) + F.pad(b[j] * 2, (20, 20)) + F.pad(a[j], (49, 0))


PROGRAMS = {
    "map": lambda *given: joined(*given).tanh(),
    "sum": lambda *given: joined(*given).square().sum(-1),
    "scatter": lambda a, b, i, j: a.new_zeros(7, 69).index_add(0, j, joined(a, b, i, j).sin()),
    "padded": lambda a, b, i, j: F.pad(a[i], (16, 13)) * F.pad(b[j], (0, 20), value=2.0),
    "sliced": lambda a, b, i, j: a[i][:, 4:] * b[j][:, 10:26] + b[i][:, :16],
    "rows of pieces": lambda a, b, i, j: (
        torch.stack([joined(a, b, i, j), joined(a, b, j, i)], 1).exp().sum((1, 2))
    ),
    "masked": lambda a, b, i, j: torch.where(torch.arange(29) < 11, b[i], b[j].cos()).amax(-1),
}


def arguments(dtype=torch.float32):
    torch.manual_seed(0)
    return parameter(7, 20, dtype=dtype), parameter(7, 29, dtype=dtype), *torch.randint(7, (2, 300))


@pytest.mark.parametrize("name", PROGRAMS)
def test_values_and_gradients(name, monkeypatch):
    made, make = [], sched.PieceOp.around
    monkeypatch.setattr(sched.PieceOp, "around", lambda *a, **k: made.append(k) or make(*a, **k))
    check(idxc.compile(PROGRAMS[name], pure=True), PROGRAMS[name], *arguments(), tolerance=2e-4)
    assert made


def test_a_sum_has_the_bits_that_it_has_without_pieces():
    given = [t.detach() for t in arguments()]
    found = idxc.compile(lambda *given: joined(*given).sum(-1), pure=True)(*given)
    assert torch.equal(found, idxc.compile(lambda x: x.sum(-1), pure=True)(joined(*given)))


def test_a_bad_index_in_a_later_piece_is_reported():
    a, b, i, j = arguments()
    j[200] = 9
    with pytest.raises(idxc.IndexRangeError, match="9"):
        idxc.compile(PROGRAMS["sum"], pure=True)(a, b, i, j)


def test_a_result_too_large_for_the_caches():
    def fn(a, b, i):
        return (F.pad(a[i], (0, 48)) + F.pad(b[i], (32, 0))).relu()

    given = torch.randn(7, 32), torch.randn(7, 48), torch.randint(7, (400_000,))
    assert torch.equal(idxc.compile(fn, pure=True)(*given), fn(*given))


def test_the_interpreter_runs_pieces():
    module = parse_module("""
    func.func @main(%a: tensor<?x20xf32>, %b: tensor<?x29xf32>, %i: tensor<?xi64>)
        -> tensor<?x29xf32> {
      %p = idx.gather %a[%i] axis 0 : tensor<?x20xf32>
      %q = idx.gather %b[%i] axis 0 : tensor<?x29xf32>
      %r = idx.update_slice %q, %p axis 1 start 9 : tensor<?x29xf32>
      func.return %r : tensor<?x29xf32>
    }""")
    run_passes(module, LOWERING, find_target("cpu"))
    pieces = [(op.start, op.stop) for op in sched.inside(module, sched.PieceOp)]
    assert pieces == [(0, 9), (9, 29)]
    a, b, i, _ = (t.detach() for t in arguments())
    (found,) = Runner.interpreting(module)([a, b, i])
    assert torch.equal(torch.as_tensor(found), torch.cat([b[i, :9], a[i]], 1))
