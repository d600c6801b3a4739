"""Reductions and gathers along the last axis of a sorted index (coo), or of offsets (csr).

Given `out`, a coo reduction combines into it, and the others overwrite it.
"""

from torch import Tensor

from idxc.scatter.ops import by_index, by_offsets, formula_of


def segment_coo(
    src: Tensor,
    index: Tensor,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """`scatter` along the index's last axis."""
    formula = formula_of("segment_coo", reduce, False)
    return by_index("segment_coo", formula, src, index, None, out, dim_size)[0]


def segment_sum_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """An empty segment gives 0."""
    return by_index("segment_sum_coo", "sum", src, index, None, out, dim_size)[0]


def segment_add_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """The same as `segment_sum_coo`."""
    return by_index("segment_add_coo", "sum", src, index, None, out, dim_size)[0]


def segment_mean_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """An empty segment gives 0. Integers round down."""
    return by_index("segment_mean_coo", "mean", src, index, None, out, dim_size)[0]


def segment_min_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """The minima, and where each is first found. An empty segment gives 0 and the entry count."""
    value, arg = by_index("segment_min_coo", "min", src, index, None, out, dim_size, option=1.0)
    return value, arg


def segment_max_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """The maxima, and where each is first found. An empty segment gives 0 and the entry count."""
    value, arg = by_index("segment_max_coo", "max", src, index, None, out, dim_size, option=1.0)
    return value, arg


def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    """For each entry of `index`, that position of `src`."""
    return by_index("gather_coo", "gather", src, index, None, out, None)[0]


def segment_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum"
) -> Tensor:
    """Reduce the entries from `indptr[s]` up to `indptr[s + 1]` into position `s`."""
    formula = formula_of("segment_csr", reduce, False)
    return by_offsets("segment_csr", formula, src, indptr, out)[0]


def segment_sum_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """An empty segment gives 0."""
    return by_offsets("segment_sum_csr", "sum", src, indptr, out)[0]


def segment_add_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """The same as `segment_sum_csr`."""
    return by_offsets("segment_add_csr", "sum", src, indptr, out)[0]


def segment_mean_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """An empty segment gives 0. Integers round down."""
    return by_offsets("segment_mean_csr", "mean", src, indptr, out)[0]


def segment_min_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The minima, and where each is first found. An empty segment gives 0 and the entry count."""
    value, arg = by_offsets("segment_min_csr", "min", src, indptr, out, option=1.0)
    return value, arg


def segment_max_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The maxima, and where each is first found. An empty segment gives 0 and the entry count."""
    value, arg = by_offsets("segment_max_csr", "max", src, indptr, out, option=1.0)
    return value, arg


def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Repeat position `s` of `src` from `indptr[s]` up to `indptr[s + 1]`."""
    return by_offsets("gather_csr", "gather", src, indptr, out)[0]
