"""How each argument of a fitted program is converted, so that later data is converted in the same way."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch

from ppgen.data.alignment import reorder_axis
from ppgen.data.tensors import Labels, is_pandas, to_numpy_backed, to_tensor
from ppgen.storage import BadFile, storable

Kind = Literal["float", "integer", "boolean"]


@storable("ArgumentSchema")
@dataclass(frozen=True)
class ArgumentSchema:
    """The conversion of one array argument.

    Attributes:
        kind: The kind of tensor that the program receives.
        labels: The label of each code, if the argument is categorical.
        columns: The column names, if the argument is a DataFrame.
        index_source: The argument whose labels, columns or integer codes order this argument's index.
        indexes_latent: Whether the labels name the entries of a latent or of a parameter.
        dims: The dimensions that the labels name: pairs of a site or an argument, and a negative dimension.
        labels_digest: In a file, the replacement for labels that name no latent's entries.
    """

    kind: Kind
    labels: Labels | None = None
    columns: Labels | None = None
    index_source: str | None = None
    indexes_latent: bool = False
    dims: tuple[tuple[str, int], ...] = ()
    labels_digest: str | None = None


#: The schema of each array argument, by dotted name.
Schema = Mapping[str, ArgumentSchema]


def convert_argument(
    value: Any, name: str, dtype: torch.dtype, expected: ArgumentSchema | None
) -> tuple[torch.Tensor, ArgumentSchema]:
    """Convert an array to a tensor that shares no memory with it.

    Args:
        value: An object for which `is_array` holds.
        name: The argument's name.
        dtype: The floating-point dtype.
        expected: The schema to apply, or None to infer one.

    Returns:
        The tensor and its schema.

    Raises:
        ValueError: If `value` has labels that `expected` lacks.
    """
    columns = tuple(value.columns) if is_pandas(value, "DataFrame") else None
    if expected is None:
        tensor, labels = to_tensor(value, name, dtype, copy=True)
        return tensor, ArgumentSchema(_get_kind(tensor), labels, columns)
    is_numeric = expected.labels is None and expected.labels_digest is None
    if (
        is_numeric
        and getattr(getattr(value := to_numpy_backed(value), "dtype", None), "name", "") == "category"
    ):
        value = np.asarray(value)
    tensor, labels = to_tensor(value, name, dtype, expected.labels, copy=True)
    if labels is not None and is_numeric:
        raise ValueError(f"'{name}' was fitted as numbers; got labels such as {labels[0]!r}. Pass numbers.")
    return _cast_to_kind(tensor, expected.kind, dtype), replace(
        expected, labels=labels or expected.labels, columns=expected.columns or columns
    )


def apply_axis_order(value: Any, name: str, schema: Schema) -> Any:
    """Order the columns and the index of a pandas object as they were fitted.

    Args:
        value: Any argument. One that is not a Series or a DataFrame is returned unchanged.
        name: Its name.
        schema: The schema of all arguments.

    Returns:
        The reordered value.

    Raises:
        ValueError: If a column is missing or unexpected, or the index lacks a label.
    """
    if name not in schema or not is_pandas(value, "Series", "DataFrame"):
        return value
    expected = schema[name]
    if expected.columns is not None and value.ndim == 2:
        value = reorder_axis(value, name, 1, expected.columns)
    if source := schema.get(expected.index_source or ""):
        if keys := source.labels or source.columns:
            return reorder_axis(value, name, 0, keys)
        return value.sort_index()
    return value


def redact_labels(schema: Schema, tensors: Mapping[str, torch.Tensor]) -> Schema:
    """Replace the labels that name no latent's entries by a digest, because they may identify rows.

    Args:
        schema: The schema of a fit.
        tensors: The encoded arguments. Labels that include an unused category are replaced too.

    Returns:
        The schema to store in a file. Loading recovers the rest from the data, as it does for labels that
        are neither strings nor numbers.
    """
    used_codes: dict[Labels, set[int]] = {}
    for name, entry in schema.items():
        if entry.labels and name in tensors:
            used_codes.setdefault(entry.labels, set()).update(tensors[name].unique().tolist())
    unused = {labels for labels, codes in used_codes.items() if not codes.issuperset(range(len(labels)))}
    private = {
        name: entry.labels
        for name, entry in schema.items()
        if entry.labels
        and not (entry.indexes_latent and _is_storable(entry.labels) and entry.labels not in unused)
    }
    redacted = {}
    for name, entry in schema.items():
        if name in private:
            entry = replace(entry, labels=None, labels_digest=_compute_digest(private[name]))
        if entry.columns in private.values() or not _is_storable(entry.columns):
            entry = replace(entry, columns=None)
        redacted[name] = replace(entry, index_source=None) if entry.index_source in private else entry
    return redacted


def check_label_digests(schema: Schema) -> None:
    """Raise `BadFile` if labels that were recovered from the data differ from the fitted ones.

    Args:
        schema: A stored schema, after it was applied to the data.
    """
    for name, entry in schema.items():
        if entry.labels and entry.labels_digest not in (None, _compute_digest(entry.labels)):
            raise BadFile(
                f"'{name}' has other labels than those that were fitted, so its codes would differ. Pass "
                "data that has each fitted label, and no other."
            )


def _is_storable(value: Any) -> bool:
    is_scalar = isinstance(value, str | int | float | np.number | np.bool_ | None)
    return all(map(_is_storable, value)) if isinstance(value, tuple) else is_scalar


def _compute_digest(labels: Labels) -> str:
    return hashlib.sha256("\0".join(map(str, labels)).encode(errors="replace")).hexdigest()


def _get_kind(tensor: torch.Tensor) -> Kind:
    return "float" if tensor.is_floating_point() else "boolean" if tensor.dtype is torch.bool else "integer"


def _cast_to_kind(tensor: torch.Tensor, kind: Kind, dtype: torch.dtype) -> torch.Tensor:
    """Cast to the fitted kind if that is exact: a mask and an index select different elements."""
    if _get_kind(tensor) == kind:
        return tensor
    cast = tensor.to({"float": dtype, "integer": torch.long, "boolean": torch.bool}[kind])
    return cast if kind == "float" or (not tensor.requires_grad and (cast == tensor).all()) else tensor
