"""Plots of the samples, reconstructions and latents of a fitted family."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from ppgen.diagnostics.collapse import compute_gaussian_kl
from ppgen.tables.schema import Schema

_GRID_SIZE = 6


def plot_autoencoder(
    schema: Schema,
    rows: Tensor,
    reconstructions: Tensor,
    samples: Tensor,
    q: dist.Normal,
    colors: Sequence[Any] | None,
) -> Any:
    """Plot an autoencoder's samples, reconstructions, latent space and KL by latent.

    Args:
        schema: The schema of the data.
        rows: Encoded rows, of shape (rows, *schema.shape).
        reconstructions: The reconstructions of `rows`, of the same shape.
        samples: Generated rows, of shape (samples, *schema.shape).
        q: q(z|x) for `rows`, with batch shape (rows, latent).
        colors: A label for each row, which sets its color in the latent space.

    Returns:
        A matplotlib Figure with four panels.
    """
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(2, 2, figsize=(9, 8), layout="constrained")
    (sample_axes, reconstruction_axes), (latent_axes, kl_axes) = axes
    if shape := _infer_image_shape(schema):
        pairs = torch.stack([rows, reconstructions], dim=1).flatten(0, 1)
        _plot_image_grid(sample_axes, samples, shape, "samples")
        _plot_image_grid(reconstruction_axes, pairs, shape, "rows, each beside its reconstruction")
    else:
        outputs = {"samples": samples, "reconstructions": reconstructions}
        for panel, (title, generated) in zip(axes[0], outputs.items(), strict=True):
            _plot_features(panel, schema, _rank_features(schema)[:2], rows, generated, title)
            _add_legend(panel)
    kl = compute_gaussian_kl(q).mean(0).cpu()
    _plot_latents(latent_axes, q.loc.cpu(), kl.argsort(descending=True)[:2].tolist(), colors)
    kl_axes.bar(range(len(kl)), kl)
    kl_axes.set(title="KL by latent", xlabel="latent", ylabel="nats")
    kl_axes.locator_params(axis="x", integer=True)
    for panel in figure.axes:
        panel.spines[["top", "right"]].set_visible(False)
    return figure


def plot_samples(
    schema: Schema,
    real: Tensor,
    samples: Mapping[str, Tensor],
    density: Callable[[Tensor], Tensor] | None = None,
) -> Any:
    """Plot samples against the data: images in grids, and other rows as histograms and a scatter plot.

    Args:
        schema: The schema of the data.
        real: Encoded rows, of shape (rows, *schema.shape). There may be none.
        samples: Generated rows of shape (samples, *schema.shape), by title.
        density: Maps points of shape (points,) or (points, 2) to densities of shape (points,). It is
            plotted if a row has one or two features.

    Returns:
        A matplotlib Figure.
    """
    import matplotlib.pyplot as plt

    if shape := _infer_image_shape(schema):
        image_sets = {**({"data": real} if len(real) else {}), **samples}
        size = 4 * len(image_sets), 4.5
        figure, axes = plt.subplots(1, len(image_sets), figsize=size, layout="constrained", squeeze=False)
        for panel, (title, images) in zip(axes[0], image_sets.items(), strict=True):
            _plot_image_grid(panel, images, shape, title)
        return figure
    indices = _rank_features(schema)[:4]
    feature_sets = [[index] for index in indices] + ([indices[:2]] if len(indices) > 1 else [])
    row_count, column_count = len(samples), len(feature_sets)
    size = 3 * column_count + 1, 3 * row_count
    figure, axes = plt.subplots(row_count, column_count, figsize=size, layout="constrained", squeeze=False)
    for panels, (title, generated) in zip(axes, samples.items(), strict=True):
        for panel, features in zip(panels, feature_sets, strict=True):
            _plot_features(panel, schema, features, real, generated, title)
            if density and len(features) == schema.size:
                _plot_density(panel, density, len(features))
        _add_legend(panels[0])
    return figure


def _plot_density(axes: Any, density: Callable[[Tensor], Tensor], dim_count: int) -> None:
    limits = axes.get_xlim(), axes.get_ylim()
    ticks = [torch.linspace(low, high, 150, dtype=torch.float64) for low, high in limits]
    if dim_count == 1:
        axes.plot(ticks[0], density(ticks[0]), color="black", linewidth=1)
    else:
        densities = density(torch.cartesian_prod(*ticks)).view(150, 150).T
        axes.contour(*ticks, densities, levels=6, colors="black", linewidths=0.6)


def _infer_image_shape(schema: Schema) -> tuple[int, ...] | None:
    """Return a row's shape as an image, or None. A flat row is an image if its size is a square."""
    side = math.isqrt(schema.size)
    if len(schema.shape) in (2, 3):
        return schema.shape
    is_square = not schema.is_table and side >= 8 and side * side == schema.size
    return (side, side) if is_square else None


