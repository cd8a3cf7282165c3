"""`Fit.diagnose` on guides whose error against the posterior is known."""

import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoDelta, AutoNormal
from scipy import stats

import ppgen
from ppgen.inference.assessment.hmc_check import HmcCheck
from ppgen.inference.assessment.importance_sampler import ImportanceSampler
from tests import known_posteriors

Y = np.random.default_rng(0).normal(3, 2, 40)
SD = (len(Y) / 4 + 1 / 25) ** -0.5
MEAN = Y.sum() / 4 * SD**2


def fit_model(model, guide=None, data=Y, **options):
    return ppgen.fit(model, guide, data=data, seed=0, compile="replay", progress=False, **options)


def model(y):
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mu, 2.0), obs=y)


def fit_fixed_guide(shift=0.0, scale=1.0):
    """Fit a guide that is the posterior, shifted by `shift` sds and with its sd multiplied by `scale`."""

    def guide(y):
        offset = 1e-9 * pyro.param("offset", torch.tensor(0.0))
        pyro.sample("mu", dist.Normal(MEAN + shift * SD + offset, scale * SD))

    return fit_model(model, guide, steps=200)


def test_exact_guide_statistics_match_closed_form():
    diagnosis = fit_fixed_guide().diagnose()
    assert diagnosis.ok and diagnosis.converged and diagnosis.ess > 0.99 * diagnosis.draws
    log_evidence = stats.multivariate_normal.logpdf(Y, cov=25 + 4 * np.eye(len(Y)))
    assert (diagnosis.log_evidence, diagnosis.elbo) == pytest.approx((log_evidence, log_evidence), abs=0.01)
    expected = stats.norm.logpdf(Y, MEAN, 2).sum() - len(Y) * SD**2 / 8
    assert diagnosis.elbo_by_site["y"] == pytest.approx(expected, abs=0.06)


def test_trained_user_guide_is_ok():
    def guide(y):
        loc, log_scale = pyro.param("loc", torch.tensor(0.0)), pyro.param("log_scale", torch.tensor(0.0))
        pyro.sample("mu", dist.Normal(loc, log_scale.exp()))

    fit = fit_model(model, guide)
    assert fit.params["loc"] == pytest.approx(MEAN, abs=0.15 * SD) and fit.diagnose().ok


@pytest.mark.parametrize(
    "perturbation", [{"scale": 1 / 3}, {"scale": 0.68}, {"scale": 1.35}, {"shift": 0.32}, {"shift": 6}]
)
def test_shifted_or_scaled_guide_is_not_ok(perturbation):
    diagnosis = fit_fixed_guide(**perturbation).diagnose()
    assert diagnosis.converged and not diagnosis.ok and "'mu'" in diagnosis.headline


@pytest.mark.parametrize(
    ("posterior", "guide"),
    [
        (known_posteriors.correlated_regression, "diagonal"),
        (known_posteriors.correlated_regression, AutoNormal),
        (known_posteriors.funnel, AutoNormal),
        (known_posteriors.centred_eight_schools, AutoNormal),
        (known_posteriors.correlated_regression, AutoDelta),
    ],
)
def test_misspecified_guide_family_is_not_ok(posterior, guide):
    reference = posterior()
    fit = fit_model(reference.model, guide, reference.data)
    assert max(reference.compute_errors(fit.sample(4000))) > 0.25
    assert fit.diagnose().converged and not fit.diagnose().ok


@pytest.mark.parametrize(("guide", "steps"), [(None, 2), (AutoNormal, 30)])
def test_unconverged_fit_is_not_ok(guide, steps):
    reference = known_posteriors.gaussian_hierarchy()
    fit = fit_model(reference.model, guide, reference.data, steps=steps)
    assert max(reference.compute_errors(fit.sample(1000))) > 0.3 and not fit.diagnose().ok


@pytest.mark.parametrize("site", ["flat", "penalty"])
def test_improper_prior_omits_log_evidence(site):
    def improper_model(y):
        mu = pyro.sample("flat", dist.Normal(0.0, 1.0).mask(site != "flat"))
        if site == "penalty":
            pyro.factor("penalty", -(mu**2))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(mu, 2.0), obs=y)

    diagnosis = fit_model(improper_model).diagnose()
    assert diagnosis.ok and diagnosis.log_evidence is None
    assert f"'{site}' is a flat prior or a factor" in str(diagnosis)


def test_failed_verdict_appears_in_repr_summary_and_export():
    fit = fit_fixed_guide(scale=1 / 3)
    assert "NOT OK" in str(fit) and "NOT OK" in str(fit.diagnose())
    with pytest.warns(ppgen.UntrustedFitWarning, match="'mu'") as caught:
        assert "NOT OK" in str(fit.summary())
    assert caught[0].filename == __file__
    with pytest.warns(ppgen.UntrustedFitWarning, match="'mu'"):
        assert "NOT OK" in fit.to_arviz(10)["posterior"].attrs["verdict"]


@pytest.mark.filterwarnings("error::ppgen.UntrustedFitWarning")
def test_ok_fit_emits_no_warning():
    fit = fit_fixed_guide()
    assert "verdict: ok" in str(fit) and "NOT OK" not in str(fit.summary())
    assert len(fit.sample(5)["mu"]) == len(fit.predict(draws=5)["y"]) == 5


def fit_fixed_distribution(posterior_model, distribution):
    def guide(*_):
        offset = dist.transforms.AffineTransform(1e-12 * pyro.param("offset", torch.tensor(0.0)), 1.0)
        pyro.sample("z", dist.TransformedDistribution(distribution, [offset]))

    return fit_model(posterior_model, guide, data=None, steps=200)


