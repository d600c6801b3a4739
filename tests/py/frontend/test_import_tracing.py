"""Recording whole functions: what is recorded again, mutation, gradient stops and masks."""

from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from importing import Interpreted, assert_same_as_eager
from torch import nn
from torch.utils.checkpoint import checkpoint

import idxc

IDS = torch.tensor([3, 0, 3, 1])


def floats(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, dtype=torch.float64, generator=generator).requires_grad_()


def test_row_counts_are_symbolic_and_widths_become_so():
    f = Interpreted(lambda x, i: x[i] / x.shape[0] * len(i))
    for rows, width, count, traces in [
        (5, 3, 4, 1),
        (9, 3, 2, 1),
        (5, 4, 4, 2),
        (7, 9, 7, 3),
        (6, 2, 5, 3),
    ]:
        assert_same_as_eager(f.fn, floats(rows, width), torch.arange(count) % rows, compiled=f)
        assert len(f.traces) == traces
    for count in (0, 1):
        assert_same_as_eager(f.fn, floats(4, 3), IDS[:count], compiled=f)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x * 2 if x.shape[0] > 4 else x + 1,
        lambda x: x[3:6],
        lambda x: x[-5:][::2],
        lambda x: x[: x.shape[0] // 2 * 2].view(-1, 2, 3).sum(1),
        lambda x: torch.stack([x[k] for k in range(len(x))]),
        lambda x: (x.cumsum(0), x.flip(0), x.shape[0] * 2, x.shape),
        lambda x: x * x.shape[0] ** -0.5,
        lambda x: x[: x.shape[0] // 3] + x[:1],
        lambda x: x.chunk(2)[-1],
    ],
)
def test_what_depends_on_a_size_is_guarded(fn):
    f = Interpreted(fn)
    for rows in (7, 4, 8, 3, 70):
        assert_same_as_eager(fn, floats(rows, 3), compiled=f)


def test_a_module_follows_its_mode_layers_and_buffers():
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(0.5)).double()

    model, twin, x = make(), make(), floats(6, 3)
    f = Interpreted(model)
    for change in (
        lambda m: None,
        lambda m: setattr(m[0], "weight", nn.Parameter(m[0].weight * 2)),
        lambda m: m.eval(),
        lambda m: m.append(nn.Tanh()),
    ):
        found = []
        for call, module in ((f, model), (twin, twin)):
            change(module)
            torch.manual_seed(1)
            y = call(x)
            gradients = torch.autograd.grad(y.square().sum(), [x, *module.parameters()])
            found.append((y, gradients, dict(module.named_buffers())))
        torch.testing.assert_close(*found)
    assert len(f.traces) == 3
    assert not any(buffer.requires_grad for buffer in model.buffers())


def test_pytrees_go_in_and_out():
    Pair = namedtuple("Pair", "rows note")

    Batch = namedtuple("Batch", "x ids")

    def fn(batch, *, options):
        rows = batch.x[batch.ids] * options["scale"]
        return {"pair": Pair(rows, "text"), "batch": Batch(rows, batch.ids), "none": None}

    f = Interpreted(fn)
    for rows, scale in [(5, 2), (6, 2), (6, 2.5)]:
        x = floats(rows, 2)
        result = f(Batch(x, IDS), options={"scale": scale})
        assert torch.equal(result["pair"].rows, x[IDS] * scale)
        assert result["batch"].x is result["pair"].rows
        assert (result["pair"].note, result["none"]) == ("text", None)
    assert len(f.traces) == 2


def test_one_tensor_twice_and_other_layouts():
    f, x = Interpreted(lambda a, b, i: (a - 2 * b).gather(0, i)), floats(4, 4)
    rows = IDS[:, None].expand(4, 4)
    for arguments in [(x, x, rows), (x, x.t(), rows), (x, floats(4, 8)[:, ::2], rows.t())]:
        torch.testing.assert_close(f(*arguments), f.fn(*arguments))
    spread = floats(4).expand(4, 4).detach().requires_grad_()
    assert_same_as_eager(lambda a, i: a[i] * torch.arange(4), spread, IDS)


def test_autocast_is_part_of_the_trace():
    f, x = Interpreted(lambda a: a @ a), torch.rand(3, 3)
    assert f(x).dtype == torch.float32
    with torch.autocast("cpu"):
        assert f(x).dtype == torch.bfloat16


def _assign(x, v):
    x[1, :] = v
    x[:, 1:3] += v[:2]
    x[-1] *= 2
    return x


def _through_views(x, v):
    earlier = x.view(-1)[::3]
    x.diagonal().add_(v)
    x.permute(1, 0)[1:].select(1, 2).mul_(3)
    return earlier + 1, x.sum()


def _by_tensor_position(x, v):
    position = (v > -9).sum() - 6
    x[position, :] = v
    x[:, position + 1][0] = 7
    return x[position + 3] * position.item()


def _duplicates(x, v):
    x[[1, 1]] += x[[1, 1]].detach()
    x[x > 1] = 0.5
    return x.index_add_(0, IDS, x.clone(), alpha=2)


def _unseen(x, v):
    y = x * v
    with torch.no_grad():
        y[0].clamp_(min=0)
    y.data[1] *= 2
    return y + 1


def _into_detached(x, v):
    y = (x * 2).detach()
    y[0] = v
    y[1] += v * v
    return y


def _with_out(x, v):
    made = torch.empty(0, dtype=x.dtype)
    torch.index_select(x.detach(), 0, IDS, out=made)
    return made.unsqueeze_(0) * v


@pytest.mark.parametrize(
    "fn",
    [_assign, _through_views, _by_tensor_position, _unseen, _into_detached, _with_out],
)
def test_writes_are_eagers(fn):
    assert_same_as_eager(fn, floats(4, 4), floats(4))


