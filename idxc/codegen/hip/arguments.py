"""What the host passes to one device function. It gets a word for each thing that it names."""

from __future__ import annotations

from collections.abc import Iterable

from idxc.codegen.c_family import C_TYPES
from idxc.codegen.kernel import Fused

_MASK_BITS = 62


class PackedAccesses:
    """Numbers the accesses that need the host's word on their strides and alignment."""

    def __init__(self) -> None:
        self._bits: dict[object, int] = {}

    def bit(self, access: object) -> int:
        """Past the mask's width accesses share bits, which is safe."""
        return self._bits.setdefault(access, len(self._bits) % _MASK_BITS)


class Arguments:
    def __init__(self, fused: Fused, accesses: PackedAccesses) -> None:
        self._fused, self._accesses = fused, accesses
        self._declared: dict[str, tuple[str, tuple[str, int]]] = {}
        self.packed: set[tuple[int, ...]] = set()  # as `idxc.runtime.hip.geometry.Part` has them

    def _word(self, name: str, source: str, number: int = 0, kind: str = "i64") -> str:
        self._declared.setdefault(name, (kind, (source, number)))
        return name

    def _first_number(self, buffer: int) -> int:
        return sum(1 + earlier.rank for earlier in self._fused.buffers[:buffer])

    def buffer(self, number: int) -> str:
        """The address of a view's first element."""
        buffer = self._fused.buffers[number]
        kind = f"{'' if buffer.is_written else 'const '}{C_TYPES[buffer.dtype]}*"
        return self._word(self._buffer_name(number), "buffer", number, kind)

    def _buffer_name(self, number: int) -> str:
        return f"{'out' if self._fused.buffers[number].is_written else 'in'}{number}"

    def stride(self, buffer: int, dimension: int) -> str:
        name = f"{self._buffer_name(buffer)}_stride{dimension}"
        return self._word(name, "number", self._first_number(buffer) + 1 + dimension)

    def size_number(self, size: int) -> int:
        return self._first_number(len(self._fused.buffers)) + size

    def size(self, size: int) -> str:
        return self._word(f"size{size}", "number", self.size_number(size))

    def extent(self, axis: int) -> str:
        width = self._fused.widths[axis]
        return self.size(axis) if width is None else str(width)

    def derived(self, name: str) -> str:
        """A number that the host works out: `site`, `split`, `strands` or `scratch`."""
        return self._word(name, name)

    def plan(self) -> str:
        for number, array in enumerate(("order", "keys", "offsets")):
            self._word(array, "plan", number)
        self.size(*self._fused.axes_of("segment"))
        return "plan"

    def is_packed(self, buffer: int, alignment: int, walked: int, others: Iterable[int]) -> str:
        """A test that the stride of `walked` is 1, and that no other breaks the alignment."""
        strides = (self._first_number(buffer) + 1 + dimension for dimension in (walked, *others))
        access = (buffer, alignment, *strides)
        bit = self._accesses.bit((self._fused, access))
        self.packed.add((bit, *access))
        return f"IDX_PACKED({bit})"

    @property
    def sources(self) -> list[tuple[str, int]]:
        return [source for _, source in self._declared.values()]

    def declarations(self) -> list[str]:
        lines = []
        for word, (name, (kind, (source, _))) in enumerate(self._declared.items()):
            if source == "buffer":
                lines.append(f"{kind} const {name} = ({kind})words[{word}];")
            elif source in ("plan", "scratch"):
                lines.append(f"const i64 {name} = words[{word}];")
            else:
                lines.append(f"const i64 {name} = idx_number(words[{word}]);")
        if "order" in self._declared:
            [segment] = self._fused.axes_of("segment")
            lines.append(f"const Plan plan = {{order, keys, offsets, size{segment}}};")
        return lines
