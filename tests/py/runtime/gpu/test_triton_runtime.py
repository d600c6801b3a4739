"""Choosing a target for a device, and every way in to the Triton driver."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from backend_triton import DEVICE, HAS_GPU, backends, session
from paths import EXAMPLES

import idxc
from idxc.cli import main as command_line
from idxc.errors import ArgumentError, ToolchainError, UnsupportedError
from idxc.runtime import gpu
from idxc.runtime.gpu import devices
from idxc.runtime.triton import make_driver

SKIP = backends()[0].skip
pytestmark = pytest.mark.skipif(bool(SKIP), reason=SKIP)
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU: run `make gpu-check`")
GCN = EXAMPLES / "gcn.mlir"
CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def _session():
    with session():
        yield


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("hip", "properties", "nearest"),
    [
        (None, SimpleNamespace(major=8), "sm_80"),
        (None, SimpleNamespace(major=9), "sm_90"),
        (None, SimpleNamespace(major=12), "sm_90"),
        ("6.3", SimpleNamespace(gcnArchName="gfx908"), "gfx90a"),
        ("6.3", SimpleNamespace(gcnArchName="gfx90a:sramecc+:xnack-"), "gfx90a"),
        ("6.3", SimpleNamespace(gcnArchName="gfx950"), "gfx942"),
        ("6.3", SimpleNamespace(gcnArchName="gfx1201"), "gfx1100"),
    ],
)
def test_any_gpu_gets_the_nearest_record(hip, properties, nearest, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    target = devices._target_for.__wrapped__(GPU, None, True)
    assert (target.name, target.architecture.name) == ("triton", nearest)


def test_targets_follow_the_device_and_the_options():
    assert gpu.target_for(CPU).name == "cpu"
    assert gpu.target_for(CPU, "triton").atomics
    assert not gpu.target_for(CPU, "triton", atomics=False).atomics
    with pytest.raises(ArgumentError, match="cpu target cannot run on tensors on cuda"):
        gpu.target_for(GPU, "cpu")
    with pytest.raises(UnsupportedError, match="not on mps"):
        gpu.target_for(torch.device("mps"))
    with pytest.raises(UnsupportedError, match="choose from cpu, triton, hip"):
        gpu.target_for(CPU, "metal")


def propagate(x, source, target, weight):
    return torch.zeros_like(x).index_add(0, target, x[source] * weight[:, None])


def graph():
    x = torch.randn(9, 64, device=DEVICE, requires_grad=True)
    return x, *torch.randint(9, (2, 40), device=DEVICE), torch.rand(40, device=DEVICE)


def assert_propagates(function):
    x, *rest = graph()
    wide = x.detach().double().requires_grad_()
    result, expected = function(x, *rest), propagate(wide, *rest)
    result.square().sum().backward()
    expected.square().sum().backward()
    torch.testing.assert_close(result, expected.float(), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(x.grad, wide.grad.float(), rtol=1e-4, atol=1e-4)


def compiled_folder(directory, *flags):
    assert not command_line(["compile", str(GCN), "--grad", "-o", str(directory), *flags])
    return directory


@pytest.mark.parametrize("atomics", [False, True])
def test_every_way_in(atomics, tmp_path):
    choice = {"target": "triton", "atomics": atomics}
    flags = ["--target", "triton", *["--no-atomics"] * (not atomics)]
    options = {**choice, "strict": True, "rest": "eager"}
    assert_propagates(idxc.compile(propagate, **choice))
    assert_propagates(idxc.compile(GCN, **choice))
    assert_propagates(torch.compile(propagate, backend="idxc", options=options))
    assert_propagates(idxc.load(compiled_folder(tmp_path / "folder", *flags)))
    arguments = [argument.detach().cpu() for argument in graph()]
    np.savez(tmp_path / "in.npz", **{f"arg{n}": a.numpy() for n, a in enumerate(arguments)})
    files = ["--inputs", str(tmp_path / "in.npz"), "-o", str(tmp_path / "out.npz")]
    assert not command_line(["run", str(GCN), *flags, *files])
    np.testing.assert_allclose(
        np.load(tmp_path / "out.npz")["out0"], propagate(*arguments), rtol=1e-4, atol=1e-4
    )


def test_deterministic_mode_takes_the_sorted_schedule_and_refuses_atomics(tmp_path, deterministic):
    assert not gpu.target_for(CPU, "triton", atomics=True).atomics
    assert_propagates(idxc.compile(propagate, target="triton"))
    loaded = idxc.load(compiled_folder(tmp_path, "--target", "triton"))
    with pytest.raises(UnsupportedError, match="compile with --no-atomics"):
        loaded(*graph())


def test_missing_or_old_triton_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(ToolchainError, match=r"needs Triton .*pip install"):
        make_driver(None)
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__version__="3.2.0"))
    with pytest.raises(ToolchainError, match=r"3\.2\.0 is too old .*pip install"):
        make_driver(None)


def test_a_folder_and_tensors_that_do_not_go_together(tmp_path, monkeypatch):
    loaded = idxc.load(compiled_folder(tmp_path, "--target", "triton"))
    x, *rest = (argument.detach().cpu() for argument in graph())
    with pytest.raises(ArgumentError, match="move them to one device"):
        loaded(x.to("meta"), *rest)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(ArgumentError, match="TRITON_INTERPRET is set"):
        make_driver(None).check_device(GPU)
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(ArgumentError, match=r"compiled for the target triton.*TRITON_INTERPRET=1"):
        loaded(x, *rest)


@needs_gpu
@pytest.mark.parametrize("atomics", [False, True])
def test_a_call_never_waits_for_the_gpu(atomics):
    function = idxc.compile(propagate, atomics=atomics)
    function(*graph()).sum().backward()
    arguments = graph()
    torch.cuda.set_sync_debug_mode("error")
    try:
        function(*arguments).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
