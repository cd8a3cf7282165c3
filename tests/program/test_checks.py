"""Invalid input raises before training, and the error names the site or argument and the remedy."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import TraceMeanField_ELBO
from pyro.infer.autoguide import AutoNormal

from ppgen.training.trainer import Trainer
from tests.training.normal_mean import guide, model, quick_fit

Y = torch.arange(5.0)


@pytest.fixture(autouse=True)
def forbid_training(monkeypatch):
    monkeypatch.setattr(Trainer, "run", lambda trainer: pytest.fail("training began"))


def make_model(likelihood):
    def model(y):
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", likelihood(mu), obs=y)

    return model


@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize(
    ("likelihood", "y", "message"),
    [
        (lambda mu: dist.Normal(mu.expand(1), 1.0).to_event(1), Y, r"shape \(5,\).*shape \(5, 1\).*squeeze"),
        (lambda mu: dist.Normal(mu, 1.0), Y[:, None], r"shape \(5, 1\).*shape \(5,\)"),
        (lambda mu: dist.Normal(mu, 1.0), [0, 1, np.nan, 3, np.nan], r"NaN in rows 2, 4.*\.mask\("),
        (lambda mu: dist.Normal(mu, 1.0), [0, 1, np.inf], r"inf.* row 2"),
        (lambda mu: dist.Poisson(mu.exp()), [1, 2.5, 3], r"support of Poisson in row 1: .*got 2\.5"),
        (lambda mu: dist.Bernoulli(logits=mu), [1, 2, 0], "support of Bernoulli in row 1"),
        (lambda mu: dist.LogNormal(mu, 1.0), [1, 2, -1.5], "support of LogNormal in row 2"),
        (
            lambda mu: dist.Categorical(logits=mu * torch.ones(3)),
            [1, 2, 3],
            "support of Categorical in row 2",
        ),
    ],
)
def test_invalid_observations_are_rejected(likelihood, y, message, batch_size):
    with pytest.raises(ValueError, match=f"Site 'y'.*{message}"):
        quick_fit(make_model(likelihood), guide, data=y, batch_size=batch_size)


def regression(x, y):
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mu * x, 1.0), obs=y)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"x": [0, np.nan, 1], "y": Y[:3]}, "'x' holds NaN or inf in row 1"),
        ({"x": [0, np.inf, 1], "y": Y[:3]}, "'x' holds NaN or inf in row 1"),
        ({"x": Y[:4], "y": Y}, r"site y.*5 vs 4"),
        ({"x": Y[:, None], "y": Y}, r"Site 'y' observes shape \(5,\).*\(5, 5\)"),
        ({"x": Y[:0], "y": Y[:0]}, "'x' is empty"),
        ({"x": [], "y": []}, "'x' is empty"),
        ({"x": Y}, "missing a required argument: 'y'"),
        ({"x": Y, "y": Y, "z": Y}, "unexpected keyword argument 'z'"),
        (None, r"Expected \(x, y\); got \(\)"),
    ],
)
def test_invalid_arguments_are_rejected(data, message):
    with pytest.raises((ValueError, TypeError), match=message):
        quick_fit(regression, lambda x, y: guide(y), data=data)


def make_guide(name, distribution, **options):
    return lambda y: (pyro.param("p", torch.zeros(())), pyro.sample(name, distribution, **options))


@pytest.mark.parametrize(
    ("invalid_guide", "message"),
    [
        (lambda y: None, "model samples 'mu' and the guide does not"),
        (make_guide("mean", dist.Normal(0.0, 1.0)), r"'mean', which is not among the model's latents \(mu\)"),
        (make_guide("y", dist.Normal(0.0, 1.0)), "'y', which the model observes"),
        (make_guide("mu", dist.Normal(0.0, 1.0), obs=Y[0]), "guide observes 'mu'"),
        (make_guide("mu", dist.Normal(torch.zeros(2), 1.0)), r"'mu' has batch shape \(\).*\(2,\)"),
        (make_guide("mu", dist.Normal(0.0, 1.0)), "nothing to fit"),
        (lambda: None, "does not match the guide"),
        (Y, "pass it as data="),
    ],
)
def test_mismatched_guide_is_rejected(invalid_guide, message):
    with pytest.raises((ValueError, TypeError), match=message):
        quick_fit(model, invalid_guide, data=Y)


def test_guide_outside_model_support_is_rejected():
    def positive_model(y):
        pyro.sample("y", dist.Normal(0.0, pyro.sample("mu", dist.HalfNormal(1.0))), obs=y[0])

    with pytest.raises(ValueError, match=r"draws 'mu' from all real numbers.*LogNormal"):
        quick_fit(positive_model, guide, data=Y)


def test_enumeration_requires_enumerating_elbo():
    def enumerated_model(y):
        model(y)
        pyro.sample("k", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})

    with pytest.raises(ValueError, match=r"Site 'k'.*TraceEnum_ELBO"):
        quick_fit(enumerated_model, AutoNormal, data=Y, loss=TraceMeanField_ELBO())


def test_invalid_validation_data_is_rejected():
    with pytest.raises(ValueError, match="validation data: Site 'y' observes NaN in row 1"):
        quick_fit(data=Y, validation=[0, np.nan])
