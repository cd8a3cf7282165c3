"""NumPyro ports of the benchmarks' programs. Each has the name of its Pyro original."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro import sample
from numpyro.distributions import constraints


def make_flat_prior(support, *shape):
    """Return an improper uniform distribution on `support`, with event shape `shape`."""
    return dist.ImproperUniform(support, (), shape)


def flat_regression(X, y):
    beta = sample("beta", make_flat_prior(constraints.real, X.shape[1]))
    sample("y", dist.Normal(X @ beta, sample("sigma", make_flat_prior(constraints.positive))), obs=y)


def cauchy_scale_regression(X, y):
    beta = sample("beta", make_flat_prior(constraints.real, X.shape[1]))
    sample("y", dist.Normal(X @ beta, sample("sigma", dist.HalfCauchy(2.5))), obs=y)


def normal_prior_regression(X, y):
    beta = sample("beta", dist.Normal(0, 10).expand([X.shape[1]]))
    sample("y", dist.Normal(X @ beta, sample("sigma", dist.HalfNormal(10))), obs=y)


def eight_schools(y, sigma):
    mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
    theta = numpyro.deterministic("theta", mu + tau * sample("offset", dist.Normal().expand([len(y)])))
    sample("y", dist.Normal(theta, sigma), obs=y)


def radon(county, floor, y):
    mu, tau = sample("mu", dist.Normal(0, 10)), sample("tau", dist.HalfNormal(1))
    beta, sigma = sample("beta", dist.Normal(0, 10)), sample("sigma", dist.HalfNormal(1))
    with numpyro.plate("county", 85):
        alpha = sample("alpha", dist.Normal(mu, tau))
    with numpyro.plate("rows", len(y)):
        sample("y", dist.Normal(alpha[county] + beta * floor, sigma), obs=y)


def autoregression(lags, y):
    alpha, beta = (
        sample("alpha", dist.Normal(0, 10)),
        sample("beta", dist.Normal(0, 10).expand([lags.shape[1]])),
    )
    sample("y", dist.Normal(alpha + lags @ beta, sample("sigma", dist.HalfCauchy(2.5))), obs=y)


def gaussian_process(x, y):
    rho, alpha = sample("rho", dist.Gamma(25, 4)), sample("alpha", dist.HalfNormal(2))
    noise = sample("sigma", dist.HalfNormal(1)) * jnp.eye(len(x))
    covariance = alpha**2 * jnp.exp(-0.5 * ((x[:, None] - x) / rho) ** 2) + noise
    sample("y", dist.MultivariateNormal(jnp.zeros(len(x)), covariance), obs=y)


def ordered_mixture(y):
    low, gap = sample("low", dist.Normal(0, 2)), sample("gap", make_flat_prior(constraints.positive))
    numpyro.factor("high_prior", dist.Normal(0, 2).log_prob(low + gap))
    mu = numpyro.deterministic("mu", jnp.stack([low, low + gap]))
    sigma, theta = sample("sigma", dist.HalfNormal(2).expand([2])), sample("theta", dist.Beta(5, 5))
    weights = dist.Categorical(jnp.stack([theta, 1 - theta]))
    sample("y", dist.MixtureSameFamily(weights, dist.Normal(mu, sigma)), obs=y)


def diamonds(X, y):
    b = sample("b", dist.Normal().expand([X.shape[1]]))
    intercept, sigma = (
        sample("Intercept", dist.StudentT(3, 8, 10)),
        sample("sigma", make_flat_prior(constraints.positive)),
    )
    numpyro.factor("sigma_prior", dist.StudentT(3, 0, 10).log_prob(sigma))
    sample("y", dist.Normal(intercept + X @ b, sigma), obs=y)


def vae(features, hidden, latent):
    """Return the model and guide of models/vae.py."""

    def apply_linear(name, x, width):
        weight = numpyro.param(name, lambda key: jax.random.normal(key, (x.shape[-1], width)) * 0.02)
        return x @ weight + numpyro.param(f"{name} bias", jnp.zeros(width))

    def apply_mlp(name, x, width):
        return apply_linear(f"{name} 2", jax.nn.softplus(apply_linear(f"{name} 1", x, hidden)), width)

    def model(x):
        with numpyro.plate("rows", len(x)):
            z = sample("z", dist.Normal(jnp.zeros(latent)).to_event(1))
            sample("x", dist.Bernoulli(logits=apply_mlp("decoder", z, features)).to_event(1), obs=x)

    def guide(x):
        loc, log_scale = jnp.split(apply_mlp("encoder", x, 2 * latent), 2, axis=-1)
        with numpyro.plate("rows", len(x)):
            sample("z", dist.Normal(loc, jnp.exp(log_scale)).to_event(1))

    return model, guide
