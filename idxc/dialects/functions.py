"""The elementwise functions. A row is all that any part of idxc knows of one.

A spelling is a format string. `{0}`, `{1}` and `{2}` are the operands, which are always names or
calls. `{t}` is their type, such as `f32`, `{f}` is C's suffix for it, and `{tl}` is Triton's name
for it. Where types need different spellings, a dict has one for each type or kind of type, and ""
stands for the others. The `idx_` functions are in the targets' headers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from idxc.dialects.dtypes import F32, DType
from idxc.dialects.random_bits import random_bits

FLOATS = ("float",)
INTEGERS = ("signed", "unsigned")
NUMBERS = FLOATS + INTEGERS
BITS = (*INTEGERS, "bool")
ANY = (*NUMBERS, "bool")

Spelling: TypeAlias = str | Mapping[str, str]
# Takes `f`, which applies a function by name, then the operands, the result, and one operand's
# tangent. It gives that operand's share of the result's tangent, and must be linear in the tangent.
Derivative: TypeAlias = Callable[..., Any]


@dataclass(frozen=True)
class Function:
    name: str
    meaning: Callable[..., Any]  # on NumPy arrays, with floats in float64
    c: Spelling = ""
    hip: Spelling = ""  # as in C, if left out
    triton: Spelling = ""
    # One for each operand, or None where it is zero. `autodiff` has the rules for arithmetic.
    derivatives: Sequence[Derivative | None] = ()
    torch: str = ""  # the ATen ops that are this function
    arity: int = 1
    kinds: tuple[str, ...] = FLOATS  # of the types that it takes, or their names
    cost: int = 16  # roughly, in vector instructions
    compares: bool = False  # so its result is i1

    @property
    def is_chain(self) -> bool:
        """Whether it is a long run of instructions, each of which waits for the last."""
        return self.cost >= 16

    def takes(self, dtype: DType) -> bool:
        return dtype.kind in self.kinds or dtype.name in self.kinds

    def spell(self, language: str, operands: Sequence[str], dtype: DType) -> str:
        """`dtype` is that of the last operand."""
        spelling: Spelling = getattr(self, language) or self.c
        if not isinstance(spelling, str):
            spelling = spelling.get(dtype.name) or spelling.get(dtype.kind) or spelling[""]
        suffix = "f" if dtype == F32 else ""
        return spelling.format(*operands, t=dtype.name, f=suffix, tl=f"tl.{dtype.torch_name}")


def _infix(name: str, sign: str, meaning: Callable[..., Any], **rest: Any) -> Function:
    text = f"{{0}} {sign} {{1}}"
    return Function(name, meaning, **{"c": text, "triton": text, "arity": 2, "cost": 1, **rest})


def _arithmetic(name: str, sign: str, meaning: Callable[..., Any]) -> Function:
    names = f"{name}.Tensor {name}.Scalar prims::{name}"
    return _infix(name, sign, meaning, torch=names, kinds=NUMBERS)


def _comparison(name: str, sign: str, meaning: Callable[..., Any]) -> Function:
    names = f"{name}.Tensor {name}.Scalar prims::{name}"
    return _infix(name, sign, meaning, torch=names, kinds=ANY, compares=True)


def _bitwise(name: str, sign: str, meaning: Callable[..., Any]) -> Function:
    overloads = " ".join(f"bitwise_{name}.{to}" for to in ("Tensor", "Scalar", "Scalar_Tensor"))
    names = f"logical_{name} {overloads} prims::bitwise_{name}"
    return _infix(name, sign, meaning, torch=names, kinds=BITS)


def _extremum(name: str, sign: str, meaning: Callable[..., Any]) -> Function:
    """NaN propagates from either side."""
    return Function(
        name,
        meaning,
        c={"float": f"idx_{name}_{{t}}({{0}}, {{1}})", "": f"{{0}} {sign} {{1}} ? {{0}} : {{1}}"},
        triton={
            "float": f"tl.{name}({{0}}, {{1}}, tl.PropagateNan.ALL)",
            "": f"tl.{name}({{0}}, {{1}})",
        },
        torch=f"{name} prims::{name}",
        arity=2,
        kinds=NUMBERS,
        cost=1,
    )


def _integer_division(name: str, helper: str, meaning: Callable[..., Any]) -> Function:
    """It rounds toward minus infinity, as Python does, and gives 0 for a zero divisor."""
    plain = f"{helper}({{0}}, {{1}})"
    widened = f"{helper}({{0}}.to(tl.int32), {{1}}.to(tl.int32)).to({{tl}})"
    triton = {"i32": plain, "i64": plain, "": widened}
    c = f"idx_{name}({{0}}, {{1}})"
    return Function(name, meaning, c=c, triton=triton, arity=2, kinds=INTEGERS, cost=6)


def _maths(
    name: str,
    meaning: Callable[..., Any],
    *derivatives: Derivative | None,
    vectorised: tuple[str, ...] = (),
    **rest: Any,
) -> Function:
    """A function that C's library and libdevice both have under this name. For the types in
    `vectorised`, `codegen/cpu/maths.h` has a version that a loop can vectorise.

    Triton's own `exp`, `log` and the rest trade accuracy for speed, so this takes libdevice's, as
    torch does.
    """
    listed = ", ".join(f"{{{n}}}" for n in range(len(derivatives)))
    own = dict.fromkeys(vectorised, f"idx_{name}_{{t}}({listed})")
    usual: dict[str, Any] = {
        "c": {**own, "": f"__builtin_{name}{{f}}({listed})"},
        "hip": f"{name}{{f}}({listed})",
        "triton": f"libdevice.{name}({listed})",
        "torch": f"{name} prims::{name}" if len(derivatives) == 1 else "",
    }
    return Function(name, meaning, derivatives=derivatives, arity=len(derivatives), **usual | rest)


def _log10(x: Any) -> Any:
    """With AVX-512, NumPy's own is not exact in f32 at the powers of ten."""
    return np.log10(x, dtype=np.float64).astype(x.dtype)


