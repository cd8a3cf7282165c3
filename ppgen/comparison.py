"""`ppgen.compare`: evaluation of several fitted families on the same held-out rows."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppgen import divergences
from ppgen.data.tensors import take_rows
from ppgen.diagnostics.family_plots import plot_samples
from ppgen.diagnostics.sample_quality import compute_precision_recall, compute_two_sample_score
from ppgen.families.family import Family
from ppgen.locking import synchronized
from ppgen.runtime import use_seed
from ppgen.tables.codec import TableCodec

_BASELINE_NAME = "real data"


@dataclass(frozen=True)
class _ComparisonConfig:
    #: Nearest-neighbor metrics are mostly noise on smaller sets.
    min_points: int = 20
    #: Bounds the cost of the distances, which is at least quadratic.
    max_points: int = 2000
    #: Bounds the cost of importance sampling.
    max_likelihood_rows: int = 5000


_CONFIG = _ComparisonConfig()


@synchronized
def compare(
    families: Mapping[str, Family], x: Any, context: Any = None, *, particles: int = 200, seed: int | None = 0
) -> Any:
    """Evaluate fitted families on held-out rows.

    Each family's samples, and a second set of real rows as a baseline, are compared with up to 2,000 rows
    in standardized units. The log-likelihood is a mean over up to 5,000 rows, and ranks only the families
    that share a `measure`.

    Args:
        families: Fitted families by name, all with the same columns.
        x: Held-out rows. Incomplete rows are ignored.
        context: The context or label of each row, for the families that were fitted with one.
        particles: The particles of a log-likelihood that is a lower bound.
        seed: The seed, or None for the global generator.

    Returns:
        A DataFrame of metrics, with a row for each family and the row "real data".
    """
    import pandas as pd

    with use_seed(seed):
        codec = _select_codec(families)
        rows = codec.encode(x).cpu()
        order = torch.randperm(len(rows))
        complete = order[~rows.flatten(1).isnan().any(1)[order]] if rows.is_floating_point() else order
        count = min(len(complete) // 2, _CONFIG.max_points)
        if count < _CONFIG.min_points:
            raise ValueError(
                f"x must have at least {2 * _CONFIG.min_points} complete rows, ideally 4,000; "
                f"got {len(complete)}."
            )
        reference, baseline_indices = rows[complete[: 2 * count]], complete[count : 2 * count]
        real, baseline = codec.to_points(reference, reference).split(count)
        scored = complete[: _CONFIG.max_likelihood_rows]
        table = {}
        for name, family in families.items():
            samples = codec.encode(
                family.sample(count, *_select_context(family, x, context, baseline_indices))
            )
            scored_context = _select_context(family, x, context, scored)
            table[name] = _compute_likelihood(family, take_rows(x, scored), scored_context, particles)
            table[name] |= _compute_distances(real, codec.to_points(samples, reference))
        table[_BASELINE_NAME] = {"bound": "none"} | _compute_distances(real, baseline)
    frame = pd.DataFrame.from_dict(table, orient="index")
    measures = {name: (f.takes_context, _get_column_measures(f)) for name, f in families.items() if f.measure}
    groups = pd.Series({name: list(measures.values()).index(m) for name, m in measures.items()}, dtype=float)
    frame.insert(3, "rank", frame["log_likelihood"].groupby(groups).rank(ascending=False).astype("Int64"))
    return frame


@synchronized
def plot_comparison(
    families: Mapping[str, Family], x: Any, context: Any = None, *, seed: int | None = 0
) -> Any:
    """Plot each family's samples beside real rows.

    Args:
        families: Fitted families by name, all with the same columns.
        x: Real rows, of which up to 2,000 are shown.
        context: The context or label of each row, for the families that were fitted with one.
        seed: The seed, or None for the global generator.

    Returns:
        A matplotlib Figure.
    """
    with use_seed(seed):
        codec = _select_codec(families)
        rows = codec.encode(x).cpu()
        indices = torch.randperm(len(rows))[: _CONFIG.max_points]
        samples = {
            str(name): codec.encode(
                family.sample(len(indices), *_select_context(family, x, context, indices))
            )
            for name, family in families.items()
        }
    return plot_samples(codec.schema, rows[indices], samples)


def _select_codec(families: Mapping[str, Family]) -> TableCodec:
    """Check that the families model the same columns, and return a codec for all their samples."""
    if not isinstance(families, Mapping) or not families or _BASELINE_NAME in families:
        raise TypeError('Pass the families by name, as in ppgen.compare({"vae": vae, "flow": flow}, x).')
    layouts = {}
    for name, family in families.items():
        if not isinstance(family, Family):
            raise TypeError(f"'{name}' is a {type(family).__name__}. Pass a fitted VAE, Flow or GAN.")
        layouts[name] = family.schema.shape, set(family.schema.kinds)
        if layouts[name] != next(iter(layouts.values())):
            raise ValueError(
                f"'{name}' and '{next(iter(layouts))}' were fitted on different columns or shapes."
            )
    # Gaussian columns accept any finite number, so prefer the schema that has the most.
    schemas = (family.schema for family in families.values())
    return TableCodec(max(schemas, key=lambda schema: list(schema.kinds.values()).count("gaussian")))


def _get_column_measures(family: Family) -> dict[Any, str]:
    names = family.schema.kinds if family.schema.is_table else itertools.count()
    return dict(zip(names, family.measure, strict=False))


def _select_context(family: Family, x: Any, context: Any, indices: Tensor) -> list[Any]:
    """Return the context of some rows of x, as the further arguments of the family's methods."""

    def select_rows(values: Any) -> Any:
        if isinstance(values, Mapping):
            return {name: select_rows(column) for name, column in values.items()}
        return take_rows(values, indices) if np.shape(values)[:1] == np.shape(x)[:1] else values

    if not family.takes_context or context is None:
        return []
    context = family._align_context(context, x)
    family._encode_context(context, np.shape(x)[0])  # rejects a context of another length
    return [select_rows(list(context) if isinstance(context, tuple) else context)]


def _compute_likelihood(family: Any, x: Any, context: list[Any], particles: int) -> dict[str, Any]:
    if family.log_prob_kind == "none":
        return {"log_likelihood": math.nan, "bound": "none", "measure": None}
    kinds = sorted(set(family.measure))
    measure = ", ".join(f"{family.measure.count(kind)} {kind}" for kind in kinds) if kinds[1:] else kinds[0]
    return {
        "log_likelihood": float(family.log_prob(x, *context, particles=particles).double().mean()),
        "bound": family.log_prob_kind,
        "measure": measure + (" given the context" if context else ""),
    }


def _compute_distances(real: Tensor, samples: Tensor) -> dict[str, Any]:
    precision, recall = compute_precision_recall(real, samples)
    return {
        "wasserstein": float(divergences.wasserstein(real, samples)),
        "mmd": float(divergences.mmd(real, samples)),
        "precision": precision,
        "recall": recall,
        "two_sample_score": compute_two_sample_score(real, samples),
    }
