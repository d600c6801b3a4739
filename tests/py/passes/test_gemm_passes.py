"""`fold-permutes` and `index-gemm` keep the meaning of random chains of views around a product."""

import math
import random

import numpy as np
import pytest
from xdsl.dialects.builtin import ModuleOp

from idxc.dialects.builder import build_function
from idxc.dialects.dtypes import F64, I64
from idxc.dialects.gemm import BmmOp
from idxc.dialects.indexing import GatherOp, ScatterAddOp
from idxc.dialects.shapes import PermuteOp
from idxc.dialects.types import shape_of, tensor_type
from idxc.pipeline import run_passes
from idxc.reference import interpret
from idxc.targets import find_target

POOL = 20_000


def refactored(rng, shape):
    """Another shape with as many elements, whose axes need not nest in those of `shape`."""
    primes = [p for dim in shape for p in {4: [2, 2], 6: [2, 3]}.get(dim, [dim])] + [1]
    if rng.random() < 0.2:
        rng.shuffle(primes)
    dims = []
    for prime in primes:
        dims.append(prime * dims.pop() if dims and rng.random() < 0.4 else prime)
    return dims


def viewed(rng, build, make, shape, steps):
    """A tensor of `shape`: random views of what `make` returns for some other shape."""
    if not steps or not shape:
        return make(shape)
    kind = rng.choice(["permute", "permute", "reshape", "reshape", "broadcast"])
    if kind == "reshape":
        return build.reshape(viewed(rng, build, make, refactored(rng, shape), steps - 1), shape)
    if kind == "broadcast":
        axis = rng.randrange(len(shape))
        source = viewed(rng, build, make, [*shape[:axis], *shape[axis + 1 :]], steps - 1)
        return build.broadcast(source, shape, [axis])
    order = rng.sample(range(len(shape)), len(shape))
    before = [shape[order.index(axis)] for axis in range(len(shape))]
    return build.permute(viewed(rng, build, make, before, steps - 1), order)


def random_product(rng, build, pool, indices):
    def dense(shape):
        return build.reshape(build.slice(pool, 0, rng.randrange(99), math.prod(shape)), shape)

    def selection(shape):
        axis = rng.randrange(len(shape)) if rng.random() < 0.3 else 0
        entries, count = shape[axis : axis + rng.choice([1, 1, 2])], rng.choice([1, 1, 2])
        picked = [build.slice(indices, 0, n, math.prod(entries)) for n in range(count)]
        table = dense([*shape[:axis], *[3] * count, *shape[axis + len(entries) :]])
        return table, [build.reshape(index, entries) for index in picked], axis

    def source(shape):
        is_gathered = shape and rng.random() < 0.4
        return build.gather(*selection(shape), wrap=True) if is_gathered else dense(shape)

    sizes = {letter: rng.choice([1, 2, 3, 4, 4, 6]) for letter in "bmnk"}
    lhs, rhs = (
        viewed(rng, build, source, [sizes[letter] for letter in letters], rng.randrange(4))
        for letters in ("bmk", "bkn")
    )
    value = build.bmm(lhs, rhs, "bmk,bkn->bmn")
    for _ in range(rng.randrange(4)):
        shape, kind = shape_of(value), rng.choice(["permute", "reshape", "sum"])
        if kind == "permute":
            value = build.permute(value, rng.sample(range(len(shape)), len(shape)))
        elif kind == "reshape":
            value = build.reshape(value, refactored(rng, shape))
        elif shape:
            value = build.reduce("add", value, [rng.randrange(len(shape))])
    if shape_of(value) and rng.random() < 0.3:
        base, picked, axis = selection(list(shape_of(value)))
        value = build.scatter("add", base, picked, value, axis, wrap=True)
    return [value]


def lowered(function):
    run_passes(ModuleOp([function]), ["index-gemm", "fold-permutes"], find_target())
    return list(function.body.block.ops)


@pytest.mark.parametrize(
    "seeds", [range(300), pytest.param(range(300, 5000), marks=pytest.mark.long)]
)
def test_random_views_keep_their_meaning(seeds):
    generator = np.random.default_rng(0)
    arguments = [generator.standard_normal(POOL), generator.integers(-3, 3, POOL)]
    types = [tensor_type([POOL], F64), tensor_type([POOL], I64)]
    plans = 0
    for seed in seeds:
        rng = random.Random(seed)
        function = build_function("f", types, lambda *given, rng=rng: random_product(rng, *given))
        (wanted,) = interpret(function, arguments)
        for op in lowered(function):
            if isinstance(op, BmmOp):
                plans += op.plan is not None
                assert op.plan or not any(isinstance(v.owner, PermuteOp) for v in op.operands)
        (found,) = interpret(function, arguments)
        np.testing.assert_allclose(found, wanted, atol=1e-11, err_msg=f"seed {seed}")
    assert plans > len(seeds) // 20


def test_selected_experts_with_an_axis_that_only_the_index_has():
    def body(build, x, w, chosen, g):
        weights = build.gather(w, [chosen], 0)
        up = build.bmm(x, weights, "td,tedn->ten")
        down = build.bmm(g, weights, "ten,tedn->td")
        outer = build.bmm(x, g, "td,ten->tedn")
        return up, down, build.scatter("add", build.full_like(w, 0), [chosen], outer, 0)

    generator = np.random.default_rng(0)
    x, w, g = (generator.standard_normal(shape) for shape in [(7, 3), (5, 3, 4), (7, 2, 4)])
    arguments = [x, w, generator.integers(0, 5, (7, 2)), g]
    types = [tensor_type(a.shape, I64 if a.dtype.kind == "i" else F64) for a in arguments]
    function = build_function("f", types, body)
    wanted = interpret(function, arguments)
    assert not any(isinstance(op, GatherOp | ScatterAddOp) for op in lowered(function))
    for found, want in zip(interpret(function, arguments), wanted, strict=True):
        np.testing.assert_allclose(found, want, atol=1e-12)
