"""Under torch's profiler each kernel and each sort is an event."""

import torch
from backend_checks import compiled, fresh_dynamo, parameter, profiled  # noqa: F401

from idxc.runtime.cpu.plan_cache import CACHE


def ours(call):
    return {e.name: e for e in profiled(call) if e.name.startswith("idxc::")}


def propagate(x, w, source, target):
    return torch.zeros_like(x).index_add(0, target, x[source] * w[:, None])


def test_kernels_and_sorts_are_named_for_what_they_do():
    arguments = parameter(20, 16), torch.rand(50), *torch.randint(20, (2, 50))
    run = compiled(propagate)
    run(*arguments).sum().backward()
    CACHE.clear()
    events = ours(lambda: run(*arguments).sum().backward())
    assert events.keys() == {"idxc::plan", "idxc::sort", "idxc::gather_mul_scatter_add"}
    assert [20, 16] in events["idxc::gather_mul_scatter_add"].input_shapes
    assert "idxc::sort" not in ours(lambda: run(*arguments).sum().backward())


def test_with_no_profiler_no_event_is_made(monkeypatch):
    arguments = parameter(20, 16), torch.rand(50), *torch.randint(20, (2, 50))
    monkeypatch.setattr("idxc.runtime.events.ProfilerEvent", None)
    compiled(propagate)(*arguments).sum().backward()
