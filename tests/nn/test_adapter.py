"""Flows built from user-supplied Pyro transforms."""

import copy

import pyro.distributions as dist
import pyro.distributions.transforms as T
import pytest
import torch
from pyro.distributions.conditional import ConditionalComposeTransformModule
from torch.testing import assert_close

from ppgen.nn import FlowDistribution

UNCONDITIONAL = {
    "affine": lambda: [T.affine_coupling(3), T.permute(3), T.affine_autoregressive(3)],
    "stable": lambda: [T.affine_autoregressive(3, stable=True)],
    "spline": lambda: [T.spline_coupling(3), T.spline(3).inv, T.spline_autoregressive(3)],
    "quadratic": lambda: [T.spline_autoregressive(3, order="quadratic")],
    "composed": lambda: [T.ComposeTransformModule([T.affine_autoregressive(3).inv, T.permute(3)]).inv],
    "scaled": lambda: [T.householder(3), T.AffineTransform(torch.randn(3), 2.0), T.SoftplusTransform()],
}
CONDITIONAL = {
    "conditional": lambda: [
        T.conditional_affine_coupling(3, 2),
        T.permute(3),
        T.conditional_spline(3, 2).inv,
    ],
    "conditional quadratic": lambda: [T.conditional_spline_autoregressive(3, 2, order="quadratic")],
    "conditional composed": lambda: [
        ConditionalComposeTransformModule([T.conditional_affine_autoregressive(3, 2), T.permute(3)]).inv
    ],
}
parametrize_transforms = pytest.mark.parametrize("name", [*UNCONDITIONAL, *CONDITIONAL])


def build_flow(name):
    transforms = (UNCONDITIONAL | CONDITIONAL)[name]()
    context = torch.randn(6, 2) if name in CONDITIONAL else None
    return FlowDistribution(3, 0 if context is None else 2, transforms=transforms), transforms, context


@parametrize_transforms
def test_matches_stock_pyro(name):
    flow, transforms, context = build_flow(name)
    x = flow(context).expand((6,)).sample()
    base = dist.Normal(torch.zeros(3), 1).to_event(1)
    reference = dist.ConditionalTransformedDistribution(base, transforms).condition(context)
    assert_close(flow(context).log_prob(x), reference.log_prob(x), atol=1e-4, rtol=1e-4)


@parametrize_transforms
def test_inverse_and_log_determinant_in_float64(name):
    flow, _, context = build_flow(name)
    noise = torch.randn(6, 3, dtype=torch.float64, requires_grad=True)
    x, log_abs_det = flow.double().from_noise(noise, context)
    assert_close(flow.to_noise(x, context), (noise, -log_abs_det), atol=1e-5, rtol=0)
    rows = [torch.autograd.grad(column.sum(), noise, retain_graph=True)[0] for column in x.unbind(-1)]
    assert_close(log_abs_det, torch.stack(rows, -2).slogdet().logabsdet, atol=1e-5, rtol=0)


@parametrize_transforms
def test_caches_are_cleared_and_state_dict_is_complete(name):
    (flow, _, context), (other, _, _) = build_flow(name), build_flow(name)
    density = flow(context)
    x = density.sample((4,))
    for _ in range(2):  # a second backward pass through a cached graph would raise
        density.log_prob(x).sum().backward()
    assert all(parameter.grad is not None for parameter in flow.parameters())
    assert_close(copy.deepcopy(flow)(context).log_prob(x), density.log_prob(x))
    flow.load_state_dict(other.state_dict())
    assert_close(density.log_prob(x), other(context).log_prob(x))
    assert_close(density.log_prob(x.mul_(2)), other(context).log_prob(x.clone()))


def test_external_cache_is_ignored():
    transform, noise = T.affine_coupling(3), torch.randn(4, 3)
    flow = FlowDistribution(3, transforms=[transform])
    transform(noise)
    noise.mul_(2)
    assert_close(flow.from_noise(noise)[0], transform(noise.clone()))


def test_wrapped_and_non_module_transforms_expose_parameters():
    inner, shift = T.affine_autoregressive(3), torch.nn.Parameter(torch.zeros(3))
    transforms = [T.ComposeTransformModule([inner.inv]), T.AffineTransform(shift, 1.0)]
    flow = FlowDistribution(3, transforms=transforms)
    assert set(flow.parameters()) == {*inner.parameters(), shift}
    flow().log_prob(torch.randn(5, 3)).sum().backward()
    assert all(parameter.grad.any() for parameter in flow.parameters())


def test_log_prob_calls_network_once():
    transform, calls = T.affine_autoregressive(3), []
    transform.arn.register_forward_hook(lambda *_: calls.append(None))
    FlowDistribution(3, transforms=[transform.inv])().log_prob(torch.randn(5, 3))
    assert len(calls) == 1


def test_permutation_follows_state_dict_and_device():
    source, target = T.Permute(torch.tensor([1, 2, 0])), T.Permute(torch.tensor([0, 2, 1]))
    x = torch.randn(4, 3)
    target.inv(x)  # caches the inverse permutation
    flow = FlowDistribution(3, transforms=[target])
    flow.load_state_dict(FlowDistribution(3, transforms=[source]).state_dict())
    assert torch.equal(flow.to_noise(x)[0], source.inv(x))
    assert [value.is_meta for value in flow.to("meta").state_dict().values()] == [True]


def test_support_and_dtype_follow_transforms():
    density = FlowDistribution(3, transforms=[T.affine_coupling(3).double(), T.ExpTransform()])()
    assert density.sample().dtype == torch.float64
    assert density.support.check(torch.tensor([[1.0, 2, 3], [1, -2, 3]])).tolist() == [True, False]


@pytest.mark.parametrize(
    ("context", "transforms", "error", "message"),
    [
        (0, [], ValueError, "transforms is empty"),
        (0, [torch.nn.ReLU()], TypeError, "Pyro transforms; got an element of type ReLU"),
        (0, [T.AbsTransform()], ValueError, "bijections .* size 3; got AbsTransform"),
        (0, [T.StickBreakingTransform()], ValueError, "bijections .* size 3; got StickBreakingTransform"),
        (0, [T.conditional_spline(3, 2)], ValueError, "conditional transform, but context=0"),
        (2, [T.spline(3)], ValueError, "context=2 requires a conditional transform"),
    ],
)
def test_invalid_transforms_raise(context, transforms, error, message):
    with pytest.raises(error, match=message):
        FlowDistribution(3, context, transforms=transforms)
