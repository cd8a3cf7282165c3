"""Flow layers against Pyro's implementations, and the spline at extreme inputs."""

import pyro.distributions.transforms as T
import pytest
import torch
from torch.testing import assert_close

from ppgen.compat import pyro_rational_spline
from ppgen.nn.elementwise import Affine, Spline, soft_clamp
from ppgen.nn.transforms import Autoregressive, Coupling

parametrize_inverse = pytest.mark.parametrize("inverse", [False, True])


@pytest.mark.parametrize("kind", [Coupling, Autoregressive])
def test_affine_layers_match_pyro(kind):
    layer = kind(Affine(), torch.arange(5), 0, (16,))
    torch.nn.init.normal_(layer.conditioner.output.weight, std=0.3)

    def network(x):
        shift, log_scale = layer.conditioner(x, None)
        return shift, soft_clamp(log_scale)

    network.permutation = torch.arange(5)
    reference = T.AffineCoupling(2, network) if kind is Coupling else T.AffineAutoregressive(network)
    x = torch.randn(20, 5)
    y = reference(x)
    assert_close(layer(x, None, inverse=False), (y, reference.log_abs_det_jacobian(x, y)))
    y = reference.inv(x)
    assert_close(layer(x, None, inverse=True), (y, -reference.log_abs_det_jacobian(y, x)))


@parametrize_inverse
def test_spline_matches_pyro(inverse):
    parameters = torch.randn(17, 300, 2, dtype=torch.float64)
    x = 2 * torch.randn(300, 2, dtype=torch.float64)
    widths, heights, log_slopes = soft_clamp(parameters).movedim(0, -1).split(6, dim=-1)
    zero_minimums = dict.fromkeys(["min_bin_width", "min_bin_height", "min_derivative", "eps"], 0)
    expected = pyro_rational_spline(
        x,
        widths.softmax(-1),
        heights.softmax(-1),
        log_slopes.exp(),
        inverse=inverse,
        bound=3,
        **zero_minimums,
    )
    assert_close(Spline(6, 3)(x, parameters, inverse), expected)


@parametrize_inverse
@pytest.mark.parametrize("scale", [0, 1])
def test_spline_gradients_match_finite_differences(inverse, scale):
    x = torch.tensor([-7, -2.9, 0, 0.4, 2.9, 1e3], dtype=torch.float64, requires_grad=True)
    parameters = (scale * torch.randn(8, 6, dtype=torch.float64)).requires_grad_()
    assert torch.autograd.gradcheck(lambda *args: Spline(3, 3)(*args, inverse), (x, parameters))


@parametrize_inverse
def test_spline_is_exact_identity_outside_bounds(inverse):
    x = torch.tensor([-1e30, -1e6, -5.001, -5, 5, 5.001, 1e6, 1e30]).expand(100, -1)
    result = Spline(8, 5)(x, 100 * torch.randn(23, *x.shape), inverse)
    assert_close(result, (x, torch.zeros_like(x)), atol=0, rtol=0)


@parametrize_inverse
def test_spline_inverts_in_float32_with_large_parameters(inverse):
    spline, x, parameters = Spline(8, 5), 10 * torch.rand(20000) - 5, 100 * torch.randn(23, 20000)
    y, log_slope = spline(x, parameters, inverse)
    assert log_slope.isfinite().all()
    # A nearly flat bin is ill-conditioned, so require only that the exact image of x is within 1e-4 of y.
    lower, upper = (spline(y.double() + step, parameters.double(), not inverse)[0] for step in (-1e-4, 1e-4))
    assert ((lower - 1e-5 <= x) & (x <= upper + 1e-5)).all()
