"""What the GEMM emitters of all targets share."""

from __future__ import annotations

from typing import Any

from idxc.codegen.kernel import Gemm


def gemm_details(gemm: Gemm) -> dict[str, Any]:
    """What `idxc.runtime.gemm_layout.Signature` reads."""
    return {"letters": list(gemm.letters), "pairing": gemm.pairing, "dtype": gemm.dtype.name}
