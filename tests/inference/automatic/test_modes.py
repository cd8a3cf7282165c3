"""Multiple starts: finding the best mode, and weighting several."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import special, stats

import ppgen
from ppgen.inference.automatic.batched_lbfgs import BatchedLBFGS


def run_fit(model, seed=0, **options):
    return ppgen.fit(model, seed=seed, compile="replay", progress=False, **options)


@pytest.mark.usefixtures("float64")
def test_batched_lbfgs_minimizes_each_row():
    def rosenbrock(points):
        points = points.detach().requires_grad_()
        values = 10 * (points[:, 1] - points[:, 0] ** 2) ** 2 + (1 - points[:, 0]) ** 2
        return values.detach().where(points[:, 0] < 5, torch.nan), torch.autograd.grad(values.sum(), points)[
            0
        ]

    optimizer = BatchedLBFGS(rosenbrock, torch.tensor([[-2.0, 1], [3, -3], [0, 8], [6, 0]]), torch.ones(4))
    for _ in range(60):
        optimizer.step()
    torch.testing.assert_close(optimizer.points[:3], torch.ones(3, 2), rtol=0, atol=1e-4)
    assert optimizer.values[3] == torch.inf


@pytest.mark.parametrize("seed", range(2))
def test_unequal_modes_are_sampled_with_their_weights(seed):
    def model():
        z = pyro.sample("z", dist.Normal(1.5, 2.0))
        pyro.sample("y", dist.Normal(z * z, 0.3), obs=torch.tensor(4.0))

    grid = np.linspace(-3, 3, 6001)
    weights = special.softmax(stats.norm.logpdf(grid, 1.5, 2) + stats.norm.logpdf(4, grid**2, 0.3))
    fit = run_fit(model, seed)
    assert (fit.sample(4000)["z"] < 0).double().mean().item() == pytest.approx(
        weights[grid < 0].sum(), abs=0.025
    )
    assert fit.diagnose().ok


@pytest.mark.parametrize("seed", range(3))
def test_frequency_is_found_among_many_local_modes(seed):
    times = 10 * torch.rand(40)
    y = torch.sin(3.7 * times) + 0.3 * torch.randn(40)

    def model(y):
        frequency = pyro.sample("frequency", dist.Uniform(0.0, 10.0))
        amplitude = pyro.sample("amplitude", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(amplitude * torch.sin(frequency * times), 0.3).to_event(1), obs=y)

    draws = run_fit(model, seed, data=y, method="svi").sample(200)
    assert (draws["frequency"] - 3.7).abs().max() < 0.1


@pytest.mark.parametrize("bounds", [(0.0, 1e6), (-1.0, 1e9)])
def test_wide_uniform_prior_centred_on_a_plateau(bounds):
    times = torch.linspace(0.1, 5, 30)

    def model(y):
        rate = pyro.sample("rate", dist.Uniform(*bounds))
        noise = pyro.sample("noise", dist.HalfNormal(1.0))
        pyro.sample("y", dist.Normal(5 * (-rate * times).exp(), noise).to_event(1), obs=y)

    fit = run_fit(model, data=5 * (-0.7 * times).exp() + 0.1 * torch.randn(30))
    assert fit.sample(200)["rate"].mean().item() == pytest.approx(0.7, abs=0.05) and fit.diagnose().ok


def test_too_many_modes_is_not_ok():
    def model():
        z = pyro.sample("z", dist.Normal(torch.zeros(7), 2.0).to_event(1))
        pyro.sample("y", dist.Normal(z * z, 0.3).to_event(1), obs=torch.full((7,), 4.0))

    diagnosis = run_fit(model).diagnose()
    assert not diagnosis.ok and "modes" in diagnosis.headline
