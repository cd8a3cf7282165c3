"""The parameters with the lowest validation loss."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ppgen.runtime import is_library_error
from ppgen.storage import copy_tensor, storable


@storable("Best", fields={"losses": "scores"})
@dataclass
class BestParameters:
    """The validation losses of a run, and a copy of the tensors at the lowest."""

    #: The validation loss, by step.
    losses: dict[int, float] = field(default_factory=dict)
    #: The step of the lowest loss, or 0 if there is none.
    step: int = 0
    values: list[Tensor] = field(default_factory=list)

    def record(self, step: int, loss: float, tensors: list[Tensor]) -> None:
        """Add a validation result.

        Args:
            step: The number of steps taken.
            loss: The validation loss.
            tensors: The parameters and buffers, copied if `loss` is the lowest so far.
        """
        if loss <= self.losses.get(self.step, math.inf):
            self.step, self.values = step, [tensor.detach().clone() for tensor in tensors]
        self.losses[step] = loss

    def restore(self, tensors: list[Tensor]) -> None:
        """Copy the best values back.

        Args:
            tensors: As for `record`. Parameters created after the best step come last and are unchanged.
        """
        for tensor, value in zip(tensors, self.values, strict=False):
            copy_tensor(tensor, value)

    def has_plateaued(self, stage_start: int, max_evaluations: int = 3) -> bool:
        """Test whether validation has stopped improving.

        Args:
            stage_start: The first step at the current learning rate.
            max_evaluations: The number of validations without improvement that make a plateau.

        Returns:
            Whether that many have followed both `stage_start` and the best step.
        """
        return sum(step > max(stage_start, self.step) for step in self.losses) >= max_evaluations


def evaluate_or_nan(compute_loss: Callable[[], float]) -> float:
    """Evaluate a loss that may overflow.

    Args:
        compute_loss: Returns the loss. Errors from the user's own code propagate.

    Returns:
        The loss, or NaN if a distribution or a factorization rejected its arguments.
    """
    try:
        return compute_loss()
    except (ValueError, torch.linalg.LinAlgError) as error:
        if not is_library_error(error):
            raise
        return math.nan
