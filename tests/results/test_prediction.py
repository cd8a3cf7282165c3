"""Predictions for new rows, against the closed forms of linear Gaussian models."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

import ppgen
from ppgen.program.checks import InvalidInputError

DRAW_COUNT, ROW_COUNT, NOISE = 4000, 30, 0.5
COUNTIES = ["aitkin", "blue earth", "cook"]
rng = np.random.default_rng(0)
GROUP, X = np.arange(ROW_COUNT) % 3, rng.normal(size=(ROW_COUNT, 2))
Y = np.array([-3.0, 0.0, 3.0])[GROUP] + X @ [1.0, -2.0] + NOISE * rng.normal(size=ROW_COUNT)
DATA = {"group": GROUP, "X": X, "y": Y}


def fit_model(model, data=DATA, **options):
    return ppgen.fit(model, data=data, seed=0, compile=False, progress=False, **options)


def sample_coefficients(groups=3):
    b = pyro.sample("b", dist.Normal(torch.zeros(2), 3.0).to_event(1))
    with pyro.plate("groups", groups):
        return pyro.sample("a", dist.Normal(0.0, 3.0)), b


def sized_by_y(group, X, y):
    a, b = sample_coefficients()
    with pyro.plate("rows", len(y)):
        mean = pyro.deterministic("mean", a[group] + X @ b)
        pyro.deterministic("residual", y - mean)
        pyro.sample("y", dist.Normal(mean, NOISE), obs=y)


def sized_by_data(group, X, y=None):
    a, b = sample_coefficients(int(group.max()) + 1)
    with pyro.plate("rows", len(X)):
        pyro.sample("y", dist.Normal(a[group] + X @ b, NOISE), obs=y)


def sized_by_constant(group, X, y):
    a, b = sample_coefficients()
    with pyro.plate("rows", ROW_COUNT):
        pyro.sample("y", dist.Normal(a[group] + X @ b, NOISE), obs=y)


def subsampled(group, X, y):
    a, b = sample_coefficients()
    with pyro.plate("rows", len(y), subsample_size=10) as rows:
        pyro.sample("y", dist.Normal(a[group[rows]] + X[rows] @ b, NOISE), obs=y[rows])


def unplated(group, X, y):
    a, b = sample_coefficients()
    pyro.sample("y", dist.Normal(a[group] + X @ b, NOISE).to_event(1), obs=y)


def with_row_latents(group, X, y):
    a, b = sample_coefficients()
    with pyro.plate("rows", len(y)):
        error = pyro.sample("error", dist.Normal(0.0, 0.4))
        pyro.sample("y", dist.Normal(a[group] + X @ b + error, 0.3), obs=y)


def with_unplated_row_latents(group, X, y):
    a, b = sample_coefficients()
    error = pyro.sample("error", dist.Normal(torch.zeros(len(y)), 0.4).to_event(1))
    pyro.sample("y", dist.Normal(a[group] + X @ b + error, 0.3).to_event(1), obs=y)


MODELS = [
    sized_by_y,
    sized_by_data,
    sized_by_constant,
    subsampled,
    unplated,
    with_row_latents,
    with_unplated_row_latents,
]


@pytest.fixture(scope="module")
def fits():
    return {model: fit_model(model) for model in MODELS}


def compute_exact_moments(group, new_X, noise=NOISE):
    design, new = np.c_[np.eye(3)[GROUP], X], np.c_[np.eye(3)[group], new_X]
    covariance = np.linalg.inv(design.T @ design / NOISE**2 + np.eye(5) / 9)
    return new @ covariance @ design.T @ Y / NOISE**2, np.sqrt(np.diag(new @ covariance @ new.T) + noise**2)


def assert_moments(draws, mean, sd):
    assert draws.shape[1:] == np.shape(mean)
    assert np.max(abs(draws.numpy().mean(0) - mean) / sd) < 0.1
    assert np.max(abs(draws.numpy().std(0) / sd - 1)) < 0.06


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("group", [[2], [1, 0], [2, 2, 0, 1], GROUP[::-1], np.arange(45) % 3], ids=len)
def test_new_rows_match_closed_form(fits, never_loops, model, group):
    new_X = 2 * np.random.default_rng(1).normal(size=(len(group), 2))
    predicted = fits[model].predict({"group": group, "X": new_X}, DRAW_COUNT, seed=0)
    assert list(predicted) == ["y"] and predicted["y"].dtype == torch.float32
    assert_moments(predicted["y"], *compute_exact_moments(group, new_X))


@pytest.mark.parametrize("model", MODELS[:5])
@pytest.mark.parametrize("data", [None, DATA, (GROUP, X), DATA | {"y": None}])
def test_fitted_rows_are_resampled(fits, model, data):
    assert_moments(fits[model].predict(data, DRAW_COUNT, seed=0)["y"], *compute_exact_moments(GROUP, X))


def test_draw_count_equal_to_row_count(fits):
    group, new_X = np.zeros(400, dtype=int), np.full((400, 2), 5.0)
    means = fits[sized_by_y].predict({"group": group, "X": new_X}, 400, sites="mean", seed=0)["mean"]
    assert means.shape == (400, 400) and means.std(1).max() < 1e-5
    assert means[:, 0].std() == pytest.approx(compute_exact_moments(group, new_X, noise=0)[1][0], rel=0.15)


def test_local_latents_use_posterior_only_for_fitted_rows(fits):
    fit = fits[with_row_latents]
    assert fit.predict(None, DRAW_COUNT, sites="error")["error"].std(0).max() < 0.33
    assert_moments(fit.predict(DATA, DRAW_COUNT, sites="error", seed=0)["error"], np.zeros(ROW_COUNT), 0.4)


@pytest.mark.parametrize("model", [sized_by_y, sized_by_data])
@pytest.mark.parametrize("index", [3, -1])
def test_unseen_group_raises(fits, model, index):
    with pytest.raises(InvalidInputError, match="has not seen"):
        fits[model].predict({"group": [0, index], "X": X[:2]})


@pytest.mark.parametrize(
    ("data", "sites", "message"),
    [
        ({"group": [0, 1]}, None, "lacks 'X'"),
        ({"X": X[:2]}, None, "lacks 'group'"),
        ({"group": [0, 1], "X": X[:2]}, "residual", "lacks 'y'"),
        ({"group": [0, 1], "X": X[:3]}, None, "'group' has 2 rows and 'X' has 3"),
        ({"group": [0, 1], "X": X[:2, :1]}, None, r"'X' has shape \(2, 1\)"),
    ],
)
def test_invalid_new_data_error_names_argument(fits, data, sites, message):
    with pytest.raises(InvalidInputError, match=message):
        fits[sized_by_y].predict(data, sites=sites)


def counts(x, weak, y):
    b = pyro.sample("b", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Poisson((b * x + 1e-3 * weak).exp()), obs=y)


def test_discrete_outcome_requires_every_covariate():
    fit = fit_model(counts, {"x": GROUP, "weak": X[:, 0], "y": 2.0**GROUP})
    with pytest.raises(InvalidInputError, match="lacks 'weak'"):  # even though its effect is negligible
        fit.predict({"x": [1]})
    # A negative integer is valid where it is not used as an index.
    rate = float((-fit.sample(DRAW_COUNT)["b"]).exp().mean())
    assert fit.predict({"x": [-1], "weak": [0.0]}, DRAW_COUNT)["y"].mean() == pytest.approx(rate, abs=0.05)


def test_dataframe_with_string_labels():
    def model(county, u, v, y):
        sized_by_data(county, torch.stack([u, v], -1), y)

    frame = pd.DataFrame({"county": np.array(COUNTIES)[GROUP], "u": X[:, 0], "v": X[:, 1], "y": Y})
    fit = fit_model(model, frame)
    new = pd.DataFrame({"v": [1, 0], "u": [0.5, 2.0], "county": ["cook", "blue earth"], "other": ["p", "q"]})
    assert_moments(fit.predict(new, DRAW_COUNT)["y"], *compute_exact_moments([2, 1], [[0.5, 1], [2, 0]]))
    with pytest.raises(ValueError, match="'county' holds the label 'dakota'"):
        fit.predict(new.assign(county="dakota"))


@pytest.mark.parametrize("extra", [{}, {"survey": np.array([-3.0, 0.0, 3.0])}])
def test_observed_groups_keep_posterior(extra):
    def model(group, X, y, survey):
        b = pyro.sample("b", dist.Normal(torch.zeros(2), 3.0).to_event(1))
        with pyro.plate("groups", 3):
            a = pyro.sample("a", dist.Normal(0.0, 3.0))
            pyro.sample("survey", dist.Normal(a, 100.0), obs=survey)
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(a[group] + X @ b, NOISE), obs=y)

    fit = fit_model(model, DATA | {"survey": np.array([-3.0, 0.0, 3.0])})
    predicted = fit.predict({"group": [2, 0], "X": X[:2]} | extra, DRAW_COUNT)
    assert_moments(predicted["y"], *compute_exact_moments([2, 0], X[:2]))


def test_new_group_with_group_covariate_raises():
    def model(group, X, y, size):
        a, b = sample_coefficients(len(size))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal((a + size)[group] + X @ b, NOISE), obs=y)

    fit, new = fit_model(model, DATA | {"size": np.zeros(3)}), {"group": [1], "X": X[:1]}
    for size in ({}, {"size": np.zeros(2)}):
        assert_moments(fit.predict(new | size, DRAW_COUNT)["y"], *compute_exact_moments([1], X[:1]))
    with pytest.raises(InvalidInputError, match="has not seen"):
        fit.predict(new | {"size": np.zeros(4)})


def test_group_mean_includes_groups_absent_from_new_data():
    def model(group, X, y):
        a, b = sample_coefficients(int(group.max()) + 1)
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal((a - a.mean())[group] + X @ b, NOISE), obs=y)

    predicted = fit_model(model).predict({"group": [0], "X": np.zeros((1, 2))})["y"]
    assert predicted.mean() == pytest.approx(-3, abs=0.3)


def test_single_dict_argument():
    fit = fit_model(lambda batch: sized_by_y(**batch))
    assert_moments(
        fit.predict({"group": [2], "X": X[:1]}, DRAW_COUNT)["y"], *compute_exact_moments([2], X[:1])
    )


def test_nested_plates(never_loops):
    def model(offset, y):
        columns = pyro.plate("columns", 2, dim=-1)
        with columns:
            level = pyro.sample("level", dist.Normal(0.0, 10.0))
        with pyro.plate("rows", len(offset), dim=-2):
            shared = pyro.sample("shared", dist.Normal(offset[:, None], 1.0))
            with columns:
                pyro.sample("y", dist.Normal(level + shared, 1.0), obs=y)

    y = X + np.array([5.0, -5.0])
    row = np.eye(2) + 1
    covariance = np.linalg.inv(ROW_COUNT * np.linalg.inv(row) + np.eye(2) / 100)
    level = covariance @ np.linalg.solve(row, y.sum(0))
    offset = np.array([0.0, 10.0, 20.0])
    fit = fit_model(model, {"offset": np.zeros(ROW_COUNT), "y": y})
    predicted = fit.predict({"offset": offset}, DRAW_COUNT, sites=["y", "shared"])
    assert_moments(predicted["y"], level + offset[:, None], np.sqrt(np.diag(covariance + row)))
    assert_moments(predicted["shared"], offset, 1.0)


def test_row_count_as_only_argument():
    def model(n, y=None):
        mu = pyro.sample("mu", dist.Normal(0.0, 100.0))
        with pyro.plate("rows", n):
            pyro.sample("y", dist.Normal(mu + pyro.sample("error", dist.Normal(0.0, 0.8)), 0.6), obs=y)

    predicted = fit_model(model, {"n": ROW_COUNT, "y": Y}).predict({"n": 4}, DRAW_COUNT)
    assert_moments(predicted["y"], np.full(4, Y.mean()), np.sqrt(1 + 1 / ROW_COUNT))


def test_sequential_row_plate():
    def model(x, y):
        mu = pyro.sample("mu", dist.Normal(0.0, 100.0))
        for i in pyro.plate("rows", len(x)):
            error = pyro.sample(f"error_{i}", dist.Normal(0.0, 0.8))
            pyro.sample(f"y_{i}", dist.Normal(mu + x[i] + error, 0.6), obs=y[i])

    fit = fit_model(model, {"x": np.zeros(3), "y": np.array([-3.0, 1.0, 5.0])})
    for rows in (2, 4):
        predicted = fit.predict({"x": np.arange(rows)}, DRAW_COUNT)
        assert list(predicted) == [f"y_{i}" for i in range(rows)]
        assert_moments(torch.stack(list(predicted.values()), 1), 1.0 + np.arange(rows), np.sqrt(4 / 3))


@pytest.mark.parametrize("site", ["y", "y_observed"])
def test_mask_may_be_omitted_with_observations(site):
    def model(group, X, y, is_observed):
        a, b = sample_coefficients()
        with pyro.plate("rows", len(y)):
            likelihood = dist.Normal(a[group] + X @ b, NOISE)
            if site == "y":
                pyro.sample("y", likelihood.mask(is_observed), obs=y)
            else:
                pyro.sample("y", likelihood, obs=y, obs_mask=is_observed)

    y = np.r_[np.nan, Y]
    fit = fit_model(
        model, {"group": np.r_[1, GROUP], "X": np.r_[X[:1], X], "y": y, "is_observed": ~np.isnan(y)}
    )
    assert_moments(
        fit.predict({"group": [2], "X": X[:1]}, DRAW_COUNT)[site], *compute_exact_moments([2], X[:1])
    )
    assert_moments(fit.predict(None, DRAW_COUNT)[site][:, :1], *compute_exact_moments([1], X[:1]))


def test_minibatch_fit_predicts_all_rows():
    fit = fit_model(sized_by_y, batch_size=10, steps=5)
    assert fit.predict(draws=7)["y"].shape == (7, ROW_COUNT)
    assert fit.predict({"group": [1], "X": X[:1]}, 7)["y"].shape == (7, 1)
