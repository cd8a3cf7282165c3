"""Thresholds of the automatic guide. "Global" coordinates are the leading ones, on which the rest depend."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AutomaticGuideConfig:
    """Limits that select the guide's family and its computational budget."""

    #: A model with more parameters contains a network, which is best trained jointly with its guide.
    max_model_parameter_count: int = 256
    #: Above this dimension, a full covariance is fitted only if the local coordinates interact.
    max_cheap_full_rank_dim: int = 128
    #: A full covariance costs two model evaluations per coordinate and step, so both the dimension and
    #: dimension * elements per evaluation are limited.
    max_full_rank_dim: int = 1024
    max_full_rank_element_count: float = 1e9
    #: Covers the global sites of most hierarchies; a model this small always gets a full covariance.
    max_low_rank: int = 24
    #: The draws that a rank-r covariance needs, r antithetic pairs, plus these to estimate the diagonal.
    extra_pair_count: int = 8
    #: Below this many elements per evaluation, Python overhead dominates and extra draws are free.
    free_element_count: int = 30_000
    #: (min, max) antithetic pairs per step, and draws for the ESS. Large models get the minimum.
    gaussian_pair_counts: tuple[int, int] = (16, 32)
    flow_pair_counts: tuple[int, int] = (8, 32)
    ess_draw_counts: tuple[int, int] = (128, 1000)
    #: A warm start needs only a rough posterior, so it uses a random subset of the rows.
    max_warm_start_rows: int = 20_000
    #: Above this importance ESS, as a fraction of the draws, resampling corrects the Gaussian.
    min_ess_fraction: float = 0.7
    #: Below this fraction the weights may miss a part of the posterior, so HMC runs.
    min_trusted_ess_fraction: float = 0.35


@dataclass(frozen=True)
class SearchConfig:
    """Limits of the natural-gradient search."""

    #: An ELBO gain, in nats, that moves no mean by a tenth of a standard deviation.
    elbo_tolerance: float = 0.002
    #: Limits the growth of a standard deviation to a factor of 10 per step.
    min_curvature: float = 0.01
    #: Bounds of the line search, as multiples of the Newton step.
    min_step_size: float = 1e-12
    max_step_size: float = 64.0
    #: Newton steps converge in tens of iterations; L-BFGS on the model's parameters gets as many again.
    max_steps: int = 300
    #: Newton steps per L-BFGS evaluation, each of which starts near the optimum.
    max_inner_steps: int = 50
    #: Initial points compared; one vectorized evaluation scores them all.
    candidate_count: int = 32
    #: The initial sds compared. From a narrow start a hierarchy first collapses, and takes long to recover.
    initial_scales: tuple[float, ...] = (0.7, 1e-2, 1e-5)
    #: Steps of the low-rank fit that initializes a large full covariance, at a small fraction of its cost.
    max_preliminary_steps: int = 40
    #: Each step factorizes a full covariance, so steps * dim^3 is limited, down to a minimum of steps.
    max_factorization_cost: float = 1e10
    min_full_rank_steps: int = 10


@dataclass(frozen=True)
class ModeConfig:
    """Limits of the search for other modes."""

    #: (min, max) starts per round. At two draws each, they reuse the kernel of the Newton steps.
    start_counts: tuple[int, int] = (16, 32)
    max_round_count: int = 5
    #: This many distinct optima in a round indicate small basins, so later rounds have more starts and fits.
    min_rugged_optimum_count: int = 6
    rugged_start_factor: int = 4
    #: HMC's cost grows with the number of modes. This covers four exchangeable mixture components.
    max_mode_count: int = 24
    #: Fits per round that may end in a known or negligible mode.
    max_failure_count: int = 2
    #: A mode whose ELBO is this far below the best holds under 0.1% of the mass.
    max_elbo_deficit: float = 7.0
    #: The slack, in nats, for the ELBO of an isotropic Gaussian at a converged start.
    shape_deficit_per_coordinate: float = 2.0
    #: A second fit of a known mode replaces the first if it gains this much.
    min_elbo_gain: float = 0.5
    #: Gaussians whose means are within this many sds of each other describe one mode.
    min_mode_distance: float = 2.0
    #: So do those between which the ELBO dips by less than this, in nats. HMC crosses such a barrier.
    min_barrier: float = 1.5
    #: The initial sd of a start, relative to the known mode's.
    initial_scale: float = 0.1
    #: A start has converged once its next step predicts a smaller gain, in nats.
    tolerance: float = 0.003
    #: A round ends when this fraction of the starts has converged or entered a known mode, or at the limit.
    min_finished_fraction: float = 0.85
    max_iteration_count: int = 80


@dataclass(frozen=True)
class LayoutConfig:
    """Thresholds of non-centring. A ratio is an element's posterior variance over its prior variance."""

    #: The prior influences a site that has an element above this ratio.
    min_influenced_ratio: float = 0.1
    #: The prior dominates a site whose median ratio exceeds this.
    min_dominated_ratio: float = 0.25
    #: An element above this ratio is non-centred in full, as its likelihood's precision is lost in the noise.
    max_partial_ratio: float = 0.5
    #: A centred Gaussian underestimates the ratio in a funnel by up to this factor.
    max_centred_bias: float = 4.0
    #: A non-centred layout may lose this many nats, as the ELBO is blind to the neck of a funnel.
    max_elbo_loss: float = 1.5
    #: Antithetic pairs that estimate the ratios to 12%.
    pair_count: int = 128
    #: A fit in another layout starts with its sds scaled by this, as it does not know the correlations.
    initial_scale: float = 0.2


@dataclass(frozen=True)
class FlowConfig:
    """Size and training of the flow. It starts as the fitted Gaussian, so a small, short fit suffices."""

    #: Autoregressive sampling or inversion costs one network pass per global coordinate.
    max_global_dim: int = 8
    #: Above this dimension, a network and a spline per coordinate cost more than the model.
    max_spline_dim: int = 256
    hidden_sizes: tuple[int, ...] = (16,)
    spline_bins: int = 6
    #: The inputs are standard normal, so this interval holds practically all of them.
    spline_bound: float = 6.0
    default_steps: int = 200
    #: In whitened coordinates every parameter has unit scale.
    default_lr: float = 0.01


GUIDE_CONFIG, SEARCH_CONFIG, FLOW_CONFIG = AutomaticGuideConfig(), SearchConfig(), FlowConfig()
MODE_CONFIG, LAYOUT_CONFIG = ModeConfig(), LayoutConfig()


def select_draw_count(element_count: int, bounds: tuple[int, int]) -> int:
    """Scale a number of draws inversely with the cost of the model.

    Args:
        element_count: The number of tensor elements that one evaluation computes.
        bounds: The minimum and the maximum.

    Returns:
        The maximum for a small model, and fewer draws, down to the minimum, for a larger one.
    """
    minimum, maximum = bounds
    return max(minimum, min(maximum, maximum * GUIDE_CONFIG.free_element_count // element_count))
