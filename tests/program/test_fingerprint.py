"""A file accepts the program and data that wrote it on any machine, and no others."""

import math
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import RenyiELBO
from pyro.infer.autoguide import AutoNormal
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ppgen
from ppgen import runtime, storage
from tests.training import normal_mean

OPTIONS = {"steps": 3, "seed": 0, "progress": False, "compile": False}
Y = torch.arange(20_000.0).square().sin() + 2


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file"


def model(y, prior=dist.Normal, prior_scale=10.0, likelihood_scale=1.0, penalty=None):
    mean = pyro.sample("mean", prior(0.0, prior_scale))
    if penalty:
        pyro.factor("penalty", -penalty * mean.square())
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mean, likelihood_scale), obs=y)


def use_other_random_stream(monkeypatch):
    """Simulate another device or torch version, on which the same seed gives other draws."""
    generator = torch.default_generator

    class ShiftedGenerator:
        get_state, set_state = generator.get_state, generator.set_state

        def manual_seed(self, seed):
            generator.manual_seed(seed + 12345)

    class Torch:
        default_generator = ShiftedGenerator()

        def __getattr__(self, name):
            return getattr(torch, name)

    monkeypatch.setattr(runtime, "torch", Torch())


def test_log_density_matches_closed_form(path):
    ppgen.fit(partial(model, prior=lambda *_: dist.Uniform(-1.0, 3.0)), AutoNormal, data=Y, **OPTIONS).save(
        path
    )
    value, error = storage.read(path)[1]["densities"]["model"]["mean"]
    assert abs(value + math.log(4)) < error < 1e-4


@pytest.mark.parametrize(
    "options, data",
    [({"guide": AutoNormal}, Y), ({}, Y), ({"guide": AutoNormal}, [(batch,) for batch in Y.split(2000)])],
    ids=["own guide", "automatic", "stream"],
)
def test_changed_site_is_named(tmp_path, path, monkeypatch, options, data):
    monkeypatch.setattr("ppgen.data.streams.WINDOW_BYTES", 20_000)
    data = {"y": data} if torch.is_tensor(data) else data
    fit = partial(ppgen.fit, data=data, checkpoint=tmp_path / "run", **options, **OPTIONS)
    fit(model).save(path)
    changes = [
        ("mean", {"prior_scale": 10.01}),
        ("mean", {"prior": dist.Cauchy}),
        ("y", {"likelihood_scale": 1.01}),
        ("penalty", {"penalty": 0.1}),
    ]
    for site, change in changes:
        with pytest.raises(ppgen.BadFile, match=f"site '{site}'"):
            ppgen.load(path, partial(model, **change), data=data, **options)
        with pytest.raises(ppgen.BadFile, match=f"site '{site}'"):
            fit(partial(model, **change))
    use_other_random_stream(monkeypatch)
    ppgen.load(path, model, data=data, **options)
    assert fit(model).finished


def test_changed_guide_or_loss_is_named(tmp_path, path):
    def guide(y, scale=1.0):
        pyro.sample("mean", dist.Normal(pyro.param("loc", torch.tensor(0.0)), scale))

    fit = partial(ppgen.fit, model, data=Y, checkpoint=tmp_path / "run", **OPTIONS)
    fit(guide).save(path)
    with pytest.raises(ppgen.BadFile, match=r"The guide .* site 'mean'"):
        ppgen.load(path, model, partial(guide, scale=0.5), data=Y)
    with pytest.raises(ppgen.BadFile, match="the guide, at site 'mean'"):
        fit(partial(guide, scale=0.5))
    with pytest.raises(ppgen.BadFile, match="differ in loss"):
        fit(guide, loss=RenyiELBO())


@pytest.mark.parametrize("batch_size", [None, 100])
def test_load_rejects_one_changed_row_but_accepts_rounding(path, batch_size):
    ppgen.fit(model, AutoNormal, data=Y, batch_size=batch_size, **OPTIONS).save(path)
    ppgen.load(path, model, AutoNormal, data=Y.nextafter(Y + 1).flip(0))
    with pytest.raises(ppgen.BadFile, match="site 'y'"):
        ppgen.load(path, model, AutoNormal, data=Y + 3 * (torch.arange(len(Y)) == 17_000))


def local_model(y):
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=y)


