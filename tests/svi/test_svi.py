"""ppgen.SVI against pyro.infer.SVI: the same script must give the same losses, parameters and noise."""

import copy
import random
from types import SimpleNamespace

import numpy as np
import pyro
import pyro.contrib.gp as gp
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pyro import poutine
from pyro.contrib.easyguide import easy_guide
from pyro.infer import Trace_ELBO, TraceGraph_ELBO, TraceMeanField_ELBO
from pyro.infer.autoguide import AutoMultivariateNormal, AutoNormal
from torch import nn

import ppgen

pytestmark = pytest.mark.usefixtures("float64")
SHIFT = 0.0


def assert_svi_matches_pyro(script, compile="replay", tolerance=1e-8):
    """`script` takes an SVI factory and yields results. Return the SVI and the back end at each result."""
    runs, instances, backends = [], [], []

    def make_ppgen_svi(*args, **kwargs):
        instances.append(ppgen.SVI(*args, compile=compile, **kwargs))
        return instances[-1]

    for make_svi in (pyro.infer.SVI, make_ppgen_svi):
        with pyro.get_param_store().scope():
            pyro.set_rng_seed(0)
            results = []
            for result in script(make_svi):
                results.append(result)
                backends += [svi.backend for svi in instances[-1:]]
            parameters = {name: value.detach() for name, value in pyro.get_param_store().items()}
            runs.append((results, parameters, torch.rand(1), random.random(), np.random.rand()))
    torch.testing.assert_close(runs[1], runs[0], rtol=tolerance, atol=tolerance, equal_nan=True)
    return instances[-1], backends


def make_adam():
    return pyro.optim.Adam({"lr": 0.02})


class Regression(nn.Module):
    def __init__(self, likelihood=dist.Normal, inside=None):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 4), nn.Dropout(0.3), nn.Linear(4, 1))
        self.width, self.offsets, self.centre = 1.0, [0.0], torch.zeros(())
        self.table, self.calls, self.history = np.zeros(1), 0, []
        self.likelihood, self.inside = likelihood, inside or (lambda self, z, y: z)

    def model(self, x, y, beta=1.0):
        pyro.module("net", self.net)
        with poutine.scale(scale=beta):
            z = pyro.sample("z", dist.Normal(self.centre + SHIFT, self.width))
        mean = self.net(x.double())[:, 0] + self.inside(self, z, y) + self.offsets[0] + float(self.table[0])
        with pyro.plate("rows", len(y)):
            pyro.sample("y", self.likelihood(mean, 1.0), obs=y)

    def guide(self, x, y, beta=1.0):
        scale = pyro.param("scale", torch.tensor(0.5), constraint=dist.constraints.positive)
        with poutine.scale(scale=beta):
            pyro.sample("z", dist.Normal(pyro.param("loc", torch.tensor(0.1)), scale))


def start_run(make_svi, optimizer=make_adam, loss=Trace_ELBO, **program):
    globals()["SHIFT"] = 0.0
    run = SimpleNamespace(program=Regression(**program), x=torch.randn(8, 2), y=torch.randn(8), beta=1.0)
    run.svi = make_svi(run.program.model, run.program.guide, optimizer(), loss())
    run.steps = lambda count: (run.svi.step(run.x, run.y, beta=run.beta) for _ in range(count))
    return run


def reload_optimizer(run):
    state = copy.deepcopy(run.svi.optim.get_state())
    run.svi.optim.optim_objs.clear()
    run.svi.optim.set_state(state)


def register_step_hooks(run):
    def shrink_parameter(optimizer, *_):
        optimizer.param_groups[0]["params"][0].data.mul_(0.9)

    for optimizer in run.svi.optim.optim_objs.values():
        getattr(optimizer, "optimizer", optimizer).register_step_post_hook(shrink_parameter)


def set_in_groups(**values):
    def change(run):
        for optimizer in run.svi.optim.optim_objs.values():
            getattr(optimizer, "optimizer", optimizer).param_groups[0].update(values)

    return change


