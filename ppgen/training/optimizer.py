"""Parameter updates, in tensor operations that a graph can hold."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ppgen.training.adam import AdamConfig
from ppgen.training.user_optimizer import is_customized, make_pyro_optimizer, to_adam_config

# Adam moves each weight by about the learning rate, and so a layer's output by that times sqrt(fan-in).
# The default rate is this constant over sqrt(fan-in).
_BASE_LEARNING_RATE = 0.05


class ParameterGroup:
    """Parameters that share their settings, held as views of one flat vector, `values`.

    Args:
        parameters: Tensors of one dtype. Their storage is replaced by views of `values`.
        config: Their Adam settings, or None for an optimizer outside the graph. In that case
            `first_moment` holds the pending gradient, and `second_moment` the values before the last step.
    """

    def __init__(self, parameters: list[Tensor], config: AdamConfig | None) -> None:
        self.parameters, self.config = parameters, config
        self.values = torch.cat([parameter.detach().reshape(-1) for parameter in parameters])
        for parameter, view in zip(parameters, self._unflatten(self.values), strict=True):
            parameter.data = view
        self.first_moment, self.second_moment = torch.zeros_like(self.values), torch.zeros_like(self.values)
        self.average = self.values.clone()
        #: Whether a gradient is pending for an optimizer outside the graph.
        self.is_pending = self.values.new_zeros((), dtype=torch.bool)
        #: Both betas and the learning-rate decay, each to the power of the step count.
        self.powers = self.values.new_ones(3, dtype=torch.float64)
        # The learning rate is a tensor, so that another rate reuses the compiled step.
        self._adam = config and replace(config, lr=self.powers.new_tensor(config.lr))
        self._bases = self.powers.new_tensor([*config.betas, config.lrd] if config else [1, 1, 1])

    @property
    def has_gradient(self) -> bool:
        """Whether any parameter has a gradient."""
        return any(parameter.grad is not None for parameter in self.parameters)

    def flatten_gradient(self) -> Tensor:
        """Return the gradient in the shape of `values`, with zeros for parameters that have none."""
        gradients = (torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in self.parameters)
        return torch.cat([gradient.reshape(-1) for gradient in gradients])

    def split_by_gradient(self) -> list["ParameterGroup"]:
        """Return one group of the parameters with a gradient and one of the rest, or else this group."""
        subsets = [
            [p for p in self.parameters if (p.grad is None) == is_unused] for is_unused in (False, True)
        ]
        if not all(subsets):
            return [self]
        state, groups = self.get_state(), [ParameterGroup(subset, self.config) for subset in subsets]
        for group in groups:
            group.set_state(state)
        return groups

    def get_state(self) -> dict[Tensor, list[Tensor]]:
        """Return, for each parameter, views of its two moments, its average and `powers`."""
        vectors = map(self._unflatten, (self.first_moment, self.second_moment, self.average))
        return {p: [*views, self.powers] for p, *views in zip(self.parameters, *vectors, strict=True)}

    def set_state(self, state: Mapping[Tensor, list[Tensor]]) -> None:
        """Overwrite the state in place.

        Args:
            state: As from `get_state`. Parameters that it lacks are unchanged.
        """
        for parameter, views in self.get_state().items():
            for view, value in zip(views, state.get(parameter, views), strict=True):
                view.copy_(value)

    def update(self, gradient: Tensor, commit: Tensor, rate: Tensor, weight: Tensor) -> None:
        """Take a step, or store the gradient for an optimizer outside the graph.

        Args:
            gradient: The gradient, in the shape of `values`.
            commit: A Boolean scalar. If False, the step has no effect.
            rate: The multiplier of the learning rate.
            weight: The weight of the new values in the running average.
        """
        adam = self._adam
        if adam is None:
            self.first_moment.copy_(gradient)
            self.is_pending.copy_(commit)
            return
        powers = self.powers * self._bases
        values, first, second = adam.compute_update(
            self.values, gradient, self.first_moment, self.second_moment, powers, rate
        )
        updates = [(self.powers, powers), (self.first_moment, first), (self.second_moment, second)]
        if adam.is_averaged:
            updates.append((self.average, self.average + weight * (values - self.average)))
        for target, new in [*updates, (self.values, values)]:
            target.copy_(torch.where(commit, new, target))

    def release_gradient(self) -> None:
        """Move the pending gradient to the parameters, for an optimizer outside the graph."""
        self.is_pending.fill_(False)
        self.second_moment.copy_(self.values)
        for parameter, gradient in zip(self.parameters, self._unflatten(self.first_moment), strict=True):
            parameter.grad = gradient

    def rebind_parameters(self) -> None:
        """Make the parameters views of `values` again, after an optimizer has assigned to their `data`."""
        for parameter, view in zip(self.parameters, self._unflatten(self.values), strict=True):
            if parameter.data_ptr() != view.data_ptr():
                parameter.data = view.copy_(parameter.data)

    def _unflatten(self, vector: Tensor) -> list[Tensor]:
        chunks = vector.split([parameter.numel() for parameter in self.parameters])
        return [chunk.view(parameter.shape) for chunk, parameter in zip(chunks, self.parameters, strict=True)]


class Optimizer:
    """The default Adam, or the user's optimizer: inside the graph if it is an Adam variant, else after it.

    Args:
        optimizer: The `optimizer=` option.
        lr: The `lr=` option.
        networks: The weights of neural networks, each with its Adam settings or None for the defaults.
    """

    def __init__(
        self, optimizer: Any, lr: float | None, networks: Mapping[Tensor, AdamConfig | None]
    ) -> None:
        self.user_optimizer, self.lr, self.networks = make_pyro_optimizer(optimizer, lr), lr, networks
        self._is_customized = self.user_optimizer is not None and is_customized(self.user_optimizer)
        self.groups: list[ParameterGroup] = []
        self._parameters: set[Tensor] = set()

    @property
    def runs_outside_graph(self) -> bool:
        """Whether each step must be followed by `update_outside_graph`."""
        return any(group.config is None for group in self.groups)

    def add_parameters(self, parameters: Iterable[Tensor]) -> None:
        """Group new parameters by their settings and dtype.

        Args:
            parameters: Any tensors. Those that are known or frozen are ignored.
        """
        grouped: dict[tuple[Any, ...], list[Tensor]] = {}
        for parameter in parameters:
            if parameter not in self._parameters and parameter.requires_grad:
                self._parameters.add(parameter)
                grouped.setdefault((self._get_config(parameter), parameter.dtype), []).append(parameter)
        self.groups += [ParameterGroup(members, config) for (config, _), members in grouped.items()]

    def regroup(self, parameters: Iterable[Tensor]) -> bool:
        """Separate the parameters that this step did not use, which must not be updated, as in Pyro.

        Args:
            parameters: All parameters of the program, after its backward pass.

        Returns:
            Whether the groups changed.
        """
        previous_groups = self.groups
        self.groups = [subgroup for group in previous_groups for subgroup in group.split_by_gradient()]
        self.add_parameters(parameter for parameter in parameters if parameter.grad is not None)
        return self.groups != previous_groups

    def zero_grad(self) -> None:
        """Discard all gradients."""
        for parameter in self._parameters:
            parameter.grad = None

    def update(
        self, loss: Tensor, gradients: Mapping[ParameterGroup, Tensor], rate: Tensor, weight: Tensor
    ) -> Tensor:
        """Take a step unless the loss or the squared norm of the gradient is not finite.

        Args:
            loss: The scalar loss.
            gradients: The flat gradient of each group to update.
            rate: The multiplier of the learning rate.
            weight: The weight of the new values in the running average.

        Returns:
            A Boolean scalar: whether the step was committed.
        """
        commit = sum((gradient.square().sum() for gradient in gradients.values()), loss).abs() < torch.inf
        for group, gradient in gradients.items():
            group.update(gradient, commit, rate, weight)
        return commit

    def update_outside_graph(self) -> None:
        """Apply the pending gradients with the user's optimizer."""
        groups = [group for group in self.groups if group.config is None and group.is_pending]
        for group in groups:
            group.release_gradient()
        self.user_optimizer([parameter for group in groups for parameter in group.parameters])
        for group in groups:
            group.rebind_parameters()

    def get_state(self, parameters: Mapping[str, Tensor]) -> dict[str, Any]:
        """Collect the state for a checkpoint.

        Args:
            parameters: The parameters by name.

        Returns:
            The groups' members and moments, and the state of an optimizer outside the graph.
        """
        names = {parameter: name for name, parameter in parameters.items()}
        groups = [{names[p]: views for p, views in group.get_state().items()} for group in self.groups]
        return {"groups": groups, "given": self.user_optimizer.get_state() if self.runs_outside_graph else {}}

    def restore_groups(self, state: dict[str, Any], parameters: Mapping[str, Tensor]) -> None:
        """Rebuild the groups of a stored state. `set_state` then fills them.

        Args:
            state: The result of `get_state`.
            parameters: The parameters by name.
        """
        members = [[parameters[name] for name in group] for group in state["groups"]]
        self.groups = [ParameterGroup(group, self._get_config(group[0])) for group in members]
        self._parameters = {parameter for group in members for parameter in group}

    def set_state(self, state: dict[str, Any], parameters: Mapping[str, Tensor]) -> None:
        """Overwrite the moments in place, and the state of the user's optimizer.

        Args:
            state: The result of `get_state`.
            parameters: The parameters by name.
        """
        stored = {parameters[name]: values for group in state["groups"] for name, values in group.items()}
        for group in self.groups:
            group.set_state(stored)
        if self.user_optimizer is not None:
            self.user_optimizer.optim_objs.clear()
            self.user_optimizer.set_state(state["given"])

    def revert_step(self, rate: float) -> None:
        """Undo the last committed step.

        Args:
            rate: The multiplier of the learning rate at that step.
        """
        for group in self.groups:
            if group.config is None:
                group.values.copy_(group.second_moment)
            elif group.powers[0] < 1:
                moments = group.first_moment, group.second_moment
                group.values += group.config.compute_decrement(*moments, group.powers, rate)

    def apply_averages(self) -> None:
        """Replace the values by their running averages, in the groups that keep one."""
        for group in self.groups:
            if group.config and group.config.is_averaged:
                group.values.copy_(group.average)

    def release_parameters(self) -> None:
        """Give each parameter its own storage again."""
        for parameter in self._parameters:
            parameter.data, parameter.grad = parameter.data.clone(), None

    def _get_config(self, parameter: Tensor) -> AdamConfig | None:
        if self.user_optimizer is not None:
            return None if self._is_customized else to_adam_config(self.user_optimizer, parameter)
        if config := self.networks.get(parameter):
            return config
        is_network = parameter in self.networks
        fan_in = max(1, *(p.shape[1:].numel() for p in (self.networks if is_network else [parameter])))
        lr = self.lr or _BASE_LEARNING_RATE / fan_in**0.5
        return AdamConfig(lr, betas=(0.9, 0.99), is_averaged=not is_network)
