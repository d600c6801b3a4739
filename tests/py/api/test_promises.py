"""Eager's values, side effects, aliasing, errors and gradients, by every way in."""

import random
import re
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from backend_checks import fresh_dynamo, indexing_ops, parameter  # noqa: F401
from derivative_cases import interpreted  # noqa: F401
from torch import nn
from torch import tensor as T
from torch.autograd import forward_ad, grad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_geometric import EdgeIndex, Index
from torch_geometric.data import HeteroData
from torch_geometric.nn import GATConv, SAGEConv, global_add_pool

import idxc

EAGERS = {"fallback_random": True}  # test_random_numbers.py has the numbers that kernels draw
WAYS = {
    "backend": lambda fn: torch.compile(fn, backend="idxc", options={"rest": "eager", **EAGERS}),
    "guarded": lambda fn: idxc.compile(fn, **EAGERS),
    "pure": lambda fn: idxc.compile(fn, pure=True, **EAGERS),
}
every_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
by_dynamo = pytest.mark.parametrize("way", [*WAYS.values()][:2], ids=[*WAYS][:2])
on_interpreter = pytest.mark.usefixtures("interpreted")
takes_over = pytest.mark.filterwarnings("ignore:.*cannot be recorded as pure")
# Before torch 2.13 a checkpoint is a custom function, which `pure=True` hands to Dynamo.
takes_over_a_checkpoint = takes_over if torch.__version__ < "2.13" else lambda test: test
IDS = T([2, 0, 2, 1])


@pytest.fixture(autouse=True)
def nothing_falls_back(request, recwarn):
    yield
    allowed = [
        mark.args[0].removeprefix("ignore:") for mark in request.node.iter_markers("filterwarnings")
    ]
    for text in (str(warning.message) for warning in recwarn):
        if re.search("cannot be recorded as pure|Dynamo fails|idxc leaves", text):
            assert any(re.match(pattern, text) for pattern in allowed), text


def agrees(way, scenario):
    """`scenario(compile)` gives the same by this way in as with no compiler."""
    found = []
    for compile in (way, lambda fn: fn):
        torch.manual_seed(0)
        random.seed(0)
        found.append(scenario(compile))
    assert_close(*found, equal_nan=True)
    return found[0]


def with_second_derivatives(y, *sources):
    first = grad(y.sin().sum(), sources, create_graph=True, materialize_grads=True)
    return y, first, grad(sum(g.square().sum() for g in first), sources, materialize_grads=True)


def doubles(*shape):
    return parameter(*shape, dtype=torch.float64)


# --- subclasses ---


@every_way
def test_pygs_index(way):
    x, i, ours = T([1.0, 2, 3]), Index([2, 0]), way(lambda x, i: x[i] * 2)
    assert ours(x, i).tolist() == [6, 2]
    assert ours(x, Index([1, 1])).tolist() == [4, 4]
    assert indexing_ops(lambda: ours(x, i)) == []


@every_way
@pytest.mark.parametrize("make", [lambda: SAGEConv(4, 4), lambda: GATConv(4, 2, heads=2)])
def test_pygs_layers_on_an_edge_index(way, make):
    def scenario(compile):
        layer, x = make(), parameter(5, 4)
        edges = EdgeIndex(torch.randint(5, (2, 11)), sparse_size=(5, 5))
        ours = compile(layer)
        found = grad(ours(x, edges).square().sum(), [x, *layer.parameters()])
        assert compile is not way or indexing_ops(lambda: ours(x, edges).sum().backward()) == []
        return found

    agrees(way, scenario)


class Doubled(torch.Tensor):
    """Its elements are twice those of the tensor that it holds, and it has no memory."""

    @staticmethod
    def __new__(cls, half):
        made = torch.Tensor._make_wrapper_subclass(cls, half.shape, dtype=half.dtype)
        made.half = half
        return made

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        unwrap = lambda t: t.half * 2  # noqa: E731
        args, kwargs = torch.utils._pytree.tree_map_only(cls, unwrap, (args, kwargs or {}))
        return op(*args, **kwargs)


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("wrap", [Index, Doubled, lambda i: i.as_subclass(Tagged)])
def test_the_library_reads_a_subclass_by_its_elements(wrap):
    x, i = torch.randn(3, 2), wrap(T([1, 0, 1]))
    plain = T(i.tolist() if wrap is not Doubled else [2, 0, 2])
    assert_close(idxc.group_index_select([x], [i])[0], x[plain])
    found = idxc.scatter.scatter_sum(x, i, 0, dim_size=3)
    assert_close(found, torch.zeros(3, 2).index_add(0, plain, x))


