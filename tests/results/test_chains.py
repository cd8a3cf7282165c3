"""The result of HMC, on a skewed posterior whose Gaussian approximation is visibly wrong."""

import logging
import warnings
from dataclasses import replace

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Predictive
from scipy import stats

import ppgen
from ppgen.inference.mcmc.sampler import Sampler
from ppgen.results.chains import select_export_chain_count, thin_chains
from ppgen.training.history import Outcome

COUNTS = torch.tensor([0.0, 0.0, 1.0, 4.0], dtype=torch.float64)
POSTERIOR = stats.gamma(0.5 + COUNTS.numpy(), scale=0.5)
OPTIONS = {"data": COUNTS, "seed": 0, "compile": "replay", "progress": False}


def model(counts):
    with pyro.plate("rows", len(counts)):
        rate = pyro.sample("rate", dist.Gamma(0.5, 1.0))
        pyro.deterministic("log_rate", rate.log(), event_dim=0)
        pyro.sample("counts", dist.Poisson(rate), obs=counts)


@pytest.fixture(scope="module")
def fit():
    return ppgen.fit(model, method="hmc", chains=32, **OPTIONS)


def assert_matches_posterior(rates):
    """The Gaussian in log space is 0.08 from this CDF."""
    quantiles = np.sort(POSTERIOR.cdf(rates.reshape(len(rates), -1).numpy()), axis=0)
    assert np.abs(quantiles - np.linspace(0, 1, len(rates))[:, None]).max() < 0.05


@pytest.mark.parametrize("resample", [True, False])
def test_sample_returns_chain_draws(fit, resample):
    draws = fit.sample(4000, resample=resample)
    assert fit.method == "hmc" and draws["rate"].shape == draws["log_rate"].shape == (4000, 4)
    assert_matches_posterior(draws["rate"])


def test_predict_matches_negative_binomial(fit):
    zero_fractions = (fit.predict(draws=4000)["counts"] == 0).double().mean(0)
    np.testing.assert_allclose(zero_fractions, stats.nbinom.pmf(0, 0.5 + COUNTS.numpy(), 2 / 3), atol=0.03)


@pytest.mark.parametrize("parallel", [False, True])
def test_stock_predictive_draws_from_chains(fit, parallel):
    torch.manual_seed(0)
    draw_count = 4000 if parallel else 500
    predictive = Predictive(
        fit.model, guide=fit.guide, num_samples=draw_count, parallel=parallel, return_sites=["rate"]
    )
    rates = predictive(COUNTS)["rate"].reshape(draw_count, 4)
    stored = torch.from_numpy(fit.to_arviz(groups="posterior")["posterior"]["rate"].values)
    assert torch.isin(rates.float(), stored).all() and len(rates.unique(dim=0)) > draw_count / 2
    if parallel:
        assert_matches_posterior(rates)


def test_importance_weights_against_guide_are_uniform(fit):
    for _ in range(3):
        guide_trace = pyro.poutine.trace(fit.guide).get_trace(COUNTS)
        model_trace = pyro.poutine.trace(pyro.poutine.replay(fit.model, guide_trace)).get_trace(COUNTS)
        assert float(model_trace.log_prob_sum() - guide_trace.log_prob_sum()) == pytest.approx(0, abs=1e-5)


def test_summary_matches_arviz(fit):
    export, summary = fit.to_arviz(groups="posterior"), fit.summary(sites="rate")
    np.testing.assert_allclose(summary["r_hat"], az.rhat(export)["rate"], atol=1e-3)
    np.testing.assert_allclose(summary["ess_bulk"], az.ess(export)["rate"], rtol=0.1)
    np.testing.assert_allclose(
        summary["mean"], export["posterior"]["rate"].mean(["chain", "draw"]), rtol=1e-4
    )
    assert "HMC, 32 chains" in str(fit) and "max R-hat" in str(fit.diagnose())


