"""Elementwise ops, as formulas. Half types are computed in f32 and rounded once.

Where a function has a corner, its formula is chosen so that its derivative there is torch's.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from idxc.dialects.dtypes import BOOL, F64, I64, DType
from idxc.dialects.functions import FUNCTIONS
from idxc.dialects.sizes import Size, product
from idxc.errors import IndexRangeError, UnsupportedError
from idxc.frontend.rules.checks import zero_unless
from idxc.frontend.rules.registry import Call, OpClass, rule
from idxc.frontend.rules.terms import Operand, Term, apply, where, with_gradient_of, with_slopes
from idxc.runtime.dtypes import dtype_for, torch_dtype

ELEMENTWISE = OpClass.ELEMENTWISE
INFINITY = float("inf")

exp, log, log1p, sqrt = (partial(apply, name) for name in ("exp", "log", "log1p", "sqrt"))
tanh, sigmoid, erf = (partial(apply, name) for name in ("tanh", "sigmoid", "erf"))
floor, magnitude = partial(apply, "floor"), partial(apply, "abs")
copysign = partial(apply, "copysign")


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


def _promoted(a: Any, b: Any) -> DType:
    """Torch's promotion: a number or a scalar tensor counts only if it is of a higher kind."""

    def describe(x: Any) -> tuple[int, int, DType]:
        if isinstance(x, torch.Tensor):
            dtype, weight = dtype_for(x.dtype), 2 if x.dim() else 1
        elif isinstance(x, float | torch.SymFloat):
            dtype, weight = dtype_for(torch.get_default_dtype()), 0
        else:
            dtype, weight = BOOL if isinstance(x, bool | torch.SymBool) else I64, 0
        return dtype.is_float + (dtype != BOOL), weight, dtype

    low, high = sorted(map(describe, (a, b)), key=lambda operand: operand[:2])
    if low[1] != high[1]:
        return high[2]
    return dtype_for(torch.promote_types(torch_dtype(low[2]), torch_dtype(high[2])))


def _compare(function: str, call: Call, a: Operand, b: Operand) -> Term:
    dtype = _promoted(*call.fakes)
    return apply(function, *(x.to(dtype) if isinstance(x, Term) else x for x in (a, b)))


for _name, _function in FUNCTIONS.items():
    if _function.compares:
        rule(_function.torch, ELEMENTWISE)(partial(_compare, _name))
    elif _name in ("add", "sub", "mul", "div", "maximum", "minimum"):
        rule(_function.torch, ELEMENTWISE)(partial(_arithmetic, _name))
    else:
        formula(_function.torch, partial(apply, _name))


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


@rule("signbit prims::signbit", ELEMENTWISE)
def signbit(call: Call, x: Term) -> Term:
    return (copysign(1, x) if x.dtype.is_float else x) < 0


@rule("prims::isfinite", ELEMENTWISE)
def isfinite(call: Call, x: Term) -> Term:
    return magnitude(x) < INFINITY


def _power(x: Term, exponent: Term) -> Term:
    n = exponent.constant
    if n is not None and math.isfinite(n) and n == int(n):
        if x.dtype.is_float and -2 <= n < 0:
            return _power(1 / x, x.filled(-n))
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
    return where((x - below > 0.5) | ((x - below).equals(0.5) & is_odd), _ceil(x), below)


def _sign(x: Term) -> Term:
    return x if x.dtype == BOOL else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _crosses(rest: Term, b: Term) -> Term:
    """Whether a truncated division, which left `rest`, was rounded up."""
    return rest.differs(0) & (rest < 0).differs(b < 0)


def _quotient(mode: str | None, a: Term, b: Term) -> Term:
    if not a.dtype.is_float:
        quotient = apply("floordiv", a, b)
        if mode == "floor":
            return quotient
        return quotient + ((quotient < 0) & apply("rem", a, b).differs(0)).to(a.dtype)
    if mode != "floor":
        return a / b if mode is None else _trunc(a / b)
    # Python's method: a / b itself may round up to a whole number.
    rest = apply("fmod", a, b)
    near = (a - rest) / b - _crosses(rest, b).to(a.dtype)
    whole = floor(near) + (near - floor(near) > 0.5).to(a.dtype)
    return where(b.equals(0), floor(a / b), floor(copysign(whole, a / b)))