def test_writes_without_gradients():
    def pieces(x, v):
        for number, piece in enumerate([*x.split([1, 3]), *x.split(3, 1), *x.unbind(1)]):
            piece += number
        x.contiguous().add_(1)

    v = floats(4).detach()
    for fn in (_duplicates, pieces):
        f = Interpreted(fn)
        for x in (floats(4, 4), floats(4, 8)[:, ::2], floats(4, 4).t()):
            assert_same_as_eager(fn, x.detach(), v, compiled=f)


def test_a_counter_in_a_tensor_counts():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            return x * self.calls

    model = Counting()
    f = Interpreted(model)
    assert [f(torch.ones(2, requires_grad=True))[0].item() for _ in range(3)] == [1, 2, 3]
    assert not model.calls.requires_grad
    assert type(model.calls) is torch.Tensor


def _forces(x, w):
    position = x.detach().requires_grad_()
    energy = F.layer_norm(torch.tanh(position[IDS] * w).exp(), [3]).pow(3).sum()
    return torch.autograd.grad(energy, position, create_graph=True)[0]


def _under_no_grad(x, w):
    with torch.no_grad():
        scale, row = (x * w).sum(), x[0]
    return x * scale + row[1:].sum()


@pytest.mark.parametrize(
    "fn",
    [
        _forces,
        _under_no_grad,
        lambda x, w: x * x.detach() + w.data * w,
        lambda x, w: w * torch.autograd.grad((x * w).exp().sum(), x)[0],
        lambda x, w: torch.func.grad(lambda y: torch.tanh(y[IDS] * w).sum())(x),
        lambda x, w: torch.func.jvp(lambda y: (y[IDS] * w).exp(), (x,), (x * 2,))[1],
        lambda x, w: torch.func.vmap(lambda row: (row * w)[IDS[1::2]])(x),
        lambda x, w: torch.func.hessian(lambda v: (x[IDS] * v).sin().sum())(w),
        pytest.param(
            lambda x, w: checkpoint(lambda y: (y * w).exp(), x, use_reentrant=False),
            marks=pytest.mark.skipif(torch.__version__ < "2.13", reason="it is a custom function"),
        ),
        lambda x, w: F.embedding(IDS, x * w, padding_idx=3),
    ],
)
def test_gradients_stop_where_eagers_do(fn):
    assert_same_as_eager(fn, floats(4, 3), floats(3))


def test_a_transform_inside_sees_captured_parameters():
    layer = nn.Linear(3, 1).double()
    fn = torch.func.grad(lambda x: layer(x).tanh().sum())
    x = floats(4, 3)
    found = [torch.autograd.grad(f(x).square().sum(), layer.weight) for f in (Interpreted(fn), fn)]
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_trace_does_not_keep_the_callers_grad_mode(mode):
    f, x = Interpreted(lambda a: a[IDS].exp()), floats(4, 3)
    with mode():
        f(x.clone())
    assert_same_as_eager(f.fn, x, compiled=f)


def test_a_branch_on_requires_grad_is_guarded():
    f = Interpreted(lambda x: x * 2 if x.requires_grad else x.detach())
    f(floats(3).detach())
    assert_same_as_eager(f.fn, floats(3), compiled=f)


def _masked_update(x, i):
    y, keep = x.clone(), i > 0
    y[keep] = x[keep].exp()
    return y


def _masked_last(x, i):
    y = torch.ones_like(x)
    y[i[i != 3]] = x[i != 3]
    return y


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, i: x[x > 0].log().sum(),
        lambda x, i: (x[i > 0] @ x[:3]).mean(0),
        lambda x, i: x[i > 0].t() @ x[i > 0],
        lambda x, i: x[i > 0].amax(0) * x[i > 0].shape[0],
        lambda x, i: x.masked_select(x < 0).softmax(0).square().sum(),
        lambda x, i: x[(i - 1)[i > 0]].sum(0),
        lambda x, i: x.index_add(0, i[i > 0], x[i > 0].view(-1, 3, 1).squeeze(2)),
        lambda x, i: x.index_reduce(0, i[i > 0], x[i > 0], "mean", include_self=False),
        lambda x, i: x.index_add(0, torch.cat([i[i > 0], i]), torch.cat([x[i > 0], x])),
        lambda x, i: x[(i > 0).nonzero()[:, 0]].sum(),
        lambda x, i: F.cross_entropy(x[(kept := i < 3)], i[kept]),
        pytest.param(
            lambda x, i: F.cross_entropy(x[i < 3], i[i < 3]),
            marks=pytest.mark.skipif(torch.__version__ < "2.13", reason="it compares the counts"),
        ),
        lambda x, i: x[x > 0].cumsum(0).sum(),
        lambda x, i: x[x > 0].flip(0)[0],
        _masked_update,
        _masked_last,
    ],
)
def test_a_mask_whose_count_does_not_show_in_the_result(fn):
    assert_same_as_eager(fn, floats(4, 3), IDS)


@pytest.mark.parametrize(
    "fn, complaint",
    [
        (lambda x: x.cummax(0).values + 1, "aten.cummax"),
        (lambda x: torch.from_numpy(x.detach().numpy()), "numpy"),
        (lambda x: x.sum().backward(), "backward"),
        (lambda x: x @ x, "4"),
    ],
)
def test_an_error_says_what_and_where(fn, complaint):
    with pytest.raises(idxc.IdxcError, match=complaint) as raised:
        idxc.import_fx(fn, (floats(4, 3),))
    assert f"test_import_tracing.py:{fn.__code__.co_firstlineno}" in str(raised.value)


def test_an_unsupported_op_whose_result_is_unused_does_no_harm():
    assert_same_as_eager(lambda x: (x.cummax(0), x + 1)[1], floats(3))
