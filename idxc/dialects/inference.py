"""Give every bare `?` a size, and verify the result.

Each starts as an unknown. The ops' own constraints then yield equations between sizes, and each
equation that is linear in an unknown eliminates it. What remains in the arguments is named `d0`,
`d1`, ...; what remains elsewhere is an error. Names that the user wrote are never eliminated.
"""

from __future__ import annotations

from contextlib import suppress
from itertools import count

from xdsl.dialects.builtin import DYNAMIC_INDEX, FunctionType, ModuleOp, NoneAttr, TensorType
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, BlockArgument, Operation, SSAValue
from xdsl.utils.exceptions import VerifyException

from idxc.dialects.base import IdxOp
from idxc.dialects.builder import Builder, functions, returned
from idxc.dialects.data_sizes import BindSizeOp, dims_of, sizes_used
from idxc.dialects.indexing import CheckIndexOp
from idxc.dialects.kernels import LoadOp, StoreOp
from idxc.dialects.locations import set_name
from idxc.dialects.shapes import ReshapeOp
from idxc.dialects.sizes import (
    Dim,
    Size,
    exact_quotient,
    format_shape,
    is_never_negative,
    names_in,
    product,
    substitute,
)
from idxc.dialects.sort import ArgsortOp
from idxc.dialects.types import dtype_of, shape_of, tensor_type
from idxc.dialects.typical import verify_typical
from idxc.dialects.verifier import (
    InvalidOpError,
    argument_names,
    blaming,
    bound_names,
    verify_launches,
    verify_names,
    verify_size,
    verify_structure,
    verify_type,
)
from idxc.dialects.volatile import verify_volatile


def name_sizes(module: ModuleOp) -> None:
    verify_structure(module)
    for op in module.walk():
        arguments = (arg for region in op.regions for block in region.blocks for arg in block.args)
        for value in (*op.results, *arguments):
            if value.name_hint == "" or (value.name_hint or "").startswith("_"):
                set_name(value, value.name_hint)
    for function in functions(module):
        _name_sizes(function)
    verify_launches(module)


class _Solver:
    def __init__(self, taken: set[str]) -> None:
        self.taken = taken
        self.ages: dict[str, int] = {}
        self.in_arguments: set[str] = set()
        self.solved: dict[str, Dim] = {}
        # Equations (each says "this is zero") that wait until one of their unknowns is solved.
        self.waiting: dict[str, list[Dim]] = {}
        self.fresh = (name for n in count() if (name := f"_unknown{n}") not in taken)

    def unknown(self) -> Size:
        name = next(self.fresh)
        self.ages[name] = len(self.ages)
        return Size.named(name)

    def open_in(self, dim: Dim) -> list[str]:
        """The unknowns of a resolved size to which no argument will give a value."""
        return [n for n in names_in(dim) if n in self.ages and n not in self.in_arguments]

    def resolve(self, dim: Dim) -> Dim:
        start = dim
        while any(name in self.solved for name in names_in(dim)):
            dim = substitute(dim, self.solved)
        if isinstance(start, Size) and start.name is not None and start.name in self.solved:
            self.solved[start.name] = dim
        return dim

    def equate(self, left: Dim, right: Dim) -> bool:
        """Never fails: the verifier finds a contradiction later, and words it with final names."""
        equations = [] if left == right else [self.resolve(left) - self.resolve(right)]
        while equations:
            equation = self.resolve(equations.pop())
            unknowns = [name for name in names_in(equation) if name in self.ages]
            # An argument's size must not come to depend on a size that is computed later.
            choices = [name for name in unknowns if name not in self.in_arguments] or unknowns
            for name in sorted(choices, key=self.ages.__getitem__, reverse=True):
                value = _solve(equation, name)
                if value is not None:
                    verify_size(value)
                    self.solved[name] = value
                    equations += self.waiting.pop(name, [])
                    break
            else:
                for name in unknowns:
                    self.waiting.setdefault(name, []).append(equation)
        return True

    def name_the_rest(self) -> set[str]:
        """Give each unsolved unknown its final name. Returns those that no argument has."""
        names = (name for n in count() if (name := f"d{n}") not in self.taken)
        final = {unknown: next(names) for unknown in self.ages if unknown not in self.solved}
        self.solved.update((unknown, Size.named(name)) for unknown, name in final.items())
        return {name for unknown, name in final.items() if unknown not in self.in_arguments}


def _solve(equation: Dim, name: str) -> Dim | None:
    """The value of `name` that makes `equation` zero, if it is linear and comes out whole."""
    rest = substitute(equation, {name: 0})
    slope = substitute(equation, {name: 1}) - rest
    if equation != slope * Size.named(name) + rest:
        return None
    value = exact_quotient(-rest, slope)
    # `N*M = N*K` gives M = K; but `N*M = 0` is no reason to think that one of them is zero.
    if value is None or is_never_negative(-value - 1) or (value == 0 and isinstance(slope, Size)):
        return None
    return value


def _with_unknowns(kind: Attribute, solver: _Solver) -> Attribute:
    if not isinstance(kind, TensorType):
        return kind
    if not isinstance(kind.encoding, NoneAttr):
        return tensor_type(shape_of(kind), dtype_of(kind))  # one spelling for each type
    shape = [solver.unknown() if dim == DYNAMIC_INDEX else dim for dim in kind.get_shape()]
    return tensor_type(shape, dtype_of(kind))


