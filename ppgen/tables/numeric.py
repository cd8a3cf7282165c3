"""The codec of flows and GANs: complete rows of numbers, with invertible features."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from ppgen.data.tensors import format_rows, is_pandas, to_tensor
from ppgen.storage import storable, stored_attributes
from ppgen.tables.codec import TableCodec
from ppgen.tables.features import compute_moments, floor_to_power_of_two
from ppgen.tables.schema import LikelihoodSpec, infer_schema, iterate_chunks, to_frame


@dataclass(frozen=True)
class _NumericConfig:
    #: Enough rows for four statistics per cell; bounds the cost of the asinh grid search.
    max_sample_rows: int = 2000
    #: The log-likelihood gain, in nats per row, below which a cell's map stays nearly linear.
    min_asinh_gain: float = 0.02
    #: Shorter rows are not images, even if all their values are multiples of 1/255.
    min_image_cells: int = 16
    #: A quantile is the mean of this many adjacent values, so that no file holds a value of one row.
    quantile_rows: int = 10


_CONFIG = _NumericConfig()


@storable("Extent", fields={"minimum": "lowest", "maximum": "highest"})
@dataclass(frozen=True)
class ColumnRange:
    """The range and resolution of each cell of a row. Each tensor has shape (cells,).

    The bounds are rounded outward, as an exact extreme identifies its row. They are equal for a constant.
    """

    minimum: Tensor
    maximum: Tensor
    #: The spacing of possible values: 1 for integers, 1/255 for grey levels, 0 for continuous values.
    step: Tensor
    is_pixels: bool


def _compute_column_range(rows: Tensor, is_table: bool) -> ColumnRange:
    summaries, is_grayscale = [], not is_table and rows[0].numel() >= _CONFIG.min_image_cells
    for _, chunk in iterate_chunks(rows):
        cells = chunk.flatten(1).double()
        summaries.append(torch.stack([cells.amin(0), cells.amax(0), cells.frac().abs().amax(0)]))
        levels = cells * 255
        is_grayscale = is_grayscale and bool((levels - levels.round().clamp(0, 255)).abs().max() < 1e-3)
    minima, maxima, fractions = torch.stack(summaries).unbind(1)
    step = (fractions.amax(0) == 0).double()
    is_pixels = is_grayscale or (not is_table and (rows.dtype is torch.uint8 or rows.dim() > 2))
    if is_pixels:  # all pixels share one step, including those that are constant
        step = torch.full_like(step, 1 if step.all() else is_grayscale / 255)
    minimum, maximum = minima.amin(0), maxima.amax(0)
    if is_pixels and step.all():
        minimum, maximum = minimum.min().expand_as(step), maximum.max().expand_as(step)
        if (maximum - minimum < 256 * step).all():  # black and white
            return ColumnRange(minimum, maximum, step, is_pixels)
    grid = floor_to_power_of_two(maximum - minimum) / 4
    lower, upper = (minimum / grid).floor() * grid, (maximum / grid).ceil() * grid
    return ColumnRange(lower.where(grid > 0, minimum), upper.where(grid > 0, maximum), step, is_pixels)


@stored_attributes(statistics="numbers")
class NumericCodec(TableCodec):
    """A codec whose features u = (asinh((x - location) / scale) - mean) / sd are invertible.

    This is Johnson's (1949) map to a normal: linear for a large scale and logarithmic for a small one, so
    it corrects both skew and heavy tails. It computes in float64, as a column's offset may far exceed
    its standard deviation.

    Args:
        schema: The description of the data.
    """

    column_range: ColumnRange
    #: Location, scale, mean, sd and step, shape (5, cells): float64 viewed as int64, which `.float()` skips.
    statistics: Tensor

    @classmethod
    def fit(cls, data: Any, likelihood: LikelihoodSpec = "gaussian") -> Self:
        """Infer the schema and the `column_range` of the data. A column of labels is an error.

        Args:
            data: A DataFrame, a Series, or an array of shape (rows, ...).
            likelihood: As in `TableCodec.fit`.

        Returns:
            A codec that can encode and decode. `forward` requires `fit_features` first.
        """
        for name, series in to_frame(data).items() if is_pandas(data, "DataFrame", "Series") else ():
            if to_tensor(series, name, torch.float64, allow_missing_labels=True)[1] is not None:
                raise ValueError(
                    f"Column '{name}' holds labels, but a Flow or a GAN models only numbers. Drop it, pass "
                    "it as the second argument of fit to condition on it, or use a VAE."
                )
        codec = cls(infer_schema(data, likelihood))
        codec.column_range = _compute_column_range(codec.encode(data).cpu(), codec.schema.is_table)
        return codec

    def fit_features(self, sample: Tensor, use_asinh: bool = True) -> None:
        """Estimate the parameters of the map to features.

        Args:
            sample: Encoded training rows.
            use_asinh: Whether the map may be nonlinear. For pixels it never is.
        """
        limits = self.column_range
        self.is_discrete, self.uses_asinh = bool(limits.step.any()), use_asinh and not limits.is_pixels
        x = sample[: _CONFIG.max_sample_rows].flatten(1).double()
        x = x + limits.step * (torch.rand_like(x) - 0.5)
        location, scale = compute_moments(x, pooled=limits.is_pixels)
        span = limits.maximum - limits.minimum
        scale = scale.where(scale > 0, span.where(span > 0, 1))
        mean, sd = torch.zeros_like(location), torch.ones_like(location)
        if self.uses_asinh:
            location, scale = _fit_asinh_parameters(x, location, scale)
            sd, mean = torch.std_mean(((x - location) / scale).asinh(), dim=0, correction=0)
        statistics = torch.stack([location, scale, mean, sd.where(sd > 0, 1), limits.step])
        self.register_buffer("statistics", statistics.view(torch.int64))

    @property
    def step(self) -> Tensor:
        """`column_range.step` on the codec's device, in the shape of a row."""
        return self.statistics.view(torch.float64)[4].view(self.schema.shape)

    def encode(self, data: Any) -> Tensor:
        """Validate data and convert it to one tensor. A missing cell is an error.

        Args:
            data: A table or an array like the fitted one.

        Returns:
            Encoded rows of shape (rows, *schema.shape).
        """
        rows = super().encode(data)
        for first_row, chunk in iterate_chunks(rows) if rows.is_floating_point() else ():
            if chunk.sum().isnan() and (is_missing := chunk.flatten(1).isnan()).any():
                cell = int(is_missing.any(0).int().argmax())
                indices = format_rows(is_missing[:, cell].nonzero()[:, 0] + first_row)
                raise ValueError(
                    f"{self.schema.describe_cell(cell)} is missing in {indices}, but a Flow or a GAN "
                    "requires complete rows. Drop them, or fill them with ppgen.VAE().fit(x).impute(x)."
                )
        return rows

    def dequantize(self, rows: Tensor) -> Tensor:
        """Add uniform noise of one step's width to each discrete cell.

        Args:
            rows: Encoded rows.

        Returns:
            Rows of the same shape, which `quantize` maps back to `rows`.
        """
        if not self.is_discrete:
            return rows
        return rows.double() + self.step * (torch.rand(rows.shape, device=rows.device).double() - 0.5)

    def quantize(self, rows: Tensor) -> Tensor:
        """Round each discrete cell to a multiple of its step.

        Args:
            rows: Continuous rows in the data's units.

        Returns:
            Rows of the same shape.
        """
        step = self.step
        return torch.where(step > 0, (rows / step).round() * step, rows) if self.is_discrete else rows

    def to_features(self, rows: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Standardize rows as `forward` does, without the log-determinant.

        Args:
            rows: Encoded rows of shape (..., *schema.shape).
            dtype: The dtype of the result. By default float64.

        Returns:
            Shape (..., cells).
        """
        return self(rows, dtype)[0]

    def forward(self, rows: Tensor, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
        """Standardize rows.

        Args:
            rows: Encoded rows x of shape (..., *schema.shape).
            dtype: The dtype of the results. By default float64.

        Returns:
            u of shape (..., cells), and log |det du/dx|, which broadcasts to shape (...).
        """
        location, scale, mean, sd, _ = self.statistics.view(torch.float64)
        u = ((rows.flatten(-len(self.schema.shape)).double() - location) / scale).to(dtype=dtype)
        log_abs_det = -(scale * sd).log().sum().to(u.dtype)
        if not self.uses_asinh:
            return u, log_abs_det
        log_abs_det = log_abs_det - u.hypot(u.new_ones(())).log().sum(-1)
        return (u.asinh() - mean.to(u.dtype)) / sd.to(u.dtype), log_abs_det

    def from_features(self, u: Tensor) -> Tensor:
        """Invert `to_features`.

        Args:
            u: Shape (..., cells).

        Returns:
            Unrounded float64 rows of shape (..., *schema.shape).
        """
        location, scale, mean, sd, _ = self.statistics.view(torch.float64)
        scaled = (u * sd.to(u.dtype) + mean.to(u.dtype)).clamp(-60, 60).sinh() if self.uses_asinh else u
        return torch.addcmul(location, scaled.double(), scale).unflatten(-1, self.schema.shape)


def _fit_asinh_parameters(x: Tensor, mean: Tensor, sd: Tensor) -> tuple[Tensor, Tensor]:
    """Search a grid for the location and scale that maximize each column's normal likelihood."""
    best_score, best_location, best_scale = -sd.log() + _CONFIG.min_asinh_gain, mean, 100 * sd
    windows = x.sort(dim=0).values.unfold(0, min(len(x), _CONFIG.quantile_rows), 1)
    levels = 0.0, 0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.98, 1.0
    quantiles = windows[[round(level * (len(windows) - 1)) for level in levels]].mean(-1)
    interdecile_range = quantiles[-3] - quantiles[2]
    unit = interdecile_range.where(interdecile_range > 0, sd)
    for scale in unit * x.new_tensor([0.003, 0.01, 0.03, 0.1, 0.2, 0.4, 1.0])[:, None]:
        for location in quantiles:
            u = (x - location) / scale
            score = -(u.asinh().std(0, correction=0) * scale).log() - 0.5 * u.square().log1p().mean(0)
            is_better = (score > best_score) & score.isfinite()
            best_score, best_scale = score.where(is_better, best_score), scale.where(is_better, best_scale)
            best_location = location.where(is_better, best_location)
    return best_location, best_scale


class UnstandardizedDistribution(dist.TorchDistribution):
    """The distribution of rows, in the data's units. Discrete cells are treated as continuous.

    Args:
        base: The distribution of the rows' features.
        codec: The map from rows to features.
        dtype: The dtype of features, samples and log-densities.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    has_rsample = True

    def __init__(self, base: dist.TorchDistribution, codec: NumericCodec, dtype: torch.dtype) -> None:
        self.base, self.codec, self.dtype = base, codec, dtype
        super().__init__(base.batch_shape, torch.Size(codec.schema.shape), validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        """All real rows."""
        return constraints.independent(constraints.real, len(self.event_shape))

    def expand(self, batch_shape: Any, _instance: Any = None) -> "UnstandardizedDistribution":
        """Broadcast the distribution.

        Args:
            batch_shape: The new batch shape.

        Returns:
            A distribution with that batch shape.
        """
        if tuple(batch_shape) == self.batch_shape:
            return self
        return UnstandardizedDistribution(self.base.expand(batch_shape), self.codec, self.dtype)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        """Draw differentiable rows in the data's units.

        Args:
            sample_shape: The leading dimensions of the result.

        Returns:
            Shape (*sample_shape, *batch_shape, *event_shape).
        """
        return self.codec.from_features(self.base.rsample(sample_shape)).to(self.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        """Evaluate the density in the data's units.

        Args:
            value: Rows x of shape (..., *event_shape).

        Returns:
            log p(u) + log |det du/dx|, of shape (...).
        """
        u, log_abs_det = self.codec(value, self.dtype)
        return self.base.log_prob(u) + log_abs_det
