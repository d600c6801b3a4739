"""torch_scatter's rule for broadcasting an index, which its users also call directly."""

from __future__ import annotations

from torch import Tensor


def aligned_shape(shape: tuple[int, ...], dim: int, rank: int) -> tuple[int, ...]:
    """A vector lies along `dim`, and any other index along the first axes."""
    leading = (1,) * dim if len(shape) == 1 else ()
    return (*leading, *shape, *(1,) * (rank - len(leading) - len(shape)))


def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    """A view of the index `src` with the shape of `other`."""
    dim = dim + other.dim() if dim < 0 else dim
    return src.view(aligned_shape(src.shape, dim, other.dim())).expand(other.shape)
