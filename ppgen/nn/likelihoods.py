"""The likelihoods: each maps a network's outputs to a distribution over the cells of one block.

The outputs have shape (..., parameters, cells). They are relative to the block's statistics, so that
zero outputs approximate each column's marginal distribution.
"""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints
from torch.nn import functional

from ppgen.tables.features import CategoricalBlock, ColumnBlock, GaussianBlock


class Likelihood(NamedTuple):
    """A likelihood kind."""

    #: Maps a block and the network's outputs to the distribution of the block's cells.
    build_distribution: Callable[[Any, Tensor], dist.Distribution]
    #: The network's outputs per cell, or None for one per class.
    parameter_count: int | None


def _build_gaussian(block: GaussianBlock, outputs: Tensor) -> dist.Distribution:
    mean, raw_scale = outputs.unbind(-2)
    scale = block.min_scale + block.scale * functional.softplus(raw_scale)
    return dist.Normal(block.location + block.scale * mean, scale, validate_args=False)


def _build_bernoulli(block: ColumnBlock, outputs: Tensor) -> dist.Distribution:
    return dist.Bernoulli(logits=outputs[..., 0, :] + block.location.logit(1e-3), validate_args=False)


def _build_categorical(block: CategoricalBlock, outputs: Tensor) -> dist.Distribution:
    return dist.Categorical(logits=(outputs + block.log_counts).mT, validate_args=False)


def _build_negative_binomial(block: ColumnBlock, outputs: Tensor) -> dist.Distribution:
    mean, raw_concentration = outputs.unbind(-2)
    log_mean, log_count = block.location + block.scale * mean, 8 * torch.tanh((raw_concentration + 1) / 8)
    return dist.NegativeBinomial(log_count.exp(), logits=log_mean - log_count, validate_args=False)


def _build_discretized_logistic(block: ColumnBlock, outputs: Tensor) -> dist.Distribution:
    mean, log_scale = outputs.unbind(-2)
    return DiscretizedLogistic(block.location + block.scale * mean, 0.1 + 0.5 * block.scale * log_scale.exp())


LIKELIHOODS = {
    "gaussian": Likelihood(_build_gaussian, 2),
    "bernoulli": Likelihood(_build_bernoulli, 1),
    "categorical": Likelihood(_build_categorical, None),
    "counts": Likelihood(_build_negative_binomial, 2),
    "pixels": Likelihood(_build_discretized_logistic, 2),
}


class DiscretizedLogistic(dist.TorchDistribution):
    """A logistic distribution, rounded and clipped to the integers 0 to 255 (Salimans et al. 2017).

    Args:
        loc: The location, in levels.
        scale: The scale, of the same shape.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.integer_interval(0, 255)

    def __init__(self, loc: Tensor, scale: Tensor) -> None:
        self.loc, self.scale = loc, scale
        super().__init__(loc.shape, validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        """Compute the log mass of grey levels.

        Args:
            value: Levels from 0 to 255, which broadcast with `loc`.

        Returns:
            A tensor of the broadcast shape.
        """
        # sigmoid(b) - sigmoid(a) = sigmoid(b) sigmoid(-a) (1 - exp(a - b)), which avoids cancellation.
        log_cdf = functional.logsigmoid((value + 0.5 - self.loc) / self.scale)
        log_survival = functional.logsigmoid((self.loc - value + 0.5) / self.scale)
        interior = log_cdf + log_survival + (-torch.expm1(-1 / self.scale)).log()
        return torch.where(value < 0.5, log_cdf, torch.where(value > 254.5, log_survival, interior))

    def sample(self, sample_shape: Any = ()) -> Tensor:
        """Draw grey levels.

        Args:
            sample_shape: The leading dimensions of the result.

        Returns:
            Floats of shape (*sample_shape, *batch_shape).
        """
        uniform = torch.rand(self.shape(sample_shape), dtype=self.loc.dtype, device=self.loc.device)
        return (self.loc + self.scale * uniform.logit(1e-7)).round().clamp(0, 255).detach()

    @property
    def mean(self) -> Tensor:
        """The mean of the clipped logistic, which is within half a level of the exact mean."""
        above_min, above_max = (functional.softplus((self.loc - limit) / self.scale) for limit in (0, 255))
        return self.scale * (above_min - above_max)
