"""`idxc.scatter.install()`."""

import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest

import idxc.scatter


@pytest.mark.ci
def test_pyg_and_torchscript_run_through_it():
    subprocess.run([sys.executable, Path(__file__).with_name("stand_in_worker.py")], check=True)


def test_the_real_package_is_left_alone(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_scatter", real := ModuleType("torch_scatter"))
    with pytest.warns(UserWarning, match="already imported"):
        assert not idxc.scatter.install()
    assert sys.modules["torch_scatter"] is real and "torch_scatter.utils" not in sys.modules
