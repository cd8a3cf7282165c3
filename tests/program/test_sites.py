import pytest
import torch
from torch.distributions import biject_to, constraints

from ppgen.program.sites import get_unconstrained_shape

SUPPORTS = [
    constraints.positive,
    constraints.interval(torch.zeros(3), 2.0),
    constraints.independent(constraints.greater_than(1.0), 2),
    constraints.independent(constraints.simplex, 1),
    constraints.corr_cholesky,
]


@pytest.mark.parametrize("support", SUPPORTS, ids=str)
def test_unconstrained_shape_matches_torch(support):
    transform, shape = biject_to(support), torch.Size([2, 3, 3])
    assert get_unconstrained_shape(transform, shape) == transform.inverse_shape(shape)
