"""Adam's update, in tensor operations that a graph can hold."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class AdamConfig:
    """The settings of Adam (Kingma and Ba 2015), with those that AdamW and Pyro's ClippedAdam add.

    Each number may be a tensor, so that it can change without recompilation.
    """

    lr: Any = 1e-3
    betas: tuple[Any, Any] = (0.9, 0.999)
    eps: Any = 1e-8
    weight_decay: Any = 0.0
    decoupled: bool = False
    clip_norm: Any = None
    lrd: Any = 1.0
    #: Whether the result is the average of the last iterates, which removes most of their noise.
    is_averaged: bool = False

    def compute_update(
        self,
        values: Tensor,
        gradient: Tensor,
        first_moment: Tensor,
        second_moment: Tensor,
        powers: Any,
        rate: Any = 1,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Compute one update, without modifying the arguments.

        Args:
            values: The parameters. The next three arguments have the same shape.
            gradient: The gradient of the loss.
            first_moment: The moving average of the gradient.
            second_moment: The moving average of the squared gradient.
            powers: Both betas and `lrd`, each to the power of the step count including this step.
            rate: The multiplier of the learning rate.

        Returns:
            The new `values`, `first_moment` and `second_moment`.
        """
        if self.clip_norm is not None:
            gradient = gradient.clamp(-self.clip_norm, self.clip_norm)
        if self.decoupled:
            values = values * (1 - self.lr * self.weight_decay * rate)
        elif self.weight_decay:
            gradient = gradient + self.weight_decay * values
        first_moment = self.betas[0] * first_moment + (1 - self.betas[0]) * gradient
        second_moment = self.betas[1] * second_moment + (1 - self.betas[1]) * gradient * gradient
        decrement = self.compute_decrement(first_moment, second_moment, powers, rate)
        return values - decrement, first_moment, second_moment

    def compute_decrement(
        self, first_moment: Tensor, second_moment: Tensor, powers: Any, rate: Any
    ) -> Tensor:
        """Compute lr lrd^t rate m / (sqrt(v) + eps), where m and v are the bias-corrected moments.

        Args:
            first_moment: The updated moving average of the gradient.
            second_moment: The updated moving average of the squared gradient.
            powers: As for `compute_update`.
            rate: As for `compute_update`.

        Returns:
            The amount that the step subtracts from the parameters.
        """
        bias_correction = (1 - powers[1]).sqrt()
        step_size = (self.lr * powers[2] * bias_correction / (1 - powers[0]) * rate).to(first_moment.dtype)
        # ClippedAdam adds eps before the bias correction of the second moment, and torch's Adam after.
        eps = self.eps if self.clip_norm is not None else (self.eps * bias_correction).to(first_moment.dtype)
        return step_size * first_moment / (second_moment.sqrt() + eps)
