"""The training loop, and its assembly from the user's options."""

import math
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from ppgen.runtime import draw_seed, get_user_stacklevel, use_seed
from ppgen.training import snapshot
from ppgen.training.adam import AdamConfig
from ppgen.training.annealing import KLSchedule
from ppgen.training.checkpoint import Checkpointer
from ppgen.training.distributed import ProcessGroup
from ppgen.training.feeds import FeedGenerator
from ppgen.training.history import History, Outcome
from ppgen.training.identity import RunIdentity
from ppgen.training.optimizer import Optimizer
from ppgen.training.options import Options
from ppgen.training.precision import find_autocast_layers, use_mixed_precision
from ppgen.training.state import TrainerState
from ppgen.training.step_runner import Objective, StepRunner
from ppgen.training.stopping import StoppingRule
from ppgen.training.window import DataWindow

# The target duration of a stride: the steps between two progress updates and signal checks.
_STRIDE_SECONDS = 0.1
# Divergence is tested at fixed steps, so that where a run stops does not depend on its strides. Most runs
# that diverge do so early, and a longer interval costs a GPU fewer synchronizations.
_EARLY_STEP_COUNT, _EARLY_DIVERGENCE_INTERVAL, _DIVERGENCE_INTERVAL = 1000, 50, 250


@dataclass
class Trainer:
    """Runs steps in strides, and consults the stopping rule and the checkpointer between them."""

    runner: StepRunner
    state: TrainerState
    stopping: StoppingRule
    checkpointer: Checkpointer
    feeds: FeedGenerator
    options: Options
    notes: list[str] = field(default_factory=list)

    def run(self) -> History:
        """Train until the schedule ends, the loss diverges or the user interrupts.

        Returns:
            The history. The objective's parameters hold the best values on the validation data if there is
            any, and otherwise the final ones.
        """
        parameters, processes = self.runner.objective.parameters, self.runner.processes
        try:
            with ExitStack() as stack:
                stack.callback(self.runner.optimizer.release_parameters)
                # Format 1 accepted precision="mixed" without layers to apply it to, and such a run resumes.
                is_exempt = self.checkpointer.stored_state and not find_autocast_layers(parameters.modules)
                if self.options.precision == "mixed" and not is_exempt:
                    stack.enter_context(use_mixed_precision(parameters.modules, parameters.device))
                if processes.count > 1:
                    stack.enter_context(use_seed(draw_seed() + processes.rank))
                stack.enter_context(self.checkpointer.defer_signals())
                self._start_or_resume()
                is_visible = self.options.progress and not processes.rank
                progress_bar = tqdm(initial=self.state.step, unit="step", leave=False, disable=not is_visible)
                outcome = self._run_strides(stack.enter_context(progress_bar))
        except KeyboardInterrupt:
            outcome = Outcome.INTERRUPTED
        best, losses, step = self.state.best, self.state.losses, self.runner.executors[0]
        if best.step:
            best.restore(parameters.get_tensors())
            self.notes.append(f"kept the parameters of step {best.step:,}, the best on the validation data")
        processes.broadcast_tensors(parameters.get_tensors())  # batch statistics differ between processes
        if skipped_count := int(losses.isnan().sum()):
            self.notes.append(
                f"skipped {skipped_count:,} of the steps, whose loss or gradient was not finite"
            )
        return History(losses, outcome, step.backend, step.reason, best.losses, self.notes)

    def _take_snapshot(self) -> dict[str, Any]:
        return snapshot.take_snapshot(self.runner, self.feeds, self.state)

    def _start_or_resume(self) -> None:
        if not (stored := self.checkpointer.stored_state):
            self.checkpointer.save(self._take_snapshot)  # an unwritable path fails before any training
            return
        if difference := snapshot.find_program_difference(stored, self.runner, self.feeds):
            raise self.checkpointer.make_mismatch_error(difference)
        snapshot.resume_runner(stored, self.runner, self.feeds, self.state)
        self.notes.append(f"resumed from step {self.state.step:,} of its checkpoint")

    def _run_strides(self, progress_bar: tqdm) -> Outcome:
        state, schedule, stride = self.state, self.state.schedule, 1
        while state.step < (end := math.inf if schedule.end is None else schedule.end):
            events = state.next_check_step, state.next_validation_step, *self.feeds.load_windows(state.step)
            interval = _EARLY_DIVERGENCE_INTERVAL if state.step < _EARLY_STEP_COUNT else _DIVERGENCE_INTERVAL
            event_step = min(end, *events, (state.step // interval + 1) * interval)
            count = int(min(state.step + stride, event_step)) - state.step
            start_time = time.perf_counter()
            self._run_steps(count)
            # Results do not depend on the stride, so it is tuned from wall-clock time.
            step_seconds = max(time.perf_counter() - start_time, 1e-6) / count
            stride = max(1, min(4 * stride, self.runner.capacity, int(_STRIDE_SECONDS / step_seconds)))
            stride = self.runner.processes.gather(stride)[0]
            if state.step == event_step and self.stopping.has_diverged(state):
                self._revert_divergence()
                return Outcome.DIVERGED
            self.stopping.update(state)
            progress_bar.total = schedule.end
            progress_bar.set_postfix_str(f"loss={state.losses[-count:].mean():.5g}", refresh=False)
            progress_bar.update(count)
            if self.checkpointer.save_if_due(self._take_snapshot, force=state.step == schedule.end):
                return Outcome.INTERRUPTED
        return self.stopping.finish(state)

    def _run_steps(self, count: int) -> None:
        state = self.state
        self.runner.stage_feeds(self.feeds.generate(state.schedule, state.step, count))
        try:
            self.runner.run(count)
        finally:
            state.losses = torch.from_numpy(np.concatenate([state.losses.numpy(), self.runner.get_losses()]))
            state.step = len(state.losses)

    def _revert_divergence(self) -> None:
        """Return to the last parameters that gave a finite loss, and warn."""
        state, cause = self.state, self.runner.explain_last_step()
        committed_steps = np.flatnonzero(~np.isnan(state.losses.numpy()))
        if not len(committed_steps):
            raise ValueError(
                f"No step could be taken: {cause}. Check the data's scale and the initial values."
            )
        state.step = int(committed_steps[-1]) + 1
        state.losses = state.losses[: state.step]
        self.runner.optimizer.revert_step(state.schedule.get_rates(state.step - 1, 1).item())
        self.notes.append(f"stopped because {cause}; kept the last parameters with a finite loss")
        remedy = "Try a lower lr=, rescale the data, or constrain the parameter that diverged."
        warnings.warn(f"The fit {self.notes[-1]}. {remedy}", RuntimeWarning, stacklevel=get_user_stacklevel())


def make_trainer(
    objective: Objective,
    options: Options,
    *,
    networks: Mapping[Tensor, AdamConfig | None],
    batches: Mapping[str, tuple[int, int]] = {},
    windows: Mapping[str, DataWindow] = {},
    steps_per_epoch: float = 1,
    validate: Callable[[], float] | None = None,
    datasets: Mapping[str, Iterable[Tensor]] = {},
    identity: Mapping[str, Any] = {},
) -> Trainer:
    """Assemble a trainer, at the state of its checkpoint if there is one. `train` adds device placement.

    Args:
        objective: The loss. The parameters that it reads must stay active until the run ends.
        options: The user's options.
        networks: The weights of neural networks, each with its Adam settings or None for the defaults.
        batches: The row count and the batch size of each feed of row indices.
        windows: The windows that some of those feeds index.
        steps_per_epoch: The number of steps that visit each row once.
        validate: Returns the loss on the validation data.
        datasets: Tensors by name, besides `objective.data`, that a checkpoint must match.
        identity: Further values by name that a checkpoint must match.

    Returns:
        The trainer, ready to `run`.
    """
    parameters, processes = objective.parameters, ProcessGroup.get_current()
    planned_steps = options.get_planned_steps(steps_per_epoch)
    kl_schedule = None if options.kl_weight is None else KLSchedule(options.kl_weight, planned_steps)
    feeds = FeedGenerator(batches, windows, kl_schedule)
    values = {**identity, "batches": dict(batches), "validation": validate is not None}
    run_identity = RunIdentity(
        options, {"data": objective.data, **datasets}, values, parameters.unconstrained
    )
    checkpointer = Checkpointer(run_identity)
    processes.broadcast_tensors(parameters.get_tensors())
    optimizer = Optimizer(options.optimizer, options.lr, networks)
    stopping = StoppingRule(
        parameters=parameters,
        optimizer=optimizer,
        planned_steps=planned_steps,
        steps_per_epoch=steps_per_epoch,
        warm_up_steps=kl_schedule.warm_up_steps if kl_schedule else 0,
        compute_validation_loss=validate,
    )
    if checkpointer.stored_state:
        state = snapshot.load_snapshot(checkpointer.stored_state, objective, optimizer, feeds)
    else:
        optimizer.add_parameters(parameters.unconstrained.values())
        state = stopping.make_initial_state()
    example = feeds.generate(state.schedule, 0, 1)
    window_tensors = [tensor for window in windows.values() for tensor in window.tensors]
    runner = StepRunner(
        objective,
        optimizer,
        example,
        window_tensors,
        processes,
        stopping.estimate_step_count(),
        options.compile,
    )
    trainer = Trainer(runner, state, stopping, checkpointer, feeds, options)
    if kl_schedule and kl_schedule.is_shortened:
        trainer.notes.append(
            f"sped up the KL warm-up to end at step {stopping.warm_up_steps:,}, half the run"
        )
    return trainer
