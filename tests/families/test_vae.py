import numpy as np
import pyro
import pytest
import torch
from pyro.infer import Predictive, Trace_ELBO
from sklearn.datasets import load_digits
from torch import nn
from torch.distributions import MultivariateNormal, Normal, kl_divergence

import ppgen
from ppgen.families.bounds import BoundTerms

FIT_OPTIONS = {"seed": 0, "progress": False, "compile": "replay"}


def make_factor_data(rows=600, strength=1.0):
    return strength * torch.randn(rows, 2) @ torch.randn(2, 5) + 0.5 * torch.randn(rows, 5) + 10


class LinearDecoder(nn.Module):
    """Means that are linear in z, and scales that do not depend on it."""

    def __init__(self):
        super().__init__()
        self.mean, self.raw_scale = nn.Linear(2, 5), nn.Parameter(torch.zeros(5))

    def forward(self, z):
        return self.mean(z), self.raw_scale.expand(len(z), 5)


@pytest.fixture(scope="module")
def linear_model():
    torch.manual_seed(0)
    x = make_factor_data()
    vae = ppgen.VAE(2, decoder=LinearDecoder(), hidden=(32,), objective="elbo").fit(
        x, steps=700, lr=0.02, **FIT_OPTIONS
    )
    mean = vae.decode(torch.zeros(1, 2))[0]
    loadings = vae.decode(torch.eye(2)) - mean
    sd = vae._make_likelihood(torch.zeros(1, 2)).parts[0].scale[0].detach()
    return vae, x, MultivariateNormal(mean, loadings.T @ loadings + sd.square().diag())


def test_linear_decoder_matches_probabilistic_pca(linear_model):
    vae, x, exact = linear_model
    torch.testing.assert_close(vae.log_prob(x[:50], 4000), exact.log_prob(x[:50]), atol=0.08, rtol=0)
    max_log_likelihood = MultivariateNormal(x.mean(0), x.T.cov()).log_prob(x).mean()
    assert exact.log_prob(x).mean() > max_log_likelihood - 0.1


def test_missing_cells_match_gaussian_marginal_and_conditional(linear_model):
    vae, x, exact = linear_model
    incomplete, covariance = x[:30].index_fill(1, torch.tensor([0]), torch.nan), exact.covariance_matrix
    marginal = MultivariateNormal(exact.mean[1:], covariance[1:, 1:]).log_prob(x[:30, 1:])
    torch.testing.assert_close(vae.log_prob(incomplete, 8000), marginal, atol=0.1, rtol=0)
    expected = (
        exact.mean[0] + (x[:30, 1:] - exact.mean[1:]) @ covariance[1:, 1:].inverse() @ covariance[1:, 0]
    )
    filled = vae.impute(incomplete, 8000)
    torch.testing.assert_close(filled[:, 0], expected, atol=0.05 * x[:, 0].std(), rtol=0)
    assert torch.equal(filled[:, 1:], x[:30, 1:])


def test_elbo_and_samples_match_pyro(linear_model):
    vae, x, exact = linear_model
    elbo = vae.elbo(x, 50)
    pyro_elbo = -Trace_ELBO(num_particles=50).loss(vae.model, vae.guide, x) / len(x)
    assert elbo.elbo == pytest.approx(pyro_elbo, abs=0.03) and elbo.elbo < exact.log_prob(x).mean()
    assert elbo.kl == pytest.approx(
        kl_divergence(Normal(*vae.encode(x, sd=True)), Normal(0, 1)).sum(1).mean().item(), abs=0.03
    )
    for draws in (vae.sample(20_000), Predictive(vae.model, num_samples=2)(rows=10_000)["x"].flatten(0, 1)):
        torch.testing.assert_close(draws.T.cov(), exact.covariance_matrix, atol=0.15, rtol=0.05)
    assert str(ppgen.graph(vae.model, data=x)) == "p(x|z) p(z)"


def test_closed_form_kl_matches_sampled_kl(linear_model):
    vae, x, _ = linear_model
    terms = BoundTerms.trace_pair(vae._run_model, vae._run_guide, x[:10], particles=20_000)
    torch.testing.assert_close(
        terms.compute_bound("closed_form"), terms.compute_bound("elbo"), atol=0.04, rtol=0
    )


def test_doubly_reparameterized_gradients_are_unbiased_with_lower_variance():
    x = make_factor_data(40)
    vae = ppgen.VAE(2, hidden=(4,)).fit(x, steps=3, **FIT_OPTIONS)
    parameters = [vae.encoder[-1].bias, vae.decoder[-1].bias]

    def compute_gradients(bound):
        terms = BoundTerms.trace_pair(vae._run_model, vae._run_guide, x[:1].expand(2000, 5), particles=5)
        return torch.cat(torch.autograd.grad(bound(terms).mean(), parameters))

    plain, reparameterized = (
        torch.stack([compute_gradients(bound) for _ in range(30)])
        for bound in (lambda terms: terms.log_weights.logsumexp(0), lambda terms: terms.compute_bound("iwae"))
    )
    assert (
        (plain.mean(0) - reparameterized.mean(0)).abs()
        < 4 * ((plain.var(0) + reparameterized.var(0)) / 30).sqrt()
    ).all()
    assert reparameterized[:, :4].var(0).sum() < plain[:, :4].var(0).sum() / 2


