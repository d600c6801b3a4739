"""One rule for each ATen op, which writes it in the idx dialect. Importing a file registers its."""

from idxc.frontend.rules import (
    creation,
    decomposed,
    embeddings,
    indexing,
    pointwise,
    products,
    reductions,
    segments,
    views,
)

__all__ = [
    "creation",
    "decomposed",
    "embeddings",
    "indexing",
    "pointwise",
    "products",
    "reductions",
    "segments",
    "views",
]
