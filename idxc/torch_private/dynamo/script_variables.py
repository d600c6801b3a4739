"""Lets Dynamo put a call of a TorchScript module in its graph. Any other use breaks the graph."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, reduce
from typing import Any

import torch

from idxc.torch_private.dynamo import names
from idxc.torch_private.dynamo.own_variables import is_time, read, variable_class
from idxc.torch_private.dynamo.variables import Method, break_graph

# Given a module, it gives what is traced in its place and the attributes that this takes, or None.
script_spellings: list[Callable[[Any], Any]] = []


def _leave(*_: Any, **__: Any) -> Any:
    break_graph("idxc takes a TorchScript module only where it is called")


def _call(script: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    if kwargs or not (spelling := script_spellings[0](script.held)):
        _leave()
    function, key, paths = spelling
    attributes = [
        read(tx, reduce(getattr, path, script.held), reduce(names.AttrSource, path, script.source))
        for path in (("_c", *own) for own in paths)  # Guards would look in its Python dicts.
    ]
    given = names.Variable.build(tx, key), names.TupleVariable(attributes), *args
    return names.FunctionVariable(function).call_function(tx, [*given], {})


@cache
def _module_class() -> Any:
    return variable_class(
        "ScriptModule", _leave, python_type=lambda self: type(self.held), call_function=_call
    )


def wrapping(original: Method) -> Method:
    def wrap(builder: Any, value: Any) -> Any:
        if not (issubclass(type(value), torch.jit.ScriptModule) and is_time()):
            return original(builder, value)
        names.install_guard(builder.source.make_guard(names.guard_identity))
        return _module_class()(value, source=builder.source)

    return wrap
