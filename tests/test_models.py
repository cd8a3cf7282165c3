"""Each pair in models/ trains by graph replay and recovers its data-generating parameters."""

import pytest
import torch

import ppgen
from models import (
    conditional,
    eight_schools,
    flow_regression,
    gaussian_mixture,
    hierarchical_regression,
    logistic_regression,
    vae,
)
from ppgen.engine.backends import Backend
from tests.training.normal_mean import quick_fit


def fit_and_sample(pair, **options):
    fit = quick_fit(pair.model, pair.guide, steps=800, **options)
    assert fit.history.backend is Backend.REPLAY, fit.history.reason
    return fit.sample(1000, seed=0)


def test_eight_schools():
    mu = fit_and_sample(eight_schools, data=eight_schools.DATA)["mu"]
    # Given tau, y ~ N(mu, sigma^2 + tau^2): integrate over a grid of both.
    grid, tau = torch.linspace(-20, 30, 200)[:, None], torch.linspace(0.05, 40, 400)
    y, sigma = eight_schools.DATA["y"], eight_schools.DATA["sigma"]
    likelihood = torch.distributions.Normal(grid[..., None], sigma.hypot(tau[:, None])).log_prob(y).sum(-1)
    weights = (likelihood - grid**2 / 50 - (tau**2 / 25).log1p()).logsumexp(1).softmax(0)
    mean = weights @ grid[:, 0]
    assert mu.mean() == pytest.approx(mean.item(), abs=0.6)
    assert mu.std() == pytest.approx((weights @ (grid[:, 0] - mean) ** 2).sqrt().item(), rel=0.15)


@pytest.mark.parametrize("batch_size", [None, 100])
def test_hierarchical_regression(batch_size):
    a, group, x = torch.randn(6), torch.randint(6, (600,)), torch.randn(600)
    data = {"group": group, "x": x, "y": a[group] - 0.7 * x + 0.3 * torch.randn(600), "groups": 6}
    draws = fit_and_sample(hierarchical_regression, data=data, batch_size=batch_size)
    torch.testing.assert_close(draws["a"].mean(0), a, atol=0.12, rtol=0)
    assert draws["b"].mean() == pytest.approx(-0.7, abs=0.05)
    assert draws["sigma_y"].mean() == pytest.approx(0.3, abs=0.04)


def test_logistic_regression():
    X, w = torch.randn(2000, 2), torch.tensor([1.5, -1.0])
    draws = fit_and_sample(logistic_regression, data=(X, (X @ w + 0.5).sigmoid().bernoulli()))
    torch.testing.assert_close(draws["w"].mean(0), w, atol=0.2, rtol=0)
    assert draws["b"].mean() == pytest.approx(0.5, abs=0.15)


@pytest.mark.parametrize("batch_size", [None, 50])
def test_gaussian_mixture(batch_size):
    x = torch.cat([torch.randn(100) - 4, torch.randn(300) + 2])
    draws = fit_and_sample(gaussian_mixture, data=x, batch_size=batch_size)
    assert draws["locs"].mean(0).tolist() == pytest.approx([-4, 2], abs=0.3)
    assert draws["weights"].mean(0).tolist() == pytest.approx([0.25, 0.75], abs=0.05)


def test_vae():
    """For four 16-bit patterns the optimal loss is log 4 per row; independent bits give about 8."""
    x, pair = (torch.rand(4, 16) < 0.5).repeat(50, 1), vae.VAE(16, 32, 2)
    fit = quick_fit(pair.model, pair.guide, data=x, batch_size=50, steps=800)
    assert fit.history.backend is Backend.REPLAY, fit.history.reason
    assert 1.38 < fit.losses[-100:].mean() / len(x) < 3.5


@pytest.mark.parametrize("is_labelled", [True, False])
def test_conditional(is_labelled):
    x, y = (torch.rand(4, 16) < 0.5).float().repeat(50, 1), torch.arange(200) % 4
    pair = conditional.Conditional(16, 32, 2, 4)
    data = (x, y) if is_labelled else x
    fit = quick_fit(pair.model, pair.guide, data=data, batch_size=50, steps=500)
    assert fit.history.backend is Backend.REPLAY, fit.history.reason
    assert 1.37 < fit.losses[-100:].mean() / len(x) < 3
    assert str(ppgen.graph(pair.model, data=data)) == conditional.__doc__.splitlines()[0]


def test_flow_regression():
    """Errors with two narrow modes determine the slope far more precisely than unit Gaussian errors."""
    x, pair = torch.randn(400), flow_regression.FlowRegression()
    y = 0.5 * x + torch.randn(400).sign() + 0.1 * torch.randn(400)
    slope = quick_fit(pair.model, pair.guide, data=(x, y), steps=600, lr=0.03).sample(1000)["slope"]
    assert slope.mean() == pytest.approx(0.5, abs=0.02) and slope.std() < 0.02
