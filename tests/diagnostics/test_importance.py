import math

import pytest
import torch

from ppgen.diagnostics.importance import compute_importance_weights, resample_indices


def test_gaussian_weights_match_closed_form():
    """With proposal N(0, 1) and target N(0.5, 1), the ESS per draw is exp(-0.25)."""
    z = torch.randn(40_000, 1, dtype=torch.float64)
    result = compute_importance_weights(
        0.5 * z - 0.125 + 7, {"z": z[..., None]}, torch.ones(len(z), dtype=z.dtype)
    )
    assert result.is_reliable and result.ess / len(z) == pytest.approx(math.exp(-0.25), abs=0.01)
    assert (result.shifts.mean.size, result.shifts.sd.size) == pytest.approx((0.5, 0), abs=0.02)
    assert result.log_evidence == pytest.approx(7, abs=0.01)


def test_resampling_counts_are_proportional_to_weights():
    weights = torch.rand(50, dtype=torch.float64).softmax(0)
    indices = resample_indices(weights, 1000)
    assert (indices.bincount(minlength=50) - 1000 * weights).abs().max() < 1
    assert indices[:500].double().mean() == pytest.approx(indices[500:].double().mean(), abs=3)
