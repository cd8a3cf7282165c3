"""The learning rate at each step, and the step at which a run ends."""

from dataclasses import dataclass

import numpy as np

from ppgen.storage import storable


@dataclass(frozen=True)
class ScheduleConfig:
    """The shape of the learning-rate schedule. Rates are multiples of the peak."""

    #: The rate of each stage. Each decay cuts the stationary variance of the iterates about threefold.
    stage_rates: tuple[float, ...] = (1.0, 0.3, 0.1)
    #: The rate at the end of the cooldown, at which gradient noise is negligible.
    final_rate: float = 0.01
    #: The linear warm-up, during which Adam's second moment is still unreliable.
    warm_up_steps: int = 50
    #: The fraction of a planned run at the peak rate, for leaving a poor initialization.
    cooldown_fraction: float = 0.3
    #: The fraction of a planned run before averaging starts, so that early iterates add no bias.
    average_fraction: float = 0.75
    #: The step at which an open-ended run cools down even if it still improves.
    max_steps: int = 200_000


_CONFIG = ScheduleConfig()


@storable(
    "Schedule",
    fields={"is_constant": "constant", "warm_up_steps": "warm_up", "cooldown_start": "finish_start"},
)
@dataclass
class Schedule:
    """A linear warm-up, stages at constant rates, then a cosine cooldown in which iterates are averaged."""

    #: Whether the rate stays 1, for a user's optimizer that has its own.
    is_constant: bool = False
    warm_up_steps: int = _CONFIG.warm_up_steps
    stage: int = 0
    stage_start: int = 0
    cooldown_start: int | None = None
    average_start: int | None = None
    end: int | None = None

    @classmethod
    def from_step_count(cls, steps: int | None, is_constant: bool) -> "Schedule":
        """Build the initial schedule.

        Args:
            steps: The length of the run, or None if calls of `decay` will determine it.
            is_constant: Whether the rate stays 1.

        Returns:
            The schedule.
        """
        if steps is None:
            return cls(is_constant)
        return cls(
            is_constant,
            warm_up_steps=min(_CONFIG.warm_up_steps, steps // 20),
            cooldown_start=round(_CONFIG.cooldown_fraction * steps),
            average_start=round(_CONFIG.average_fraction * steps),
            end=steps,
        )

    def get_rates(self, first_step: int, count: int) -> np.ndarray:
        """Compute the multipliers of the learning rate.

        Args:
            first_step: The index of the first step.
            count: The number of steps.

        Returns:
            The multipliers, of shape `(count,)`.
        """
        if self.is_constant:
            return np.ones(count)
        steps = np.arange(first_step, first_step + count)
        rates = _CONFIG.stage_rates[self.stage] * np.minimum(1, (steps + 1) / (self.warm_up_steps + 1))
        if self.cooldown_start is None or self.end is None:
            return rates
        progress = np.clip((steps - self.cooldown_start) / (self.end - self.cooldown_start), 0, 1)
        return rates + (_CONFIG.final_rate - rates) * np.sin(progress * np.pi / 2) ** 2

    def get_average_weights(self, first_step: int, count: int) -> np.ndarray:
        """Compute each iterate's weight in the running average: 1 / max(1, step - average_start + 1).

        Args:
            first_step: The index of the first step.
            count: The number of steps.

        Returns:
            The weights, of shape `(count,)`.
        """
        if self.average_start is None:
            return np.ones(count)
        return 1 / np.maximum(np.arange(first_step, first_step + count) - self.average_start + 1, 1)

    def exceeds_step_limit(self, step: int) -> bool:
        """Test whether an open-ended run must cool down.

        Args:
            step: The number of steps taken.

        Returns:
            Whether `step` has reached the limit.
        """
        return step >= _CONFIG.max_steps

    def decay(self, step: int, min_cooldown_steps: int) -> None:
        """Start the next stage, or the cooldown after the last.

        Args:
            step: The number of steps taken.
            min_cooldown_steps: The minimum length of the cooldown, which is otherwise `step // 2`.
        """
        if self.stage + 1 < len(_CONFIG.stage_rates) and not self.exceeds_step_limit(step):
            self.stage, self.stage_start = self.stage + 1, step
        elif self.is_constant:
            self.end = step
        else:
            length = min(max(min_cooldown_steps, step // 2), _CONFIG.max_steps // 2)
            self.cooldown_start, self.average_start, self.end = step, step + length // 4, step + length
