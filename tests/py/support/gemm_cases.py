"""Launches one GEMM on tensors of any strides, on any target, and checks it against float64."""

import random
from dataclasses import dataclass, field, replace
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import torch

from idxc.dialects.dtypes import DTYPES
from idxc.dialects.launches import GemmOp
from idxc.dialects.sizes import Size
from idxc.program.artifact import (
    Function,
    Kernel,
    Launch,
    Member,
    PlanSlot,
    Program,
    SizeSlot,
    TensorSlot,
    View,
)
from idxc.runtime.host import load_functions
from idxc.targets import find_target

GUARD = 40
EPSILON = {"f16": 2**-10, "bf16": 2**-7, "f32": 2**-23, "f64": 2**-52}


@dataclass
class Case:
    layout: str
    sizes: dict[str, int]
    dtype: str = "f32"
    pairing: str = ""
    # For each tensor: its letters from outermost to innermost in memory.
    memory: tuple[str, ...] = ()
    # Leaves gaps, and gives operands strides of 0, at random.
    scramble: random.Random | None = field(default=None, repr=False)
    scales: tuple[float, float] = (1, 1)  # of the operands' values
    bias: str | None = None  # the letters along which a bias varies, if there is one

    @property
    def letters(self):
        return tuple(self.layout.replace("->", ",").split(","))

    @property
    def launched(self):
        """The numbers of a launch's tensors, of which the bias is 3."""
        return (0, 1, 2) if self.bias is None else (3, 0, 1, 2)


def strided(case, number, device):
    """A view with NaN in every gap and on both sides, so that a stray read shows."""
    letters, rng = case.letters[min(number, 2)], case.scramble
    order = case.memory[min(number, 2)] if case.memory else letters
    if rng and not case.memory:
        order = rng.sample(letters, len(letters))
    strides, reach = {}, 1
    for letter in reversed(order):
        if rng and rng.random() < 0.15:
            reach = reach * rng.choice([1, 2]) + rng.choice([0, 1, 3])
        strides[letter] = 0 if rng and number < 2 and rng.random() < 0.08 else reach
        if number == 3 and letter not in case.bias:
            strides[letter] = 0
        reach *= max(case.sizes[letter], 1) if strides[letter] else 1
    dtype = getattr(torch, DTYPES[case.dtype].torch_name)
    buffer = torch.full([reach + 2 * GUARD], torch.nan, dtype=dtype, device=device)
    shape, steps = [case.sizes[x] for x in letters], [strides[x] for x in letters]
    offset = GUARD - (rng.randrange(4) if rng else 8)
    if number != 2:
        own = [size if step else 1 for size, step in zip(shape, steps, strict=True)]
        buffer.as_strided(own, steps, offset).copy_(torch.randn(own)).mul_(
            (*case.scales, 1, 1)[number]
        )
    return buffer, buffer.as_strided(shape, steps, offset)


def plan_of(index, segments, target):
    keys, order = index.sort(stable=True)
    offsets = torch.searchsorted(keys, torch.arange(segments + 1, device=index.device))
    order, keys, offsets = (t if len(index) % 2 else t.int() for t in (order, keys, offsets))
    if target != "cpu":
        return import_module("idxc.runtime.gpu").Plan(order, keys, offsets)
    addresses = {"order": order.data_ptr(), "offsets": offsets.data_ptr()}
    sizes = {"entries": len(index), "segments": segments}
    return SimpleNamespace(
        **addresses, **sizes, wide=order.dtype == torch.int64, alive=(order, offsets)
    )


def kernel_of(case, target):
    layout = "{},{}->{}".format(*case.letters)
    fields = {"pairing": case.pairing, "element": case.dtype, "biased": case.bias is not None}
    gemm = GemmOp.make(None, sym_name="gemm", layout=layout, **fields)
    source = import_module(f"idxc.codegen.{target}").print_gemm(gemm)
    return Kernel("gemm", "gemm", "", source.text + source.footer, source.details, source.header)


def numbers_of(case, views):
    sizes = [case.sizes[letter] for letter in dict.fromkeys("".join(case.letters))]
    return (*(n for view in views for n in (view.storage_offset(), *view.stride())), *sizes)


def function_of(case, buffers):
    """It takes the buffers, every one of the launch's numbers, and any plan."""
    dtype, letters = DTYPES[case.dtype], dict.fromkeys("".join(case.letters))
    views = tuple(
        View(
            n,
            Size.named(f"offset{n}"),
            tuple(map(Size.named, own)),
            tuple(Size.named(f"{letter}{n}") for letter in own),
        )
        for n, own in enumerate(case.letters[min(number, 2)] for number in case.launched)
    )
    member = Member(views, tuple(map(Size.named, letters)), 0 if case.pairing else None, ())
    slots = [
        TensorSlot(n, dtype, tuple(Size.named(f"axis{n}_{k}") for k in range(buffer.dim())))
        for n, buffer in enumerate(buffers)
    ]
    slots += map(SizeSlot, member.numbers)
    slots += [PlanSlot(0, *map(Size.named, case.pairing))] if case.pairing else []
    return Function("main", tuple(slots), (Launch("gemm", (member,)),), ())


