"""Random programs with the schedule's sizes shrunk, so that small inputs cross every chunk, tile
and task boundary, every store bypasses the cache, and every plan carries what it can.
"""

import pytest
from backend_cpu import backends
from cpu_functions import threads
from properties import check_emitter, counts

from idxc.passes import scatter_to_segments
from idxc.passes.schedule.cpu import bundles, choices
from idxc.runtime.cpu import plans


@pytest.mark.ci
@counts(4, 150)
@pytest.mark.parametrize("thread_count", [1, 3, 5], ids=["bundled", "unsorted", "sorted"])
def test_boundaries_change_no_result(for_all, thread_count, monkeypatch):
    sizes = {"SEGMENT_CHUNK": 2, "DENSE_CHUNK": 1, "REDUCTION_TILE": 3, "MAP_TILE": 3}
    for name, size in sizes.items():
        monkeypatch.setattr(choices, name, size)
    monkeypatch.setattr(bundles, "MIN_ENTRIES", 1)
    monkeypatch.setattr(plans, "MIN_PAYLOAD_ENTRIES", 0)
    monkeypatch.setattr(scatter_to_segments, "MIN_KEYED_ROWS", 0)
    monkeypatch.setenv("IDXC_CFLAGS", "-DIDX_MIN_TASK_WORK=1 -DIDX_CACHE_SHARE=0")
    with threads(thread_count):
        for_all(lambda program: check_emitter(backends()[0], program), shrink=False)
