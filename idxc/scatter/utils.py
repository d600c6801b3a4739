"""torch_scatter's rule for broadcasting an index, which its users also call directly."""

from torch import Tensor


def aligned_shape(shape: list[int], dim: int, rank: int) -> list[int]:
    """A vector lies along `dim`, and any other index along the first axes."""
    leading = dim if len(shape) == 1 else 0
    return [1] * leading + shape + [1] * (rank - leading - len(shape))


def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    """A view of the index `src` with the shape of `other`."""
    dim = dim + other.dim() if dim < 0 else dim
    return src.view(aligned_shape(list(src.shape), dim, other.dim())).expand(other.shape)
