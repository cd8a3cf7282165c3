"""Drawing from a standard normal reweighted by a cheap likelihood, such as p(z|y) from p(y|z) p(z)."""

from collections.abc import Callable

import torch
from torch import Tensor

from ppgen.diagnostics.importance import resample_indices

# The pool starts the chains near the target; the Metropolis steps decorrelate duplicates from resampling.
_MIN_POOL_SIZE, _METROPOLIS_STEPS = 20_000, 100


def sample_tilted_normal(log_likelihood: Callable[[Tensor], Tensor], count: int, size: int) -> Tensor:
    """Draw from the density proportional to N(z; 0, I) L(z), by importance resampling and then MCMC.

    The proposals are preconditioned Crank-Nicolson (Cotter et al. 2013). They leave the normal invariant,
    so the acceptance ratio is the likelihood ratio.

    Args:
        log_likelihood: Maps points of shape (n, size) to log L, of shape (n,).
        count: The number of draws.
        size: The dimension of z.

    Returns:
        Shape (count, size).
    """
    pool = torch.randn(max(_MIN_POOL_SIZE, count), size)
    scores = log_likelihood(pool)
    indices = resample_indices(scores.double().softmax(0), count)
    points, scores = pool[indices], scores[indices]
    for step in range(_METROPOLIS_STEPS):
        step_size = 0.5 ** (step % 4)
        proposals = (1 - step_size**2) ** 0.5 * points + step_size * torch.randn_like(points)
        proposal_scores = log_likelihood(proposals)
        accepted = torch.rand(count).log() < proposal_scores - scores
        points, scores = proposals.where(accepted[:, None], points), proposal_scores.where(accepted, scores)
    return points
