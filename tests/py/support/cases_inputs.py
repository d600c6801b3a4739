"""Argument types, and the inputs that a case is run on, both read from one signature.

A signature lists arguments between spaces:

    f32[N,8]      values                     f32[N]+       values between 0.5 and 2
    i32[E]<N      indices in [0, N)          i32[E]<±N     indices in [-N, N)
    i64[N+1]..E   offsets that end at E      size[N]       a size, passed as an int

Sizes whose names start with E count entries.
"""

import re
import zlib
from dataclasses import dataclass

import torch

from idxc.dialects.dtypes import DTYPES
from idxc.dialects.sizes import names_in, parse_size, substitute
from idxc.dialects.types import SizeType, tensor_type

SIZES = {"N": 11, "M": 7, "B": 2, "D": 5, "E": 37, "E2": 18, "E3": 5}
HOT_ENTRIES = 5000
# Either side of every likely wave width and chunk length.
RUN_LENGTHS = (1, 31, 33, 0, 64, 255, 257, 513, 1025)

_ARGUMENT = re.compile(r"(\w+)\[(.*)\](\+|<±|<|\.\.|)(.*)")


@dataclass(frozen=True)
class Parameter:
    type_name: str
    shape: tuple
    role: str
    bound: object

    @property
    def type(self):
        if self.type_name == "size":
            return SizeType(self.shape)
        return tensor_type(self.shape, DTYPES[self.type_name])

    @property
    def is_index(self):
        return self.role.startswith("<")


@dataclass(frozen=True)
class Inputs:
    label: str
    arguments: list
    entries: int
    bad_index: int | None = None  # that the call must refuse
    has_gradient: bool = True


def parse_signature(signature):
    parameters = []
    for text in signature.split():
        type_name, dims, role, bound = _ARGUMENT.fullmatch(text).groups()
        shape = tuple(parse_size(dim) for dim in dims.split(",") if dim)
        parameters.append(Parameter(type_name, shape, role, parse_size(bound or "0")))
    return parameters


def draw_argument(parameter, sizes, pattern, generator):
    shape = [substitute(dim, sizes) for dim in parameter.shape]
    if parameter.type_name == "size":
        return shape[0]
    dtype, bound = DTYPES[parameter.type_name], substitute(parameter.bound, sizes)
    if parameter.role == "..":
        index = _draw_index(torch.Size([bound]), shape[0] - 1, pattern, generator)
        values = torch.searchsorted(index.sort().values, torch.arange(shape[0]))
    elif parameter.is_index:
        values = _draw_index(torch.Size(shape), bound, pattern, generator)
        if parameter.role == "<±":
            values -= bound * torch.randint(2, shape, generator=generator)
    elif parameter.role == "+":
        values = 0.5 + 1.5 * torch.rand(shape, generator=generator, dtype=torch.float64)
    elif dtype.is_float:
        values = torch.randn(shape, generator=generator, dtype=torch.float64)
    else:
        lowest, highest = max(dtype.lowest, -100), min(dtype.highest, 200)
        values = torch.randint(lowest, highest + 1, shape, generator=generator)
    return values.to(getattr(torch, dtype.torch_name))


def _draw_index(shape, bound, pattern, generator):
    count = shape.numel()
    index = torch.randint(max(bound, 1), [count], generator=generator)
    if pattern == "runs":
        runs = torch.repeat_interleave(torch.tensor(RUN_LENGTHS)) % bound
        index = runs[torch.randperm(count, generator=generator) % len(runs)]
    elif pattern == "hot":
        index[torch.rand(count, generator=generator) < 0.9] = bound // 2
    elif bound > 3:
        index[(index == 0) | (index == 2)] = bound - 1  # which leaves two segments empty
    return index.reshape(shape)


def _misaligned(tensor):
    return tensor.new_zeros(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def _transposed(tensor):
    """Axes in reverse order in memory, with a gap after each element of a vector."""
    if tensor.dim() == 1:
        return tensor.new_zeros(2 * len(tensor))[::2].copy_(tensor)
    order = list(reversed(range(tensor.dim())))
    return tensor.permute(order).contiguous().permute(order)


def _expanded(tensor):
    if tensor.dim() == 0 or not tensor.is_floating_point():
        return tensor
    return tensor[..., :1].expand(tensor.shape)


VIEWS = {"misaligned": _misaligned, "transposed": _transposed, "stride 0": _expanded}


def with_special_values(tensor):
    if tensor.is_floating_point() and tensor.numel() > 8:
        special = torch.tensor([torch.nan, torch.inf, -torch.inf], dtype=tensor.dtype)
        tensor.view(-1)[[1, tensor.numel() // 2, -2]] = special
    return tensor


def make_inputs(name, parameters, size_sets, hot, special):
    """Ordinary inputs for each set of sizes, and then the awkward ones."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    names = names_in(*(dim for parameter in parameters for dim in parameter.shape))
    counts = [name for name in names if name.startswith("E")]
    usual = {**SIZES, **size_sets[0]}

    def draw(label, changes=(), pattern="", view=lambda tensor: tensor, **facts):
        sizes = {**usual, **dict(changes)}
        drawn = [draw_argument(parameter, sizes, pattern, generator) for parameter in parameters]
        arguments = [a if isinstance(a, int) else view(a) for a in drawn]
        return Inputs(label, arguments, max((sizes[name] for name in counts), default=0), **facts)

    for sizes in size_sets:
        yield draw(f"sizes {sizes}" if sizes else "ordinary", sizes)
    for label, view in VIEWS.items():
        yield draw(label, view=view)
    if counts:
        yield draw("no entries", dict.fromkeys(counts, 0))
        yield draw("one entry", dict.fromkeys(counts, 1))
    if hot:
        yield draw("no rows", dict.fromkeys([*counts, "N"], 0))
        yield draw("runs that cross chunks", {"E": sum(RUN_LENGTHS)}, "runs")
        yield draw("one hot row", {"E": HOT_ENTRIES}, "hot")
    if special:
        yield draw("nan and inf", view=with_special_values, has_gradient=False)
    for number, parameter in enumerate(parameters):
        if parameter.is_index:
            bound = substitute(parameter.bound, usual)
            below = [-bound - 1 if parameter.role == "<±" else -1] * (parameter.type_name != "ui8")
            for value in (bound, *below):
                inputs = draw(f"index {value} in argument {number}", bad_index=value)
                index = inputs.arguments[number].view(-1)
                index[len(index) // 2] = value
                yield inputs
