"""Checkpointing of any stage of a run: identity checks, periodic saves and deferred signals."""

import random
import signal
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from ppgen import storage
from ppgen.runtime import get_user_stacklevel
from ppgen.training.checkpoint_file import TRAINING_STAGE, read_sections, write_sections
from ppgen.training.distributed import ProcessGroup
from ppgen.training.identity import RunIdentity, find_difference
from ppgen.training.interrupts import allow_interrupt, use_signal_handler

SAVE_INTERVAL_SECONDS = 30.0


class Checkpointer:
    """Owns one stage's section of the `checkpoint=` file. Without that option it saves nothing.

    Create it when its stage starts. In a distributed job, all processes must make the same calls.

    Args:
        identity: The inputs of the stage, with the options that name the file.
        stage: The name of the section. The other sections are preserved.

    Attributes:
        stored_state: The state that an earlier call saved for this stage, or None.

    Raises:
        BadFile: If the file belongs to another run.
        ValueError: If the processes of a job have different identities.
    """

    def __init__(self, identity: RunIdentity, stage: str = TRAINING_STAGE) -> None:
        self._path, self._stage, self._processes = (
            identity.options.checkpoint,
            stage,
            ProcessGroup.get_current(),
        )
        self._identity = identity.describe() if self._path is not None or self._processes.count > 1 else {}
        # Read before the exchange, after which the first process may write.
        self._sections, self._is_format_1 = read_sections(self._path)
        for other in self._processes.gather(self._identity):
            if difference := find_difference(self._identity, other):
                raise ValueError(
                    f"The processes differ in {difference}. Make the same call with all the data in each: "
                    "ppgen partitions the rows."
                )
        identity.options.stages.append(stage)
        stage_pairs = zip(self._sections, dict.fromkeys(identity.options.stages), strict=False)
        if any(stored != started for stored, started in stage_pairs):
            raise self.make_mismatch_error("the guide or the method")
        for name, section in self._sections.items():
            expected = self._identity if name == stage else identity.describe_shared_options()
            if difference := find_difference(expected, section["identity"]):
                raise self.make_mismatch_error(difference)
        self.stored_state: Any = self._sections[stage]["state"] if stage in self._sections else None
        self._is_writer = not self._processes.rank
        if self._path is not None and self._is_writer:
            storage.remove_partial_files(self._path)
        self._pending_signal: int | None = None
        self._last_save_time = time.monotonic()

    def save(self, get_state: Callable[[], Any]) -> None:
        """Write this stage's section. Once the run has a file, a failed write warns and training continues.

        Args:
            get_state: Returns a state that `storage` can write. Not called without `checkpoint=`.

        Raises:
            OSError: If the first write of the run fails.
        """
        if self._path is not None:
            sections = self._sections | {self._stage: {"identity": self._identity, "state": get_state()}}
            try:
                if self._is_writer:
                    write_sections(self._path, sections, self._is_format_1)
            except OSError as error:
                if not self._sections:
                    raise
                warnings.warn(
                    f"The checkpoint '{self._path}' could not be updated ({error}), and holds an earlier "
                    "step. The fit is unaffected: save it to another path.",
                    RuntimeWarning,
                    stacklevel=get_user_stacklevel(),
                )
            self._sections = sections
            self._last_save_time = time.monotonic()

    def save_if_due(self, get_state: Callable[[], Any], force: bool = False) -> bool:
        """Save if the interval has elapsed, or if any process has received a signal.

        Args:
            get_state: As for `save`.
            force: Whether to save regardless, as at the end of the stage.

        Returns:
            Whether a signal requires the stage to stop.
        """
        is_due = time.monotonic() - self._last_save_time >= SAVE_INTERVAL_SECONDS
        # Only training is in lockstep: in other stages, rounding may change a process's step count.
        group = self._processes if self._stage == TRAINING_STAGE else ProcessGroup()
        (is_due, *_), signals = zip(*group.gather((is_due, self._pending_signal)), strict=True)
        if force or is_due or any(signals):
            self.save(get_state)
            self._pending_signal = next(filter(None, signals), self._pending_signal)
        return any(signals)

    @contextmanager
    def defer_signals(self) -> Iterator[None]:
        """Defer SIGINT and SIGTERM until `save_if_due`. SIGTERM is raised again on exit."""

        def record_signal(number: int, _: Any) -> None:
            if self._pending_signal == number == signal.SIGINT:
                raise KeyboardInterrupt  # a second Ctrl-C stops without saving
            self._pending_signal = number

        with ExitStack() as stack:
            stack.enter_context(allow_interrupt())
            for number in () if self._path is None else (signal.SIGINT, signal.SIGTERM):
                stack.enter_context(use_signal_handler(number, record_signal))
            yield
        if self._pending_signal == signal.SIGTERM:
            signal.raise_signal(signal.SIGTERM)

    def make_mismatch_error(self, difference: str) -> storage.BadFile:
        """Build the error for a file that belongs to another run.

        Args:
            difference: The input in which the runs differ, such as "the model".

        Returns:
            The error to raise.
        """
        return storage.BadFile(
            f"The checkpoint '{self._path}' is from another run: the two differ in {difference}. Repeat the "
            "call that wrote it, pass another checkpoint=, or delete the file to restart."
        )


def get_random_state(device: torch.device) -> list[Any]:
    """Read the generators of torch, Python and NumPy.

    Args:
        device: The training device. The generator of a CUDA device is included.

    Returns:
        Their states, in a form that `storage` can write.
    """
    name, keys, *rest = np.random.get_state()
    gpu_state = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    return [torch.get_rng_state(), gpu_state, random.getstate(), (name, np.asarray(keys).tolist(), *rest)]


def set_random_state(state: list[Any], device: torch.device) -> None:
    """Restore the generators of torch, Python and NumPy.

    Args:
        state: The result of `get_random_state`.
        device: The training device.
    """
    cpu_state, gpu_state, python_state, numpy_state = state
    torch.set_rng_state(cpu_state)
    if device.type == "cuda" and gpu_state is not None:
        torch.cuda.set_rng_state(gpu_state, device)
    random.setstate(python_state)
    np.random.set_state(numpy_state)
