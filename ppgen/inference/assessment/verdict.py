"""The verdict on a variational fit."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import torch

from ppgen.diagnostics.report import Diagnosis
from ppgen.inference.assessment.advice import (
    INCOMPLETE_MODES_ADVICE,
    describe_modes,
    describe_shifts,
    suggest_remedy,
)
from ppgen.inference.assessment.config import CONFIG
from ppgen.inference.assessment.hmc_check import HmcCheck, HmcComparison
from ppgen.inference.assessment.pool import DrawPool
from ppgen.inference.assessment.screening import UNRELIABLE_EVIDENCE_NOTE, Screening, screen_guide
from ppgen.inference.automatic.guide import AutomaticGuide
from ppgen.inference.automatic.modes import ModeReport
from ppgen.inference.pair import ModelGuidePair
from ppgen.program.placement import PLACEMENT, move_tensors, release_gpu_memory
from ppgen.runtime import use_seed
from ppgen.training.history import History, Outcome

_OUTCOME_ADVICE = {
    Outcome.STILL_IMPROVING: "Training stopped while still improving. Increase steps=, or omit it.",
    Outcome.INTERRUPTED: "Training was interrupted. Run it to completion.",
    Outcome.DIVERGED: "Training diverged. Try a lower lr=, or rescale the data.",
}
# Raised for a program whose sites vary between runs, or that has no density or no unconstrained coordinates.
# Such a fit can still be sampled.
_UNSUPPORTED_PROGRAM_ERRORS = (ValueError, KeyError, NotImplementedError, torch.linalg.LinAlgError)


class Assessment:
    """Compares a fitted guide with the posterior. Each part is computed when it is first needed.

    Args:
        pair: The fitted model and guide.
        history: The history of their training.
        modes: The result of the automatic guide's search for modes.
        seed: Makes the results reproducible.
    """

    def __init__(self, pair: ModelGuidePair, history: History, modes: ModeReport | None, seed: int) -> None:
        self._pair, self._history, self._seed = pair, history, seed
        # A run that stops early does not reach the search.
        self._modes = None if history.outcome in _OUTCOME_ADVICE else modes

    @property
    def pool(self) -> DrawPool | None:
        """The draws to resample from, or None if the guide's own draws are to be used."""
        return self._screening.pool if isinstance(self._pair.original, AutomaticGuide) else None

    @property
    def is_verified_by_weights(self) -> bool:
        """Whether the fit is ok, and no HMC is needed to show it."""
        return not self._screening.needs_hmc and self.diagnosis.ok

    @property
    def advice(self) -> tuple[str, ...]:
        """Empty if the fit is ok. Otherwise the diagnosis's advice, or a problem that is quicker to find."""
        if "diagnosis" not in vars(self):
            if not self._history.finished:
                return (_OUTCOME_ADVICE[self._history.outcome],)
            if self._screening.failure:
                return self._collect_advice(self._screening.failure)
        return self.diagnosis.advice

    @cached_property
    def diagnosis(self) -> Diagnosis:
        """The verdict and its statistics."""
        statistics, failure = self._screening.statistics, self._screening.failure
        if self._screening.needs_hmc and self._history.finished:
            try:
                with use_assessment_context(self._pair, self._seed + 2**62) as device:
                    pool, is_refuted = move_tensors(self.pool, device), bool(failure)
                    comparison = HmcCheck(self._pair, pool).run(self._modes, is_refuted=is_refuted)
            except _UNSUPPORTED_PROGRAM_ERRORS as error:
                failure = failure or f"The fit cannot be verified by HMC: {error}"
            else:
                failure = self._find_failure(comparison, failure)
                statistics = _add_comparison(statistics, comparison, is_ok=not failure)
        advice = self._collect_advice(failure, is_verified=statistics.shifts is not None)
        return replace(statistics, advice=advice, converged=self._history.outcome not in _OUTCOME_ADVICE)

    @cached_property
    def _screening(self) -> Screening:
        try:
            with use_assessment_context(self._pair, self._seed):
                screening = screen_guide(self._pair, self._modes)
        except _UNSUPPORTED_PROGRAM_ERRORS as error:
            return Screening(failure=f"The fit cannot be assessed: {error}")
        return move_tensors(screening, self._pair.bound_model.parameters.device)

    def _find_failure(self, comparison: HmcComparison, known_failure: str | None) -> str | None:
        modes, cause = comparison.modes, describe_shifts(comparison.shifts)
        if modes and not modes.is_complete:
            return INCOMPLETE_MODES_ADVICE
        if not cause and (known_failure or comparison.is_converged):
            return known_failure
        sentences = [cause or "The fit cannot be verified: HMC did not converge within the check's budget."]
        sentences += [describe_modes(modes)] if modes and len(modes.weights) > 1 else []
        return " ".join([*sentences, suggest_remedy(self._pair)])

    def _collect_advice(self, failure: str | None, is_verified: bool = True) -> tuple[str, ...]:
        # Verified draws need no further training, but the verification does not cover the model's parameters.
        has_parameters = any(site["type"] == "param" for site in self._pair.bound_model.trace.nodes.values())
        is_accurate = self._history.finished and is_verified and not failure and not has_parameters
        outcome_advice = None if is_accurate else _OUTCOME_ADVICE.get(self._history.outcome)
        return tuple(filter(None, [outcome_advice, failure]))


@contextmanager
def use_assessment_context(pair: ModelGuidePair, seed: int) -> Iterator[torch.device]:
    """Activate a fit's parameters for evaluation, without gradients.

    Args:
        pair: The fitted model and guide.
        seed: The seed of the draws in this context.

    Yields:
        The device that the parameters and the data are on.
    """
    bound_model = pair.bound_model
    is_large = bound_model.estimate_element_count(CONFIG.draw_count) >= PLACEMENT.min_evaluation_element_count
    with (
        release_gpu_memory(),
        use_seed(seed),
        bound_model.parameters.activate_eval(),
        torch.no_grad(),
        bound_model.use_device(is_large, guide=pair.guide) as device,
    ):
        yield device


def _add_comparison(statistics: Diagnosis, comparison: HmcComparison, is_ok: bool) -> Diagnosis:
    modes, notes = comparison.modes, statistics.notes
    if not is_ok and statistics.log_evidence is not None:  # the weights have missed a part of the posterior
        statistics, notes = replace(statistics, log_evidence=None), (*notes, UNRELIABLE_EVIDENCE_NOTE)
    if is_ok and modes is None:
        notes += ("other modes are not searched for, because the model is costly to evaluate",)
    weights = modes.weights if modes else None
    return replace(statistics, shifts=comparison.shifts, method="HMC", mode_weights=weights, notes=notes)
