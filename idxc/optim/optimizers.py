"""The optimisers. Four are torch's own classes, with its arguments and state, and a new `step`."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from idxc import torch_private as private
from idxc.errors import ArgumentError
from idxc.jit.coalesce import sparse_rows
from idxc.optim import rules
from idxc.optim.base import HALVES, Gradient, Group, RowOptimizer, state_dtype
from idxc.optim.kernels import Rule
from idxc.optim.shards import is_sharded

Plan = tuple[Rule, list[Tensor], list[float]]


def _filled(parameter: Tensor, value: float = 0) -> Tensor:
    return torch.full_like(parameter, value, dtype=state_dtype(parameter))


def _sign(group: Group) -> float:
    return -1.0 if group["maximize"] else 1.0


def _decays(group: Group) -> tuple[str, bool]:
    return "decays", bool(group["weight_decay"] != 0)


class SGD(RowOptimizer, torch.optim.SGD):
    """As `torch.optim.SGD`. With momentum, a step moves every row that any step has touched."""

    TORCH, DENSE_ONLY = torch.optim.SGD, ("weight_decay", "fused")

    def _wants_dense(self, parameter: Tensor, group: Group, gradient: Tensor) -> bool:
        """Only a dense buffer can be sharded."""
        buffer = self.state.get(parameter, {}).get("momentum_buffer")
        is_dense = is_sharded(parameter) or (buffer is not None and not buffer.is_sparse)
        return bool(group["momentum"]) and (is_dense or gradient.sparse_dim() != 1)

    def _complete(self, parameter: Tensor) -> None:
        if is_sharded(parameter):  # such a checkpoint refuses a parameter with no state
            self.state[parameter].setdefault("step", 0)

    def _plan(self, gradient: Gradient) -> Plan:
        parameter, group = gradient.parameter, gradient.group
        if parameter.dtype in HALVES:
            self.state[parameter]["step"] = self.state[parameter].get("step", 0) + 1
        numbers = [float(group["lr"]), _sign(group), float(group["weight_decay"])]
        if not group["momentum"]:
            return Rule(rules.sgd, (_decays(group),)), [], numbers
        if gradient.is_sparse:
            self._add_sparse_momentum(gradient)
            return Rule(rules.sgd, (_decays(group),)), [], [numbers[0], 1.0, 0.0]
        state = self.state[parameter]
        old = state.get("momentum_buffer")
        state["momentum_buffer"] = (
            _filled(parameter) if old is None else old.to_dense() if old.is_sparse else old
        )
        rule = Rule(rules.momentum, (_decays(group), ("nesterov", bool(group["nesterov"]))))
        share = 1 if old is None else 1 - group["dampening"]
        return rule, [state["momentum_buffer"]], [*numbers, group["momentum"], share]

    def _add_sparse_momentum(self, gradient: Gradient) -> None:
        """Updates the buffer, and makes `gradient` the direction to move in."""
        state, group, height = self.state[gradient.parameter], gradient.group, gradient.height
        own = gradient.values.to(state_dtype(gradient.parameter)) * _sign(group)

        def added(share: float, ids: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            both = torch.cat([values * group["momentum"], own * share])
            return self._merged(torch.cat([ids, gradient.ids]), both, height)

        buffer = gradient.ids.clone(), own
        if (old := state.get("momentum_buffer")) is not None:
            indices, values = private.coo_arrays(old)
            buffer = added(1 - group["dampening"], indices[0], values)
        state["momentum_buffer"] = sparse_rows(*buffer, height)
        gradient.ids, gradient.values = added(1, *buffer) if group["nesterov"] else buffer


class Adagrad(RowOptimizer, torch.optim.Adagrad):
    """As `torch.optim.Adagrad`."""

    TORCH, DENSE_ONLY = torch.optim.Adagrad, ("weight_decay", "fused")

    def _complete(self, parameter: Tensor) -> None:
        state = self.state[parameter]
        if not state or (not state["step"] and state["sum"].dtype in HALVES):
            state["sum"] = _filled(parameter, self.defaults["initial_accumulator_value"])
            state.setdefault("step", torch.tensor(0.0, device="cpu"))

    def _plan(self, gradient: Gradient) -> Plan:
        self._complete(gradient.parameter)
        state, group = self.state[gradient.parameter], gradient.group
        state["step"] = state["step"] + 1
        rate = float(group["lr"]) / (1 + (float(state["step"]) - 1) * group["lr_decay"])
        numbers = [rate, _sign(group), group["weight_decay"], group["eps"]]
        return Rule(rules.adagrad, (_decays(group),)), [state["sum"]], numbers


class SparseAdam(RowOptimizer, torch.optim.SparseAdam):
    """As `torch.optim.SparseAdam`, which refuses dense gradients."""

    TORCH = torch.optim.SparseAdam

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """A checkpoint would make a sharded table's state by a step with dense gradients."""
        super().add_param_group(param_group)
        for parameter in filter(is_sharded, self.param_groups[-1]["params"]):
            self._state_of(parameter)

    def _state_of(self, parameter: Tensor) -> dict[str, Any]:
        state: dict[str, Any] = self.state[parameter]
        if not state:
            state.update(step=0, exp_avg=_filled(parameter), exp_avg_sq=_filled(parameter))
        return state

    def _takes(self, parameter: Tensor, gradient: Tensor) -> bool:
        return gradient.is_sparse

    def _plan(self, gradient: Gradient) -> Plan:
        state, group = self._state_of(gradient.parameter), gradient.group
        state["step"] += 1
        (first, second), step = group["betas"], int(state["step"])
        rate = float(group["lr"]) * math.sqrt(1 - second**step) / (1 - first**step)
        numbers = [rate, _sign(group), 1 - first, 1 - second, group["eps"]]
        return Rule(rules.adam), [state["exp_avg"], state["exp_avg_sq"]], numbers


