"""Probes for posterior mass that the draws of a Gaussian miss, which their weights cannot show."""

import math

import torch
from torch import Tensor

from ppgen.inference.automatic.starts import sample_model_positions
from ppgen.nn.triangular import Gaussian
from ppgen.program.log_density import LogDensity

# In sds. Nearer points are covered by the importance sample.
_RADII = (5.0, 6.5, 9.0, 13.0, 20.0, 35.0)
# The leading coordinates are the global ones, which have the heaviest tails.
_MAX_PROBED_COUNT = 64
# A variance that is missed by this fraction is an sd that is missed by 1%.
_MAX_TAIL_VARIANCE = 0.02
# The curvature may be zero or negative far from the mean.
_MIN_RELATIVE_CURVATURE = 0.1
# These draws miss a spike that holds a quarter of the prior's mass once in a hundred fits.
_PRIOR_DRAW_COUNT = 16
# In nats: a spike is this far above the Gaussian, and at most this far below the density at its mean.
_MIN_SPIKE_EXCESS, _MAX_SPIKE_DEFICIT = 3.0, 1.0
# In sds. The Gaussian's own draws hit a wider peak.
_MAX_SPIKE_RADIUS = 0.5
# The sd from which the fit of a spike starts, relative to the Gaussian's.
_INITIAL_SPIKE_SCALE = 1e-3
_MAX_CHUNK_ELEMENT_COUNT = 1 << 22


def has_heavy_tails(density: LogDensity, gaussian: Gaussian) -> bool:
    """Integrate the density along each coordinate's regression line, far from the mean.

    Args:
        density: The target.
        gaussian: Its approximation.

    Returns:
        Whether the points beyond 5 sds contribute materially to the variance of some coordinate.
    """
    directions = _get_directions(gaussian)
    radii = directions.new_tensor([0.0, *_RADII, *(-radius for radius in _RADII)])

    def evaluate(whitened: Tensor) -> Tensor:
        return density(gaussian.from_noise(whitened.reshape(-1, density.dim))[0]).view(whitened.shape[:-1])

    points = radii[:, None, None] * directions
    log_densities = evaluate(points)
    is_heavy = _is_heavy(log_densities)
    if density.dim == 1 or not is_heavy.any():
        return bool(is_heavy.any())

    # Along a funnel the density is high where the mass is not. A Laplace correction for the other directions
    # takes their mean curvature from one antithetic pair.
    points, directions, log_densities = points[:, is_heavy], directions[is_heavy], log_densities[:, is_heavy]
    noise = torch.randn_like(directions).sign()
    noise = noise - directions * (noise * directions).sum(-1, keepdim=True)
    drops = log_densities - evaluate(torch.stack([points + noise, points - noise])).mean(0)
    curvatures = (drops / drops[0]).nan_to_num(1, 1, 1).clamp(min=_MIN_RELATIVE_CURVATURE)
    return bool(_is_heavy(log_densities - (density.dim - 1) / 2 * curvatures.log()).any())


def find_spikes(density: LogDensity, gaussian: Gaussian) -> list[Gaussian]:
    """Move each coordinate along its regression line to draws of its prior, which hit the prior's spikes.

    Args:
        density: The target.
        gaussian: The approximation of one mode.

    Returns:
        A narrow Gaussian for each coordinate in which the density has a peak that `gaussian` lacks.
    """
    directions = _get_directions(gaussian)
    draws = sample_model_positions(density, torch.ones(_PRIOR_DRAW_COUNT, dtype=torch.bool))
    radii = ((draws - gaussian.loc) / gaussian.sd)[:, : len(directions)]

    def evaluate(radii: Tensor, mask: Tensor) -> Tensor:
        """Return the log density at `radii`, of shape (points, directions), and -inf outside `mask`."""
        values = torch.full_like(radii, -math.inf)
        indices = mask.expand_as(radii).nonzero()
        for chunk in filter(len, indices.split(max(1, _MAX_CHUNK_ELEMENT_COUNT // density.dim))):
            rows, columns = chunk.T
            positions, _ = gaussian.from_noise(radii[rows, columns, None] * directions[columns])
            values[rows, columns] = density(positions).to(values)
        return values

    values, central_value = evaluate(radii, radii.abs() < _RADII[-1]), density(gaussian.loc[None])
    min_values = central_value + (_MIN_SPIKE_EXCESS - radii.square() / 2).clamp(min=-_MAX_SPIKE_DEFICIT)
    peaks, highest = values.where(values > min_values, -math.inf).max(0, keepdim=True)
    radii = radii.gather(0, highest)
    # The density also rises along a funnel, but does not fall again.
    neighbours = evaluate(torch.cat([radii - _MAX_SPIKE_RADIUS, radii + _MAX_SPIKE_RADIUS]), peaks.isfinite())
    is_spike = (neighbours < peaks - _MAX_SPIKE_DEFICIT).all(0)
    scale = torch.full_like(gaussian.loc, _INITIAL_SPIKE_SCALE)
    return [
        gaussian.compose(Gaussian.from_diagonal(point, scale, gaussian.rank))
        for point in (radii.T * directions)[is_spike]
    ]


def _get_directions(gaussian: Gaussian) -> Tensor:
    """Return the whitened unit vector of each probed coordinate's regression line."""
    loc = gaussian.loc
    axes = torch.eye(min(len(loc), _MAX_PROBED_COUNT), len(loc), dtype=loc.dtype, device=loc.device)
    return torch.nn.functional.normalize(gaussian.pull_back(axes), dim=-1)


def _is_heavy(log_densities: Tensor) -> Tensor:
    """Test the second moment of each column: its values at the mean, at `_RADII`, and at their negatives."""
    radii = log_densities.new_tensor(_RADII)
    ratios = (log_densities[1:] - log_densities[0]).exp().unflatten(0, (2, -1)).sum(0)
    variances = torch.trapezoid(ratios * radii[:, None].square(), radii, dim=0) / math.sqrt(2 * math.pi)
    return ~(variances <= _MAX_TAIL_VARIANCE)
