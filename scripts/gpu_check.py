"""Tests and times idxc on a GPU, in stages that can each be run alone.

It installs nothing, and idxc need not be installed: torch and Triton are the machine's own, and
other packages may be on PYTHONPATH or in .wheels. A wrong result makes it fail; a missed goal does
not.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
import tomllib
import zipfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
TESTS = ROOT / "tests/py"
NEEDED = ("torch", "triton", "numpy", "xdsl", "tqdm", "pytest")
REHEARSED_CASES = 4  # of each run of pytest, after the first stage
STAGE_SECONDS = 540  # which leaves a minute of ten to start and to report
OK = ("passed", "skipped")


@dataclass(frozen=True)
class Cases:
    files: str  # by name, anywhere under tests/py
    selection: str = ""  # as for pytest's -k
    environment: dict[str, str] = field(default_factory=dict)
    tool: str = ""  # of compute-sanitizer
    jobs: int | None = None
    needs_driver: bool = False  # so a rehearsal gives it a stand-in


@dataclass(frozen=True)
class Stage:
    cases: Sequence[Cases] = ()
    timings: Sequence[str] = ()  # families or workloads
    contenders: str = "triton-atomic,hip-atomic,triton-graphs,triton-sorted,hip-sorted"
    tunes: Sequence[str] = ()  # workloads whose winners under max-autotune are printed


_DEVICE = "gpu_device_cases.py"
_FIRST = "each_kind or a_repair or graph_replays or (is_seen and reads and not reads_)"
_FIRST += " or (pygs and inductor)"
_SANITIZED = "each_kind or a_repair"
_RUNTIME = "test_gpu_plans.py test_gpu_training.py test_stored_gpu_folders.py"
_RUNTIME += " test_triton_runtime.py test_hip_runtime.py test_host_program.py"
_TIMED = "goals", "fused", "index", "gemm", "variety", "large", "models", "forces"
_UNCACHED = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # or every address would look valid

STAGES = {
    "first": Stage(
        [Cases(f"test_gpu_training.py {_DEVICE}", _FIRST, needs_driver=True)],
        ["model_gat", "model_pyg_schnet_forces", "model_mixtral"],
        "triton-atomic,hip-atomic,triton-graphs",
    ),
    "runtime": Stage(
        [Cases(_DEVICE, f"not ({_FIRST})", needs_driver=True), Cases(_RUNTIME, f"not ({_FIRST})")]
    ),
    "errors": Stage([Cases("gpu_stopping_cases.py", needs_driver=True)]),
    **{
        name: Stage([Cases("test_emitters.py", name, {"IDXC_TEST_BACKENDS": "triton,hip"})])
        for name in ("triton-sorted", "triton-atomic", "hip-sorted", "hip-atomic")
    },
    "kernels": Stage(
        [Cases("test_triton_kernels.py test_hip_kernels.py test_gemm_gpu.py", "not builds")]
    ),
    "sanitizer": Stage(
        [
            Cases(_DEVICE, _SANITIZED, _UNCACHED, "memcheck"),
            Cases(_DEVICE, f"({_SANITIZED}) and hip and not atomic", tool="racecheck"),
        ]
    ),
    "scale": Stage([Cases("gpu_scale_cases.py", jobs=1)]),
    "tuning": Stage([Cases("test_gpu_tuning.py")], tunes=["gcn", "gat", "typed_linear"]),
    **{family: Stage(timings=[family]) for family in _TIMED},
}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "only",
        nargs="*",
        default=["first"],
        help=f"`all`, workloads, or any of the stages {' '.join(STAGES)} (default: first)",
    )
    parser.add_argument(
        "--contenders",
        type=lambda text: text.split(","),
        help=f"which of idxc's to time (default: {Stage.contenders}; `first` takes three)",
    )
    parser.add_argument(
        "--json",
        type=Path,
        default=ROOT / "build/gpu-check.jsonl",
        help="add a line here for each result, as it comes (default: build/gpu-check.jsonl)",
    )
    parser.add_argument(
        "--resume", action="store_true", help="skip the cases and workloads that it has as passed"
    )
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--no-timings", action="store_true")
    parser.add_argument(
        "--no-inductor", action="store_true", help="leave out the peers that take long to compile"
    )
    parser.add_argument("-k", default="", help="which tests, as for pytest")
    parser.add_argument("--seconds", type=float, default=1.0, help="of timing for each workload")
    parser.add_argument(
        "--jobs",
        type=int,
        default=min(12, len(os.sched_getaffinity(0))),
        help="processes that test or compile at once, each with its own memory on the GPU",
    )
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="with no GPU: a sample of each stage, at tiny sizes and with no limit of time",
    )
    parser.add_argument(
        "--every-case", action="store_true", help="rehearse the whole of each stage, not a sample"
    )
    options = parser.parse_args()
    if options.every_case and not options.rehearse:
        parser.error("--every-case goes with --rehearse: on a GPU every case runs anyway")
    return options


def installed_version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def declare_entry_points(folder: Path) -> None:
    """Writes what pip would, so that torch finds `backend="idxc"` as it does for a user."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    name, release = project["name"], project["version"]
    (info := folder / f"{name}-{release}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {release}\n")
    with (info / "entry_points.txt").open("w") as file:
        for group, entries in project["entry-points"].items():
            print(f"[{group}]", *map(" = ".join, entries.items()), sep="\n", file=file)


