"""How many threads a kernel may use."""

import os

import torch

_is_forked = False


def thread_count() -> int:
    """Torch's setting; but 1 after a fork, which OpenMP's threads do not survive."""
    return 1 if _is_forked else torch.get_num_threads()


def _note_fork() -> None:
    global _is_forked
    _is_forked = True


os.register_at_fork(after_in_child=_note_fork)
