"""Statistics that a model takes over its rows keep their training values in `predict`."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoDelta

import ppgen

pytestmark = pytest.mark.filterwarnings("ignore::ppgen.UntrustedFitWarning")

X = np.random.default_rng(0).normal(50, 10, 40)
Y, NEW = 2 * X, np.array([70.0, 75.0, 80.0])


def fit_model(model, data=None):
    data = data or {"x": X, "y": Y}
    return ppgen.fit(model, AutoDelta, data=data, steps=1, seed=0, compile=False, progress=False)


def fit_feature(compute_feature):
    def model(x, y=None):
        slope = pyro.sample("slope", dist.Normal(1.0, 1.0))
        feature = pyro.deterministic("feature", compute_feature(x, y, slope))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(slope * feature, 10.0), obs=y)

    return fit_model(model)


def standardize_in_place(x, y, slope):
    x -= x.mean()
    return x


FEATURES = {
    "moments": (lambda x, y, _: (x - x.mean(0)) / x.std(0), lambda x: (x - X.mean()) / X.std(ddof=1)),
    "extremes": (lambda x, y, _: (x - x.min(0).values) / x.max().item(), lambda x: (x - X.min()) / X.max()),
    "quantile": (lambda x, y, _: x - torch.quantile(x, 0.3), lambda x: x - np.quantile(X, 0.3)),
    "norm": (lambda x, y, _: x / torch.norm(x) + x / (x @ x).sqrt(), lambda x: 2 * x / np.linalg.norm(X)),
    "selection": (lambda x, y, _: x - x[x > 55].mean(), lambda x: x - X[X > 55].mean()),
    "outcome": (lambda x, y, _: x + y.mean(), lambda x: x + Y.mean()),
    "origin": (lambda x, y, _: x - x[0], lambda x: x - X[0]),
    "in place": (standardize_in_place, lambda x: x - X.mean()),
    "within rows": (lambda x, y, _: torch.stack([x, x, 4 * x], -1).mean(-1), lambda x: 2 * x),
    "time series": (lambda x, y, _: x.cumsum(0), np.cumsum),
}


@pytest.mark.parametrize(("compute_feature", "expected"), FEATURES.values(), ids=FEATURES)
def test_statistic_keeps_training_value(compute_feature, expected, never_loops):
    fit = fit_feature(compute_feature)
    for x in (NEW, NEW[:1], X + 5, X):
        actual = fit.predict({"x": x}, 2, sites="feature")["feature"]
        np.testing.assert_allclose(actual[1], expected(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "compute_feature",
    [
        lambda x, y, _: x - x.sum() / len(x),
        lambda x, y, _: x - float(np.mean(x.numpy())),
        lambda x, y, slope: slope * x - (slope * x).mean(),
        lambda x, y, _: x.argsort().argsort().float(),
    ],
)
def test_other_statistic_raises(compute_feature):
    fit = fit_feature(compute_feature)
    with pytest.raises(ValueError, match="Site 'y' depends on a statistic of the rows"):
        fit.predict({"x": NEW})
    assert fit.predict({"x": X}, 2)["y"].shape == (2, 40)


def test_row_count_is_accepted_if_unchanged():
    fit = fit_feature(lambda x, y, _: x / len(x))
    np.testing.assert_allclose(
        fit.predict({"x": X + 5}, 1, sites="feature")["feature"][0], (X + 5) / 40, 1e-5
    )


def test_internal_noise_is_accepted():
    assert fit_feature(lambda x, y, _: x + torch.randn_like(x)).predict({"x": NEW}, 2)["y"].shape == (2, 3)


def test_statistic_in_sequential_plate():
    def model(x, y):
        scale = pyro.sample("scale", dist.LogNormal(0.0, 1.0))
        for index in pyro.plate("rows", len(x)):
            pyro.sample(f"y_{index}", dist.Normal(x[index] - x.mean(), 1e-4 * scale), obs=y[index])

    draws = fit_model(model, {"x": X[:4], "y": X[:4] - X[:4].mean()}).predict({"x": X[4:10]}, 1)
    np.testing.assert_allclose(torch.cat(list(draws.values())), X[4:10] - X[:4].mean(), atol=0.01)


def test_group_means_keep_training_values():
    def model(group, x, y):
        means = torch.zeros(2).index_add_(0, group, x) / torch.bincount(group)
        feature = pyro.deterministic("feature", x - means[group])
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(pyro.sample("slope", dist.Normal(0.0, 1.0)) * feature, 1.0), obs=y)

    fit = fit_model(model, {"group": np.arange(40) % 2, "x": X, "y": Y})
    actual = fit.predict({"group": [1, 1, 1], "x": NEW}, 1, sites="feature")["feature"]
    np.testing.assert_allclose(actual[0], NEW - X[1::2].mean(), rtol=1e-5)


ORIGINS = {
    "built-in min": lambda t: t - min(t),
    "NumPy min": lambda t: t - t.numpy().min(),
    "item": lambda t: t - t[0].item(),
    "slice": lambda t: t - t[:1],
    "rescaled": lambda t: 2 * (t / 2 - t[0] / 2),
    "in place": lambda t: t.clone().sub_(float(t[0])),
}


@pytest.mark.parametrize("name", [*ORIGINS, "argument"])
def test_origin_of_sorted_times_keeps_training_value_unless_it_is_an_argument(name):
    def model(t, start, y=None):
        elapsed = pyro.deterministic("elapsed", ORIGINS.get(name, lambda t: t - start)(t))
        pyro.sample(
            "y", dist.Normal(pyro.sample("slope", dist.Normal(0.0, 1.0)) * elapsed, 1.0).to_event(1), obs=y
        )

    fit = fit_model(model, {"t": 10.0 + np.arange(40) // 2, "start": 10.0, "y": Y})
    actual = fit.predict({"t": NEW, "start": 20.0}, 1, sites="elapsed")["elapsed"]
    np.testing.assert_allclose(actual.flatten(), NEW - (10 if name in ORIGINS else 20))


def test_origin_within_each_row_is_not_a_statistic():
    def subtract_first_column(x, y, slope):
        columns = torch.stack([x, 3 * x])
        return (columns - columns[:1])[1]

    actual = fit_feature(subtract_first_column).predict({"x": NEW}, 1, sites="feature")["feature"]
    np.testing.assert_allclose(actual.flatten(), 2 * NEW)


def fit_with_validation(compute_mean, transform=lambda x: x):
    def model(x, y):
        weight = pyro.param("weight", torch.tensor(1.0))
        slope = pyro.sample("slope", dist.Normal(1.0, 1.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(slope * compute_mean(x, weight), 10.0), obs=y)

    data, validation = ({"x": transform(x), "y": 2 * (x - 50)} for x in (X, NEW))
    options = {"steps": 20, "lr": 0.1, "seed": 0, "compile": False, "progress": False}
    return ppgen.fit(model, AutoDelta, data=data, validation=validation, **options)


@pytest.mark.parametrize(
    "compute_mean", [lambda x, w: w * (x - x.mean()), lambda x, w: w * x - (w * x).mean()]
)
def test_validation_loss_uses_training_statistics(compute_mean):
    expected = fit_with_validation(lambda x, weight: weight * x, lambda x: x - X.mean()).history
    actual = fit_with_validation(compute_mean).history
    assert expected.validation and actual.validation == pytest.approx(expected.validation, rel=1e-4)


def test_validation_rejects_statistic_that_cannot_be_substituted():
    with pytest.raises(ValueError, match="validation data: Site 'y' depends on a statistic"):
        fit_with_validation(lambda x, weight: weight * (x - x.sum() / len(x)))
