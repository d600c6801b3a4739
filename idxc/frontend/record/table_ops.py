"""A recorder for graphs that are run as steps, outside `torch.func`.

There a table's gradient can stay sparse, and a small write can be made where the input lies.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from idxc.frontend.locations import source_line
from idxc.frontend.record.functionalize import name_of
from idxc.frontend.record.recorder import Recorder, aten, with_defaults
from idxc.frontend.record.small_writes import (
    copy_into,
    first_index,
    is_small_part,
    without_repeats,
    written,
)
from idxc.frontend.strides import memory_order
from idxc.jit.put_rows import find_leaders, put_rows
from idxc.torch_private import OpOverload, schema_of

_MAX_MODE = 2  # of a bag


class StepRecorder(Recorder):
    def __init__(self, *args: Any, target: str | None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.target = target

    def _record(self, op: OpOverload, args: Any, kwargs: Any, fake: Any, is_tracked: bool) -> Node:
        node = super()._record(op, args, kwargs, fake, is_tracked)
        given = with_defaults(op, args, kwargs)
        if given.get("sparse", given.get("sparse_grad")) is True and node.meta["is_tracked"]:
            is_lookup = _can_be_sparse_lookup(node, given)
            node.meta["is_sparse_lookup" if is_lookup else "has_sparse_gradient"] = True
        return node

    def _store(self, target: torch.Tensor, new: Node, is_seen: bool) -> None:
        root = self.value_of(target).root
        if _is_callers(root.node) and is_small_part(root.fake, target, None):
            self._write_now(copy_into, target, [new], is_seen)
        else:
            super()._store(target, new, is_seen)

    def _write_now(self, step: Any, target: torch.Tensor, rest: list[Any], is_seen: bool) -> None:
        view, value = self.node_of(target), self.value_of(target)
        write = self._add(step, [view if is_seen else self._stopped(view), *rest], {}, target)
        root = value.root
        root.node = self._add(written, [root.node, write], {}, root.fake)
        root.writes, root.is_written = root.writes + 1, True
        root.has_history |= is_seen and not value.stops

    def _write_rows(self, twin: OpOverload, args: Any, kwargs: Any, is_tracked: bool) -> bool:
        """Runs an op on a copy of the rows that it indexes, and puts them back, if those are few.

        The copy has a row for each entry, so that no size depends on data. An id's entries all use
        the row of the first.
        """
        table, value, given = args[0], self.value_of(args[0]), with_defaults(twin, args, kwargs)
        indexed = first_index(name_of(twin), given) if _is_callers(value.root.node) else None
        # A lookup after `max_norm` must read the table itself, or its gradient would be dense.
        is_renorm = name_of(twin) == "embedding_renorm"
        if not indexed or not (is_renorm or is_small_part(value.root.fake, table, indexed)):
            return False
        twin(*args, **kwargs)  # for its errors
        axis, line = indexed.axis, source_line(self._blank(table, has_shape=False))
        origin = f"{twin.overloadpacket} at {line}" if line else str(twin.overloadpacket)
        with self:
            flat = (short := without_repeats(indexed.index)).reshape(-1)
        pair = [aten.new_empty.default(flat, flat.shape, dtype=torch.int64) for _ in range(2)]
        options = [table.shape[axis], indexed.wrap, origin, self.target]
        found = self._add(find_leaders, [self.node_of(flat), *options], {}, pair)
        ids, firsts = (self._bind(fake, self._piece(found, k)).node for k, fake in enumerate(pair))
        with self:
            local = indexed.replaced(given, pair[1].view(short.shape).expand(indexed.index.shape))
            local["self"] = rows = table.index_select(axis, pair[0])
            self.value_of(rows).node.meta["is_never_saved"] = not torch.is_grad_enabled()
            keywords = {
                a.name: local.pop(a.name) for a in schema_of(twin).arguments if a.kwarg_only
            }
            new = twin(*local.values(), **keywords)
        rest = [axis, ids, firsts, self.node_of(new), self.target]
        self._write_now(put_rows, table, rest, is_tracked)
        return True


def _is_callers(node: Node) -> bool:
    """Whether the node is an input's own tensor, rather than a value that was computed from it."""
    return node.op == "placeholder" or node.target is written


def _can_be_sparse_lookup(node: Node, given: dict[str, Any]) -> bool:
    """Torch refuses the other options, and does more with a computed table's sparse gradient."""
    weight, table = given.get("weight"), node.all_input_nodes[0]
    if weight is None or given["scale_grad_by_freq"] or given.get("mode") == _MAX_MODE:
        return False
    is_rows = memory_order(weight) == (0, 1) and isinstance(given["padding_idx"], int)
    return is_rows and _is_callers(table)
