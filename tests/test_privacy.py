"""No file holds a value that identifies a row. Each test plants such values, and searches the files."""

import json
import re

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import safetensors
import torch
from pyro.infer.autoguide import AutoNormal
from torch import nn

import ppgen

OPTIONS = {"seed": 0, "progress": False, "compile": False}
ROW_COUNT = 203
GENERATOR = np.random.default_rng(0)
X, Y = GENERATOR.lognormal(size=ROW_COUNT), -GENERATOR.lognormal(3, 2, size=ROW_COUNT)
OUTLIER = 987_653
TABLE = pd.DataFrame(
    {"x": X, "y": Y, "count": np.where(np.arange(ROW_COUNT) == 7, OUTLIER, np.arange(ROW_COUNT) % 3)}
)
GROUPS = pd.Series(pd.Categorical(np.where(X > 1, "a", "b"), ["a", "secret@example.invalid", "b"]))


def read_tensors(path):
    with safetensors.safe_open(path, "pt") as file:
        return [file.get_tensor(key) for key in file.keys()]  # noqa: SIM118


def read_header(path):
    with safetensors.safe_open(path, "pt") as file:
        return json.dumps(file.metadata())


def assert_private(directory, *columns):
    """Search the text and the tensors of each file for the values of `columns`, and for per-row tensors."""
    planted = np.concatenate(columns).astype(float)
    assert list(directory.iterdir())
    for path in directory.iterdir():
        assert b"secret" not in path.read_bytes()
        numbers = np.array(re.findall(r"-?\d+\.?\d*(?:e[-+]?\d+)?", read_header(path)), dtype=float)
        assert not np.isin(numbers, planted).any(), path.name
        for tensor in read_tensors(path):
            assert ROW_COUNT not in tensor.shape, path.name
            for values in [tensor, tensor.view(torch.float64)] if tensor.dtype is torch.int64 else [tensor]:
                if values.dtype is torch.float32:
                    assert not np.isin(values.numpy(), planted.astype(np.float32)).any(), path.name
                assert not np.isin(values.double().numpy(), planted).any(), path.name


@pytest.mark.parametrize(
    "make_family, data",
    [
        (lambda: ppgen.VAE(2, hidden=(4,)), [TABLE.assign(group=GROUPS)]),
        (lambda: ppgen.VAE(2, hidden=(4,)), [TABLE.assign(y=TABLE.y.where(TABLE.index == 3))]),
        (lambda: ppgen.ConditionalVAE(2, hidden=(4,)), [TABLE, GROUPS]),
        (lambda: ppgen.Flow(layers=1, hidden=(4,)), [TABLE, GROUPS]),
        (lambda: ppgen.Flow(layers=1, hidden=(4,)), [X, TABLE.assign(group=GROUPS)]),
        (lambda: ppgen.GAN(2, hidden=(4,)), [TABLE, GROUPS]),
        (lambda: ppgen.GAN(2, hidden=(4,)), [np.stack([X, Y], 1)[:, None]]),
    ],
    ids=["VAE", "one observed cell", "ConditionalVAE", "Flow", "context", "GAN", "float images"],
)
def test_family_files_hold_no_data_value(tmp_path, make_family, data):
    family = make_family().fit(*data, steps=3, validation=None, checkpoint=tmp_path / "run", **OPTIONS)
    family.save(tmp_path / "family")
    assert_private(tmp_path, X, Y, [OUTLIER])


class Regression(nn.Module):
    """Holds its data, and values derived from them, in buffers; and also random features."""

    def __init__(self):
        super().__init__()
        x, y = torch.tensor(X, dtype=torch.float32), torch.tensor(Y, dtype=torch.float32)
        self.register_buffer("x", x)
        self.register_buffer("is_large", x > 1)
        self.register_buffer("knots", x[:5].clone())
        self.register_buffer("minimum", y.min())
        self.register_buffer("frequencies", torch.randn(5))
        self.y = nn.Parameter(y, requires_grad=False)

    def forward(self):
        weights = pyro.sample("weights", dist.Normal(0.0, 1.0).expand([5]).to_event(1))
        features = ((self.x[:, None] - self.knots) * self.frequencies).sin()
        with pyro.plate("rows", len(self.x)):
            mean = (features * weights).sum(-1) + self.is_large
            pyro.sample("observed", dist.Normal(mean, 1.0), obs=self.y / self.minimum)


@pytest.mark.parametrize("guide", [AutoNormal, None])
def test_data_buffers_are_omitted_and_random_buffers_are_restored(tmp_path, guide):
    model, options = Regression(), {"steps": 5, "checkpoint": tmp_path / "run", **OPTIONS}
    fit = ppgen.fit(model, guide, **options)
    fit.save(tmp_path / "fit")
    assert_private(tmp_path, X, Y)
    assert torch.equal(ppgen.fit(model, guide, **options).losses, fit.losses)
    ppgen.load(tmp_path / "fit", new_model := Regression(), guide)
    torch.testing.assert_close(new_model.state_dict(), model.state_dict(), rtol=0, atol=0)
    new_model.x += 1
    with pytest.raises(ppgen.BadFile, match="site 'observed'"):
        ppgen.load(tmp_path / "fit", new_model, guide)


@pytest.mark.parametrize(
    "options",
    [{"guide": AutoNormal, "validation": 0.2, "steps": 12}, {"batch_size": 50, "steps": 3}, {"steps": 3}],
    ids=["validation", "batches", "automatic"],
)
def test_fit_files_hold_no_data_value(tmp_path, options):
    network = nn.Linear(1, 1)
    network.register_buffer("copy_of_x", torch.tensor(X))

    def model(x, y, group):
        pyro.module("network", network)
        level = pyro.sample("level", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(network(x[:, None])[:, 0] + level[group], 100.0), obs=y)

    data = TABLE.assign(group=GROUPS)
    ppgen.fit(model, data=data, checkpoint=tmp_path / "run", **options, **OPTIONS).save(tmp_path / "fit")
    assert_private(tmp_path, X, Y)
    assert ppgen.load(tmp_path / "fit", model, options.get("guide"), data=data).finished


def test_family_omits_data_buffer_of_user_module(tmp_path):
    def make_generator(values):
        generator = nn.Linear(2, 1)
        generator.register_buffer("rows", torch.tensor(values))
        return generator

    gan = ppgen.GAN(2, hidden=(4,), generator=make_generator(X))
    gan.fit(X, steps=12, checkpoint=tmp_path / "run", **OPTIONS).save(tmp_path / "family")
    loaded = ppgen.load(tmp_path / "family", generator=make_generator(X))
    loaded.save(tmp_path / "copy")
    assert_private(tmp_path, X)
    assert torch.equal(loaded.sample(5, seed=0), gan.sample(5, seed=0))
    with pytest.raises(ppgen.BadFile, match=r"omits the data in 'generator\.rows'"):
        ppgen.load(tmp_path / "family", generator=make_generator(Y))


@pytest.mark.parametrize("label_count, repeats", [(12, 1), (300, 3), (30, 9)])
def test_identifiers_are_rejected(label_count, repeats):
    emails = np.repeat([f"user{index}@example.invalid" for index in range(label_count)], repeats)
    values = GENERATOR.normal(size=len(emails))
    with pytest.raises(ValueError, match=r"'email' has .* identifier"):
        ppgen.VAE().fit(pd.DataFrame({"email": emails, "value": values}), steps=1, **OPTIONS)
    for family in (ppgen.ConditionalVAE(), ppgen.Flow(), ppgen.GAN()):
        with pytest.raises(ValueError, match="identifier"):
            family.fit(values, emails, steps=1, **OPTIONS)
