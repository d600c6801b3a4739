"""Real launchers against a stand-in for each vendor's driver, which needs a process to itself.

`make launch-check` runs the tests marked `ci` on the oldest Triton and on the newest.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from gpu_targets import needs_triton
from hip_assembly import installed

pytestmark = needs_triton
HERE = Path(__file__).parent
CASES = ["gpu_device_cases.py", "stand_in_cases.py"]
each_vendor = pytest.mark.parametrize("architecture", ["sm_90", "gfx942"])


def run_on(architecture, files, *options):
    installed("libhiprtc.so")
    left_out = ("PYTEST", "TRITON_INTERPRET")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(left_out)}
    environment["IDXC_STAND_IN"] = architecture
    environment["TRITON_CACHE_DIR"] = str(Path(os.environ["IDXC_CACHE_DIR"], "triton"))
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--show-capture=no"]
    command += ["-p", "no:cacheprovider", *options, *(HERE / name for name in files)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-4000:]
    assert "Exception ignored" not in done.stderr


def test_the_main_launches():
    run_on("sm_90", CASES, "-k", "stay_loaded or a_repair or is_seen or refuses")


@pytest.mark.ci
@each_vendor
def test_every_launch(architecture):
    run_on(architecture, CASES, "-m", "not long")


@pytest.mark.ci
@each_vendor
def test_a_training_step_of_pygs_gcn(architecture):
    run_on(architecture, ["test_gpu_training.py"], "-m", "not long", "-k", "pygs_gcn")


@pytest.mark.ci
@pytest.mark.parametrize(
    ("architecture", "selection"),
    [
        ("gfx950", "tf32 or (a_repair and triton)"),
        ("gfx1100", "tf32 or a_repair"),
        ("sm_130", "a_repair and hip"),  # newer than NVRTC
    ],
)
def test_other_gpus(architecture, selection):
    run_on(architecture, CASES, "-k", selection)
