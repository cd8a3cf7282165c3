import math

import arviz as az
import numpy as np
import pytest
import torch
import xarray

from ppgen.diagnostics.pareto import get_max_k_hat, smooth_weights


def run_arviz_psis(log_weights):
    if hasattr(az, "psislw"):
        return az.psislw(log_weights.copy())
    # ArviZ 1 takes a log-likelihood, which has the opposite sign.
    smoothed, k_hat = xarray.DataArray(-log_weights, dims="draw").azstats.psislw(dim="draw")
    return smoothed.values, k_hat.values


@pytest.mark.parametrize("draw_count", [100, 3600])
def test_each_column_matches_arviz(draw_count):
    """These counts give an integer tail size; ArviZ versions round a fractional one differently."""
    log_weights = torch.randn(draw_count, 3, dtype=torch.float64) * torch.tensor([0.2, 1.0, 4.0]) - 1e4
    weights, k_hats = smooth_weights(log_weights)
    for column in range(3):
        smoothed, k_hat = run_arviz_psis(log_weights[:, column].numpy())
        assert k_hats[column] == pytest.approx(k_hat, abs=1e-6)
        np.testing.assert_allclose(weights[:, column], np.exp(smoothed), rtol=1e-6)


@pytest.mark.parametrize("shape", [0.2, 0.7, 1.2])
def test_k_hat_recovers_pareto_shape(shape):
    assert smooth_weights(-shape * torch.rand(20_000, 20).log())[1].mean() == pytest.approx(shape, abs=0.06)


def test_constant_tail_is_not_smoothed():
    log_weights = torch.zeros(1000, 2)
    log_weights[2:, 1] = -math.inf
    weights, k_hats = smooth_weights(log_weights)
    assert k_hats.tolist() == [0, math.inf]
    np.testing.assert_allclose(weights, log_weights.softmax(0), rtol=1e-6)


@pytest.mark.parametrize("shape", [0.2, 1.2])
def test_k_hat_ignores_ties_at_cutoff(shape):
    """Only 150 of the 425 largest weights exceed the common value."""
    log_weights = torch.zeros(20_000, 40)
    log_weights[:150] = -shape * torch.rand(150, 40).log()
    weights, k_hats = smooth_weights(log_weights)
    assert k_hats.mean() == pytest.approx(shape, abs=0.1) and (weights[150:] == weights[-1]).all()


def test_k_hat_threshold_depends_on_draw_count():
    assert [get_max_k_hat(count) for count in (100, 1000, 4000)] == pytest.approx([0.5, 2 / 3, 0.7])
