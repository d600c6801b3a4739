"""What training loops do to a compiled function."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from backend_checks import (
    check,
    compiled,
    fresh_dynamo,  # noqa: F401
    indexing_ops,
    parameter,
    profiled,
    saved_shapes,
    smoothed,
    step,
)
from ranks import torchrun
from torch.utils.checkpoint import checkpoint

import idxc

NODES, EDGES, WIDTH = 7, 23, 4


def layer(x, w, source, target):
    return torch.zeros_like(x).index_add(0, target, (x @ w)[source].to(x.dtype))


def graph(nodes=NODES, edges=EDGES):
    ends = torch.randint(nodes, (2, edges))
    return parameter(nodes, WIDTH), parameter(WIDTH, WIDTH), ends[0].clone(), ends[1].clone()


def squares(x, i):
    return x[i] * x[i]


def test_once_sizes_are_dynamic_nothing_more_is_built(built):
    ours = compiled(layer)
    check(ours, layer, *graph(7, 23))
    check(ours, layer, *graph(9, 31))
    assert len(built) == 4
    with torch.compiler.set_stance("fail_on_recompile"):
        for nodes, edges in ((11, 5), (300, 2000), (2, 2)):
            check(ours, layer, *graph(nodes, edges))
    assert len(built) == 4
    check(ours, layer, *graph(5, 0))
    check(ours, layer, *graph(1, 1))


def test_a_size_that_only_an_argument_gives():
    def fn(x, i, count):
        return x.new_zeros(count + 1, x.size(1)).index_add(0, i, x) / x.size(0)

    ours = compiled(fn, dynamic=True)
    for entries, count in ((6, 3), (9, 12)):
        check(ours, fn, parameter(entries, WIDTH), torch.randint(count, (entries,)), count)


def test_graph_breaks():
    def fn(x, w, source, target):
        hidden = layer(x, w, source, target)
        torch._dynamo.graph_break()
        return layer(hidden, w, target, source)

    args, ours = graph(), compiled(fn, fullgraph=False)
    check(ours, fn, *args)
    assert indexing_ops(lambda: step(ours, *args)) == []


def test_backward_inside_the_compiled_function():
    def train(x, w, source, target):
        layer(x, w, source, target).square().sum().backward()

    args = graph()
    (wanted,) = torch.autograd.grad(layer(*args).square().sum(), args[1])
    compiled(train, fullgraph=False)(*args)
    torch.testing.assert_close(args[1].grad, wanted)


def test_autocast():
    def fn(x, w, source, target):
        with torch.autocast("cpu", enabled=False):
            exact = x @ w
        return (x @ w)[source], exact[target]

    args, ours = graph(), compiled(fn)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        half, single = ours(*args)
        wanted = fn(*args)
    assert (half.dtype, single.dtype) == (torch.bfloat16, torch.float32)
    torch.testing.assert_close((half, single), wanted)
    found = torch.autograd.grad(half.sum() + single.sum(), args[:2])
    exact = torch.autograd.grad(sum(out.sum() for out in fn(*args)), args[:2])
    torch.testing.assert_close(found, exact, atol=0.3, rtol=0.03)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    ours = compiled(layer)
    with mode():
        x, w, source, target = graph()
        for _ in range(2):
            found = ours(x, w, source, target)
            assert not found.requires_grad
            torch.testing.assert_close(found, layer(x, w, source, target))
            target.copy_(target.roll(1))


def test_a_result_without_history():
    def fn(x, w, source, target):
        with torch.no_grad():
            return layer(x, w, source, target) @ w

    assert not compiled(fn)(*graph()).requires_grad


def test_in_place_updates_of_an_input():
    def fn(table, i, values):
        old = table[i]
        table[i] += values
        table.index_add_(0, i, old)
        return old + table[i]

    table, i, values = torch.randn(NODES, WIDTH), torch.tensor([4, 1, 5]), torch.randn(3, WIDTH)
    twin, ours = table.clone(), compiled(fn)
    for _ in range(2):
        torch.testing.assert_close(ours(table, i, values), fn(twin, i, values))
        torch.testing.assert_close(table, twin)


@pytest.mark.parametrize("reads_old_rows_late", [False, True])
def test_a_few_rows_of_a_large_input_are_updated_in_place(reads_old_rows_late):
    def fn(table, i, values):
        old = table.clone() if reads_old_rows_late else table[i]
        table[i] = values + table[i]
        table.index_add_(0, i, values)
        return old[:3] + table[i]

    table, i, values = torch.randn(70_000, 4), torch.tensor([2, 1, 9]), torch.randn(3, 4)
    twin, ours = table.clone(), compiled(fn, strict=False)
    torch.testing.assert_close(ours(table, i, values), fn(twin, i, values))
    torch.testing.assert_close(table, twin)
    assert not idxc.explain(fn, table, i, values).left
    largest = max(event.cpu_memory_usage for event in profiled(lambda: ours(table, i, values)))
    assert largest < table.nbytes or reads_old_rows_late


class Dense(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: gradient.to_dense())


@pytest.mark.parametrize(
    "loss",
    [
        lambda y: y.sgn().sum(),
        lambda y: torch.complex(y, y).conj().imag.sum(),
        lambda y: F.embedding(torch.tensor([1, 1]), y, sparse=True).sum(),
    ],
    ids=["zero", "negated", "sparse"],
)
def test_tangents_that_are_not_plain_memory(loss):
    ours = compiled(squares)
    args = parameter(NODES, WIDTH), graph()[2]
    check(lambda *a: loss(ours(*a)), lambda *a: loss(Dense.apply(squares(*a))), *args)


@pytest.mark.parametrize("tracked", [False, True])
def test_a_gather_from_an_updated_input_is_not_recomputed(tracked):
    def fn(memory, gate, i):
        read = memory[i] * gate
        memory.mul_(2)
        return read

    def run(function):
        return lambda memory, gate, i: function(memory + 0, gate, i)

    args = torch.randn(NODES, WIDTH, requires_grad=tracked), parameter(WIDTH), graph()[2]
    check(run(compiled(fn)), run(fn), *args)


def test_activation_checkpointing():
    def fn(x, w, source, target):
        def block(x):
            return layer(layer(x, w, source, target).tanh(), w, source, target)

        return checkpoint(block, x, use_reentrant=False)

    args, ours = graph(), compiled(fn)
    check(ours, fn, *args)
    assert saved_shapes(ours, *args).count((NODES, WIDTH)) == 1
    assert indexing_ops(lambda: step(ours, *args)) == []


def test_a_compiled_function_inside_a_checkpoint():
    ours = compiled(layer)
    check(lambda *args: checkpoint(ours, *args, use_reentrant=False), layer, *graph())


@pytest.mark.parametrize("rest", ["eager", "inductor"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.nn.Embedding(NODES, WIDTH, sparse=True),
        lambda: torch.nn.Embedding(NODES, WIDTH, sparse=True, padding_idx=2),
        lambda: torch.nn.EmbeddingBag(NODES, WIDTH, sparse=True, mode="mean"),
    ],
)
def test_sparse_embeddings_keep_their_sparse_gradient(make, rest):
    table, ids = make(), torch.randint(NODES, (5, 3))

    def fn(ids):
        return table(ids).sin()

    ours = compiled(fn, fullgraph=False, rest=rest, strict=False)
    found, wanted = (torch.autograd.grad(f(ids).sum(), table.weight)[0] for f in (ours, fn))
    assert found.is_sparse
    torch.testing.assert_close(found.to_dense(), wanted.to_dense())


def test_transforms_inside_the_compiled_function():
    fn = torch.func.grad(lambda x, i: (x[i] ** 3).sum())
    found = compiled(fn)(torch.tensor([1.0, 2, 3]), torch.tensor([0, 0, 2]))
    assert found.tolist() == [6, 0, 27]


class TestAutogradsErrors:
    def call(self):
        self.x, self.i = parameter(NODES, WIDTH), graph()[2]
        result = compiled(squares)(self.x, self.i)
        assert result.grad_fn.name() == "CompiledBackward"
        return result.sum()

    def test_double_backward(self):
        (gradient,) = torch.autograd.grad(self.call(), self.x, create_graph=True)
        torch.testing.assert_close(
            gradient, *torch.autograd.grad(squares(self.x, self.i).sum(), self.x)
        )
        gradient.sum().backward()
        torch.testing.assert_close(self.x.grad[:, 0], 2.0 * self.i.bincount(minlength=NODES))

    def test_a_saved_tensor_is_changed(self):
        loss = self.call()
        self.i.zero_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    def test_a_second_backward_needs_retain_graph(self):
        loss = self.call()
        first = torch.autograd.grad(loss, self.x, retain_graph=True)
        torch.testing.assert_close(torch.autograd.grad(loss, self.x), first)
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()


def test_unused_results_and_inputs():
    def fn(x, unused, i):
        return x[i], x[i].exp(), i[i], unused.detach()[i]

    x, leaf, i = parameter(NODES, WIDTH), parameter(NODES, WIDTH), graph()[2]
    first, _, ids, constant = compiled(fn)(x, leaf * 2, i)
    assert not constant.requires_grad
    assert torch.equal(ids, i[i])
    first.sum().backward()
    torch.testing.assert_close(x.grad[:, 0], i.bincount(minlength=NODES).float())
    assert leaf.grad is None


def test_saved_tensor_hooks_are_obeyed():
    x, i = parameter(NODES, WIDTH), graph()[2]
    ours = compiled(squares)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: [t.clone()], lambda box: box[0]):
        result = ours(x, i)
    wanted = torch.autograd.grad(squares(x, i).sum(), x)
    i.zero_()
    torch.testing.assert_close(torch.autograd.grad(result.sum(), x), wanted)


def test_many_equal_ids_in_bfloat16():
    table = parameter(3, WIDTH, dtype=torch.bfloat16)
    compiled(lambda w, i: F.embedding(i, w))(
        table, torch.ones(1024, dtype=torch.long)
    ).sum().backward()
    assert table.grad[:, 0].tolist() == [0, 1024, 0]


@pytest.mark.ci
def test_two_processes_under_ddp_share_one_cache(tmp_path):
    run_two_processes(tmp_path, "eager")


def run_two_processes(tmp_path, rest):
    script = Path(__file__).with_name("ddp_worker.py")
    torchrun(2, script, tmp_path, rest, IDXC_CACHE_DIR=str(tmp_path / "cache"))
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert list((tmp_path / "cache").rglob("*.so"))


@pytest.mark.parametrize("rest", ["eager", pytest.param("inductor", marks=pytest.mark.ci)])
def test_a_random_op_that_reads_its_operand_is_a_step_in_eagers_order(rest):
    def fn(x, w, i):
        hidden = F.dropout((smoothed(x) if rest == "inductor" else x)[i], 0.3)
        for _ in range(2):
            hidden = F.dropout((hidden @ w).tanh() * torch.bernoulli(hidden.sigmoid()), 0.3)
        return hidden * torch.tensor(2.0).sqrt()

    def derivatives(f):
        torch.manual_seed(1)
        first = torch.autograd.grad((y := f(x, w, i)).sin().sum(), (x, w), create_graph=True)
        return y, first, torch.autograd.grad(first[0].square().sum(), w), torch.rand(1)

    x, w, i = parameter(7, 4), parameter(4, 4), torch.randint(7, (23,))
    found = derivatives(compiled(fn, rest=rest, fallback_random=True))
    torch.testing.assert_close(found, derivatives(fn), atol=1e-3, rtol=1e-3)
    parts = [part for part in idxc.explain(fn, x, w, i).graphs if part.direction == "forward"]
    assert (len(parts) == 1) == (rest == "eager")


def test_a_factory_makes_a_leaf():
    def strained(x, i):
        rows = x[i]
        strain = x.new_zeros(WIDTH, WIDTH, requires_grad=True)
        return (rows + rows @ strain).square().sum(), strain

    x, i = parameter(NODES, WIDTH), torch.randint(NODES, (EDGES,))
    found, wanted = compiled(strained, fullgraph=False)(x, i), strained(x, i)
    assert found[1].is_leaf
    torch.testing.assert_close(torch.autograd.grad(*found), torch.autograd.grad(*wanted))
