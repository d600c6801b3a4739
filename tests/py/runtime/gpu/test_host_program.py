"""The tape that runs a function's steps on a GPU: its arithmetic, its layouts and its memory."""

import itertools
import operator
import random
import shutil
import subprocess
import sys
import threading
from unittest.mock import Mock

import pytest
import torch
from backend_triton import DEVICE
from cases import into_rows
from gemm_cases import Case, check, load, strided
from paths import ROOT
from test_hip_runtime import compile_function
from test_triton_runtime import propagate

import idxc
from idxc.dialects.sizes import Size
from idxc.dialects.types import dtype_of
from idxc.runtime.gpu import host_program, target_for
from idxc.runtime.gpu.executor import executor
from idxc.runtime.gpu.kernels import build_together
from idxc.runtime.gpu.tape import Op, Trace, exceeds, largest, operand, smallest
from idxc.runtime.host import load_functions

OPERATORS = [operator.add, operator.sub, operator.mul, operator.and_, operator.or_, min, max]
OPERATORS += [largest, smallest, exceeds]
OPERATORS += [lambda a, b: a // b if b else a, lambda a, b: a % b if b else b]
OPERATORS += [lambda a, b: abs(a) if a == b else -b, lambda a, b: (a >> 2) + (b << 3)]


def formula(seed, numbers):
    choices, numbers = random.Random(seed), [*numbers, 0, 1, 4, -3]
    for _ in range(6):
        numbers.append(choices.choice(OPERATORS)(*choices.choices(numbers, k=2)))
    return sum(numbers[-3:])


def replay(tape, numbers):
    """None if a guard refuses them."""
    executor().run(tape, values := [None], tuple(numbers), None, None)
    return values[0]


def test_a_tape_gives_what_python_does_or_refuses():
    draw, outcomes = random.Random(0), []
    for seed in range(300):
        trace = Trace(first := [draw.randint(-9, 9) for _ in range(3)])
        trace.write(Op.BOX, 0, operand(formula(seed, map(trace.given, range(3)))))
        tape = trace.finish()
        assert replay(tape, first) == formula(seed, first)
        for numbers in ([draw.randint(-9, 9) for _ in range(3)] for _ in range(10)):
            outcomes.append(replay(tape, numbers))
            assert outcomes[-1] in (None, formula(seed, numbers))
    assert 0.2 < outcomes.count(None) / len(outcomes) < 0.8


def test_a_plain_int_ties_the_tape_to_its_value():
    trace = Trace([3])
    trace.write(Op.BOX, 0, operand(len(range(trace.given(0)))))
    assert [replay(trace.finish(), [n]) for n in (3, 4)] == [3, None]


def test_a_size_that_overflows_is_an_error():
    trace = Trace([2])
    trace.write(Op.BOX, 0, operand(trace.given(0) * trace.given(0)))
    with pytest.raises(OverflowError):
        replay(trace.finish(), [2**32])


@pytest.fixture
def traced(monkeypatch):
    monkeypatch.setattr(host_program, "trace_layout", spy := Mock(wraps=host_program.trace_layout))
    return spy


@pytest.mark.parametrize("atomics", [False, True])
def test_new_sizes_share_their_layouts(target, atomics, traced):
    def layer(x, w, *graph):
        return propagate(x @ w, *graph).relu()

    compiled, counts = idxc.compile(layer, target=target, atomics=atomics), []
    for n in range(8):
        x, w = (torch.randn(rows, 32, device=DEVICE, requires_grad=True) for rows in (40 + n, 32))
        graph = *torch.randint(40, (2, 70 + 3 * n), device=DEVICE), x.new_ones(70 + 3 * n)
        results = [f(x, w, *graph) for f in (compiled, layer)]
        found, wanted = ([y, *torch.autograd.grad(y.sum(), (x, w))] for y in results)
        torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-3)
        counts.append(traced.call_count)
    assert 0 < counts[1] == counts[-1]  # Dynamo's second trace has named the sizes


