"""Inductor's options, and what a compilation tells those who watch it."""

import io
import os
import subprocess
import sys
import time

import pytest
import torch
from backend_checks import check, compiled, fresh_dynamo, parameter, smoothed  # noqa: F401

import idxc
from idxc.runtime import progress


def pick(x, ids):
    return (smoothed(x)[ids].cumsum(0).sin() * 2).softmax(1)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"max_autotunes": True}, "did you mean 'max_autotune'"),
        ({"stricts": True}, "did you mean 'strict'"),
        ({"max-autotune": "yes"}, "'max_autotune' cannot be 'yes'"),
        ({"max_autotune": True, "rest": "eager"}, "Inductor's option"),
    ],
)
def test_bad_options(options, complaint):
    with pytest.raises(idxc.ArgumentError, match=complaint):
        torch.compile(pick, backend="idxc", options=options)(torch.ones(3, 2), torch.tensor([1]))


@pytest.mark.ci
def test_inductor_gets_its_options():
    seen = []
    options = {"post_grad_custom_post_pass": seen.append, "cpp.dynamic_threads": True}
    ours = torch.compile(pick, backend="idxc", options=options)
    check(ours, pick, parameter(5, 8), torch.tensor([1, 4, 1]))
    assert len(seen) == 2 and all("call_module" in str(graph) for graph in seen)


@pytest.mark.ci
def test_freezing():
    model = torch.nn.Sequential(
        torch.nn.Embedding(9, 8), torch.nn.Conv1d(3, 4, 3), torch.nn.GELU()
    ).eval()
    ours, ids = torch.compile(model, backend="idxc", options={"freezing": True}), [[1, 4, 1]]
    with torch.no_grad():
        torch.testing.assert_close(ours(torch.tensor(ids)), model(torch.tensor(ids)))


@pytest.mark.ci
def test_torch_trace_holds_each_region(tmp_path):
    code = """
import torch
torch.compile(lambda x, i: x[i], backend="idxc")(torch.ones(3), torch.arange(2))
"""
    environment = os.environ | {"TORCH_TRACE": str(tmp_path)}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
    log = "".join(file.read_text() for file in tmp_path.iterdir())
    assert "idx.gather" in log.partition('"name": "idxc_region"')[2]


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "quiet", "is_shown"),
    [(Terminal, 0, True), (Terminal, 1e9, False), (io.StringIO, 0, False)],
)
def test_progress_is_for_long_waits_on_terminals(monkeypatch, built, stream, quiet, is_shown):
    monkeypatch.setattr(sys, "stderr", screen := stream())
    monkeypatch.setattr(progress, "QUIET_SECONDS", quiet)
    compiled(lambda x, ids: x[ids])(torch.ones(3, 2), torch.tensor([1, 2]))
    text = screen.getvalue()
    assert ("idxc is compiling" in text and "fusing" in text) if is_shown else not text
    assert "\n" not in text and not text.rstrip("\r").rpartition("\r")[2].strip()


def test_progress_appears_in_the_middle_of_a_stage(monkeypatch):
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    monkeypatch.setattr(progress, "QUIET_SECONDS", 1e9)
    with progress.stage("waiting"):
        monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
        deadline = time.monotonic() + 60
        while "waiting" not in screen.getvalue():
            assert time.monotonic() < deadline
            time.sleep(0.02)
