"""idxc.scatter against loops over segments in float64, and its corner values and errors."""

import inspect
import itertools
from functools import partial

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import idxc
import idxc.scatter as ts
from idxc.library.specialise import MAX_SPECIALISATIONS
from idxc.scatter import calls

INF = float("inf")
INDEX = torch.tensor([3, 0, 3, 1, 3, 0, 3])  # segment 2 is empty
OF_SEGMENT = {
    "sum": torch.sum,
    "mul": torch.prod,
    "mean": lambda v: v.sum() / max(len(v), 1),
    "min": lambda v: v.min() if len(v) else v.sum(),
    "max": lambda v: v.max() if len(v) else v.sum(),
    "std": lambda v: v.std() if len(v) > 1 else v.sum() * 0,
    "logsumexp": lambda v: v.logsumexp(0) if len(v) else v.sum(),
}


def values(*shape, dtype=torch.float64):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def by_loops(reduce, src, index, dim, size):
    """`index` has the shape of `src`."""
    src, index = src.double().movedim(dim, -1), index.movedim(dim, -1)
    lines = zip(src.reshape(-1, src.shape[-1]), index.reshape(-1, src.shape[-1]), strict=True)
    flat = [OF_SEGMENT[reduce](line[at == s]) for line, at in lines for s in range(size)]
    return torch.stack(flat).view(*src.shape[:-1], size).movedim(-1, dim)


def first(result):
    return result[0] if isinstance(result, tuple) else result


