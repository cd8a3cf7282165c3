"""`ppgen.fit` with no guide, against known posteriors."""

import signal

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.distributions import constraints
from pyro.infer import Predictive, Trace_ELBO, TraceMeanField_ELBO
from scipy import stats

import ppgen
from ppgen.inference.automatic.config import SEARCH_CONFIG
from ppgen.inference.automatic.search import GaussianSearch
from ppgen.program.checks import InvalidInputError
from ppgen.program.log_density import LogDensity
from tests import known_posteriors
from tests.known_posteriors import KnownPosterior

Y = np.random.default_rng(0).normal(3, 2, 40)
#: The posterior of mu under a Normal(0, 5) prior and noise of sd 2.
MU_MOMENTS = Y.sum() / 4 / (len(Y) / 4 + 1 / 25), (len(Y) / 4 + 1 / 25) ** -0.5
LOG_EVIDENCE = stats.multivariate_normal.logpdf(Y, cov=25 + 4 * np.eye(len(Y)))


def run_fit(model, guide=None, data=Y, **options):
    return ppgen.fit(model, guide, data=data, seed=0, compile="replay", progress=False, **options)


def assert_matches_posterior(known, guide=None, max_sd_error=0.1, **options):
    fit = run_fit(known.model, guide, known.data, **options)
    mean_error, sd_error = known.compute_errors(fit.sample(8000))
    assert mean_error < 0.1 and sd_error < max_sd_error
    assert fit.diagnose().ok, fit.diagnose()
    return fit


def normal_mean(y):
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mu, 2.0), obs=y)


def random_effects(y):
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    with pyro.plate("rows", len(y)):
        effect = pyro.sample("effect", dist.Normal(mu, 2**0.5))
        pyro.sample("y", dist.Normal(effect, 2**0.5), obs=y)


EFFECT_MOMENTS = {"mu": MU_MOMENTS, "effect": ((MU_MOMENTS[0] + Y) / 2, np.sqrt(1 + MU_MOMENTS[1] ** 2 / 4))}


@pytest.mark.parametrize("posterior", known_posteriors.POSTERIOR_FACTORIES)
def test_known_posteriors(never_loops, posterior):
    assert_matches_posterior(posterior(), max_sd_error=0.2 if posterior is known_posteriors.banana else 0.1)


@pytest.mark.parametrize(
    ("kind", "known"),
    [
        ("full_rank", known_posteriors.correlated_regression()),
        ("low_rank", KnownPosterior(random_effects, {"y": Y}, EFFECT_MOMENTS)),
        ("diagonal", known_posteriors.correlated_regression(correlation=0.0)),
        ("flow", known_posteriors.separated_logistic()),
    ],
)
def test_guide_kind_matches_posterior(kind, known):
    assert f"automatic, {kind}" in str(assert_matches_posterior(known, kind))


def test_unknown_kind_and_discrete_latent_raise():
    with pytest.raises(ValueError, match=r"guide must be one of .*; got 'dense'"):
        run_fit(normal_mean, "dense")
    with pytest.raises(InvalidInputError, match="'coin' is discrete"):
        run_fit(lambda: pyro.sample("coin", dist.Bernoulli(0.5)), data=None)


@pytest.mark.parametrize("vectorized", [False, True])
def test_stock_pyro_accepts_fitted_pair(vectorized):
    fit = run_fit(random_effects)
    y = torch.tensor(Y)
    # The guide is exact, so that every particle's ELBO is the log evidence.
    elbo = Trace_ELBO(num_particles=5, vectorize_particles=vectorized)
    assert -elbo.loss(fit.model, fit.guide, y) == pytest.approx(LOG_EVIDENCE, abs=0.05)
    draws = Predictive(fit.model, guide=fit.guide, num_samples=600, parallel=vectorized)(y)
    assert (
        max(
            KnownPosterior(random_effects, {}, EFFECT_MOMENTS).compute_errors(
                {k: v.squeeze() for k, v in draws.items()}
            )
        )
        < 0.16
    )


