"""ppgen.Flow against zuko: held-out log-likelihood, time to reach it, and speed at equal architecture."""

import copy
import itertools
import math
import time

import numpy as np
import pandas as pd
import torch
import zuko

import ppgen
from benchmarks.common import (
    load_mnist,
    measure_step_seconds,
    print_header,
    print_row,
    run_benchmarks,
    time_call,
)

LAYER_COUNT, HIDDEN, BATCH_SIZE = 5, (128, 128), 256
MAX_EPOCHS_WITHOUT_IMPROVEMENT = 10
ZUKO_FLOWS = {"spline_autoregressive": zuko.flows.NSF, "affine_autoregressive": zuko.flows.MAF}


def load_table_splits(data_directory, name):
    """Return a 72/8/20 split of the complete, distinct rows, with integer columns dequantized."""
    generator = np.random.default_rng(0)
    if name == "mnist_components":
        images = load_mnist(data_directory)[0][:20_000].reshape(-1, 784) / 255
        values = images @ np.linalg.eigh(np.cov(images.T))[1][:, -40:]
    else:
        frame = pd.read_csv(data_directory / "data" / f"{name}.csv").select_dtypes("number")
        frame = frame.dropna().drop_duplicates()
        censored = frame.filter(["housing_median_age", "median_income", "median_house_value"])
        values = frame[(censored < censored.max()).all(axis=1)].to_numpy(float)
        values = values + (values % 1 == 0).all(0) * generator.uniform(-0.5, 0.5, values.shape)
    rows = torch.tensor(generator.permutation(values), dtype=torch.float32)
    return rows.tensor_split([int(0.72 * len(rows)), int(0.8 * len(rows))])


def run_zuko_steps(flow, batches):
    """Take one Adam step for each batch. The optimizer is kept on `flow` between calls."""
    optimizer = vars(flow).setdefault("optimizer", torch.optim.Adam(flow.parameters(), 1e-3, fused=True))
    for batch in batches:
        optimizer.zero_grad()
        (-flow().log_prob(batch).mean()).backward()
        optimizer.step()


def fit_zuko(flow_class, train, validation, test):
    """Return the best epoch's validation and test log-likelihood, in data units, and its elapsed seconds."""
    torch.manual_seed(0)
    sd, mean = torch.std_mean(train, dim=0)
    flow = flow_class(train.shape[1], transforms=LAYER_COUNT, hidden_features=HIDDEN)
    start_time = time.perf_counter()

    @torch.no_grad()
    def compute_log_likelihood(x):
        return float(flow().log_prob((x - mean) / sd).mean() - sd.log().sum())

    best_score, epochs_since_best = -math.inf, 0
    while epochs_since_best < MAX_EPOCHS_WITHOUT_IMPROVEMENT:
        run_zuko_steps(flow, ((train[torch.randperm(len(train))] - mean) / sd).split(BATCH_SIZE))
        epochs_since_best += 1
        if (score := compute_log_likelihood(validation)) > best_score:
            best_score, epochs_since_best, seconds = score, 0, time.perf_counter() - start_time
            best_state = copy.deepcopy(flow.state_dict())
    flow.load_state_dict(best_state)
    return best_score, compute_log_likelihood(test), seconds


def benchmark_quality(data_directory):
    """Compare test log-likelihood, and find the shortest fit that matches zuko's validation score."""
    print_header("table", "flow", "test log-likelihood", "s")
    for name in ("magic", "california_housing", "mnist_components"):
        train, validation, test = splits = load_table_splits(data_directory, name)
        zuko_results = {
            flow_class.__name__: fit_zuko(flow_class, *splits) for flow_class in ZUKO_FLOWS.values()
        }
        for zuko_name, (_, score, seconds) in zuko_results.items():
            print_row(name, f"zuko {zuko_name}", f"{score:.2f}", f"{seconds:.1f}")

        def fit_ppgen(label, train=train, validation=validation, test=test, name=name, **options):
            flow, seconds = time_call(
                ppgen.Flow().fit, train, validation=validation, seed=0, progress=False, **options
            )
            print_row(name, f"ppgen, {label}", f"{flow.log_prob(test).mean():.2f}", f"{seconds:.1f}")
            return flow.log_prob(validation).mean()

        fit_ppgen("default, first run")
        fit_ppgen("default, warm cache")
        for steps in (250, 500, 1000, 2000, 4000):
            if fit_ppgen(f"steps={steps}", steps=steps, compile=True) >= max(zuko_results.values())[0]:
                break


def benchmark_speed(data_directory):
    """Compare the time of a training step, `log_prob` and `sample`."""
    train = load_table_splits(data_directory, "magic")[0]
    train = (train - train.mean(0)) / train.std(0)
    print_header("kind", "call", "ppgen: ms", "zuko: ms")
    for kind, flow_class in ZUKO_FLOWS.items():
        ppgen_flow = ppgen.Flow(kind, layers=LAYER_COUNT, hidden=HIDDEN)
        zuko_flow = flow_class(train.shape[1], transforms=LAYER_COUNT, hidden_features=HIDDEN)
        options = {"batch_size": BATCH_SIZE, "validation": None, "compile": True, "progress": False}
        times = {
            "a training step": (
                measure_step_seconds(
                    lambda n, flow=ppgen_flow, options=options: flow.fit(train, steps=n, **options), 1000
                ),
                measure_step_seconds(
                    lambda n, flow=zuko_flow: run_zuko_steps(flow, itertools.repeat(train[:BATCH_SIZE], n)),
                    200,
                ),
            )
        }
        for row_count in (1, 1000, 1_000_000):
            x = train[torch.randint(len(train), (row_count,))]
            chunks = x.split(4096)  # unchunked, zuko needs gigabytes and is slower
            times[f"log_prob, {row_count:,} rows"] = measure_min_seconds(
                row_count,
                lambda f=ppgen_flow, x=x: f.log_prob(x),
                lambda f=zuko_flow, p=chunks: [f().log_prob(x) for x in p],
            )
            times[f"sample, {row_count:,} rows"] = measure_min_seconds(
                row_count,
                lambda f=ppgen_flow, n=row_count: f.sample(n),
                lambda f=zuko_flow, p=chunks: [f().sample([len(x)]) for x in p],
            )
        for call, (ppgen_seconds, zuko_seconds) in times.items():
            print_row(
                kind,
                call,
                f"{1e3 * ppgen_seconds:,.2f}",
                f"{1e3 * zuko_seconds:,.2f} ({zuko_seconds / ppgen_seconds:.1f}x)",
            )


@torch.no_grad()
def measure_min_seconds(row_count, *calls):
    """Return the minimum time of each call: of 15 runs, or of one run for over 1,000 rows."""
    return [min(time_call(call)[1] for _ in range(1 if row_count > 1000 else 15)) for call in calls]


if __name__ == "__main__":
    run_benchmarks(__doc__, benchmark_quality, benchmark_speed)
