"""The first part of an assessment: what importance weights establish, and whether to resample by them."""

import math
from dataclasses import dataclass, field

from ppgen.diagnostics.importance import ImportanceWeights
from ppgen.diagnostics.report import Diagnosis
from ppgen.inference.assessment.advice import (
    INCOMPLETE_MODES_ADVICE,
    describe_modes,
    describe_shifts,
    suggest_remedy,
)
from ppgen.inference.assessment.config import CONFIG, HMC_CONFIG
from ppgen.inference.assessment.hmc_check import estimate_evaluation_cost, get_gaussian
from ppgen.inference.assessment.importance_sampler import ImportanceSampler, WeightedSamples
from ppgen.inference.assessment.pool import DrawPool
from ppgen.inference.automatic.config import GUIDE_CONFIG
from ppgen.inference.automatic.modes import ModeReport
from ppgen.inference.automatic.tails import has_heavy_tails
from ppgen.inference.pair import ModelGuidePair
from ppgen.program.log_density import LogDensity
from ppgen.program.sites import describe_improper_prior, find_improper_sites

UNRELIABLE_EVIDENCE_NOTE = "no log evidence: the importance weights are unreliable. The ELBO is a lower bound"


@dataclass(frozen=True)
class Screening:
    """The result of `screen_guide`.

    Attributes:
        statistics: The fields of the diagnosis, other than `advice` and `converged`.
        failure: Why the fit is not ok, with the remedy, if that is established.
        needs_hmc: Whether HMC must decide the verdict or, after a `failure`, measure the errors.
        pool: The draws to resample from, or None if the guide's own draws are to be used.
    """

    statistics: Diagnosis = field(default_factory=lambda: Diagnosis((), converged=False))
    failure: str | None = None
    needs_hmc: bool = False
    pool: DrawPool | None = None


def screen_guide(pair: ModelGuidePair, modes: ModeReport | None) -> Screening:
    """Compare a guide with the posterior by importance sampling. The fit's parameters must be active.

    Args:
        pair: The fitted model and guide.
        modes: The result of the search for modes, if there was one.

    Returns:
        The statistics, and what they establish.
    """
    sampler, rows = ImportanceSampler(pair), pair.bound_model.rows
    if not sampler.latent_sites:
        note = "the guide samples no latent site, so only convergence is assessed"
        return Screening(Diagnosis((), converged=False, notes=(note,)))
    if rows and rows.total_row_count and not sampler.row_plate:
        cause = f"The fit cannot be assessed: only {rows.row_count:,} rows of the stream are in memory."
        return Screening(failure=f"{cause} Check its held-out predictions.")
    samples = sampler.sample(sampler.limit_draw_count(CONFIG.min_draw_count, CONFIG.draw_count))
    for name, values in samples.latents.items():
        if name not in sampler.discrete_sites and values.numel() and (values == values[0]).all():
            cause = f"The guide gives a point estimate of '{name}', not a posterior distribution."
            return Screening(failure=f"{cause} {suggest_remedy(pair)}")

    importance, pool = sampler.compute_weights(samples), None
    has_low_ess = importance.guide_ess_fraction < CONFIG.exact_ess_fraction
    if sampler.automatic_guide and (has_low_ess or importance.shifts.max_size > CONFIG.negligible_shift):
        samples, importance = _extend_samples(sampler, samples, importance)
        if importance.is_reliable and importance.ess >= CONFIG.min_pool_ess:
            pool = DrawPool(samples.latents, importance.weights[:, 0])

    problem, needs_hmc, notes = _judge_weights(sampler, samples, importance, modes, is_resampled=bool(pool))
    failure = problem and f"{problem} {suggest_remedy(pair)}"
    if modes and not modes.is_complete:
        failure = INCOMPLETE_MODES_ADVICE
    evidence_notes = _explain_missing_evidence(sampler, importance, modes)
    statistics = Diagnosis(
        (),
        converged=False,
        resampled=pool is not None,
        k_hat=importance.k_hat,
        ess=importance.ess,
        draws=len(samples),
        shifts=importance.shifts,
        method="importance weights, row by row" if sampler.row_plate else "importance weights",
        elbo=sum(samples.elbo_by_site.values()),
        elbo_by_site=samples.elbo_by_site,
        log_evidence=None if evidence_notes else importance.log_evidence,
        mode_weights=modes.weights if modes else None,
        notes=evidence_notes + notes,
    )
    return Screening(statistics, failure, needs_hmc, pool)


