"""The ops of a scheduled function: launches, and the buffers that they fill."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, Self

from xdsl.dialects.builtin import DenseArrayBase, ModuleOp, TensorType, i32
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import (
    AttrSizedOperandSegments,
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser

from idxc.dialects.base import Equate, IdxOp, PureOp
from idxc.dialects.builder import returned
from idxc.dialects.dtypes import BOOL, DTYPES, DType
from idxc.dialects.fields import Choice, Extents, Flag, Ints, Symbol, Text, Texts
from idxc.dialects.gemm import BmmOp
from idxc.dialects.indexing import PlanOp, SegmentIdsOp
from idxc.dialects.kernels import FusedOp, GroupOp
from idxc.dialects.scan import CumsumOp
from idxc.dialects.schedule import CheckOp, KernelOp, LoadOp, element_of, inside, rank_of
from idxc.dialects.shapes import ReshapeOp
from idxc.dialects.sizes import Shape
from idxc.dialects.sort import ArgsortOp
from idxc.dialects.types import PlanType, dtype_of, is_tensor, shape_of

# Of a fused function: the ops that become launches, and those whose tensors the runtime makes.
LAUNCHED = FusedOp | GroupOp | BmmOp | CumsumOp
MADE_BY_RUNTIME = SegmentIdsOp | ArgsortOp


class FixedKernelOp(IdxOp):
    """Names a kernel that is written by hand for each target. It has one result, and its sizes are
    those of its `letters`, in the order in which they first appear.
    """

    KIND: ClassVar[str]
    sym_name = Symbol()
    element = Choice(*(name for name, dtype in DTYPES.items() if dtype != BOOL))

    @property
    def dtype(self) -> DType:
        return DTYPES[self.element]

    @property
    def letters(self) -> list[str]:
        """Of each tensor that a launch has."""
        raise NotImplementedError

    @property
    def has_plan(self) -> bool:
        return False


@irdl_op_definition
class ScanOp(FixedKernelOp):
    """A target's `idx.cumsum` along the middle of three axes."""

    name = "sched.scan"
    SYNTAX: ClassVar[str] = "$sym_name ?reversed of $element"
    KIND: ClassVar[str] = "scan"
    reversed = Flag()

    @property
    def letters(self) -> list[str]:
        return ["oli"] * 2


@irdl_op_definition
class GemmOp(FixedKernelOp):
    """A target's GEMM for one layout, as in `idx.bmm`. The runtime tiles it, once it knows the
    strides. One that is `biased` reads the bias first, and then the two operands.

    C1: a float type, and a half type if it is `biased`.
    """

    name = "sched.gemm"
    SYNTAX: ClassVar[str] = "$sym_name $layout ?pairing ?biased of $element"
    KIND: ClassVar[str] = "gemm"
    layout = Text()
    pairing = Text(default="")
    biased = Flag()

    def check(self, equate: Equate) -> None:
        fits = self.dtype.is_half if self.biased else self.dtype.is_float
        self.require(fits, 1, f"is not defined on {self.dtype}{' with a bias' * self.biased}")

    @property
    def has_plan(self) -> bool:
        return bool(self.pairing)

    @property
    def letters(self) -> list[str]:
        letters = self.layout.replace("->", ",").split(",")
        return letters[-1:] * self.biased + letters


