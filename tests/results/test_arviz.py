"""The ArviZ export. These tests pass on ArviZ 0.23 and on 1.x."""

import arviz as az
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import special, stats

import ppgen
from tests import known_posteriors

matplotlib.use("Agg")

ROW_COUNT, DRAW_COUNT = 45, 1000
COUNTIES = ["aitkin", "blue earth", "cook"]
rng = np.random.default_rng(0)
GROUP, X = np.arange(ROW_COUNT) % 3, rng.normal(size=ROW_COUNT)
Y = 2.0 * GROUP + X + rng.normal(size=ROW_COUNT)
FRAME = pd.DataFrame({"county": np.array(COUNTIES)[GROUP], "x": X, "y": Y})


def fit_model(model, data=FRAME):
    return ppgen.fit(model, data=data, seed=0, compile=False, progress=False)


def get_groups(export):
    return set(export.groups() if callable(export.groups) else export.children)


def get_draws(export, group, name):
    return np.concatenate(export[group][name].values)


def get_elpd(loo):
    return loo.elpd_loo if hasattr(loo, "elpd_loo") else loo.elpd


def by_county(county, x, y):
    slope = pyro.sample("slope", dist.Normal(0.0, 3.0))
    with pyro.plate("counties", 3):
        level = pyro.sample("level", dist.Normal(0.0, 3.0))
    mean = pyro.deterministic("mean", level[county] + slope * x)
    with pyro.plate("rows", len(y), subsample_size=15) as rows:
        pyro.sample("y", dist.Normal(mean[rows], 1.0), obs=y[rows])


def pooled(x, y):
    line = pyro.sample("line", dist.Normal(torch.zeros(2), 3.0).to_event(1))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(line[0] + line[1] * x, 1.0), obs=y)


@pytest.fixture(scope="module")
def fit():
    return fit_model(by_county)


@pytest.fixture(scope="module")
def export(fit):
    return fit.to_arviz(DRAW_COUNT)


def test_groups_variables_and_dimensions(export):
    sample = ("chain", "draw")
    latents = {"slope": sample, "level": (*sample, "counties"), "mean": (*sample, "rows")}
    observed = {"y": (*sample, "rows")}
    actual = {g: {name: v.dims for name, v in export[g].data_vars.items()} for g in get_groups(export)}
    assert actual == {
        "posterior": latents,
        "prior": latents,
        "posterior_predictive": observed,
        "prior_predictive": observed,
        "log_likelihood": observed,
        "observed_data": {"y": ("rows",)},
        "constant_data": {"county": ("rows",), "x": ("rows",)},
    }
    assert dict(export["posterior"].sizes) == {
        "chain": 4,
        "draw": DRAW_COUNT // 4,
        "counties": 3,
        "rows": ROW_COUNT,
    }
    assert list(export["posterior"]["counties"].values) == COUNTIES
    np.testing.assert_array_equal(export["observed_data"]["y"], Y)
    assert export["posterior"].attrs["verdict"] == "ok"


def test_groups_share_draws(export):
    level, slope = (get_draws(export, "posterior", name) for name in ("level", "slope"))
    mean = level[:, GROUP] + slope[:, None] * X
    np.testing.assert_allclose(
        get_draws(export, "log_likelihood", "y"), stats.norm.logpdf(Y, mean), atol=1e-4
    )
    for latent, predictive in [("posterior", "posterior_predictive"), ("prior", "prior_predictive")]:
        noise = get_draws(export, predictive, "y") - get_draws(export, latent, "mean")
        assert noise.std() == pytest.approx(1, abs=0.015)
    assert get_draws(export, "prior", "level").std() == pytest.approx(3, rel=0.05)


