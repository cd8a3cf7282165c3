import typing

import numpy as np
import pyro
import pyro.distributions.transforms as transforms
import pytest
import torch
from scipy import stats

import ppgen
from ppgen.nn.flow import FlowKind

FIT_OPTIONS = {"seed": 0, "progress": False, "compile": "replay"}


def make_banana_data(rows, columns):
    first = torch.randn(rows, 1)
    return torch.cat([20 + 3 * first, (0.3 * first.square() + 0.4 * torch.randn(rows, 1)).exp() / 100], 1)[
        :, :columns
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("label", [None, "b"])
@pytest.mark.parametrize("kind", typing.get_args(FlowKind))
def test_flow_is_invertible_and_normalized_in_data_units(kind, label, dtype, request):
    if dtype is torch.float64:
        request.getfixturevalue("float64")
    for columns in (1, 2):
        x, context = make_banana_data(200, columns), label and ["a", "b"] * 100
        flow = ppgen.Flow(kind, layers=2, hidden=(8,)).fit(
            x, context, steps=12, lr=0.02, validation=None, **FIT_OPTIONS
        )
        z = flow.to_noise(x, label)
        torch.testing.assert_close(flow.from_noise(z, label), x, rtol=1e-3, atol=1e-5)

        features = flow._get_context_features(*flow._encode_data(x[:1], label)[1:])
        jacobian = torch.autograd.functional.jacobian(
            lambda row, flow=flow, c=features, d=dtype: flow.flow.to_noise(flow.codec(row[None], d)[0], c)[0][
                0
            ],
            x[0],
        )
        expected = torch.distributions.Normal(0, 1).log_prob(z[0]).sum() + jacobian.slogdet()[1]
        assert flow.log_prob(x[:1], label).item() == pytest.approx(expected.item(), abs=1e-3)

        # The quadrature cells are narrow where the samples are dense.
        samples = flow.sample(20_000, label, seed=0).double()
        edges = samples.quantile(
            torch.linspace(0, 1, 201).double().mul(torch.pi).cos().flip(0) / 2 + 0.5, dim=0
        )
        midpoints, widths = (edges[1:] + edges[:-1]).T / 2, edges.diff(dim=0).T
        grid, volumes = (torch.cartesian_prod(*axes).view(-1, columns) for axes in (midpoints, widths))
        masses = flow.log_prob(grid, label).exp() * volumes.prod(1)
        assert masses.sum() == pytest.approx(1, abs=0.01)
        in_lower_orthant = (grid < edges[100]).all(1)
        assert (samples < edges[100]).all(1).double().mean() == pytest.approx(
            float(masses[in_lower_orthant].sum()), abs=0.015
        )


def test_asinh_features_fit_skew_and_heavy_tails():
    distributions = [stats.lognorm(2), stats.t(2, 1e4, 0.01)]
    train, test = (
        np.stack([distribution.rvs(2000, random_state=seed) for distribution in distributions], 1)
        for seed in (0, 1)
    )
    flow = ppgen.Flow(hidden=(8,), layers=2).fit(train, steps=30, **FIT_OPTIONS)
    exact = sum(
        distribution.logpdf(column) for distribution, column in zip(distributions, test.T, strict=True)
    )
    assert flow.log_prob(test).mean() > exact.mean() - 0.1 and flow.log_prob_kind == "exact"


def test_early_stopping_prevents_overfitting():
    flow = ppgen.Flow().fit(torch.randn(128, 4), **FIT_OPTIONS)
    assert flow.log_prob(torch.randn(2000, 4)).mean() > -4 * 1.419 - 0.4


def test_integer_columns_get_seeded_mass_lower_bound():
    x = torch.poisson(torch.full((2000, 1), 3.0)).long()
    flow = ppgen.Flow(hidden=(8,), layers=2).fit(x, steps=100, **FIT_OPTIONS)
    levels = torch.arange(-5, 30)[:, None]
    masses = flow.log_prob(levels, particles=500).exp()
    assert flow.log_prob_kind == "lower bound" and torch.equal(flow.log_prob(x), flow.log_prob(x))
    assert masses.sum() == pytest.approx(1, abs=0.01) and flow.sample(5).dtype is torch.int64
    np.testing.assert_allclose(masses, stats.poisson(3).pmf(levels[:, 0]), atol=0.03)
    with pytest.raises(ValueError, match="fitted on integers"):
        flow.log_prob(torch.tensor([[0.5]]))


def test_numeric_context_shifts_density():
    context = 100 + 10 * torch.randn(1000)
    x = context[:, None] / 10 + 0.3 * torch.randn(1000, 1)
    flow = ppgen.Flow("affine_coupling", hidden=(16,), layers=2).fit(
        x, context, steps=200, lr=0.01, **FIT_OPTIONS
    )
    samples = flow.sample(2000, 110.0)
    assert samples.mean() == pytest.approx(11, abs=0.1) and samples.std() == pytest.approx(0.3, abs=0.05)
    assert flow.diagnose().ok and flow.plot().axes[0].lines
    with pytest.raises(TypeError, match="with a context"):
        flow.sample(1)


def test_pyro_transforms_train():
    first = torch.randn(1000, 1)
    x = torch.cat([first, first + 0.1 * torch.randn(1000, 1)], 1)
    flow = ppgen.Flow(transforms=[transforms.affine_autoregressive(2).inv]).fit(
        x, steps=300, lr=0.03, **FIT_OPTIONS
    )
    assert flow.log_prob(x).mean() > -2 * 1.419 - np.log(0.1) - 0.25


def test_fitted_flow_serves_as_prior():
    flow = ppgen.Flow(hidden=(8,), layers=2).fit(5 + 2 * torch.randn(4000, 1), steps=20, **FIT_OPTIONS)
    flow.requires_grad_(False)

    def model(y):
        pyro.sample("y", pyro.distributions.Normal(pyro.sample("mean", flow())[0], 2.0), obs=y)

    draws = ppgen.fit(model, data=torch.tensor(9.0), seed=0, progress=False).sample(4000)["mean"]
    assert draws.mean() == pytest.approx(7, abs=0.2) and draws.std() == pytest.approx(2**0.5, abs=0.15)


def test_diagnose_reports_point_mass():
    flow = ppgen.Flow(hidden=(8,), layers=2).fit(torch.randn(500, 2).clamp(max=1), steps=5, **FIT_OPTIONS)
    assert "is exactly 1 in" in flow.diagnose().advice[0]