def _extend_samples(
    sampler: ImportanceSampler, samples: WeightedSamples, importance: ImportanceWeights
) -> tuple[WeightedSamples, ImportanceWeights]:
    """Add draws toward `target_pool_ess`, unless the weights are too uneven to reach `min_pool_ess`."""
    if importance.ess > CONFIG.min_pool_ess_fraction * len(samples):
        target_count = min(
            round(len(samples) * CONFIG.target_pool_ess / importance.ess), CONFIG.max_draw_count
        )
        if (extra_count := sampler.limit_draw_count(0, target_count) - len(samples)) > 0:
            samples += sampler.sample(extra_count)
            importance = sampler.compute_weights(samples)
    return samples, importance


def _judge_weights(
    sampler: ImportanceSampler,
    samples: WeightedSamples,
    importance: ImportanceWeights,
    modes: ModeReport | None,
    is_resampled: bool,
) -> tuple[str | None, bool, tuple[str, ...]]:
    """Return an established problem or None, whether HMC must run, and notes on what is not checked."""
    if modes and (len(modes.weights) > 1 or not modes.is_complete):
        return f"{describe_modes(modes)} The guide covers one.", False, ()
    shifts, guide = importance.shifts, sampler.automatic_guide
    cause = describe_shifts(shifts, CONFIG.max_resampled_shift if is_resampled else CONFIG.max_shift)
    supports_hmc = not sampler.discrete_sites and not sampler.row_plate
    if not importance.is_reliable:
        if not supports_hmc:
            return cause or "The fit cannot be verified: the importance weights are degenerate.", False, ()
        return "The guide is far from the posterior." if _is_far(samples) else None, True, ()

    noise = CONFIG.refuting_standard_errors / math.sqrt(importance.ess)
    if not is_resampled and shifts.max_size > CONFIG.max_shift + noise:
        return cause, False, ()
    # Weights are blind beyond the range of the draws. Only a Gaussian's tails can be probed directly.
    has_even_weights = importance.guide_ess_fraction >= GUIDE_CONFIG.min_trusted_ess_fraction
    if guide and guide.kind != "flow" and modes and has_even_weights and not cause:
        return None, has_heavy_tails(LogDensity(sampler.bound_model, guide.layout), get_gaussian(guide)), ()
    if supports_hmc and estimate_evaluation_cost(sampler.vectorized) <= HMC_CONFIG.max_cheap_element_count:
        return None, True, ()
    reason = "the model is costly to evaluate" if supports_hmc else "its latents are discrete or per row"
    return cause, False, (f"mass beyond the guide's range is not checked, because {reason}",)


def _is_far(samples: WeightedSamples) -> bool:
    """Test the variance of the log weights, as their quartiles estimate it."""
    log_weights = samples.log_weights.sum(1).nan_to_num(-1e30, -1e30, -1e30)
    low, high = log_weights.quantile(log_weights.new_tensor([0.25, 0.75]))
    dim = sum(values[0].numel() for values in samples.latents.values())
    return bool(((high - low) / 1.349) ** 2 > CONFIG.max_log_weight_variance + dim)


def _explain_missing_evidence(
    sampler: ImportanceSampler, importance: ImportanceWeights, modes: ModeReport | None
) -> tuple[str, ...]:
    """Return the reason why no log evidence can be reported, or an empty tuple."""
    if sampler.arguments is not sampler.bound_model.arguments:
        return (f"the statistics are for a random subsample of {CONFIG.max_row_count} rows",)
    if improper_sites := find_improper_sites(sampler.bound_model.trace):
        return (f"no log evidence: {describe_improper_prior(improper_sites)}",)
    if not importance.is_reliable or (modes and len(modes.weights) > 1):
        return (UNRELIABLE_EVIDENCE_NOTE,)
    return ()