def test_a_group_has_no_layout_for_each_pattern_of_its_members_sizes(target, traced, monkeypatch):
    def body(b, rows, *pairs):
        return [into_rows(b, "add", *pairs[n : n + 2]) for n in range(0, len(pairs), 2)]

    monkeypatch.setattr("idxc.runtime.triton.geometry.INTERPRETED_ELEMENTS", 0)
    signature = "size[N] " + " ".join(f"i64[E{n}]<N f32[E{n},8]" for n in range(3))
    program = compile_function(signature, body, target_for(torch.device(DEVICE), target, False))
    run = load_functions(program)["main"]
    for counts in itertools.permutations([0, 5, 300]):
        pairs = [(torch.randint(4, (n,)), torch.randint(9, (n, 8)).float()) for n in counts]
        found = run(4, *(tensor.to(DEVICE) for pair in pairs for tensor in pair))
        wanted = [torch.zeros(4, 8).index_add(0, *pair) for pair in pairs]
        torch.testing.assert_close(list(found), wanted, check_device=False)
    assert traced.call_count == 1


@pytest.mark.parametrize(
    ("layout", "pairing"), [("bmk,bkn->bmn", ""), ("mk,skn->mn", "ms"), ("mk,mn->skn", "ms")]
)
def test_one_gemm_meets_any_strides_and_sizes(target, layout, pairing, traced):
    """A tape that lacked a guard would serve a call that it does not suit."""
    draw, loaded = random.Random(0), None
    for _ in range(12):
        sizes = {letter: draw.choice([0, 1, 16, 16, 19, 33]) for letter in "mkn"}
        case = Case(layout, sizes | {"b": 2, "s": 3}, pairing=pairing)
        case.scramble = draw if draw.random() < 0.3 else None
        loaded = loaded or load(case, [strided(case, 0, DEVICE)[0]] * 3, target)
        check(case, target, DEVICE, loaded)
    assert traced.call_count > 3


@pytest.mark.parametrize("kept_bytes", [0, 1 << 20])
def test_a_buffer_is_freed_or_used_again_after_its_last_use(target, kept_bytes, monkeypatch):
    def layers(x, w, index):
        x = x[index]
        for _ in range(6):
            x = (x @ w).sin()
        return x

    def allocate(*arguments, real=host_program._FunctionTape.allocate):
        made.append(torch.utils.weak.TensorWeakRef(tensor := real(*arguments)))
        alive.append(sum(ref.ref() is not None for ref in made))
        return tensor

    made, alive = [], []
    monkeypatch.setattr(host_program, "KEPT_BYTES", kept_bytes)
    monkeypatch.setattr(host_program, "has_function_mode", lambda: True)
    monkeypatch.setattr(host_program._FunctionTape, "allocate", allocate)
    monkeypatch.setattr("idxc.frontend.partition.regions._remembered", {})
    x, w = torch.randn(2, 40, 40, device=DEVICE) / 4
    index = torch.randperm(40, device=DEVICE)
    found = idxc.compile(layers, target=target)(x, w, index)
    torch.testing.assert_close(found, layers(x, w, index), rtol=1e-3, atol=1e-3)
    assert max(alive) <= 3
    assert len(made) == (3 if kept_bytes else 13)


def test_destinations_scratch_and_reshapes_of_any_strides(target):
    def body(b, x, w, index):
        rows = b.gather(b.reshape(x, [Size.named("A") * Size.named("B"), 40]), [index], 0)
        return [b.bmm(b.apply("sin", b.bmm(rows, w, "mk,kn->mn")), w, "mk,kn->mn"), rows]

    chosen = target_for(torch.device(DEVICE), target)
    run = load_functions(compile_function("f32[A,B,40] f32[40,40] i64[E]<A", body, chosen))["main"]
    x, w = torch.randn(6, 5, 40, device=DEVICE), torch.randn(40, 40, device=DEVICE) / 8
    index, scratch = torch.randint(30, (33,), device=DEVICE), {}
    for given, shift in itertools.product([x, x.transpose(0, 1)], [0, 1]):
        out = [
            torch.empty(33 * 40 + 1, device=DEVICE)[shift:][: 33 * 40].view(33, 40) for _ in "ab"
        ]
        rows = given.reshape(30, 40)[index]
        with torch.no_grad():
            found = run(given, w, index, out=out, scratch=scratch)
        assert found[0] is out[0] and found[1] is out[1] and scratch
        for results in (found, run(given, w, index)):
            torch.testing.assert_close(results, ((rows @ w).sin() @ w, rows), rtol=1e-3, atol=1e-3)


