"""The errors of an approximation's means, sds and tails, and their estimation from Markov chains."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

#: The tails are compared at this quantile and at its complement.
TAIL_PROBABILITY = 0.01
# The least allowance for Monte Carlo error, in standard errors. It grows with the number of entries.
_MIN_STANDARD_ERRORS = 2.5
# Above the first kurtosis a sample underestimates it. Above the second, a few draws determine the sd.
_MAX_STABLE_KURTOSIS, _MAX_INFORMATIVE_KURTOSIS = 20.0, 300.0
# A tail probability near its threshold moves by about this much for a shift of one sd.
_TAIL_MASS_PER_SD = 0.15


class Shift(NamedTuple):
    """The absolute error of a statistic, and the site at which it occurs."""

    size: float
    site: str


@dataclass(frozen=True)
class MomentShifts:
    """The largest errors of a guide q against the posterior p, over all entries of all sites.

    Attributes:
        mean: The largest |mean_q - mean_p| / sd_p.
        sd: The largest |sd_q / sd_p - 1|.
        tail: The largest mass that either has beyond the other's 1% or 99% quantile, if it was measured.
    """

    mean: Shift
    sd: Shift
    tail: Shift | None = None

    @property
    def max_size(self) -> float:
        """The larger of the shifts of the mean and the sd."""
        return max(self.mean.size, self.sd.size)

    @classmethod
    def from_sites(cls, site_shifts: Mapping[str, Iterable[Tensor]]) -> "MomentShifts":
        """Reduce elementwise shifts to their maxima.

        Args:
            site_shifts: Each site's signed shifts, in the order of the attributes. NaN counts as infinite.

        Returns:
            The largest absolute shift of each statistic.
        """
        by_site = (
            [Shift(float(shift.abs().nan_to_num(math.inf, math.inf).max()), name) for shift in shifts]
            for name, shifts in site_shifts.items()
        )
        return cls(*map(max, zip(*by_site, strict=True)))


def compute_moment_shifts(
    mean: Tensor, sd: Tensor, guide_mean: Tensor, guide_sd: Tensor, min_sd: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Compare moments elementwise. The results are finite even if the posterior's sd is estimated as zero.

    Args:
        mean: The posterior's means.
        sd: The posterior's sds.
        guide_mean: The guide's means.
        guide_sd: The guide's sds.
        min_sd: A floor on both sds. Another keeps constant entries, such as a Cholesky factor's, unshifted.

    Returns:
        The signed shifts of the means, and the ratios of the guide's sds to the posterior's.
    """
    floor = 1e-6 * mean.abs() + max(min_sd, torch.finfo(torch.float32).tiny)
    sd, guide_sd = sd.maximum(floor), guide_sd.maximum(floor)
    return (guide_mean - mean) / sd.maximum(guide_sd / 2), guide_sd / sd.maximum(guide_sd / 100)


def compare_with_chains(
    guide: Mapping[str, Tensor], chains: Mapping[str, Tensor], noise_margin: float = 0.0
) -> MomentShifts:
    """Estimate the guide's errors, less an allowance for Monte Carlo error.

    Standard errors come from the variance between chains, so they hold for chains that have not mixed.

    Args:
        guide: Independent draws of each site, of shape (draws, ...).
        chains: Independent chains that target the posterior, of shape (chains, draws, ...).
        noise_margin: The Monte Carlo error, in sds, that the caller's thresholds allow for already. With 0,
            the results are lower confidence bounds.

    Returns:
        The largest shifts over all sites.
    """
    return MomentShifts.from_sites(
        {
            name: _compare_site(
                draws.reshape(len(draws), -1).double(),
                chains[name].reshape(*chains[name].shape[:2], -1).double(),
                noise_margin,
            )
            for name, draws in guide.items()
        }
    )


def _compare_site(guide: Tensor, chains: Tensor, noise_margin: float) -> tuple[Tensor, Tensor, Tensor]:
    posterior = chains.flatten(0, 1)
    (sd, mean), (guide_sd, guide_mean) = (torch.std_mean(draws, 0) for draws in (posterior, guide))
    mean_shift, sd_ratio = compute_moment_shifts(mean, sd, guide_mean, guide_sd)
    scores = ((chains - mean) / sd).nan_to_num(0, 0, 0)
    squares, guide_squares = scores.square(), ((guide - guide_mean) / guide_sd).nan_to_num(0, 0, 0).square()
    standard_errors = max(_MIN_STANDARD_ERRORS, math.sqrt(2 * math.log(2 * guide.shape[1])))

    def compute_allowance(values: Tensor, variance: Tensor | float, margin: float) -> Tensor:
        """For the difference of two means of a quantity with `variance` that mixes like `values`."""
        inverse_ess = (values.mean(1).var(0) / values.var((0, 1))).nan_to_num(1) / len(values)
        return (standard_errors * (variance * (inverse_ess + 1 / len(guide))).sqrt() - margin).clamp(min=0)

    # Equal distributions have one kurtosis, so a small estimate from either bounds the noise of the sds.
    kurtoses = torch.stack([squares.square().mean((0, 1)), guide_squares.square().mean(0)])
    lower = kurtoses.where(kurtoses > 0, math.inf).amin(0)
    # A confidence bound does not rely on that, because short chains underestimate the kurtosis.
    kurtosis = lower.where((lower < _MAX_STABLE_KURTOSIS) & (noise_margin > 0), kurtoses.amax(0))
    log_allowance = compute_allowance(squares, (kurtosis - 1).clamp(min=0) / 4, noise_margin)
    log_allowance = log_allowance.where(lower < _MAX_INFORMATIVE_KURTOSIS, math.inf)
    mass = _compute_tail_mass(guide, posterior).maximum(_compute_tail_mass(posterior, guide))
    mass = mass.where(guide_sd > 1e-6 * guide_mean.abs(), 0)
    return (
        (mean_shift.abs() - compute_allowance(scores, 1.0, noise_margin)).clamp(min=0),
        (sd_ratio.log() - sd_ratio.log().clamp(-log_allowance, log_allowance)).expm1(),
        (mass - compute_allowance(scores, mass * (1 - mass), _TAIL_MASS_PER_SD * noise_margin)).clamp(min=0),
    )


def _compute_tail_mass(draws: Tensor, reference: Tensor) -> Tensor:
    """Return the larger fraction of `draws` below the lower, or above the upper, quantile of `reference`."""
    count = math.ceil(TAIL_PROBABILITY * len(reference))
    low, high = (reference.topk(count, dim=0, largest=largest).values[-1] for largest in (False, True))
    return (draws < low).double().mean(0).maximum((draws > high).double().mean(0))
