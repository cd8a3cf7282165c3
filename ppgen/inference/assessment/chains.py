"""Diagnosis of the draws of HMC."""

from dataclasses import replace
from functools import cached_property

from torch import Tensor

from ppgen.diagnostics.evidence import estimate_log_evidence
from ppgen.diagnostics.report import Diagnosis
from ppgen.inference.assessment.advice import INCOMPLETE_MODES_ADVICE
from ppgen.inference.assessment.config import CONFIG
from ppgen.inference.assessment.importance_sampler import ImportanceSampler
from ppgen.inference.assessment.pool import DrawPool
from ppgen.inference.assessment.verdict import use_assessment_context
from ppgen.inference.automatic.guide import VECTOR_SITE
from ppgen.inference.automatic.modes import ModeReport
from ppgen.inference.mcmc.draws import STOPPING, ChainDraws
from ppgen.inference.pair import ModelGuidePair
from ppgen.program.sites import describe_improper_prior, find_improper_sites
from ppgen.training.history import Outcome


class ChainAssessment:
    """Judges the chains by the sampler's stopping criteria.

    Args:
        pair: The model and its automatic guide, whose layout the chains use.
        chains: The draws.
        modes: The result of the search for modes.
        seed: Makes the estimate of the evidence reproducible.

    Attributes:
        pool: The positions of the chains, with equal weights.
        advice: Each problem, with its remedy.
    """

    def __init__(self, pair: ModelGuidePair, chains: ChainDraws, modes: ModeReport | None, seed: int) -> None:
        self._pair, self._chains, self._seed = pair, chains, seed
        positions = chains.positions.flatten(0, 1)
        self.pool = DrawPool(
            {VECTOR_SITE: positions}, positions.new_ones(len(positions)).double() / len(positions)
        )
        has_all_modes = modes is None or modes.is_complete
        self.advice = (*self._check_chains(), *([] if has_all_modes else [INCOMPLETE_MODES_ADVICE]))

    @cached_property
    def diagnosis(self) -> Diagnosis:
        """The verdict and its statistics."""
        chains, convergence = self._chains, self._chains.convergence
        diagnosis = Diagnosis(
            self.advice,
            chains.outcome is Outcome.CONVERGED,
            method="HMC",
            draws=chains.sample_stats["lp"].numel(),
            r_hat=float(convergence.r_hat.max()),
            ess=float(convergence.bulk_ess.min()),
            tail_ess=float(convergence.tail_ess.min()),
            divergence_rate=chains.divergence_rate,
            mode_weights=tuple(chains.mode_weights.tolist()),
        )
        if improper_sites := find_improper_sites(self._pair.bound_model.trace):
            return replace(diagnosis, notes=(f"no log evidence: {describe_improper_prior(improper_sites)}",))
        return diagnosis if self.advice else self._add_evidence(diagnosis)

    def _add_evidence(self, diagnosis: Diagnosis) -> Diagnosis:
        """Bridge between the chains and the Gaussian that started them, which also gives the ELBO."""
        with use_assessment_context(self._pair, self._seed):
            sampler = ImportanceSampler(self._pair)
            samples = sampler.sample(sampler.limit_draw_count(CONFIG.min_draw_count, CONFIG.draw_count // 2))
            device = samples.guide_weights.device
            log_q = self._pair.original.flow().log_prob(self._chains.positions.flatten(0, 1).to(device))
            log_evidence = estimate_log_evidence(
                self._chains.sample_stats["lp"].flatten().to(device) - log_q,
                samples.log_weights[:, 0] - samples.guide_weights.log(),
                samples.guide_weights,
            )
        note = "no log evidence: no Gaussian overlaps the posterior enough. The ELBO is a lower bound"
        return replace(
            diagnosis,
            elbo=sum(samples.elbo_by_site.values()),
            elbo_by_site=samples.elbo_by_site,
            log_evidence=log_evidence,
            notes=(note,) if log_evidence is None else (),
        )

    def _check_chains(self) -> list[str]:
        chains, convergence = self._chains, self._chains.convergence
        if chains.outcome is Outcome.CONVERGED:
            return []
        if chains.outcome is Outcome.INTERRUPTED:
            return ["HMC was interrupted. Run it to completion."]
        growth = STOPPING.compute_required_growth(convergence, STOPPING.max_gradient_count)
        site, index = self._find_worst_site(growth), growth.argmax()
        if chains.divergence_rate > STOPPING.max_divergence_rate:
            cause = (
                f"{chains.divergence_rate:.1%} of HMC's transitions diverged (limit "
                f"{STOPPING.max_divergence_rate:.1%}), and '{site}' mixes most slowly."
            )
        elif growth.max() <= 1 and convergence.sd_error.max() > STOPPING.max_sd_error:
            site = self._find_worst_site(convergence.sd_error)
            cause = f"The sd of '{site}' cannot be estimated, because its tails are too heavy."
        elif convergence.r_hat[index].isfinite():
            ess = min(
                each[index] for each in (convergence.bulk_ess, convergence.tail_ess, convergence.scale_ess)
            )
            cause = (
                f"HMC did not converge in {chains.gradient_count:,} gradients per chain: '{site}' has R-hat "
                f"{convergence.r_hat[index]:.2f} and ESS {ess:,.0f}."
            )
        else:
            cause = f"HMC's chains did not move in '{site}'."
        return [f"{cause} Give '{site}' and its parents priors that exclude implausible values."]

    def _find_worst_site(self, values: Tensor) -> str:
        blocks, index = self._pair.original.layout.blocks, values.argmax()
        return next(name for name, block in blocks.items() if block.span.start <= index < block.span.stop)
