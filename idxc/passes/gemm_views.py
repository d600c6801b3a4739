"""A `bmm` seen through the views around it: what `fold-permutes` and `index-gemm` both work on.

Each axis of each tensor is a group of atoms, in row-major order. A permute reorders the groups, a
reshape regroups the atoms, splitting one where it must, and an axis of size 1 holds none.
"""

from __future__ import annotations

import string
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TypeAlias

from xdsl.ir import Operation, SSAValue

from idxc.dialects.base import IdxOp
from idxc.dialects.builder import Builder
from idxc.dialects.gemm import BmmOp
from idxc.dialects.shapes import BroadcastOp, PermuteOp, ReshapeOp, SumOp
from idxc.dialects.sizes import Dim, exact_quotient
from idxc.dialects.types import shape_of


@dataclass(eq=False)
class Atom:
    size: Dim
    letter: str = ""  # the name that it would like to keep
    is_paired: bool = False  # by a plan, so that it can be neither split nor dropped
    parts: tuple[Atom, ...] = ()


Groups: TypeAlias = list[list[Atom]]


def leaves(atoms: Iterable[Atom]) -> list[Atom]:
    return [leaf for atom in atoms for leaf in (leaves(atom.parts) if atom.parts else [atom])]


def flatten(groups: Iterable[Iterable[Atom]]) -> list[Atom]:
    return leaves(atom for group in groups for atom in group)


def sizes(atoms: Iterable[Atom]) -> list[Dim]:
    return [atom.size for atom in atoms]


def _regroup(groups: Groups, shape: Sequence[Dim]) -> Groups | None:
    """The same atoms as the axes of `shape`, unless an axis would end in the middle of one."""
    pending, result = flatten(groups), Groups()
    splits: list[tuple[Atom, Atom, Atom]] = []
    if 0 in shape:
        return None
    for wanted in shape:
        result.append([])
        while wanted != 1:
            if not pending:
                return None
            atom = pending.pop(0)
            rest = exact_quotient(wanted, atom.size)
            if rest is None:
                inner = exact_quotient(atom.size, wanted)
                if inner is None or atom.is_paired:
                    return None
                splits.append((atom, Atom(wanted, atom.letter), Atom(inner)))
                _, atom, remainder = splits[-1]
                pending.insert(0, remainder)
            result[-1].append(atom)
            wanted = 1 if rest is None else rest
    if pending:
        return None
    for whole, *parts in splits:
        whole.parts = tuple(parts)
    return result


@dataclass
class Side:
    """One of the three tensors. An operand is repeated along `repeats`, which its value lacks."""

    value: SSAValue
    groups: Groups
    repeats: list[Atom] = field(default_factory=list)

    @property
    def atoms(self) -> list[Atom]:
        return flatten(self.groups)

    @property
    def all_atoms(self) -> list[Atom]:
        return self.atoms + leaves(self.repeats)

    def step_to_source(self) -> bool:
        """Look through the view that made this value, if there is one that allows it."""
        op, groups = self.value.owner, self.groups
        if isinstance(op, PermuteOp):
            groups = [groups[op.order.index(axis)] for axis in range(len(groups))]
        elif isinstance(op, BroadcastOp):
            self.repeats += flatten(groups[axis] for axis in op.axes)
            groups = [group for axis, group in enumerate(groups) if axis not in op.axes]
        elif isinstance(op, ReshapeOp):
            regrouped = _regroup(groups, shape_of(op.source))
            if regrouped is None:
                return False
            groups = regrouped
        else:
            return False
        self.value, self.groups = op.source, groups
        return True

    def arranged(self, build: Builder, atoms: Sequence[Atom]) -> SSAValue:
        """A view with an axis for each of `atoms`, which must include this tensor's own."""
        own = self.atoms
        value = build.reshape(self.value, sizes(own))
        value = build.permute(value, [own.index(atom) for atom in atoms if atom in own])
        new_axes = [axis for axis, atom in enumerate(atoms) if atom not in own]
        return build.broadcast(value, sizes(atoms), new_axes)


def only_user(value: SSAValue) -> Operation | None:
    return value.get_user_of_unique_use()


def replace(old: SSAValue, new: SSAValue) -> None:
    """Also erases what only `old` needed, so that counts of users stay true."""
    old.replace_all_uses_with(new)
    pending = [old.owner]
    while pending:
        op = pending.pop()
        if isinstance(op, IdxOp) and op.parent and op.result.first_use is None:
            pending += [operand.owner for operand in op.operands]
            op.parent.erase_op(op)


