"""Starting points that are dispersed over everything the prior allows."""

from contextlib import suppress
from functools import partial

import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import biject_to, constraints

from ppgen.nn.triangular import Gaussian
from ppgen.program.layout import LatentLayout
from ppgen.program.log_density import LogDensity
from ppgen.program.sites import Site, get_base_distribution, is_enumerated
from ppgen.program.supports import get_support

# The logarithms of the least and the greatest factor on the sds of a fitted Gaussian.
_LOG_INFLATION_RANGE = (1.0, 3.5)
# Unit-scale draws cover the bounded supports of these priors, whose samplers vmap rejects.
_BOUNDED_PRIORS = (dist.Beta, dist.Dirichlet, dist.LKJCholesky, dist.LKJ)


def sample_starts(density: LogDensity, gaussian: Gaussian, count: int) -> Tensor:
    """Draw starting points: half from the prior, a quarter at unit scale, and a quarter around a known mode.

    Unit-scale points cover vague priors, and points around the mode cover flat priors on the data's scale.

    Args:
        density: The target.
        gaussian: The approximation of the known mode.
        count: The number of points.

    Returns:
        Shape (count, dim). Points at zero density are replaced where possible.
    """
    source = torch.arange(2 * count) % 4
    positions = sample_model_positions(density, from_prior=source < 2)
    inflation = torch.empty(len(source), 1).uniform_(*_LOG_INFLATION_RANGE).exp()
    nearby, _ = gaussian.from_noise(inflation * torch.randn_like(positions))
    positions = torch.where(source[:, None] == 3, nearby, positions.nan_to_num(0, 0, 0))
    return positions[density(positions).isinf().argsort(stable=True)[:count]]


def sample_model_positions(density: LogDensity, from_prior: Tensor) -> Tensor:
    """Draw the latents from the prior, or at unit scale.

    Args:
        density: The target, which gives the model and the layout.
        from_prior: For each draw whether it is from the prior, of shape (draws,).

    Returns:
        Shape (draws, dim).
    """
    return density.collect_positions(partial(_StartMessenger, density.layout), from_prior, density.layout)


class _StartMessenger(Messenger):
    """Sets each latent to a draw from its prior if `from_prior` is true, or else to a unit-scale value."""

    def __init__(self, layout: LatentLayout, from_prior: Tensor) -> None:
        super().__init__()
        self.layout, self.from_prior = layout, from_prior

    def _pyro_sample(self, message: Site) -> None:
        if block := self.layout.blocks.get(message["name"]):
            prior = message["fn"]
            value = _sample_unit_scale(get_support(prior), block.batch_shape + block.event_shape)
            if not isinstance(get_base_distribution(prior), _BOUNDED_PRIORS):
                with suppress(NotImplementedError):  # an improper prior has no sampler
                    value = torch.where(self.from_prior, prior.sample(), value)
            message["value"] = value
        elif is_enumerated(message):  # enumeration would add dimensions to the priors that depend on the site
            message["value"] = message["fn"].sample()


def _sample_unit_scale(support: constraints.Constraint, shape: torch.Size) -> Tensor:
    """Draw coordinates in (-2, 2). In a wide interval, draw values near the point that is closest to zero."""
    value = biject_to(support)(4 * torch.rand(shape) - 2)
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    if not isinstance(support, constraints.interval | constraints.half_open_interval):
        return value
    low, high = torch.as_tensor(support.lower_bound), torch.as_tensor(support.upper_bound)
    anchor = torch.zeros(shape).clamp(low, high)
    offset = (6 * torch.rand(shape) - 3).exp() * torch.randn(shape).sign()
    near_zero = torch.where(
        (low < anchor + offset) & (anchor + offset < high), anchor + offset, anchor - offset
    )
    return near_zero.where((low < near_zero) & (near_zero < high), value)
