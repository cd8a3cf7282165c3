"""Programs whose posterior moments follow from closed forms or quadrature, computed without Pyro."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy import special, stats

from models.eight_schools import DATA as SCHOOLS


@dataclass
class KnownPosterior:
    """A model, its data and its exact posterior moments."""

    model: Callable
    data: dict
    #: site -> (mean, sd)
    moments: dict

    def compute_errors(self, draws):
        """Return the largest error of a mean, in sds, and the largest relative error of an sd."""
        errors = []
        for site, (mean, sd) in self.moments.items():
            values = draws[site].double().numpy()
            errors.append([np.max(abs(values.mean(0) - mean) / sd), np.max(abs(values.std(0) / sd - 1))])
        return tuple(np.nan_to_num(errors, nan=np.inf).max(0))


def compute_grid_moments(log_density, means, variances=0.0):
    """Return the mean and sd of a quantity from its conditional moments at each grid point."""
    weights = special.softmax(log_density).ravel()
    means = np.reshape(means, (len(weights), *np.shape(means)[log_density.ndim :]))
    mean = weights @ means
    return mean, np.sqrt(weights @ ((means - mean) ** 2 + variances))


def compute_gaussian_moments(precision, information):
    """Return the mean and marginal sds of a Gaussian in information form."""
    covariance = np.linalg.inv(precision)
    return covariance @ information, np.sqrt(np.diag(covariance))


def centred_eight_schools():
    def model(y, sigma):
        mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
        tau = pyro.sample("tau", dist.HalfCauchy(5.0))
        with pyro.plate("school", len(y)):
            theta = pyro.sample("theta", dist.Normal(mu, tau))
            pyro.sample("y", dist.Normal(theta, sigma), obs=y)

    y, sigma = (np.asarray(SCHOOLS[name], dtype=float) for name in ("y", "sigma"))
    mu, tau = (
        grid.reshape(-1, 1) for grid in np.meshgrid(np.linspace(-20, 30, 101), np.arange(0.05, 80, 0.1))
    )
    log_density = stats.norm.logpdf(y, mu, np.hypot(tau, sigma)).sum(1)
    log_density += (stats.norm.logpdf(mu, 0, 5) + stats.halfcauchy.logpdf(tau, 0, 5))[:, 0]
    shrinkage = tau**2 / (tau**2 + sigma**2)
    moments = {
        "mu": compute_grid_moments(log_density, mu[:, 0]),
        "tau": compute_grid_moments(log_density, tau[:, 0]),
        "theta": compute_grid_moments(
            log_density, shrinkage * y + (1 - shrinkage) * mu, shrinkage * sigma**2
        ),
    }
    return KnownPosterior(model, {"y": y, "sigma": sigma}, moments)


def funnel():
    """Neal's funnel. The sample sd of x is dominated by rare draws, so v and tanh(x) are checked instead."""

    def model():
        v = pyro.sample("v", dist.Normal(0.0, 3.0))
        with pyro.plate("coordinates", 9):
            x = pyro.sample("x", dist.Normal(0.0, (v / 2).exp()))
        pyro.deterministic("tanh_x", x.tanh())

    v, noise = np.meshgrid(np.linspace(-18, 18, 400), np.linspace(-6, 6, 400))
    log_density = stats.norm.logpdf(v, 0, 3) + stats.norm.logpdf(noise)
    return KnownPosterior(
        model, {}, {"v": (0, 3), "tanh_x": compute_grid_moments(log_density, np.tanh(np.exp(v / 2) * noise))}
    )


def correlated_regression(correlation=0.95, column_count=4, row_count=200):
    def model(X, y):
        beta = pyro.sample("beta", dist.Normal(torch.zeros(X.shape[1]), 10.0).to_event(1))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(X @ beta, 1.0), obs=y)

    rng = np.random.default_rng(0)
    common_factor = correlation**0.5 * rng.normal(size=(row_count, 1))
    X = common_factor + (1 - correlation) ** 0.5 * rng.normal(size=(row_count, column_count))
    y = X @ rng.normal(size=column_count) + rng.normal(size=row_count)
    return KnownPosterior(
        model,
        {"X": X, "y": y},
        {"beta": compute_gaussian_moments(X.T @ X + np.eye(column_count) / 100, X.T @ y)},
    )