def assert_same_with_gradient(result, expected, src):
    seed = values(*expected.shape)
    torch.testing.assert_close(result, expected, rtol=1e-5, atol=1e-9)
    got, wanted = (torch.autograd.grad(r, src, seed) for r in (result, expected))
    torch.testing.assert_close(got, wanted, rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize("reduce", OF_SEGMENT)
def test_reduction_and_its_gradient(reduce):
    src = values(7, 3).requires_grad_()
    result = first(getattr(ts, f"scatter_{reduce}")(src, INDEX, 0))
    assert_same_with_gradient(result, by_loops(reduce, src, INDEX[:, None].expand(7, 3), 0, 4), src)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_and_its_gradient(name):
    src = (values(7, 3) * 500).requires_grad_()
    expected = torch.zeros_like(src)
    for segment in range(4):
        expected[segment == INDEX] = getattr(torch, name)(src[segment == INDEX], 0)
    assert_same_with_gradient(getattr(ts, f"scatter_{name}")(src, INDEX, 0), expected, src)


BROADCASTS = [
    ((5,), 1),
    ((2, 1, 3), -1),
    *(pytest.param(shape, 1, marks=pytest.mark.long) for shape in [(2, 5), (1, 5, 3), (2, 1)]),
]


@pytest.mark.parametrize(("shape", "dim"), BROADCASTS, ids=str)
def test_index_broadcasts(shape, dim):
    src = values(2, 5, 3)
    index = torch.randint(3, shape, generator=torch.Generator().manual_seed(1))
    whole = index[None, :, None] if len(shape) == 1 else index.view(*shape, *[1] * (3 - len(shape)))
    whole = whole.expand(2, 5, 3)
    assert torch.equal(ts.utils.broadcast(index, src, dim), whole)
    for given in (index, whole):
        result = ts.scatter(src, given, dim, dim_size=4, reduce="mean")
        torch.testing.assert_close(result, by_loops("mean", src, whole, dim, 4))


def test_the_first_of_equal_maxima_wins_and_alone_gets_the_gradient():
    src = torch.tensor([5.0, -2, 5, -INF, 1, -2, 5], dtype=torch.float64)[:, None]
    for grad in (False, True):
        value, arg = ts.scatter_max(src.requires_grad_(grad), INDEX, 0)
        assert value.flatten().tolist() == [-2, 0, 0, 5]
        assert arg.flatten().tolist() == [1, 7, 7, 0]
    [gradient] = torch.autograd.grad(value.sum(), src)
    assert gradient.flatten().tolist() == [1, 1, 0, 0, 0, 0, 0]


def test_nan_wins_a_maximum():
    src = torch.tensor([1, 2, torch.nan, 4, 9, 6, torch.nan], dtype=torch.float64)[:, None]
    value, arg = ts.scatter_max(src, INDEX, 0)
    assert value.isnan().flatten().tolist() == [False, False, False, True]
    assert arg.flatten().tolist() == [5, 3, 7, 2]


def test_out_is_combined_into_and_returned():
    src = torch.tensor([1.0, 2, 3, 4, 5, 6, 7])
    out = torch.full([8], 4.0)[::2]
    assert ts.scatter_add(src, INDEX, out=out) is out
    assert out.tolist() == [12, 8, 4, 20]
    value, arg = ts.scatter_max(src, INDEX, out=out.fill_(4))
    assert value is out
    assert (out.tolist(), arg.tolist()) == ([6, 4, 4, 7], [5, 7, 7, 6])
    ts.scatter_logsumexp(src, INDEX, out=out.fill_(4))
    expected = [torch.cat([src[s == INDEX], torch.tensor([4.0])]).logsumexp(0) for s in range(4)]
    torch.testing.assert_close(out, torch.stack(expected))


def test_gradient_reaches_what_out_held():
    def product(src, start):
        return ts.scatter_mul(src, INDEX, 0, out=start.clone())

    assert gradcheck(product, [values(7, 1).requires_grad_(), values(4, 1).requires_grad_()])


def test_integer_means_round_down():
    src = torch.tensor([-1, 2, -2, 4, -2, 5, -2], dtype=torch.int32)
    assert ts.scatter_mean(src, INDEX.to(torch.uint8)).tolist() == [3, 4, 0, -2]


def test_half_means_count_and_sum_exactly():
    src = torch.full([5000, 2], 3, dtype=torch.bfloat16)
    assert ts.scatter_mean(src, torch.zeros(5000, dtype=torch.int32), 0).tolist() == [[3, 3]]


@pytest.mark.parametrize(
    "indptr",
    [[[0, 2, 2, 5]], [[1, 1, 2, 4]], [[0, 1, 5, 5], [2, 3, 3, 4]]],
    ids=["whole", "part", "batched"],
)
def test_offsets(indptr):
    src, indptr = values(2, 5, 3).requires_grad_(), torch.tensor(indptr)
    ids = (torch.arange(5)[:, None] >= indptr[:, None]).sum(-1).expand(2, 5) - 1
    expected = by_loops("mean", src, ids[..., None].expand(2, 5, 3), 1, 3)
    assert_same_with_gradient(ts.segment_csr(src, indptr, reduce="mean"), expected, src)

    table, out = values(2, 3, 3), torch.full([2, 5, 3], 9.0, dtype=torch.float64)
    wanted = out.clone()
    for row, entry in itertools.product(range(2), range(5)):
        if 0 <= ids[row, entry] < 3:
            wanted[row, entry] = table[row, ids[row, entry]]
    assert torch.equal(ts.gather_csr(table, indptr, out), wanted)


def test_sorted_forms_agree():
    src, index, indptr = values(7, 3), INDEX.sort().values, torch.tensor([0, 2, 3, 3, 7])
    value, arg = ts.segment_min_csr(src, indptr, torch.full([4, 3], -9.0, dtype=torch.float64))
    assert torch.equal(value, by_loops("min", src, index[:, None].expand(7, 3), 0, 4))
    assert torch.equal(torch.cat([src, torch.zeros(1, 3)]).gather(0, arg), value)
    torch.testing.assert_close(ts.segment_min_coo(src, index), (value, arg))
    assert torch.equal(ts.gather_coo(value, index), value[index])
    assert torch.equal(ts.gather_csr(value, indptr), value[index])


def test_nothing_to_reduce():
    src, nothing = values(0, 3).requires_grad_(), torch.zeros(0, dtype=torch.int64)
    assert ts.scatter_mul(src, nothing, 0, dim_size=2).tolist() == [[1] * 3] * 2
    for result in (ts.scatter_sum(src, nothing, 0), ts.segment_csr(src, nothing)):
        result.sum().backward()
        assert result.shape == src.grad.shape == (0, 3)


def test_widths_that_keep_changing_share_a_module():
    def specialisation(width):
        return calls._MODULES.get(signature, (width,))

    signature = calls._Signature(
        "probe", "sum", (), torch.float32, 2, 0, torch.int64, (0,), "index", False
    )
    modules = {specialisation(width) for width in range(1, 30)}
    assert len(modules) == MAX_SPECIALISATIONS + 1


SRC = values(7, 3)


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: ts.scatter(SRC, INDEX, 0, reduce="median"), "reduce is 'median'"),
        (lambda: ts.scatter(SRC, INDEX, 2), "dim 2 is not an axis"),
        (lambda: ts.scatter(SRC, INDEX, 1), r"shape \[7\] does not broadcast to \[7, 3\]"),
        (lambda: ts.scatter(SRC, INDEX.float(), 0), "index has dtype torch.float32"),
        (lambda: ts.scatter(SRC, [0] * 7, 0), "index must be a tensor"),
        (lambda: ts.scatter(SRC, INDEX, 0, dim_size=-1), "dim_size must not be negative"),
        (lambda: ts.scatter(SRC, INDEX, 0, values(4, 2)), r"out must be \[4, 3\]"),
        (lambda: ts.scatter(SRC, INDEX, 0, values(4, 3).float()), "of torch.float64"),
        (lambda: ts.scatter_softmax(INDEX, INDEX), "must be floating point"),
        (lambda: ts.scatter_sum(SRC, INDEX, 0, dim_size=3), "scatter_sum: index 3 is out of range"),
        (lambda: ts.scatter_sum(SRC, -INDEX, 0), "index -3 is out of range"),
        (lambda: ts.segment_csr(SRC, torch.tensor([0, 5, 2, 7])), "segment_csr.*decrease"),
        (lambda: ts.segment_csr(SRC, torch.tensor([0, 8])), "segment_csr.*offsets"),
        (lambda: ts.gather_csr(SRC, torch.tensor([0, 1])), "indptr has 1 segments"),
    ],
)
def test_bad_calls(call, complaint):
    with pytest.raises(idxc.IdxcError, match=complaint):
        call()