@every_way
@takes_over
@pytest.mark.parametrize("wrap", [Doubled, lambda x: x.as_subclass(Tagged)])
def test_other_subclasses(way, wrap):
    x = wrap(torch.randn(3, 2))
    found, wanted = (f(x) for f in (way(lambda x: x[IDS] + 1), lambda x: x[IDS] + 1))
    assert type(found) is type(wanted)
    assert found.tolist() == wanted.tolist()


# --- numbers, and ops with no rule ---


@on_interpreter
@every_way
@pytest.mark.parametrize("numbers", [[1, 2, -1, 0, -7, 3], [k / 7 - 1 for k in range(20)]])
def test_a_number_that_changes_costs_one_more_build(way, numbers, built):
    x, ours = torch.randn(3), way(lambda x, k: x[IDS] * k + k)
    for k in numbers:
        assert_close(ours(x, k), x[IDS] * k + k)
    assert len(built) == 2


@on_interpreter
@every_way
def test_a_position_that_changes_sign(way):
    def fn(x, k):
        return x[IDS][k] + x[IDS][k:].sum() + x[IDS].roll(k)

    x, ours = torch.randn(3), way(fn)
    for k in (1, 2, -1, -3, 0):
        assert_close(ours(x, k), fn(x, k))


@on_interpreter
@every_way
@takes_over
@pytest.mark.parametrize(
    "op",
    [
        torch.lgamma,
        lambda m: torch.det(m[1:]),
        lambda m: torch.linalg.inv(m[1:] + 3 * torch.eye(3)),
        lambda m: m.sort(1).values.cumprod(1),
        lambda m: m[m > 0].std(),
        lambda m: m[m[:, 0] > 0].cumsum(0),
        lambda m: global_add_pool(m, T([0, 0, 1, 2])),
        lambda m: m * torch.from_numpy(m.detach().numpy() > 0),
        lambda m: torch.fft.rfft(m).abs(),
        lambda m: m if m.sum() > 0 else -m,
    ],
)
def test_torch_runs_one_op_and_the_rest_stays_compiled(way, op):
    def fn(x):
        scale = op(x[IDS] + torch.eye(4, 3)).sum()
        return x.index_add(0, IDS, x[IDS] * scale)

    def scenario(compile):
        x, ours = doubles(3, 3), compile(fn)
        found = with_second_derivatives(ours(x), x)
        assert compile is not way or "aten::index_add" not in indexing_ops(lambda: ours(x))
        return found

    agrees(way, scenario)


class WithScript(nn.Module):
    def __init__(self):
        super().__init__()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self.inner = torch.jit.script(nn.Linear(2, 2).double())

    def forward(self, x):
        return x.index_add(0, IDS, self.inner(x[IDS]).tanh())


class Unsized(tuple):
    """As e3nn's `Irrep`."""

    def __len__(self):
        raise NotImplementedError


class WithUnsized(nn.Module):
    def __init__(self):
        super().__init__()
        self.kind = Unsized((1, -1))

    def forward(self, x):
        return x[IDS] * self.kind[1]


@on_interpreter
@every_way
@takes_over
def test_a_torchscript_submodule(way):
    def scenario(compile):
        model, x = WithScript(), doubles(3, 2)
        return with_second_derivatives(compile(model)(x), x, *model.parameters())

    agrees(way, scenario)


@on_interpreter
@pytest.mark.filterwarnings("ignore:Dynamo fails")
@pytest.mark.parametrize("pure", [False, True])
def test_python_that_dynamo_cannot_read(pure):
    x = doubles(3)
    assert_close(idxc.compile(WithUnsized(), pure=pure)(x), -x[IDS])


# --- Python state ---


@on_interpreter
@every_way
@takes_over
def test_each_batch_is_read(way):
    ours = way(lambda data, i: data["paper"].x[i])
    for value in (1.0, 2.0):
        data = HeteroData()
        data["paper"].x = torch.full((3,), value)
        assert ours(data, IDS).tolist() == [value] * 4


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(T([1.0, 2, 3, 4]))
        self.temperature, self.k, self.position = 1.0, 0, 0
        self.register_buffer("keys", torch.zeros(3))

    def scale(self, x):
        return x / self.temperature

    def forward(self, key):
        self.keys[self.position] = key
        self.position += 1
        self.aux_loss = self.weight[IDS].square().sum()
        return self.scale(self.weight[IDS + self.k])


