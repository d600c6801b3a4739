"""Times the library functions, forward plus backward, each beside its peers in one run.

python -m idxc.bench.library [group] [softmax] [max]

FBGEMM takes part if it is installed: pip install --no-deps fbgemm-gpu-cpu==1.8.0
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

import idxc
from idxc.bench.harness import check, in_float64, run_named, time_in_turns

Function = Callable[..., Sequence[Tensor]]
SEGMENTS, ENTRIES = 20_000, 200_000


def compare(
    title: str,
    contenders: Mapping[str, Function],
    values: Sequence[Tensor],
    prepare: Callable[[str], tuple[()]] = lambda name: (),
) -> None:
    """Each contender maps `values` to results. The first is the reference, and the last is idxc."""
    reference = next(iter(contenders.values()))
    seeds = [torch.randn_like(result) for result in reference(*values)]

    def step(function: Function, arguments: Sequence[Tensor]) -> list[Tensor]:
        results = function(*arguments)
        return [*results, *torch.autograd.grad(results, arguments, seeds)]

    values = [value.requires_grad_() for value in values]
    exact = step(reference, in_float64(values))
    for function in contenders.values():
        check(step(function, values), exact)
    times = time_in_turns(
        {name: partial(step, f, values) for name, f in contenders.items()}, arguments=prepare
    )
    *peers, ours = times.values()
    listed = ", ".join(f"{name} {1e3 * seconds:.2f} ms" for name, seconds in times.items())
    print(f"{title}: {listed}, {min(peers) / ours:.2f}x")


def _compare_group(title: str, shapes: Sequence[tuple[int, int, int]], fresh: bool) -> None:
    """Each table has a height, a width and a count of indices."""
    indices = [torch.randint(rows, (count,)) for rows, _, count in shapes]
    contenders: dict[str, Function] = {
        "loop": lambda *tables: [x.index_select(0, i) for x, i in zip(tables, indices, strict=True)]
    }
    if find_spec("fbgemm_gpu"):
        import_module("fbgemm_gpu")
        select = torch.ops.fbgemm.group_index_select_dim0
        contenders["FBGEMM"] = lambda *tables: select(list(tables), indices)
    else:
        title += " (FBGEMM is not installed)"
    contenders["idxc"] = lambda *tables: idxc.group_index_select(tables, indices)

    def draw_indices(name: str) -> tuple[()]:
        if fresh:
            indices[:] = [torch.randint(rows, (count,)) for rows, _, count in shapes]
        return ()

    tables = [torch.randn(rows, width) for rows, width, _ in shapes]
    compare(
        f"{title}, {'new' if fresh else 'the same'} indices each step",
        contenders,
        tables,
        draw_indices,
    )


def group() -> None:
    unequal = [(1000 * (k + 1), (16, 32, 64, 128)[k % 4], 2048 * (1 + k % 3)) for k in range(16)]
    for fresh in (False, True):
        _compare_group("grouped select, 16 unequal tables", unequal, fresh)
        _compare_group("grouped select, 32 small tables", [(500, 32, 1024)] * 32, fresh)


def _like(index: Tensor, src: Tensor) -> Tensor:
    return idxc.scatter.utils.broadcast(index, src, 0)


def _torch_max(src: Tensor, index: Tensor) -> Tensor:
    empty = src.new_zeros(SEGMENTS, *src.shape[1:])
    return empty.scatter_reduce(0, _like(index, src), src, "amax", include_self=False)


def _torch_softmax(src: Tensor, index: Tensor) -> Tensor:
    weights = (src - _torch_max(src.detach(), index).index_select(0, index)).exp()
    totals = src.new_zeros(SEGMENTS, *src.shape[1:]).scatter_add_(0, _like(index, src), weights)
    return weights / totals.index_select(0, index)


def _compare_scatter(
    name: str, theirs: Callable[..., Tensor], ours: Callable[..., Any], rows: Sequence[Any]
) -> None:
    index = torch.randint(SEGMENTS, (ENTRIES,))
    contenders: dict[str, Function] = {
        "torch": lambda src: [theirs(src, index)],
        "idxc": lambda src: [ours(src, index, 0, dim_size=SEGMENTS)],
    }
    for row in rows:
        src = torch.randn(ENTRIES, *row)
        compare(f"{name} of {list(src.shape)}", contenders, [src])


def softmax() -> None:
    _compare_scatter(
        "scatter_softmax", _torch_softmax, idxc.scatter.scatter_softmax, [(), (8,), (64,)]
    )


def maximum() -> None:
    """The peer finds only the values, and idxc their positions too."""

    def values(*args: Any, **kwargs: Any) -> Tensor:
        return idxc.scatter.scatter_max(*args, **kwargs)[0]

    _compare_scatter("scatter_max", _torch_max, values, [(), (8,), (64,)])


BENCHMARKS = {"group": group, "softmax": softmax, "max": maximum}


def main(names: Sequence[str] = ()) -> None:
    run_named(BENCHMARKS, names)


if __name__ == "__main__":
    main(sys.argv[1:])