CHANGES = {
    "an attribute": lambda run: setattr(run.program, "width", run.program.width + 1),
    "a global": lambda run: globals().update(SHIFT=SHIFT + 1),
    "a list": lambda run: run.program.offsets.insert(0, random.random()),
    "an array": lambda run: run.program.table.fill(random.random()),
    "a tensor rebound": lambda run: setattr(run.program, "centre", torch.randn(())),
    "a tensor overwritten": lambda run: run.program.centre.add_(1),
    "the data overwritten": lambda run: run.y.mul_(2),
    "a float argument": lambda run: setattr(run, "beta", run.beta / 2),
    "eval": lambda run: run.program.train(not run.program.training),
    "a frozen weight": lambda run: run.program.net[0].weight.requires_grad_(False),
    "new data for a weight": lambda run: setattr(run.program.net[2].bias, "data", torch.randn(1)),
    "the store assigned": lambda run: pyro.get_param_store().__setitem__("loc", torch.tensor(2.0)),
    "the store cleared": lambda run: pyro.clear_param_store(),
    "a shape": lambda run: vars(run).update(x=torch.randn(5, 2), y=torch.randn(5)),
    "a dtype": lambda run: setattr(run, "x", run.x.float()),
    "a gradient": lambda run: run.program.net[2].bias.sum().backward(),
    "gradients dropped": lambda run: run.program.zero_grad(),
    "a gradient hook": lambda run: run.program.net[2].bias.register_hook(lambda g: -g),
    "a forward hook": lambda run: run.program.net.register_forward_hook(lambda m, i, o: 2 * o),
    "the rate": set_in_groups(lr=0.1),
    "the weight decay": set_in_groups(weight_decay=0.5),
    "an optimizer hook": register_step_hooks,
    "the optimizer reloaded": reload_optimizer,
    "another optimizer": lambda run: setattr(run.svi, "optim", pyro.optim.SGD({"lr": 0.01})),
    "the particles": lambda run: setattr(run.svi.loss.__self__, "num_particles", 2),
    "a loss evaluated": lambda run: run.svi.evaluate_loss(run.x, run.y),
    "the seed": lambda run: torch.manual_seed(5),
}


@pytest.mark.filterwarnings("ignore:.*was not registered in the param store")
@pytest.mark.parametrize("change", CHANGES)
def test_step_after_state_change_matches_pyro(change):
    def script(make_svi):
        run = start_run(make_svi)
        yield from run.steps(8)
        CHANGES[change](run)
        yield from run.steps(16)

    _, backends = assert_svi_matches_pyro(script)
    assert backends[7] == "graph replay"
    assert backends[-1] == "graph replay" or change in ("a gradient hook", "a frozen weight")


def count(program, z, y):
    program.calls += 1
    return z + (program.calls > 7)


def average(program, z, y):
    program.centre = 0.9 * program.centre + 0.1 * z.detach()
    return z


INSIDE = {
    "tolist": lambda program, z, y: z + z.tolist(),
    "numpy": lambda program, z, y: z + np.asarray(z.detach()).item(),
    "a tensor of tensors": lambda program, z, y: z + torch.tensor([z.detach(), z.detach()]).sum(),
    "a masked length": lambda program, z, y: z + len(y[y > z]),
    "random": lambda program, z, y: z + random.random(),
    "np.random": lambda program, z, y: z + np.random.rand(),
    "a counter": count,
    "a moving average": average,
    "a log": lambda program, z, y: program.history.append(z.detach()) or z + len(program.history),
}


@pytest.mark.parametrize("inside", INSIDE)
def test_python_side_effects_stay_eager(inside):
    svi, _ = assert_svi_matches_pyro(lambda make_svi: start_run(make_svi, inside=INSIDE[inside]).steps(12))
    assert svi.backend == "eager" and "test_svi.py:" in svi.reason


def make_scheduler(kind, **settings):
    return lambda: kind({"optimizer": torch.optim.Adam, "optim_args": {"lr": 0.05}, **settings})


