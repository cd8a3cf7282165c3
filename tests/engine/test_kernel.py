import pytest
import torch

from ppgen.engine.backends import Backend
from ppgen.engine.kernel import compile_kernel


def make_kernel(function, *inputs, **options):
    return compile_kernel(function, inputs, compile="replay", **options)


def test_kernel_matches_gradient_closed_form():
    def compute_value_and_grad(x):
        value = x.requires_grad_().sin().sum()
        return value, *torch.autograd.grad(value, x)

    kernel = make_kernel(compute_value_and_grad, torch.zeros(3))
    inputs = torch.randn(6, 3)
    outputs = [kernel(x) for x in inputs]
    assert kernel.executor.backend is Backend.REPLAY
    torch.testing.assert_close(outputs, [(x.sin().sum(), x.cos()) for x in inputs])


def test_repeat_carries_outputs_that_alias_inputs():
    kernel = make_kernel(lambda a, b: (b, a + b, a), torch.tensor(0), torch.tensor(0), carry_count=2)
    assert kernel(torch.tensor(0), torch.tensor(1), repeat=20) == (6765, 10946, 4181)
    assert kernel.executor.backend is Backend.REPLAY


def test_kernel_draws_the_eager_noise():
    def add_noise(x):
        return (x + torch.randn_like(x),)

    kernel, start = make_kernel(add_noise, torch.zeros(2), carry_count=1), torch.zeros(2)
    with torch.random.fork_rng(devices=[]):
        expected = sum(torch.randn(2) for _ in range(10))
    torch.testing.assert_close(kernel(start, repeat=10)[0], expected)


def test_kernel_takes_the_other_branch_eagerly():
    kernel = make_kernel(lambda x: (x if x > 0 else -x,), torch.zeros(()))
    assert [kernel(torch.tensor(x))[0] for x in (1.0, 2.0, 3.0, 4.0, -5.0, 6.0)] == [1, 2, 3, 4, 5, 6]


def test_kernel_is_inlined_in_an_enclosing_kernel():
    inner = make_kernel(lambda x: (2 * x,), torch.zeros(()), carry_count=1)
    outer = make_kernel(lambda x: inner(x, repeat=3), torch.zeros(()))
    assert [outer(torch.tensor(float(x)))[0] for x in range(6)] == [0, 8, 16, 24, 32, 40]
    assert outer.executor.backend is Backend.REPLAY


def test_kernel_rejects_other_input_shape():
    with pytest.raises(ValueError, match=r"Expected an input of shape \(3,\); got \(1,\)"):
        make_kernel(lambda x: (x,), torch.zeros(3))(torch.zeros(1))
