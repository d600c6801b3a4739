"""Random torch programs, called several times by each way in, against float64 eager.

A program is Python source, so that a failure prints as something to run. It mixes indexing with
Python state, writes in place, views, hooks, subclasses and ops that torch must run.
"""

import linecache
import random
import re
import warnings

import pytest
import torch
from backend_checks import fresh_dynamo, smoothed  # noqa: F401
from derivative_cases import interpreted  # noqa: F401
from torch_geometric import Index
from torch_geometric.data import HeteroData

import idxc

WIDTH = 3
EAGERS = {"fallback_random": True}
WAYS = {
    "backend": lambda model: torch.compile(
        model, backend="idxc", options={"rest": "eager", **EAGERS}
    ),
    "guarded": lambda model: idxc.compile(model, **EAGERS),
    "pure": lambda model: idxc.compile(model, pure=True, **EAGERS),
    "inductor": lambda model: torch.compile(model, backend="idxc", options=EAGERS),
}
# `n` and `m` have a row for each node, `e` and `f` one for each edge, and `i` is an index.
STEPS = {
    "gather": "E = {n}[{i}]",
    "select": "E = {n}.index_select(0, {i}) * {e}",
    "elements": "E = {n}.gather(0, {i}[:, None].expand(-1, 3))",
    "scatter": "N = {n}.index_add(0, {i}, {e})",
    "mean": "N = {n}.scatter_reduce(0, {i}[:, None].expand(-1, 3), {e}, 'mean')",
    "amax": "N = {n}.scatter_reduce(0, {i}[:, None].expand(-1, 3), {e}.detach().round() + {e} - {e}.detach(), 'amax')",  # noqa: E501
    "dense": "E = ({e} @ self.weight).tanh()",
    "edge layer": "E = F.softplus(torch.cat([{n}[{i}], {e}], 1) @ self.weight.repeat(2, 1))",
    "scattered layer": "N = {n}.index_add(0, {i}, F.linear({e}, self.weight, self.weight[0]))",
    "no self-loops": "N = {n}.index_add(0, {i}[source != target], {m}[source[source != target]])",
    "norm": "N = F.layer_norm({n}, (3,)) + {m}.softmax(-1)",
    "product": "E = {e}.sin() * {f}.sum(-1, keepdim=True).sigmoid()",
    "batched": "E = ({e}[:, None] @ ({n}[:, :, None] * self.weight)[{i}]).squeeze(1).tanh()",
    "join": "E = torch.cat([{e}[:, 2:], {f}[:, :2]], 1)",
    "view": "N = {n}.t().contiguous().t()[:, :]",
    "in place": "N = {n} * 1; N[1:] += {m}[:-1]; N[:, 0].mul_(2)",
    "through a view": "E = {e} + 0; early = E[:, 1]; E.t()[1:].neg_(); E = E + early[:, None]",
    "input write": "memory.index_add_(0, {i}, {e}.detach()); N = {n} + memory",
    "buffer write": "self.total += {e}.detach().mean(); E = {e} + self.total",
    "no_grad": "with torch.no_grad(): frozen = {n}[{i}].cos()\nE = frozen * {e}",
    "detach": "E = {e}.detach() * {f}",
    "dropout": "E = F.dropout({e}, 0.3)",
    "integer argument": "E = {n}[{i}] * k",
    "float argument": "N = {n} * rate",
    "first winner": "E = {e} + ({f}.detach().round() + {f} - {f}.detach()).max(1, keepdim=True)[0]",
    "floor division": "E = {e} + {n}.detach()[{i}].mul(0).add(1) // 0.1",
    "signed zero": "E = {e} * (1 / ({n}[{i}].detach().sigmoid().neg().ceil() + 0)).sign()",
    "no rule": "E = {e}.sort(1).values + {f}.square().add(1).lgamma()",
    "masked mean": "N = {n} * {e}[{i} > 0].mean()",
    "masked count": "N = {n} + (self.weight[0, 0] / {i}[{i} > 0]).sum()",
    "masked size": "N = {n} * {e}[{i} > 0].cumsum(0).mean()",
    "data size": "N = {n} + {e}.new_zeros(int({i}.max()) + 1, 3).index_add(0, {i}, {e}).mean()",
    "branch": "E = {e} * 2 if {i}.sum() % 2 else -{e}",
    "hook": "E = {n}[{i}] * 1\nif E.requires_grad: E.register_hook(lambda g: g * 10)",
    "custom backward": "E = Halved.apply({e}, {f})",
    "checkpoint": "E = checkpoint(lambda n, i: F.dropout(n[i].sin(), 0.3), {n}, {i}, use_reentrant=False)",  # noqa: E501
    "inner gradient": "N = torch.autograd.grad((x[{i}] * self.weight[0]).sin().sum(), x, create_graph=True)[0] if torch.is_grad_enabled() else x",  # noqa: E501
    "enable_grad": "with torch.enable_grad(): E = x[{i}] * 2",
    "list argument": "log.append({e}.sum()); E = {e} * len(log)",
    "dict argument": "batch['kept'] = {n} * 2; N = batch['kept'] + batch['x']",
    "attribute": "N = self.scaled({n})",
    "counter": "self.calls += 1; E = {e} / self.calls",
    "stored loss": "self.extra = {n}[{i}].square().mean(); E = {e}",
    "python random": "N = {n} * random.random()",
    "object argument": "N = {n} + data['paper'].x",
}
IMPURE = {"attribute", "python random"}  # the others that are not pure are seen to be so
PRELUDE = """
import random, torch, torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a * b

    @staticmethod
    def backward(ctx, g):
        a, b = ctx.saved_tensors
        return g * b / 2, g * a

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(3, 3).double())
        self.register_buffer("total", torch.zeros(()).double())
        self.temperature, self.calls, self.extra = 1.0, 0, 0

    def scaled(self, n):
        return n / self.temperature

    def forward(self, batch, source, target, memory, k, rate, log, data):
        x = n0 = batch['x']
        e0 = x[source]
"""


