"""Errors that kernels find, brought to the host without waiting for the device.

Kernels write to pages of pinned host memory, which the host reads after each launch for the price
of a load. Word 0 of a page says that something failed. Each check owns two more words, the value
and the bound plus one, so racing threads need no atomic: whichever wins leaves a true report.
"""

from __future__ import annotations

import atexit
import ctypes
import os
import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import TypeAlias

import torch

from idxc.errors import IdxcError, IndexRangeError
from idxc.runtime.gpu.devices import is_capturing

# Makes the error from a check's origin and the two numbers that it reported.
Complaint: TypeAlias = Callable[[str, int, int], IdxcError]
Check: TypeAlias = tuple[Complaint, str]

_PAGE_WORDS = 8192
_WAITS = "1" in (os.environ.get("CUDA_LAUNCH_BLOCKING"), os.environ.get("HIP_LAUNCH_BLOCKING"))
_LATE = (
    "A GPU reports errors late, so this one may come from an earlier call. "
    "Set CUDA_LAUNCH_BLOCKING=1 to have it raised by the call that causes it."
)


class _Page:
    def __init__(self, device: torch.device, words: int) -> None:
        is_pinned = device.type == "cuda"
        self.memory = torch.zeros(words, dtype=torch.int64, device="cpu", pin_memory=is_pinned)
        self.address = self.memory.data_ptr()
        self.words = (ctypes.c_int64 * words).from_address(self.address)
        self.checks: list[Check] = []

    def has_room(self, checks: int) -> bool:
        return 1 + 2 * (len(self.checks) + checks) <= len(self.words)

    def take_errors(self) -> list[IdxcError]:
        words = self.words
        errors = [
            complain(origin, words[2 * n + 1], words[2 * n + 2] - 1)
            for n, (complain, origin) in enumerate(self.checks)
            if words[2 * n + 2]
        ]
        ctypes.memset(self.address, 0, ctypes.sizeof(words))
        return errors


# Pages are never freed: a kernel in flight, or a CUDA graph, may hold their addresses.
_pages: dict[torch.device, list[_Page]] = {}
_lock = threading.Lock()


class Sites:
    """The words to which one launch's checks report."""

    def __init__(self, checks: tuple[Check, ...]) -> None:
        self._checks = checks
        self._places: dict[torch.device, tuple[int, int]] = {}

    def on(self, device: torch.device) -> tuple[int, int]:
        """The address of a page, and the number of the first check's first word in it."""
        return self._places.get(device) or self._reserve(device)

    def _reserve(self, device: torch.device) -> tuple[int, int]:
        count = len(self._checks)
        with _lock:
            pages = _pages.setdefault(device, [])
            if not pages or not pages[-1].has_room(count):
                pages.append(_Page(device, max(_PAGE_WORDS, 1 + 2 * count)))
            page = pages[-1]
            self._places[device] = (page.address, 1 + 2 * len(page.checks))
            page.checks += self._checks
        return self._places[device]


@cache
def sites_of(*checks: Check) -> Sites:
    """Launches with equal checks share their words, so loading again takes no more memory."""
    return Sites(checks)


def index_sites(origins: Sequence[str]) -> Sites:
    return sites_of(*((IndexRangeError.of, origin) for origin in origins))


def poll(device: torch.device) -> None:
    """Raise an error that a kernel has already reported. It waits only if there is one."""
    if _WAITS and device.type == "cuda" and not is_capturing(device):
        torch.cuda.synchronize(device)
    for page in _pages.get(device, ()):
        if page.words[0] and not is_capturing(device):
            _raise_reported(device)


def synchronize() -> None:
    """Wait for idxc's kernels on every device, and raise the first error that they have met."""
    for device in list(_pages):
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        poll(device)


def _raise_reported(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # the flag may have overtaken the report
    with _lock:
        errors = [error for page in _pages[device] for error in page.take_errors()]
    if errors:
        if device.type == "cuda" and not _WAITS:
            errors[0].add_note(_LATE)
        raise errors[0]


@atexit.register
def _print_unraised(process: int = os.getpid()) -> None:
    """The last call of a program has no later one to raise its error."""
    if os.getpid() != process:  # a forked child cannot use its parent's device
        return
    try:
        synchronize()
    except IdxcError as error:
        print(f"idxc: a kernel failed after the last call: {error}", file=sys.stderr)
    except RuntimeError:
        pass  # the device itself has failed, and torch has said so
