"""Pareto-smoothed importance weights (Vehtari, Simpson, Gelman, Yao and Gabry 2024).

ArviZ implements the same algorithm, but importing it takes longer than a small fit.
"""

import math

import torch
from torch import Tensor

# Weights that differ by less than this fraction are ties, up to rounding.
_TIE_TOLERANCE = 1e-9


def get_max_k_hat(draw_count: int) -> float:
    """Compute the Pareto shape above which smoothed weights give unreliable means.

    Args:
        draw_count: The number of weights S, at least 2.

    Returns:
        min(1 - 1 / log10(S), 0.7).
    """
    return min(1 - 1 / math.log10(draw_count), 0.7)


def smooth_weights(log_weights: Tensor) -> tuple[Tensor, Tensor]:
    """Replace the largest weights of each column by quantiles of a fitted generalized Pareto distribution.

    Weights that tie with the cutoff are not part of the tail. If all do, k-hat is 0. If the cutoff is zero,
    almost all weights are, and k-hat is infinite.

    Args:
        log_weights: Unnormalized, of shape (draws, columns).

    Returns:
        Normalized float64 weights of shape (draws, columns), and the Pareto shape k-hat of shape (columns,).
    """
    draw_count = len(log_weights)
    max_tail_size = math.ceil(min(draw_count / 5, 3 * math.sqrt(draw_count)))
    weights = (log_weights.double() - log_weights.amax(0)).exp().nan_to_num(0)
    largest, indices = weights.topk(max_tail_size + 1, dim=0)
    tail, cutoff = largest[:-1], largest[-1]
    is_in_tail = tail > cutoff * (1 + _TIE_TOLERANCE)
    tail_size = is_in_tail.sum(0)
    shape, scale = _fit_generalized_pareto((tail - cutoff) * is_in_tail, tail_size)

    survival = (torch.arange(max_tail_size).to(tail)[:, None] + 0.5) / tail_size
    quantiles = (cutoff + scale * torch.expm1(-shape * survival.log()) / shape).clamp(max=1)
    is_fitted = shape.isfinite() & (cutoff > 0)
    weights = weights.scatter(0, indices[:-1], quantiles.where(is_in_tail & is_fitted, tail))
    is_uniform = (tail_size == 0) & (cutoff > 0)
    return weights / weights.sum(0), shape.where(is_fitted, math.inf).masked_fill(is_uniform, 0)


def _fit_generalized_pareto(excess: Tensor, tail_size: Tensor) -> tuple[Tensor, Tensor]:
    """Return the shape, shrunk toward 1/2, and the scale (Zhang and Stephens 2009).

    Each column of `excess` has `tail_size` descending values, and then zeros.
    """
    grid_size = 30 + int(math.sqrt(len(excess)))
    spacing = 1 - (grid_size / (torch.arange(grid_size).to(excess)[:, None] + 0.5)).sqrt()
    quartile_index = (tail_size - ((tail_size + 2) // 4).clamp(min=1)).clamp(min=0)
    thetas = 1 / excess[0] + spacing / (3 * excess.gather(0, quartile_index[None]))
    shapes = torch.log1p(-thetas[:, None] * excess).sum(1) / tail_size
    log_likelihoods = tail_size * ((-thetas / shapes).log() - shapes - 1)
    theta = (thetas * log_likelihoods.nan_to_num(-math.inf).softmax(0)).sum(0)
    shape = torch.log1p(-theta * excess).sum(0) / tail_size
    return (tail_size * shape + 5) / (tail_size + 10), -shape / theta
