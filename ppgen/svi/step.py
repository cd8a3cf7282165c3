"""One step of Pyro's SVI: in Python, and as the engine records it."""

from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer.util import torch_item
from pyro.util import warn_if_nan
from torch import Tensor

from ppgen.engine.errors import NotCapturable
from ppgen.engine.executor import StepExecutor
from ppgen.engine.object_graph import record_attribute_names
from ppgen.engine.policy import CompilePolicy
from ppgen.engine.recorder import Recorder
from ppgen.engine.state_guard import StateGuard
from ppgen.engine.step import Step, snapshot_state
from ppgen.svi.call import Call
from ppgen.svi.pyro_adam import PyroAdam


def run_eager_step(svi: pyro.infer.SVI, call: Call) -> tuple[Any, list[Tensor]]:
    """Perform one step as `pyro.infer.SVI.step` does.

    Args:
        svi: The model, guide, optimizer and loss.
        call: The arguments of the step.

    Returns:
        The loss, as a float or a tuple of floats, and the unconstrained parameters that it used.
    """
    loss, parameters = _compute_gradients(svi, call)
    svi.optim(parameters)
    _zero_gradients(parameters)
    return type(loss)(map(torch_item, loss)) if isinstance(loss, tuple) else torch_item(loss), parameters


class SVIStep(Step):
    """A step of `svi` on the engine, valid for as long as the state that it assumes is unchanged.

    The recorded function reads buffers and runs Adam as tensor operations. Every step that is taken in
    Python runs Pyro's own code on the user's arguments.

    Args:
        svi: The `ppgen.SVI`.
        call: A call of the kind that this step serves.
        parameters: The unconstrained parameters that the call uses.
        roots: The objects from which the program's state is reachable.
        attribute_names: The attributes that the program can read. Recording adds to them.
    """

    def __init__(
        self, svi: Any, call: Call, parameters: list[Tensor], roots: list[object], attribute_names: set[str]
    ) -> None:
        device = parameters[0].device
        super().__init__(self._run_on_buffers, device, ill_conditioned_tensors=parameters, is_atomic=True)
        self._svi, self._call, self._buffers = svi, call, call.allocate_buffers(device)
        self._parameters, self._roots, self._attribute_names = (
            parameters,
            [*roots, parameters],
            attribute_names,
        )
        self._adam = PyroAdam.from_optimizer(svi.optim, parameters)
        self._guard = StateGuard(self._roots, attribute_names)
        self._eager_parameters: list[Tensor] | None = None  # set if the current step ran in Python
        self._loss = parameters[0].new_zeros(())
        self.executor = StepExecutor(self, CompilePolicy(svi.compile))

    def prepare(self) -> bool:
        """Stage the optimizer's settings for the next step.

        Returns:
            Whether the recorded step is still valid.
        """
        return self._guard.is_valid() and (self._adam is None or self._adam.stage_settings())

    def run(self, call: Call) -> float:
        """Perform one step, including the optimizer's update.

        Args:
            call: The arguments, with the structure, shapes and dtypes of this step's buffers.

        Returns:
            The loss.
        """
        self._call, self._eager_parameters = call, None
        call.copy_to(self._buffers)
        name_count = len(self._attribute_names)
        self.executor.run(1)
        if self._adam is None:
            self._svi.optim(self._eager_parameters or self._parameters)
            _zero_gradients(self._eager_parameters or self._parameters)
        if len(self._attribute_names) > name_count:
            self._guard = StateGuard(self._roots, self._attribute_names)
        loss = self._loss.item()
        if self._eager_parameters is None:
            warn_if_nan(loss, "loss")
            if self._adam:
                self._adam.advance_host_state()
        return loss

    def run_eagerly(self) -> None:
        """Perform Pyro's own step."""
        run = run_eager_step if self._adam else _compute_gradients
        loss, self._eager_parameters = run(self._svi, self._call)
        self._loss.fill_(torch_item(loss))

    def record(self) -> Recorder:
        """Record the step on buffers, revert it, and perform Pyro's own step in its place.

        Returns:
            The recording of the reverted step.
        """
        restore_generators = snapshot_state([], self.device)
        recording = super().record()
        recording.undo()
        restore_generators()
        self.run_eagerly()
        return recording

    def get_inputs(self, recording: Recorder) -> list[Tensor]:
        """List the tensors that must not be folded into constants.

        Args:
            recording: The result of `record`.

        Returns:
            Every input of `recording` but its literals: the user may overwrite any between steps.
        """
        placeholders = recording.graph.find_nodes(op="placeholder")
        return [node.meta["tensor"] for node in placeholders if not node.meta.get("literal")]

    def _run_on_buffers(self) -> None:
        with record_attribute_names(self._attribute_names):
            loss, parameters = _compute_gradients(self._svi, self._buffers)
        if set(parameters) != set(self._parameters):
            raise NotCapturable("the program uses other parameters from step to step")
        self._loss.copy_(torch.as_tensor(loss).detach().reshape(()))
        if self._adam:
            self._adam.update()
            _zero_gradients(parameters)


def _compute_gradients(svi: pyro.infer.SVI, call: Call) -> tuple[Any, list[Tensor]]:
    with poutine.trace(param_only=True) as tracer:
        loss = svi.loss_and_grads(svi.model, svi.guide, *call.args, **call.kwargs)
    return loss, list(dict.fromkeys(site["value"].unconstrained() for site in tracer.trace.nodes.values()))


def _zero_gradients(parameters: list[Tensor]) -> None:
    """Zero in place, where Pyro allocates new tensors, so that a graph's references stay valid."""
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad.detach_().zero_()
