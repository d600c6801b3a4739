"""The Triton GEMM. Its launcher makes unit strides, tile sizes and the pairing constants."""

from __future__ import annotations

import textwrap
from string import Template

from idxc.codegen.gemm import gemm_details, gemm_title, role_rank
from idxc.codegen.text import Source
from idxc.codegen.triton.helpers import with_helpers
from idxc.dialects.dtypes import BF16, F16, F32, F64
from idxc.dialects.launches import GemmOp

_ROLES = ("batch", "m", "n", "k")
_TYPES = {F16: "tl.float16", F32: "tl.float32", F64: "tl.float64"}

_KERNELS = Template('''
@triton.jit
def role_offsets(at, is_inside, order, IS_PAIRED: tl.constexpr, $role_parameters):
    """Where positions of a role lie in a tensor. A plan reorders the outermost axis."""
$inner_axes
    if IS_PAIRED:
        at = tl.load(order + at, mask=is_inside, other=0).to(tl.int64)
    return $role_offset


@triton.jit
def gemm_tiles(
$parameters
    PAIRED: tl.constexpr, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
    PRECISION: tl.constexpr, SPLITS: tl.constexpr, JOINS: tl.constexpr,
):
    """A tile of c[batch, m, n] = sum over k of a[batch, m, k] * b[batch, k, n], for one unit.

    PAIRED is the role that holds a plan's entries. That role, or else k, is cut into units: the
    first chunk of each segment, then the later chunk that starts in each window. Under SPLITS a
    long segment's chunks leave partial sums, and under JOINS a program adds them up.
    """
    program = program_number()
    column_tiles = (columns + TILE_N - 1) // TILE_N
    n = program % column_tiles * TILE_N + tl.arange(0, TILE_N)
    program = program // column_tiles
    if PAIRED != "m":
        row_tiles = (rows + TILE_M - 1) // TILE_M
        m = program % row_tiles * TILE_M + tl.arange(0, TILE_M)
        in_m = m < rows
        program = program // row_tiles
    batch = program % batches
    unit = program // batches
    if unit >= (windows if JOINS else segments + windows):
        return

    if JOINS:
        window = unit
        probe = tl.minimum((window + 1) * chunk, depth) - 1
    else:
        window = unit - segments
        probe = window * chunk
    if PAIRED == "":
        segment = unit * 0
        start = segment
        stop = segment + depth
    else:
        entry = probe // tl.maximum(per_entry, 1)
        segment = tl.load(keys + entry, mask=window >= 0, other=0).to(tl.int64)
        segment = tl.where(window >= 0, segment, unit)
        start = tl.load(offsets + segment).to(tl.int64) * per_entry
        stop = tl.load(offsets + tl.minimum(segment + 1, segments)).to(tl.int64) * per_entry
    is_long = stop - start > chunk
    first = start + tl.where(window >= 0, (probe - start + chunk - 1) // chunk * chunk, 0)
    end = tl.minimum(first + chunk, stop)
    if JOINS:
        is_live = is_long & (start >= window * chunk)
    else:
        is_live = (window < 0) | ((start < probe) & (first < stop))
    if PAIRED == "m":
        m = first + tl.arange(0, TILE_M)
        in_m = m < end
        is_live = is_live & (first < end)
        b += segment * segment_stride
        first_k = 0
        end_k = depth
    else:
        c += segment * segment_stride
        first_k = tl.multiple_of(first, TILE_K) if PAIRED == "" else first
        end_k = end if SPLITS or PAIRED == "k" else depth

    if is_live:
        in_n = n < columns
        in_c = in_m[:, None] & in_n[None, :]
        slot_size = batches * rows * columns
        slots = partials + (batch * rows + m[:, None]) * columns + n[None, :]
        if JOINS:
            sums = tl.load(slots + 2 * window * slot_size, mask=in_c, other=0)
            for later in range(window + 1, window + (stop - start + chunk - 1) // chunk):
                sums += tl.load(slots + (2 * later + 1) * slot_size, mask=in_c, other=0)
        else:
            a_rows = a + role_offsets(batch, True, order, False, $a_batch)
            a_rows += role_offsets(m, in_m, order, PAIRED == "m", $a_m)[:, None]
            b_columns = b + role_offsets(batch, True, order, False, $b_batch)
            b_columns += role_offsets(n, in_n, order, False, $b_n)[None, :]
            sums = tl.zeros((TILE_M, TILE_N), $computed)
            for step in range(0, (end_k - first_k + TILE_K - 1) // TILE_K):
                k = first_k + step * TILE_K + tl.arange(0, TILE_K)
                in_k = k < end_k
                a_k = role_offsets(k, in_k, order, PAIRED == "k", $a_k)
                b_k = role_offsets(k, in_k, order, PAIRED == "k", $b_k)
                x = tl.load(a_rows + a_k[None, :], mask=in_m[:, None] & in_k[None, :], other=0)
                y = tl.load(b_columns + b_k[:, None], mask=in_k[:, None] & in_n[None, :], other=0)
$before_dot                sums = tl.dot(x, y, sums, input_precision=PRECISION, out_dtype=$computed)
        if SPLITS and not JOINS:
            slot = tl.where(window >= 0, 2 * window + 1, 2 * (start // chunk))
            tl.store(slots + slot * slot_size, sums, mask=in_c & is_long)
            in_c = in_c & (stop - start <= chunk)
${tile_bias}        c_rows = c + role_offsets(batch, True, order, False, $c_batch)
        c_rows += role_offsets(m, in_m, order, PAIRED == "m", $c_m)[:, None]
        c_n = role_offsets(n, in_n, order, False, $c_n)
        tl.store(c_rows + c_n[None, :], $rounded, mask=in_c)


@triton.jit
def gemm_lanes(
$parameters
    TILE_BATCH: tl.constexpr, TILE_M: tl.constexpr, TILE_N: tl.constexpr,
):
    """The same product with the batch across the lanes: for small matrices, or an inner batch."""
    program = program_number()
    column_tiles = (columns + TILE_N - 1) // TILE_N
    row_tiles = (rows + TILE_M - 1) // TILE_M
    n = program % column_tiles * TILE_N + tl.arange(0, TILE_N)[None, :, None]
    m = program // column_tiles % row_tiles * TILE_M + tl.arange(0, TILE_M)[:, None, None]
    batch = program // column_tiles // row_tiles * TILE_BATCH
    batch += tl.arange(0, TILE_BATCH)[None, None, :]
    in_a = (m < rows) & (batch < batches)
    in_b = (n < columns) & (batch < batches)
    a += role_offsets(batch, True, order, False, $a_batch)
    a += role_offsets(m, True, order, False, $a_m)
    b += role_offsets(batch, True, order, False, $b_batch)
    b += role_offsets(n, True, order, False, $b_n)
    sums = tl.zeros((TILE_M, TILE_N, TILE_BATCH), $computed)
    for step in range(0, depth):
        k = tl.cast(step, tl.int64)
        x = tl.load(a + role_offsets(k, True, order, False, $a_k), mask=in_a, other=0)
        y = tl.load(b + role_offsets(k, True, order, False, $b_k), mask=in_b, other=0)
        x, y = tl.broadcast($wide_x, $wide_y)
        sums = tl.fma(x, y, sums)
${lane_bias}    c += role_offsets(batch, True, order, False, $c_batch)
    c += role_offsets(m, True, order, False, $c_m)
    c += role_offsets(n, True, order, False, $c_n)
    tl.store(c, $rounded, mask=in_a & in_b)
''')

