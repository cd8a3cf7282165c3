"""Tiered execution: a step starts in Python and is promoted to each faster back end that agrees with it."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ppgen.compat import get_storage_id
from ppgen.engine.backends import Backend, build_backend, get_next_backend
from ppgen.engine.capture import CapturedGraph, StepCallable, capture_graph
from ppgen.engine.errors import NotCapturable, describe_error
from ppgen.engine.policy import REPLAY_WARMUP_STEPS, CompilePolicy
from ppgen.engine.python_state import PythonState
from ppgen.engine.step import Step, snapshot_state

SHORT_RUN_REASON = "the run is too short to amortize compilation"
# A graph is abandoned after this many guard failures, if they are more frequent than the interval.
_MAX_GUARD_FAILURES, _MIN_GUARD_FAILURE_INTERVAL = 3, 50


class StepExecutor:
    """Runs a step repeatedly, with the results that running it in Python would give.

    Args:
        step: The computation.
        policy: When to promote it.

    Attributes:
        backend: What runs the step at present.
        reason: Why that is not the fastest back end, or None if it is.
        step_count: The number of steps performed.
        graph: The recording, unless the step is not recorded yet or is pinned to Python.
    """

    def __init__(self, step: Step, policy: CompilePolicy) -> None:
        self.step, self.policy = step, policy
        self.backend, self.step_count = Backend.EAGER, 0
        self.reason: str | None = None
        self.graph: CapturedGraph | None = None
        self._callable: StepCallable = step.function
        self._next_promotion_step: int | None = 0
        self._guard_failure_count = self._invalidation_count = 0
        if policy.mode is False:
            self._pin_backend(Backend.EAGER, "compile=False")
        self.invalidate()

    @property
    def is_pinned_to_eager(self) -> bool:
        """Whether the step will never leave Python."""
        return self.backend is Backend.EAGER and self._next_promotion_step is None

    def invalidate(self) -> None:
        """Discard the graph, because the step uses other tensors. The step itself may call this."""
        self._invalidation_count += 1
        if not self.is_pinned_to_eager:
            self.backend, self.reason, self.graph = Backend.EAGER, SHORT_RUN_REASON, None
            self._next_promotion_step = self.step_count + self.policy.get_capture_delay()

    def expect_steps(self, count: int) -> None:
        """Reschedule the next build for the run's remaining length.

        Args:
            count: The expected number of further steps.
        """
        self.policy = replace(self.policy, expected_steps=count)
        if self.graph and self.backend is not Backend.EAGER and self._next_promotion_step is not None:
            self._schedule_promotion(self.graph)

    def run(self, count: int) -> None:
        """Perform steps, and promote the back end when scheduled.

        Args:
            count: The number of steps. If one raises, those before it remain in effect.
        """
        end = self.step_count + count
        while self.step_count < end:
            if self._next_promotion_step is not None and self.step_count >= self._next_promotion_step:
                self._promote_backend()
            elif self.graph is None or self.backend is Backend.EAGER:
                self._run_eagerly()
            else:
                self._run_graph(self.graph, min(end, self._next_promotion_step or end) - self.step_count)

    def get_progress(self) -> list[Any]:
        """Return the promotion state, in the layout that checkpoints store."""
        return [
            self._tier,
            self.step_count,
            self._next_promotion_step,
            self._guard_failure_count,
            self.reason,
        ]

    def restore_progress(self, progress: list[Any], run_one_step: Callable[[], None]) -> None:
        """Promote the step as far as a checkpoint had, by steps whose results the caller discards.

        Args:
            progress: What `get_progress` returned.
            run_one_step: Prepares the inputs and calls `run(1)`.
        """
        tier, *counters = progress
        for _ in range(REPLAY_WARMUP_STEPS):
            if self.step_count and (self._tier == tier or self._next_promotion_step is None):
                break
            if self.step_count:
                self._next_promotion_step = self.step_count
            run_one_step()
        if self._tier == tier:  # another machine may lack a compiler
            self.step_count, self._next_promotion_step, self._guard_failure_count, self.reason = counters

    @property
    def _tier(self) -> tuple[Backend, bool]:
        return self.backend, self.graph is not None

    def _run_eagerly(self) -> None:
        self.step.run_eagerly()
        self.step_count += 1

    def _run_graph(self, graph: CapturedGraph, count: int) -> None:
        """Read the guards once, after all steps; if one failed, rerun up to it and take that step eagerly."""
        reverts_itself = self.step.is_atomic and count == 1
        state = [graph.steps_since_guard_failure] if reverts_itself else graph.state
        restore_state = snapshot_state(state, graph.device)
        try:
            graph.repeat(self._callable, count)
            valid_count = count - int(graph.steps_since_guard_failure)
        except (RuntimeError, IndexError):
            if count > 1:  # a kernel rejected its input: bisect to find the step
                restore_state()
                return self._run_graph(graph, count // 2)
            valid_count = 0
        except KeyboardInterrupt:
            restore_state()
            raise
        if valid_count < count:
            restore_state()
            graph.repeat(self._callable, valid_count)
        self.step_count += valid_count
        if valid_count < count:
            self._handle_guard_failure(graph)
        return None

    def _handle_guard_failure(self, graph: CapturedGraph) -> None:
        """Take the step eagerly, where a failed check raises its usual error. Frequent failures pin it."""
        self._guard_failure_count += 1
        is_rare = self._guard_failure_count * _MIN_GUARD_FAILURE_INTERVAL <= self.step_count
        if is_rare or self._guard_failure_count < _MAX_GUARD_FAILURES:
            self._run_eagerly()
        elif other := self._run_and_capture():
            pairs = zip(graph.branches, other.branches, strict=False)
            line = next((before.line for before, after in pairs if before != after), "the program")
            self._pin_backend(Backend.EAGER, f"{line} branches on a tensor's value (use torch.where)")

    def _run_and_capture(self) -> CapturedGraph | None:
        """Take a step in Python, and return its graph if replaying that would reproduce the step."""
        step, invalidation_count = self.step, self._invalidation_count
        before, restore_generators = PythonState.capture(step.programs), snapshot_state([], step.device)
        try:
            recording = step.record()
        except Exception as error:
            restore_generators()
            self._run_eagerly()  # raises too if the step is at fault, rather than the recording
            self._pin_backend(Backend.EAGER, describe_error(error))
            return None
        self.step_count += 1
        if invalidation_count != self._invalidation_count:
            return None
        try:
            graph = capture_graph(recording, step.get_inputs(recording), step.device, step.is_atomic)
            if change := PythonState.capture(step.programs).describe_change(before, recording.input_storages):
                raise NotCapturable(change)
        except Exception as error:
            self._pin_backend(Backend.EAGER, describe_error(error))
            return None
        return graph

    def _promote_backend(self) -> None:
        """Run the next back end and an eager step from the same state, and adopt it if they agree."""
        graph, backend = self.graph, get_next_backend(self.backend, self.step.device)
        if graph is None or backend is None:
            self.graph = self._run_and_capture()
            return
        try:
            candidate, actual_state = self._dry_run_backend(graph, backend)
        except Exception as error:
            self._run_eagerly()  # raises too if the step is at fault, rather than the back end
            if self.graph is graph:
                self._pin_backend(self.backend, describe_error(error))
            return
        if actual_state is None:  # a guard fails at this step, so there is nothing to compare
            self._handle_guard_failure(graph)
            return
        initial_state = [tensor.clone() for tensor in graph.state]
        self._run_eagerly()
        if self.graph is not graph:
            return
        if all(map(functools.partial(self._is_close, graph), graph.state, actual_state, initial_state)):
            self._callable, self.backend = candidate, backend
            self._schedule_promotion(graph)
        else:
            self._pin_backend(self.backend, f"{backend} gave a different result than the eager step")

    def _schedule_promotion(self, graph: CapturedGraph) -> None:
        backend = get_next_backend(self.backend, graph.device)
        if backend is None:
            self._next_promotion_step = self.reason = None
        elif self.policy.mode == "replay":
            self._pin_backend(self.backend, 'compile="replay"')
        else:
            self._next_promotion_step = self.step_count + self.policy.get_build_delay(backend, graph)

    def _pin_backend(self, backend: Backend, reason: str) -> None:
        self.backend, self.reason, self._next_promotion_step = backend, reason, None
        if backend is Backend.EAGER:
            self.graph = None

    @staticmethod
    def _dry_run_backend(graph: CapturedGraph, backend: Backend) -> tuple[StepCallable, list[Tensor] | None]:
        """Build `backend`, and return it with the state after its next step, or None if a guard fails."""
        restore_state = snapshot_state(graph.state, graph.device)
        try:
            candidate = build_backend(backend, graph)
            restore_state()
            graph.repeat(candidate, 1)
            if not graph.steps_since_guard_failure:
                return candidate, [tensor.clone() for tensor in graph.state]
            if backend is not Backend.REPLAY:
                restore_state()
                graph.repeat(graph.replay, 1)
                if not graph.steps_since_guard_failure:
                    raise RuntimeError("its guards fail where those of the replayed graph pass")
            return candidate, None
        finally:
            restore_state()

    def _is_close(self, graph: CapturedGraph, expected: Tensor, actual: Tensor, initial: Tensor) -> bool:
        """Compare two results of one step, with a tolerance relative to the largest change in that step."""
        if not expected.is_floating_point() or not expected.numel():
            return torch.equal(expected, actual)
        eps = torch.finfo(expected.dtype).eps
        is_ill_conditioned = get_storage_id(expected) in map(
            get_storage_id, self.step.ill_conditioned_tensors
        )
        expected, actual, initial = (
            tensor.detach().nan_to_num(0, 0, 0).reshape(-1) for tensor in (expected, actual, initial)
        )
        # Fused kernels skip the rounding of intermediate values, which is coarse in bfloat16.
        relative_tolerance = max(10 * eps**0.5, 10 * graph.coarsest_eps)
        tolerance = relative_tolerance * (expected - initial).abs().max() + 10 * eps * expected.abs()
        excess = (expected - actual).abs() - tolerance
        return bool((excess.median() if is_ill_conditioned else excess.amax()) <= 0)
