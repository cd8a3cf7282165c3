"""Importance sampling estimates of a guide's error, and their reliability."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ppgen.diagnostics.pareto import get_max_k_hat, smooth_weights
from ppgen.diagnostics.shifts import MomentShifts, compute_moment_shifts


@dataclass(frozen=True)
class ImportanceConfig:
    """Thresholds on importance weights.

    Attributes:
        min_ess: At this effective sample size, the Monte Carlo error of a mean is 0.07 sd.
        uniform_ess_fraction: Above this ESS per draw, k-hat is ignored. It is invariant to the variance of
            the weights, and nearly uniform weights often have a heavy tail that has no effect.
        min_discrete_sd: The floor on the sd of a discrete site, which is too noisy for a rare category.
    """

    min_ess: int = 200
    uniform_ess_fraction: float = 0.6
    min_discrete_sd: float = 0.3


_CONFIG = ImportanceConfig()


@dataclass(frozen=True)
class ImportanceWeights:
    """Importance weights and their statistics. A block is a set of latents with an independent posterior.

    Attributes:
        weights: Pareto-smoothed and normalized, of shape (draws, blocks).
        k_hat: The maximum over blocks of the Pareto shape.
        ess: The minimum over blocks of the effective sample size.
        is_reliable: Whether every block meets the thresholds of `ImportanceConfig`.
        guide_ess_fraction: The ESS per draw that the guide itself would have as the proposal.
        shifts: The errors of the guide's moments.
        log_evidence: The estimate of log p(data).
    """

    weights: Tensor
    k_hat: float
    ess: float
    is_reliable: bool
    guide_ess_fraction: float
    shifts: MomentShifts
    log_evidence: float


def compute_importance_weights(
    log_weights: Tensor, values: Mapping[str, Tensor], guide_weights: Tensor, discrete: Iterable[str] = ()
) -> ImportanceWeights:
    """Compare the guide q with the posterior, from draws of a proposal r.

    Args:
        log_weights: log p(z, data) - log r(z), of shape (draws, blocks).
        values: The draws of each site, of shape (draws, blocks, size).
        guide_weights: q(z) / r(z), of shape (draws,).
        discrete: The names of the discrete sites.

    Returns:
        The smoothed weights and their statistics.
    """
    log_weights = log_weights.nan_to_num(-math.inf, -math.inf, -math.inf)
    weights, k_hats = smooth_weights(log_weights)
    guide_weights = (guide_weights / guide_weights.sum())[:, None].expand_as(weights)
    ess = (1 / weights.square().sum(0)).nan_to_num(0)
    is_tail_acceptable = (k_hats < get_max_k_hat(len(weights))) | (
        ess > _CONFIG.uniform_ess_fraction * len(weights)
    )

    def compute_shifts(name: str, value: Tensor) -> tuple[Tensor, Tensor]:
        (mean, sd), (guide_mean, guide_sd) = (_compute_moments(value, w) for w in (weights, guide_weights))
        min_sd = _CONFIG.min_discrete_sd if name in discrete else 0.0
        mean_shift, sd_ratio = compute_moment_shifts(mean, sd, guide_mean, guide_sd, min_sd)
        return mean_shift, sd_ratio - 1

    return ImportanceWeights(
        weights,
        k_hat=float(k_hats.max()),
        ess=float(ess.min()),
        is_reliable=bool(((ess >= _CONFIG.min_ess) & is_tail_acceptable).all()),
        guide_ess_fraction=float((1 / (weights.square() / guide_weights).nan_to_num(0).sum(0)).min()),
        shifts=MomentShifts.from_sites(
            {name: compute_shifts(name, value) for name, value in values.items() if value.numel()}
        ),
        log_evidence=float((log_weights.logsumexp(0) - math.log(len(weights))).sum()),
    )


def resample_indices(weights: Tensor, count: int) -> Tensor:
    """Draw indices by systematic resampling, which minimizes duplicates.

    Args:
        weights: Normalized weights, of shape (draws,).
        count: The number of indices to draw.

    Returns:
        Indices into `weights` in random order, of shape (count,).
    """
    points = (torch.arange(count).to(weights) + torch.rand((), device=weights.device)) / count
    indices = torch.searchsorted(weights.cumsum(0), points).clamp(max=len(weights) - 1)
    return indices[torch.randperm(count, device=indices.device)]


def _compute_moments(value: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weighted mean and sd over draws, each of shape (blocks, size)."""
    centered = value.double() - value[0]
    mean = torch.einsum("db,dbs->bs", weights.double(), centered)
    variance = torch.einsum("db,dbs->bs", weights.double(), centered.sub_(mean).square_())
    return mean + value[0], variance.sqrt()