OPTIMIZERS = {
    "Adam": make_adam,
    "AdamW": lambda: pyro.optim.AdamW({"lr": 0.02, "weight_decay": 0.3}),
    "ClippedAdam": lambda: pyro.optim.ClippedAdam({"lr": 0.05, "lrd": 0.9, "clip_norm": 0.5}),
    "amsgrad": lambda: pyro.optim.Adam({"lr": 0.02, "amsgrad": True}),
    "by parameter": lambda: pyro.optim.Adam(lambda name: {"lr": 0.1 if name == "loc" else 0.01}),
    "clipped": lambda: pyro.optim.Adam({"lr": 0.02}, {"clip_norm": 0.3, "clip_value": 0.2}),
    "SGD": lambda: pyro.optim.SGD({"lr": 0.01, "momentum": 0.5}),
    "exponential": make_scheduler(pyro.optim.ExponentialLR, gamma=0.8),
    "one cycle": make_scheduler(pyro.optim.OneCycleLR, max_lr=0.1, total_steps=100),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_optimizers_and_their_state(optimizer):
    def script(make_svi):
        run = start_run(make_svi, OPTIMIZERS[optimizer])
        for loss in run.steps(12):
            getattr(run.svi.optim, "step", lambda: None)()
            yield loss
        states = run.svi.optim.get_state()
        yield [states[name].get("optimizer", states[name])["state"] for name in sorted(states)]

    assert assert_svi_matches_pyro(script)[0].backend == "graph replay"


@pytest.mark.filterwarnings("ignore:.*was not registered in the param store")
@settings(max_examples=20)
@given(
    st.sampled_from([dist.Normal, dist.Laplace, dist.Cauchy, lambda m, s: dist.StudentT(4.0, m, s)]),
    st.sampled_from(
        [None, None, lambda p, z, y: z.sin() * y.mean(), lambda p, z, y: z if z > 0 else -z, count]
    ),
    st.sampled_from([Trace_ELBO, TraceMeanField_ELBO, TraceGraph_ELBO]),
    st.sampled_from(list(OPTIMIZERS)),
    st.lists(st.tuples(st.sampled_from(list(CHANGES)), st.integers(1, 8)), min_size=1, max_size=4),
)
def test_random_programs_and_changes(likelihood, inside, loss, optimizer, changes):
    def script(make_svi):
        run = start_run(make_svi, OPTIMIZERS[optimizer], loss, likelihood=likelihood, inside=inside)
        yield from run.steps(7)
        for change, steps in changes:
            CHANGES[change](run)
            yield from run.steps(steps)

    assert_svi_matches_pyro(script)


@pytest.mark.parametrize("compile", ["replay", True])
def test_annealing_partial_batch_and_logging_stay_captured(compile):
    def script(make_svi):
        run = start_run(make_svi)
        for epoch in range(10):
            for rows in torch.randperm(8).split(3 if compile == "replay" else 4):
                run.program.history.append(run.svi.step(run.x[rows], run.y[rows], beta=0.1 + epoch / 10))
                yield run.program.history[-1]

    _, backends = assert_svi_matches_pyro(script, compile)
    assert set(backends[-3:]) == {"Inductor" if compile is True else "graph replay"}


@pytest.mark.parametrize("bad", [2.5, float("nan")])
def test_invalid_batch_raises_and_preserves_state(bad):
    def script(make_svi):
        run = start_run(make_svi, likelihood=lambda mean, _: dist.Poisson(mean.exp()))
        for step in range(14):
            run.y = torch.poisson(torch.ones(8))
            if step == 10:
                run.y[3] = bad
                with pytest.raises(ValueError, match="support"):
                    next(run.steps(1))
            else:
                yield from run.steps(1)

    assert assert_svi_matches_pyro(script)[0].backend == "graph replay"


def test_argument_aliasing_change_matches_pyro():
    def script(make_svi):
        def model(a, b):
            pyro.sample("y", dist.Normal(pyro.param("w", torch.ones(())) * a, 1.0).to_event(1), obs=b)

        svi = make_svi(model, lambda a, b: None, make_adam(), Trace_ELBO())
        for step in range(16):
            a = torch.randn(3)
            yield svi.step(a, a if step < 10 else torch.randn(3))

    assert assert_svi_matches_pyro(script)[0].backend == "graph replay"


def test_float_argument_read_by_python():
    def script(make_svi):
        run = start_run(make_svi)
        svi = make_svi(
            lambda x, y, beta: run.program.model(x, y, np.exp(beta)),
            run.program.guide,
            make_adam(),
            Trace_ELBO(),
        )
        return (svi.step(run.x, run.y, 1 / (1 + step)) for step in range(10))

    assert assert_svi_matches_pyro(script)[0].backend == "eager"


def test_argument_mutated_by_model():
    def model(state):
        state["weight"] *= 0.9
        pyro.factor("pull", -state["weight"] * pyro.param("w", torch.ones(())).square())

    def script(make_svi):
        svi, state = make_svi(model, lambda state: None, make_adam(), Trace_ELBO()), {"weight": 1.0}
        return (svi.step(state) for _ in range(12))

    assert assert_svi_matches_pyro(script)[0].backend == "eager"


def test_step_inside_handler():
    def script(make_svi):
        run = start_run(make_svi)
        yield from run.steps(8)
        with poutine.scale(scale=0.5):
            yield from run.steps(2)

    assert assert_svi_matches_pyro(script)[1][7:] == ["graph replay", "eager", "eager"]


def test_custom_loss():
    def loss(model, guide, *args, **kwargs):
        return Trace_ELBO().differentiable_loss(model, guide, *args, **kwargs) + pyro.param("loc").square()

    assert (
        assert_svi_matches_pyro(lambda make_svi: start_run(make_svi, loss=lambda: loss).steps(10))[0].backend
        == "graph replay"
    )


def groups(y):
    with pyro.plate("groups", 6, subsample_size=3) as chosen:
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y[chosen])


