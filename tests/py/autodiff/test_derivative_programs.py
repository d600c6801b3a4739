"""Second derivatives and batching of random programs, through the whole of `torch.func`."""

import pytest
import torch
from derivative_cases import interpreted  # noqa: F401
from programs import programs
from properties import counts, random_like
from torch.func import grad, jvp, vmap
from torch.testing import assert_close

from idxc.dialects.builder import functions
from idxc.dialects.dtypes import F64
from idxc.jit.compiled import CompiledModule

pytestmark = pytest.mark.usefixtures("interpreted")
IN_FLOAT64 = programs(type_sets=[(F64,)], max_steps=12)


def assert_agree(found, expected):
    """Where a program meets a pole, the two modes may differ in which elements are NaN."""
    for a, b in zip(found, expected, strict=True):
        if a.isfinite().all() and b.isfinite().all():
            assert_close(a, b, rtol=1e-7, atol=1e-7 * (1 + float(b.double().norm())))


@counts(20, 1000)
def test_the_two_modes_agree_on_a_second_derivative(for_all):
    def check(program):
        module, arguments = CompiledModule(next(functions(program.source))), program.arguments()
        if not module.inputs:
            return

        def loss(floats):
            given = dict(zip(module.inputs, floats, strict=True))
            results = module.call(*(given.get(k, a) for k, a in enumerate(arguments)))
            return sum(r.sin().sum() for r in results if r.is_floating_point())

        def slope(floats):
            return sum((g * t).sum() for g, t in zip(grad(loss)(floats), direction, strict=True))

        point = [arguments[k].clone() for k in module.inputs]
        direction = random_like(point, 1)
        assert_agree(grad(slope)(point), jvp(grad(loss), (point,), (direction,))[1])

    for_all(check, IN_FLOAT64)


@counts(30, 2000)
def test_vmap_agrees_with_a_loop(for_all):
    def check(program):
        module, first = CompiledModule(next(functions(program.source))), program.arguments()
        has_offsets = "segment_ids" in str(program.source) or "idx.plan" in str(program.source)
        mapped = [
            k
            for k, a in enumerate(first)
            if torch.is_tensor(a) and (a.is_floating_point() or not has_offsets)
        ]
        mapped, axis = mapped[program.seed % 3 :: 2], -(program.seed % 2)
        if not mapped:
            return
        second = [
            a.flatten().roll(1).view(a.shape) if k in mapped else a for k, a in enumerate(first)
        ]
        both = [
            torch.stack([a, second[k]], axis) if k in mapped else a for k, a in enumerate(first)
        ]
        found = vmap(module.call, tuple(axis if k in mapped else None for k in range(len(first))))(
            *both
        )
        pairs = zip(module.call(*first), module.call(*second), strict=True)
        assert_close(found, tuple(map(torch.stack, pairs)), equal_nan=True)

    for_all(check, IN_FLOAT64)