def test_summary_loo_and_compare(export):
    design = np.c_[np.eye(3)[GROUP], X]
    precision = np.linalg.inv(9 * design @ design.T + np.eye(ROW_COUNT))
    exact = stats.norm.logpdf(precision @ Y / np.diag(precision), 0, np.diag(precision) ** -0.5).sum()
    assert get_elpd(az.loo(export)) == pytest.approx(exact, abs=0.4)
    means = az.summary(export, var_names=["level"], kind="stats")["mean"].astype(float)
    assert means["level[cook]"] == pytest.approx((9 * design.T @ precision @ Y)[2], abs=0.06)
    ranked = az.compare({"pooled": fit_model(pooled).to_arviz(DRAW_COUNT), "by county": export})
    assert list(ranked.index) == ["by county", "pooled"]


def test_arviz_plots_accept_export(export):
    is_legacy_arviz = hasattr(az, "plot_posterior")
    (az.plot_posterior if is_legacy_arviz else az.plot_dist)(export, var_names=["level"])
    assert any("cook" in axes.get_title() for axes in plt.gcf().axes)
    az.plot_ppc(export, num_pp_samples=5) if is_legacy_arviz else az.plot_ppc_dist(export, num_samples=5)
    assert len(plt.gcf().axes[0].lines) > 5
    plt.close("all")


def assert_netcdf_round_trip(export, directory):
    export.to_netcdf(str(directory / "fit.nc"))
    loaded = az.from_netcdf(str(directory / "fit.nc"))
    assert get_groups(loaded) == get_groups(export)
    for group in get_groups(export):
        assert loaded[group].attrs["verdict"] == export[group].attrs["verdict"]
        assert all(loaded[group][name].equals(array) for name, array in export[group].data_vars.items())


def test_netcdf_round_trip(export, tmp_path):
    assert_netcdf_round_trip(export, tmp_path)


def test_reserved_xarray_names_are_escaped(tmp_path):
    def model(school, outcome):
        with pyro.plate("school", 3), pyro.plate("draw", 2):
            effect = pyro.sample("scope/effect size", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(outcome)):
            pyro.sample("y", dist.Normal(effect[0, school], 1.0), obs=outcome.to(effect.dtype))

    export = fit_model(model, (FRAME.county, Y > 2)).to_arviz(10, coords={"draw": ["first", "second"]})
    assert export["posterior"]["scope.effect size"].dims == ("chain", "draw", "draw_data", "school")
    np.testing.assert_array_equal(export["constant_data"]["school"], GROUP)
    assert_netcdf_round_trip(export, tmp_path)


def test_explicit_coords_and_groups(fit):
    export = fit.to_arviz(10, groups="posterior", coords={"counties": pd.Index(["a", "b", "c"])})
    assert get_groups(export) == {"posterior", "observed_data", "constant_data"}
    assert list(export["posterior"]["counties"].values) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"coords": {"counties": "ab"}}, ValueError, "2 labels for 3 entries"),
        ({"coords": {"states": "abc"}}, ValueError, "'states', but the dimensions are .*counties"),
        ({"groups": ["posterior", "warmup"]}, ValueError, "'warmup'"),
        ({"draws": 10**12}, MemoryError, "Lower draws="),
    ],
)
def test_invalid_arguments_raise(fit, options, error, message):
    with pytest.raises(error, match=message):
        fit.to_arviz(**{"draws": 10} | options)


def test_outcome_labels_are_not_plate_coords():
    def model(group, y):
        with pyro.plate("groups", 3):
            shares = pyro.sample("shares", dist.Dirichlet(torch.full([3], 20.0)))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Categorical(shares[group]), obs=y)

    export = fit_model(model, (GROUP[::-1], FRAME.county)).to_arviz(10)
    assert list(export["posterior"]["groups"].values) == [0, 1, 2]


def test_improper_prior_omits_prior_groups_and_factor_is_not_observed():
    known = known_posteriors.raw_scale_regression()
    export = fit_model(known.model, known.data).to_arviz(10)
    assert not {"prior", "prior_predictive"} & get_groups(export)
    assert "'beta'" in export["posterior"].attrs["no_prior_groups"]
    assert "log_evidence" not in export["posterior"].attrs
    assert list(export["posterior"].data_vars) == ["beta", "sigma"]
    assert list(export["log_likelihood"].data_vars) == list(export["observed_data"].data_vars) == ["y"]


