import pytest
import torch

import ppgen
from tests.training import normal_mean


def test_gradient_moments_match_closed_form():
    """With y = 2 and q = N(0, 1), the loss at a draw z is (z - 2)^2 / 2 + c, with mean gradient -2."""
    data = {"y": torch.tensor([2.0]), "prior_sd": 1.0}
    result = ppgen.gradient_variance(normal_mean.model, normal_mean.guide, data=data, draws=1500, seed=0)
    z = torch.randn(1_000_000)
    variances = {"reparameterized": 4.0, "score_function": float((z * ((z - 2) ** 2 / 2 + 0.919)).var())}
    for estimator, variance in variances.items():
        assert float(result.mean[estimator]["loc"]) == pytest.approx(-2, abs=3 * (variance / 1500) ** 0.5)
        assert float(result.variance[estimator]["loc"]) == pytest.approx(variance, rel=0.3)


def test_kl_weight_tempers_prior_and_warm_up_completes():
    y = torch.full((4,), 3.0)
    tempered = normal_mean.quick_fit(data={"y": y, "prior_sd": 1.0}, kl_weight=4.0, steps=2000)
    assert float(tempered.params["loc"]) == pytest.approx(1.5, abs=0.1)
    assert float(tempered.params["scale"]) == pytest.approx(0.5**0.5, rel=0.1)
    annealed = normal_mean.quick_fit(data=y, kl_weight=ppgen.anneal(10**6), steps=2000)
    normal_mean.assert_posterior(annealed, y)
    assert annealed.history.backend == "graph replay" and "sped up the KL warm-up" in str(annealed.history)
