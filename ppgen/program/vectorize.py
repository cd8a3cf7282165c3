"""Vectorization of a function of one draw over many draws, in bounded memory."""

import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ppgen import compat
from ppgen.engine.python_state import PythonState
from ppgen.program.placement import get_chunk_factor, map_spans
from ppgen.program.vmap_rewrites import CallSite, VmapRewriteMode
from ppgen.runtime import disable_validation

#: Tensors by site name.
Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class _MemoryLimits:
    #: Elements that one chunk may compute on a CPU, which bounds its intermediates to 128 MB in float64.
    max_chunk_elements: int = 1 << 24
    #: The share of physical memory for one result. The rest is for the data, intermediates and copies.
    max_memory_fraction: float = 0.25


_LIMITS = _MemoryLimits()


def check_memory_limit(byte_count: int, description: str, remedy: str) -> None:
    """Raise a `MemoryError` before the allocation of a result that is too large for physical memory.

    Args:
        byte_count: The size of the result.
        description: The subject of the message, such as "1,000 draws".
        remedy: The last sentence of the message.
    """
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf
    if byte_count > memory * _LIMITS.max_memory_fraction:
        raise MemoryError(
            f"{description} would take {byte_count / 1e9:,.1f} GB; the limit is "
            f"{_LIMITS.max_memory_fraction:.0%} of this machine's {memory / 1e9:,.1f} GB. {remedy}"
        )


class ElementCounter(TorchFunctionMode):
    """Counts the elements of the tensors that torch allocates while it is active, in `element_count`."""

    element_count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_base = isinstance(result, Tensor) and compat.get_view_base(result) is None
        if is_base and not any(result is operand for operand in args):
            self.element_count += result.numel()
        return result


class VectorizedFunction:
    """Maps a function over the first dimension of its inputs with `torch.vmap`, or else with a loop.

    Args:
        function: Maps the inputs of one draw to its outputs.
        programs: The roots of the Python state that `function` uses. A function that mutates this state,
            as a draw from NumPy does, runs in a loop.

    Attributes:
        example: The outputs of one draw.
        element_count: The number of elements that one draw computes.
        is_looped: Whether the loop is used.
    """

    def __init__(self, function: Callable[[Tensors], Tensors], programs: Sequence[object] = ()) -> None:
        self.function, self.programs = function, programs
        self.example: Tensors = {}
        self.element_count = 0
        self.is_looped = False
        self._batched_call_sites: set[CallSite] = set()

    def __call__(
        self, inputs: Mapping[str, Tensor], count: int, device: torch.device | None = None
    ) -> Tensors:
        """Evaluate the function for all draws.

        Args:
            inputs: Tensors of shape (count, ...), if any.
            count: The number of draws.
            device: The device on which to gather the outputs. By default, the one that computes them.

        Returns:
            The outputs, each of shape (count, ...).
        """
        outputs: Tensors = {}
        for span, chunk in self.chunks(inputs, count):
            if span.stop - span.start == count:
                return {name: value.to(device).contiguous() for name, value in chunk.items()}
            if not outputs:
                outputs = {
                    name: value.new_empty(count, *value.shape[1:], device=device or value.device)
                    for name, value in chunk.items()
                }
            for name, value in chunk.items():
                outputs[name][span] = value
        return outputs

    def measure(self, inputs: Mapping[str, Tensor]) -> Tensors:
        """Set the attributes from one draw, once. It runs without vmap, so that its errors are readable.

        Args:
            inputs: Tensors of shape (count, ...), if any.

        Returns:
            The outputs of that draw.
        """
        if not self.element_count:
            initial_state = PythonState.capture(self.programs)
            with ElementCounter() as counter, torch.no_grad(), torch.random.fork_rng(devices=[]):
                self.example = self.function(_index_tensors(inputs, 0))
            self.element_count = counter.element_count + sum(map(torch.numel, self.example.values())) + 1
            self.is_looped = PythonState.capture(self.programs).describe_change(initial_state) is not None
        return self.example

    def chunks(self, inputs: Mapping[str, Tensor], count: int) -> Iterator[tuple[slice, Tensors]]:
        """Evaluate the function in chunks of bounded memory.

        Args:
            inputs: Tensors of shape (count, ...), if any.
            count: The number of draws.

        Yields:
            The slice of the draws that a chunk covers, and its outputs, each of shape (chunk_size, ...).
        """
        self.measure(inputs)
        max_element_count = _LIMITS.max_chunk_elements * get_chunk_factor(torch.get_default_device())
        chunk_count = math.ceil(count / max(1, max_element_count // self.element_count))

        def map_span(span: slice) -> Tensors:
            return self._map(_index_tensors(inputs, span), span.stop - span.start)

        yield from map_spans(map_span, count, math.ceil(count / chunk_count))

    def _map(self, inputs: Tensors, count: int) -> Tensors:
        while not self.is_looped:
            call_site_count, generator_state = len(self._batched_call_sites), torch.get_rng_state()
            try:
                with disable_validation(), warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "There is a performance drop")
                    return torch.vmap(self._call_batched, randomness="different")(torch.empty(count), inputs)
            except (torch.linalg.LinAlgError, torch.OutOfMemoryError):
                raise  # a singular matrix would fail in the loop too, and a smaller chunk needs less memory
            except Exception:  # if vmap is not the cause, the loop raises the error again
                self.is_looped = len(self._batched_call_sites) == call_site_count
                if not self.is_looped:  # the retry draws the noise that any later call would
                    torch.set_rng_state(generator_state)
        draws = [self.function(_index_tensors(inputs, index)) for index in range(count)]
        shapes = [{name: value.shape for name, value in draw.items()} for draw in (self.example, *draws)]
        if ragged := {name for shape in shapes for name, _ in shape.items() ^ shapes[0].items()}:
            raise ValueError(
                f"Site '{min(ragged)}' is missing from some draws or changes shape, so its draws cannot be "
                "stacked. Exclude it with sites=, or call the program once for each draw."
            )
        return {name: torch.stack([draw[name] for draw in draws]) for name in draws[0]}

    def _call_batched(self, batched_tensor: Tensor, inputs: Tensors) -> Tensors:
        with VmapRewriteMode(batched_tensor, self._batched_call_sites):
            return self.function(inputs)


def _index_tensors(tensors: Mapping[str, Tensor], index: int | slice) -> Tensors:
    return {name: tensor[index] for name, tensor in tensors.items()}
