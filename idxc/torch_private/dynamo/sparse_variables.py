"""Lets Dynamo trace a sparse tensor, which it otherwise refuses.

A graph may read its sizes and arrays, and pass it around. Any use of it that is not in
`sparse_spellings` breaks the graph.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from functools import cache
from types import BuiltinMethodType
from typing import Any, NoReturn

import torch

from idxc.torch_private.dynamo import names
from idxc.torch_private.dynamo.own_variables import is_time, read, variable_class
from idxc.torch_private.dynamo.variables import Method, break_graph

# For a function, or a method's name: what is traced instead when it is given a sparse tensor. That
# returns None to break the graph.
sparse_spellings: dict[Any, Callable[..., Any]] = {}
# Likewise, for what makes a sparse tensor. It returns a description that `rebuild` takes.
sparse_makers: dict[Any, Callable[..., Any]] = {}
# What a traced function may read of a sparse tensor.
_SPARSE_FIELDS = "layout dtype device ndim requires_grad is_cpu is_cuda is_sparse is_sparse_csr"
_SPARSE_FACTS = "dim dense_dim sparse_dim is_coalesced is_floating_point _nnz"
_SPARSE_ARRAYS = "values _values indices _indices crow_indices col_indices ccol_indices row_indices"
_BLIND_BUILTINS = (isinstance, type, getattr, operator.is_, operator.is_not)


def _leave(*_: Any, **__: Any) -> NoReturn:
    break_graph("idxc takes a sparse tensor only in a product with a dense one")


def _trace(tx: Any, function: Any, args: Any, kwargs: Any) -> Any:
    result = names.FunctionVariable(function).call_function(tx, [*args], kwargs)
    return _leave() if result.is_constant_none() else result


def _call_method(sparse: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    if name in sparse_spellings:
        return _trace(tx, sparse_spellings[name], [sparse, *args], kwargs)
    is_array = name in _SPARSE_ARRAYS.split()
    if args or kwargs or not (is_array or name in _SPARSE_FACTS.split()):
        _leave()
    if not is_array:
        return _read_after(sparse, tx, [name])
    if _attribute(sparse, tx, "requires_grad").as_python_constant() and torch.is_grad_enabled():
        _leave()
    return _read_after(sparse, tx, [name, "detach"], is_array=True)  # Dynamo cannot fake a view.


def _learned_arrays(sparse: Any, tx: Any) -> Any:
    """With a copy of the values, which has a gradient. In COO that takes a coalesced matrix."""
    is_coo = sparse.held.is_sparse
    indices = [
        [name, "detach"] for name in (["indices"] if is_coo else ["crow_indices", "col_indices"])
    ]
    steps = [["coalesce"] * is_coo + own for own in (*indices, ["values", "clone"])]
    return names.TupleVariable([_read_after(sparse, tx, own, is_array=True) for own in steps])


def _read_after(sparse: Any, tx: Any, methods: list[str], is_array: bool = False) -> Any:
    value, origin = sparse.held, sparse.source
    try:
        for method in methods:
            value = getattr(value, method)()
            origin = names.CallSource(names.AttrSource(origin, method))
    except RuntimeError:  # Its layout has no such array.
        _leave()
    # Guards allow that only a tensor from this source is a new object each time it is read.
    return read(tx, value, names.NumpySource(origin) if is_array else origin)


def _attribute(sparse: Any, tx: Any, name: str) -> Any:
    origin = names.AttrSource(sparse.source, name)
    if name in _SPARSE_FIELDS.split():
        return read(tx, getattr(sparse.held, name), origin)
    if name == "made_from":
        return names.Variable.build(tx, None)
    if name == "learned_arrays":
        return _learned_arrays(sparse, tx)
    if name == "shape":  # size by size, so that each may become symbolic
        rank = range(_attribute(sparse, tx, "ndim").as_python_constant())
        sizes = [read(tx, sparse.held.shape[k], names.ItemSource(origin, k)) for k in rank]
        return names.SizeVariable(sizes)
    if not callable(getattr(torch.Tensor, name, None)):
        _leave()
    return _method_class()(lambda tx, *given: _call_method(sparse, tx, name, *given), source=origin)


@cache
def _method_class() -> Any:
    return variable_class(
        "SparseMethod",
        _leave,
        python_type=lambda _: BuiltinMethodType,
        call_function=lambda self, *given: self.held(*given),
    )


@cache
def _tensor_class() -> Any:
    return variable_class(
        "SparseTensor",
        _leave,
        python_type=lambda self: type(self.held),
        call_method=_call_method,
        var_getattr=_attribute,
        tp_getattro_impl=_attribute,  # its name from torch 2.14
    )


def _made_attribute(made: Any, tx: Any, name: str) -> Any:
    layout, size, arrays, methods = made.held.items
    if "to_sparse_csr" in methods.as_python_constant():
        layout = names.Variable.build(tx, torch.sparse_csr)
    known = {"made_from": made.held, "layout": layout, "shape": names.SizeVariable(size.items)}
    if name in ("dtype", "device", "is_cpu", "is_cuda"):
        return _trace(tx, _field, [arrays.items[-1], names.Variable.build(tx, name)], {})
    if name == "ndim":
        return names.Variable.build(tx, 2)
    if name in known:
        return known[name]
    if name not in (*sparse_spellings, *sparse_makers, "dense_dim"):
        _leave()
    method = _method_class()(lambda tx, *given: _made_method(made, tx, name, *given))
    method.reconstruct = lambda codegen: (codegen(made), codegen.load_attr(name))
    return method


def _field(tensor: torch.Tensor, name: str) -> Any:
    return getattr(tensor, name)


def _made_method(made: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    if name in sparse_spellings:
        return _trace(tx, sparse_spellings[name], [made, *args], kwargs)
    if name == "dense_dim":
        return names.Variable.build(tx, 0)
    if name not in sparse_makers or args or kwargs:
        _leave()
    return _made_class()(_trace(tx, sparse_makers[name], [made], {}))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def rebuild(description: Any) -> Any:
    layout, size, arrays, methods = description
    make: Any = torch.sparse_coo_tensor if layout == torch.sparse_coo else torch.sparse_csr_tensor
    matrix = make(*arrays, size)
    for method in methods:
        matrix = getattr(matrix, method)()
    return matrix


def _reconstruct(made: Any, codegen: Any) -> None:
    codegen.add_push_null(lambda: codegen.load_import_from(__name__, "rebuild"))
    codegen(made.held)
    codegen.call_function(1, False)


@cache
def _made_class() -> Any:
    return variable_class(
        "MadeSparseTensor",
        _leave,
        python_type=lambda _: torch.Tensor,
        reconstruct=_reconstruct,
        call_method=_made_method,
        var_getattr=_made_attribute,
        tp_getattro_impl=_made_attribute,
    )


def making(original: Method) -> Method:
    def call(tx: Any, function: Any, args: Any, kwargs: Any) -> Any:
        called = vars(function.realize()).get("value")
        maker = next((make for key, make in sparse_makers.items() if key is called), None)
        if maker and is_time():
            function = _method_class()(lambda tx, *given: _made_class()(_trace(tx, maker, *given)))
        return original(tx, function, args, kwargs)

    return call


def _is_wanted(value: Any) -> bool:
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and "sparse" in str(value.layout) and is_time()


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
    lazy, kinds = names.LazyVariable, (_tensor_class(), _made_class())

    def stands_for_sparse(variable: Any) -> bool:
        """It does not realise a lazy variable, which would add guards."""
        if type(variable := variable.unwrap()) is lazy:
            return _is_wanted(variable.peek_value())
        return type(variable) in kinds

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
