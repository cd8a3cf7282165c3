"""The descriptions of a variational fit's problems, and their remedies."""

from ppgen.diagnostics.report import format_mean_shift, format_sd_shift
from ppgen.diagnostics.shifts import TAIL_PROBABILITY, MomentShifts
from ppgen.inference.assessment.config import CONFIG
from ppgen.inference.automatic.config import GUIDE_CONFIG
from ppgen.inference.automatic.modes import ModeReport
from ppgen.inference.pair import ModelGuidePair
from ppgen.program.sites import get_sites, is_latent

INCOMPLETE_MODES_ADVICE = (
    "The posterior has more modes than can be sampled. Remove the model's symmetries, for example by "
    "ordering the components of a mixture."
)


def suggest_remedy(pair: ModelGuidePair) -> str:
    """Choose the remedy for an inaccurate guide.

    Args:
        pair: The fitted model and guide.

    Returns:
        One sentence, which recommends the default fit if that applies to the model.
    """
    trace = pair.bound_model.trace
    parameter_count = sum(site["value"].numel() for site in trace.nodes.values() if site["type"] == "param")
    if parameter_count > GUIDE_CONFIG.max_model_parameter_count:
        return "HMC cannot train the model's networks: rely on its held-out predictions, not on its latents."
    for name, site in get_sites(trace, is_latent).items():
        if site["fn"].support.is_discrete and name not in pair.bound_model.enumerated:
            return f"Mark '{name}' with infer={{'enumerate': 'parallel'}}, and omit guide=."
    return "Call ppgen.fit(model, data=data) with no guide or training option: it runs HMC where needed."


def describe_shifts(shifts: MomentShifts, max_shift: float = CONFIG.max_shift) -> str | None:
    """Describe the largest error.

    Args:
        shifts: The errors of the fit's draws.
        max_shift: The limit for the means and the sds.

    Returns:
        One sentence, or None if every error is within its limit.
    """
    mean, sd, tail = shifts.mean, shifts.sd, shifts.tail
    if mean.size > max(min(sd.size, 1), max_shift):
        return f"The mean of '{mean.site}' has an error of at least {format_mean_shift(mean.size)}."
    if sd.size > max_shift:
        return f"The sd of '{sd.site}' has an error of at least {format_sd_shift(sd.size)}."
    if tail and tail.size > CONFIG.max_tail_mass:
        factor = tail.size / TAIL_PROBABILITY
        return f"The probability of a tail of '{tail.site}' is wrong by a factor of {factor:.0f}."
    return None


def describe_modes(modes: ModeReport) -> str:
    """Describe a multimodal posterior.

    Args:
        modes: The modes that were found, in decreasing order of weight.

    Returns:
        One sentence with their number and the largest weight.
    """
    count, weight = len(modes.weights), modes.weights[0]
    return f"The posterior has {count} modes, of which the largest holds {weight:.1%} of the mass."