def _remainder(mode: str, a: Term, b: Term) -> Term:
    if not a.dtype.is_float:
        return apply("rem", a, b) if mode == "floor" else a - _quotient(mode, a, b) * b
    rest = apply("fmod", a, b)
    if mode == "trunc":
        return rest
    return with_slopes(
        where(_crosses(rest, b), rest + b, rest), (a, 1), (b, -_quotient(mode, a, b))
    )


def _division(
    function: Callable[..., Term], usual: str | None, call: Call, a: Operand, b: Operand, *mode: Any
) -> Term:
    if mode == (None,):
        return _arithmetic("div", call, a, b)
    # Eager divides half types as they are, unless it is by a single number.
    is_single = not isinstance(b, Term) or product(b.shape) == 1
    dtype = call.dtype.computed if is_single and function is _quotient else call.dtype
    a, b = (x.to(dtype) if isinstance(x, Term) else call.full(x, (), dtype) for x in (a, b))
    is_size = isinstance(call.fakes[1], torch.SymInt)
    is_safe = b.constant or (is_size and statically_known_true(call.fakes[1] > 0))
    if dtype.is_integer and not is_safe and 0 not in call.shape:
        b = replace(b, core=call.builder.check_divisor(b.core, call.origin))
    return function(mode[0] if mode else usual, a, b)


for _names, _how in {
    "prims::div div.Tensor_mode div.Scalar_mode": (_quotient, None),
    "floor_divide floor_divide.Scalar": (_quotient, "floor"),
    "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor": (_remainder, "floor"),
    "prims::remainder": (_remainder, "floor"),
    "fmod.Tensor fmod.Scalar prims::fmod": (_remainder, "trunc"),
}.items():
    rule(_names, ELEMENTWISE)(partial(_division, *_how))


def _clamp(x: Term, low: Term | None = None, high: Term | None = None) -> Term:
    value, carrier = x, x
    for bound, beyond, within in ((low, "lt", "ge"), (high, "gt", "le")):
        if bound is not None:
            is_number = bound.constant is not None and not math.isnan(bound.constant)
            is_out = apply(beyond, value, bound)
            value = where(is_out if is_number else is_out | bound.is_nan(), bound, value)
            carrier = where(apply(within, x, bound), carrier, 0)
    # These are torch's tests, which also settle bounds that meet or cross, and NaN.
    if low is not None and low.constant is None:
        carrier = where(x < low if high is None else (x < low) & (low < high), low, carrier)
    if high is not None and high.constant is None:
        carrier = where(x > high if low is None else (x > high) | (high < low), high, carrier)
    return with_gradient_of(value, carrier)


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
    z = x * beta
    slope = where(z > threshold, 1, sigmoid(where(z.equals(threshold), z.detached(), z)))
    return with_slopes(where(z > threshold, x, log1p(exp(z)) / beta), (x, slope))


def _elu_backward(
    grad: Term, alpha: Term, scale: Term, input_scale: Term, is_result: Term, x: Term
) -> Term:
    # The branch that is not taken stays finite, or its derivative would be NaN.
    below = where(x < 0, x, 0)
    depth = alpha * scale
    curve = below + depth if is_result.constant else exp(below * input_scale) * depth
    return grad * where(x <= 0, curve * input_scale, scale)


def _elu(x: Term, alpha: Term, scale: Term, input_scale: Term) -> Term:
    value = where(x >= 0, x, apply("expm1", x * input_scale) * alpha) * scale
    slope = _elu_backward(x.filled(1), alpha, scale, input_scale, x.filled(0), x)
    return with_slopes(value, (x, slope))