@on_interpreter
@every_way
@takes_over
def test_attributes_are_read_and_written(way):
    def scenario(compile):
        model = Stateful()
        ours, found = compile(model), []
        for key, temperature, k in ((1, 1, 0), (2, 0.1, 0), (3, 0.1, 1)):
            model.temperature, ours.k = temperature, k
            y = ours(T(float(key)))
            found.append((y, grad(y.sum() + model.aux_loss, model.weight)))
        return found, model.keys

    assert agrees(way, scenario)[1].tolist() == [1, 2, 3]


@on_interpreter
@by_dynamo
def test_globals_closures_hooks_and_pythons_random_numbers(way):
    def scenario(compile):
        model, shift, found = nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.5)), torch.ones(2), []
        ours, x = compile(lambda x: model(x[IDS]) + shift * random.random()), torch.randn(3, 2)
        for _ in range(2):
            found.append(ours(x))
            shift, model[1].p = shift + 1, 0.25
        return found

    agrees(way, scenario)


@on_interpreter
@every_way
def test_containers_are_the_callers_own(way):
    def fn(data, log):
        data["energy"] = data["pos"][IDS].square().sum()
        log.append(data["energy"] * 2)
        return data

    ours, log = way(fn), []
    for count in (1, 2):
        data = {"pos": (pos := parameter(3))}
        assert ours(data, log) is data and data["pos"] is pos and len(log) == count
        assert_close(grad(log[-1], pos)[0], 4 * pos * T([1, 1, 2]))


def test_first_calls_on_two_threads_change_no_setting():
    def call(pure):
        x = torch.randn(1, 2, 3, 4)
        attend = lambda x: F.scaled_dot_product_attention(x, x, x)[0, 0][IDS]  # noqa: E731
        barrier.wait()
        errors.append((idxc.compile(attend, pure=pure)(x) - attend(x)).abs().max())

    barrier, errors, limit = threading.Barrier(4), [], torch._dynamo.config.recompile_limit
    threads = [threading.Thread(target=call, args=(k < 2,)) for k in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert len(errors) == 4 and max(errors) < 1e-5
    assert torch.backends.cuda.flash_sdp_enabled() and "len" not in globals()
    assert torch._dynamo.config.recompile_limit == limit
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()


# --- autograd ---


@on_interpreter
@every_way
def test_enable_grad_under_no_grad(way):
    def fn(x):
        with torch.enable_grad():
            y = x[T([0, 0])] * 2
        return y, x[T([1])] * 3

    x = parameter(2)
    with torch.no_grad():
        y, z = way(fn)(x)
    assert grad(y.sum() + x.sum(), x)[0].tolist() == [5, 1] and not z.requires_grad


@on_interpreter
@every_way
def test_a_view_under_no_grad_keeps_the_flag_and_passes_no_gradient(way):
    def fn(x):
        y, z = x[T([0, 0])] * 2, x[T([1])] * 3
        with torch.no_grad():
            return y, y[None], z[None]

    x = parameter(2)
    y, shared, alone = way(fn)(x)
    assert shared.requires_grad and alone.requires_grad
    assert grad(y.sum() + shared.sum() + alone.sum(), x)[0].tolist() == [4, 0]


@on_interpreter
@every_way
@pytest.mark.parametrize("new", [lambda x: torch.zeros(3), lambda x: (x * 0).detach()])
@pytest.mark.parametrize(("with_whole", "wanted"), [(False, [3, 0, 0]), (True, [6, 0, 3])])
def test_a_part_of_a_tensor_that_a_write_gave_its_gradient(way, new, with_whole, wanted):
    def fn(x, i):
        y = new(x)
        y[i] = x[i] * 3
        return [y[:2], y] if with_whole else [y[:2]]

    x = parameter(3)
    results = way(fn)(x, T([0, 2]))
    assert grad(sum(t.sum() for t in results), x)[0].tolist() == wanted
    assert results[0].data_ptr() == results[-1].data_ptr()


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, g):
        return g * 2


