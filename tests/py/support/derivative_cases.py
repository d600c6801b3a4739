"""Every differentiable op, in the IR and in torch, on inputs small enough to perturb."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from cases import OF_POSITIVE, UNARY
from harness import call_interpreter

from idxc.dialects.builder import build_function
from idxc.dialects.dtypes import DTYPES
from idxc.dialects.types import shape_of, tensor_type
from idxc.jit import compiled as api
from idxc.jit import sparse_module
from idxc.reference import frame
from idxc.runtime.cpu import plans
from idxc.runtime.occupied import segments_of

_DTYPES = {getattr(torch, dtype.torch_name): dtype for dtype in DTYPES.values()}


def module_of(body, *examples, **options):
    types = [tensor_type(x.shape, _DTYPES[x.dtype]) for x in examples]
    return api.CompiledModule(build_function("main", types, body), **options)


@pytest.fixture
def interpreted(monkeypatch):
    use_interpreter(monkeypatch)


def use_interpreter(monkeypatch):
    """Run the tensor-level IR on the interpreter, so that a test of a rule builds no kernel."""

    def plain(argument):  # The runtime itself plans a sparse gradient's ids.
        if isinstance(argument, plans.Plan):
            return frame.Plan(segments_of("cpu", argument).numpy(), argument.segments)
        return argument

    def load(function, target):
        function.verify()
        return lambda *arguments, donated=(): tuple(
            r.clone() if torch.is_tensor(r) else r
            for r in call_interpreter(function, *map(plain, (*arguments, *donated)))
        )

    for module in (api, sparse_module):
        monkeypatch.setattr(module, "load_function", load)
    # Or a later test would find a module that is half interpreted.
    monkeypatch.setattr("idxc.frontend.partition.regions._remembered", {})
    monkeypatch.setattr("idxc.scatter.calls._MODULES._modules", {})
    monkeypatch.setattr("idxc.scatter.calls._MODULES._counts", Counter())


@dataclass(frozen=True, repr=False)
class Rule:
    name: str
    arguments: tuple  # a shape stands for random positive numbers
    body: Callable
    reference: Callable

    def __repr__(self):
        return self.name

    def inputs(self):
        generator = torch.Generator().manual_seed(0)
        return tuple(
            a.clone().requires_grad_(a.is_floating_point())
            if torch.is_tensor(a)
            else (0.5 + torch.rand(a, generator=generator, dtype=torch.float64)).requires_grad_()
            for a in self.arguments
        )

    def module(self):
        return module_of(lambda b, *xs: [self.body(b, *xs)], *self.inputs())


def _apply(function, b, *inputs):
    return b.apply(function, *inputs)


def _reduce(kind, b, x):
    return b.reduce(kind, x, [0, 2])


def _scatter(kind, b, x, i, v):
    return b.scatter(kind, x, [i], v, 1, wrap=True)


def _segment_reduce(kind, b, x, i, v):
    return b.segment_reduce(kind, x, b.plan(i, 3, wrap=True), v, 1)


def _torch_scatter(kind, x, i, v):
    """One entry at a time, so that it leans on no formula of torch's for scatters."""
    combine = {"add": torch.add, "mul": torch.mul, "max": torch.maximum, "min": torch.minimum}
    columns = list(x.unbind(1))
    for k, update in zip(i.flatten().tolist(), v.flatten(1, 2).unbind(1), strict=True):
        columns[k] = update if kind == "last" else combine[kind](columns[k], update)
    return torch.stack(columns, 1)


def _overwrite_pairs(x, i, j, v):
    x = x.clone()
    for row, column, value in zip(i, j, v, strict=True):
        x[row, column] = value
    return x


def _update_slice(x, v):
    x = x.clone()
    x[:, 1::2] = v
    return x


def _softmax_message(b, x, score, i, j):
    peak = b.scatter("max", b.constant(-torch.inf, [3], DTYPES["f64"]), [j], score, 0)
    weight = b.apply("exp", b.apply("sub", score, b.gather(peak, [j], 0)))
    total = b.scatter("add", b.full_like(peak, 0), [j], weight, 0)
    weight = b.apply("div", weight, b.gather(total, [j], 0))
    rows = b.gather(x, [i], 0)
    message = b.apply("mul", rows, b.broadcast(weight, shape_of(rows), [1]))
    return b.scatter("add", b.full_like(x, 0), [j], message, 0)


def _torch_softmax_message(x, score, i, j):
    weight = score.exp() / torch.zeros_like(x[:, 0]).index_add(0, j, score.exp())[j]
    return torch.zeros_like(x).index_add(0, j, x[i] * weight[:, None])


def _pair_energy(b, x, i, j):
    d = b.apply("sub", b.gather(x, [i], 0), b.gather(x, [j], 0))
    r = b.apply("sqrt", b.reduce("add", b.apply("mul", d, d), [1]))
    return b.reduce("add", b.apply("exp", b.apply("neg", r)), [0])


INDEX = torch.tensor([[2, 0], [-1, 2]])
SOURCE, TARGET = torch.tensor([0, 1, 2, 0]), torch.tensor([1, 2, 1, 1])
SIGNED = torch.tensor([-1.5, 0.3, 2.0], dtype=torch.float64)
BINARY = "add sub mul div pow fmod copysign hypot maximum minimum"
DENSE = {
    "add": lambda x: x.sum((0, 2)),
    "mul": lambda x: x.prod(2).prod(0),
    "max": lambda x: x.amax((0, 2)),
    "min": lambda x: x.amin((0, 2)),
}
SCATTERED = ((2, 3, 1), INDEX, (2, 2, 2, 1))

