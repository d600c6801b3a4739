"""Variables of idxc's own, for values that Dynamo would refuse."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any

from idxc.torch_private import is_transformed
from idxc.torch_private.dynamo import names
from idxc.torch_private.dynamo.traces import is_second_try

# Dynamo's methods for bookkeeping. Any other stands for an operation, and breaks the graph.
_BOOKKEEPING = """
    __init__ __new__ __init_subclass__ __repr__ clone visit build debug_repr make_guard realize
    unwrap is_realized is_mutable is_immutable is_strict_mode is_tensor is_symnode_like is_proxy
    is_python_constant is_constant_match is_constant_none as_python_constant maybe_fx_node
    python_type_name python_qualified_name set_name_hint set_source_location reconstruct
    get_handler_type_for_dispatch lookup_tp_getset_member _lookup_tp_table _add_call_once_guard
"""


def is_time() -> bool:
    return not (is_second_try.get() or is_transformed())


def read(tx: Any, value: Any, origin: Any) -> Any:
    return names.VariableBuilder(tx, origin)(value)


def variable_class(name: str, leave: Callable[..., Any], **members: Any) -> Any:
    """Its variables are `held` values, and call `leave` for all but these members."""
    base = names.Variable

    def initialise(variable: Any, held: Any, **others: Any) -> None:
        base.__init__(variable, **others)
        variable.held = held

    known = (n for n, v in vars(base).items() if isinstance(v, FunctionType))
    refused = {n: leave for n in known if n not in _BOOKKEEPING.split()}
    members |= {"__init__": initialise, "_nonvar_fields": {"held", *base._nonvar_fields}}
    return type(name, (base,), refused | members)
