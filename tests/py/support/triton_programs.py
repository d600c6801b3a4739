"""Programs beyond the shared cases, which the Triton tests both run and build ahead of time."""

from xdsl.dialects.builtin import ModuleOp

from idxc.dialects.builder import build_function
from idxc.dialects.dtypes import DTYPES, F32, I64
from idxc.dialects.elementwise import ELEMENTWISE
from idxc.dialects.sizes import Size
from idxc.dialects.types import tensor_type

ELEMENT_TYPES = list(DTYPES.values())


def elementwise_module(dtype):
    """Every function and every cast of two vectors, with a name for each result."""
    ops = {
        name: op
        for name, op in ELEMENTWISE.items()
        if op.FUNCTION.takes(dtype) and op.ON_SCALARS and name not in ("select", "cast")
    }

    def body(b, x, y):
        results = [b.apply(name, *(x, y, x)[: op.FUNCTION.arity]) for name, op in ops.items()]
        results.append(b.apply("select", b.apply("lt", x, y), x, y))
        return [*results, *(b.cast(x, other) for other in ELEMENT_TYPES)]

    vector = tensor_type([Size.named("N")], dtype)
    names = [*ops, "select", *(f"cast to {other}" for other in ELEMENT_TYPES)]
    return ModuleOp([build_function("main", [vector, vector], body)]), names


def group_module(widths):
    """A gather from each of some tables, which differ in everything but the width."""
    tables = [tensor_type([Size.named(f"N{n}"), width], F32) for n, width in enumerate(widths)]
    indices = [tensor_type([Size.named(f"E{n}")], I64) for n in range(len(widths))]

    def body(b, *arguments):
        pairs = zip(arguments, arguments[len(widths) :], strict=False)
        return [b.gather(x, [i], 0, origin=f"table {n}") for n, (x, i) in enumerate(pairs)]

    return ModuleOp([build_function("main", [*tables, *indices], body)])