def test_positional_order_is_torch_scatters():
    def order(function):
        return " ".join(inspect.signature(function).parameters)

    assert order(ts.scatter) == "src index dim out dim_size reduce"
    assert order(ts.scatter_log_softmax) == "src index dim eps dim_size"
    assert order(ts.segment_coo) == "src index out dim_size reduce"
    assert order(ts.segment_csr) == "src indptr out reduce"


@pytest.mark.long
@pytest.mark.parametrize("name", [*OF_SEGMENT, "softmax", "log_softmax"])
def test_higher_derivatives(name):
    def function(src):
        return first(getattr(ts, f"scatter_{name}")(src, INDEX, 0))

    src = values(7, 2).requires_grad_()
    assert gradcheck(function, [src], check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(function, [src])


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "int8", "int32", "int64"])
@pytest.mark.parametrize("reduce", ["sum", "mul", "mean", "min", "max"])
def test_every_dtype(reduce, dtype):
    src = (values(2, 7) * 1.5).round().to(getattr(torch, dtype))
    index = torch.stack([INDEX, INDEX.flip(0)])
    expected = by_loops(reduce, src, index, 1, 4)
    expected = expected if src.is_floating_point() else expected.floor()
    assert torch.equal(ts.scatter(src, index, reduce=reduce), expected.to(src.dtype))


@pytest.mark.parametrize("compile_", [idxc.compile, partial(torch.compile, backend="eager")])
def test_inside_a_compiled_function(compile_):
    def layer(x, index, indptr):
        [rows] = idxc.group_index_select([x], [index])
        pooled = ts.scatter(rows.sin(), index, 0, dim_size=x.shape[0], reduce="max")
        return ts.segment_csr(pooled, indptr)

    x, indptr = values(4, 3).requires_grad_(), torch.tensor([0, 1, 3])
    pooled = x.sin() * torch.tensor([1, 1, 0, 1])[:, None]
    expected = torch.stack([pooled[0], pooled[1:3].sum(0)])
    assert_same_with_gradient(compile_(layer)(x, INDEX, indptr), expected, x)
