"""Fused ops written by hand, for the corners of the HIP schedules that few programs reach.

Inputs are small whole numbers, so that any order of summing gives the same bits.
"""

import re
from dataclasses import dataclass
from functools import cache

import torch
from harness import Runner

from idxc.dialects.dtypes import DTYPES
from idxc.pipeline import compile_schedules
from idxc.source import parse_module

# Around each multiple of a chunk.
SEGMENT_LENGTHS = [0, 1, 3, 4, 5, 15, 16, 17, 31, 32, 33, 47, 48, 0, 63, 64, 65, 150]
_TENSOR = re.compile(r"(\w+)\[([A-Z0-9,]*)\]")


def _spell(match):
    """`f32[N,8]` in MLIR's words."""
    dtype, dims = match[1], match[2].split(",") if match[2] else []
    if dtype not in DTYPES:
        return match[0]
    names = ", ".join(f'"{dim}"' for dim in dims if not dim.isdigit())
    shape = "".join(f"{dim if dim.isdigit() else '?'}x" for dim in dims)
    return f"tensor<{shape}{dtype}{f', #idx.dims<{names}>' if names else ''}>"


def index_of(lengths):
    ordered = torch.repeat_interleave(torch.tensor(lengths))
    return ordered[torch.randperm(len(ordered), generator=torch.Generator().manual_seed(0))]


@dataclass(frozen=True, eq=False)
class Form:
    """Under a plan, the argument `%i` is its index, and `lengths` in a trial are its segments'."""

    name: str
    arguments: str
    head: str
    results: str
    body: str
    trials: tuple = ({},)
    before: str = ""

    def module(self):
        count = len(_TENSOR.findall(self.results))
        values = ", ".join(f"%r{n}" for n in range(count))
        plan = '%plan = idx.plan %i : !idx.plan<"E", "N">' * ("%plan" in self.head)
        text = f"""func.func @main({self.arguments}) -> ({self.results}) {{
            {plan}
            {self.before}
            {values} = idx.fused {self.head} -> {self.results} {{ {self.body} }}
            func.return {values} : {self.results}
        }}"""
        return parse_module(_TENSOR.sub(_spell, text))

    def inputs(self, trial):
        generator, sizes = torch.Generator().manual_seed(0), dict(trial)
        if lengths := sizes.get("lengths"):
            sizes.update(E=sum(lengths), N=len(lengths))
        tensors = []
        for name, dtype, dims in re.findall(r"%(\w+): (\w+)\[(.*?)\]", self.arguments):
            shape = [sizes[d] if d in sizes else int(d) for d in dims.split(",") if d]
            values = torch.randint(-3, 4, shape, generator=generator)
            values = index_of(lengths) if name == "i" else values
            tensors.append(values.to(getattr(torch, DTYPES[dtype].torch_name)))
        return tensors

    def expected(self, arguments):
        return Runner.interpreting(self.module())(arguments)


@cache
def compile_form(form, target):
    return compile_schedules(form.module(), target)


_PLANNED = '%s: segment "N", %e: entry "E"'
_TEAM_LENGTHS = [1039, 1, 1040, 2047]  # around the length from which a team does the fix-up
_LENGTHS = tuple(
    {"lengths": lengths, "B": 2}
    for lengths in (SEGMENT_LENGTHS, SEGMENT_LENGTHS[::-1], [0, 0], [32], _TEAM_LENGTHS)
)


def _hot_rows(width, trials):
    return Form(
        f"four_reductions_of_width_{width}",
        f"%i: i64[E], %x: f32[B,E,{width}], %k: i8[E], %base: f32[N]",
        f'by %plan (%b: outer "B", {_PLANNED}, %f: feature {width})',
        f"f32[B,N,{width}], f32[B,N,{width}], f32[B,N,{width}], i8[B,N], i64[B,N]",
        """%v = idx.load %x[%b, %e, %f] : f32
        %sum = idx.reduce add %v over %e : f32
        %start = idx.load %base[%s] : f32
        %total = idx.add %sum, %start : f32
        %low = idx.reduce min %v over %e : f32
        %last = idx.reduce last %v over %e : f32
        %small = idx.load %k[%e] : i8
        %top = idx.reduce max %small over %e : i8
        %size = idx.segment_size : i64
        idx.store %total to 0[%b, %s, %f]
        idx.store %low to 1[%b, %s, %f]
        idx.store %last to 2[%b, %s, %f]
        idx.store %top to 3[%b, %s]
        idx.store %size to 4[%b, %s]""",
        trials,
    )


