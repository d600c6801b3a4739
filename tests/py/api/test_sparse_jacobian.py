"""A sparse Jacobian equals torch's dense one, and its pattern comes from the indices alone."""

import random

import pytest
import torch
from backend_checks import fresh_dynamo, profiled  # noqa: F401
from derivative_cases import interpreted  # noqa: F401
from gpu_targets import target  # noqa: F401

import idxc
from idxc.api import sparse_jacobian

pytestmark = pytest.mark.filterwarnings("ignore:.*[sS]parse")
F64 = torch.float64
N, E = 80, 120
GENERATOR = torch.Generator().manual_seed(0)
I, J = torch.randint(N, (2, E), generator=GENERATOR)  # noqa: E741
CELLS = torch.randint(N // 2, (30, 3), generator=GENERATOR)
FREE = torch.randperm(N, generator=GENERATOR)[:50]
IS_FIXED = torch.arange(N) % 7 == 0
WEIGHTS = torch.randn(6, 6, dtype=F64, generator=GENERATOR)
ROWS = torch.randn(2, N, dtype=F64, generator=GENERATOR)


def added(index, terms, rows=N):
    return terms.new_zeros(rows, *terms.shape[1:]).index_add(0, index, terms)


def flows(x):
    flow = (x[I] - x[J]).tanh()
    return added(I, flow) - added(J, flow)


def elements(x):
    local = (x.view(-1, 2)[CELLS].flatten(1) @ WEIGHTS).sin() @ WEIGHTS
    return added(CELLS.flatten(), local.view(-1, 2), N // 2)


def stencil(x):
    u = x.view(8, 10)
    return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1].exp()


def padded(x):
    u = torch.nn.functional.pad(x, (1, 1))
    return u[:-2] * u[2:] - x.exp()


def boundary(x):
    residual = flows(x)
    residual[FREE[:9]] = x[FREE[:9]] - 1
    return residual


def energy(x):
    positions = x.view(-1, 2)
    squares = (positions[I // 2] - positions[J // 2]).square().sum(1)
    return (squares + 1).pow(-3).sum()


# Each with the most colours that it should need.
PROGRAMS = {
    "flows": (flows, 2),
    "elements": (elements, 6),
    "stencil": (stencil, 5),
    "padded": (padded, 3),
    "boundary": (boundary, 2),
    "free rows": (lambda x: flows(x)[FREE] * x[FREE], 2),
    "where": (lambda x: torch.where(IS_FIXED, x, flows(x)), 2),
    "masks": (lambda x: flows(x)[~IS_FIXED] / x[~IS_FIXED], 2),
    "hessian": (torch.func.grad(energy), 4),
    "dense row": (lambda x: torch.cat([flows(x), x.norm()[None], ROWS @ x.sin()]), 2),
    "dense column": (lambda x: flows(x) + x[-1] * x.exp(), 2),
    "two hops": (lambda x: flows(flows(x)), N),
    "maximum": (lambda x: x.scatter_reduce(0, I, x[J], "amax"), N),
    "winner": (lambda x: x.view(-1, 4).max(1).values, 4),
    "running": (lambda x: x.view(-1, 4).cumsum(1).flip(0), 4),
    "product": (lambda x: x.view(-1, 4).prod(1), 4),
    "constant": (lambda x: x.floor(), 0),
    "scalar": (lambda x: x[3] * x[5], 2),
}


def point():
    return torch.randn(N, dtype=F64)


def check(function, x, **options):
    found = idxc.jacobian(function, x, sparse=True, **options)
    wanted = torch.autograd.functional.jacobian(function, x, vectorize=False)
    arrays = found.crow_indices(), found.col_indices(), found.values()
    torch.sparse_csr_tensor(*arrays, found.shape, check_invariants=True)
    torch.testing.assert_close(found.to_dense(), wanted.reshape(-1, x.numel()))
    return found, wanted


@pytest.fixture
def colours(monkeypatch):
    counts, colour = [], sparse_jacobian.colour

    def counting(linear):
        counts.append((made := colour(linear)).count)
        return made

    monkeypatch.setattr(sparse_jacobian, "colour", counting)
    return counts


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("name", PROGRAMS)
def test_values_and_cost(name, colours):
    function, most = PROGRAMS[name]
    first, _ = check(function, torch.zeros(N, dtype=F64) + torch.arange(N) / 3 + 1)
    second, wanted = check(function, point())
    assert torch.equal(first.col_indices(), second.col_indices())
    assert len(colours) == 1 and colours[0] <= most
    if name not in ("maximum", "winner"):  # Only an edge from a node to itself cancels.
        assert len(second.values()) <= wanted.count_nonzero() + 8


STEPS = [
    lambda r, x, y: x.sin() * y,
    lambda r, x, y: x / (y.square() + 1) - x,
    lambda r, x, y: x[r.index(N, N)],
    lambda r, x, y: added(r.index(N, N), x) + y,
    lambda r, x, y: y.index_put((r.distinct(20),), x[:20] * 2),
    lambda r, x, y: x.scatter_reduce(0, r.index(N, N), y, "amin"),
    lambda r, x, y: torch.where(x > y, x, y.exp()),
    lambda r, x, y: torch.where(r.index(2, N) > 0, x, -y),
    lambda r, x, y: x * (r.index(2, N) > 0),
    lambda r, x, y: torch.cat([x[3:40], y[::2], x[:3]]),
    lambda r, x, y: x.view(8, 10).t().reshape(-1).roll(3),
    lambda r, x, y: (x.view(-1, 2, 2) @ y.view(-1, 2, 2)).flatten(),
    lambda r, x, y: x.view(-1, 4).softmax(1).flatten(),
    lambda r, x, y: x.view(-1, 5).cumsum(1).flatten(),
    lambda r, x, y: torch.cat([x[1:], y.mean()[None]]),
    lambda r, x, y: x + y[7],
    lambda r, x, y: x[r.distinct(N)],
    lambda r, x, y: x.view(-1, 4).gather(1, (y.view(-1, 4) > 0).long()).flatten(),
    lambda r, x, y: x.view(-1, 4).scatter_add(1, (y.view(-1, 4) > 0).long(), y.view(-1, 4)).ravel(),
    lambda r, x, y: x.view(4, -1).index_add(1, r.index(20, 20), y.view(4, -1)).flatten(),
]


class Indices:
    def __init__(self):
        self.any, self.order = torch.randint(1 << 20, (N,)), torch.randperm(N)

    def index(self, bound, count):
        return self.any[:count] % bound

    def distinct(self, count):
        return self.order[:count]


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize(
    "seed", [*range(24), *(pytest.param(n, marks=pytest.mark.long) for n in range(24, 600))]
)
def test_a_random_program(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    steps = [
        (rng.choice(STEPS), Indices(), max(k - rng.randrange(2), 0), rng.randrange(k + 1))
        for k in range(rng.randint(1, 6))
    ]

    def program(x):
        values = [x]
        for step, indices, first, second in steps:
            values.append(step(indices, values[first], values[second]))
        return values[-1]

    for _ in range(2):
        check(program, point(), chunk=rng.choice([None, 3]))


@pytest.mark.parametrize(
    ("function", "kernels"), [(stencil, []), (padded, ["gather"]), (flows, ["scatter"])]
)
def test_values_are_scattered_only_where_they_share_a_slot(function, kernels):
    out, _ = check(function, point())
    check(function, x := point(), out=out)
    events = profiled(lambda: idxc.jacobian(function, x, out=out, sparse=True))
    last = [event.name for event in events if event.name.startswith("idxc::")][-1]
    assert [word for word in ("gather", "scatter") if word in last] == kernels


@pytest.mark.parametrize("chunk", [None, 2])
def test_out_is_refilled_and_nothing_is_allocated(chunk):
    out, _ = check(elements, point(), chunk=chunk)
    for x in (point(), point()):
        assert check(elements, x, out=out, chunk=chunk)[0] is out
    events = profiled(lambda: idxc.jacobian(elements, x, chunk, out, sparse=True))
    assert not any(event.cpu_memory_usage > 0 for event in events)
    for other in (out.to_dense(), out.float(), torch.eye(N, dtype=F64).to_sparse_csr()):
        with pytest.raises(idxc.ArgumentError, match=r"out (must be a CSR|has another pattern)"):
            idxc.jacobian(elements, x, chunk, other, sparse=True)


@pytest.mark.usefixtures("interpreted")
def test_a_changed_index_gives_a_new_pattern():
    index = I.clone()

    def function(x):
        return added(J, x[index].square())

    first, _ = check(function, point())
    first.col_indices().zero_()
    check(function, point())
    index.numpy()[:] = index.flip(0)
    check(function, point())
    index.data[0] = N
    with pytest.raises(IndexError, match=str(N)):
        idxc.jacobian(function, point(), sparse=True)


@pytest.mark.usefixtures("interpreted")
def test_an_infinite_slope_stays_in_its_own_entry():
    def function(x):
        return torch.where(x > 0, flows(x).sqrt() * 0 + x, x[:1].sqrt() + x.flip(0))

    found = idxc.jacobian(function, torch.zeros(N, dtype=F64), sparse=True).to_dense()
    assert found[:, 0].isinf().all()
    torch.testing.assert_close(found[:, 1:], torch.eye(N, dtype=F64).flip(0)[:, 1:])


@pytest.mark.usefixtures("interpreted")
def test_several_results_their_values_and_a_gradient():
    x = point().requires_grad_()
    (first, second), value = idxc.jacobian(
        lambda x: (flows(x), stencil(x)), x, sparse=True, return_value=True
    )
    torch.testing.assert_close(value, (flows(x), stencil(x)))
    dense = torch.autograd.functional.jacobian(flows, x, create_graph=True)
    found, wanted = (torch.autograd.grad(m.square().sum(), x) for m in (first.values(), dense))
    torch.testing.assert_close(found, wanted)
    assert second.shape == (48, N)


def test_an_op_with_no_rule_is_named():
    with pytest.raises(idxc.UnsupportedError, match=r"aten.cummax at test_sparse_jacobian.py:\d+"):
        idxc.jacobian(lambda x: x.cummax(0).values * 2, point(), sparse=True)
    with pytest.raises(RuntimeError, match="size of tensor"):
        idxc.jacobian(lambda x: x + x[:3], point(), sparse=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_narrow_types(dtype):
    x = point().to(dtype)
    found, wanted = (idxc.jacobian(stencil, x, sparse=each) for each in (True, False))
    torch.testing.assert_close(found.to_dense(), wanted.view(48, N))


@pytest.mark.ci
@pytest.mark.parametrize("name", ["stencil", "padded", "hessian", "dense row"])
def test_on_a_gpu_target(name, target):  # noqa: F811
    function, x = PROGRAMS[name][0], point()
    found = idxc.jacobian(idxc.compile(function, target=target), x, sparse=True)
    torch.testing.assert_close(found.to_dense(), torch.func.jacrev(function)(x).reshape(-1, N))
