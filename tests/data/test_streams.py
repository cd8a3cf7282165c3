"""Fits on re-iterables of batches and on memory maps."""

from functools import partial

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro.infer.autoguide import AutoNormal
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    get_worker_info,
)

import ppgen
from ppgen.data import streams
from ppgen.training.stream_order import check_stream_order
from ppgen.training.window import DataWindow

OPTIONS = {"seed": 0, "progress": False, "compile": "replay"}


@pytest.fixture
def small_window(monkeypatch):
    monkeypatch.setattr(streams, "WINDOW_BYTES", 4000)


def linear_model(x, y):
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(slope * x, 1.0), obs=y)


def make_loader(*tensors):
    return DataLoader(TensorDataset(*tensors), batch_size=250, shuffle=True)


@pytest.mark.filterwarnings("ignore::ppgen.UntrustedFitWarning")
@pytest.mark.parametrize("guide", [AutoNormal, None])
@pytest.mark.parametrize("data_format", ["list of dicts", "memory map"])
def test_stream_larger_than_window_gives_full_posterior(small_window, tmp_path, data_format, guide):
    x = torch.randn(2000)
    y = 0.5 * x + torch.randn(2000)
    data = [{"x": a, "y": b} for a, b in zip(x.split(250), y.split(250), strict=True)]
    if data_format == "memory map":
        np.save(tmp_path / "x.npy", x.double())
        data = np.load(tmp_path / "x.npy", mmap_mode="r"), y
    fit = ppgen.fit(linear_model, guide, data=data, batch_size=250, steps=2000, **OPTIONS)
    draws, sd = fit.sample(4000)["slope"], float(1 + x @ x) ** -0.5
    assert draws.mean() == pytest.approx(float(x @ y) * sd**2, abs=0.2 * sd)
    assert draws.std() == pytest.approx(sd, rel=0.15)
    assert fit.history.backend == "graph replay" and "cannot be assessed" in fit.diagnose().advice[-1]


def test_small_loader_gives_full_posterior():
    x, y = torch.randn(2, 100)
    batches = DataLoader(TensorDataset(x, y), batch_size=25)
    fit = ppgen.fit(linear_model, AutoNormal, data=batches, steps=500, **OPTIONS)
    assert fit.sample(4000)["slope"].mean() == pytest.approx(float(x @ y / (1 + x @ x)), abs=0.03)


def test_families_fit_loader(small_window):
    y = torch.randint(2, (1500,))
    x = torch.randn(1500, 2) + 10 * y[:, None]
    assert ppgen.VAE(hidden=(16,)).fit(make_loader(x), steps=100, **OPTIONS).sample(
        4000
    ).mean() == pytest.approx(5, abs=1)
    flow = ppgen.Flow("affine_coupling", hidden=(8,)).fit(make_loader(x, y), steps=150, lr=0.02, **OPTIONS)
    assert flow.sample(1000, 1).mean() == pytest.approx(10, abs=0.3)
    assert (
        ppgen.ConditionalVAE(hidden=(16,)).fit(make_loader(x, y), steps=60, **OPTIONS).predict(x) == y
    ).all()


def test_unsupported_streams_are_rejected(small_window):
    def local_latent_model(y):
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=y)

    with pytest.raises(ValueError, match="no parameters for each row"):
        ppgen.fit(local_latent_model, AutoNormal, data=make_loader(torch.randn(3000)), **OPTIONS)
    with pytest.raises(TypeError, match="examples or batches"):
        ppgen.VAE().fit([np.zeros((8, 8))] * 20)
    with pytest.raises(TypeError, match="Wrap it in a DataLoader"):
        ppgen.VAE().fit(TensorDataset(torch.randn(5, 2)))
    with pytest.raises(TypeError, match="iterator"):
        ppgen.VAE().fit(iter([torch.randn(5, 2)]))


