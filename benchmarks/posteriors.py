"""Time to 4,000 draws, and their error: `ppgen.fit` against NumPyro's NUTS and stock Pyro's SVI.

Each run has a new process and an empty cache. Timing starts at the call, after the imports.
"""

import statistics
import tempfile

from benchmarks.common import (
    load_reference_programs,
    make_parser,
    print_header,
    print_row,
    run_in_subprocess,
    time_call,
)

DRAW_COUNT = 4000


def list_posteriors(data_directory, suite):
    """Return the model and the data preparation of each posterior in `suite`, by name."""
    if suite == "hard":
        return load_reference_programs(data_directory, "hard_programs").HARD_POSTERIORS
    return load_reference_programs(data_directory).POSTERIORS


def load_posterior(data_directory, suite, name, dtype_name="float64"):
    """Return the model, its data, and a function that gives the mean and sd errors of draws."""
    import torch

    torch.set_default_dtype(getattr(torch, dtype_name))
    programs = load_reference_programs(data_directory)
    model, data, reference = programs.load(name, list_posteriors(data_directory, suite))
    return model, data, lambda draws: programs.score(draws, reference)


def measure_ppgen(data_directory, suite, name, seed):
    """Return the seconds of a default fit with its verdict and draws, their errors, and whether it is ok."""
    import ppgen

    model, data, score = load_posterior(data_directory, suite, name)

    def run():
        fit = ppgen.fit(model, data=data, seed=seed, progress=False)
        return fit.diagnose().ok, fit.sample(DRAW_COUNT)

    (is_ok, draws), seconds = time_call(run)
    return seconds, *score(draws), is_ok


def measure_nuts(data_directory, suite, name):
    """Return the seconds of one chain of NumPyro's NUTS, and its errors. Hard models are reparameterized."""
    import jax
    import numpy as np
    from numpyro.infer import MCMC, NUTS

    from benchmarks import numpyro_programs

    jax.config.update("jax_enable_x64", True)
    model, data, score = load_posterior(data_directory, suite, name)
    if suite == "hard":
        model, acceptance_rate = load_reference_programs(data_directory, "hard_numpyro").NUMPYRO_MODELS[name]
    else:
        model, acceptance_rate = getattr(numpyro_programs, model.__name__), 0.8

    def run():
        kernel = NUTS(model, target_accept_prob=acceptance_rate)
        mcmc = MCMC(kernel, num_warmup=1000, num_samples=DRAW_COUNT, progress_bar=False)
        mcmc.run(jax.random.key(0), **{name: tensor.numpy() for name, tensor in data.items()})
        return {name: np.array(draws) for name, draws in mcmc.get_samples().items()}

    draws, seconds = time_call(run)
    return seconds, *score(draws)


def measure_pyro(data_directory, suite, name):
    """Return the seconds of 10,000 steps of stock SVI, extrapolated from 500. Sampling is excluded."""
    import pyro
    from pyro.infer import SVI, Trace_ELBO

    model, data, _ = load_posterior(data_directory, suite, name, "float32")
    pyro.set_rng_seed(0)
    svi = SVI(
        model, pyro.infer.autoguide.AutoNormal(model), pyro.optim.ClippedAdam({"lr": 0.01}), Trace_ELBO()
    )
    svi.step(**data)
    return (20 * time_call(lambda: [svi.step(**data) for _ in range(500)])[1],)


def main():
    parser = make_parser(__doc__)
    parser.add_argument("suite", nargs="?", choices=["easy", "hard"], default="easy")
    parser.add_argument("--seeds", type=int, default=3, help="the number of seeds of ppgen")
    parser.add_argument("--only", nargs="+", default=[""], help="prefixes of the posteriors' names")
    parser.add_argument("--without-baselines", action="store_true")
    options = parser.parse_args()
    data_directory = str(options.data_directory)
    baselines = {"measure_nuts": ["NUTS: s", "its errors"]}
    if options.suite == "easy":
        baselines["measure_pyro"] = ["Pyro: s"]
    if options.without_baselines:
        baselines.clear()

    def measure(function_name, *args):
        with tempfile.TemporaryDirectory() as cache_directory:
            args = "benchmarks.posteriors", function_name, data_directory, options.suite, *args
            return run_in_subprocess(*args, cache_directory=cache_directory)[0]

    baseline_columns = [column for columns in baselines.values() for column in columns]
    print_header("posterior", "ppgen: median s", "max s", "worst mean, sd", "ok", *baseline_columns)
    ratios = {baseline: [] for baseline in baselines}
    for name in list_posteriors(data_directory, options.suite):
        if not name.startswith(tuple(options.only)):
            continue
        runs = [measure("measure_ppgen", name, seed) for seed in range(options.seeds)]
        times, mean_errors, sd_errors, verdicts = zip(*runs, strict=True)
        median_seconds = statistics.median(times)
        cells = [name.partition("-")[0], f"{median_seconds:.2f}", f"{max(times):.2f}"]
        cells += [f"{max(mean_errors):.3f}, {max(sd_errors):.3f}", f"{sum(verdicts)} of {len(verdicts)}"]
        for baseline in baselines:
            seconds, *errors = measure(baseline, name)
            ratios[baseline].append(seconds / median_seconds)
            cells += [f"{seconds:.1f} ({ratios[baseline][-1]:.1f}x)", ", ".join(f"{e:.2f}" for e in errors)]
        print_row(*filter(None, cells))
    if ratios:
        print_row(
            "median", *[""] * 4, " | | ".join(f"{statistics.median(each):.1f}x" for each in ratios.values())
        )


if __name__ == "__main__":
    main()
