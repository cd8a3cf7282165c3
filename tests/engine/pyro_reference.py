"""Comparing a fit with stock `pyro.infer.SVI`, from the same parameters and on the same noise."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import pyro
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoIAFNormal

import ppgen
from ppgen.training.trainer import Trainer


@dataclass
class Case:
    model: Callable
    guide: Any
    data: tuple = ()
    loss: Any = field(default_factory=Trace_ELBO)
    optimizer: Any = field(default_factory=lambda: pyro.optim.Adam({"lr": 0.02}))
    #: Restores any Python state that runs before training have changed.
    reset: Callable[[], object] = lambda: None


def assert_fit_matches_pyro(build_case, *, steps=6, compile="replay", stock=None, rtol=1e-8, **options):
    """Fit the case that `build_case` builds. Stock Pyro must take the same steps on it, or on `stock`'s."""
    initial_parameters, run = {}, Trainer.run

    def run_from_known_state(trainer):
        initial_parameters.update(
            {name: p.detach().clone() for name, p in pyro.get_param_store().named_parameters()}
        )
        _reset_case(case)
        return run(trainer)

    torch.manual_seed(0)
    case = build_case()
    with mock.patch.object(Trainer, "run", run_from_known_state):
        settings = {"loss": case.loss, "optimizer": case.optimizer, "compile": compile, "progress": False}
        fit = ppgen.fit(case.model, case.guide, data=case.data, steps=steps, **settings, **options)

    torch.manual_seed(0)
    losses, params = _run_pyro_steps((stock or build_case)(), initial_parameters, steps, fit.guide)
    torch.testing.assert_close(fit.losses, losses, rtol=rtol, atol=rtol)
    torch.testing.assert_close(fit.params, params, rtol=100 * rtol, atol=100 * rtol)
    return fit


def _reset_case(case):
    case.reset()
    pyro.set_rng_seed(1)


def _run_pyro_steps(case, initial_parameters, steps, fitted_guide):
    guide = case.guide(case.model) if inspect.isclass(case.guide) else case.guide
    store = pyro.get_param_store()
    with store.scope():
        for _ in range(200):  # until every branch that creates a parameter has run
            case.loss.loss_and_grads(case.model, guide, *case.data)
            if initial_parameters.keys() <= store.keys():
                break
        for name, parameter in list(store.named_parameters()):
            if name in initial_parameters:
                parameter.data, parameter.grad = initial_parameters[name], None
            else:
                del store[name]
        if isinstance(guide, AutoIAFNormal):  # it draws its masks at random
            guide.load_state_dict(dict(fitted_guide.named_buffers()), strict=False)
        svi = SVI(case.model, guide, case.optimizer, case.loss)
        _reset_case(case)
        losses = torch.tensor([float(svi.step(*case.data)) for _ in range(steps)])
        return losses, {name: value.detach() for name, value in store.items()}


def find_source_line(function, text):
    """ "file:line" of the first line of `function` that holds `text`."""
    lines, first = inspect.getsourcelines(function)
    return f"{inspect.getsourcefile(function)}:{first + next(i for i, s in enumerate(lines) if text in s)} "