@given(st.lists(st.integers(0, 9), min_size=1).filter(sum), st.integers(0, 12))
def test_window_sequential_and_random_access_agree(sizes, index):
    rows = torch.arange(sum(sizes))
    sequential, random_access = (
        DataWindow(lambda: ([part] for part in rows.split(sizes)), len(rows), 3, rows.device) for _ in "ab"
    )
    for step in range(index + 1):
        sequential.load(step)
    random_access.load(index)
    expected = (index * sequential.row_count + torch.arange(sequential.row_count)) % len(rows)
    assert torch.equal(sequential.tensors[0], expected) and torch.equal(random_access.tensors[0], expected)


ROWS = torch.arange(100.0)


class ReusedBuffer:
    def __init__(self):
        self.buffer = np.empty(20, dtype=np.float32)

    def __iter__(self):
        for chunk in ROWS.split(20):
            self.buffer[:] = chunk.numpy()
            yield {"y": self.buffer}


class Examples(IterableDataset):
    def __init__(self, is_sharded=False):
        self.is_sharded = is_sharded

    def __iter__(self):
        worker = get_worker_info()
        return iter(ROWS[worker.id :: worker.num_workers] if self.is_sharded else ROWS)


class Batches(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def make_constant_batches(size):
    grid = torch.ones(size) / size
    return [{"y": y, "grid": grid, "weight": torch.ones(20)} for y in ROWS.split(20)]


LOADERS = {
    "drop_last": lambda: DataLoader(ROWS, batch_size=64, shuffle=True, drop_last=True),
    "batch sampler": lambda: DataLoader(ROWS, batch_sampler=BatchSampler(RandomSampler(ROWS), 30, True)),
    "sampler of batches": lambda: DataLoader(ROWS, None, sampler=BatchSampler(range(100), 30, True)),
    "iterable drop_last": lambda: DataLoader(Examples(), batch_size=30, drop_last=True),
    "unsharded workers": lambda: DataLoader(Examples(), batch_size=30, num_workers=2),
    "sharded workers": lambda: DataLoader(Examples(is_sharded=True), batch_size=30, num_workers=2),
    "persistent workers": lambda: DataLoader(ROWS, batch_size=30, num_workers=1, persistent_workers=True),
    "reused buffer": ReusedBuffer,
    "ragged": lambda: Batches([(y,) for y in ROWS[torch.randperm(100)].split([0, 1, 50, 0, 49])]),
    "mixed dtypes": lambda: [{"y": y if i == 3 else y.long()} for i, y in enumerate(ROWS.split(20))],
    "short constant": lambda: make_constant_batches(3),
    "constant of the batch size": lambda: make_constant_batches(20),
    "long constant": lambda: make_constant_batches(50),
}


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
@pytest.mark.parametrize("window_bytes", [200, 10**6])
@pytest.mark.parametrize("name", LOADERS)
def test_epoch_has_each_row_once(monkeypatch, name, window_bytes):
    monkeypatch.setattr(streams, "WINDOW_BYTES", window_bytes * (4 if "constant" in name else 1))
    seen = []

    def model(y, grid=None, weight=None):
        mean = pyro.param("mean", torch.zeros(()))
        shift = 0 if grid is None else grid.sum() - 1 + 0 * weight
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(mean + shift, 10.0), obs=y)
        seen.append(y.clone())

    options = {"optimizer": torch.optim.SGD, "lr": 1e-12, "compile": False, "progress": False, "seed": 0}
    data = LOADERS[name]()
    fit = ppgen.fit(model, lambda *_, **__: None, data=data, batch_size=10, epochs=1, **options)
    assert torch.equal(torch.cat(seen[-10:]).sort().values.float(), ROWS)
    expected_loss = -dist.Normal(0.0, 10.0).log_prob(ROWS).sum().item()
    assert fit.losses.mean().item() == pytest.approx(expected_loss, rel=1e-5)


def test_loader_is_not_modified():
    loader = LOADERS["drop_last"]()
    assert streams.Stream.from_batches(loader).row_count == 100
    assert len(list(loader)) == 1


def test_sample_holds_no_shared_memory():
    stream = streams.Stream.from_batches(
        [{"y": y, "grid": torch.ones(3).share_memory_()} for y in ROWS.split(20)]
    )
    assert not stream.sample["grid"].is_shared()


