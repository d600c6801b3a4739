"""Functions that take several reductions over the same segments."""

from torch import Tensor

from idxc.scatter.ops import by_index


def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    """Each segment's standard deviation. With fewer than two entries it is 0."""
    return by_index("scatter_std", "std", src, index, dim, out, dim_size, float(unbiased))[0]


def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
) -> Tensor:
    """`out` counts as one more entry. An empty segment gives 0, or keeps its value in `out`."""
    return by_index("scatter_logsumexp", "logsumexp", src, index, dim, out, dim_size, float(eps))[0]


def scatter_softmax(
    src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None
) -> Tensor:
    """A softmax within each segment, with the shape of `src`."""
    return by_index("scatter_softmax", "softmax", src, index, dim, None, dim_size)[0]


def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    """The logarithm of `scatter_softmax`."""
    name = "scatter_log_softmax"
    return by_index(name, "log_softmax", src, index, dim, None, dim_size, float(eps))[0]
