"""The kernels that carry a step's bytes have programs enough for a large GPU. None of them runs."""

from contextlib import contextmanager
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from backend_checks import fresh_dynamo  # noqa: F401
from emulator import emulate
from gpu_targets import needs_triton
from triton_assembly import recording

import idxc
from idxc.runtime.gpu.kernels import through_python
from idxc.runtime.hip import modules, steps
from idxc.runtime.triton.steps import TritonSteps

MULTIPROCESSORS = 132  # an H100's
NODES, EDGES = 19_717, 108_365  # Pubmed's, with its loops


class Launch(NamedTuple):
    programs: int
    bytes: int
    scratch_bytes: int


class Idle(modules.Entry):
    def builder(self):
        return tuple

    def load(self):
        return through_python(lambda *_: None, 0)


@contextmanager
def launches_of(target, monkeypatch):
    """The first launch of each fused kernel. The others are its fix-up."""
    kind, found = steps.HipSteps if target == "hip" else TritonSteps, []

    def call(self, call, real=kind.__call__):
        made = list(real(self, call))
        size = sum(int(reach) for member in call.members for reach in member.reaches())
        found.extend(Launch(int(step.blocks), size, int(call.scratch_bytes)) for step in made[:1])
        return made

    monkeypatch.setattr(kind, "__call__", call)
    monkeypatch.setattr(steps, "entry", Idle)
    monkeypatch.setattr("idxc.frontend.partition.regions._remembered", {})
    with emulate() if target == "hip" else recording():
        yield found


def floats(*shape):
    return torch.zeros(shape, requires_grad=True)


def ids(bound, count):
    return torch.arange(count) % bound


def attention(x, left, right, bias, source, target):
    scores = F.leaky_relu((x * left).sum(2)[source] + (x * right).sum(2)[target]).exp()
    totals = scores.new_zeros(len(x), 8).index_add(0, target, scores)
    messages = x[source] * (scores / totals[target])[..., None]
    return F.elu(torch.zeros_like(x).index_add(0, target, messages) + bias)


def pooled(x, kind):
    return x.new_zeros(8, 64).scatter_reduce(0, kind[:, None].expand_as(x), x, "amax")


STEPS = {
    "a bias": lambda: (lambda x, b: (x + b).relu(), floats(NODES, 64), floats(64)),
    "a narrow bias": lambda: (lambda x, b: (x + b).relu(), floats(EDGES * 4, 3), floats(3)),
    "a layer norm": lambda: (
        lambda x, w, b: F.layer_norm(x, [64], w, b),
        *(floats(NODES, 64), floats(64), floats(64)),
    ),
    "a loss": lambda: (lambda x, y: (x - y).square().mean(), floats(NODES, 64), floats(NODES, 64)),
    "a few long rows": lambda: (lambda x: x.sin().sum(1), floats(32, 1024, 64)),
    "a few long segments": lambda: (pooled, floats(EDGES, 64), ids(8, EDGES)),
    "attention": lambda: (
        *(attention, floats(NODES, 8, 8), floats(8, 8), floats(8, 8), floats(8, 8)),
        *(ids(NODES, EDGES), ids(NODES, EDGES)),
    ),
}


@pytest.mark.parametrize("target", [pytest.param("triton", marks=needs_triton), "hip"])
@pytest.mark.parametrize("name", STEPS)
def test_most_of_a_steps_bytes_go_through_kernels_that_fill_the_card(name, target, monkeypatch):
    function, *arguments = STEPS[name]()
    with launches_of(target, monkeypatch) as launches:
        result = idxc.compile(lambda *given: function(*given), target=target, pure=True)(*arguments)
        result.backward(torch.ones_like(result))
    total = sum(launch.bytes for launch in launches)
    # `split-sums` gives its two sums chunks of 16 rows, and one of HIP's blocks takes 16 of those.
    least = NODES // 256 if (name, target) == ("attention", "hip") else MULTIPROCESSORS
    starved = [launch for launch in launches if launch.programs < least]
    assert sum(launch.bytes for launch in starved) < total / 20, launches
    # Nor is that bought with partial results, which the fix-up would have to read.
    assert sum(launch.scratch_bytes for launch in launches) < total / 6, launches
