"""Clips dense, sparse and sharded gradients by the norm that they have together."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from types import GeneratorType
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from idxc import torch_private as private
from idxc.errors import ArgumentError, RejectedByTorchError
from idxc.jit.coalesce import merge_duplicates
from idxc.jit.compiled import target_for
from idxc.optim.base import state_dtype
from idxc.optim.kernels import are_coalesced


@private.disable_dynamo  # type: ignore[untyped-decorator]
@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """As `torch.nn.utils.clip_grad_norm_`. With sharded parameters, every rank calls it, and all
    get the same norm.
    """
    given = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if isinstance(parameters, GeneratorType) and not given:
        warnings.warn("`parameters` is an empty generator, so nothing is clipped", stacklevel=4)
    order = float(norm_type)
    by_mesh: dict[Any, list[Tensor]] = defaultdict(list)
    for parameter in given:
        by_mesh[getattr(parameter, "device_mesh", None)].append(parameter)
    norms = [norm for mesh, own in by_mesh.items() for norm in _norms(own, mesh, order, foreach)]
    total = _joined(norms, order)
    if error_if_nonfinite and not total.isfinite():
        raise RejectedByTorchError(
            f"the total norm of order {norm_type} of the gradients is non-finite, so they cannot "
            "be clipped: pass error_if_nonfinite=False to scale them anyway"
        )
    for own in by_mesh.values():
        clip_grads_with_norm_(_with_dense_gradients(own), max_norm, total, foreach)
        for gradient in _sparse_gradients(own):
            scale = (max_norm / (total + 1e-6)).clamp(max=1).to(gradient.device)
            # Not by `mul_`: two tables' gradients may share their values.
            gradient.copy_(gradient * scale)
    return total


def _with_dense_gradients(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [p for p in parameters if p.grad is not None and not p.grad.is_sparse]


def _sparse_gradients(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [p.grad for p in parameters if p.grad is not None and p.grad.is_sparse]


def _norms(parameters: list[Tensor], mesh: Any, order: float, foreach: bool | None) -> list[Tensor]:
    """Of some parts of their gradients, which together are the whole. Each rank gets the same."""
    dense = [p.grad for p in _with_dense_gradients(parameters) if p.grad is not None]
    norms = [get_total_norm(dense, order, foreach=foreach)] if dense else []
    if mesh is not None:
        norms = [norm.full_tensor() for norm in norms]  # type: ignore[attr-defined]
    if not (sparse := _sparse_gradients(parameters)):
        return norms
    if not order > 0:
        raise ArgumentError(f"with sparse gradients norm_type must be above 0, but is {order}")
    rows = [_merged_rows(g, is_done) for g, is_done in zip(sparse, _merged(sparse), strict=True)]
    own = _joined([vector_norm(r, order) if r.numel() else r.new_zeros(()) for r in rows], order)
    if mesh is None:
        return [*norms, own]
    every_rank = [torch.empty_like(own) for _ in range(mesh.size())]
    torch.distributed.all_gather(every_rank, own, mesh.get_group())
    return [*norms, *every_rank]


def _merged(gradients: Sequence[Tensor]) -> list[bool]:
    """Whether each has one row for each id. Torch drops the flag when it stores a gradient."""
    firsts = [private.coo_arrays(gradient)[0][0] for gradient in gradients]
    return are_coalesced(firsts, [len(gradient) for gradient in gradients], None)


def _merged_rows(gradient: Tensor, is_merged: bool) -> Tensor:
    indices, values = private.coo_arrays(gradient)
    values = values.to(state_dtype(values))
    if is_merged:
        return values
    if len(indices) > 1:
        return gradient.to(values.dtype).coalesce().values()
    target = target_for(values.device, None)
    return merge_duplicates(indices[0], values, len(gradient), "clip_grad_norm_", target)[1]


def _joined(norms: Sequence[Tensor], order: float) -> Tensor:
    if len(norms) < 2:
        return norms[0] if norms else torch.tensor(0.0)
    total: Tensor = vector_norm(torch.stack([norm.to(norms[0].device) for norm in norms]), order)
    return total
