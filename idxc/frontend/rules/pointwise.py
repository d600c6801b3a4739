"""Elementwise ops, as formulas. Half types are computed in f32 and rounded once.

Where a function has a corner, its formula is chosen so that its derivative there is torch's.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch

from idxc.dtypes import BOOL, F32, F64, I64, DType
from idxc.errors import UnsupportedError
from idxc.frontend.rules.registry import Call, OpClass, rule
from idxc.frontend.symbols import dtype_for, torch_dtype
from idxc.frontend.terms import Operand, Term, apply, where
from idxc.sizes import Size

ELEMENTWISE = OpClass.ELEMENTWISE
INFINITY = float("inf")

exp, log, log1p, sqrt = (partial(apply, name) for name in ("exp", "log", "log1p", "sqrt"))
tanh, sigmoid, erf = (partial(apply, name) for name in ("tanh", "sigmoid", "erf"))
floor, magnitude = partial(apply, "floor"), partial(apply, "abs")


def _is_operand(argument: Any) -> bool:
    return isinstance(argument, Term | int | float | Size)


def formula(names: str, function: Callable[..., Term]) -> None:
    """Registers a function that gets each tensor and number in the result's computed type."""

    def emit(call: Call, *arguments: Any) -> Term:
        dtype = call.dtype.computed

        def convert(argument: Any) -> Any:
            if isinstance(argument, Term):
                return argument.to(dtype)
            if isinstance(argument, complex):
                raise UnsupportedError("complex numbers are not supported")
            return call.full(argument, (), dtype) if _is_operand(argument) else argument

        return function(*map(convert, arguments))

    rule(names, ELEMENTWISE)(emit)


def _arithmetic(function: str, call: Call, a: Operand, b: Operand, alpha: Operand = 1) -> Term:
    # One op on operands of the result's type rounds once as it is.
    is_plain = alpha == 1 and all(isinstance(x, Term) and x.dtype == call.dtype for x in (a, b))
    dtype = call.dtype if is_plain else call.dtype.computed
    a, b = (x.to(dtype) if isinstance(x, Term) else call.full(x, (), dtype) for x in (a, b))
    return apply(function, a, b if alpha == 1 else b * call.full(alpha, (), dtype))


for _name in ("add", "sub", "mul", "div"):
    rule(f"{_name}.Tensor {_name}.Scalar", ELEMENTWISE)(partial(_arithmetic, _name))
for _name in ("add", "sub", "mul"):
    rule(f"prims::{_name}", ELEMENTWISE)(partial(_arithmetic, _name))
for _name in ("maximum", "minimum"):
    rule(f"{_name} prims::{_name}", ELEMENTWISE)(partial(_arithmetic, _name))


def _promoted(a: Operand, b: Operand) -> DType:
    """Torch's promotion: a number or a scalar tensor counts only if it is of a higher kind."""

    def describe(x: Operand) -> tuple[int, int, DType]:
        if isinstance(x, Term):
            dtype, weight = x.dtype, 2 if x.rank else 1
        else:
            dtype, weight = F32 if isinstance(x, float) else BOOL if isinstance(x, bool) else I64, 0
        return dtype.is_float + (dtype != BOOL), weight, dtype

    low, high = sorted(map(describe, (a, b)), key=lambda facts: facts[:2])
    if low[1] != high[1]:
        return high[2]
    return dtype_for(torch.promote_types(torch_dtype(low[2]), torch_dtype(high[2])))


def _compare(function: str, call: Call, a: Operand, b: Operand) -> Term:
    dtype = _promoted(a, b)
    return apply(function, *(x.to(dtype) if isinstance(x, Term) else x for x in (a, b)))


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    rule(f"{_name}.Tensor {_name}.Scalar prims::{_name}", ELEMENTWISE)(partial(_compare, _name))

for _name in ("and", "or", "xor"):
    _spellings = f"logical_{_name} bitwise_{_name}.Tensor bitwise_{_name}.Scalar"
    formula(
        f"{_spellings} bitwise_{_name}.Scalar_Tensor prims::bitwise_{_name}", partial(apply, _name)
    )
formula("logical_not bitwise_not prims::bitwise_not", partial(apply, "not"))

for _name in "neg sqrt exp expm1 log log1p tanh sigmoid sin cos erf".split():  # noqa: SIM905
    formula(f"{_name} prims::{_name}", partial(apply, _name))


@rule("_to_copy prims::convert_element_type", ELEMENTWISE)
def convert(call: Call, x: Term, *_: Any) -> Term:
    return x


@rule("where.self prims::where", ELEMENTWISE)
def where_(call: Call, condition: Term, chosen: Operand, otherwise: Operand) -> Term:
    return where(condition.to(BOOL), call.full(chosen), call.full(otherwise))


@rule("masked_fill.Scalar masked_fill.Tensor", ELEMENTWISE)
def masked_fill(call: Call, x: Term, mask: Term, value: Operand) -> Term:
    return where_(call, mask, value, x)


