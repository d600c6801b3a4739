"""Lets Dynamo trace a sparse tensor, which it otherwise refuses.

A graph may read its sizes and arrays, and pass it around. Any use of it that is not in
`sparse_spellings` breaks the graph.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from functools import cache
from types import BuiltinMethodType, FunctionType
from typing import Any, NoReturn

import torch

from idxc.torch_private import is_transformed
from idxc.torch_private.dynamo import names
from idxc.torch_private.dynamo.traces import is_second_try
from idxc.torch_private.dynamo.variables import Method, break_graph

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


def _leave(*_: Any, **__: Any) -> NoReturn:
    break_graph("idxc takes a sparse tensor only in a product with a dense one")


def _trace(tx: Any, function: Any, args: Any, kwargs: Any) -> Any:
    result = names.FunctionVariable(function).call_function(tx, [*args], kwargs)
    return _leave() if result.is_constant_none() else result


def _read(tx: Any, value: Any, origin: Any) -> Any:
    return names.VariableBuilder(tx, origin)(value)


def _call_method(sparse: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    if name in sparse_spellings:
        return _trace(tx, sparse_spellings[name], [sparse, *args], kwargs)
    is_array = name in _SPARSE_ARRAYS.split()
    if args or kwargs or not (is_array or name in _SPARSE_FACTS.split()):
        _leave()
    if is_array and _attribute(sparse, tx, "requires_grad").as_python_constant():
        _leave()
    value, origin = sparse.held, sparse.source
    try:
        for step in (name, "detach")[: 1 + is_array]:  # Dynamo cannot fake a view of it.
            value = getattr(value, step)()
            origin = names.CallSource(names.AttrSource(origin, step))
    except RuntimeError:  # Its layout has no such array.
        _leave()
    # Guards allow that only a tensor from this source is a new object each time it is read.
    return _read(tx, value, names.NumpySource(origin) if is_array else origin)


def _attribute(sparse: Any, tx: Any, name: str) -> Any:
    origin = names.AttrSource(sparse.source, name)
    if name in _SPARSE_FIELDS.split():
        return _read(tx, getattr(sparse.held, name), origin)
    if name == "shape":  # size by size, so that each may become symbolic
        rank = range(_attribute(sparse, tx, "ndim").as_python_constant())
        sizes = [_read(tx, sparse.held.shape[k], names.ItemSource(origin, k)) for k in rank]
        return names.SizeVariable(sizes)
    if not callable(getattr(torch.Tensor, name, None)):
        _leave()
    return _method_class()(lambda tx, *given: _call_method(sparse, tx, name, *given), source=origin)


def _variable_class(name: str, **members: Any) -> Any:
    base = names.Variable

    def initialise(variable: Any, held: Any, **others: Any) -> None:
        base.__init__(variable, **others)
        variable.held = held

    known = (n for n, v in vars(base).items() if isinstance(v, FunctionType))
    refused = {n: _leave for n in known if n not in _BOOKKEEPING.split()}
    members |= {"__init__": initialise, "_nonvar_fields": {"held", *base._nonvar_fields}}
    return type(name, (base,), refused | members)


@cache
def _method_class() -> Any:
    return _variable_class(
        "SparseMethod",
        python_type=lambda _: BuiltinMethodType,
        call_function=lambda self, *given: self.held(*given),
    )


@cache
def _tensor_class() -> Any:
    return _variable_class(
        "SparseTensor",
        python_type=lambda self: type(self.held),
        call_method=_call_method,
        var_getattr=_attribute,
        tp_getattro_impl=_attribute,  # its name from torch 2.14
    )


def _is_wanted(value: Any) -> bool:
    is_sparse = type(value) is torch.Tensor and "sparse" in str(value.layout)
    return is_sparse and not (is_second_try.get() or is_transformed())


def wrapping(original: Method) -> Method:
    def wrap(builder: Any, value: Any) -> Any:
        if not _is_wanted(value):
            return original(builder, value)
        names.install_guard(builder.source.make_guard(names.guard_type))
        sparse = _tensor_class()(value, source=builder.source)
        _attribute(sparse, builder.tx, "layout")  # for its guard
        return sparse

    return wrap


def redirecting(field: str, original: Method) -> Method:
    """For the variable of a function, which holds that in `field`."""
    lazy, sparse_tensor = names.LazyVariable, _tensor_class()

    def stands_for_sparse(variable: Any) -> bool:
        """It does not realise a lazy variable, which would add guards."""
        if type(variable := variable.unwrap()) is lazy:
            return _is_wanted(variable.peek_value())
        return type(variable) is sparse_tensor

    def call_function(called: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        function, given = getattr(called, field), (*args, *kwargs.values())
        if not any(map(stands_for_sparse, given)) or function in _BLIND_BUILTINS:
            return original(called, tx, args, kwargs)
        if function not in sparse_spellings or not args or not stands_for_sparse(args[0]):
            _leave()
        return _trace(tx, sparse_spellings[function], args, kwargs)

    return call_function


def probe() -> bool:
    variable = _tensor_class()(None)
    has_fields = "fn" in inspect.signature(names.place_of("call_builtin")[0]).parameters
    has_getter = any(hasattr(names.Variable, name) for name in ("var_getattr", "tp_getattro_impl"))
    can_peek = hasattr(names.LazyVariable, "peek_value") and variable.unwrap() is variable
    return has_fields and has_getter and can_peek and not variable.is_constant_none()
