"""Peers from other libraries. Each joins the workloads that it can do, if it is installed."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from idxc.bench.workloads import Workload
from idxc.torch_private import tree_flatten, tree_leaves, tree_unflatten

Step = Callable[..., list[Tensor]]  # from a workload's inputs to its results and gradients
LIBRARIES = {"jax": "jax", "fbgemm": "fbgemm_gpu", "pyg": "torch_geometric"}


def installed() -> list[str]:
    return [name for name, package in LIBRARIES.items() if find_spec(package)]


def extra_peers(work: Workload, cotangents: list[Tensor]) -> dict[str, Step]:
    makers = {"jax": _jax, "fbgemm": _fbgemm, "pyg": _pyg}
    steps = {name: makers[name](work, cotangents) for name in installed()}
    return {name: step for name, step in steps.items() if step is not None}


def _with_gradients(fn: Callable[..., Any], cotangents: list[Tensor]) -> Step:
    from idxc.bench.measure import step

    return lambda *args: step(fn, cotangents, *args)


def _fbgemm(work: Workload, cotangents: list[Tensor]) -> Step | None:
    if work.kind != "group_index_select":
        return None
    import_module("fbgemm_gpu")
    return _with_gradients(torch.ops.fbgemm.group_index_select_dim0, cotangents)


def _pyg(work: Workload, cotangents: list[Tensor]) -> Step | None:
    """Its sorted edge index, whose sparse product keeps both orders from call to call."""
    if work.kind != "gcn" or work.fresh_indices:
        return None
    x, weight, src, dst = work.args
    edges = import_module("torch_geometric").EdgeIndex(
        torch.stack([dst, src]), sparse_size=(len(x), len(x))
    )
    edges, order = edges.sort_by("row", stable=True)
    weight = weight[order]
    return _with_gradients(lambda x, *_: edges.matmul(x, input_value=weight), cotangents)


def _jax(work: Workload, cotangents: list[Tensor]) -> Step | None:
    """One jitted function for the whole step. Tensors cross over without a copy."""
    jax = import_module("jax")
    fn = _jax_programs(jax).get(work.kind)
    if fn is None:
        return None
    leaves, structure = tree_flatten(work.args)
    trained = [k for k, leaf in enumerate(leaves) if leaf.requires_grad]

    def convert(tensors: list[Tensor]) -> list[Any]:
        return [
            jax.numpy.from_dlpack(t.detach() if t.is_floating_point() else t.int()) for t in tensors
        ]

    def whole(inputs: list[Any], seeds: list[Any]) -> list[Any]:
        def of_trained(*values: Any) -> list[Any]:
            given = dict(zip(trained, values, strict=True))
            args = tree_unflatten([given.get(k, leaf) for k, leaf in enumerate(inputs)], structure)
            return list(jax.tree.leaves(fn(*args)))

        outputs, pullback = jax.vjp(of_trained, *(inputs[k] for k in trained))
        return [*outputs, *pullback(seeds)]

    jitted, seeds = jax.jit(whole), convert(cotangents)

    def step(*args: Any) -> list[Tensor]:
        results = jax.block_until_ready(jitted(convert(tree_leaves(args)), seeds))
        return [torch.from_dlpack(result) for result in results]

    return step


def _jax_programs(jax: Any) -> dict[str, Callable[..., Any]]:
    jnp, segment_sum, segment_max = jax.numpy, jax.ops.segment_sum, jax.ops.segment_max

    def gat(x: Any, left: Any, right: Any, src: Any, dst: Any) -> Any:
        score = jax.nn.leaky_relu(left[src] + right[dst], 0.2)
        weight = jnp.exp(score - segment_max(jax.lax.stop_gradient(score), dst, len(x))[dst])
        weight = weight / (segment_sum(weight, dst, len(x))[dst] + 1e-16)
        return segment_sum(x[src] * weight[..., None], dst, len(x))

    return {
        "rows": lambda x, i: x[i],
        "columns": lambda x, i: x[:, :, i],
        "bag": lambda w, i: w[i].sum(1),
        "group_index_select": lambda ts, ii: [t[i] for t, i in zip(ts, ii, strict=True)],
        "gcn": lambda x, w, src, dst: segment_sum(x[src] * w[:, None], dst, len(x)),
        "gat": gat,
        "edge_dot": lambda x, s, d: (x[s] * x[d]).sum(-1),
        "combine": lambda y, gate, to: segment_sum(y * gate[:, None], to, len(y) // 2),
        "typed_linear": lambda x, w, kind: jnp.einsum("ek,ekn->en", x, w[kind]),
    }
