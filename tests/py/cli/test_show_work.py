"""The flags with which the compiler shows its work."""

import re

import pytest
from paths import EXAMPLES

from idxc.cli import main
from idxc.pipeline import PASSES, lower
from idxc.source import parse_module, read_module
from idxc.targets import find_target

ATTENTION = EXAMPLES / "graph_attention.mlir"


@pytest.fixture
def idxc_says(capsys):
    def run(*words):
        assert main([*map(str, words)]) == 0
        return capsys.readouterr()

    return run


def test_each_pass_has_a_line_of_help(idxc_says):
    lines = [line.split(maxsplit=1) for line in idxc_says("opt", "--list-passes").out.splitlines()]
    assert [name for name, _ in lines] == list(PASSES)
    assert len({summary for _, summary in lines}) == len(PASSES)


def test_the_ir_after_each_pass_is_what_stopping_there_prints(idxc_says):
    passes = ["differentiate", "scatter-to-segments", "fuse"]
    printed = idxc_says("opt", ATTENTION, "-p", ",".join(passes), "--print-ir-after-all")
    *dumps, _ = printed.err.split("// -----\n")
    assert [dump.partition("\n")[0] for dump in dumps] == [f"// IR after {p}" for p in passes]
    for count, dump in enumerate(dumps, 1):
        stopped = idxc_says("opt", ATTENTION, "-p", ",".join(passes[:count])).out
        assert dump.partition("\n")[2] == stopped
        parse_module(dump)
    assert printed.out == stopped


def test_timing_names_each_pass_that_ran(idxc_says, tmp_path):
    said = idxc_says("compile", ATTENTION, "-o", tmp_path, "--timing").err
    rows = dict((name, float(ms)) for ms, name in re.findall(r"([\d.]+) ms +\d+% +(.*)", said))
    total = rows.pop("all passes")
    assert "fuse" in rows and "differentiate" not in rows
    assert sum(rows.values()) == pytest.approx(total, abs=0.1 * len(rows))


def test_remarks_give_the_line_and_follow_the_target(idxc_says):
    source = (EXAMPLES / "gcn.mlir").read_text().splitlines()
    [line] = [number for number, text in enumerate(source, 1) if "= idx.scatter_add" in text]
    words = "opt", EXAMPLES / "gcn.mlir", "-p", "scatter-to-segments", "--target", "triton"
    start = f"gcn.mlir:{line}: remark: scatter-to-segments"
    assert idxc_says(*words, "--remarks").err.startswith(f"{start} missed: not sorted, as atomic")
    assert idxc_says(*words, "--remarks", "--no-atomics").err.startswith(f"{start} applied: sorted")
    assert not idxc_says(*words).err


def test_the_default_passes_are_those_of_compile(idxc_says):
    printed = idxc_says("opt", ATTENTION, "-p", "default", "--grad").out
    assert printed == f"{lower(read_module(ATTENTION), find_target(), grad=True)!s}\n"
    assert main(["opt", str(ATTENTION), "-p", "fuse", "--grad"]) == 1
