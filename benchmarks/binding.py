"""Processor time of `fit` and `predict` on a small DataFrame, and of binding as the rows increase.

To compare two versions, run this file with each one's directory as PYTHONPATH.
"""

import argparse
import time
import warnings
from functools import partial

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch

import ppgen
from benchmarks.common import print_header, print_row
from ppgen.program.dtypes import resolve_dtypes

SHOPS = np.array([f"shop {index}" for index in range(8)])


def model(shop, price, sales=None):
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
    with pyro.plate("shops", len(SHOPS)):
        level = pyro.sample("level", dist.Normal(0.0, 3.0))
    with pyro.plate("rows", len(price)):
        pyro.sample("sales", dist.Normal(level[shop] + slope * price, 1.0), obs=sales)


def guide(shop, price, sales=None):
    pyro.sample("slope", dist.Normal(pyro.param("slope_loc", torch.ones(())), 0.07))
    with pyro.plate("shops", len(SHOPS)):
        pyro.sample("level", dist.Normal(pyro.param("level_loc", torch.zeros(len(SHOPS))), 0.2))


def make_table(row_count):
    generator = np.random.default_rng(0)
    price, noise = generator.normal(size=(2, row_count))
    return pd.DataFrame({"shop": generator.choice(SHOPS, row_count), "price": price, "sales": price + noise})


def measure_milliseconds(function, repeat_count):
    """Return the least processor time of one call."""
    times = []
    for _ in range(repeat_count):
        start_time = time.process_time()
        function()
        times.append(time.process_time() - start_time)
    return 1000 * min(times)


def benchmark_small_data():
    table = make_table(200)
    new_rows = table[["shop", "price"]].head(20)
    print_header("Guide", "fit, ms", "Of which binding, ms", "First predict, ms", "Later predict, ms")
    binding_time = measure_milliseconds(partial(resolve_dtypes, model, table), 10)
    for name, options in {"own": {"guide": guide, "steps": 300}, "full_rank": {"guide": "full_rank"}}.items():
        fits = []

        def run_fit(options=options, fits=fits):
            fits.append(ppgen.fit(model, data=table, seed=0, compile="replay", progress=False, **options))

        fit_time = measure_milliseconds(run_fit, 5)
        for fit in fits:
            fit.diagnose()  # runs once for each fit, and is no part of binding
        first_time = min(measure_milliseconds(partial(fit.predict, new_rows), 1) for fit in fits)
        later_time = measure_milliseconds(partial(fits[0].predict, new_rows), 20)
        print_row(name, *(f"{value:.1f}" for value in (fit_time, binding_time, first_time, later_time)))


def benchmark_large_data():
    print_header("Rows", "DataFrame, ms", "Series in different orders, ms")
    for row_count in (10**4, 10**5, 10**6):
        table = make_table(row_count)
        shuffled = {name: column.sample(frac=1) for name, column in table.items()}
        times = [measure_milliseconds(partial(resolve_dtypes, model, data), 2) for data in (table, shuffled)]
        print_row(f"{row_count:,}", *(f"{value:.0f}" for value in times))


if __name__ == "__main__":
    benchmarks = {"small": benchmark_small_data, "large": benchmark_large_data}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmarks", nargs="*", help=", ".join(benchmarks))
    warnings.simplefilter("ignore", ppgen.UntrustedFitWarning)
    for name in parser.parse_args().benchmarks or benchmarks:
        benchmarks[name]()
