"""A chunk of a Jacobian's columns, as one function."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from idxc.autodiff.batch import Batcher
from idxc.autodiff.derive import jvp_function
from idxc.autodiff.functions import live_ops, results_of
from idxc.autodiff.reductions import flat_positions
from idxc.autodiff.zeros import with_strong_zeros
from idxc.dialects.builder import Builder, build_function
from idxc.dialects.sizes import Dim, Size
from idxc.dialects.types import SizeType, dtype_of, shape_of
from idxc.dialects.typical import inherit_typical


def columns_function(function: FuncOp, outputs: Sequence[int], start: Size, width: Dim) -> FuncOp:
    """The derivatives of some results by `width` elements of the first argument, from `start`.

    They lie along a new last axis, and are zero past the argument's end. The function takes `start`
    after the arguments, and then `width` if that is a name.
    """
    name = f"{function.sym_name.data}_columns"
    jvp = with_strong_zeros(jvp_function(function, name, [0], outputs))
    *primals, tangent = jvp.args
    tangents = results_of(jvp)[-len(outputs) :]

    def body(b: Builder, *arguments: SSAValue) -> list[SSAValue]:
        # The seed is a comparison of positions, which fuses into whatever reads it.
        rank, shape = len(shape_of(tangent)), (*shape_of(tangent), width)
        column = b.apply("add", b.iota(shape, rank), start)
        is_seeded = b.apply("eq", flat_positions(b, shape, range(rank)), column)
        batcher = Batcher(b, width, innermost=True)
        batcher.copies.update(zip(primals, arguments, strict=False))
        batcher.copies[tangent] = b.cast(is_seeded, dtype_of(tangent))
        batcher.batched.add(tangent)
        batcher.copy(live_ops(jvp, tangents))
        return [batcher.with_axis(result) for result in tangents]

    sizes = [SizeType((dim,)) for dim in (start, width) if isinstance(dim, Size)]
    types = [*(argument.type for argument in primals), *sizes]
    return inherit_typical(build_function(name, types, body), function)
