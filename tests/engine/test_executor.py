"""Programs that a graph cannot reproduce match stock Pyro, and the fallback reason names their line."""

import itertools
import random

import numpy as np
import pyro
import pyro.distributions as dist
import pyro.distributions.transforms as T
import pytest
import torch
from torch import nn

import ppgen
from ppgen.engine.backends import TOOLCHAINS, Backend, Toolchain
from ppgen.engine.executor import Step, StepExecutor
from ppgen.engine.policy import CompilePolicy
from tests.engine.pyro_reference import Case, assert_fit_matches_pyro, find_source_line

pytestmark = pytest.mark.usefixtures("float64")


def guide(y):
    pyro.sample("z", dist.Normal(pyro.param("loc", torch.tensor(0.1)), 1.0))


def make_case(mean, **changes):
    def model(y):
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(mean(z, y), 1.0), obs=y)

    return Case(model, guide, (torch.linspace(-1, 1, 6),), **changes)


def assert_eager(fit, line):
    assert fit.history.backend is Backend.EAGER
    assert not fit.compiled
    assert line in str(fit.history)


HOST_READS = {
    "item": lambda z, y: z + z.item(),
    "float": lambda z, y: z + float(z.detach()),
    "tolist": lambda z, y: z + z.tolist(),
    "numpy": lambda z, y: z + float(z.detach().numpy()),
    "asarray": lambda z, y: z + float(np.asarray(z.detach())),
    "tensor of tensors": lambda z, y: z + torch.tensor([z, z]).sum(),
    "legacy constructor": lambda z, y: z + torch.Tensor([z, z]).sum(),
    "len of a selection": lambda z, y: z + len(y[y > z]),
    "unique": lambda z, y: z + len((y > z).unique()),
    "text": lambda z, y: z + float(f"{z:.2f}"),
    "slice": lambda z, y: z + y[: (z > 0).long() + 1].sum(),
    "random": lambda z, y: z + random.random(),
    "np.random": lambda z, y: z + np.random.randn(),
}


@pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")
@pytest.mark.parametrize("mean", HOST_READS.values(), ids=HOST_READS.keys())
def test_host_reads_and_external_randomness_stay_eager(mean):
    assert_eager(assert_fit_matches_pyro(lambda: make_case(mean)), find_source_line(mean, "lambda"))


class Stateful:
    def __init__(self):
        self.calls, self.seen, self.average = 0, [], torch.tensor(0.0)
        self.rng, self.array = np.random.default_rng(0), np.zeros(1)
        self.generator = torch.Generator().manual_seed(0)

    def counter_past_a_threshold(self, z, y):
        self.calls += 1
        return z + (self.calls > 4)

    def growing_list(self, z, y):
        self.seen.append(1)
        return z + len(self.seen)

    def rebound_tensor(self, z, y):
        self.average = 0.5 * self.average + z.detach()
        return z + self.average

    def numpy_generator(self, z, y):
        return z + self.rng.normal()

    def torch_generator(self, z, y):
        return z + torch.randn((), generator=self.generator)

    def array_in_place(self, z, y):
        self.array += 1
        return z + self.array[0]


@pytest.mark.parametrize(
    "name",
    [
        "counter_past_a_threshold",
        "growing_list",
        "rebound_tensor",
        "numpy_generator",
        "torch_generator",
        "array_in_place",
    ],
)
def test_python_state_mutation_stays_eager(name):
    def build_case():
        state = Stateful()
        return make_case(getattr(state, name), reset=state.__init__)

    assert_eager(assert_fit_matches_pyro(build_case), find_source_line(getattr(Stateful, name), "self."))


def test_iterator_stays_eager():
    def build_case():
        return make_case(lambda z, y: z + next(ticks[0]), reset=lambda: ticks.insert(0, itertools.count()))

    ticks = [itertools.count()]
    assert_eager(assert_fit_matches_pyro(build_case), find_source_line(build_case, "next("))


