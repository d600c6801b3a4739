"""Counts the launches, bytes, FLOPs and waits of training steps on a GPU, with no GPU."""

from __future__ import annotations

import argparse
import json
import statistics
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import torch

from idxc.bench.counts.steps import CONTENDERS, OURS, SORTED, Way, count_step
from idxc.bench.zoo import MODELS as ZOO
from idxc.bench.zoo import forces
from idxc.bench.zoo.example import MissingLibraryError
from idxc.errors import IdxcError
from idxc.report.cost import SCALE, Cost, summed

MODELS = ZOO | forces.PORTABLE
USUAL = ["gcn", "gat", "edge_conv", "mesh", "cg_conv", "molecules"]
USUAL += ["schnet_forces", "nequip", "dlrm_sparse", "mixtral"]
# A title, the count, and which contenders' counts are divided.
_RATIOS = (
    ("Launches, over Inductor's", "launches", OURS, "inductor"),
    (f"Bytes at {SCALE} times the size, over Inductor's", "far_bytes", OURS, "inductor"),
    ("The same, with atomics=False", "far_bytes", SORTED, "inductor"),
    ("FLOPs, over eager's", "flops", OURS, "eager"),
    ("Waits, over eager's", "waits", OURS, "eager"),
)
_HEADER = f"{'launches':>10}{'MB':>10}{f'GB x{SCALE}':>10}{'GFLOP':>10}{'waits':>7}"

Totals = Mapping[str, Mapping[str, Cost]]  # by model, and then by contender


def _columns(cost: Cost) -> str:
    moved = f"{cost.bytes / 1e6:10.1f}{SCALE * cost.far_bytes / 1e9:10.1f}"
    return f"{cost.launches:10}{moved}{cost.flops / 1e9:10.2f}{cost.waits:7}"


def _count(name: str, options: argparse.Namespace) -> dict[str, Cost]:
    totals = {}
    for contender in options.contenders:
        torch.manual_seed(0)
        costs = count_step(MODELS[name](True), Way(contender, options.target, options.autocast))
        totals[contender] = summed(costs.values())
        print(f"{name:20}{contender:12}{_columns(totals[contender])}", flush=True)
        for label in sorted(costs, key=lambda k: -costs[k].launches) if options.details else ():
            print(f"{'':32}{_columns(costs[label])}  {label}")
    return totals


def _print_ratios(totals: Totals) -> None:
    for title, count, ours, peer in _RATIOS:
        pairs = {
            name: (getattr(costs[ours], count), getattr(costs[peer], count))
            for name, costs in totals.items()
            if {ours, peer} <= costs.keys()
        }
        if ratios := {name: a / b for name, (a, b) in pairs.items() if b}:
            worst = max(ratios, key=ratios.__getitem__)
            mean = statistics.geometric_mean(ratios.values()) if all(ratios.values()) else None
            words = "" if mean is None else f"geometric mean {mean:.2f}, "
            print(f"{title}: {words}worst {ratios[worst]:.2f} ({worst})")
        if alone := [name for name, (a, b) in pairs.items() if a and not b]:
            print(f"{title}: only idxc has any, in {', '.join(alone)}")


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m idxc.bench.counts", description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"default: {' '.join(USUAL)}")
    parser.add_argument(
        "--contenders",
        type=lambda text: text.split(","),
        default=",".join(CONTENDERS),
        help="default: %(default)s",
    )
    parser.add_argument("--target", choices=("triton", "hip"), default="triton", help="idxc's")
    parser.add_argument("--autocast", action="store_true", help="to bf16")
    parser.add_argument("--details", action="store_true", help="list who runs what")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the counts to this file")
    options = parser.parse_args(argv)
    for kind, given, known in (
        ("model", options.models, MODELS),
        ("contender", options.contenders, CONTENDERS),
    ):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"unknown {kind} {unknown[0]!r}: choose from {', '.join(known)}")
    return options


def main(argv: Sequence[str] | None = None) -> int:
    options, totals = _parse(argv), {}
    warnings.filterwarnings("ignore", message="Sparse|dynamo_pgo")
    print(f"{'one step':32}{_HEADER}")
    try:
        for name in options.models or USUAL:
            try:
                totals[name] = _count(name, options)
            except MissingLibraryError as error:
                if options.models:
                    raise
                print(f"{name:20}skipped: {error}")
        _print_ratios(totals)
        if options.json:
            options.json.parent.mkdir(parents=True, exist_ok=True)
            options.json.write_text(json.dumps(totals, indent=1, default=asdict) + "\n")
    except (IdxcError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
