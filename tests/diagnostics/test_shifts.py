"""`compare_with_chains` on draws of known distributions."""

import math

import pytest
import torch

from ppgen.diagnostics.shifts import compare_with_chains


def compare(guide, chains, noise_margin=0.075):
    return compare_with_chains({"z": guide}, {"z": chains}, noise_margin)


@pytest.mark.parametrize(("mean", "sd"), [(0.5, 1.0), (0.0, 1.4), (0.0, 0.75), (-0.3, 1.2)])
def test_single_shifted_entry_matches_closed_form(mean, sd):
    chains = torch.randn(64, 100, 50)
    chains[..., 7] = mean + sd * chains[..., 7]
    shifts = compare(torch.randn(4000, 50), chains)
    assert shifts.mean.size == pytest.approx(abs(mean) / sd, abs=0.07)
    assert shifts.sd.size == pytest.approx(abs(1 / sd - 1), abs=0.06)


@pytest.mark.parametrize(
    "transform", [lambda z: z, lambda z: (1.5 * z).exp(), lambda z: (z > 3.5).float(), torch.ones_like]
)
def test_equal_distributions_have_small_shifts(transform):
    shifts = compare(transform(torch.randn(4000, 100)), transform(torch.randn(64, 64, 100)))
    assert shifts.max_size < 0.15 and shifts.tail.size < 0.03


def test_unmixed_chains_give_no_significant_shift():
    chains = torch.randn(64, 1, 100) + 0.01 * torch.randn(64, 12, 100)
    assert compare(torch.randn(4000, 100), chains, noise_margin=0).max_size < 0.15


def test_skew_is_detected_with_equal_moments():
    shifts = compare(1 + torch.randn(4000), torch.empty(64, 100).exponential_())
    assert shifts.max_size < 0.07 and shifts.tail.size == pytest.approx(0.161, abs=0.025)


def test_constant_chains_give_finite_shifts():
    shifts = compare(torch.randn(4000), torch.full((64, 12), 3.0))
    assert shifts.mean.size > 1 and shifts.sd.size > 1 and math.isfinite(shifts.max_size)
