"""`Gaussian` and `Triangular` against dense linear algebra."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from ppgen.nn.triangular import Gaussian, Triangular

#: A size, and a rank from 0 to the size.
shapes = st.integers(1, 7).flatmap(lambda size: st.tuples(st.just(size), st.integers(0, size)))


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def make_random_gaussian(size, rank):
    """Return a random Gaussian and its dense Cholesky factor."""
    matrix = randn(size, size).tril(-1) * (torch.arange(size) < rank) + randn(size).exp().diag()
    return Gaussian(randn(size), matrix[:, :rank], matrix.diagonal()[rank:]), matrix


@given(shapes, st.sampled_from([(), (3,), (2, 1)]))
def test_forward_inverse_and_transpose_match_dense_matrix(shape, batch):
    gaussian, matrix = make_random_gaussian(*shape)
    noise, log_det = randn(*batch, shape[0]), torch.logdet(matrix)
    z = gaussian.loc + noise @ matrix.T
    assert_close(gaussian.from_noise(noise), (z, log_det))
    assert_close(gaussian.to_noise(z), (noise, -log_det))
    assert_close(gaussian.pull_back(z), z @ matrix)
    assert_close(gaussian.sd, (matrix @ matrix.T).diagonal().sqrt())


@given(shapes)
def test_composition(shape):
    (outer, a), (inner, b) = make_random_gaussian(*shape), make_random_gaussian(*shape)
    noise = randn(9, shape[0])
    expected = outer.loc + a @ inner.loc + noise @ (a @ b).T
    assert_close(outer.compose(inner).from_noise(noise), (expected, torch.logdet(a @ b)))


@given(shapes)
def test_module_initializes_to_base_and_remains_bijective(shape):
    gaussian, matrix = make_random_gaussian(*shape)
    module, noise = Triangular(gaussian), randn(shape[0])
    assert_close(module(noise, None, inverse=False)[0], gaussian.loc + matrix @ noise)
    for parameter in module.parameters():
        parameter.data.normal_()
    z, log_det = module(noise, None, inverse=False)
    jacobian = torch.autograd.functional.jacobian(lambda x: module(x, None, inverse=False)[0], noise)
    assert_close(log_det, torch.logdet(jacobian))
    assert_close(module(z, None, inverse=True), (noise, -log_det))
