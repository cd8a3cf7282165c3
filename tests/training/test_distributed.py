"""Two processes under torchrun, on loopback."""

import os
import socket
import subprocess
import sys

import pytest
import torch

from tests.training import jobs


def run_distributed_job(output_directory, *names, **environment):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [*launcher, *address, "-m", "tests.training.jobs", output_directory, *names]
    return subprocess.run(command, env=os.environ | environment, timeout=200).returncode


@pytest.fixture(scope="module")
def load_results(tmp_path_factory):
    """Kill a process during the first fit of a job, restart it, and return a result loader."""
    output_directory = tmp_path_factory.mktemp("job")
    assert run_distributed_job(output_directory, "fit_normal_mean", SIGNAL_STEP="300") != 0
    names = "fit_normal_mean", "fit_with_sgd", "fit_gan", "fit_late_parameters"
    assert run_distributed_job(output_directory, *names) == 0
    return lambda name: [torch.load(output_directory / f"{name}.{rank}") for rank in range(2)]


def test_job_resumes_after_killed_process_and_recovers_posterior(load_results):
    (_, parameters, notes), _ = load_results("fit_normal_mean")
    precision = 16 + len(jobs.Y)
    assert float(parameters["AutoNormal.locs.mean"]) == pytest.approx(
        float(jobs.Y.sum()) / precision, abs=0.02
    )
    assert float(parameters["AutoNormal.scales.mean"]) == pytest.approx(precision**-0.5, rel=0.1)
    assert any(note.startswith("resumed from step 2") for note in notes)


def test_sharded_gradients_match_single_process(load_results):
    history, parameters = jobs.fit_with_sgd()
    torch.testing.assert_close(load_results("fit_with_sgd")[0][:2], (history.losses, parameters))


def test_parameters_that_one_process_creates_late_are_trained(load_results):
    (_, parameters, _), _ = load_results("fit_late_parameters")
    values = {name: value.item() for name, value in parameters.items()}
    assert values == pytest.approx({"first": 3, "late": 1, "layer$$$weight": 2}, abs=0.05)


@pytest.mark.parametrize("name", ["fit_normal_mean", "fit_gan", "fit_late_parameters"])
def test_processes_end_with_equal_weights(load_results, name):
    first, second = load_results(name)
    torch.testing.assert_close(first[:2], second[:2], rtol=0, atol=0)
