"""What the GEMM printers of all targets share."""

from __future__ import annotations

from collections import Counter
from typing import Any

from idxc.dialects.launches import GemmOp


def gemm_details(gemm: GemmOp) -> dict[str, Any]:
    """What the launchers read."""
    letters, dtype = gemm.letters, gemm.element
    return {"letters": letters, "pairing": gemm.pairing, "dtype": dtype, "rank": role_rank(gemm)}


def gemm_title(element: str, biased: bool) -> str:
    return f"Batched GEMM on {element}{' with a bias' * biased}, in any layout."


def role_rank(gemm: GemmOp) -> int:
    """The most axes that any of batch, m, n and k has. A GPU kernel takes as many for each."""
    alphabet = set("".join(gemm.letters))
    roles = Counter(tuple(letter in own for own in gemm.letters) for letter in alphabet)
    return max(roles.values(), default=1)
