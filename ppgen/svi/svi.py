"""`ppgen.SVI`: Pyro's SVI, with each step on a graph wherever that gives the same result."""

import math
from collections.abc import Hashable
from contextlib import nullcontext
from typing import Any

import pyro
import torch
from pyro.poutine.runtime import am_i_wrapped

from ppgen import compat
from ppgen.engine.backends import Backend
from ppgen.engine.errors import NotCapturable
from ppgen.engine.executor import SHORT_RUN_REASON
from ppgen.engine.object_graph import record_attribute_names
from ppgen.engine.policy import CompileMode
from ppgen.engine.python_state import PythonState
from ppgen.locking import synchronized
from ppgen.svi.call import Call
from ppgen.svi.step import SVIStep, run_eager_step
from ppgen.training.options import Options

_MAX_CACHE_ENTRIES = 32
# Recording a step takes about as long as this many eager steps.
_RECORDING_COST_STEPS = 25


class SVI(pyro.infer.SVI):
    """A replacement for `pyro.infer.SVI`, with its parameter store and its results.

    Anything may change between steps.

    Args:
        *args: The model, guide, optimizer and loss, as in `pyro.infer.SVI`.
        compile: As in `ppgen.fit`.
        **kwargs: As in `pyro.infer.SVI`.

    Attributes:
        backend: What ran the last step.
        reason: Why that was not the fastest back end, or None if it was.
    """

    def __init__(self, *args: Any, compile: CompileMode = "auto", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.compile = Options(compile=compile).compile
        self.backend = Backend.EAGER
        self.reason: str | None = "no step has been taken"
        self._cache: dict[Hashable, _CacheEntry] = {}
        self._previous_call: Call | None = None

    def __getstate__(self) -> dict[str, Any]:
        # Graphs refer to this instance's tensors, so a copy records its own.
        return vars(self) | {"_cache": {}, "_previous_call": None}

    evaluate_loss = synchronized(pyro.infer.SVI.evaluate_loss)

    @synchronized
    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Take one gradient step.

        Args:
            *args: Positional arguments of the model and the guide.
            **kwargs: Their keyword arguments.

        Returns:
            The estimate of the loss, as a float.
        """
        call = self._previous_call = Call(args, kwargs, self._previous_call)
        if self.compile is False or am_i_wrapped():
            reason = "compile=False" if self.compile is False else "the step runs inside a Pyro handler"
            self.backend, self.reason = Backend.EAGER, reason
            return run_eager_step(self, call)[0]
        components = self.model, self.guide, self.optim, self.loss_and_grads
        key = call.key, _get_global_settings(), *map(id, components)
        entry = self._cache[key] = self._cache.pop(key) if key in self._cache else _CacheEntry(self.compile)
        if len(self._cache) > _MAX_CACHE_ENTRIES:
            del self._cache[next(iter(self._cache))]  # the least recently used
        loss = entry.run_step(self, call)
        self.backend, self.reason = entry.get_status()
        return loss


def _get_global_settings() -> Hashable:
    return (
        (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")),
        (torch.get_default_dtype(), compat.count_function_modes(), torch.is_anomaly_enabled()),
        (pyro.infer.is_validation_enabled(), compat.is_torch_validation_enabled()),
        (torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.fp32_precision),
    )


class _CacheEntry:
    """One call signature. It runs in Python until it has recurred often enough to amortize a graph."""

    def __init__(self, compile: CompileMode) -> None:
        self._step: SVIStep | None = None
        self._reason: str | None = SHORT_RUN_REASON
        self._min_delay = _RECORDING_COST_STEPS if compile == "auto" else 2
        self._delay: float = self._min_delay
        self._eager_step_count = 0
        self._attribute_names: set[str] = set()

    def get_status(self) -> tuple[Backend, str | None]:
        if self._step is None:
            return Backend.EAGER, self._reason
        return self._step.executor.backend, self._step.executor.reason

    def run_step(self, svi: SVI, call: Call) -> Any:
        if step := self._step:
            if step.prepare():
                loss = step.run(call)
                if step.executor.is_pinned_to_eager:
                    self._pin_to_eager(step.executor.reason)
                return loss
            # Back off exponentially from graphs that are invalidated before they are amortized.
            was_amortized = step.executor.step_count >= _RECORDING_COST_STEPS
            self._delay = self._min_delay if was_amortized else 4 * self._delay
            self._step, self._reason = None, "something that the step depends on has changed between steps"
        self._eager_step_count += 1
        if self._eager_step_count > self._delay:
            return self._run_and_create_step(svi, call)
        is_last = self._eager_step_count == self._delay
        with record_attribute_names(self._attribute_names) if is_last else nullcontext():
            return run_eager_step(svi, call)[0]

    def _run_and_create_step(self, svi: SVI, call: Call) -> Any:
        """Recording runs the program one extra time, so first check that a run has no side effect."""
        constants = [leaf for index, leaf in enumerate(call.leaves) if index not in call.input_indices]
        roots = [svi.model, svi.guide, svi.loss_and_grads, pyro.get_param_store(), constants]
        self._eager_step_count = 0
        before = PythonState.capture([*roots, call.args, call.kwargs], self._attribute_names)
        loss, parameters = run_eager_step(svi, call)
        after = PythonState.capture([*roots, call.args, call.kwargs], self._attribute_names)
        try:
            if change := after.describe_change(before):
                raise NotCapturable(change)
            if not isinstance(loss, float) or not parameters:
                raise NotCapturable("the loss is not one number with a gradient")
            self._step = SVIStep(svi, call, parameters, roots, self._attribute_names)
        except NotCapturable as error:
            self._pin_to_eager(str(error))
        return loss

    def _pin_to_eager(self, reason: str | None) -> None:
        self._step, self._reason, self._delay = None, reason, math.inf
