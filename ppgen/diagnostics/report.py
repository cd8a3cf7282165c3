"""The base of all diagnostic reports, and the report on a fitted guide."""

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field

from ppgen.diagnostics.shifts import TAIL_PROBABILITY, MomentShifts


class UntrustedFitWarning(UserWarning):
    """Results were requested from a fit whose diagnosis is not ok."""


@dataclass(frozen=True, repr=False)
class Report:
    """The result of `diagnose`. It prints as a verdict, the advice and a table of statistics.

    Attributes:
        advice: Each detected problem, with its remedy. Empty if there is none.
    """

    advice: tuple[str, ...]

    @property
    def ok(self) -> bool:
        """Whether no problem was detected."""
        return not self.advice

    @property
    def headline(self) -> str:
        """The verdict and the advice on one line."""
        return "ok" if self.ok else f"NOT OK. {' '.join(self.advice)}"

    def __repr__(self) -> str:
        rows = self._format_rows()
        width = max(map(len, rows))
        lines = [
            textwrap.fill(text, 100, initial_indent="- ", subsequent_indent="  ") for text in self.advice
        ]
        lines += [f"{label:<{width}}  {value}" for label, value in rows.items()]
        return "\n".join([f"verdict: {'ok' if self.ok else 'NOT OK'}", *lines])

    def _format_rows(self) -> dict[str, str]:
        """Return the formatted value of each statistic, by label."""
        raise NotImplementedError


@dataclass(frozen=True, repr=False)
class Diagnosis(Report):
    """How well a fit approximates the posterior. Statistics that do not apply to its method are None.

    Attributes:
        converged: Whether training neither stopped early nor was still improving, or the chains converged.
        resampled: Whether `Fit.sample` returns importance-resampled draws.
        k_hat: The Pareto shape of the tail of the importance weights.
        ess: The effective sample size of the importance weights, or the chains' smallest bulk ESS.
        draws: The number of importance samples, or of draws in all chains.
        shifts: The largest errors in the means, sds and tails. Importance weights measure those of the guide,
            and HMC those of the draws that `Fit.sample` returns.
        method: The method that estimated `shifts`.
        elbo: The evidence lower bound, in nats. After HMC, that of the Gaussian that started the chains.
        elbo_by_site: E_q[log p - log q] for each site. The terms sum to `elbo`.
        log_evidence: log p(data) by importance or bridge sampling, if it is defined and reliable.
        r_hat: The chains' largest rank-normalized split R-hat.
        tail_ess: The chains' smallest tail ESS.
        divergence_rate: The fraction of the transitions after warm-up that diverged.
        mode_weights: The posterior mass of each mode, if the modes were searched for.
        notes: The reasons why statistics are missing.
    """

    converged: bool
    resampled: bool = False
    k_hat: float | None = None
    ess: float | None = None
    draws: int = 0
    shifts: MomentShifts | None = None
    method: str = "none"
    elbo: float | None = None
    elbo_by_site: Mapping[str, float] = field(default_factory=dict)
    log_evidence: float | None = None
    r_hat: float | None = None
    tail_ess: float | None = None
    divergence_rate: float | None = None
    mode_weights: tuple[float, ...] | None = None
    notes: tuple[str, ...] = ()

    def _format_rows(self) -> dict[str, str]:
        rows = {"converged": "yes" if self.converged else "no"}
        if self.r_hat is not None:
            rows["max R-hat"] = f"{self.r_hat:.3f}"
            rows["min bulk ESS"] = f"{self.ess:,.0f} of {self.draws:,} draws"
            rows["min tail ESS"] = f"{self.tail_ess:,.0f}"
            rows["divergences"] = f"{self.divergence_rate:.2%} of the transitions"
        if self.mode_weights and len(self.mode_weights) > 1:
            rows["mode weights"] = ", ".join(f"{weight:.1%}" for weight in self.mode_weights)
        if self.k_hat is not None:
            rows["Pareto k-hat"] = f"{self.k_hat:.2f}"
            rows["importance ESS"] = f"{self.ess:,.0f} of {self.draws:,} draws"
        if shifts := self.shifts:
            rows["method"] = self.method
            subject = "in the draws" if self.method == "HMC" else "in the guide"
            rows["max mean shift"] = f"{format_mean_shift(shifts.mean.size)} {subject}, at {shifts.mean.site}"
            rows["max sd shift"] = f"{format_sd_shift(shifts.sd.size)} {subject}, at {shifts.sd.site}"
            if tail := shifts.tail:
                rows["max tail mass"] = (
                    f"{tail.size:.1%} beyond a {TAIL_PROBABILITY:.0%} quantile, at {tail.site}"
                )
            rows["draws"] = "importance-resampled" if self.resampled else "the guide's own"
        if self.log_evidence is not None:
            rows["log evidence"] = f"{self.log_evidence:.2f}"
        if self.elbo is not None:
            rows["ELBO"] = f"{self.elbo:.2f}"
            largest_terms = sorted(self.elbo_by_site.items(), key=lambda item: -abs(item[1]))[:12]
            rows |= {f"  {name}": f"{term:.2f}" for name, term in largest_terms}
        return rows | ({"note": "; ".join(self.notes)} if self.notes else {})


def format_mean_shift(size: float) -> str:
    """Format the shift of a mean.

    Args:
        size: The shift in standard deviations.

    Returns:
        Text such as "0.25 sd", capped at 10 sd, beyond which estimates are only lower bounds.
    """
    return f"{size:.2f} sd" if size < 10 else "10 sd"


def format_sd_shift(size: float) -> str:
    """Format the shift of a standard deviation.

    Args:
        size: The relative error.

    Returns:
        Text such as "25%", capped at 1,000%, beyond which estimates are only lower bounds.
    """
    return f"{min(size, 10):,.0%}"