def test_collapse_is_detected_and_each_remedy_restores_active_units():
    x = load_digits().data[:600] > 8

    def fit_and_diagnose(kl_weight=8.0, **options):
        vae = ppgen.VAE(4, hidden=(32,), objective="elbo", **options)
        return vae.fit(x, steps=300, kl_weight=kl_weight, validation=None, **FIT_OPTIONS).diagnose()

    collapsed = fit_and_diagnose()
    assert collapsed.active_units == 0 and "collapsed" in collapsed.advice[0] and not collapsed.ok
    for report in (
        fit_and_diagnose(free_bits=0.5),
        fit_and_diagnose(kl_weight=0.5),
        fit_and_diagnose(ppgen.anneal(100)),
    ):
        assert report.active_units >= 3 and report.ok and report.gap > 0


@pytest.mark.parametrize(
    "likelihood, make_data",
    [
        ("bernoulli", lambda: torch.rand(200, 2) < 0.3),
        ("categorical", lambda: torch.randint(3, (200, 2))),
        ("counts", lambda: torch.poisson(torch.full((200, 1), 2.0)).long()),
        ("pixels", lambda: torch.randint(256, (200, 1), dtype=torch.uint8)),
    ],
)
def test_masses_sum_to_one_and_match_samples(likelihood, make_data):
    x = make_data()
    vae = ppgen.VAE(1, likelihood=likelihood, hidden=(8,)).fit(x, steps=60, **FIT_OPTIONS)
    levels = torch.arange(
        100 if likelihood == "counts" else 256 if likelihood == "pixels" else int(x.max()) + 1
    )
    support = torch.cartesian_prod(*[levels] * x.shape[1]).view(-1, x.shape[1])
    masses, samples = vae.log_prob(support.to(x.dtype), 2000).exp(), vae.sample(20_000)
    assert masses.sum() == pytest.approx(1, abs=0.02) and samples.dtype == x.dtype
    torch.testing.assert_close(samples.float().mean(0), masses @ support.float(), rtol=0.05, atol=0)


def test_grey_levels_are_binarized_per_batch():
    """If they were binarized once, a large network would memorize the rows."""
    x = torch.full((16, 200), 64, dtype=torch.uint8)
    vae = ppgen.VAE(4, likelihood="bernoulli", hidden=(64,)).fit(x, steps=300, validation=None, **FIT_OPTIONS)
    entropy = 200 * torch.distributions.Bernoulli(64 / 255).entropy()
    assert vae.losses[-100:].mean() == pytest.approx(float(entropy), rel=0.02)


def test_constant_column_has_finite_density():
    x = torch.cat([torch.randn(200, 1), torch.full((200, 1), 3.5)], dim=1)
    vae = ppgen.VAE(hidden=(8,)).fit(x, steps=300, lr=0.05, **FIT_OPTIONS)
    assert vae.log_prob(x).mean() < 3 and (vae.sample(100)[:, 1] - 3.5).abs().max() < 0.3


@pytest.mark.parametrize("options", [{"prior": "flow"}, {"posterior": "flow"}])
def test_flow_prior_or_posterior_keeps_density_normalized(options):
    x = torch.randn(300, 1) + 4 * (torch.rand(300, 1) < 0.5)
    vae = ppgen.VAE(2, hidden=(16,), **options).fit(x, steps=80, **FIT_OPTIONS)
    grid = torch.linspace(-12, 16, 141)[:, None]
    assert 0.2 * vae.log_prob(grid, 1000).exp().sum() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("shape", [(8, 8), (3, 9, 7), (9, 7, 3)])
def test_conv_networks_reconstruct_images(shape):
    levels = torch.randint(2, (100, *[1] * len(shape))) * 150 + 50
    x = (levels + torch.randint(10, (100, *shape))).to(torch.uint8)
    vae = ppgen.VAE(2, network="conv", hidden=(8, 8)).fit(x, steps=150, lr=0.01, **FIT_OPTIONS)
    assert (vae.reconstruct(x) - x).abs().mean() < 25 and vae.sample(3).shape == (3, *shape)
    assert len(vae.plot().axes) == 4


def test_to_arviz_exports_guide_draws(linear_model):
    vae, x, _ = linear_model
    z = vae.to_arviz(x[:7], draws=2000).posterior["z"]
    assert z.dims == ("chain", "draw", "rows", "latent")
    np.testing.assert_allclose(z.mean(("chain", "draw")), vae.encode(x[:7]), atol=0.05)


def test_seeded_fit_is_reproducible_and_preserves_global_state():
    x = make_factor_data(100)
    before = torch.get_rng_state()
    first, second = (
        ppgen.VAE(hidden=(8,)).fit(data, steps=20, **FIT_OPTIONS) for data in (x, x.double().numpy())
    )
    torch.testing.assert_close(first.losses, second.losses)
    assert torch.equal(before, torch.get_rng_state()) and not pyro.get_param_store().keys()


def test_unfitted_vae_raises():
    with pytest.raises(AttributeError, match=r"not fitted\. Call \.fit"):
        ppgen.VAE().sample(1)
