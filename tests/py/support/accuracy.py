"""Measures the error of many ops at once, in units of the last place, beside eager's own."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import torch
from gru_shapes import gru_shapes
from importing import interpret
from torch.utils._pytree import tree_leaves

import idxc
from idxc.frontend.importer import graph
from idxc.frontend.rules.registry import RULES

F64 = torch.float64
FACTOR = 4  # times eager's error, or one unit in the last place
# In this regime eager's vector and scalar loops disagree on some gradients, and either will do.
NOT_FINITE = "not finite"
# Recording spells these out as their rules would, which serve only graphs that torch has made.
SPELT_OUT = {"hardshrink", "softshrink", "native_batch_norm", "_fused_rms_norm", "lift_fresh"}


class Apart(NamedTuple):
    """A case whose op eager lacks on the CPU or in float64, with the formula that stands in."""

    op: Callable
    formula: Callable


@dataclass(frozen=True)
class Group:
    """The cases of one compiled function.

    A case's key starts with the names of the ops that it holds, up to a comma. Its parameters name
    its inputs, which each regime draws: `regime(dtype)` gives a dict of tensors and constants.
    """

    cases: dict[str, Callable | Apart]
    regimes: dict[str, Callable]
    is_exact: bool = False  # so that no result may differ from float64's

    def only(self, *keys):
        return Group({key: self.cases[key] for key in keys}, self.regimes, self.is_exact)

    @property
    def ops(self):
        return {name for key in self.cases for name in key.partition(",")[0].split()}


class Finding(NamedTuple):
    where: str
    ours: float
    eager: float
    is_inexact: bool  # at a point where eager is exact

    @property
    def ratio(self):
        return self.ours / max(self.eager, 1 / FACTOR)

    @property
    def is_fault(self):
        return self.is_inexact or self.ratio > FACTOR


def ops_with_rules():
    """A `prims` op goes by its ATen twin's name. idxc's own op only calls another module."""
    return {op.overloadpacket.__name__ for op in RULES if op.namespace != "idxc"}


def torch_backward(fn):
    """A case for the backward op that torch's autograd runs for `fn`."""

    def case(*inputs):
        result = tree_leaves(fn(*inputs))[0]
        leaves = [t for t in inputs if torch.is_tensor(t) and t.requires_grad]
        seed = ((torch.arange(result.numel()) * 5 % 13 - 4) / 8).to(result.dtype).view(result.shape)
        return [g.detach() for g in torch.autograd.grad(result, leaves, seed)]

    case.__signature__ = inspect.signature(fn)
    return case


def _inputs(case, drawn, dtype=None):
    """Each case has leaves of its own, so that its gradients are its own."""

    def leaf(value):
        if not torch.is_tensor(value):
            return value
        is_float = value.is_floating_point()
        copy = value.to(dtype or value.dtype, copy=True) if is_float else value.clone()
        return torch.nn.Parameter(copy, requires_grad=is_float)

    fn = case.op if isinstance(case, Apart) else case
    named = inspect.signature(fn).parameters.values()
    return [leaf(drawn[p.name]) for p in named if p.default is p.empty]


def _tensors(values):
    return [value for value in tree_leaves(values) if torch.is_tensor(value)]


class _Together(torch.nn.Module):
    def __init__(self, cases, drawn):
        super().__init__()
        self.cases = [case.op if isinstance(case, Apart) else case for case in cases]
        self.inputs = [_inputs(case, drawn) for case in cases]
        self.held = torch.nn.ParameterList(_tensors(self.inputs))
        self.counts = []

    def forward(self):
        held = iter(self.held)
        results = [
            _tensors(case(*(next(held) if torch.is_tensor(v) else v for v in inputs)))
            for case, inputs in zip(self.cases, self.inputs, strict=True)
        ]
        self.counts[:] = map(len, results)
        return results


def _compile(group, dtype, in_kernels):
    """One function of all the cases' inputs, and how many results each case has."""
    model = _Together(group.cases.values(), next(iter(group.regimes.values()))(dtype))
    seen, evaluate = set(), graph.Importer.evaluate

    def noting(importer, node, origin):
        seen.add(getattr(node.target, "__name__", "").partition(".")[0])
        return evaluate(importer, node, origin)

    with patch.object(graph.Importer, "evaluate", noting), gru_shapes():
        module = idxc.import_fx(model, ())
    missed = group.ops - seen - SPELT_OUT
    assert not missed, f"these never reach their rules: {sorted(missed)}"
    return idxc.compile(module) if in_kernels else interpret(module), model.counts


