"""Predicates and accessors for the sample sites of a trace."""

from collections.abc import Callable, Iterator
from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions.util import scale_and_mask
from pyro.poutine import Trace
from pyro.poutine.util import site_is_factor, site_is_subsample
from torch.distributions import constraints

from ppgen import compat

#: A node of a Pyro trace, or the message from which it is recorded.
Site = dict[str, Any]

_WRAPPERS = (
    torch.distributions.Independent,
    dist.MaskedDistribution,
    dist.torch_distribution.ExpandedDistribution,
)


def is_deterministic(site: Site) -> bool:
    """Test for a deterministic site.

    Args:
        site: A sample site.

    Returns:
        Whether `pyro.deterministic` created it.
    """
    return bool(site["infer"].get(compat.INFER_DETERMINISTIC))


def is_latent(site: Site) -> bool:
    """Test for a latent site.

    Args:
        site: A sample site.

    Returns:
        Whether it is an unobserved random variable.
    """
    return not site["is_observed"]


def is_observed(site: Site) -> bool:
    """Test for an observed site. Pyro's own flag also covers factors and deterministic sites.

    Args:
        site: A sample site.

    Returns:
        Whether it holds data.
    """
    return site["is_observed"] and not is_deterministic(site) and not site_is_factor(site)


def is_enumerated(site: Site) -> bool:
    """Test for an enumerated site.

    Args:
        site: A sample site.

    Returns:
        Whether it is latent and marked with `infer={"enumerate": ...}`.
    """
    return is_latent(site) and bool(site["infer"].get("enumerate"))


def is_sample_statement(site: Site) -> bool:
    """Test for a sample site that does not belong to a plate's subsampling.

    Args:
        site: Any node of a trace, or a message.

    Returns:
        Whether `pyro.sample`, `pyro.factor` or `pyro.deterministic` created it.
    """
    return site["type"] == "sample" and not site_is_subsample(site)


def get_sites(trace: Trace, predicate: Callable[[Site], bool] = lambda site: True) -> dict[str, Site]:
    """Select sample sites, excluding those of plates.

    Args:
        trace: A trace of a program.
        predicate: Selects the sites; by default, all.

    Returns:
        The sites by name, in execution order.
    """
    return {name: site for name, site in trace.nodes.items() if is_sample_statement(site) and predicate(site)}


def iter_wrapped_distributions(distribution: Any) -> Iterator[Any]:
    """Unwrap the results of `.to_event`, `.mask` and `.expand`, one layer at a time.

    Args:
        distribution: Any distribution.

    Yields:
        `distribution`, then each distribution that it wraps, outermost first.
    """
    yield distribution
    while isinstance(distribution, _WRAPPERS):
        distribution = distribution.base_dist
        yield distribution


def get_base_distribution(distribution: Any) -> Any:
    """Remove the wrappers of `.to_event`, `.mask` and `.expand`.

    Args:
        distribution: Any distribution.

    Returns:
        The innermost distribution.
    """
    return list(iter_wrapped_distributions(distribution))[-1]


def get_base_constraint(support: constraints.Constraint) -> constraints.Constraint:
    """Remove the wrappers of `constraints.independent`.

    Args:
        support: Any constraint.

    Returns:
        The innermost constraint.
    """
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


def get_site_mask(site: Site) -> torch.Tensor | bool:
    """Combine the masks of `poutine.mask` and `Distribution.mask`.

    Args:
        site: A sample site.

    Returns:
        A bool, or a boolean tensor that broadcasts with the site's value: True where an element
        contributes to the log-density.
    """
    masks = [(site["mask"], len(site["fn"].event_shape))] if site["mask"] is not None else []
    masks += [
        (compat.get_distribution_mask(distribution), distribution.event_dim)
        for distribution in iter_wrapped_distributions(site["fn"])
        if isinstance(distribution, dist.MaskedDistribution)
    ]
    combined: torch.Tensor | bool = True
    for mask, event_dim in masks:
        if mask is False:
            return False
        combined = combined & (mask if mask is True else mask[(..., *[None] * event_dim)])
    return combined


def compute_log_prob(site: Site) -> torch.Tensor:
    """Compute scale * mask * log p(value), without storing it in the trace.

    Args:
        site: A sample site.

    Returns:
        The log-density, of the site's batch shape.
    """
    unscaled = site["fn"].log_prob(site["value"], *site["args"], **site["kwargs"])
    return scale_and_mask(unscaled, site["scale"], site["mask"])


def get_plate_dims(site: Site) -> dict[str, int]:
    """Locate the vectorized plates that contain a site.

    Args:
        site: A sample site.

    Returns:
        The negative batch dimension of each plate, by name.
    """
    return {frame.name: frame.dim for frame in site["cond_indep_stack"] if frame.vectorized}


def find_improper_sites(trace: Trace) -> list[str]:
    """Find the sites because of which a forward run of the model does not sample its prior.

    Args:
        trace: A trace of the model.

    Returns:
        The names of the factors and of the latents with flat priors.
    """

    def has_flat_prior(site: Site) -> bool:
        is_improper = isinstance(get_base_distribution(site["fn"]), dist.ImproperUniform)
        return is_latent(site) and (is_improper or get_site_mask(site) is False)

    return list(get_sites(trace, lambda site: site_is_factor(site) or has_flat_prior(site)))


def describe_improper_prior(names: list[str]) -> str:
    """Explain why a model has no prior draws.

    Args:
        names: The non-empty result of `find_improper_sites`.

    Returns:
        A clause for a message, which names the first site.
    """
    return f"site '{names[0]}' is a flat prior or a factor, so running the model does not sample its prior"


def get_unconstrained_shape(transform: torch.distributions.Transform, shape: torch.Size) -> torch.Size:
    """Return `transform.inverse_shape(shape)`, without the import of SymPy that it causes for a bound.

    Args:
        transform: The bijection to a site's support.
        shape: The shape of the site's value, to which the bounds of that support broadcast.

    Returns:
        The shape of the unconstrained value.
    """
    base = transform
    while isinstance(base, torch.distributions.IndependentTransform):
        base = base.base_transform
    is_elementwise = base.domain.event_dim == base.codomain.event_dim == 0
    return torch.Size(shape if is_elementwise else transform.inverse_shape(shape))
