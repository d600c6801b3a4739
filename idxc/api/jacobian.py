"""`idxc.jacobian`. A dense one comes from forward mode, a chunk of columns at a time."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from operator import index
from typing import Any

import torch
from torch import Tensor

from idxc.api.function import CompiledFunction, CompiledModel
from idxc.api.whole import NotWholeError, capture
from idxc.autodiff.columns import columns_function
from idxc.autodiff.functions import dims_of, is_float, results_of
from idxc.dialects.sizes import format_shape, substitute
from idxc.dialects.types import dtype_of
from idxc.errors import ArgumentError, UnsupportedError
from idxc.jit.compiled import CompiledModule
from idxc.runtime.arguments import overlap
from idxc.runtime.autograd import Differentiable, is_traced, is_transformed, outside_dynamo
from idxc.runtime.load import Functions
from idxc.torch_private import tree_leaves, tree_map_only

# On a CPU, wide enough to share a chunk's primal work and narrow enough to stay in registers. A GPU
# needs more work for each launch.
CPU_CHUNK, GPU_CHUNK = 64, 1024


def jacobian(
    fn: Callable[..., Any],
    x: Tensor,
    chunk: int | None = None,
    out: Tensor | None = None,
    return_value: bool = False,
    sparse: bool = False,
) -> Any:
    """The derivative of `fn(x)` by `x`, with the shape `fn(x).shape + x.shape`.

    `chunk` columns are computed at once. With `out` the result is written there, outside autograd,
    and a repeated call allocates nothing. With `return_value` it is the pair `(jacobian, fn(x))`.
    With `sparse` it is a CSR matrix of `fn(x).numel()` x `x.numel()`, and `chunk` counts colours.
    """
    if torch.compiler.is_dynamo_compiling():
        return outside_dynamo(jacobian, fn, x, chunk, out, return_value, sparse)
    if not isinstance(x, Tensor) or not x.is_floating_point():
        got = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise ArgumentError(f"jacobian: x must be a floating-point tensor, not {got}")
    if is_traced():
        raise UnsupportedError(
            "idxc.jacobian cannot be traced: inside a compiled function use torch.func.jacfwd"
        )
    default = CPU_CHUNK if x.is_cpu else GPU_CHUNK
    width = min(default if chunk is None else _checked_chunk(chunk), max(x.numel(), 1))
    try:
        module, arguments, finish = _bind(fn, x, sparse)
    except NotWholeError as error:
        if sparse:
            raise UnsupportedError(f"jacobian: sparse=True finds no pattern: {error}") from None
        result = _by_transforms(fn, x, width, out)
        return (result, fn(x)) if return_value else result
    if not module.interface.influences or not all(map(is_float, results_of(module.function))):
        raise ArgumentError("jacobian: fn must return floating-point tensors")
    if sparse:
        result = finish(_sparse(module, arguments, chunk, out))
        return (result, finish(module.call(*arguments))) if return_value else result
    columns = module.remember(("columns", width), lambda: _Columns(module, width))
    if out is not None:
        _check_out(out, arguments, columns.kinds(arguments))
        result = columns.fill([out], arguments, keep_scratch=True)[0]
    elif is_transformed() or module.needs_gradient(arguments):
        result = finish(columns.join(arguments))
    else:
        result = finish(columns.fill(columns.allocate(arguments), arguments))
    return (result, finish(module.call(*arguments))) if return_value else result


def _sparse(module: CompiledModule, arguments: Any, chunk: int | None, out: Any) -> list[Tensor]:
    from idxc.api.sparse_jacobian import sparse_jacobian  # which imports SciPy

    outputs = range(len(module.interface.influences))
    if is_transformed():
        raise UnsupportedError("jacobian: sparse=True does not work under torch.func")
    if out is not None and len(outputs) > 1:
        raise ArgumentError("jacobian: out is for a function with one result")
    return [sparse_jacobian(module, k, arguments, chunk and index(chunk), out) for k in outputs]


def _checked_chunk(chunk: Any) -> int:
    if isinstance(chunk, bool) or not hasattr(chunk, "__index__") or index(chunk) < 1:
        raise ArgumentError(f"jacobian: chunk must be an integer of at least 1, but is {chunk!r}")
    return index(chunk)


def _bind(fn: Any, x: Tensor, tries_harder: bool) -> Any:
    """The module of `fn`, its arguments, and what gives its results the structure of `fn`'s."""
    if isinstance(fn, Functions):
        fn = fn.__entry__
    if isinstance(fn, CompiledModule):
        fn.check_arguments((x,))
        return fn, (x,), lambda results: results[0] if len(results) == 1 else tuple(results)
    if isinstance(fn, Differentiable) or not callable(fn):
        raise ArgumentError(
            f"jacobian: fn must be a function, or what idxc.compile returns, not {fn!r:.60}"
        )
    compiled = _compiled(fn)
    return capture(compiled.definition[0], x, compiled.options, tries_harder)


def _compiled(fn: Any) -> CompiledFunction:
    fn = fn.forward if isinstance(fn, CompiledModel) else fn
    return fn if isinstance(fn, CompiledFunction) else CompiledFunction(fn, None, True)


def _apply(x: Tensor, fn: Callable[..., Any]) -> Any:
    return fn(x)


@lru_cache(maxsize=32)
def _applier(kind: Hashable) -> CompiledFunction:
    return CompiledFunction(_apply, None, True)