def in_outer_plate(mu, y):
    with pyro.plate("rows", len(y), dim=-2):
        pyro.sample("y", dist.Normal(mu, 2.0), obs=y[:, None])


def as_one_event(mu, y):
    pyro.sample("y", dist.Normal(mu.expand(len(y)), 2.0).to_event(1), obs=y)


def masked(mu, y):
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mu, 2.0).mask(~y.isnan()), obs=y)


def masked_by_handler(mu, y):
    with pyro.poutine.mask(mask=~y.isnan()[:, None]):
        in_outer_plate(mu, y)


def masked_in_one_event(mu, y):
    pyro.sample("y", dist.Normal(mu.expand(len(y)), 2.0).mask(~y.isnan()).to_event(1), obs=y)


@pytest.mark.parametrize(
    "likelihood", [in_outer_plate, as_one_event, masked, masked_by_handler, masked_in_one_event]
)
def test_log_likelihood_is_pointwise(likelihood):
    y = np.where(GROUP == 1, np.nan, Y) if "masked" in likelihood.__name__ else Y
    export = fit_model(lambda y: likelihood(pyro.sample("mu", dist.Normal(0.0, 3.0)), y), y).to_arviz(20)
    expected = stats.norm.logpdf(y[~np.isnan(y)], get_draws(export, "posterior", "mu")[:, None], 2)
    np.testing.assert_allclose(get_draws(export, "log_likelihood", "y"), expected, atol=1e-4, strict=False)
    np.testing.assert_array_equal(export["observed_data"]["y"], y)
    assert export["posterior_predictive"]["y"].dims[2:] == export["observed_data"]["y"].dims
    if y is Y:
        assert export["log_likelihood"]["y"].dims == export["posterior_predictive"]["y"].dims


def test_multivariate_row_is_one_observation():
    def model(y):
        mu = pyro.sample("mu", dist.Normal(torch.zeros(2), 3.0).to_event(1))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(mu, 2.0).to_event(1), obs=y)

    export = fit_model(model, np.c_[X, Y]).to_arviz(20)
    expected = stats.norm.logpdf(np.c_[X, Y], get_draws(export, "posterior", "mu")[:, None], 2).sum(-1)
    np.testing.assert_allclose(get_draws(export, "log_likelihood", "y"), expected, atol=1e-4)
    assert export["observed_data"]["y"].dims == ("rows", "y_dim_1")


def test_log_likelihood_marginalizes_local_enumerated_site():
    def model(y):
        shift = pyro.sample("shift", dist.Normal(3.0, 1.0))
        wide = pyro.sample("wide", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
        with pyro.plate("rows", len(y)):
            component = pyro.sample("component", dist.Bernoulli(0.3), infer={"enumerate": "parallel"})
            pyro.sample("y", dist.Normal(component * shift, 1.3 + 0.1 * wide), obs=y)

    export = fit_model(model, Y).to_arviz(50)
    shift, wide = (get_draws(export, "posterior", name)[:, None] for name in ("shift", "wide"))
    parts = [
        stats.norm.logpdf(Y, component * shift, 1.3 + 0.1 * wide) + np.log(p)
        for component, p in enumerate([0.7, 0.3])
    ]
    np.testing.assert_allclose(
        get_draws(export, "log_likelihood", "y"), special.logsumexp(parts, 0), atol=1e-4
    )


def test_export_accepts_vague_prior():
    def model(y):
        precision = pyro.sample("precision", dist.Gamma(1e-3, 1e-3))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(0.0, (precision**2) ** -0.25), obs=y)

    assert np.median(get_draws(fit_model(model, Y).to_arviz(100), "prior", "precision")) < 1e-10
