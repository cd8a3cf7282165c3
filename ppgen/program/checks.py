"""Checks of programs and their data on a single trace. Each error names the cause and the remedy."""

import inspect
import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager

import pyro.distributions as dist
import torch
from pyro.distributions.util import broadcast_shape
from pyro.poutine import Trace
from torch import Tensor
from torch.distributions import TransformedDistribution, constraints

from ppgen.data.arguments import Arguments
from ppgen.data.tensors import format_rows
from ppgen.program.sites import (
    Site,
    get_base_constraint,
    get_base_distribution,
    get_plate_dims,
    get_site_mask,
    get_sites,
    is_enumerated,
    is_latent,
    is_observed,
)


class InvalidInputError(ValueError):
    """The program or its data is invalid, whatever the values of the parameters."""


def check_observations(trace: Trace, row_indices: Tensor | None = None, at_prior: bool = False) -> None:
    """Raise an `InvalidInputError` for observations of the wrong shape, non-finite or outside the support.

    Args:
        trace: A trace of the model.
        row_indices: The index in the full data of each traced row, of shape (rows,), for messages.
        at_prior: Whether the latents are arbitrary. If so, supports that may depend on them are not checked.
    """
    for name, site in get_sites(trace, is_observed).items():
        value, distribution, mask = site["value"], site["fn"], get_site_mask(site)
        if not torch.is_tensor(value):
            raise InvalidInputError(
                f"Site '{name}' observes a {type(value).__name__}. Pass a tensor or an array."
            )
        _check_observed_shape(name, site)
        if (is_nan := value.isnan()).any():
            raise InvalidInputError(
                f"Site '{name}' observes NaN in {_describe_rows(is_nan, row_indices)}. Drop those rows, or "
                f"mask them: pyro.sample('{name}', distribution.mask(~value.isnan()), obs=value)."
            )
        support = distribution.support
        if constraints.is_dependent(support) or mask is False or (at_prior and _has_dynamic_support(site)):
            continue
        if (is_infinite := value.isinf() & mask).any():
            rows = _describe_rows(is_infinite, row_indices)
            raise InvalidInputError(f"Site '{name}' observes inf in {rows}. Drop or correct those rows.")
        if (is_outside := ~support.check(value)).any():
            base = get_base_distribution(distribution)
            example = value.expand(is_outside.shape + value.shape[value.dim() - support.event_dim :])[
                is_outside
            ]
            raise InvalidInputError(
                f"Site '{name}' observes values outside the support of {type(base).__name__} in "
                f"{_describe_rows(is_outside, row_indices)}: expected {base.support}; got "
                f"{_format_invalid_value(example[0], base.support)}. Correct the data, or choose a "
                "distribution whose support contains it."
            )


def check_densities(trace: Trace, arguments: Arguments, row_indices: Tensor | None = None) -> None:
    """Raise an `InvalidInputError` if an argument is infinite in exactly the rows of non-finite likelihood.

    Args:
        trace: A trace of the model. The log-likelihoods are stored in it.
        arguments: The arguments of that run.
        row_indices: The index in the full data of each traced row, of shape (rows,), for messages.
    """
    trace.compute_log_prob(lambda _, site: is_observed(site) and not _has_dynamic_support(site))
    for site_name, site in get_sites(trace, lambda site: "log_prob" in site).items():
        is_non_finite = _reduce_to_rows(~site["log_prob"].isfinite())
        for name, tensor in arguments.tensors.items() if is_non_finite.any() else ():
            if torch.equal(_reduce_to_rows(tensor.isinf()), is_non_finite):
                raise _make_non_finite_error(name, is_non_finite, row_indices, f"site '{site_name}'")


@contextmanager
def annotate_nan_errors(arguments: Arguments, row_indices: Tensor | None = None) -> Iterator[None]:
    """Convert an error about parameters or indices to one that names the responsible argument, if any.

    Args:
        arguments: The arguments of the program that runs in this context.
        row_indices: The index in the full data of each of their rows, of shape (rows,), for messages.
    """
    try:
        yield
    except (ValueError, IndexError) as error:
        is_index = bool(re.search("used as indices must be|NaN to integer", str(error)))
        if isinstance(error, InvalidInputError) or not (is_index or "Expected parameter" in str(error)):
            raise
        floats = {name: tensor for name, tensor in arguments.tensors.items() if tensor.is_floating_point()}
        if is_index:  # pandas stores integer codes as floats once one of them is missing
            floats = {name: tensor for name, tensor in floats.items() if not tensor.nan_to_num().frac().any()}
        target = "an index or a size" if is_index else "a distribution's parameters"
        for name, tensor in floats.items():
            if (mask := ~tensor.isfinite()).any():
                raise _make_non_finite_error(name, mask, row_indices, target) from error
        if is_index and floats:
            raise InvalidInputError(
                f"An index must be an integer, but {' or '.join(map(repr, floats))} holds whole numbers as "
                "floats. Convert the codes with .astype(int)."
            ) from error
        raise


