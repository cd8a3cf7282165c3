"""Steps built by Inductor. A build takes seconds, so each program here covers many things."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.distributions import constraints
from pyro.infer import TraceEnum_ELBO
from torch import nn

from ppgen.engine.backends import Backend
from tests.engine.pyro_reference import Case, assert_fit_matches_pyro
from tests.training.normal_mean import assert_posterior, quick_fit


@pytest.mark.usefixtures("float64")
def test_enumeration_and_aten_fallback_draws_match_pyro():
    def model(y):
        weights = pyro.sample("weights", dist.Dirichlet(torch.ones(3)))
        rate = pyro.sample("rate", dist.Gamma(2.0, 2.0))
        shift = pyro.sample("shift", dist.Categorical(torch.ones(3)))
        locs = (torch.arange(3.0) + shift) * (100 if rate > 2 else 1)
        with pyro.plate("rows", len(y), subsample_size=6) as rows:
            k = pyro.sample("k", dist.Categorical(weights), infer={"enumerate": "parallel"})
            pyro.sample("y", dist.Normal(locs[k], rate), obs=y[rows])

    def guide(y):
        free = pyro.param("free", torch.full((8,), 3.0), constraints.positive)
        pyro.sample("weights", dist.Dirichlet(free[:3]))
        pyro.sample("rate", dist.Gamma(free[3], free[4]))
        pyro.sample("shift", dist.Categorical(free[5:]))

    def build_case():
        optimizer = pyro.optim.ClippedAdam({"lr": 0.002, "lrd": 0.99})
        return Case(model, guide, (torch.randn(9),), TraceEnum_ELBO(max_plate_nesting=1), optimizer)

    fit = assert_fit_matches_pyro(build_case, steps=12, compile=True)
    assert fit.history.backend is Backend.INDUCTOR, fit.history.reason
    assert fit.compiled


@pytest.mark.usefixtures("float64")
@pytest.mark.xfail(torch.__version__ < "2.13", reason="its Inductor fails here, and the graph is replayed")
def test_cholesky_factors_and_convolution_match_pyro():
    def build_case():
        conv = nn.Conv1d(1, 1, 2)

        def model(y):
            corr = pyro.sample("corr", dist.LKJCholesky(2, 2.0))
            mean = pyro.sample("mean", dist.StudentT(4.0, torch.zeros(2)).to_event(1))
            mean = mean + pyro.module("conv", conv)(y[:, None])[:, 0]
            with pyro.plate("rows", len(y)):
                pyro.sample("y", dist.MultivariateNormal(mean, corr @ corr.T + torch.eye(2)), obs=y)

        def guide(y):
            pyro.sample(
                "corr", dist.Delta(pyro.param("tril", torch.eye(2), constraints.corr_cholesky), event_dim=2)
            )
            pyro.sample("mean", dist.Normal(pyro.param("loc", torch.zeros(2)), 2.0).to_event(1))

        return Case(model, guide, (torch.randn(5, 2),))

    fit = assert_fit_matches_pyro(build_case, compile=True)
    assert fit.history.backend is Backend.INDUCTOR, fit.history.reason


@pytest.mark.xfail(torch.__version__ < "2.13", reason="its Inductor fails here, and the graph is replayed")
def test_batch_norm_dropout_and_onednn_products_match_pyro():
    def build_case():
        encoder = nn.Sequential(
            nn.Linear(256, 128, bias=False), nn.BatchNorm1d(128), nn.Tanh(), nn.Dropout(), nn.Linear(128, 2)
        )
        decoder = nn.Linear(2, 256)

        def model(x):
            with pyro.plate("rows", len(x)):
                z = pyro.sample("z", dist.Normal(torch.zeros(2), 1.0).to_event(1))
                pyro.sample("x", dist.Bernoulli(logits=pyro.module("decoder", decoder)(z)).to_event(1), obs=x)

        def guide(x):
            with pyro.plate("rows", len(x)):
                pyro.sample("z", dist.Normal(pyro.module("encoder", encoder)(x), 0.5).to_event(1))

        return Case(model, guide, (torch.rand(128, 256).round(),), optimizer=pyro.optim.SGD({"lr": 1e-4}))

    fit = assert_fit_matches_pyro(build_case, compile=True, rtol=2e-6)
    assert fit.history.backend is Backend.INDUCTOR, fit.history.reason


def test_small_batches_recover_posterior():
    y = 3 + torch.randn(10_000)
    fit = quick_fit(data=y, batch_size=10, compile="auto")
    assert fit.history.backend is Backend.INDUCTOR, fit.history.reason
    assert_posterior(fit, y, tolerance=0.25)


def run_script(name, **environment):
    command = [sys.executable, Path(__file__).with_name(name)]
    process = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, check=False
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.splitlines()


def test_build_preserves_process_settings_and_is_cached(tmp_path):
    cold = run_script("fresh_process.py", PPGEN_CACHE_DIR=str(tmp_path))
    warm = run_script("fresh_process.py", PPGEN_CACHE_DIR=str(tmp_path), CXX=str(tmp_path / "missing"))
    assert cold[0] == warm[0]
    # A build imports Dynamo and SymPy: the one wraps torch.manual_seed, and the other filters its warnings.
    assert set(ast.literal_eval(cold[1].removeprefix("changed: "))) <= {"torch.manual_seed", "warnings"}
    assert warm[1:] == ["changed: []", "bad index: IndexError", "imported: []"]
    assert warm[0].startswith("Inductor")
