"""The strided batched GEMM."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import ClassVar

from xdsl.dialects.builtin import TensorType
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, var_operand_def

from idxc.dialects.base import Equate, PureOp
from idxc.dialects.fields import Flag, OperandAmong, Text
from idxc.dialects.sizes import Dim, product
from idxc.dialects.types import PlanType, plan_type_of, shape_of

_LAYOUT = re.compile(r"([A-Za-z]*),([A-Za-z]*)->([A-Za-z]*)")


@irdl_op_definition
class BmmOp(PureOp):
    """A product of two tensors whose axes are named by letters, as in "bmk,bkn->bmn".

    A letter that the result lacks is summed over. Letters may come in any order and there may be
    several of each role, so a permute is only a renaming. With a plan, `pairing` names its entry
    axis and its segment axis, and only pairs with `segment = index[entry]` take part. A `bias` is
    added to each sum before that is rounded to a half type.

    C1: the layout's form. C2: a letter for each axis, and none twice in a tensor. C3: each letter
    is in at least two tensors, the two of the pairing aside. C4: a letter has one size. C5: one
    float type. C6: a plan comes with a pairing: its entry letter is in two tensors, its segment
    letter in the third alone, and they have the plan's sizes. C7: one that is `unrolled`, which
    `fuse` spells out in its users' kernels, has no plan and 1 to 64 terms. C8: a bias has the
    result's type, which is a half type, and the result lacks the segment letter.
    """

    name = "idx.bmm"
    SYNTAX: ClassVar[str] = "$lhs , $rhs $layout ?by:plan ?pairing ?plus:bias ?unrolled"
    lhs = operand_def()
    rhs = operand_def()
    options = var_operand_def()
    plan = OperandAmong("options", PlanType)
    bias = OperandAmong("options", TensorType)
    layout = Text()
    pairing = Text(default="")
    unrolled = Flag()

    def elements(self) -> Sequence[SSAValue]:
        return (self.lhs, self.rhs, self.result)

    @property
    def letters(self) -> tuple[str, str, str]:
        """The letters of the left operand, the right operand and the result."""
        match = _LAYOUT.fullmatch(self.layout)
        self.require(match, 1, 'the layout must look like "bmk,bkn->bmn"')
        assert match
        return match[1], match[2], match[3]

    def extents(self) -> dict[str, Dim]:
        return {
            letter: dim
            for letters, tensor in zip(self.letters, self.elements(), strict=True)
            for letter, dim in zip(letters, shape_of(tensor), strict=True)
        }

    def summed(self) -> dict[str, Dim]:
        return {k: size for k, size in self.extents().items() if k not in self.letters[2]}

    def check(self, equate: Equate) -> None:
        sizes: dict[str, Dim] = {}
        for letters, tensor in zip(self.letters, self.elements(), strict=True):
            shape = shape_of(tensor)
            fits = len(set(letters)) == len(letters) == len(shape)
            self.require(fits, 2, f'"{letters}" must be {len(shape)} different letters')
            for letter, dim in zip(letters, shape, strict=True):
                first = sizes.setdefault(letter, dim)
                self.require(equate(dim, first), 4, f"axis {letter} has sizes {first} and {dim}")
        for letter in sizes:
            is_shared = self.layout.count(letter) > 1 or letter in self.pairing
            self.require(is_shared, 3, f"axis {letter} is in only one tensor")
        self.require_dtype(5, *self.elements())
        self.require(self.dtype.is_float, 5, f"is not defined on {self.dtype}")
        if self.unrolled:
            is_short = self.plan is None and product(self.summed().values()) in range(1, 65)
            self.require(is_short, 7, "an unrolled product has no plan, and 1 to 64 terms")
        given = [value for value in (self.plan, self.bias) if value is not None]
        self.require(len(given) == len(self.options), 6, "takes at most a plan and a bias")
        wanted = 0 if self.plan is None else 2
        self.require(len(self.pairing) == wanted, 6, "a plan comes with a pairing of two letters")
        if self.plan is not None:
            entry, segment = self.pairing[0], self.pairing[1]
            roles = sorted((entry in letters, segment in letters) for letters in self.letters)
            is_paired = roles == [(False, True), (True, False), (True, False)]
            self.require(is_paired, 6, f"{entry} must be in two tensors and {segment} in the third")
            paired = [sizes[entry], sizes[segment]]
            self.require_shape(equate, 6, "the pairing", paired, plan_type_of(self.plan).data)
        if self.bias is not None:
            self.require_shape(equate, 8, "the bias", shape_of(self.bias), self.shape)
            self.require_dtype(8, self.bias, self.result)
            self.require(self.dtype.is_half, 8, f"in {self.dtype}, add the bias with idx.add")
            sums_entries = self.plan is not None and self.pairing[1] in self.letters[2]
            self.require(not sums_entries, 8, "a sum over each segment's entries takes no bias")
