"""A conditional model with one latent, against quadrature over it."""

import numpy as np
import pandas as pd
import pytest
import torch
from pyro.infer import Predictive
from sklearn.datasets import load_digits
from torch.distributions import Normal

import ppgen

FIT_OPTIONS = {"seed": 0, "progress": False, "compile": "replay"}
Z = torch.linspace(-7, 7, 1401)[:, None]
LOG_PRIOR = Normal(0, 1).log_prob(Z[:, 0]) + np.log(0.01)


@pytest.fixture(scope="module")
def scalar_model():
    """One latent, with weights such that y and x both depend strongly on z, and class 2 is rare."""
    torch.manual_seed(0)
    x, y = torch.randn(60, 1), torch.arange(60) % 3
    model = ppgen.ConditionalVAE(1, decoder=(), encoder=(8,), objective="elbo").fit(
        x, y, steps=5, **FIT_OPTIONS
    )
    model.label_predictor = torch.nn.Linear(1, 3)
    with torch.no_grad():
        model.label_predictor.weight.copy_(torch.tensor([[-2.0], [2.0], [6.0]]))
        model.label_predictor.bias.copy_(torch.tensor([0.0, 0.0, -16.0]))
        model.decoder[0].weight.copy_(torch.tensor([[1.0, 0.0, 0.5, 1.0], [0.0, 0.0, 0.0, 0.0]]))
    return model


def compute_log_joint(model, x):
    """log p(x|z,y) p(y|z) p(z) dz, by z, label and row."""
    rows = [model._make_likelihood(Z[:, None], torch.tensor([label])).log_prob(x) for label in range(3)]
    return torch.stack(rows, 1) + (model.label_predictor(Z).log_softmax(-1) + LOG_PRIOR[:, None])[..., None]


def test_bounds_and_log_prob_match_quadrature(scalar_model):
    x = torch.tensor([[-0.5], [1.0]])
    joint, labels = compute_log_joint(scalar_model, x), torch.arange(3)[:, None]
    log_q = scalar_model._make_posterior(x, labels).log_prob(Z[:, None, None]) + np.log(0.01)
    labelled = (log_q.exp() * (joint - log_q)).sum(0)
    label_probs = scalar_model.predict_proba(x).T
    unlabelled = (label_probs * (labelled - label_probs.log())).sum(0)
    scalar_model.particles = 200_000
    with scalar_model._enter_evaluation(0):
        torch.testing.assert_close(
            scalar_model._compute_bound(x, (labels,), 1.0), labelled, atol=0.05, rtol=0
        )
        torch.testing.assert_close(
            scalar_model._compute_class_bounds(x, 1.0)[1], unlabelled, atol=0.05, rtol=0
        )
    torch.testing.assert_close(
        scalar_model.log_prob(x, particles=20_000), joint.logsumexp((0, 1)), atol=0.03, rtol=0
    )
    torch.testing.assert_close(
        scalar_model.log_prob(x, [0, 1], 20_000), joint.logsumexp(0).diagonal(), atol=0.03, rtol=0
    )


@pytest.mark.parametrize("label", [0, 1, 2])
def test_conditional_and_interventional_means_match_quadrature(scalar_model, label):
    means = scalar_model.decode(Z, label)[:, 0]
    conditional_mean = (
        scalar_model.label_predictor(Z).detach().log_softmax(-1)[:, label] + LOG_PRIOR
    ).softmax(0) @ means
    interventional_mean = LOG_PRIOR.exp() @ means
    assert abs(conditional_mean - interventional_mean) > 0.5
    assert scalar_model.sample(8000, y=label, seed=0).mean() == pytest.approx(
        float(conditional_mean), abs=0.05
    )
    assert scalar_model.sample(8000, do=label, seed=0).mean() == pytest.approx(
        float(interventional_mean), abs=0.05
    )


def test_predictive_and_sample_joint_match_joint_distribution(scalar_model):
    weights = (scalar_model.label_predictor(Z).detach().log_softmax(-1) + LOG_PRIOR[:, None]).exp()
    draws = Predictive(scalar_model.model, num_samples=1)(rows=40_000)
    for x, y in ((draws["x"][0], draws["y"][0]), scalar_model.sample_joint(40_000)):
        torch.testing.assert_close(y.bincount(minlength=3) / len(y), weights.sum(0), atol=0.01, rtol=0)
        expected = weights[:, 0] @ scalar_model.decode(Z, 0)[:, 0] / weights[:, 0].sum()
        assert x[y == 0].mean() == pytest.approx(float(expected), abs=0.04)
    assert str(ppgen.graph(scalar_model.model)) == "p(x|z,y) p(y|z) p(z)"


def test_semi_supervised_fit_classifies_digits():
    digits = load_digits(n_class=4)
    x, names = digits.data > 8, np.array(["zero", "one", "two", "three"], dtype=object)[digits.target]
    partial_labels = np.where(np.arange(len(x)) < 60, names, None)
    model = ppgen.ConditionalVAE(4, hidden=(64,), objective="elbo").fit(
        x, partial_labels, steps=300, **FIT_OPTIONS
    )
    assert (model.predict(x[60:]) == names[60:]).mean() > 0.8
    assert (model.predict(model.sample(200, y="zero")) == "zero").mean() > 0.85


def test_missing_label_markers_give_identical_fits():
    x, y = torch.randn(40, 2), np.tile([0, 1, -1, -1], 10)
    with pytest.raises(ValueError, match="unlabelled=-1"):
        ppgen.ConditionalVAE().fit(x, y)
    variants = [
        (y, {"unlabelled": -1}),
        (np.where(y < 0, np.nan, y), {}),
        (pd.Series(y, dtype="Int64").mask(y < 0), {}),
    ]
    fits = [
        ppgen.ConditionalVAE(hidden=(4,)).fit(x, labels, steps=5, **options, **FIT_OPTIONS)
        for labels, options in variants
    ]
    assert all(torch.equal(fit.losses, fits[0].losses) and fit.classes == (0, 1) for fit in fits)
    assert ppgen.ConditionalVAE(hidden=(4,)).fit(x, y, unlabelled=None, steps=2, **FIT_OPTIONS).classes == (
        -1,
        0,
        1,
    )
    with pytest.raises(ValueError, match="7, which is not among the classes"):
        fits[0].sample(1, y=7)
