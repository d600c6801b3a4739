"""Times each op that computes, alone, beside eager: `python scripts/time_ops.py [NAME ...]`.

The ops are the accuracy tests' cases, on larger inputs. Each figure is idxc's time over eager's,
forward and then with the backward pass, less the fixed cost of a call, which an op inside a graph
does not pay. Those over `LIMIT` are marked, and `nan` is too short to tell.
"""

import math
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

import idxc
from idxc.bench.harness import keep_freed_memory, time_in_turns

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/py/support"))
import accuracy
import accuracy_cases as cases

LIMIT = 1.2
Case = Callable[..., Any]


def elements(dtype: torch.dtype) -> dict[str, Any]:
    x, y, z, p, q = (torch.rand(5, 1 << 20) * 0.9 + 0.05).to(dtype)
    return {"x": x, "y": y, "z": z, "p": p, "q": q, "m": x < 0.5}


def entries(dtype: torch.dtype) -> dict[str, Any]:
    many = cases.entries("normal", dtype)
    longer = {name: torch.cat([many[name]] * 20) for name in "vwi"}
    return many | longer | {"starts": many["starts"] * 20}


INPUTS = {
    **dict.fromkeys(("functions", "arithmetic", "activations"), elements),
    **dict.fromkeys(("rows", "norms"), partial(cases.lines, (1200, 1000), 1, "normal")),
    "long rows": partial(cases.lines, (24, 50_000), 1, "normal"),
    "long columns": partial(cases.lines, (50_000, 24), 0, "normal"),
    "products": partial(cases.factors, "normal"),
    "segments": entries,
}


def seconds(case: Case, inputs: list[Any]) -> Iterator[dict[str, float]]:
    results = [t for t in tree_leaves(case(*inputs)) if t.requires_grad]
    seeds = [torch.rand_like(t) for t in results]
    leaves = [t for t in inputs if torch.is_tensor(t) and t.requires_grad]

    def both(run: Case) -> None:
        found = [t for t in tree_leaves(run(*inputs)) if t.requires_grad]
        torch.autograd.grad(found, leaves, seeds, allow_unused=True)

    torch.compiler.reset()
    runs = {"eager": case, "idxc": idxc.compile(lambda *given: case(*given))}
    for step in [lambda run: run(*inputs), both][: 1 + bool(results)]:
        step(runs["idxc"])
        yield time_in_turns({who: partial(step, run) for who, run in runs.items()}, 0.05)


@cache
def fixed_costs() -> list[float]:
    tiny = seconds(lambda x: -x, [torch.ones(1, requires_grad=True)])
    return [times["idxc"] - times["eager"] for times in tiny]


def ratios(case: Case, inputs: list[Any]) -> Iterator[float]:
    for fixed, times in zip(fixed_costs(), seconds(case, inputs), strict=False):
        yield (times["idxc"] - fixed) / times["eager"] if times["eager"] > fixed else math.nan


def main(*names: str) -> None:
    keep_freed_memory()
    warnings.simplefilter("ignore")
    for dtype in (torch.float32, torch.bfloat16):
        for group, draw in INPUTS.items():
            drawn = draw(dtype)
            for key, case in cases.GROUPS[group].cases.items():
                is_wanted = not names or {group, key} & {*names}
                if not is_wanted or isinstance(case, accuracy.Apart) or "backward" in key:
                    continue
                try:
                    case(*(inputs := accuracy._inputs(case, drawn)))
                except RuntimeError:  # Eager lacks it in this type.
                    continue
                found = [*ratios(case, inputs)]
                figures = "".join(f"{ratio:7.2f}" for ratio in found).ljust(16)
                mark = "slow" * any(ratio > LIMIT for ratio in found)
                print(f"{dtype!s:16}{group:14}{key:45}{figures}{mark}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
