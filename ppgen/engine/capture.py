"""Turning a recording into a graph that takes every tensor as an input and updates its state in place."""

import functools
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from ppgen.compat import LazyGraphModule, get_storage_id
from ppgen.engine.errors import NotCapturable
from ppgen.engine.passes.aliases import merge_aliases
from ppgen.engine.passes.analysis import count_elements, find_pinned_storages, has_side_effect
from ppgen.engine.passes.broadcasts import narrow_broadcasts
from ppgen.engine.passes.constants import find_constants, fold_constants
from ppgen.engine.passes.guards import count_guard_failures, revert_on_failure
from ppgen.engine.passes.index_bounds import clamp_indices
from ppgen.engine.passes.memory import can_plan_memory
from ppgen.engine.passes.onednn import use_onednn
from ppgen.engine.passes.redundancy import merge_duplicates, remove_identities
from ppgen.engine.recorder import Branch, Recorder, add_call
from ppgen.engine.replay import StaticReplay
from ppgen.engine.rewrites import RewriteMode
from ppgen.runtime import get_calling_line

#: Below this many elements a step, waking a second thread costs more than it saves.
MIN_PARALLEL_ELEMENTS = 1_000_000
#: Above this many, preallocating a step's intermediates would hold much memory and save little time.
_MAX_PREALLOCATED_ELEMENTS = 8_000_000

#: Performs one step, in place.
StepCallable = Callable[[], object]


@dataclass(frozen=True)
class CapturedGraph:
    """A step as an FX graph.

    Attributes:
        module: The graph. It returns nothing.
        inputs: Its arguments.
        state: The inputs that it overwrites.
        steps_since_guard_failure: A scalar that counts the steps from the first failed guard, inclusive.
        branches: The branches on variable values that the recorded step took.
        element_count: The number of elements that a step computes.
        variable_devices: The devices of the values that change between steps.
        coarsest_eps: The largest machine epsilon among the dtypes of those values.
        replay: Performs one step, operator by operator.
    """

    module: fx.GraphModule
    inputs: list[Tensor]
    state: list[Tensor]
    steps_since_guard_failure: Tensor
    branches: list[Branch]
    element_count: int
    variable_devices: set[torch.device]
    coarsest_eps: float
    replay: StepCallable

    @property
    def device(self) -> torch.device:
        """Where the step computes."""
        return self.steps_since_guard_failure.device

    @property
    def thread_count(self) -> int:
        """The number of CPU threads for a step."""
        return torch.get_num_threads() if self.element_count >= MIN_PARALLEL_ELEMENTS else 1

    def repeat(self, step: StepCallable, count: int) -> None:
        """Run steps in inference mode, with this graph's thread count.

        Args:
            step: A back end's implementation of this graph.
            count: The number of calls.
        """
        with torch.inference_mode(), _use_thread_count(self.thread_count):
            for _ in range(count):
                step()


def record(function: Callable[[], object]) -> Recorder:
    """Call a function, and record its operators.

    Args:
        function: One step. If it raises, the tensors that it overwrote are restored.

    Returns:
        The recording.
    """
    recorder = Recorder(functools.partial(get_calling_line, sys._getframe()))
    try:
        # The modes are thread-local, and a GPU's backward pass would run on another thread.
        with torch.autograd.set_multithreading_enabled(False), RewriteMode(recorder), recorder:
            function()
    except BaseException:
        recorder.undo()
        raise
    return recorder


def capture_graph(
    recording: Recorder, inputs: Collection[Tensor], device: torch.device, is_atomic: bool = False
) -> CapturedGraph:
    """Run the passes over a recording.

    Args:
        recording: One step. Its graph is consumed.
        inputs: Tensors that change between steps, besides those that the step overwrites.
        device: Where the step computes.
        is_atomic: Whether the graph is to leave its state unchanged when a guard fails.

    Returns:
        The simplified graph, with its inputs and guards.

    Raises:
        NotCapturable: If a value that changes between steps left torch or determined a shape.
    """
    graph = recording.graph
    constants = find_constants(graph, recording.written_storages | set(map(get_storage_id, inputs)))
    for read in recording.host_reads:
        if not constants.issuperset(read.nodes):
            raise NotCapturable(read.reason)
    guards = {node: branch for node, branch in recording.guards.items() if node not in constants}
    variables = {node for node in graph.nodes if "tensor" in node.meta} - constants

    conditions = list(guards)
    if is_atomic or device.type != "cpu" or count_elements(graph) >= MIN_PARALLEL_ELEMENTS:
        conditions += clamp_indices(graph, constants)
    counter = torch.zeros((), dtype=torch.long, device=device)
    is_valid = count_guard_failures(graph, recording.get_node(counter), conditions)
    state_storages = recording.written_storages | {get_storage_id(counter)}
    merge_aliases(graph, state_storages)
    if is_atomic and conditions:
        revert_on_failure(graph, is_valid, recording.written_storages)
    graph.output(())
    fold_constants(graph, constants)
    pinned_storages = find_pinned_storages(graph, state_storages)
    for simplify in (remove_identities, narrow_broadcasts, merge_duplicates):
        simplify(graph, pinned_storages)
    use_onednn(graph)
    graph.eliminate_dead_code(has_side_effect)

    element_count = count_elements(graph)
    values = [node.meta["tensor"] for node in graph.nodes if node in variables]
    variable_devices = {value.device for value in values}
    eps = max((torch.finfo(value.dtype).eps for value in values if value.is_floating_point()), default=0.0)
    module, tensors = _extract_module(graph)
    replay: StepCallable = functools.partial(module, *tensors)
    if element_count <= _MAX_PREALLOCATED_ELEMENTS and can_plan_memory(graph):
        replay = StaticReplay(graph, state_storages)
    for node in graph.nodes:
        node.meta.clear()  # releases the recording's intermediate tensors
    state = [tensor for tensor in tensors if get_storage_id(tensor) in state_storages]
    return CapturedGraph(
        module, tensors, state, counter, [*guards.values()], element_count, variable_devices, eps, replay
    )


def _extract_module(graph: fx.Graph) -> tuple[fx.GraphModule, list[Tensor]]:
    """Copy `graph` with its placeholders first, and return it with their tensors."""
    ordered = fx.Graph()
    placeholders = graph.find_nodes(op="placeholder")
    copies = {node: ordered.placeholder(f"input_{index}") for index, node in enumerate(placeholders)}
    for node in graph.nodes:
        if node.op == "call_function":
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = add_call(ordered, node.target, args, kwargs)
    ordered.output(())
    tensors = [node.meta["tensor"] for node in placeholders]
    return LazyGraphModule({}, ordered), tensors  # only a compiler needs its Python code


@contextmanager
def _use_thread_count(thread_count: int) -> Iterator[None]:
    previous = torch.get_num_threads()
    if thread_count == previous:  # setting it clears oneDNN's caches
        yield
        return
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)
