"""Detecting a stream that is sorted, so that the rows of one window would bias the fit."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ppgen.data import streams


@dataclass(frozen=True)
class _OrderLimits:
    #: A smaller shift of a column's mean, in standard deviations, is tolerated as drift.
    max_shift: float = 0.1
    #: Shuffled rows stay within this many standard errors, even in millions of columns.
    max_standard_errors: float = 7.0
    #: Enough rows to detect `max_shift`,
    max_row_count: int = 20_000
    #: unless they are so wide that this limit on the cells applies.
    max_cell_count: int = 1 << 21


_LIMITS = _OrderLimits()


def check_stream_order(window: Sequence[Tensor], sample: Sequence[Tensor]) -> None:
    """Raise a `ValueError` if a column's mean or spread in the first window is not that of the stream.

    Args:
        window: The first rows of an epoch, each tensor of shape (rows, ...).
        sample: The same tensors for rows from across the stream. If there are none, nothing is checked.
    """
    for tensors in zip(window, sample, strict=False):
        if not all(tensor.numel() and not tensor.is_complex() for tensor in tensors):
            continue
        first, overall = map(_draw_rows, tensors)
        mean = overall.nanmean(0)
        deviations = (first - mean).abs(), (overall - mean).abs()
        if shift := _measure_shift(first, overall) or _measure_shift(*deviations):
            raise ValueError(
                f"data is not in random order: in its first {len(window[0]):,} rows, a column differs from "
                f"the whole stream by {shift:.2g} standard deviations. Only {streams.WINDOW_BYTES >> 20} MB "
                "are shuffled at a time, so the fit would be biased. Shuffle the rows, as with "
                "DataLoader(shuffle=True), or pass arrays or memory maps and batch_size=."
            )


def _draw_rows(tensor: Tensor) -> Tensor:
    """Return a fixed random subset of the rows as a float64 matrix on the CPU."""
    count = min(_LIMITS.max_row_count, max(1, _LIMITS.max_cell_count // tensor[0].numel()))
    indices = torch.randperm(len(tensor), generator=torch.Generator().manual_seed(0), device="cpu")[:count]
    return tensor[indices].reshape(len(indices), -1).cpu().double()


def _measure_shift(first: Tensor, second: Tensor) -> float:
    """Return the largest standardized difference of column means that exceeds the limits, or else 0."""
    pooled = torch.cat([first, second])
    mean = pooled.nanmean(0)
    scale = (pooled - mean).square().nanmean(0).sqrt()
    scale = scale.maximum(torch.finfo(torch.float32).eps * mean.abs())  # a constant has rounding errors
    shifts = (first.nanmean(0) - second.nanmean(0)).abs() / scale
    standard_error = (1 / first.isfinite().sum(0) + 1 / second.isfinite().sum(0)).sqrt()
    limits = (_LIMITS.max_standard_errors * standard_error).clamp(min=_LIMITS.max_shift)
    return float(shifts.where(shifts > limits, 0).max())
