"""`make gpu-check`, in everything but the device."""

import os
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]


@pytest.fixture
def make(tmp_path):
    """Runs in a bare checkout, on a Python in which nothing is installed."""
    checkout, packages = tmp_path / "checkout", tmp_path / "packages"
    for folder in ("idxc", "scripts", "tests", "examples"):
        shutil.copytree(ROOT / folder, checkout / folder, ignore=shutil.ignore_patterns("__py*"))
    for file in ("Makefile", "hip.mk", "pyproject.toml"):
        shutil.copy(ROOT / file, checkout)
    packages.mkdir()
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if "idxc" not in package.name:
            (packages / package.name).symlink_to(package)
    venv.create(tmp_path / "python", symlinks=True)
    environment = {name: value for name, value in os.environ.items() if "PYTEST" not in name}
    environment.setdefault("CI", "1")  # which adds the atomic schedule's tests
    environment["PATH"] = f"{tmp_path / 'python/bin'}{os.pathsep}{os.environ['PATH']}"
    environment["PYTHONPATH"] = str(packages)

    def run(*words):
        command = ["make", "--silent", "-C", checkout, *words]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    return run


@pytest.mark.ci
def test_the_rehearsal_from_a_bare_checkout(make):
    flags = "-k 'edge_dot-grad or two_dimensions' --jobs 2 goals edge_dot"
    done = make("gpu-check-rehearsal", f"GPU_CHECK_FLAGS={flags}")
    assert done.returncode == 0, done.stdout + done.stderr
    for words in ("4 passed", "hip-atomic", "edge_dot", "against Inductor", "workloads: passed"):
        assert words in done.stdout


@pytest.mark.ci
@pytest.mark.skipif(torch.cuda.is_available(), reason="it is about a machine with no card")
def test_without_a_card_it_says_so(make):
    done = make("gpu-check")
    assert done.returncode != 0
    assert "torch sees no GPU" in done.stderr
