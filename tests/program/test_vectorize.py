import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoDelta, AutoMultivariateNormal, AutoNormal
from torch.testing import assert_close

import ppgen
from ppgen.program import vectorize
from ppgen.program.vectorize import VectorizedFunction

DATA = torch.tensor([1.0, 0.0, 4.0])


def fill_in_loop(z):
    states = torch.zeros(4)
    tail = states[1:]
    for index in range(3):
        tail[index] = z[index].sin() + 0.5 * states[index]
    return states


def impute_data(z):
    completed = DATA.clone()
    completed[torch.tensor([1])] = z[:1]
    total = completed.new_ones(3)
    total += completed
    return total.square()


def branch_on_constant(z):
    flags, result = torch.zeros(2), torch.zeros(3)
    flags[0] = 1
    result[:] = z if flags[0] else -z
    return result


def assign_under_mask(z):
    result = torch.ones(3, 2)
    result[z > 0] = 5
    return result * z[:, None]


FUNCTIONS = {
    "OrderedLogistic": lambda z: dist.OrderedLogistic(z, z.exp().cumsum(0)).log_prob(torch.tensor([0, 3, 1])),
    "Multinomial": lambda z: dist.Multinomial(5, logits=z).log_prob(DATA),
    "Geometric": lambda z: dist.Geometric(z.sigmoid()).log_prob(DATA),
    "nested transform": lambda z: torch.func.grad(lambda x: x.sin().sum())(z),
    "no batching rule": lambda z: (2 * z).clamp_(-1, 1).cumsum_(0),
    **{f.__name__: f for f in (fill_in_loop, impute_data, branch_on_constant, assign_under_mask)},
}


@pytest.mark.filterwarnings("error:There is a performance drop")
@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS.keys())
def test_in_place_write_is_vectorized(function, never_loops, monkeypatch):
    monkeypatch.setattr(vectorize.warnings, "filterwarnings", lambda *_: None)
    z = torch.randn(6, 3, generator=torch.Generator().manual_seed(0), requires_grad=True)
    actual = VectorizedFunction(lambda inputs: {"y": function(inputs["z"])})({"z": z}, 6)["y"]
    expected = torch.stack([function(row) for row in z])
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(y.sum(), z) for y in (actual, expected)))


def test_write_into_existing_tensor_is_looped():
    buffer = torch.zeros(2)

    def write_buffer(inputs):
        buffer.detach()[0] = inputs["z"]
        return {"y": buffer.clone()}

    vectorized = VectorizedFunction(write_buffer)
    assert vectorized({"z": DATA}, 3)["y"][:, 0].tolist() == DATA.tolist()
    assert vectorized.is_looped


def test_retry_draws_the_noise_of_later_calls(never_loops):
    vectorized = VectorizedFunction(lambda _: {"y": fill_in_loop(torch.randn(3)) + torch.empty(4).normal_()})
    draws = []
    for _ in range(2):
        torch.manual_seed(0)
        draws.append(vectorized({}, 5)["y"])
    assert torch.equal(*draws) and len(draws[0][:, 0].unique()) == 5


@pytest.mark.parametrize("guide_class", [AutoNormal, AutoDelta, AutoMultivariateNormal])
def test_autoguide_with_plate_is_vectorized(guide_class, never_loops):
    def model(y):
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=y)

    fit = ppgen.fit(model, guide_class(model), data={"y": DATA}, steps=2, seed=0, progress=False)
    fit.diagnose()
    assert fit.sample(10)["z"].shape == (10, 3)
