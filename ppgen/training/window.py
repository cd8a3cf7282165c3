"""A fixed buffer over data that does not fit in memory or on the GPU."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from ppgen.data import streams
from ppgen.runtime import draw_seed, use_seed
from ppgen.training.source import Reader


class DataWindow:
    """Holds one segment at a time of consecutive epochs over the data.

    Args:
        read: Starts an epoch.
        epoch_row_count: The number of rows in an epoch.
        batch_size: The number of rows in a step.
        device: The device of the buffer.

    Attributes:
        row_count: The number of rows in a segment, a multiple of `batch_size`.
        tensors: The buffer, each of shape `(rows, ...)`. `load` overwrites it in place.
    """

    def __init__(self, read: Reader, epoch_row_count: int, batch_size: int, device: torch.device) -> None:
        self._read, self._epoch_row_count, self._seed = read, epoch_row_count, draw_seed()
        example = next(self._iterate_batches(0))
        max_row_count = min(epoch_row_count, streams.WINDOW_BYTES // sum(t[0].nbytes for t in example))
        self.batch_size, self.row_count = batch_size, batch_size * max(1, max_row_count // batch_size)
        self.tensors = tuple(t.new_zeros(self.row_count, *t.shape[1:], device=device) for t in example)
        self._pinned = [t.cpu().pin_memory() for t in self.tensors] if device.type == "cuda" else []
        self._index: int | None = None
        self._batches: Iterator[Sequence[Tensor]] = iter(())
        self._remainder: Sequence[Tensor] = ()
        self.load(0)
        self._first_batch = [tensor[:batch_size].clone() for tensor in self.tensors]

    def load(self, index: int) -> None:
        """Fill `tensors` with a segment.

        Args:
            index: The segment's index. Any but the next one restarts an epoch and skips rows.
        """
        if index == self._index:
            return
        with use_seed(self._seed + index):  # a loader's random draws must not shift the steps' noise
            if index - 1 != self._index:
                epoch, offset = divmod(index * self.row_count, self._epoch_row_count)
                self._batches, self._remainder = self._iterate_batches(epoch), ()
                for _ in self._read_rows(offset):
                    pass
            for rows, batch in self._read_rows(self.row_count):
                for target, tensor in zip(self._pinned or self.tensors, batch, strict=True):
                    target[rows] = tensor
        for target, pinned in zip(self.tensors, self._pinned, strict=False):
            target.copy_(pinned, non_blocking=True)
        self._index = index

    @contextmanager
    def use_first_batch(self) -> Iterator[Tensor]:
        """Swap the first batch of the run into `tensors`, and yield its indices, of shape `(batch_size,)`."""
        self._swap_first_batch()
        try:
            yield torch.arange(self.batch_size)
        finally:
            self._swap_first_batch()

    def _swap_first_batch(self) -> None:
        for index, tensor in enumerate(self.tensors):
            rows = tensor[: self.batch_size]
            self._first_batch[index], rows[:] = rows.clone(), self._first_batch[index]

    def _read_rows(self, count: int) -> Iterator[tuple[slice, list[Tensor]]]:
        """Yield the next `count` rows in chunks, each with its position among them."""
        start = 0
        while start < count:
            batch = self._remainder or next(self._batches)
            size = min(count - start, len(batch[0]))
            self._remainder = [tensor[size:] for tensor in batch] if size < len(batch[0]) else ()
            yield slice(start, start + size), [tensor[:size] for tensor in batch]
            start += size

    def _iterate_batches(self, first_epoch: int) -> Iterator[Sequence[Tensor]]:
        for epoch in itertools.count(first_epoch):
            with use_seed(self._seed + epoch):  # a DataLoader draws its permutation with its first batch
                batches = (batch for batch in self._read() if len(batch[0]))
                first_batches, row_count = list(itertools.islice(batches, 1)), 0
            for batch in itertools.chain(first_batches, batches):
                row_count += len(batch[0])
                yield batch
            if row_count != self._epoch_row_count:
                raise ValueError(
                    f"data yielded {row_count:,} rows in epoch {epoch + 1}; expected "
                    f"{self._epoch_row_count:,}. Have each call of __iter__ yield every row from the start."
                )