@on_interpreter
@every_way
@pytest.mark.filterwarnings("ignore:.*pure")
@pytest.mark.parametrize("between", [lambda y: y.register_hook(lambda g: g * 10), Twice.apply])
def test_the_last_write_to_an_attribute_holds(way, between):
    class Model(torch.nn.Module):
        def forward(self, x):
            y = x[T([0, 0])] * 2
            self.state = 1
            between(y)
            self.state = 2
            return y * self.state

    model = Model()
    model.state = 0
    assert way(model)(torch.ones(2, requires_grad=True)).tolist() == [4, 4] and model.state == 2


@on_interpreter
@every_way
@pytest.mark.parametrize("is_outer", [False, True])
def test_a_tangent_passes_through_no_grad(way, is_outer):
    def fn(x):
        with torch.set_grad_enabled(torch.is_grad_enabled() and is_outer):
            y = x[IDS].exp()
        return y * x[IDS]

    def scenario(compile):
        with forward_ad.dual_level(), torch.set_grad_enabled(not is_outer):
            dual = forward_ad.make_dual(torch.randn(3), torch.randn(3))
            return tuple(forward_ad.unpack_dual(compile(fn)(dual)))

    agrees(way, scenario)


@on_interpreter
@every_way
@takes_over
@pytest.mark.parametrize("is_early", [False, True])
def test_a_hook_sees_every_use(way, is_early):
    def fn(x):
        m = x[T([0, 0, 1])]
        square = m * m if is_early else None
        m.register_hook(lambda g: g * 10)
        return (square if is_early else m * m).sum()

    x = T([1.0, 2], requires_grad=True)
    assert grad(way(fn)(x), x)[0].tolist() == [40, 40]


@on_interpreter
@every_way
def test_a_gradient_with_respect_to_a_result(way):
    def fn(x):
        between = x[IDS] * 2
        return between, between.t(), (between.square() + x[IDS]).sum()

    def scenario(compile):
        between, _, total = compile(fn)(doubles(3, 2))
        return grad(total, between)

    agrees(way, scenario)


@on_interpreter
@every_way
def test_requires_grad_set_inside(way):
    def fn(p):
        p.requires_grad_()
        strain = torch.zeros(()).requires_grad_()
        return (p[IDS] * (1 + strain)).square().sum(), strain

    def scenario(compile):
        ours, found = compile(fn), []
        for p in torch.randn(2, 3).unbind():
            energy, strain = ours(p := p.clone())
            found.append(grad(energy, (p, strain)))
        return found

    agrees(way, scenario)


class Forces(nn.Module):
    def __init__(self, differentiates):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(1, 4), nn.LayerNorm(4), nn.SiLU(), nn.Linear(4, 1))
        self.differentiates = differentiates

    def forward(self, pos, i, j):
        distance = (pos[i] - pos[j]).norm(dim=1, keepdim=True)
        energy = pos.new_zeros(len(pos), 1).index_add(0, i, self.net(distance)).square().sum()
        return grad(energy, pos, create_graph=True)[0] if self.differentiates else energy


@every_way
@pytest.mark.parametrize("inside", [False, True])
def test_training_on_forces(way, inside, request):
    if not inside:
        request.getfixturevalue("interpreted")

    def scenario(compile):
        model, found = Forces(inside).double(), []
        ours = compile(model)

        def step(pos):
            i = torch.arange(len(pos))
            result = ours(pos, i, (i + 1) % len(pos))
            forces = result if inside else grad(result, pos, create_graph=True)[0]
            return grad(forces.square().sum(), [*model.parameters()])

        found = [step(doubles(5, 3)) for _ in range(2)]
        assert compile is not way or indexing_ops(lambda: step(doubles(5, 3))) == []
        return found

    agrees(way, scenario)


@on_interpreter
@every_way
def test_a_gradient_penalty_and_a_hessian_vector_product(way):
    def penalty(real, fake, w):
        mixed = 0.3 * real + 0.7 * fake
        (slope,) = grad((mixed[IDS] @ w).tanh().sum(), mixed, create_graph=True)
        return (slope.norm(dim=1) - 1).square().mean()

    def scenario(compile):
        real, fake, w = doubles(3, 2), doubles(3, 2), doubles(2, 2)
        loss = compile(lambda w: (real[IDS] @ w).tanh().square().sum())
        product = torch.autograd.functional.hvp(loss, w, torch.randn(2, 2).double())
        return grad(compile(penalty)(real, fake, w), (fake, w)), product

    agrees(way, scenario)


