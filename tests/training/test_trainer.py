import random

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.distributions import constraints
from pyro.infer.autoguide import AutoMultivariateNormal
from torch import nn

from ppgen.training.history import Outcome
from ppgen.training.step_runner import StepRunner
from tests.training.normal_mean import assert_posterior, guide, log_evidence, model, posterior, quick_fit


def test_defaults_recover_normal_posterior_and_evidence():
    y = 3 + torch.randn(50)
    fit = quick_fit(data=y)
    assert (fit.history.outcome, fit.finished) == (Outcome.CONVERGED, True)
    assert_posterior(fit, y)
    assert -fit.losses[-500:].mean().item() == pytest.approx(log_evidence(y), abs=0.05)


def test_defaults_recover_gamma_posterior():
    def poisson_model(y):
        rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Poisson(rate), obs=y)

    def gamma_guide(y):
        pyro.sample("rate", dist.Gamma(*pyro.param("ab", torch.ones(2), constraints.positive)))

    fitted, exact = (
        dist.Gamma(*quick_fit(poisson_model, gamma_guide, data=[3, 5, 2, 4]).params["ab"]),
        dist.Gamma(16.0, 5.0),
    )
    assert torch.distributions.kl_divergence(fitted, exact) < 0.03


def test_defaults_recover_correlated_posterior():
    def regression(X, y):
        w = pyro.sample("w", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(X @ w, 1.0), obs=y)

    X = torch.randn(40, 1) + 0.4 * torch.randn(40, 2)
    y = X.sum(1) + torch.randn(40)
    covariance = (X.T @ X + torch.eye(2)).inverse()
    fitted = quick_fit(regression, AutoMultivariateNormal, data=(X, y)).guide.get_posterior()
    exact = dist.MultivariateNormal(covariance @ X.T @ y, covariance)
    assert torch.distributions.kl_divergence(fitted, exact) < 0.02


def test_score_function_gradients_recover_discrete_posterior():
    def bernoulli_model(y):
        pyro.sample("y", dist.Normal(pyro.sample("z", dist.Bernoulli(0.3)), 1.0), obs=y)

    def bernoulli_guide(y):
        pyro.sample("z", dist.Bernoulli(logits=pyro.param("logit", torch.tensor(0.0))))

    exact = torch.tensor(0.3).logit().item() + 1.5
    assert quick_fit(bernoulli_model, bernoulli_guide, data=torch.tensor(2.0)).params[
        "logit"
    ] == pytest.approx(exact, abs=0.25)


def test_distant_initialization_does_not_stop_early():
    y = 100 + torch.randn(5)
    fit = quick_fit(data=(y, 1000.0))
    assert fit.history.outcome is Outcome.CONVERGED
    assert_posterior(fit, y, 1000.0)


def test_insufficient_steps_report_still_improving():
    fit = quick_fit(data=100 + torch.randn(5), steps=300)
    assert fit.losses.shape == (300,)
    assert "still improving" in str(fit.history)


@pytest.mark.parametrize("steps", [1, 2, 3, 4, 7, 1030])
def test_step_count_is_exact(steps):
    fit = quick_fit(data=torch.randn(5), steps=steps)
    assert fit.losses.shape == (steps,)
    assert fit.losses.isfinite().all()
    assert fit.params["loc"] != 0


def test_epochs_determine_step_count():
    assert len(quick_fit(data=torch.randn(50), batch_size=20, epochs=3).losses) == 8


def test_seed_is_reproducible_and_preserves_generators_and_store():
    y = torch.randn(30)
    pyro.param("loc", torch.tensor(7.0))
    before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    first, repeated, other = (quick_fit(data=y, steps=60, batch_size=8, seed=seed) for seed in (1, 1, 2))
    assert torch.equal(first.losses, repeated.losses)
    assert first.params == repeated.params
    assert not torch.equal(first.losses, other.losses)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert random.getstate() == before[1]
    assert (np.random.get_state()[1] == before[2]).all()
    assert dict(pyro.get_param_store().items()) == {"loc": 7}


def test_progress_and_validation_do_not_change_losses(capsys):
    y = torch.randn(30)
    baseline = quick_fit(data=y, steps=100)
    assert capsys.readouterr().err == ""
    assert torch.equal(quick_fit(data=y, steps=100, progress=True).losses, baseline.losses)
    assert "step" in capsys.readouterr().err
    assert torch.equal(quick_fit(data=y, steps=100, validation=torch.randn(9)).losses, baseline.losses)


