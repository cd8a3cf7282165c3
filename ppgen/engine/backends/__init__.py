"""Back ends for a captured graph. Each is a compiler, which generates code, and a launcher, which runs it."""

import enum
from collections.abc import Callable
from typing import NamedTuple

import torch

from ppgen.engine.backends import cuda_graph, inductor
from ppgen.engine.capture import CapturedGraph, StepCallable
from ppgen.storage import storable

#: Returns a callable that performs one step of the graph.
Compiler = Callable[[CapturedGraph], StepCallable]
#: Wraps a compiler's callable. It may run steps, which the caller reverts.
Launcher = Callable[[StepCallable, CapturedGraph], StepCallable]


@storable("Backend")
class Backend(enum.StrEnum):
    """What runs a step."""

    EAGER = "eager"
    REPLAY = "graph replay"
    INDUCTOR = "Inductor"
    CUDA_GRAPH = "CUDA graph"
    FUSED_CUDA_GRAPH = "fused CUDA graph"

    @property
    def is_compiled(self) -> bool:
        """Whether a step runs without Python's dispatch of each operator."""
        return self not in (Backend.EAGER, Backend.REPLAY)


class Toolchain(NamedTuple):
    """A back end's compiler and launcher. The defaults replay the graph's operators directly."""

    compiler: Compiler = lambda graph: graph.replay
    launcher: Launcher = lambda step, graph: step


#: For each device type, its back ends in the order of promotion.
TOOLCHAINS = {
    "cpu": {
        Backend.REPLAY: Toolchain(),
        Backend.INDUCTOR: Toolchain(compiler=inductor.compile_library),
    },
    "cuda": {
        Backend.REPLAY: Toolchain(),
        Backend.CUDA_GRAPH: Toolchain(launcher=cuda_graph.capture_cuda_graph),
        Backend.FUSED_CUDA_GRAPH: Toolchain(inductor.compile_fused_kernels, cuda_graph.capture_cuda_graph),
    },
}


def get_next_backend(backend: Backend, device: torch.device) -> Backend | None:
    """Look up the promotion order of a device.

    Args:
        backend: The current back end.
        device: Where the step computes.

    Returns:
        The next back end, or None if `backend` is the fastest.
    """
    order = [Backend.EAGER, *TOOLCHAINS[device.type], None]
    return order[order.index(backend) + 1]


def build_backend(backend: Backend, graph: CapturedGraph) -> StepCallable:
    """Compile a graph for a back end. Building may modify the step's state.

    Args:
        backend: A back end in the `TOOLCHAINS` of the graph's device.
        graph: The step.

    Returns:
        A callable that performs one step.
    """
    compiler, launcher = TOOLCHAINS[graph.device.type][backend]
    return launcher(compiler(graph), graph)