def write_program(seed, way):
    """The source, and the names of its steps."""
    chooser = random.Random(seed)
    names = chooser.choices([*STEPS], k=chooser.randint(3, 8))
    names = [name for name in names if not (way == "pure" and name in IMPURE)]
    values, lines = {"N": ["n0"], "E": ["e0"]}, []
    if way == "inductor":  # which gets the dense work of a graph that has a convolution
        lines.append("n0 = smoothed(x)")
    for number, name in enumerate(names, 1):
        n, m, e, f = (
            values[kind][-chooser.choice((1, 1, 2, 3)) % len(values[kind])] for kind in "NNEE"
        )
        text = STEPS[name].format(n=n, m=m, e=e, f=f, i=chooser.choice(["source", "target"]))
        kind = "N" if "N = " in text else "E"
        values[kind].append(f"{kind.lower()}{number}")
        lines += re.sub(rf"\b{kind}\b", values[kind][-1], text).split("\n")
    lines.append(
        f"return {values['N'][-1]}, {values['E'][-1]}, {chooser.choice(values['E'])}.t(), batch"
    )
    return PRELUDE + "".join(f"        {line}\n" for line in lines), names


def make_model(source, name):
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    scope = {"__name__": __name__, "smoothed": smoothed}
    exec(compile(source, name, "exec"), scope)
    return scope["Model"]()


def history(source, names, seed, compile):
    """All that can be seen of several calls, on inputs that change in size and in kind."""
    torch.manual_seed(seed)
    random.seed(seed)
    chooser, seen = random.Random(seed), []
    model = make_model(source, f"program{seed}.py")
    ours = compile(model)
    wrap = Index if seed % 4 == 0 else lambda index: index
    for call, (nodes, edges) in enumerate([(4, 6), (4, 6), (5, 19), (6, 7)]):
        x, memory = (
            torch.randn(nodes, WIDTH).double().requires_grad_(),
            torch.randn(nodes, WIDTH).double(),
        )
        ends = [
            wrap(torch.randint(nodes, (edges,)).index_fill(0, torch.tensor([0, 1]), 1))
            for _ in "st"
        ]
        batch, log, data = {"x": x}, [], HeteroData() if "object argument" in names else None
        if data is not None:
            data["paper"].x = torch.randn(nodes, WIDTH).double()
        model.temperature, mode = (
            1 + call / 2,
            chooser.choice(["first", "second", "second", "no_grad"]),
        )
        with torch.set_grad_enabled(mode != "no_grad"):
            *results, returned = ours(batch, *ends, memory, 2 - call, 0.5 + call, log, data)
        assert returned is batch and batch["x"] is x
        found = [*results, *log, *batch.values(), torch.as_tensor(model.extra)]
        seen.append(
            [*found, memory, model.total.clone(), model.calls, [r.requires_grad for r in results]]
        )
        seen.append([[a.untyped_storage() is b.untyped_storage() for a in found] for b in results])
        loss, sources = sum(t.sin().sum() for t in found), (x, model.weight)
        for order in range(2 if mode == "second" else 1):
            if loss.requires_grad:
                is_last = order == 1 or mode != "second"
                gradients = torch.autograd.grad(
                    loss, sources, create_graph=not is_last, materialize_grads=True
                )
                seen.append(gradients)
                loss = sum(gradient.sin().sum() for gradient in gradients)
        model.extra = 0
    return seen, torch.rand(1)


def check(seed, way):
    source, names = write_program(seed, way)
    with warnings.catch_warnings(action="ignore"):
        wanted = history(source, names, seed, lambda model: model)
        found = history(source, names, seed, WAYS[way])
    program = source[source.index("    def forward(self, batch") :]
    torch.testing.assert_close(
        found, wanted, rtol=1e-6, atol=1e-6, equal_nan=True, msg=lambda text: f"{text}\n{program}"
    )


def seeds(short, in_ci, long):
    marks = [()] * short + [pytest.mark.ci] * in_ci + [pytest.mark.long] * long
    return [pytest.param(seed, marks=mark) for seed, mark in enumerate(marks)]


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("way", ["backend", "guarded", "pure"])
@pytest.mark.parametrize("seed", seeds(2, 14, 284))
def test_on_the_interpreter(seed, way, record_property):
    check(seed, way)
    record_property("random programs", 1)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("seed", seeds(0, 1, 19))
def test_in_real_kernels(seed, way, record_property):
    check(1000 + seed, way)
    record_property("random programs", 1)