def set_import_paths(scratch: Path) -> None:
    """Here and in every worker. Only the wheels that this Python lacks are unpacked."""
    for wheel in sorted(ROOT.glob(".wheels/*.whl")):
        if not installed_version(wheel.name.partition("-")[0]):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(scratch)
    declare_entry_points(scratch)
    ours = list(map(str, (ROOT, TESTS / "support", ROOT / "scripts", scratch)))
    sys.path[:0] = ours
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    os.environ["PYTHONPATH"] = os.pathsep.join([*ours, *map(os.path.abspath, inherited)])


def describe_machine(rehearse: bool) -> str:
    import torch

    from idxc.runtime.hip.compilers import describe

    # ROCm's Triton has another name.
    versions = ", ".join(f"{name} {installed_version(name) or '(unknown)'}" for name in NEEDED[:4])
    if rehearse:
        return f"REHEARSAL with no GPU, so the times mean nothing; {versions}"
    if not torch.cuda.is_available():
        sys.exit("gpu-check: torch sees no GPU. `make gpu-check-rehearsal` runs without one.")
    return f"{torch.cuda.get_device_name()}; {versions}, {describe()}"


class Check:
    def __init__(self, options: argparse.Namespace, machine: str) -> None:
        self.options, self.machine = options, machine
        self.outcomes: dict[str, Counter[str]] = {}
        self.earlier: list[dict[str, Any]] = []
        if options.resume and options.json.exists():
            self.earlier = list(map(json.loads, options.json.read_text().splitlines()))
        options.json.parent.mkdir(parents=True, exist_ok=True)

    def run(self, name: str, stage: Stage) -> None:
        import gpu_timings

        options, started = self.options, time.monotonic()
        self.stage, self.outcomes[name] = name, Counter()
        seconds = 86_400 if options.rehearse else STAGE_SECONDS
        print(f"\n===== {name} ({self.machine})", flush=True)
        workloads = [] if options.no_timings else gpu_timings.workloads_in(stage.timings)
        for cases in () if options.no_tests else stage.cases:
            self.run_cases(cases, started + seconds * (0.4 if workloads else 1))
        sample = workloads[:1] if self.is_sampled else workloads
        if sample := [workload for workload in sample if workload not in self.passed_before()]:
            contenders = options.contenders or stage.contenders.split(",")
            chosen = argparse.Namespace(**vars(options) | {"contenders": contenders})
            gpu_timings.run(sample, chosen, started + seconds, self.record)
        if stage.tunes and not options.no_timings:
            import gpu_tuning

            gpu_tuning.run(stage.tunes, options.rehearse, started + seconds, self.record)
        print(f"{name} took {time.monotonic() - started:.0f} s", flush=True)

    @property
    def is_sampled(self) -> bool:
        """Never the first stage, nor workloads that were named one by one."""
        is_whole = self.options.every_case or self.stage in ("first", "timings")
        return self.options.rehearse and not is_whole

    def passed_before(self) -> set[str]:
        """In this stage, on this machine. Only the last result of each counts."""
        last = {
            result["name"]: result["outcome"]
            for result in self.earlier
            if (result["machine"], result["stage"]) == (self.machine, self.stage)
        }
        return {name for name, outcome in last.items() if outcome == "passed"}

    def run_cases(self, cases: Cases, deadline: float) -> None:
        from gpu_cases import Run, run_cases

        options, tool, label = self.options, [], f"{cases.tool} " if cases.tool else ""
        if cases.tool and options.rehearse:
            print(f"{cases.tool}: its cases are rehearsed without compute-sanitizer")
        elif cases.tool and not (program := shutil.which("compute-sanitizer")):
            reason = "compute-sanitizer, which comes with CUDA, is not on PATH"
            return self.record({"name": cases.tool, "outcome": "skipped", "log": reason})
        elif cases.tool:
            tool = [program, f"--tool={cases.tool}", "--error-exitcode=1", "--print-limit=5"]
            tool += ["--target-processes=application-only", "--report-api-errors=no"]
        environment = {**os.environ, **cases.environment, "OMP_NUM_THREADS": "1"}
        environment["IDXC_GPU_CHECK"] = "0" if options.rehearse else "1"
        environment["CI"] = "1"  # unlike "true", it lets a missing compiler skip its cases
        if options.rehearse and cases.needs_driver:
            if all(map(find_spec, ("elftools", "msgpack"))):
                environment["IDXC_STAND_IN"] = "sm_90"
            else:
                print("Without pyelftools and msgpack there is no stand-in for the driver")
        selection = " and ".join(f"({k})" for k in (cases.selection, options.k) if k)
        arguments = [str(next(TESTS.rglob(name))) for name in cases.files.split()]
        # The suite's quick and slow tests are both quick enough on a GPU.
        arguments += ["-k", selection, "-m", "not long"]
        done = [name.removeprefix(label) for name in self.passed_before() if name.startswith(label)]
        sample = REHEARSED_CASES if self.is_sampled else 0
        run = Run(arguments, environment, cases.jobs or options.jobs, deadline, tool, sample, done)
        run_cases(run, lambda result: self.record(result | {"name": label + result["name"]}))

    def record(self, result: dict[str, Any]) -> None:
        self.outcomes[self.stage][result["outcome"]] += 1
        with self.options.json.open("a") as file:
            print(json.dumps({"machine": self.machine, "stage": self.stage, **result}), file=file)
        outcome = result["outcome"] if result["outcome"] in OK else result["outcome"].upper()
        seconds = f" ({result['seconds']:.1f} s)" if "seconds" in result else ""
        print(f"{outcome:12}{result['name'].replace('tests/py/', '')}{seconds}", flush=True)
        if "log" in result:
            print(result["log"], flush=True)

    def summarise(self) -> bool:
        print()
        for name, outcomes in self.outcomes.items():
            verdict = "passed" if set(outcomes) <= set(OK) else "FAILED"
            counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items())
            print(f"{name}: {verdict} ({counts})" if outcomes else f"{name}: nothing to run")
        total = sum(self.outcomes.values(), Counter[str]())
        return bool(total or self.earlier) and set(total) <= set(OK)


