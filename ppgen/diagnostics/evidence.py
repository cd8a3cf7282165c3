"""The log evidence from draws of the posterior and of a guide, by bridge sampling (Meng and Wong 1996)."""

import math

import torch
from torch import Tensor

# With this many draws in the overlap of the two distributions, the standard error is about 0.1 nats.
_MIN_OVERLAP_COUNT = 100
_BISECTION_COUNT = 50


def estimate_log_evidence(
    posterior_ratios: Tensor, guide_ratios: Tensor, guide_weights: Tensor
) -> float | None:
    """Solve E_q[sigmoid(l - c)] = E_p[sigmoid(c - l)] for c = log p(x), where l = log p(x, z) - log q(z).

    Unlike importance sampling, this has a finite variance if the guide's tails are too light.

    Args:
        posterior_ratios: l at draws of the posterior p, of shape (posterior draws,).
        guide_ratios: l at draws of a proposal r, of shape (guide draws,).
        guide_weights: q / r at those draws.

    Returns:
        The estimate, or None if the guide and the posterior overlap too little.
    """
    guide_ratios = guide_ratios.double().nan_to_num(-math.inf, -math.inf, -math.inf)
    guide_weights = guide_weights / guide_weights.sum()
    low, high = float(posterior_ratios.min()) - 20, float(posterior_ratios.max()) + 20
    for _ in range(_BISECTION_COUNT):
        middle = (low + high) / 2
        overlap = float(guide_weights @ torch.sigmoid(guide_ratios - middle))
        is_too_low = overlap > float(torch.sigmoid(middle - posterior_ratios.double()).mean())
        low, high = (middle, high) if is_too_low else (low, middle)
    return middle if overlap * min(len(guide_ratios), len(posterior_ratios)) >= _MIN_OVERLAP_COUNT else None
