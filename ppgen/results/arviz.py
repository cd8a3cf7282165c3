"""The groups of an ArviZ export."""

from collections.abc import Collection, Mapping

import torch
from pyro import poutine
from torch import Tensor

from ppgen.diagnostics.export import ArvizVariable
from ppgen.program.draws import (
    collect_draws,
    get_predictions,
    get_site_values,
    get_unpadded_value,
    remove_padding,
    trace_program,
)
from ppgen.program.sites import (
    Site,
    get_plate_dims,
    get_site_mask,
    get_sites,
    is_observed,
    iter_wrapped_distributions,
)
from ppgen.program.vectorize import Tensors, check_memory_limit
from ppgen.results.dimensions import DimensionNames
from ppgen.results.predictive import Posterior
from ppgen.runtime import disable_validation

_POSTERIOR_GROUPS = ("posterior", "posterior_predictive", "log_likelihood")
_PRIOR_GROUPS = ("prior", "prior_predictive")
GROUPS = _POSTERIOR_GROUPS + _PRIOR_GROUPS

# The cost of marginalizing a row's enumerated sites jointly is the product of their support sizes.
_MAX_MARGINALIZED_SITES = 3


def check_export_size(trace: poutine.Trace, draw_count: int, groups: Collection[str]) -> None:
    """Raise a `MemoryError` if an export would not fit in memory.

    Args:
        trace: One run of the model on all the data.
        draw_count: The number of draws in each group.
        groups: The names of the groups, from `GROUPS`.
    """
    observed_size = sum(site["value"].numel() for site in get_sites(trace, is_observed).values())
    latent_size = sum(site["value"].numel() for site in get_sites(trace).values()) - observed_size
    draw_size = sum(latent_size if group in ("posterior", "prior") else observed_size for group in groups)
    check_memory_limit(
        draw_count * draw_size * torch.get_default_dtype().itemsize,
        f"An export of {draw_count:,} draws",
        "Lower draws=, or export fewer groups: groups=['posterior', 'log_likelihood'].",
    )


def sample_groups(
    posterior: Posterior,
    trace: poutine.Trace,
    names: DimensionNames,
    draw_count: int,
    groups: Collection[str],
) -> dict[str, dict[str, ArvizVariable]]:
    """Draw the variables of an export. The posterior groups share their draws, as do the prior groups.

    Args:
        posterior: The fit's posterior.
        trace: One run of the model on all the data.
        names: The dimension names for `trace`.
        draw_count: The number of draws in each group.
        groups: The names of the groups, from `GROUPS`.

    Returns:
        For each of `groups`, its tensors of shape (draw_count, *plates, *event), each with the names of its
        other dimensions. "observed_data" and "constant_data" are added, and have no dimension of draws.
    """
    bound_model, observed = posterior.bound_model, get_sites(trace, is_observed)

    def sample_posterior_groups(latents: Tensors) -> Tensors:
        latents = posterior.add_enumerated(latents)
        samplers = {
            "posterior": posterior.complete_draw,
            "posterior_predictive": lambda latents: get_predictions(posterior.trace_replicate(latents)),
            "log_likelihood": lambda latents: _compute_log_likelihood(posterior, latents),
        }
        return _flatten({group: sample(latents) for group, sample in samplers.items() if group in groups})

    def sample_prior_groups(_: Tensors) -> Tensors:
        prior = trace_program(bound_model.model, bound_model.arguments, resample_observed=True)
        latents = {name: value for name, value in get_site_values(prior).items() if name not in observed}
        values = {"prior": latents, "prior_predictive": get_predictions(prior)}
        return _flatten({group: values[group] for group in values if group in groups})

    flat = (
        posterior.map_draws(sample_posterior_groups, draw_count)
        if set(_POSTERIOR_GROUPS) & set(groups)
        else {}
    )
    if set(_PRIOR_GROUPS) & set(groups):
        with disable_validation():  # a vague prior's draws may round to the boundary of their support
            flat |= collect_draws(
                sample_prior_groups,
                {},
                draw_count,
                [bound_model.original],
                bound_model.use_device,
                None,
                posterior.dtype,
            )

    result: dict[str, dict[str, ArvizVariable]] = {group: {} for group in groups}
    for key, draws in flat.items():
        group, _, name = key.partition(" ")
        is_pointwise = group == "log_likelihood"
        result[group][name] = (
            _drop_masked(observed[name], draws, names) if is_pointwise else (draws, names.get_dims(name))
        )
    return result | {
        "observed_data": {
            name: (_get_observed(site), names.get_dims(name)) for name, site in observed.items()
        },
        "constant_data": {name: (t, names.infer_dims(name, t.shape)) for name, t in names.constants.items()},
    }


