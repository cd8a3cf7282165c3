"""Divergences and distances between distributions, or between sets of samples."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import Distribution, constraints, kl_divergence

from ppgen.data.tensors import is_pandas, to_tensor
from ppgen.data.validation import check_argument
from ppgen.diagnostics.sample_quality import compute_distances
from ppgen.locking import synchronized
from ppgen.runtime import disable_validation, use_seed

__all__ = ["Estimate", "js", "kl", "mmd", "wasserstein"]


@dataclass(frozen=True)
class DivergenceConfig:
    """Sample sizes of the estimators.

    Attributes:
        draw_count: The default for KL and JS, at which the standard error is 1% of the log ratio's sd.
        point_count: Pairwise computations are quadratic in memory. This is the number of points drawn from a
            distribution, and the block size of the MMD.
        max_transport_pairs: Exact optimal transport takes about 50 bytes for each pair of points.
        direction_count: Projections for the sliced Wasserstein distance; the error is 7% of their sd.
    """

    draw_count: int = 10_000
    point_count: int = 2000
    max_transport_pairs: int = 10**8
    direction_count: int = 200


_CONFIG = DivergenceConfig()


class Estimate(float):
    """A float with a standard error.

    Args:
        value: The estimate.
        error: Its standard error, which is zero for an exact value.
    """

    error: float

    def __new__(cls, value: float, error: float = 0.0) -> "Estimate":
        estimate = super().__new__(cls, value)
        estimate.error = error
        return estimate

    def __repr__(self) -> str:
        return f"{self:.6g} ± {self.error:.2g}" if self.error else super().__repr__()

    @classmethod
    def from_samples(cls, terms: Tensor) -> "Estimate":
        """Estimate an expectation by the sample mean.

        Args:
            terms: Independent draws, of shape (draws,).

        Returns:
            Their mean, with the error sd / sqrt(draws).
        """
        mean = float(terms.double().mean())
        return cls(mean, float(terms.double().std()) / len(terms) ** 0.5 if math.isfinite(mean) else 0.0)


@synchronized
@torch.no_grad()
def kl(
    p: Distribution, q: Distribution, draws: int = _CONFIG.draw_count, *, seed: int | None = 0
) -> Estimate:
    """Compute KL(p || q) = E_p[log p - log q]: in closed form if torch has one, otherwise by Monte Carlo.

    Args:
        p: A torch or Pyro distribution. A batch counts as one joint distribution.
        q: A distribution with the same shape as `p`.
        draws: The number of Monte Carlo draws.
        seed: The random seed. None uses the global generator.

    Returns:
        The divergence in nats, with its standard `error`.
    """
    _check_distributions(p, q)
    try:
        return Estimate(float(kl_divergence(p, q).sum()))
    except NotImplementedError:
        with use_seed(seed):
            return Estimate.from_samples(_sample_log_ratios(p, q, draws))


@synchronized
@torch.no_grad()
def js(
    p: Distribution, q: Distribution, draws: int = _CONFIG.draw_count, *, seed: int | None = 0
) -> Estimate:
    """Estimate the Jensen-Shannon divergence KL(p || m) / 2 + KL(q || m) / 2, with m = (p + q) / 2.

    Args:
        p: A torch or Pyro distribution. A batch counts as one joint distribution.
        q: A distribution with the same shape as `p`.
        draws: The number of Monte Carlo draws from each distribution.
        seed: The random seed. None uses the global generator.

    Returns:
        The divergence in nats, at most log 2, with its standard `error`.
    """
    _check_distributions(p, q)
    terms = []
    for first, second in ((p, q), (q, p)):
        with use_seed(seed):  # Common random numbers make the estimate symmetric in p and q.
            ratios = _sample_log_ratios(first, second, draws).double()
        terms.append(math.log(2) + F.logsigmoid(ratios))
    return Estimate.from_samples((terms[0] + terms[1]) / 2)


@synchronized
def wasserstein(a: Any, b: Any, p: float = 1, *, sliced: bool = False, seed: int | None = 0) -> Estimate:
    """Compute the Wasserstein distance, the minimum of E[|x - y|^p]^(1/p) over couplings of `a` and `b`.

    Args:
        a: Samples of shape (rows, ...), or a distribution, from which 2,000 are drawn.
        b: The same, with as many features per row as `a`.
        p: The order, at least 1.
        sliced: Whether to average the cost over random one-dimensional projections, which gives a lower
            bound. The exact distance is limited to 10,000 x 10,000 pairs, except in one dimension.
        seed: The random seed. None uses the global generator.

    Returns:
        The distance, with the standard `error` due to the projections.
    """
    check_argument("p", p, 1 <= p < math.inf, "finite and at least 1")
    import ot

    with use_seed(seed):
        x, y = _to_point_sets(a, b)
        directions = F.normalize(torch.randn(x.shape[1], _CONFIG.direction_count).to(x), dim=0)
    if x.shape[1] == 1:
        return Estimate(float(ot.wasserstein_1d(x.numpy(), y.numpy(), p=p)[0]) ** (1 / p))
    if not sliced:
        return Estimate(_solve_transport(x, y, p))
    x, y = x - x[0], y - x[0]  # projections would round away the variation beside a large offset
    chunks = (ot.wasserstein_1d((x @ u).numpy(), (y @ u).numpy(), p=p) for u in directions.split(10, dim=1))
    cost = Estimate.from_samples(torch.cat([torch.from_numpy(chunk) for chunk in chunks]))
    return Estimate(cost ** (1 / p), cost.error / p * cost ** (1 / p - 1) if cost else 0.0)


@synchronized
def mmd(a: Any, b: Any, bandwidth: float | None = None, *, seed: int | None = 0) -> Estimate:
    """Estimate the squared maximum mean discrepancy E k(x, x') + E k(y, y') - 2 E k(x, y).

    The kernel is k(x, y) = exp(-|x - y|^2 / (2 bandwidth^2)) (Gretton et al. 2012). Large samples are
    processed in blocks, in linear time.

    Args:
        a: Samples of shape (rows, ...), or a distribution, from which 2,000 are drawn.
        b: The same, with as many features per row as `a`.
        bandwidth: The kernel's length scale. The default is the median distance between points.
        seed: The random seed. None uses the global generator.

    Returns:
        An unbiased estimate, which can be negative by about its standard `error`.
    """
    check_argument("bandwidth", bandwidth, bandwidth is None or bandwidth > 0, "a positive number")
    with use_seed(seed):
        x, y = _to_point_sets(a, b)
    if min(len(x), len(y)) < 2:
        raise ValueError(f"a and b must each have at least 2 rows; got {len(x)} and {len(y)}.")
    if x.shape == y.shape and torch.equal(x, y):
        return Estimate(0.0)
    with use_seed(seed):
        x, y = x[torch.randperm(len(x))], y[torch.randperm(len(y))]
    distances = torch.pdist(torch.cat([x[:500], y[:500]]))
    bandwidth = bandwidth or float(distances[distances > 0].median().nan_to_num(1))
    block_count = min(math.ceil(max(len(x), len(y)) / _CONFIG.point_count), min(len(x), len(y)) // 2)
    pairs = zip(x.tensor_split(block_count), y.tensor_split(block_count), strict=True)
    estimates = [_estimate_block_mmd(*pair, bandwidth) for pair in pairs]
    values, variances = torch.tensor(estimates, dtype=torch.float64).T
    return Estimate(float(values.mean()), float(variances.sum().sqrt()) / block_count)


def _solve_transport(x: Tensor, y: Tensor, p: float) -> float:
    """Return the exact Wasserstein distance of order `p`, by the network simplex."""
    import ot

    if (pair_count := len(x) * len(y)) > _CONFIG.max_transport_pairs:
        raise ValueError(
            f"The exact distance is limited to {_CONFIG.max_transport_pairs:,} pairs of rows; got {len(x):,} "
            f"x {len(y):,}. Pass fewer rows, or sliced=True for a lower bound."
        )
    distances = compute_distances(x, y)
    while scale := float(distances.max()):
        costs = (distances / scale).pow_(p).numpy()
        distance = scale * float(ot.emd2([], [], costs, numItermax=2**62)) ** (1 / p)
        # The solver's tolerance is relative to the largest cost. An optimal plan has masses of at least
        # 1 / pair_count, so it uses no pair beyond this limit, and clamping those gains precision.
        limit = 2 * distance * pair_count ** (1 / p)
        if limit > scale * 1e-3 ** (1 / p):
            return distance
        distances.clamp_(max=limit)
    return 0.0


def _estimate_block_mmd(x: Tensor, y: Tensor, bandwidth: float) -> tuple[float, float]:
    """Return the U-statistic and its variance, whose second-order term dominates for equal distributions."""

    def compute_kernel(first: Tensor, second: Tensor) -> Tensor:
        return compute_distances(first, second).square_().mul_(-0.5 / bandwidth**2).exp_()

    cross_kernel = compute_kernel(x, y)
    value, variance = 0.0, 0.0
    for points, cross_means in ((x, cross_kernel.mean(1)), (y, cross_kernel.mean(0))):
        within_means = (compute_kernel(points, points).sum(1) - 1) / (len(points) - 1)
        value += float((within_means - cross_means).mean())
        variance += 4 * float((within_means - cross_means).var()) / len(points)
    centered = cross_kernel - cross_kernel.mean(0) - cross_kernel.mean(1, keepdim=True) + cross_kernel.mean()
    return value, variance + 2 * (1 / len(x) + 1 / len(y)) ** 2 * float(centered.square_().mean())


def _check_distributions(p: Any, q: Any) -> None:
    """Raise unless the density ratio of `p` and `q` is defined."""
    if not (isinstance(p, Distribution) and isinstance(q, Distribution)):
        types = f"{type(p).__name__} and {type(q).__name__}"
        raise TypeError(f"p and q must be distributions; got {types}. For samples use wasserstein or mmd.")
    p_shape, q_shape = (tuple(d.batch_shape + d.event_shape) for d in (p, q))
    if p_shape != q_shape:
        raise ValueError(f"p and q must have the same shape; got {p_shape} and {q_shape}.")
    supports = filter(None, map(_get_static_support, (p, q)))
    if len({support.is_discrete for support in supports}) > 1:
        raise ValueError("p and q must be both discrete or both continuous; got one of each.")


def _get_static_support(p: Distribution) -> Any:
    return None if constraints.is_dependent(p.support) else p.support


def _sample_log_ratios(p: Distribution, q: Distribution, draws: int) -> Tensor:
    """Return log p - log q at draws of p, of shape (draws,). It is inf outside the support of q."""
    x = p.sample(torch.Size([draws]))
    is_inside = torch.ones(draws, dtype=torch.bool, device=x.device)
    if support := _get_static_support(q):
        is_inside = support.check(x).reshape(draws, -1).all(1)
    ratios = torch.full((draws,), math.inf, dtype=torch.float64, device=x.device)
    if count := int(is_inside.sum()):
        with disable_validation():
            log_p, log_q = (d.log_prob(x[is_inside]).reshape(count, -1).double().sum(1) for d in (p, q))
        ratios[is_inside] = log_p - log_q
    return ratios


def _to_point_sets(a: Any, b: Any) -> tuple[Tensor, Tensor]:
    """Convert `a` and `b` to float64 CPU tensors of shape (rows, features)."""
    if is_pandas(a, "DataFrame") and is_pandas(b, "DataFrame"):
        if mismatched := set(a.columns) ^ set(b.columns):
            raise ValueError(f"a and b must have the same columns; only one has '{mismatched.pop()}'.")
        b = b[a.columns]
    point_sets = []
    for name, value in (("a", a), ("b", b)):
        rows = value.sample(torch.Size([_CONFIG.point_count])) if isinstance(value, Distribution) else value
        points, labels = to_tensor(rows, name, torch.float64)
        if labels is not None or not points.dim() or not points.numel() or not points.isfinite().all():
            raise ValueError(f"{name} must contain rows of finite numbers. Drop labels and missing values.")
        point_sets.append(points.detach().cpu().double().reshape(len(points), -1))
    x, y = point_sets
    if x.shape[1] != y.shape[1]:
        raise ValueError(f"a and b must have the same number of features; got {x.shape[1]} and {y.shape[1]}.")
    return x, y
