"""Makes the writes that eager would have made before an error.

The steps leave the inputs alone until all of them have run. So where one fails, torch runs the
function again op by op, as far as the op that fails. A call that succeeds pays nothing.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from torch.fx import Node

from idxc.frontend.execute.code import Code
from idxc.frontend.execute.steps import Names, write_op
from idxc.frontend.importer.graph import describe
from idxc.frontend.partition.roles import aten, packet_of
from idxc.frontend.record.effects import Recording
from idxc.frontend.record.failures import Timeline
from idxc.frontend.record.small_writes import WRITES

_ERRORS = "(IndexError, RuntimeError)"
# Torch may follow bad offsets out of a tensor, so it does not get those that idxc has refused.
_TRUSTING = {aten._embedding_bag, aten._embedding_bag_forward_only, aten.segment_reduce}
_TRUSTING |= {aten.repeat_interleave, aten._grouped_mm}


@contextmanager
def keeping_earlier_writes(code: Code, recording: Recording, given: Names) -> Iterator[None]:
    """Around the steps. `given` has the inputs and the draws."""
    if recording.timeline is None:
        yield
        return
    given, known = dict(given), dict(code.holders)
    with code.block("try:"):
        yield
    code.assumed.clear()
    later, code.holders = code.holders, known  # The steps may not have got as far as their sizes.
    with code.block(f"except {_ERRORS} as failure:"):
        code.lines.append("writes = {}")
        with code.block("try:"):
            _write_ops(code, recording.timeline, given)
        code.lines.append(f"except {_ERRORS}: pass")
        code.lines.append("for target, value in writes.values(): target.copy_(value)")
        code.lines.append("raise")
    code.holders = later


def _write_ops(code: Code, timeline: Timeline, given: Names) -> None:
    names: dict[Node, str] = {}
    for node, copy in timeline.copies.items():
        if node in given:
            names[copy] = given[node]
        elif copy.target in WRITES:  # The steps have made it, if they came so far.
            names[copy] = "None"
        else:
            if packet_of(copy) in _TRUSTING:
                code.lines.append(f"if {code.hold(describe(copy))} in str(failure): raise failure")
            write_op(code, copy, names)
        for write in timeline.writes.get(node, ()):
            target, unseen = given[write.target], "" if write.has_history else ".detach()"
            value = names[timeline.copies[write.result]]
            code.lines.append(f"writes[{target!r}] = {target}{unseen}, {value}{unseen}")
