"""Launches the C GEMM."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from idxc.dialects.dtypes import BF16, F16, DType
from idxc.errors import ArgumentError
from idxc.program.artifact import Kernel, Launch
from idxc.runtime.blas import BlasCall, blas_call, blas_runner
from idxc.runtime.cpu.threads import thread_count
from idxc.runtime.cpu.toolchain import cpu_info, load_library
from idxc.runtime.driver import Launcher, Plan
from idxc.runtime.gemm_layout import (
    REMEMBERED_LAYOUTS,
    A,
    B,
    C,
    Layout,
    Signature,
    extent,
    places_of,
)

_MATRIX_UNITS = {BF16: {"amx_bf16", "bf16"}, F16: {"amx_fp16"}}  # as /proc/cpuinfo names them


def make_launcher(driver: object, kernel: Kernel, launch: Launch) -> Launcher:
    signature = Signature(kernel)
    for_any_rows = _ForAnyRows(kernel, signature)

    @lru_cache(maxsize=REMEMBERED_LAYOUTS)
    def prepare(numbers: tuple[int, ...]) -> Callable[..., None]:
        if run := for_any_rows(numbers):
            return run
        layout = signature.layout(numbers)
        if layout.is_empty:
            return lambda *arguments: None
        if call := _call_for_blas(layout, signature.dtype):
            return blas_runner(layout, call)
        layout = oriented(layout)
        return _own_kernel(kernel, numbers_of(layout), layout.is_swapped, layout.has_bias)

    def launcher(
        tensors: tuple[Tensor, ...], numbers: tuple[int, ...], plans: tuple[Plan, ...]
    ) -> None:
        prepare(numbers)(*tensors, *plans)

    return launcher


class _Typical(NamedTuple):
    numbers: array[int]
    slopes: list[tuple[int, int]]  # the places of those that grow with each row, and by how much
    is_swapped: bool


class _ForAnyRows:
    """A minibatch has a new count of rows on each step, and an expert's rows a new offset too.

    Working out a layout takes longer than a small GEMM. So it is done for the next power of two,
    and its numbers are then corrected.
    """

    def __init__(self, kernel: Kernel, signature: Signature) -> None:
        self.kernel, self.signature = kernel, signature
        self.free_size = lru_cache(maxsize=REMEMBERED_LAYOUTS)(signature.free_size)
        self.numbers_for = lru_cache(maxsize=REMEMBERED_LAYOUTS)(self._numbers_for)

    def __call__(self, numbers: tuple[int, ...]) -> Callable[..., None] | None:
        typical, places = [*numbers], self.signature.offset_places
        for place in places:
            typical[place] = 0
        free = self.free_size(tuple(typical[: self.signature.first_size]))
        if free is None or numbers[free] < 2:
            return None
        typical[free] = 1 << numbers[free].bit_length()
        if (found := self.numbers_for(tuple(typical), free)) is None:
            return None
        is_swapped, corrected = found.is_swapped, found.numbers[:]
        for place, slope in found.slopes:
            corrected[place] -= slope * (typical[free] - numbers[free])
        for tensor, place in enumerate(places_of(is_swapped, self.signature.has_bias)):
            corrected[tensor] = numbers[places[place]]
        return _own_kernel(self.kernel, corrected, is_swapped, self.signature.has_bias)

    def _numbers_for(self, numbers: tuple[int, ...], free: int) -> _Typical | None:
        signature = self.signature
        try:
            layout = signature.layout(numbers)
        except ArgumentError:  # The caller raises it again, with the true sizes.
            return None
        if layout.is_empty or _call_for_blas(layout, signature.dtype):
            return None
        larger = signature.layout((*numbers[:free], numbers[free] + 1, *numbers[free + 1 :]))
        if oriented(layout) is not layout:
            layout, larger = layout.transposed(), larger.transposed()
        pairs = enumerate(zip(numbers_of(layout), numbers_of(larger), strict=True))
        slopes = [(place, high - low) for place, (low, high) in pairs if high != low]
        return _Typical(array("q", numbers_of(layout)), slopes, layout.is_swapped)


def _call_for_blas(layout: Layout, dtype: DType) -> BlasCall | None:
    call = blas_call(layout)
    return call if call and _blas_is_faster(call, dtype) else None


def _blas_is_faster(call: BlasCall, dtype: DType) -> bool:
    """Only on large matrices, and only where it is tuned for the processor or has a matrix unit."""
    info, (a, b, _) = cpu_info(), call.matrices
    smallest = min(a.rows, a.columns, b.columns)
    if call.count > 1:
        return False
    if not dtype.is_half:
        return smallest >= 192 and info.get("vendor_id") != "AuthenticAMD"
    # torch copies a half operand that has gaps.
    is_dense = all(
        matrix.leading == (matrix.rows if matrix.is_transposed else matrix.columns)
        and (call.batch.size == 1 or stride == matrix.rows * matrix.columns)
        for matrix, stride in zip(call.matrices, call.batch.strides, strict=False)
    )
    return smallest >= 32 and is_dense and has_matrix_unit(dtype)


def has_matrix_unit(dtype: DType) -> bool:
    """Whether the processor multiplies whole tiles of this type, which only the BLAS can use."""
    info = cpu_info()
    features = f"{info.get('flags', '')} {info.get('Features', '')}".split()
    return dtype.is_half and not _MATRIX_UNITS[dtype].isdisjoint(features)


@cache
def _entry_point(source: str) -> Any:
    function = load_library(source).idxc_gemm
    # The bias comes last, so that the kernel of an older folder can ignore it.
    address, number = ctypes.c_void_p, ctypes.c_int
    function.argtypes = [ctypes.c_char_p, *[address] * 5, number, number, address]
    return function


def oriented(layout: Layout) -> Layout:
    """The kernel's vectors run along n. Transpose the problem if that is estimated to cost less."""
    if layout.paired == "m":
        return layout
    return min(layout, layout.transposed(), key=_cycles)


