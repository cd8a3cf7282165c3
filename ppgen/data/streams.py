"""Data supplied as a re-iterable of batches."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset

from ppgen.data.batches import (
    BatchLayout,
    copy_batch,
    find_arrays,
    is_empty_batch,
    join_batches,
    normalize_batch,
)
from ppgen.data.loaders import make_exhaustive
from ppgen.data.tensors import is_array, is_pandas, take_rows
from ppgen.data.tree import map_leaves

#: The maximum size of the part of a stream that is in memory at one time.
WINDOW_BYTES = 1 << 26


@dataclass(frozen=True)
class Stream:
    """A re-iterable of batches, and a summary of one pass over it.

    Attributes:
        source: The user's re-iterable, under `make_exhaustive`.
        row_count: The total number of rows.
        sample: Evenly spaced batches, and the first with each combination of dtypes, joined into one.
        fits_in_memory: Whether `sample` contains every batch.
        batch_size: The number of rows in the largest batch.
    """

    source: Iterable[Any]
    row_count: int
    sample: Any
    fits_in_memory: bool
    batch_size: int

    @classmethod
    def from_batches(
        cls,
        batches: Iterable[Any],
        *,
        select: Callable[[Any], Any] = normalize_batch,
        accepts: Callable[[Any], bool] | None = None,
        max_bytes: float | None = None,
    ) -> "Stream":
        """Count, validate and sample the rows in one pass.

        Args:
            batches: A re-iterable of arrays, or of mappings or tuples of arrays and constants.
            select: Maps a batch to the part of it that is validated and sampled.
            accepts: As for `BatchLayout.find_row_paths`.
            max_bytes: The approximate limit on the size of the sample. By default `WINDOW_BYTES`.

        Returns:
            The stream.
        """
        source, layout = make_exhaustive(batches), BatchLayout()
        sampled: dict[int, Any] = {}
        sizes: dict[int, int] = {}
        first_indices: dict[tuple[Any, ...], int] = {}
        byte_count, stride = 0, 1
        for index, whole_batch in enumerate(source):
            layout.add_batch(batch := select(whole_batch), index)
            if is_empty_batch(batch):
                continue
            if first_indices.setdefault(_get_dtypes(batch), index) == index or index % stride == 0:
                sampled[index], sizes[index] = copy_batch(batch), _count_bytes(whole_batch)
                byte_count += sizes[index]
            if byte_count > (max_bytes or WINDOW_BYTES) and len(sampled) > len(first_indices):
                stride *= 2
                sampled = {i: b for i, b in sampled.items() if i % stride == 0 or i in first_indices.values()}
                byte_count = sum(sizes[i] for i in sampled)
        if not sampled:
            raise ValueError("data has no batches. Pass at least one row.")
        row_paths = layout.find_row_paths(accepts)
        batch_counts = layout.count_rows(row_paths[0])
        row_count = sum(size * count for size, count in batch_counts.items())
        sample = join_batches(list(sampled.values()), row_paths)
        return cls(source, row_count, sample, stride == 1, max(batch_counts))

    def iterate_batches(self) -> Iterator[Any]:
        """Yield the non-empty batches of an epoch. Reading a batch may overwrite the previous one."""
        return (normalize_batch(batch) for batch in self.source if not is_empty_batch(batch))


def stream_memory_maps(data: Any, accepts: Callable[[Any], bool]) -> Stream | None:
    """Stream data that holds more than `WINDOW_BYTES` in memory maps.

    Args:
        data: Arrays, or a mapping or a tuple of them.
        accepts: As for `BatchLayout.find_row_paths`.

    Returns:
        A stream of shuffled chunks, or None if the data is small enough to use directly.
    """
    memory_maps = [array for array in find_arrays(data) if isinstance(array, np.memmap)]
    if _count_bytes(memory_maps) <= WINDOW_BYTES:
        return None
    return Stream.from_batches(_ShuffledChunks(data, max(map(len, memory_maps))), accepts=accepts)


def is_stream(data: Any) -> bool:
    """Distinguish batches from in-memory data.

    Args:
        data: The user's data.

    Returns:
        Whether `data` is a re-iterable of batches.

    Raises:
        TypeError: If `data` is an iterator or a map-style `Dataset`.
    """
    if isinstance(data, Iterator):
        raise TypeError(
            "data must be re-iterable; got an iterator, which is exhausted after one pass. Pass a "
            "DataLoader, a list of batches or an object with __iter__."
        )
    if isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        raise TypeError("data must yield batches; got a Dataset of single examples. Wrap it in a DataLoader.")
    if isinstance(data, list):
        return bool(data) and all(map(_is_batch, data))
    is_matrix = is_array(data) or hasattr(data, "__array__") or hasattr(data, "toarray")
    is_in_memory = is_matrix or isinstance(data, Mapping | Sequence | Set)
    return isinstance(data, Iterable) and not is_in_memory


def check_unambiguous_list(data: Any) -> None:
    """Raise a `TypeError` for a list of matrices of equal shape, which could be examples or batches.

    Args:
        data: The user's data.
    """
    shapes = {getattr(item, "shape", ()) for item in data} if isinstance(data, list | tuple) else set()
    if len(shapes) == 1 and len(shape := shapes.pop()) > 1:
        raise TypeError(
            f"data is a list of arrays of shape {tuple(shape)}, which could be examples or batches. Join "
            "examples with np.stack, or pass batches as [(x,) for x in batches]."
        )


@dataclass(frozen=True)
class _ShuffledChunks:
    """Random chunks of the arrays that have `row_count` rows, so that no memory map is read at once."""

    data: Any
    row_count: int
    #: Large enough to amortize the indexing overhead, and small relative to `WINDOW_BYTES`.
    chunk_size: int = 4096

    def __iter__(self) -> Iterator[Any]:
        for indices in torch.randperm(self.row_count, dtype=torch.int32, device="cpu").split(self.chunk_size):
            yield self._read_chunk(np.sort(indices.numpy()))

    def _read_chunk(self, indices: np.ndarray) -> Any:
        def read_leaf(_: object, leaf: Any) -> Any:
            is_per_row = is_array(leaf) and getattr(leaf, "ndim", 1) > 0 and len(leaf) == self.row_count
            return take_rows(leaf, indices) if is_per_row else leaf

        return map_leaves(read_leaf, self.data, lambda node: isinstance(node, list))


def _is_batch(item: Any) -> bool:
    """Return whether a list item is a batch: a container of arrays or a matrix, but not a bare vector."""
    arrays = find_arrays(item)
    return bool(arrays) and (arrays[0] is not item or item.ndim > 1)


def _get_dtypes(batch: Any) -> tuple[Any, ...]:
    arrays = find_arrays(batch)
    return tuple(str(a.dtypes.tolist() if is_pandas(a, "DataFrame") else a.dtype) for a in arrays)


def _count_bytes(batch: Any) -> int:
    return sum(getattr(array, "nbytes", None) or 8 * math.prod(array.shape) for array in find_arrays(batch))
