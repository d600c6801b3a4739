"""A tape: instructions for `executor.c`, recorded by running Python on traced integers.

Arithmetic on a traced integer is written to its tape. A comparison answers for the values in hand,
and writes a guard. So the code that sizes a launch is ordinary Python, and its tape serves every
later call for which those comparisons come out the same.
"""

from __future__ import annotations

import operator
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import IntEnum, auto
from functools import reduce
from typing import Any, TypeAlias

from idxc.dialects.sizes import Dim


class Op(IntEnum):
    """An *operand* is a constant or a register. A *slot* is a place in the call's list of values,
    and an *object* a place among the tape's. A *list* is a count, and then that many operands.
    """

    # register, operand, operand. Division floors, and by zero gives zero.
    ADD, SUBTRACT, MULTIPLY, DIVIDE, REMAINDER = (auto(), auto(), auto(), auto(), auto())
    AND, OR, SHIFT, IS_LESS = auto(), auto(), auto(), auto()
    # operand, operand: guards, which end the tape unless they hold
    EQUAL, UNEQUAL, LESS, AT_MOST = auto(), auto(), auto(), auto()
    LOAD = auto()  # register, operand: the host's word at that address
    SKIP = auto()  # operand, count: passes over that many words if the operand is zero
    ADDRESS = auto()  # register, slot: of the tensor's first element
    BOX = auto()  # slot, operand
    ALLOCATE = auto()  # slot, dtype's object, shape's list, strides' list: unless the slot is full
    MOVE = auto()  # slot, slot: the second to the first
    FREE = auto()  # slot
    VIEW = auto()  # slot, source's slot, offset's operand, shape's list, strides' list
    PRODUCT = auto()  # function's object, a count, and the slots of any bias, A, B and `out`
    CALL = auto()  # object, arguments' list, count, registers: takes the values first
    LAUNCH = auto()  # kernel's object, its record's address, grid's operands, count, pairs to add
    STEP = auto()  # objects: a list of tapes, and what gives another when all their guards fail


class Register(IntEnum):
    """The first registers. The sizes and strides that the arguments bind come next."""

    STREAM = 0
    IS_PROFILING = auto()
    IS_PLAIN = auto()  # no gradient is being recorded, and no buffer is the caller's
    SCRATCH = auto()  # its address
    SCRATCH_BYTES = auto()


Tape: TypeAlias = tuple[bytes, tuple[Any, ...]]  # its first word is the count of registers

_ARITHMETIC: dict[Op, Callable[[int, int], int]] = {
    Op.ADD: operator.add,
    Op.SUBTRACT: operator.sub,
    Op.MULTIPLY: operator.mul,
    Op.DIVIDE: lambda a, b: a // b if b else 0,
    Op.REMAINDER: lambda a, b: a % b if b else 0,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.SHIFT: operator.rshift,
    Op.IS_LESS: lambda a, b: int(a < b),
}
_IDENTITIES = {Op.ADD: 0, Op.SUBTRACT: 0, Op.MULTIPLY: 1, Op.OR: 0, Op.SHIFT: 0}
_COMMUTING = (Op.ADD, Op.MULTIPLY, Op.AND, Op.OR)


def _operator(op: Op, is_reflected: bool = False) -> Callable[[Traced, Any], Any]:
    if is_reflected:
        return lambda self, other: self.trace.apply(op, other, self)
    return lambda self, other: self.trace.apply(op, self, other)


class Traced:
    """An integer in a register. Asking for a plain `int` ties the tape to its present value."""

    __slots__ = ("register", "trace", "value")

    def __init__(self, trace: Trace, register: int, value: int) -> None:
        self.trace, self.register, self.value = trace, register, value

    __add__ = __radd__ = _operator(Op.ADD)
    __mul__ = __rmul__ = _operator(Op.MULTIPLY)
    __and__ = __rand__ = _operator(Op.AND)
    __or__ = __ror__ = _operator(Op.OR)
    __sub__, __rsub__ = _operator(Op.SUBTRACT), _operator(Op.SUBTRACT, True)
    __floordiv__, __rfloordiv__ = _operator(Op.DIVIDE), _operator(Op.DIVIDE, True)
    __mod__, __rmod__ = _operator(Op.REMAINDER), _operator(Op.REMAINDER, True)
    __rshift__ = _operator(Op.SHIFT)

    def __lshift__(self, bits: int) -> Any:
        return self * (1 << bits)

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, int | Traced) and self.trace.is_equal(self, other)

    def __lt__(self, other: Any) -> bool:
        return self.trace.is_less(self, other)

    def __gt__(self, other: Any) -> bool:
        return self.trace.is_less(other, self)

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        self.trace.is_equal(self, self.value)
        return self.value

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return repr(self.value)


def value_of(number: Any) -> int:
    """Its present value, with no guard. Only a choice that is right for any value may use it."""
    value: int = number.value if type(number) is Traced else number
    return value


# These four write no guard. With one for each member, a group would have a layout for each pattern.


def exceeds(a: int, b: int) -> int:
    """1 or 0."""
    traced: Any = a if isinstance(a, Traced) else b
    return traced.trace.apply(Op.IS_LESS, b, a) if isinstance(traced, Traced) else int(a > b)