def _log_slope(base: int, f: Callable[..., Any], x: Any, y: Any, t: Any) -> Any:
    return f("div", t, f("mul", x, math.log(base)))


def _erf_slope(f: Callable[..., Any], x: Any, y: Any, t: Any) -> Any:
    return f("mul", t, f("mul", 2 / math.sqrt(math.pi), f("exp", f("neg", f("mul", x, x)))))


def _angle_slope(f: Callable[..., Any], x: Any, y: Any, t: Any) -> Any:
    """At the origin it is 0, as in torch."""
    square = f("add", f("mul", x, x), f("mul", y, y))
    is_origin = f("eq", square, 0)
    scale = f("select", is_origin, 0, f("div", 1, f("select", is_origin, 1, square)))
    return f("mul", t, f("mul", x, scale))


def _fmod_slope(f: Callable[..., Any], x: Any, y: Any, z: Any, t: Any) -> Any:
    ratio = f("stop_gradient", f("div", x, y))
    return f("neg", f("mul", t, f("copysign", f("floor", f("abs", ratio)), ratio)))


def _copysign_slope(f: Callable[..., Any], x: Any, y: Any, z: Any, t: Any) -> Any:
    sign = f("select", f("eq", x, 0), 0, f("div", z, x))
    return f("mul", t, f("stop_gradient", sign))