@rule("tril", ELEMENTWISE)
def tril(call: Call, x: Term, diagonal: Any) -> Term:
    return where(call.iota(x.shape, x.rank - 1) <= call.iota(x.shape, x.rank - 2) + diagonal, x, 0)


@rule("triu", ELEMENTWISE)
def triu(call: Call, x: Term, diagonal: Any) -> Term:
    return where(call.iota(x.shape, x.rank - 1) >= call.iota(x.shape, x.rank - 2) + diagonal, x, 0)


@rule("isnan", ELEMENTWISE)
def isnan(call: Call, x: Term) -> Term:
    return x.is_nan()


@rule("isinf", ELEMENTWISE)
def isinf(call: Call, x: Term) -> Term:
    return magnitude(x).equals(INFINITY) if x.dtype.is_float else call.full(0)


@rule("prims::isfinite", ELEMENTWISE)
def isfinite(call: Call, x: Term) -> Term:
    return magnitude(x) < INFINITY


def _power(x: Term, exponent: Term) -> Term:
    n = exponent.constant
    if n is not None and math.isfinite(n) and n == int(n):
        if x.dtype.is_float and -2 <= n < 0:
            return 1 / _power(x, x.filled(-n))
        if 0 <= n <= (4 if x.dtype.is_float else 64):
            return reduce(Term.__mul__, [x] * int(n)) if n else x.filled(1)
    if not x.dtype.is_float:
        raise UnsupportedError("an integer's exponent must be a small constant")
    if n in (0.5, -0.5):
        return sqrt(x) if n == 0.5 else 1 / sqrt(x)
    return apply("pow", x, exponent)


def _rounding(function: Callable[[Term], Term]) -> Callable[[Term], Term]:
    return lambda x: function(x) if x.dtype.is_float else x


def _ceil(x: Term) -> Term:
    return -floor(-x)


def _trunc(x: Term) -> Term:
    return where(x < 0, _ceil(x), floor(x))


def _round(x: Term) -> Term:
    below = floor(x)
    is_odd = (floor(below * 0.5) * 2).differs(below)
    return where((x - below > 0.5) | ((x - below).equals(0.5) & is_odd), below + 1, below)


def _sign(x: Term) -> Term:
    return x if x.dtype == BOOL else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _divide(a: Term, b: Term, mode: str | None) -> Term:
    if mode is None:
        return a / b
    if a.dtype.is_float:
        # In f32 the quotient may round up to a whole number.
        return floor(a.to(F64) / b.to(F64)) if mode == "floor" else _trunc(a / b)
    quotient = apply("floordiv", a, b)
    if mode == "floor":
        return quotient
    return quotient + ((quotient < 0) & apply("rem", a, b).differs(0)).to(a.dtype)


def _remainder(mode: str, a: Term, b: Term) -> Term:
    if not a.dtype.is_float:
        return apply("rem", a, b) if mode == "floor" else a - _divide(a, b, mode) * b
    a, b = a.to(F64), b.to(F64)
    quotient = _divide(a, b, mode)
    return where(quotient.equals(0), a, a - quotient * b)


def _clamp(x: Term, low: Term | None = None, high: Term | None = None) -> Term:
    for bound, beyond in ((low, "lt"), (high, "gt")):
        if bound is not None:
            is_number = bound.constant is not None and not math.isnan(bound.constant)
            is_out = apply(beyond, x, bound)
            x = where(is_out if is_number else is_out | bound.is_nan(), bound, x)
    return x


def _gelu_parts(x: Term, approximate: str) -> tuple[Term, Term]:
    """The normal distribution's function, and its density."""
    if approximate == "none":
        density = exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
        return (erf(x * math.sqrt(0.5)) + 1) * 0.5, density
    scale = math.sqrt(2 / math.pi)
    curve = tanh((x + x * x * x * 0.044715) * scale)
    return (curve + 1) * 0.5, (1 - curve * curve) * (x * x * (3 * 0.044715) + 1) * (0.5 * scale)


def _gelu_backward(grad: Term, x: Term, approximate: str) -> Term:
    distribution, density = _gelu_parts(x, approximate)
    return grad * (distribution + x * density)


def _softplus(x: Term, beta: Term, threshold: Term) -> Term:
    # The branch that is not taken stays finite, or its derivative would be NaN.
    is_linear = x * beta > threshold
    return where(is_linear, x, log1p(exp(where(is_linear, 0, x * beta))) / beta)


def _elu(x: Term, alpha: Term, scale: Term, input_scale: Term) -> Term:
    negative = apply("expm1", where(x > 0, 0, x) * input_scale) * alpha
    return where(x > 0, x, negative) * scale


def _log_sigmoid(x: Term) -> Term:
    return where(x < 0, x, 0) - log1p(exp(where(x < 0, x, -x)))


@rule("log_sigmoid_forward", ELEMENTWISE)
def log_sigmoid(call: Call, x: Term) -> list[Term]:
    buffer = exp(-magnitude(x.widened()))
    return [_log_sigmoid(x.widened()), buffer if call.shapes[1] == x.shape else call.full(0, ())]


