"""A script for `test_inductor`: runs a compiled fit on two threads and prints its effects on the process."""

import os
import sys
import warnings

import pyro
import pyro.distributions as dist
import torch

import ppgen

# Enough rows a step for its kernels to run on both threads.
ROW_COUNT, BATCH_SIZE = 800_000, 100_000


def model(a, b, y):
    effects = pyro.param("effects", torch.zeros(3))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(effects[a + b], 1.0), obs=y)


def run_fit(a, b):
    options = {"batch_size": BATCH_SIZE, "epochs": 1, "compile": True, "seed": 0, "progress": False}
    return ppgen.fit(model, lambda a, b, y: None, data=(a, b, a.float()), **options)


def get_settings():
    owners = [torch, torch.Tensor, torch.nn.Module, torch.distributions.Distribution, pyro, pyro.poutine]
    return {
        **{f"{owner.__name__}.{name}": id(value) for owner in owners for name, value in vars(owner).items()},
        **{f"${name}": value for name, value in os.environ.items()},
        "torch": (torch.get_default_dtype(), torch.get_num_threads(), torch.is_grad_enabled()),
        "generator": torch.get_rng_state().tolist(),
        "pyro": (pyro.settings.get(), list(pyro.get_param_store().keys())),
        "warnings": list(warnings.filters),
    }


if __name__ == "__main__":
    torch.set_num_threads(2)
    a = torch.arange(ROW_COUNT) % 3
    before = get_settings()
    result = run_fit(a, 2 - a)
    after = get_settings()
    print(result.history.backend, result.history.reason, result.losses[0].item())
    added = [name for name in after if name.startswith("$")]
    print(
        "changed:", [name for name in dict.fromkeys([*before, *added]) if before.get(name) != after.get(name)]
    )

    b = 2 - a
    b[12_346] = 2
    try:
        run_fit(a, b)
    except IndexError as error:
        print("bad index:", type(error).__name__)
    print("imported:", sorted({"torch._dynamo", "pandas", "matplotlib", "arviz"} & sys.modules.keys()))
