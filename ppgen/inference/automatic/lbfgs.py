"""L-BFGS as a generator, for an objective that may be non-finite at some points.

torch.optim imports Dynamo and SciPy loads a second BLAS; either takes longer than a small fit.
"""

from collections import deque
from collections.abc import Callable, Iterator

from torch import Tensor


def minimize_lbfgs(
    objective: Callable[[Tensor], tuple[float, Tensor]],
    point: Tensor,
    history_size: int = 20,
    max_backtracks: int = 12,
) -> Iterator[tuple[Tensor, float]]:
    """Minimize `objective` with a backtracking line search, until that finds no decrease.

    Args:
        objective: Maps a point to its value and gradient. Its coordinates should have scales near 1.
        point: The initial point, shape (dim,).
        history_size: The number of past steps that approximate the Hessian.
        max_backtracks: The number of trial points per line search.

    Yields:
        Each accepted point and its value.
    """
    value, gradient = objective(point)
    history: deque[tuple[Tensor, Tensor]] = deque(maxlen=history_size)
    while True:
        step = -_apply_inverse_hessian(gradient, history)
        for _ in range(max_backtracks):
            new_value, new_gradient = objective(point + step)
            if new_value < value + 1e-4 * float(gradient @ step):  # the Armijo condition
                break
            step = step / 3
        else:
            return
        if float(step @ (new_gradient - gradient)) > 0:
            history.append((step, new_gradient - gradient))
        point, value, gradient = point + step, new_value, new_gradient
        yield point, value


def _apply_inverse_hessian(vector: Tensor, history: deque[tuple[Tensor, Tensor]]) -> Tensor:
    """Run the two-loop recursion (Nocedal 1980) over past steps and their gradient differences."""
    if not history:
        return vector / max(1.0, float(vector.abs().max()))
    weights = []
    for step, difference in reversed(history):
        weights.append((step @ vector) / (step @ difference))
        vector = vector - weights[-1] * difference
    step, difference = history[-1]
    vector = vector * ((step @ difference) / (difference @ difference))
    for (step, difference), weight in zip(history, reversed(weights), strict=True):
        vector = vector + (weight - (difference @ vector) / (step @ difference)) * step
    return vector
