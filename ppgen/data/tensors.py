"""Conversion of one array, list or pandas object to a tensor."""

import re
import sys
import unicodedata
import warnings
from collections.abc import Iterable, Sequence
from itertools import filterfalse, islice
from typing import Any

import numpy as np
import torch

#: The label of each integer code of a categorical column.
Labels = tuple[Any, ...]

#: The results of `pandas.api.types.infer_dtype` that denote numbers.
_NUMERIC_KINDS = ("integer", "floating", "mixed-integer-float", "boolean", "decimal", "empty")
_NUMERIC_TEXT = re.compile(r"[\s$]*[-+]?\$?(\d[\d,]*\.?[\d,]*|\.\d+)(e[-+]?\d+)?[\s%$]*", re.I)
_SEQUENCES, _CONTAINERS = (list, tuple), (list, tuple, dict)


def is_pandas(value: object, *class_names: str) -> bool:
    """Test for a pandas object without importing pandas.

    Args:
        value: Any object.
        class_names: Names of pandas classes, such as "Series".

    Returns:
        Whether `value` is an instance of one of those classes.
    """
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, tuple(getattr(pandas, name) for name in class_names))


def is_array(value: object) -> bool:
    """Test whether `to_tensor` accepts a value.

    Args:
        value: Any object.

    Returns:
        Whether `value` is a tensor, a NumPy array, a pandas container or a rectangular list of scalars.
    """
    if isinstance(value, list):
        return all(isinstance(item, int | float | str | np.generic | None) for item in value[:1]) or (
            all(isinstance(row, list) and len(row) == len(value[0]) and is_array(row) for row in value)
        )
    if isinstance(value, torch.Tensor | np.ndarray) or is_pandas(value, "Series", "DataFrame", "Index"):
        return True
    return "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].api.extensions.ExtensionArray)


def find_tensors(tree: Any) -> list[torch.Tensor]:
    """Select the tensors among the arguments or the results of a function.

    Args:
        tree: Nested dicts, lists and tuples.

    Returns:
        The leaves that are tensors, depth first.
    """
    tensors = []
    for item in (
        tree.values() if isinstance(tree, dict) else tree if isinstance(tree, _SEQUENCES) else (tree,)
    ):
        if isinstance(item, torch.Tensor):
            tensors.append(item)
        elif isinstance(item, _CONTAINERS) and item:
            tensors += find_tensors(item)
    return tensors


def format_rows(indices: Sequence[Any] | torch.Tensor | np.ndarray, max_count: int = 5) -> str:
    """Format row indices for an error message.

    Args:
        indices: The row indices, of shape (count,).
        max_count: The maximum number of indices to list.

    Returns:
        Text such as "row 3" or "rows 3, 7 and 12 more".
    """
    listed = ", ".join(str(int(index)) for index in indices[:max_count])
    remainder = f" and {len(indices) - max_count} more" if len(indices) > max_count else ""
    return f"row{'s' if len(indices) > 1 else ''} {listed}{remainder}"


def take_rows(data: Any, indices: torch.Tensor | np.ndarray) -> Any:
    """Select rows by position.

    Args:
        data: A tensor, an array, a list or a pandas object, with the rows along its first dimension.
        indices: Row positions on the CPU, of shape (count,).

    Returns:
        The `count` rows, in the type of `data`.
    """
    if isinstance(data, list):
        return [data[index] for index in indices.tolist()]
    return (data.iloc if is_pandas(data, "DataFrame", "Series") else data)[np.asarray(indices)]