def select(condition: int, a: int, b: int) -> int:
    return b + condition * (a - b)


def largest(*numbers: int) -> int:
    return reduce(lambda a, b: select(exceeds(a, b), a, b), numbers)


def smallest(*numbers: int) -> int:
    return reduce(lambda a, b: select(exceeds(a, b), b, a), numbers)


def operand(number: Any) -> int:
    """The lowest bit tells a constant from a register."""
    return number.register << 1 if type(number) is Traced else int(number) << 1 | 1


def listed(numbers: Sequence[Any]) -> list[int]:
    return [len(numbers), *map(operand, numbers)]


class Trace:
    """A tape that is being written. Its traced integers are typed `Any`, and pass for ints."""

    def __init__(self, registers: Sequence[int]) -> None:
        """`registers` holds the values of those that are set before the tape runs."""
        self._given, self.registers = registers, len(registers)
        self._words: list[int] = []
        self._objects: list[Any] = []
        self._known: dict[tuple[int, int, int], Traced | None] = {}
        self._sizes: dict[Dim, Any] = {}
        self._pinned: dict[int, int] = {}  # the registers that a guard holds to a constant

    def finish(self) -> Tape:
        return array("q", [self.registers, *self._words]).tobytes(), tuple(self._objects)

    def write(self, op: Op, *words: int) -> None:
        self._words += (op, *words)

    def hold(self, thing: object) -> int:
        self._objects.append(thing)
        return len(self._objects) - 1

    def given(self, register: int) -> Any:
        return Traced(self, register, self._given[register])

    def fresh(self, value: int = 0) -> Any:
        self.registers += 1
        return Traced(self, self.registers - 1, value)

    def assign(self, register: int, number: Any) -> None:
        self.write(Op.ADD, register, operand(number), operand(0))

    def call(
        self, function: Callable[..., Any], given: Sequence[Any] = (), into: Sequence[int] = ()
    ) -> None:
        """`function` takes the values and these numbers, and gives one for each register."""
        self.write(Op.CALL, self.hold(function), *listed(given), len(into), *into)

    @contextmanager
    def only_if(self, condition: Any) -> Iterator[None]:
        """Decided on each run. Arithmetic must be done before, or its register may stay unset."""
        self.write(Op.SKIP, operand(condition), 0)
        start, registers = len(self._words), self.registers
        yield
        assert registers == self.registers
        self._words[start - 1] = len(self._words) - start

    def size(self, dim: Dim, names: Mapping[str, int]) -> Any:
        """`names` gives each name's register."""
        if isinstance(dim, int):
            return dim
        if (found := self._sizes.get(dim)) is None:

            def factor(f: Any) -> Any:
                if isinstance(f, str):
                    return Traced(self, names[f], self._value(names[f]))
                return self.apply(
                    Op.DIVIDE, *(self.size(d, names) for d in (f.dividend, f.divisor))
                )

            terms = (reduce(operator.mul, map(factor, factors), k) for factors, k in dim.terms)
            found = self._sizes[dim] = sum(terms)
        return found

    def _value(self, register: int) -> int:
        return self._given[register] if register < len(self._given) else 0

    def _settled(self, number: Any) -> Any:
        return self._pinned.get(number.register, number) if type(number) is Traced else number

    def apply(self, op: Op, a: Any, b: Any) -> Any:
        a, b = self._settled(a), self._settled(b)
        if type(a) is not Traced:
            if type(b) is not Traced:
                return _ARITHMETIC[op](a, b)
            if op in _COMMUTING:
                a, b = b, a
        if type(b) is not Traced:
            b = operator.index(b)
            if op in (Op.DIVIDE, Op.REMAINDER) and b > 0 and not b & (b - 1):
                op, b = (Op.SHIFT, b.bit_length() - 1) if op is Op.DIVIDE else (Op.AND, b - 1)
            if b == _IDENTITIES.get(op):
                return a
            if b == 0 and op in (Op.MULTIPLY, Op.AND):
                return 0
        key = (op, operand(a), operand(b))
        if (found := self._known.get(key)) is None:
            found = self._known[key] = self.fresh(_ARITHMETIC[op](value_of(a), value_of(b)))
            self.write(op, found.register, *key[1:])
        return found

    def _guard(self, op: Op, a: Any, b: Any) -> None:
        key = (op, operand(self._settled(a)), operand(self._settled(b)))
        if key[1] != key[2] and not key[1] & key[2] & 1 and key not in self._known:
            self._known[key] = None
            self._words += key

    def is_equal(self, a: Traced, b: Any) -> bool:
        holds = a.value == value_of(b)
        self._guard(Op.EQUAL if holds else Op.UNEQUAL, a, b)
        if holds and type(b) is not Traced:
            self._pinned[a.register] = a.value
        return holds

    def is_same(self, a: Any, b: Any) -> bool:
        """Whether they are equal on every run, so that no guard is needed."""
        return operand(self._settled(a)) == operand(self._settled(b))

    def is_less(self, a: Any, b: Any) -> bool:
        if holds := value_of(a) < value_of(b):
            self._guard(Op.LESS, a, b)
        else:
            self._guard(Op.AT_MOST, b, a)
        return holds
