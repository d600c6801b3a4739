"""A frame that Dynamo is about to trace, and what idxc remembers of its earlier traces."""

from __future__ import annotations

import contextlib
import traceback
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from idxc.torch_private.dynamo import names
from idxc.torch_private.dynamo.backends import backend_in, without_ddp

# The parameters of Dynamo's `_compile` that idxc reads.
PARAMETERS = """
    code globals locals compiler_fn one_graph cache_size frame_state compile_id convert_frame_box
"""
_MACHINERY = f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[2]}/", contextlib.__file__


@dataclass(eq=False)
class History:
    """Of one code object under one backend."""

    backend: Any
    # Its compilations, by which of their sizes are 0 or 1.
    compilations: Counter[Hashable] = field(default_factory=Counter)
    small_axes: set[Hashable] = field(default_factory=set)  # each with its tensor's source
    has_broken: bool = False  # whether a graph of it ends at a break
    has_fixed_rows: bool = False  # since a trace for any count of them did not serve
    failures: set[Hashable] = field(default_factory=set)  # the kinds of call that torch runs
    has_eager_entry: bool = False


@dataclass
class Frame:
    compile: Callable[..., Any]  # Dynamo's `_compile`
    given: dict[str, Any]  # and its arguments

    def trace(self, **changes: Any) -> Any:
        return self.compile(**self.given | changes)

    @property
    def code(self) -> CodeType:
        code: CodeType = self.given["code"]
        return code

    @property
    def backend(self) -> Any:
        return backend_in(without_ddp(self.given["compiler_fn"]))

    @property
    def notes(self) -> dict[str, Any]:
        """Dynamo keeps this with the code object, until it is reset."""
        notes: dict[str, Any] = self.given["frame_state"]
        return notes

    @property
    def history(self) -> History:
        histories: list[History] = self.notes.setdefault("idxc", [])
        if all(history.backend != self.backend for history in histories):
            histories.append(History(self.backend))
        return next(history for history in histories if history.backend == self.backend)

    @property
    def must_be_whole(self) -> bool:
        """Whether the user has asked for a graph break to be an error."""
        box = self.given.get("convert_frame_box")
        return bool(self.given["one_graph"] or getattr(box, "error_on_graph_break", False))


def unmarked() -> Any:
    """The strategy of a code object that Dynamo has not given up on."""
    return names.Strategy(names.Action.DEFAULT, names.Action.DEFAULT)


def is_fragment(graph: Any) -> bool:
    """Whether the graph that is being compiled ends at a break, or has a caller that torch runs."""
    if getattr(getattr(graph, "compile_subgraph_reason", None), "graph_break", False):
        return True
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "compile_wrapper":  # where the user's call began
            return False
        if not frame.f_code.co_filename.startswith(_MACHINERY):
            return True
    return False
