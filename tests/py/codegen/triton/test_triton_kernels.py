"""The Triton schedules at their corners: under the interpreter, or on a GPU."""

import itertools

import pytest
import torch
from backend_triton import DEVICE, backends, load_waiting, session
from cases import CASES
from harness import Runner, assert_close, assert_same_bits, check_backend, compile_case
from hip_forms import ATOMIC_FORMS, FORMS, compile_form, index_of
from triton_assembly import recording
from triton_programs import ELEMENT_TYPES, elementwise_module, group_module
from xdsl.dialects.builtin import ModuleOp

from idxc.dialects.builder import build_function
from idxc.dialects.dtypes import F32, I32, U8
from idxc.dialects.sizes import Size
from idxc.dialects.types import tensor_type
from idxc.errors import IndexRangeError, UnsupportedError
from idxc.pipeline import compile_module
from idxc.program.artifact import Launch
from idxc.runtime.gpu import planner
from idxc.runtime.host import load_functions
from idxc.runtime.triton import geometry
from idxc.targets import GPUS, Target

SORTED, ATOMIC = backends()
pytestmark = pytest.mark.skipif(bool(SORTED.skip), reason=SORTED.skip)
CASE = {case.name: case for case in CASES}
N, E = map(Size.named, "NE")
# Around each multiple of the chunk, and placed so that chunks straddle windows.
LENGTHS = [127, 0, 128, 129, 1, 255, 256, 257, 0, 700]


@pytest.fixture(autouse=True)
def _session():
    with session():
        yield


@pytest.fixture
def gpu_blocks(monkeypatch):
    """The interpreter takes the very blocks that a GPU does, and so has many programs."""
    monkeypatch.setattr(geometry, "INTERPRETED_ELEMENTS", 0)


def check_form(form, trial, backend=SORTED):
    arguments = form.inputs(trial)
    results = Runner.running(compile_form(form, backend.target), backend)(arguments)
    for result, wanted in zip(results, form.expected(arguments), strict=True):
        torch.testing.assert_close(result.cpu(), wanted, rtol=0, atol=0, msg=str(trial))


def _size(trial):
    return sum(trial.get("lengths", ())) + trial.get("E", 0)


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.name)
def test_form(form):
    for trial in form.trials:
        if _size(trial) < 4500:
            check_form(form, trial)


@pytest.mark.ci
@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.name)
def test_form_in_the_blocks_of_a_gpu(form, gpu_blocks):
    for trial in form.trials:
        if _size(trial) < 5000:
            check_form(form, trial)


@pytest.mark.parametrize("form", FORMS[:2], ids=lambda form: form.name)
def test_runs_that_cross_chunks_windows_and_programs(form, gpu_blocks):
    check_form(form, {"lengths": LENGTHS, "B": 2 if form is FORMS[0] else 1})


@pytest.mark.parametrize("form", FORMS[:2], ids=lambda form: form.name)
def test_the_shorter_chunks_of_a_small_call(form):
    """Only where atomics are allowed, since a segment's bits then follow the call's size."""
    check_form(form, {"lengths": [31, 0, 32, 33, 1, 64, 65, 200], "B": 2}, ATOMIC)


@pytest.mark.parametrize("width", [8, 9, 32, 33, 132, 2052])
def test_each_block_for_a_width_that_only_the_run_knows(width, gpu_blocks):
    types = [tensor_type([N, Size.named("W")], F32), tensor_type([E], I32)]
    module = ModuleOp([build_function("main", types, lambda b, x, i: [b.gather(x, [i], 0)])])
    table, index = torch.randn(5, width, device=DEVICE), torch.randint(5, [9], device=DEVICE).int()
    [rows] = load_waiting(compile_module(module, SORTED.target))["main"](table, index)
    assert torch.equal(rows, table[index])


def test_a_dense_row_with_more_chunks_than_allowed(monkeypatch):
    monkeypatch.setattr(geometry, "MOST_CHUNKS", 3)
    check_form(next(form for form in FORMS if form.name == "long_rows"), {"B": 2, "E": 9001})


def test_an_atomic_store_of_a_segments_total_is_refused():
    with pytest.raises(UnsupportedError, match="atomic store cannot use a reduction"):
        compile_form(ATOMIC_FORMS[0], ATOMIC.target)


