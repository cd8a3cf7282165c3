"""Latent values for the checks before training: vague priors overflow, and improper ones have no sampler."""

from contextlib import suppress

import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import Distribution, biject_to, constraints

from ppgen.program.sites import Site, get_base_distribution, get_unconstrained_shape, is_sample_statement
from ppgen.program.supports import get_support

#: In unconstrained space. Almost all unit-scale draws lie within it, and exp(exp(4)) is finite in float32.
_MAX_DISTANCE = 4


class BoundedPriorMessenger(Messenger):
    """Samples each continuous latent from its prior, and resamples outliers near the prior's location."""

    def _pyro_sample(self, message: Site) -> None:
        if is_sample_statement(message) and message["value"] is None:
            with suppress(NotImplementedError, AttributeError):  # the support is discrete or undeclared
                message["value"] = _sample_bounded(message["fn"])


def _sample_bounded(prior: Distribution) -> Tensor:
    transform = biject_to(get_support(prior))
    shape = get_unconstrained_shape(transform, prior.batch_shape + prior.event_shape)
    try:
        draw = prior.sample()
    except NotImplementedError:
        return transform(2 * torch.rand(shape) - 1)
    unconstrained, center = transform.inv(draw), _get_location(prior)
    is_inlier = (unconstrained - center).abs() <= _MAX_DISTANCE
    if is_inlier.all():
        return draw
    return transform(unconstrained.where(is_inlier, center + 2 * torch.rand_like(unconstrained) - 1))


def _get_location(prior: Distribution) -> Tensor | float:
    base = get_base_distribution(prior)
    return getattr(base, "loc", 0.0) if base.support in (constraints.real, constraints.real_vector) else 0.0