def _plot_image_grid(axes: Any, images: Tensor, shape: tuple[int, ...], title: str) -> None:
    images = images[: _GRID_SIZE**2].reshape(-1, *shape).float().cpu()
    if len(shape) == 2 or shape[2] >= shape[0]:  # imshow expects the channels in the last dimension.
        images = images[..., None] if len(shape) == 2 else images.movedim(1, -1)
    images = images if images.shape[-1] == 3 else images[..., :1]
    pixels = images[~images.isnan()]
    tiles = torch.zeros(_GRID_SIZE**2, *images.shape[1:])
    tiles[: len(images)] = (images - pixels.min()) / (pixels.max() - pixels.min()).clamp(min=1e-12)
    tiled = tiles.unflatten(0, (_GRID_SIZE, _GRID_SIZE)).transpose(1, 2).flatten(0, 1).flatten(1, 2)
    axes.imshow(tiled.squeeze(-1), cmap="gray_r")
    axes.set_title(title, parse_math=False)
    axes.axis("off")


def _rank_features(schema: Schema) -> list[int]:
    """Return the feature indices, with categorical and binary features last."""
    cells = schema.cells
    return sorted(range(len(cells)), key=lambda index: cells[index].kind in ("categorical", "bernoulli"))


def _plot_features(
    axes: Any, schema: Schema, indices: list[int], real: Tensor, generated: Tensor, title: str
) -> None:
    """Plot a histogram of one feature, or a scatter plot of two. The range excludes outliers."""
    series = [("data", real, "C0")] * (len(real) > 0) + [(title, generated, "C1")]
    columns = [values.flatten(1)[:, indices].double().cpu() for _, values, _ in series]
    low, high = torch.cat(columns).nanquantile(torch.tensor([0.002, 0.998], dtype=torch.float64), dim=0)
    margin = (0.05 * (high - low)).where(high > low, 0.5)
    ranges = torch.stack([low - margin, high + margin], dim=1).tolist()
    for (label, _, color), values in zip(series, columns, strict=True):
        if len(indices) == 1:
            observed = values[~values.isnan()].numpy()
            axes.hist(observed, bins=40, range=ranges[0], alpha=0.5, density=True, label=label, color=color)
        else:
            axes.scatter(*values.T, s=6, alpha=0.5, linewidths=0, label=label, color=color)
    for axis, limits, index in zip("xy", ranges, indices, strict=False):
        name = str(schema.columns[index].name) if schema.is_table else f"column {index}"
        getattr(axes, f"set_{axis}label")(name, parse_math=False)
        axes.set(**{f"{axis}lim": limits})
    axes.spines[["top", "right"]].set_visible(False)


def _add_legend(axes: Any) -> None:
    for text in axes.legend(framealpha=0.7, edgecolor="none", markerscale=2, fontsize="small").get_texts():
        text.set_parse_math(False)


def _plot_latents(axes: Any, means: Tensor, indices: list[int], colors: Sequence[Any] | None) -> None:
    x = means[:, indices[0]]
    y = means[:, indices[1]] if len(indices) > 1 else torch.arange(len(means))
    labels = [str(color.item() if isinstance(color, Tensor) else color) for color in colors or [""] * len(y)]
    for label in sorted(set(labels)):
        mask = torch.tensor([row_label == label for row_label in labels])
        axes.scatter(x[mask], y[mask], s=8, linewidths=0, label=label)
    ylabel = f"latent {indices[1]}" if len(indices) > 1 else "row"
    axes.set(title="latent space", xlabel=f"latent {indices[0]}", ylabel=ylabel)
    if 1 < len(set(labels)) <= 12:
        _add_legend(axes)