def test_family_stream_keeps_fractions_after_integer_batches(monkeypatch):
    monkeypatch.setattr(streams, "WINDOW_BYTES", 400)
    batches = [torch.randint(-9, 9, (20, 2)) + (0.5 if index == 3 else 0) for index in range(5)]
    seen = []

    class RecordingVAE(ppgen.VAE):
        def _compute_loss(self, batches, kl_weight):
            seen.append(batches["rows"][0].clone())
            return super()._compute_loss(batches, kl_weight)

    RecordingVAE(hidden=(4,)).fit(Batches(batches), batch_size=10, epochs=1, **OPTIONS | {"compile": False})
    assert torch.equal(torch.cat(seen[-10:]).sort(0).values, torch.cat(batches).sort(0).values)


@pytest.mark.parametrize("is_family", [False, True])
def test_validation_stream_is_read_whole(monkeypatch, is_family):
    monkeypatch.setattr(streams, "WINDOW_BYTES", 100)
    x, y = torch.randn(2, 100)

    def compute_losses(validation):
        if is_family:
            flow = ppgen.Flow(layers=1, hidden=(4,))
            return flow.fit(x, y, validation=validation, steps=2, **OPTIONS).history.validation
        fit = ppgen.fit(linear_model, AutoNormal, data=(x, y), validation=validation, steps=2, **OPTIONS)
        return fit.history.validation

    batches = list(zip(y.split(10), x.split(10), strict=True))
    assert compute_losses(batches) == compute_losses((y, x))


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        (DataLoader(ROWS, 10, sampler=WeightedRandomSampler(ROWS, 100)), "replacement=True"),
        (DataLoader(ROWS, 10, sampler=RandomSampler(ROWS, num_samples=50)), "num_samples=50"),
        ([{"y": ROWS}, {"y": ROWS, "x": ROWS}], r"has batch\['x'\]"),
        ([{"y": ROWS + i, "scale": i} for i in range(2)], r"differ in batch\['scale'\]"),
        ([{"y": ROWS + i, "x": ROWS[:7] + i} for i in range(2)], r"100 rows of batch\['y'\] but 7"),
        ([{"y": torch.zeros(5, width)} for width in (3, 4)], r"\(3,\) in batch 0 and \(4,\) in batch 1"),
        ([pd.DataFrame({name: [1.0]}) for name in "ab"], "same shape or columns"),
    ],
)
def test_inconsistent_stream_error_names_cause(batches, message):
    with pytest.raises(ValueError, match=message):
        streams.Stream.from_batches(batches)


def test_epoch_of_another_length_raises():
    with pytest.raises(ValueError, match="90 rows in epoch 1; expected 100"):
        DataWindow(lambda: [[ROWS[:90]]], 100, 10, ROWS.device)


@pytest.mark.parametrize("sort_key", [torch.clone, torch.abs], ids=["by value", "by magnitude"])
@pytest.mark.parametrize(
    "fit_batches",
    [partial(ppgen.fit, linear_model, AutoNormal), lambda data, **options: ppgen.VAE().fit(data, **options)],
    ids=["fit", "VAE"],
)
def test_sorted_stream_is_rejected_unless_loader_shuffles(small_window, sort_key, fit_batches):
    x = torch.randn(5000)
    dataset = TensorDataset(x[sort_key(x).argsort()], torch.randn(5000))
    with pytest.raises(ValueError, match="not in random order"):
        fit_batches(data=DataLoader(dataset, batch_size=50), steps=2, **OPTIONS)
    assert len(fit_batches(data=DataLoader(dataset, 50, shuffle=True), steps=2, **OPTIONS).losses) == 2


def test_order_check_accepts_shuffled_sparse_heavy_tailed_and_constant_columns():
    def draw_rows(count):
        noise = torch.randn(count, 200, dtype=torch.float64)
        constant = torch.full_like(noise, 0.1)
        return [noise > 3, (4 * noise).exp(), constant, noise.where(noise > 2, torch.nan), noise * torch.nan]

    check_stream_order(draw_rows(3000), draw_rows(1700))
