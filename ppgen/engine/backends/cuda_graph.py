"""The CUDA graph launcher."""

import functools
import gc
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from ppgen.engine.capture import CapturedGraph, StepCallable
from ppgen.engine.errors import NotCapturable


@dataclass(frozen=True)
class _Launch:
    cuda_graph: torch.cuda.CUDAGraph
    #: Owns the kernels and constants that the CUDA graph refers to.
    step: StepCallable

    def __call__(self) -> None:
        self.cuda_graph.replay()


def capture_cuda_graph(step: StepCallable, graph: CapturedGraph) -> StepCallable:
    """Record the kernels of one step as a CUDA graph. The warm-up steps modify the step's state.

    Args:
        step: An implementation of `graph`.
        graph: A step on a GPU.

    Returns:
        A callable that launches all the kernels in one call.
    """
    if len(graph.variable_devices) > 1:
        raise NotCapturable(
            "the step draws or overwrites a tensor off its GPU, which a CUDA graph would skip"
        )
    with torch.cuda.device(graph.device):
        stream = _get_capture_stream(graph.device)
        stream.wait_stream(torch.cuda.current_stream())
        cuda_graph = torch.cuda.CUDAGraph()
        try:
            # `torch.cuda.graph` does not restore the current stream after a failed capture.
            with torch.cuda.stream(stream):
                step()  # libraries allocate workspaces and Triton tunes kernels, which cannot be captured
                with _forbid_synchronization():
                    step()
                # In the default mode, a DataLoader's pin-memory thread invalidates the capture.
                capture = torch.cuda.graph(cuda_graph, stream=stream, capture_error_mode="thread_local")
                with _pause_garbage_collection(), capture:
                    step()
        finally:
            torch.cuda.current_stream().wait_stream(stream)
    return _Launch(cuda_graph, step)


@contextmanager
def _forbid_synchronization() -> Iterator[None]:
    """Fail before the capture, because in torch 2.11 a failed capture leaves the GPU's generator unusable."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Destroying an earlier CUDA graph, which a reference cycle may hold, invalidates a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@functools.cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One per device, because cuBLAS keeps a workspace of 32 MB for each stream until the process ends."""
    return torch.cuda.Stream(device)
