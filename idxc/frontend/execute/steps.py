"""Writes the Python that runs a carved recording. Autograd sees each step, to any order."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from idxc import torch_private as private
from idxc.frontend.execute.attention import FUSED_ATTENTION, attend
from idxc.frontend.execute.code import Code, Known
from idxc.frontend.partition.carve import Carved
from idxc.frontend.partition.regions import Region
from idxc.frontend.partition.roles import aten, storage_owner, value_of
from idxc.frontend.record.effects import Output, parts_of, rebuilder
from idxc.frontend.record.recorder import constant
from idxc.frontend.strides import inverse
from idxc.jit.overwrite import InPlaceModule
from idxc.jit.sparse_module import SparseModule
from idxc.runtime.arguments import overlap
from idxc.torch_private import is_traced, is_transformed

Names = dict[Node, str]
CallOf = Callable[[Region], Callable[..., Any]]


# An input may have other strides than were recorded, and the pure `copy` lacks some derivatives.
_SPELLINGS: dict[Any, Callable[..., Any]] = {
    aten.view.default: torch.reshape,
    aten._reshape_alias.default: lambda tensor, shape, strides: tensor.reshape(shape),
    aten._unsafe_view.default: lambda tensor, shape: aten._unsafe_view(tensor.contiguous(), shape),
    aten.copy.default: Tensor.copy_,
    FUSED_ATTENTION: attend,
}


def _scalar(number: Any, device: torch.device) -> Tensor:
    if type(number) is torch.SymFloat:  # in any other op, Inductor would fix its value
        return torch.ones((), dtype=torch.float64, device=device).mul(number)
    dtype = torch.float64 if isinstance(number, float) else torch.int64
    return torch.full((), number, dtype=dtype, device=device)


def _filled_with(scalar: Tensor, device: torch.device) -> Tensor:
    """A CPU's scalar, on a GPU. A kernel gets it by value, where a copy would wait for the GPU."""
    if is_traced() or is_transformed():  # Inductor would make a fill into a copy
        return torch.ones((), dtype=scalar.dtype, device=device).mul(scalar)
    return torch.empty((), dtype=scalar.dtype, device=device).fill_(scalar)


def _permuted(source: str, order: Sequence[int]) -> str:
    return source if list(order) == sorted(order) else f"{source}.permute{tuple(order)}"


def write_op(code: Code, node: Node, names: Names) -> None:
    def known(item: Any) -> str | None:
        if not isinstance(item, Node):
            return None
        if item not in names:  # a draw's operand, which is blank
            write_op(code, item, names)
        return names[item]

    if node.target is constant:
        source = code.call(aten.lift_fresh_copy.default, [node.meta["real"]], {}, known)
    else:
        source = code.call(_SPELLINGS.get(node.target, node.target), node.args, node.kwargs, known)
    names[node] = code.assign(source)
    code.bind(value_of(node), names[node])
    if isinstance(pieces := value_of(node), list | tuple):
        for number, piece in enumerate(pieces):
            code.bind(piece, f"{names[node]}[{number}]")


def _write_region(code: Code, region: Region, names: Names, call: Callable[..., Any]) -> None:
    imported, device = region.imported, code.hold(region.device)

    def operand(position: int, node: Node) -> str:
        """Autograd would run on into an input that has no gradient here, and hand it None."""
        name = names[node]
        if position in region.module.inputs or not value_of(node).is_floating_point():
            return name
        return f"({name}.detach() if {name}.requires_grad else {name})"

    arguments = [
        _permuted(operand(position, node), order)
        if value_of(node).device == region.device
        else f"{code.hold(_filled_with)}({operand(position, node)}, {device})"
        for position, (node, order) in enumerate(imported.tensors.items())
    ]
    arguments += [f"{code.hold(_scalar)}({code.expression(n)}, {device})" for n in imported.numbers]
    arguments += map(code.expression, imported.sizes)
    results = code.assign(f"{code.hold(call)}({', '.join(arguments)})")
    for number, (node, order) in enumerate(imported.results.items()):
        names[node] = code.assign(_permuted(f"{results}[{number}]", inverse(order)))
        code.bind(value_of(node), names[node])
    code.lines.append(f"del {results}")


def operands_of(step: Node | Region) -> list[Node]:
    return list(step.imported.tensors) if isinstance(step, Region) else step.all_input_nodes


def without_autocast(code: Code, is_on: bool) -> AbstractContextManager[None]:
    """A recording holds autocast's casts already."""
    return code.block(f"with {code.hold(private.without_autocast)}():") if is_on else nullcontext()


def write_draws(code: Code, carved: Carved, inputs: Names) -> Names:
    names = dict(inputs)
    for node in carved.draws:
        write_op(code, node, names)
    return names


