"""Running many steps with no Python between them: the values that differ by step are staged in tensors."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from ppgen import compat
from ppgen.engine.executor import StepExecutor
from ppgen.engine.policy import CompileMode, CompilePolicy
from ppgen.engine.step import Step
from ppgen.program.fingerprint import Fingerprint
from ppgen.program.parameters import Parameters
from ppgen.runtime import is_library_error
from ppgen.training.distributed import ProcessGroup
from ppgen.training.optimizer import Optimizer, ParameterGroup

# Together these bound the memory of the staged feeds.
_MAX_STAGED_STEPS, _MAX_STAGED_ELEMENTS = 1024, 1 << 20


class Objective(Protocol):
    """A loss that the trainer can minimize."""

    parameters: Parameters

    @property
    def programs(self) -> Sequence[object]:
        """Roots from which all the Python state that `backward` uses is reachable."""

    @property
    def data(self) -> Sequence[Tensor]:
        """The tensors that must be equal in a checkpoint's run and in other processes."""

    def compute_fingerprints(self) -> Mapping[str, Fingerprint]:
        """Return the fingerprint of each of the user's Pyro programs that a checkpoint must match."""

    def backward(self, feed: Mapping[str, Tensor]) -> Tensor | float:
        """Compute one step's loss, and accumulate its gradients on the parameters.

        Args:
            feed: The step's inputs by name, such as batch indices and the KL weight.

        Returns:
            The scalar loss.
        """

    def explain(self, feed: Mapping[str, Tensor]) -> str:
        """Explain a loss that is not finite. Raise if the data is the cause.

        Args:
            feed: The inputs of the failed step.

        Returns:
            The reason, for a message.
        """


