"""Times idxc beside its peers on each workload: forward plus backward, results checked first."""

from __future__ import annotations

import argparse
import json
import statistics
import sys
import warnings
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import torch

from idxc import torch_private as private
from idxc.bench import peers, plot
from idxc.bench.harness import blas_rate, describe_machine, keep_freed_memory
from idxc.bench.measure import OURS, Result, measure
from idxc.bench.variety import variety
from idxc.bench.workloads import families
from idxc.bench.zoo import indices
from idxc.errors import IdxcError
from idxc.files import check_output, write_atomically

TITLE = "idxc, forward plus backward: "  # also how a later run knows the plot as its own
_HEADER = (
    f"{'workload':22}{'idxc ms':>9}{'peer ms':>9}  {'fastest peer':18}{'speed':>7}{'floor':>7}"
    f"{'MB':>7}{'eager MB':>9}  speed-up by threads (and a copy's)"
)


def _parser() -> argparse.ArgumentParser:
    example = "example: python -m idxc.bench fused --graph mine.npz"
    parser = argparse.ArgumentParser("python -m idxc.bench", description=__doc__, epilog=example)
    parser.add_argument("only", nargs="*", metavar="NAME", help="families or workloads to run")
    parser.add_argument(
        "--graph", type=Path, help="an .npz with edge_index, for the graph workloads"
    )
    parser.add_argument("--seconds", type=float, default=2.0, help="of timing, for each workload")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="the most")
    parser.add_argument("-o", "--output", type=Path, default=Path("build/bench"), metavar="DIR")
    return parser


def _row(name: str, result: Result) -> str:
    times, peer = result.milliseconds, result.fastest_peer
    ours, copy = result.by_threads, result.copy_by_threads
    scaling = (f"{n}: {ours[1] / ours[n]:.2f} ({copy[1] / copy[n]:.2f})" for n in ours if n > 1)
    return (
        f"{name:22}{times[OURS]:9.2f}{times[peer]:9.2f}  {peer:18}{result.speed_up:6.2f}x"
        f"{result.from_floor:6.1f}x{result.peak_bytes[OURS] / 1e6:7.1f}"
        f"{result.peak_bytes['eager'] / 1e6:9.1f}  {', '.join(scaling)}"
    )


def _is_own_table(path: Path) -> bool:
    try:
        document = json.loads(path.read_bytes())
        is_ours = document.keys() == {"machine", "workloads"}
        return is_ours and all("from_floor" in row for row in document["workloads"].values())
    except (ValueError, AttributeError, TypeError):
        return False


def _is_own_plot(path: Path) -> bool:
    return f">{TITLE}".encode() in path.read_bytes()


def _check_outputs(directory: Path, graph: Path | None) -> None:
    if directory.exists() and not directory.is_dir():
        raise IdxcError(f"cannot write {directory}: it exists, and is not a folder")
    check_output(directory / "results.json", [graph], _is_own_table)
    if find_spec("matplotlib"):
        check_output(directory / "results.svg", [graph], _is_own_plot)


def _save(results: dict[str, Result], machine: str, directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    figures = {
        name: {**asdict(result), "speed_up": result.speed_up, "from_floor": result.from_floor}
        for name, result in results.items()
    }
    document = json.dumps({"machine": machine, "workloads": figures}, indent=1)
    write_atomically(directory / "results.json", document)
    if find_spec("matplotlib"):
        panels = {
            plot.SPEED: [r.speed_up for r in results.values()],
            plot.FLOOR: [r.from_floor for r in results.values()],
            plot.MEMORY: [r.peak_bytes[OURS] / r.peak_bytes["eager"] for r in results.values()],
        }
        plot.draw(TITLE + machine, [*results], panels, directory / "results.svg")
        print(f"Wrote results.json and results.svg in {directory}.")
    else:
        print(f"Wrote results.json in {directory}. For the plot, install the `bench` extra.")


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    if options.threads < 1:
        parser.error("--threads must be at least 1")
    _check_outputs(options.output, options.graph)
    graph = indices.read_graph(options.graph) if options.graph else None
    make_graph = (lambda: graph) if graph else indices.citation_graph
    everything = {**families(make_graph), "variety": variety(make_graph)}
    known = [name for family, members in everything.items() for name in (family, *members)]
    if unknown := [name for name in options.only if name not in known]:
        parser.error(f"unknown workload {unknown[0]!r}: choose from {', '.join(known)}")
    chosen = {
        family: {k: make for k, make in members.items() if {family, k} & {*(options.only or [k])}}
        for family, members in everything.items()
    }
    torch.set_num_threads(options.threads)
    keep_freed_memory()
    warnings.filterwarnings("ignore", message="Sparse")
    # Each thread count makes torch compile again.
    private.dynamo_config.recompile_limit = 64
    counts = sorted({options.threads, *(1 << k for k in range(options.threads.bit_length()))})
    machine = describe_machine()
    print(f"{machine}. Other libraries: {', '.join(peers.installed()) or 'none'}.\n{_HEADER}")
    results: dict[str, Result] = {}
    flop_rate, total = blas_rate(), sum(map(len, chosen.values()))
    for family, members in chosen.items():
        for name, make in members.items():
            progress = f"[{len(results) + 1}/{total}] {name}: compiling, checking and timing"
            print(progress, end="\r" if sys.stderr.isatty() else "\n", file=sys.stderr, flush=True)
            torch.manual_seed(0)
            results[name] = measure(make(), options.seconds, counts, flop_rate)
            print(_row(name, results[name]), flush=True)
        if ratios := [results[name].speed_up for name in members]:
            mean = statistics.geometric_mean(ratios)
            print(f"== {family}: geometric mean {mean:.2f}x, worst {min(ratios):.2f}x", flush=True)
    _save(results, machine, options.output)


if __name__ == "__main__":
    try:
        main()
    except (IdxcError, OSError) as error:
        sys.exit(f"error: {error}")
