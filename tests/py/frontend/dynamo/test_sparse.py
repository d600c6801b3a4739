"""`torch.sparse` matrices: products run in idxc's kernels, and all else is as in eager."""

import pytest
import torch
from any_order import check_orders, floats
from backend_checks import compiled, fresh_dynamo, parameter, profiled, step  # noqa: F401
from derivative_cases import interpreted  # noqa: F401
from torch_geometric.nn import GCNConv, GINConv, SAGEConv

import idxc

pytestmark = pytest.mark.filterwarnings("ignore:.*[sS]parse")
F64 = torch.float64


def matrix(layout, rows=5, columns=4, dtype=F64):
    """With an empty row and an empty column."""
    dense = torch.randn(rows, columns, dtype=dtype) * (torch.rand(rows, columns) < 0.6)
    dense[1], dense[:, 2] = 0, 0
    if layout == "duplicates":
        coo = dense.to_sparse()
        twice = coo.indices().repeat(1, 2).flip(1), coo.values().repeat(2).flip(0)
        return torch.sparse_coo_tensor(*twice, dense.shape)
    if layout == "int32":
        csr = dense.to_sparse_csr()
        arrays = csr.crow_indices().int(), csr.col_indices().int(), csr.values()
        return torch.sparse_csr_tensor(*arrays, dense.shape)
    return dense.to_sparse(layout=getattr(torch, f"sparse_{layout}"))


def sparse_products(call):
    names = {event.name for event in profiled(call)}
    return names & {"aten::mm", "aten::addmm", "aten::mv", "aten::_sparse_mm"}


