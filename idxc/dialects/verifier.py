"""What a whole module must satisfy, beyond each op's own constraints. Errors carry their op."""

from __future__ import annotations

import keyword
import math
import operator
from collections.abc import Iterator
from contextlib import contextmanager

from xdsl.dialects.builtin import DYNAMIC_INDEX, ModuleOp, NoneAttr, TensorType
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Attribute, Operation
from xdsl.utils.exceptions import VerifyException

from idxc.dialects.base import IdxOp
from idxc.dialects.builder import functions, returned
from idxc.dialects.data_sizes import binds_in, dims_of, sizes_used
from idxc.dialects.dtypes import I64
from idxc.dialects.kernels import YieldOp
from idxc.dialects.launches import FixedKernelOp, LaunchOp, kernels_in
from idxc.dialects.schedule import KernelOp, MisplacedOp
from idxc.dialects.sizes import Dim, Size, is_never_negative, names_in
from idxc.dialects.types import DimsAttr, PlanType, SizeType, dtype_of, shape_of
from idxc.errors import InvalidModuleError
from idxc.limits import MAX_ELEMENTS, MAX_FACTORS, MAX_RANK


class InvalidOpError(InvalidModuleError):
    """A fault in one op. The reader turns it into an error with the op's place in the file."""

    def __init__(self, op: Operation, complaint: str) -> None:
        super().__init__(f"{op.name}: {complaint}")
        self.op = op


@contextmanager
def blaming(op: Operation) -> Iterator[None]:
    try:
        yield
    except MisplacedOp as error:
        raise InvalidOpError(error.op, str(error).partition("\n")[0]) from None
    except (VerifyException, ValueError) as error:  # size arithmetic raises ValueError
        raise InvalidOpError(op, str(error).partition("\n")[0]) from None
    except RecursionError:
        raise InvalidOpError(op, "a size holds too many divisions, one inside another") from None


def degree(dim: Dim) -> int:
    """The most factors in any one term."""
    return 0 if isinstance(dim, int) else max(len(factors) for factors, _ in dim.terms)


def verify_size(dim: Dim) -> None:
    numbers = [dim] if isinstance(dim, int) else [number for _, number in dim.terms]
    if not all(I64.lowest <= number <= I64.highest for number in numbers):
        raise ValueError("a number in a size does not fit in 64 bits")
    if degree(dim) > MAX_FACTORS:
        raise ValueError(f"a size is a product of more names than the limit of {MAX_FACTORS}")


def verify_type(kind: Attribute) -> None:
    for dim in dims_of(kind):
        verify_size(dim)
        if is_never_negative(-dim - 1):
            raise VerifyException(f"the size {dim} is negative")
        if isinstance(dim, int) and dim > MAX_ELEMENTS:
            raise VerifyException(f"the size {dim} is above the limit of 2^60")
    if isinstance(kind, SizeType | PlanType):
        return
    dtype_of(kind)
    if not isinstance(kind, TensorType):
        return
    shape = kind.get_shape()
    if len(shape) > MAX_RANK:
        raise VerifyException(f"rank {len(shape)} is above the limit of {MAX_RANK}")
    if not isinstance(kind.encoding, NoneAttr):
        if not isinstance(kind.encoding, DimsAttr):
            raise VerifyException("the only encoding that a tensor can have is #idx.dims")
        shape_of(kind)
    constants = [*shape, *(dim for dim in dims_of(kind) if isinstance(dim, int))]
    if math.prod(dim for dim in constants if dim not in (0, DYNAMIC_INDEX)) > MAX_ELEMENTS:
        raise VerifyException(f"{kind} has more elements than the limit of 2^60")


def verify_structure(module: ModuleOp) -> None:
    """Everything that can be tested before sizes have names."""
    if len(module.regions) != 1 or len(module.body.blocks) != 1 or not module.body.block.ops:
        raise InvalidOpError(module, "there is no func.func to compile")
    names: set[str] = set()
    for function in module.ops:
        if isinstance(function, KernelOp | FixedKernelOp):
            _verify_kernel(function)
            continue
        if not isinstance(function, FuncOp):
            raise InvalidOpError(function, "a module holds only func.func ops")
        with blaming(function):
            _verify_signature(function)
        if function.sym_name.data in names:
            raise InvalidOpError(function, f"@{function.sym_name.data} is defined twice")
        names.add(function.sym_name.data)
        for op in function.body.walk():
            with blaming(op):
                _verify_member(op, function)
    if not names:
        raise InvalidOpError(module, "there is no func.func to compile")
    with blaming(module):
        module.verify_()


def _verify_kernel(kernel: KernelOp | FixedKernelOp) -> None:
    with blaming(kernel):
        kernel.verify_fields()
    _, *inner = kernel.walk()
    for op in (*inner, kernel):  # its own constraints rely on those of its ops
        with blaming(op):
            if not isinstance(op, IdxOp):
                raise VerifyException("a kernel holds only idx and sched ops")
            op.verify(verify_nested_ops=False)


def verify_launches(module: ModuleOp) -> None:
    kernels = kernels_in(module)
    for op in (op for function in functions(module) for op in function.body.ops):
        if isinstance(op, LaunchOp):
            with blaming(op):
                op.check_kernel(kernels.get(op.kernel))


def _verify_signature(function: FuncOp) -> None:
    if len(function.regions) != 1 or len(function.regions[0].blocks) != 1:
        raise VerifyException("needs a body of one block")
    function.verify_()
    for kind in (*function.function_type.inputs, *function.function_type.outputs):
        verify_type(kind)
        if not isinstance(kind, TensorType | SizeType | PlanType):
            raise VerifyException(f"takes and returns tensors: write tensor<{kind}> for a scalar")
    if not isinstance(function.body.block.last_op, ReturnOp):
        raise VerifyException("must end with func.return")


def _verify_member(op: Operation, function: FuncOp) -> None:
    if op is returned(function):
        if op.results or op.regions or op.successors or op.properties or op.attributes:
            raise VerifyException("takes nothing but operands")
        return
    if not isinstance(op, IdxOp) or isinstance(op, KernelOp | FixedKernelOp):
        raise VerifyException("a function holds only idx ops, and one func.return at its end")
    for kind in op.result_types:
        verify_type(kind)
    for dim in sizes_used(op):
        verify_size(dim)
    if isinstance(op, YieldOp):  # so that a stray one is told what it is for
        op.check(operator.eq)
    op.get_irdl_definition().verify(op)
    op.verify_fields()


def bound_names(function: FuncOp) -> set[str]:
    """The names that the arguments or the data give values to."""
    return argument_names(function) | {str(op.size) for op in binds_in(function.body.block)}


def argument_names(function: FuncOp) -> set[str]:
    """The names that a call gives values to: those that stand alone in an argument's type."""
    dims = (dim for argument in function.args for dim in dims_of(argument.type))
    return {dim.name for dim in dims if isinstance(dim, Size) and dim.name}


def verify_names(op: Operation, dims: list[Dim], bound: set[str]) -> None:
    for name in names_in(*dims):
        if keyword.iskeyword(name) or name.startswith("_stride"):
            raise InvalidOpError(op, f'"{name}" is reserved: give the size another name')
        if name not in bound:
            raise InvalidOpError(
                op,
                f'no argument binds the size "{name}": make it an extent of a tensor argument, '
                f'add an argument of type !idx.size<"{name}">, or bind it first by idx.bind_size',
            )
