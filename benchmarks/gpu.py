"""ppgen on a GPU, beside NumPyro and stock Pyro on the same card, and beside ppgen on the CPU.

All float32 products use TF32, which is JAX's default. The radon data is the only file that is read.
"""

import functools
import itertools
import os
import tempfile

import numpy as np
import pyro
import torch
from pyro.infer.autoguide import AutoNormal

import ppgen
from benchmarks.common import (
    measure_step_seconds,
    print_header,
    print_row,
    run_benchmarks,
    run_in_subprocess,
    time_call,
)
from benchmarks.steps import load_radon_data, make_numpyro_loop, make_pyro_pair
from models import logistic_regression
from models.vae import VAE

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
torch.backends.cuda.matmul.allow_tf32 = True

# name -> (VAE layer sizes or None for radon, batch size, precision, steps timed)
CASES = {
    "Radon, AutoNormal": (None, None, "full", 80_000),
    "VAE 784-400-50, batch 256": ((784, 400, 50), 256, "full", 25_000),
    "VAE 784-2048-64, batch 4,096": ((784, 2048, 64), 4096, "full", 4000),
    "VAE 784-2048-64, batch 4,096, mixed": ((784, 2048, 64), 4096, "mixed", 7000),
}


@functools.cache
def load_data(data_directory, sizes):
    """Return the radon data if `sizes` is None, else 60,000 rows of random binary pixels."""
    if sizes is None:
        return load_radon_data(data_directory)
    return {"x": np.float32(np.random.default_rng(0).random((60_000, sizes[0]), np.float32) < 0.2)}


def run_fit(data_directory, name, step_count):
    """Run `ppgen.fit` on one of `CASES`, with fused kernels."""
    sizes, batch_size, precision, _ = CASES[name]
    options = {"batch_size": batch_size, "precision": precision, "device": "cuda", "progress": False}
    pair, data = make_pyro_pair(data_directory, sizes), load_data(data_directory, sizes)
    fit = ppgen.fit(*pair, data=data, steps=step_count, compile=True, **options)
    assert fit.history.backend == "fused CUDA graph", fit.history


def benchmark_steps(data_directory):
    """Report the marginal time of a step of `ppgen.fit`, and of NumPyro's `jax.lax.scan`."""

    @functools.cache
    def measure_numpyro(sizes, batch_size):
        run = make_numpyro_loop(load_data(data_directory, sizes).values(), sizes, batch_size, 2000)
        return min(time_call(run)[1] for _ in range(3)) / 2000

    print_header(f"µs a step on {torch.cuda.get_device_name()}", "ppgen", "NumPyro")
    for name, (sizes, batch_size, _, steps) in CASES.items():
        seconds = measure_step_seconds(functools.partial(run_fit, data_directory, name), steps)
        baseline = measure_numpyro(sizes, batch_size)
        print_row(name, f"{1e6 * seconds:,.1f}", f"{1e6 * baseline:,.1f} ({baseline / seconds:.2f}x)")


def measure_svi_seconds(svi_class, step_count, **options):
    """Return the seconds per step of a user's loop on the 784-400-50 VAE, and its back end."""
    pyro.clear_param_store()
    vae, batches = VAE().cuda(), itertools.cycle((torch.rand(20, 256, 784, device="cuda") < 0.2).float())
    svi = svi_class(vae.model, vae.guide, pyro.optim.Adam({}), pyro.infer.Trace_ELBO(), **options)

    def run(count):
        for batch in itertools.islice(batches, count):
            svi.step(batch)

    run(100)
    return time_call(run, step_count)[1] / step_count, getattr(svi, "backend", "eager")


def benchmark_svi(_):
    """Report the time of `SVI.step`."""
    print_header("VAE 784-400-50, batch 256", "back end", "µs a step", "speedup")
    baseline, _ = measure_svi_seconds(pyro.infer.SVI, 300)
    print_row("stock Pyro", "eager", f"{1e6 * baseline:,.0f}", "")
    for compile in ("auto", True):
        seconds, backend = measure_svi_seconds(ppgen.SVI, 2000, compile=compile)
        print_row(f"compile={compile!r}", backend, f"{1e6 * seconds:,.0f}", f"{baseline / seconds:.1f}x")


def make_classification_data(row_count):
    """Return 50 features and a binary outcome for each row."""
    generator = np.random.default_rng(0)
    features = generator.standard_normal((row_count, 50), np.float32)
    logits = features @ generator.normal(0, 1 / 7, 50)
    return features, np.float32(generator.logistic(size=row_count) < logits)


