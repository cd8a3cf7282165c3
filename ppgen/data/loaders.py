"""Reading each row of a `DataLoader` exactly once per epoch."""

import copy
from collections.abc import Sized
from typing import Any

from torch.utils.data import DataLoader, IterableDataset


def make_exhaustive(batches: Any) -> Any:
    """Override the settings with which a `DataLoader` would drop or repeat rows.

    Args:
        batches: A re-iterable of batches. It is not modified.

    Returns:
        A copy of a `DataLoader`, or any other re-iterable unchanged.

    Raises:
        ValueError: If the loader's sampler draws with replacement, or draws only some of the rows.
    """
    if not isinstance(batches, DataLoader):
        return batches
    loader = _copy_without_drop_last(batches, batches.dataset)
    # Persistent workers share one iterator, but several epochs may be open at a time.
    vars(loader)["persistent_workers"] = False
    if isinstance(loader.dataset, IterableDataset):
        # Each worker iterates over the whole dataset, unless the dataset shards itself.
        loader.num_workers = min(loader.num_workers, 1)
    return loader


def _copy_without_drop_last(node: Any, dataset: Any) -> Any:
    """Copy a loader or a sampler, with the samplers that it wraps. Loaders reject `setattr`."""
    row_count = len(dataset) if isinstance(dataset, Sized) else None
    draw_count, has_replacement = getattr(node, "num_samples", row_count), getattr(node, "replacement", False)
    if has_replacement or draw_count != row_count:
        raise ValueError(
            f"The DataLoader's sampler must yield each of the {row_count} rows once; got a "
            f"{type(node).__name__} with num_samples={draw_count} and replacement={has_replacement}. Use "
            "shuffle=True, on a Subset or on resampled rows if those are the data."
        )
    overrides: dict[str, Any] = {
        name: _copy_without_drop_last(sampler, dataset)
        for name in ("sampler", "batch_sampler")
        if (sampler := getattr(node, name, None)) is not None
    }
    if getattr(node, "drop_last", False):
        overrides["drop_last"] = False
    if overrides:
        node = copy.copy(node)
        vars(node).update(overrides)
    return node
