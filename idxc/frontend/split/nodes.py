"""What the nodes of Dynamo's graph do, as far as their names and example values show it."""

from __future__ import annotations

import operator
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.nn.attention import SDPBackend, sdpa_kernel

from idxc.frontend.record.effects import is_plain, parts_of, plain_tensors
from idxc.frontend.rules.symbols import SYMBOLIC
from idxc.torch_private import STATEFUL_MODULES, HigherOrderOperator, tree_leaves
from idxc.torch_private.dynamo import FORMER_FLAG

SIZE_DEPENDS = "the size of its result depends on data, as with a boolean mask"
_AUTOGRAD_NAMES = {"_make_dual", "_unpack_dual", "requires_grad_", "detach_", "_set_data", "grad"}
LEFT = "idxc_left"  # in the `meta` of a node that must run as it is written: the reason
BINDINGS = "unbacked_bindings"  # there too: the sizes from data that the node is the first to know
CHECKPOINT = "tag_activation_checkpoint"
_QUERIES = {"_are_functorch_transforms_active", "_log_api_usage_once"}
_OBSERVERS = {"register_hook", "retain_grad", "grad", "_autograd_grad"}
_CANNOT_FAIL = """
    add sub mul truediv neg pow matmul getattr getitem sum mean square diagonal view reshape
"""
_SWITCHES = """
    _set_grad_enabled _set_fwd_grad_enabled set_inplace_requires_grad_allowed
    _enter_autocast _exit_autocast _enter_inference_mode _exit_inference_mode
    _enter_dual_level _exit_dual_level enter_dual_level exit_dual_level
    _saved_tensors_hooks_disable _saved_tensors_hooks_enable _set_deterministic_algorithms
    _sdpa_kernel _backend_from_string _exchange_device _maybe_exchange_device
"""


def example_of(node: Node) -> Any:
    return node.meta.get("example_value")


