"""Posterior draws of enumerated sites, against sums over every joint state."""

import itertools

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import special, stats

import ppgen
from tests import known_posteriors

pytestmark = pytest.mark.usefixtures("never_loops")

DRAW_COUNT = 10_000
ENUMERATE = {"enumerate": "parallel"}
Y = np.array([0.2, 1.4, -0.6, 0.9])


def fit_model(model, data=Y):
    def with_continuous_latent(y):
        pyro.sample("unrelated", dist.Normal(0.0, 1.0))
        model(y)

    return ppgen.fit(with_continuous_latent, data=data, seed=0, compile=False, progress=False)


def assert_joint(draws, sizes, log_joint):
    """`draws` has a column for each variable, and `log_joint` takes one state of them all."""
    exact = special.softmax([log_joint(np.array(state)) for state in itertools.product(*map(range, sizes))])
    counts = np.bincount(np.ravel_multi_index(draws.long().T.numpy(), sizes), minlength=len(exact))
    assert np.all(abs(counts - DRAW_COUNT * exact) < 4.5 * np.sqrt(DRAW_COUNT * exact) + 2)


def test_mixture_with_continuous_latents():
    known = known_posteriors.enumerated_mixture()
    y = known.data["y"]
    share, shift = (
        g.reshape(-1, 1) for g in np.meshgrid(np.arange(0.005, 1, 0.01), np.arange(0.02, 6, 0.04))
    )
    shifted, unshifted = share * stats.norm.pdf(y, shift), (1 - share) * stats.norm.pdf(y)
    log_prior = stats.beta.logpdf(share, 2, 2) + stats.lognorm.logpdf(shift, 0.5, scale=np.e)
    weights = special.softmax(np.log(shifted + unshifted).sum(1) + log_prior[:, 0])
    fit = fit_model(known.model, known.data)
    np.testing.assert_allclose(
        fit.sample(4000)["moved"].mean(0), weights @ (shifted / (shifted + unshifted)), atol=0.035
    )
    # New rows are assigned by the mixture weights, regardless of their observations.
    new = fit.predict({"y": np.full(len(y), 9.0)}, 1000, sites="moved")["moved"]
    assert new.mean() == pytest.approx(known.moments["share"][0], abs=0.02)


def test_markov_chain():
    transition = np.array([[0.8, 0.2], [0.3, 0.7]])

    def model(y):
        state = 0
        for t in pyro.markov(range(len(y))):
            probs = torch.tensor(transition)[state]
            state = pyro.sample(f"state_{t}", dist.Categorical(probs), infer=ENUMERATE)
            pyro.sample(f"y_{t}", dist.Normal(1.0 * state, 0.8), obs=y[t])

    def log_joint(states):
        return (
            np.log(transition[np.r_[0, states[:-1]], states]).sum() + stats.norm.logpdf(Y, states, 0.8).sum()
        )

    draws = fit_model(model).sample(DRAW_COUNT)
    assert_joint(torch.stack([draws[f"state_{t}"] for t in range(4)], 1), [2] * 4, log_joint)


def test_global_and_local_sites():
    probabilities = np.array([0.1, 0.5, 0.9])

    def model(y):
        regime = pyro.sample("regime", dist.Categorical(torch.ones(3)), infer=ENUMERATE)
        with pyro.plate("rows", len(y)):
            moved = pyro.sample("moved", dist.Bernoulli(torch.tensor(probabilities)[regime]), infer=ENUMERATE)
            pyro.sample("y", dist.Normal(moved, 0.5), obs=y)

    def log_joint(state):
        return np.sum(
            stats.bernoulli.logpmf(state[1:], probabilities[state[0]]) + stats.norm.logpdf(Y, state[1:], 0.5)
        )

    fit = fit_model(model)
    draws = fit.sample(DRAW_COUNT)
    assert_joint(torch.column_stack([draws["regime"], draws["moved"]]), [3, 2, 2, 2, 2], log_joint)
    new = fit.predict({"y": np.zeros(7)}, DRAW_COUNT, sites=["regime", "moved"])
    assert new["moved"].shape == (DRAW_COUNT, 7)
    np.testing.assert_allclose(
        new["regime"].bincount() / DRAW_COUNT, draws["regime"].bincount() / DRAW_COUNT, atol=0.025
    )


@pytest.mark.parametrize("rows", [1, 3])
def test_one_hot_sites(rows):
    probabilities, centres = np.array([0.2, 0.3, 0.5]), np.array([-1.0, 0.0, 1.0])

    def model(y):
        with pyro.plate("rows", len(y)):
            component = pyro.sample(
                "component", dist.OneHotCategorical(torch.tensor(probabilities)), infer=ENUMERATE
            )
            pyro.sample("y", dist.Normal(component @ torch.tensor(centres), 1.0), obs=y)

    component = fit_model(model, Y[:rows]).sample(DRAW_COUNT)["component"]
    assert component.shape == (DRAW_COUNT, rows, 3) and (component.sum(-1) == 1).all()
    assert_joint(
        component.argmax(-1),
        [3] * rows,
        lambda s: np.sum(np.log(probabilities[s]) + stats.norm.logpdf(Y[:rows], centres[s])),
    )


def test_nested_plates():
    y = Y.reshape(2, 2)

    def model(y):
        with pyro.plate("groups", 2, dim=-2):
            high = pyro.sample("high", dist.Bernoulli(0.4), infer=ENUMERATE)
            with pyro.plate("members", 2, dim=-1):
                odd = pyro.sample("odd", dist.Bernoulli(0.3), infer=ENUMERATE)
                pyro.sample("y", dist.Normal(high - odd, 0.7), obs=y)

    def log_joint(state):
        high, odd = state[:2, None], state[2:].reshape(2, 2)
        prior = stats.bernoulli.logpmf(high, 0.4).sum() + stats.bernoulli.logpmf(odd, 0.3).sum()
        return prior + stats.norm.logpdf(y, high - odd, 0.7).sum()

    draws = fit_model(model, y).sample(DRAW_COUNT)
    assert_joint(torch.cat([draws["high"], draws["odd"].flatten(1)], 1), [2] * 6, log_joint)


def coin(y, strategy="parallel"):
    k = pyro.sample("k", dist.Bernoulli(0.3), infer={"enumerate": strategy})
    pyro.sample("y", dist.Normal(k, 1.0), obs=y)


def test_fully_enumerated_model():
    fit = ppgen.fit(coin, data={"y": torch.tensor(0.5)}, seed=0, progress=False)
    assert fit.losses.item() == pytest.approx(-dist.Normal(0, 1).log_prob(torch.tensor(0.5)).item())
    assert fit.sample(4000)["k"].mean() == pytest.approx(0.3, abs=0.03)


def test_sequential_enumeration_error_names_site():
    with pytest.raises(ValueError, match="Mark 'k' as 'parallel'"):
        ppgen.fit(coin, data={"y": torch.tensor(0.5), "strategy": "sequential"}, progress=False)