@easy_guide(groups)
def easy(self, y):
    loc = pyro.param("loc", torch.zeros(6), event_dim=0)
    with self.plate("groups", 6, subsample_size=3) as chosen:
        self.group(match="mean").sample("all", dist.Normal(loc[chosen, None], 0.5).to_event(1))


def whole(y):
    scale = pyro.sample("scale", dist.HalfNormal(1.0))
    with pyro.plate("groups", 6):
        pyro.sample("y", dist.Normal(pyro.sample("mean", dist.Normal(0.0, scale)), 1.0), obs=y)


@pytest.mark.parametrize("guide", [AutoNormal, AutoMultivariateNormal, None])
def test_autoguides_and_easyguide(guide):
    def script(make_svi):
        y = torch.randn(6)
        pair = (whole, guide(whole)) if guide else (groups, type(easy)(groups))
        svi = make_svi(*pair, make_adam(), Trace_ELBO())
        for _ in range(10):
            svi.evaluate_loss(y)
            yield svi.step(y)

    svi, _ = assert_svi_matches_pyro(script)
    assert svi.backend == "graph replay", svi.reason


@pytest.mark.parametrize("variational", [False, True])
def test_sparse_gaussian_process(variational):
    def script(make_svi):
        x = torch.linspace(0, 5, 20)
        given = x, x.sin() + 0.1 * torch.randn(20), gp.kernels.RBF(1), torch.linspace(0, 5, 4)
        if variational:
            process = gp.models.VariationalSparseGP(*given, gp.likelihoods.Gaussian())
        else:
            process = gp.models.SparseGPRegression(*given)
        svi = make_svi(process.model, process.guide, make_adam(), TraceMeanField_ELBO())
        yield from (svi.step() for _ in range(10))
        yield process(x[:3])[0].detach()

    svi, _ = assert_svi_matches_pyro(script, tolerance=1e-6)
    assert svi.backend == "graph replay", svi.reason


def test_float32_step_is_replayed():
    def script(make_svi):
        y, svi = torch.randn(6), make_svi(whole, AutoNormal(whole), make_adam(), Trace_ELBO())
        return (svi.step(y) for _ in range(10))

    torch.set_default_dtype(torch.float32)
    assert assert_svi_matches_pyro(script, tolerance=1e-4)[0].backend == "graph replay"


def test_copied_svi_resets_graph_cache():
    run = start_run(lambda *args: ppgen.SVI(*args, compile="replay"))
    list(run.steps(8))
    twin = copy.copy(run.svi)
    assert np.isfinite(twin.step(run.x, run.y, beta=1.0)) and twin.backend == "eager"


@pytest.mark.parametrize("is_callable", [False, True])
def test_changed_clip_args_match_pyro(is_callable):
    def script(make_svi):
        clip_args = {"clip_norm": 100.0}
        optimizer = pyro.optim.Adam({"lr": 0.05}, (lambda *_: clip_args) if is_callable else clip_args)
        run = start_run(make_svi, lambda: optimizer)
        yield from run.steps(8)
        clip_args["clip_norm"] = 1e-3
        yield from run.steps(20)

    assert assert_svi_matches_pyro(script)[0].backend == "graph replay"


FLOAT_USES = {
    "float64 tensor": lambda t, x: (t - torch.tensor(1e9, dtype=torch.float64)).float(),
    "Python arithmetic": lambda t, x: (t - 1e9) * x,
    "distribution parameter": lambda t, x: pyro.sample("z", dist.Normal(t - 1e9, 1.0)),
    "both parameters": lambda t, x: (
        x @ pyro.sample("z", dist.Normal(t - 1e9, t / 1e9).expand([3]).to_event(1))
    ),
    "integer tensor": lambda t, x: x @ ((t - 1e9) * torch.arange(3)),
}


@pytest.mark.filterwarnings("ignore:Found vars in model but not guide")
@pytest.mark.parametrize("use", FLOAT_USES.values(), ids=FLOAT_USES.keys())
def test_float_argument_keeps_its_precision_and_promotion(use):
    torch.set_default_dtype(torch.float32)
    x = torch.randn(3)

    def model(timestamp):
        pyro.factor("fit", -(pyro.param("offset", torch.zeros(())) - use(timestamp, x)).square().sum())

    def script(make_svi):
        svi = make_svi(model, lambda timestamp: None, make_adam(), Trace_ELBO())
        # The graph is checked on timestamps that float32 holds exactly, and then gets others.
        return (svi.step(1e9 + offset) for offset in [0.0, 64.0] * 6 + [30.0, 1.5])

    svi, _ = assert_svi_matches_pyro(script, tolerance=1e-5)
    assert svi.backend == "graph replay", svi.reason