def raw_scale_regression():
    """Unscaled predictors and flat priors, under which the coefficients follow a Student t."""

    def model(X, y):
        beta = pyro.sample("beta", dist.Normal(torch.zeros(3), 1.0).to_event(1).mask(False))
        sigma = pyro.sample("sigma", dist.HalfNormal(1.0).mask(False))
        pyro.factor("jeffreys", -sigma.log())
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(X @ beta, sigma), obs=y)

    rng, row_count = np.random.default_rng(1), 40
    X = np.stack(
        [np.ones(row_count), rng.uniform(1990, 2020, row_count), rng.uniform(0, 1e-3, row_count)], axis=1
    )
    y = X @ [-2e7, 1e4, 5e7] + 4e4 * rng.normal(size=row_count)
    pseudo_inverse = np.linalg.pinv(X)
    residual_variance = np.sum((y - X @ pseudo_inverse @ y) ** 2) / (row_count - 5)
    return KnownPosterior(
        model,
        {"X": X, "y": y},
        {"beta": (pseudo_inverse @ y, np.sqrt(residual_variance * (pseudo_inverse**2).sum(1)))},
    )


def simplex():
    def model(y):
        probabilities = pyro.sample("probabilities", dist.Dirichlet(torch.ones(5)))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Categorical(probabilities), obs=y)

    counts = np.array([12, 5, 0, 2, 30])
    posterior = stats.dirichlet(counts + 1)
    return KnownPosterior(
        model,
        {"y": np.repeat(range(5), counts)},
        {"probabilities": (posterior.mean(), posterior.var() ** 0.5)},
    )


def skewed_rates():
    def model(y):
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Poisson(pyro.sample("rate", dist.Gamma(2.0, 1.0))), obs=y)

    y = np.random.default_rng(2).poisson(2, 20)
    return KnownPosterior(model, {"y": y}, {"rate": ((2 + y) / 2, np.sqrt(2 + y) / 2)})


def random_walk(length=30):
    def model(y):
        level = torch.tensor(0.0)
        for t in range(len(y)):
            level = pyro.sample(f"level_{t}", dist.Normal(level, 0.3))
            pyro.sample(f"y_{t}", dist.Normal(level, 1.0), obs=y[t])

    rng = np.random.default_rng(3)
    y = np.cumsum(0.3 * rng.normal(size=length)) + rng.normal(size=length)
    difference_matrix = np.eye(length) - np.eye(length, k=-1)
    mean, sd = compute_gaussian_moments(difference_matrix.T @ difference_matrix / 0.09 + np.eye(length), y)
    return KnownPosterior(model, {"y": y}, {f"level_{t}": (mean[t], sd[t]) for t in range(length)})


def latent_bound():
    def model(y):
        bound = pyro.sample("bound", dist.Gamma(4.0, 1.0))
        location = pyro.sample("location", dist.Uniform(0.0, bound))
        pyro.sample("y", dist.Normal(location, 1.0), obs=y)

    bound, fraction = np.meshgrid(np.arange(0.01, 25, 0.02), np.arange(0.0025, 1, 0.005))
    log_density = stats.gamma.logpdf(bound, 4) + stats.norm.logpdf(3, bound * fraction)
    moments = {
        "bound": compute_grid_moments(log_density, bound),
        "location": compute_grid_moments(log_density, bound * fraction),
    }
    return KnownPosterior(model, {"y": np.array(3.0)}, moments)


def enumerated_mixture():
    def model(y):
        share = pyro.sample("share", dist.Beta(2.0, 2.0))
        shift = pyro.sample("shift", dist.LogNormal(1.0, 0.5))
        with pyro.plate("rows", len(y)):
            moved = pyro.sample("moved", dist.Bernoulli(share), infer={"enumerate": "parallel"})
            pyro.sample("y", dist.Normal(moved * shift, 1.0), obs=y)

    rng = np.random.default_rng(4)
    y = 2.5 * (rng.random(60) < 0.3) + rng.normal(size=60)
    share, shift = np.meshgrid(np.arange(0.005, 1, 0.01), np.arange(0.02, 6, 0.04))
    weight = share[..., None]
    mixture_density = weight * stats.norm.pdf(y, shift[..., None]) + (1 - weight) * stats.norm.pdf(y)
    log_density = np.log(mixture_density).sum(-1) + stats.beta.logpdf(share, 2, 2)
    log_density += stats.lognorm.logpdf(shift, 0.5, scale=np.e)
    return KnownPosterior(
        model,
        {"y": y},
        {
            "share": compute_grid_moments(log_density, share),
            "shift": compute_grid_moments(log_density, shift),
        },
    )