@pytest.mark.parametrize("dtype", ELEMENT_TYPES, ids=str)
def test_every_elementwise_function_and_cast_at_its_corners(dtype):
    kind = getattr(torch, dtype.torch_name)
    if dtype.is_float:
        corners = [0.0, -0.0, 1.0, -2.5, 3.0, 1e-40, 1.00390625, 1.01171875, 100.0, torch.inf]
        corners += [-torch.inf, torch.nan]
    else:
        corners = [0, 1, 7, dtype.highest, *[-1, -3, dtype.lowest] * (dtype.kind == "signed")]
    pairs = torch.tensor(list(itertools.product(corners, repeat=2)), dtype=kind)
    arguments = list(pairs.T.contiguous())
    module, names = elementwise_module(dtype)
    expected = Runner.interpreting(module)(arguments)
    results = Runner.running(compile_module(module, SORTED.target), SORTED)(arguments)
    for name, result, wanted in zip(names, results, expected, strict=True):
        result = result.cpu()
        if name.startswith("cast") and dtype.is_float and not wanted.is_floating_point():
            result, wanted = (t[arguments[0].isfinite()] for t in (result, wanted))
        if name.startswith("cast") or name in ("add", "mul", "div", "sqrt", "neg", "select"):
            torch.testing.assert_close(result, wanted, rtol=0, atol=0, equal_nan=True, msg=name)
        else:
            assert_close(result, wanted, name)
        if name == "neg" and dtype.is_float:
            assert torch.equal(result.signbit()[wanted == 0], wanted.signbit()[wanted == 0])


def test_a_segments_bits_depend_on_nothing_but_its_entries():
    run = Runner.running(compile_case(CASE["add_width_100"], SORTED.target, False), SORTED)
    values = torch.randn(300, 100, generator=torch.Generator().manual_seed(0))
    sums = []
    for before in (0, 45):
        index = index_of([before, len(values), 3]).int()
        updates = torch.ones(len(index), 100).index_put_([index == 1], values)
        sums.append(run([torch.zeros(3, 100), index, updates])[0][1])
    assert_same_bits(*sums, "the segment's place changed its bits")


def test_plans_of_64_bit_integers(monkeypatch):
    monkeypatch.setattr(planner, "key_type", lambda entries, segments: torch.int64)
    check_backend(SORTED, CASE["add_width_1_f64"], True, range(3000))


@pytest.mark.parametrize(("architecture", "launches"), [("sm_90", 1), ("gfx942", 2)])
def test_a_group_of_64_takes_as_few_launches_as_hold_its_parameters(architecture, launches):
    widths = [8, 3, 36, 1] * 16
    program = compile_module(group_module(widths), Target("triton", GPUS[architecture]))
    [launch] = [step for step in program.functions[0].steps if isinstance(step, Launch)]
    [kernel] = program.kernels
    assert len(launch.members) == 64
    assert len(kernel.details["kernels"]) == launches
    assert kernel.source.count("def member") == 4
    tables = [torch.randn(2 + n % 5, width, device=DEVICE) for n, width in enumerate(widths)]
    indices = [torch.randint(len(t), [n % 7], device=DEVICE) for n, t in enumerate(tables)]
    main = load_waiting(program)["main"]
    for result, table, index in zip(main(*tables, *indices), tables, indices, strict=True):
        assert torch.equal(result, table[index])
    indices[61][0] = 99
    with pytest.raises(IndexRangeError, match=r"table 61: index 99 .* size 3"):
        main(*tables, *indices)


def test_a_table_of_more_than_2_to_the_31_bytes():
    rows = 2**21 + 1
    types = [tensor_type([N, 1024], U8), tensor_type([E], I32)]
    module = ModuleOp([build_function("main", types, lambda b, x, i: [b.gather(x, [i], 0)])])
    table = torch.empty(rows, 1024, dtype=torch.uint8, device=DEVICE)  # never touched but here
    table[-1] = 7
    index = torch.tensor([rows - 1], dtype=torch.int32, device=DEVICE)
    [row] = load_waiting(compile_module(module, SORTED.target))["main"](table, index)
    assert (row == 7).all()


def test_nothing_is_loaded_behind_a_failed_check():
    """The table has no memory at all, so even a load of its first element would fault."""
    types = [tensor_type([N, 8], F32), tensor_type([E], I32)]
    module = ModuleOp([build_function("main", types, lambda b, x, i: [b.gather(x, [i], 0)])])
    main = load_waiting(compile_module(module, SORTED.target))["main"]
    with pytest.raises(IndexRangeError, match="index 0 is out of range for an axis of size 0"):
        main(torch.empty(0, 8, device=DEVICE), torch.zeros(3, dtype=torch.int32, device=DEVICE))


@pytest.mark.parametrize("backend", [SORTED, ATOMIC], ids=str)
def test_new_counts_build_no_new_kernel(backend):
    with recording() as variants:
        main = load_functions(compile_case(CASE["add_width_100"], backend.target, False))["main"]
        built = []
        for rows, entries in [(9, 300), (1, 1), (16, 16), (17, 0), (4096, 2048), (33, 1001)]:
            index = torch.zeros(entries, dtype=torch.int32)
            main(torch.empty(rows, 100), index, torch.empty(entries, 100))
            built.append(len(set(variants)))
    assert built == [built[0]] * len(built)
