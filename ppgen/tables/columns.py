"""The type of a column's values, and the likelihood that suits it."""

import re
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor

from ppgen.data.tensors import Labels, format_rows, to_tensor
from ppgen.data.validation import check_choice
from ppgen.storage import storable

LikelihoodKind = Literal["gaussian", "bernoulli", "categorical", "counts", "pixels"]

_SUPPORT_DESCRIPTIONS = {
    "gaussian": "finite numbers",
    "bernoulli": "numbers from 0 to 1, or uint8 grey levels",
    "categorical": "the categories that it was fitted on",
    "counts": "non-negative integers",
    "pixels": "integers from 0 to 255",
}

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
#: The start of a date with a day, a month and a year. Version numbers and ranges do not match.
_DATE_TEXT = re.compile(
    r"\s*(\d{4}[-/.][01]?\d[-/.][0-3]?\d|[0-3]?\d[-/.][0-3]?\d[-/.]\d{4}|[0-3]?\d/[0-3]?\d/\d\d"
    rf"|\d\d?[- ]{_MONTH}[- ]\d\d(\d\d)?|{_MONTH} \d\d?,? \d{{4}})($|[ T])",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class _ColumnConfig:
    #: Integers with this few distinct values are codes or grades, which no parametric shape fits,
    max_integer_categories: int = 10
    #: provided that there are enough rows to estimate each frequency.
    min_rows_per_category: int = 5
    #: A saved file holds every label, and one in fewer rows than this identifies them.
    min_label_rows: int = 10
    #: More such labels than this are identifiers, rather than the rare categories of a small table.
    max_rare_labels: int = 20
    #: So are labels that occur once each, if there are more than this many and they fill half the rows.
    max_unique_labels: int = 5
    #: Integers that span more than this are categories only if none is an outlier of a few rows.
    max_code_range: int = 100
    #: More labels than this indicate free text, whatever the row count.
    max_labels: int = 1000
    #: In fewer rows than this, distinct consecutive integers can occur by chance.
    min_serial_rows: int = 50
    #: Above this, float32 rounding dominates a count's log-probability, and a Gaussian fits as well.
    max_count: int = 100_000


_CONFIG = _ColumnConfig()


def has_identifiers(counts: Tensor) -> bool:
    """Test whether a column's labels are identifiers or free text.

    Args:
        counts: The row count of each label, of shape (labels,).

    Returns:
        Whether the labels are mostly unique, too many are rare, or there are too many in all.
    """
    unique_count, rare_count = int((counts == 1).sum()), int((counts < _CONFIG.min_label_rows).sum())
    is_mostly_unique = unique_count > max(_CONFIG.max_unique_labels, int(counts.sum()) / 2)
    return is_mostly_unique or rare_count > _CONFIG.max_rare_labels or len(counts) > _CONFIG.max_labels


def parse_likelihood(likelihood: Any) -> LikelihoodKind | None:
    """Validate the name of a likelihood.

    Args:
        likelihood: A `LikelihoodKind`, or "auto".

    Returns:
        The kind, or None for "auto".
    """
    check_choice("likelihood", likelihood, ("auto", *get_args(LikelihoodKind)))
    return None if likelihood == "auto" else likelihood


@storable("Column", fields={"is_integer": "is_whole"})
@dataclass(frozen=True)
class Column:
    """A column of a table, or all the cells of an array."""

    name: Any
    kind: LikelihoodKind
    #: The dtype of samples: pandas' for a table, torch's for an array.
    dtype: Any
    #: The label of each code of a categorical column.
    labels: Labels | None = None
    is_integer: bool = False

    @classmethod
    def from_series(cls, series: Any, kind: LikelihoodKind | None) -> "Column":
        """Infer a column's description from its values.

        Args:
            series: A pandas Series, which may have missing cells.
            kind: The likelihood, or None to infer it. Inference rejects identifiers, free text and dates.

        Returns:
            The description.
        """
        name = series.name
        values, labels = to_tensor(series, name, torch.float64, allow_missing_labels=True)
        if kind is None and labels and series.dtype != "category":
            _reject_date_strings(labels, name)
        observed = values[~values.isnan()].double()
        if not len(observed):
            raise ValueError(f"Column '{name}' is empty in every row. Drop it.")
        distinct, counts = observed.unique(return_counts=True)
        is_integer = bool((observed == observed.round()).all())
        is_unique = is_integer and len(distinct) == len(observed) >= _CONFIG.min_serial_rows
        is_serial = is_unique and distinct.diff().median() == 1
        if kind is None and (is_serial or (labels is not None and has_identifiers(counts))):
            raise ValueError(
                f"Column '{name}' has {len(distinct):,} distinct values in {len(observed):,} rows, like an "
                "identifier or free text. Drop it, merge its rare labels, or pass "
                f"likelihood={{{name!r}: ...}} to model it anyway. A saved file holds every label."
            )
        if labels is None:
            kind = kind or (_infer_integer_kind(observed, distinct, counts) if is_integer else "gaussian")
            labels = tuple(distinct.tolist()) if kind == "categorical" else None
        elif kind not in (None, "categorical") and (kind, len(labels)) != ("bernoulli", 2):
            raise ValueError(
                f"Column '{name}' holds labels, so its likelihood must be 'categorical'; got {kind!r}."
            )
        dtype = series.dtype.subtype if hasattr(series, "sparse") else series.dtype  # samples are dense
        return cls(name, kind or "categorical", dtype, labels, is_integer)

    @property
    def is_ordered(self) -> bool:
        """Whether a table's labels are numbers, such as years or grades."""
        return getattr(self.dtype, "kind", "O") in "iuf"

    @property
    def is_grayscale(self) -> bool:
        """Whether the values are Bernoulli probabilities stored as uint8 levels from 0 to 255."""
        return self.dtype is torch.uint8 and self.kind == "bernoulli" and self.labels is None

    @property
    def measure(self) -> str:
        """The base measure of the likelihood: "density", "mass" or "binarized"."""
        if self.is_grayscale or (self.kind == "bernoulli" and not self.is_integer):
            return "binarized"
        return "density" if self.kind == "gaussian" else "mass"

    def encode(self, series: Any) -> Tensor:
        """Convert a Series to numbers or label codes.

        Args:
            series: The column's values.

        Returns:
            A float64 tensor of shape (rows,), with NaN for missing cells.
        """
        values, labels = to_tensor(series, self.name, torch.float64, self.labels, allow_missing_labels=True)
        if labels != self.labels:
            raise ValueError(f"Column '{self.name}' holds labels, but was fitted as numbers. Convert it.")
        self.check_support(values.double())
        return values.double()

    def check_support(self, values: Tensor, first_row: int = 0) -> None:
        """Raise a `ValueError` if a value is outside the likelihood's support. NaN is allowed.

        Args:
            values: Encoded values of shape (rows, ...).
            first_row: The index of the first of these rows in the data, for the message.
        """
        if values.dtype is torch.bool or (values.dtype is torch.uint8 and self.kind != "categorical"):
            return
        if self.kind == "gaussian" and values.sum().isfinite():
            return
        maxima = {"bernoulli": 1, "pixels": 255, "categorical": len(self.labels or ()) - 1}
        is_invalid = values.isinf()
        if self.kind != "gaussian":
            is_invalid |= (values < 0) | (values > maxima.get(self.kind, np.inf))
        if self.kind in ("counts", "pixels", "categorical"):
            is_invalid |= values % 1 > 0
        if is_invalid.any():
            rows = format_rows(is_invalid.reshape(len(values), -1).any(1).nonzero()[:, 0] + first_row)
            raise ValueError(
                f"'{self.name}' holds {values[is_invalid][0].item():g} in {rows}, but its {self.kind} "
                f"likelihood requires {_SUPPORT_DESCRIPTIONS[self.kind]}. Correct those cells, or choose "
                "another likelihood."
            )

    def decode(self, values: Tensor) -> Any:
        """Invert `encode`, rounding and clipping to the column's dtype.

        Args:
            values: Numbers or label codes of shape (rows,), on the CPU.

        Returns:
            A pandas Series.
        """
        import pandas as pd

        if self.labels is not None:
            labels = np.array(self.labels, dtype=object)
            return pd.Series(labels[values.round().long().numpy()]).astype(self.dtype)
        is_float = pd.api.types.is_float_dtype(self.dtype) or pd.api.types.is_object_dtype(self.dtype)
        numbers = values.double().numpy()
        if not is_float and not pd.api.types.is_bool_dtype(self.dtype):
            limits = np.iinfo(getattr(self.dtype, "numpy_dtype", self.dtype))
            numbers = numbers.clip(limits.min, limits.max)
        return pd.Series(numbers if is_float else numbers.round()).astype(self.dtype)

    def fill_missing(self, series: Any, row_mask: np.ndarray, estimates: Tensor) -> Any:
        """Replace the missing cells of a Series.

        Args:
            series: The column's values. It is not modified.
            row_mask: Selects the rows that `estimates` covers, shape (rows,).
            estimates: Encoded values of shape (selected rows,).

        Returns:
            A Series without missing cells.
        """
        is_missing = series.isna().to_numpy()
        if not is_missing.any():
            return series
        values = estimates[torch.from_numpy(is_missing[row_mask])]
        filled = series.astype(object)
        values = values.round() if self.kind == "bernoulli" else values
        filled[is_missing] = self.decode(values).to_numpy(object)
        # The dtype of a Series that is all missing, or that lacks a category, cannot hold the estimates.
        return filled.astype(self.dtype if self.labels or is_missing.all() else series.dtype)


def _reject_date_strings(labels: Labels, name: Any) -> None:
    """Raise a `ValueError` if most labels are dates, whose order and distances categories would discard."""
    dates = [label for label in labels if isinstance(label, str) and _DATE_TEXT.match(label)]
    if len(dates) > len(labels) / 2:
        raise ValueError(
            f"Column '{name}' holds dates stored as text, such as {dates[0]!r}. Convert it to numbers, with "
            "pandas.to_datetime and a subtraction, or call .astype('category') if each date is a category."
        )


def _infer_integer_kind(observed: Tensor, distinct: Tensor, counts: Tensor) -> LikelihoodKind:
    if distinct[0] >= 0 and distinct[-1] <= 1:
        return "bernoulli"
    max_count = min(_CONFIG.max_integer_categories, len(observed) / _CONFIG.min_rows_per_category)
    is_wide = distinct[-1] - distinct[0] > _CONFIG.max_code_range
    if len(distinct) <= max_count and not (is_wide and counts.min() < _CONFIG.min_rows_per_category):
        return "categorical"
    # Counts have a minimum near zero. Integers that stay far from zero are rounded measurements.
    is_count = 0 <= distinct[0] <= observed.mean() / 10 and distinct[-1] <= _CONFIG.max_count
    return "counts" if is_count else "gaussian"