def _cycles(layout: Layout) -> float:
    lanes, transposition = 16, 5
    m, vectors, k = extent(layout.m), -(-extent(layout.n) // lanes), extent(layout.k)
    results = m * vectors * layout.segments.size
    strides = layout.n[-1].strides
    cycles = m * vectors * k * (0.5 if vectors > 1 else 0.7)
    cycles += vectors * k * (1 if strides[B] == 1 else transposition)
    cycles += m * k / lanes * (layout.k[-1].strides[A] != 1)
    return cycles + results * (1 if strides[C] == 1 else 2 * transposition)


def numbers_of(layout: Layout) -> list[int]:
    """As `idxc_gemm` reads them."""
    numbers = [*layout.offsets, layout.paired_number]
    numbers += [layout.segments.size, sum(layout.segments.strides), *map(len, layout.roles)]
    numbers += [n for role in layout.roles for axis in role for n in (axis.size, *axis.strides)]
    return numbers


def _own_kernel(
    kernel: Kernel, numbers: Sequence[int], is_swapped: bool, has_bias: bool
) -> Callable[..., None]:
    function, encoded = _entry_point(kernel.code), array("q", numbers).tobytes()

    def run(a: Tensor, b: Tensor, c: Tensor, plan: Plan = None, bias: int | None = None) -> None:
        if is_swapped:
            a, b = b, a
        sorting = (None, None, 0) if plan is None else (plan.order, plan.offsets, plan.wide)
        if function(
            encoded, a.data_ptr(), b.data_ptr(), c.data_ptr(), *sorting, thread_count(), bias
        ):
            raise MemoryError("a GEMM could not allocate its scratch memory")

    def run_biased(bias: Tensor, a: Tensor, b: Tensor, c: Tensor, plan: Plan = None) -> None:
        run(a, b, c, plan, bias.data_ptr())

    return run_biased if has_bias else run
