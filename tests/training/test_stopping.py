import numpy as np
import torch

from ppgen.training.stopping import is_decreasing, is_drifting


def compute_detection_rate(slope):
    noise = np.random.default_rng(0).standard_t(3, (100, 400))
    return np.mean([is_decreasing(1e6 + losses + slope * np.arange(400)) for losses in noise])


def test_false_positive_rate_on_noise_is_low():
    assert compute_detection_rate(0) < 0.2


def test_slope_below_step_noise_is_detected():
    assert compute_detection_rate(-0.005) > 0.95


def test_drift_is_distinguished_from_random_walk():
    step_sizes = np.full(400, 0.01)
    displacements = 0.01 * torch.randn(400, 50).sum(0)
    assert not is_drifting(displacements, torch.ones(50), step_sizes)
    displacements[7] = 2
    assert is_drifting(displacements, torch.ones(50), step_sizes)
    assert not is_drifting(displacements, torch.full((50,), 1e-6), step_sizes)
