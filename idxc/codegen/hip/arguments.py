"""What the host passes to one device function. It gets a word for each thing that it names."""

from __future__ import annotations

from collections.abc import Iterable

from xdsl.ir import SSAValue

from idxc.codegen.c_family import C_TYPES
from idxc.codegen.printer import KernelInfo
from idxc.dialects.schedule import element_of

_MASK_BITS = 62


class PackedAccesses:
    """Numbers the accesses that need the host's word on their strides and alignment."""

    def __init__(self) -> None:
        self._bits: dict[object, int] = {}

    def bit(self, access: object) -> int:
        """Past the mask's width accesses share bits, which is safe."""
        return self._bits.setdefault(access, len(self._bits) % _MASK_BITS)


class Arguments:
    def __init__(self, kernel: KernelInfo, accesses: PackedAccesses) -> None:
        self._kernel, self._accesses = kernel, accesses
        self._declared: dict[str, tuple[str, tuple[str, int]]] = {}
        self.packed: set[tuple[int, ...]] = set()  # as `idxc.runtime.hip.geometry.Part` has them

    def _word(self, name: str, source: str, number: int = 0, kind: str = "i64") -> str:
        self._declared.setdefault(name, (kind, (source, number)))
        return name

    def buffer(self, buffer: SSAValue) -> str:
        """The address of a view's first element."""
        kernel = self._kernel
        kind = f"{'' if buffer in kernel.written else 'const '}{C_TYPES[element_of(buffer)]}*"
        return self._word(kernel.names[buffer], "buffer", kernel.buffers.index(buffer), kind)

    def stride(self, buffer: SSAValue, dimension: int) -> str:
        kernel = self._kernel
        return self._word(
            kernel.stride(buffer, dimension), "number", kernel.stride_number(buffer, dimension)
        )

    def size(self, size: int) -> str:
        return self._word(f"size{size}", "number", self._kernel.first_size + size)

    def extent(self, axis: int) -> str:
        width = self._kernel.widths[axis]
        return self.size(axis) if width is None else str(width)

    def derived(self, name: str) -> str:
        """A number that the host works out: `site`, `scratch`, or one of a `Grid`'s."""
        return self._word(name, name)

    def plan(self) -> str:
        for number, array in enumerate(("order", "keys", "offsets")):
            self._word(array, "plan", number)
        self.size(self._kernel.segment)
        return "plan"

    def is_packed(
        self, buffer: SSAValue, alignment: int, walked: int, others: Iterable[int]
    ) -> str:
        """A test that the stride of `walked` is 1, and that no other breaks the alignment."""
        strides = (self._kernel.stride_number(buffer, dimension) for dimension in (walked, *others))
        access = (self._kernel.buffers.index(buffer), alignment, *strides)
        bit = self._accesses.bit((self._kernel, access))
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
            lines.append(f"const Plan plan = {{order, keys, offsets, size{self._kernel.segment}}};")
        return lines
