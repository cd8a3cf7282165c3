"""Time and memory against step count, minibatched row count and the group count of a hierarchy."""

import resource

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoNormal

import ppgen
from benchmarks.common import print_header, print_row, run_in_subprocess, time_call
from tests.known_posteriors import gaussian_hierarchy


def regression(X, y):
    beta = pyro.sample("beta", dist.Normal(torch.zeros(X.shape[1]), 10.0).to_event(1))
    sigma = pyro.sample("sigma", dist.HalfNormal(10.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(X @ beta, sigma), obs=y)


def get_peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure_regression(row_count, steps):
    """Return microseconds per step, the data's megabytes, and the peak megabytes that the fit adds."""
    rng = np.random.default_rng(0)
    data = {
        "X": rng.standard_normal((row_count, 10), np.float32),
        "y": rng.standard_normal(row_count, np.float32),
    }
    initial_megabytes = get_peak_megabytes()
    fit, seconds = time_call(
        ppgen.fit, regression, AutoNormal, data=data, batch_size=256, steps=steps, progress=False
    )
    assert fit.compiled
    return seconds / steps * 1e6, 44 * row_count / 2**20, get_peak_megabytes() - initial_megabytes


def measure_hierarchy(group_count):
    """Return the table cells for one hierarchy: times, peak memory, errors and diagnosis."""
    known = gaussian_hierarchy(group_count)
    fit, fit_seconds = time_call(ppgen.fit, known.model, data=known.data, seed=0, progress=False)
    diagnosis, diagnose_seconds = time_call(fit.diagnose)
    errors = known.compute_errors(fit.sample(4000))
    _, predict_seconds = time_call(fit.predict, {"group": known.data["group"]})
    times = (f"{seconds:.1f}" for seconds in (fit_seconds, diagnose_seconds, predict_seconds))
    return *times, f"{get_peak_megabytes():,.0f}", "{:.3f}, {:.3f}".format(*errors), diagnosis.headline


if __name__ == "__main__":
    print_header("rows", "steps", "µs a step", "data: MB", "peak memory added by the fit: MB")
    for row_count, steps in ((100_000, 100_000), (100_000, 1_000_000), (10_000_000, 100_000)):
        run_in_subprocess("benchmarks.scaling", "measure_regression", row_count, 20_000)  # fills the cache
        measurements, _ = run_in_subprocess("benchmarks.scaling", "measure_regression", row_count, steps)
        print_row(f"{row_count:,}", f"{steps:,}", *(f"{value:,.1f}" for value in measurements))
    print_header(
        "groups, of 20 rows", "fit: s", "diagnose: s", "predict: s", "peak MB", "worst mean, sd", "verdict"
    )
    for group_count in (1250, 2500, 5000, 10_000):
        print_row(
            f"{group_count:,}", *run_in_subprocess("benchmarks.scaling", "measure_hierarchy", group_count)[0]
        )
