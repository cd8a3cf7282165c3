"""The simplifying passes and the preallocated replay, against the same function in Python."""

import math
import random

import pytest
import torch
from torch import Tag

from ppgen.engine import replay
from ppgen.engine.passes import broadcasts
from ppgen.engine.recorder import aten
from tests.engine.graphs import capture_function

CPU = torch.device("cpu")
SPECIAL_VALUES = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0])


def assert_graph_matches(function, shape=(4, 4), tolerance=0.0):
    """Compare both ways to run the graph with `function`, on other values than the recorded. Return it."""
    torch.manual_seed(0)
    x = torch.randn(shape)
    outputs = [torch.zeros_like(result) for result in function(x)]

    def step():
        for output, result in zip(outputs, function(x), strict=True):
            output.copy_(result)

    graph = capture_function(step, [x], CPU)
    for has_special_values in (False, True):
        initial, results = torch.randn(shape), []
        if has_special_values:
            initial.view(-1)[: len(SPECIAL_VALUES)] = SPECIAL_VALUES
        for run in (step, graph.replay, lambda: graph.module(*graph.inputs)):
            x.copy_(initial)
            for output in outputs:
                output.zero_()
            torch.manual_seed(1)
            run()
            results.append([*(tensor.clone() for tensor in (x, *outputs)), torch.rand(())])
        for actual in results[1:]:
            torch.testing.assert_close(actual, results[0], rtol=tolerance, atol=tolerance, equal_nan=True)
    return graph


def count_calls(graph, op):
    return sum(getattr(node.target, "overloadpacket", None) is op for node in graph.module.graph.nodes)


@pytest.mark.parametrize(
    ("function", "op", "expected_count"),
    [
        (lambda x: [x * 1], aten.mul, 0),
        (lambda x: [torch.ones_like(x) * x], aten.mul, 0),
        (lambda x: [x / torch.tensor(1.0).expand(4)], aten.div, 0),
        (lambda x: [(x - 0)[1:].T], aten.sub, 0),
        (lambda x: [x.neg().neg()], aten.neg, 0),
        (lambda x: x.clone().unbind(), aten.clone, 0),
        (lambda x: [1 / (x + 0)], aten.add, 1),
        (lambda x: [1 / (x - -0.0)], aten.sub, 1),
        (lambda x: [x[0] * torch.ones(4, 4)], aten.mul, 1),
        (lambda x: [((x > 0) * 1.0).neg()], aten.mul, 1),
        (lambda x: [(x * 1).add_(1), x], aten.mul, 1),
        (lambda x: [x.clone(), x.add_(1)], aten.clone, 1),
        (lambda x: [x[1:].clone().as_strided((2,), (1,), 1)], aten.clone, 1),
        (lambda x: [x.T.contiguous().view(-1)], aten.clone, 1),
    ],
)
def test_identity_is_removed_only_where_sound(function, op, expected_count):
    assert count_calls(assert_graph_matches(function), op) == expected_count


@pytest.mark.parametrize(
    ("function", "op", "expected_count"),
    [
        (lambda x: [x[0].exp(), x[0].exp()[1:]], aten.exp, 1),
        (lambda x: [x.exp(), x.add_(1).exp()], aten.exp, 2),
        (lambda x: [x.exp().add_(1), x.exp()], aten.exp, 2),
        (lambda x: [torch.rand_like(x), torch.rand_like(x)], aten.rand_like, 2),
        (lambda x: [1 / (x * 0.0), 1 / (x * -0.0)], aten.reciprocal, 2),
    ],
)
def test_duplicate_is_merged_only_where_sound(function, op, expected_count):
    assert count_calls(assert_graph_matches(function), op) == expected_count


def test_pointwise_chain_precedes_broadcast():
    graph = assert_graph_matches(lambda x: [(x.expand(100, 4, 4).lgamma() * 2 + x).view(-1)], tolerance=1e-6)
    assert graph.element_count < 2.1 * 1600  # one copy that broadcasts, and one into the output


