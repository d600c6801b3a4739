"""The function that gives a sparse Jacobian's values, for some of its colours."""

from __future__ import annotations

from collections.abc import Hashable

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from idxc.autodiff.batch import Batcher
from idxc.autodiff.functions import body_of, extract, needed_ops, results_of
from idxc.autodiff.transpose import transpose
from idxc.autodiff.zeros import with_strong_zeros
from idxc.dialects.builder import Builder, build_function, returned
from idxc.dialects.dtypes import I32
from idxc.dialects.elementwise import ElementwiseOp
from idxc.dialects.sizes import Size, product, total
from idxc.dialects.types import SizeType, dtype_of, shape_of, tensor_type
from idxc.dialects.typical import inherit_typical
from idxc.jit.sparsity.colouring import Colouring
from idxc.jit.sparsity.cut import Path
from idxc.jit.sparsity.linear import Linear
from idxc.jit.sparsity.placement import Placement


def form_of(linear: Linear, colouring: Colouring) -> Hashable:
    """What `values_function` reads of them. Other indices mostly give the same."""
    places: dict[object, int] = {op: k for k, op in enumerate(body_of(linear.jvp))}
    seeds = tuple(places.get(value.owner) for value in colouring.seeds)
    paths = tuple(tuple((places[op], k) for op, k in term.path) for term in colouring.terms)
    return tuple(linear.spelled), seeds, paths


def values_function(
    linear: Linear, colouring: Colouring, width: int, count: Size, placement: Placement
) -> FuncOp:
    """After the function's own arguments it takes each seed's colours, the placement's arrays,
    and the `count` of slots.
    """
    seeds, terms = [*colouring.seeds], colouring.terms
    middle, weighted = _middle(linear, colouring)
    primals, dtype = middle.args[: -len(seeds)], dtype_of(linear.result)
    length = total(product(shape_of(term.value)) for term in terms) * width

    def body(b: Builder, *arguments: SSAValue) -> list[SSAValue]:
        batcher = Batcher(b, width, innermost=True)
        batcher.copies.update(zip(primals, arguments, strict=False))
        for seed, colours in zip(
            middle.args[len(primals) :], arguments[len(primals) :], strict=False
        ):
            shape, rank = (*shape_of(seed), width), len(shape_of(seed))
            is_seeded = b.apply("eq", b.broadcast(colours, shape, [rank]), b.iota(shape, rank, I32))
            batcher.copies[seed] = b.cast(is_seeded, dtype_of(seed))
            batcher.batched.add(seed)
        batcher.copy(body_of(middle))
        results = [*map(batcher.with_axis, results_of(middle))]
        weights, pieces = iter(results[len(terms) :]), []
        for value, has_weight in zip(results, weighted, strict=False):
            if has_weight:  # It is 0 in the branch of a select that is not taken, which may be NaN.
                weight = next(weights)
                value = b.apply(
                    "select", b.apply("eq", weight, 0), 0, b.apply("mul", value, weight)
                )
            stored = b.apply("stored", b.cast(value, dtype.computed))
            pieces.append(b.reshape(stored, [product(shape_of(value))]))
        placed = placement.place(b, b.concat(pieces, 0), arguments[len(middle.args) : -1], count)
        return [b.cast(placed, dtype)]

    types = [*(primal.type for primal in primals), *(tensor_type(shape_of(s), I32) for s in seeds)]
    types += placement.types(length, count)
    made = build_function(middle.sym_name.data, [*types, SizeType((count,))], body)
    return inherit_typical(made, linear.jvp)


def _middle(linear: Linear, colouring: Colouring) -> tuple[FuncOp, list[bool]]:
    """From the seeds to the terms, and then the weights of those that have any."""
    jvp, seeds = linear.jvp, colouring.seeds
    weights = [_weight(Builder.before(returned(jvp)), term.path) for term in colouring.terms]
    results = [*(term.value for term in colouring.terms), *filter(None, weights)]
    ops = needed_ops(jvp, results, seeds.__contains__, keeps_tests=True)
    made = extract(jvp.sym_name.data, [*jvp.args[:-1], *seeds], ops, results)
    return with_strong_zeros(made, len(seeds)), [weight is not None for weight in weights]


def _scales(op: Operation, k: int) -> bool:
    is_plain = not isinstance(op, ElementwiseOp) or op.function in ("add", "cast", "stored")
    return not (is_plain or (op.name == "idx.sub" and k == 0))


def _weight(b: Builder, path: Path) -> SSAValue | None:
    """By reverse mode, which takes one pass since each element has one row."""
    weight = None
    for op, k in path:
        if weight is not None or _scales(op, k):
            weight = transpose(b, op, k, weight or b.full_like(op.results[0], 1))
    return weight
