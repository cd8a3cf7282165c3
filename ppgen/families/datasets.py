"""Operations on a family's encoded data: splitting, batching and choosing a precision."""

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from ppgen.data.batches import normalize_batch
from ppgen.data.streams import Stream, is_stream

#: Encoded rows, followed by their encoded labels or context if there are any.
Tensors = tuple[Tensor, ...]


@dataclass(frozen=True)
class _RowLimits:
    #: The fraction of rows that validation="auto" holds out,
    validation_fraction: float = 0.1
    #: up to this many, which estimate the loss well enough,
    max_validation_rows: int = 2000
    #: and none if it would be fewer than this, which are too noisy for early stopping.
    min_validation_rows: int = 5
    #: Enough rows to estimate the codec's statistics.
    max_statistics_rows: int = 10_000
    #: Bounds the rows retained for diagnostics, and the quadratic cost of nearest-neighbor distances.
    max_diagnostic_rows: int = 2000
    #: With fewer validation rows than this, diagnostics are less noisy on training rows.
    min_diagnostic_rows: int = 200
    #: Bounds the memory of the validation loss.
    validation_batch_size: int = 500


ROW_LIMITS = _RowLimits()


def count_validation_rows(row_count: int, validation: Any, is_streamed: bool) -> int:
    """Resolve the `validation=` argument to a number of rows to hold out.

    Args:
        row_count: The number of rows in the data.
        validation: "auto", a fraction, a separate dataset, or None.
        is_streamed: Whether the data is too large to split in memory.

    Returns:
        The count, which is 0 for a separate dataset.
    """
    if not isinstance(validation, numbers.Real | str) or not validation:
        return 0
    if validation == "auto":
        count = min(round(ROW_LIMITS.validation_fraction * row_count), ROW_LIMITS.max_validation_rows)
        return count if count >= ROW_LIMITS.min_validation_rows and not is_streamed else 0
    count = round(float(validation) * row_count) if isinstance(validation, numbers.Real) else 0
    if not 0 < count < row_count or is_streamed:
        raise ValueError(
            f"validation={validation!r} cannot be split from {'a stream of' if is_streamed else row_count} "
            'rows. Pass "auto", a fraction between 0 and 1, a validation dataset, or None.'
        )
    return count


def open_stream(data: Any, argument_count: int, max_bytes: float | None = None) -> Stream | None:
    """Read one pass over `data`, if it is in batches.

    Args:
        data: The first argument of `fit`, or the validation data.
        argument_count: The number of data arguments. Further values in a batch are ignored.
        max_bytes: As for `Stream.from_batches`.

    Returns:
        A stream whose sample is a tuple of the arguments, or None for in-memory data.
    """
    if not is_stream(data):
        return None
    select = partial(unpack_batch, argument_count=argument_count)
    stream = Stream.from_batches(data, select=select, max_bytes=max_bytes)
    if isinstance(data, IterableDataset) and getattr(stream.sample[0], "ndim", None) == 1:
        raise TypeError(
            "The IterableDataset yields vectors, which could be examples or batches. Wrap examples in a "
            "DataLoader, or yield batches of shape (rows, 1)."
        )
    return stream


def unpack_batch(batch: Any, argument_count: int) -> tuple[Any, ...]:
    """Convert a batch to the data arguments of `fit`.

    Args:
        batch: x, or a sequence that starts with x.
        argument_count: The number of arguments.

    Returns:
        That many values, padded with None.
    """
    parts = normalize_batch(batch)
    return (*(parts if isinstance(parts, tuple) else [parts]), *[None] * argument_count)[:argument_count]


def select_rows(tensors: Tensors, indices: Tensor | slice) -> Tensors:
    """Select the same rows of several tensors.

    Args:
        tensors: Each of shape (rows, ...).
        indices: The index into the first dimension.

    Returns:
        The selected rows of each tensor.
    """
    return tuple(tensor[indices] for tensor in tensors)


def sample_diagnostic_rows(tensors: Tensors) -> Tensors:
    """Draw up to `max_diagnostic_rows` rows without replacement.

    Args:
        tensors: Each of shape (rows, ...). There may be none.

    Returns:
        The same random rows of each tensor.
    """
    limit = ROW_LIMITS.max_diagnostic_rows
    return tensors and select_rows(tensors, torch.randperm(len(tensors[0])).cpu()[:limit])


def compute_batched_mean(tensors: Sequence[Tensor], compute_mean: Callable[..., Tensor]) -> float:
    """Average over all rows, one batch at a time.

    Args:
        tensors: Each of shape (rows, ...).
        compute_mean: Maps a batch of each tensor to the mean over that batch.

    Returns:
        The mean over all rows.
    """
    batches = zip(*(tensor.split(ROW_LIMITS.validation_batch_size) for tensor in tensors), strict=True)
    return sum(len(batch[0]) * float(compute_mean(*batch)) for batch in batches) / len(tensors[0])


def requires_float64(rows: Tensor) -> bool:
    """Detect a column whose variation float32 would lose beside its offset, as with timestamps.

    Args:
        rows: Encoded rows.

    Returns:
        Whether any column's mean absolute deviation is nonzero but below 1e-4 of its mean.
    """
    if rows.dtype not in (torch.float64, torch.int64):
        return False
    mean = rows.double().nanmean(0)
    deviation = (rows - mean).abs().nanmean(0)
    return bool(((deviation > 1e-14 * mean.abs()) & (deviation < 1e-4 * mean.abs())).any())
