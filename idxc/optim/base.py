"""What the optimisers share: sorting parameters between torch and idxc's kernels, and f32 state."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from idxc import torch_private as private
from idxc.errors import IndexRangeError, RejectedByTorchError
from idxc.jit.coalesce import merge_duplicates
from idxc.jit.compiled import target_for
from idxc.optim.kernels import Rule, Update, apply_updates, are_coalesced
from idxc.optim.rounding import key_of
from idxc.optim.shards import first_row, local, local_gradient

Group = dict[str, Any]
HALVES = (torch.float16, torch.bfloat16)


def state_dtype(parameter: Tensor) -> torch.dtype:
    return torch.float32 if parameter.dtype in HALVES else parameter.dtype


@dataclass
class Gradient:
    """Of one parameter. Its first `axes` axes, taken as one, are those that `ids` count along."""

    parameter: Tensor
    group: Group
    number: int  # among the optimiser's parameters
    ids: Tensor
    values: Tensor
    axes: int
    is_sparse: bool

    def as_table(self, tensor: Tensor) -> Tensor:
        tensor = local(tensor)
        return tensor if self.axes == 1 else tensor.view(-1, *tensor.shape[self.axes :])

    @property
    def height(self) -> int:
        return len(self.as_table(self.parameter))


class RowOptimizer(Optimizer):
    """Takes sparse gradients and half parameters. All others go to the `step` of torch's class.

    `target` is as in `idxc.compile`.
    """

    target: str | None = None
    TORCH: ClassVar[type[Optimizer] | None] = None
    DENSE_ONLY: ClassVar[tuple[str, ...]] = ()  # options that torch refuses with sparse gradients

    def _plan(self, gradient: Gradient) -> tuple[Rule, list[Tensor], list[float]]:
        """Counts the step, and gives the rule with its states and numbers. It may not fail."""
        raise NotImplementedError

    def _takes(self, parameter: Tensor, gradient: Tensor) -> bool:
        return gradient.is_sparse or parameter.dtype in HALVES

    def _wants_dense(self, parameter: Tensor, group: Group, gradient: Tensor) -> bool:
        return False

    @private.disable_dynamo  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            gradients, rest = self._gradients()
            self._coalesce([gradient for gradient in gradients if gradient.is_sparse])
        # Only now that every id has been checked does anything change.
        if any(group["params"] for group in rest):
            self._step_by_torch(rest)
        with torch.no_grad():
            updates = [self._update(gradient) for gradient in gradients]
            apply_updates([update for update in updates if update.gradient.numel()], self.target)
        return loss

    def _gradients(self) -> tuple[list[Gradient], list[Group]]:
        """Those that idxc takes, and the groups of the other parameters."""
        ours, rest, first = [], [], 0
        for group in self.param_groups:
            rest.append({**group, "params": []})
            for number, parameter in enumerate(group["params"], first):
                if parameter.grad is None:
                    continue
                if parameter.layout is not torch.strided:  # which has no rows to update in place
                    rest[-1]["params"].append(parameter)
                    continue
                gradient = local_gradient(parameter, parameter.grad)
                for name in self.DENSE_ONLY if gradient.is_sparse else ():
                    if group[name]:
                        complaint = f"the option {name} does not work with sparse gradients"
                        raise RejectedByTorchError(f"{type(self).__name__}: {complaint}")
                is_usual = not (parameter.is_complex() or group.get("differentiable"))
                # Under `fused`, a GradScaler leaves it to torch's kernel to unscale.
                is_scaled = getattr(self, "grad_scale", None) is not None
                if self.TORCH is None or (
                    is_usual and not is_scaled and self._takes(parameter, gradient)
                ):
                    ours.append(self._rows_of(parameter, group, number, gradient))
                else:
                    rest[-1]["params"].append(parameter)
            first += len(group["params"])
        return ours, rest

    def _rows_of(self, parameter: Tensor, group: Group, number: int, gradient: Tensor) -> Gradient:
        if gradient.is_sparse and self._wants_dense(parameter, group, gradient):
            gradient = self._densified(gradient)
        if not gradient.is_sparse:
            values = gradient if gradient.dim() else gradient[None]
            ids = torch.arange(len(values), device=values.device)
            return Gradient(parameter, group, number, ids, values, min(gradient.dim(), 1), False)
        ids, values = self._flat_ids(gradient), private.coo_arrays(gradient)[1]
        return Gradient(parameter, group, number, ids, values, gradient.sparse_dim(), True)

    def _densified(self, gradient: Tensor) -> Tensor:
        axes, values = gradient.sparse_dim(), private.coo_arrays(gradient)[1]
        height = gradient.shape[:axes].numel()
        ids, values = self._merged(self._flat_ids(gradient), values, height)
        dense = values.new_zeros(height, *values.shape[1:])
        return dense.index_copy_(0, ids, values).view(gradient.shape)

    def _flat_ids(self, gradient: Tensor) -> Tensor:
        indices = private.coo_arrays(gradient)[0]
        if len(indices) == 1:
            return indices[0]
        flat = indices.new_zeros(indices.shape[1])
        for index, size in zip(indices, gradient.shape, strict=False):
            if len(bad := index[(index < 0) | (index >= size)]):
                raise IndexRangeError.of(f"{type(self).__name__}.step", int(bad[0]), size)
            flat = flat * size + index
        return flat

    def _merged(self, ids: Tensor, values: Tensor, height: int) -> tuple[Tensor, Tensor]:
        origin, target = f"{type(self).__name__}.step", target_for(ids.device, self.target)
        return merge_duplicates(ids, values.to(state_dtype(values)), height, origin, target)

    def _coalesce(self, gradients: list[Gradient]) -> None:
        """Torch drops the flag that says so when it stores a gradient, so the order is checked."""
        indices, heights = [g.ids for g in gradients], [g.height for g in gradients]
        for g, height, is_done in zip(
            gradients, heights, are_coalesced(indices, heights, self.target), strict=True
        ):
            if not is_done:
                g.ids, g.values = self._merged(g.ids, g.values, height)

    def _step_by_torch(self, groups: list[Group]) -> None:
        """On a twin that shares the state, and without the wrapper that would run hooks again."""
        assert self.TORCH is not None
        twin = object.__new__(self.TORCH)
        vars(twin).update(vars(self), param_groups=groups)
        with torch.set_grad_enabled(self.defaults.get("differentiable", False)):
            inspect.unwrap(self.TORCH.step)(twin)

    def _update(self, gradient: Gradient) -> Update:
        parameter = gradient.parameter
        self._follow_dtype(parameter)
        rule, states, numbers = self._plan(gradient)
        tables = [gradient.as_table(tensor) for tensor in (parameter, *states)]
        update = Update(rule, tables, gradient.ids, gradient.values, numbers)
        if parameter.dtype in HALVES:
            state = self.state[parameter]
            update.key = key_of(
                state.setdefault("seed", _seed(gradient.number)), int(state["step"])
            )
            update.first_row = first_row(parameter)
        return update

    def _follow_dtype(self, parameter: Tensor) -> None:
        """The model may have been converted since the state was made, by `.double()` say."""
        self._complete(parameter)
        state, dtype = self.state.get(parameter, {}), state_dtype(parameter)
        for name, value in state.items():
            if isinstance(value, Tensor) and name != "step" and value.dtype != dtype:
                state[name] = value.to(dtype)

    def _complete(self, parameter: Tensor) -> None:
        """Makes whatever state a step would, which a distributed checkpoint can then load into."""

    def state_dict(self) -> dict[str, Any]:
        parameters = chain.from_iterable(group["params"] for group in self.param_groups)
        for number, parameter in enumerate(parameters):
            self._complete(parameter)
            if parameter.dtype in HALVES and self.state.get(parameter):
                self.state[parameter].setdefault("seed", _seed(number))
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Torch casts all state to the parameter's type, which would round a half table's."""
        loaded: list[dict[str, Any]] = []  # as it is after the user's own hooks

        def restore(_: Optimizer) -> None:
            keys = chain.from_iterable(group["params"] for group in loaded[0]["param_groups"])
            parameters = chain.from_iterable(group["params"] for group in self.param_groups)
            for key, parameter in zip(keys, parameters, strict=True):
                for name, value in loaded[0]["state"].get(key, {}).items():
                    if parameter.dtype in HALVES and isinstance(value, Tensor) and name != "step":
                        self.state[parameter][name] = value.to(parameter.device, torch.float32)

        with (
            self.register_load_state_dict_pre_hook(lambda _, given: loaded.append(given)),
            self.register_load_state_dict_post_hook(restore, prepend=True),
        ):
            super().load_state_dict(state_dict)


def _seed(number: int) -> int:
    """Ranks often have seeds of their own, but must round a replicated table alike."""
    is_rank = torch.distributed.is_available() and torch.distributed.is_initialized()
    return key_of(0 if is_rank else torch.initial_seed(), number)
