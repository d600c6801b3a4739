"""The CPU target at run time."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from idxc.program.artifact import Program
    from idxc.runtime.driver import Driver


def make_driver(program: Program) -> Driver:
    # Imported here, so that the toolchain can be asked about without loading torch.
    from idxc.runtime.cpu.driver import CpuDriver

    return CpuDriver(program)
