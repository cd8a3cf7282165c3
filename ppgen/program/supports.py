"""The supports of distributions, where torch's own declarations do not suffice."""

import math
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from ppgen.program.sites import Site, get_base_constraint, get_base_distribution, get_site_mask, is_latent

_BOUNDED = (
    constraints.greater_than,
    constraints.greater_than_eq,
    constraints.less_than,
    constraints.interval,
    constraints.half_open_interval,
)
_TRANSFORMED = (dist.TransformedDistribution, torch.distributions.TransformedDistribution)


def get_support(distribution: Any) -> constraints.Constraint:
    """Return the support in a form that `biject_to` accepts.

    Args:
        distribution: Any distribution.

    Returns:
        Its support. That of a mixture is the smallest of its components' kind that contains them all.
    """
    return _merge_components(distribution.support)


def _merge_components(support: Any) -> constraints.Constraint:
    if isinstance(support, constraints.independent):
        base = _merge_components(support.base_constraint)
        is_same = base is support.base_constraint
        return support if is_same else constraints.independent(base, support.reinterpreted_batch_ndims)
    if not isinstance(support, constraints.MixtureSameFamilyConstraint):
        return support
    component = _merge_components(support.base_constraint)
    base = get_base_constraint(component)
    bounds = {name: value for name, value in vars(base).items() if name in ("lower_bound", "upper_bound")}
    if not any(map(torch.is_tensor, bounds.values())):
        return component
    dim = -1 - component.event_dim
    merged = {
        name: (torch.amin if name == "lower_bound" else torch.amax)(bound, dim)
        if torch.is_tensor(bound)
        else bound
        for name, bound in bounds.items()
    }
    return constraints.independent(type(base)(**merged), component.event_dim)


def restrict_to_support(site: Site, log_prob: Tensor) -> Tensor:
    """Give zero density to values outside the support, whose bounds the latents may move.

    Without validation, the formulas of Exponential, Pareto and others are finite there.

    Args:
        site: A sample site.
        log_prob: Its log-density, of its batch shape.

    Returns:
        `log_prob`, with minus infinity where an unmasked element is outside the support.
    """
    distribution, value, transforms = get_base_distribution(site["fn"]), site["value"], []
    # A transformed distribution declares the codomain of its last transform, which may be a superset.
    while type(distribution) in _TRANSFORMED:
        transforms += reversed(distribution.transforms)
        distribution = get_base_distribution(distribution.base_dist)
    if (is_latent(site) and not transforms) or any(
        t.domain.event_dim != t.codomain.event_dim for t in transforms
    ):
        return log_prob
    try:
        support = distribution.support
    except NotImplementedError:
        return log_prob
    if not isinstance(support, _BOUNDED):
        return log_prob
    for transform in transforms:
        value = transform.inv(value)
    is_outside = ~support.check(value) & get_site_mask(site)
    if event_dim := len(site["fn"].event_shape):
        is_outside = is_outside.flatten(-event_dim).any(-1)
    return torch.where(is_outside, -math.inf, log_prob)
