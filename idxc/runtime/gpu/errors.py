"""Errors that kernels find, brought to the host without waiting for the device.

Kernels report to pages of host memory, which the host reads after each launch. Word 0 of a page
says that something failed. Each check owns two more words, the value and the bound plus one, so
racing threads need no atomic: whichever wins leaves a true report.

A failed check then stops the GPU, as an assertion in one of torch's kernels does, so that nothing
can read a result. The pages outlive that, and say why it happened.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import TypeAlias

import torch

from idxc.errors import IdxcError, IndexRangeError, ToolchainError
from idxc.runtime.gpu.devices import is_capturing
from idxc.runtime.gpu.exit_status import fail_at_exit_if, skip_c_handlers
from idxc.runtime.gpu.vendor import HostWords, vendor_api

# Makes the error from a check's origin and the two numbers that it reported.
Complaint: TypeAlias = Callable[[str, int, int], IdxcError]
Check: TypeAlias = tuple[Complaint, str]

_FAILED, _FIRST_SITE = 0, 1
_PAGE_WORDS = 1 << 15
_WATCH_SECONDS = 0.05
_EXIT_SECONDS = 10
_WAITS = "1" in (os.environ.get("CUDA_LAUNCH_BLOCKING"), os.environ.get("HIP_LAUNCH_BLOCKING"))
_LOST = "This process can no longer use the GPU, as after an assertion in one of torch's kernels."
_LATE = (
    "A GPU reports errors late, so this one may come from an earlier call. "
    "Set CUDA_LAUNCH_BLOCKING=1 to have it raised by the call that causes it."
)


class _Page(HostWords):
    def __init__(self, device: torch.device, words: int) -> None:
        super().__init__(device, words)
        self.checks: list[Check] = []

    @property
    def next_site(self) -> int:
        return _FIRST_SITE + 2 * len(self.checks)

    def first_error(self) -> IdxcError | None:
        for number, (complain, origin) in enumerate(self.checks):
            site = _FIRST_SITE + 2 * number
            if self.words[site + 1]:
                return complain(origin, self.words[site], self.words[site + 1] - 1)
        return None


class _Reports:
    """One device's pages. A GPU's error lasts, and one on CPU tensors is raised once."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.is_gpu = device, device.type == "cuda"
        self.pages: list[_Page] = []
        self._was_raised = self._was_printed = False
        fail_at_exit_if(self._is_unhandled)
        self._is_ending = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="idxc errors", daemon=True)
        if self.is_gpu:
            self._watcher.start()

    def reserve(self, checks: Sequence[Check]) -> tuple[int, int]:
        needed = 2 * len(checks)
        if not self.pages or self.pages[-1].next_site + needed > len(self.pages[-1].words):
            self.pages.append(_Page(self.device, max(_PAGE_WORDS, _FIRST_SITE + needed)))
        page = self.pages[-1]
        site = page.next_site
        page.checks += checks
        return page.address, site

    def has_failed(self) -> bool:
        return any(page.words[_FAILED] for page in self.pages)

    def wait(self) -> None:
        """Raises the device's error only if no kernel of ours has reported the reason."""
        try:
            if self.is_gpu:
                torch.cuda.synchronize(self.device)
        except RuntimeError:
            if not self.has_failed():
                raise

    def raise_reported(self) -> None:
        if not self.has_failed():
            return
        self.wait()  # the flag may have overtaken the report
        with _lock:
            error = self._first_error()
            if not self.is_gpu:
                for page in self.pages:
                    page.clear()
        if error is None:  # another thread has taken it
            return
        if self.is_gpu:
            self._was_raised = True
            error.add_note(_LOST if _WAITS else f"{_LOST} {_LATE}")
        raise error

    def _first_error(self) -> IdxcError | None:
        return next(filter(None, (page.first_error() for page in self.pages)), None)

    def _watch(self) -> None:
        """torch's next wait raises an error that knows nothing of the index, and older versions of
        ROCm abort instead. A loop of graph replays runs none of our Python, so a thread tells why.

        At exit it waits for the device, so that the main thread can give up. It asks the driver,
        because torch's wait aborts a process in which it returns after Python has shut down.
        """
        while not self._is_ending.wait(_WATCH_SECONDS):
            if self.has_failed():
                self._print()
                self._is_ending.wait()
        with suppress(ToolchainError, RuntimeError):  # the device has failed, and may have said why
            vendor_api().synchronize(self.device)

    def _print(self) -> None:
        if self._was_printed:
            return
        time.sleep(_WATCH_SECONDS)  # the flag may have overtaken the report
        with _lock:
            if not self._was_printed:
                print(f"idxc: a kernel failed: {self._first_error()}", file=sys.stderr, flush=True)
            self._was_printed = True

    def _is_unhandled(self) -> bool:
        """The last call of a program has no later one to raise its error."""
        self._is_ending.set()
        deadline = time.monotonic() + _EXIT_SECONDS
        while self._watcher.is_alive() and time.monotonic() < deadline:
            self._watcher.join(_WATCH_SECONDS)
            if self.has_failed():
                self._print()
        if self._watcher.is_alive():  # behind a collective whose peer has died, say
            message = f"idxc: {self.device} is still busy, so its last indices go unchecked"
            print(message, file=sys.stderr, flush=True)
            skip_c_handlers()  # the driver's own might wait too
        if not self.has_failed():
            return False
        self._print()
        return not self._was_raised


_reports: dict[torch.device, _Reports] = {}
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
        with _lock:
            if device not in _reports:
                _reports[device] = _Reports(device)
            place = self._places[device] = _reports[device].reserve(self._checks)
        return place


@cache
def sites_of(*checks: Check) -> Sites:
    """Launches with equal checks share their words, so loading again takes no more memory."""
    return Sites(checks)


def index_sites(origins: Sequence[str]) -> Sites:
    return sites_of(*((IndexRangeError.of, origin) for origin in origins))


def page_addresses(device: torch.device) -> list[int]:
    return [page.address for page in _reports[device].pages] if device in _reports else []


def flag_address(device: torch.device, page_address: int) -> int:
    """Where the host reads whether anything on that page has failed."""
    page = next(page for page in _reports[device].pages if page.address == page_address)
    return ctypes.addressof(page.words) + 8 * _FAILED


def poll(device: torch.device) -> None:
    """Raise an error that a kernel has already reported. It waits only if there is one."""
    if (reports := _reports.get(device)) is None:
        return
    if _WAITS and not is_capturing(device):
        reports.wait()
    for page in reports.pages:
        if page.words[_FAILED] and not is_capturing(device):
            reports.raise_reported()


def raise_reported() -> None:
    """Raise the error for which a kernel has stopped some GPU, if one has."""
    for reports in list(_reports.values()):
        if reports.is_gpu:
            reports.raise_reported()


def synchronize() -> None:
    """Wait for idxc's kernels on every device, and raise the first error that they have met."""
    try:
        for reports in list(_reports.values()):
            reports.wait()
            reports.raise_reported()
    except IndexRangeError:
        raise
    except RuntimeError:
        raise_reported()  # one GPU's failure can show on another
        raise
