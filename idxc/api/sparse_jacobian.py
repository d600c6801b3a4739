"""A module's Jacobian as a CSR matrix. Its pattern is kept for as long as its indices stay."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from idxc import torch_private as private
from idxc.autodiff.functions import results_of
from idxc.dialects.types import dtype_of
from idxc.dialects.typical import coarse, set_typical
from idxc.errors import ArgumentError
from idxc.jit.compiled import CompiledModule
from idxc.jit.sparsity.colouring import colour
from idxc.jit.sparsity.linear import Linear
from idxc.jit.sparsity.placement import placement_of
from idxc.jit.sparsity.values import form_of, values_function
from idxc.runtime import progress
from idxc.runtime.arguments import overlap

KEPT_PATTERNS = 4
MAX_WIDTH = 96  # colours at once


def sparse_jacobian(
    module: CompiledModule, output: int, arguments: Sequence[Any], chunk: int | None, out: Any
) -> Tensor:
    kept = module.remember(("patterns", output, chunk), lambda: deque[_Pattern]([], KEPT_PATTERNS))
    if (pattern := next((each for each in [*kept] if each.fits(arguments)), None)) is None:
        with progress.stage("finding a pattern"):
            kept.appendleft(pattern := _Pattern(module, output, arguments, chunk))
    return pattern.matrix(arguments) if out is None else pattern.refill(arguments, out)


def _for_interpreter(argument: Any) -> Any:
    if not isinstance(argument, Tensor):
        return argument
    plain = argument.detach().cpu()
    return (plain.float() if plain.dtype == torch.bfloat16 else plain).resolve_neg().numpy()


def _sizes(arguments: Sequence[Any]) -> list[Any]:
    return [(a.shape, a.device) if isinstance(a, Tensor) else a for a in arguments]


class _Pattern:
    def __init__(
        self, module: CompiledModule, output: int, arguments: Sequence[Any], chunk: int | None
    ) -> None:
        linear = Linear(module.function, output, [*map(_for_interpreter, arguments)])
        colouring, self.sizes = colour(linear), _sizes(arguments)
        pattern, device = colouring.matrix, arguments[0].device
        self.shape, self.count = pattern.shape, pattern.nnz
        self.dtype = getattr(torch, dtype_of(results_of(module.function)[output]).torch_name)
        self.spare: list[dict[Any, Tensor]] = []  # scratch that no call is using

        def tensor(array: Any, dtype: Any) -> Tensor:
            return torch.from_numpy(np.array(array, dtype)).to(device)

        chunks = -(-colouring.count // (chunk or MAX_WIDTH))
        width = -(-colouring.count // chunks) if chunks else 1
        slots = [colouring.slots(k * width, width) for k in range(chunks)]
        placement = placement_of(slots, self.count)
        with torch.inference_mode(False):
            read = (k for k in linear.read if isinstance(arguments[k], Tensor))
            self.indices = {k: arguments[k].detach().clone() for k in read}
            self.arrays = tensor(pattern.indptr, np.int64), tensor(pattern.indices, np.int64)
            self.chunks = [
                (
                    *(tensor(seed - k * width, np.int32) for seed in colouring.seeds.values()),
                    *(tensor(array, array.dtype) for array in placement.arrays(own)),
                    self.count,
                )
                for k, own in enumerate(slots)
            ]
        count, typical = module.fresh_size("_values"), coarse(self.count)

        def make() -> Any:
            made = values_function(linear, colouring, width, count, placement)
            return set_typical(made, {str(count): typical})

        if chunks:
            how = "sparse", output, form_of(linear, colouring), width, placement, typical
            self.values = module.remember(how, partial(module.derive, how, make))

    def fits(self, arguments: Sequence[Any]) -> bool:
        pairs = ((arguments[k], index) for k, index in self.indices.items())
        return _sizes(arguments) == self.sizes and all(torch.equal(*pair) for pair in pairs)

    def matrix(self, arguments: Sequence[Any]) -> Tensor:
        """With indices of its own, since SciPy and torch may both change those in place."""
        parts = (self.values(*arguments, *chunk) for chunk in self.chunks)
        values = next(parts, arguments[0].new_empty(0, dtype=self.dtype))
        starts, columns = (array.clone() for array in self.arrays)
        return torch.sparse_csr_tensor(
            starts, columns, sum(parts, values), self.shape, check_invariants=False
        )

    def refill(self, arguments: Sequence[Any], out: Tensor) -> Tensor:
        self._check(arguments, out)
        values, scratch = out.values(), self.spare.pop() if self.spare else {}
        for number, chunk in enumerate(self.chunks):
            run = self.values.run_for((*arguments, *chunk), grad=False)
            if number == 0 and values.is_contiguous():
                run(*arguments, *chunk, out=[values], scratch=scratch)
                continue
            if "part" not in scratch:
                with torch.inference_mode(False):
                    scratch["part"] = values.new_empty(self.count)
            run(*arguments, *chunk, out=[scratch["part"]], scratch=scratch)
            (values.add_ if number else values.copy_)(scratch["part"])
        if not out.is_inference():
            torch.autograd.graph.increment_version(out)
        self.spare.append(scratch)
        return out

    def _check(self, arguments: Sequence[Any], out: Any) -> None:
        device = arguments[0].device
        kind = torch.sparse_csr, self.shape, self.dtype, device
        if not isinstance(out, Tensor) or (out.layout, out.shape, out.dtype, out.device) != kind:
            complaint = "must be a CSR matrix of {} x {} and {} on {}".format(
                *self.shape, *kind[2:]
            )
        elif out.requires_grad or private.is_transformed():
            complaint = "cannot take part in autograd: leave it out for a differentiable Jacobian"
        elif not all(map(torch.equal, (out.crow_indices(), out.col_indices()), self.arrays)):
            complaint = "has another pattern: pass a result of this function, on these indices"
        elif any(isinstance(a, Tensor) and overlap(out.values(), a) for a in arguments):
            complaint = "overlaps a tensor that fn reads"
        else:
            return
        raise ArgumentError(f"jacobian: out {complaint}")
