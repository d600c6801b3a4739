"""Small changes to how Dynamo reads a program. Each makes a replacement out of the original."""

from __future__ import annotations

from collections.abc import Callable
from operator import getitem
from typing import Any, NoReturn

import torch

from idxc import torch_private as private
from idxc.torch_private.dynamo import names

Method = Callable[..., Any]
# In the `meta` of a checkpoint's node: the fakes of the tensors that the program passed to it.
CHECKPOINT_ARGUMENTS = "idxc_checkpoint_arguments"


def break_graph(reason: str) -> NoReturn:
    raise names.unimplemented(gb_type=reason, context="", explanation=reason, hints=[])


def allowing_transforms(original: Method) -> Method:
    return lambda translator: None


def faking_any_wrapper(original: Method) -> Method:
    """A transform's tensor gets the fake of a blank one with its sizes."""

    def convert(converter: Any, real: Any, *args: Any, **kwargs: Any) -> Any:
        if not (isinstance(real, torch.Tensor) and private.is_wrapper(real)):
            return original(converter, real, *args, **kwargs)
        kind: dict[str, Any] = {"dtype": real.dtype, "device": real.device}
        blanks.append(torch.empty_strided(real.shape, real.stride(), **kind))
        fake = original(converter, blanks[-1], *args, **kwargs)
        if real.requires_grad and (real.is_leaf or 0 in real.stride()):
            fake.requires_grad = True
        elif real.requires_grad:
            history = fake.new_empty(())
            history.requires_grad = True
            with torch.enable_grad():
                fake.copy_(history)
        return fake

    blanks: list[torch.Tensor] = []
    return convert if private.has_transforms() else original


def keeping_custom_functions(original: Method) -> Method:
    def apply(function: Any, tx: Any, *arguments: Any) -> Any:
        names.install_guard(names.GlobalStateSource().make_guard(names.guard_dual_level))
        tensors = [id(value) for value in arguments[0] if value.is_tensor()]
        repeats = torch.__version__ < "2.13" and len(set(tensors)) < len(tensors)
        if private.is_transformed() or repeats:
            break_graph("a torch.autograd.Function has derivatives of its own")
        return original(function, tx, *arguments)

    return apply


def noting_checkpoint_arguments(original: Method) -> Method:
    def call(operator: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        result = original(operator, tx, args, kwargs)
        node = next(n for n in reversed(tx.output.graph.nodes) if n.target is operator.value)
        tensors = [value.as_proxy().node for value in args[1:] if value.is_tensor()]
        node.meta[CHECKPOINT_ARGUMENTS] = [tensor.meta["example_value"] for tensor in tensors]
        # Dynamo traces a reentrant one as any other, but all its results require a gradient.
        is_reentrant = "use_reentrant" in kwargs and kwargs["use_reentrant"].as_python_constant()
        if is_reentrant and any(fake.requires_grad for fake in node.meta[CHECKPOINT_ARGUMENTS]):
            made = private.tree_leaves(node.meta["example_value"])
            floats = (t for t in made if isinstance(t, torch.Tensor) and t.is_floating_point())
            if torch.is_grad_enabled() and not all(tensor.requires_grad for tensor in floats):
                break_graph("a reentrant checkpoint has a result that depends on no argument")
        return result

    return call


def keeping_lookups(original: Method) -> Method:
    def is_index(node: torch.fx.Node) -> bool:
        value = node.meta.get("example_value")
        is_array = isinstance(value, torch.Tensor) and value.dim() > 0
        return is_array and getattr(value, "dtype", None) in (torch.int32, torch.int64)

    def remove(output: Any, node: torch.fx.Node) -> None:
        if not (node.target is getitem and any(map(is_index, node.all_input_nodes[1:]))):
            original(output, node)

    return remove


class _CurrentTable:
    """Stands for whichever table of side effects a graph has now."""

    def __init__(self, table: Any) -> None:
        self.graph = table.output_graph_weakref

    def __getattr__(self, name: str) -> Any:
        return getattr(self.graph().side_effects, name)

    def __contains__(self, item: Any) -> bool:
        return item in self.graph().side_effects


def following_side_effects(original: Method) -> Method:
    def initialise(view: Any, *args: Any, **kwargs: Any) -> None:
        original(view, *args, **kwargs)
        view.side_effects = _CurrentTable(view.side_effects)

    return initialise