def test_in_place_update_is_graph_state():
    def build_case():
        average = torch.zeros(())
        return make_case(lambda z, y: z + average.mul_(0.5).add_(z.detach()), reset=average.zero_)

    assert assert_fit_matches_pyro(build_case).history.backend is Backend.REPLAY


def test_host_reads_of_constants_are_replayed():
    fit = assert_fit_matches_pyro(
        lambda: make_case(lambda z, y: z + y.max().item() + len(y[y > 0]) + y.tolist()[0])
    )
    assert fit.history.backend is Backend.REPLAY


def test_indexing_by_sampled_scalar_is_replayed():
    fit = assert_fit_matches_pyro(lambda: make_case(lambda z, y: z + y[(z > 0).long()]), steps=12)
    assert fit.history.backend is Backend.REPLAY


def test_aliased_arguments_and_closure_are_replayed():
    def build_case():
        data = torch.randn(4)

        def model(x, y):
            z = pyro.sample("z", dist.Normal(0.0, 1.0))
            pyro.sample("y", dist.Normal(z * x + data.flip(0), 1.0).to_event(1), obs=y)

        return Case(model, lambda x, y: guide(y), (data, data))

    assert assert_fit_matches_pyro(build_case).history.backend is Backend.REPLAY


def test_stale_transform_cache_is_ignored():
    def build_case(clear=False):
        flow, base = T.spline(2), dist.Normal(torch.zeros(2), 1.0).to_event(1)

        def model(x):
            pyro.module("flow", flow)
            if clear:
                flow.clear_cache()
            with pyro.plate("rows", len(x)):
                pyro.sample("x", dist.TransformedDistribution(base, [flow]), obs=x)

        x = torch.randn(5, 2)
        dist.TransformedDistribution(base, [flow]).log_prob(x)
        return Case(model, lambda x: None, (x,))

    assert (
        assert_fit_matches_pyro(build_case, stock=lambda: build_case(clear=True)).history.backend
        is Backend.REPLAY
    )


def test_rare_guard_failure_keeps_graph():
    fit = assert_fit_matches_pyro(lambda: make_case(lambda z, y: z + 100 if z > 2.3 else z), steps=200)
    assert (fit.losses > 10_000).any()
    assert fit.history.backend is Backend.REPLAY


def test_frequent_guard_failure_falls_back_to_eager():
    def mean(z, y):
        return 2 * z if z > 0 else z

    assert_eager(
        assert_fit_matches_pyro(lambda: make_case(mean), steps=60), find_source_line(mean, "if z > 0")
    )


@pytest.mark.parametrize("threshold", [-1.0, 0.0, 0.5, 1.5, 2.3])
@pytest.mark.parametrize("optimizer", [pyro.optim.Adam, pyro.optim.RMSprop], ids=["Adam", "RMSprop"])
def test_branch_local_parameter_is_trained(threshold, optimizer):
    def mean(z, y):
        return z + pyro.param("late", torch.tensor(1.0)) if z > threshold else z

    steps = 200 if threshold > 2 else 40
    fit = assert_fit_matches_pyro(lambda: make_case(mean, optimizer=optimizer({"lr": 0.02})), steps=steps)
    assert fit.params["late"] != 1


@pytest.mark.parametrize("first_step", [0, 1, 2, 5])
def test_late_parameter_is_trained(first_step):
    def build_case():
        clock = torch.tensor(-1000)

        def mean(z, y):
            return z + pyro.param("late", torch.tensor(1.0)) if clock.add_(1) > first_step else z

        return make_case(mean, reset=clock.zero_)

    assert assert_fit_matches_pyro(build_case, steps=40).params["late"] != 1


@pytest.mark.parametrize("seed", range(4))
def test_branch_local_latents_match_pyro(seed):
    def model():
        if pyro.sample("present", dist.Bernoulli(0.5)):
            pyro.sample("extra", dist.Normal(0.0, 1.0))

    def guide():
        if pyro.sample("present", dist.Bernoulli(logits=pyro.param("logit", torch.tensor(0.0)))):
            pyro.sample("extra", dist.Normal(pyro.param("loc", torch.tensor(1.0)), 1.0))

    assert_fit_matches_pyro(lambda: Case(model, guide), steps=30, seed=seed)


