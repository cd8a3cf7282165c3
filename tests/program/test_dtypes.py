"""Dtype resolution agrees with an exhaustive search, at linear cost and without side effects."""

import itertools
import random

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from torch.nn import functional

from ppgen.program.dtypes import resolve_dtypes

INTEGERS = {name: torch.tensor([1, 0, 0, 1]) for name in "abc"}
FLOAT32 = torch.ones(4)

MEANS = {
    "arithmetic": lambda w, a, b, c: w * a + b + c,
    "index and product": lambda w, a, b, c: w[a] + b @ w,
    "indexed operand": lambda w, a, b, c: b[a] @ w,
    "sum with an index": lambda w, a, b, c: (a + b) @ w + w[a],
    "redundant cast": lambda w, a, b, c: (a + b) @ w + b @ w,
    "stacked columns": lambda w, a, b, c: torch.stack([b, c]) @ w @ w[:2],
    "comparison": lambda w, a, b, c: ((a > 0) * c) @ w,
    "gather": lambda w, a, b, c: c.gather(0, a) @ w,
    "late gather": lambda w, a, b, c: (a + c) @ w + c.gather(0, a),
    "index_select": lambda w, a, b, c: c.index_select(0, a) @ w,
    "embedding": lambda w, a, b, c: (a + b) @ w + functional.embedding(a, w[:, None]),
    "one_hot": lambda w, a, b, c: (a + b) @ w + functional.one_hot(a, 2),
    "bitwise": lambda w, a, b, c: ((a & b) + c) @ w,
    "dtype attribute": lambda w, a, b, c: w[a] + torch.randn(4, dtype=c.dtype),
    "two operands": lambda w, a, b, c: w * functional.binary_cross_entropy_with_logits(b, c),
    "Huber loss": lambda w, a, b, c: functional.huber_loss(w, b),
}


def get_float_names(arguments):
    return {name for name, tensor in arguments.tensors.items() if tensor.is_floating_point()}


def search_exhaustively(model, guide):
    for names in (names for count in range(4) for names in itertools.combinations(INTEGERS, count)):
        try:
            arguments = {name: t.float() if name in names else t for name, t in INTEGERS.items()}
            Trace_ELBO().loss_and_grads(model, guide, **arguments)
        except (RuntimeError, IndexError):
            continue
        return set(names)
    raise AssertionError("No subset of casts runs.")


@pytest.mark.parametrize("mean", MEANS.values(), ids=MEANS)
def test_casts_match_exhaustive_search(mean):
    def model(a, b, c):
        w = pyro.sample("w", dist.Normal(torch.zeros(4), 1.0).to_event(1))
        pyro.sample("y", dist.Normal(mean(w, a, b, c).sum(), 1.0), obs=torch.tensor(0.0))

    def guide(a, b, c):
        pyro.sample("w", dist.Normal(pyro.param("loc", torch.zeros(4)), 1.0).to_event(1))

    expected = search_exhaustively(model, guide)
    for resolved_guide in (None, guide, AutoNormal):
        assert get_float_names(resolve_dtypes(model, INTEGERS, resolved_guide)[1]) == expected


@pytest.mark.parametrize("has_fixed_plate", [False, True])
def test_cost_is_linear_in_columns_and_bounded_in_rows(has_fixed_plate):
    row_counts = []

    def model(group, **items):
        row_counts.append(len(group))
        logits = pyro.sample("logits", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        with pyro.plate("rows", 5000 if has_fixed_plate else len(group)):
            for name, answers in items.items():
                pyro.sample(name, dist.Bernoulli(logits=logits[group]), obs=answers)

    items = {f"item_{index}": torch.randint(2, (5000,)) for index in range(12)}
    dtype, arguments = resolve_dtypes(model, {"group": torch.randint(2, (5000,)), **items}, is_batched=True)
    assert dtype is torch.float32 and get_float_names(arguments) == set(items)
    assert len(row_counts) <= 3 * 13 and max(row_counts) <= 1024 + 13
    assert len(arguments.tensors["group"]) == 5000


def test_model_that_rejects_truncation_runs_on_all_rows():
    def model(y):
        logits = pyro.sample("logits", dist.Normal(0.0, 1.0)) + torch.zeros(2000)
        pyro.sample("y", dist.Bernoulli(logits=logits).to_event(1), obs=y)

    assert get_float_names(resolve_dtypes(model, torch.randint(2, (2000,)), is_batched=True)[1]) == {"y"}


@pytest.mark.parametrize(
    ("prior_loc", "design", "expected"),
    [
        (lambda: torch.zeros(4), lambda x: x, torch.float64),
        (lambda: torch.zeros(4), lambda x: FLOAT32, torch.float32),
        (lambda: FLOAT32, lambda x: FLOAT32, torch.float32),
    ],
)
def test_preferred_dtype_yields_to_program_tensors(prior_loc, design, expected):
    def model(x, y):
        w = pyro.sample("w", dist.Normal(prior_loc(), 1.0).to_event(1))
        pyro.sample("y", dist.Bernoulli(logits=design(x) @ w), obs=y)

    dtype, arguments = resolve_dtypes(model, (np.ones(4), np.array(1)), preferred=torch.float64)
    assert {dtype} == {tensor.dtype for tensor in arguments.tensors.values()} == {expected}


def test_guide_requires_cast_without_side_effects():
    encoder = torch.nn.Linear(4, 1)

    def model(a, b, c):
        z = pyro.sample("z", dist.Normal(random.random(), 1.0))
        pyro.sample("y", dist.Normal(z * b, 1.0).to_event(1), obs=a)

    def guide(a, b, c):
        pyro.sample("z", dist.Normal(pyro.module("encoder", encoder)(b)[0], 1.0))

    autoguide = AutoNormal(model)
    torch_state, python_state = torch.get_rng_state(), random.getstate()
    assert get_float_names(resolve_dtypes(model, INTEGERS, guide)[1]) == {"b"}
    assert get_float_names(resolve_dtypes(model, INTEGERS, autoguide)[1]) == set()
    assert torch.equal(torch.get_rng_state(), torch_state) and random.getstate() == python_state
    assert not list(pyro.get_param_store()) and encoder.weight.grad is None
    assert autoguide.prototype_trace is None and not list(autoguide.parameters())
