"""Make a call fail if an extent, such as `N-5`, comes out negative or beyond 64-bit addresses.

This runs before any other pass, since they all take every extent to be a valid one: `simplify`
turns a sum of `N-5` ones into `N-5`, and a kernel compares an index with its bound as unsigned.
"""

from __future__ import annotations

from collections.abc import Iterator

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from idxc.dialects.builder import Builder, functions
from idxc.dialects.data_sizes import dims_of
from idxc.dialects.indexing import CheckIndexOp
from idxc.dialects.kernels import FusedOp
from idxc.dialects.shapes import RequireOp
from idxc.dialects.sizes import Dim, is_never_negative
from idxc.dialects.types import SizeType
from idxc.dialects.verifier import degree
from idxc.limits import MAX_ELEMENTS
from idxc.passes.base import IdxPass
from idxc.targets import Target


class RequireSizes(IdxPass):
    name = "require-sizes"
    summary = "Make a call fail clearly where a size would be negative or overflow"

    def run(self, module: ModuleOp, target: Target) -> None:
        for function in functions(module):
            # The call itself compares these with real extents.
            seen = {dim for argument in function.args for dim in dims_of(argument.type)}
            required: set[Dim] = set()
            for op in list(function.body.ops):
                if isinstance(op, RequireOp):
                    required.add(op.margin)
                for dim in _extents(op):
                    if dim in seen:
                        continue
                    seen.add(dim)
                    if not is_never_negative(dim) and dim not in required:
                        Builder.before(op).require(dim, f"{op.name}: the size {dim} is negative")
                    if degree(dim) > 1 and (room := MAX_ELEMENTS - dim) not in required:
                        Builder.before(op).require(room, f"{op.name}: the size {dim} is above 2^60")


def _extents(outermost: Operation) -> Iterator[Dim]:
    for op in outermost.walk():
        for kind in op.result_types:
            if not isinstance(kind, SizeType):
                yield from dims_of(kind)
        if isinstance(op, CheckIndexOp):
            yield op.bound
        elif isinstance(op, FusedOp):
            yield from (axis.extent for axis in op.axes)