@pytest.mark.parametrize("draw_count", [None, 2048])
def test_export_aligns_groups_with_sample_stats(fit, draw_count):
    export = fit.to_arviz(draw_count)
    rates, sample_stats = export["posterior"]["rate"].values.astype(float), export["sample_stats"]
    assert rates.shape[0] == 32 and rates.shape[1] == (64 if draw_count else fit.diagnose().draws // 32)
    assert {"diverging", "energy", "lp", "step_size"} <= set(sample_stats.data_vars)
    log_likelihood = stats.poisson.logpmf(COUNTS.numpy(), rates)
    np.testing.assert_allclose(export["log_likelihood"]["counts"], log_likelihood, atol=1e-4)
    log_density = (log_likelihood + stats.gamma.logpdf(rates, 0.5) + np.log(rates)).sum(-1)
    np.testing.assert_allclose(sample_stats["lp"], log_density, atol=1e-3)
    assert float((sample_stats["energy"] + sample_stats["lp"]).mean()) == pytest.approx(4 / 2, abs=0.15)


def test_thinning_keeps_divergences(fit):
    diverging = torch.zeros_like(fit._chains.sample_stats["diverging"])
    diverging[3, 1] = diverging[5, -1] = True
    chains = replace(fit._chains, sample_stats={"diverging": diverging})
    assert thin_chains(chains, 32 * 10)[1]["diverging"].nonzero().tolist() == [[3, 0], [5, 9]]


@pytest.mark.parametrize(("shape", "expected"), [((4, 1000), 4), ((512, 16), 64), ((6, 2), 3), ((7, 2), 1)])
def test_exported_chains_do_not_outnumber_draws(shape, expected):
    assert select_export_chain_count(*shape) == expected


@pytest.mark.parametrize("method", ["svi", "hmc"])
@pytest.mark.filterwarnings("ignore::ppgen.UntrustedFitWarning")
def test_export_passes_arviz_shape_validation(fit, method, monkeypatch):
    fit = fit if method == "hmc" else ppgen.fit(model, "full_rank", **OPTIONS)
    export = fit.to_arviz(256, groups="posterior")
    monkeypatch.setattr(logging.Logger, "warning", lambda _, message, *args: pytest.fail(message))
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert np.isfinite(az.summary(export)["r_hat"].astype(float)).all()
    assert fit.method == method and export["posterior"]["rate"].size == 256 * 4


def test_load_restores_chains_without_sampling(fit, tmp_path, monkeypatch):
    fit.save(tmp_path / "fit.ppgen")
    monkeypatch.delattr(Sampler, "run")
    loaded = ppgen.load(tmp_path / "fit.ppgen", model, data=COUNTS)
    assert loaded.method == "hmc" and str(loaded) == str(fit)
    assert torch.equal(loaded.sample(100, seed=1)["rate"], fit.sample(100, seed=1)["rate"])
    assert loaded.summary().equals(fit.summary())


def test_log_evidence_matches_closed_form(fit):
    diagnosis, expected = fit.diagnose(), stats.nbinom.logpmf(COUNTS.numpy(), 0.5, 0.5).sum()
    assert diagnosis.log_evidence == pytest.approx(expected, abs=0.06) and diagnosis.elbo < expected - 0.2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"outcome": Outcome.STILL_IMPROVING}, "did not converge.*'rate' has R-hat"),
        ({"outcome": Outcome.STILL_IMPROVING, "divergence_rate": 0.03}, "3.0% of HMC's transitions diverged"),
        ({"outcome": Outcome.INTERRUPTED}, "interrupted"),
    ],
)
def test_unconverged_chains_are_not_ok(fit, changes, message):
    chains = replace(fit._chains, **changes)
    chains = replace(chains, convergence=replace(chains.convergence, r_hat=chains.convergence.r_hat + 0.5))
    unconverged = type(fit)(fit._pair, fit._config, fit.history, is_seeded=True, chains=chains)
    with pytest.warns(ppgen.UntrustedFitWarning, match=message):
        unconverged.sample(10)
    assert not unconverged.diagnose().ok and unconverged.diagnose().log_evidence is None


def test_plot_shows_chains(fit):
    figure = fit.plot()
    assert [axes.get_title() for axes in figure.axes] == ["log density by chain", "rate", "log_rate"]
    assert len(figure.axes[0].lines) == 16
    plt.close(figure)


def test_heavy_tails_are_named(fit):
    convergence = replace(fit._chains.convergence, sd_error=fit._chains.convergence.sd_error + 0.3)
    chains = replace(fit._chains, outcome=Outcome.STILL_IMPROVING, convergence=convergence)
    unconverged = type(fit)(fit._pair, fit._config, fit.history, is_seeded=True, chains=chains)
    assert "sd of 'rate' cannot be estimated" in unconverged.diagnose().headline