@pytest.mark.parametrize("vectorized", [False, True])
def test_guide_log_prob_includes_jacobians(vectorized):
    def model(y):
        rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
        with pyro.plate("coins", 2):
            pyro.sample("y", dist.Binomial(50, pyro.sample("bias", dist.Beta(1.0, 1.0))), obs=y)
        pyro.sample("count", dist.Poisson(rate), obs=torch.tensor(30.0))

    y = torch.tensor([10.0, 35.0])
    fit, exact = run_fit(model, data=y), stats.nbinom.logpmf(30, 2, 0.5) - 2 * np.log(51)
    elbo = Trace_ELBO(num_particles=200, vectorize_particles=vectorized)
    assert -elbo.loss(fit.model, fit.guide, y) == pytest.approx(exact, abs=0.06)
    assert fit.diagnose().log_evidence == pytest.approx(exact, abs=0.02)


def test_model_parameters_maximize_marginal_likelihood():
    def model(y):
        loc = pyro.param("loc", torch.tensor(0.0))
        scale = pyro.param("scale", torch.tensor(1.0), constraint=constraints.positive)
        with pyro.plate("rows", len(Y)):
            pyro.sample("y", dist.Normal(pyro.sample("effect", dist.Normal(loc, scale)), 1.0), obs=y)

    fit = run_fit(model)
    assert fit.params["loc"] == pytest.approx(Y.mean(), abs=0.01)
    assert fit.params["scale"] == pytest.approx(np.sqrt(Y.var() - 1), abs=0.01)
    assert Predictive(fit.model, num_samples=100)(None)["y"].mean() == pytest.approx(Y.mean(), abs=0.1)
    assert not pyro.get_param_store().keys()


def masked_model(y):
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    with pyro.plate("rows", len(y)), pyro.poutine.mask(mask=~y.isnan()):
        pyro.sample("y", dist.Normal(mu, 2.0), obs=y)


def obs_mask_model(y):
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mu, 2.0), obs=y, obs_mask=~y.isnan())


def test_masked_rows_do_not_affect_posterior():
    y = np.r_[np.nan, Y, np.nan]
    fit = assert_matches_posterior(KnownPosterior(masked_model, {"y": y}, {"mu": MU_MOMENTS}))
    assert fit.diagnose().log_evidence == pytest.approx(LOG_EVIDENCE, abs=0.02)


def test_obs_mask_imputes_missing_values():
    fit = assert_matches_posterior(
        KnownPosterior(obs_mask_model, {"y": np.r_[np.nan, Y]}, {"mu": MU_MOMENTS})
    )
    assert fit.diagnose().log_evidence == pytest.approx(LOG_EVIDENCE, abs=0.05)
    y = fit.sample(4000)["y"]
    assert (y[:, 0].mean(), y[:, 0].std()) == pytest.approx(
        (MU_MOMENTS[0], np.hypot(2, MU_MOMENTS[1])), abs=0.1
    )
    np.testing.assert_allclose(y[0, 1:], Y, rtol=1e-6)


def test_subsampled_plate_uses_all_rows():
    def model(y):
        mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
        with pyro.plate("rows", len(y), subsample_size=8) as rows:
            effect = pyro.sample("effect", dist.Normal(mu, 2**0.5))
            pyro.sample("y", dist.Normal(effect, 2**0.5), obs=y[rows])

    fit = assert_matches_posterior(KnownPosterior(model, {"y": Y}, EFFECT_MOMENTS))
    assert fit.diagnose().log_evidence == pytest.approx(LOG_EVIDENCE, abs=0.05)


@pytest.mark.parametrize(
    "option", [{"batch_size": 20}, {"loss": Trace_ELBO(4)}, {"loss": TraceMeanField_ELBO()}]
)
@pytest.mark.filterwarnings("ignore:Failed to verify mean field")
def test_training_options_use_warm_start(option):
    fit = assert_matches_posterior(
        KnownPosterior(normal_mean, {"y": Y}, {"mu": MU_MOMENTS}), steps=300, **option
    )
    assert len(fit.losses) == 300


@pytest.mark.parametrize("steps", [1, 3, 40])
@pytest.mark.parametrize("posterior", [known_posteriors.simplex, known_posteriors.centred_eight_schools])
def test_steps_sets_total_step_count(posterior, steps):
    known = posterior()
    assert run_fit(known.model, data=known.data, steps=steps).losses.shape == (steps,)


