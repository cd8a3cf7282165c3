"""An in-place computation, described for the engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ppgen.engine.capture import record
from ppgen.engine.recorder import Recorder


@dataclass
class Step:
    """A function that takes no arguments and writes its results into existing tensors.

    Attributes:
        function: Performs one step.
        device: Where it computes.
        programs: Roots from which all the Python state that it uses is reachable.
        inputs: Tensors that the caller overwrites between steps. Any other tensor that the step reads
            and does not write is a constant.
        ill_conditioned_tensors: State in which rounding may move a few elements far, such as a weight
            whose gradient is zero up to rounding. Back ends are compared on its median error.
        is_atomic: Whether the graph itself reverts the state when a guard fails, which saves a copy of
            the state for a caller that runs one step at a time.
    """

    function: Callable[[], None]
    device: torch.device
    programs: Sequence[object] = ()
    inputs: Sequence[Tensor] = ()
    ill_conditioned_tensors: Sequence[Tensor] = ()
    is_atomic: bool = False

    def run_eagerly(self) -> None:
        """Perform one step in Python."""
        self.function()

    def record(self) -> Recorder:
        """Perform one step in Python, and record its operators.

        Returns:
            The recording.
        """
        return record(self.function)

    def get_inputs(self, recording: Recorder) -> Sequence[Tensor]:
        """List the tensors that must not be folded into constants.

        Args:
            recording: The result of `record`.

        Returns:
            The tensors that the caller may overwrite between steps.
        """
        return self.inputs


def snapshot_state(tensors: Sequence[Tensor], device: torch.device) -> Callable[[], None]:
    """Copy tensors and generator states.

    Args:
        tensors: The tensors to copy.
        device: Its generator is included, besides the CPU's.

    Returns:
        A function that restores them, any number of times.
    """
    copies = [tensor.clone() for tensor in tensors]
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index or 0])
    generator_states = [generator.get_state() for generator in generators]

    def restore_state() -> None:
        for tensor, copy in zip(tensors, copies, strict=True):
            tensor.copy_(copy)
        for generator, state in zip(generators, generator_states, strict=True):
            generator.set_state(state)

    return restore_state
