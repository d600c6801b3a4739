"""Turns a whole model into a module that stands alone."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Interpreter, Node
from torch.nn.attention import SDPBackend, sdpa_kernel
from xdsl.dialects.builtin import ModuleOp

from idxc.autodiff.links import set_positions
from idxc.dialects.locations import set_name
from idxc.dialects.volatile import set_exposed, set_volatile
from idxc.errors import ArgumentError, UnsupportedError
from idxc.frontend.importer.graph import describe
from idxc.frontend.importer.hints import note_sizes
from idxc.frontend.importer.requirements import (
    exclude_sizes,
    once_tested,
    require_guards,
    require_of_data,
)
from idxc.frontend.importer.whole import WholeImporter
from idxc.frontend.locations import user_name
from idxc.frontend.record.assumptions import Assumptions
from idxc.frontend.record.builtins import Scope, can_replace_int, symbolic_int
from idxc.frontend.record.effects import eager_holds, is_random
from idxc.frontend.record.recorder import MAX_CONSTANT_RUNS, Recorder, new_leaf
from idxc.frontend.record.small_sizes import SmallSizes
from idxc.frontend.record.standins import Policy, StandIns, row_policy
from idxc.frontend.record.trace import modules_behind, record, with_static_fallback
from idxc.frontend.rules.constants import emit_runs, runs_of
from idxc.torch_private import compile_lock, tree_leaves, tree_leaves_with_path, tree_map_only


@dataclass(frozen=True)
class Exported:
    """A module, and the value of each argument of its function.

    The arguments are the inputs, the parameters, the buffers, then any other large tensors that
    the model holds. The results are the model's, then the new value of each argument it writes to.
    """

    module: ModuleOp
    arguments: tuple[torch.Tensor, ...]


def import_fx(model: Any, example_inputs: Any = None) -> ModuleOp:
    """A module whose function takes the model's inputs, then its parameters and buffers.

    `model` is an `nn.Module`, a `GraphModule`, an `ExportedProgram` or a function. Row counts are
    dynamic where the model allows it. `str(module)` is valid input to `idxc compile`.
    """
    return export(model, example_inputs).module


def export(model: Any, example_inputs: Any = None) -> Exported:
    kwargs: Mapping[str, Any] = {}
    if isinstance(model, ExportedProgram):
        if example_inputs is None and model.example_inputs is not None:
            example_inputs, kwargs = model.example_inputs
        state = [
            model.state_dict.get(name, model.constants.get(name)) for name in _state_names(model)
        ]
        model = model.module()
    else:
        state = (
            [*model.parameters(), *model.buffers()] if isinstance(model, torch.nn.Module) else []
        )
    if not callable(model):
        raise ArgumentError(f"expected a model or a function, but got {type(model).__name__}")
    if example_inputs is None:
        raise ArgumentError("example inputs are needed, to give the model's shapes and dtypes")
    if isinstance(example_inputs, dict):
        example_inputs, kwargs = (), example_inputs
    args = tuple(example_inputs) if isinstance(example_inputs, list | tuple) else (example_inputs,)
    once = partial(_export, model, args, dict(kwargs), list({id(t): t for t in state}.values()))

    def attempt(policy: Policy) -> Exported:
        """If `int(tensor)` has fixed a size, it is traced again with one that does not."""
        exported, counting = once(policy)
        if scopes := [*filter(can_replace_int, {id(scope): scope for scope in counting}.values())]:
            with suppress(Exception), symbolic_int(scopes):
                return once(policy)[0]
        return exported

    with compile_lock, sdpa_kernel(SDPBackend.MATH), torch.enable_grad():
        return with_static_fallback(attempt, row_policy([]), logging.getLogger("idxc").warning)


def _state_names(program: ExportedProgram) -> list[str]:
    return [*program.graph_signature.parameters, *program.graph_signature.buffers]


class _LocatingInterpreter(Interpreter):
    """Runs a graph so that each op keeps the source line that the graph has for it."""

    def __init__(self, module: GraphModule, recorder: Recorder) -> None:
        super().__init__(module)
        self.recorder, self.extra_traceback = recorder, False

    def run_node(self, n: Node) -> Any:
        self.recorder.fixed_trace = n.meta.get("stack_trace")
        return super().run_node(n)


def _runner(model: Any, recorder: Recorder) -> Callable[..., Any]:
    if not isinstance(model, GraphModule):
        return model  # type: ignore[no-any-return]

    def run(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            return model(*args, **kwargs)
        return _LocatingInterpreter(model, recorder).run(*args)

    return run


def _export(
    model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], state: Sequence[Any], policy: Policy
) -> tuple[Exported, list[Scope]]:
    stand_ins = StandIns(policy, MAX_CONSTANT_RUNS)
    recorder, assumed = stand_ins.recorder, Assumptions(stand_ins)
    recorder.stands_alone = True

    declare = partial(stand_ins.add, key="", is_argument=True)
    fake_args, fake_kwargs = tree_map_only(torch.Tensor, declare, (args, kwargs))
    input_count = len(stand_ins.all)
    for tensor in state:
        declare(tensor, is_argument=False)
    declared = len(stand_ins.all)

    outputs: list[Node] = []
    small_sizes = SmallSizes(recorder.graph, stand_ins.shape_env)

    def call() -> list[torch.Tensor]:
        with small_sizes.watching(), assumed.answering():
            results = tree_leaves(_runner(model, recorder)(*fake_args, **fake_kwargs))
        fakes = [stand_ins.fake_of(result) for result in results if torch.is_tensor(result)]
        outputs.extend(map(recorder.node_of, fakes))
        return fakes

    modules = [module for root in modules_behind(model) for module in root.modules()]
    fakes, _ = record(stand_ins, call, model, modules)
    outputs += [value.node for value in recorder.inputs.values() if value.is_written]
    if not outputs:
        raise ArgumentError("the model returns no tensor")
    for node in filter(is_random, recorder.graph.nodes):
        hint = "it draws random numbers (for dropout, call model.eval() first)"
        raise UnsupportedError(f"cannot import {describe(node)}: {hint}")

    holds, changeable = eager_holds(recorder, fakes)
    importer, arguments, volatile = WholeImporter(), list[Any](), list[int]()
    for number, stand_in in enumerate(stand_ins.all):
        fake = stand_in.fake
        is_written = recorder.inputs[stand_in.node].is_written
        is_constant = number >= declared and not (is_written or fake.requires_grad)
        runs = runs_of(stand_in.real, MAX_CONSTANT_RUNS) if is_constant else None
        if runs is None:
            importer.add_argument(stand_in.node)
            volatile += [len(arguments)] * (stand_in.node in changeable)
            arguments.append(stand_in.real)
        else:
            importer.values[stand_in.node] = importer.apply(emit_runs, [runs], [], fake, "")
    for node in recorder.graph.nodes:
        if node.target is new_leaf:
            importer.values[node] = importer.values[node.all_input_nodes[0]]
        elif node.op == "call_function":
            importer.emit(node)
    tested = once_tested(importer, assumed.facts, [*map(importer.result, outputs)])
    results = [result.dense() for result in tested]
    note_sizes(stand_ins.shape_env, assumed.values_of(importer.symbols.names))
    require_guards(importer, stand_ins.shape_env)
    require_of_data(importer, recorder.graph)
    exclude_sizes(importer, small_sizes.excluded())
    function, sizes = importer.finish("main", results)
    if sizes:
        raise UnsupportedError(f"no input has the size {importer.size_named(sizes[0])}")
    paths = (
        p for p, v in tree_leaves_with_path(dict(args=args, kwargs=kwargs)) if torch.is_tensor(v)
    )
    if (
        len(names := [user_name("".join(map(str, p)).lstrip("['"), model) for p in paths])
        == input_count
    ):
        for argument, name in zip(function.args, names, strict=False):
            set_name(argument, name)
    if any(fake.requires_grad for fake in fakes):  # or eager has no backward pass to follow
        kept = [k for k, fake in enumerate(fakes) if holds.result(fake, outputs[k])]
        set_exposed(set_volatile(function, volatile, sorted({*range(len(outputs))} - {*kept})))
    if weights := range(input_count, len(arguments)):
        set_positions(function, "weights", weights)
    return Exported(ModuleOp([function]), tuple(arguments)), assumed.counting