def to_tensor(
    value: Any,
    name: str,
    dtype: torch.dtype,
    labels: Labels | None = None,
    allow_missing_labels: bool = False,
    copy: bool = False,
) -> tuple[torch.Tensor, Labels | None]:
    """Convert an array to a tensor.

    Floats become `dtype`, integers remain integers, missing numbers become NaN and labels become codes.

    Args:
        value: An object for which `is_array` holds.
        name: The argument's name, for error messages.
        dtype: The floating-point dtype.
        labels: The labels from a previous call, so that new data gets the same codes.
        allow_missing_labels: Whether a missing label becomes NaN, with codes in `dtype`, instead of an error.
        copy: Whether the tensor must have its own memory. If False, it shares that of `value` where possible.

    Returns:
        A tensor of the shape of `value`, and its labels, or None if `value` is numeric.

    Raises:
        ValueError: If the values are neither numbers nor labels, overflow `dtype`, or are not in `labels`.
    """
    if isinstance(value, torch.Tensor):
        return _cast_tensor(value, name, dtype, copy), None
    if is_pandas(value, "DataFrame"):
        return _convert_frame(value, name, dtype), None
    if isinstance(value, np.ma.MaskedArray):
        value = np.ma.filled(value.astype(float), np.nan)
    value = to_numpy_backed(value)
    is_categorical = getattr(getattr(value, "dtype", None), "name", None) == "category"
    if labels is None and not is_categorical and (array := np.asarray(value)).dtype.kind in "biuf":
        return _cast_tensor(as_shared_tensor(array), name, dtype, copy), None
    return _convert_objects(value, name, dtype, labels, allow_missing_labels)


def to_numpy_backed(value: Any) -> Any:
    """Convert a sparse or an Arrow column to the equivalent dense or categorical one.

    Args:
        value: Any array.

    Returns:
        A Series, or `value` itself if it is neither sparse nor a non-numeric Arrow column.
    """
    dtype = getattr(value, "dtype", None)
    if is_pandas(dtype, "SparseDtype"):
        return sys.modules["pandas"].Series(np.asarray(value))
    if not is_pandas(dtype, "ArrowDtype") or value.dtype.kind in "iuf":
        return value
    import pandas as pd
    import pyarrow

    return pyarrow.array(pd.Series(value).array).to_pandas()


