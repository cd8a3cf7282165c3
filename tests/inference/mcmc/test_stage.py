"""`ppgen.fit` with HMC: the choice of method, calibration, and interruption."""

import signal

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import ppgen
from ppgen.inference.mcmc.hmc import HMC
from tests import known_posteriors


def run_fit(model, **options):
    return ppgen.fit(model, **{"seed": 0, "compile": "replay", "progress": False} | options)


def make_one_site_model(prior):
    return lambda: pyro.sample("z", prior)


NORMAL, STUDENT = make_one_site_model(dist.Normal(1.0, 2.0)), make_one_site_model(dist.StudentT(5.0))


@pytest.fixture
def chain_counts(monkeypatch):
    """The number of chains in each HMC transition."""
    counts, step = [], HMC.step

    def record_step(kernel, state, *args):
        counts.append(len(state.position))
        return step(kernel, state, *args)

    monkeypatch.setattr(HMC, "step", record_step)
    return counts


@pytest.mark.parametrize(
    ("model", "options", "runs_hmc"),
    [
        (NORMAL, {}, False),
        (NORMAL, {"method": "hmc"}, True),
        (STUDENT, {}, True),
        (STUDENT, {"method": "svi"}, False),
        (STUDENT, {"steps": 10}, False),
        (STUDENT, {"guide": "full_rank"}, False),
    ],
)
def test_method_selection(chain_counts, model, options, runs_hmc):
    run_fit(model, **options)
    assert bool(chain_counts) == runs_hmc


def test_heavy_tails_are_sampled(chain_counts):
    fit = run_fit(STUDENT, chains=48)
    assert set(chain_counts) == {48} and fit.diagnose().ok
    tail_mass = (fit.sample(4000)["z"].abs() > stats.t(5).ppf(0.99)).double().mean()
    assert tail_mass.item() == pytest.approx(0.02, abs=0.008)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "nuts"}, "method must be one of"),
        ({"method": "hmc", "steps": 10}, "takes no steps"),
        ({"method": "hmc", "guide": "flow"}, "takes no guide"),
        ({"method": "svi", "chains": 4}, "chains=4 applies to HMC"),
        ({"chains": 1}, "chains must be"),
    ],
)
def test_contradictory_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        run_fit(NORMAL, **options)


def test_random_density_is_not_sampled(chain_counts):
    def model():
        pyro.sample("z", dist.StudentT(5.0, 0.01 * torch.randn(())))

    with pytest.raises(ValueError, match="density is random"):
        run_fit(model, method="hmc")
    assert not chain_counts


@pytest.mark.parametrize("posterior", [known_posteriors.enumerated_mixture, known_posteriors.latent_bound])
def test_hmc_matches_known_posterior(posterior):
    known = posterior()
    fit = run_fit(known.model, data=known.data, method="hmc")
    assert max(known.compute_errors(fit.sample(4000))) < 0.1 and fit.diagnose().ok


def test_singular_covariance_rejects_only_its_own_chain():
    def model():
        correlation = pyro.sample("correlation", dist.Normal(0.0, 0.6))
        covariance = torch.eye(2) + correlation * (1 - torch.eye(2))
        pyro.factor("log_det", 4 * torch.linalg.cholesky(covariance).diagonal().log().sum())

    grid = np.linspace(-0.999, 0.999, 2000)
    _, sd = known_posteriors.compute_grid_moments(
        stats.norm.logpdf(grid, 0, 0.6) + 2 * np.log1p(-(grid**2)), grid
    )
    fit = run_fit(model, method="hmc")
    assert fit.sample(4000)["correlation"].std().item() == pytest.approx(sd, rel=0.06)


def test_simulation_based_calibration():
    """Independent replicates of a hierarchy share one fit. The ranks of their true values must be uniform."""
    replicate_count, group_count = 180, 4

    def model(y=None):
        with pyro.plate("replicates", replicate_count, dim=-2):
            mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
            scale = pyro.sample("scale", dist.LogNormal(-0.7, 0.5))
            with pyro.plate("groups", group_count, dim=-1):
                effect = pyro.sample("effect", dist.Normal(mean, scale))
                pyro.sample("y", dist.Normal(effect, 1.0), obs=y)

    truth = {name: site.get("value") for name, site in pyro.poutine.trace(model).get_trace().nodes.items()}
    truth |= {name: truth[name][:, 0] for name in ("mean", "scale")}

    def compute_min_p_value(draws):
        def summarize(values):
            # The log density of the effects tests the dependence between the sites, which marginals miss.
            mean, scale, effects = values["mean"], values["scale"], values["effect"]
            log_prior = dist.Normal(mean[..., None], scale[..., None]).log_prob(effects).sum(-1)
            return torch.stack([mean, scale, effects[..., 0], log_prior], -1)

        ranks = (summarize(draws) < summarize(truth)).double().mean(0)
        return stats.kstest(ranks.numpy(), "uniform", axis=0).pvalue.min()

    fit = run_fit(model, data={"y": truth["y"]})
    draws = fit.sample(1000)
    assert fit.diagnose().ok and compute_min_p_value(draws) > 0.005
    assert compute_min_p_value(draws | {"scale": draws["scale"].roll(1, 0) * 1.3}) < 0.005


@pytest.mark.parametrize("transition_count", [10, 60])
def test_interrupted_run_resumes_bitwise(monkeypatch, tmp_path, transition_count):
    step, calls = HMC.step, []

    def send_sigint(*args):
        calls.append(None)
        if len(calls) == transition_count:
            signal.raise_signal(signal.SIGINT)
        return step(*args)

    monkeypatch.setattr(HMC, "step", send_sigint)
    interrupted = run_fit(STUDENT, checkpoint=tmp_path / "run")
    assert not interrupted.finished and not interrupted.diagnose().ok
    with pytest.warns(ppgen.UntrustedFitWarning):
        assert interrupted.sample(10)["z"].isfinite().all()
    resumed = run_fit(STUDENT, checkpoint=tmp_path / "run")
    total_count = len(calls)
    assert any(note.startswith("resumed HMC") for note in resumed.history.notes)
    expected = run_fit(STUDENT).sample(100)
    assert len(calls) == 2 * total_count  # no transition ran twice
    for actual in (resumed, run_fit(STUDENT, checkpoint=tmp_path / "run")):
        torch.testing.assert_close(actual.sample(100), expected, rtol=0, atol=0)
    with pytest.raises(ppgen.BadFile, match="differ in chains"):
        run_fit(STUDENT, checkpoint=tmp_path / "run", chains=8)


def test_interrupt_before_the_first_transition_keeps_the_gaussian(monkeypatch):
    def raise_interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(HMC, "init", raise_interrupt)
    fit = run_fit(NORMAL, method="hmc")
    assert not fit.finished and fit.guide()["z"].isfinite()


def test_progress_bar_names_hmc(capsys):
    run_fit(STUDENT, progress=True)
    assert "HMC" in capsys.readouterr().err
