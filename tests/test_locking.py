"""Concurrent calls from threads, and their interaction with fork and Ctrl-C."""

import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoNormal

import ppgen
from ppgen import locking

OPTIONS = {"seed": 0, "progress": False, "compile": False, "steps": 5}
X = torch.linspace(-1, 1, 60)

ignore_fork_warning = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def model(x, y=None):
    slope = pyro.sample("slope", dist.Normal(0.0, 10.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(slope * x, 0.1), obs=y)


def draw_prior():
    return ppgen.prior_predictive(model, data=X, draws=3, seed=0)["y"]


def run_in_child():
    """Return the exit code of a forked process that calls ppgen."""
    process = multiprocessing.get_context("fork").Process(target=draw_prior, daemon=True)
    process.start()
    process.join(30)
    return process.exitcode


@pytest.mark.filterwarnings("ignore::ppgen.UntrustedFitWarning")
def test_concurrent_calls_equal_sequential_calls():
    fit = ppgen.fit(model, AutoNormal, data=(X, 2 * X), **OPTIONS)
    rows = torch.randn(60, 2)
    vae = ppgen.VAE(hidden=(4,)).fit(rows, **OPTIONS)
    calls = [
        draw_prior,
        lambda: fit.predict({"x": X}, 5, seed=1)["y"],
        lambda: fit.guide.median()["slope"],
        lambda: fit.params["AutoNormal.locs.slope"],
        lambda: ppgen.fit(model, AutoNormal, data=(X, -X), **OPTIONS).losses,
        lambda: ppgen.Flow(layers=1, hidden=(4,)).fit(rows, **OPTIONS).losses,
        lambda: vae.log_prob(rows, 5),
        lambda: vae.sample(5, seed=0),
        lambda: torch.tensor(ppgen.divergences.js(dist.Normal(0.0, 1.0), dist.Normal(1.0, 1.0), 100)),
    ]
    expected, interval = [call() for call in calls], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as executor:
            actual = list(executor.map(lambda call: call(), 3 * calls))
    finally:
        sys.setswitchinterval(interval)
    assert all(map(torch.equal, actual, 3 * expected))


def test_keyboard_interrupt_releases_lock():
    def interrupted_model():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ppgen.prior_predictive(interrupted_model)
    thread = threading.Thread(target=draw_prior, daemon=True)
    thread.start()
    thread.join(30)
    assert not thread.is_alive()


@ignore_fork_warning
def test_fork_inside_call_can_call_ppgen():
    assert locking.synchronized(run_in_child)() == 0


@ignore_fork_warning
@pytest.mark.parametrize(("call_seconds", "fork_timeout", "exit_code"), [(0.2, 30, 0), (30, 0.01, 1)])
def test_fork_during_other_thread_waits_or_raises(monkeypatch, call_seconds, fork_timeout, exit_code):
    monkeypatch.setattr(locking, "_FORK_TIMEOUT_SECONDS", fork_timeout)
    has_started, may_end = threading.Event(), threading.Event()
    hold_lock = locking.synchronized(lambda: (has_started.set(), may_end.wait(call_seconds)))
    with ThreadPoolExecutor(1) as executor:
        executor.submit(hold_lock)
        has_started.wait()
        actual = run_in_child()
        may_end.set()
    assert actual == exit_code