def sample_with_ppgen(data, method="auto", device="auto"):
    """Return 4,000 posterior draws of the logistic regression's weights."""
    fit = ppgen.fit(logistic_regression.model, data=data, method=method, device=device, progress=False)
    return fit.sample(4000)["w"].numpy()


def sample_with_nuts(data, chain_count):
    """Return 4,000 draws from NumPyro's NUTS, after 1,000 warm-up steps."""
    import jax
    import numpyro
    import numpyro.distributions as dist

    def model(features, y):
        w = numpyro.sample("w", dist.Normal(0.0, 1.0).expand([features.shape[1]]).to_event(1))
        b = numpyro.sample("b", dist.Normal(0.0, 5.0))
        numpyro.sample("y", dist.Bernoulli(logits=features @ w + b), obs=y)

    counts = {"num_warmup": 1000, "num_samples": 4000 // chain_count, "num_chains": chain_count}
    mcmc = numpyro.infer.MCMC(
        numpyro.infer.NUTS(model), **counts, chain_method="vectorized", progress_bar=False
    )
    mcmc.run(jax.random.key(0), *data)
    return np.asarray(mcmc.get_samples()["w"])


def time_sampler(name, *options):
    """Return the seconds from the call to the draws on 200,000 rows, and the draws' means and sds."""
    if name == "sample_with_nuts":
        import numpyro  # noqa: F401  (imports are not timed)
    draws, seconds = time_call(globals()[name], make_classification_data(200_000), *options)
    return seconds, draws.mean(0).tolist(), draws.std(0).tolist()


def compute_laplace_moments(features, y):
    """Return the mode and the sds of the weights, which at 200,000 rows are the posterior's moments."""
    design, mode = np.c_[features, np.ones(len(y))], np.zeros(51)
    prior_precision = np.diag([1.0] * 50 + [1 / 25])
    for _ in range(8):
        probabilities = 1 / (1 + np.exp(-design @ mode))
        precision = design.T * (probabilities * (1 - probabilities)) @ design + prior_precision
        mode += np.linalg.solve(precision, design.T @ (y - probabilities) - prior_precision @ mode)
    return mode[:50], np.sqrt(np.linalg.inv(precision).diagonal())[:50]


def benchmark_posterior(_):
    """Report the time to 4,000 draws of a 200,000 x 50 logistic regression, each in a new process."""
    expected_mean, expected_sd = compute_laplace_moments(*make_classification_data(200_000))
    print_header("200,000 x 50 logistic regression", "seconds", "errors: mean, sd")
    for label, *call in (
        ("ppgen.fit", "sample_with_ppgen"),
        ('ppgen.fit, method="hmc"', "sample_with_ppgen", "hmc"),
        ("NUTS, 1 chain", "sample_with_nuts", 1),
        ("NUTS, 4 vectorized chains", "sample_with_nuts", 4),
    ):
        with tempfile.TemporaryDirectory() as directory:
            result, _ = run_in_subprocess("benchmarks.gpu", "time_sampler", *call, cache_directory=directory)
        seconds, mean, sd = result
        errors = np.abs((mean - expected_mean) / expected_sd).max(), np.abs(sd / expected_sd - 1).max()
        print_row(label, f"{seconds:.1f}", "{:.2f}, {:.2f}".format(*errors))


def benchmark_placement(_):
    """Report whole calls on either device, with CUDA already initialized, around the break-even sizes."""

    def fit_own_guide(data, device):
        ppgen.fit(logistic_regression.model, AutoNormal, data=data, steps=500, device=device, progress=False)

    calls = {
        "fit, 500 steps": fit_own_guide,
        "fit and sample": functools.partial(sample_with_ppgen, method="auto"),
    }
    print_header("seconds", "rows", "cpu", "cuda")
    for name, call in calls.items():
        call(make_classification_data(100), device="cuda")
        for row_count in (1000, 10_000, 100_000):
            data = make_classification_data(row_count)
            times = (time_call(call, data, device=device)[1] for device in ("cpu", "cuda"))
            print_row(name, f"{row_count:,}", *(f"{seconds:.2f}" for seconds in times))
    pixels = (torch.rand(1000, 784) < 0.2).float()
    vaes = [ppgen.VAE().fit(pixels, steps=2, device=device, progress=False) for device in ("cpu", "cuda")]
    vaes[1].log_prob(pixels[:1], particles=100)
    for row_count in (1, 10, 100, 1000):
        times = (time_call(vae.log_prob, pixels[:row_count], particles=100)[1] for vae in vaes)
        print_row("VAE.log_prob, 100 particles", f"{row_count:,}", *(f"{seconds:.4f}" for seconds in times))


if __name__ == "__main__":
    run_benchmarks(__doc__, benchmark_steps, benchmark_svi, benchmark_posterior, benchmark_placement)
