"""Rank-normalized R-hat and effective sample sizes of Markov chains.

Vehtari, Gelman, Simpson, Carpenter and Buerkner (2021), "Rank-normalization, folding, and localization".
ArviZ computes the same, one coordinate at a time, and takes longer to import than a small fit takes to run.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ppgen.storage import storable

#: Each half of a split chain needs two draws for a variance.
MIN_DRAW_COUNT = 4
_CHUNK_ELEMENT_COUNT = 1 << 20


@storable("Convergence")
@dataclass(frozen=True)
class Convergence:
    """Convergence statistics, each of shape (dim,). They are NaN for chains that are too short or constant.

    Attributes:
        r_hat: The larger of the split R-hats of the rank-normalized draws and of the folded draws.
        bulk_ess: The ESS of the rank-normalized draws, which governs the error of a mean.
        tail_ess: The smaller of the ESSs of the 5% and 95% quantiles.
        scale_ess: The ESS of the squared rank-normalized draws, which governs the error of an sd.
        sd_error: The relative Monte Carlo standard error of the sd. Heavy tails make it large.
    """

    r_hat: Tensor
    bulk_ess: Tensor
    tail_ess: Tensor
    scale_ess: Tensor
    sd_error: Tensor


def compute_convergence(draws: Tensor) -> Convergence:
    """Compute R-hat and the effective sample sizes of each coordinate.

    Args:
        draws: Shape (chains, draws, dim).

    Returns:
        The statistics, on the device of `draws`.
    """
    chain_count, draw_count, dim = draws.shape
    if draw_count < MIN_DRAW_COUNT:
        return Convergence(*draws.new_full((5, dim), math.nan))
    chunks = draws.split(max(1, _CHUNK_ELEMENT_COUNT // (chain_count * draw_count)), dim=-1)
    return Convergence(*torch.cat([_compute_statistics(_split_chains(chunk)) for chunk in chunks], dim=1))


def compute_split_r_hat(draws: Tensor) -> Tensor:
    """Compute the split R-hat without rank normalization, which needs no sort.

    Args:
        draws: Shape (chains, draws, dim), with at least `MIN_DRAW_COUNT` draws.

    Returns:
        Shape (dim,).
    """
    return _compute_r_hat(_split_chains(draws))


def _split_chains(draws: Tensor) -> Tensor:
    """Reshape (chains, draws, dim) to (dim, 2 * chains, draws // 2)."""
    half = draws.shape[1] // 2
    return torch.cat([draws[:, :half], draws[:, -half:]]).permute(2, 0, 1).contiguous()


def _compute_statistics(chains: Tensor) -> Tensor:
    ordered, scores = _normalize_ranks(chains)
    low, median, high = (_get_quantile(ordered, level) for level in (0.05, 0.5, 0.95))
    folded_scores = _normalize_ranks((chains - median).abs())[1]
    r_hat = torch.maximum(_compute_r_hat(scores), _compute_r_hat(folded_scores))
    tail_ess = torch.minimum(*(_compute_ess((chains <= bound).to(chains.dtype)) for bound in (low, high)))
    squares = (chains - chains.mean((1, 2), keepdim=True)).square()
    squares = squares / squares.mean((1, 2), keepdim=True)
    sd_error = 0.5 * (squares.var((1, 2)) / _compute_ess(squares)).sqrt()
    return torch.stack([r_hat, _compute_ess(scores), tail_ess, _compute_ess(scores.square()), sd_error])


def _get_quantile(ordered: Tensor, level: float) -> Tensor:
    index, fraction = divmod(level * (ordered.shape[1] - 1), 1)
    return ordered[:, int(index)].lerp(ordered[:, int(index) + 1], fraction)[:, None, None]


def _normalize_ranks(chains: Tensor) -> tuple[Tensor, Tensor]:
    """Return each coordinate's sorted values, and the normal scores of its draws. Ties share a mean rank."""
    ordered, order = chains.flatten(1).sort()
    count = ordered.shape[1]
    indices = torch.arange(count, device=chains.device)
    is_first = ordered != ordered.roll(1, 1)
    first = (indices * is_first).cummax(1).values
    last = indices.where(is_first.roll(-1, 1), count - 1).flip(1).cummin(1).values.flip(1)
    half_ranks = torch.arange(2, 2 * count + 1, dtype=chains.dtype, device=chains.device) / 2
    scores = torch.special.ndtri((half_ranks - 0.375) / (count + 0.25))[first + last]
    return ordered, torch.empty_like(ordered).scatter_(1, order, scores).view_as(chains)


def _compute_variances(chains: Tensor) -> tuple[Tensor, Tensor]:
    """Return the within-chain variance and the pooled estimate of the marginal variance."""
    count, means = chains.shape[-1], chains.mean(-1, keepdim=True)
    within = (chains - means).square().mean((-2, -1))
    return within * count / (count - 1), within + means.var((-2, -1))


def _compute_r_hat(chains: Tensor) -> Tensor:
    within, pooled = _compute_variances(chains)
    return (pooled / within).sqrt()


def _compute_ess(chains: Tensor) -> Tensor:
    """Sum the autocorrelations over Geyer's initial monotone sequence."""
    _, chain_count, count = chains.shape
    spectrum = torch.fft.rfft(chains - chains.mean(-1, keepdim=True), n=2 * count)
    power = (spectrum.real.square() + spectrum.imag.square()).mean(1)
    autocovariance = torch.fft.irfft(power, n=2 * count)[:, : count - count % 2] / count
    within, pooled = _compute_variances(chains)
    autocorrelation = 1 - (within[:, None] - autocovariance) / pooled[:, None]
    autocorrelation[:, 0] = 1
    pairs = autocorrelation.unflatten(1, (-1, 2)).sum(-1).cummin(1).values.clamp(min=0)
    total = chain_count * count
    ess = total / (2 * pairs.sum(1) - 1).clamp(min=1 / math.log10(total))
    return ess.where(pooled > 0, math.nan)