def _sums_and_dots(heads, width):
    return Form(
        f"sums_and_dots_of_{heads}_by_{width}",
        f"%i: i32[E], %x: f32[E,{heads},{width}], %y: f32[N,{heads},{width}]",
        f"by %plan ({_PLANNED}, %h: feature {heads}, %c: feature {width})",
        f"f32[N,{heads},{width}], f32[E,{heads}], f32[E,{heads},{width}]",
        """%a = idx.load %x[%e, %h, %c] : f32
        %b = idx.load %y[%s, %h, %c] : f32
        %p = idx.mul %a, %b : f32
        %sum = idx.reduce add %p over %e : f32
        %dot = idx.reduce add %p over %c : f32
        idx.store %sum to 0[%s, %h, %c]
        idx.store %dot to 1[%e, %h]
        idx.store %p to 2[%e, %h, %c]""",
        ({"lengths": [0, 5, 70, 1]},),
    )


def _feature_reductions(heads, width):
    return Form(
        f"feature_reductions_of_{heads}_by_{width}",
        f"%x: f32[N,{heads},{width}], %w: f32[{width}]",
        f'(%n: outer "N", %h: feature {heads}, %c: feature {width})',
        f"f32[N], f32[N,{heads}], f32[N,{heads},{width}], f32[{width}]",
        """%v = idx.load %x[%n, %h, %c] : f32
        %scale = idx.load %w[%c] : f32
        %all = idx.reduce add %v over %h, %c : f32
        %top = idx.reduce max %v over %c : f32
        %norm = idx.reduce add %scale over %c : f32
        %scaled = idx.mul %all, %norm : f32
        %minus = idx.neg %v : f32
        idx.store %scaled to 0[%n]
        idx.store %top to 1[%n, %h]
        idx.store %minus to 2[%n, %h, %c]
        idx.store %scale to 3[%c]""",
        ({"N": 0}, {"N": 11}),
    )


def _dense(*lengths, long):
    return ({"B": 1, "E": long}, *({"B": 2, "E": length} for length in lengths))


def _column_sums(name, width, trials):
    extent = width if isinstance(width, int) else f'"{width}"'
    return Form(
        name,
        f"%x: f32[B,E,{width}]",
        f'(%b: outer "B", %e: entry "E", %f: feature {extent})',
        f"f32[B,{width}], f32[B,E,{width}]",
        """%v = idx.load %x[%b, %e, %f] : f32
        %sum = idx.reduce add %v over %e : f32
        %minus = idx.neg %v : f32
        idx.store %sum to 0[%b, %f]
        idx.store %minus to 1[%b, %e, %f]""",
        trials,
    )


def _one_row(heads, width, over, *lengths):
    """With no outer axis. It also sums `over` the last axis: each entry, a weight, or nothing."""
    whole = f"{heads},{width}"
    result, body = {
        "entries": (f"f32[E,{heads}]", "%s = idx.reduce add %v over %c : f32 {store}[%e, %h]"),
        "a_weight": (f"f32[{heads}]", "%s = idx.reduce add %u over %c : f32 {store}[%h]"),
        "nothing": (f"f32[E,{whole}]", "%s = idx.neg %v : f32 {store}[%e, %h, %c]"),
    }[over]
    return Form(
        f"one_row_of_{heads}_by_{width}_and_sums_of_{over}",
        f"%x: f32[E,{whole}], %k: f32[E], %weight: f32[{whole}]",
        f'(%e: entry "E", %h: feature {heads}, %c: feature {width})',
        f"f32[{whole}], f32[{whole}], f32[], {result}",
        """%v = idx.load %x[%e, %h, %c] : f32
        %w = idx.load %k[%e] : f32
        %u = idx.load %weight[%h, %c] : f32
        %sum = idx.reduce add %v over %e : f32
        %last = idx.reduce last %v over %e : f32
        %top = idx.reduce max %w over %e : f32
        idx.store %sum to 0[%h, %c]
        idx.store %last to 1[%h, %c]
        idx.store %top to 2[]
        """
        + body.format(store="\nidx.store %s to 3"),
        tuple({"E": length} for length in lengths),
    )