def _xlogy(x: Term, y: Term) -> Term:
    by_x = log(where(x.equals(0) & (y <= 0), 1, y))
    return with_slopes(where(x.equals(0) & ~y.is_nan(), 0, x * log(y)), (x, by_x), (y, x / y))


def _log_sigmoid(x: Term) -> Term:
    return where(x < 0, x, 0) - log1p(exp(where(x < 0, x, -x)))


@rule("log_sigmoid_backward", ELEMENTWISE)
def log_sigmoid_backward(call: Call, grad: Term, x: Term, _: Term) -> Term:
    return grad.widened() * sigmoid(-x.widened())


@rule("log_sigmoid_forward", ELEMENTWISE)
def log_sigmoid(call: Call, x: Term) -> list[Term]:
    buffer = exp(-magnitude(x.widened()))
    return [_log_sigmoid(x.widened()), buffer if call.shapes[1] == x.shape else call.full(0, ())]


def _arc(x: Term, is_sine: bool) -> Term:
    side = sqrt((1 - x) * (1 + x))
    angle = apply("atan2", x, side) if is_sine else apply("atan2", side, x)
    return with_slopes(angle, (x, (1 if is_sine else -1) / sqrt(apply("fma", -x, x, 1))))


def _atanh(x: Term) -> Term:
    return with_slopes((log1p(x) - log1p(-x)) * 0.5, (x, 1 / apply("fma", -x, x, 1)))


def _logit(x: Term, eps: Term | None) -> Term:
    low, high = (x.filled(0), x.filled(1)) if eps is None else (eps, 1 - eps)
    inside = x if eps is None else where(x < low, low, where(x > high, high, x))
    beyond = math.nan if eps is None else 0
    slope = where((x >= low) & (x <= high), 1 / (inside * (1 - inside)), beyond)
    return with_slopes(log(inside / (1 - inside)), (x, slope))


@rule("lerp.Scalar lerp.Tensor", ELEMENTWISE)
def lerp(call: Call, start: Term, end: Term, weight: Operand) -> Term:
    """From the nearer end. A number is taken from 1 before it is rounded, as 0.999 must be."""
    dtype = call.dtype.computed
    if isinstance(weight, Term) and isinstance(call.fakes[2], torch.Tensor):
        weight = weight.to(dtype)
    given = start, end, weight, 1 - weight
    a, b, w, rest = (x.to(dtype) if isinstance(x, Term) else call.full(x, (), dtype) for x in given)
    is_near = magnitude(w) < 0.5
    value = apply("fma", where(is_near, w, w - 1), b - a, where(is_near, a, b))
    return with_slopes(value, (a, rest), (b, w), (w, b - a))


def _sinc(x: Term) -> Term:
    # The quotient's derivatives cancel badly near 0, so Taylor's series takes over there.
    is_near = magnitude(x) < 0.125
    near, far = where(is_near, x, 0) * math.pi, where(is_near, 1, x) * math.pi
    series = x.filled(1)
    for n in range(14 if x.dtype == F64 else 8, 0, -2):
        series = 1 - series * (near * near) * (1 / (n * (n + 1)))
    return where(is_near, series, apply("sin", far) / far)