class Product:
    """`result.value` equals the product of the two operands' values plus any bias's, as their atoms
    say.
    """

    def __init__(self, op: BmmOp) -> None:
        self.op, self.plan = op, op.plan
        named = {
            letter: [Atom(size, letter, letter in op.pairing)]
            if size != 1 or letter in op.pairing
            else []
            for letter, size in op.extents().items()
        }
        self.pairing = [named[letter][0] for letter in op.pairing]
        self.lhs, self.rhs, self.result = (
            Side(value, [named[letter] for letter in letters])
            for value, letters in zip(op.elements(), op.letters, strict=True)
        )
        self.bias = None if op.bias is None else Side(op.bias, self.result.groups)
        self.summed_after: list[Atom] = []  # by a sum of the result, which was rounded before it
        for operand in filter(None, (self.lhs, self.rhs, self.bias)):
            while operand.step_to_source():
                pass
        while self._step_to_user():
            pass

    def _step_to_user(self) -> bool:
        op, groups = only_user(self.result.value), self.result.groups
        if isinstance(op, PermuteOp):
            groups = [groups[axis] for axis in op.order]
        elif isinstance(op, ReshapeOp):
            regrouped = _regroup(groups, op.shape)
            if regrouped is None:
                return False
            groups = regrouped
        elif isinstance(op, SumOp) and self.bias is None:
            lhs, rhs = self.lhs.all_atoms, self.rhs.all_atoms
            summed = flatten(groups[axis] for axis in op.axes)
            if any(atom.is_paired or atom not in lhs or atom not in rhs for atom in summed):
                return False
            self.summed_after += summed
            groups = [group for axis, group in enumerate(groups) if axis not in op.axes]
        else:
            return False
        self.result = Side(op.result, groups)
        return True

    def other(self, operand: Side) -> Side:
        return self.rhs if operand is self.lhs else self.lhs

    def free(self, operand: Side) -> list[Atom]:
        """The atoms of the result along which only this operand varies."""
        result, other = self.result.atoms, self.other(operand).atoms
        return [atom for atom in operand.atoms if atom in result and atom not in other]

    @property
    def summed(self) -> list[Atom]:
        result = self.result.atoms
        every = dict.fromkeys(self.lhs.all_atoms + self.rhs.all_atoms)
        return [atom for atom in every if atom not in result]

    @property
    def computed(self) -> list[Atom]:
        """The result's atoms, without those along which it only repeats."""
        varying = self.lhs.atoms + self.rhs.atoms + (self.bias.atoms if self.bias else [])
        return [atom for atom in self.result.atoms if atom in varying or atom.is_paired]

    def operand_atoms(self, operand: Side) -> list[Atom]:
        """The axes to give `bmm`. A repeat stays only if it is summed, paired or the bias's own."""
        varying = self.lhs.atoms + self.rhs.atoms
        needed = self.summed + [atom for atom in self.computed if atom not in varying]
        kept = [atom for atom in leaves(operand.repeats) if atom.is_paired or atom in needed]
        return kept + operand.atoms

    def emit(self, build: Builder) -> SSAValue:
        """One `bmm`, with an axis for each atom of `computed`."""
        operands = (self.lhs, self.rhs)
        tensors = [*map(self.operand_atoms, operands), self.computed]
        rejoined = self._rejoined(tensors)
        values, names = [], _name([atom for atom in flatten(tensors) if atom not in rejoined])

        def shape(atoms: list[Atom]) -> list[Dim]:
            dims: list[Dim] = []
            for atom in atoms:
                dims.append(dims.pop() * atom.size if atom in rejoined else atom.size)
            return dims

        for operand, atoms in zip(operands, tensors, strict=False):
            own = operand.atoms
            value = build.reshape(operand.value, shape(own))
            values.append(build.broadcast(value, shape(atoms), range(len(atoms) - len(own))))
        lhs, rhs, result = ("".join(names.get(atom, "") for atom in atoms) for atoms in tensors)
        pairing = "".join(names[atom] for atom in self.pairing)
        bias = None
        if self.bias:
            own, whole = (
                [a for a in t if a not in rejoined] for t in (self.bias.atoms, tensors[2])
            )
            bias = build.reshape(self.bias.value, shape(self.bias.atoms))
            bias = build.permute(bias, [own.index(atom) for atom in whole if atom in own])
            new_axes = [axis for axis, atom in enumerate(whole) if atom not in own]
            bias = build.broadcast(bias, shape(tensors[2]), new_axes)
        return build.bmm(values[0], values[1], f"{lhs},{rhs}->{result}", self.plan, pairing, bias)

    def _rejoined(self, tensors: Sequence[list[Atom]]) -> set[Atom]:
        """The atoms that can rejoin the one before them, since no tensor parts the two."""
        sides = [self.lhs.groups, self.rhs.groups, [self.computed]]
        if self.bias:
            sides, tensors = [*sides, self.bias.groups], [*tensors, self.bias.atoms]
        neighbours = [{p for group in side for p in pairwise(leaves(group))} for side in sides]
        return {
            inner
            for outer, inner in set().union(*neighbours)
            if not (outer.is_paired or inner.is_paired)
            and all(
                (outer, inner) in pairs or not (outer in atoms or inner in atoms)
                for pairs, atoms in zip(neighbours, tensors, strict=True)
            )
        }

    def as_result(self, build: Builder, value: SSAValue) -> SSAValue:
        """`value`, whose elements follow `computed`, in the shape of the result."""
        if self.computed != self.result.atoms:
            value = Side(value, [self.computed]).arranged(build, self.result.atoms)
        return build.reshape(value, shape_of(self.result.value))


def _name(atoms: Sequence[Atom]) -> dict[Atom, str]:
    taken = {atom.letter for atom in atoms}
    unused = (letter for letter in string.ascii_letters if letter not in taken)
    return {atom: atom.letter or next(unused) for atom in dict.fromkeys(atoms)}