FORMS = [
    _hot_rows(1, (*_LENGTHS, {"lengths": [3, 35_000], "B": 1})),
    _hot_rows(20, (*_LENGTHS[1:], {"lengths": [2, 4500], "B": 1})),
    _sums_and_dots(3, 12),  # spare lanes
    _sums_and_dots(1, 384),  # longer vectors, so that one team holds the row
    _sums_and_dots(2, 35),  # too many vectors for that
    _feature_reductions(3, 7),
    _feature_reductions(8, 512),
    _column_sums("narrow_columns", 3, _dense(0, 9, 1024, long=33_300)),
    _column_sums("wide_columns", 40, _dense(0, 127, 128, long=4200)),
    _column_sums(
        "columns_of_any_width", "W", tuple({"B": 2, "E": 130, "W": w} for w in (0, 1, 7, 12))
    ),
    _one_row(1, 3, "nothing", 0, 5, 1100),
    _one_row(2, 40, "nothing", 1, 128, 601),
    _one_row(3, 12, "entries", 0, 127, 601),
    _one_row(3, 12, "a_weight", 9, 300),
    Form(
        "long_rows",
        "%x: f32[B,E], %y: f64[E]",
        '(%b: outer "B", %e: entry "E")',
        "f32[B], f64[], f32[B,E]",
        """%v = idx.load %x[%b, %e] : f32
        %w = idx.load %y[%e] : f64
        %square = idx.mul %v, %v : f32
        %sum = idx.reduce add %square over %e : f32
        %top = idx.reduce max %w over %e : f64
        idx.store %sum to 0[%b]
        idx.store %top to 1[]
        idx.store %square to 2[%b, %e]""",
        (
            *({"B": 3, "E": e} for e in (0, 1, 37, 1000, 4099)),
            {"B": 0, "E": 5},
            {"B": 1, "E": 135_001},
        ),
    ),
    Form(
        "last_of_a_dense_row",
        "%x: i16[B,E]",
        '(%b: outer "B", %e: entry "E")',
        "i16[B]",
        """%v = idx.load %x[%b, %e] : i16
        %last = idx.reduce last %v over %e : i16
        idx.store %last to 0[%b]""",
        tuple({"B": 5, "E": e} for e in (0, 3, 4200, 200)),
    ),
    Form(
        "a_plan_and_no_reduction",
        "%i: i64[E], %x: f32[N,W]",
        f'by %plan ({_PLANNED}, %f: feature "W")',
        "i64[N], f32[E,W]",
        """%size = idx.segment_size : i64
        %v = idx.load %x[%s, %f] : f32
        idx.store %size to 0[%s]
        idx.store %v to 1[%e, %f]""",
        tuple({"lengths": [2, 0, 300], "W": width} for width in (0, 6, 8)),
    ),
    Form(
        "no_axes",
        "%x: f64[]",
        "()",
        "f64[]",
        "%v = idx.load %x[] : f64\n%twice = idx.add %v, %v : f64\nidx.store %twice to 0[]",
    ),
]

ATOMIC_FORMS = [
    Form(
        "atomics_after_reductions",
        "%i: i64[E], %x: f32[E,8], %base: f32[N,8]",
        f"by %plan into %start ({_PLANNED}, %f: feature 8)",
        "f32[N,8]",
        """%v = idx.load %x[%e, %f] : f32
        %sum = idx.reduce add %v over %e : f32
        idx.store %sum to 0[%s, %f] atomic""",
        ({"lengths": [3, 0, 40]},),
        """%start = idx.fused (%n: outer "N", %c: feature 8) -> f32[N,8] {
            %copy = idx.load %base[%n, %c] : f32
            idx.store %copy to 0[%n, %c]
        }""",
    ),
]
