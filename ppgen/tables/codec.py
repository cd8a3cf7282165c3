"""The conversions between a user's table or array, encoded rows, and a network's inputs."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from ppgen.data.tensors import is_pandas
from ppgen.storage import stored_attributes
from ppgen.tables.features import BLOCK_TYPES, compute_moments, to_one_hot
from ppgen.tables.schema import (
    LikelihoodSpec,
    Schema,
    infer_schema,
    iterate_chunks,
    summarize_values,
    to_frame,
    to_row_tensor,
)

# The features of a table, or of a vector of up to this size, include a missing-value indicator per cell.
_MAX_NARROW_CELLS = 128


@stored_attributes(blocks="likelihoods", permutation="order", inverse_permutation="undo")
class TableCodec(nn.Module):
    """Converts data to encoded rows and back, and encoded rows to features.

    Encoded rows are one tensor of shape (rows, *schema.shape) in the data's units, with codes for labels
    and NaN for missing cells. `fit` sees all the data, so that every label has a code; `fit_features`
    sees only training rows, so that no statistic depends on validation data.

        codec = TableCodec.fit(frame)
        rows = codec.encode(frame)
        codec.fit_features(rows[:1000])
        inputs, frame_again = codec.to_features(rows), codec.decode(rows)

    Args:
        schema: The description of the data.
    """

    #: A `ColumnBlock` for each likelihood in the schema.
    blocks: Any
    #: Sorts a row's cells by block.
    permutation: Tensor
    inverse_permutation: Tensor
    is_bernoulli: Tensor
    #: A scalar that tracks the module's floating-point dtype and device.
    one: Tensor

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.schema, self.is_grayscale = schema, schema.columns[0].is_grayscale
        self.is_narrow = len(schema.shape) == 1 and (schema.is_table or schema.size <= _MAX_NARROW_CELLS)

    @classmethod
    def fit(cls, data: Any, likelihood: LikelihoodSpec = "auto") -> Self:
        """Infer the schema of the data.

        Args:
            data: A DataFrame, a Series, or an array of shape (rows, ...).
            likelihood: A likelihood for all columns, or a mapping from column names. "auto" infers it.

        Returns:
            A codec that can encode and decode. `to_features` requires `fit_features` first.
        """
        return cls(infer_schema(data, likelihood))

    def fit_features(self, sample: Tensor) -> None:
        """Estimate the statistics that `to_features` uses, in torch's default dtype.

        Args:
            sample: Encoded training rows.
        """
        cells = self.schema.cells
        kinds = dict.fromkeys(cell.kind for cell in cells)
        groups = {kind: [index for index, cell in enumerate(cells) if cell.kind == kind] for kind in kinds}
        self._cell_counts = {kind: len(group) for kind, group in groups.items()}
        self.register_buffer("permutation", torch.tensor([i for group in groups.values() for i in group]))
        self.register_buffer("inverse_permutation", self.permutation.argsort())
        self.register_buffer("is_bernoulli", torch.tensor([cell.kind == "bernoulli" for cell in cells]))
        self.register_buffer("one", torch.ones(()))
        parts = self.split_blocks(self.to_float(sample))
        self.blocks = nn.ModuleList(
            BLOCK_TYPES[kind](part, [cells[index] for index in group], pooled=len(self.schema.shape) > 1)
            for (kind, group), part in zip(groups.items(), parts, strict=True)
        )

    def encode(self, data: Any) -> Tensor:
        """Validate data and convert it to one tensor. A table's columns are matched by name.

        Args:
            data: A table or an array like the fitted one.

        Returns:
            Encoded rows: float64 for a table. An array keeps its dtype and memory, even a memory map.
        """
        schema = self.schema
        if schema.is_table:
            if not is_pandas(data, "DataFrame", "Series"):
                raise TypeError(f"The model was fitted on a DataFrame. Pass one; got {type(data).__name__}.")
            frame = to_frame(data)
            if absent := [name for name in schema.kinds if name not in frame.columns]:
                raise ValueError(f"The data lacks column '{absent[0]}'. Add it, with NaN if it is unknown.")
            return torch.stack([column.encode(frame[column.name]) for column in schema.columns], dim=1)
        rows, (column,) = to_row_tensor(data), schema.columns
        if rows.shape[1:] != schema.shape:
            raise ValueError(
                f"Each row must have shape {schema.shape}, but the data has shape {tuple(rows.shape)}. "
                "The first dimension indexes rows, even if there is only one."
            )
        if self.is_grayscale and rows.is_floating_point() and summarize_values(rows)[1] > 1:
            rows = rows / 255  # grey levels that were cast to float to hold NaN
        elif rows.dtype is torch.uint8 and column.kind == "bernoulli" and not self.is_grayscale:
            rows = rows.view(torch.bool) if summarize_values(rows)[1] <= 1 else rows / 255
        for first_row, chunk in iterate_chunks(rows):
            column.check_support(chunk, first_row)
        return rows

    def decode(self, rows: Tensor, index: Any = None, cast: bool = True) -> Any:
        """Convert encoded rows to the data's container and units.

        Args:
            rows: Encoded rows.
            index: The index of the resulting DataFrame.
            cast: Whether to round and cast numbers to the data's dtypes. Pass False for means.

        Returns:
            A DataFrame if the codec was fitted on one, and otherwise a CPU tensor.
        """
        rows = rows.detach().cpu()
        if self.schema.is_table:
            import pandas as pd

            columns = zip(self.schema.columns, rows.T, strict=True)
            frame = pd.DataFrame(
                {
                    c.name: c.decode(cells) if cast or c.labels else cells.double().numpy()
                    for c, cells in columns
                }
            )
            return frame if index is None else frame.set_axis(index)
        dtype, rows = self.schema.columns[0].dtype, rows * (255 if self.is_grayscale else 1)
        if dtype.is_floating_point or not cast:
            return rows.to(dtype if dtype.is_floating_point else rows.dtype)
        limits = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        return rows.round().clamp(*map(float, limits)).to(dtype)

    def fill_missing(self, data: Any, row_mask: Tensor, estimates: Tensor | None) -> Any:
        """Replace the missing cells of the data.

        Args:
            data: A table or an array. It is not modified.
            row_mask: Selects the rows that have missing cells, shape (rows,).
            estimates: Encoded values for the selected rows, on the CPU, or None if there are none.

        Returns:
            A copy of `data` with the same index and observed cells.
        """
        if estimates is None:
            return copy.deepcopy(data)
        if self.schema.is_table:
            frame = to_frame(data).copy()
            for column, cells in zip(self.schema.columns, estimates.T, strict=True):
                frame[column.name] = column.fill_missing(frame[column.name], row_mask.numpy(), cells)
            return frame if data.ndim == 2 else frame.iloc[:, 0]
        rows = to_row_tensor(data).clone()
        estimates = estimates * (255 if self.is_grayscale and rows.nan_to_num(0).max() > 1 else 1)
        rows[row_mask] = torch.where(rows[row_mask].isnan(), estimates.to(rows), rows[row_mask])
        return rows.reshape(data.shape) if isinstance(data, Tensor) else rows.numpy().reshape(np.shape(data))

    def to_features(self, rows: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Compute a network's inputs: standardized numbers, one-hot labels and missing-value indicators.

        Args:
            rows: Encoded rows of shape (..., *schema.shape).
            dtype: The dtype of the result. By default the codec's.

        Returns:
            Shape (..., features).
        """
        x = self.to_float(rows)
        parts = [b.to_features(part) for b, part in zip(self.blocks, self.split_blocks(x), strict=True)]
        parts += [x.isnan().to(x.dtype)] if self.is_narrow else []
        return (parts[0] if len(parts) == 1 else torch.cat(parts, -1)).to(dtype=dtype)

    def to_points(self, rows: Tensor, reference: Tensor) -> Tensor:
        """Embed complete rows for Euclidean distances, independently of any model's likelihoods.

        Args:
            rows: Encoded rows.
            reference: Encoded rows whose mean and standard deviation standardize the numbers.

        Returns:
            Unclamped float64 points of shape (rows, dimensions), with labels one-hot.
        """
        is_pixels = len(self.schema.shape) > 1 or reference.dtype is torch.uint8
        mean, sd = compute_moments(reference.flatten(1), pooled=is_pixels, correction=1)
        points = (rows.flatten(1).double() - mean) / sd.where(sd > 0, 1)
        if not self.schema.is_table:
            return points
        parts = [
            to_one_hot(rows[:, index], len(column.labels), points.dtype)
            if column.labels
            else points[:, [index]]
            for index, column in enumerate(self.schema.columns)
        ]
        return torch.cat(parts, dim=1)

    def to_float(self, rows: Tensor) -> Tensor:
        """Cast encoded rows to the codec's dtype.

        Args:
            rows: Encoded rows.

        Returns:
            Floats of the same shape, with grey levels scaled to [0, 1].
        """
        floats = rows.to(self.one.dtype)
        return floats / 255 if self.is_grayscale and rows.dtype is torch.uint8 else floats

    def binarize(self, rows: Tensor) -> Tensor:
        """Draw an observation of 0 or 1 from the probability in each Bernoulli cell.

        Args:
            rows: Encoded rows.

        Returns:
            Floats of the same shape. Other cells and missing cells keep their values.
        """
        floats, count = self.to_float(rows), rows.numel()
        if "bernoulli" not in self._cell_counts or rows.dtype is torch.bool:
            return floats
        # The generator dominates the cost, so each 64-bit draw supplies 16 bits to each of four cells.
        words = torch.randint(-(2**63), 2**63 - 1, (-(-count // 4),), device=rows.device).view(torch.int32)
        bits = torch.cat([words, words >> 16]) & 0xFFFF  # Inductor does not vectorize int16
        uniform = (bits[:count].view(rows.shape) + 0.5) / 65536
        draws = (uniform < floats) + 0 * floats  # propagates NaN
        return draws if len(self.blocks) == 1 else torch.where(self.is_bernoulli, draws, floats)

    def split_blocks(self, rows: Tensor) -> Sequence[Tensor]:
        """Group cells by likelihood.

        Args:
            rows: Shape (..., *schema.shape).

        Returns:
            For each block, a tensor of shape (..., cells in the block).
        """
        flat, counts = rows.flatten(-len(self.schema.shape)), list(self._cell_counts.values())
        return [flat] if len(counts) == 1 else flat.index_select(-1, self.permutation).split(counts, -1)

    def merge_blocks(self, parts: Sequence[Tensor]) -> Tensor:
        """Invert `split_blocks`.

        Args:
            parts: For each block, a tensor of shape (..., cells in the block).

        Returns:
            Floats of shape (..., *schema.shape).
        """
        floats = [part.to(self.one.dtype) for part in parts]
        if len(floats) > 1:
            floats = [torch.cat(floats, -1).index_select(-1, self.inverse_permutation)]
        return floats[0].unflatten(-1, self.schema.shape)
