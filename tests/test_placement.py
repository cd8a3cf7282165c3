"""Where each public call computes, and where its results end. `test_devices` runs these without a GPU."""

import os
from dataclasses import replace

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoDelta, AutoNormal
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, TensorDataset

import ppgen
from ppgen.data.tree import get_leaves
from ppgen.inference.mcmc.hmc import HMC
from ppgen.program import placement
from ppgen.results.arviz import GROUPS, sample_groups

pytestmark = pytest.mark.gpu

CPU = torch.device("cpu")
OPTIONS = {"seed": 0, "progress": False}
GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(120, 3, generator=GENERATOR)
Y = X @ torch.tensor([1.0, -2.0, 0.0]) + torch.randn(120, generator=GENERATOR)
GROUP = torch.arange(120) % 6
COVARIANCE = torch.linalg.inv(X.T @ X + torch.eye(3))
LABELS = ["a", "b", "c"] * 40
TABLE = pd.DataFrame({"x": X[:, 0], "kind": LABELS, "n": np.arange(120) % 23, "flag": X[:, 1] > 0})
INCOMPLETE = TABLE.assign(x=TABLE["x"].mask(TABLE.index % 7 == 0))


def regression(x, y=None):
    weights = pyro.sample("weights", dist.Normal(torch.zeros(3), 1.0).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(pyro.deterministic("mean", x @ weights, event_dim=0), 1.0), obs=y)


def hierarchy(group, y=None):
    scale = pyro.sample("scale", dist.HalfNormal(1.0))
    with pyro.plate("groups", 6):
        level = pyro.sample("level", dist.Normal(0.0, scale))
        noise = pyro.sample("noise", dist.Uniform(torch.full((6,), 0.5), 5.0))
    with pyro.plate("rows", len(group)):
        pyro.sample("y", dist.Normal(level[group], noise[group]), obs=y)


def centred_regression(x, y=None):
    regression(x - x.mean(0), y)


