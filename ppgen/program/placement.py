"""The placement policy of every call: which device it runs on, and how its tensors get there and back."""

import dataclasses
import functools
import gc
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from pyro.infer.autoguide import AutoGuide
from torch import Tensor

from ppgen.data.arguments import Arguments
from ppgen.data.tree import map_leaves
from ppgen.engine.object_graph import walk_object_graph
from ppgen.program.parameters import Parameters
from ppgen.runtime import draw_seed, initialize_cuda, use_seed, use_tensor_defaults

T = TypeVar("T")


@dataclass(frozen=True)
class PlacementConfig:
    """The sizes at which "auto" selects a GPU, in tensor elements over all particles, draws and chains."""

    #: One training step. A smaller compiled CPU step ends before a GPU has launched its kernels.
    min_step_element_count: float = 1e6
    #: One batch of draws of the automatic guide or HMC, whose steps read from the device.
    min_stage_element_count: float = 3e6
    #: One whole evaluation call, which must also amortize the initialization of CUDA.
    min_evaluation_element_count: float = 3e8
    #: A chunk on a GPU is this much larger than on a CPU, so that its kernels outlast their dispatch.
    gpu_chunk_factor: int = 16
    #: Data may take this fraction of a GPU's free memory. The rest is for the computation.
    max_data_fraction: float = 0.5
    #: A garbage collection takes about 0.1 s, so a call that leaves fewer bytes on the GPU skips it.
    min_collected_bytes: int = 1 << 20


PLACEMENT = PlacementConfig()

_MEMORY_REMEDY = 'Fit with a smaller batch_size= or with fewer particles or chains, or pass device="cpu".'


@dataclass
class Placement:
    """Selects the device for each call of one fit or family.

    Attributes:
        requested: The `device=` option.
        note: Why a call did not run on the selected device, if one did not.
        has_failed: Whether the program failed there, so that "auto" makes no further attempt.
    """

    requested: str | torch.device = "auto"
    note: str | None = None
    has_failed: bool = False

    def choose_device(self, is_large: bool, current: torch.device) -> torch.device:
        """Select the device to attempt for one call.

        Args:
            is_large: Whether the work reaches its threshold in `PLACEMENT`.
            current: The device that holds its tensors.

        Returns:
            The selected device, or `current` once a move has failed.
        """
        default = torch.get_default_device() if current.type == "cpu" else current
        return current if self.has_failed else select_device(self.requested, is_large, default)

    @contextmanager
    def use_device(
        self,
        parameters: Parameters,
        is_large: bool,
        dry_run: Callable[[torch.device], object],
        datasets: Sequence[Arguments] = (),
        is_batched: bool = False,
    ) -> Iterator[torch.device]:
        """Move parameters and data to the selected device in place, and move them back on exit.

        Args:
            parameters: The program's parameters. Their device is the one that "auto" falls back to.
            is_large: Whether the work reaches its threshold in `PLACEMENT`.
            dry_run: Runs the program once on the given device, if that is another one.
            datasets: The program's data.
            is_batched: Whether training uses batches, so that data too large for the GPU is no error.

        Yields:
            The device, which is also torch's default inside the context.

        Raises:
            RuntimeError: If the program does not run on an explicitly requested device.
            torch.OutOfMemoryError: With a message that names the remedies.
        """
        device = self.choose_device(is_large, parameters.device)
        with ExitStack() as stack:
            try:
                if device != parameters.device:
                    stack.enter_context(self._try_device(device, parameters, dry_run, datasets, is_batched))
                device = parameters.device
                stack.enter_context(use_tensor_defaults(torch.get_default_dtype(), device))
                yield device
            except torch.OutOfMemoryError as error:
                raise torch.OutOfMemoryError(f"Ran out of memory on {device}. {_MEMORY_REMEDY}") from error

    def _try_device(
        self,
        device: torch.device,
        parameters: Parameters,
        dry_run: Callable[[torch.device], object],
        datasets: Sequence[Arguments],
        is_batched: bool,
    ) -> ExitStack:
        """Return the stack that reverts the move, which is empty after a fallback."""
        allows_memory_fallback = self.requested == "auto" or is_batched
        if device.type == "cuda":
            initialize_cuda()
        with torch.random.fork_rng(devices=[]):  # a fallback draws the same noise as a run with no attempt
            seed = draw_seed()
        try:
            tensors = {tensor for arguments in datasets for tensor in arguments.tensors.values()}
            if allows_memory_fallback and not fits_on_device(device, tensors):
                raise torch.OutOfMemoryError
            with ExitStack() as stack:
                _move_program(stack, parameters, datasets, device)
                # A singular matrix or an invalid value depends on the draw, not on the device.
                with (
                    use_seed(seed),
                    use_tensor_defaults(torch.get_default_dtype(), device),
                    suppress(torch.linalg.LinAlgError, ValueError),
                ):
                    dry_run(device)
                return stack.pop_all()
        except torch.OutOfMemoryError:
            if not allows_memory_fallback:
                raise
            self.note = f"stayed on the CPU, as {device} has too little free memory"
        except (RuntimeError, TypeError) as error:  # `.numpy()` of a GPU tensor raises TypeError
            cause = str(error).partition("\n")[0]
            if self.requested != "auto":
                raise RuntimeError(
                    f"The program does not run on {device}: {cause} Pass its tensors through data=, or use "
                    'device="auto".'
                ) from error
            self.note = f"stayed on the CPU, as the program does not run on {device}: {cause}"
            self.has_failed = True
        return ExitStack()


