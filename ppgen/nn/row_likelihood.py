"""The likelihood of a row, whose cells may be of different kinds or missing."""

from collections.abc import Callable
from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from ppgen.nn.likelihoods import LIKELIHOODS
from ppgen.tables.codec import TableCodec


def count_block_outputs(codec: TableCodec) -> list[int]:
    """Count the network outputs that parameterize a row.

    Args:
        codec: A codec with fitted features.

    Returns:
        The count for each of its blocks.
    """
    return [(LIKELIHOODS[b.kind].parameter_count or b.class_count) * b.cell_count for b in codec.blocks]


class RowDistribution(dist.TorchDistribution):
    """A row of independent cells. NaN cells are marginalized out.

    Args:
        codec: Supplies each cell's likelihood kind and statistics.
        outputs: A network's outputs, of shape (..., sum(count_block_outputs(codec))).
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.dependent

    def __init__(self, codec: TableCodec, outputs: Tensor) -> None:
        self.codec = codec
        #: The distribution of each block's cells.
        self.parts = [
            LIKELIHOODS[block.kind].build_distribution(block, part.unflatten(-1, (-1, block.cell_count)))
            for block, part in zip(codec.blocks, outputs.split(count_block_outputs(codec), -1), strict=True)
        ]
        super().__init__(outputs.shape[:-1], torch.Size(codec.schema.shape), validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        """Sum the log-probabilities of the observed cells.

        Args:
            value: Encoded rows of shape (..., *event_shape), with NaN for missing cells.

        Returns:
            Shape (...), broadcast with `batch_shape`.
        """
        total: Any = 0
        for part, cells in zip(self.parts, self.codec.split_blocks(value), strict=True):
            is_missing = cells.isnan()
            total = total + part.log_prob(cells.masked_fill(is_missing, 0)).masked_fill(is_missing, 0).sum(-1)
        return total

    def sample(self, sample_shape: Any = ()) -> Tensor:
        """Draw encoded rows.

        Args:
            sample_shape: The leading dimensions of the result.

        Returns:
            Shape (*sample_shape, *batch_shape, *event_shape).
        """
        return self.codec.merge_blocks([part.sample(sample_shape) for part in self.parts])

    def expand(self, batch_shape: Any, _instance: Any = None) -> dist.TorchDistribution:
        """Broadcast the distribution.

        Args:
            batch_shape: The new batch shape.

        Returns:
            A distribution with that batch shape.
        """
        return self if tuple(batch_shape) == self.batch_shape else super().expand(batch_shape)

    def compute_point_estimate(self, average: Callable[[Tensor], Tensor] = lambda values: values) -> Tensor:
        """Estimate each cell by its mean, the mode of its labels, or the median of its ordered labels.

        Args:
            average: Reduces batch dimensions of means and probabilities, to estimate under a mixture.

        Returns:
            Encoded rows of shape (..., *event_shape).
        """
        estimates = []
        for block, part in zip(self.codec.blocks, self.parts, strict=True):
            if block.kind == "categorical":
                probs = average(part.probs)
                estimates.append((probs.cumsum(-1) < 0.5).sum(-1).where(block.is_ordered, probs.argmax(-1)))
            else:
                estimates.append(average(part.mean))
        return self.codec.merge_blocks(estimates)
