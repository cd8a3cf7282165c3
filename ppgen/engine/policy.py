"""When a step moves to a faster back end.

Decisions depend on the graph and on step counts, never on the clock or the cache, so a seeded run
repeats bit for bit.
"""

import math
from dataclasses import dataclass
from typing import Literal

from ppgen.engine.backends import Backend
from ppgen.engine.capture import CapturedGraph

#: True compiles at once, "auto" when the run amortizes it, "replay" stops at the graph, False stays eager.
CompileMode = bool | Literal["auto", "replay"]


#: Recording and checking a graph takes as long as this many eager steps save.
_CAPTURE_BREAK_EVEN_STEPS = 50
#: Replayed steps before a build, in which a branch that often flips is detected.
REPLAY_WARMUP_STEPS = 20


@dataclass(frozen=True)
class _BuildCosts:
    """What building a back end costs, and what it saves in each step over the previous one, in seconds."""

    build: float
    build_per_node: float
    saving_per_node: float
    saving_per_element: float

    def estimate_break_even_steps(self, graph: CapturedGraph) -> int:
        node_count = len(graph.module.graph.nodes)
        saving = self.saving_per_node * node_count + self.saving_per_element * graph.element_count
        return round((self.build + self.build_per_node * node_count) / saving)


_BUILD_COSTS = {
    Backend.INDUCTOR: _BuildCosts(6.0, 6e-3, 1.5e-6, 5e-10),  # a typical CPU core
    Backend.CUDA_GRAPH: _BuildCosts(0.0, 0.0, 5e-6, 0.0),  # a capture costs a few replays
    Backend.FUSED_CUDA_GRAPH: _BuildCosts(12.0, 15e-3, 1e-6, 4e-12),  # an H100
}


@dataclass(frozen=True)
class CompilePolicy:
    """The promotion schedule of one step.

    Attributes:
        mode: The user's `compile=`.
        expected_steps: How many steps the caller expects to run, or None if unknown.
    """

    mode: CompileMode = "auto"
    expected_steps: int | None = None

    def get_capture_delay(self) -> int:
        """Return the number of eager steps before recording. The first creates parameters and caches."""
        is_short = self.mode == "auto" and (self.expected_steps or math.inf) < _CAPTURE_BREAK_EVEN_STEPS
        return _CAPTURE_BREAK_EVEN_STEPS if is_short else 1

    def get_build_delay(self, backend: Backend, graph: CapturedGraph) -> int:
        """Schedule the build of a back end.

        Args:
            backend: The back end to build.
            graph: The step, whose size determines the break-even point.

        Returns:
            The number of steps to run before the build.
        """
        if self.mode is True:
            return 0
        break_even = _BUILD_COSTS[backend].estimate_break_even_steps(graph)
        return REPLAY_WARMUP_STEPS if (self.expected_steps or 0) >= break_even else break_even
