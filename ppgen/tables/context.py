"""Codecs of a family's second argument: class labels, or a general context."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from ppgen.data.tensors import check_similar_labels, is_pandas
from ppgen.storage import storable
from ppgen.tables.codec import TableCodec
from ppgen.tables.columns import has_identifiers
from ppgen.tables.features import to_one_hot
from ppgen.tables.schema import LikelihoodSpec, infer_schema

#: The code of a row without a label.
UNLABELLED = -1
# The columns of a context that was fitted as an array of labels or integers.
_UNNAMED_PREFIX = "context "


class Unset:
    """The default of `unlabelled=`. It differs from None, which declares that every value is a class."""

    def __repr__(self) -> str:
        return "<unset>"


UNSET = Unset()


@storable("Classes")
@dataclass(frozen=True)
class ClassLabels:
    """The classes of a label, in the order of their codes."""

    names: tuple[Any, ...]
    #: The value that marks an unlabelled row, besides None and NaN.
    unlabelled: Any


def align_rows(values: Any, x: Any, name: str = "the labels or context") -> Any:
    """Order per-row values as the rows of x, by index if both have one.

    Args:
        values: Labels or a context, for each row or for all. A mapping holds columns.
        x: The rows.
        name: Names `values` in an error.

    Returns:
        `values`, with the index of `x` unless it is one context for all rows or is paired by position.

    Raises:
        ValueError: If the index of `values` has no unique entry for a row of `x`.
    """
    if isinstance(values, Mapping):
        return {key: align_rows(column, x, f"'{key}'") for key, column in values.items()}
    if not all(is_pandas(data, "DataFrame", "Series") for data in (values, x)) or values.index.equals(
        x.index
    ):
        return values
    if len(values) == 1:
        return values
    absent = x.index[~x.index.isin(values.index)]
    if len(absent) or not values.index.is_unique:
        problem = f"lacks {absent.tolist()[0]!r}" if len(absent) else "differs and has duplicates"
        raise ValueError(
            f"The index of {name} must cover that of x, but it {problem}. Align them with .reindex, or pass "
            ".to_numpy() to pair their rows by position."
        )
    return values.reindex(x.index)


class LabelCodec(nn.Module):
    """Converts class labels, some of which may be missing, to codes and one-hot features.

    Args:
        classes: The classes.
    """

    def __init__(self, classes: ClassLabels) -> None:
        super().__init__()
        self.classes, self.class_count = classes, len(classes.names)

    @classmethod
    def fit(cls, y: Any, unlabelled: Any = None) -> Self:
        """Collect the classes, in sorted order.

        Args:
            y: Integers or strings, of shape (rows,) or (rows, 1).
            unlabelled: A value that marks unlabelled rows. With `UNSET`, the ambiguous -1 is an error.

        Returns:
            The codec.
        """
        column = _to_series(y).dropna()
        if unlabelled is UNSET and column.isin([-1, "-1"]).any():
            raise ValueError(
                "y holds -1, which often marks an unlabelled row. Pass unlabelled=-1 if it does here, or "
                "unlabelled=None if it is a class."
            )
        marker = None if unlabelled is UNSET else unlabelled
        names = column[~column.isin([marker])].unique().tolist()
        if all(isinstance(name, float) for name in names):
            if not all(name.is_integer() for name in names):
                raise ValueError("y must hold classes, as integers or strings; got fractional values.")
            names = [int(name) for name in names]  # integers that were cast to float to hold NaN
        counts = torch.tensor([n for name, n in column.value_counts().items() if isinstance(name, str) and n])
        if has_identifiers(counts):
            raise ValueError(
                f"y has {len(counts):,} distinct strings in {len(column):,} rows, like an identifier, and a "
                "saved file holds every label. Merge its rare classes, or pass integer codes."
            )
        if column.dtype != "category":
            check_similar_labels(names, "y")
        return cls(ClassLabels(tuple(sorted(names, key=lambda name: (isinstance(name, str), name))), marker))

    def encode_rows(self, y: Any, row_count: int, allow_missing: bool = True) -> Tensor:
        """Convert labels to codes.

        Args:
            y: One label for all rows, or one for each.
            row_count: The number of rows.
            allow_missing: Whether an unlabelled row gets the code `UNLABELLED` instead of an error.

        Returns:
            int64 codes of shape (row_count,).
        """
        import pandas as pd

        column = _to_series(y if np.ndim(y) else [y.item() if isinstance(y, Tensor | np.ndarray) else y])
        codes = pd.Index(self.classes.names, dtype=object).get_indexer(column.astype(object))
        is_missing = (column.isna() | column.isin([self.classes.unlabelled])).to_numpy()
        if (is_unknown := (codes < 0) & ~(is_missing & allow_missing)).any():
            names = ", ".join(map(repr, self.classes.names[:20]))
            raise ValueError(
                f"y holds {column[is_unknown].tolist()[0]!r}, which is not among the classes ({names})."
            )
        return _broadcast_rows("y", torch.from_numpy(codes).long(), row_count).contiguous()

    def decode(self, codes: Tensor) -> Any:
        """Convert codes to labels.

        Args:
            codes: Shape (rows,).

        Returns:
            A tensor if the classes are integers, and otherwise an array of objects.
        """
        if all(isinstance(name, int) for name in self.classes.names):
            return torch.tensor(self.classes.names, device="cpu")[codes.cpu()]
        return np.array(self.classes.names, dtype=object)[codes.cpu().numpy()]

    def to_features(self, codes: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Encode codes as one-hot vectors, with zeros for an unlabelled row.

        Args:
            codes: Shape (...).
            dtype: The dtype of the result. By default bool.

        Returns:
            Shape (..., class_count).
        """
        return to_one_hot(codes, self.class_count, dtype)


