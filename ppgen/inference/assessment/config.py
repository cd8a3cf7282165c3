"""The thresholds and budgets of the assessment."""

from dataclasses import dataclass

from ppgen.inference.mcmc.draws import StoppingCriteria


@dataclass(frozen=True)
class AssessmentConfig:
    """Thresholds and budgets. A shift is the error of a mean in sds, or the relative error of an sd.

    Attributes:
        negligible_shift: Up to this shift, resampling does not justify its duplicate draws.
        max_shift: The largest estimated shift that is ok. It separates true shifts of 0.1 and 0.2.
        max_tail_mass: The most that may lie beyond a 1% quantile. A shift of `max_shift` gives 2.4%.
        max_resampled_shift: Resampling corrects this much. The weights may underestimate a larger shift.
        noise_margin: The Monte Carlo error of converged chains, for which `max_shift` allows.
        refuting_standard_errors: Importance weights refute a guide by a shift that exceeds its limit by this.
        max_log_weight_variance: A guide is far from the posterior if its log weights have a variance above
            this plus 1 per coordinate. Shifts of 0.2 give about 0.1 per coordinate.
        draw_count: The initial number of draws, at which the Monte Carlo error of a mean is 0.016 sd.
        min_draw_count: Drawn regardless of cost, because a reliable ESS must be attainable.
        max_draw_count: Bounds the cost of filling the resampling pool.
        max_row_count: An amortized guide is assessed on a subsample, because each row is weighted separately.
        max_computed_elements: Bounds the time of importance sampling, in tensor elements computed.
        max_stored_elements: Bounds the memory of the draws, to 160 MB in float64.
        wide_fraction: The fraction of the automatic guide's draws with one noise coordinate scaled up, to
            detect posterior mass beyond the guide's tails. It costs at most this fraction of the ESS.
        wide_scale: The scale of that coordinate, at which 5% of its draws are beyond 5 sd.
        max_wide_dims: Only the leading coordinates are scaled, so that each gets enough draws.
        exact_ess_fraction: With this ESS per draw and a negligible shift, the guide needs no resampling.
        min_pool_ess_fraction: Below this ESS per draw, `max_draw_count` draws cannot reach `min_pool_ess`.
        min_pool_ess: A smaller pool would duplicate many of the default 1,000 draws of `Fit.sample`.
        target_pool_ess: Three times `draw_count`, so that resampling that many draws seldom duplicates one.
    """

    negligible_shift: float = 0.05
    max_shift: float = 0.15
    max_tail_mass: float = 0.04
    max_resampled_shift: float = 0.45
    noise_margin: float = 0.075
    refuting_standard_errors: float = 3.5
    max_log_weight_variance: float = 4.0

    draw_count: int = 4000
    min_draw_count: int = 500
    max_draw_count: int = 40_000
    max_row_count: int = 200
    max_computed_elements: float = 2.5e8
    max_stored_elements: float = 2e7

    wide_fraction: float = 0.2
    wide_scale: float = 2.5
    max_wide_dims: int = 16

    exact_ess_fraction: float = 0.9
    min_pool_ess_fraction: float = 0.025
    min_pool_ess: int = 1000
    target_pool_ess: int = 12_000


@dataclass(frozen=True)
class HmcCheckConfig:
    """The budgets of the HMC check.

    Attributes:
        chain_counts: The minimum, below which standard errors are too noisy, and the maximum.
        short_transition_count: The length of the short run. Its first half is discarded.
        max_short_step_count: Bounds the leapfrog steps of each of its transitions.
        max_computed_elements: Bounds the time of the long run, to about half a minute.
        gradient_counts: Its least and greatest budget for each chain.
        min_ess: Chains that spend that budget still verify a guide if their bulk ESS reaches this.
        max_cheap_element_count: A model that computes more is not searched for modes, and is checked only if
            its importance weights are unreliable. A model that vmap cannot batch costs as much as twice this.
        max_searched_dim: Nor are more coordinates searched for modes.
        max_deterministic_size: A larger deterministic site is not compared, because its draws are costly.
        min_draws_per_dim: With fewer draws a full covariance is too noisy, and a low-rank one is used.
    """

    chain_counts: tuple[int, int] = (16, 64)
    short_transition_count: int = 24
    max_short_step_count: int = 8
    max_computed_elements: float = 1e10
    gradient_counts: tuple[int, int] = (600, 10_000)
    min_ess: float = 600.0
    max_cheap_element_count: int = 500_000
    max_searched_dim: int = 2000
    max_deterministic_size: int = 1000
    min_draws_per_dim: int = 30


CONFIG, HMC_CONFIG = AssessmentConfig(), HmcCheckConfig()
#: Shows an error of about 0.3, in a quarter of the time that convergence takes.
EARLY_STOPPING = StoppingCriteria(
    min_draw_count=1000,
    max_r_hat=1.15,
    min_bulk_ess=400,
    min_tail_ess=200,
    min_scale_ess=250,
    sufficient_scale_ess=250,
)
