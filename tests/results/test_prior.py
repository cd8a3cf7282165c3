import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from torch.distributions import constraints

import ppgen
from ppgen.program.checks import InvalidInputError


def regression(X, y=None):
    offset = pyro.param("offset", torch.tensor(5.0))
    b = pyro.sample("b", dist.Normal(torch.zeros(2), 2.0).to_event(1))
    with pyro.plate("rows", len(X), subsample_size=2) as rows:
        mean = pyro.deterministic("mean", offset + X[rows] @ b)
        pyro.sample("y", dist.Normal(mean, 1.0), obs=None if y is None else y[rows])


@pytest.mark.parametrize("observations", [{}, {"y": np.full(3, 99.0)}])
def test_every_site_is_sampled_for_all_rows(never_loops, observations):
    X = np.array([[0, 0], [1, 0], [3, 4]])
    draws = ppgen.prior_predictive(regression, data={"X": X} | observations, draws=4000)
    assert {name: value.shape[1:] for name, value in draws.items()} == {"b": (2,), "mean": (3,), "y": (3,)}
    np.testing.assert_allclose(draws["y"].std(0), np.sqrt([1, 5, 101]), rtol=0.05)
    assert draws["y"][:, 0].mean() == pytest.approx(5, abs=0.06)
    assert not pyro.get_param_store().keys()


def test_unplated_observations_are_sampled_independently():
    draws = ppgen.prior_predictive(
        lambda y: pyro.sample("y", dist.Normal(0.0, 1.0), obs=y), data=np.zeros(500), draws=2
    )
    np.testing.assert_allclose(draws["y"].std(1), [1, 1], atol=0.1)


def test_seeded_draws_repeat_and_preserve_global_rng():
    state = torch.get_rng_state()
    first, repeated, other = (
        ppgen.prior_predictive(regression, data=np.eye(2), seed=s)["y"] for s in (1, 1, 2)
    )
    assert torch.equal(first, repeated) and not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    "statement",
    [
        lambda: pyro.sample("improper", dist.Normal(0.0, 1.0).mask(False)),
        lambda: pyro.sample("improper", dist.ImproperUniform(constraints.positive, (), ())),
        lambda: pyro.factor("improper", -(pyro.sample("z", dist.Normal(0.0, 1.0)) ** 2)),
    ],
)
def test_improper_prior_or_factor_raises(statement):
    with pytest.raises(InvalidInputError, match="'improper' is a flat prior or a factor"):
        ppgen.prior_predictive(statement)


DISTRIBUTIONS = [
    dist.Beta(2.0, 5.0),
    dist.Dirichlet(torch.tensor([1.0, 2.0, 3.0])),
    dist.Gamma(3.0, 2.0),
    dist.InverseGamma(12.0, 2.0),
    dist.Exponential(2.0),
    dist.HalfNormal(2.0),
    dist.LogNormal(0.0, 0.3),
    dist.Laplace(1.0, 2.0),
    dist.Uniform(1.0, 3.0),
    dist.StudentT(12.0, 1.0, 2.0),
    dist.Weibull(2.0, 3.0),
    dist.MultivariateNormal(torch.ones(2), torch.eye(2) + 1),
    dist.Bernoulli(0.3),
    dist.Binomial(10, 0.3),
    dist.Poisson(3.0),
    dist.NegativeBinomial(5.0, 0.4),
    dist.GammaPoisson(5.0, 2.0),
    dist.BetaBinomial(2.0, 3.0, 10),
    dist.Geometric(0.4),
    dist.Multinomial(6, torch.tensor([0.2, 0.8])),
    dist.ZeroInflatedPoisson(torch.tensor(3.0), gate=torch.tensor(0.3)),
]


@pytest.mark.parametrize("distribution", DISTRIBUTIONS, ids=lambda distribution: type(distribution).__name__)
def test_draws_match_distribution_moments(request, distribution):
    if not isinstance(
        distribution, dist.Multinomial
    ):  # vmap does not support it, so it tests the fallback loop
        request.getfixturevalue("never_loops")

    def model():
        with pyro.plate("rows", 20):
            pyro.sample("z", distribution)

    draws = ppgen.prior_predictive(model, draws=500)["z"]
    assert ((draws.mean((0, 1)) - distribution.mean).abs() < 0.05 * distribution.stddev).all()
    torch.testing.assert_close(draws.var(0).mean(0), distribution.variance, rtol=0.12, atol=0)


def test_numpy_noise_varies_between_draws():
    generator = np.random.default_rng(0)
    draws = ppgen.prior_predictive(lambda: pyro.sample("z", dist.Normal(generator.normal(), 0.01)), draws=300)
    assert draws["z"].std() == pytest.approx(1, abs=0.15)


def test_variable_shape_site_raises():
    def model():
        count = pyro.sample("count", dist.Poisson(3.0))
        pyro.sample("items", dist.Normal(torch.zeros(int(count)), 1.0).to_event(1))

    with pytest.raises(ValueError, match="'items' is missing from some draws or changes shape"):
        ppgen.prior_predictive(model, draws=20)