class StepRunner:
    """Runs a step as one graph, or in several processes as two graphs around an all-reduce.

    Args:
        objective: The loss.
        optimizer: Updates its parameters.
        example_feeds: The feeds of one step, including the optimizer's "rate" and "weight".
        window_tensors: Data that is overwritten between steps.
        processes: The processes that share the step.
        expected_steps: The expected length of the run.
        compile: The `compile=` option.

    Attributes:
        capacity: The largest number of steps that can be staged.
        executors: The executor of each graph.
    """

    def __init__(
        self,
        objective: Objective,
        optimizer: Optimizer,
        example_feeds: Mapping[str, np.ndarray],
        window_tensors: Sequence[Tensor],
        processes: ProcessGroup,
        expected_steps: int,
        compile: CompileMode,
    ) -> None:
        self.objective, self.optimizer, self.processes = objective, optimizer, processes
        feed_size = sum(feed.size for feed in example_feeds.values())
        self.capacity = max(1, min(_MAX_STAGED_STEPS, _MAX_STAGED_ELEMENTS // feed_size))
        dtypes = {"f": objective.parameters.dtype, "i": torch.long}
        self._input_buffers = {
            name: torch.zeros(self.capacity, *feed.shape[1:], dtype=dtypes[feed.dtype.kind])
            for name, feed in example_feeds.items()
        }
        self._cursor, self._losses = torch.zeros(1, dtype=torch.long), torch.zeros(self.capacity)
        self._allocate_reduce_buffer()
        self._window_tensors = window_tensors
        is_distributed = processes.count > 1
        functions = (self._compute_gradients, self._apply_gradients) if is_distributed else (self._run_step,)
        policy = CompilePolicy(compile, expected_steps)
        self.executors = [StepExecutor(self._describe_step(function), policy) for function in functions]

    def stage_feeds(self, feeds: Mapping[str, np.ndarray]) -> None:
        """Copy the inputs of the next steps to the device, and rewind to the first.

        Args:
            feeds: The inputs by name, each of shape (steps, ...).
        """
        for name, values in feeds.items():
            self._input_buffers[name][: len(values)] = torch.from_numpy(values)
        self._cursor.zero_()

    def run(self, count: int) -> None:
        """Run staged steps. A step that overflows is skipped, with a loss of NaN.

        Args:
            count: The number of steps, counted from the first staged one.
        """
        first, runs_outside_graph = self.executors[0], self.optimizer.runs_outside_graph
        while (completed_count := int(self._cursor)) < count:
            if self.processes.count > 1:
                self._run_distributed_step()
            elif not self._try_steps(first, 1 if runs_outside_graph else count - completed_count):
                self._append_loss(torch.tensor(torch.nan))
            if runs_outside_graph := self.optimizer.runs_outside_graph:
                self.optimizer.update_outside_graph()

    def restore_progress(self, progress: list[Any]) -> None:
        """Promote each executor to its checkpointed back end. The caller must then restore the state.

        Args:
            progress: The checkpointed progress of each of `executors`, in order.
        """

        def run_first_step(executor: StepExecutor) -> None:
            self._cursor.zero_()
            self._try_steps(executor, 1)

        for executor, stored in zip(self.executors, progress, strict=True):
            executor.restore_progress(stored, functools.partial(run_first_step, executor))

    def get_losses(self) -> np.ndarray:
        """Return the losses of the staged steps that have run."""
        return self._losses[: int(self._cursor)].cpu().numpy()

    def explain_last_step(self) -> str:
        """Return why the loss of the last step was not finite."""
        return self.objective.explain(self._get_feed(self._cursor - 1))

    def _allocate_reduce_buffer(self) -> None:
        """It holds the number of new parameters, the loss and the gradients."""
        size = 2 + sum(len(group.values) for group in self.optimizer.groups)
        self._reduce_buffer = torch.zeros(size if self.processes.count > 1 else 0)
        self._shared_parameter_count = len(self.objective.parameters.unconstrained)

    def _run_distributed_step(self) -> None:
        """Take a step, unless a process creates a parameter: then all of them add it, and the step recurs."""
        parameters = self.objective.parameters
        if not self._try_steps(self.executors[0], 1):
            self._reduce_buffer.fill_(torch.nan)
        self._reduce_buffer[0] = len(parameters.unconstrained) - self._shared_parameter_count
        self.processes.all_reduce(self._reduce_buffer)
        if not self._reduce_buffer[0]:
            self.executors[1].run(1)
            return
        parameters.share_new_parameters(self._shared_parameter_count, self.processes.gather)
        self.optimizer.add_parameters(parameters.unconstrained.values())
        self._allocate_reduce_buffer()
        for executor in self.executors:
            executor.step = self._describe_step(executor.step.function)
            executor.invalidate()

    def _try_steps(self, executor: StepExecutor, count: int) -> bool:
        try:
            executor.run(count)
        except (ValueError, torch.linalg.LinAlgError) as error:
            if not is_library_error(error):
                raise
            # A distribution rejected its parameters: an overflow, unless `explain` blames the data.
            self.objective.explain(self._get_feed(self._cursor))
            return False
        return True

    def _describe_step(self, function: Callable[[], None]) -> Step:
        objective, groups = self.objective, self.optimizer.groups
        parameters, values = objective.parameters.unconstrained, [group.values for group in groups]
        buffers = *self._input_buffers.values(), *self._window_tensors, self._cursor, self._reduce_buffer
        return Step(
            function,
            objective.parameters.device,
            programs=[*objective.programs, parameters, *map(compat.get_gradient_hooks, parameters.values())],
            inputs=[*buffers, *values],
            ill_conditioned_tensors=[*values, *(group.average for group in groups)],
            is_atomic=self.processes.count > 1 or self.optimizer.runs_outside_graph,
        )

    def _get_feed(self, index: Tensor) -> dict[str, Tensor]:
        return {name: buffer.index_select(0, index)[0] for name, buffer in self._input_buffers.items()}

    def _run_backward(self) -> Tensor:
        self.optimizer.zero_grad()
        return torch.as_tensor(self.objective.backward(self._get_feed(self._cursor))).detach()

    def _run_step(self) -> None:
        loss, optimizer = self._run_backward(), self.optimizer
        if optimizer.regroup(self.objective.parameters.unconstrained.values()):
            self.executors[0].step = self._describe_step(self._run_step)
            self.executors[0].invalidate()
        self._update_parameters(loss, {g: g.flatten_gradient() for g in optimizer.groups if g.has_gradient})

    def _compute_gradients(self) -> None:
        loss = self._run_backward()
        gradients = [group.flatten_gradient() for group in self.optimizer.groups]
        self._reduce_buffer[1:].copy_(torch.cat([loss.reshape(1), *gradients]))

    def _apply_gradients(self) -> None:
        groups, mean = self.optimizer.groups, self._reduce_buffer[1:] / self.processes.count
        loss, *chunks = mean.split([1, *(len(group.values) for group in groups)])
        gradients = {group: chunk.to(group.values.dtype) for group, chunk in zip(groups, chunks, strict=True)}
        self._update_parameters(loss[0], gradients)

    @torch.no_grad()
    def _update_parameters(self, loss: Tensor, gradients: Mapping[ParameterGroup, Tensor]) -> None:
        feed = self._get_feed(self._cursor)
        is_committed = self.optimizer.update(loss, gradients, feed["rate"], feed["weight"])
        self._append_loss(torch.where(is_committed, loss, torch.nan))

    def _append_loss(self, loss: Tensor) -> None:
        self._losses.index_put_((self._cursor,), loss.to(self._losses.dtype))
        self._cursor += 1
