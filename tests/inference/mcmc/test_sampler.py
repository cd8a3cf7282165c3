"""Adaptation and stopping, from metrics that are wrong."""

from dataclasses import replace

import pytest
import torch

from ppgen.inference.mcmc.adaptation import ADAPTATION, Tuning, adapt_metric
from ppgen.inference.mcmc.draws import STOPPING
from ppgen.inference.mcmc.hmc import HMC
from ppgen.inference.mcmc.sampler import Sampler
from ppgen.training.history import Outcome
from tests.inference.mcmc.targets import compute_funnel_log_density, make_metric, make_value_and_grad

pytestmark = pytest.mark.usefixtures("float64")


def run_sampler(compute_log_density, metric, **criteria):
    kernel = HMC(make_value_and_grad(compute_log_density), metric, 64, compile="replay")
    return Sampler(kernel, metric, 64, replace(STOPPING, **criteria)).run()


def make_gaussian_target():
    scale_tril = torch.tensor([[20.0, 0, 0], [0.99, 0.14, 0], [0, 0.03, 0.04]])
    return torch.distributions.MultivariateNormal(
        torch.tensor([30.0, -2, 1]), scale_tril=scale_tril, validate_args=False
    )


def test_metric_recovers_a_gaussian_covariance_from_displaced_positions():
    target, positions = make_gaussian_target(), 3 * torch.randn(100_000, 3)
    gradients = make_value_and_grad(target.log_prob)(positions)[1]
    tuning = Tuning.from_metric(make_metric([[0.0] * 3], [1.0], 3))
    for _ in range(2):
        tuning = adapt_metric(tuning, positions, gradients)
    torch.testing.assert_close(tuning.metric.columns[0], target.scale_tril, rtol=0.02, atol=0.005)


def test_mean_step_fraction_matches_the_step_sizes():
    step_sizes, _ = Tuning(make_metric([[0.0]], [1.0], 1), step_size=1.0).sample_trajectory(0, 100_000)
    assert step_sizes.mean().item() == pytest.approx(ADAPTATION.mean_step_fraction, abs=0.01)


def test_sampler_adapts_to_a_badly_scaled_target():
    target = make_gaussian_target()
    chains = run_sampler(target.log_prob, make_metric([[0.0] * 3], [1.0], 3))
    draws = chains.positions.flatten(0, 1)
    assert chains.outcome is Outcome.CONVERGED and len(draws) >= STOPPING.min_draw_count
    assert ((draws.mean(0) - target.mean) / target.stddev).abs().max() < 0.08
    assert (draws.std(0) / target.stddev - 1).abs().max() < 0.08
    assert chains.sample_stats["n_steps"].double().mean() < 6  # the unadapted metric needs hundreds
    torch.testing.assert_close(chains.sample_stats["lp"], target.log_prob(chains.positions))


def test_centred_funnel_spends_the_budget_without_converging():
    chains = run_sampler(
        compute_funnel_log_density, make_metric([[0.0] * 10], [1.0], 10), max_gradient_count=3000
    )
    assert chains.outcome is Outcome.STILL_IMPROVING
    assert chains.gradient_count <= 3000 + ADAPTATION.max_step_count


def test_chains_in_separate_modes_do_not_converge():
    def compute_log_density(x):
        return -50 * (x.abs() - 1).square().sum(-1)

    chains = run_sampler(compute_log_density, make_metric([[0.0]], [1.0], 1), max_gradient_count=2000)
    assert chains.outcome is Outcome.STILL_IMPROVING and chains.convergence.r_hat > 1.2


def test_divergences_prevent_convergence():
    def compute_log_density(x):
        return -0.5 * x.square().sum(-1) - 1e12 * (x[:, 0] - 1.5).clamp(min=0).square()

    criteria = {"min_draw_count": 1024, "min_bulk_ess": 100, "min_tail_ess": 100, "min_scale_ess": 100}
    chains = run_sampler(compute_log_density, make_metric([[0.0] * 2], [1.0], 2), **criteria)
    assert chains.convergence.r_hat.max() < STOPPING.max_r_hat
    assert chains.divergence_rate > 0.02 and chains.outcome is Outcome.STILL_IMPROVING


def test_long_run_is_thinned():
    metric = make_metric([[0.0]], [1.0], 1)
    chains = run_sampler(
        lambda x: -0.5 * x.square().sum(-1),
        metric,
        min_draw_count=1024,
        min_bulk_ess=1e6,
        max_gradient_count=1000,
    )
    assert chains.thinning >= 4 and 2048 <= chains.positions.numel() <= 4096
    assert chains.positions.std().item() == pytest.approx(1, abs=0.05)