def _angle(y: Term, x: Term, guess: Term) -> Term:
    """Newton's method on y cos(a) = x sin(a). Each step triples the digits that are right."""
    for _ in range(3):
        sine, cosine = apply("sin", guess), apply("cos", guess)
        guess = guess + (y * cosine - x * sine) / (x * cosine + y * sine)
    return guess


def _atan2(y: Term, x: Term) -> Term:
    # Only the direction counts, so both are scaled to at most 1.
    size = apply("maximum", magnitude(x), magnitude(y)).detached()
    is_origin, is_far = size.equals(0), size.equals(INFINITY)
    is_below, is_left = (y < 0) | (1 / y < 0), (x < 0) | (1 / x < 0)
    size = where(is_origin | is_far, 1, size)
    y, x = (
        where(is_far, where(magnitude(v).equals(INFINITY), _sign(v), 0), v / size) for v in (y, x)
    )
    x = where(is_origin, where(is_left, x.filled(-1), 1), x)
    turn = (1 - x / (magnitude(x) + magnitude(y))).detached() * (math.pi / 2)
    return _angle(y, x, where(is_below, -turn, turn))


def _sinh(x: Term) -> Term:
    return (apply("expm1", x) - apply("expm1", -x)) * 0.5


_FORMULAS: dict[str, Callable[..., Term]] = {
    "abs prims::abs": lambda x: x if x.dtype == BOOL else magnitude(x),
    "rsub.Tensor rsub.Scalar": lambda a, b, alpha: b - a * alpha,
    "prims::div": lambda a, b: _divide(a, b, None if a.dtype.is_float else "trunc"),
    "div.Tensor_mode div.Scalar_mode": _divide,
    "floor_divide floor_divide.Scalar": lambda a, b: _divide(a, b, "floor"),
    "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor prims::remainder": partial(
        _remainder, "floor"
    ),
    "fmod.Tensor fmod.Scalar prims::fmod": partial(_remainder, "trunc"),
    "pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar prims::pow": _power,
    "reciprocal prims::reciprocal": lambda x: 1 / x,
    "rsqrt prims::rsqrt": lambda x: 1 / sqrt(x),
    "exp2 prims::exp2": lambda x: apply("pow", 2, x),
    "log2 prims::log2": lambda x: log(x) / math.log(2),
    "log10 prims::log10": lambda x: log(x) / math.log(10),
    "tan prims::tan": lambda x: apply("sin", x) / apply("cos", x),
    "sinh prims::sinh": _sinh,
    "cosh prims::cosh": lambda x: (exp(x) + exp(-x)) * 0.5,
    "atan prims::atan": lambda x: _atan2(x, x.filled(1)),
    "atan2 prims::atan2": _atan2,
    "asin prims::asin": lambda x: _atan2(x, sqrt((1 - x) * (1 + x))),
    "acos prims::acos": lambda x: _atan2(sqrt((1 - x) * (1 + x)), x),
    "atanh prims::atanh": lambda x: (log1p(x) - log1p(-x)) * 0.5,
    "floor prims::floor": _rounding(floor),
    "ceil prims::ceil": _rounding(_ceil),
    "trunc prims::trunc": _rounding(_trunc),
    "round prims::round": _rounding(_round),
    "sign sgn prims::sign": _sign,
    "addcmul": lambda x, a, b, value: x + a * value * b,
    "addcdiv": lambda x, a, b, value: x + a * value / b,
    "clamp clamp.Tensor clamp_min clamp_min.Tensor": _clamp,
    "clamp_max clamp_max.Tensor": lambda x, high: _clamp(x, None, high),
    "hardtanh": lambda x, low, high: where(x <= low, low, where(x >= high, high, x)),
    "relu": lambda x: where(x <= 0, 0, x),
    "threshold": lambda x, threshold, value: where(x <= threshold, value, x),
    "threshold_backward": lambda grad, x, threshold: where(x <= threshold, 0, grad),
    "leaky_relu": lambda x, slope: where(x > 0, x, x * slope),
    "leaky_relu_backward": lambda grad, x, slope, _: where(x > 0, grad, grad * slope),
    "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "silu": lambda x: x * sigmoid(x),
    "silu_backward": lambda grad, x: grad * sigmoid(x) * (1 + x * (1 - sigmoid(x))),
    "gelu": lambda x, approximate: x * _gelu_parts(x, approximate)[0],
    "gelu_backward": _gelu_backward,
    "softplus": _softplus,
    "softplus_backward": lambda grad, x, beta, threshold: where(
        x * beta > threshold, grad, grad * sigmoid(x * beta)
    ),
    "mish": lambda x: x * tanh(_softplus(x, x.filled(1), x.filled(40))),
    "elu": _elu,
    "celu": lambda x, alpha: _elu(x, alpha, x.filled(1), 1 / alpha),
}
for _names, _function in _FORMULAS.items():
    formula(_names, _function)
