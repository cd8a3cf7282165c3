"""Adam's update in a graph, on a Pyro optimizer's own state, so that either can take the next step."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from pyro.optim import PyroLRScheduler, PyroOptim
from pyro.optim.clipped_adam import ClippedAdam
from torch import Tensor

from ppgen.compat import get_live_clip_arguments, has_step_hooks
from ppgen.training.adam import AdamConfig

_UNSUPPORTED_OPTIONS = ("amsgrad", "maximize", "differentiable", "centered_variance")


class _ParameterOptimizer:
    """The torch optimizer that Pyro keeps for one parameter."""

    def __init__(self, optim: PyroOptim, parameter: Tensor) -> None:
        self.parameter, self.wrapper = parameter, optim.optim_objs[parameter]
        self.clip = optim.grad_clip[parameter]
        self._clip_arguments = get_live_clip_arguments(self.clip) if self.clip else {}
        self._expected_clip_arguments = dict(self._clip_arguments)
        self.optimizer = getattr(self.wrapper, "optimizer", self.wrapper)
        self.group, self.state = self.optimizer.param_groups[0], self.optimizer.state.get(parameter, {})
        self.is_clipped = type(self.optimizer) is ClippedAdam
        # ClippedAdam counts in Python, and torch's Adam on the CPU whatever the parameter's device.
        self.counts_on_host = getattr(self.state.get("step"), "device", None) != parameter.device
        self._get_fixed_settings = operator.itemgetter(*self.group.keys() - {"lr", "betas"})
        self._tensor_names = [name for name, value in self.state.items() if isinstance(value, Tensor)]
        self._expected_settings = self._get_fixed_settings(self.group)
        self._expected_tensors = [self.state[name] for name in self._tensor_names]

    @property
    def is_adam(self) -> bool:
        is_known = type(self.optimizer) in (torch.optim.Adam, torch.optim.AdamW, ClippedAdam)
        has_options = any(map(self.group.get, _UNSUPPORTED_OPTIONS)) or torch.is_tensor(self.group.get("lr"))
        return is_known and not (has_options or has_step_hooks(self.optimizer) or self.parameter.is_complex())

    def is_valid(self, optim: PyroOptim) -> bool:
        """`load_state_dict` replaces the groups, and `set_state` the optimizers."""
        return (
            optim.optim_objs.get(self.parameter) is self.wrapper
            and optim.grad_clip.get(self.parameter) is self.clip
            and self._clip_arguments == self._expected_clip_arguments
            and self.optimizer.param_groups[0] is self.group
            and self.optimizer.state.get(self.parameter) is self.state
            and self._get_fixed_settings(self.group) == self._expected_settings
            and all(map(operator.is_, map(self.state.get, self._tensor_names), self._expected_tensors))
            and not has_step_hooks(self.optimizer)
        )

    def get_settings(self) -> tuple[float, ...]:
        """Return what may differ at each step: the learning rate, the betas and the host's step count."""
        lr = self.group["lr"] * self.group["lrd"] if self.is_clipped else self.group["lr"]
        return lr, *self.group["betas"], float(self.state["step"]) + 1 if self.counts_on_host else 0

    def advance_host_state(self) -> None:
        if self.is_clipped:
            self.group["lr"] *= self.group["lrd"]
        if self.counts_on_host:
            self.state["step"] += 1

    def update(self, settings: Tensor) -> None:
        parameter, group, state = self.parameter, self.group, self.state
        if self.clip:
            self.clip(parameter)
        count = settings[3] if self.counts_on_host else state["step"].add_(1)
        decoupled = type(self.optimizer) is torch.optim.AdamW or group.get("decoupled_weight_decay", False)
        lr, *betas = settings[:3]
        adam = AdamConfig(
            lr, tuple(betas), group["eps"], group["weight_decay"], decoupled, group.get("clip_norm")
        )
        targets = parameter, state["exp_avg"], state["exp_avg_sq"]
        assert parameter.grad is not None
        updated = adam.compute_update(
            parameter, parameter.grad, *targets[1:], (betas[0] ** count, betas[1] ** count, 1)
        )
        for tensor, value in zip(targets, updated, strict=True):
            tensor.copy_(value)


class PyroAdam:
    """The update of `optim`, Pyro's Adam, AdamW or ClippedAdam, for the parameters of `entries`."""

    def __init__(self, optim: PyroOptim, entries: list[_ParameterOptimizer]) -> None:
        self.optim, self.entries = optim, entries
        self.settings = torch.zeros(len(entries), 4, dtype=torch.float64, device=entries[0].parameter.device)
        self._staged = self.settings.cpu()
        self._staged_array: Any = self._staged.numpy()

    @classmethod
    def from_optimizer(cls, optim: PyroOptim, parameters: Sequence[Tensor]) -> "PyroAdam | None":
        """Build the in-graph update for a Pyro optimizer.

        Args:
            optim: The user's optimizer or scheduler.
            parameters: The unconstrained parameters of the step.

        Returns:
            The update, or None unless `optim` is an Adam that has stepped all `parameters`.
        """
        is_plain = type(optim) in (PyroOptim, PyroLRScheduler)
        if (
            not is_plain
            or not parameters
            or any(p.grad is None or p not in optim.optim_objs for p in parameters)
        ):
            return None
        entries = [_ParameterOptimizer(optim, parameter) for parameter in parameters]
        return cls(optim, entries) if all(entry.is_adam for entry in entries) else None

    def stage_settings(self) -> bool:
        """Copy this step's settings to the device.

        Returns:
            False if a change to the optimizer has invalidated the graph.
        """
        if not all(entry.is_valid(self.optim) for entry in self.entries):
            return False
        self._staged_array[:] = [entry.get_settings() for entry in self.entries]
        if self._staged is not self.settings:
            self.settings.copy_(self._staged)
        return True

    @torch.no_grad()
    def update(self) -> None:
        """Update the parameters and the optimizer's tensors from the gradients."""
        for entry, settings in zip(self.entries, self.settings, strict=True):
            entry.update(settings)

    def advance_host_state(self) -> None:
        """Advance the state that the optimizer keeps off the parameters' device, after a graph's step."""
        for entry in self.entries:
            entry.advance_host_state()
