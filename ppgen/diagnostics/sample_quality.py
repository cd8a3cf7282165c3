"""Nearest-neighbor statistics that compare samples with real rows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ppgen.diagnostics.report import Report


@dataclass(frozen=True)
class SampleQualityConfig:
    """Thresholds on sample quality. `evaluate_samples` adds a margin for sampling error to each limit.

    Attributes:
        neighbor_count: The k of every k-nearest-neighbor statistic, as in Naeem et al. (2020).
        min_row_count: The baseline compares two halves of the rows, and each needs more than k of them.
        max_baseline_deficit: How far precision and recall may be below those of real against real rows,
            which are themselves below 1.
        max_two_sample_score: Midway between chance and perfect separation.
        max_copied_fraction: Above zero, because the statistic is a maximum over several radii.
    """

    neighbor_count: int = 5
    min_row_count: int = 20
    max_baseline_deficit: float = 0.1
    max_two_sample_score: float = 0.75
    max_copied_fraction: float = 0.15


_CONFIG = SampleQualityConfig()


@dataclass(frozen=True, repr=False)
class SampleQuality(Report):
    """The diagnosis of a flow or a GAN.

    Attributes:
        precision: The fraction of samples in the neighborhood of a real row.
        recall: The fraction of real rows with a sample in their neighborhood.
        two_sample_score: The accuracy of a classifier of samples against real rows; 0.5 is chance.
        copied_fraction: The excess fraction of training rows near a sample, or None without held-out rows.
        family_statistics: Statistics specific to the family, by label.
    """

    precision: float
    recall: float
    two_sample_score: float
    copied_fraction: float | None
    family_statistics: Mapping[str, float] = field(default_factory=dict)

    def _format_rows(self) -> dict[str, str]:
        rows = {"precision": self.precision, "recall": self.recall, "two-sample score": self.two_sample_score}
        all_rows = {**rows, "copied fraction": self.copied_fraction, **self.family_statistics}
        return {label: f"{value:.3f}" for label, value in all_rows.items() if value is not None}


def evaluate_samples(real: Tensor, samples: Tensor, splits: tuple[Tensor, Tensor] | None) -> SampleQuality:
    """Test samples for mode collapse, low precision and copying of the training rows.

    Args:
        real: Real rows, of shape (rows, features).
        samples: Generated rows, of shape (samples, features).
        splits: Training rows and held-out rows, for the test of copying. None skips that test.

    Returns:
        The statistics, with advice for each one that exceeds its limit.
    """
    row_count, min_count = len(real), _CONFIG.min_row_count
    if row_count < min_count:
        raise ValueError(f"diagnose requires at least {min_count} rows, preferably 1,000; got {row_count}.")
    precision, recall = compute_precision_recall(real, samples)
    score = compute_two_sample_score(real, samples)
    baseline_precision, baseline_recall = compute_precision_recall(*real[: row_count // 2 * 2].chunk(2))
    margin, advice, copied_fraction = 1 / math.sqrt(row_count), [], None
    if recall < baseline_recall - _CONFIG.max_baseline_deficit - margin:
        advice.append(
            f"Mode collapse: {1 - recall:.0%} of the real rows have no sample in their neighborhood; "
            f"expected {1 - baseline_recall:.0%}. Train for more steps, or with larger networks."
        )
    if precision < baseline_precision - _CONFIG.max_baseline_deficit - margin:
        advice.append(f"Low precision: {1 - precision:.0%} of samples are outliers. Train for more steps.")
    if not advice and score > _CONFIG.max_two_sample_score + margin:
        advice.append(f"The two-sample score is {score:.2f}; expected 0.5. Train for more steps.")
    if splits:
        copied_fraction = estimate_copied_fraction(samples, *splits)
        if copied_fraction > _CONFIG.max_copied_fraction + 1.2 * sum(1 / len(rows) for rows in splits) ** 0.5:
            advice.append(
                f"Copying: samples duplicate about {copied_fraction:.0%} of the training rows. Do not share "
                "them as synthetic data. Train for fewer steps, with smaller networks, or on more rows."
            )
    return SampleQuality(tuple(advice), precision, recall, score, copied_fraction)


def compute_distances(a: Tensor, b: Tensor) -> Tensor:
    """Compute Euclidean distances, to 8 digits at any offset.

    Args:
        a: Points of shape (m, features).
        b: Points of shape (n, features).

    Returns:
        Distances of shape (m, n).
    """
    a, b = a.double(), b.double()
    center = a.mean(0)
    distances = torch.cdist(a - center, b - center)
    # cdist expands |a - b|^2 into a matrix product, which cancels for pairs much closer than their norm.
    pairs = (distances < 1e-4 * (a - center).norm(dim=1, keepdim=True)).nonzero()
    for chunk in pairs.split(max(1, 2**22 // a.shape[1])):
        rows, columns = chunk.T
        distances[rows, columns] = (a[rows] - b[columns]).norm(dim=1)
    return distances


def compute_precision_recall(real: Tensor, samples: Tensor) -> tuple[float, float]:
    """Compute the precision of Kynkäänniemi et al. (2019) and the coverage of Naeem et al. (2020).

    A neighborhood is the ball around a real row that extends to its k-th nearest real row, so outlying
    samples raise neither statistic.

    Args:
        real: Real rows, of shape (rows, features).
        samples: Generated rows, of shape (samples, features).

    Returns:
        The fraction of samples inside a neighborhood, and the fraction of neighborhoods that contain one.
    """
    radii = _select_kth_distance(_compute_self_distances(real))
    is_inside = compute_distances(real, samples) <= radii[:, None] + 1e-6
    return float(is_inside.any(0).double().mean()), float(is_inside.any(1).double().mean())


def compute_two_sample_score(real: Tensor, samples: Tensor) -> float:
    """Classify each point as real or generated by the majority of its k nearest neighbors.

    Args:
        real: Real rows, of shape (rows, features).
        samples: Generated rows, of shape (samples, features). The longer input is truncated.

    Returns:
        The leave-one-out accuracy, which is 0.5 for equal distributions.
    """
    count = min(len(real), len(samples))
    order = torch.randperm(2 * count, device=real.device)  # Shuffling makes tie-breaking unbiased.
    points, is_real = torch.cat([real[:count], samples[:count]])[order], order < count
    neighbors = _compute_self_distances(points).topk(_CONFIG.neighbor_count, largest=False).indices
    return float(((is_real[neighbors].double().mean(1) > 0.5) == is_real).double().mean())


def estimate_knn_divergence(real: Tensor, samples: Tensor) -> float:
    """Estimate (KL(p || q) + KL(q || p)) / features from k-nearest-neighbor distances (Pérez-Cruz 2008).

    Args:
        real: Draws of p, of shape (rows, features).
        samples: Draws of q, of shape (samples, features).

    Returns:
        The estimate, in nats per feature.
    """

    def estimate_kl(points: Tensor, cross_distances: Tensor) -> float:
        within_radii = _select_kth_distance(_compute_self_distances(points))
        return float(((_select_kth_distance(cross_distances) + 1e-3) / (within_radii + 1e-3)).log().mean())

    distances = compute_distances(real, samples)
    return estimate_kl(real, distances) + estimate_kl(samples, distances.T)


def estimate_copied_fraction(samples: Tensor, training: Tensor, held_out: Tensor) -> float:
    """Estimate the fraction of the training rows that the samples duplicate.

    Args:
        samples: Generated rows, of shape (samples, features).
        training: Training rows, of shape (m, features).
        held_out: Held-out rows, of shape (n, features).

    Returns:
        The fraction of training rows with a sample within a radius, minus that of held-out rows, maximized
        over several radii and clamped at zero.
    """
    distances = [compute_distances(rows, samples).amin(1) for rows in (training, held_out)]
    radii = distances[1].quantile(distances[1].new_tensor([0.02, 0.1, 0.25, 0.5])) - 1e-6
    fractions = [(nearest[:, None] < radii).double().mean(0) for nearest in distances]
    return max(0.0, float((fractions[0] - fractions[1]).max()))


def _compute_self_distances(points: Tensor) -> Tensor:
    """Return pairwise distances with an infinite diagonal, so that no point is its own neighbor."""
    return compute_distances(points, points).fill_diagonal_(math.inf)


def _select_kth_distance(distances: Tensor) -> Tensor:
    return distances.topk(min(_CONFIG.neighbor_count, distances.shape[1] - 1), largest=False).values[:, -1]
