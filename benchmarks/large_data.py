"""Training across two processes, and on a memory map."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import ppgen
from benchmarks.common import (
    load_mnist,
    measure_step_seconds,
    print_header,
    print_row,
    run_benchmarks,
    run_in_subprocess,
)
from models.vae import VAE


def print_step_seconds(data_directory, batch_size):
    """Print, on rank 0, the seconds per step of the default VAE on MNIST."""
    x = load_mnist(data_directory)[0]
    options = {"batch_size": batch_size, "validation": None, "compile": True, "progress": False}
    seconds = measure_step_seconds(
        lambda n: ppgen.VAE(likelihood="bernoulli").fit(x, steps=n, **options), 75_000 // batch_size
    )
    if os.environ["RANK"] == "0":
        print(seconds)


def benchmark_processes(data_directory):
    """Compare the time per step of one and two processes."""
    print_header("MNIST VAE, batch", "one process: ms a step", "two", "speed-up")
    for batch_size in (256, 1024):
        code = (
            f"from benchmarks.large_data import *; print_step_seconds({str(data_directory)!r}, {batch_size})"
        )
        times = []
        for process_count in (1, 2):
            launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={process_count}"]
            command = [*launcher, "--master-addr=127.0.0.1", "--no-python", sys.executable, "-c", code]
            times.append(float(subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"})))
        print_row(batch_size, *(f"{1e3 * seconds:.2f}" for seconds in times), f"{times[0] / times[1]:.2f}x")


def measure_anonymous_megabytes(path, method):
    """Return the peak anonymous memory of a fit, which excludes the mapped file's pages."""
    readings = [0]

    def poll_memory():
        while True:
            readings.append(int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) / 1024)
            time.sleep(0.02)

    threading.Thread(target=poll_memory, daemon=True).start()
    x = np.load(path, mmap_mode="r")
    options = {"steps": 300, "batch_size": 256, "compile": "replay", "progress": False}
    if method == "VAE":
        ppgen.VAE(likelihood="bernoulli").fit(x, **options)
    else:
        pair = VAE()
        ppgen.fit(pair.model, pair.guide, data=x, **options)
    return max(readings)


def benchmark_memory_map(data_directory):
    """Report peak memory for memory maps of two sizes."""
    x = np.float32(load_mnist(data_directory)[0].reshape(-1, 784) > 127)
    print_header("memory map: MB", "ppgen.VAE: private MB", "ppgen.fit")
    for copy_count in (1, 10):
        with tempfile.TemporaryDirectory() as temporary_directory:
            path = f"{temporary_directory}/x.npy"
            np.save(path, np.tile(x, (copy_count, 1)))
            peaks = (
                run_in_subprocess("benchmarks.large_data", "measure_anonymous_megabytes", path, method)[0]
                for method in ("VAE", "fit")
            )
            print_row(f"{copy_count * x.nbytes / 2**20:,.0f}", *(f"{peak:.0f}" for peak in peaks))


if __name__ == "__main__":
    run_benchmarks(__doc__, benchmark_processes, benchmark_memory_map)
