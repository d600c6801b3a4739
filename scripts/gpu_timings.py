"""The timings of `make gpu-check`: steps that are each waited for, and the kernels within them.

Each workload has a process. Several compile at once, and then they are timed one at a time.
"""

from __future__ import annotations

import math
import multiprocessing
import os
import signal
import statistics
import time
import warnings
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, wait
from contextlib import ExitStack, suppress
from typing import Any

import torch
from gpu_workloads import FAMILIES, GOALS, GRAPHS, HOST_TRIP, PEERS, Contest, enter_all
from torch.profiler import ProfilerActivity, profile

from idxc.bench.harness import MIN_TURNS, time_in_turns
from idxc.bench.zoo.example import MissingLibraryError

NAMES = {*FAMILIES, *(name for names in FAMILIES.values() for name in names)}
PROFILED_STEPS = 5
SECONDS_TO_PROFILE = 2  # allowed for each workload
MARK = "spin_kernel"
CLOCK_SKEW = 0.01  # the profiler drops a kernel that seems to lie outside its window

Times = dict[str, float]
Record = Callable[[dict[str, Any]], None]

# A worker's state.
_contest = Contest()
_emulation = ExitStack()


def prepare(name: str, options: Namespace, deadline: float) -> list[str]:
    """Gives the contenders for which there was no time."""
    warnings.filterwarnings("ignore", message="Sparse|TensorFloat32")
    torch._inductor.config.compile_threads = 1
    torch._dynamo.config.recompile_limit = 32  # every contender's graphs are in one list
    torch.utils.deterministic.fill_uninitialized_memory = False
    if options.rehearse:
        from emulator import emulate

        os.environ["TRITON_INTERPRET"] = "1"
        _emulation.enter_context(emulate())
    # Only the trip through the host computes on the CPU.
    torch.set_num_threads(torch.get_num_threads() if name == HOST_TRIP else 1)
    _contest.deadline = deadline
    _contest.left_out = ("inductor", GRAPHS) if options.no_inductor else ()
    enter_all(_contest, name, "cpu" if options.rehearse else "cuda", options.contenders)
    torch.cuda.empty_cache()
    return _contest.late


def wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def time_steps(seconds: float, turns: int) -> Times:
    times = time_in_turns(_contest.steps, seconds, _contest.arguments, wait_for_gpu, turns)
    torch.cuda.empty_cache()
    return times


def profiling() -> profile:
    """The profiler slows every later launch, so it comes after the steps' timings."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it reports each start and stop
    warnings.filterwarnings("ignore", message=".*Profiler clears events")
    has_gpu = torch.cuda.is_initialized()
    return profile(activities=[ProfilerActivity.CUDA if has_gpu else ProfilerActivity.CPU])


def start_profiler() -> None:
    with profiling():
        wait_for_gpu()


def mark() -> None:
    """Launch the kernel `MARK`, so that one profile can hold many steps."""
    if torch.cuda.is_initialized():
        torch.cuda._sleep(1)


def time_kernels(repeats: int) -> dict[str, list[tuple[str, float]]]:
    """For each contender, the name and the seconds of all that a step runs on the GPU."""
    with profiling() as profiler:
        time.sleep(CLOCK_SKEW)
        for who, run in _contest.steps.items():
            for _ in range(repeats):
                arguments = _contest.arguments(who)
                mark()
                run(*arguments)
                mark()
        wait_for_gpu()
        time.sleep(CLOCK_SKEW)
    events = profiler.profiler.kineto_results.events()  # type: ignore[union-attr]
    events = [e for e in events if e.device_type().name == "CUDA" and not e.is_user_annotation()]
    events.sort(key=lambda event: event.start_ns())
    marks = [n for n, event in enumerate(events) if MARK in event.name()]
    steps = [events[start + 1 : stop] for start, stop in zip(marks[::2], marks[1::2], strict=True)]
    torch.cuda.empty_cache()
    return {
        who: [
            (same[0].name(), statistics.median(event.duration_ns() for event in same) / 1e9)
            for same in zip(*steps[n * repeats : (n + 1) * repeats], strict=False)
        ]
        for n, who in enumerate(_contest.steps)
    }


def measure_together(
    names: Sequence[str], options: Namespace, deadline: float, record: Record
) -> dict[str, dict[str, Any]]:
    # Workers fork from a server that has imported torch, and must not have touched the GPU.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["gpu_timings", "torch._inductor.compile_fx"])
    results: dict[str, dict[str, Any]] = {name: {"steps": {}, "kernels": {}} for name in names}
    workers = {name: ProcessPoolExecutor(1, context) for name in names}
    processes = {name: worker.submit(os.getpid) for name, worker in workers.items()}

    def stop(name: str) -> None:
        with suppress(ProcessLookupError):
            os.kill(processes[name].result(), signal.SIGKILL)
        workers.pop(name).shutdown()

    def outcome(name: str, future: Future[Any], until: float = deadline) -> Any:
        """One workload's failure must not cost the others their turn on the GPU."""
        try:
            return future.result(max(until - time.monotonic(), 0))
        except TimeoutError:
            record({"name": name, "outcome": "out of time"})
        except MissingLibraryError as error:
            record({"name": name, "outcome": "skipped", "log": str(error)})
        except Exception as error:
            record({"name": name, "outcome": "crashed", "log": str(error.__cause__ or error)})
        stop(name)
        return {}

    seconds, turns, repeats = options.seconds, MIN_TURNS, PROFILED_STEPS
    if options.rehearse:  # where an interpreted step takes seconds
        seconds, turns, repeats = 0, 1, 1
    # One that compiles for too long must leave time to measure the others.
    compiled_by = deadline - len(names) * (seconds + SECONDS_TO_PROFILE)
    prepared = {
        name: worker.submit(prepare, name, options, compiled_by) for name, worker in workers.items()
    }
    for name, future in prepared.items():
        results[name]["late"] = outcome(name, future, compiled_by)
    for name, worker in list(workers.items()):
        if steps := outcome(name, worker.submit(time_steps, seconds, turns)):
            results[name]["steps"] = steps
            result = _verdict(options.contenders, steps, results[name]["late"])
            record({"name": name, **result, "steps": steps})
    started = [worker.submit(start_profiler) for worker in workers.values()]
    wait(started, max(deadline - time.monotonic(), 0))
    for name, worker in list(workers.items()):
        if kernels := outcome(name, worker.submit(time_kernels, repeats)):
            results[name]["kernels"] = kernels
            record({"name": f"{name}'s kernels", "outcome": "passed", "kernels": kernels})
    for name in list(workers):
        stop(name)
    return results


