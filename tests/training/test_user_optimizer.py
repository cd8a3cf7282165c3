"""The code and the state that a user attaches to an optimizer or to a parameter."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import ppgen

OPTIONS = {"seed": 0, "progress": False, "compile": "replay", "steps": 40}


def model():
    pyro.sample("y", dist.Normal(pyro.param("mean", torch.zeros(())), 1.0), obs=torch.tensor(3.0))


def guide():
    pass


def run_stock_svi(optimizer):
    with pyro.get_param_store().scope():
        svi = pyro.infer.SVI(model, guide, optimizer, pyro.infer.Trace_ELBO())
        losses = [svi.step() for _ in range(OPTIONS["steps"])]
        return torch.tensor(losses), optimizer.get_state()


class ProjectedOptim(pyro.optim.PyroOptim):
    def __call__(self, parameters):
        super().__call__(parameters)
        for parameter in parameters:
            parameter.data = parameter.data.clamp(max=0.5)


def make_loaded_optimizer():
    optimizer = pyro.optim.Adam({"lr": 0.1})
    optimizer.set_state(run_stock_svi(pyro.optim.Adam({"lr": 0.1}))[1])
    return optimizer


@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda: ProjectedOptim(torch.optim.Adam, {"lr": 0.1}),
        lambda: pyro.optim.SGD({"lr": 0.1}, {"clip_value": 0.2}),
        make_loaded_optimizer,
    ],
)
def test_optimizer_matches_stock_pyro_and_is_reusable(make_optimizer):
    optimizer, expected = make_optimizer(), run_stock_svi(make_optimizer())[0]
    for _ in range(2):
        torch.testing.assert_close(ppgen.fit(model, guide, optimizer=optimizer, **OPTIONS).losses, expected)


def test_optimizer_subclass_must_be_instantiated():
    with pytest.raises(TypeError, match="ProjectedOptim"):
        ppgen.fit(model, guide, optimizer=ProjectedOptim, **OPTIONS)


def test_global_step_hook_runs_at_each_step():
    calls = []
    with register_optimizer_step_post_hook(lambda *_: calls.append(None)):
        ppgen.fit(model, guide, optimizer=torch.optim.Adam, **OPTIONS)
    assert len(calls) == OPTIONS["steps"]


@pytest.mark.parametrize("has_side_effect", [False, True])
def test_gradient_hook_on_module_parameter_runs(has_side_effect):
    layer, gradients = torch.nn.Linear(2, 1, bias=False), []
    initial, mask = layer.weight.detach().clone(), torch.tensor([1.0, 0.0])
    layer.weight.register_hook(lambda gradient: gradient * mask)
    if has_side_effect:
        layer.weight.register_hook(gradients.append)

    def layer_model():
        pyro.factor("fit", -(pyro.module("layer", layer)(torch.ones(2)) - 3).square().sum())

    fit = ppgen.fit(layer_model, guide, **OPTIONS)
    assert (layer.weight != initial).tolist() == [[True, False]]
    assert len(gradients) >= OPTIONS["steps"] if has_side_effect else fit.history.backend == "graph replay"