def check_pair(model: Trace, guide: Trace) -> None:
    """Raise an `InvalidInputError` unless a guide matches its model's latents in name, shape and support.

    Args:
        model: A trace of the model.
        guide: A trace of the guide.
    """
    latents = get_sites(model, is_latent)
    guide_latents = get_sites(guide, lambda site: is_latent(site) and not site["infer"].get("is_auxiliary"))
    for name in guide_latents:
        if name in get_sites(model, is_observed):
            raise InvalidInputError(
                f"The guide samples '{name}', which the model observes. Remove it from the guide."
            )
        if name not in latents:
            raise InvalidInputError(
                f"The guide samples '{name}', which is not among the model's latents ({', '.join(latents)}). "
                "Use the model's name for it, or mark it infer={'is_auxiliary': True}."
            )
    for name in get_sites(guide, is_observed):
        raise InvalidInputError(f"The guide observes '{name}'. Only the model may pass obs=.")
    for name, site in latents.items():
        if name in guide_latents:
            _check_proposal(name, site["fn"], guide_latents[name]["fn"])
        elif not is_enumerated(site):
            raise InvalidInputError(
                f"The model samples '{name}' and the guide does not. Sample it in the guide; or, if it is "
                "data, pass obs=; or, if it is discrete, marginalize it with infer={'enumerate': 'parallel'}."
            )


def find_non_finite_site(*traces: Trace) -> str | None:
    """Find the first site whose log-density, or else whose gradient, is not finite.

    Args:
        traces: Traces of the model and the guide, recorded with gradients enabled.

    Returns:
        A clause for a message, which names the site, or None if there is no such site.
    """
    terms: list[tuple[str, Tensor]] = []
    for trace in traces:
        trace.compute_log_prob()
        terms += [(name, site["log_prob_sum"]) for name, site in get_sites(trace).items()]
    for name, term in terms:
        if not term.isfinite():
            return f"site '{name}' has log-density {term.item()}"
    parameters = [
        site["value"].unconstrained()
        for trace in traces
        for site in trace.nodes.values()
        if site["type"] == "param" and hasattr(site["value"], "unconstrained")
    ]
    for name, term in terms:
        if parameters and term.requires_grad:
            gradients = torch.autograd.grad(term, parameters, retain_graph=True, materialize_grads=True)
            if not all(gradient.square().sum().isfinite() for gradient in gradients):
                return f"site '{name}' has a gradient that is not finite"
    return None


def _check_observed_shape(name: str, site: Site) -> None:
    """Reject observations that broadcasting would count repeatedly, such as (N, 1) against (N,)."""
    value, distribution = site["value"], site["fn"]
    try:
        shape = torch.Size(broadcast_shape(value.shape, distribution.shape()))  # torch's would import SymPy
    except ValueError:
        is_mismatch = True
    else:
        plate_dims = {dim - len(distribution.event_shape) for dim in get_plate_dims(site).values()}
        has_undeclared_dim = any(shape[dim] > 1 and dim not in plate_dims for dim in range(-len(shape), 0))
        is_mismatch = has_undeclared_dim and 1 < value.numel() < shape.numel()
    if is_mismatch:
        raise InvalidInputError(
            f"Site '{name}' observes shape {tuple(value.shape)}, but its distribution has shape "
            f"{tuple(distribution.shape())} (batch {tuple(distribution.batch_shape)}, event "
            f"{tuple(distribution.event_shape)}). Make the shapes equal: check for a missing .squeeze(-1), "
            "an extra .to_event(1), or a plate of another size."
        )


def _check_proposal(name: str, prior: dist.Distribution, proposal: dist.Distribution) -> None:
    batch_sizes = itertools.zip_longest(prior.batch_shape[::-1], proposal.batch_shape[::-1], fillvalue=1)
    if prior.event_shape != proposal.event_shape or any(first != second for first, second in batch_sizes):
        raise InvalidInputError(
            f"Site '{name}' has batch shape {tuple(prior.batch_shape)} and event shape "
            f"{tuple(prior.event_shape)} in the model, but {tuple(proposal.batch_shape)} and "
            f"{tuple(proposal.event_shape)} in the guide. Use the same plates and .to_event() in both."
        )
    # These two may declare a superset of their support, such as the codomain of the last transform.
    if isinstance(get_base_distribution(proposal), dist.Delta | TransformedDistribution):
        return
    if get_base_constraint(proposal.support) is constraints.real and not (
        get_base_constraint(prior.support) is constraints.real or constraints.is_dependent(prior.support)
    ):
        raise InvalidInputError(
            f"The guide draws '{name}' from all real numbers, but its support in the model is "
            f"{get_base_distribution(prior).support}. Use a distribution with that support, such as "
            "LogNormal for a positive site."
        )


def _has_dynamic_support(site: Site) -> bool:
    """Return whether the site's support is continuous and depends on its parameters, as a Uniform's does."""
    declared_support = inspect.getattr_static(get_base_distribution(site["fn"]), "support")
    return constraints.is_dependent(declared_support) and not site["fn"].support.is_discrete


def _reduce_to_rows(mask: Tensor) -> Tensor:
    return mask.flatten(1).any(1) if mask.dim() > 1 else mask


def _describe_rows(mask: Tensor, row_indices: Tensor | None) -> str:
    """Format the rows in which `mask` has a True element, by their indices in the full data."""
    if not mask.dim():
        return "its only row"
    indices = _reduce_to_rows(mask).nonzero()[:, 0]
    if row_indices is not None and len(row_indices) == len(mask):
        indices = row_indices[indices].sort().values
    return format_rows(indices)


def _format_invalid_value(value: Tensor, support: constraints.Constraint) -> str:
    if support.event_dim == 0:
        return f"{value[~support.check(value)].reshape(-1)[0].item():g}"
    return str(value.reshape(-1)[:6].tolist())


def _make_non_finite_error(name: str, mask: Tensor, row_indices: Tensor | None, target: str) -> Exception:
    return InvalidInputError(
        f"'{name}' holds NaN or inf in {_describe_rows(mask, row_indices)}, which propagates to {target}. "
        "Drop those rows, or impute the values."
    )
