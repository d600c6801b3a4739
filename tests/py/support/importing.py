"""Runs torch functions through the importer and the interpreter, which needs no C compiler."""

from functools import partial
from unittest.mock import patch

import torch
from harness import call_interpreter
from torch.utils._pytree import tree_leaves, tree_map_only

from idxc.api.function import MISS, UNFIT
from idxc.api.pure import trace
from idxc.autodiff.derive import vjp_function
from idxc.autodiff.functions import float_positions, results_of
from idxc.dialects.builder import functions
from idxc.errors import UnsupportedError
from idxc.frontend.execute import steps
from idxc.frontend.options import Options
from idxc.frontend.partition import regions
from idxc.frontend.partition.roles import Roles
from idxc.jit.compiled import CompiledModule


class _Interpreted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, *arguments):
        ctx.function = function
        ctx.arguments = [a.clone() if torch.is_tensor(a) else a for a in arguments]
        return tuple(result.clone() for result in call_interpreter(function, *arguments))

    @staticmethod
    def backward(ctx, *cotangents):
        function = ctx.function
        inputs, outputs = float_positions(function.args), float_positions(results_of(function))
        derived = vjp_function(function, "vjp", inputs, outputs)
        results = call_interpreter(derived, *ctx.arguments, *(cotangents[k] for k in outputs))
        gradients = dict(zip(inputs, results[-len(inputs) :], strict=True))
        return None, *map(gradients.get, range(len(ctx.arguments)))


def interpret(module):
    """The module's one function, with first derivatives."""
    [function] = functions(module)
    return partial(_Interpreted.apply, function)


class _Module(CompiledModule):
    def run_for(self, arguments, grad):
        return self.call

    def call(self, *arguments):
        self.function.verify()
        results = _Interpreted.apply(self.function, *arguments)
        live = self.interface.outputs_of([i for i in self.inputs if arguments[i].requires_grad])
        return [result if k in live else result.detach() for k, result in enumerate(results)]


def whole_trace(fn, args, kwargs=None, earlier=()):
    """A recording of which torch runs only views and constants."""
    with (
        patch.multiple(regions, CompiledModule=_Module, _remembered={}),
        patch.object(steps, "InPlaceModule", lambda fresh, places: fresh),
    ):
        traced = trace(
            fn, args, kwargs or {}, Options(takes_all=True, fallback_random=True), earlier
        )
    for step in traced.carved.steps:
        is_work = isinstance(step, torch.fx.Node) and step.meta["val"] is not None
        if is_work and not Roles().is_free(step):
            raise UnsupportedError(f"{step.target} is left to torch")
    return traced


class Interpreted:
    """As `idxc.compile(fn, pure=True)`, with first derivatives only and no way to fall back."""

    def __init__(self, fn):
        self.fn, self.traces = fn, []

    def __call__(self, *args, **kwargs):
        for traced in self.traces:
            if (result := traced.run(args, kwargs)) is not MISS:
                break
        else:
            self.traces.append(whole_trace(self.fn, args, kwargs, self.traces))
            result = self.traces[-1].run(args, kwargs)
        assert result is not MISS
        if result is UNFIT:
            raise UnsupportedError("a tensor that is written to shares memory with another")
        return result


def copy_inputs(inputs, dtype=None):
    """Fresh leaves with the same strides, with floats in `dtype`."""

    def copy(tensor):
        fresh = torch.empty(0, dtype=tensor.dtype).set_(
            tensor.untyped_storage().clone(), tensor.storage_offset(), tensor.shape, tensor.stride()
        )
        fresh = fresh.to(dtype) if dtype and fresh.is_floating_point() else fresh
        return fresh.requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, copy, inputs)


def with_gradients(results, inputs):
    """The results, then the gradient of a fixed weighting of them for each input that has one."""
    outputs = [r for r in tree_leaves(results) if torch.is_tensor(r) and r.requires_grad]
    leaves = [t for t in tree_leaves(inputs) if torch.is_tensor(t) and t.requires_grad]
    gradients = [torch.zeros_like(leaf) for leaf in leaves]
    if outputs and leaves:
        # Eighths are exact in every float type.
        seeds = [
            ((torch.arange(o.numel()) * 5 % 13 - 4) / 8).to(o.dtype).view(o.shape) for o in outputs
        ]
        gradients = torch.autograd.grad(outputs, leaves, seeds, materialize_grads=True)
    return results, list(gradients)


def assert_same_as_eager(fn, *args, compiled=None):
    """Results, gradients and writes to the inputs."""
    found = []
    for function in (compiled or Interpreted(fn), fn):
        leaves = copy_inputs(args)
        inputs = tree_map_only(torch.Tensor, lambda t: t.clone() if t.requires_grad else t, leaves)
        tensors = [t for t in tree_leaves(inputs) if torch.is_tensor(t)]
        found.append(with_gradients((function(*inputs), tensors), leaves))
    torch.testing.assert_close(*found, equal_nan=True)