def main(scratch: Path) -> int:
    options = parse_options()
    options.json = options.json.absolute()
    set_import_paths(scratch)
    os.chdir(ROOT)
    if missing := [package for package in NEEDED if not find_spec(package)]:
        sys.exit(
            f"gpu-check: cannot import {', '.join(missing)}: install it or put it on PYTHONPATH. "
            "For a machine with no network, `make gpu-wheels` gathers all but torch's own in "
            ".wheels. Git ignores that folder, so copy it too, or use `make gpu-bundle`."
        )
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ.setdefault("IDXC_CACHE_DIR", str(scratch / "cache"))  # which all workers share
    machine = describe_machine(options.rehearse)

    import gpu_timings
    from gpu_workloads import OURS

    if "all" in options.only:
        options.only = [*STAGES, *(name for name in options.only if name not in (*STAGES, "all"))]
    if unknown := set(options.only) - {*STAGES, *gpu_timings.NAMES}:
        known = ["all", *STAGES, *sorted(gpu_timings.NAMES - set(STAGES))]
        sys.exit(f"gpu-check: no stage or workload {min(unknown)}: choose from {', '.join(known)}")
    if unknown := set(options.contenders or ()) - set(OURS):
        sys.exit(f"gpu-check: no contender {min(unknown)}: choose from {list(OURS)}")
    check = Check(options, machine)
    for name in options.only:
        if name in STAGES:
            check.run(name, STAGES[name])
    if others := [name for name in options.only if name not in STAGES]:
        check.run("timings", Stage(timings=others))
    return 0 if check.summarise() else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as folder:
        sys.exit(main(Path(folder)))