def test_a_profile_names_each_step(target, kept_plans):
    x, index = torch.randn(9, 8, device=DEVICE), torch.randint(9, (2, 40), device=DEVICE)
    compiled = idxc.compile(propagate, target=target, atomics=False)
    compiled(x, *index, x.new_ones(40))
    with torch.profiler.profile(record_shapes=True) as profile:
        compiled(x, *index, x.new_ones(40))
    events = {event.name: event for event in profile.events() if event.name.startswith("idxc::")}
    assert events.keys() == {"idxc::plan", "idxc::gather_mul_scatter_add"}
    assert [9, 8] in events["idxc::gather_mul_scatter_add"].input_shapes


@pytest.mark.skipif(not shutil.which("g++"), reason="the wave emulator needs g++")
def test_a_functions_missing_variants_are_found_together(monkeypatch):
    from emulator import emulate

    def chain(x, w, index):
        return ((x[index] + 47).cos() @ w).tanh()[index.flip(0)] @ w.T.sin()

    def build(kernels):
        batches.append(kernels := list(kernels))
        build_together(kernels)

    batches = []
    monkeypatch.setattr(host_program, "build_together", build)
    x, w, index = torch.randn(40, 36), torch.randn(36, 36), torch.randperm(40)
    with emulate():
        found = idxc.compile(chain, target="hip")(x, w, index)
    torch.testing.assert_close(found, chain(x, w, index), rtol=1e-3, atol=1e-3)
    [batch] = batches
    assert len({kernel.image for kernel in batch}) >= 2


@pytest.mark.ci
def test_the_benchmark_of_the_hosts_time_runs():
    command = [sys.executable, ROOT / "scripts/host_time.py", "gat", "--steps=2", "--rounds=1"]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert int(next(line for line in lines if "never seen" in line).split()[4]) > 10  # launches


def test_builds_run_side_by_side_and_one_may_fail(monkeypatch):
    def fail():
        raise idxc.ToolchainError("it does not compile")

    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(3))
    meeting = threading.Barrier(3, timeout=30)
    jobs = [meeting.wait] * 3 + [fail]
    kernels = [Mock(is_built=False, **{"builder.return_value": job}) for job in jobs]
    build_together(kernels)
    assert [kernel.is_built for kernel in kernels] == [True, True, True, False]


@pytest.mark.parametrize("extra", [2, 0, -1])
def test_ids_from_offsets_into_a_table_of_other_rows(target, extra):
    """Only with too few rows might an id be out of range, so that the plan needs a check."""

    def body(b, x, offsets):
        ids = b.segment_ids(offsets, 6)
        return [b.scatter("add", b.constant(0, [4 + extra, 2], dtype_of(x)), [ids], x, 0), ids]

    chosen = target_for(torch.device(DEVICE), target)
    run = load_functions(compile_function("f32[6,2] i32[5]<7", body, chosen))["main"]
    x, ids = torch.randn(6, 2, device=DEVICE), torch.tensor([0, 0, 2, 2, 2, 2], device=DEVICE)
    offsets, out = torch.tensor([0, 2, 2, 6, 6], device=DEVICE).int(), torch.empty_like(ids)
    wanted = x.new_zeros(4 + extra, 2).index_add(0, ids, x), ids
    torch.testing.assert_close(run(x, offsets), wanted)
    torch.testing.assert_close((run(x, offsets, out=[None, out])[0], out), wanted)
