"""Natural-gradient ascent on the ELBO of a Gaussian.

In the Gaussian's whitened coordinates, Stein's lemma gives the target's mean curvature from gradients at
the draws, H = -E[grad eps^T]. The natural gradient is then the Newton step, which is invariant to scales
and correlations. Unlike a search for the mode, it does not diverge into the funnel of a hierarchy.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ppgen.inference.automatic.config import SEARCH_CONFIG
from ppgen.nn.triangular import Gaussian
from ppgen.program.log_density import LogDensity


def sample_whitened_noise(pair_count: int, dim: int, rank: int) -> Tensor:
    """Draw antithetic noise whose averages are exact for a Gaussian target of the given `rank`.

    Args:
        pair_count: The number of antithetic pairs; more than `rank`.
        dim: The number of coordinates.
        rank: The number of leading coordinates that are exactly uncorrelated with all others.

    Returns:
        Shape (2 * pair_count, dim), with exactly zero means and unit variances.
    """
    noise = torch.randn(pair_count, dim, dtype=torch.float64)
    basis = torch.linalg.qr(noise[:, :rank]).Q
    residual = noise[:, rank:] - basis @ (basis.T @ noise[:, rank:])
    noise = math.sqrt(pair_count) * torch.cat([basis, residual / residual.norm(dim=0)], dim=1)
    return torch.cat([noise, -noise]).to(torch.get_default_dtype())


@dataclass(frozen=True)
class ElboEstimate:
    """The ELBO of a Gaussian and the target's gradients, on fixed noise."""

    gaussian: Gaussian
    #: Shape (draws, dim).
    noise: Tensor
    #: Minus infinity if the density or its gradient is not finite at some draw.
    elbo: float
    #: In whitened coordinates, shape (draws, dim).
    gradients: Tensor
    #: The step size that the next line search doubles and starts from; 0 once the ascent has converged.
    step_size: float = 1.0


def estimate_elbo(
    density: LogDensity, gaussian: Gaussian, noise: Tensor, parameters: Sequence[Tensor] = ()
) -> ElboEstimate:
    """Estimate E_q[log p] + H[q].

    Args:
        density: The target, log p.
        gaussian: The approximation, q.
        noise: Standard normal draws, shape (draws, dim).
        parameters: Tensors whose `grad` accumulates the gradient of log p summed over the draws.

    Returns:
        The estimate.
    """
    draws, log_abs_det = gaussian.from_noise(noise)
    log_probs, gradients = density.value_and_grad(draws, parameters)
    gradients = gaussian.pull_back(gradients)
    noise_entropy = 0.5 * density.dim * math.log(2 * math.pi * math.e)
    elbo = float(log_probs.mean(dtype=torch.float64) + log_abs_det) + noise_entropy
    is_finite = math.isfinite(elbo) and bool(gradients.square().sum().isfinite())
    return ElboEstimate(gaussian, noise, elbo if is_finite else -math.inf, gradients)


class _NewtonStep:
    """The step from an estimate's Gaussian to the optimum for a target with its gradient and curvature."""

    def __init__(self, estimate: ElboEstimate) -> None:
        self.start = estimate.gaussian
        rank, noise, gradients = self.start.rank, estimate.noise, estimate.gradients
        mean_gradient = gradients.mean(0)
        global_curvature = -gradients.T @ noise[:, :rank] / len(noise)
        self.local_curvature = _clamp_curvature(-(gradients * noise)[:, rank:].mean(0))
        # The regression of each local coordinate on the global ones, shape (dim - rank, rank).
        self.regression = -global_curvature[rank:] / self.local_curvature[:, None]
        # eigh reads only the lower triangle, which is the half that enters the ELBO of a triangular map.
        schur_complement = global_curvature[:rank] + global_curvature[rank:].T @ self.regression
        eigenvalues, self.eigenvectors = torch.linalg.eigh(schur_complement)
        self.eigenvalues = _clamp_curvature(eigenvalues)

        global_gradient = mean_gradient[:rank] + mean_gradient[rank:] @ self.regression
        global_shift = self.eigenvectors @ (self.eigenvectors.T @ global_gradient / self.eigenvalues)
        local_shift = mean_gradient[rank:] / self.local_curvature + self.regression @ global_shift
        self.shift = torch.cat([global_shift, local_shift])
        precisions = torch.cat([self.eigenvalues, self.local_curvature])
        regression_gain = (self.regression.square().T * self.local_curvature).sum()
        covariance_gain = (precisions - 1 - precisions.log()).sum() + regression_gain
        #: The ELBO gain of a full step if the target were Gaussian.
        self.predicted_gain = float(mean_gradient @ self.shift + covariance_gain) / 2

    def apply_step(self, step_size: float) -> Gaussian:
        """Return the Gaussian after the step. A `step_size` above 1 extrapolates only the mean."""
        fraction = min(step_size, 1.0)
        root = self.eigenvectors * self.eigenvalues ** (-fraction / 2)
        # The Cholesky factor of root @ root.T, without squaring the condition number.
        cholesky = torch.linalg.qr(root.T, mode="r").R.T
        cholesky = cholesky * cholesky.diagonal().sign()
        columns = torch.cat([cholesky, fraction * self.regression @ cholesky])
        local_scale = self.local_curvature ** (-fraction / 2)
        return self.start.compose(Gaussian(step_size * self.shift, columns, local_scale))


def maximize_elbo(density: LogDensity, estimate: ElboEstimate) -> Iterator[ElboEstimate]:
    """Take Newton steps with a line search, on fixed noise, until the ELBO stops increasing.

    Args:
        density: The target.
        estimate: The initial estimate. Passing a yielded one continues the same sequence.

    Yields:
        The estimate after each step.
    """
    config, tolerance, noise = SEARCH_CONFIG, SEARCH_CONFIG.elbo_tolerance, estimate.noise
    while estimate.step_size and (step := _NewtonStep(estimate)).predicted_gain > tolerance:
        step_size = min(1.0, 2 * estimate.step_size)
        while (best := estimate_elbo(density, step.apply_step(step_size), noise)).elbo <= estimate.elbo:
            step_size /= 4
            if step_size * step.predicted_gain < tolerance / 10 or step_size < config.min_step_size:
                return
        # A gain above the prediction indicates an exponential tail, where the Newton step is too short.
        extrapolation_gain = 1.1 * max(step.predicted_gain, 10)
        while 1 <= step_size < config.max_step_size and best.elbo - estimate.elbo > extrapolation_gain:
            candidate = estimate_elbo(density, step.apply_step(2 * step_size), noise)
            if candidate.elbo <= best.elbo:
                break
            best, step_size = candidate, 2 * step_size
        has_converged = best.elbo - estimate.elbo < tolerance and step.predicted_gain < 1
        estimate = replace(best, step_size=0.0 if has_converged else step_size)
        yield estimate


def _clamp_curvature(curvature: Tensor) -> Tensor:
    """Use the magnitude, since the curvature may be negative far from the posterior."""
    return curvature.abs().clamp(min=SEARCH_CONFIG.min_curvature)
