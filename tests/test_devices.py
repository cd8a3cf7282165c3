"""Steps, seeds and memory on a GPU: with fake tensors, on a simulated device, and on a real one."""

import gc
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from pyro.infer.autoguide import AutoNormal
from torch._subclasses import FakeTensorMode

import ppgen
from models import hierarchical_regression, vae
from ppgen.engine.backends import Backend
from ppgen.program import placement
from ppgen.runtime import initialize_cuda, use_seed
from ppgen.training import trainer, window
from ppgen.training.history import History, Outcome
from tests.engine.graphs import capture_function
from tests.training.normal_mean import assert_posterior, quick_fit

X = torch.randn(120, 3, generator=torch.Generator().manual_seed(0))
LABELS = ["a", "b", None] * 40
TABLE = pd.DataFrame({"x": X[:, 0], "kind": LABELS, "n": np.arange(120) % 23, "flag": X[:, 1] > 0})
IMAGES = (X[:, :1, None] * torch.arange(64).view(8, 8)).to(torch.uint8)
SMALL = {"hidden": (8,)}
CPU = torch.device("cpu")


def fit_custom_pair(**options):
    with use_seed(0):
        pair = vae.VAE(3, 8, 2)
    return ppgen.fit(pair.model, pair.guide, data=(X > 0).float(), batch_size=16, **options)


FITS = {
    "fit": fit_custom_pair,
    "VAE": lambda **o: ppgen.VAE(**SMALL).fit(TABLE, **o),
    "VAE with flows": lambda **o: ppgen.VAE(prior="flow", posterior="flow", **SMALL).fit(X, **o),
    "VAE on images": lambda **o: ppgen.VAE(likelihood="bernoulli", network="conv", **SMALL).fit(IMAGES, **o),
    "ConditionalVAE": lambda **o: ppgen.ConditionalVAE(**SMALL).fit(X, LABELS, **o),
    "Flow": lambda **o: ppgen.Flow(layers=2, **SMALL).fit(TABLE[["x", "n"]], TABLE["flag"], **o),
    "GAN": lambda **o: ppgen.GAN(**SMALL).fit(X, TABLE["flag"], **o),
    "GAN on images": lambda **o: ppgen.GAN(loss="wasserstein", network="conv", **SMALL).fit(IMAGES, **o),
}


class StopTraining(Exception):
    pass


