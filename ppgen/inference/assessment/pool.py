"""Stored draws, from which a fit returns as many as are requested."""

from dataclasses import dataclass

from torch import Tensor

from ppgen.diagnostics.importance import resample_indices
from ppgen.program.draws import check_draw_count
from ppgen.program.vectorize import Tensors


@dataclass(frozen=True)
class DrawPool:
    """Draws that approximate the posterior.

    Attributes:
        values: Either each latent site or the automatic guide's vector, of shape (draws, ...).
        weights: Normalized weights of shape (draws,), or None to return the draws in their order.
    """

    values: Tensors
    weights: Tensor | None = None

    def select_draws(self, count: int) -> Tensors:
        """Resample the draws. Under equal weights the selection is evenly spaced, and then shuffled.

        Args:
            count: The number of draws.

        Returns:
            Each of `values`, of shape (count, ...).
        """
        check_draw_count(count, (values[0] for values in self.values.values()))
        indices = slice(count) if self.weights is None else resample_indices(self.weights, count)
        return {name: values[indices] for name, values in self.values.items()}
