"""Small matrices, distances, searches and sampling, against eager in float64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from any_order import check_orders, floats
from backend_checks import compiled, fresh_dynamo  # noqa: F401
from derivative_cases import interpreted  # noqa: F401

import idxc
from idxc.frontend.importer.export import export

LINALG = {
    "det": lambda a, b: torch.linalg.det(a),
    "inv": lambda a, b: a.inverse(),
    "solve": lambda a, b: torch.linalg.solve(a, b),
    "solve a vector": lambda a, b: torch.linalg.solve(a, b[..., 0]),
    "solve with one matrix": lambda a, b: torch.linalg.solve(a[0], b),
}


def imported(function, *example):
    """It has no torch to fall back on."""
    return idxc.compile(idxc.import_fx(function, example))


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("order", [1, 2, 3, 4])
@pytest.mark.parametrize("name", LINALG)
def test_small_matrices(name, order):
    function, given = LINALG[name], floats((7, order, order), (7, order, 2))
    with torch.no_grad():  # well conditioned, but only if rows are exchanged
        given[0].mul_(0.1).add_(torch.eye(order).roll(1, 0)).diagonal(dim1=1, dim2=2)[:, 1:] = 0
    check_orders(imported(function, *given), function, given, orders=2 if order < 4 else 1)


def test_a_singular_matrix():
    a = torch.tensor([[[0.0, 1, 2], [0, 3, 4], [0, 5, 7]]] * 2).double().requires_grad_()
    found = imported(torch.linalg.det, a)(a)
    assert found.tolist() == [0, 0]
    cofactors = [[1.0, 0, 0], [3, 0, 0], [-2, 0, 0]]
    assert torch.autograd.grad(found.sum(), a)[0].tolist() == [cofactors] * 2
    index = torch.tensor([1, 0])
    for function in (lambda a: a[index].inverse(), lambda a: (a[index].inverse(), a + 1)[1]):
        with pytest.raises(torch.linalg.LinAlgError, match="singular"):
            compiled(function)(a)


def test_small_matrices_have_eagers_accuracy_and_strides():
    u, _, v = torch.linalg.svd(torch.randn(500, 3, 3, dtype=torch.float64))
    a, index = (u * torch.tensor([1, 1e-3, 1e-4]) @ v).float(), torch.arange(500)

    def function(a):
        return a[index].det(), torch.linalg.inv(a[index])

    for ours, eager, exact in zip(
        compiled(function)(a), function(a), function(a.double()), strict=True
    ):
        errors = [((x - exact) / exact).abs().median() for x in (ours, eager)]
        assert errors[0] < 4 * errors[1] and ours.stride() == eager.stride()


def test_larger_matrices_are_left_to_torch():
    a = torch.randn(3, 5, 5)
    with pytest.raises(idxc.UnsupportedError, match="det"):
        idxc.import_fx(torch.linalg.det, a)
    torch.testing.assert_close(compiled(lambda a: a[[2, 0]].det())(a), a[[2, 0]].det())


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("p", [0.5, 1, 2, 3, float("inf")])
@pytest.mark.parametrize("rows, width", [(5, 3), (30, 3), (30, 7)])
def test_distances(p, rows, width):
    given, function = floats((2, rows, width), (2, 4, width)), partial(torch.cdist, p=p)

    def spelt_out(a, b):
        return torch.linalg.vector_norm(a[:, :, None] - b[:, None], p, -1)

    def slopes(function, a, b):
        return torch.autograd.grad(function(a, b).sin().sum(), [a, b], create_graph=True)

    check_orders(imported(function, *given), spelt_out, given)
    check_orders(imported(partial(slopes, function), *given), partial(slopes, spelt_out), given, 1)


def test_the_distance_of_a_point_from_itself_has_no_gradient():
    [x] = floats((30, 3))
    function = lambda x: torch.cdist(x, x)  # noqa: E731
    exact = lambda x: torch.cdist(x, x, compute_mode="donot_use_mm_for_euclid_dist")  # noqa: E731
    check_orders(imported(function, x), exact, [x], orders=1)


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("right", [False, True])
@pytest.mark.parametrize("count", [0, 1, 8, 9, 16, 37])
def test_searches(count, right):
    edges = torch.randint(12, (3, count)).float().sort().values
    order = torch.randperm(count)
    sorter = order.argsort()
    values = torch.tensor([*range(-1, 14), 2.5, float("nan"), float("inf")]).expand(3, -1)

    def function(values):
        return (
            torch.searchsorted(edges, values.contiguous(), right=right),
            torch.bucketize(values[0, :15].long(), edges[0] + 0.5, right=right, out_int32=True),
            torch.searchsorted(edges[1, order], values[0], right=right, sorter=sorter),
        )

    exported = export(function, values)
    torch.testing.assert_close(idxc.compile(exported.module)(*exported.arguments), function(values))


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    "mode, sizes",
    [("bilinear", (4, 5)), ("nearest", (4, 5)), ("bicubic", (4, 1)), ("bilinear", (3, 1, 4))],
)
def test_sampling(mode, sizes, padding, aligned):
    given = floats((2, 3, *sizes), (2, *[3] * len(sizes), len(sizes)))
    function = partial(F.grid_sample, mode=mode, padding_mode=padding, align_corners=aligned)
    check_orders(imported(function, *given), function, given, orders=1)


def test_sampling_has_second_derivatives_and_reads_nothing_outside():
    image, grid = floats((1, 8, 3, 3), (1, 2, 2, 2))
    sample = compiled(partial(F.grid_sample, align_corners=False), strict=True)
    assert torch.autograd.gradgradcheck(sample, (image, grid), fast_mode=True)
    assert not sample(image * torch.nan, grid.abs() + 2).any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("bins", "least", "most"), [(8, 0, 7), (60, 0, 59), (10, -0.3, 1.7)])
def test_a_histogram_has_eagers_counts_also_on_its_edges(bins, least, most, dtype):
    edges = torch.linspace(least, most, bins + 1, dtype=dtype)
    odd = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30], dtype=dtype)
    near = [edges.nextafter(end) for end in odd[1:3]]
    x = torch.cat([edges, *near, odd, torch.arange(-2, 70), torch.randn(99, dtype=dtype)])

    def counts(x):
        return torch.histc(torch.stack([x, x]), bins, least, most)

    assert torch.equal(idxc.compile(export(counts, x).module)(x), counts(x))