@pytest.mark.parametrize("name", FITS)
def test_captured_step_has_static_shapes_and_no_host_read(name, monkeypatch):
    """Fake tensors have no values, so a read or a shape that depends on one would raise."""

    def capture_step(self):
        self.runner.stage_feeds(self.feeds.generate(self.state.schedule, 0, 2))
        self.runner.run(1)
        (step,) = self.runner.executors
        raise StopTraining(capture_function(step.step.function, step.step.inputs, step.step.device))

    monkeypatch.setattr(trainer.Trainer, "run", capture_step)
    with pytest.raises(StopTraining) as raised:
        FITS[name](steps=2, progress=False)
    (step,) = raised.value.args
    with FakeTensorMode():
        step.module(*(torch.empty_strided(t.shape, t.stride(), dtype=t.dtype) for t in step.inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("name", FITS)
def test_step_holds_only_gpu_tensors(name, monkeypatch):
    def capture_step(self):
        self.runner.stage_feeds(self.feeds.generate(self.state.schedule, 0, 2))
        self.runner.run(2)
        (executor,) = self.runner.executors
        assert executor.graph, executor.reason
        raise StopTraining(executor.graph.variable_devices)

    monkeypatch.setattr(trainer.Trainer, "run", capture_step)
    with pytest.raises(StopTraining) as raised:
        FITS[name](steps=2, progress=False, device="cuda", compile="replay")
    assert raised.value.args == ({placement.select_device("cuda", False, CPU)},)


def run_python(*arguments):
    result = subprocess.run(
        [sys.executable, *arguments], cwd=Path(__file__).parents[1], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.skipif(torch.cuda.is_available(), reason="the same tests run on the real GPU")
def test_placement_on_simulated_gpu():
    tests = "tests/test_placement.py", "tests/test_devices.py::test_step_holds_only_gpu_tensors"
    selection = "not data_on_gpu or Gaussian or batches"  # the other cases repeat those with data on the CPU
    assert "skipped" not in run_python("-m", "pytest", "-p", "tests.simulated_gpu", "-k", selection, *tests)


def test_seed_reaches_gpu_that_is_initialized_inside_nested_contexts(monkeypatch):
    """A CPU generator substitutes for the GPU's."""
    generator = torch.Generator().manual_seed(123)
    initial_state, draws = generator.get_state(), []
    monkeypatch.setattr(torch.cuda, "default_generators", ())
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: bool(torch.cuda.default_generators))
    monkeypatch.setattr(torch.cuda, "init", lambda: setattr(torch.cuda, "default_generators", (generator,)))
    for _ in range(2):
        with use_seed(1):
            with use_seed(2):
                initialize_cuda()
                draws.append(torch.rand((), generator=generator))
            draws.append(torch.rand((), generator=generator))
        assert torch.equal(generator.get_state(), initial_state)
    assert draws == [torch.rand((), generator=torch.Generator().manual_seed(seed)) for seed in (2, 1, 2, 1)]


@pytest.mark.parametrize("rank", [0, 3])
def test_more_processes_than_gpus_is_an_error_on_every_rank(rank, monkeypatch):
    environment = {"TORCHELASTIC_RUN_ID": 0, "WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 4, "LOCAL_RANK": rank}
    for name, value in environment.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert placement.select_device("auto", True, CPU) == torch.device("cuda", rank)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert placement.select_device("auto", False, CPU) == CPU
    with pytest.raises(ValueError, match=r"LOCAL_RANK.*4 processes and 2 CUDA GPUs.*--nproc-per-node=2"):
        ppgen.VAE().fit(X, device="cuda")


@pytest.mark.parametrize(
    ("backend", "device", "expected"),
    [
        (Backend.REPLAY, "cpu", "step: graph replay on cpu, not compiled: cause"),
        (Backend.CUDA_GRAPH, "cuda:1", "step: CUDA graph on cuda:1, not fused: cause"),
    ],
)
def test_history_names_backend_and_device(backend, device, expected):
    history = History(torch.ones(1), Outcome.COMPLETED, backend, "cause", device=device)
    assert str(history).splitlines()[1] == expected


def test_mixed_precision_matches_full_and_removes_hooks():
    full, mixed = (FITS["VAE"](steps=20, seed=0, progress=False, precision=p) for p in ("full", "mixed"))
    assert 0 < (full.losses - mixed.losses).abs().max() < 0.05
    assert mixed.losses.dtype is torch.float32 and not any(m._forward_hooks for m in mixed.modules())


def test_data_exceeding_device_memory_uses_window(monkeypatch):
    monkeypatch.setattr("ppgen.training.placement.fits_on_device", lambda *_: False)
    monkeypatch.setattr("ppgen.data.streams.WINDOW_BYTES", 200)
    loads, load = [], window.DataWindow.load
    monkeypatch.setattr(
        window.DataWindow, "load", lambda self, index: loads.append(index) or load(self, index)
    )
    y = 3 + torch.randn(200)
    assert_posterior(quick_fit(data=y, batch_size=25, steps=3000), y)
    assert max(loads) > 1000


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "precision"), [*((n, "full") for n in FITS), *((n, "mixed") for n in FITS if n != "fit")]
)
def test_cuda_fit_matches_eager(name, precision, tmp_path):
    options = {"steps": 30, "seed": 0, "progress": False, "device": "cuda", "precision": precision}
    graphed, eager = (FITS[name](compile=compile, **options) for compile in (True, False))
    assert "CUDA graph" in graphed.history.backend, graphed.history.reason
    torch.testing.assert_close(graphed.losses, eager.losses, rtol=0.02, atol=0.02)
    assert "verdict" in str(graphed.diagnose())
    if name != "fit":
        graphed.save(tmp_path / "saved")
        loaded, given = ppgen.load(tmp_path / "saved"), [True] if graphed.takes_context else []
        torch.testing.assert_close(loaded.state_dict(), graphed.state_dict(), check_device=False)
        assert np.shape(loaded.sample(5, *given)) == np.shape(graphed.sample(5, *given))


FIRST_USE_SCRIPT = """
import ppgen, torch

torch.manual_seed(7)
rows, options = torch.randn(200, 4), {"steps": 10, "seed": 0, "progress": False}
ppgen.VAE().fit(rows, **options).log_prob(rows[:5])
assert not torch.cuda.is_initialized()
first, second = (ppgen.VAE().fit(rows, device="cuda:0", **options).losses for _ in range(2))
torch.testing.assert_close(first, second)
actual = torch.rand(3, device="cuda")
torch.manual_seed(7)
print(torch.equal(actual, torch.rand(3, device="cuda")))
"""


@pytest.mark.gpu
def test_first_use_of_cuda_is_seeded_and_keeps_users_generator():
    assert run_python("-c", FIRST_USE_SCRIPT).strip() == "True"


@pytest.mark.gpu
def test_calls_release_gpu_memory_without_cycle_collector():
    x, options = torch.randn(100_000, 50), {"seed": 0, "progress": False}

    def model(x, y):
        weights = pyro.sample("weights", pyro.distributions.Normal(torch.zeros(50), 1.0).to_event(1))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", pyro.distributions.Normal(x @ weights, 1.0), obs=y)

    def run_calls():
        results = [ppgen.VAE(hidden=(256, 256, 256)).fit(x, steps=100, batch_size=2048, **options)]
        results += [ppgen.fit(model, data=(x, x[:, 0] + torch.randn(len(x))), device="cuda", **options)]
        assert all(result.history.device.startswith("cuda") for result in results)
        return results, results[0].log_prob(x[:1000]), results[1].diagnose(), results[1].predict(draws=100)

    run_calls()  # cuBLAS keeps its workspaces
    gc.collect()
    initial_bytes = torch.cuda.memory_allocated()
    gc.disable()
    try:
        _results = run_calls()
        assert torch.cuda.memory_allocated() - initial_bytes < x.nbytes / 4
    finally:
        gc.enable()


@pytest.mark.gpu
def test_automatic_guide_and_svi_on_cuda():
    generator = torch.Generator().manual_seed(0)
    data = torch.arange(120) % 4, X[:, 0], torch.randn(120, generator=generator)
    on_cpu, on_gpu = (
        ppgen.fit(hierarchical_regression.model, data=tuple(t.to(device) for t in data), seed=0).summary()
        for device in ("cpu", "cuda")
    )
    assert ((on_cpu["mean"] - on_gpu["mean"]).abs() < 0.2 * on_cpu["sd"]).all()

    def losses(make, **options):
        pyro.clear_param_store()
        torch.manual_seed(0)
        model = hierarchical_regression.model
        svi = make(model, AutoNormal(model), pyro.optim.Adam({}), pyro.infer.Trace_ELBO(), **options)
        with torch.device("cuda"):
            given = [tensor.cuda() for tensor in data]
            return [svi.step(*given) for _ in range(15)]

    assert losses(ppgen.SVI, compile=True) == pytest.approx(losses(pyro.infer.SVI), rel=1e-3)
