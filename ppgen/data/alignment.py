"""Matching pandas objects by index and by column name, before they become positional tensors."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ppgen.data.tensors import Labels, is_pandas


def is_positional(index: Any) -> bool:
    """Test for the default index, which carries no information.

    Args:
        index: A pandas Index.

    Returns:
        Whether its values are 0, 1, 2 and so on.
    """
    return index.dtype.kind in "iu" and np.array_equal(index, np.arange(len(index)))


def reorder_axis(value: Any, name: str, axis: int, keys: Labels) -> Any:
    """Select the rows or the columns of a pandas object by name.

    Args:
        value: A Series or a DataFrame.
        name: The argument's name, for messages.
        axis: 0 for the index, which may have additional keys; 1 for the columns, which may not.
        keys: The expected keys, in order.

    Returns:
        The reordered object, or `value` if either side has only positions.

    Raises:
        ValueError: If a key is missing or repeated, or a column is unexpected.
    """
    import pandas as pd

    actual = value.axes[axis]
    if len(actual) == len(keys) and tuple(actual) == keys:
        return value
    expected = pd.Index(keys)
    missing = expected[~expected.isin(actual)].tolist()
    if missing and (is_positional(actual) or (axis == 1 and is_positional(expected))):
        return value
    unexpected = actual[~actual.isin(expected)].tolist() if axis == 1 else []
    problems = {"lack": missing, "add": unexpected, "repeat": actual[actual.duplicated()].tolist()}
    if any(problems.values()):
        listed = " and ".join(f"{verb} {items[:5]}" for verb, items in problems.items() if items)
        raise ValueError(
            f"The {('index labels', 'columns')[axis]} of '{name}' {listed}; expected each of "
            f"{list(keys[:10])}{', ...' * (len(keys) > 10)} once. Correct them, or pass .to_numpy() to "
            "match by position."
        )
    return value.take(actual.get_indexer(expected), axis=axis)


def align_arrays(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Give the same order to the pandas axes that have the same keys.

    Args:
        arrays: The array arguments by name. An earlier one sets the order, and columns precede indexes.

    Returns:
        The arrays, with some of the pandas objects reordered.

    Raises:
        ValueError: If two indexes of equal length overlap, but do not determine how to pair the rows.
    """
    aligned = dict(arrays)
    names = [name for name, value in arrays.items() if is_pandas(value, "Series", "DataFrame")]
    column_axes = [(name, 1) for name in names if arrays[name].ndim == 2 and _is_text(arrays[name].columns)]
    references: list[tuple[str, int, Any]] = []
    for name, axis in [*column_axes, *((name, 0) for name in names)]:
        keys = aligned[name].axes[axis]
        for other_name, other_axis, other in references:
            if len(keys) != len(other):
                continue
            if keys.equals(other):
                break
            is_shared = keys.to_flat_index().isin(other.to_flat_index())
            if is_shared.all() and keys.is_unique:
                if other_axis == 0:
                    _check_no_plain_array(arrays, other_name, name)
                aligned[name] = aligned[name].take(keys.get_indexer(other), axis=axis)
                break
            if axis == other_axis == 0 and is_shared.any():
                cause = "repeats labels" if is_shared.all() else f"adds {keys[~is_shared][:3].tolist()}"
                raise ValueError(
                    f"The index of '{name}' differs from that of '{other_name}' and {cause}, so their rows "
                    "cannot be paired. Select the same rows in both, as with DataFrame.dropna, or pass "
                    ".to_numpy() to pair them by position."
                )
        else:
            references.append((name, axis, keys))
    return aligned


def find_column_source(value: Any, arrays: Mapping[str, Any]) -> str | None:
    """Find the DataFrame that `value` describes column by column, such as by a prior scale for each.

    Args:
        value: One of `arrays`.
        arrays: The result of `align_arrays`.

    Returns:
        The name of a DataFrame whose column names are the index of `value`, or None.
    """
    for name, other in arrays.items() if is_pandas(value, "Series", "DataFrame") else ():
        if is_pandas(other, "DataFrame") and other.columns.equals(value.index) and _is_text(value.index):
            return name
    return None


def _is_text(index: Any) -> bool:
    return len(index) > 0 and isinstance(index[0], str)


def _check_no_plain_array(arrays: Mapping[str, Any], first: str, second: str) -> None:
    """Reject an array without an index, whose rows could follow either of two orders."""
    for name, value in arrays.items():
        is_plain = not is_pandas(value, "Series", "DataFrame") and getattr(value, "ndim", None) != 0
        if is_plain and len(value) == len(arrays[first]):
            raise ValueError(
                f"'{first}' and '{second}' have the same index in different orders, and '{name}' has no "
                "index. Align them with .reindex, or pass .to_numpy() to pair their rows by position."
            )
