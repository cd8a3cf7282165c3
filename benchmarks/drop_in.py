"""ppgen.SVI against pyro.infer.SVI in a user-written training loop.

Each case returns a model-guide pair and a function from the step index to the step's arguments.
"""

import pyro
import torch

import ppgen
from benchmarks.common import print_header, print_row, run_benchmarks, time_call
from benchmarks.steps import load_data, make_pyro_pair


def wrap_with_kl_weight(program):
    """Return `program` with a second argument, beta, that scales the log density of site z."""

    def run(x, beta):
        with _KLWeightMessenger(beta):
            program(x)

    return run


class _KLWeightMessenger(pyro.poutine.messenger.Messenger):
    def __init__(self, beta):
        self.beta = beta

    def _pyro_sample(self, message):
        if message["name"] == "z":
            message["scale"] = self.beta


def make_radon_case(data_directory):
    """Full-batch radon regression with AutoNormal."""
    data = [torch.tensor(array) for array in load_data(data_directory, None).values()]
    return make_pyro_pair(data_directory, None), lambda step: data


def make_annealed_vae_case(data_directory):
    """A minibatched VAE whose KL weight changes at every step."""
    batches = torch.tensor(load_data(data_directory, (32, 64, 8))["x"]).split(64)
    pair = map(wrap_with_kl_weight, make_pyro_pair(data_directory, (32, 64, 8)))
    return pair, lambda step: (batches[step % 900], (1 + step) / 1e5)


def make_eager_fallback_case(data_directory):
    """Radon with a Python side effect, which prevents graph capture."""
    (model, guide), get_arguments = make_radon_case(data_directory)
    calls = []
    return (lambda *data: calls.append(model(*data)), guide), get_arguments


def benchmark_steps(data_directory):
    """Report the steady-state time per step of each case."""
    print_header("µs a step", "ppgen.SVI", "backend", "stock Pyro", "s until compiled")
    for make_case in (make_radon_case, make_annealed_vae_case, make_eager_fallback_case):
        times = []
        for svi_class in (pyro.infer.SVI, ppgen.SVI):
            pyro.clear_param_store()
            pair, get_arguments = make_case(data_directory)
            svi = svi_class(*pair, pyro.optim.Adam({"lr": 1e-3}), pyro.infer.Trace_ELBO())

            def run(step_count, svi=svi, get_arguments=get_arguments):
                for step in range(step_count):
                    svi.step(*get_arguments(step))

            warmup_seconds = time_call(run, 100)[1]
            while getattr(svi, "backend", None) == "graph replay":
                warmup_seconds += time_call(run, 100)[1]
            step_count = 3000 if getattr(svi, "backend", None) == "Inductor" else 200
            times.append(1e6 * min(time_call(run, step_count)[1] for _ in range(3)) / step_count)
        ratio = f"{times[0]:,.0f} ({times[0] / times[1]:.2f}x)"
        print_row(
            make_case.__name__.removeprefix("make_").removesuffix("_case"),
            f"{times[1]:,.0f}",
            svi.backend,
            ratio,
            f"{warmup_seconds:.0f}",
        )


if __name__ == "__main__":
    run_benchmarks(__doc__, benchmark_steps)
