import math

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, optimize, spatial, stats

from ppgen.divergences import js, kl, mmd, wasserstein

distributions = st.builds(
    lambda kind, loc, scale: kind(loc, scale),
    st.sampled_from([dist.Normal, dist.Laplace, dist.Logistic]),
    st.floats(-2, 2),
    st.floats(0.5, 2),
)


def test_kl_matches_closed_form_in_both_directions():
    p, q = dist.Normal(0.0, 1.0), dist.Normal(1.0, 2.0)
    assert kl(p, q) == pytest.approx(math.log(2) + 2 / 8 - 0.5) and kl(p, q).error == 0
    assert kl(q, p) == pytest.approx(-math.log(2) + 5 / 2 - 0.5)


def test_monte_carlo_kl_matches_quadrature():
    p, q = stats.t(5), stats.logistic(1, 2)
    estimate = kl(dist.StudentT(5.0), dist.Logistic(1.0, 2.0))
    expected = integrate.quad(lambda x: p.pdf(x) * (p.logpdf(x) - q.logpdf(x)), -200, 200)[0]
    assert abs(estimate - expected) < 3 * estimate.error < 0.03


def test_js_matches_scipy_and_disjoint_support_limit():
    p, q = torch.tensor([0.1, 0.2, 0.7]), torch.tensor([0.5, 0.4, 0.1])
    estimate = js(dist.Categorical(p), dist.Categorical(q))
    assert abs(estimate - spatial.distance.jensenshannon(p, q) ** 2) < 3 * estimate.error
    assert js(dist.Uniform(0.0, 1.0), dist.Uniform(2.0, 3.0)) == pytest.approx(math.log(2))
    assert kl(dist.StudentT(5.0), dist.Gamma(2.0, 1.0)) == math.inf


@given(distributions, distributions)
def test_non_negativity_identity_and_symmetry(p, q):
    a, b = p.sample((60, 2)), q.sample((50, 2))
    for divergence, first, second in ((kl, p, q), (js, p, q), (wasserstein, a, b), (mmd, a, b)):
        estimate = divergence(first, second)
        assert estimate >= -4 * estimate.error - 1e-6
        assert divergence(first, first) == pytest.approx(0, abs=1e-6)
    assert js(p, q) == js(q, p)


def test_wasserstein_matches_scipy():
    a, b = np.random.default_rng(0).normal(size=(2, 80, 3))
    assert wasserstein(a[:, 0], b[:50, 1]) == pytest.approx(stats.wasserstein_distance(a[:, 0], b[:50, 1]))
    costs = spatial.distance.cdist(a, b) ** 2
    assert wasserstein(a, b, 2) == pytest.approx(costs[optimize.linear_sum_assignment(costs)].mean() ** 0.5)
    tables = [pd.DataFrame(points, columns=list("uvw")) for points in (a, b)]
    assert wasserstein(tables[0], tables[1][list("wvu")]) == wasserstein(a, b)


def test_sliced_wasserstein_of_translation_matches_closed_form():
    a = torch.randn(5000, 3)
    estimate = wasserstein(a, a + torch.tensor([2.0, 0, 0]), sliced=True)
    assert abs(estimate - 1) < 3 * estimate.error  # E|u_1| is 1/2 on the sphere


@pytest.mark.parametrize("row_count", [500, 10_000])
def test_gaussian_mmd_matches_closed_form(row_count):
    estimate = mmd(torch.randn(row_count), 1 + torch.randn(row_count), bandwidth=1.0)
    assert abs(estimate - 2 / 3**0.5 * (1 - math.exp(-1 / 6))) < 3 * estimate.error


@pytest.mark.parametrize("shift", [0.0, 1.0])
def test_mmd_standard_error_matches_empirical_sd(shift):
    estimates = [mmd(torch.randn(80, 2), shift + torch.randn(80, 2)) for _ in range(100)]
    assert 0.7 < np.mean([estimate.error for estimate in estimates]) / np.std(estimates) < 2


def test_invalid_arguments_raise():
    with pytest.raises(TypeError, match="use wasserstein or mmd"):
        kl(torch.randn(5), torch.randn(5))
    with pytest.raises(ValueError, match="discrete"):
        js(dist.Poisson(1.0), dist.Normal(0.0, 1.0))
    with pytest.raises(ValueError, match="b must contain rows of finite"):
        mmd([1.0, 2.0], [1.0, math.nan])


@pytest.mark.parametrize("metric", [wasserstein, mmd, lambda a, b: wasserstein(a, b, sliced=True)])
def test_distances_are_translation_invariant(metric):
    a, b = np.random.default_rng(0).integers(-4096, 4096, (2, 100, 3)) / 1024  # exact at the offset
    assert metric(a + 2**40, b + 1 + 2**40) == pytest.approx(metric(a, b + 1), rel=1e-8)


@pytest.mark.parametrize(("scale", "cluster_offset"), [(1e-12, 0), (1e12, 0), (1, 1e9)])
@pytest.mark.parametrize("p", [1, 2])
def test_wasserstein_is_optimal_at_any_scale(scale, cluster_offset, p):
    a, b = scale * np.random.default_rng(0).normal(size=(2, 60, 2))
    a[:30] += cluster_offset
    b[:30] += cluster_offset
    costs = spatial.distance.cdist(a, b) ** p
    expected = costs[optimize.linear_sum_assignment(costs)].mean() ** (1 / p)
    assert wasserstein(a, b, p) / expected == pytest.approx(1)


def test_wasserstein_of_many_rows_is_exact_or_raises():
    a = torch.randn(2100, 2, dtype=torch.float64)
    assert wasserstein(a, a + torch.tensor([3.0, 4.0]), 2) == pytest.approx(5)
    with pytest.raises(ValueError, match="sliced=True"):
        wasserstein(*torch.randn(2, 10_001, 2))