ONES = torch.ones(len(Y), 1)
IDENTITY = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
IDENTITY.weight.fill_(1.0)
MEAN_FUNCTIONS = {
    "a float32 tensor": lambda mu: ONES @ mu[None],
    "a float32 module": lambda mu: IDENTITY(mu[None]),
    "a branch": lambda mu: mu if mu > 0 else -mu.abs(),
    "numpy": lambda mu: mu + np.zeros_like(mu.detach().numpy()).item(),
}


@pytest.mark.parametrize("mean", MEAN_FUNCTIONS)
def test_models_without_float64_or_vmap_support(mean):
    def model(y):
        mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(MEAN_FUNCTIONS[mean](mu), 2.0), obs=y)

    fit = assert_matches_posterior(KnownPosterior(model, {"y": Y}, {"mu": MU_MOMENTS}))
    assert fit.predict(draws=200)["y"].mean() == pytest.approx(MU_MOMENTS[0], abs=0.1)
    assert torch.get_default_dtype() is torch.float32


@pytest.mark.parametrize("completed_calls", [0, 3, 30, 60])
def test_keyboard_interrupt_returns_partial_fit(monkeypatch, completed_calls):
    call_indices, value_and_grad = iter(range(10**6)), LogDensity.value_and_grad

    def raise_interrupt(*args):
        if next(call_indices) == completed_calls + len(SEARCH_CONFIG.initial_scales):
            raise KeyboardInterrupt
        return value_and_grad(*args)

    monkeypatch.setattr(LogDensity, "value_and_grad", raise_interrupt)
    known = known_posteriors.centred_eight_schools()
    fit = ppgen.fit(known.model, data=known.data, seed=0, compile=False, progress=False)
    assert not fit.finished and "interrupted" in fit.diagnose().headline
    assert fit.sample(10)["theta"].isfinite().all()


def make_hierarchy(prior_scale):
    def model(y):
        loc = pyro.param("loc", torch.tensor(0.0))
        scale = pyro.sample("scale", dist.HalfNormal(prior_scale))
        with pyro.plate("groups", len(y)):
            pyro.sample("y", dist.Normal(pyro.sample("effect", dist.Normal(loc, scale)), 10.0), obs=y)

    return model


@pytest.mark.parametrize("non_centred", [[], ["effect"]])
def test_interrupted_gaussian_stage_resumes_bitwise(monkeypatch, tmp_path, non_centred):
    model, options = make_hierarchy(5.0), {"data": Y[:6] - 3}
    iterate_steps, step_counts = GaussianSearch.iterate_steps, []

    def send_sigint(search, max_steps):
        step_counts.append(len(search.losses))
        for is_resumable in iterate_steps(search, max_steps):
            if list(search.density.layout.non_centred) == non_centred and len(search.losses) == 2:
                signal.raise_signal(signal.SIGINT)
            yield is_resumable

    with monkeypatch.context() as patch:
        patch.setattr(GaussianSearch, "iterate_steps", send_sigint)
        assert not run_fit(model, checkpoint=tmp_path / "run", **options).finished
        resumed = run_fit(model, checkpoint=tmp_path / "run", **options)
    assert step_counts[len(non_centred) * 2 + 1] == 2  # the step at which the search resumed
    expected = run_fit(model, **options)
    for actual in (resumed, run_fit(model, checkpoint=tmp_path / "run", **options)):
        torch.testing.assert_close(
            (actual.losses, actual.params), (expected.losses, expected.params), rtol=0, atol=0
        )


def test_gaussian_checkpoint_rejects_another_run(tmp_path):
    options = {"steps": 2, "checkpoint": tmp_path / "run"}
    run_fit(make_hierarchy(5.0), **options)
    contents = options["checkpoint"].read_bytes()
    for difference, prior_scale, change in [
        ("the model", 4.0, {}),
        ("data", 5.0, {"data": Y + 1}),
        ("guide", 5.0, {"guide": "diagonal"}),
        ("steps", 5.0, {"steps": 3}),
    ]:
        with pytest.raises(ppgen.BadFile, match=f"differ in {difference}"):
            run_fit(make_hierarchy(prior_scale), **options | change)
    assert options["checkpoint"].read_bytes() == contents
