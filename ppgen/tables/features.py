"""Statistics of the cells that share a likelihood, and the network inputs that they define."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ppgen.storage import stored_attributes
from ppgen.tables.columns import Column


@dataclass(frozen=True)
class _FeatureConfig:
    #: A standard deviation below this fraction of the mean is float32 rounding: the column is constant.
    min_relative_scale: float = 1e-7
    #: Standardized inputs are clamped, so that an outlier cannot overflow a network.
    max_abs_feature: float = 20
    #: The lower bound on a Gaussian's scale, relative to the column's: tied values get a finite density.
    min_gaussian_scale: float = 0.01
    #: The moments of fewer values than this reveal them, and so are rounded.
    min_exact_rows: int = 5


_CONFIG = _FeatureConfig()


def compute_moments(
    x: Tensor, *, pooled: bool, skip_missing: bool = False, correction: int = 0
) -> tuple[Tensor, Tensor]:
    """Compute the location and scale that standardize each cell.

    Args:
        x: Shape (rows, cells).
        pooled: Whether all cells share the root mean variance, as pixels do.
        skip_missing: Whether to ignore NaN. A cell that is always missing gets zeros.
        correction: The degrees of freedom subtracted from the row count, without `skip_missing`.

    Returns:
        The mean and the standard deviation in float64, each of shape (cells,).
    """
    x = x.double()
    if skip_missing:
        mean = x.nanmean(0).nan_to_num(0)
        variance = (x - mean).square().nanmean(0).nan_to_num(0)
        return mean, (variance.mean() if pooled else variance).sqrt().expand_as(mean)
    mean, sd = x.mean(0), x.std(0, correction=correction)
    return mean, sd.square().mean().sqrt().expand_as(mean) if pooled else sd


def floor_to_power_of_two(x: Tensor) -> Tensor:
    """Round down to a power of two.

    Args:
        x: Non-negative values of any shape.

    Returns:
        The rounded values. Zero stays zero.
    """
    return x.log2().floor().exp2()


def to_one_hot(codes: Tensor, class_count: int, dtype: torch.dtype | None) -> Tensor:
    """Encode class codes as indicator vectors. A missing code, negative or NaN, gives zeros.

    Args:
        codes: Shape (...).
        class_count: The number of classes.
        dtype: The dtype of the result, or None for bool.

    Returns:
        Shape (..., class_count).
    """
    return (codes[..., None] == torch.arange(class_count, device=codes.device)).to(dtype=dtype)


@stored_attributes(location="centre", scale="spread")
class ColumnBlock(nn.Module):
    """The cells of a row that share a likelihood. By default their features are standardized values.

    Args:
        sample: Training values of shape (rows, cells), with NaN for missing cells.
        columns: The column of each cell.
        pooled: Whether the cells share one scale.
    """

    location: Tensor
    scale: Tensor

    def __init__(self, sample: Tensor, columns: Sequence[Column], pooled: bool) -> None:
        super().__init__()
        self.kind, self.cell_count = columns[0].kind, len(columns)
        mean, sd = compute_moments(self._transform(sample), pooled=pooled, skip_missing=True)
        grid = floor_to_power_of_two((2 * sd).where(sd > 0, mean.abs() / 4))
        is_rare = ((~sample.isnan()).sum(0) < _CONFIG.min_exact_rows) & (grid > 0)
        mean, sd = ((mean / grid).round() * grid).where(is_rare, mean), grid.where(is_rare & (not pooled), sd)
        sd = sd.where(sd > _CONFIG.min_relative_scale * mean.abs(), 1)
        self.register_buffer("location", mean.to(sample.dtype))
        self.register_buffer("scale", sd.to(sample.dtype))
        self._fit_statistics(sample, columns)

    def to_features(self, x: Tensor) -> Tensor:
        """Compute network inputs near unit scale, which are zero for a missing cell.

        Args:
            x: Shape (..., cells).

        Returns:
            Shape (..., features).
        """
        standardized = (self._transform(x) - self.location) / self.scale
        return standardized.nan_to_num(0).clamp(-_CONFIG.max_abs_feature, _CONFIG.max_abs_feature)

    def _transform(self, x: Tensor) -> Tensor:
        """Map values to the space that `location` and `scale` describe."""
        return x

    def _fit_statistics(self, sample: Tensor, columns: Sequence[Column]) -> None:
        """Register any further statistics that the block's likelihood requires."""


@stored_attributes(min_scale="floor")
class GaussianBlock(ColumnBlock):
    """Real values. `min_scale` is at least the standard deviation of an integer's rounding error."""

    min_scale: Tensor

    def _fit_statistics(self, sample: Tensor, columns: Sequence[Column]) -> None:
        rounding_sd = sample.new_tensor([column.is_integer / math.sqrt(12) for column in columns])
        self.register_buffer("min_scale", rounding_sd.maximum(_CONFIG.min_gaussian_scale * self.scale))


class BernoulliBlock(ColumnBlock):
    """Values from 0 to 1."""

    def to_features(self, x: Tensor) -> Tensor:
        """Center the cells without scaling: a rare 1 would become an outlier.

        Args:
            x: Shape (..., cells).

        Returns:
            Shape (..., cells), with 0 for a missing cell.
        """
        return (x - self.location).nan_to_num(0)


@stored_attributes(log_counts="log_shares")
class CategoricalBlock(ColumnBlock):
    """Label codes, each column padded to `class_count` classes."""

    #: The smoothed log-frequency of each label, shape (class_count, cells).
    log_counts: Tensor
    is_ordered: Tensor

    def to_features(self, x: Tensor) -> Tensor:
        """Encode the cells as one-hot features.

        Args:
            x: Label codes of shape (..., cells).

        Returns:
            Shape (..., class_count * cells).
        """
        return to_one_hot(x, self.class_count, x.dtype).mT.flatten(-2)

    def _fit_statistics(self, sample: Tensor, columns: Sequence[Column]) -> None:
        label_counts = torch.tensor([len(column.labels or ()) for column in columns])
        self.class_count = int(label_counts.max())
        is_label = torch.arange(self.class_count)[:, None] < label_counts
        counts = self.to_features(sample).sum(0).view_as(is_label)
        self.register_buffer("log_counts", (counts + 1).log().where(is_label, -1e4))
        self.register_buffer("is_ordered", torch.tensor([c.is_ordered for c in columns]), persistent=False)


class CountBlock(ColumnBlock):
    """Non-negative integers, standardized on the log scale."""

    def _transform(self, x: Tensor) -> Tensor:
        return (x + 0.5).log()


BLOCK_TYPES: dict[str, type[ColumnBlock]] = {
    "gaussian": GaussianBlock,
    "bernoulli": BernoulliBlock,
    "categorical": CategoricalBlock,
    "counts": CountBlock,
    "pixels": ColumnBlock,
}
