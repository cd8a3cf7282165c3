"""Summary statistics of draws."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppgen.diagnostics.convergence import compute_convergence


def summarize_draws(
    draws: Mapping[str, Tensor],
    labels: Mapping[str, Sequence[str]],
    mass: float,
    chain_count: int | None = None,
) -> Any:
    """Tabulate the mean, sd, median and central interval of each entry of each site.

    Args:
        draws: The draws of each site, of shape (draws, ...).
        labels: For each site, a label for each entry of a flattened draw.
        mass: The probability of the central interval.
        chain_count: If the draws are this many chains end to end, R-hat and the ESSs are added.

    Returns:
        A DataFrame with one row per entry.
    """
    import pandas as pd

    levels = [(1 - mass) / 2, 0.5, (1 + mass) / 2]
    columns = ["mean", "sd", *(f"{100 * level:g}%" for level in levels)]
    columns += ["r_hat", "ess_bulk", "ess_tail"] if chain_count else []
    frames = []
    for name, tensor in draws.items():
        index = [f"{name}[{label}]" if tensor.dim() > 1 else name for label in labels[name]]
        entries = tensor.reshape(len(tensor), -1).T.double().contiguous().cpu().numpy()
        statistics = [entries.mean(1), entries.std(1, ddof=1), *np.quantile(entries, levels, axis=1)]
        if chain_count and len(entries):
            convergence = compute_convergence(torch.from_numpy(entries).T.unflatten(0, (chain_count, -1)))
            statistics += [
                convergence.r_hat.numpy(),
                convergence.bulk_ess.numpy().round(),
                convergence.tail_ess.numpy().round(),
            ]
        frames.append(pd.DataFrame(dict(zip(columns, statistics, strict=False)), index, columns))
    return pd.concat(frames) if frames else pd.DataFrame(columns=columns)
