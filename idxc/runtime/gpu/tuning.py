"""Under `mode="max-autotune"`, times a step's choices on the call that first meets its layout.

The winner is kept in the kernel cache, for that kind of GPU. No choice that could change a bit is
timed, so a result never depends on who won.
"""

from __future__ import annotations

import json
import time
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from idxc import torch_private as private
from idxc.errors import ToolchainError
from idxc.runtime import progress
from idxc.runtime.cache import cached_file, found_file
from idxc.runtime.gpu.launcher import Choice
from idxc.runtime.gpu.layouts import Layout
from idxc.runtime.gpu.vendor import vendor_api

_RUNS = 5
_MARGIN = 0.97  # a choice must take less than this share of the usual time, or it may be noise
_SPIN_CYCLES = 200_000  # for which the GPU is kept busy, so that the host's time is not counted


class Outcome(NamedTuple):
    label: str  # the step's name in a profile
    blocks: int
    seconds: dict[Choice, float]  # of each choice that was timed; the usual one is ()
    winner: Choice


OUTCOMES: list[Outcome] = []  # of what this process has timed


@cache
def _kind_of(device: torch.device) -> str:
    return "cpu" if device.type == "cpu" else str(torch.cuda.get_device_properties(device).name)


class Contest:
    """Among the choices of one layout. Calls within a factor of four in size share a winner."""

    def __init__(self, usual: Layout, device: torch.device, label: str) -> None:
        self.usual, self.device, self.label = usual, device, label
        self._key = ["winner", _kind_of(device), str(usual.blocks.bit_length() // 2)]
        self._key += [repr(usual.choices), *(kernel.identity for kernel in usual.kernels)]

    def winner(self) -> Choice | None:
        """None if it has not been held."""
        path = found_file(self._key, ".json")
        return None if path is None else tuple(json.loads(path.read_text()).items())

    @progress.stage("timing kernels")
    def hold(
        self,
        candidates: dict[Choice, Layout],
        run: Callable[[Layout], None],
        written: Sequence[Tensor],
    ) -> Choice:
        """`run` launches on the call's own tensors. Those that it may write are put back."""
        layouts = {c: each for c, each in candidates.items() if not c or self._suits(each)}
        seconds: dict[Choice, float] = {}
        if len(layouts) > 1:
            try:
                with private.without_modes():
                    seconds = self._time_all(layouts, run, written)
            except torch.OutOfMemoryError:
                warnings.warn(f"idxc has no room to tune {self.label}", stacklevel=1)
                return ()
        winner = min(seconds, key=lambda c: seconds[c] / (_MARGIN if c else 1), default=())
        OUTCOMES.append(Outcome(self.label, self.usual.blocks, seconds, winner))

        def write(path: Path) -> None:
            path.write_text(json.dumps(dict(winner)))

        cached_file(self._key, ".json", write)
        return winner

    def _suits(self, layout: Layout) -> bool:
        """Whether it differs, this GPU can run it, and it adds in the usual order."""
        if layout.kernels == self.usual.kernels:
            return False
        try:
            for kernel in layout.kernels:
                kernel.load_now()
        except ToolchainError:  # it needs too much shared memory, say
            return False
        for kernel in self.usual.kernels:
            kernel.load_now()
        pairs = zip(layout.kernels, self.usual.kernels, strict=True)
        return all(kernel is usual or kernel.rounds_as(usual) for kernel, usual in pairs)

    def _time_all(
        self,
        layouts: dict[Choice, Layout],
        run: Callable[[Layout], None],
        written: Sequence[Tensor],
    ) -> dict[Choice, float]:
        # These aliases count their own writes, so autograd and the plan cache see none.
        aliases = [private.reinterpret(t, t.shape, t.stride(), 0) for t in written]
        saved = [(alias, alias.clone()) for alias in aliases]
        samples: dict[Choice, list[float]] = {choice: [] for choice in layouts}
        for _ in range(1 + _RUNS):
            for choice, layout in layouts.items():
                try:
                    samples[choice].append(self._time(run, layout))
                finally:
                    for alias, copy in saved:
                        alias.copy_(copy)
        return {choice: sorted(own[1:])[_RUNS // 2] for choice, own in samples.items()}

    def _time(self, run: Callable[[Layout], None], layout: Layout) -> float:
        if self.device.type == "cpu":  # under the interpreter or the emulator
            started = time.perf_counter()
            run(layout)
            return time.perf_counter() - started
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        private.spin_gpu(_SPIN_CYCLES)
        start.record()
        run(layout)
        end.record()
        with vendor_api().outside_capture():  # of another thread's
            end.synchronize()
            return float(start.elapsed_time(end)) / 1e3
