"""How long the chunks of a reduction are. Only the call's sizes decide, so its bits repeat."""

from __future__ import annotations

from idxc.runtime.gpu.tape import largest, smallest

# A large GPU is busy when so many elements are being added up side by side.
_BUSY_ELEMENTS = 1 << 18


def chunk_length(entries: int, elements: int, least: int, usual: int, most_chunks: int) -> int:
    """A multiple of `least`, for `entries` that are too many for one chunk of the `usual` length.

    It is shorter than usual where the kernel's `elements` would otherwise leave the GPU idle, and
    longer where the fix-up would have more than `most_chunks` to merge.
    """
    wanted = largest(smallest(elements // _BUSY_ELEMENTS, usual), -(-entries // most_chunks))
    return -(-wanted // least) * least
