"""Lets Dynamo trace a sparse tensor, which it otherwise refuses."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import cache
from types import BuiltinMethodType, FunctionType
from typing import Any, NoReturn

import torch

from idxc.torch_private import is_transformed
from idxc.torch_private.dynamo import is_ours, is_second_try

# For a function, or a method's name: what is traced instead when it is given a sparse tensor. That
# returns None to break the graph.
sparse_spellings: dict[Any, Callable[..., Any]] = {}
# What a traced function may read of a sparse tensor.
_SPARSE_FIELDS = "layout dtype device ndim requires_grad is_cpu is_cuda is_sparse is_sparse_csr"
_SPARSE_FACTS = "dim dense_dim sparse_dim is_coalesced is_floating_point _nnz"
_SPARSE_ARRAYS = "values _values indices _indices crow_indices col_indices ccol_indices row_indices"
_BLIND_BUILTINS = (isinstance, type, getattr, operator.is_, operator.is_not)
# Dynamo's methods for bookkeeping. Any other stands for an operation, and breaks the graph.
_BOOKKEEPING = """
    __init__ __new__ __init_subclass__ __repr__ clone visit build debug_repr make_guard realize
    unwrap is_realized is_mutable is_immutable is_strict_mode is_tensor is_symnode_like is_proxy
    is_python_constant is_constant_match is_constant_none as_python_constant maybe_fx_node
    python_type_name python_qualified_name set_name_hint set_source_location reconstruct
    get_handler_type_for_dispatch lookup_tp_getset_member _lookup_tp_table _add_call_once_guard
"""


@cache
def read_sparse_tensors() -> None:
    """From now on, idxc's graphs may read a sparse tensor's sizes and arrays, and pass it around.

    Any use of it that is not in `sparse_spellings` breaks the graph.
    """
    from torch._dynamo import exc, guards, source, variables
    from torch._dynamo.variables.base import VariableTracker
    from torch._dynamo.variables.builder import VariableBuilder

    def leave(*_: Any, **__: Any) -> NoReturn:
        reason = "idxc takes a sparse tensor only in a product with a dense one"
        exc.unimplemented(gb_type=reason, context="", explanation=reason, hints=[])

    def trace(tx: Any, function: Any, args: Any, kwargs: Any) -> Any:
        result = variables.UserFunctionVariable(function).call_function(tx, [*args], kwargs)
        return leave() if result.is_constant_none() else result

    def read(tx: Any, value: Any, origin: Any) -> Any:
        return VariableBuilder(tx, origin)(value)

    def call_method(sparse: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name in sparse_spellings:
            return trace(tx, sparse_spellings[name], [sparse, *args], kwargs)
        is_array = name in _SPARSE_ARRAYS.split()
        if args or kwargs or not (is_array or name in _SPARSE_FACTS.split()):
            leave()
        if is_array and attribute(sparse, tx, "requires_grad").as_python_constant():
            leave()
        value, origin = sparse.held, sparse.source
        try:
            for step in (name, "detach")[: 1 + is_array]:  # Dynamo cannot fake a view of it.
                value = getattr(value, step)()
                origin = source.CallFunctionNoArgsSource(source.AttrSource(origin, step))
        except RuntimeError:  # Its layout has no such array.
            leave()
        # Guards allow that only a tensor from this source is a new object each time it is read.
        return read(tx, value, source.NumpyTensorSource(origin) if is_array else origin)

    def attribute(sparse: Any, tx: Any, name: str) -> Any:
        origin = source.AttrSource(sparse.source, name)
        if name in _SPARSE_FIELDS.split():
            return read(tx, getattr(sparse.held, name), origin)
        if name == "shape":  # size by size, so that each may become symbolic
            rank = range(attribute(sparse, tx, "ndim").as_python_constant())
            sizes = [read(tx, sparse.held.shape[k], source.GetItemSource(origin, k)) for k in rank]
            return variables.lists.SizeVariable(sizes)
        if not callable(getattr(torch.Tensor, name, None)):
            leave()
        return method(lambda tx, *given: call_method(sparse, tx, name, *given), source=origin)

    def initialise(variable: Any, held: Any, **others: Any) -> None:
        VariableTracker.__init__(variable, **others)
        variable.held = held

    def kind(name: str, **members: Any) -> Any:
        known = (n for n, v in vars(VariableTracker).items() if isinstance(v, FunctionType))
        refused = {n: leave for n in known if n not in _BOOKKEEPING.split()}
        members |= {"__init__": initialise}
        members |= {"_nonvar_fields": {"held", *VariableTracker._nonvar_fields}}
        return type(name, (VariableTracker,), refused | members)

    method = kind(
        "SparseMethod",
        python_type=lambda _: BuiltinMethodType,
        call_function=lambda self, *given: self.held(*given),
    )
    sparse_tensor = kind(
        "SparseTensor",
        python_type=lambda self: type(self.held),
        call_method=call_method,
        var_getattr=attribute,
        tp_getattro_impl=attribute,  # its name from torch 2.14
    )

    def is_wanted(tx: Any, value: Any) -> bool:
        is_sparse = type(value) is torch.Tensor and "sparse" in str(value.layout)
        is_usual = is_sparse and not (is_second_try.get() or is_transformed())
        return is_usual and is_ours(tx.output.compiler_fn)

    def stands_for_sparse(tx: Any, variable: Any) -> bool:
        """It does not realise a lazy variable, which would add guards."""
        if type(variable := variable.unwrap()) is variables.LazyVariableTracker:
            return is_wanted(tx, variable.peek_value())
        return type(variable) is sparse_tensor

    def wrap_tensor(builder: Any, value: Any) -> Any:
        if not is_wanted(builder.tx, value):
            return wrap_dense(builder, value)
        guards.install_guard(builder.source.make_guard(guards.GuardBuilder.TYPE_MATCH))
        sparse = sparse_tensor(value, source=builder.source)
        attribute(sparse, builder.tx, "layout")  # for its guard
        return sparse

    def redirect(kind: Any, field: str) -> None:
        def call_function(called: Any, tx: Any, args: Any, kwargs: Any) -> Any:
            function = getattr(called, field)
            given = (*args, *kwargs.values())
            if not any(stands_for_sparse(tx, v) for v in given) or function in _BLIND_BUILTINS:
                return original(called, tx, args, kwargs)
            if function not in sparse_spellings or not args or not stands_for_sparse(tx, args[0]):
                leave()
            return trace(tx, sparse_spellings[function], args, kwargs)

        original, kind.call_function = kind.call_function, call_function

    wrap_dense, VariableBuilder.wrap_tensor = VariableBuilder.wrap_tensor, wrap_tensor  # type: ignore[assignment, method-assign]
    redirect(variables.BuiltinVariable, "fn")
    redirect(variables.TorchInGraphFunctionVariable, "value")