def test_keyboard_interrupt_returns_partial_fit(monkeypatch):
    y, run = 5 + torch.randn(30), StepRunner.run

    def run_and_interrupt(runner, count):
        run(runner, min(count, 400 - runner.executors[0].step_count))
        if runner.executors[0].step_count == 400:
            raise KeyboardInterrupt

    monkeypatch.setattr(StepRunner, "run", run_and_interrupt)
    fit = quick_fit(data=y, steps=100_000)
    assert (len(fit.losses), fit.finished) == (400, False)
    assert "interrupted" in str(fit.history)
    assert fit.sample(200)["mu"].mean() == pytest.approx(posterior(y)[0], abs=0.5)
    assert not pyro.get_param_store().keys()


def point_estimate(y):
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(pyro.param("mean", torch.tensor(0.0)), 1.0), obs=y)


@pytest.mark.parametrize("steps", [500, None])
def test_best_validation_parameters_are_restored(steps):
    """Training moves the mean from 0 to 6, past the validation data at 3."""
    fit = quick_fit(
        point_estimate, lambda y: None, data=[6.0] * 10, validation=[3.0] * 4, steps=steps, lr=0.02
    )
    mean, validation_losses = fit.params["mean"], fit.history.validation
    assert mean == pytest.approx(3, abs=0.3)
    assert min(validation_losses.values()) == pytest.approx(
        -10 * dist.Normal(mean, 1.0).log_prob(torch.tensor(3.0)).item()
    )
    assert f"step {min(validation_losses, key=validation_losses.get)}" in str(fit.history)


def test_validation_restores_network_weights_and_running_statistics():
    network = nn.Sequential(nn.Linear(5, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 1))

    def regression(x, y):
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(pyro.module("network", network)(x)[:, 0], 1.0), obs=y)

    train, (x, y) = ((torch.randn(20, 5), torch.randn(20)) for _ in range(2))
    validation_losses = quick_fit(
        regression, lambda x, y: None, data=train, validation=(x, y), steps=200
    ).history.validation
    assert network.training
    restored = -dist.Normal(network.eval()(x)[:, 0], 1.0).log_prob(y).sum().item()
    assert restored == pytest.approx(min(validation_losses.values()), rel=1e-4)
    assert restored < validation_losses[200] - 0.1


def test_validation_fraction_is_held_out():
    fit = quick_fit(point_estimate, lambda y: None, data=torch.zeros(40), validation=0.25, steps=20)
    assert fit.losses[0] == pytest.approx(30 * 0.918939)
    with pytest.raises(ValueError, match=r"validation=1\.5 cannot be split"):
        quick_fit(data=torch.zeros(40), validation=1.5)


@pytest.mark.parametrize("compile", [False, "replay"])
@pytest.mark.parametrize("optimizer", [None, torch.optim.RMSprop])
def test_overflowing_step_is_skipped(compile, optimizer):
    y = torch.cat([2 + torch.zeros(49), torch.tensor([1e25])])
    fit = quick_fit(data=y, batch_size=5, steps=200, compile=compile, optimizer=optimizer, lr=0.1)
    assert fit.losses.isnan().sum() == 20
    assert fit.params["loc"] == pytest.approx(2, abs=0.3)
    assert "skipped 20" in str(fit.history)


@pytest.mark.parametrize("compile", [False, "replay"])
@pytest.mark.parametrize("optimizer", [None, torch.optim.RMSprop])
def test_divergence_names_site_and_restores_last_finite_state(compile, optimizer):
    def unconstrained_scale(y):
        pyro.sample("y", dist.Normal(0.0, pyro.param("sd", torch.tensor(1.0))), obs=y)

    with pytest.warns(RuntimeWarning, match="site 'y'") as caught:
        options = {"lr": 0.07, "compile": compile, "optimizer": optimizer}
        fit = quick_fit(unconstrained_scale, lambda y: None, data=torch.tensor(0.0), **options)
    assert caught[0].filename.endswith("normal_mean.py")
    assert (fit.history.outcome, fit.finished) == (Outcome.DIVERGED, False)
    assert fit.losses.isfinite().all()
    assert fit.losses[-1] == pytest.approx(fit.params["sd"].log().item() + 0.918939, abs=1e-3)


@pytest.mark.parametrize("steps", [5, None])
def test_fit_without_finite_step_raises(steps):
    with pytest.raises(ValueError, match=r"No step could be taken: site 'y'"):
        quick_fit(data=torch.tensor([1e25]), steps=steps)


@pytest.mark.parametrize("fails_once", [False, True])
def test_user_error_is_not_treated_as_overflow(fails_once):
    call_count = torch.zeros(())

    def failing_model(y):
        if call_count.add_(1) == 30 or (not fails_once and call_count > 30):
            raise ValueError("user error")
        model(y)

    with pytest.raises(ValueError, match="user error"):
        quick_fit(failing_model, guide, data=torch.randn(3), steps=100)
