"""Reductions by an index in any order. Given `out`, each combines into it and returns it."""

from torch import Tensor

from idxc.scatter.ops import by_index, formula_of


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """Reduce the entries of `src` along `dim` into the positions that `index` gives them.

    The result has `dim_size` positions: by default, the largest index plus one.
    """
    formula = formula_of("scatter", reduce, True)
    return by_index("scatter", formula, src, index, dim, out, dim_size)[0]


def scatter_sum(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """An empty segment gives 0."""
    return by_index("scatter_sum", "sum", src, index, dim, out, dim_size)[0]


def scatter_add(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """The same as `scatter_sum`."""
    return by_index("scatter_add", "sum", src, index, dim, out, dim_size)[0]


def scatter_mul(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """An empty segment gives 1."""
    return by_index("scatter_mul", "mul", src, index, dim, out, dim_size)[0]


def scatter_mean(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """An empty segment gives 0. Integers round down."""
    return by_index("scatter_mean", "mean", src, index, dim, out, dim_size)[0]


def scatter_min(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The minima, and where each is first found. An empty segment gives 0 and the entry count."""
    value, arg = by_index("scatter_min", "min", src, index, dim, out, dim_size, option=1.0)
    return value, arg


def scatter_max(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The maxima, and where each is first found. An empty segment gives 0 and the entry count."""
    value, arg = by_index("scatter_max", "max", src, index, dim, out, dim_size, option=1.0)
    return value, arg
