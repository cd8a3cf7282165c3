"""Shared benchmark utilities: command line, data loading, subprocesses, timing and Markdown tables."""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import time
from pathlib import Path


def make_parser(description):
    """Return an argument parser that takes the data directory."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "data_directory", type=Path, help="contains data/ and posteriors/: see docs/benchmarks.md"
    )
    return parser


def run_benchmarks(description, *benchmarks):
    """Run the benchmarks that the command line names, or all. `benchmark_speed` has the name `speed`."""
    by_name = {benchmark.__name__.partition("_")[2]: benchmark for benchmark in benchmarks}
    parser = make_parser(description)
    parser.add_argument("benchmarks", nargs="*", help=", ".join(by_name))
    options = parser.parse_args()
    for name in options.benchmarks or by_name:
        by_name[name](options.data_directory)


def load_mnist(data_directory):
    """Return the arrays x_train, y_train, x_test and y_test."""
    import numpy as np

    archive = np.load(Path(data_directory) / "data" / "mnist.npz")
    return [archive[name] for name in ("x_train", "y_train", "x_test", "y_test")]


def train_digit_classifier(x, y):
    """Train a small convolutional network in plain torch, and return a function from images to digits."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    x, y = torch.as_tensor(x).view(-1, 1, 28, 28), torch.as_tensor(y).long()
    convolutions = nn.Conv2d(1, 16, 5, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()
    network = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(800, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer, steps = torch.optim.Adam(network.parameters()), min(3000, 500 + len(x) // 3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
    for indices in torch.randint(len(x), (steps, 64)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network((x[indices] / 255).bernoulli()), y[indices]).backward()
        optimizer.step()
        schedule.step()
    return lambda images: network(torch.as_tensor(images).view(-1, 1, 28, 28) / 255).argmax(1)


def load_reference_programs(data_directory, name="programs"):
    """Import a module of the posteriors directory. "programs" has the easier ones, `load` and `score`."""
    spec = importlib.util.spec_from_file_location(name, Path(data_directory) / "posteriors" / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def run_in_subprocess(module, function, *args, cache_directory=None):
    """Call `module.function(*args)` in a new interpreter. Return its result and the process's seconds."""
    code = f"import json, {module}; print(json.dumps({module}.{function}(*{args!r})))"
    variables = ("PPGEN_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
    environment = os.environ | {name: f"{cache_directory}/{name}" for name in variables if cache_directory}
    start_time = time.perf_counter()
    output = subprocess.run([sys.executable, "-c", code], env=environment, stdout=subprocess.PIPE, check=True)
    return json.loads(output.stdout.splitlines()[-1]), time.perf_counter() - start_time


def time_call(function, *args, **kwargs):
    """Return the result of the call and its wall-clock seconds."""
    start_time = time.perf_counter()
    result = function(*args, **kwargs)
    return result, time.perf_counter() - start_time


def print_header(*columns):
    """Print the header of a Markdown table."""
    print()
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells):
    """Print one row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def measure_step_seconds(run, steps):
    """Return the marginal seconds per step of `run(steps)`, after a warm-up run has filled the caches."""
    run(50)
    long_seconds, short_seconds = (
        min(time_call(run, step_count)[1] for _ in range(2)) for step_count in (steps + 50, 50)
    )
    return (long_seconds - short_seconds) / steps
