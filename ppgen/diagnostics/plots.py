"""Plots of the loss and the posterior of a fit."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

MAX_PLOTTED_SITES = 7


@dataclass(frozen=True)
class PlotConfig:
    """Limits that keep a panel about three inches wide legible.

    Attributes:
        max_loss_points: A longer loss curve is averaged in blocks, which also reduces its noise.
        max_chains: The traces of further chains would be indistinguishable.
        max_entries: The intervals of further entries of a site would overlap.
        max_ticks: Further tick labels would overlap.
        max_label_length: Longer labels are truncated, because they reduce the width of the axes.
    """

    max_loss_points: int = 500
    max_chains: int = 16
    max_entries: int = 60
    max_ticks: int = 12
    max_label_length: int = 16


_CONFIG = PlotConfig()


def plot_fit(
    losses: Tensor,
    validation: Mapping[int, float],
    draws: Mapping[str, Tensor],
    labels: Mapping[str, Sequence[str]],
    title: str,
    log_densities: Tensor | None = None,
) -> Any:
    """Plot the loss, and one panel for each of the first `MAX_PLOTTED_SITES` sites.

    Args:
        losses: The training loss, of shape (steps,).
        validation: The validation loss, by step.
        draws: The draws of each site, of shape (draws, ...).
        labels: For each site, a label for each entry of a flattened draw.
        title: The title of the figure.
        log_densities: The trace of each Markov chain, of shape (chains, draws), to plot in place of the loss.

    Returns:
        A matplotlib Figure.
    """
    import matplotlib.pyplot as plt

    sites = list(draws.items())[:MAX_PLOTTED_SITES]
    row_count = len(sites) // 4 + 1
    column_count = len(sites) // row_count + 1
    width = max(5, 3.2 * column_count)
    figure = plt.figure(figsize=(width, 2.8 * row_count + 0.4), layout="constrained")
    # Matplotlib's own wrapping would parse a name between dollar signs as mathtext.
    figure.suptitle(textwrap.fill(title, int(12 * width)), parse_math=False, fontsize="medium")
    axes = figure.add_subplot(row_count, column_count, 1)
    if log_densities is None:
        _plot_losses(axes, losses.double().numpy(), validation)
    else:
        axes.plot(log_densities[: _CONFIG.max_chains].T.cpu().numpy(), linewidth=0.5, alpha=0.6)
        axes.set(title="log density by chain", xlabel="draw")
    for index, (name, tensor) in enumerate(sites, start=2):
        axes = figure.add_subplot(row_count, column_count, index)
        _plot_site(axes, tensor.reshape(len(tensor), -1).double().cpu().numpy(), labels[name])
        axes.set_title(name, parse_math=False)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _plot_losses(axes: Any, losses: np.ndarray, validation: Mapping[int, float]) -> None:
    axes.set(title="loss", xlabel="step")
    steps = np.flatnonzero(np.isfinite(losses))
    if not len(steps):
        return
    blocks = np.array_split(steps, min(len(steps), _CONFIG.max_loss_points))
    means = np.array([losses[block].mean() for block in blocks])
    marker = "." if len(steps) < 30 else ""
    axes.plot([block.mean() + 1 for block in blocks], means, marker=marker, label="training")
    if validation:
        axes.plot(list(validation), list(validation.values()), label="validation")
        axes.legend(frameon=False)
    # The y-range excludes the first 10% of the losses, which are often orders of magnitude larger.
    late_losses = [*means[len(means) // 10 :], *list(validation.values())[len(validation) // 10 :]]
    low, high = np.nanmin(late_losses), np.nanmax(late_losses)
    if high > low:
        axes.set_ylim(low - 0.1 * (high - low), high + 0.5 * (high - low))
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.locator_params(axis="x", integer=True, nbins=5)


def _plot_site(axes: Any, draws: np.ndarray, labels: Sequence[str]) -> None:
    axes.locator_params(axis="x", nbins=4)
    if draws.shape[1] == 1:
        _plot_histogram(axes, draws[np.isfinite(draws)])
        return
    low, median, high = np.quantile(draws[:, : _CONFIG.max_entries], [0.05, 0.5, 0.95], axis=0)
    entry_count, description = len(median), "median and 90% interval"
    if np.isin(draws, (0, 1)).all():
        low = median = high = draws[:, :entry_count].mean(0)
        description = "probability of 1"
    errors = [median - low, high - median]
    axes.errorbar(median, range(entry_count), xerr=errors, fmt="o", ms=2.5, linewidth=1)
    ticks = range(0, entry_count, -(-entry_count // _CONFIG.max_ticks))
    axes.set_yticks(ticks, [labels[tick][: _CONFIG.max_label_length] for tick in ticks], parse_math=False)
    axes.set_ylim(entry_count - 0.5, -0.5)
    axes.set_xlabel(description + (f", first {entry_count}" if entry_count < draws.shape[1] else ""))


def _plot_histogram(axes: Any, draws: np.ndarray) -> None:
    values, counts = np.unique(draws, return_counts=True)
    if len(values) <= _CONFIG.max_ticks:  # The site is discrete, or a point estimate.
        axes.vlines(values, 0, counts, linewidth=6)
        axes.set_xticks(values, [f"{value:.4g}" for value in values])
        axes.margins(x=0.3)
    else:  # The range excludes outliers, which would put all other draws into one bin.
        axes.hist(draws, bins=30, range=np.quantile(draws, [0.003, 0.997]))
    axes.set(yticks=[], ylim=(0, None))
    axes.spines["left"].set_visible(False)
