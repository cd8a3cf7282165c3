"""Draws, summaries and plots of a fit."""

import io

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoDelta, AutoNormal
from scipy import stats

import ppgen
from tests import known_posteriors

matplotlib.use("Agg")

DATA = {"team": np.array(["$red_$", "blue", "blue", "blue"]), "y": np.array([1.0, 2.0, 3.0, 4.0])}


def model(team, y):
    price = pyro.sample("$price_$", dist.Normal(5.0, 2.0))
    pyro.deterministic("double", 2 * price)
    with pyro.plate("teams", 2, dim=-2):
        level = pyro.sample("level", dist.Normal(0.0, 1.0))
        with pyro.plate("seasons", 3):
            pyro.sample("form", dist.Normal(torch.zeros(4), 1.0).to_event(1))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(level[team, 0], 1.0), obs=y)


def fit_model(guide=None, seed=0, **options):
    return ppgen.fit(model, guide, data=DATA, seed=seed, compile=False, progress=False, **options)


@pytest.fixture(scope="module")
def fit():
    return fit_model()


@pytest.mark.parametrize("guide", [None, AutoNormal, AutoDelta])
@pytest.mark.parametrize("draws", [1, 2])
def test_draw_shapes_follow_plates_and_events(guide, draws):
    values = fit_model(guide, steps=2).sample(draws)
    shapes = {"$price_$": (), "double": (), "level": (2,), "form": (2, 3, 4)}
    assert {name: value.shape for name, value in values.items()} == {
        k: (draws, *v) for k, v in shapes.items()
    }
    assert {value.dtype for value in values.values()} == {torch.float32}
    torch.testing.assert_close(values["double"], 2 * values["$price_$"])


def test_seeded_draws_repeat_and_preserve_global_rng():
    state = torch.get_rng_state()
    first, second = ([fit.sample(5)["level"], fit.sample(5)["level"]] for fit in (fit_model(), fit_model()))
    assert all(map(torch.equal, first, second)) and not torch.equal(*first)
    assert torch.equal(state, torch.get_rng_state())


def test_resample_false_returns_guide_draws():
    known = known_posteriors.skewed_rates()
    fit = ppgen.fit(known.model, "diagonal", data={"y": [0]}, seed=0, steps=60, compile=False, progress=False)
    assert fit.diagnose().resampled and "importance-resampled" in str(fit)
    # The log of a Gamma(2) has negative skew, and a Gaussian has none.
    assert stats.skew(fit.sample(8000)["rate"].log()) == pytest.approx(stats.loggamma(2).stats("s"), abs=0.15)
    assert stats.skew(fit.sample(8000, resample=False)["rate"].log()) == pytest.approx(0, abs=0.1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda fit: fit.sample(0), ValueError, "draws must be a positive integer; got 0"),
        (lambda fit: fit.sample(2.5), ValueError, "draws must be a positive integer; got 2.5"),
        (lambda fit: fit.sample(sites="levels"), KeyError, "no site 'levels'.*level"),
        (lambda fit: fit.predict(DATA, sites="levels"), KeyError, "no site 'levels'.*level"),
        (lambda fit: fit.predict(draws=10**12), MemoryError, "Ask for fewer"),
        (lambda fit: fit.summary(mass=90), ValueError, "mass must be between 0 and 1; got 90"),
    ],
)
def test_invalid_arguments_raise(fit, call, error, message):
    with pytest.raises(error, match=message):
        call(fit)


def test_resampled_draws_respect_memory_limit():
    known = known_posteriors.separated_logistic()
    fit = ppgen.fit(known.model, "full_rank", data=known.data, seed=0, compile=False, progress=False)
    assert fit.diagnose().resampled
    with pytest.raises(MemoryError, match="Ask for fewer"):
        fit.sample(10**12)


def test_summary_matches_closed_form(fit):
    table = fit.summary(20_000, mass=0.8)
    assert list(table.columns) == ["mean", "sd", "10%", "50%", "90%"]
    assert len(table) == 28 and table.index[-1] == "form[blue, 2, 3]"
    exact = {
        "$price_$": stats.norm(5, 2),
        "level[$red_$]": stats.norm(0.5, 0.5**0.5),
        "level[blue]": stats.norm(2.25, 0.5),
    }
    for row, distribution in exact.items():
        expected = [distribution.mean(), distribution.std(), *distribution.ppf([0.1, 0.5, 0.9])]
        np.testing.assert_allclose(table.loc[row], expected, atol=0.05 * distribution.std())
    assert fit.summary(sites="level").equals(fit.summary(sites=["level"]))


@pytest.mark.parametrize(
    "options", [{}, {"guide": AutoDelta, "steps": 1}, {"guide": AutoNormal, "steps": 20}]
)
def test_plot_shows_losses_sites_and_verdict(options):
    fit = fit_model(**options)
    figure = fit.plot()
    figure.savefig(io.BytesIO())
    plt.close(figure)
    assert [axes.get_title() for axes in figure.axes] == ["loss", "$price_$", "double", "level", "form"]
    assert [label.get_text() for label in figure.axes[3].get_yticklabels()] == ["$red_$", "blue"]
    np.testing.assert_allclose(figure.axes[0].lines[0].get_ydata(), fit.losses)
    assert ("NOT OK" in figure.get_suptitle()) == bool(options)
