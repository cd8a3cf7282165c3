"""Ctrl-C, a failed write and divergence never cost trained parameters."""

import signal

import pyro
import pyro.distributions as dist
import pytest
import torch

import ppgen
from ppgen import fitting
from ppgen.inference.automatic.search import GaussianSearch
from ppgen.program.parameters import Parameters
from ppgen.training import trainer
from tests.training import normal_mean
from tests.training.jobs import Y

OPTIONS = {"seed": 0, "progress": False, "compile": False}


@pytest.fixture(autouse=True)
def default_interrupt_handler():
    """A shell starts a background job with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def interrupt_before(monkeypatch, owner, name, signal_count=1):
    function = getattr(owner, name)

    def interrupt_and_call(*args, **kwargs):
        for _ in range(signal_count):
            signal.raise_signal(signal.SIGINT)
        return function(*args, **kwargs)

    monkeypatch.setattr(owner, name, interrupt_and_call)


def test_interrupt_after_last_step_keeps_result(monkeypatch):
    def fit_all():
        fit = normal_mean.quick_fit(data=Y, steps=5, **OPTIONS)
        families = ppgen.VAE(1, hidden=(4,)), ppgen.GAN(1, hidden=(4,))
        return [fit.params, *(family.fit(Y, steps=5, **OPTIONS).state_dict() for family in families)]

    expected, handler = fit_all(), signal.getsignal(signal.SIGINT)
    interrupt_before(monkeypatch, Parameters, "write_back")
    torch.testing.assert_close(fit_all(), expected, rtol=0, atol=0)
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize("options", [{"method": "hmc"}, {"batch_size": 16}], ids=["HMC", "SVI"])
def test_interrupt_between_stages_stops_the_next_stage(monkeypatch, options):
    interrupt_before(monkeypatch, fitting, "build_objective")
    fit = ppgen.fit(normal_mean.model, data=Y, **options, **OPTIONS)
    assert not fit.finished and "interrupted" in str(fit)
    with pytest.warns(ppgen.UntrustedFitWarning):
        assert abs(fit.summary()["mean"].iloc[0] - normal_mean.posterior(Y)[0]) < 0.1


def test_second_interrupt_raises(monkeypatch):
    interrupt_before(monkeypatch, Parameters, "write_back", signal_count=2)
    with pytest.raises(KeyboardInterrupt):
        normal_mean.quick_fit(data=Y, steps=2, **OPTIONS)


def test_interrupt_before_first_step_keeps_previous_fit(monkeypatch):
    vae = ppgen.VAE(1, hidden=(4,)).fit(Y, steps=5, **OPTIONS)
    expected = vae.encode(Y)
    interrupt_before(monkeypatch, trainer.Trainer, "_run_steps")
    with pytest.raises(KeyboardInterrupt):
        vae.fit(Y + 1, steps=5, **OPTIONS)
    assert torch.equal(vae.encode(Y), expected)


@pytest.mark.parametrize("guide", [normal_mean.guide, None])
@pytest.mark.parametrize("name", ["file/run", "directory"])
def test_invalid_checkpoint_path_fails_before_training(tmp_path, monkeypatch, guide, name):
    (tmp_path / "file").touch()
    (tmp_path / "directory").mkdir()
    monkeypatch.setattr(trainer.Trainer, "_run_steps", lambda *_: pytest.fail("took a step"))
    monkeypatch.setattr(GaussianSearch, "iterate_steps", lambda *_: pytest.fail("took a step"))
    with pytest.raises(OSError, match=name.partition("/")[0]):
        ppgen.fit(normal_mean.model, guide, data=Y, checkpoint=tmp_path / name, **OPTIONS)


def test_diverged_run_does_not_depend_on_strides(monkeypatch):
    def model():
        level = pyro.sample("level", dist.Normal(0.0, 0.1))
        pyro.factor("barrier", 1e3 * level + 1e-3 * (1 - level).log())

    def guide():
        pyro.sample("level", dist.Normal(pyro.param("location", torch.tensor(0.0)), 1e-3))

    def draw_after_fit(stride_seconds):
        monkeypatch.setattr(trainer, "_STRIDE_SECONDS", stride_seconds)
        with pytest.warns(RuntimeWarning, match="kept the last parameters"):
            fit = ppgen.fit(model, guide, steps=500, lr=0.5, **OPTIONS)
        with pytest.warns(ppgen.UntrustedFitWarning):
            return fit.summary(10).to_numpy().tolist()

    assert draw_after_fit(0) == draw_after_fit(1000)