_FORMULAS: dict[str, Callable[..., Term]] = {
    "abs prims::abs": lambda x: x if x.dtype == BOOL else magnitude(x),
    "rsub.Tensor rsub.Scalar": lambda a, b, alpha: b - a * alpha,
    "pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar prims::pow": _power,
    "reciprocal prims::reciprocal": lambda x: 1 / x,
    "rsqrt prims::rsqrt": lambda x: 1 / sqrt(x),
    "atan prims::atan": lambda x: with_slopes(apply("atan2", x, 1), (x, 1 / (x * x + 1))),
    "atan2 prims::atan2": partial(apply, "atan2"),
    "asin prims::asin": partial(_arc, is_sine=True),
    "acos prims::acos": partial(_arc, is_sine=False),
    "hypot prims::hypot": partial(apply, "hypot"),
    "sinc": _sinc,
    "copysign.Tensor copysign.Scalar": copysign,
    "frac": lambda x: with_gradient_of(x - _trunc(x), x),
    "atanh prims::atanh": _atanh,
    "logit": _logit,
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
    "hardswish": lambda x: with_slopes(
        x * _clamp(x + 3, x.filled(0), x.filled(6)) / 6,
        (x, where(x <= -3, 0, where(x < 3, x / 3 + 0.5, 1))),
    ),
    "hardsigmoid": lambda x: with_gradient_of(
        where(x <= -3, 0, where(x >= 3, 1, (x + 3) / 6)), where(magnitude(x) < 3, x / 6, 0)
    ),
    "_prelu_kernel": lambda x, w: where(
        x > 0, x, where(x > 0, 0, x) * where(x.equals(0), w.detached(), w)
    ),
    "xlogy.Tensor": _xlogy,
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
    "elu_backward": _elu_backward,
    "celu": lambda x, alpha: _elu(x, alpha, x.filled(1), 1 / alpha),
}
for _names, _formula in _FORMULAS.items():
    formula(_names, _formula)


def _huber(x: Term, target: Term, delta: float) -> Term:
    gap = x - target
    is_far = magnitude(gap) >= delta
    loss = where(is_far, (magnitude(gap) - delta / 2) * delta, gap * gap * 0.5)
    return with_slopes(loss, (gap, where(is_far, _sign(gap) * delta, gap)))


def _smooth_l1(x: Term, target: Term, beta: float) -> Term:
    return magnitude(x - target) if beta == 0 else _huber(x, target, beta) / beta


@rule("smooth_l1_loss_backward", OpClass.OTHER)
def smooth_l1_backward(
    call: Call, grad: Term, x: Term, target: Term, reduction: int, beta: float
) -> Term:
    """Torch's decomposition would give a NaN the gradient 0."""
    gap = x.to(call.dtype.computed) - target.to(call.dtype.computed)
    slope = where(magnitude(gap) >= beta, _sign(gap), gap / (beta or 1)) * grad.to(gap.dtype)
    return slope / product(gap.shape) if reduction == 1 else slope


def _cross_entropy(x: Term, target: Term, weight: Term | None) -> Term:
    yes, no = (apply("maximum", v, -100) for v in (log(x), log1p(-x)))
    # Eager keeps each derivative finite in its own way.
    spread = _clamp((1 - x) * x, x.filled(9.999999960041972e-13))
    scale = 1 / ((x + 1e-12) * (1 - x + 1e-12))
    bend = (x * x - x * target * 2 + target) * scale * scale
    by_x = with_slopes((x - target) / spread, (x, bend), (target, -1 / spread))
    loss = with_slopes((target - 1) * no - target * yes, (x, by_x), (target, log1p(-x) - log(x)))
    return loss if weight is None else loss * weight.to(x.dtype)


def _checked_probabilities(call: Call, x: Term, target: Term) -> Term:
    """`x`, once it and the target are known to lie in [0, 1]."""
    is_bad = ~((x >= 0) & (x <= 1) & (target >= 0) & (target <= 1))
    origin = f"{IndexRangeError.VALUE_PREFIX}{call.origin}: inputs and targets must be in [0, 1]"
    return x - zero_unless(is_bad, origin).to(x.dtype)


def _loss(function: Callable[..., Term], call: Call, x: Term, target: Term, *rest: Any) -> Term:
    option, reduction = rest if function is _cross_entropy else rest[::-1]
    x = _checked_probabilities(call, x, target) if function is _cross_entropy else x
    losses = function(x.to(call.dtype.computed), target.to(call.dtype.computed), option)
    total = losses.reduce("add", range(losses.rank) if reduction else [])
    return total / product(losses.shape) if reduction == 1 else total


rule("huber_loss", OpClass.OTHER)(partial(_loss, _huber))
rule("smooth_l1_loss", OpClass.OTHER)(partial(_loss, _smooth_l1))
rule("binary_cross_entropy", OpClass.OTHER)(partial(_loss, _cross_entropy))