def write_steps(code: Code, carved: Carved, names: Names, call_of: CallOf) -> None:
    """`names` has the inputs and the draws, and gains the results."""
    kept = {*names, *carved.recording.results}
    last_use = {node: step for step in carved.steps for node in operands_of(step)}
    for step in carved.steps:
        if isinstance(step, Region):
            _write_region(code, step, names, call_of(step))
        else:
            write_op(code, step, names)
        dead = [names[n] for n in operands_of(step) if last_use[n] is step and n not in kept]
        code.lines += [f"del {', '.join(dead)}"] if dead else []


def call_of(region: Region) -> Callable[..., Any]:
    return region.module.call


def write_eager_steps(
    code: Code, carved: Carved, names: Names, later: Iterable[Node] = (), call_of: CallOf = call_of
) -> None:
    """The backward pass must not see writes to the inputs: the recording's own, or `later` ones."""
    writes = carved.recording.writes
    changed = {*later, *(write.target for write in writes)} - carved.changed_by_steps
    saved = _saved_inputs(carved, changed)
    for node in changed:
        copy = f"{names[node]}.clone()"
        if node not in saved:  # an outer level of `torch.func` may save it
            copy += f" if {code.hold(is_transformed)}() else {names[node]}"
        names[node] = code.assign(copy)
    places = {w.result: w.target for w in writes if w.has_history and w.target not in saved}
    if places and len(carved.steps) == len(carved.regions) == 1:
        write_steps(code, carved, names, lambda region: _overwriting(region, places))
    else:
        write_steps(code, carved, names, call_of)


def _overwriting(region: Region, places: Mapping[Node, Node]) -> Callable[..., Any]:
    arguments, results = (
        {node: k for k, (node, order) in enumerate(edge.items()) if list(order) == sorted(order)}
        for edge in (region.imported.tensors, region.imported.results)
    )
    pairs = {results[r]: arguments[t] for r, t in places.items() if r in results and t in arguments}
    tracked = {arguments.get(t) for t in places.values() if value_of(t).requires_grad}
    if not pairs or region.module.is_separate or not tracked.issubset(region.module.inputs):
        return region.module.call
    if isinstance(region.module, SparseModule):  # whose gradients would become dense
        return region.module.call
    return InPlaceModule(region.module, pairs).call


def _saved_inputs(carved: Carved, changed: Collection[Node]) -> set[Node]:
    """Those of `changed` that torch's steps may save. To a region they are volatile."""
    if not changed or not carved.recording.is_tracked:
        return set()
    read = (n for step in carved.steps if isinstance(step, Node) for n in step.all_input_nodes)
    return {storage_owner(node) for node in read}.intersection(changed)


def write_effects(code: Code, carved: Carved, inputs: Names, made: Names) -> Known:
    """Writes to the inputs. Returns what spells each fake that the function gave out, once."""
    for write in carved.recording.writes:
        target, result = inputs[write.target], made[write.result]
        unseen = "" if write.has_history else ".detach()"
        # A kernel that wrote in place returns the argument itself.
        code.lines.append(f"if {result} is not {target}: {target}{unseen}.copy_({result}{unseen})")
    names = made | inputs
    spelled: dict[int, str] = {}
    viewed: dict[tuple[str, int], str] = {}

    def view(output: Output) -> str:
        """A view of a view is made from that very tensor, so that its hooks see the gradient."""
        source = names[output.base]
        for step in output.views:
            if (key := (source, id(step))) not in viewed:
                op, arguments, piece = step
                rest = [code.build(argument, known) for argument in arguments]
                call = f"{code.hold(_SPELLINGS.get(op, op))}({', '.join([source, *rest])})"
                viewed[key] = code.assign(call if piece is None else f"{call}[{piece}]")
            source = viewed[key]
        return source

    def known(item: Any) -> str | None:
        if isinstance(item, Node):
            return names[item]
        if isinstance(item, Tensor) and id(item) not in spelled:
            if output := carved.recording.outputs.get(id(item)):
                spelled[id(item)] = view(output)
            else:
                layout = parts_of(item), item.shape, item.stride()
                spelled[id(item)] = code.assign(code.call(rebuilder(item), layout, {}, known))
        return spelled.get(id(item))

    return known


def aliasing_test(code: Code, carved: Carved, names: Names) -> str | None:
    """A recording takes its inputs to be separate, so a write to one would not show in another."""
    written = [write.target for write in carved.recording.writes]
    tensors = [*written, *(node for node in carved.recording.inputs if node not in written)]
    if not written or len(tensors) == 1:
        return None
    return f"{code.hold(share_memory)}({len(written)}, {', '.join(names[n] for n in tensors)})"


def share_memory(written: int, *tensors: Tensor) -> bool:
    if is_transformed():
        tensors = tuple(map(torch.func.debug_unwrap, tensors))
    storages = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return len(set(storages)) < len(storages) and any(
        storages[a] == storages[b] and overlap(tensors[a], tensors[b])
        for a in range(written)
        for b in range(a + 1, len(tensors))
    )
