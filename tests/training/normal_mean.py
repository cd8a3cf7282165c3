"""A conjugate model, mu ~ N(0, prior_sd) and y ~ N(mu, 1), with its exact answers."""

import math

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints

import ppgen


def model(y, prior_sd=10.0):
    mu = pyro.sample("mu", dist.Normal(0.0, prior_sd))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y)


def guide(y, prior_sd=10.0):
    loc = pyro.param("loc", torch.tensor(0.0))
    pyro.sample("mu", dist.Normal(loc, pyro.param("scale", torch.tensor(1.0), constraints.positive)))


def posterior(y, prior_sd=10.0):
    precision = len(y) + prior_sd**-2
    return y.double().sum().item() / precision, precision**-0.5


def log_evidence(y, prior_sd=10.0):
    mean, sd = posterior(y, prior_sd)
    squares = y.double().square().sum().item() - (mean / sd) ** 2
    return -len(y) * math.log(2 * math.pi) / 2 + math.log(sd / prior_sd) - squares / 2


def assert_posterior(fit, y, prior_sd=10.0, tolerance=0.15):
    mean, sd = posterior(y, prior_sd)
    assert abs(fit.params["loc"] - mean) < tolerance * sd
    assert abs(fit.params["scale"] / sd - 1) < tolerance


def quick_fit(model=model, guide=guide, **options):
    """`ppgen.fit` on graph replay, which takes the same steps as Inductor without compiling."""
    return ppgen.fit(model, guide, **{"compile": "replay", "seed": 0, "progress": False} | options)