def _resolved(kind: Attribute, solver: _Solver) -> Attribute:
    if not isinstance(kind, TensorType):
        return kind
    return tensor_type(map(solver.resolve, shape_of(kind)), dtype_of(kind))


def _retype(value: SSAValue, kind: Attribute) -> None:
    # In place: xDSL's own way copies the list of arguments, and each user's operands, every time.
    value._type = kind


def _name_sizes(function: FuncOp) -> None:
    ops = [op for op in function.body.walk(region_first=True) if isinstance(op, IdxOp)]
    signature = (*function.function_type.inputs, *function.function_type.outputs)
    written = [dim for kind in signature for dim in dims_of(kind)]
    solver = _Solver(set(names_in(*written, *(dim for op in ops for dim in sizes_used(op)))))

    for argument in function.args:
        _retype(argument, _with_unknowns(argument.type, solver))
    solver.in_arguments.update(solver.ages)
    for op in ops:
        for result in op.results:
            _retype(result, _with_unknowns(result.type, solver))
    outputs = [_with_unknowns(kind, solver) for kind in function.function_type.outputs]

    undetermined: set[str] = set()
    if solver.ages:
        malformed = _gather_equations(function, ops, outputs, solver)
        divided = _settle_the_rest([op for op in ops if op not in malformed], solver)
        undetermined = solver.name_the_rest()
        with blaming(function):
            for value in (*function.args, *(result for op in ops for result in op.results)):
                _retype(value, _resolved(value.type, solver))
            outputs = [_resolved(kind, solver) for kind in outputs]
        for op in filter(malformed.__contains__, ops):  # it may be why a size is undetermined
            with blaming(op):
                op.verify_()
        for reshape in divided:
            _require_whole_quotient(reshape)
    inputs = [argument.type for argument in function.args]
    function.function_type = FunctionType.from_lists(inputs, outputs)
    _verify(function, ops, undetermined)


def _gather_equations(
    function: FuncOp, ops: list[IdxOp], outputs: list[Attribute], solver: _Solver
) -> set[Operation]:
    """Returns the ops that break a constraint whatever their sizes are."""
    malformed: set[Operation] = set()
    for op in ops:
        with blaming(op):
            try:
                op.check(solver.equate)
            except VerifyException:
                malformed.add(op)
    for value, kind in zip(returned(function).operands, outputs, strict=False):
        with suppress(VerifyException, ValueError):
            for declared, found in zip(shape_of(kind), shape_of(value), strict=True):
                solver.equate(declared, found)
    return malformed


def _settle_the_rest(ops: list[IdxOp], solver: _Solver) -> list[ReshapeOp]:
    """Take the evident meaning where no constraint gives one. Returns the reshapes that divide."""
    divided = []
    for op in ops:
        with suppress(VerifyException, ValueError):  # the verifier will say what is wrong
            if isinstance(op, LoadOp | StoreOp):
                tensor = op.tensor if isinstance(op, LoadOp) else op.kernel.results[op.number]
                for coordinate, dim in zip(op.coordinates, shape_of(tensor), strict=True):
                    if isinstance(coordinate, BlockArgument):
                        solver.equate(dim, op.kernel.axes[coordinate.index].extent)
                    elif isinstance(coordinate.owner, CheckIndexOp):
                        solver.equate(dim, coordinate.owner.bound)
            elif isinstance(op, ArgsortOp) and op.shape:
                if solver.open_in(solver.resolve(op.shape[-1])):
                    solver.equate(op.margin, 0)
            elif isinstance(op, ReshapeOp):
                want, have = (solver.resolve(product(shape_of(v))) for v in (op.result, op.source))
                if len(names := solver.open_in(want)) == 1 and not solver.open_in(have):
                    width = exact_quotient(want, unknown := Size.named(names[0]))
                    if isinstance(width, int):
                        solver.equate(unknown, have // width)
                        divided.append(op)
    return divided


def _require_whole_quotient(op: ReshapeOp) -> None:
    """`4 * (N // 4)` is not provably N: test it at run time, and reshape that many elements."""
    have, want = product(shape_of(op.source)), product(op.shape)
    builder, shape = Builder.before(op), format_shape(op.shape)
    builder.require(want - have, f"idx.reshape: {have} elements do not fill the shape {shape}")
    op.operands[0] = builder.slice(builder.reshape(op.source, [have]), 0, 0, want)


def _verify(function: FuncOp, ops: list[IdxOp], undetermined: set[str]) -> None:
    bound = bound_names(function)
    verify_names(function, [dim for value in function.args for dim in dims_of(value.type)], bound)
    verify_typical(function)
    verify_volatile(function)
    bound = argument_names(function)
    for op in ops:
        used = sizes_used(op)
        if isinstance(op, BindSizeOp):
            bound.update(names_in(op.size))
        if undetermined.intersection(names_in(*used)):
            advice = 'write it out, as in tensor<?xf32, #idx.dims<"N">>'
            raise InvalidOpError(op, f"nothing determines a ? of the result: {advice}")
        verify_names(op, used, bound)
        with blaming(op):
            for kind in op.result_types:
                verify_type(kind)
            op.check(lambda left, right: left == right)
    end, declared = returned(function), function.function_type.outputs.data
    if tuple(end.operand_types) != declared:
        got, wanted = (", ".join(map(str, kinds)) for kinds in (end.operand_types, declared))
        raise InvalidOpError(end, f"returns ({got}), but the function declares ({wanted})")
