"""The search for the modes of a posterior, from dispersed starts that are optimized as one batch.

Each start maximizes the ELBO of an isotropic Gaussian in the whitened coordinates of the first fit, on one
antithetic pair of draws. Unlike the density itself, that objective is bounded in the funnel of a hierarchy.
All starts share the pair, so those in one basin converge to one point. Each distinct point that may hold
mass then starts a full fit.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ppgen.inference.automatic.batched_lbfgs import BatchedLBFGS
from ppgen.inference.automatic.config import MODE_CONFIG
from ppgen.inference.automatic.natural_gradient import estimate_elbo
from ppgen.inference.automatic.search import GaussianSearch
from ppgen.inference.automatic.starts import sample_starts
from ppgen.inference.automatic.tails import find_spikes
from ppgen.nn.triangular import Gaussian
from ppgen.program.log_density import LogDensity
from ppgen.storage import storable


@storable("ModeReport")
@dataclass(frozen=True)
class ModeReport:
    """The modes that hold posterior mass.

    Attributes:
        weights: The mass of each mode, estimated from its ELBO, in descending order.
        is_complete: False if the starts kept finding more such modes, so that others probably exist.
    """

    weights: tuple[float, ...] = (1.0,)
    is_complete: bool = True


def find_modes(
    first: GaussianSearch, fit_mode: Callable[[Gaussian], GaussianSearch], start_count: int
) -> tuple[list[GaussianSearch], bool]:
    """Run rounds of starts until a round finds no new mode that holds mass.

    Args:
        first: A finished fit.
        fit_mode: Fits a Gaussian from the given one.
        start_count: The number of starts in a round.

    Returns:
        The fits of the modes that hold mass, by descending ELBO, and whether the search saturated.
    """
    modes, config, batch_size = [first], MODE_CONFIG, start_count
    probed: list[GaussianSearch] = []
    for _ in range(config.max_round_count):
        previous, failure_count = list(modes), 0
        candidates, optimum_count = _find_candidates(
            first.density, [mode.estimate.gaussian for mode in modes], batch_size
        )
        for candidate in candidates:
            if (
                failure_count == config.max_failure_count * batch_size // start_count
                or len(modes) > config.max_mode_count
            ):
                break
            if not any(_is_within(candidate.loc, mode.estimate.gaussian) for mode in modes):
                search = fit_mode(candidate)
                modes = add_mode(modes, search)
                failure_count += search not in modes
        modes = _add_spikes(modes, probed, fit_mode)
        if len(modes) > config.max_mode_count:
            return modes[: config.max_mode_count], False
        if batch_size == start_count and optimum_count >= config.min_rugged_optimum_count:
            batch_size *= config.rugged_start_factor
        elif all(mode in previous or any(_is_same_mode(mode, other) for other in previous) for mode in modes):
            return modes, True
    return modes, False


def add_mode(modes: list[GaussianSearch], search: GaussianSearch) -> list[GaussianSearch]:
    """Add a fit to those of distinct modes, unless it is a duplicate with no better ELBO.

    Args:
        modes: Fits of distinct modes, on the same density and noise as `search`.
        search: The new fit.

    Returns:
        The fits by descending ELBO, without those of negligible mass.
    """
    duplicates = [mode for mode in modes if _is_same_mode(mode, search)]
    if any(search.estimate.elbo < mode.estimate.elbo + MODE_CONFIG.min_elbo_gain for mode in duplicates):
        return modes
    modes = sorted(
        [*(mode for mode in modes if mode not in duplicates), search], key=lambda mode: -mode.estimate.elbo
    )
    return [
        mode for mode in modes if mode.estimate.elbo > modes[0].estimate.elbo - MODE_CONFIG.max_elbo_deficit
    ]


def _add_spikes(
    modes: list[GaussianSearch], probed: list[GaussianSearch], fit_mode: Callable[[Gaussian], GaussianSearch]
) -> list[GaussianSearch]:
    """Fit the spikes beside each mode that is not in `probed`, and append that mode to `probed`."""
    for mode in [mode for mode in modes if mode not in probed]:
        probed.append(mode)
        failure_count = 0
        for spike in find_spikes(mode.density, mode.estimate.gaussian):
            if failure_count == MODE_CONFIG.max_failure_count or len(modes) > MODE_CONFIG.max_mode_count:
                break
            if not any(
                _is_within(spike.loc, other.estimate.gaussian) for other in modes if other is not mode
            ):
                search = fit_mode(spike)
                modes = add_mode(modes, search)
                failure_count += search not in modes
    return modes


def _is_same_mode(first: GaussianSearch, second: GaussianSearch) -> bool:
    """Return whether the Gaussians overlap, or the ELBO has no barrier on the segment between them."""
    one, other = first.estimate.gaussian, second.estimate.gaussian
    if _is_within(one.loc, other) and _is_within(other.loc, one):
        return True
    min_elbo = min(first.estimate.elbo, second.estimate.elbo) - MODE_CONFIG.min_barrier
    for fraction in (0.5, 0.25, 0.75, 0.05, 0.95):  # the barrier beside a spike is close to it
        between = Gaussian(
            *(
                torch.lerp(*ends, fraction)
                for ends in zip(vars(one).values(), vars(other).values(), strict=True)
            )
        )
        if estimate_elbo(first.density, between, first.estimate.noise).elbo < min_elbo:
            return False
    return True


def _is_within(position: Tensor, gaussian: Gaussian) -> bool:
    return bool(gaussian.to_noise(position)[0].norm() < _get_mode_radius(len(position)))


def _get_mode_radius(dim: int) -> float:
    """The whitened distance between two fits of one mode, whose errors add up over the coordinates."""
    return math.sqrt(MODE_CONFIG.min_mode_distance**2 + dim / 4)


def _find_candidates(
    density: LogDensity, known: list[Gaussian], start_count: int
) -> tuple[list[Gaussian], int]:
    """Return the new optima of a batch of starts that may hold mass, best first, and the count of all."""
    config, dim, base = MODE_CONFIG, density.dim, known[0]
    noise, log_scale_unit = torch.randn(dim).sign(), (2 * dim) ** -0.5

    def compute_loss(points: Tensor) -> tuple[Tensor, Tensor]:
        means, log_scales = points[:, :-1], log_scale_unit * points[:, -1:]
        offsets = log_scales.exp() * noise
        values, gradients = density.value_and_grad(
            base.from_noise(torch.cat([means + offsets, means - offsets]))[0]
        )
        plus, minus = (base.pull_back(gradients) / 2).chunk(2)
        scale_gradients = log_scale_unit * (((plus - minus) * offsets).sum(-1, keepdim=True) + dim)
        elbos = values.view(2, -1).mean(0) + dim * log_scales[:, 0]
        return -elbos, -torch.cat([plus + minus, scale_gradients], dim=-1)

    # The known modes are optimized too, which shows where their basins lead under this objective.
    starts = torch.stack([gaussian.loc for gaussian in known])
    starts = torch.cat(
        [starts, sample_starts(density, base, max(start_count - len(known), start_count // 2))]
    )
    means = base.to_noise(starts)[0]
    log_scales = torch.full_like(means[:, :1], math.log(config.initial_scale) / log_scale_unit)
    log_scales[: len(known)] = 0
    optimizer = BatchedLBFGS(
        compute_loss, torch.cat([means, log_scales], dim=-1), 1 + means.norm(dim=-1) / 10
    )
    radius = _get_mode_radius(dim)
    for _ in range(config.max_iteration_count):
        optimizer.step()
        means = optimizer.points[:, :-1]
        is_known = torch.cdist(means, means[: len(known)]).amin(1) < radius
        is_converged = optimizer.predicted_decrease < config.tolerance
        if (is_known | is_converged).double().mean() >= config.min_finished_fraction:
            break

    # An isotropic Gaussian underestimates the ELBO of a mode of another shape, the more so the larger `dim`.
    deficits = optimizer.values - optimizer.values.min()
    margin = config.max_elbo_deficit + config.shape_deficit_per_coordinate * dim * is_converged
    is_open, candidates, optimum_count = (
        ~is_known & deficits.isfinite() & (is_converged | (deficits < margin)),
        [],
        0,
    )
    while is_open.any():
        index = deficits.where(is_open, math.inf).argmin()
        is_open &= (means - means[index]).norm(dim=-1) >= radius
        optimum_count += 1
        if deficits[index] < margin[index]:
            scale = (log_scale_unit * optimizer.points[index, -1]).exp().expand(dim)
            candidates += _make_starts(density, base, means[index], scale * noise)
    return candidates, optimum_count


def _make_starts(density: LogDensity, base: Gaussian, mean: Tensor, offset: Tensor) -> list[Gaussian]:
    """Start at the whitened `mean`, or at both draws of its pair if they lie in two different modes."""
    points, scale = torch.stack([mean, mean + offset, mean - offset]), offset.abs()
    values = density(base.from_noise(points)[0])
    if values[0] < values[1:].min() - MODE_CONFIG.min_barrier:
        points, scale = points[1:], scale.clamp(max=1)
    else:
        points = points[:1]
    scale = MODE_CONFIG.initial_scale * scale
    return [base.compose(Gaussian.from_diagonal(point, scale, base.rank)) for point in points]
