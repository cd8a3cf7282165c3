"""Masked NaN observations affect neither the loss nor the gradient."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoNormal

from ppgen.engine.backends import Backend
from tests.training.normal_mean import quick_fit

LIKELIHOODS = {
    "Normal": lambda mu: dist.Normal(mu, 1.0),
    "LogNormal": lambda mu: dist.LogNormal(mu, 1.0),
    "Poisson": lambda mu: dist.Poisson(mu.exp()),
    "Categorical": lambda mu: dist.Categorical(logits=mu * torch.arange(3)),
    "Dirichlet": lambda mu: dist.Dirichlet(mu.exp() * torch.ones(3)),
    "OneHot": lambda mu: dist.OneHotCategorical(logits=mu * torch.arange(3)),
}


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("use_handler", [True, False], ids=["poutine.mask", ".mask"])
@pytest.mark.parametrize("likelihood", LIKELIHOODS.values(), ids=LIKELIHOODS.keys())
def test_masked_nan_matches_dropped_rows(likelihood, use_handler):
    def model(y):
        distribution = likelihood(pyro.sample("mu", dist.Normal(0.0, 1.0)))
        is_present = ~y.reshape(len(y), -1).isnan().any(1)
        with pyro.plate("rows", len(y)), poutine.mask(mask=is_present if use_handler else True):
            pyro.sample("y", distribution if use_handler else distribution.mask(is_present), obs=y)

    y = likelihood(torch.tensor(0.5)).sample((8,)).double()
    y[:3] = torch.nan
    masked, dropped = (quick_fit(model, AutoNormal, data=data, steps=10) for data in (y, y[3:]))
    assert masked.history.backend is Backend.REPLAY
    torch.testing.assert_close(masked.losses, dropped.losses)
    torch.testing.assert_close(masked.params, dropped.params)


def test_masked_nan_in_batches():
    def model(y):
        mean = pyro.param("mean", torch.tensor(0.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(mean, 1.0).mask(~y.isnan()), obs=y)

    fit = quick_fit(model, lambda y: None, data=[2.0, torch.nan] * 20, batch_size=4, steps=400)
    assert fit.losses.isfinite().all()
    assert fit.params["mean"] == pytest.approx(2, abs=0.01)
