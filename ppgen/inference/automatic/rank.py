"""Choosing the rank of the Gaussian: how many leading coordinates correlate with all others."""

import math

import torch

from ppgen.inference.automatic.config import GUIDE_CONFIG
from ppgen.nn.triangular import Gaussian
from ppgen.program.log_density import LogDensity

# Each random partition separates a given pair of coordinates with probability 1/2.
_PARTITION_COUNT = 7


def select_ranks(kind: str, density: LogDensity, element_count: int) -> tuple[int, int]:
    """Select the rank of the first fit, and that of the result.

    Args:
        kind: One of `GUIDE_KINDS`.
        density: The target.
        element_count: The number of tensor elements that one evaluation computes.

    Returns:
        Two equal ranks, or a low rank and the dimension where a large full covariance is needed.
    """
    dim, layout, config = density.dim, density.layout, GUIDE_CONFIG
    if kind == "low_rank":
        rank = layout.get_prefix_size(min(config.max_low_rank, dim - 1)) or min(
            math.isqrt(dim), config.max_low_rank
        )
        return rank, rank
    if kind in ("diagonal", "full_rank"):
        return (0, 0) if kind == "diagonal" else (dim, dim)
    global_dim = layout.get_prefix_size(config.max_low_rank)
    is_within_budget = (
        dim <= config.max_full_rank_dim and dim * element_count <= config.max_full_rank_element_count
    )
    if dim <= config.max_low_rank or (is_within_budget and dim <= config.max_cheap_full_rank_dim):
        return dim, dim
    return global_dim, dim if is_within_budget and _has_local_interactions(
        density, global_dim
    ) else global_dim


def widen_gaussian(gaussian: Gaussian) -> Gaussian:
    """Convert a Gaussian to full rank.

    Args:
        gaussian: Of any rank.

    Returns:
        The same distribution, with `columns` of shape (dim, dim).
    """
    local_columns = torch.nn.functional.pad(gaussian.scale.diag(), (0, 0, gaussian.rank, 0))
    return Gaussian(gaussian.loc, torch.cat([gaussian.columns, local_columns], dim=1), gaussian.scale[:0])


def _has_local_interactions(density: LogDensity, global_dim: int) -> bool:
    """Return whether moving some coordinates after `global_dim` changes the gradient of the others."""
    is_moved = torch.rand(1 + _PARTITION_COUNT, density.dim) < 0.5
    is_moved[0], is_moved[:, :global_dim] = False, False
    values, gradients = density.value_and_grad(0.1 * (torch.randn(density.dim) + is_moved))
    tolerance = torch.finfo(gradients.dtype).eps ** 0.5
    is_unchanged = torch.isclose(gradients, gradients[0], rtol=tolerance, atol=tolerance)
    return not (values.isfinite().all() and (is_unchanged | is_moved)[:, global_dim:].all())
