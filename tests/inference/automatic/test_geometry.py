"""The choice of the Gaussian's layout and rank, and the probe of its tails."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import ppgen
from ppgen.data.arguments import bind_arguments
from ppgen.inference.automatic.gaussian import fit_gaussian
from ppgen.inference.automatic.selection import infer_layout
from ppgen.inference.automatic.tails import has_heavy_tails
from ppgen.program.bound_model import bind_model
from ppgen.training.options import Options

pytestmark = pytest.mark.usefixtures("float64")


def run_gaussian_stage(model):
    bound_model = bind_model(model, bind_arguments(model, None, torch.float64), dtype=torch.float64)
    return fit_gaussian(bound_model, None, Options(progress=False), layout=infer_layout(bound_model))


@pytest.mark.parametrize(
    ("prior", "expected"),
    [
        (dist.Normal(3.0, 2.0), False),
        (dist.Gamma(30.0, 1.0), False),
        (dist.StudentT(4.0), True),
        (dist.HalfCauchy(1.0), True),
    ],
)
def test_tail_probe(prior, expected):
    def model():
        z = pyro.sample("z", prior)
        pyro.sample("other", dist.Normal(torch.zeros(3), 1.0).to_event(1))
        return z

    result = run_gaussian_stage(model)
    assert has_heavy_tails(result.density, result.gaussian) == expected


def test_multivariate_funnel_is_non_centred_exactly():
    def model():
        log_scales = pyro.sample("log_scales", dist.Normal(torch.zeros(2), 1.5).to_event(1))
        scale_tril = log_scales.exp()[:, None] * torch.tensor([[1.0, 0.0], [0.8, 0.6]])
        with pyro.plate("groups", 5):
            pyro.sample("effects", dist.MultivariateNormal(torch.ones(2), scale_tril=scale_tril))

    fit = ppgen.fit(model, seed=0, method="svi", compile="replay", progress=False)
    draws = fit.sample(4000)
    standardized = (draws["effects"] - 1) / draws["log_scales"].exp()[:, None]
    assert stats.kstest(draws["log_scales"][:, 0].numpy(), stats.norm(0, 1.5).cdf).pvalue > 1e-3
    torch.testing.assert_close(
        standardized.flatten(0, 1).T.cov(), torch.tensor([[1, 0.8], [0.8, 1]]), rtol=0, atol=0.04
    )
    assert fit.diagnose().log_evidence == pytest.approx(0, abs=0.01)


def test_unbalanced_groups_are_partially_non_centred(tmp_path):
    noise = torch.tensor([0.02, 10.0]).repeat_interleave(10)
    y = (1 + noise**2).sqrt() * torch.randn(20)

    def model():
        scale = pyro.sample("scale", dist.LogNormal(0.0, 1.0))
        with pyro.plate("groups", 20):
            pyro.sample("y", dist.Normal(pyro.sample("effect", dist.Normal(0.0, scale)), noise), obs=y)

    grid = torch.linspace(-4, 4, 801)
    log_joint = dist.Normal(0, torch.hypot(grid.exp()[:, None], noise)).log_prob(y).sum(1)
    log_evidence = (log_joint + dist.Normal(0.0, 1.0).log_prob(grid)).logsumexp(0) + torch.tensor(0.01).log()
    result = run_gaussian_stage(model)
    assert result.ess_fraction > 0.6  # about 0.2 centred, and lower non-centred
    assert -result.history.losses[-1].item() == pytest.approx(log_evidence.item(), abs=0.3)

    fit = ppgen.fit(model, "full_rank", seed=0, compile="replay", progress=False)
    fit.save(tmp_path / "fit")
    torch.testing.assert_close(ppgen.load(tmp_path / "fit", model).sample(10, seed=0), fit.sample(10, seed=0))


@pytest.mark.parametrize(("coupling", "expected_rank"), [(0.0, 1), (0.8, 201)])
def test_full_covariance_requires_local_interactions(coupling, expected_rank):
    def model():
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        first = pyro.sample("first", dist.Normal(mean, torch.ones(100)).to_event(1))
        pyro.sample("second", dist.Normal(coupling * first, 1.0).to_event(1))

    result = run_gaussian_stage(model)
    assert result.gaussian.rank == expected_rank and result.ess_fraction > 0.95


def test_size_of_the_data_does_not_count_as_model_cost():
    def model(X, y):
        weights = pyro.sample("weights", dist.Normal(torch.zeros(100), 1.0).to_event(1))
        with pyro.plate("rows", len(X)):
            pyro.sample("y", dist.Normal(X @ weights, 1.0), obs=y)

    X = torch.randn(200, 100)
    bound_model = bind_model(model, bind_arguments(model, (X, X.sum(1)), torch.float64), dtype=torch.float64)
    result = fit_gaussian(bound_model, None, Options(progress=False), layout=infer_layout(bound_model))
    assert result.element_count < X.numel() / 2