def orders(fn, a, x):
    y = fn(a, x)
    (first,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
    return y, first, torch.autograd.grad(first.square().sum(), x)


PRODUCTS = {
    "operator": lambda a, x: a @ x,
    "sparse.mm": lambda a, x: torch.sparse.mm(a, x),
    "spmm": lambda a, x: torch.spmm(a, x),
    "mm": lambda a, x: torch.mm(a, x) + a.mm(x),
    "matmul": lambda a, x: torch.matmul(a, x) + a.matmul(x),
    "vector": lambda a, x: a @ x[:, 0] + torch.mv(a, x[:, 1]) + a.mv(x[:, 2]),
}


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("name", PRODUCTS)
def test_each_spelling(name):
    a, x = matrix("csr"), parameter(4, 3, dtype=F64)
    fn, ours = PRODUCTS[name], compiled(PRODUCTS[name])
    torch.testing.assert_close(orders(ours, a, x), orders(fn, a.to_dense(), x))
    assert ours(a, x).stride() == fn(a, x).stride()


@pytest.mark.parametrize("layout", ["coo", "duplicates", "csr", "int32", "csc"])
def test_each_layout_at_changing_sizes(layout):
    fn = PRODUCTS["operator"]
    ours = compiled(fn)
    for rows, columns in ((5, 4), (7, 6), (9, 5)):
        a, x = matrix(layout, rows, columns), parameter(columns, 3, dtype=F64)
        torch.testing.assert_close(step(ours, a, x), step(fn, a.to_dense(), x))
    assert not sparse_products(lambda: step(ours, a, x))
    assert sparse_products(lambda: step(fn, a, x))
    torch.testing.assert_close(ours(a * 0, x), x.new_zeros(9, 3))


@pytest.mark.usefixtures("interpreted")
def test_one_function_takes_any_matrix_and_sees_it_change():
    ours, x = idxc.compile(PRODUCTS["operator"]), torch.randn(4, 3, dtype=F64)
    empty = torch.zeros(5, 4, dtype=F64)
    kinds = [*map(matrix, ["csr", "coo", "csc"]), empty.to_sparse(), empty.to_sparse_csr()]
    for a in (*kinds, empty + 1):
        for _ in range(2):
            torch.testing.assert_close(ours(a, x), a.to_dense() @ x)
            a.mul_(2)


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("reduce", ["sum", "mean", "amax"])
def test_reductions(reduce):
    def fn(a, x):
        return torch.sparse.mm(a, x, reduce=reduce)

    a, x = matrix("csr"), parameter(4, 3, dtype=F64)
    torch.testing.assert_close(step(idxc.compile(fn), a, x), step(fn, a, x))
    assert bool(idxc.explain(fn, a, x).left) is (reduce == "amax")


def scaled_in_place(a, x):
    first = a @ x
    a.mul_(2)
    return first + a @ x


def values_written(a, x):
    a.values().add_(1)
    return a @ x


def caught(a, x):
    try:
        return (-a + a * 3) @ x
    except TypeError:
        return x


OTHER_USES = {
    "sizes": lambda a, x: x * a.size(0) + a.shape[-1] + a.dim() + len(a.size()) + a._nnz(),
    "length": lambda a, x: x * len(a),
    "arrays": lambda a, x: x[a.indices()[1]] * a.values()[:, None],
    "is None": lambda a, x: x + (a is None) + 2 * (a is not x),
    "is a tensor": lambda a, x: x + torch.is_tensor(a) + 2 * (type(a) is torch.Tensor),
    "is like a tensor": lambda a, x: x + torch.overrides.is_tensor_like(a),
    "has an attribute": lambda a, x: x + hasattr(a, "nothing") + 2 * hasattr(a, "shape"),
    "default": lambda a, x: x + getattr(a, "ndim", 7) + getattr(a, "nothing", 3),
    "in a list": lambda a, x: x + (a in [a]) + 2 * callable(a),
    "as a key": lambda a, x: x + {a: 2}[a],
    "counted": lambda a, x: x + torch.numel(a) + torch.is_floating_point(a),
    "joined": lambda a, x: torch.cat([a, a]).to_dense() @ x,
    "matched": lambda a, x: x + (a.layout in (torch.sparse_coo,)) + a.is_coalesced(),
    "passed on": lambda a, x: ([a][0], {"a": a}["a"] is a, x + 1),
    "transposed": lambda a, x: a.t() @ (a @ x) + a.T @ (a @ x),
    "on the right": lambda a, x: x[:, :1].expand(4, 5) @ a,
    "both sparse": lambda a, x: torch.sparse.mm(a.t(), a),
    "densified": lambda a, x: a.to_dense()[:4] @ x,
    "indexed": lambda a, x: a[0].to_dense() @ x,
    "wrong size": lambda a, x: a @ x[1:],
    "wrong dtype": lambda a, x: a @ x.float(),
    "wrong rank": lambda a, x: torch.mm(a, x[:, 0]),
    "wrong reduction": lambda a, x: torch.sparse.mm(a, x, "mean"),
    "truth": lambda a, x: x if a else -x,
    "out": lambda a, x: torch.mm(a, x, out=x.new_empty(5, 3)),
    "scaled in place": scaled_in_place,
    "values written": values_written,
    "caught": caught,
}


def outcome(fn, layout):
    torch.manual_seed(0)
    a, x = matrix(layout), torch.randn(4, 3, dtype=F64)
    try:
        return fn(a, x), a
    except (IndexError, RuntimeError) as error:
        return [*str(error).encode()]


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("layout", ["coo", "duplicates"])
@pytest.mark.parametrize("name", OTHER_USES)
def test_any_other_use_gives_what_eager_gives(name, layout):
    ours = compiled(OTHER_USES[name], fullgraph=False, strict=False)
    torch.testing.assert_close(outcome(ours, layout), outcome(OTHER_USES[name], layout))


@pytest.mark.parametrize("layout", ["coo", "duplicates", "csr"])
def test_a_matrix_that_is_trained_gets_a_sparse_gradient(layout):
    fn, x = PRODUCTS["sparse.mm"], parameter(4, 3, dtype=F64)
    ours = compiled(fn)
    for _ in range(2):
        a = torch.nn.Parameter(matrix(layout))
        found, wanted = (torch.autograd.grad(f(a, x).sin().sum(), [a, x]) for f in (ours, fn))
        assert found[0].layout == wanted[0].layout
        torch.testing.assert_close([g.to_dense() for g in found], [g.to_dense() for g in wanted])
    assert not sparse_products(lambda: ours(a, x).sum().backward())


def test_a_product_that_gives_a_matrix_a_dense_gradient_is_left_to_torch_and_reported():
    fn, a, x = PRODUCTS["operator"], matrix("coo").requires_grad_(), parameter(4, 3, dtype=F64)
    torch.testing.assert_close(step(idxc.compile(fn), a, x), step(fn, a, x))
    with pytest.raises(idxc.UnsupportedError, match="sparse"):
        compiled(fn, fullgraph=False)(a, x)
    torch.compiler.reset()
    with torch.no_grad():
        torch.testing.assert_close(compiled(fn)(a, x), fn(a, x))


PLACES, STARTS = torch.tensor([[0, 0, 2, 2, 4], [1, 3, 0, 0, 3]]), torch.tensor([0, 2, 2, 4, 4, 5])
MADE = {
    "coo": lambda v: torch.sparse_coo_tensor(PLACES, v.exp(), (5, 4)),
    "coalesced": lambda v: torch.sparse_coo_tensor(PLACES, v, [5, 4], device=v.device).coalesce(),
    "converted": lambda v: torch.sparse_coo_tensor(PLACES, v, size=(5, 4)).to_sparse_csr(),
    "csr": lambda v: torch.sparse_csr_tensor(STARTS, PLACES[1], v.exp(), (5, 4)),
}


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("product", ["operator", "sparse.mm", "vector"])
@pytest.mark.parametrize("name", MADE)
def test_a_matrix_made_from_learned_values(name, product):
    def fn(v, x):
        return PRODUCTS[product](MADE[name](v), x)

    def dense(v, x):
        values = v.exp() if name in ("coo", "csr") else v
        return PRODUCTS[product](v.new_zeros(5, 4).index_put(tuple(PLACES), values, True), x)

    check_orders(compiled(fn), dense, floats((5,), (4, 3)))


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("name", OTHER_USES)
def test_any_other_use_of_a_made_matrix_gives_what_eager_gives(name):
    def fn(a, x):
        made = torch.sparse_coo_tensor(PLACES, x[:, 0].repeat(2)[:5], (5, 4)).coalesce()
        return OTHER_USES[name](made, x)

    ours = compiled(fn, fullgraph=False, strict=False)
    torch.testing.assert_close(outcome(ours, "coo"), outcome(fn, "coo"))


@pytest.mark.usefixtures("interpreted")
def test_a_matrix_in_a_buffer():
    class Smooth(torch.nn.Module):
        def forward(self, x):
            for _ in range(2):
                x = torch.sparse.mm(self.adjacency, x).relu()
            return x

    model, x = Smooth(), parameter(5, 3, dtype=F64)
    ours = compiled(model)
    for _ in range(2):
        model.adjacency = torch.nn.Buffer(matrix("coo", 5, 5))
        torch.testing.assert_close(step(ours, x), step(model, x))


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("layout", ["csr", "coo"])
@pytest.mark.parametrize(
    "make", [lambda: SAGEConv(3, 3), lambda: GINConv(torch.nn.Tanh()), lambda: GCNConv(3, 3)]
)
def test_pygs_layers(make, layout):
    layer, a, x = make().double(), matrix(layout, 5, 5).abs(), parameter(5, 3, dtype=F64)
    ours = compiled(layer, fullgraph=False, strict=False)
    torch.testing.assert_close(step(ours, x, a), step(layer, x, a))
    assert "aten::_sparse_mm" not in sparse_products(lambda: step(ours, x, a))


def test_other_backends_still_break_at_a_sparse_tensor():
    torch.compile(abs, backend="idxc")
    with pytest.raises(Exception, match="sparse Tensor"):
        torch.compile(PRODUCTS["operator"], backend="eager", fullgraph=True)(
            matrix("csr"), torch.ones(4, 3, dtype=F64)
        )