def test_running_statistics_count_each_step_once():
    norm = nn.BatchNorm1d(1, momentum=0.5)

    def model(y):
        pyro.sample("y", dist.Normal(pyro.module("norm", norm)(y), 1.0).to_event(2), obs=y)

    y = torch.tensor([[1.0], [3.0]])
    fit = ppgen.fit(model, lambda y: None, data=y, steps=5, compile="replay", progress=False)
    assert fit.history.backend is Backend.REPLAY
    assert norm.num_batches_tracked == 5
    assert norm.running_mean.item() == pytest.approx(2 * (1 - 0.5**5))


def make_executor(function, compile="replay", expected_steps=100):
    return StepExecutor(Step(function, torch.device("cpu")), CompilePolicy(compile, expected_steps))


def set_compiler(monkeypatch, compiler):
    monkeypatch.setitem(TOOLCHAINS["cpu"], Backend.INDUCTOR, Toolchain(compiler))


def test_replay_mismatch_falls_back_to_eager():
    total, hidden = torch.zeros(()), itertools.count(1)
    executor = make_executor(lambda: total.add_(next(hidden)))
    executor.run(4)
    assert executor.backend is Backend.EAGER
    assert "different result" in executor.reason


def test_index_error_preserves_earlier_steps():
    table, cursor, total = torch.arange(20.0), torch.zeros(1, dtype=torch.long), torch.zeros(1)
    executor = make_executor(lambda: (total.add_(table[cursor]), cursor.add_(1)))
    with pytest.raises(IndexError):
        executor.run(50)
    assert (executor.backend, executor.step_count, total.item()) == (Backend.REPLAY, 20, 190)


def test_interrupt_reverts_unguarded_steps(monkeypatch):
    count, total = torch.zeros(()), torch.zeros(())
    executor = make_executor(lambda: total.add_(-100 if count.add_(1) == 5 else 1))
    executor.run(3)
    call = executor._callable

    def interrupted():
        call()
        if count == 8:
            raise KeyboardInterrupt

    monkeypatch.setattr(executor, "_callable", interrupted)
    with pytest.raises(KeyboardInterrupt):
        executor.run(10)
    assert count == executor.step_count
    assert total == executor.step_count - 101 * (executor.step_count >= 5)


@pytest.mark.parametrize(("steps", "backend"), [(10, Backend.EAGER), (200, Backend.REPLAY)])
def test_short_runs_build_nothing(steps, backend, monkeypatch):
    set_compiler(monkeypatch, lambda graph: pytest.fail("compiled"))
    case = make_case(lambda z, y: z)
    fit = ppgen.fit(case.model, guide, data=case.data, steps=steps, progress=False)
    assert fit.history.backend is backend
    assert "too short" in fit.history.reason


def test_promotion_step_is_independent_of_stride(monkeypatch):
    promotion_steps = []
    set_compiler(monkeypatch, lambda graph: promotion_steps.append(executor.step_count) or graph.replay)
    for stride in (1, 7, 70):
        total = torch.zeros(())
        executor = make_executor(lambda total=total: total.add_(1), compile="auto", expected_steps=10**9)
        for _ in range(70 // stride):
            executor.run(stride)
        assert (total, executor.backend) == (70, Backend.INDUCTOR)
    assert len(set(promotion_steps)) == 1


def test_missing_compiler_falls_back_to_replay(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "missing"))
    monkeypatch.setenv("PPGEN_CACHE_DIR", str(tmp_path))
    fit = assert_fit_matches_pyro(lambda: make_case(lambda z, y: z), compile=True)
    assert (fit.history.backend, fit.compiled) == (Backend.REPLAY, False)
    assert "no C++ compiler" in str(fit)
