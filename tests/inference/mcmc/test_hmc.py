"""The transition kernel: chains that start from the target must keep its distribution, under any tuning."""

import math

import pytest
import torch
from scipy import stats
from torch import distributions
from torch._subclasses import FakeTensorMode

from ppgen.engine.backends import Backend
from ppgen.inference.mcmc.adaptation import Tuning
from ppgen.inference.mcmc.hmc import HMC
from tests.inference.mcmc.targets import compute_funnel_log_density, make_metric, make_value_and_grad

pytestmark = pytest.mark.usefixtures("float64")

CHAIN_COUNT = 20_000


def run_chains(compute_log_density, positions, metric, step_size, compile=False):
    kernel = HMC(make_value_and_grad(compute_log_density), metric, len(positions), compile=compile)
    state = kernel.init(positions, metric)
    for index in range(8):
        state, info = kernel.step(
            state, metric, step_size * (0.5 + torch.rand(len(positions))), 1 + index % 4
        )
    return state, info, kernel


def assert_distribution(values, cdf):
    assert stats.kstest(values.numpy(), cdf).pvalue > 1e-3


@pytest.mark.parametrize("rank", [0, 1, 3])
def test_skewed_target_is_invariant(rank):
    shapes = torch.tensor([0.7, 2.0, 5.0])
    initial = distributions.Gamma(shapes, 1.0).sample([CHAIN_COUNT]).log()
    metric = make_metric([[0.0] * 3], [1.0], rank)
    state, info, _ = run_chains(lambda x: (shapes * x - x.exp()).sum(-1), initial, metric, 0.6)
    assert 0.3 < info.acceptance_rate.mean() < 0.85  # the Metropolis test matters, and the chains move
    for shape, values in zip(shapes.tolist(), state.position.T, strict=True):
        assert_distribution(values, stats.loggamma(shape).cdf)
    kinetic_energy = info.energy + state.log_density
    assert_distribution(2 * kinetic_energy, stats.chi2(3).cdf)


def test_funnel_is_invariant_and_diverges_in_its_neck():
    log_variance = 3 * torch.randn(CHAIN_COUNT, 1)
    initial = torch.cat([log_variance, (log_variance / 2).exp() * torch.randn(CHAIN_COUNT, 2)], dim=1)
    state, info, _ = run_chains(compute_funnel_log_density, initial, make_metric([[0.0] * 3], [1.0], 3), 0.5)
    assert_distribution(state.position[:, 0], stats.norm(0, 3).cdf)
    assert_distribution(state.position[:, 1] / (state.position[:, 0] / 2).exp(), stats.norm.cdf)
    assert info.is_divergent[state.position[:, 0] < -6].double().mean() > 0.9
    assert info.is_divergent[state.position[:, 0] > 3].double().mean() < 0.01


def test_leaving_the_support_is_rejected_without_divergence():
    def compute_log_density(x):
        return torch.where(x > 0, -x.square() / 2, -math.inf).sum(-1)

    metric = make_metric([[0.0]], [1.0], 1)
    state, info, _ = run_chains(compute_log_density, torch.randn(CHAIN_COUNT, 1).abs(), metric, 0.3)
    assert_distribution(state.position[:, 0], stats.halfnorm.cdf)
    assert info.is_outside_support.any() and not info.is_divergent.any()


@pytest.mark.parametrize("distance", [2.0, 30.0])
def test_mode_jumps_keep_the_weights_under_a_wrong_metric(distance):
    components = distributions.Normal(
        torch.tensor([[0.0, 0.0], [distance, 1.0]]), torch.tensor([[1.0], [0.3]])
    )
    weights = distributions.Categorical(torch.tensor([0.8, 0.2]))
    target = distributions.MixtureSameFamily(weights, distributions.Independent(components, 1))
    metric = make_metric([[0.3, 0.0], [distance, 1.1]], [0.8, 0.4], 2, weights=(0.4, 0.6))
    initial = target.sample([CHAIN_COUNT])
    state, _, _ = run_chains(target.log_prob, initial, metric, 0.5)
    assert_distribution(
        state.position[:, 0], lambda x: 0.8 * stats.norm.cdf(x) + 0.2 * stats.norm.cdf(x, distance, 0.3)
    )
    has_switched = (initial[:, 0] > distance / 2) != (state.position[:, 0] > distance / 2)
    assert has_switched.double().mean() > 0.25


def test_replay_matches_eager():
    metric, states = make_metric([[0.0] * 3, [3.0] * 3], [1.0, 2.0], 1, weights=(0.5, 0.5)), []
    for compile in (False, "replay"):
        torch.manual_seed(0)
        state, _, kernel = run_chains(compute_funnel_log_density, torch.randn(16, 3), metric, 0.2, compile)
        states.append(vars(state))
    assert kernel.leapfrog.executor.backend is Backend.REPLAY
    torch.testing.assert_close(*states)


@pytest.mark.parametrize("mode_count", [1, 2])
def test_transition_has_no_cpu_tensor_and_no_host_read(mode_count):
    """Fake tensors have no values, and refuse an operation across devices."""
    metric = make_metric([[0.0] * 3] * mode_count, [1.0] * mode_count, 1, weights=(1.0,) * mode_count)
    with FakeTensorMode():
        metric = type(metric)(*(torch.empty(tensor.shape, device="meta") for tensor in vars(metric).values()))
        kernel = HMC(make_value_and_grad(compute_funnel_log_density), metric, 8)
        state = kernel.init(metric.sample_positions(8), metric)
        state, info = kernel.step(state, metric, *Tuning.from_metric(metric).sample_trajectory(0, 8))
    assert {tensor.device.type for tensor in (vars(state) | vars(info)).values()} == {"meta"}
