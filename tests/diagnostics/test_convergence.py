"""Convergence statistics against ArviZ and closed forms."""

import arviz as az
import numpy as np
import pytest
import torch

from ppgen.diagnostics.convergence import compute_convergence


def sample_autoregression(correlation, chain_count=8, draw_count=500):
    draws = torch.randn(chain_count, draw_count, dtype=torch.float64)
    for index in range(1, draw_count):
        draws[:, index] = correlation * draws[:, index - 1] + (1 - correlation**2) ** 0.5 * draws[:, index]
    return draws


CHAINS = {
    "correlated": lambda: sample_autoregression(0.8),
    "antithetic": lambda: sample_autoregression(-0.3),
    "heavy tails": lambda: sample_autoregression(0.5) / sample_autoregression(0.5),
    "ties and odd length": lambda: sample_autoregression(0.5, draw_count=201).repeat_interleave(3, dim=1),
    "shifted chain": lambda: sample_autoregression(0.5) + 0.3 * (torch.arange(8) == 0)[:, None],
    "scaled chain": lambda: sample_autoregression(0.5) * (1 + (torch.arange(8) == 0)[:, None]),
}


@pytest.mark.parametrize("name", CHAINS)
def test_statistics_match_arviz(name):
    draws = CHAINS[name]()
    actual, array = compute_convergence(draws[..., None]), draws.numpy()
    assert actual.r_hat.item() == pytest.approx(az.rhat(array), abs=1e-4)
    assert actual.bulk_ess.item() == pytest.approx(az.ess(array, method="bulk"), rel=0.08)
    assert actual.tail_ess.item() == pytest.approx(az.ess(array, method="tail"), rel=0.05)


def test_sd_error_matches_spread_of_replicates():
    draws = sample_autoregression(0.7, chain_count=8 * 300, draw_count=200).view(300, 8, 200).permute(1, 2, 0)
    actual = compute_convergence(draws)
    assert actual.sd_error.mean().item() == pytest.approx(draws.std((0, 1)).std().item(), rel=0.15)
    assert actual.scale_ess.mean().item() == pytest.approx(1600 * (1 - 0.49) / (1 + 0.49), rel=0.15)


@pytest.mark.parametrize("draws", [torch.ones(4, 100, 2), torch.randn(4, 3, 2)])
def test_constant_or_short_chains_give_nan(draws):
    assert np.isnan(compute_convergence(draws).bulk_ess.numpy()).all()