def as_shared_tensor(array: np.ndarray) -> torch.Tensor:
    """Wrap an array in a tensor, copying it only if torch does not support its byte order or strides.

    Args:
        array: A numeric array, which may be read-only.

    Returns:
        A tensor of the same shape and dtype.
    """
    if not array.dtype.isnative or any(stride < 0 or stride % array.itemsize for stride in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    with warnings.catch_warnings():
        # pandas returns read-only arrays, and ppgen copies the data that a program receives.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


def check_separator(frame: Any) -> None:
    """Raise a `ValueError` if a DataFrame was read from a file with another separator than the file's.

    Args:
        frame: Any DataFrame. With decimal commas, such a file yields one numeric column and an index.
    """
    if frame.shape[1] == 1 and (match := re.search(r"[;\t]", str(frame.columns[0]))):
        raise ValueError(
            f"The only column is named {frame.columns[0]!r}, so its file has another separator. Read it with "
            f"pandas.read_csv(path, sep={match[0]!r}), adding decimal=',' if needed, or rename the column."
        )


def check_similar_labels(labels: Iterable[Any], name: str) -> None:
    """Raise a `ValueError` if two labels differ only in case, Unicode form, or outer spaces or periods.

    Args:
        labels: The distinct labels of a column.
        name: The column's name.
    """
    by_normal_form: dict[str, str] = {}
    for label in labels:
        if (
            isinstance(label, str)
            and (first := by_normal_form.setdefault(normalize_text(label), label)) != label
        ):
            raise ValueError(
                f"'{name}' holds the labels {first!a} and {label!a}. Make them equal if they are one "
                "category, or convert the column with .astype('category') if they are distinct."
            )


def normalize_text(text: str) -> str:
    """Remove the differences between two spellings of one name.

    Args:
        text: A label or a column name.

    Returns:
        The text in one case and Unicode form, without outer spaces, periods or byte order marks.
    """
    return unicodedata.normalize("NFKC", text).casefold().strip(" .\t\ufeff\u200b")


def _cast_tensor(tensor: torch.Tensor, name: str, dtype: torch.dtype, copy: bool = False) -> torch.Tensor:
    """Cast floats to `dtype` and integers to int64. Images in uint8 keep their dtype."""
    if tensor.is_floating_point():
        cast = tensor.to(dtype, copy=copy)
        may_overflow = cast.itemsize < tensor.itemsize and cast.numel() and not cast.sum().isfinite()
        if may_overflow and (cast.isinf() & tensor.isfinite()).any():
            raise ValueError(f"'{name}' holds numbers too large for {dtype}. Rescale it.")
        return cast
    is_image = tensor.dtype == torch.uint8 and tensor.dim() > 1
    if is_image or tensor.dtype == torch.bool or tensor.is_complex():
        return tensor.clone() if copy else tensor
    return tensor.to(torch.long, copy=copy)  # narrower integers cannot index, and uint8 would act as a mask


def _convert_frame(frame: Any, name: str, dtype: torch.dtype) -> torch.Tensor:
    check_separator(frame)
    matrix = torch.empty(frame.shape, dtype=dtype, device="cpu")
    for index, (column, values) in enumerate(frame.items()):
        tensor, labels = to_tensor(values, f"{name}[{column}]", dtype)
        if labels is not None:
            raise ValueError(
                f"Column '{column}' of '{name}' holds labels, but a matrix argument must be numeric. "
                "Encode it with pandas.get_dummies, or pass it as a separate argument."
            )
        matrix[:, index] = tensor
    return matrix


def _convert_objects(
    value: Any, name: str, dtype: torch.dtype, labels: Labels | None, allow_missing: bool
) -> tuple[torch.Tensor, Labels | None]:
    """Convert values without a numeric NumPy dtype: labels, nullable columns and Python objects."""
    import pandas as pd

    shape = np.shape(value)
    column = pd.Series(value if len(shape) == 1 else np.ravel(value))
    kind = pd.api.types.infer_dtype(column, skipna=True)
    if labels is None and kind in _NUMERIC_KINDS:
        is_integral = kind in ("integer", "boolean") and not column.hasnans
        numbers = np.array(column.tolist()) if is_integral else column.to_numpy(dtype=float, na_value=np.nan)
        return _cast_tensor(as_shared_tensor(numbers), name, dtype).reshape(shape), None
    if labels is None:
        if kind not in ("string", "categorical"):
            raise ValueError(f"'{name}' holds {kind} values. Convert it to numbers or to string labels.")
        if kind == "string":
            strings = [label for label in column.unique().tolist() if isinstance(label, str)]
            _reject_numeric_strings(strings, name)
            check_similar_labels(strings, name)
        labels = tuple(sorted(strings) if kind == "string" else column.cat.categories)
    if column.hasnans and not allow_missing:
        raise ValueError(
            f"'{name}' has no label in {format_rows(np.flatnonzero(column.isna()))}. "
            "Drop those rows, or fill them with a separate label."
        )
    codes = pd.Index(labels).get_indexer(column)
    if (is_unknown := (codes < 0) & column.notna().to_numpy()).any():
        raise ValueError(
            f"'{name}' holds the label {column[is_unknown].tolist()[0]!r}, which is not in the training "
            "data. Drop those rows, or refit with that label among the categories."
        )
    tensor = torch.from_numpy(codes).long().reshape(shape)
    return tensor.to(dtype).where(tensor >= 0, torch.nan) if column.hasnans else tensor, labels


def _reject_numeric_strings(strings: list[str], name: str) -> None:
    """Raise a `ValueError` if the majority of the distinct strings of a column are numbers."""
    numbers, others = (
        list(filter(_NUMERIC_TEXT.fullmatch, strings)),
        filterfalse(_NUMERIC_TEXT.fullmatch, strings),
    )
    if len(numbers) > len(strings) / 2:
        cause = "".join(f", beside {other!r}" for other in islice(others, 1))
        raise ValueError(
            f"'{name}' holds numbers stored as text, such as {numbers[0]!r}{cause}. Convert it with "
            "pandas.to_numeric, or with .astype('category') if they are labels."
        )
