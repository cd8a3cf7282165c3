import copy
import io
import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pyro.infer import SVI, Trace_ELBO
from torch.testing import assert_close

from ppgen.nn import FlowDistribution
from ppgen.nn.transforms import Conditioner

KINDS = ["affine_coupling", "affine_autoregressive", "spline_coupling", "spline_autoregressive"]
parametrize_kind = pytest.mark.parametrize("kind", KINDS)
parametrize_fast = pytest.mark.parametrize("fast", ["log_prob", "sample"])


def make_random_flow(features, context=0, *, scale=0.15, layers=3, **options):
    flow = FlowDistribution(features, context, layers=layers, hidden=(8, 8), **options)
    with torch.no_grad():
        for parameter in flow.parameters():
            parameter.add_(scale * torch.randn_like(parameter))
    return flow


def compute_gradient(value, flow):
    return torch.cat([part.flatten() for part in torch.autograd.grad(value, list(flow.parameters()))])


@parametrize_kind
@parametrize_fast
@pytest.mark.parametrize("context", [0, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
class TestContract:
    @pytest.mark.parametrize("features", [1, 5])
    def test_inverse_and_log_determinant(self, kind, fast, context, dtype, features):
        flow = make_random_flow(features, context, kind=kind, fast=fast).to(dtype)
        c = torch.randn(6, context, dtype=dtype) if context else None
        noise = (3 * torch.randn(2, 6, features, dtype=dtype)).requires_grad_()
        tolerance = dict.fromkeys(["atol", "rtol"], 3e-4 if dtype == torch.float32 else 1e-10)

        x, log_abs_det = flow.from_noise(noise, c)
        assert (x - noise).abs().mean() > 0.05
        assert_close(flow.to_noise(x, c), (noise, -log_abs_det), **tolerance)
        rows = [torch.autograd.grad(column.sum(), noise, retain_graph=True)[0] for column in x.unbind(-1)]
        assert_close(log_abs_det, torch.stack(rows, -2).slogdet().logabsdet, **tolerance)
        assert_close(
            flow(c).log_prob(x), dist.Normal(0, 1).log_prob(noise).sum(-1) - log_abs_det, **tolerance
        )

    @pytest.mark.parametrize("features", [1, 2])
    @torch.no_grad()
    def test_density_is_normalized_and_matches_samples(self, kind, fast, context, dtype, features):
        flow = make_random_flow(features, context, kind=kind, fast=fast, layers=2).to(dtype)
        density = flow(torch.randn(context, dtype=dtype) if context else None)
        cell_count, draw_count = 2000 if features == 1 else 120, 4000
        edges = torch.linspace(-3.5, 3.5, cell_count + 1, dtype=dtype).sinh()
        grid = torch.cartesian_prod(*[(edges[1:] + edges[:-1]) / 2] * features).view(-1, features)
        volume = torch.cartesian_prod(*[edges.diff()] * features).view(-1, features).prod(-1)
        mass = density.log_prob(grid).exp() * volume
        assert mass.sum() == pytest.approx(1, abs=5e-3)

        samples = density.sample((draw_count,))
        assert samples.dtype == dtype
        corners = torch.cartesian_prod(*[edges[cell_count // 3 :: cell_count // 12][:5]] * features).view(
            -1, 1, features
        )
        expected = (grid < corners).all(-1).to(dtype) @ mass
        observed = (samples < corners).all(-1).to(dtype).mean(-1)
        assert_close(observed, expected, atol=2 / math.sqrt(draw_count), rtol=0)


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(
    kind=st.sampled_from(KINDS),
    features=st.integers(1, 10),
    context=st.integers(0, 3),
    bins=st.integers(2, 12),
    batch=st.lists(st.integers(0, 3), max_size=3),
    input_scale=st.sampled_from([0.0, 1e-3, 1.0, 5.0, 1e6]),
    seed=st.integers(0, 1000),
)
def test_round_trip_with_random_configuration(kind, features, context, bins, batch, input_scale, seed):
    torch.manual_seed(seed)
    flow = make_random_flow(features, context, kind=kind, bins=bins).double()
    x = input_scale * torch.randn(*batch, features, dtype=torch.float64)
    c = torch.randn(*batch[1:], context) if context else None
    noise, log_abs_det = flow.to_noise(x, c)
    assert log_abs_det.shape == tuple(batch)
    assert_close(flow.from_noise(noise, c), (x, -log_abs_det))


@parametrize_kind
@parametrize_fast
@pytest.mark.parametrize("features", [1, 5])
def test_initialized_to_exact_identity(kind, fast, features):
    flow = FlowDistribution(features, 2, kind=kind, fast=fast, layers=3, bins=7)
    x, c = 3 * torch.randn(200, features), torch.randn(200, 2)
    for direction in flow.from_noise, flow.to_noise:
        assert_close(direction(x, c), (x, torch.zeros(200)), atol=0, rtol=0)


@parametrize_kind
def test_jacobians_are_dense(kind):
    flow = make_random_flow(5, 2, kind=kind, layers=4).double()
    inputs = torch.randn(20, 5, dtype=torch.float64), torch.randn(20, 2, dtype=torch.float64)
    for jacobian in torch.autograd.functional.jacobian(lambda *args: flow.to_noise(*args)[0].sum(0), inputs):
        assert (jacobian.abs().amax(1) > 1e-9).all()


@parametrize_kind
@parametrize_fast
def test_fast_direction_calls_each_conditioner_once(kind, fast):
    flow, calls = make_random_flow(4, kind=kind, fast=fast), []
    for module in flow.modules():
        if isinstance(module, Conditioner):
            module.register_forward_hook(lambda *_: calls.append(None))
    x = torch.randn(7, 4)
    directions = {
        "log_prob": [flow.to_noise, flow().log_prob, flow().expand((7,)).log_prob],
        "sample": [flow.from_noise, lambda _: flow().rsample()],
    }
    for name, functions in directions.items():
        for function in functions:
            calls.clear()
            function(x)
            assert len(calls) == (3 if name == fast or "coupling" in kind else 3 * 4)


@parametrize_kind
def test_no_values_are_cached_between_calls(kind):
    flow, other = make_random_flow(3, kind=kind), make_random_flow(3, kind=kind)
    density, x = flow(), torch.randn(5, 3)
    assert_close(
        compute_gradient(density.log_prob(x).sum(), flow), compute_gradient(density.log_prob(x).sum(), flow)
    )
    assert_close(copy.deepcopy(flow)().log_prob(x), density.log_prob(x))
    flow.load_state_dict(other.state_dict())
    assert_close(density.log_prob(x), other().log_prob(x))
    draw = density.sample((5,)).mul_(2)
    assert_close(density.log_prob(draw), other().log_prob(draw.clone()))


@parametrize_kind
@parametrize_fast
def test_log_prob_gradient_at_own_samples(kind, fast):
    flow = make_random_flow(3, kind=kind, fast=fast).double()
    torch.manual_seed(1)
    x = flow().rsample((5,))
    torch.manual_seed(1)
    _, log_abs_det = flow.from_noise(torch.randn(5, 3, dtype=torch.float64))
    assert_close(compute_gradient(flow().log_prob(x).sum(), flow), compute_gradient(-log_abs_det.sum(), flow))
    # The score, with the draw held fixed.
    assert compute_gradient(flow().log_prob(flow().sample()), flow).norm() > 0.1


def test_state_dict_includes_permutations():
    flow, loaded, x = make_random_flow(5), make_random_flow(5), torch.randn(4, 5)
    layer = flow.transform.layers[0]
    layer.order = layer.order.roll(1)
    layer.inverse_permutation = layer.order.argsort()
    file = io.BytesIO()
    torch.save(flow.state_dict(), file)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert torch.equal(loaded().log_prob(x), flow().log_prob(x))


@parametrize_kind
@parametrize_fast
class TestExtremesInFloat32:
    def test_large_inputs_round_trip(self, kind, fast):
        flow = make_random_flow(4, 1, kind=kind, fast=fast, scale=0.1)
        x, c = torch.randn(200, 4) * torch.tensor([1e6, 1, 1e6, 1]), torch.randn(200, 1)
        assert_close(flow.from_noise(flow.to_noise(x, c)[0], c)[0], x, atol=5e-3, rtol=1e-3)

    @pytest.mark.parametrize("input_scale", [3, 1e6])
    def test_large_weights_give_finite_values_and_gradients(self, kind, fast, input_scale):
        flow = make_random_flow(4, 1, kind=kind, fast=fast, scale=10)
        x, c = input_scale * torch.randn(200, 4), input_scale * torch.randn(200, 1)
        for value in flow(c).log_prob(x), flow(c).rsample():
            assert value.isfinite().all()
            assert compute_gradient(value.mean(), flow).isfinite().all()


@parametrize_kind
def test_runs_on_meta_device(kind):
    # A meta tensor has no values, so masks, item() and branches on it all raise.
    flow = make_random_flow(3, 2, kind=kind, layers=2).to("meta")
    with pyro.validation_enabled(False):
        density = flow(torch.empty(4, 2, device="meta"))
        log_prob = density.log_prob(density.rsample())
    assert log_prob.is_meta
    assert log_prob.shape == (4,)


@parametrize_kind
@pytest.mark.filterwarnings("error")  # vmap warns when it falls back to a loop
def test_vmap(kind):
    flow, x, c = make_random_flow(3, 2, kind=kind), torch.randn(4, 3), torch.randn(4, 2)
    for function in flow.from_noise, flow.to_noise, lambda x, c: flow(c).log_prob(x):
        assert_close(torch.vmap(function)(x, c), function(x, c), atol=1e-4, rtol=1e-4)
        assert_close(torch.vmap(function, (None, 0))(x[0], c), function(x[0], c), atol=1e-4, rtol=1e-4)


def test_shapes_and_log_prob_match_transformed_distribution():
    density = make_random_flow(3, 2).double()(torch.randn(4, 2))
    assert isinstance(density, dist.TransformedDistribution)
    assert (density.batch_shape, density.event_shape) == ((4,), (3,))
    expanded = density.expand((5, 4))
    x = expanded.rsample((2,))
    assert x.shape == (2, 5, 4, 3)
    assert x.unique().numel() == x.numel()
    assert expanded.log_prob(x[0, 0, 0]).shape == (5, 4)
    reference = dist.TransformedDistribution(density.base_dist, density.transforms)
    assert_close(expanded.log_prob(x), reference.log_prob(x))


def run_svi(model, guide, steps, **elbo):
    svi = SVI(model, guide, pyro.optim.ClippedAdam({"lr": 0.03, "lrd": 0.98}), Trace_ELBO(**elbo))
    for _ in range(steps):
        svi.step()


def test_pyro_svi_trains_flow_as_likelihood_in_plate():
    flow = FlowDistribution(2, 1, layers=2, hidden=(16,))
    c = torch.randn(400, 1)
    target = dist.Normal(torch.cat([c, -c], -1), 0.5).to_event(1)
    x = target.sample()

    def model():
        pyro.module("flow", flow)
        with pyro.plate("rows", len(x)):
            pyro.sample("x", flow(c), obs=x)

    run_svi(model, lambda: None, steps=60)
    test_samples = target.sample((5,))
    assert (
        target.log_prob(test_samples) - flow(c).log_prob(test_samples)
    ).mean() < 0.25  # 1.6 at initialization


def test_pyro_svi_trains_flow_as_guide_in_plate():
    flow = FlowDistribution(2, kind="affine_autoregressive", fast="sample", layers=1, hidden=(4,))

    def model():
        with pyro.plate("rows", 100):
            z = pyro.sample("z", dist.Normal(torch.zeros(2), 1).to_event(1))
            pyro.sample("x", dist.Normal(z, 1).to_event(1), obs=torch.tensor([1.0, -1.0]))

    def guide():
        pyro.module("flow", flow)
        with pyro.plate("rows", 100):
            pyro.sample("z", flow())

    run_svi(model, guide, steps=120)
    draws = flow().sample((5000,))
    assert_close(draws.mean(0), torch.tensor([0.5, -0.5]), atol=0.06, rtol=0)
    assert_close(draws.T.cov(), 0.5 * torch.eye(2), atol=0.06, rtol=0)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("features", 0),
        ("features", 2.5),
        ("context", -1),
        ("kind", "nsf"),
        ("layers", 1),
        ("hidden", 64),
        ("hidden", ()),
        ("hidden", (8, 0)),
        ("bins", 1),
        ("bound", 0),
        ("fast", "both"),
    ],
)
def test_invalid_argument_error_names_parameter(name, value):
    with pytest.raises(ValueError, match=f"{name} must be .*; got "):
        FlowDistribution(**{"features": 3, name: value})


def test_invalid_input_error_names_parameter():
    unconditional, conditional = FlowDistribution(3), FlowDistribution(3, 2)
    for call, message in [
        (conditional, r"context must have shape \(..., 2\) for this flow; got None"),
        (lambda: unconditional(torch.zeros(2)), "context must be None"),
        (lambda: conditional(torch.zeros(2, 5)), r"context must have shape \(..., 2\); got \(2, 5\)"),
        (lambda: unconditional.from_noise(torch.zeros(4)), "noise must have shape"),
        (lambda: unconditional.to_noise(torch.zeros(())), "x must have shape"),
        (lambda: unconditional().log_prob(torch.zeros(3, 1)), "value must have shape"),
        (lambda: unconditional().log_prob(torch.full((3,), math.nan)), "support"),
    ]:
        with pytest.raises(ValueError, match=message), pyro.validation_enabled():
            call()
    with pytest.raises(TypeError, match="context must be a tensor; got list"):
        conditional([0.0, 1.0])