@pytest.mark.parametrize("guide", [AutoNormal, None])
@pytest.mark.parametrize("batch_size", [None, 10])
def test_row_parameters_require_the_fitted_order(path, guide, batch_size):
    ppgen.fit(local_model, guide, data=Y[:30], batch_size=batch_size, **OPTIONS).save(path)
    ppgen.load(path, local_model, guide, data=Y[:30])
    with pytest.raises(ppgen.BadFile, match="site 'y'"):
        ppgen.load(path, local_model, guide, data=Y[:30].flip(0))


def test_shuffled_loader_loads(path):
    def guide(y):
        with pyro.plate("rows", len(y)):
            pyro.sample("z", dist.Normal(pyro.param("gain", torch.tensor(0.5)) * y, 1.0))

    loader = DataLoader(TensorDataset(Y[:60]), batch_size=20, shuffle=True, generator=torch.Generator())
    fit = ppgen.fit(local_model, guide, data=loader, validation=0.25, **OPTIONS)
    fit.save(path)
    assert ppgen.load(path, local_model, guide, data=loader).params == fit.params
    loader = DataLoader(TensorDataset(Y[:60]), batch_size=20, shuffle=True)
    fit = ppgen.fit(local_model, AutoNormal, data=loader, **OPTIONS | {"seed": None})
    fit.save(path)
    torch.testing.assert_close(ppgen.load(path, local_model, AutoNormal, data=loader).params, fit.params)


def test_validation_split_is_repeated(path):
    fit = ppgen.fit(model, AutoNormal, data=Y[:40], validation=0.25, **OPTIONS)
    fit.save(path)
    loaded = ppgen.load(path, model, AutoNormal, data=Y[:40])
    rows = [each._bound_model.arguments.tensors["y"] for each in (fit, loaded)]
    assert len(rows[0]) == 30 and torch.equal(*rows)


def test_noise_outside_of_sample_sites_is_no_mismatch(path):
    generator = np.random.default_rng(0)

    def noisy_model(y, prior_scale=10.0):
        model(y + torch.tensor(generator.normal(size=len(y))), prior_scale=prior_scale)

    ppgen.fit(noisy_model, AutoNormal, data=Y[:50], **OPTIONS).save(path)
    with pytest.raises(ppgen.BadFile, match="site 'mean'"):
        ppgen.load(path, partial(noisy_model, prior_scale=5.0), AutoNormal, data=Y[:50])
    for _ in range(5):
        ppgen.load(path, noisy_model, AutoNormal, data=Y[:50])


def test_enumerated_and_constrained_sites_are_compared(path):
    def mixture(y, concentration=1.0, separation=1.0):
        weights = pyro.sample("weights", dist.Dirichlet(torch.full([3], concentration)))
        pyro.sample("correlation", dist.LKJCholesky(3, 2.0))
        with pyro.plate("rows", len(y)):
            component = pyro.sample("component", dist.Categorical(weights), infer={"enumerate": "parallel"})
            pyro.sample("y", dist.Normal(separation * component, 1.0), obs=y)

    ppgen.fit(mixture, data=Y[:50], **OPTIONS).save(path)
    assert list(storage.read(path)[1]["densities"]["model"]) == ["weights", "correlation", "component", "y"]
    for site, change in {"weights": {"concentration": 2.0}, "y": {"separation": 2.0}}.items():
        with pytest.raises(ppgen.BadFile, match=f"site '{site}'"):
            ppgen.load(path, partial(mixture, **change), data=Y[:50])


def test_automatic_fit_resumes_with_its_trained_module(path):
    network = nn.Linear(1, 1)

    def network_model(y):
        normal_mean.model(y - pyro.module("network", network)(torch.ones(1)))

    first, resumed = (ppgen.fit(network_model, data=Y[:50], checkpoint=path, **OPTIONS) for _ in range(2))
    assert torch.equal(first.losses, resumed.losses)


def test_checkpoint_covers_stream_rows_outside_the_sample(path, monkeypatch):
    monkeypatch.setattr("ppgen.data.streams.WINDOW_BYTES", 2000)
    batches = [(batch,) for batch in Y[:4000].split(100)]
    fit = partial(ppgen.fit, model, AutoNormal, checkpoint=path, **OPTIONS)
    fit(data=batches)
    batches[37] = (batches[37][0] + 1,)
    with pytest.raises(ppgen.BadFile, match="differ in streamed"):
        fit(data=batches)
