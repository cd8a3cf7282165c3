"""Converting a trainer's state to and from its section of a checkpoint."""

import math
import platform
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import pyro
import torch
from torch import Tensor

from ppgen.program.fingerprint import find_changed_site
from ppgen.runtime import use_seed
from ppgen.storage import copy_tensor
from ppgen.training.checkpoint import get_random_state, set_random_state
from ppgen.training.feeds import FeedGenerator
from ppgen.training.optimizer import Optimizer
from ppgen.training.state import TrainerState
from ppgen.training.step_runner import Objective, StepRunner
from ppgen.training.validation import evaluate_or_nan


@dataclass(frozen=True)
class ResumeConfig:
    """Limits for resuming a run."""

    #: Runs of the program in which to create its late parameters: as many as a typical fit has steps.
    max_attempts: int = 5000
    #: Relative change of a reproducible loss that implies another program: about 32 ulps of float32.
    strict_tolerance: float = 4e-6
    #: The same where rounding may differ, as on other hardware or with another thread count.
    loose_tolerance: float = 1e-3


_CONFIG = ResumeConfig()


def create_late_parameters(
    objective: Objective, stored: Mapping[str, Tensor], feed: Mapping[str, Tensor], max_attempts: int
) -> None:
    """Run a program until it has created the stored parameters that only a rare branch declares.

    Args:
        objective: The program's loss.
        stored: The stored tensors by name.
        feed: The feed for `objective.backward`.
        max_attempts: The maximum number of runs. `Parameters.load_tensors` reports what is still missing.
    """
    parameters = objective.parameters
    with parameters.activate():
        initial_names = set(parameters.unconstrained)
        for _ in range(max_attempts if initial_names <= stored.keys() else 0):
            if len(parameters.get_tensors()) >= len(stored):
                return
            objective.backward(feed)
            for name in parameters.unconstrained.keys() - stored.keys():
                del pyro.get_param_store()[name]  # from a branch that the stored run had not reached


def take_snapshot(runner: StepRunner, feeds: FeedGenerator, state: TrainerState) -> dict[str, Any]:
    """Collect everything that a resumed run needs. All processes must call it.

    Args:
        runner: The steps, with their objective and optimizer.
        feeds: The feeds of the run.
        state: The progress of the run.

    Returns:
        The state for a `Checkpointer`.
    """
    parameters = runner.objective.parameters
    process_state = get_random_state(parameters.device), [step.get_progress() for step in runner.executors]
    best_values = list(map(parameters.redact_data, parameters.get_tensors(), state.best.values))
    return {
        "course": replace(state, best=replace(state.best, values=best_values)),
        "tensors": parameters.export_tensors(),
        "optimizer": runner.optimizer.get_state(parameters.unconstrained),
        "processes": runner.processes.gather(process_state),
        "densities": runner.objective.compute_fingerprints(),
        "noise": _compute_noise_checksum(),
        "probe": _compute_probe_loss(runner.objective, feeds),
        "environment": _describe_environment(parameters.device),
    }


def load_snapshot(
    snapshot: dict[str, Any], objective: Objective, optimizer: Optimizer, feeds: FeedGenerator
) -> TrainerState:
    """Restore the parameters and the optimizer's groups, before a `StepRunner` is built on them.

    Args:
        snapshot: The result of `take_snapshot`, from a file of any format version.
        objective: The objective whose parameters are overwritten.
        optimizer: The optimizer whose groups are rebuilt.
        feeds: The feeds of the run.

    Returns:
        The stored progress.

    Raises:
        BadFile: If the stored tensors do not match those of the program one to one.
    """
    parameters, state = objective.parameters, snapshot["course"]
    with feeds.use_fixed_feed() as feed:
        create_late_parameters(objective, snapshot["tensors"], feed, _CONFIG.max_attempts)
    targets = parameters.load_tensors(snapshot["tensors"])
    optimizer.restore_groups(snapshot["optimizer"], parameters.unconstrained)
    best_values = dict(zip(targets.values(), state.best.values, strict=False))
    state.best.values = [best_values[tensor] for tensor in parameters.get_tensors() if tensor in best_values]
    state.losses = snapshot.get("losses", state.losses)  # format 1 stores them outside the state
    return state


