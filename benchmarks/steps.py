"""Time per step and per script: ppgen.fit against stock Pyro, JitTrace_ELBO and NumPyro's compiled loop.

Libraries are imported inside the functions, so that a script's time includes only its own imports.
"""

import functools
import itertools
import json
import statistics
import tempfile
import warnings
from pathlib import Path

import numpy as np

from benchmarks.common import (
    load_reference_programs,
    make_parser,
    print_header,
    print_row,
    run_in_subprocess,
    time_call,
)

# name -> (VAE layer sizes or None for radon, batch size, steps timed when compiled, steps timed when eager)
CASES = {
    "radon, AutoNormal": (None, None, 200_000, 500),
    "VAE 32-64-8, batch 64": ((32, 64, 8), 64, 40_000, 1000),
    "VAE 784-400-50, batch 256": ((784, 400, 50), 256, 1000, 200),
}


def load_radon_data(data_directory):
    raw_data = json.loads((Path(data_directory) / "posteriors" / "radon.json").read_text())["data"]
    floats = {"floor": raw_data["floor"], "y": raw_data["log_radon"]}
    return {"county": np.array(raw_data["county"]), **{k: np.float32(v) for k, v in floats.items()}}


def load_data(data_directory, sizes):
    """Return the radon data if `sizes` is None, else the central `sizes[0]` binarized MNIST pixels."""
    if sizes is None:
        return load_radon_data(data_directory)
    pixels = np.load(Path(data_directory) / "data" / "mnist.npz")["x_train"].reshape(-1, 784) > 127
    first_column = (784 - sizes[0]) // 2
    return {"x": np.float32(pixels[:, first_column : first_column + sizes[0]])}


def make_pyro_pair(data_directory, sizes):
    """Return the model and guide: radon if `sizes` is None, and otherwise the VAE."""
    from pyro.infer.autoguide import AutoNormal

    from models.vae import VAE

    if sizes is None:
        model = load_reference_programs(data_directory).radon
        return model, AutoNormal(model)
    vae = VAE(*sizes)
    return vae.model, vae.guide


def make_ppgen_run(data_directory, sizes, batch_size, steps):
    """Return a function that runs `ppgen.fit` for `steps` steps."""
    import ppgen

    data = load_data(data_directory, sizes)

    def run():
        model, guide = make_pyro_pair(data_directory, sizes)
        fit = ppgen.fit(model, guide, data=data, batch_size=batch_size, steps=steps, progress=False)
        assert fit.compiled or steps < 30_000, fit.history

    return run


def make_pyro_run(data_directory, sizes, batch_size, steps, elbo="Trace_ELBO"):
    """Return a function that runs stock Pyro's SVI for `steps` steps."""
    import pyro
    import torch

    pyro.clear_param_store()
    data = {name: torch.tensor(array) for name, array in load_data(data_directory, sizes).items()}
    svi = pyro.infer.SVI(
        *make_pyro_pair(data_directory, sizes), pyro.optim.Adam({"lr": 1e-3}), getattr(pyro.infer, elbo)()
    )

    def run():
        with warnings.catch_warnings(action="ignore"):
            for _ in range(steps):
                indices = torch.randint(len(data["x"]), (batch_size,)) if batch_size else slice(None)
                svi.step(*(tensor[indices] for tensor in data.values()))

    return run


def make_numpyro_run(data_directory, sizes, batch_size, steps):
    """Return a function that runs NumPyro's SVI for `steps` steps."""
    return make_numpyro_loop(load_data(data_directory, sizes).values(), sizes, batch_size, steps)


