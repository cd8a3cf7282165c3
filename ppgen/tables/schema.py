"""The columns and the row shape of a family's data, and their inference from the data."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppgen.data.tensors import as_shared_tensor, check_separator, is_pandas, to_tensor
from ppgen.storage import storable
from ppgen.tables.columns import Column, LikelihoodKind, parse_likelihood

# Bounds the temporary memory of a scan over a memory-mapped array.
_CELLS_PER_CHUNK = 1 << 22

#: One likelihood for all columns, or one for each named column.
LikelihoodSpec = str | Mapping[Any, str]


@storable("Schema")
@dataclass(frozen=True)
class Schema:
    """A description of a DataFrame or an array, without its values."""

    #: One for each column of a table, or one for all the cells of an array.
    columns: tuple[Column, ...]
    #: The shape of a row.
    shape: tuple[int, ...]
    is_table: bool

    @property
    def size(self) -> int:
        """The number of cells in a row."""
        return math.prod(self.shape)

    @property
    def cells(self) -> list[Column]:
        """The column of each cell in a row."""
        return list(self.columns) if self.is_table else [self.columns[0]] * self.size

    @property
    def kinds(self) -> dict[Any, LikelihoodKind]:
        """The likelihood of each column, by name."""
        return {column.name: column.kind for column in self.columns}

    def describe_cell(self, index: int) -> str:
        """Name a cell's column for a message.

        Args:
            index: The cell's index in a flattened row.

        Returns:
            "Column 'name'" for a table, or "Column 3" for an array.
        """
        return f"Column '{self.columns[index].name}'" if self.is_table else f"Column {index}"


def infer_schema(data: Any, likelihood: LikelihoodSpec = "auto") -> Schema:
    """Describe a table or an array.

    Args:
        data: A DataFrame, a Series, or an array of shape (rows, ...).
        likelihood: A likelihood for all columns, or a mapping from column names. "auto" infers it.

    Returns:
        The schema.
    """
    if is_pandas(data, "DataFrame", "Series"):
        frame = to_frame(data)
        kinds = likelihood if isinstance(likelihood, Mapping) else dict.fromkeys(frame, likelihood)
        if unknown := [name for name in kinds if name not in frame.columns]:
            raise ValueError(f"likelihood= names '{unknown[0]}', which is not a column of the data.")
        columns = (
            Column.from_series(series, parse_likelihood(kinds.get(name, "auto")))
            for name, series in frame.items()
        )
        return Schema(tuple(columns), (frame.shape[1],), is_table=True)
    if isinstance(likelihood, Mapping):
        raise TypeError("A likelihood for each column requires a DataFrame. For an array, pass one name.")
    rows = to_row_tensor(data)
    minimum, maximum, is_integer = summarize_values(rows)
    if minimum > maximum:
        raise ValueError("Every cell of the data is missing.")
    is_bytes, is_count = rows.dtype is torch.uint8, minimum >= 0 and not rows.is_floating_point()
    default: LikelihoodKind = "pixels" if is_bytes else "counts" if is_count else "gaussian"
    is_binary = is_integer and minimum >= 0 and maximum <= 1
    kind = parse_likelihood(likelihood) or ("bernoulli" if is_binary else default)
    labels = tuple(range(int(min(maximum, 1e5)) + 1)) if kind == "categorical" else None
    if is_bytes and is_binary and kind == "bernoulli":
        labels = (0, 1)  # distinguishes binary uint8 values from grey levels
    return Schema((Column("x", kind, rows.dtype, labels, is_integer),), tuple(rows.shape[1:]), is_table=False)


def to_frame(data: Any) -> Any:
    """Validate a table.

    Args:
        data: A DataFrame or a Series.

    Returns:
        A non-empty DataFrame with unique column names.
    """
    frame = data.to_frame() if data.ndim == 1 else data
    if frame.empty:
        raise ValueError(f"The data is empty: it has shape {frame.shape}. Pass at least one row and column.")
    check_separator(frame)
    if len(duplicates := frame.columns[frame.columns.duplicated()]):
        raise ValueError(f"The data has several columns called '{duplicates[0]}'. Rename them.")
    return frame


def drop_unused_categories(data: Any) -> Any:
    """Remove the categories that no row holds, such as those of rows that were filtered out.

    Args:
        data: Any data. It is not modified.

    Returns:
        `data`, in which each categorical dtype lists only the labels that occur.
    """
    if is_pandas(data, "DataFrame"):
        columns = data.select_dtypes("category").items()
        dtypes = {name: drop_unused_categories(series).dtype for name, series in columns}
        return data.astype(dtypes) if dtypes else data
    is_categorical = is_pandas(data, "Series", "Categorical") and data.dtype == "category"
    return getattr(data, "cat", data).remove_unused_categories() if is_categorical else data


def to_row_tensor(data: Any) -> Tensor:
    """Convert a numeric array, sharing its memory where possible.

    Args:
        data: A tensor, an array or a nested list, of shape (rows, ...).

    Returns:
        A non-empty tensor with at least two dimensions.
    """
    if hasattr(data, "columns") and not is_pandas(data, "DataFrame"):
        raise TypeError(f"A {type(data).__name__} would lose its column names. Pass data.to_pandas().")
    data = data.toarray() if hasattr(data, "toarray") else data  # SciPy's sparse matrices
    is_numeric = type(data) in (np.ndarray, np.memmap) and data.dtype.kind in "biuf"
    if isinstance(data, Tensor):
        tensor = data.detach().to_dense()
    elif is_numeric and data.dtype.str[1:] not in ("u2", "u4", "u8"):
        tensor = as_shared_tensor(data)
    else:
        tensor, labels = to_tensor(data, "x", torch.float64)
        if labels is not None:
            raise TypeError("The data holds text. Pass it as a DataFrame, whose columns may hold labels.")
    if not tensor.dim() or not tensor.numel():
        raise ValueError(f"The data is empty: it has shape {tuple(tensor.shape)}. Pass at least one row.")
    return tensor[:, None] if tensor.dim() == 1 else tensor


def iterate_chunks(rows: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Split rows into chunks of bounded size.

    Args:
        rows: Shape (rows, ...).

    Returns:
        Pairs of the index of a chunk's first row, and the chunk.
    """
    size = max(1, _CELLS_PER_CHUNK // rows[0].numel())
    return zip(range(0, len(rows), size), rows.split(size), strict=True)


def summarize_values(rows: Tensor) -> tuple[float, float, bool]:
    """Summarize the cells that are not missing.

    Args:
        rows: Shape (rows, ...).

    Returns:
        The minimum, the maximum, and whether all values are integers.
    """
    minimum, maximum, is_integer = math.inf, -math.inf, True
    for _, chunk in iterate_chunks(rows):
        lower = upper = chunk
        if chunk.is_floating_point():
            lower, upper = chunk.nan_to_num(math.inf), chunk.nan_to_num(-math.inf)
            is_integer = is_integer and not (chunk % 1 > 0).any()
        minimum, maximum = min(minimum, float(lower.min())), max(maximum, float(upper.max()))
    return minimum, maximum, is_integer