COMPOSITIONS = [
    Rule(
        "softmax_message", ((3, 2), (4,), SOURCE, TARGET), _softmax_message, _torch_softmax_message
    ),
    Rule(
        "pair_energy",
        ((3, 3), SOURCE, TARGET),
        _pair_energy,
        lambda x, i, j: (-(x[i] - x[j]).square().sum(1).sqrt()).exp().sum(),
    ),
]
RULES = [
    *(Rule(name, ((3,),), partial(_apply, name), f) for name, f in (UNARY | OF_POSITIVE).items()),
    *(Rule(f, ((3,), (3,)), partial(_apply, f), getattr(torch, f)) for f in BINARY.split()),
    Rule("fma", ((3,), (3,), (3,)), partial(_apply, "fma"), lambda x, y, z: x * y + z),
    *(
        Rule(f"pow_{k}", ((3,),), lambda b, x, k=k: b.apply("pow", x, k), lambda x, k=k: x**k)
        for k in (0, 1, 2, 3, -1.5)
    ),
    Rule(
        "with_slope",
        ((3,),),
        lambda b, x: b.apply(
            "with_slope", b.apply("no_tie", b.apply("sin", x)), x, b.apply("cos", x)
        ),
        torch.sin,
    ),
    Rule("atan2", (SIGNED, -SIGNED.flip(0)), partial(_apply, "atan2"), torch.atan2),
    Rule("acosh", (SIGNED + 3,), partial(_apply, "acosh"), torch.acosh),
    Rule("abs_of_either_sign", (SIGNED,), partial(_apply, "abs"), torch.abs),
    Rule("square", ((3,),), lambda b, x: b.apply("mul", x, x), torch.square),
    Rule(
        "select",
        (SIGNED, (3,)),
        lambda b, x, y: b.apply("select", b.apply("gt", x, 0), x, y),
        lambda x, y: torch.where(x > 0, x, y),
    ),
    Rule(
        "permute", ((1, 2, 3),), lambda b, x: b.permute(x, [2, 0, 1]), lambda x: x.permute(2, 0, 1)
    ),
    Rule("cumsum", ((2, 3),), lambda b, x: b.cumsum(x, 1), lambda x: x.cumsum(1)),
    Rule(
        "cumsum_reversed",
        ((3, 2),),
        lambda b, x: b.cumsum(x, 0, True),
        lambda x: x.flip(0).cumsum(0).flip(0),
    ),
    Rule("reshape", ((2, 3),), lambda b, x: b.reshape(x, [3, 2]), lambda x: x.reshape(3, 2)),
    Rule(
        "broadcast",
        ((2,),),
        lambda b, x: b.broadcast(x, [3, 2, 2], [0, 2]),
        lambda x: x[None, :, None].expand(3, 2, 2),
    ),
    Rule(
        "slices_side_by_side",
        ((5,),),
        lambda b, x: b.concat([b.slice(x, 0, *w) for w in ((1, 1), (0, 2), (2, 1), (3, 1))], 0),
        lambda x: x[[1, 0, 1, 2, 3]],
    ),
    Rule("slice", ((2, 4),), lambda b, x: b.slice(x, 1, 1, 2, 2), lambda x: x[:, 1::2]),
    Rule(
        "update_slice",
        ((1, 4), (1, 2)),
        lambda b, x, v: b.update_slice(x, v, 1, 1, 2),
        _update_slice,
    ),
    Rule(
        "concat",
        ((2, 1), (2, 2)),
        lambda b, x, y: b.concat([x, y, x], 1),
        lambda x, y: torch.cat([x, y, x], 1),
    ),
    *(Rule(f"reduce_{k}", ((2, 2, 2),), partial(_reduce, k), f) for k, f in DENSE.items()),
    Rule(
        "gather", ((2, 3), INDEX), lambda b, x, i: b.gather(x, [i], 1, True), lambda x, i: x[:, i]
    ),
    Rule(
        "gather_pairs",
        ((3, 3), SOURCE, TARGET),
        lambda b, x, i, j: b.gather(x, [i, j], 0),
        lambda x, i, j: x[i, j],
    ),
    *(
        Rule(f"{op.__name__[1:]}_{k}", SCATTERED, partial(op, k), partial(_torch_scatter, k))
        for op in (_scatter, _segment_reduce)
        for k in ("add", "mul", "max", "min", "last")
    ),
    Rule(
        "overwrite_pairs",
        ((3, 3), SOURCE, TARGET, (4,)),
        lambda b, x, i, j, v: b.scatter("last", x, [i, j], v, 0),
        _overwrite_pairs,
    ),
    Rule(
        "bmm",
        ((2, 2, 1), (3, 2, 2)),
        lambda b, x, y: b.bmm(x, y, "kbm,nbk->mbn"),
        lambda x, y: torch.einsum("kbm,nbk->mbn", x, y),
    ),
    Rule(
        "bmm_by_plan",
        ((4, 2), (3, 2, 1), TARGET),
        lambda b, x, w, kind: b.bmm(x, w, "ek,skn->en", b.plan(kind, 3), "es"),
        lambda x, w, kind: torch.einsum("ek,ekn->en", x, w[kind]),
    ),
    *COMPOSITIONS,
]