def test_replay_runs_no_view_or_literal():
    graph = assert_graph_matches(lambda x: [x.T[1:].unsqueeze(0) * torch.full((4,), 3.0)])
    guard_call_count = len(capture_function(lambda: None, [], CPU).replay.calls)
    assert len(graph.replay.calls) == guard_call_count + 2


def test_replay_reuses_buffers():
    graph = assert_graph_matches(lambda x: [x.sin().sin().sin().sin().sin()])
    assert len({call.keywords["out"].data_ptr() for call in graph.replay.calls[:5]}) == 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x: [torch.complex(x, x.T).conj().exp().imag],
        lambda x: [torch.add(x, x.T, out=torch.empty(0)) * 2],
        lambda x: [torch.nn.functional.rrelu(x, training=True)],
        lambda x: [*x.sort(0), *x.max(1)],
        lambda x: [x.half() * 0.1, x.long().clamp(-9, 9) / 2, x[:0] + 1],
    ],
)
def test_unusual_results_are_replayed(function):
    assert_graph_matches(function)


def test_python_binding_dispatches_to_recorded_operator():
    examples = {"Tensor": torch.full((2,), 0.5), "number": 1, "int": 1, "float": 0.5}
    checked_count = 0
    for name in dir(torch):
        packet = getattr(aten, name, None) if not name.startswith("_") else None
        for op in (getattr(packet, each) for each in getattr(packet, "overloads", list)()):
            if Tag.pointwise not in op.tags or name.endswith("_") or not replay._find_out_variant(op):
                continue
            required = [each for each in op._schema.arguments if not each.has_default_value()]
            try:
                args = [examples[str(each.type)] for each in required]
                expected = op(*args)
            except (KeyError, RuntimeError):  # it needs other types
                continue
            function, out_name = replay._find_out_variant(op)
            actual = function(*args, **{out_name: torch.empty_like(expected)})
            torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, msg=str(op))
            checked_count += 1
    assert checked_count > 80


def overwrite_row(a, b):
    if 0 not in a.stride():
        a[1] = b[2].clone()
    return a


def compute_gradient(a, b):
    leaf = a.detach().clone().requires_grad_()
    return torch.autograd.grad((leaf[1] * b).sum() - leaf[:, 1:].sum(), leaf)[0]


# Each maps two tensors of shape (4, 4) to a third. Repetition makes duplicates likely.
OPERATIONS = [
    *(lambda a, b: a * 1, lambda a, b: a - 0, lambda a, b: -a, lambda a, b: a.clone()) * 2,
    lambda a, b: a / torch.ones_like(b),
    lambda a, b: a + b,
    lambda a, b: a * b,
    lambda a, b: 0.3 - a,
    lambda a, b: a.where(b > 0, b),
    lambda a, b: a + torch.rand(4),
    lambda a, b: a.T,
    lambda a, b: a.detach(),
    lambda a, b: a.contiguous(),
    lambda a, b: a.reshape(-1).view(4, 4),
    lambda a, b: a[1].expand(4, 4),
    lambda a, b: a.amax(1, keepdim=True).expand(4, 4),
    lambda a, b: torch.stack([a, b]).unbind()[1],
    lambda a, b: a.as_strided((4, 4), (0, 1), 0),
    lambda a, b: torch.zeros_like(a),
    lambda a, b: torch.ones(4, 4),
    lambda a, b: a if 0 in a.stride() else a.mul_(2),
    lambda a, b: a if 0 in a.stride() else a.add_(b.clone()),
    overwrite_row,
    compute_gradient,
]


@pytest.mark.parametrize("first_seed", range(0, 150, 50))
def test_random_program_with_mutation_and_views(first_seed, monkeypatch):
    monkeypatch.setattr(broadcasts, "_MIN_ELEMENTS", 0)
    for seed in range(first_seed, first_seed + 50):

        def run_program(x, seed=seed):
            generator, values = random.Random(seed), [x, x.abs()]
            for _ in range(16):
                values.append(generator.choice(OPERATIONS)(*generator.choices(values[-5:], k=2)))
            return generator.sample(values, 6)

        assert_graph_matches(run_program)