def _by_transforms(fn: Any, x: Tensor, width: int, out: Tensor | None) -> Any:
    """For a function of which torch runs a part, and which is therefore no single module."""
    if not isinstance(fn, CompiledFunction | CompiledModel):
        kind: Any = getattr(fn, "__code__", type(fn))
        fn = partial(_applier(kind), fn=fn)
    positions, point = torch.arange(x.numel(), device=x.device), x.contiguous()

    def column(position: Tensor) -> Any:
        return torch.func.jvp(fn, (point,), ((positions == position).to(x.dtype).view(x.shape),))[1]

    columns = torch.vmap(column, out_dims=-1, randomness="same", chunk_size=width)(positions)
    result = tree_map_only(Tensor, lambda c: c.reshape(*c.shape[:-1], *x.shape), columns)
    if out is None:
        return result
    results = tree_leaves(result)
    _check_out(out, (x,), [(r.shape, r.dtype) for r in results])
    return out.copy_(results[0].detach())


def _check_out(out: Any, arguments: Sequence[Any], kinds: Sequence[tuple[Any, Any]]) -> None:
    x, (shape, dtype) = arguments[0], kinds[0]
    wanted = f"a tensor of shape {format_shape(shape)} and dtype {dtype} on {x.device}"
    if len(kinds) > 1:
        complaint = "is for a function with one result"
    elif not isinstance(out, Tensor):
        complaint = f"must be {wanted}, not a {type(out).__name__}"
    elif (out.shape, out.dtype, out.device, out.layout) != (shape, dtype, x.device, x.layout):
        found = f"{format_shape(out.shape)} and {out.dtype} on {out.device}"
        complaint = f"must be {wanted}, but has {found}"
    elif out.requires_grad or is_transformed():
        complaint = "cannot take part in autograd: leave it out for a differentiable Jacobian"
    elif any(n > 1 and stride == 0 for n, stride in zip(shape, out.stride(), strict=True)):
        complaint = "has elements that share memory"
    elif any(isinstance(argument, Tensor) and overlap(out, argument) for argument in arguments):
        complaint = "overlaps a tensor that fn reads"
    else:
        return
    raise ArgumentError(f"jacobian: out {complaint}")


class _Columns:
    """A module's Jacobian by its first argument, in chunks of one width."""

    def __init__(self, module: CompiledModule, width: int) -> None:
        results = results_of(module.function)
        start, outputs = module.fresh_size("_start"), range(len(results))
        self.module, self.width = module, width
        self.chunk = module.derive(
            ("columns", outputs, start, width),
            lambda: columns_function(module.function, outputs, start, width),
        )
        self.shapes = [dims_of(result.type) for result in results]
        self.dtypes = [getattr(torch, dtype_of(result).torch_name) for result in results]
        self.spare: list[dict[Any, Tensor]] = []  # scratch that no call is using

    def _shapes(self, arguments: Sequence[Any]) -> list[tuple[Any, ...]]:
        sizes = self.module.sizes_in(arguments)
        return [tuple(substitute(dim, sizes) for dim in shape) for shape in self.shapes]

    def kinds(self, arguments: Sequence[Any]) -> list[tuple[Any, Any]]:
        shapes = [(*shape, *arguments[0].shape) for shape in self._shapes(arguments)]
        return list(zip(shapes, self.dtypes, strict=True))

    def allocate(self, arguments: Sequence[Any]) -> list[Tensor]:
        return [
            arguments[0].new_empty(shape, dtype=dtype) for shape, dtype in self.kinds(arguments)
        ]

    def join(self, arguments: Sequence[Any]) -> list[Tensor]:
        """Through calls that autograd and `torch.func` can follow."""
        x = arguments[0]
        starts = range(0, max(x.numel(), 1), self.width)
        pieces = zip(*(self.chunk.call(*arguments, start) for start in starts), strict=True)
        wholes = [torch.cat(chunks, -1)[..., : x.numel()] for chunks in pieces]
        return [whole.reshape((*whole.shape[:-1], *x.shape)) for whole in wholes]

    def fill(
        self, outs: list[Tensor], arguments: Sequence[Any], keep_scratch: bool = False
    ) -> list[Tensor]:
        x, width, shapes = arguments[0], self.width, self._shapes(arguments)
        run, count = self.chunk.run_for((*arguments, 0), grad=False), x.numel()
        try:
            scratch = self.spare.pop()
        except IndexError:
            scratch = {}

        def buffer(key: Any, like: Tensor, shape: tuple[int, ...]) -> Tensor:
            kept = scratch.get(key)
            if kept is None or kept.shape != shape or kept.device != like.device:
                with torch.inference_mode(False):
                    kept = scratch[key] = like.new_empty(shape)
            return kept

        matrices, staged = [], []
        for k, (out, shape) in enumerate(zip(outs, shapes, strict=True)):
            try:
                matrices.append(out.view((*shape, count)))
            except RuntimeError:  # its strides cannot run x's axes together
                matrices.append(buffer(("whole", k), out, (*shape, count)))
                staged.append(k)
        if width == count and all(matrix.is_contiguous() for matrix in matrices):
            run(*arguments, 0, out=matrices, scratch=scratch)
            torch.autograd.graph.increment_version(matrices)
        else:
            chunks = [
                buffer(("chunk", k), m, (*m.shape[:-1], width)) for k, m in enumerate(matrices)
            ]
            for start in range(0, count, width):
                run(*arguments, start, out=chunks, scratch=scratch)
                length = min(width, count - start)
                for matrix, chunk in zip(matrices, chunks, strict=True):
                    matrix.narrow(-1, start, length).copy_(chunk.narrow(-1, 0, length))
        for k in staged:
            outs[k].copy_(matrices[k].view(outs[k].shape))
        if keep_scratch:
            self.spare.append(scratch)
        return outs
