"""Give every bare `?` a size. Reading a module does this too."""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp

from idxc.dialects.inference import name_sizes
from idxc.passes.base import IdxPass
from idxc.targets import Target


class NameSizes(IdxPass):
    name = "name-sizes"
    summary = "Name each bare ?, and find which sizes are equal"

    def run(self, module: ModuleOp, target: Target) -> None:
        name_sizes(module)
