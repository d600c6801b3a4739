"""Has the kernels that compute a table's new rows store them in the table itself.

A function asks for it with `idx.row_tables` and `idx.row_ids`, which give two arguments for each
result. Its caller vouches that the ids are distinct, or that equal ids get equal rows, and that no
two tables share memory. `idx.rows_written` then lists the results that have become their tables.
"""

from __future__ import annotations

from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp, i64
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import BlockArgument, Operation, SSAValue
from xdsl.rewriter import Rewriter

from idxc.autodiff.functions import ancestors, results_of
from idxc.autodiff.links import positions_of, set_positions
from idxc.dialects.builder import functions
from idxc.dialects.dtypes import I64
from idxc.dialects.indexing import CheckIndexOp
from idxc.dialects.kernels import FusedOp, LoadOp, StoreOp, inputs_of
from idxc.dialects.types import dtype_of, is_tensor, shape_of, tensor_type
from idxc.errors import InvalidModuleError
from idxc.passes.base import IdxPass
from idxc.targets import Target


class Place(NamedTuple):
    """Arguments of the function. Row `u` of a result belongs in `table[rows[u]]`."""

    table: SSAValue
    rows: SSAValue


class WriteRows(IdxPass):
    name = "write-rows"
    summary = "Store a table's new rows in the table, where a function asks for that"

    def run(self, module: ModuleOp, target: Target) -> None:
        for function in functions(module):
            asks = "idx.row_tables" in function.attributes
            if asks and "idx.rows_written" not in function.attributes:
                set_positions(function, "rows_written", _write_rows(function, _places(function)))


def _places(function: FuncOp) -> list[Place]:
    tables, ids = (positions_of(function, name) for name in ("row_tables", "row_ids"))
    tensors = {argument.index: argument for argument in function.args if is_tensor(argument)}
    results = results_of(function)
    if len(tables) == len(ids) == len(results) and tensors.keys() >= {*tables, *ids}:
        places = [Place(tensors[t], tensors[i]) for t, i in zip(tables, ids, strict=True)]
        if all(map(_fits, places, results)):
            return places
    raise InvalidModuleError(
        f"@{function.sym_name.data}: idx.row_tables and idx.row_ids must give, for each result, "
        "a table with such rows and a vector of as many i64 ids"
    )


def _fits(place: Place, result: SSAValue) -> bool:
    table, ids = shape_of(place.table), shape_of(place.rows)
    has_form = bool(table) and len(ids) == 1 and dtype_of(place.rows) == I64
    return has_form and result.type == tensor_type((*ids, *table[1:]), dtype_of(place.table))


def _write_rows(function: FuncOp, places: list[Place]) -> list[int]:
    """Returns the results that are now their tables. The others remain rows to be stored."""
    done = set[int]()
    numbers = {result: number for number, result in enumerate(results_of(function))}
    for op in [op for op in function.body.block.ops if isinstance(op, FusedOp)]:
        own = [numbers[result] for result in op.results if result in numbers]
        if len(own) == len(op.results) and _can_write(op, wanted := [places[k] for k in own]):
            Rewriter.replace_op(op, _in_place(op, wanted))
            done.update(own)
    function.update_function_type()
    return sorted(done)


def _can_write(op: FusedOp, places: list[Place]) -> bool:
    """An element may be read only by the thread that stores it, or by a kernel that it needs."""
    variation, everywhere = op.variation(), frozenset(range(len(op.axes)))
    stores = sorted((o for o in op.body.ops if isinstance(o, StoreOp)), key=lambda o: o.number)
    if op.operands or "entry" in op.roles:
        return False
    earlier = ancestors(inputs_of(op))[0]
    for store, result, place in zip(stores, op.results, places, strict=True):
        if not isinstance(result.get_user_of_unique_use(), ReturnOp):
            return False
        if frozenset[int]().union(*(variation[at] for at in store.coordinates)) != everywhere:
            return False
        for use in place.table.uses:
            load = use.operation
            if load.parent_op() not in earlier and not (
                load.parent is op.body and _reads_own_element(load, store, place)
            ):
                return False
    return True


def _reads_own_element(load: Operation, store: StoreOp, place: Place) -> bool:
    assert isinstance(load, LoadOp)
    (row, *within), (position, *stored) = load.coordinates, store.coordinates
    index = row.owner.index.owner if isinstance(row.owner, CheckIndexOp) else None
    is_own_row = isinstance(index, LoadOp) and index.operands[:] == (place.rows, position)
    return is_own_row and within == stored


def _in_place(op: FusedOp, places: list[Place]) -> FusedOp:
    axes = op.axes
    body = op.regions[0].detach_block(0)
    for store in [inner for inner in body.ops if isinstance(inner, StoreOp)]:
        place, position = places[store.number], store.coordinates[0]
        assert isinstance(position, BlockArgument)
        # A check tells the schedules that the row is anywhere in the table.
        index = LoadOp.make(i64, tensor=place.rows, arguments=[position])
        row = CheckIndexOp.make(i64, index=index.result, bound=shape_of(place.table)[0])
        body.insert_ops_before([index, row], store)
        store.operands[1] = row.result
    tables = [place.table for place in places]
    return FusedOp.around(body, axes, [table.type for table in tables], into=tables)