_BOTH = ("f32", "f64")
_ROWS = (
    _arithmetic("add", "+", np.add),
    _arithmetic("sub", "-", np.subtract),
    _arithmetic("mul", "*", np.multiply),
    _infix(
        "div",
        "/",
        np.divide,
        triton={"f32": "tl.div_rn({0}, {1})", "": "{0} / {1}"},  # `/` is approximate in f32
        torch="div.Tensor div.Scalar",
        cost=6,
    ),
    _extremum("maximum", ">", np.maximum),
    _extremum("minimum", "<", np.minimum),
    _integer_division("floordiv", "floor_divide", np.floor_divide),
    _integer_division("rem", "remainder", np.remainder),
    _bitwise("and", "&", np.bitwise_and),
    _bitwise("or", "|", np.bitwise_or),
    _bitwise("xor", "^", np.bitwise_xor),
    _comparison("eq", "==", np.equal),
    _comparison("ne", "!=", np.not_equal),
    _comparison("lt", "<", np.less),
    _comparison("le", "<=", np.less_equal),
    _comparison("gt", ">", np.greater),
    _comparison("ge", ">=", np.greater_equal),
    Function(
        "not",
        np.invert,
        c={"bool": "{0} ^ 1", "": "~{0}"},
        triton={"bool": "{0} == 0", "ui8": "{0} ^ 255", "": "{0} ^ -1"},
        torch="logical_not bitwise_not prims::bitwise_not",
        kinds=BITS,
        cost=1,
    ),
    Function(
        "neg",
        np.negative,
        c="-{0}",
        # Triton negates by subtracting from zero, which never gives -0.0.
        triton={"float": "{0} * -1.0", "": "-{0}"},
        torch="neg prims::neg",
        kinds=NUMBERS,
        cost=1,
    ),
    Function(
        "abs",
        np.abs,
        c={"float": "__builtin_fabs{f}({0})", "": "{0} < 0 ? -{0} : {0}"},
        hip={"float": "fabs{f}({0})", "": "{0} < 0 ? -{0} : {0}"},
        triton="tl.abs({0})",
        derivatives=[
            lambda f, x, y, t: f(
                "select", f("gt", x, 0), t, f("select", f("lt", x, 0), f("neg", t), 0)
            )
        ],
        kinds=NUMBERS,
        cost=1,
    ),
    _maths("floor", np.floor, None, triton="tl.floor({0})", torch="", cost=1),
    _maths(
        "sqrt",
        np.sqrt,
        lambda f, x, y, t: f("div", t, f("mul", 2, y)),
        triton={"f32": "tl.sqrt_rn({0})", "": "tl.sqrt({0})"},  # `tl.sqrt` is approximate in f32
        cost=6,
    ),
    _maths("exp", np.exp, lambda f, x, y, t: f("mul", t, y), vectorised=_BOTH),
    _maths("expm1", np.expm1, lambda f, x, y, t: f("mul", t, f("add", y, 1)), vectorised=_BOTH),
    _maths("log", np.log, lambda f, x, y, t: f("div", t, x), vectorised=_BOTH),
    _maths(
        "exp2",
        np.exp2,
        lambda f, x, y, t: f("mul", t, f("mul", y, math.log(2))),
        vectorised=("f32",),
    ),
    _maths("log2", np.log2, partial(_log_slope, 2), vectorised=_BOTH),
    _maths("log10", _log10, partial(_log_slope, 10), vectorised=_BOTH),
    _maths("log1p", np.log1p, lambda f, x, y, t: f("div", t, f("add", x, 1)), vectorised=_BOTH),
    _maths(
        "tanh",
        np.tanh,
        lambda f, x, y, t: f("mul", t, f("sub", 1, f("mul", y, y))),
        vectorised=_BOTH,
    ),
    Function(
        "sigmoid",
        lambda x: 1 / (1 + np.exp(-x)),
        c="idx_sigmoid_{t}({0})",
        hip="1.0{f} / (1.0{f} + exp{f}(-{0}))",
        triton={
            "f32": "tl.div_rn(tl.full([], 1, {tl}), (1 + libdevice.exp(-{0})))",
            "": "tl.full([], 1, {tl}) / (1 + libdevice.exp(-{0}))",
        },
        derivatives=[lambda f, x, y, t: f("mul", t, f("mul", y, f("sub", 1, y)))],
        torch="sigmoid prims::sigmoid",
    ),
    _maths("sin", np.sin, lambda f, x, y, t: f("mul", t, f("cos", x)), vectorised=("f32",)),
    _maths(
        "cos", np.cos, lambda f, x, y, t: f("mul", t, f("neg", f("sin", x))), vectorised=("f32",)
    ),
    _maths(
        "tan",
        np.tan,
        lambda f, x, y, t: f("mul", t, f("add", 1, f("mul", y, y))),
        vectorised=("f32",),
    ),
    _maths("sinh", np.sinh, lambda f, x, y, t: f("mul", t, f("cosh", x)), vectorised=("f32",)),
    _maths("cosh", np.cosh, lambda f, x, y, t: f("mul", t, f("sinh", x)), vectorised=("f32",)),
    _maths(
        "atan2",
        np.arctan2,
        lambda f, y, x, z, t: _angle_slope(f, x, y, t),
        lambda f, y, x, z, t: _angle_slope(f, f("neg", y), x, t),
        vectorised=("f32",),
        cost=40,
    ),
    _maths("erf", np.vectorize(math.erf, [np.float64]), _erf_slope, vectorised=("f32",)),
    _maths(
        "erfc",
        np.vectorize(math.erfc, [np.float64]),
        lambda f, x, y, t: _erf_slope(f, x, y, f("neg", t)),
        vectorised=("f32",),
        cost=40,
    ),
    _maths(
        "asinh",
        np.arcsinh,
        lambda f, x, y, t: f("div", t, f("sqrt", f("add", f("mul", x, x), 1))),
        cost=40,
    ),
    _maths(
        "acosh",
        np.arccosh,
        lambda f, x, y, t: f("div", t, f("sqrt", f("fma", x, x, -1))),
        cost=40,
    ),
    replace(_maths("pow", np.power, None, None, vectorised=("f32",), cost=40), derivatives=()),
    _maths("fmod", np.fmod, lambda f, x, y, z, t: t, _fmod_slope, vectorised=("f32",), cost=40),
    _maths("copysign", np.copysign, _copysign_slope, None, cost=1),
    _maths(
        "hypot",
        np.hypot,
        lambda f, x, y, z, t: f("mul", t, f("div", x, z)),
        lambda f, x, y, z, t: f("mul", t, f("div", y, z)),
        vectorised=("f32",),
    ),
    Function(
        "fma",
        lambda x, y, z: x * y + z,
        c="idx_fma_{t}({0}, {1}, {2})",
        hip="fma{f}({0}, {1}, {2})",
        triton="tl.fma({0}, {1}, {2})",
        derivatives=[
            lambda f, x, y, z, total, t: f("mul", t, y),
            lambda f, x, y, z, total, t: f("mul", x, t),
            lambda f, x, y, z, total, t: t,
        ],
        arity=3,
        cost=1,
    ),
    Function(
        "random",
        random_bits,
        c="idx_random({0}, {1})",
        triton="random_bits({0}, {1})",
        derivatives=[None, None],
        arity=2,
        kinds=("i64",),
    ),
    Function(
        "select",
        np.where,
        c="{0} ? {1} : {2}",
        triton="tl.where({0}, {1}, {2})",
        arity=3,
        kinds=ANY,
        cost=1,
    ),
    # A cast's spelling depends on two types, so the printers have it. The rest reach no kernel.
    Function("cast", np.asarray, kinds=ANY, cost=1),
    Function("stop_gradient", np.asarray, derivatives=[None], kinds=ANY, cost=0),
    Function("with_slope", lambda value, x, slope: value, arity=3, cost=0),
    Function(
        "stored", np.asarray, derivatives=[lambda f, x, y, t: f("stored", t)], kinds=ANY, cost=0
    ),
    Function("no_tie", np.asarray, derivatives=[None], cost=0),
    Function("own_backward", np.asarray, cost=0),
)
FUNCTIONS = {function.name: function for function in _ROWS}
# The function that makes one step of each kind of reduction.
COMBINERS = {"add": "add", "mul": "mul", "max": "maximum", "min": "minimum"}