def mixture(y):
    shift = pyro.param("shift", torch.tensor(1.0))
    loc = pyro.sample("loc", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(y)):
        side = pyro.sample("side", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
        pyro.sample("y", dist.Normal(loc + shift * side, 2.0), obs=y)


def closure_model():
    regression(X, Y)


class DeviceRecorder(TorchFunctionMode):
    """Records the device of each result of a call."""

    def __init__(self):
        super().__init__()
        self.devices = set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if torch.is_tensor(result):
            self.devices.add(result.device)
        return result


def run_recorded(function, *args, **kwargs):
    """Return the result, and whether the call computed anything off the CPU."""
    with DeviceRecorder() as recorder:
        result = function(*args, **kwargs)
    return result, recorder.devices != {CPU} and bool(recorder.devices)


def get_devices(tree):
    return {leaf.device for leaf in get_leaves(tree) if torch.is_tensor(leaf)}


def assert_regression_posterior(draws):
    sd = COVARIANCE.diag().sqrt()
    assert ((draws.cpu().mean(0) - COVARIANCE @ X.T @ Y).abs() < 0.2 * sd).all()
    assert ((draws.cpu().std(0) / sd - 1).abs() < 0.15).all()


def sample_export(fit):
    """The tensors of `to_arviz`, without importing ArviZ."""
    with fit._use_posterior(0, None) as posterior:
        return sample_groups(posterior, fit._trace, fit._dimension_names, 20, GROUPS)


@pytest.fixture
def gpu():
    return placement.select_device("cuda", False, CPU)


@pytest.fixture
def set_thresholds(monkeypatch):
    def set_values(**values):
        for name, value in vars(replace(placement.PLACEMENT, **values)).items():
            monkeypatch.setitem(vars(placement.PLACEMENT), name, value)

    return set_values


@pytest.fixture
def large_work(set_thresholds):
    set_thresholds(min_step_element_count=0, min_stage_element_count=0, min_evaluation_element_count=0)


FITS = {
    "Gaussian": (regression, (X, Y), {}),
    "HMC": (regression, (X, Y), {"method": "hmc"}),
    "flow": (regression, (X, Y), {"guide": "flow", "steps": 8}),
    "row statistics": (centred_regression, (X, Y), {}),
    "batches": (regression, (X, Y), {"batch_size": 30, "steps": 10, "validation": 0.2}),
    "AutoNormal": (hierarchy, (GROUP, Y), {"guide": AutoNormal, "steps": 10}),
    "AutoDelta": (hierarchy, (GROUP, Y), {"guide": AutoDelta, "steps": 10}),
    "enumeration": (mixture, (Y,), {"steps": 10}),
}


@pytest.mark.filterwarnings("ignore::ppgen.UntrustedFitWarning")
@pytest.mark.parametrize("is_data_on_gpu", [False, True], ids=["data_on_cpu", "data_on_gpu"])
@pytest.mark.parametrize("name", FITS)
def test_fit_computes_on_gpu_and_returns_on_data_device(name, is_data_on_gpu, gpu, tmp_path):
    (model, data, options), data_device = FITS[name], gpu if is_data_on_gpu else CPU
    given = tuple(tensor.to(data_device) for tensor in data)
    fit = ppgen.fit(model, data=given, device="auto" if is_data_on_gpu else "cuda", **options, **OPTIONS)
    assert f"step: {fit.history.backend} on {gpu}" in str(fit) and "stayed" not in str(fit)
    for call in (fit.sample, fit.predict, lambda: fit.predict(data[0][:9].numpy())):
        draws, used_gpu = run_recorded(call)
        assert used_gpu and get_devices(draws) == {data_device}
    assert get_devices([fit.params, fit.guide(*given), fit.model(*given), sample_export(fit)]) == {
        data_device
    }
    assert fit.losses.is_cpu and get_devices(given) == {data_device}
    assert fit.summary(200)["mean"].notna().all()
    if name in ("Gaussian", "HMC"):
        assert fit.diagnose().ok
        assert_regression_posterior(fit.sample(4000)["weights"])
    fit.save(tmp_path / "fit")
    loaded = ppgen.load(tmp_path / "fit", model, options.get("guide"), data=data)
    torch.testing.assert_close(loaded.params, fit.params, check_device=False)
    assert not run_recorded(loaded.sample, 10)[1]


@pytest.mark.parametrize(
    "fit",
    [
        lambda data, **options: ppgen.fit(regression, data=data, **options),
        lambda data, **options: ppgen.Flow(layers=1, hidden=(4,)).fit(data, **options),
    ],
    ids=["fit", "family"],
)
def test_stream_trains_and_resumes_on_gpu(fit, gpu, tmp_path, monkeypatch):
    monkeypatch.setattr("ppgen.data.streams.WINDOW_BYTES", 1000)
    loader = DataLoader(TensorDataset(X, Y), batch_size=20, shuffle=True)
    options = {"steps": 8, "batch_size": 20, "device": "cuda", "checkpoint": tmp_path / "run", **OPTIONS}
    first, resumed = (fit(loader, **options) for _ in range(2))
    assert first.history.device == str(gpu) and "resumed from step 8" in str(resumed.history)
    assert torch.equal(first.losses, resumed.losses)


def test_verdict_runs_on_requested_device():
    fits = (
        ppgen.fit(regression, AutoNormal, data=(X, Y), steps=5, device=d, **OPTIONS) for d in ("cuda", "cpu")
    )
    assert [run_recorded(fit.diagnose)[1] for fit in fits] == [True, False]


def test_cpu_option_moves_gpu_data_to_cpu(gpu):
    def model(x, y):
        pyro.deterministic("is_cpu", torch.tensor(x.is_cpu))
        regression(x, y)

    fit = ppgen.fit(model, data=(X.to(gpu), Y.to(gpu)), device="cpu", **OPTIONS)
    draws = fit.sample(4000)
    assert fit.history.device == "cpu" and draws["is_cpu"].all() and get_devices([draws, fit.params]) == {gpu}
    assert_regression_posterior(draws["weights"])


def test_auto_counts_particles_and_draws(gpu, set_thresholds):
    set_thresholds(min_step_element_count=10_000, min_evaluation_element_count=1e5)
    losses = (pyro.infer.Trace_ELBO(num_particles=count) for count in (1, 30))
    fits = [ppgen.fit(regression, AutoNormal, data=(X, Y), loss=loss, steps=1, **OPTIONS) for loss in losses]
    assert [fit.history.device for fit in fits] == ["cpu", str(gpu)]
    assert run_recorded(fits[0].diagnose)[1]
    assert [run_recorded(fits[0].predict, draws=count)[1] for count in (5, 2000)] == [False, True]


@pytest.mark.usefixtures("large_work")
def test_large_work_uses_gpu_unless_cpu_is_requested(gpu):
    for device in ("auto", "cpu"):
        fit = ppgen.fit(regression, data=(X, Y), device=device, **OPTIONS)
        assert fit.history.device == (str(gpu) if device == "auto" else "cpu")
        assert run_recorded(fit.sample)[1] == (device == "auto")
    draws, used_gpu = run_recorded(ppgen.prior_predictive, regression, data=(X, Y))
    assert used_gpu and get_devices(draws) == {CPU}


@pytest.mark.usefixtures("large_work")
@pytest.mark.parametrize("options", [{}, {"guide": AutoNormal, "steps": 5}])
def test_auto_falls_back_once_and_explicit_device_raises(options, gpu):
    expected = ppgen.fit(closure_model, device="cpu", **options, **OPTIONS)
    fit = ppgen.fit(closure_model, **options, **OPTIONS)
    assert str(fit).count(f"stayed on the CPU, as the program does not run on {gpu}") == 1
    assert torch.equal(fit.losses, expected.losses)
    assert not run_recorded(fit.predict)[1]
    with pytest.raises(RuntimeError, match=f"does not run on {gpu}.*data="):
        ppgen.fit(closure_model, device="cuda", **options, **OPTIONS)


def test_out_of_memory_halves_chunks_or_names_batch_size(gpu, monkeypatch):
    monkeypatch.setenv("MAX_DRAW_COUNT", "1000")  # a fit would snapshot a Python variable

    def model(x, y):
        weights = pyro.sample("weights", dist.Normal(torch.zeros(3), 1.0).to_event(1))
        if x.device == gpu and torch.func.debug_unwrap(weights).numel() > 3 * int(
            os.environ["MAX_DRAW_COUNT"]
        ):
            raise torch.OutOfMemoryError
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(x @ weights, 1.0), obs=y)

    fit = ppgen.fit(model, data=(X, Y), device="cuda", **OPTIONS)
    predictions = fit.predict(draws=3001)["y"]
    assert (predictions.mean(0) - X @ COVARIANCE @ X.T @ Y).abs().max() < 0.1 and len(predictions) == 3001
    monkeypatch.setenv("MAX_DRAW_COUNT", "0")
    for call in (fit.predict, lambda: ppgen.fit(model, AutoNormal, data=(X, Y), device="cuda", **OPTIONS)):
        with pytest.raises(torch.OutOfMemoryError, match=f"on {gpu}.*batch_size="):
            call()
    assert get_devices(fit.params) == {CPU}