def _verdict(contenders: Sequence[str], steps: Times, late: Sequence[str]) -> dict[str, str]:
    if wrong := [who for who in contenders if who not in (*steps, *late)]:
        return {"outcome": "failed", "log": f"  it failed for {', '.join(wrong)}"}
    if late:
        return {"outcome": "out of time", "log": f"  no time was left for {', '.join(late)}"}
    return {"outcome": "passed"}


def by_column(times: Times) -> Times:
    """A workload's specialists share one column, which has the fastest."""
    columns: Times = defaultdict(lambda: math.inf)
    for who, seconds in times.items():
        columns[who.split()[0]] = min(columns[who.split()[0]], seconds)
    return dict(columns)


def print_table(title: str, table: dict[str, Times], contenders: Sequence[str]) -> None:
    columns = [who for who in PEERS if any(who in times for times in table.values())]
    columns += contenders
    print(f"\n{title:26}" + "".join(f"{who:>16}" for who in columns))
    for name, times in (row for row in table.items() if row[1]):  # the others were not run
        cells = (f"{1e6 * times[who]:.1f}" if who in times else "-" for who in columns)
        print(f"{name:26}" + "".join(f"{cell:>16}" for cell in cells))


def print_goal(title: str, target: float, ratios: dict[str, float]) -> None:
    print(f"\n{title} (goal: {target}x)")
    for who, ratio in ratios.items():
        print(f"  {who:14}{ratio:7.2f}x  {'met' if ratio >= target else 'missed'}")


def print_goals(table: dict[str, Times], contenders: Sequence[str]) -> None:
    def speedups(names: Sequence[str], peer: str, who: str) -> list[float]:
        return [table[n].get(peer, math.nan) / table[n].get(who, math.nan) for n in names]

    if HOST_TRIP in table:
        ratios = {who: speedups([HOST_TRIP], "host", who)[0] for who in contenders}
        print_goal("The gradient of x[ids,:,:] against a trip through the host", 15, ratios)
    if scatters := [name for name in GOALS if name != HOST_TRIP and name in table]:
        ratios = {w: min(speedups(scatters, "eager", w)) for w in contenders if "sorted" in w}
        print_goal("A cached plan against torch's atomics, the worst scatter", 1, ratios)
    if fused := [name for name in FAMILIES["fused"] if name in table]:
        for peer, title in (("inductor", "Inductor"), (GRAPHS, "Inductor's CUDA graphs")):
            if not any(peer in table[name] for name in fused):
                continue
            ratios = {w: statistics.geometric_mean(speedups(fused, peer, w)) for w in contenders}
            print_goal(f"Fused workloads against {title}, the geometric mean", 1.5, ratios)


def workloads_in(chosen: Sequence[str]) -> list[str]:
    return [
        name
        for family, members in FAMILIES.items()
        for name in members
        if family in chosen or name in chosen
    ]


def run(names: Sequence[str], options: Namespace, deadline: float, record: Record) -> None:
    """Records each workload as it is measured, and then prints the tables and the goals."""
    results = {}
    for start in range(0, len(names), options.jobs):
        results |= measure_together(names[start : start + options.jobs], options, deadline, record)
    steps = {name: by_column(result["steps"]) for name, result in results.items()}
    kernels = {
        name: by_column({who: sum(t for _, t in ran) for who, ran in result["kernels"].items()})
        for name, result in results.items()
    }
    print_table("microseconds in kernels", kernels, options.contenders)
    print_table("microseconds a step", steps, options.contenders)
    print_goals(steps, options.contenders)