def _seed(result, dtype, is_exact):
    """A cotangent that `dtype` holds. Sums of sixteenths are exact."""
    drawn = torch.randn(result.shape, generator=torch.Generator().manual_seed(1))
    return (((drawn * 8).round() + 0.5) / 8 if is_exact else drawn).to(dtype).to(result.dtype)


def _gradients(results, leaves, dtype, is_exact):
    live = [result for result in results if result.requires_grad]
    if not (live and leaves):
        return []
    seeds = [_seed(result, dtype, is_exact) for result in live]
    return list(torch.autograd.grad(live, leaves, seeds, materialize_grads=True))


def _leaves(inputs):
    return [t for t in _tensors(inputs) if t.requires_grad]


def _eager(case, drawn, dtype, is_exact, computed, is_strided=False):
    """The results, and the gradients. On strided inputs eager runs its scalar loops."""
    inputs = _inputs(case, drawn, computed)
    given = [torch.stack([t, t], -1)[..., 0] for t in inputs] if is_strided else inputs
    results = _tensors((case.formula if isinstance(case, Apart) else case)(*given))
    return results, _gradients(results, _leaves(inputs), dtype, is_exact)


def compare(where, ours, eager, truth, is_exact=False, lost=0):
    """`truth + lost` is the true value. A result that is small only by cancellation is measured in
    the last place of a typical one.
    """
    assert (ours.shape, ours.dtype) == (eager.shape, eager.dtype), where
    if not ours.is_floating_point():
        return Finding(where, 0, 0, not torch.equal(ours, eager))
    info, rounded = torch.finfo(ours.dtype), truth.detach().to(ours.dtype).double()
    ours, eager, truth = (t.detach().double() for t in (ours, eager, truth))
    is_finite = rounded.isfinite() & eager.isfinite()
    # An exact point's result has few digits, to well within a rounding of f32.
    is_short = (truth - truth.bfloat16()).abs() <= truth.abs() * 2**-27
    is_agreed = (eager == rounded) | (eager.isnan() & rounded.isnan())
    is_owed = is_agreed & (~is_finite | (is_short & is_exact))
    is_inexact = bool((is_owed & (ours != eager) & ~(ours.isnan() & eager.isnan())).any())
    if not is_finite.any():
        return Finding(where, 0, 0, is_inexact)
    size = truth.abs().clamp(min=max(truth[is_finite].abs().median().item(), info.tiny))
    unit = size.log2().floor().exp2() * info.eps
    errors = [((t - truth - lost).abs() / unit)[is_finite] for t in (ours, eager)]
    return Finding(where, *(e.nan_to_num(torch.inf).max().item() for e in errors), is_inexact)


def _findings(group, where, found, eager, truth, is_exact):
    """Each of the three has results and gradients."""
    for kind, *tensors in zip(("result", "gradient"), found, eager, truth, strict=True):
        for n, three in enumerate(zip(*tensors, strict=True)):
            finding = compare(where.format(f"{kind} {n}"), *three, is_exact and kind == "result")
            is_moved = not group.is_exact or torch.equal(*three[:2])
            yield finding if is_moved else finding._replace(is_inexact=True)


def sweep(group, dtype, in_kernels=True):
    """A finding for each value and each first gradient of each case, in each regime."""
    function, counts = _compile(group, dtype, in_kernels)
    for regime, draw in group.regimes.items():
        torch.manual_seed(0)
        drawn, is_exact = draw(dtype), group.is_exact or regime.startswith("exact")
        inputs = [_inputs(case, drawn) for case in group.cases.values()]
        flat = iter(_tensors(function(*_tensors(inputs))))
        results = [[next(flat) for _ in range(count)] for count in counts]
        eagers = [
            _eager(case, drawn, dtype, group.is_exact, dtype) for case in group.cases.values()
        ]
        # Only what eager differentiates has a cotangent.
        pairs = zip(_tensors(results), _tensors([values for values, _ in eagers]), strict=True)
        live = [ours for ours, eager in pairs if eager.requires_grad]
        flat = iter(_gradients(live, _leaves(inputs), dtype, group.is_exact))
        for (key, case), values, given, eager in zip(
            group.cases.items(), results, inputs, eagers, strict=True
        ):
            found = values, [next(flat, None) for _ in _leaves(given)][: len(eager[1])]
            judge = partial(_findings, group, f"{key}: {{}}, {regime}", found, is_exact=is_exact)
            run = partial(_eager, case, drawn, dtype, group.is_exact)
            findings = list(judge(eager, run(F64)))
            if regime == NOT_FINITE and any(finding.is_fault for finding in findings):
                findings = list(judge(run(dtype, True), run(F64, True)))
            yield from findings
