"""The stage `tuning` of `make gpu-check`: each kernel's winner under max-autotune, beside its
default. With the sorted schedule the winners must also give the default's very bits.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import product
from typing import Any
from unittest.mock import patch

import torch
from gpu_workloads import FUNCTIONS, converted, shrink, stepping
from torch._inductor import list_mode_options
from torch.utils._pytree import tree_leaves

from idxc.runtime.gpu import tuning


def run(
    names: Sequence[str], rehearse: bool, deadline: float, record: Callable[[dict[str, Any]], None]
) -> None:
    """One process at a time, so that each has the GPU to itself."""
    for name, target in product(names[:1] if rehearse else names, ("triton", "hip")):
        command = [sys.executable, __file__, name, target, "cpu" if rehearse else "cuda"]
        result: dict[str, Any] = {"name": f"{name} tuned on {target}"}
        try:
            seconds = max(deadline - time.monotonic(), 0)
            done = subprocess.run(command, capture_output=True, text=True, timeout=seconds)
        except subprocess.TimeoutExpired:
            record(result | {"outcome": "out of time"})
            continue
        if done.returncode:
            record(result | {"outcome": "failed", "log": done.stderr[-4000:]})
        else:
            kernels = json.loads(done.stdout.splitlines()[-1])
            record(result | {"outcome": "passed", "kernels": kernels, "log": table(kernels)})


def table(kernels: Sequence[dict[str, Any]]) -> str:
    lines = [f"  {'kernel':44}{'blocks':>8}{'timed':>7}{'default us':>12}{'winner us':>11}  winner"]
    for kernel in kernels:
        times = kernel["microseconds"]
        usual, best = (f"{times[c]:.1f}" if times else "-" for c in ("default", kernel["winner"]))
        lines.append(
            f"  {kernel['label'][:43]:44}{kernel['blocks']:8}{len(times):7}{usual:>12}{best:>11}"
            f"  {kernel['winner']}"
        )
    return "\n".join(lines)


def tune(name: str, target: str, device: str) -> list[dict[str, Any]]:
    work = next(named[name] for named in FUNCTIONS.values() if name in named)()
    work = shrink(work) if device == "cpu" else work
    args = converted(work.args, lambda tensor: tensor.to(device))
    cotangents = [torch.randn_like(output) for output in tree_leaves(work.fn(*args))]

    def step(**options: Any) -> list[torch.Tensor]:
        compiled = torch.compile(work.fn, backend="idxc", options={"target": target, **options})
        results: list[torch.Tensor] = stepping(compiled, args, cotangents)(*args)
        return results

    mode = list_mode_options("max-autotune-no-cudagraphs")
    usual = step(atomics=False)
    torch.testing.assert_close(step(atomics=False, **mode), usual, rtol=0, atol=0)
    for found, wanted in zip(step(**mode), usual, strict=True):
        assert (found - wanted).norm() <= 1e-4 * wanted.norm()
    assert tuning.OUTCOMES, "no kernel was tuned"

    def spelt(choice: Any) -> str:
        return " ".join(f"{key}={value}" for key, value in choice) or "default"

    return [
        {
            "label": outcome.label,
            "blocks": outcome.blocks,
            "winner": spelt(outcome.winner),
            "microseconds": {spelt(c): 1e6 * seconds for c, seconds in outcome.seconds.items()},
        }
        for outcome in tuning.OUTCOMES
    ]


if __name__ == "__main__":
    with ExitStack() as stack:
        # A winner that an earlier run has kept would not be timed.
        stack.enter_context(patch.object(tuning, "found_file", lambda *key: None))
        if sys.argv[3] == "cpu":
            from emulator import emulate

            os.environ["TRITON_INTERPRET"] = "1"
            stack.enter_context(emulate())
        print(json.dumps(tune(*sys.argv[1:])))