def load(case, buffers, target):
    architecture, function = find_target(target).architecture.name, function_of(case, buffers)
    program = Program(target, architecture, True, (function,), (kernel_of(case, target),))
    return load_functions(program)["main"]


def launch(case, buffers, views, index=None, target="cpu", loaded=None):
    plans = (plan_of(index, case.sizes[case.pairing[1]], target),) if case.pairing else ()
    (loaded or load(case, buffers, target))(*buffers, *numbers_of(case, views), *plans)


def extended_einsum(layout, *operands):
    product = np.einsum(layout, *(x.cpu().numpy().astype(np.longdouble) for x in operands))
    return torch.tensor(np.array(product, np.float64), device=operands[0].device)


def expected(case, lhs, rhs, index, einsum=torch.einsum):
    if not case.pairing:
        return einsum(case.layout, lhs, rhs)
    entry, segment = case.pairing
    by_entry = case.layout.replace(segment, entry)
    operands = [
        operand.index_select(letters.index(segment), index) if segment in letters else operand
        for operand, letters in zip((lhs, rhs), case.letters, strict=False)
    ]
    product, result = einsum(by_entry, *operands), case.letters[2]
    if segment not in result:
        return product
    total = product.new_zeros([case.sizes[letter] for letter in result])
    return total.index_add(result.index(segment), index, product)


def check(case, target="cpu", device="cpu", loaded=None):
    """Returns the result, which is the same on each call with an equal case."""
    torch.manual_seed(0)
    buffers, views = zip(*(strided(case, number, device) for number in case.launched), strict=True)
    index = None
    if case.pairing:
        entries, segments = (case.sizes[letter] for letter in case.pairing)
        index = (torch.rand(entries) ** 4 * segments).long().to(device)  # segment 0 is hot
    launch(case, buffers, views, index, target, loaded)
    *bias, lhs, rhs, found = (view.double() for view in views)
    wanted, scale = expected(case, lhs, rhs, index), expected(case, lhs.abs(), rhs.abs(), index)
    wanted, scale = sum(bias, wanted), sum(map(abs, bias), scale)
    # Sums are in f32 or f64 and round once; the last term covers f16's subnormals.
    summing = 32 * EPSILON[DTYPES[case.dtype].computed.name] * scale
    bound = summing + EPSILON[case.dtype] * (wanted.abs() / 2 + 2**-14)
    if case.dtype == "f64" and ((found - wanted).abs() > bound).any():
        wanted = expected(case, lhs, rhs, index, extended_einsum)  # torch's own sum may be at fault
    assert bool(((found - wanted).abs() <= bound).all()), case
    assert int(buffers[-1].isnan().logical_not().sum()) == found.numel(), f"stray write: {case}"
    return found


def random_case(seed, dtype, sizes=(0, 1, 1, 2, 3, 5, 8, 16, 17, 33, 50, 70), budget=400_000):
    """Up to two letters in each role, with a plan half of the time."""
    rng = random.Random(seed)
    batch, m, n, k = (role[: rng.choice([0, 1, 1, 1, 2])] for role in ("ab", "mp", "nq", "kl"))
    tensors, pairing = [batch + m + k, batch + k + n, batch + m + n], ""
    if rng.random() < 0.4:
        holder, pairing = rng.randrange(3), "es"
        tensors = [pairing[number == holder] + own for number, own in enumerate(tensors)]
    chosen, volume = {}, 1
    letters = list(dict.fromkeys("".join(tensors)))
    for letter in rng.sample(letters, len(letters)):
        allowed = [size for size in sizes if size * volume <= budget and (size or seed % 4 == 0)]
        chosen[letter] = max(rng.choice(allowed), int(letter == "s"))
        volume *= max(chosen[letter], 1)
    return Case("{},{}->{}".format(*tensors), chosen, dtype, pairing, scramble=rng)


def with_biases(case):
    """The case with a bias along each letter, along all and along none, if it can have one."""
    result = case.letters[2]
    takes_bias = not case.pairing or case.pairing[1] not in result
    return [replace(case, bias=own) for own in dict.fromkeys([*result, result, ""]) if takes_bias]


def gpu_cases(dtype):
    """One for each way through the GPU kernels. A BLAS can take none of them."""
    heads = {"b": 2, "h": 3, "q": 40, "k": 24, "d": 48}
    typed = {"e": 1100, "s": 5, "k": 16, "n": 24}
    return [
        Case("bqhd,bkhd->bhqk", heads, dtype),
        Case("bhqk,bqhd->bkhd", heads, dtype),
        Case("mkb,knb->bmn", {"b": 40, "m": 5, "k": 7, "n": 19}, dtype),
        Case("bmk,bkn->bmn", {"b": 70, "m": 3, "k": 4, "n": 2}, dtype),
        Case("lmk,kln->mn", {"l": 19, "m": 9, "k": 33, "n": 17}, dtype),
        Case("ek,skn->en", typed, dtype, "es"),
        Case("ek,en->skn", typed | {"e": 1101}, dtype, "es"),
        Case("snk,ekm->enm", {"e": 90, "s": 40, "k": 5, "n": 7, "m": 3}, dtype, "es"),
        Case("ekm,ekn->smn", {"e": 200, "s": 40, "k": 5, "n": 7, "m": 3}, dtype, "es"),
    ]
