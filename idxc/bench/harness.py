"""What the benchmarks share: checking results, timing in turns, and measuring memory."""

from __future__ import annotations

import ctypes
import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from idxc.errors import IdxcError
from idxc.torch_private import tree_map_only

MIN_TURNS = 3


def in_float64(values: Any) -> Any:
    """A copy of each float tensor, which requires a gradient if the original does."""

    def widen(t: Tensor) -> Tensor:
        return t.detach().double().requires_grad_(t.requires_grad) if t.is_floating_point() else t

    return tree_map_only(Tensor, widen, values)


def worst_error(found: Sequence[Tensor], wanted: Sequence[Tensor], floor: float = 0) -> float:
    """Relative to each wanted tensor's norm, plus `floor`. It is NaN if any one is."""
    pairs = ((a.detach(), b.detach()) for a, b in zip(found, wanted, strict=True))
    return float(torch.stack([(a - b).norm() / (b.norm() + floor) for a, b in pairs]).max())


def require_right(who: str, error: float, tolerance: float = 1e-4) -> None:
    if not error < tolerance:
        raise IdxcError(f"{who} gave a wrong result: relative error {error:.1e}")


def check(found: Sequence[Tensor], wanted: Sequence[Tensor]) -> None:
    require_right("a contender", worst_error(found, wanted))


def run_named(benchmarks: Mapping[str, Callable[[], object]], names: Sequence[str]) -> None:
    """With no names, all of them."""
    if unknown := [name for name in names if name not in benchmarks]:
        raise SystemExit(f"unknown benchmark {unknown[0]!r}: choose from {', '.join(benchmarks)}")
    torch.manual_seed(0)
    keep_freed_memory()
    try:
        for name in names or benchmarks:
            benchmarks[name]()
    except IdxcError as error:
        raise SystemExit(f"error: {error}") from None


def describe_machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    processor = next(names, platform.machine())
    return f"{processor}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def keep_freed_memory() -> None:
    """Make glibc reuse freed blocks, as tcmalloc and jemalloc do.

    Otherwise page faults on large temporaries decide the timings, mostly against the peers.
    """
    trim_threshold, mmap_max = -1, -4
    with suppress(AttributeError, OSError):
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)


def time_in_turns(
    contenders: Mapping[str, Callable[..., object]],
    seconds: float = 1.0,
    arguments: Callable[[str], tuple[Any, ...]] = lambda name: (),
    wait: Callable[[], object] = lambda: None,
    least_turns: int = MIN_TURNS,
) -> dict[str, float]:
    """Each contender's median seconds for a call. They take turns, so that drift in the machine's
    speed falls on all alike. `arguments(name)` is called, untimed, before each call.
    """
    for name, contender in contenders.items():
        contender(*arguments(name))
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    deadline, turns = time.perf_counter() + seconds, 0
    while turns < least_turns or time.perf_counter() < deadline:
        turns += 1
        for name, contender in contenders.items():
            for repeat in range(3):  # the first of a turn refills the caches and is dropped
                given = arguments(name)
                wait()
                start = time.perf_counter()
                contender(*given)
                wait()
                if repeat:
                    samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in samples.items()}


def peak_bytes(call: Callable[[], object]) -> int:
    """The most CPU memory that torch's allocator holds in a call, beyond what it held before."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler reports each start and stop
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    assert profiler.profiler is not None
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def copy_bandwidth(working_set: int) -> float:
    """Bytes a second, counting reads and writes, of a copy that touches this many bytes."""
    source = torch.ones(max(working_set // 8, 1 << 16))
    destination = torch.empty_like(source)
    # An addition, since torch's copy of a contiguous tensor may run on one thread.
    copies = {
        "copy": lambda: destination.copy_(source),
        "add": lambda: torch.add(source, 1, out=destination),
    }
    return 2 * source.nbytes / min(time_in_turns(copies, 0.05).values())


def blas_rate() -> float:
    """FLOPs a second of torch's BLAS, on a large contiguous f32 product."""
    matrix = torch.ones(1024, 1024)
    return 2 * 1024**3 / time_in_turns({"mm": lambda: matrix @ matrix}, 0.1)["mm"]