def _flatten(groups: Mapping[str, Tensors]) -> Tensors:
    return {f"{group} {name}": value for group, values in groups.items() for name, value in values.items()}


def _compute_log_likelihood(posterior: Posterior, latents: Tensors) -> Tensors:
    """Return log p(y_i | latents) for each observation, with the row's enumerated sites marginalized."""
    bound_model = posterior.bound_model
    local = _find_local_sites(bound_model.trace, posterior.enumerated_names)
    if not local:
        trace = trace_program(bound_model.model, bound_model.arguments, latents)
        return {
            name: _compute_pointwise_log_prob(site) for name, site in get_sites(trace, is_observed).items()
        }
    (name,) = get_sites(bound_model.trace, is_observed)
    trace, depth = posterior.trace_enumerated({k: v for k, v in latents.items() if k not in local})
    log_joint = sum(trace.nodes[site]["fn"].log_prob(trace.nodes[site]["value"]) for site in (name, *local))
    return {name: torch.as_tensor(log_joint).flatten(0, -depth - 1).logsumexp(0)}


def _find_local_sites(trace: poutine.Trace, names: list[str]) -> list[str]:
    """Return those of `names` that have one value for each observation. Several observed sites give none."""
    observed = list(get_sites(trace, is_observed).values())
    if len(observed) != 1 or not (plates := get_plate_dims(observed[0])):
        return []
    local = [name for name in names if get_plate_dims(trace.nodes[name]) == plates]
    return local if len(local) <= _MAX_MARGINALIZED_SITES else []


def _compute_pointwise_log_prob(site: Site) -> Tensor:
    """Return one log-probability for each row, even if `.to_event` has merged all rows into one event."""
    fn, value = site["fn"], site["value"]
    if value.dim() == len(fn.event_shape):
        fn = next(
            (base for base in iter_wrapped_distributions(fn) if len(base.event_shape) < value.dim()), fn
        )
    log_prob = fn.log_prob(value)
    return log_prob if fn is site["fn"] else log_prob.reshape(len(log_prob), -1).sum(-1)


def _drop_masked(site: Site, log_likelihood: Tensor, names: DimensionNames) -> ArvizVariable:
    """Remove the masked observations from `log_likelihood`, because LOO would count them."""
    shape = log_likelihood.shape[1:]
    mask = _expand_mask(site).reshape(shape.numel(), -1).any(-1)
    if not mask.all():
        return log_likelihood.reshape(len(log_likelihood), -1)[:, mask], [f"{site['name']}_unmasked"]
    draws_last = log_likelihood.movedim(0, -1)
    return remove_padding(site, draws_last, 1).movedim(-1, 0), names.get_batch_dims(site["name"], shape)


def _expand_mask(site: Site) -> Tensor:
    """Return whether each element of an observed site is unmasked."""
    shape = torch.broadcast_shapes(site["value"].shape, site["fn"].shape())
    return torch.as_tensor(get_site_mask(site)).expand(shape)


def _get_observed(site: Site) -> Tensor:
    """Return the value of an observed site, with NaN where it is masked."""
    mask = _expand_mask(site)
    return get_unpadded_value(site if mask.all() else {**site, "value": site["value"].where(mask, torch.nan)})
