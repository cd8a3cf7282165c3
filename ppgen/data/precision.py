"""Detecting the arrays whose values a floating-point dtype cannot resolve, such as timestamps."""

from dataclasses import dataclass
from typing import Any

import torch

from ppgen.data.tensors import is_pandas, to_tensor


@dataclass(frozen=True)
class _PrecisionLimits:
    #: A rounding error above this fraction of a column's range changes the fit.
    max_error_fraction: float = 1e-3
    #: An error of this size merges consecutive integers, such as the seconds of a timestamp.
    max_absolute_error: float = 0.5
    #: A smaller range, relative to the magnitude, is float64's own rounding error in a constant.
    min_relative_range: float = 1e-13


_LIMITS = _PrecisionLimits()


def find_rounded_columns(value: Any, name: str, dtype: torch.dtype) -> dict[str, bool]:
    """Find the columns from which a cast would remove information.

    Args:
        value: A numeric array, with its rows along the first dimension.
        name: The argument's name.
        dtype: The floating-point dtype of the cast.

    Returns:
        For each such column, whether the error is significant relative to the column's range.
    """
    if is_pandas(value, "DataFrame"):
        results = (find_rounded_columns(series, f"{name}[{key}]", dtype) for key, series in value.items())
        return {column: is_severe for result in results for column, is_severe in result.items()}
    source_dtype = getattr(value, "dtype", None)
    is_narrow_float = "float" in str(source_dtype).lower() and getattr(source_dtype, "itemsize", 8) <= 4
    if dtype is torch.float64 or is_narrow_float or getattr(source_dtype, "itemsize", 8) < 4:
        return {}
    exact = torch.atleast_1d(to_tensor(value, name, torch.float64)[0].detach())
    if exact.is_complex() or exact.dtype is torch.bool or exact.layout != torch.strided:
        return {}
    low, high = (bound.double() for bound in exact.aminmax(dim=0))
    if not (high - low).isfinite().all():
        is_finite = exact.isfinite()
        low, high = exact.where(is_finite, torch.inf).amin(0), exact.where(is_finite, -torch.inf).amax(0)
    magnitude, extent = torch.maximum(low.abs(), high.abs()), high - low
    is_varying = extent > _LIMITS.min_relative_range * magnitude
    severe_error = (_LIMITS.max_error_fraction * extent).where(is_varying, torch.inf)
    tolerance = severe_error.clamp(max=_LIMITS.max_absolute_error)
    if not (torch.finfo(dtype).eps * magnitude > tolerance).any():  # spares a pass over ordinary data
        return {}
    error = (exact.to(dtype).double() - exact).abs().nan_to_num(0, 0).amax(0)
    return {name: bool((error > severe_error).any())} if (error > tolerance).any() else {}