class ContextCodec(TableCodec):
    """A table codec that also accepts a scalar, a dict or a single row, and broadcasts it to all rows."""

    @classmethod
    def fit(cls, data: Any, likelihood: LikelihoodSpec = "gaussian") -> Self:
        """Infer the schema of a context.

        Args:
            data: A DataFrame, a Series, a mapping of columns, or an array of shape (rows, ...).
            likelihood: The likelihood of the float columns. That of the others is inferred.

        Returns:
            A codec that can encode and decode. `to_features` requires `fit_features` first.
        """
        import pandas as pd

        if not (is_pandas(data, "DataFrame", "Series") or isinstance(data, Mapping)):
            data = data.detach().cpu().numpy() if isinstance(data, Tensor) else np.asarray(data)
            if data.dtype.kind == "f" or data.ndim > 2:
                return cls(infer_schema(data, likelihood))
            data = pd.DataFrame(np.atleast_1d(data)).add_prefix(_UNNAMED_PREFIX)
        frame = pd.DataFrame(data)
        float_names = [name for name, dtype in frame.dtypes.items() if pd.api.types.is_float_dtype(dtype)]
        return cls(infer_schema(frame, dict.fromkeys(float_names, str(likelihood))))

    @property
    def is_class_label(self) -> bool:
        """Whether the context is a single column of strings, integers or booleans."""
        column = self.schema.columns[0]
        is_integer = column.is_integer and getattr(column.dtype, "kind", "") != "f"
        return self.schema.is_table and self.schema.size == 1 and (is_integer or column.labels is not None)

    def is_named_row(self, context: Any) -> bool:
        """Detect a context that is one row of a DataFrame.

        Args:
            context: A context in any container.

        Returns:
            Whether it is a Series whose index holds every fitted column name.
        """
        is_series = self.schema.is_table and is_pandas(context, "Series")
        return is_series and all(
            isinstance(name, str) and name in context.index for name in self.schema.kinds
        )

    def encode_rows(self, context: Any, row_count: int) -> Tensor:
        """Encode a context.

        Args:
            context: One context for all rows, or one for each.
            row_count: The number of rows.

        Returns:
            Shape (row_count, *schema.shape).
        """
        return _broadcast_rows("The context", self._encode_flat(context)[0], row_count)

    def encode_batch(self, context: Any) -> Tensor:
        """Encode a context, and keep its batch shape. A float tensor of numbers keeps its gradient.

        Args:
            context: One context, or a batch of them. Named values are matched by name.

        Returns:
            Shape (*batch shape, *schema.shape). The batch shape of one context is empty.
        """
        is_numeric = not any(column.labels for column in self.schema.columns)
        if is_numeric and isinstance(context, Tensor) and context.is_floating_point():
            return self._to_tensor(context)
        rows, batch_shape = self._encode_flat(context)
        return rows.reshape(*batch_shape, *self.schema.shape)

    def _encode_flat(self, context: Any) -> tuple[Tensor, tuple[int, ...]]:
        """Return validated rows, and the batch shape that they had."""
        if self.schema.is_table:
            frame, is_single = self._to_frame(context)
            return self.encode(frame), () if is_single else (len(frame),)
        tensor, shape = self._to_tensor(context), self.schema.shape
        return self.encode(tensor.reshape(-1, *shape)), tensor.shape[: -len(shape)]

    def _to_tensor(self, context: Any) -> Tensor:
        tensor = context if isinstance(context, Tensor) else torch.from_numpy(np.array(context, dtype=float))
        shape = self.schema.shape
        if shape == (1,) and tensor.shape[-1:] != shape:
            tensor = tensor[..., None]
        if tensor.shape[-len(shape) :] != shape:
            raise ValueError(f"Each context must have shape {shape}; got {tuple(tensor.shape)}.")
        return tensor

    def _to_frame(self, context: Any) -> tuple[Any, bool]:
        """Return `context` under the fitted columns' names, and whether it is one context."""
        import pandas as pd

        names = list(self.schema.kinds)
        values = context.cpu().numpy() if isinstance(context, Tensor) else context
        values = values.item() if isinstance(values, np.ndarray) and not values.ndim else values
        ndim = max(map(np.ndim, values.values())) if isinstance(values, Mapping) else np.ndim(values)
        is_vector = ndim == 1 and not isinstance(values, Mapping)
        is_row = not ndim or (is_vector and len(names) > 1) or self.is_named_row(values)
        frame = pd.DataFrame([values] if is_row else values).infer_objects()
        is_unnamed = isinstance(frame.columns, pd.RangeIndex) or names[0] in (0, f"{_UNNAMED_PREFIX}0")
        if is_unnamed and frame.shape[1] == len(names) and set(frame.columns) != set(names):
            frame = frame.set_axis(names, axis=1)
        return frame, is_row or (is_vector and len(values) == 1)


def _broadcast_rows(name: str, encoded: Tensor, row_count: int) -> Tensor:
    if len(encoded) not in (1, row_count):
        raise ValueError(
            f"{name} has {len(encoded)} rows; expected 1 or {row_count}. Pass one for each row of x."
        )
    return encoded.expand(row_count, *encoded.shape[1:])


def _to_series(y: Any) -> Any:
    import pandas as pd

    values = y.cpu().numpy() if isinstance(y, Tensor) else y
    if np.ndim(values) == 2 and np.shape(values)[1] == 1:
        values = np.asarray(values)[:, 0]
    if np.ndim(values) != 1:
        raise ValueError(
            f"y must hold one label per row; got shape {np.shape(values)}. Undo any one-hot encoding."
        )
    series = pd.Series(values).reset_index(drop=True)
    return series.astype(object) if isinstance(series.dtype, pd.ArrowDtype) else series  # isin is typed
