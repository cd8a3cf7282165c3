"""The checks before training accept valid models whose priors give extreme draws."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.distributions import constraints

from tests.training.normal_mean import quick_fit


def guide(y):
    pyro.sample("z", dist.LogNormal(pyro.param("loc", torch.tensor(1.0)), 0.01))


@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize(
    ("prior", "likelihood"),
    [
        (dist.Normal(0.0, 1e4), lambda z: dist.Normal(0.0, (-z.abs()).exp())),
        (dist.Normal(1e3, 1.0), lambda z: dist.Normal(0.0, z)),
        (dist.LogNormal(0.0, 1e3), lambda z: dist.Beta(z, 1 / z)),
        (dist.ImproperUniform(constraints.positive, (), ()), lambda z: dist.Normal(0.0, z)),
        (dist.Exponential(100.0), lambda z: dist.Uniform(0.0, z)),
    ],
    ids=["vague", "large mean", "vague and positive", "improper", "latent bound"],
)
def test_extreme_prior_passes_checks(prior, likelihood, batch_size):
    def model(y):
        z = pyro.sample("z", prior)
        with pyro.plate("rows", len(y)):
            pyro.sample("y", likelihood(z), obs=y)

    fit = quick_fit(model, guide, data=[0.5, 0.7, 0.9, 0.2], steps=4, batch_size=batch_size)
    assert fit.losses.isfinite().all()
