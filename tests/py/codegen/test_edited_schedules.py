"""An edited schedule fails to verify, is refused by name, or gives the interpreter's answer."""

import re
from collections import Counter
from contextlib import contextmanager
from functools import cache
from random import Random

import pytest
import torch
from backend_triton import interpreting
from cases import CASES
from cpu_functions import threads
from emulator import emulate
from harness import Runner, assert_close
from hip_forms import FORMS, Form
from schedule_edits import edit

from idxc.dialects.builder import functions, returned
from idxc.dialects.launches import AllocOp, LaunchOp, kernels_in
from idxc.errors import ArgumentError, InvalidModuleError, UnsupportedError
from idxc.pipeline import FUSED, lower, program_of
from idxc.runtime.cpu import plans
from idxc.runtime.host import load_functions
from idxc.source import parse_module
from idxc.targets import find_target

TARGETS = {
    "cpu": find_target("cpu"),
    "triton": find_target("triton", atomics=False),
    "hip": find_target("hip", "sm_90", atomics=False),
    "triton-atomic": find_target("triton"),
    "hip-atomic": find_target("hip", "sm_90"),
}
_LENGTHS = ({"lengths": [3, 0, 600, 1, 40, 0], "B": 13}, {"lengths": [0, 0], "B": 1})
ROW_SUMS = Form(
    "row_sums",
    "%i: i64[E], %x: f32[E,16], %rows: f32[N]",
    'by %plan (%s: segment "N", %e: entry "E", %f: feature 16)',
    "f32[N,16]",
    """%v = idx.load %x[%e, %f] : f32
    %sum = idx.reduce add %v over %e : f32
    idx.store %sum to 0[%s, %f]""",
    _LENGTHS,
)
_BUNDLED_SCATTER = Form(
    "bundled_scatter",
    "%i: i64[E], %x: f32[B,E], %rows: f32[N]",
    'by %plan (%b: outer "B", %s: segment "N", %e: entry "E")',
    "f32[B,N]",
    """%v = idx.load %x[%b, %e] : f32
    %sum = idx.reduce add %v over %e : f32
    idx.store %sum to 0[%b, %s]""",
    _LENGTHS,
)
_BUNDLED_GATHER = Form(
    "bundled_gather",
    "%i: i64[E], %x: f32[B,N]",
    '(%b: outer "B", %e: feature "E")',
    "f32[B,E]",
    """%raw = idx.load %i[%e] : i64
    %column = idx.check_index %raw below "N" : i64
    %v = idx.load %x[%b, %column] : f32
    idx.store %v to 0[%b, %e]""",
    _LENGTHS,
)
_PIECES = Form(
    "pieces",
    "%x: f32[B,40]",
    '(%b: outer "B", %f: feature 40)',
    "f32[B,40], f32[B]",
    """%v = idx.load %x[%b, %f] : f32
    %cut = idx.constant 16 : i64
    %is_low = idx.lt %f, %cut : i1
    %big = idx.exp %v : f32
    %small = idx.tanh %big : f32
    %y = idx.select %is_low, %small, %v : f32
    %sum = idx.reduce add %y over %f : f32
    idx.store %y to 0[%b, %f]
    idx.store %sum to 1[%b]""",
    ({"B": 9},),
)
_CASES = "rows add_width_3_f16 add_middle_axis overwrite scatter_by_row gcn gcn_dynamic_width"
_CASES += " edge_dot dense_sums softmax max_and_min"
_FORMS = "four_reductions_of_width_1 sums_and_dots_of_3_by_12 narrow_columns long_rows"
_FORMS += " columns_of_any_width one_row_of_3_by_12_and_sums_of_entries a_plan_and_no_reduction"
SUBJECTS = [
    *(ROW_SUMS, _BUNDLED_SCATTER, _BUNDLED_GATHER, _PIECES),
    *(case for case in CASES if case.name in _CASES.split()),
    *(form for form in FORMS if form.name in _FORMS.split()),
]


@cache
def scheduled(subject, name):
    start = FUSED if isinstance(subject, Form) else None
    return lower(subject.module(), TARGETS[name], start_after=start)


