"""Torch functions that are recorded as formulas in simpler ones, which then fuse.

Autograd sees only the formula, so every derivative follows. A formula gives None for operands that
it leaves to torch, and torch has the say on those that are wrong.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_true
from torch.nn import functional

from idxc.frontend.record.formulas import matrices
from idxc.frontend.record.formulas.sampling import grid_sample

MIN_CHANNELS = 8
FORMULAS: dict[object, Callable[..., Tensor | None]] = {
    **dict.fromkeys((torch.linalg.det, torch.det, Tensor.det), matrices.det),
    **dict.fromkeys((torch.linalg.inv, torch.inverse, Tensor.inverse), matrices.inv),
    torch.linalg.solve: matrices.solve,
    functional.grid_sample: grid_sample,
}


def is_faster_in_torch(formula: object, first: Tensor) -> bool:
    """A few channels fill no vector, and the gradient of a 4 x 4 elimination is long."""
    if formula is grid_sample:
        return guard_or_true(first.shape[1] < MIN_CHANNELS)
    return formula is not matrices.det and guard_or_true(first.shape[-1] >= matrices.MAX_ORDER)
