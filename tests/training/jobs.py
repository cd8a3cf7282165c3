"""Fits that the tests run in subprocesses: python -m tests.training.jobs OUTPUT_DIRECTORY NAME...."""

import os
import signal
import sys
from pathlib import Path

import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoNormal

import ppgen
from ppgen.training import checkpoint, trainer

Y = 3 + torch.sin(torch.arange(64.0) ** 2)
FAST_OPTIONS = {"progress": False, "compile": "replay"}


def model(y):
    mean = pyro.sample("mean", dist.Normal(0.0, 0.25))  # strong enough that counting it twice would show
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def fit_normal_mean(**options):
    fit = ppgen.fit(
        model, AutoNormal, **{"data": Y, "batch_size": 16, "steps": 1500, "seed": 0} | FAST_OPTIONS | options
    )
    return fit.history, fit.params


def fit_gan(**options):
    gan = ppgen.GAN(2, hidden=(8,)).fit(
        Y.view(-1, 1), steps=200, batch_size=16, seed=0, **FAST_OPTIONS | options
    )
    return gan.history, gan.state_dict()


def fit_with_sgd(**options):
    """With a delta guide and SGD, the parameters are a sum of gradients that depend only on the batches."""
    sgd = pyro.optim.SGD({"lr": 0.003})
    guide = pyro.infer.autoguide.AutoDelta(model, pyro.infer.autoguide.init_to_feasible)
    fit = ppgen.fit(
        model, guide, data=Y, batch_size=16, steps=30, optimizer=sgd, seed=0, **FAST_OPTIONS | options
    )
    return fit.history, fit.params


def fit_late_parameters(**options):
    """Only rank 1 creates the parameters, several steps into the run."""
    layer = torch.nn.Linear(1, 1, bias=False)

    def late_model(y):
        first = pyro.param("first", torch.zeros(()))
        loss = (first - 3) ** 2
        if first > 0.5 and ("late" in pyro.get_param_store() or int(os.environ.get("RANK", 1)) == 1):
            late = pyro.param("late", torch.tensor(0.5), constraint=dist.constraints.positive)
            loss = loss + (late - 1) ** 2 + (pyro.module("layer", layer)(torch.ones(1))[0] - 2) ** 2
        pyro.factor("loss", -loss)

    fit = ppgen.fit(late_model, lambda y: None, data=Y, steps=250, lr=0.1, seed=0, **FAST_OPTIONS | options)
    return fit.history, fit.params


def install_signal_at_step(step, signal_number):
    """Signal this process once it passes `step`. If `step` is negative, signal during the next save."""
    run_steps = trainer.Trainer._run_steps

    def send_signal(*_):
        os.kill(os.getpid(), signal_number)

    def run_steps_and_signal(self, count):
        run_steps(self, min(count, 25))
        if 0 < step <= self.state.step:
            send_signal()
        elif 0 < -step <= self.state.step:
            os.fsync = lambda file: send_signal(os.ftruncate(file, 100))

    trainer.Trainer._run_steps = run_steps_and_signal
    checkpoint.SAVE_INTERVAL_SECONDS = 0


if __name__ == "__main__":
    output_directory, rank = Path(sys.argv[1]), int(os.environ.get("RANK", 0))
    if "SIGNAL_STEP" in os.environ:
        is_last_rank = rank == int(os.environ.get("WORLD_SIZE", 1)) - 1
        install_signal_at_step(
            is_last_rank * int(os.environ["SIGNAL_STEP"]),
            int(os.environ.get("SIGNAL_NUMBER", signal.SIGKILL)),
        )
    for name in sys.argv[2:]:
        history, tensors = globals()[name](checkpoint=output_directory / f"{name}.checkpoint")
        torch.save((history.losses, tensors, history.notes), output_directory / f"{name}.{rank}")