def find_program_difference(snapshot: dict[str, Any], runner: StepRunner, feeds: FeedGenerator) -> str | None:
    """Compare each site's density, and then the loss, with the stored ones. All processes must call it.

    Args:
        snapshot: The snapshot whose parameters are loaded.
        runner: The steps, with their objective.
        feeds: The feeds of the run.

    Returns:
        The part that differs from that of the stored run, or None.
    """
    actual = runner.objective.compute_fingerprints() if "densities" in snapshot else {}
    sites = {role: find_changed_site(snapshot["densities"][role], actual[role]) for role in actual}
    difference = next((f"the {role}, at site '{site}'" for role, site in sites.items() if site), None)
    if difference is None and _has_loss_changed(snapshot, runner, feeds):
        difference = "the model or the loss"
    return runner.processes.gather(difference)[0]


def _has_loss_changed(snapshot: dict[str, Any], runner: StepRunner, feeds: FeedGenerator) -> bool:
    """Compare the loss on fixed rows and seeded noise, if this device draws the stored run's noise."""
    noise = _compute_noise_checksum()
    if not math.isclose(noise, snapshot.get("noise", noise), abs_tol=1e-4):
        return False
    processes, environment = runner.processes, snapshot.get("environment")
    # The process count determines the rows, and format 1 evaluated whichever window was loaded.
    if len(snapshot["processes"]) != processes.count or (feeds.windows and environment is None):
        return False
    loss, repeated_loss = (_compute_probe_loss(runner.objective, feeds) for _ in range(2))
    is_same_environment = environment == _describe_environment(runner.objective.parameters.device)
    is_reproducible = is_same_environment and loss == repeated_loss
    tolerance = _CONFIG.strict_tolerance if is_reproducible else _CONFIG.loose_tolerance
    return abs(loss - snapshot["probe"]) > tolerance * (1 + abs(snapshot["probe"])) + 100 * abs(
        loss - repeated_loss
    )


def resume_runner(
    snapshot: dict[str, Any], runner: StepRunner, feeds: FeedGenerator, state: TrainerState
) -> None:
    """Restore the back end of each step, the optimizer's state and the random generators.

    Args:
        snapshot: The snapshot whose parameters are loaded.
        runner: The steps, which have not run yet.
        feeds: The feeds of the run.
        state: The stored progress.
    """
    parameters, processes = runner.objective.parameters, runner.processes
    runner.optimizer.set_state(snapshot["optimizer"], parameters.unconstrained)
    if len(snapshot["processes"]) == processes.count:
        random_state, progress = snapshot["processes"][processes.rank]
        if state.step and state.step != state.schedule.end:
            values = {tensor: tensor.detach().clone() for tensor in parameters.get_tensors()}
            runner.stage_feeds(feeds.generate(state.schedule, state.step, 1))
            runner.restore_progress(progress)  # takes steps whose results are discarded
            for tensor, value in values.items():
                copy_tensor(tensor, value)
            runner.optimizer.set_state(snapshot["optimizer"], parameters.unconstrained)
        set_random_state(random_state, parameters.device)


def _compute_noise_checksum() -> float:
    with use_seed(0):
        return float(torch.randn(100).sum() + torch.randperm(100)[0])


def _compute_probe_loss(objective: Objective, feeds: FeedGenerator) -> float:
    with feeds.use_fixed_feed() as feed, use_seed(0), objective.parameters.activate_eval():
        return evaluate_or_nan(lambda: float(torch.as_tensor(objective.backward(feed)).detach()))


def _describe_environment(device: torch.device) -> str:
    """Name the factors that change floating-point rounding."""
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    return (
        f"{hardware} {torch.backends.cpu.get_cpu_capability()} {torch.get_num_threads()} {torch.__version__}"
    )
