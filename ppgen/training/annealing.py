"""The weight on the ELBO's KL term: a constant beta, or a warm-up."""

import bisect
import math
import numbers
from collections.abc import Callable

import numpy as np

from ppgen.data.validation import check_argument

#: A number, or a function from the step to a number.
KLWeightSpec = float | Callable[[int], float]

# A step beyond any run, at which a schedule is taken to have its final weight.
_HORIZON = 2**24


def anneal(steps: int, start: float = 0.0, end: float = 1.0) -> Callable[[int], float]:
    """Build a linear KL warm-up: weight = start + (end - start) min(1, step / steps).

    Args:
        steps: The length of the warm-up.
        start: The weight at step 0.
        end: The weight from step `steps` on.

    Returns:
        A function of the step, for `kl_weight=`.
    """
    check_argument("steps", steps, steps > 0, "a positive number")
    return lambda step: start + (end - start) * min(1.0, step / steps)


class KLSchedule:
    """The KL weight at each step. A warm-up is compressed to at most half of a planned run.

    Args:
        weight: The `kl_weight=` option.
        planned_steps: The length of the run, if it is fixed.

    Attributes:
        final_weight: The weight after the warm-up.
        warm_up_steps: The first step that has the final weight.
        is_shortened: Whether the warm-up was compressed.
    """

    def __init__(self, weight: KLWeightSpec, planned_steps: int | None = None) -> None:
        self._function = weight if callable(weight) else lambda _: weight
        self.final_weight = self._evaluate(_HORIZON)
        grid = [*range(1000), *np.geomspace(1000, _HORIZON, 1000, dtype=int).tolist()]
        last_step = max((step for step in grid if not self._is_final(step)), default=-1)
        if last_step > _HORIZON / 4:
            raise ValueError(
                f"kl_weight must become constant, to define the objective; it still changes at step "
                f"{last_step:,}. End the schedule on a constant."
            )
        length = bisect.bisect_left(range(2 * last_step + 2), True, max(last_step, 0), key=self._is_final)
        self.warm_up_steps = min(length, planned_steps // 2) if planned_steps else length
        self._speedup = length / max(1, self.warm_up_steps)
        self.is_shortened = self.warm_up_steps < length

    def get_weights(self, first_step: int, count: int) -> np.ndarray:
        """Compute the weights of consecutive steps.

        Args:
            first_step: The index of the first step.
            count: The number of steps.

        Returns:
            The weights, of shape `(count,)`.
        """
        weights = np.full(count, self.final_weight)
        for step in range(first_step, min(first_step + count, self.warm_up_steps)):
            weights[step - first_step] = self._evaluate(round(step * self._speedup))
        return weights

    def _is_final(self, step: int) -> bool:
        return math.isclose(self._evaluate(step), self.final_weight, rel_tol=1e-3)

    def _evaluate(self, step: int) -> float:
        value = self._function(step)
        is_valid = isinstance(value, numbers.Real) and 0 <= value < math.inf
        check_argument(
            "kl_weight", value, is_valid, "a non-negative number, or a function of the step to one"
        )
        return float(value)
