"""What the GEMM emitters of all targets share."""

from __future__ import annotations

from collections import Counter
from typing import Any

from idxc.codegen.kernel import Gemm


def gemm_details(gemm: Gemm) -> dict[str, Any]:
    """What the launchers read."""
    letters, dtype = list(gemm.letters), gemm.dtype.name
    return {"letters": letters, "pairing": gemm.pairing, "dtype": dtype, "rank": role_rank(gemm)}


def role_rank(gemm: Gemm) -> int:
    """The most axes that any of batch, m, n and k has. A GPU kernel takes as many for each."""
    roles = Counter(tuple(letter in own for own in gemm.letters) for letter in gemm.alphabet)
    return max(roles.values(), default=1)
