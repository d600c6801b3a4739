"""`make gpu-check`, in everything but the device."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import time
import venv
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from paths import ROOT

# What this environment has, and a GPU machine may not.
ABSENT = ["idxc", "hypothesis", "expecttest", "xdist", "lightning", "accelerate", "filecheck"]
ABSENT += ["pygraphviz", "matplotlib"]


def script(name):
    with patch.object(sys, "path", [str(ROOT / "scripts"), *sys.path]):
        return import_module(name)


@pytest.fixture
def make(tmp_path):
    """Runs in a bare checkout, on a Python in which nothing is installed."""
    checkout, packages = tmp_path / "checkout", tmp_path / "packages"
    for folder in ("idxc", "scripts", "tests", "examples"):
        shutil.copytree(ROOT / folder, checkout / folder, ignore=shutil.ignore_patterns("__py*"))
    for file in ("Makefile", "hip.mk", "pyproject.toml"):
        shutil.copy(ROOT / file, checkout)
    (checkout / ".toolchains").symlink_to(ROOT / ".toolchains")
    packages.mkdir()
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(name in package.name.lower() for name in ABSENT):
            (packages / package.name).symlink_to(package)
    venv.create(tmp_path / "python", symlinks=True)
    environment = {name: value for name, value in os.environ.items() if "PYTEST" not in name}
    environment["PATH"] = f"{tmp_path / 'python/bin'}{os.pathsep}{os.environ['PATH']}"
    environment["PYTHONPATH"] = str(packages)

    def run(*words):
        command = ["make", "--silent", "-C", checkout, *words]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    return run


@pytest.mark.ci
def test_the_rehearsal_from_a_bare_checkout(make, tmp_path):
    # Inductor's C++ is slow to build, so it is a peer in only one workload.
    for chosen in ("all --no-inductor", "gcn"):
        flags = f"GPU_CHECK_FLAGS={chosen} --contenders triton-graphs,hip-sorted"
        done = make("gpu-check-rehearsal", flags)
        assert done.returncode == 0, done.stdout + done.stderr
    assert "against Inductor's CUDA graphs" in done.stdout
    lines = (tmp_path / "checkout/build/gpu-check.jsonl").read_text().splitlines()
    passed = [result for result in map(json.loads, lines) if result["outcome"] == "passed"]
    assert {result["stage"] for result in passed} >= set(script("gpu_check").STAGES)
    cases = "test_a_repair", "is_seen[triton", "graph_replays", "each_kind_of_gemm[hip"
    models = "pygs_gcn[triton", "pygs_gcn[hip", "model_gat", "schnet_forces", "model_mixtral"
    for words in (*cases, *models):
        assert any(words in result["name"] for result in passed if result["stage"] == "first")


CASES = """
import os, time, pytest
def test_first(): pass
def test_crashes(): os.abort()
def test_fails(): assert 1 == 2
def test_skips(): pytest.skip()
def test_after(): pass
def test_hangs(): time.sleep(600)
def test_last(): pass
"""


def outcomes_of(tmp_path, selection, seconds=600, **settings):
    (tmp_path / "test_all.py").write_text(CASES)
    cases, found = script("gpu_cases"), {}

    def report(result):
        found[result["name"].rpartition("test_")[2]] = result["outcome"]
        if result["name"].endswith("after") and seconds < 600:
            assert time.monotonic() < deadline, "results must come as they are known"

    arguments = [str(tmp_path), f"--rootdir={tmp_path}", "-c", os.devnull, "-k", selection]
    environment = {name: value for name, value in os.environ.items() if "PYTEST" not in name}
    environment["PYTHONPATH"] = str(ROOT / "scripts")
    deadline = time.monotonic() + seconds
    cases.run_cases(cases.Run(arguments, environment, 1, deadline, **settings), report)
    return found


@pytest.mark.ci
def test_a_crash_or_a_hang_loses_only_its_own_case(tmp_path):
    assert outcomes_of(tmp_path, "", seconds=45) == {
        **dict.fromkeys(["first", "after"], "passed"),
        **{"crashes": "crashed", "fails": "failed", "skips": "skipped"},
        **{"hangs": "out of time", "last": "not reached"},
    }


@pytest.mark.ci
def test_a_tool_judges_each_case_and_passed_ones_can_be_left_out(tmp_path):
    tool, done = ["sh", "-c", '"$@"; exit 1', "sh"], ["test_all.py::test_first"]
    found = outcomes_of(tmp_path, "first or after or last", tool=tool, done=done)
    assert found == {"after": "failed", "last": "failed"}


@pytest.mark.ci
@pytest.mark.skipif(torch.cuda.is_available(), reason="it is about a machine with no GPU")
def test_without_a_gpu_it_says_so(make):
    done = make("gpu-check")
    assert done.returncode != 0
    assert "torch sees no GPU" in done.stderr