@irdl_op_definition
class LaunchOp(IdxOp):
    """Runs a kernel. Under `joins` it shares one launch with the op before it.

    Its results are written into the tensors of `into`, or under `adds` are added to them. `origins`
    are what an error calls the kernel's checks. `overwrites` holds pairs of a result and a tensor
    that is read only where that result is stored. `label` is its name in a profile. C1: `into` is
    empty, or has the results' types. C2: a joined launch follows another. C3: the arguments fit
    the kernel.
    """

    name = "sched.launch"
    SYNTAX: ClassVar[str] = (
        "$kernel [ $reads ] ?by:plan ?into ?adds sizes $sizes ?origins ?overwrites ?joins ?label"
    )
    reads = var_operand_def(TensorType)
    plan = opt_operand_def(PlanType)
    into = var_operand_def(TensorType)
    outputs = var_result_def(TensorType)
    kernel = Symbol()
    sizes = Extents()
    origins = Texts(default=())
    overwrites = Ints(default=())
    adds = Flag()
    joins = Flag()
    label = Text(default="")
    irdl_options = (AttrSizedOperandSegments(as_property=True),)

    @classmethod
    def of(cls, result_types: Sequence[Attribute], **values: Any) -> Self:
        operands = [values.get("reads", ()), values.get("plan"), values.get("into", ())]
        properties = cls.arrange(values)[1]
        return cls.build(operands=operands, result_types=[result_types], properties=properties)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        values = cls.parse_fields(parser)
        parser.parse_punctuation(":", " and the results' types")
        return cls.of(
            parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type), **values
        )

    def elements(self) -> Sequence[SSAValue]:
        return self.results

    def write_into(self, places: Sequence[SSAValue]) -> None:
        counts = [len(self.reads), int(self.plan is not None), len(places)]
        self.operands = [*self.operands, *places]
        self.properties["operandSegmentSizes"] = DenseArrayBase.from_list(i32, counts)

    def may_overwrite(self, result: int, tensor: SSAValue) -> bool:
        pairs = zip(self.overwrites[::2], self.overwrites[1::2], strict=False)
        return (result, self.reads.index(tensor)) in pairs

    def check(self, equate: Equate) -> None:
        fits = tuple(value.type for value in self.into) == tuple(self.result_types)
        self.require(fits or not (self.into or self.adds), 1, "`into` must match the results")
        self.require(not self.joins or isinstance(self.prev_op, LaunchOp), 2, "has nothing to join")

    def check_kernel(self, kernel: KernelOp | FixedKernelOp | None) -> None:
        self.require(kernel is not None, 3, f"there is no kernel @{self.kernel}")
        if isinstance(kernel, KernelOp):
            buffers = [(element_of(buffer), rank_of(buffer)) for buffer in kernel.buffers]
            wanted = buffers, kernel.writes, kernel.sizes, kernel.has_plan
        elif kernel is not None:
            buffers = [(kernel.dtype, len(letters)) for letters in kernel.letters]
            wanted = buffers, 1, len(set("".join(kernel.letters))), kernel.has_plan
        tensors = [
            (dtype_of(value), len(shape_of(value))) for value in (*self.reads, *self.results)
        ]
        given = tensors, len(self.results), len(self.sizes), self.plan is not None
        self.require(given == wanted, 3, f"its arguments do not fit @{self.kernel}")
        if isinstance(kernel, KernelOp):
            self._check_uses(kernel)

    def _check_uses(self, kernel: KernelOp) -> None:
        origins = all(0 <= op.origin < len(self.origins) for op in inside(kernel, CheckOp))
        self.require(origins, 3, f"it needs an origin for each check in @{self.kernel}")
        plan = None if self.plan is None else self.plan.owner
        carried = dict(enumerate(plan.payload if isinstance(plan, PlanOp) else ()))
        given = dict(zip(kernel.buffers, self.reads, strict=False))
        loads = (op for op in inside(kernel, LoadOp) if op.column >= 0)
        fits = all(carried.get(op.column, ()) is given.get(op.buffer) for op in loads)
        complaint = f"its plan does not carry what 'payload' and 'column' say in @{self.kernel}"
        self.require(fits and kernel.payload >= len(carried), 3, complaint)


@irdl_op_definition
class AllocOp(PureOp):
    """A contiguous tensor that holds nothing yet. It may be the memory of `reusing`.

    C1: `reusing` has its type.
    """

    name = "sched.alloc"
    SYNTAX: ClassVar[str] = "?reusing"
    reusing = opt_operand_def(TensorType)

    def check(self, equate: Equate) -> None:
        fits = self.reusing is None or self.reusing.type == self.result.type
        self.require(fits, 1, "`reusing` must have the result's type")


@irdl_op_definition
class FilledOp(PureOp):
    """`whole`, once launches have written `pieces` into windows of it. C1: it has that type."""

    name = "sched.filled"
    SYNTAX: ClassVar[str] = "$whole with $pieces"
    whole = operand_def(TensorType)
    pieces = var_operand_def(TensorType)

    def check(self, equate: Equate) -> None:
        self.require(self.whole.type == self.result.type, 1, "the result must be of that type")


def returned_shapes(function: FuncOp) -> dict[SSAValue, Shape]:
    """Each returned tensor with its shape, and so too the tensors whose memory it is. A buffer that
    is returned through reshapes is allocated in the returned shape.
    """
    found: dict[SSAValue, Shape] = {}
    for value in filter(is_tensor, returned(function).operands):
        source: SSAValue | None = value
        while source is not None:
            found[source], op = shape_of(value), source.owner
            if isinstance(op, LaunchOp) and op.into:
                source = op.into[op.results.index(source)]
            else:
                source = op.operands[0] if isinstance(op, ReshapeOp | FilledOp) else None
    return found


def kernels_in(module: ModuleOp) -> dict[str, KernelOp | FixedKernelOp]:
    return {op.sym_name: op for op in module.ops if isinstance(op, KernelOp | FixedKernelOp)}


OPS = (GemmOp, ScanOp, LaunchOp, AllocOp, FilledOp)