def make_numpyro_loop(arrays, sizes, batch_size, steps):
    """Return a function that runs `steps` SVI updates on `arrays` in one `jax.lax.scan`."""
    import jax
    import numpyro

    from benchmarks import numpyro_programs as programs

    data = [jax.numpy.asarray(array) for array in arrays]
    pair = (
        programs.vae(*sizes)
        if sizes
        else (programs.radon, numpyro.infer.autoguide.AutoNormal(programs.radon))
    )
    svi = numpyro.infer.SVI(*pair, numpyro.optim.Adam(1e-3), numpyro.infer.Trace_ELBO())
    state = svi.init(jax.random.key(0), *(array[:batch_size] for array in data))
    batches = np.random.randint(len(data[0]), size=(steps, batch_size)) if batch_size else None

    @jax.jit
    def loop(state, data, batches):
        def step(state, indices):
            return svi.update(state, *(array if indices is None else array[indices] for array in data))

        return jax.lax.scan(step, state, batches, length=steps)

    return lambda: jax.block_until_ready(loop(state, data, batches))


def make_matmul_run(data_directory, sizes, batch_size, steps):
    """Return a function that runs only the VAE's forward and backward matrix products, in torch."""
    import torch

    features, hidden, latent = sizes
    shapes = [(features, hidden), (hidden, 2 * latent), (latent, hidden), (hidden, features)]
    layers = [(torch.randn(batch_size, i), torch.randn(o, i), torch.randn(batch_size, o)) for i, o in shapes]

    def run():
        for _, (layer_index, (x, weight, gradient)) in itertools.product(range(steps), enumerate(layers)):
            _ = x @ weight.T, gradient.T @ x, layer_index and gradient @ weight

    return run


def measure_step_microseconds(factory_name, data_directory, sizes, batch_size, steps, *options):
    """Return the median microseconds per step of three runs, after one warm-up run."""
    run = globals()[factory_name](data_directory, sizes, batch_size, steps, *options)
    run()  # compiles
    return statistics.median(time_call(run)[1] for _ in range(3)) / steps * 1e6


def run_script(factory_name, data_directory, steps):
    """Run `steps` steps on radon, as a user's script would."""
    globals()[factory_name](data_directory, None, None, steps)()


def benchmark_steps(data_directory):
    """Report the time per step of each of `CASES`."""
    print_header("µs a step", "ppgen", "stock Pyro", "JitTrace_ELBO", "NumPyro", "matmuls only")
    for name, (sizes, batch_size, compiled_steps, eager_steps) in CASES.items():
        variants = [
            ("make_ppgen_run", compiled_steps),
            ("make_pyro_run", eager_steps),
            ("make_pyro_run", eager_steps, "JitTrace_ELBO"),
            ("make_numpyro_run", compiled_steps),
        ]
        variants += [("make_matmul_run", eager_steps)] if sizes else []
        target = "benchmarks.steps", "measure_step_microseconds"
        times = [
            run_in_subprocess(*target, factory_name, data_directory, sizes, batch_size, *options)[0]
            for factory_name, *options in variants
        ]
        cells = [
            f"{times[0]:,.1f}",
            *(f"{duration:,.1f} ({duration / times[0]:.2f}x)" for duration in times[1:]),
        ]
        print_row(name, *cells, *[""] * (5 - len(cells)))


def benchmark_scripts(data_directory):
    """Report the time of a whole process, imports included."""
    print_header(
        "seconds for a whole script on radon", "ppgen, empty cache", "ppgen, warm", "stock Pyro", "NumPyro"
    )
    for steps in (100, 1000, 30_000):
        with tempfile.TemporaryDirectory() as cache_directory:
            variants = ("make_ppgen_run", "make_ppgen_run", "make_pyro_run", "make_numpyro_run")
            run = functools.partial(
                run_in_subprocess, "benchmarks.steps", "run_script", cache_directory=cache_directory
            )
            times = [run(factory_name, data_directory, steps)[1] for factory_name in variants]
        print_row(f"{steps:,} steps", *(f"{duration:.2f}" for duration in times))


if __name__ == "__main__":
    data_directory = str(make_parser(__doc__).parse_args().data_directory)
    benchmark_steps(data_directory)
    benchmark_scripts(data_directory)
