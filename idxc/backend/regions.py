"""A region: part of an ATen graph, imported and compiled as one idx function."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

from torch import Tensor
from torch.fx import Node
from torch.utils._python_dispatch import _disable_current_modes
from xdsl.dialects.builtin import ModuleOp

from idxc.artifact import Program
from idxc.backend.options import Options
from idxc.backend.roles import value_of
from idxc.frontend.importer import Imported, import_subgraph
from idxc.pipeline import compile_module
from idxc.runtime.host import load_functions
from idxc.targets import Target

Call: TypeAlias = Callable[..., tuple[Tensor, ...]]

MAX_REMEMBERED = 512


@dataclass
class Compiled:
    """What equal regions share, such as those of a model's layers."""

    text: str  # the module before lowering
    target: Target
    program: Program

    @cached_property
    def function(self) -> Call:
        (function,) = load_functions(self.program).values()
        return function


_remembered: dict[tuple[str, Target], Compiled] = {}


@dataclass(eq=False)
class Region:
    nodes: Sequence[Node]
    outputs: Sequence[Node]
    imported: Imported = field(repr=False)
    compiled: Compiled = field(repr=False)

    @property
    def inputs(self) -> Sequence[Node]:
        return self.imported.inputs

    def load(self) -> Call:
        """Takes the values of `inputs`, and returns those of `outputs`."""
        return self.imported.wrap(self.compiled.function)


def compile_region(
    nodes: Sequence[Node], inputs: Sequence[Node], outputs: Sequence[Node], options: Options
) -> Region:
    target = options.target_on(value_of(outputs[0]).device)
    imported = import_subgraph(nodes, inputs, outputs)
    module = ModuleOp([imported.function])
    key = str(module), target
    if key not in _remembered:
        _debug("region", key[0])
        program = compile_module(module, target)
        _debug(f"lowered for {target.name}", module)
        if len(_remembered) >= MAX_REMEMBERED:
            del _remembered[next(iter(_remembered))]
        _remembered[key] = Compiled(*key, program)
    return Region(nodes, outputs, imported, _remembered[key])


def build_together(regions: Iterable[Region]) -> None:
    """Run the system's compiler on several regions at once."""
    distinct = list({id(region.compiled): region.compiled for region in regions}.values())
    with _disable_current_modes(), ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda compiled: compiled.function, distinct))


def debug_level() -> int:
    """IDXC_DEBUG=1 prints each region before and after lowering; 2 adds the graphs around them."""
    setting = os.environ.get("IDXC_DEBUG") or "0"
    return int(setting) if setting.isdigit() else 1


def _debug(title: str, body: Any) -> None:
    if debug_level():
        print(f"// ----- idxc: {title}\n{body}", file=sys.stderr, flush=True)
