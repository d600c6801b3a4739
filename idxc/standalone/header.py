"""The C header. Parameters are named in comments, where no macro or keyword can clash."""

from __future__ import annotations

from collections.abc import Iterator
from string import Template

from idxc.codegen.text import packaged_text
from idxc.dialects.dtypes import BOOL, DType
from idxc.dialects.sizes import format_shape, substitute
from idxc.program.artifact import SizeSlot, TensorSlot
from idxc.standalone.interface import Entry, Interface


def header_for(interface: Interface) -> str:
    prefix, lines = interface.prefix, []
    for entry in interface.entries:
        lines += ["", f"/* {entry.summary} */", f"{prefix}_status {prefix}_{entry.name}("]
        rows = [(f"{prefix}_handle *", ""), *parameters_of(entry)]
        for number, (kind, meaning) in enumerate(rows, 1):
            text = kind + ("," if number < len(rows) else ");")
            lines.append(f"    {text:18} /* {meaning} */" if meaning else f"    {text}")
    template = Template(packaged_text(__package__, "template.h"))
    return template.substitute(name=prefix, NAME=prefix.upper(), functions="\n".join(lines))


def parameters_of(entry: Entry) -> Iterator[tuple[str, str]]:
    """Each one's C type and meaning: the sizes, the inputs, the results, and their data sizes."""

    def shaped(name: str, slot: TensorSlot) -> str:
        shape = format_shape(substitute(dim, entry.fixed_sizes) for dim in slot.shape)
        return f"{name}: {slot.dtype}{shape}"

    yield from (("int64_t", name) for name in entry.sizes)
    yield from ((f"const {_c_type(s.dtype)} *", shaped(name, s)) for name, s in entry.inputs)
    for name, slot in zip(entry.results, entry.function.results, strict=True):
        if isinstance(slot, TensorSlot):
            yield f"{_c_type(slot.dtype)} *", shaped(name, slot)
        elif isinstance(slot, SizeSlot):
            yield "int64_t *", f"{name}: the size {slot.size}"
    yield from (
        ("int64_t *", f"{name}: its room, and then its value") for name in entry.found_sizes
    )


def _c_type(dtype: DType) -> str:
    if dtype.is_float:
        return {2: "uint16_t", 4: "float", 8: "double"}[dtype.itemsize]
    return "uint8_t" if dtype == BOOL else f"{dtype.torch_name}_t"
