"""What `torch.compile(..., options={...})` may say."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from idxc.errors import ArgumentError
from idxc.targets import DEFAULT_ARCHITECTURES

RESTS = ("inductor", "eager")


@dataclass(frozen=True)
class Options:
    strict: bool = False  # an indexing op or batched GEMM left to torch is an error
    rest: str = "inductor"  # what runs the ops that idxc does not take
    target: str | None = None  # None follows the tensors' device
    atomics: bool = True
    takes_all: bool = False  # as `idxc.compile` does; no option of the backend's

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Options:
        known = [field.name for field in fields(cls)][:-1]
        for name in given:
            if name not in known:
                raise ArgumentError(f"unknown option {name!r}: choose from {', '.join(known)}")
        options = cls(**given)
        for name in ("strict", "atomics"):
            if not isinstance(value := getattr(options, name), bool):
                raise ArgumentError(f"the option {name!r} must be True or False, not {value!r}")
        if options.rest not in RESTS:
            raise ArgumentError(f"unknown rest {options.rest!r}: choose from {', '.join(RESTS)}")
        if options.target not in (None, *DEFAULT_ARCHITECTURES):
            targets = ", ".join(DEFAULT_ARCHITECTURES)
            raise ArgumentError(f"unknown target {options.target!r}: choose from {targets}")
        return options
