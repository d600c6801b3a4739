"""Runs pytest cases in several processes, so that a crash or a stopped GPU loses only its own case.

Every worker collects the same cases, and takes the next that no other has claimed. This file is
also the pytest plugin in each. Workers report on their standard output, as each case ends.
"""

from __future__ import annotations

import faulthandler
import hashlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

Result = dict[str, Any]
_MARK = "\x1egpu-check "
_CASE_SECONDS = 280
_LOG_CHARACTERS = 6000


@dataclass(frozen=True)
class Run:
    arguments: Sequence[str]  # for pytest
    environment: Mapping[str, str]
    jobs: int
    deadline: float  # of `time.monotonic`
    tool: Sequence[str] = ()  # runs each case alone, and judges it by its exit status too
    sample: int = 0  # take only so many cases, evenly spaced
    done: Collection[str] = ()


def run_cases(run: Run, report: Callable[[Result], None]) -> None:
    """`report` gets each case's `name` and `outcome`, with its `seconds` and any `log`."""
    collected: dict[str, None] = {}
    reported = set(run.done)
    lock = threading.Lock()

    def note(result: Result) -> None:
        with lock:
            if result["name"] not in reported:
                reported.add(result["name"])
                report(result)

    def work(claims: Path) -> None:
        while time.monotonic() < run.deadline and _run_worker(run, claims, collected, note):
            if reported >= collected.keys():
                return

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(run.jobs) as pool:
        for name in run.done:
            _claim(Path(folder), name)
        list(pool.map(work, [Path(folder)] * run.jobs))
    for name in collected:
        note({"name": name, "outcome": "not reached"})


def _run_worker(
    run: Run, claims: Path, collected: dict[str, None], note: Callable[[Result], None]
) -> bool:
    """Whether it stopped early after some work, so that another should take its place."""
    command = [
        *run.tool,
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "gpu_cases",
        "-p",
        "no:cacheprovider",
    ]
    command += ["-qq", "-s", "--tb=short", "--disable-warnings", "--continue-on-collection-errors"]
    command += [f"--claims={claims}", f"--sample={run.sample}", *run.arguments]
    command += ["--one-case"] if run.tool else []
    process = subprocess.Popen(
        command,
        env=run.environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    )
    assert process.stdout is not None
    timer = threading.Timer(run.deadline - time.monotonic(), _kill, [process.pid])
    timer.daemon = True
    timer.start()
    current: Result | None = None  # the case that has started, and is not yet reported
    log, has_worked, is_finished = "", False, False
    for line in process.stdout:
        text, _, message = line.partition(_MARK)
        log = (log + text)[-_LOG_CHARACTERS:]
        match json.loads(message or "{}"):
            case {"collected": names}:
                collected.update(dict.fromkeys(names))
            case {"starts": name}:
                current, log, has_worked = {"name": name, "outcome": "crashed"}, "", True
            case {"outcome": _} as result if run.tool and current:
                current = result
            case {"outcome": _} as result:
                note(result)
                current = None
            case {"finished": _}:
                is_finished = True
    status = process.wait()
    timer.cancel()
    is_late = time.monotonic() >= run.deadline
    if current:
        if current["outcome"] == "crashed" and is_late:
            current["outcome"] = "out of time"
        elif current["outcome"] == "passed" and status:
            current["outcome"] = "failed"
        note(current if current["outcome"] == "passed" else {"log": log, **current})
    elif not (has_worked or is_finished):
        outcome = "out of time" if is_late else "crashed"
        note({"name": "starting pytest", "outcome": outcome, "log": log})
    return has_worked and not is_finished


def _kill(group: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def _claim(claims: Path, name: str) -> bool:
    try:
        (claims / hashlib.sha256(name.encode()).hexdigest()).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


# The rest runs in the workers.


def _tell(**message: Any) -> None:
    os.write(1, f"{_MARK}{json.dumps(message)}\n".encode())


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--claims", type=Path)
    parser.addoption("--sample", type=int)
    parser.addoption("--one-case", action="store_true")


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if report.failed:
        _tell(name=report.nodeid, outcome="failed", log=report.longreprtext[-_LOG_CHARACTERS:])


_reports: list[pytest.TestReport] = []


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    _reports.append(report)


def pytest_runtestloop(session: pytest.Session) -> bool:
    options, items = session.config.option, session.items
    if 0 < options.sample < len(items):
        items = [items[n * len(items) // options.sample] for n in range(options.sample)]
    _tell(collected=[item.nodeid for item in items])
    for item in items:
        if not _claim(options.claims, item.nodeid):
            continue
        _tell(starts=item.nodeid)
        faulthandler.dump_traceback_later(_CASE_SECONDS, exit=True)
        _reports.clear()
        item.config.hook.pytest_runtest_protocol(item=item, nextitem=None)
        last = next((report for report in _reports if not report.passed), _reports[-1])
        outcome = last.outcome
        log = last.longrepr[2] if isinstance(last.longrepr, tuple) else last.longreprtext
        failure = _device_failure()
        faulthandler.cancel_dump_traceback_later()
        # A case may stop the GPU with a bad index on purpose, but in no other way.
        if failure and not isinstance(failure, IndexError) and outcome == "passed":
            outcome, log = "failed", str(failure)
        seconds = round(sum(report.duration for report in _reports), 2)
        details = {"log": log[-_LOG_CHARACTERS:]} if log else {}
        _tell(name=item.nodeid, outcome=outcome, seconds=seconds, **details)
        if failure or options.one_case:
            return True
    _tell(finished=True)
    return True


def _device_failure() -> Exception | None:
    import torch

    import idxc

    try:
        idxc.synchronize()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except (idxc.IdxcError, RuntimeError) as error:
        return error
    return None
