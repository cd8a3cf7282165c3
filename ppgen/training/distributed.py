"""The processes that `torchrun` started, which train one fit together."""

import atexit
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed


@dataclass(frozen=True)
class ProcessGroup:
    """This process's rank and the process count. All processes must call the collectives in one order."""

    rank: int = 0
    count: int = 1

    @classmethod
    def get_current(cls) -> "ProcessGroup":
        """Return the group of this `torchrun` job, initializing it if needed, or else a group of one."""
        if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
            return cls()
        if not distributed.is_initialized():
            distributed.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
            atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())
        return cls(distributed.get_rank(), distributed.get_world_size())

    def get_shard(self, batch_size: int) -> slice:
        """Partition a batch into equal shards, so that the mean of their gradients is the batch's.

        Args:
            batch_size: The number of rows across all processes.

        Returns:
            This process's rows.
        """
        size = max(1, batch_size // self.count)
        start = self.rank * size % batch_size
        return slice(start, start + size)

    def gather(self, value: Any) -> list[Any]:
        """Exchange a value among all processes.

        Args:
            value: This process's picklable value.

        Returns:
            The value of each process, by rank.
        """
        values = [value] * self.count
        if self.count > 1:
            _run_collective(distributed.all_gather_object, values, value)
        return values

    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Give every process the values of rank 0.

        Args:
            tensors: The tensors to overwrite in place.
        """
        for tensor in tensors if self.count > 1 else ():
            copy = tensor.detach().contiguous()
            _run_collective(distributed.broadcast, copy.view(-1).view(torch.uint8), 0)
            tensor.data.copy_(copy)

    def all_reduce(self, tensor: Tensor) -> None:
        """Sum a tensor over all processes.

        Args:
            tensor: This process's term, overwritten with the sum.
        """
        _run_collective(distributed.all_reduce, tensor)


def _run_collective(collective: Callable[..., Any], *args: Any) -> None:
    try:
        collective(*args)
    except RuntimeError as error:
        raise RuntimeError(
            "Another process of this job has exited. Restart the job: with checkpoint= it resumes."
        ) from error
