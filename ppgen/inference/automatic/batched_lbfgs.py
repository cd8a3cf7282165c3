"""L-BFGS on many independent problems at once, with one batched evaluation per iteration."""

from collections.abc import Callable

import torch
from torch import Tensor

_HISTORY_SIZE = 12
_ARMIJO_FRACTION = 1e-4


class BatchedLBFGS:
    """Minimizes each row of `points`. A trust radius per row replaces the line search.

    Args:
        objective: Maps points (rows, dim) to values (rows,) and gradients (rows, dim). A value that is not
            finite rejects the step.
        points: The initial points, in coordinates whose curvature near a minimum is about 1.
        radius: The initial bound on each row's step length, of shape (rows,).

    Attributes:
        points: The best point of each row.
        values: The objective there, or infinity.
        predicted_decrease: What the next full step would gain on each row's quadratic model.
    """

    def __init__(
        self, objective: Callable[[Tensor], tuple[Tensor, Tensor]], points: Tensor, radius: Tensor
    ) -> None:
        self._objective, self.points, self._radius = objective, points, radius
        self.values, self._gradients = self._evaluate(points)
        self.predicted_decrease = torch.full_like(self.values, torch.inf)
        self._steps = self._changes = points.new_zeros(len(points), _HISTORY_SIZE, points.shape[1])
        self._initial_scale = torch.ones_like(self.values)

    def step(self) -> None:
        """Try one step on each row, and keep it where the objective decreases."""
        direction = -self._apply_inverse_hessian(self._gradients)
        length, slope = direction.norm(dim=-1), (direction * self._gradients).sum(-1)
        fraction = (self._radius / length).clamp(max=1).nan_to_num(0)
        step = direction * fraction[:, None]
        values, gradients = self._evaluate(self.points + step)
        is_accepted = values < self.values + _ARMIJO_FRACTION * fraction * slope

        change = gradients - self._gradients
        curvature = (step * change).sum(-1)
        is_convex = is_accepted & (curvature > 0)
        self._steps = _append_where(is_convex, self._steps, step)
        self._changes = _append_where(is_convex, self._changes, change)
        grown_scale = torch.where(is_accepted, 4 * self._initial_scale, self._initial_scale)
        self._initial_scale = torch.where(is_convex, curvature / change.square().sum(-1), grown_scale)
        self._radius = torch.where(
            is_accepted, self._radius.maximum(3 * fraction * length), fraction * length / 4
        )
        self.points = torch.where(is_accepted[:, None], self.points + step, self.points)
        self._gradients = gradients.where(is_accepted[:, None], self._gradients)
        self.values, self.predicted_decrease = values.where(is_accepted, self.values), -slope / 2

    def _evaluate(self, points: Tensor) -> tuple[Tensor, Tensor]:
        values, gradients = self._objective(points)
        is_finite = (values + gradients.square().sum(-1)).isfinite()
        return values.where(is_finite, torch.inf), gradients.where(is_finite[:, None], 0)

    def _apply_inverse_hessian(self, vectors: Tensor) -> Tensor:
        """The two-loop recursion as two triangular solves (Byrd, Nocedal and Schnabel 1994)."""
        steps, changes, vectors = self._steps, self._changes, vectors[..., None]
        products = steps @ changes.mT
        curvatures = products.diagonal(dim1=1, dim2=2)
        curvatures.masked_fill_(curvatures == 0, 1)  # unused history
        first = torch.linalg.solve_triangular(products, steps @ vectors, upper=True)
        scaled = self._initial_scale[:, None, None] * (vectors - changes.mT @ first)
        residual = curvatures[..., None] * first - changes @ scaled
        return (scaled + steps.mT @ torch.linalg.solve_triangular(products.mT, residual, upper=False))[..., 0]


def _append_where(mask: Tensor, history: Tensor, entry: Tensor) -> Tensor:
    return torch.where(mask[:, None, None], torch.cat([history[:, 1:], entry[:, None]], dim=1), history)