def test_leapfrog_graph_holds_only_gpu_tensors(gpu, monkeypatch):
    """A step that reads a value into Python has no graph, and one that branches on it has a guard."""
    graphs, step = [], HMC.step
    monkeypatch.setattr(
        HMC, "step", lambda self, *args: graphs.append(self.leapfrog.executor.graph) or step(self, *args)
    )
    fit = ppgen.fit(regression, data=(X, Y), method="hmc", device="cuda", **OPTIONS)
    assert graphs[-1].variable_devices == get_devices(list(graphs[-1].inputs)) == {gpu}
    assert not graphs[-1].branches
    assert fit.compiled == (gpu.type == "cuda"), fit.history.reason


SMALL = {"hidden": (8,)}
Z = torch.randn(5, 2, generator=GENERATOR)
FAMILIES = {
    "VAE": (
        lambda: ppgen.VAE(2, prior="flow", **SMALL),
        (TABLE,),
        lambda m: [
            m.log_prob(TABLE, 50),
            m.impute(INCOMPLETE, 20),
            m.encode(TABLE),
            m.reconstruct(TABLE),
            m.decode(Z),
            m.sample(9),
            m.elbo(TABLE),
        ],
    ),
    "VAE on arrays": (
        lambda: ppgen.VAE(2, **SMALL),
        (X.numpy(),),
        lambda m: [m.log_prob(X, 50), m.impute(X.where(X < 1, torch.nan).numpy(), 20), m.sample(9)],
    ),
    "ConditionalVAE": (
        lambda: ppgen.ConditionalVAE(2, **SMALL),
        (X, LABELS),
        lambda m: [
            m.log_prob(X, LABELS, 50),
            m.log_prob(X, particles=50),
            m.predict_proba(X),
            m.predict(X),
            m.decode(Z, "a"),
            m.sample(9, "a"),
            m.sample_joint(9),
        ],
    ),
    "Flow": (
        lambda: ppgen.Flow(layers=2, **SMALL),
        (TABLE[["x", "n"]], TABLE["kind"]),
        lambda m: [
            m.log_prob(TABLE[["x", "n"]], "a"),
            m.to_noise(TABLE[["x", "n"]], "a"),
            m.from_noise(Z, "a"),
            m.sample(9, "a"),
        ],
    ),
    "continuous Flow": (
        lambda: ppgen.Flow(layers=2, **SMALL),
        (X,),
        lambda m: [m.log_prob(X), m.to_noise(X)],
    ),
    "GAN": (lambda: ppgen.GAN(**SMALL), (X, LABELS), lambda m: [m.sample(9, "a")]),
}


@pytest.mark.usefixtures("large_work")
@pytest.mark.parametrize("device", ["auto", "cuda"])
@pytest.mark.parametrize("name", FAMILIES)
def test_family_computes_on_gpu_and_returns_on_cpu(name, device, gpu, tmp_path):
    make_family, data, evaluate = FAMILIES[name]
    family = make_family().fit(*data, steps=3, device=device, **OPTIONS)
    results, used_gpu = run_recorded(evaluate, family)
    assert used_gpu and get_devices(results) == {CPU}
    assert "verdict" in str(family.diagnose())
    assert f"on {gpu}" in str(family) and "stayed" not in str(family)
    assert get_devices(family.state_dict()) == {gpu if device == "cuda" else CPU}
    family.save(tmp_path / "family")
    loaded = ppgen.load(tmp_path / "family")
    assert run_recorded(evaluate, loaded)[1] and get_devices(loaded.state_dict()) == {CPU}
    loaded._placement = placement.Placement("cpu")
    expected, used_gpu = run_recorded(evaluate, loaded)
    assert not used_gpu
    if name != "GAN":  # the first result is a log-probability
        assert (results[0] - expected[0]).mean().abs() < 0.3
