"""Runs the emitters' tests on a GPU, and then times Triton and HIP on both schedules.

It installs nothing, and idxc need not be installed: torch and Triton are the machine's own, and
xdsl and pytest may be on PYTHONPATH. A wrong result makes it fail; a missed goal does not.
"""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TESTS = ROOT / "tests/py"
NEEDED = ("torch", "triton", "numpy", "xdsl", "pytest")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="families or workloads (default: all but `models`)")
    parser.add_argument(
        "--contenders",
        type=lambda text: text.split(","),
        default="triton-sorted,triton-atomic,hip-sorted,hip-atomic",
        help="which of idxc's to time (default: %(default)s)",
    )
    parser.add_argument("--json", type=Path, help="write every step's and kernel's time here")
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--no-timings", action="store_true")
    parser.add_argument("-k", default="", help="which tests, as for pytest")
    parser.add_argument("--seconds", type=float, default=1.0, help="of timing for each workload")
    parser.add_argument(
        "--jobs",
        type=int,
        default=min(8, len(os.sched_getaffinity(0))),
        help="processes that test or compile at once, each with its own memory on the card",
    )
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="with no GPU: on Triton's interpreter and the wave emulator, at tiny sizes",
    )
    return parser.parse_args()


def installed_version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:  # ROCm's Triton has another name
        return "(unknown version)"


def describe_machine(rehearse: bool) -> str:
    import torch

    from idxc.runtime.hip.compilers import describe

    versions = ", ".join(f"{package} {installed_version(package)}" for package in NEEDED[:4])
    if rehearse:
        return f"REHEARSAL with no card, so the times mean nothing\n{versions}"
    if not torch.cuda.is_available():
        sys.exit("gpu-check: torch sees no GPU. `make gpu-check-rehearsal` runs without one.")
    return f"{torch.cuda.get_device_name()}\n{versions}, {describe()}"


def run_tests(options: argparse.Namespace) -> bool:
    """The shared suite in full, and the quick form of every other test that can use a card."""
    suite = TESTS / "test_emitters.py"
    others = [
        path
        for path in sorted(TESTS.glob("test_*.py"))
        if path.name not in (suite.name, "test_triton_builds.py")  # which builds for other cards
        and re.search(r"^from backend_(triton|hip) import", path.read_text(), re.M)
    ]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    command += ["-k", options.k]
    if options.jobs > 1 and find_spec("xdist"):
        command += ["-n", str(options.jobs)]
    environment = os.environ | {"IDXC_TEST_BACKENDS": "triton,hip", "OMP_NUM_THREADS": "1"}
    environment["IDXC_GPU_CHECK"] = "0" if options.rehearse else "1"
    # A mistake in one test file must not keep the rest from a card that is seldom at hand.
    runs = ([suite, "-m", "not ci"], [*others, "--continue-on-collection-errors"])
    statuses = [subprocess.call([*command, *run], cwd=ROOT, env=environment) for run in runs]
    none_selected = 5
    return 0 in statuses and set(statuses) <= {0, none_selected}


def main() -> int:
    options = parse_options()
    if missing := [package for package in NEEDED if not find_spec(package)]:
        sys.exit(f"gpu-check: cannot import {', '.join(missing)}: install or put on PYTHONPATH")
    sys.path[:0] = [str(ROOT), str(TESTS), str(ROOT / "scripts")]
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    os.environ["PYTHONPATH"] = os.pathsep.join(
        [*sys.path[:3], *map(os.path.abspath, filter(None, inherited))]
    )
    os.environ.pop("TRITON_INTERPRET", None)
    machine = describe_machine(options.rehearse)

    import gpu_timings

    if unknown := set(options.only) - gpu_timings.NAMES:
        sys.exit(f"gpu-check: no workload {min(unknown)}: choose from {sorted(gpu_timings.NAMES)}")
    if unknown := set(options.contenders) - set(gpu_timings.OURS):
        sys.exit(f"gpu-check: no contender {min(unknown)}: choose from {list(gpu_timings.OURS)}")
    print(machine, flush=True)
    verdicts = {}
    if not options.no_tests:
        verdicts["tests"] = run_tests(options)
    if not options.no_timings:
        print(f"\n{machine}", flush=True)
        verdicts["workloads"] = gpu_timings.report(options)
    print()
    for name, passed in verdicts.items():
        print(f"{name}: {'passed' if passed else 'FAILED'}")
    return 0 if all(verdicts.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