class Scaled(torch.autograd.Function):
    """Its backward is not its forward's derivative."""

    @staticmethod
    def forward(ctx, x, i):
        ctx.save_for_backward(x, i)
        return x[i].square()

    @staticmethod
    def backward(ctx, g):
        x, i = ctx.saved_tensors
        return torch.zeros_like(x).index_add(0, i, 7 * g * x[i]), None


@on_interpreter
@every_way
@takes_over
def test_a_custom_backward(way):
    def scenario(compile):
        x, ours = doubles(3), compile(lambda x: Scaled.apply(x.exp(), IDS) * x[IDS])
        found = with_second_derivatives(ours(x), x)
        assert compile is not way or indexing_ops(lambda: ours(x).sum().backward()) == []
        return found

    agrees(way, scenario)


@on_interpreter
@every_way
def test_a_first_call_inside_a_checkpoint(way):
    def scenario(compile):
        x = doubles(3)
        y = checkpoint(compile(lambda x, i: x[i].exp() * x[i]), x, IDS, use_reentrant=False)
        return with_second_derivatives(y, x)

    agrees(way, scenario)


@on_interpreter
@every_way
@takes_over_a_checkpoint
def test_a_checkpointed_dropout_has_one_mask(way):
    def fn(x):
        y = checkpoint(lambda x: F.dropout(x[IDS], 0.5), x, use_reentrant=False)
        return y, grad(y.sum(), x)[0]

    agrees(way, lambda compile: (compile(fn)(doubles(3, 8)), torch.rand(2)))


TRANSFORMS = {
    "grad": lambda f, x: torch.func.grad(lambda x: f(x * 2).sum())(x),
    "vmap": lambda f, x: torch.vmap(f, in_dims=2)(torch.stack([x, x + 1], 2)),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x.cos(),)),
    "jacrev": lambda f, x: torch.func.jacrev(f)(x),
    "hessian": lambda f, x: torch.func.hessian(lambda x: f(x).square().sum())(x),
}


@on_interpreter
@pytest.mark.parametrize("pure", [False, True])
@pytest.mark.parametrize("has_break", [False, True])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_around_idxc_compile_stay_on_its_kernels(name, has_break, pure):
    def fn(x):
        rows = x[IDS].sin()
        if has_break:
            torch._dynamo.graph_break()
        return x.index_add(0, IDS, rows.cummax(1).values * x[IDS])

    x, ours = torch.randn(3, 2).double(), idxc.compile(fn, pure=pure)
    assert_close(TRANSFORMS[name](ours, x), TRANSFORMS[name](fn, x))
    ops = indexing_ops(lambda: TRANSFORMS[name](ours, x))
    assert not {"aten::index", "aten::index_add"} & set(ops)


@on_interpreter
@every_way
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_inside(way, name):
    def scenario(compile):
        w, x = doubles(2), torch.randn(3, 2).double()
        ours = compile(lambda x: TRANSFORMS[name](lambda x: (x[IDS] * w).tanh(), x))
        y = torch.utils._pytree.tree_leaves(ours(x))[-1]
        assert compile is not way or indexing_ops(lambda: ours(x)) == []
        return with_second_derivatives(y, w)

    agrees(way, scenario)


@on_interpreter
@pytest.mark.parametrize("pure", [False, True])
def test_per_sample_gradients_of_a_compiled_model(pure):
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 1))

    def per_sample(model):
        def loss(weights, ids):
            return torch.func.functional_call(model, weights, ids).square().sum()

        weights = {name: p.detach() for name, p in model.named_parameters()}
        return torch.vmap(torch.func.grad(loss), (None, 0))(weights, IDS.view(2, 2))

    assert_close(per_sample(idxc.compile(model, pure=pure)), per_sample(model))


# --- random numbers, aliasing and errors ---


@on_interpreter
@every_way
def test_random_numbers_are_eagers(way):
    def fn(x):
        torch.rand(3)  # unused, but it moves the generator on
        rows = F.dropout(x.t()[:, IDS], 0.5) + torch.randn_like(x.t())[:, :1]
        return torch.bernoulli(rows.sigmoid()) * rows * torch.rand(4)

    def scenario(compile):
        ours, x = compile(fn), doubles(3, 5)
        return [with_second_derivatives(ours(x), x) for _ in range(2)], torch.rand(2)

    agrees(way, scenario)