def make_mixture(weights, scale=0.3):
    return dist.MixtureSameFamily(
        dist.Categorical(torch.tensor(weights)), dist.Normal(torch.tensor([-2.0, 2.0]), scale)
    )


def bimodal_model():
    z = pyro.sample("z", dist.Normal(0.0, 3.0).mask(False))
    pyro.factor("density", make_mixture([0.3, 0.7]).log_prob(z))


@pytest.mark.parametrize("options", [{"method": "svi"}, {"guide": "full_rank"}, {"steps": 4}])
def test_automatic_guide_in_one_of_two_modes_is_not_ok(options):
    fit = fit_model(bimodal_model, data=None, **options)
    assert not fit.diagnose().ok and fit.diagnose().log_evidence is None


def test_user_guide_is_ok_only_if_it_covers_both_modes():
    one_mode = fit_fixed_distribution(bimodal_model, dist.Normal(2.0, 0.3)).diagnose()
    assert one_mode.ess > 0.99 * one_mode.draws and not one_mode.ok and "2 modes" in one_mode.headline
    assert one_mode.mode_weights == pytest.approx((0.7, 0.3), abs=0.03)
    assert fit_fixed_distribution(bimodal_model, make_mixture([0.3, 0.7])).diagnose().ok


def test_default_fit_repairs_bimodal_posterior():
    fit = fit_model(bimodal_model, data=None)
    assert fit.diagnose().ok and (fit.sample(4000)["z"] > 0).double().mean() == pytest.approx(0.7, abs=0.04)


def test_missed_skew_is_not_ok():
    """The guide has the mean and the sd of the posterior, a Gumbel distribution."""
    posterior = dist.Gumbel(0.0, 1.0)
    fit = fit_fixed_distribution(
        lambda: pyro.sample("z", posterior), dist.Normal(posterior.mean, posterior.stddev)
    )
    diagnosis = fit.diagnose()
    assert diagnosis.shifts.max_size < 0.15 and "tail of 'z'" in diagnosis.headline


def test_heavy_tails_are_ok_only_if_guide_has_them():
    def student_model():
        pyro.sample("z", dist.StudentT(2.5))

    assert not fit_fixed_distribution(student_model, dist.Normal(0.0, 1.3)).diagnose().ok
    assert fit_fixed_distribution(student_model, dist.StudentT(2.5)).diagnose().ok
    assert not fit_model(lambda: pyro.sample("z", dist.StudentT(1.0)), "full_rank", data=None).diagnose().ok


def test_guide_with_half_of_support_is_not_ok():
    """Its importance weights are exactly uniform."""
    diagnosis = fit_fixed_distribution(
        lambda: pyro.sample("z", dist.Normal(0.0, 1.0)), dist.HalfNormal(1.0)
    ).diagnose()
    assert diagnosis.ess > 0.99 * diagnosis.draws and not diagnosis.ok and diagnosis.log_evidence is None


@pytest.mark.parametrize(("first_shift", "is_ok"), [(0.07, True), (0.22, False)])
def test_one_shifted_entry_among_many_decides_verdict(first_shift, is_ok):
    loc = torch.tensor([first_shift] + [0.07] * 499)
    posterior = dist.Normal(torch.zeros(500), 1.0).to_event(1)
    diagnosis = fit_fixed_distribution(
        lambda: pyro.sample("z", posterior), dist.Normal(loc, 1.0).to_event(1)
    ).diagnose()
    assert diagnosis.ok == is_ok


def test_error_in_deterministic_site_is_not_ok():
    """The guide has the right marginals. It misses a weak correlation, which narrows their sum."""
    covariance = 0.97 * torch.eye(30) + 0.03

    def summed_model():
        z = pyro.sample("z", dist.MultivariateNormal(torch.zeros(30), covariance))
        pyro.deterministic("total", z.sum())

    fit = fit_fixed_distribution(summed_model, dist.Normal(torch.zeros(30), 1.0).to_event(1))
    assert "sd of 'total'" in fit.diagnose().headline


@pytest.mark.parametrize("method", ["sample", "predict"])
def test_draws_of_distant_guide_warn_once_without_hmc(method, monkeypatch):
    fit = fit_fixed_guide(shift=50)
    with monkeypatch.context() as patch, warnings.catch_warnings(record=True, action="always") as caught:
        patch.delattr(HmcCheck, "run")
        getattr(fit, method)(draws=10)
    assert [(warning.category, warning.filename) for warning in caught] == [
        (ppgen.UntrustedFitWarning, __file__)
    ]
    assert "mean of 'mu'" in fit.diagnose().headline and "inf " not in str(fit.diagnose())


def test_gaussian_posterior_is_verified_without_hmc(monkeypatch):
    monkeypatch.delattr(HmcCheck, "run")
    fit = fit_model(model)
    assert fit.method == "svi" and fit.diagnose().ok


def test_interrupt_during_verification_returns_unfinished_fit(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(ImportanceSampler, "sample", interrupt)
        fit = fit_model(model)
    with pytest.warns(ppgen.UntrustedFitWarning, match="interrupted"):
        assert not fit.finished and fit.sample()["mu"].mean() == pytest.approx(MEAN, abs=0.15 * SD)


def test_program_with_varying_sites_is_sampled_with_warning():
    def branching_model(loc=0.0):
        if pyro.sample("a", dist.Normal(loc, 1.0)) > 0:
            pyro.sample("b", dist.Normal(0.0, 1.0))

    def guide():
        branching_model(pyro.param("loc", torch.tensor(0.0)))

    fit = fit_model(branching_model, guide, data=None, steps=20)
    with pytest.warns(ppgen.UntrustedFitWarning, match="cannot be assessed"):
        assert fit.sample(50, sites="a")["a"].shape == (50,)
