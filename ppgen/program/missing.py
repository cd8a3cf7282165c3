"""Handling of observations that are NaN and masked."""

import torch
from pyro.poutine.messenger import Messenger
from torch.distributions import constraints, transform_to

from ppgen.program.sites import Site, get_base_constraint, get_site_mask, is_observed, is_sample_statement


class FillMaskedMessenger(Messenger):
    """Replaces each masked NaN with a value in the support.

    A mask excludes a NaN from the loss, but the NaN would still propagate to the gradient.
    """

    def _pyro_sample(self, message: Site) -> None:
        value = message["value"]
        if is_sample_statement(message) and is_observed(message) and torch.is_tensor(value):
            mask = get_site_mask(message)
            if mask is not True and value.is_floating_point():
                is_missing = value.isnan() & ~torch.as_tensor(mask)
                message["value"] = torch.where(is_missing, _make_feasible_value(message), value)


def _make_feasible_value(site: Site) -> torch.Tensor:
    """Return one event in the support of the site's distribution."""
    support, zeros = site["fn"].support, site["value"].new_zeros(site["fn"].event_shape)
    if not support.is_discrete:
        transform = transform_to(support)
        return transform(zeros.new_zeros(transform.inverse_shape(zeros.shape))).detach()
    support = get_base_constraint(support)
    if support is constraints.one_hot:
        return zeros + (torch.arange(zeros.shape[-1]) == 0)
    return zeros + getattr(support, "lower_bound", 0)
