"""`batch_size=` on an unmodified model."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.distributions import constraints
from pyro.infer.autoguide import AutoDiagonalNormal, AutoNormal
from pyro.infer.reparam import LocScaleReparam

from ppgen.engine.backends import Backend
from tests.training.normal_mean import assert_posterior, guide, log_evidence, quick_fit


def test_batched_fit_matches_full_posterior_and_evidence():
    y = 3 + torch.randn(200)
    fit = quick_fit(data=y, batch_size=20)
    assert_posterior(fit, y)
    assert -fit.losses[-1000:].mean().item() == pytest.approx(log_evidence(y), abs=0.5)


def data_sized_model(y):
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y)


def fixed_size_model(y):
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", 40):
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y)


def indexed_model(y):
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(y)) as rows:
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y[rows])


def subsampled_model(y):
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(y), subsample_size=4) as rows:
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y[rows])


def fixed_size_subsampled_model(y):
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", 40, subsample_size=4) as rows:
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y[rows])


def nested_plate_model(y):
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(y), dim=-2), pyro.plate("columns", 1, dim=-1):
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y[:, None])


def factor_model(y):
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(y)):
        pyro.factor("y", dist.Normal(mu, 1.0).log_prob(y))


def delta_guide(y):
    pyro.sample("mu", dist.Delta(pyro.param("mu_loc", torch.tensor(0.5))))


@pytest.mark.parametrize("batch_size", [1, 8, 40, 100])
@pytest.mark.parametrize(
    "model",
    [
        data_sized_model,
        fixed_size_model,
        indexed_model,
        subsampled_model,
        fixed_size_subsampled_model,
        nested_plate_model,
        factor_model,
    ],
)
def test_mean_batch_loss_equals_full_log_joint(model, batch_size):
    y = torch.randn(40)
    fit = quick_fit(model, delta_guide, data=y, batch_size=batch_size, steps=40, lr=1e-12)
    expected = dist.Normal(0.5, 1.0).log_prob(y).sum() + dist.Normal(0.0, 1.0).log_prob(torch.tensor(0.5))
    assert fit.history.backend is Backend.REPLAY
    assert -fit.losses.mean() == pytest.approx(expected.item(), rel=1e-5)


def test_large_subsampled_plate_covers_each_row_once():
    def model(y):
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(y), subsample_size=500) as rows:
            pyro.sample("y", dist.Normal(mu, 1.0), obs=y[rows])

    y = torch.randn(5000)
    fit = quick_fit(model, delta_guide, data=y, epochs=1, lr=1e-12)
    expected = dist.Normal(0.5, 1.0).log_prob(y).sum() + dist.Normal(0.0, 1.0).log_prob(torch.tensor(0.5))
    assert -fit.losses.mean() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("count", [60, 5000])
@pytest.mark.parametrize(
    ("site", "prior_scale", "mean"),
    [
        ("y", lambda y: 1.0, lambda mu, x: mu * (x - x.mean(0))),
        ("y", lambda y: 1.0, lambda mu, x: mu * x.roll(1)),
        ("y", lambda y: 1.0, lambda mu, x: mu * x.cumsum(0)),
        ("y", lambda y: 1.0, lambda mu, x: mu * x / x.max()),
        ("mu", lambda y: len(y) ** -0.5, lambda mu, x: mu),
        ("mu", lambda y: y.std(), lambda mu, x: mu),
    ],
    ids=["mean", "adjacent row", "cumsum", "max", "len", "std"],
)
def test_batch_dependent_model_is_rejected(site, prior_scale, mean, count):
    def model(x, y):
        mu = pyro.sample("mu", dist.Normal(0.0, prior_scale(y)))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(mean(mu, x), 1.0), obs=y)

    with pytest.raises(ValueError, match=f"site '{site}' changes when the rows are split"):
        quick_fit(model, AutoNormal, data=(torch.randn(count), torch.randn(count)), batch_size=10, steps=1)


def test_autoregression_is_rejected():
    def model(y):
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(y) - 1):
            pyro.sample("y", dist.Normal(mu * y[:-1], 1.0), obs=y[1:])

    with pytest.raises(ValueError, match="site 'y'"):
        quick_fit(model, guide, data=torch.randn(60), batch_size=10, steps=1)


def test_observation_outside_row_plate_is_rejected():
    def model(y):
        data_sized_model(y)
        pyro.sample("repeated", dist.Normal(torch.zeros(len(y)), 1.0).to_event(1), obs=y)

    with pytest.raises(ValueError, match="site 'repeated'"):
        quick_fit(model, guide, data=torch.randn(60), batch_size=10, steps=1)


def test_rows_option_resolves_ambiguous_plate():
    def model(a, b):
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        for name, y in {"first": a, "second": b}.items():
            with pyro.plate(name, len(y)):
                pyro.sample(f"y_{name}", dist.Normal(mu, 1.0), obs=y)

    options = {"data": (torch.randn(60), torch.randn(50)), "batch_size": 10, "epochs": 1}
    with pytest.raises(ValueError, match=r"rows='first' \(60 rows\) or rows='second'"):
        quick_fit(model, AutoNormal, **options)
    assert len(quick_fit(model, AutoNormal, rows="second", **options).losses) == 5
    assert len(quick_fit(model, AutoNormal, rows=["a"], **options).losses) == 6
    with pytest.raises(ValueError, match="no plate 'third'"):
        quick_fit(model, AutoNormal, rows="third", **options)


def local_latent_model(y):
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=y)


def global_param_guide(y):
    loc = pyro.param("loc", torch.zeros(len(y)))
    scale = pyro.param("scale", torch.ones(len(y)), constraints.positive)
    with pyro.plate("rows", len(y)):
        pyro.sample("z", dist.Normal(loc, scale))


def event_dim_guide(y):
    with pyro.plate("rows", len(y)):
        loc = pyro.param("loc", torch.zeros(len(y)), event_dim=0)
        pyro.sample("z", dist.Normal(loc, 0.5**0.5))


def indexed_guide(y):
    with pyro.plate("rows", len(y)) as rows:
        pyro.sample("z", dist.Normal(pyro.param("loc", torch.zeros(len(y)))[rows], 0.5**0.5))


def fixed_size_indexed_guide(y):
    with pyro.plate("rows", 24) as rows:
        pyro.sample("z", dist.Normal(pyro.param("loc", torch.zeros(24))[rows], 0.5**0.5))


@pytest.mark.parametrize(
    "guide", [AutoNormal, global_param_guide, event_dim_guide, indexed_guide, fixed_size_indexed_guide]
)
def test_per_row_parameters_are_indexed_by_batch(guide):
    y = torch.linspace(-4, 4, 24)
    z = quick_fit(local_latent_model, guide, data=y, batch_size=6, steps=1200).sample(1000, seed=0)["z"]
    torch.testing.assert_close(z.mean(0), y / 2, atol=0.3, rtol=0)
    assert z.std(0).mean() == pytest.approx(0.5**0.5, rel=0.1)


def test_reparameterized_model_supports_batches():
    model = poutine.reparam(local_latent_model, {"z": LocScaleReparam(0.0)})
    y = torch.linspace(-4, 4, 24)
    loc = quick_fit(model, AutoNormal, data=y, batch_size=6, steps=1200).params[
        "AutoNormal.locs.z_decentered"
    ]
    torch.testing.assert_close(loc, y / 2, atol=0.3, rtol=0)


def fixed_size_guide(y):
    with pyro.plate("rows", len(y)):
        pyro.sample("z", dist.Normal(pyro.param("loc", torch.zeros(24)), 1.0))


@pytest.mark.parametrize("guide", [fixed_size_guide, AutoDiagonalNormal])
def test_unindexable_per_row_parameters_are_rejected(guide):
    with pytest.raises(ValueError, match=r"cannot draw 'z' for a batch"):
        quick_fit(local_latent_model, guide, data=torch.randn(24), batch_size=6, steps=1)


def test_per_row_parameters_reject_validation_data():
    with pytest.raises(ValueError, match="amortized"):
        quick_fit(local_latent_model, AutoNormal, data=torch.randn(24), validation=torch.randn(9), steps=1)


def test_autoguide_uses_explicit_subsample_indices():
    def model(y, rows):
        with pyro.plate("rows", len(y), subsample=rows):
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=y[rows])

    y, rows = torch.linspace(-4, 4, 12), torch.tensor([11, 0, 3])
    loc = quick_fit(model, AutoNormal, data=(y, rows), steps=600).params["AutoNormal.locs.z"]
    torch.testing.assert_close(loc[rows], y[rows] / 2, atol=0.25, rtol=0)


def subsampling_guide(y):
    with pyro.plate("rows", len(y), subsample_size=6):
        pyro.sample("z", dist.Normal(pyro.param("loc", torch.zeros(len(y)), event_dim=0), 0.5**0.5))


@pytest.mark.parametrize(("subsample_size", "guide"), [(6, AutoNormal), (None, subsampling_guide)])
def test_local_latents_with_one_sided_subsampling(subsample_size, guide):
    def model(y):
        with pyro.plate("rows", len(y), subsample_size=subsample_size) as rows:
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=y[rows])

    y = torch.linspace(-4, 4, 24)
    z = quick_fit(model, guide, data=y, steps=1200).sample(1000, seed=0)["z"]
    torch.testing.assert_close(z.mean(0), y / 2, atol=0.3, rtol=0)


@pytest.mark.parametrize("invalid_value", [2.5, torch.nan, -1.0])
def test_invalid_count_in_later_batch_names_site_and_row(invalid_value):
    def model(y):
        rate = pyro.sample("rate", dist.LogNormal(0.0, 1.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Poisson(rate), obs=y)

    y = (torch.arange(20_000) % 7).float()
    y[12_345] = invalid_value
    with pytest.raises(ValueError, match=r"Site 'y'.* row 12345"):
        quick_fit(model, AutoNormal, data=y, batch_size=500, epochs=1)


def test_out_of_range_index_in_later_batch_raises():
    def model(a, b, y):
        effects = pyro.sample("effects", dist.Normal(torch.zeros(3), 1.0).to_event(1))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(effects[a + b], 1.0), obs=y)

    a = torch.arange(20_000) % 3
    b = 2 - a
    b[12_346] = 2
    with pytest.raises(IndexError, match="out of bounds"):
        quick_fit(model, AutoNormal, data=(a, b, torch.randn(20_000)), batch_size=500, epochs=1)
