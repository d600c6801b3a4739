"""What `torch.compile(..., options={...})` may say: idxc's options, and Inductor's."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from idxc import torch_private as private
from idxc.errors import ArgumentError
from idxc.targets import DEFAULT_ARCHITECTURES

RESTS = ("inductor", "eager")
_OWN = ("strict", "rest", "target", "atomics", "fallback_random")


@dataclass(frozen=True)
class Options:
    strict: bool = False  # an indexing op or batched GEMM left to torch is an error
    rest: str = "inductor"  # what runs the ops that idxc does not take
    target: str | None = None  # None follows the tensors' device
    atomics: bool = True
    fallback_random: bool = False  # torch draws every random tensor, as in eager
    takes_all: bool = False  # as `idxc.compile` does
    leaves_tuned: bool = False  # even then, the few ops that torch runs better
    inductor: Mapping[str, Any] = field(default_factory=dict, hash=False)

    @property
    def tunes(self) -> bool:
        """Both of the modes `max-autotune` set this option of Inductor's."""
        return bool(self.inductor.get("max_autotune"))

    @property
    def has_eagers_numbers(self) -> bool:
        """Inductor's own setting counts too."""
        is_loaded = private.PATHS["inductor_config"] in sys.modules
        is_set = is_loaded and private.inductor_config.fallback_random
        return self.fallback_random or bool(self.inductor.get("fallback_random", is_set))

    @classmethod
    def parse(cls, given: Mapping[str, Any], mode: str | None = None) -> Options:
        others = {str(name).replace("-", "_"): v for name, v in given.items() if name not in _OWN}
        if others:
            _check_for_inductor(others)
        patches = (private.mode_options(mode) if mode else {}) | others
        if given.get("fallback_random"):
            patches["fallback_random"] = True
        options = cls(**{name: given[name] for name in _OWN if name in given}, inductor=patches)
        for name in ("strict", "atomics", "fallback_random"):
            if not isinstance(value := getattr(options, name), bool):
                raise ArgumentError(f"the option {name!r} must be True or False, not {value!r}")
        if options.rest not in RESTS:
            raise ArgumentError(f"unknown rest {options.rest!r}: choose from {', '.join(RESTS)}")
        if options.target not in (None, *DEFAULT_ARCHITECTURES):
            targets = ", ".join(DEFAULT_ARCHITECTURES)
            raise ArgumentError(f"unknown target {options.target!r}: choose from {targets}")
        if others and options.rest != "inductor":
            raise ArgumentError(f"{min(others)!r} is Inductor's option, but rest is 'eager'")
        return options


def _check_for_inductor(given: Mapping[str, Any]) -> None:
    known = private.inductor_options()
    for name, value in given.items():
        if name not in known:
            nearest = get_close_matches(name, [*_OWN, *known], n=1)
            hint = f"did you mean {nearest[0]!r}? C" if nearest else "c"
            choices = f"{', '.join(_OWN)} and Inductor's options"
            raise ArgumentError(f"unknown option {name!r}: {hint}hoose from {choices}")
        try:
            private.InductorWrapper(None, {name: value}, None)
        except RuntimeError as error:
            raise ArgumentError(f"the option {name!r} cannot be {value!r}: {error}") from None
