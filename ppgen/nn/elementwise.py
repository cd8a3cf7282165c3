"""Monotonically increasing scalar maps, parameterized by a network. Zero parameters give the identity."""

from dataclasses import dataclass

import torch
from torch import Tensor, lerp

# Bounds a layer's log-scales, log bin sizes and log-slopes, so that no weights make it singular.
_MAX_LOG_SCALE = 3.0


def soft_clamp(log_scale: Tensor) -> Tensor:
    """Bound log-scales smoothly: limit * tanh(log_scale / limit).

    Args:
        log_scale: Unconstrained values, of any shape.

    Returns:
        Values in (-limit, limit), of the same shape.
    """
    return _MAX_LOG_SCALE * torch.tanh(log_scale / _MAX_LOG_SCALE)


class Affine:
    """y = exp(a) x + b, with parameters (b, a) and `a` soft-clamped."""

    parameter_count = 2

    def __call__(self, x: Tensor, parameters: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        """Apply the map or its inverse.

        Args:
            x: Shape (..., columns).
            parameters: Unconstrained, of shape (parameter_count, ..., columns).
            inverse: Whether to apply the inverse.

        Returns:
            The mapped value and the log of its derivative, each of shape (..., columns).
        """
        shift, log_scale = parameters.unbind()
        log_scale = soft_clamp(log_scale)
        if inverse:
            return (x - shift) / log_scale.exp(), -log_scale
        return torch.addcmul(shift, x, log_scale.exp()), log_scale


@dataclass(frozen=True)
class Spline:
    """A rational-quadratic spline on [-bound, bound], and the identity outside.

    At the fraction t of a bin from (x0, y0) to (x1, y1), with mean slope s and slopes d0
    and d1 at its knots,

        y = y0 + (y1 - y0) (s t^2 + d0 t (1 - t)) / (s + (d0 + d1 - 2 s) t (1 - t)).

    Durkan et al. (2019), "Neural Spline Flows". Pyro's version indexes by masks, which cannot be
    compiled, and subtracts large terms. Here each quadratic is an interpolation of positive numbers.

    Attributes:
        bins: The number of bins.
        bound: The half-width of the spline's interval.
    """

    bins: int
    bound: float

    @property
    def parameter_count(self) -> int:
        """The parameters per column: a width and a height for each bin, and a slope for each inner knot."""
        return 3 * self.bins - 1

    def __call__(self, x: Tensor, parameters: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        """Apply the map or its inverse.

        Args:
            x: Shape (..., columns).
            parameters: Unconstrained, of shape (parameter_count, ..., columns).
            inverse: Whether to apply the inverse.

        Returns:
            The mapped value and the log of its derivative, each of shape (..., columns).
        """
        interval_length = 2 * self.bound
        position = (x / interval_length + 0.5).clamp(0, 1)
        x0, y0, d0, x1, y1, d1 = self._select_bin(position, parameters, inverse)
        width, height = x1 - x0, y1 - y0
        s = height / width
        t = _solve_bin_fraction((position - y0) / height, s, d0, d1) if inverse else (position - x0) / width

        left_slope, right_slope = lerp(d0, s, t), lerp(s, d1, t)
        denominator = lerp(right_slope, left_slope, t)
        log_slope = (lerp(left_slope, right_slope, t) * (s / denominator).square()).log()
        # Both y - x and the log-slope are exactly zero at the bounds, so the tails need no branch.
        offset = lerp(y0, y1, t * left_slope / denominator) - lerp(x0, x1, t)
        if inverse:
            return x.sub(offset, alpha=interval_length), -log_slope
        return x.add(offset, alpha=interval_length), log_slope

    def _select_bin(self, position: Tensor, parameters: Tensor, inverse: bool) -> tuple[Tensor, ...]:
        """Return x, y and slope of the two knots around `position`, on the unit square."""
        log_sizes, log_slopes = soft_clamp(parameters.contiguous()).split(2 * self.bins)
        edges = log_sizes.exp().unflatten(0, (2, self.bins)).cumsum(1)
        inner_edges, total = edges.split([self.bins - 1, 1], dim=1)
        knots = torch.cat([inner_edges / total, log_slopes[None]])

        # Sums against a one-hot vector compile to faster code than a gather.
        index = (position >= knots[1 if inverse else 0]).sum(0)
        bin_indices = torch.arange(self.bins, device=index.device).view(-1, *[1] * index.dim())
        one_hot = (index == bin_indices).to(knots.dtype)
        # The boundary knots are omitted and so sum to zero, which is correct except for the last x and y.
        x0, y0, log_d0 = (knots * one_hot[1:]).sum(1).unbind()
        x1, y1, log_d1 = (knots * one_hot[:-1]).sum(1).unbind()
        is_last = one_hot[-1]
        return x0, y0, log_d0.exp(), x1 + is_last, y1 + is_last, log_d1.exp()


def _solve_bin_fraction(height_fraction: Tensor, s: Tensor, d0: Tensor, d1: Tensor) -> Tensor:
    """Return the t at which a bin reaches the fraction h = `height_fraction` of its height.

    The odds r = t / (1 - t) solve (1 - h) s r^2 + b r - h s = 0. The discriminant is a sum of
    non-negative terms, so rounding cannot make it negative.
    """
    b = lerp(d0, -d1, height_fraction)
    two_s = 2 * s
    scaled_fraction = two_s * height_fraction
    root = torch.addcmul(b.square(), scaled_fraction, two_s - scaled_fraction).sqrt()
    return (scaled_fraction + (root - b)) / two_s.add(root, alpha=2)


Elementwise = Affine | Spline
