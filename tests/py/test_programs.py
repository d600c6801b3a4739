"""Properties of random programs."""

import io

import pytest
import torch
from harness import Runner, find_backends
from programs import programs
from properties import CPU, Oracle, check_emitter, counts, has_gradient, random_like
from xdsl.printer import Printer

from idxc.dialects.dtypes import F64
from idxc.pipeline import LOWERING, run_passes
from idxc.source import parse_module
from idxc.targets import find_target


@counts(15, 1000)
def test_printing_and_parsing_round_trip(for_all):
    def check(program):
        module = program.module()
        for passes in ([], LOWERING):
            run_passes(module, passes, CPU)
            text, generic = str(module), io.StringIO()
            Printer(generic, print_generic_format=True).print_op(module)
            assert str(parse_module(text)) == text
            assert parse_module(generic.getvalue()).is_structurally_equivalent(parse_module(text))

    for_all(check)


@counts(25, 1500)
@pytest.mark.parametrize("target", ["cpu", "triton"], ids=["sorted", "atomic"])
def test_each_pass_agrees_with_the_interpreter(for_all, target):
    def check(program):
        grad = has_gradient(program)
        oracle, module = Oracle(program, grad), program.module()
        run_passes(module, ["differentiate"] * grad, CPU)
        checked = str(module)
        for name in LOWERING:
            run_passes(module, [name], find_target(target))
            if checked != (checked := str(module)):
                oracle.check(Runner.interpreting(module), name)

    for_all(check)


@counts(60, 3000)
def test_jvp_and_vjp_are_adjoint(for_all):
    def check(program):
        module, arguments = program.module(), program.arguments()
        run_passes(module, ["differentiate", "jvp"], CPU)
        run = Runner.interpreting(module)
        results = run(arguments)
        if not has_gradient(program):
            return
        tangents, cotangents = random_like(arguments, 1), random_like(results, 2)
        pushed = run.functions["main_jvp"](*arguments, *tangents)[len(results) :]
        pulled = run(arguments, cotangents)[len(results) :]
        forward, reverse = (
            torch.cat([(a * b).flatten() for a, b in zip(*pair, strict=True)])
            for pair in ((pushed, cotangents), (pulled, tangents))
        )
        if forward.isfinite().all() and reverse.isfinite().all():
            assert abs(forward.sum() - reverse.sum()) <= 1e-9 * (1 + forward.abs().sum())

    for_all(check, programs(type_sets=[(F64,)]))


@counts(5, 300)
@pytest.mark.parametrize("backend", find_backends(), ids=repr)
def test_each_emitter_agrees_with_the_interpreter(for_all, backend):
    if backend.skip:
        pytest.skip(backend.skip)
    # Shrinking would build hundreds of kernels. An emulated GPU is slow, and has two schedules.
    share = 1 if backend.target == CPU else 0.4
    for_all(lambda program: check_emitter(backend, program), shrink=False, share=share)