def separated_logistic():
    def model(x, y):
        intercept = pyro.sample("intercept", dist.Normal(0.0, 5.0))
        slope = pyro.sample("slope", dist.Normal(0.0, 5.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Bernoulli(logits=intercept + slope * x), obs=y)

    x = np.linspace(-1, 3, 20)
    y = x > 0.4
    intercept, slope = np.meshgrid(np.linspace(-25, 10, 300), np.linspace(-5, 30, 300))
    log_density = special.log_expit((2 * y - 1) * (intercept[..., None] + slope[..., None] * x)).sum(-1)
    log_density += stats.norm.logpdf(intercept, 0, 5) + stats.norm.logpdf(slope, 0, 5)
    moments = {
        "intercept": compute_grid_moments(log_density, intercept),
        "slope": compute_grid_moments(log_density, slope),
    }
    return KnownPosterior(model, {"x": x, "y": y}, moments)


def correlation_matrix():
    def model(y):
        scale_tril = pyro.sample("scale_tril", dist.LKJCholesky(2, 2.0))
        pyro.deterministic("rho", scale_tril[1, 0])
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.MultivariateNormal(torch.zeros(2), scale_tril=scale_tril), obs=y)

    y = np.random.default_rng(5).multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]], 15)
    rho = np.arange(-0.995, 1, 0.005)[:-1]
    log_density = [stats.multivariate_normal.logpdf(y, cov=[[1, r], [r, 1]]).sum() for r in rho]
    return KnownPosterior(
        model, {"y": y}, {"rho": compute_grid_moments(log_density + np.log(1 - rho**2), rho)}
    )


def banana():
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(x**2, 0.5))

    return KnownPosterior(model, {}, {"x": (0, 1), "y": (1, 1.5)})


def gaussian_hierarchy(group_count=40, rows_per_group=20):
    """Unknown mean, group sd and noise sd. Given the last two, the posterior has a closed form."""

    def model(group, y):
        mu = pyro.sample("mu", dist.Normal(0.0, 10.0))
        tau = pyro.sample("tau", dist.HalfNormal(5.0))
        sigma = pyro.sample("sigma", dist.HalfNormal(5.0))
        with pyro.plate("groups", group_count):
            effect = pyro.sample("effect", dist.Normal(mu, tau))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(effect[group], sigma), obs=y)

    rng, n = np.random.default_rng(6), rows_per_group
    y = rng.normal(3, 1, (group_count, 1)) + rng.normal(0, 2, (group_count, n))
    means, within_sum_squares = y.mean(1), ((y - y.mean(1, keepdims=True)) ** 2).sum()
    grand_mean, between_sum_squares = means.mean(), ((means - means.mean()) ** 2).sum()
    offsets = np.linspace(-1, 1, 41)
    tau, sigma = np.meshgrid(np.exp(offsets * 7 / group_count**0.5), 2 * np.exp(offsets * 7 / y.size**0.5))
    tau, sigma = tau.ravel(), sigma.ravel()
    group_mean_variance = tau**2 + sigma**2 / n
    log_density = (
        -group_count * (n - 1) * np.log(sigma) - within_sum_squares / (2 * sigma**2) + np.log(tau * sigma)
    )
    log_density += (
        -(group_count - 1) / 2 * np.log(group_mean_variance)
        - between_sum_squares / (2 * group_mean_variance)
        - (tau**2 + sigma**2) / 50
    )
    log_density += stats.norm.logpdf(grand_mean, 0, np.sqrt(100 + group_mean_variance / group_count))
    mu_variance = 1 / (group_count / group_mean_variance + 0.01)
    mu, shrinkage = mu_variance * group_count * grand_mean / group_mean_variance, tau**2 / group_mean_variance
    effect_variance = shrinkage * sigma**2 / n + (1 - shrinkage) ** 2 * mu_variance
    moments = {
        "mu": compute_grid_moments(log_density, mu, mu_variance),
        "tau": compute_grid_moments(log_density, tau),
        "sigma": compute_grid_moments(log_density, sigma),
        "effect": compute_grid_moments(
            log_density,
            np.outer(shrinkage, means) + ((1 - shrinkage) * mu)[:, None],
            effect_variance[:, None],
        ),
    }
    return KnownPosterior(model, {"group": np.repeat(np.arange(group_count), n), "y": y.ravel()}, moments)


POSTERIOR_FACTORIES = [
    centred_eight_schools,
    funnel,
    correlated_regression,
    raw_scale_regression,
    simplex,
    skewed_rates,
    random_walk,
    latent_bound,
    enumerated_mixture,
    separated_logistic,
    correlation_matrix,
    banana,
    gaussian_hierarchy,
]
