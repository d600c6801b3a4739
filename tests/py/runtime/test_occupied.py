"""Plans of the occupied segments on the CPU, against `torch.unique`."""

import pytest
import torch

from idxc.errors import IndexRangeError
from idxc.runtime.occupied import leaders, occupied, segments_of


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("threads")
def test_rows_and_segments():
    sizes = [(0, 5), (1, 1), (9, 1), (40, 7), (3000, 2**11), (5000, 2**40), (150_000, 10**6)]
    indices = [(torch.rand(n, dtype=torch.float64) ** 4 * bound).long() for n, bound in sizes]
    found = occupied("cpu", indices, [bound for _, bound in sizes], "here")
    for index, (rows, plan) in zip(indices, found, strict=True):
        wanted, inverse = index.unique(return_inverse=True)
        assert torch.equal(rows, wanted) and (plan.entries, plan.segments) == (
            len(index),
            len(rows),
        )
        assert torch.equal(segments_of("cpu", plan).long(), inverse)


@pytest.mark.parametrize("bad", [-1, 7, 2**62])
def test_a_bad_id_is_named(bad):
    with pytest.raises(IndexRangeError, match=f"here: index {bad} is out of range .* size 7"):
        occupied("cpu", [torch.tensor([1]), torch.tensor([3, bad, 6])], [9, 7], "here")


@pytest.mark.parametrize("kind", ["cpu", "triton"])  # whose ops are torch's, and run anywhere
def test_leaders(kind):
    ids, firsts = leaders(torch.tensor([4, -1, 2, 4, 6, 2], dtype=torch.int32), 7, True, "", kind)
    assert (ids.tolist(), firsts.tolist()) == ([4, 6, 2, 4, 6, 2], [0, 1, 2, 0, 1, 2])
