"""The sets of rows from which each training step takes a batch."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

#: Starts an epoch over the data. Each item holds tensors with the same number of rows.
Reader = Callable[[], Iterable[Sequence[Tensor]]]


@dataclass(frozen=True, kw_only=True)
class Source:
    """Rows to train on: in memory, streamed, or only counted, for a plate that the model indexes."""

    row_count: int
    batch_size: int = 1
    #: The data in memory, each of shape `(rows, ...)`.
    tensors: Sequence[Tensor] = ()
    #: The rows of `tensors` to train on, or None for all.
    indices: Tensor | None = None
    #: Reads a stream, in place of `tensors`.
    read: Reader | None = None
    #: Rows from across the stream, by which a checkpoint identifies it and its order is checked.
    sample: Sequence[Tensor] = ()
    #: Whether the objective can train on part of `tensors` at a time. Called only if they exceed the device.
    allows_window: Callable[[], bool] = lambda: True

    @classmethod
    def from_reader(cls, read: Reader, sample: Sequence[Tensor]) -> "Source":
        """Count the rows of a stream in one epoch, which also reports an invalid row before training.

        Args:
            read: Starts an epoch.
            sample: Rows from across the stream.

        Returns:
            The streamed source.
        """
        return cls(row_count=sum(len(batch[0]) for batch in read()), read=read, sample=sample)

    def filter_rows(self, predicate: Callable[[Tensor], Tensor]) -> "Source":
        """Select rows by their last tensor.

        Args:
            predicate: Maps rows of the last tensor, `(n, ...)`, to a Boolean mask, `(n,)`.

        Returns:
            A source of the rows that satisfy `predicate`.
        """
        if read := self.read:

            def filter_batch(batch: Sequence[Tensor]) -> list[Tensor]:
                return [tensor[predicate(batch[-1])] for tensor in batch]

            return self.from_reader(lambda: map(filter_batch, read()), filter_batch(self.sample))
        indices = self.get_indices()
        indices = indices[predicate(self.tensors[-1][indices])]
        return replace(self, row_count=len(indices), indices=indices)

    def get_indices(self) -> Tensor:
        """Return the rows of `tensors` to train on, of shape `(row_count,)`."""
        return torch.arange(self.row_count, device="cpu") if self.indices is None else self.indices

    def read_first_batch(self) -> list[Tensor]:
        """Return the first `batch_size` rows of each tensor."""
        if self.read is None:
            return [tensor[self.get_indices()[: self.batch_size]] for tensor in self.tensors]
        batches, row_count = [], 0
        for batch in self.read():
            batches.append([tensor.clone() for tensor in batch])  # the reader may reuse its buffer
            if (row_count := row_count + len(batch[0])) >= self.batch_size:
                break
        return [torch.cat(parts)[: self.batch_size] for parts in zip(*batches, strict=True)]

    def read_shuffled(self) -> Iterable[Sequence[Tensor]]:
        """Return one epoch over the rows in memory, in a new random order."""
        indices = self.get_indices()[torch.randperm(self.row_count, device="cpu")]
        return ([tensor[chunk] for tensor in self.tensors] for chunk in indices.split(4096))

    def select_batch(self, positions: Tensor) -> list[Tensor]:
        """Gather a batch from the rows in memory.

        Args:
            positions: Indices below `row_count`, of shape `(batch_size,)`.

        Returns:
            Those rows of each tensor.
        """
        indices = positions if self.indices is None else self.indices[positions]
        return [tensor[indices] for tensor in self.tensors]