def name_of(node: Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def bound_by(node: Node) -> dict[Any, tuple[Any, ...]]:
    """Each such size's symbol, with the path that leads to it in the node's value."""
    return node.meta.get(BINDINGS) or {}


def is_switch(node: Node) -> bool:
    """Whether it enters or leaves a `with` block."""
    name = name_of(node)
    return node.op == "call_function" and (name in _SWITCHES.split() or name.endswith("_nesting"))


def is_given(node: Node) -> bool:
    """Whether it can run first. Dynamo passes a changing float as a tensor, and reads it late."""
    is_read = name_of(node) == "item" and node.all_input_nodes[0].op == "placeholder"
    is_float = is_read and not bound_by(node)
    return node.op in ("placeholder", "get_attr") or is_float or name_of(node) in _QUERIES


def reason_to_leave(node: Node) -> str | None:
    """Why a node cannot be recorded, where that shows without trying."""
    if LEFT in node.meta:
        return str(node.meta[LEFT])
    if isinstance(node.target, HigherOrderOperator):
        return f"it is in the body of the higher-order op {name_of(node)}"
    if node.op == "call_module":
        return "it is in a module that Dynamo did not trace"
    if bound_by(node):
        return SIZE_DEPENDS
    for tensor in tree_leaves([example_of(n) for n in (node, *node.all_input_nodes)]):
        if isinstance(tensor, Tensor) and not is_plain(tensor) and not parts_of(tensor):
            return f"it works on a {type(tensor).__name__} with layout {tensor.layout}"
    return None


def is_tensor_op(node: Node) -> bool:
    """As against one that changes a mode, or works on autograd's graph."""
    home = getattr(node.target, "__module__", None) or ""
    is_autograds = home.startswith(STATEFUL_MODULES) or name_of(node) in _AUTOGRAD_NAMES
    has_value = any(isinstance(v, (Tensor, *SYMBOLIC)) for v in tree_leaves(example_of(node)))
    return not is_autograds and (has_value or name_of(node) in ("setitem", "size"))


def _names_in_place(name: str) -> bool:
    return name.partition(".")[0].endswith("_") and not name.endswith("__")


def changes_shape(node: Node) -> bool:
    name = name_of(node).partition(".")[0]
    op = getattr(torch.ops.aten, name, None) if _names_in_place(name) else None
    overloads = [getattr(op, overload) for overload in op.overloads()] if op else []
    return any(torch.Tag.inplace_view in overload.tags for overload in overloads)


def observed(nodes: list[Node]) -> set[int]:
    """Where a stretch must end, since autograd may be asked about a value that it goes on to use.

    A hook on that tensor, or a gradient with respect to it, has to see those uses.
    """
    last: dict[int, int] = {}  # for each tensor, the last node that makes or changes it
    handed_over, used = set[int](), dict[int, int]()
    for position, node in enumerate(nodes):
        if any(getattr(v, "requires_grad", False) for v in tree_leaves(example_of(node))):
            used.update({id(example_of(operand)): position for operand in node.all_input_nodes})
        if is_tensor_op(node) and not isinstance(node.target, HigherOrderOperator):
            last.update({id(example_of(n)): position for n in (node, *written_by(node))})
        is_read = any(u.op == "output" or name_of(u) in _OBSERVERS for u in node.users)
        if is_read and getattr(example_of(node), "requires_grad", False):
            handed_over.add(id(example_of(node)))
        inputs = (example_of(n) for n in written_by(node) if n.op == "placeholder")
        handed_over.update(id(v) for v in inputs if getattr(v, "requires_grad", False))
    return {last[key] for key in handed_over & last.keys() if used.get(key, 0) > last[key]}


def written_by(node: Node) -> list[Node]:
    """What a node may write to, going by how torch names such ops."""
    name = name_of(node)
    if FORMER_FLAG in node.meta:
        return []
    is_operator = getattr(node.target, "__module__", "") == "_operator"
    is_in_place = _names_in_place(name) or (is_operator and name.startswith(("i", "set")))
    if is_in_place or "out" in node.kwargs:
        targets = tree_leaves([node.args[:1], node.kwargs.get("out")])
        return [target for target in targets if isinstance(target, Node)]
    return []


def storages_of(nodes: list[Node]) -> set[int]:
    tensors = plain_tensors([example_of(node) for node in nodes])
    return {id(torch.func.debug_unwrap(t).untyped_storage()) for t in tensors if is_plain(t)}


def follow_callers_grad_mode(backward: GraphModule) -> None:
    """Dynamo puts a custom backward under `no_grad`, which would lose its second derivative."""
    switches = [node for node in backward.graph.nodes if name_of(node) == "_set_grad_enabled"]
    if switches and switches[0].args == (False,):
        for node in (switches[0], switches[-1]):
            backward.graph.erase_node(node)
        backward.recompile()


def flagged_in(graph: Graph) -> dict[int, tuple[Tensor, bool]]:
    """By `id`, the fakes whose `requires_grad` the graph sets, each with what that first was."""
    setters = graph.find_nodes(op="call_method", target="requires_grad_")
    own = [(example_of(n.args[0]), n.meta[FORMER_FLAG]) for n in setters if FORMER_FLAG in n.meta]
    return {id(fake): (fake, flag) for fake, flag in reversed(own)}


def follow_state(node: Node, contexts: ExitStack) -> None:
    """Enters, for the stretches that follow, the modes that decide which ATen ops are run."""
    name = name_of(node)
    if FORMER_FLAG in node.meta:
        example_of(node.all_input_nodes[0]).requires_grad_(node.args[1])
    elif name == "_set_grad_enabled":
        contexts.enter_context(torch.set_grad_enabled(bool(node.args[0])))
    elif name == "_enter_autocast":
        kind = str(node.args[0])
        before = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        node.meta["idxc_state"] = torch.autocast(kind, *before, cache_enabled=False)
        contexts.enter_context(torch.autocast(*node.args[:3], cache_enabled=False))  # type: ignore[arg-type, misc]
    elif name == "_exit_autocast":
        contexts.enter_context(node.all_input_nodes[0].meta["idxc_state"])
    elif name == "_sdpa_kernel":
        backends = [getattr(SDPBackend, str(n.args[0])) for n in node.all_input_nodes]
        contexts.enter_context(sdpa_kernel(backends))


def run_node(node: Node, args: Any, kwargs: Any) -> Any:
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


def calling(function: Callable[..., Any], arguments: int, results: int = 0) -> GraphModule:
    """For those parts of torch that take only a graph. With `results`, it returns each apart."""
    graph = Graph()
    given = tuple(graph.placeholder(f"a{number}") for number in range(arguments))
    call = graph.call_function(lambda *values: function(*values), given)
    pieces = [graph.call_function(operator.getitem, (call, k)) for k in range(results)]
    graph.output(tuple(pieces) or call)
    return GraphModule({}, graph)


def drop_unused_arithmetic(graph: Graph) -> None:
    """Such as a loop's last update. Its operands would have to be results of earlier stretches."""
    for node in reversed(graph.nodes):
        if node.users or node.op not in ("call_function", "call_method") or written_by(node):
            continue
        tensors = plain_tensors([example_of(n) for n in (node, *node.all_input_nodes)])
        is_float = tensors and all(is_plain(t) and t.is_floating_point() for t in tensors)
        is_torchs = node.op == "call_method" or node.target in (getattr, *vars(operator).values())
        if is_float and is_torchs and name_of(node) in _CANNOT_FAIL.split() and not bound_by(node):
            graph.erase_node(node)
