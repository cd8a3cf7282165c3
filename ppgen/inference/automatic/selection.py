"""Deciding whether the automatic guide applies to a model, and preparing the model for it."""

from typing import Any

import torch
from pyro.infer.autoguide import AutoNormal

from ppgen.inference.automatic.config import GUIDE_CONFIG
from ppgen.program.bound_model import BoundModel
from ppgen.program.draws import trace_program
from ppgen.program.layout import LatentLayout
from ppgen.program.plates import FullPlateMessenger
from ppgen.program.sites import get_sites


def infer_layout(bound_model: BoundModel) -> LatentLayout:
    """Lay out a model's continuous latents as one vector.

    Args:
        bound_model: The model and its data.

    Returns:
        The centred layout, with every plate at full size.
    """
    if not bound_model.plates.subsample_sizes:
        return LatentLayout.from_trace(bound_model.trace)
    with bound_model.parameters.activate_eval(bound_model.original), torch.no_grad():
        return LatentLayout.from_trace(trace_program(bound_model.model, bound_model.arguments))


def select_fallback_guide(bound_model: BoundModel, layout: LatentLayout) -> tuple[Any, list[str]]:
    """Select a Pyro guide for a model to which the automatic guide does not apply.

    Args:
        bound_model: The model and its data.
        layout: Its continuous latents.

    Returns:
        The guide, or None if the automatic guide applies; and notes that give the reason.
    """
    if not layout.size:
        return (lambda *args, **kwargs: None), []
    parameters = bound_model.parameters.unconstrained.values()
    parameter_count = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    if row_latents := set(bound_model.row_latents) - set(bound_model.enumerated):
        reason = f"batches need parameters for each row of '{min(row_latents)}'"
    elif parameter_count > GUIDE_CONFIG.max_model_parameter_count:
        reason = f"the model has {parameter_count:,} parameters of its own"
    else:
        return None, []
    return AutoNormal, [f"used AutoNormal, a mean-field guide, because {reason}"]


def disable_latent_subsampling(bound_model: BoundModel, layout: LatentLayout) -> BoundModel:
    """Disable subsampling if it selects entries of a latent that the guide holds for every row.

    Args:
        bound_model: The model and its data.
        layout: The latents of the guide.

    Returns:
        A copy with full plates if a site of `layout` is subsampled, and otherwise `bound_model`.
    """
    sites = get_sites(bound_model.trace, lambda site: site["name"] in layout.blocks).values()
    plate_names = {frame.name for site in sites for frame in site["cond_indep_stack"]}
    is_subsampled = plate_names & bound_model.plates.subsample_sizes.keys()
    return bound_model.with_handler(FullPlateMessenger()) if is_subsampled else bound_model
