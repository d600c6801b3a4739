"""Keeps `requires_grad_()` and `autograd.grad` in Dynamo's graph, as a force field needs.

Dynamo breaks at both, for the sake of backends that differentiate its whole graph. idxc runs these
nodes as they are written, on tensors that have their real histories, so none of that applies.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from idxc import torch_private as private
from idxc.torch_private.dynamo import names
from idxc.torch_private.dynamo.own_variables import is_time
from idxc.torch_private.dynamo.variables import Method

# In the `meta` of a `requires_grad_` node: what the flag was before.
FORMER_FLAG = "idxc_former_flag"
_GRAD: Any = torch.autograd.grad
_SIGNATURE = inspect.signature(_GRAD)


def _fake_of(variable: Any) -> Any:
    return variable.as_proxy().node.meta["example_value"]


def _is_ours_to_trace(tx: Any) -> bool:
    """A higher-order op's body, and what is under a transform, have rules of their own."""
    is_outermost = tx.output.current_tracer is tx.output.root_tracer
    return is_outermost and is_time() and not torch.is_inference_mode_enabled()


def _set_flag(tx: Any, tensor: Any, flag: Any) -> bool:
    """Whether it could. Dynamo deals with the rest, errors included."""
    is_constant = flag is True or flag.is_python_constant()
    if not (is_constant and _is_ours_to_trace(tx) and tensor.is_tensor()):
        return False
    fake, wanted = _fake_of(tensor), flag is True or flag.as_python_constant()
    is_plain = type(fake) is private.FakeTensor and fake.is_floating_point()
    if not (is_plain and fake.is_leaf and isinstance(wanted, bool)):
        return False
    if fake.requires_grad != wanted:
        call = tx.output.create_proxy(
            "call_method", "requires_grad_", (tensor.as_proxy(), wanted), {}
        )
        call.node.meta[FORMER_FLAG] = fake.requires_grad
        tensor.requires_grad = fake.requires_grad_(wanted).requires_grad
    return True


def setting_flags(original: Method) -> Method:
    def requires_grad_(tensor: Any, tx: Any, requires_grad: Any = True) -> Any:
        is_set = _set_flag(tx, tensor, requires_grad)
        return tensor if is_set else original(tensor, tx, requires_grad)

    return requires_grad_


def storing_flags(original: Method) -> Method:
    """The same, for `tensor.requires_grad = flag`."""

    def step(tx: Any) -> Any:
        place = tx.instruction_pointer
        own = None if place is None else tx.instructions[place]
        is_store = own and (own.opname, own.argval) == ("STORE_ATTR", "requires_grad")
        if is_store and _set_flag(tx, tx.stack[-1].realize(), tx.stack[-2]):
            del tx.stack[-2:]
            tx.instruction_pointer = place + 1
            return True
        return original(tx)

    return step


def grad(outputs: Any, inputs: Sequence[Tensor], *options: Any) -> tuple[Tensor, ...]:
    """A node's target. Each gradient has the strides that the trace gave it."""
    found = _GRAD(outputs, inputs, *options, materialize_grads=options[-1])
    return tuple(each.contiguous() for each in found)


def _between(outputs: Sequence[Tensor], source: Tensor) -> list[Any]:
    """Autograd's nodes on the ways from these fakes back to that one."""
    end = torch.autograd.graph.get_gradient_edge(source).node
    users: dict[Any, list[Any]] = {output.grad_fn: [] for output in outputs if output.grad_fn}
    pending = [node for node in users if node is not end]
    while pending:
        for earlier, _ in (node := pending.pop()).next_functions:
            pending += [earlier] * (earlier not in users and earlier not in (None, end))
            users.setdefault(earlier, []).append(node)
    found, pending = dict[Any, None](), [*users.get(end, ())]
    while pending:
        if (node := pending.pop()) not in found:
            found[node] = None
            pending += users[node]
    return [*found]


def _is_foreseen(outputs: Sequence[Tensor], source: Tensor, given: dict[str, Any]) -> bool:
    """Whether the gradient is sure to be dense, to exist, and to have any history asked for."""
    if not (source.requires_grad and (nodes := _between(outputs, source))):
        return False
    if any(private.has_sparse_backward(node) for node in nodes):
        return False
    if given["allow_unused"] and any(isinstance(node, BackwardCFunction) for node in nodes):
        return False
    saved = (t for node in nodes for t in private.tree_leaves(private.saved_by(node)))
    return not given["create_graph"] or any(getattr(t, "requires_grad", False) for t in saved)


def _trace_grad(tx: Any, args: Any, kwargs: Any) -> Any:
    """None, where Dynamo should break the graph."""

    def tensors_in(variable: Any) -> list[Any] | None:
        is_many = variable.python_type() in (list, tuple)
        items = [item.realize() for item in (variable.items if is_many else [variable])]
        return items if all(item.is_tensor() for item in items) else None

    bound = _SIGNATURE.bind(
        *(a.realize() for a in args), **{k: v.realize() for k, v in kwargs.items()}
    )
    given = dict(bound.arguments)
    outputs, inputs = tensors_in(given.pop("outputs")), tensors_in(given.pop("inputs"))
    seeds = given.pop("grad_outputs", None)
    if not (outputs and inputs and all(v.is_python_constant() for v in given.values())):
        return None
    options = {name: parameter.default for name, parameter in _SIGNATURE.parameters.items()}
    options |= {name: variable.as_python_constant() for name, variable in given.items()}
    if options["is_grads_batched"] or options["materialize_grads"] or not options["only_inputs"]:
        return None
    fakes = [*map(_fake_of, outputs)]
    if not all(_is_foreseen(fakes, _fake_of(source), options) for source in inputs):
        return None
    proxies = [[variable.as_proxy() for variable in own] for own in (outputs, inputs)]
    rest = options["retain_graph"], options["create_graph"], True, bool(options["allow_unused"])
    call = tx.output.create_proxy(
        "call_function", grad, (*proxies, seeds and seeds.as_proxy(), *rest), {}
    )
    with tx.fake_mode, torch.enable_grad():
        examples = tuple(_example(_fake_of(source), options["create_graph"]) for source in inputs)
    return names.wrap_proxy(tx, call, example_value=examples)


def _example(source: Tensor, has_history: bool) -> Tensor:
    """Its history leads nowhere, so a gradient of this gradient is never foreseen."""
    made = torch.empty(source.shape, dtype=source.dtype, device=source.device)
    return made.requires_grad_(has_history).clone()


def tracing_gradients(original: Callable[[], dict[Any, Any]]) -> Any:
    def handle(function: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        traced = _trace_grad(tx, args, kwargs) if _is_ours_to_trace(tx) else None
        return traced or original()[_GRAD](function, tx, *args, **kwargs)

    handlers = original() | {_GRAD: handle}
    return staticmethod(lambda: handlers)


def probe() -> bool:
    has_steps = {"instruction_pointer", "instructions"} <= set(names.step.__code__.co_names)
    options = [*_SIGNATURE.parameters][2:7]
    is_as_known = options == [
        "grad_outputs",
        "retain_graph",
        "create_graph",
        "only_inputs",
        "allow_unused",
    ]
    return has_steps and is_as_known and _GRAD in names.handlers()
