"""Every patch that idxc makes to Dynamo.

The first two last, since torch has no hook for them, and pass other backends through. The others
act only while Dynamo traces for idxc. One that does not fit this torch is left out, with a warning.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from idxc.torch_private.dynamo import (
    any_size,
    autograd_calls,
    calls,
    failures,
    guesses,
    marks,
    names,
    rows,
    script_variables,
    traces,
    variables,
)
from idxc.torch_private.dynamo import sparse_variables as sparse
from idxc.torch_private.dynamo.frames import PARAMETERS, unmarked
from idxc.torch_private.dynamo.patch import Patch, adopt, in_force


def _takes(function: Any, parameters: str) -> bool:
    return set(parameters.split()) <= set(inspect.signature(function).parameters)


def _mentions(function: Callable[..., Any], words: str) -> bool:
    return set(words.split()) <= set(function.__code__.co_names)


def _guards_on_kinds() -> bool:
    guards = failures.guards_for({failures.kind_of({"a": 1})})
    return guards.check({"a": 2}) and not guards.check({"a": "text"})


def _sets_marks() -> bool:
    names.set_strategy((lambda: None).__code__, unmarked())
    outcome = names.Outcome()
    return bool(outcome.frame_exec_strategy.cur_action == names.Action.SKIP)


def patches(watch: calls.Decorator) -> dict[str, Patch]:
    return {
        "calls": Patch(
            "watch, for `strict`, what runs outside graphs",
            "Dynamo calls a backend only for graphs, and never says when a call begins or ends.",
            lambda: (
                _takes(names.decorate, "fn")
                and _mentions(names.Context.__init__, "callback enter_exit_hooks fullgraph")
            ),
            uses="Context",
            replaces={"decorate": partial(calls.decorating, watch)},
            is_lasting=True,
        ),
        "traces": Patch(
            "adapt Dynamo's traces, for masks, sparse tensors, torch.func and frames that fail",
            "A backend has no say until a trace is over. All the patches below start from here.",
            lambda: (
                _takes(names.trace, PARAMETERS) and _mentions(names.Converter.__call__, "_compile")
            ),
            uses="Converter",
            replaces={"trace": traces.tracing},
            is_lasting=True,
        ),
        "failures": Patch(
            "leave to torch a frame on which Dynamo fails",
            "Dynamo raises, or with `suppress_errors` hides the backend's own bugs as well.",
            _guards_on_kinds,
            uses="Guards GuardedCode Outcome Strategy Action original_codes"
            " Unsupported BackendFailed LimitHit RecompileError",
        ),
        "printing": Patch(
            "keep a trace that fails from turning autograd off",
            "Torch prints tensors for its errors, which fails for dual numbers. That leaves a"
            " guard to the garbage collector, and freeing it restores that moment's dispatch keys.",
            lambda: hasattr(names.keeping_dispatch_keys, "__enter__"),
            uses="keeping_dispatch_keys",
            replaces={"print_tensor": failures.printing_safely},
        ),
        "limits": Patch(
            "count its own compilations, apart from those for sizes of 0 and 1",
            "Dynamo allows a frame eight in all, which three small counts use up.",
            lambda: _takes(names.exceeds_limit, "cache_size compile_id"),
            uses="limit overall_limit exceeds_limit",
        ),
        "any size": Patch(
            "compile one graph for sizes of 0, 1 and more",
            "Dynamo compiles those apart. Torch's setting against that is global, and wrong at 0.",
            any_size.probe,
            uses="symbol_for make_symbol strides_of shape_config Max SIZE_SYMBOL",
        ),
        "rows": Patch(
            "take any count of rows from the first call on",
            "Dynamo fixes every size until it sees one change, and then traces it all again.",
            rows.probe,
            uses="note_sizes follows_sizes SizesSeen ANY_SIZE",
        ),
        "marks": Patch(
            "compile a function that another backend has given up on",
            "Dynamo then skips it for every backend.",
            lambda: _sets_marks() and isinstance(names.codes_seen.seen, list),
            uses="set_strategy Strategy Action Outcome Unsupported suppresses_errors codes_seen",
        ),
        "leftovers": Patch(
            "take back what `explain` leaves in Dynamo",
            "Dynamo can forget only everything, and would count those traces against the model.",
            lambda: _sets_marks() and names.DeletedGuards("").id_matched_objs == {},
            uses="set_strategy Strategy Action Outcome entries_of DeletedGuards backends_seen"
            " trace_counts sizes_seen SizesOfCode",
        ),
        "masks": Patch(
            "keep boolean masks inside a graph",
            "Dynamo breaks at a mask, and gives up on any loop around it. Its setting is global.",
            lambda: isinstance(names.captures_masks, bool),
            uses="captures_masks Unsupported",
        ),
        "guesses": Patch(
            "keep in one graph the sizes that are read from tensors, and branches on them",
            "Dynamo breaks there, or else asserts what it assumed, and raises where eager runs.",
            lambda: guesses.probe() and _sets_marks(),
            uses="evaluate run_fake step captures_numbers Translator set_strategy Strategy Action"
            " Outcome original_codes",
        ),
        "transforms": Patch(
            "compile a function that is called under torch.func",
            "Dynamo lets only its eager backend see a transform's tensors, and cannot fake one that"
            " is a view or has a history.",
            lambda: (
                _mentions(names.refuse_transforms, "peek_interpreter_stack")
                and _takes(names.make_fake, "t")
            ),
            replaces={
                "refuse_transforms": variables.allowing_transforms,
                "make_fake": variables.faking_any_wrapper,
            },
        ),
        "custom functions": Patch(
            "keep an autograd.Function's own derivatives under torch.func and forward mode",
            "Dynamo would inline its forward. Before torch 2.13 it would also lose one gradient of"
            " a tensor that is given twice.",
            lambda: _takes(names.apply_function, "tx args"),
            uses="install_guard GlobalStateSource guard_dual_level unimplemented",
            replaces={"apply_function": variables.keeping_custom_functions},
        ),
        "autograd": Patch(
            "keep `requires_grad_()` and `autograd.grad` in one graph with a model",
            "Dynamo breaks at them, or asks for a setting under which it breaks in most models.",
            autograd_calls.probe,
            uses="wrap_proxy",
            replaces={
                "set_flag": autograd_calls.setting_flags,
                "step": autograd_calls.storing_flags,
                "handlers": autograd_calls.tracing_gradients,
            },
        ),
        "checkpoints": Patch(
            "tell a checkpoint's arguments from the other tensors that it reads",
            "Dynamo passes them all alike, and torch treats only the arguments as inputs.",
            lambda: _takes(names.call_checkpoint, "tx args kwargs"),
            uses="unimplemented",
            replaces={"call_checkpoint": variables.noting_checkpoint_arguments},
        ),
        "unused lookups": Patch(
            "raise the error of an `x[i]` whose result is not used",
            "Dynamo removes it from the graph, as it does an unused item of a tuple.",
            lambda: _mentions(names.remove_node, "current_tracer"),
            replaces={"remove_node": variables.keeping_lookups},
        ),
        "attributes": Patch(
            "keep a write to an attribute that follows `register_hook`",
            "A traced hook replaces the table of side effects, and a `__dict__` holds the old one.",
            lambda: _mentions(names.view_attributes, "side_effects"),
            replaces={"view_attributes": variables.following_side_effects},
            since="2.13",
        ),
        "sparse": Patch(
            "compile products of sparse matrices, and TorchScript modules",
            "Dynamo breaks its graph at any sparse tensor, and at any such module.",
            sparse.probe,
            uses="Variable LazyVariable FunctionVariable SizeVariable VariableBuilder AttrSource"
            " TupleVariable CallSource ItemSource NumpySource install_guard guard_type"
            " guard_identity unimplemented",
            replaces={
                "call": sparse.making,
                "wrap_value": lambda wrap: script_variables.wrapping(sparse.wrapping(wrap)),
                "call_builtin": partial(sparse.redirecting, "fn"),
                "call_torch": partial(sparse.redirecting, "value"),
            },
        ),
    }


def install(watch: calls.Decorator) -> ExitStack:
    """`watch` wraps what is compiled under `strict`. Closing the result takes the patches back."""
    undo = adopt(patches(watch))
    if "marks" in in_force:
        marks.note_earlier_marks()
    return undo
