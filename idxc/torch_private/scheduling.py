"""Has Inductor lower and schedule graphs of CPU tensors as for an H100, and generate no code."""

from __future__ import annotations

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from math import prod
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from idxc.errors import ToolchainError

_H100 = {"type": "cuda", "index": 0, "cc": 90, "major": 9, "warp_size": 32}
_H100 |= {"multi_processor_count": 132, "regs_per_multiprocessor": 65536}
_H100 |= {"max_threads_per_multi_processor": 2048}
_CAT_ASKS = 'cpu_device = inputs[0].get_device().type == "cpu"'


class Access(NamedTuple):
    """A kernel's reads of one buffer, or its writes."""

    elements: int
    itemsize: int
    row: int  # the elements after the first axis
    loops: Sequence[Sequence[int]] = ()  # the extents around each read or write
    is_indirect: bool = False
    is_write: bool = False


class Kernel(NamedTuple):
    op: str | None  # that it calls, unless it is one of Triton's
    accesses: Sequence[Access]


def _inductor(name: str) -> Any:
    return import_module(f"torch._inductor.{name}")


def schedule_only(wrap: Callable[[GraphModule, list[Kernel]], Callable[..., Any]]) -> None:
    """From now on, what Inductor compiles a graph to is `wrap` of that graph and its kernels."""
    config, lowering = _inductor("config"), _inductor("lowering")
    config.cpu_backend, config.force_disable_caches, config.compile_threads = "triton", True, 1
    config.cpp.fallback_scatter_reduce_sum = False
    properties = _inductor("runtime.hints").DeviceProperties
    properties.create = classmethod(lambda cls, device: cls(**_H100))
    # A GPU may fuse a concatenation into its producers, and a CPU never does.
    if _CAT_ASKS not in (source := inspect.getsource(lowering.cat)):
        raise ToolchainError(f"Inductor's counts need another torch than {torch.__version__}")
    exec(source.replace(_CAT_ASKS, "cpu_device = False"), vars(lowering))

    def compile_graph(module: GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
        runnable = GraphModule(module, copy.deepcopy(module.graph))
        _inductor("compile_fx").view_to_reshape(runnable)
        runnable.recompile()
        kinds = {kind: options.get(kind, False) for kind in ("is_inference", "is_backward")}
        wrapped = wrap(runnable, _kernels_of(module, inputs, **kinds))

        def run(boxed: list[Any]) -> Any:
            arguments, boxed[:] = [*boxed], []
            return wrapped(*arguments)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    _inductor("compile_fx")._compile_fx_inner = compile_graph


def _kernels_of(module: GraphModule, inputs: Sequence[Any], **kinds: bool) -> list[Kernel]:
    fx, state = _inductor("compile_fx"), _inductor("virtualized").V
    fx.view_to_reshape(module)
    with torch.no_grad():
        fake_mode = fx.fake_tensor_prop(module, inputs)
    fx._recursive_record_original_output_strides(module)
    with state.set_fake_mode(fake_mode):
        fx._recursive_post_grad_passes(module, is_inference=kinds["is_inference"])
        graph = _inductor("graph").GraphLowering(
            module, example_inputs=inputs, shape_env=fx.shape_env_from_inputs(inputs), **kinds
        )
        with state.set_graph_handler(graph), state.set_extern_kernel_nodes([]):
            graph.run(*inputs)
            graph.init_wrapper_code()
            graph._update_scheduler()
            return [*_Reader(graph).kernels()]


class _Reader:
    def __init__(self, graph: Any) -> None:
        self.graph = graph

    def kernels(self) -> Iterator[Kernel]:
        scheduler = _inductor("scheduler")
        for node in self.graph.scheduler.nodes:
            if isinstance(node, scheduler.ExternKernelSchedulerNode):
                call, uses = node.node, (*node.read_writes.reads, *node.read_writes.writes)
                op = getattr(call, "op_overload", None) or getattr(call, "python_kernel_name", None)
                if op and not isinstance(call, _inductor("ir").MultiOutput):
                    yield Kernel(str(op), [*map(self._buffer, {use.name for use in uses})])
            elif not isinstance(node, scheduler.NopKernelSchedulerNode):
                yield Kernel(None, [*self._accesses(node)])

    def _hint(self, size: Any) -> int:
        sizes = self.graph.sizevars
        if hasattr(sizes, "optimization_hint"):
            return int(sizes.optimization_hint(size))
        return int(sizes.size_hint(size, fallback=1))

    def _buffer(self, name: str) -> Access:
        try:
            buffer = self.graph.get_buffer(name)
            layout = zip(buffer.get_size(), buffer.get_stride(), strict=True)
            shape = [self._hint(size) for size, stride in layout if stride != 0]
            return Access(prod(shape), buffer.get_dtype().itemsize, prod(shape[1:]))
        except (RuntimeError, AttributeError, AssertionError):  # a number, or a list of results
            return Access(0, 0, 0)

    def _accesses(self, node: Any) -> Iterator[Access]:
        """All but those to buffers that stay in the kernel's registers."""
        members, known = set(node.get_nodes()), self.graph.scheduler.name_to_buf
        own = {buffer.get_name() for member in members for buffer in member.get_outputs()}
        for uses, is_write in ((node.read_writes.reads, False), (node.read_writes.writes, True)):
            by_name = defaultdict(list)
            for use in filter(lambda use: hasattr(use, "var_names"), uses):
                by_name[use.name].append(use)
            for name, same in by_name.items():
                is_local = name in own and not is_write
                if is_write and name in known and not any(use.mode for use in same):
                    is_local = all(u.node in members for u in known[name].users if not u.is_weak)
                if not is_local:
                    is_indirect = any(use.is_indirect() for use in same)
                    extents = (use.size if is_indirect else [use.get_numel()] for use in same)
                    loops = [[*map(self._hint, sizes)] for sizes in extents]
                    yield Access(*self._buffer(name)[:3], loops, is_indirect, is_write)
