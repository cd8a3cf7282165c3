"""The structure of a stream's batches: which values hold rows, which are constants, and how they join."""

import copy
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch

from ppgen.data.tensors import is_array, is_pandas
from ppgen.data.tree import KeyPath, get_leaves, map_leaves

# Bounds the search for the constants among the values that have the length of a batch.
_MAX_TRIAL_COUNT = 64


def find_arrays(batch: Any) -> list[Any]:
    """Collect the arrays of a batch.

    Args:
        batch: An array, or nested containers.

    Returns:
        Its tensors, NumPy arrays and pandas objects that have at least one dimension.
    """
    return [leaf for leaf in get_leaves(batch) if is_array(leaf) and leaf.ndim]


def normalize_batch(batch: Any) -> Any:
    """Undo a `DataLoader`'s conversion of tuples to lists.

    Args:
        batch: One batch of a stream.

    Returns:
        A tuple if `batch` is a list of arrays, and `batch` otherwise.
    """
    return tuple(batch) if isinstance(batch, list) and find_arrays(batch) and not is_array(batch) else batch


def copy_batch(batch: Any) -> Any:
    """Copy a batch. A loader may refill its arrays, or hold a file descriptor for each.

    Args:
        batch: An array, or nested containers.

    Returns:
        The same structure, with copies of the arrays.
    """

    def copy_leaf(_: KeyPath, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.detach().clone()
        return copy.deepcopy(leaf) if is_array(leaf) else leaf

    return map_leaves(copy_leaf, batch, _is_column)


def is_empty_batch(batch: Any) -> bool:
    """Detect a batch without rows.

    Args:
        batch: An array, or nested containers.

    Returns:
        Whether any of its arrays has length 0.
    """
    return not all(map(len, find_arrays(batch)))


class BatchLayout:
    """Compares every batch of one pass with the first, to find the values that hold rows."""

    def __init__(self) -> None:
        self._first: Any = None
        self._first_leaves: dict[KeyPath, Any] = {}
        self._varying_paths: set[KeyPath] = set()
        #: The number of batches with each combination of lengths, which are listed by path.
        self._length_counts: Counter[tuple[tuple[KeyPath, int | None], ...]] = Counter()

    def add_batch(self, batch: Any, index: int) -> None:
        """Record a batch, and raise a `ValueError` if it cannot be joined to the first.

        Args:
            batch: An array, or a mapping or a tuple of arrays and constants.
            index: Its position in the stream, for messages.
        """
        if not find_arrays(batch):
            raise TypeError(f"Batch {index} must contain an array of rows; got a {type(batch).__name__}.")
        leaves = _get_leaves_by_path(batch)
        self._length_counts[tuple((path, _get_length(leaf)) for path, leaf in leaves.items())] += 1
        if is_empty_batch(batch):
            return
        if self._first is None:
            self._first = copy_batch(batch)
            self._first_leaves = _get_leaves_by_path(self._first)
        if unmatched := leaves.keys() ^ self._first_leaves.keys():
            raise ValueError(
                f"Only one of batches 0 and {index} has {_format_path(unmatched.pop())}. Yield the same "
                "values in every batch."
            )
        for path, leaf in leaves.items():
            first = self._first_leaves[path]
            if path in self._varying_paths or not _is_equal(leaf, first):
                self._varying_paths.add(path)
                _check_joinable(path, leaf, first, index)

    def find_row_paths(self, accepts: Callable[[Any], bool] | None) -> list[KeyPath]:
        """Select the values that hold rows: those that vary, and others that have a batch's length.

        Args:
            accepts: Tests data, to tell such a value that is a constant, like a vector of coefficients, from
                one that is not, like a column of ones. With None, all of them hold rows.

        Returns:
            Their paths.
        """
        all_lengths = [dict(lengths) for lengths in self._length_counts]
        paths = [path for path in self._first_leaves if path in self._varying_paths]
        paths = paths or [path for path, leaf in self._first_leaves.items() if find_arrays(leaf)]
        paths.sort(key=lambda path: -len(self._first_leaves[path]))
        for lengths in all_lengths if self._length_counts.total() > 1 else ():
            if other := next((path for path in paths if lengths.get(path) != lengths.get(paths[0])), None):
                raise ValueError(
                    f"A batch has {lengths.get(paths[0])} rows of {_format_path(paths[0])} but "
                    f"{lengths.get(other)} of {_format_path(other)}. Each value must have one entry per row, "
                    "or else be the same in all batches while the rows differ."
                )
        ambiguous = [
            path
            for path in self._first_leaves
            if path not in paths
            and all(lengths.get(path) == lengths.get(paths[0]) for lengths in all_lengths)
        ]
        subsets = (s for size in range(len(ambiguous)) for s in itertools.combinations(ambiguous, size))
        for subset in itertools.islice(subsets, _MAX_TRIAL_COUNT):
            if accepts and accepts(join_batches([self._first] * 2, [*paths, *subset])):
                return [*paths, *subset]
        return paths + ambiguous

    def count_rows(self, row_path: KeyPath) -> Counter[int]:
        """Count the batches of each size.

        Args:
            row_path: One of `find_row_paths`.

        Returns:
            A mapping from row count to batch count.
        """
        sizes: Counter[int] = Counter()
        for lengths, count in self._length_counts.items():
            sizes[dict(lengths).get(row_path) or 0] += count
        return sizes


def join_batches(batches: Sequence[Any], row_paths: Collection[KeyPath]) -> Any:
    """Concatenate the rows of batches.

    Args:
        batches: Batches that a `BatchLayout` has accepted.
        row_paths: The values to concatenate. Every other value is taken from the first batch.

    Returns:
        One batch.
    """
    leaves = list(map(_get_leaves_by_path, batches))

    def join_leaf(path: KeyPath, first: Any) -> Any:
        return _concatenate_parts([batch[path] for batch in leaves]) if path in row_paths else first

    return map_leaves(join_leaf, batches[0], _is_column)


def _concatenate_parts(parts: list[Any]) -> Any:
    first = parts[0]
    if isinstance(first, list | tuple):  # a DataLoader collates strings into sequences
        return list(itertools.chain(*parts))
    if isinstance(first, torch.Tensor):
        return torch.cat(list(map(torch.as_tensor, parts)))
    if isinstance(first, np.ndarray):
        return (np.ma if any(map(np.ma.isMaskedArray, parts)) else np).concatenate(parts)
    import pandas as pd

    return pd.concat([part if is_pandas(part, "DataFrame") else pd.Series(part) for part in parts])


def _is_column(node: Any) -> bool:
    return isinstance(node, list | tuple) and not find_arrays(node)


def _get_leaves_by_path(batch: Any) -> dict[KeyPath, Any]:
    leaves: dict[KeyPath, Any] = {}
    map_leaves(leaves.setdefault, batch, _is_column)
    return leaves


def _get_length(leaf: Any) -> int | None:
    return len(leaf) if isinstance(leaf, list | tuple) or find_arrays(leaf) else None


def _is_equal(leaf: Any, first: Any) -> bool:
    if type(leaf) is not type(first):
        return False
    if isinstance(leaf, torch.Tensor | np.ndarray | np.generic | float):
        a, b = leaf, first
        is_equal = np.shape(a) == np.shape(b) and (a == b) | ((a != a) & (b != b))
        return bool(is_equal if isinstance(is_equal, bool) else is_equal.all())
    return bool(leaf.equals(first) if hasattr(leaf, "equals") else leaf == first)


def _check_joinable(path: KeyPath, leaf: Any, first: Any, index: int) -> None:
    if _get_length(leaf) is None or _get_length(first) is None:
        raise ValueError(
            f"Batches 0 and {index} differ in {_format_path(path)}, which is not an array of rows. Repeat it "
            "for each row; or, if these are single examples, batch them with a DataLoader."
        )
    expected, actual = (
        sorted(part.columns, key=str) if is_pandas(part, "DataFrame") else getattr(part, "shape", ())[1:]
        for part in (first, leaf)
    )
    if actual != expected:
        raise ValueError(
            f"The rows of {_format_path(path)} must have the same shape or columns in every batch; got "
            f"{tuple(expected)} in batch 0 and {tuple(actual)} in batch {index}. Pad or select them to match."
        )


def _format_path(path: KeyPath) -> str:
    return "batch" + "".join(f"[{key!r}]" for key in path)
