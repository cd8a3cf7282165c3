"""A function from tensors to tensors, on the engine."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ppgen import compat
from ppgen.engine.executor import StepExecutor
from ppgen.engine.policy import CompileMode, CompilePolicy
from ppgen.engine.step import Step

TensorFunction = Callable[..., Sequence[Tensor]]


class Kernel:
    """A function specialized to the shapes, dtypes and device of its inputs. See `compile_kernel`.

    Attributes:
        executor: Has the `backend` that runs the function, and the `reason` for it.
    """

    def __init__(
        self,
        function: TensorFunction,
        example_inputs: Sequence[Tensor],
        programs: Sequence[object],
        policy: CompilePolicy,
        carry_count: int,
    ) -> None:
        self._function, self._carry_count = function, carry_count
        self._inputs = [tensor.new_empty(tensor.shape) for tensor in example_inputs]
        self._outputs: list[Tensor] = []
        step = Step(self._run_in_place, self._inputs[0].device, programs, self._inputs)
        self.executor = StepExecutor(step, policy)

    def __call__(self, *inputs: Tensor, repeat: int = 1) -> tuple[Tensor, ...]:
        """Apply the function.

        Args:
            *inputs: Tensors with the shapes of the example inputs.
            repeat: The number of applications, each on the carried outputs of the previous one. The host
                reads from the device only after the last.

        Returns:
            The outputs of the last application, as new tensors without gradient history.
        """
        if compat.count_dispatch_modes():  # an enclosing step is being recorded, and inlines the function
            for _ in range(repeat):
                outputs = tuple(tensor.detach() for tensor in self._function(*inputs))
                inputs = (*outputs[: self._carry_count], *inputs[self._carry_count :])
            return outputs
        for buffer, tensor in zip(self._inputs, inputs, strict=True):
            if tensor.shape != buffer.shape:
                raise ValueError(
                    f"Expected an input of shape {tuple(buffer.shape)}; got {tuple(tensor.shape)}."
                )
            buffer.copy_(tensor.detach())
        for buffer in self._outputs[self._carry_count :]:
            buffer.zero_()  # back ends are compared relative to the change in each buffer
        self.executor.run(repeat)
        return tuple(buffer.clone() for buffer in self._outputs)

    def _run_in_place(self) -> None:
        # Cloned, because an output may alias an input that an earlier output overwrites.
        outputs = [tensor.detach().clone() for tensor in self._function(*map(Tensor.detach, self._inputs))]
        if not self._outputs:
            carried = self._inputs[: self._carry_count]
            self._outputs = carried + [tensor.new_empty(tensor.shape) for tensor in outputs[len(carried) :]]
        for buffer, tensor in zip(self._outputs, outputs, strict=True):
            buffer.copy_(tensor)


def compile_kernel(
    function: TensorFunction,
    example_inputs: Sequence[Tensor],
    *,
    programs: Sequence[object] = (),
    compile: CompileMode = "auto",
    expected_calls: int | None = None,
    carry_count: int = 0,
) -> Kernel:
    """Wrap a function so that repeated calls run as a graph, and as compiled code when that is amortized.

    Args:
        function: Maps tensors to a sequence of tensors. It may draw random numbers and use autograd. Every
            other tensor that it reads must stay constant while the kernel is in use.
        example_inputs: At least one tensor. They fix the shapes, the dtypes and the device.
        programs: Roots from which all the Python state that `function` uses is reachable.
        compile: As in `ppgen.fit`.
        expected_calls: The expected number of applications, or None if unknown.
        carry_count: How many leading outputs replace the leading inputs between repetitions.

    Returns:
        The kernel. Its first calls run `function` itself.
    """
    with torch.inference_mode(False):
        return Kernel(function, example_inputs, programs, CompilePolicy(compile, expected_calls), carry_count)
