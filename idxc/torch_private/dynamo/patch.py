"""What a patch is, and how patches are tried, applied and taken back."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from idxc.torch_private.dynamo import names


@dataclass(frozen=True)
class Patch:
    feature: str  # what a user loses without it
    reason: str  # why Dynamo's public interface will not do
    probe: Callable[[], object]  # true if torch is as the patch expects; it takes microseconds
    uses: str = ""  # keys of `names.PATHS`, which it reads, or replaces for some traces only
    # For each such key, what makes the replacement out of the original.
    replaces: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)
    is_lasting: bool = False  # else it is in place only while Dynamo traces for idxc
    since: str = "2.11"  # an older torch may lack its names, and then does not need it

    @property
    def needs(self) -> list[str]:
        return [*self.replaces, *self.uses.split()]


in_force: dict[str, Patch] = {}
_applied: list[ExitStack] = []  # what takes back those in place. Dynamo's lock guards it.


def adopt(table: Mapping[str, Patch]) -> ExitStack:
    """Puts in force the patches that fit this torch. Closing the result takes them back."""
    undo = ExitStack()
    undo.callback(in_force.clear)
    in_force.update({key: patch for key, patch in table.items() if _fits(patch)})
    _apply(undo, is_lasting=True)
    return undo


def _fits(patch: Patch) -> bool:
    try:
        for name in patch.needs:
            trouble = f"it has no {names.PATHS[name].replace(':', '.')}"
            getattr(names, name)
        trouble = "Dynamo has changed"
        if patch.probe():
            return True
    except Exception:
        pass
    if torch.__version__ >= patch.since:
        message = f"with torch {torch.__version__}, idxc cannot {patch.feature}: {trouble}"
        warnings.warn(message, stacklevel=1)
    return False


def _apply(undo: ExitStack, is_lasting: bool) -> None:
    for patch in (patch for patch in in_force.values() if patch.is_lasting is is_lasting):
        for name, make in patch.replaces.items():
            undo.enter_context(replacing(name, make(getattr(names, name))))


@contextmanager
def replacing(name: str, value: Any) -> Iterator[None]:
    owner, attribute = names.place_of(name)
    own = {key: held for key, held in vars(owner).items() if key == attribute}
    setattr(owner, attribute, value)
    try:
        yield
    finally:
        if own:
            setattr(owner, attribute, own[attribute])
        else:  # It was inherited.
            delattr(owner, attribute)


@contextmanager
def patched(is_wanted: bool) -> Iterator[None]:
    """Has the patches of a trace in place, or out of place. One trace may start within another."""

    def switch(is_on: bool) -> None:
        if is_on and not _applied:
            _applied.append(ExitStack())
            _apply(_applied[0], is_lasting=False)
        elif _applied and not is_on:
            _applied.pop().close()

    was_on = bool(_applied)
    try:
        switch(is_wanted)
        yield
    finally:
        switch(was_on)