# The bias is `d`. Most are one row or one column, which a tile then reads only once.
_TILE_BIAS = Template("""\
        d += role_offsets(batch, True, order, False, $d_batch)
        d_m = role_offsets(m, in_m, order, PAIRED == "m", $d_m)
        d_n = role_offsets(n, in_n, order, False, $d_n)
        if $d_along_m == 0:
            row = tl.load(d + d_n, mask=in_n, other=0)
            sums += $wide_row[None, :]
        elif $d_along_n == 0:
            column = tl.load(d + d_m, mask=in_m, other=0)
            sums += $wide_column[:, None]
        else:
            bias = tl.load(d + d_m[:, None] + d_n[None, :], mask=in_c, other=0)
            sums += $wide_bias
""")
_LANE_BIAS = Template("""\
    d += role_offsets(batch, True, order, False, $d_batch)
    d += role_offsets(m, True, order, False, $d_m)
    bias = tl.load(d + role_offsets(n, True, order, False, $d_n), mask=in_a & in_b, other=0)
    sums += $wide_bias
""")

_WIDEN_FOR_INTERPRETER = """\
                if INTERPRETED:
                    x, y = from_bf16(x), from_bf16(y)
"""


def _addressing(rank: int, tensors: str) -> dict[str, str]:
    """The parts of the source that depend on how many axes each role has."""
    inner = range(rank - 1, 0, -1)

    def arguments(prefix: str, stride: str) -> str:
        sizes = [f"{prefix}size{axis}" for axis in range(1, rank)]
        return ", ".join([*sizes, *(f"{prefix}{stride}{axis}" for axis in range(rank))])

    lines = [", ".join([*tensors, "partials, order, keys, offsets,"])]
    lines += ["segments, segment_stride, per_entry, chunk, windows, batches, rows, columns, depth,"]
    lines += [
        " ".join(f"{role}_{field}{axis}," for axis in range(rank) for field in ("size", *tensors))
        for role in _ROLES
    ]
    steps = [f"at, at{axis} = at // size{axis}, at % size{axis}" for axis in inner]
    return {
        "parameters": textwrap.indent("\n".join(lines), "    "),
        "role_parameters": arguments("", "stride"),
        "inner_axes": textwrap.indent("\n".join(steps), "    "),
        "role_offset": " + ".join(["at * stride0", *(f"at{a} * stride{a}" for a in inner)]),
        **{f"{t}_{role}": arguments(f"{role}_", t) for t in tensors for role in _ROLES},
        **{
            f"d_along_{r}": " | ".join(f"{r}_d{axis}" for axis in range(rank)).join("()")
            for r in "mn"
        },
    }


def print_gemm(gemm: GemmOp) -> Source:
    dtype, computed = gemm.dtype, _TYPES[gemm.dtype.computed]
    is_bf16 = dtype == BF16
    widen = "from_bf16({})" if is_bf16 else f"{{}}.to({computed})"
    parts = _addressing(role_rank(gemm), "abcd" if gemm.biased else "abc")
    parts |= {f"wide_{name}": widen.format(name) for name in ("x", "y", "row", "column", "bias")}
    kernels = _KERNELS.substitute(
        parts,
        tile_bias=_TILE_BIAS.substitute(parts) if gemm.biased else "",
        lane_bias=_LANE_BIAS.substitute(parts) if gemm.biased else "",
        computed=computed,
        before_dot=_WIDEN_FOR_INTERPRETER * is_bf16,
        rounded="to_bf16(sums)" if is_bf16 else f"sums.to({_TYPES[dtype]})",
    )
    return with_helpers(gemm_title(gemm.element, gemm.biased), kernels, gemm_details(gemm))
