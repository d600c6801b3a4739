"""Options that every test shares."""

import atexit
import gc
import os
import shutil
import tempfile
from importlib.util import find_spec

import pytest
from paths import ROOT

pytest_plugins = ["gpu_targets"]
if find_spec("hypothesis"):  # which `make gpu-check` does without
    pytest_plugins.append("properties")

# Torch and xDSL make millions of objects that live long, and little cyclic garbage.
gc.set_threshold(100_000)
# Set on import, so that xdist's workers and the tests' subprocesses inherit the one cache.
if not os.environ.get("IDXC_CACHE_DIR"):
    os.environ["IDXC_CACHE_DIR"] = tempfile.mkdtemp(prefix="idxc-tests-")
    atexit.register(shutil.rmtree, os.environ["IDXC_CACHE_DIR"], ignore_errors=True)
# The scripts that tests start import the same helpers.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.environ.get("PYTHONPATH"), str(ROOT / "tests/py/support")])
)


def pytest_configure(config):
    config.addinivalue_line("markers", "long: a long sweep, left out unless `-m long` asks for it")


def pytest_collection_modifyitems(config, items):
    if "long" not in config.getoption("markexpr"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("long")])
        items[:] = [item for item in items if not item.get_closest_marker("long")]


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.stats.get("passed", [])
    if count := sum(dict(report.user_properties).get("random programs", 0) for report in reports):
        terminalreporter.write_line(f"{count} random programs ran")


@pytest.fixture
def built(monkeypatch):
    """The name of each function that is compiled."""
    from idxc.jit import compiled as api

    names, load = [], api.load_function

    def counting(function, target):
        names.append(function.sym_name.data)
        return load(function, target)

    monkeypatch.setattr(api, "load_function", counting)
    monkeypatch.setattr("idxc.frontend.partition.regions._remembered", {})
    return names


@pytest.fixture(autouse=True)
def lowering_afresh_if_patched(request):
    """The cache of programs knows idxc's files, and not what a test replaces in memory."""
    if "monkeypatch" in request.fixturenames:
        request.getfixturevalue("monkeypatch").setenv("IDXC_CACHE_PROGRAMS", "0")