class AdamW(RowOptimizer, torch.optim.AdamW):
    """As `torch.optim.AdamW`. With a sparse gradient, only the rows that it has decay and move."""

    TORCH, DENSE_ONLY = torch.optim.AdamW, ("fused", "capturable", "differentiable")

    def _takes(self, parameter: Tensor, gradient: Tensor) -> bool:
        """Under these options torch counts the steps on the device, and so keeps its own state."""
        if gradient.is_sparse or parameter.dtype not in HALVES:
            return gradient.is_sparse
        groups = (g for g in self.param_groups if g["fused"] or g["capturable"])
        return not any(parameter is other for group in groups for other in group["params"])

    def _plan(self, gradient: Gradient) -> Plan:
        state, group = self.state[gradient.parameter], gradient.group
        names = ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"]]
        state.update({name: _filled(gradient.parameter) for name in names if name not in state})
        state["step"] = state.get("step", torch.tensor(0.0, device="cpu")) + 1
        first, second = map(float, group["betas"])
        step, rate = int(state["step"]), float(group["lr"])
        numbers = [rate / (1 - first**step), _sign(group), 1 - first, 1 - second, group["eps"]]
        numbers += [1 - rate * group["weight_decay"], math.sqrt(1 - second**step)]
        rule = Rule(rules.adamw, (("amsgrad", bool(group["amsgrad"])),))
        return rule, [state[name] for name in names], numbers


class RowwiseAdagrad(RowOptimizer):
    """Adagrad with one sum for each row, by FBGEMM's rule.

    For each row that has a gradient, `g += weight_decay * w`, `s += mean(g * g)`, and then
    `w -= lr * g / (sqrt(s) + eps)`. A dense gradient has every row.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0,
    ) -> None:
        defaults = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
        for name, value in defaults.items():
            if not value >= 0:
                raise ArgumentError(f"RowwiseAdagrad: {name} must be at least 0, but is {value}")
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        for parameter in self.param_groups[-1]["params"]:
            if not parameter.is_floating_point():
                raise ArgumentError(f"RowwiseAdagrad cannot train a tensor of {parameter.dtype}")
            if parameter.layout is not torch.strided:
                raise ArgumentError("RowwiseAdagrad cannot train a parameter that is itself sparse")
            column = (
                parameter.detach().sum([*range(1, parameter.dim())])
                if parameter.dim() > 1
                else parameter
            )
            self.state[parameter].update(step=torch.tensor(0.0, device="cpu"), sum=_filled(column))

    def _wants_dense(self, parameter: Tensor, group: Group, gradient: Tensor) -> bool:
        return gradient.sparse_dim() != 1

    def _plan(self, gradient: Gradient) -> Plan:
        state, group = self.state[gradient.parameter], gradient.group
        state["step"] = state["step"] + 1
        numbers = [float(group["lr"]), group["weight_decay"], group["eps"]]
        return Rule(rules.rowwise_adagrad, (_decays(group),)), [state["sum"]], numbers
