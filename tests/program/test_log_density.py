"""`LogDensity` against a closed form, in eager mode and on its kernel."""

import pyro
import pyro.distributions as dist
import pytest
import torch

from ppgen.data.arguments import bind_arguments
from ppgen.engine.kernel import compile_kernel
from ppgen.program.bound_model import bind_model
from ppgen.program.layout import LatentLayout
from ppgen.program.log_density import LogDensity

COUNTS = torch.tensor([3.0, 0.0, 4.0])


def make_density(has_parameter=False, **options):
    def model(counts):
        prior_rate = pyro.param("prior_rate", torch.tensor(1.0)) if has_parameter else 1.0
        rate = pyro.sample("rate", dist.Gamma(2.0, prior_rate))
        with pyro.plate("rows", len(counts)):
            pyro.sample("counts", dist.Poisson(rate), obs=counts)

    bound_model = bind_model(model, bind_arguments(model, COUNTS), dtype=torch.float32)
    return LogDensity(bound_model, LatentLayout.from_trace(bound_model.trace), **options)


def assert_matches_closed_form(outputs, positions, prior_rate=1.0):
    """With u = log(rate), the density is 9 u - (3 + b) exp(u) + 2 log b - log(3! 4!) for prior rate b."""
    rate, constant = (3 + prior_rate) * positions.exp(), torch.tensor(prior_rate**2 / 144).log()
    torch.testing.assert_close(outputs, ((9 * positions - rate + constant)[:, 0], 9 - rate))


def test_repeated_calls_replay_bitwise():
    density, eager = make_density(), make_density(allows_kernel=False)
    with density.model.parameters.activate():
        for positions in torch.randn(40, 4, 1):
            outputs = density.value_and_grad(positions)
            assert_matches_closed_form(outputs, positions)
            torch.testing.assert_close(outputs, eager.value_and_grad(positions), rtol=0, atol=0)
    assert density._kernels[4].executor.backend == "graph replay" and not eager._kernels


def test_updated_model_parameter_is_not_constant():
    density = make_density(has_parameter=True)
    with density.model.parameters.activate():
        for prior_rate, positions in enumerate(torch.randn(40, 4, 1), start=1):
            pyro.param("prior_rate").data.fill_(prior_rate)
            assert_matches_closed_form(density.value_and_grad(positions), positions, prior_rate)


@pytest.mark.parametrize("call_count", [0, 27, 40])
def test_recorded_step_inlines_density(call_count):
    density = make_density()
    with density.model.parameters.activate():
        for positions in torch.randn(call_count, 4, 1):
            density.value_and_grad(positions)
        step = compile_kernel(
            density.value_and_grad, [torch.zeros(4, 1)], programs=density.programs, compile="replay"
        )
        for positions in torch.randn(8, 4, 1):
            assert_matches_closed_form(step(positions), positions)
    assert step.executor.backend == "graph replay"
