"""Each fit owns its parameters, and its model and guide are bound to them."""

import pyro
import pyro.distributions as dist
import pyro.distributions.transforms as T
import pytest
import torch
from pyro.infer import Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from torch import nn

from tests.training.normal_mean import model, quick_fit


def empty_guide(*args):
    pass


def point_estimate(y):
    with pyro.plate("rows", 3):
        pyro.sample("y", dist.Normal(pyro.param("mean", torch.tensor(0.0)), 0.1), obs=y)


def test_stock_predictive_uses_fit_parameters():
    pyro.param("mean", torch.tensor(99.0))
    fits = {mean: quick_fit(point_estimate, empty_guide, data=[mean] * 3, steps=300) for mean in (2.0, -2.0)}
    for mean, fit in fits.items():
        draws = Predictive(fit.model, guide=fit.guide, num_samples=30)(None)["y"]
        assert draws.mean() == pytest.approx(mean, abs=0.1)
    assert dict(pyro.get_param_store().items()) == {"mean": 99}


def test_refitting_autoguide_preserves_first_fit():
    guide = AutoNormal(model)
    first, second = (quick_fit(model, guide, data=[mean] * 20, steps=400) for mean in (2.0, -2.0))
    assert first.guide.median()["mu"] == pytest.approx(2, abs=0.1)
    assert second.guide.median()["mu"] == pytest.approx(-2, abs=0.1)
    assert first.sample(100, seed=0)["mu"].mean() == pytest.approx(2, abs=0.15)
    assert not pyro.get_param_store().keys()


def make_linear_model(net):
    def model(x, y):
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(pyro.module("net", net)(x)[:, 0], 0.01), obs=y)

    return model


def test_refitting_module_updates_it_and_preserves_first_fit():
    net, x = nn.Linear(1, 1), torch.randn(9, 1)
    fits = {
        b: quick_fit(make_linear_model(net), empty_guide, data=(x, b * x[:, 0]), steps=400)
        for b in (1.0, -1.0)
    }
    assert net.weight.item() == pytest.approx(-1, abs=0.01)
    assert net.weight.grad is None
    for slope, fit in fits.items():
        draws = Predictive(fit.model, num_samples=5)(torch.ones(1, 1), None)["y"]
        assert draws.mean() == pytest.approx(slope, abs=0.05)


def test_module_name_may_collide_with_global_store():
    other, net, x = nn.Linear(1, 1), nn.Linear(1, 1), torch.randn(9, 1)
    before = pyro.module("net", other).weight.item()
    quick_fit(make_linear_model(net), empty_guide, data=(x, 2 * x[:, 0]), steps=400)
    assert net.weight.item() == pytest.approx(2, abs=0.01)
    assert other.weight.item() == before


def test_frozen_parameters_are_not_trained():
    net, x = nn.Linear(1, 1), torch.randn(9, 1)
    bias, weight = net.bias.requires_grad_(False).item(), net.weight.item()
    quick_fit(make_linear_model(net), empty_guide, data=(x, 2 * x[:, 0]), steps=10)
    assert net.bias.item() == bias
    assert net.weight.item() != weight


def test_unregistered_module_raises_and_is_unchanged():
    net = nn.Linear(1, 1)
    before = net.weight.item()

    def unregistered_model(y):
        pyro.sample("y", dist.Normal(net(pyro.param("x", torch.ones(1))), 1.0).to_event(1), obs=y)

    with pytest.raises(ValueError, match=r"uses a Linear.*pyro\.module"):
        quick_fit(unregistered_model, empty_guide, data=[3.0], steps=5)
    assert (net.weight.item(), net.weight.requires_grad) == (before, True)


def test_data_used_as_initial_value_is_not_mutated():
    def data_initialized_model(y):
        pyro.sample("y", dist.Normal(2 * pyro.param("start", y), 1.0).to_event(1), obs=y)

    y = torch.ones(3)
    assert (quick_fit(data_initialized_model, empty_guide, data=y, steps=10).params["start"] < 1).all()
    assert y.tolist() == [1, 1, 1]
    assert not y.requires_grad


def test_data_receives_no_gradient():
    source = torch.ones(3, requires_grad=True)
    assert quick_fit(data=2 * source, steps=5).losses.isfinite().all()
    assert source.grad is None


def test_parameter_without_initial_value_raises():
    def guide(y):
        pyro.sample("mu", dist.Normal(pyro.param("loc"), 1.0))

    pyro.param("loc", torch.tensor(0.0))
    with pytest.raises(KeyError, match="does not read the global parameter store"):
        quick_fit(model, guide, data=[1.0])


def test_stock_elbo_accepts_fitted_flow_without_inverse():
    flow = T.planar(1)

    def prior():
        pyro.sample("z", dist.Normal(torch.zeros(1), 1.0).to_event(1))

    def guide():
        base = dist.Normal(torch.zeros(1), 1.0).to_event(1)
        pyro.sample("z", dist.TransformedDistribution(base, [pyro.module("flow", flow)]))

    fit = quick_fit(prior, guide, steps=200)
    assert Trace_ELBO(num_particles=50).loss(fit.model, fit.guide) == pytest.approx(0, abs=0.1)


def test_fit_trains_under_no_grad():
    with torch.no_grad():
        assert quick_fit(data=[9.0], steps=10).params["loc"] > 0