def _move_program(
    stack: ExitStack, parameters: Parameters, datasets: Sequence[Arguments], device: torch.device
) -> None:
    """Move a program's tensors to `device` in place, until `stack` exits."""
    stack.callback(parameters.move_to, parameters.device)
    parameters.move_to(device)
    move = functools.cache(lambda tensor: tensor.to(device))  # datasets may share tensors
    for arguments in datasets:
        stack.callback(arguments.values.update, dict(arguments.values))
        arguments.values.update(arguments.map(lambda _, tensor: move(tensor)).values)
    # The store and the autoguides keep the constraints of their first run, whose bounds may be tensors.
    traces = [m.prototype_trace for m in parameters.modules if isinstance(m, AutoGuide) and m.prototype_trace]
    supports = [site["fn"].support for trace in traces for _, site in trace.iter_stochastic_nodes()]
    for _, bound in walk_object_graph([*supports, *parameters.store["constraints"].values()]):
        if isinstance(bound, Tensor) and bound.device != device:
            stack.callback(setattr, bound, "data", bound.data)
            bound.data = bound.data.to(device)


def select_device(requested: str | torch.device, is_large: bool, default: torch.device) -> torch.device:
    """Resolve the `device=` option.

    Args:
        requested: The option: "auto", or a CPU or CUDA device.
        is_large: Whether the work reaches its threshold in `PLACEMENT`.
        default: The device that "auto" keeps, unless it is the CPU and the work is large.

    Returns:
        The CPU, or a CUDA device with its index.

    Raises:
        ValueError: If the device is unsupported or absent.
    """
    if requested == "auto":
        uses_gpu = default.type == "cpu" and is_large and torch.cuda.is_available()
        device = torch.device("cuda") if uses_gpu else default
    else:
        is_supported = str(requested).partition(":")[0] in ("cpu", "cuda") or isinstance(requested, int)
        device = torch.device(requested if is_supported else "meta")
    if device.type == "cuda" and (device.index or 0) < torch.cuda.device_count():
        return torch.device("cuda", _get_local_gpu_index() if device.index is None else device.index)
    if device.type != "cpu":
        raise ValueError(
            f"device={requested!r} is not available: ppgen runs on CPUs and CUDA GPUs, and torch finds "
            f'{torch.cuda.device_count()} CUDA GPUs. Use device="auto" or "cpu".'
        )
    return torch.device("cpu")


def _get_local_gpu_index() -> int:
    """Return this process's default GPU. All processes of a machine raise if any of them lacks one."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        return torch.cuda.current_device()
    process_count, gpu_count = int(os.environ["LOCAL_WORLD_SIZE"]), torch.cuda.device_count()
    if process_count > gpu_count:
        raise ValueError(
            f"Each process uses the GPU of its LOCAL_RANK, but this machine has {process_count} processes "
            f'and {gpu_count} CUDA GPUs. Run torchrun --nproc-per-node={gpu_count}, or pass device="cpu".'
        )
    return int(os.environ["LOCAL_RANK"])


def fits_on_device(device: torch.device, tensors: Iterable[Tensor]) -> bool:
    """Check that data leaves enough memory for the computation.

    Args:
        device: The target device.
        tensors: The data to move there.

    Returns:
        Whether it takes at most `PLACEMENT.max_data_fraction` of the free memory.
    """
    byte_count = sum(tensor.nbytes for tensor in tensors if tensor.device != device)
    if device.type != "cuda" or not byte_count:
        return True
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return byte_count <= (torch.cuda.mem_get_info(device)[0] + cached_bytes) * PLACEMENT.max_data_fraction


def get_chunk_factor(device: torch.device) -> int:
    """Scale chunk sizes to a device.

    Args:
        device: Where the chunks are evaluated.

    Returns:
        The size of a chunk there, as a multiple of its size on a CPU.
    """
    return 1 if device.type == "cpu" else PLACEMENT.gpu_chunk_factor


def map_spans(function: Callable[[slice], T], count: int, size: int) -> Iterator[tuple[slice, T]]:
    """Apply a function to consecutive spans, and halve their size whenever a GPU runs out of memory.

    Args:
        function: Computes the result for a span of `range(count)`.
        count: The number of items.
        size: The largest number of items in a span.

    Yields:
        Each span and its result.
    """
    start = 0
    while start < count:
        span = slice(start, min(start + size, count))
        try:
            result = function(span)
        except torch.OutOfMemoryError:
            if not (size := (span.stop - start) // 2):
                raise
        else:
            yield span, result
            start = span.stop


def move_tensors(tree: T, device: torch.device) -> T:
    """Move every tensor in a nested structure.

    Args:
        tree: Nested dataclasses and containers.
        device: The destination.

    Returns:
        A copy of the structure. Tensors that are already on `device` are shared.
    """

    def move_leaf(_: object, value: Any) -> Any:
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            return dataclasses.replace(value, **move_tensors(fields, device))
        return value.to(device) if isinstance(value, Tensor) else value

    return map_leaves(move_leaf, tree)


@contextmanager
def release_gpu_memory() -> Iterator[None]:
    """On exit, free the GPU tensors that only reference cycles hold, such as those of graphs and traces."""

    def count_allocated_bytes() -> int:
        gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        return sum(map(torch.cuda.memory_allocated, gpus))

    initial_bytes = count_allocated_bytes()
    yield
    if count_allocated_bytes() - initial_bytes >= PLACEMENT.min_collected_bytes:
        gc.collect()
        torch.cuda.empty_cache()