@on_interpreter
@every_way
def test_results_alias_as_in_eager(way):
    def fn(x):
        rows = x[IDS]
        return rows, rows[1], rows.detach(), x[IDS], x, x.t()[0], x.contiguous(), x.clone()

    def scenario(compile):
        x = torch.randn(3, 2)
        results = compile(fn)(x)
        for k, result in enumerate(results):
            result.add_(2**k)
        return (
            results,
            x,
            [r is x for r in results],
            [(r.stride(), r.storage_offset()) for r in results],
        )

    agrees(way, scenario)


@on_interpreter
@every_way
@pytest.mark.filterwarnings("ignore:idxc leaves the ops")
def test_a_write_shows_in_an_argument_that_overlaps(way):
    def scenario(compile):
        ours, found = compile(lambda a, b: a.mul_(2)[IDS] + b[IDS]), []
        for parts in (lambda x: (x[:3], x[3:]), lambda x: (x[:3], x[1:4]), lambda x: (x[:3],) * 2):
            x = torch.randn(6)
            found.append((ours(*parts(x)), x))
        return found

    agrees(way, scenario)


@on_interpreter
@every_way
def test_a_table_that_is_updated_after_it_is_read(way):
    def fn(table, gate):
        read = table[IDS] * gate
        with torch.no_grad():
            table.mul_(0.5).index_add_(0, IDS, read)
        return read

    def scenario(compile):
        table, gate = doubles(3), doubles(4)
        return with_second_derivatives(compile(fn)(table, gate), table, gate), table

    agrees(way, scenario)


@every_way
def test_errors_are_raised(way):
    with pytest.raises(RuntimeError, match=r"index 5 .* size 3"):
        way(lambda i: F.one_hot(i, 3))(T([0, 5]))
    with pytest.raises(torch.linalg.LinAlgError):
        way(lambda x: torch.linalg.inv(x[T([0, 0])]))(torch.ones(2, 2))
    with pytest.raises(RuntimeError, match="leaf"):
        way(lambda x: x.index_add_(0, IDS, x[IDS].detach()))(parameter(3))


@pytest.mark.parametrize("pure", [False, True])
def test_a_call_with_a_mistake_raises_eagers_error_and_spoils_nothing(pure):
    ours = idxc.compile(lambda x: x[IDS][:, 2], pure=pure)
    with pytest.raises(IndexError, match="index 2 is out of bounds for dimension 1 with size 2"):
        ours(torch.ones(3, 2))
    assert ours(torch.ones(3, 3)).tolist() == [1] * 4
    assert indexing_ops(lambda: ours(torch.ones(3, 3))) == []


class Steeper(torch.autograd.Function):
    """Its derivatives are not those of its forward."""

    generate_vmap_rule = True
    forward = staticmethod(lambda x: x * 1)
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, g: 2 * g)


class SteeperBothWays(Steeper):
    jvp = staticmethod(lambda ctx, t: 3 * t)


@takes_over
@every_way
@on_interpreter
def test_a_custom_functions_derivatives_under_transforms(way):
    def scenario(compile):
        x, func = torch.ones(3), torch.func
        f, g = (
            compile(lambda x: Steeper.apply(x)[IDS]),
            compile(lambda x: SteeperBothWays.apply(x)[IDS]),
        )
        found = [g(x), func.grad(lambda x: f(x).sum())(x), func.jvp(g, (x,), (x,))]
        found.append(func.grad(lambda x: func.vmap(f)(x).sum())(x[None]))
        with forward_ad.dual_level():
            found.append(forward_ad.unpack_dual(g(forward_ad.make_dual(x, x))).tangent)
        with pytest.raises(NotImplementedError):
            func.jvp(f, (x,), (x,))
        return found

    agrees(way, scenario)


@takes_over
@every_way
@on_interpreter
def test_a_custom_function_of_one_tensor_twice(way):
    class Product(torch.autograd.Function):
        forward = staticmethod(lambda ctx, a, b: a * b)
        backward = staticmethod(lambda ctx, g: (g, 10 * g))

    x = parameter(3)
    assert grad(way(lambda x: Product.apply(y := x[IDS], y))(x).sum(), x)[0].tolist() == [
        11,
        11,
        22,
    ]