@cache
def inputs_of(subject):
    """Ordinary ones, ones with no entries, and ones with long segments."""
    if isinstance(subject, Form):
        drawn = list(map(subject.inputs, subject.trials))
    else:
        labels = ("no entries", "runs that cross chunks")
        listed = list(subject.inputs())
        drawn = [each.arguments for each in listed if each is listed[0] or each.label in labels]
    sizes = [max(a.numel() for a in arguments if torch.is_tensor(a)) for arguments in drawn]
    return [arguments for arguments, size in zip(drawn, sizes, strict=True) if size < 150_000][:3]


def editable_kernels(module):
    """Those that write only results, in which an element that is never stored can be seen."""
    [function], safe = functions(module), {}
    for op in function.body.ops:
        if isinstance(op, LaunchOp):
            users = {use.operation for result in op.results for use in result.uses}
            is_fresh = all(isinstance(v.owner, AllocOp) and not v.owner.reusing for v in op.into)
            is_safe = users == {returned(function)} and (is_fresh or op.adds)
            safe[op.kernel] = safe.get(op.kernel, True) and is_safe
    return [kernels_in(module)[name] for name, is_safe in safe.items() if is_safe]


@contextmanager
def running(target):
    """The C shares even the least work among threads, streams its stores and carries payloads."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IDXC_CFLAGS", "-DIDX_MIN_TASK_WORK=1 -DIDX_CACHE_SHARE=0")
        patch.setattr(plans, "MIN_PAYLOAD_ENTRIES", 0)
        with {"cpu": lambda: threads(2), "triton": interpreting, "hip": emulate}[target.name]():
            yield


def assert_runs_as_interpreted(module, program, subject, target):
    with running(target):
        function = load_functions(program)["main"]
        for arguments in inputs_of(subject):
            try:
                wanted = Runner.interpreting(module)(arguments)
            except ArgumentError as error:  # edited or not
                assert "cannot run this idx.fused when W is 0" in str(error)
                continue
            # The CPU sorts an index only once it has seen it before, and then takes another stage.
            for _ in range(3 if target.name == "cpu" else 1):
                found = function(*arguments, out=list(map(_unwritten, wanted)))
                for number, pair in enumerate(zip(found, wanted, strict=True)):
                    assert_close(*pair, f"result {number}", slack=4)


def _unwritten(like):
    """As the interpreter leaves an element that nothing stores."""
    return torch.full_like(
        like, torch.nan if like.is_floating_point() else torch.iinfo(like.dtype).max
    )


def try_edit(name, seed, has_run):
    random, target, kernels = Random(f"{name} {seed}"), TARGETS[name], []
    while not kernels:
        subject = random.choice(SUBJECTS)
        kernels = editable_kernels(module := scheduled(subject, name).clone())
    what = edit(random, random.choice(kernels))
    text = str(module)
    try:
        try:
            module = parse_module(text)
        except InvalidModuleError:
            return "does not verify"
        try:
            program = program_of(module, target)
        except UnsupportedError as error:
            assert re.search(rf"the {target.name} target cannot print sched\.\w+ ", str(error))
            return "refused"
        if text == str(scheduled(subject, name)) or text in has_run:
            return "nothing new"
        has_run.add(text)
        assert_runs_as_interpreted(module, program, subject, target)
    except Exception as error:
        error.add_note(f"seed {seed}: {what}, in {subject.name}:\n{text}")
        raise
    return "runs"


def check_edits(name, runs):
    """Edits until so many have run, which takes about five times as many."""
    has_run, outcomes = set(), Counter()
    for seed in range(20 * runs):
        outcomes[try_edit(name, seed, has_run)] += 1
        if outcomes["runs"] == runs:
            break
    print(name, dict(outcomes))
    assert outcomes["runs"] == runs, "too few edits verify and print"


@pytest.mark.ci
@pytest.mark.parametrize("name", ["cpu", "triton", "hip"])
def test_a_few_edits(name):
    check_edits(name, runs=4)


@pytest.mark.long
@pytest.mark.parametrize("name", TARGETS)
def test_many_edits(name):
    check_edits(name, runs=30 if "atomic" in name else 250)
