"""Tuning HMC from the states of many chains: the metric, the step size and the trajectory length."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ppgen.inference.mcmc.hmc import ChainState, TransitionInfo
from ppgen.inference.mcmc.metric import Metric
from ppgen.nn.triangular import Gaussian
from ppgen.storage import storable

_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


@dataclass(frozen=True)
class AdaptationConfig:
    """Thresholds of the adaptation."""

    #: The mean acceptance rate. Above the 0.65 that is optimal for a Gaussian, as curvature varies.
    target_acceptance_rate: float = 0.85
    #: Each chain's step size is scaled by min_step_fraction ** (u ** step_fraction_skew) for a uniform u.
    #: Most steps are long, and a fifth are short enough to enter and leave narrow regions.
    min_step_fraction: float = 0.15
    step_fraction_skew: float = 3.0
    #: The mean of that factor.
    mean_step_fraction: float = 0.7
    #: Bounds the cost of one transition, as the maximum tree depth of NUTS does.
    max_step_count: int = 512
    #: A chain is stuck if its mean acceptance rate is below this fraction of the median chain's.
    min_relative_acceptance_rate: float = 0.3
    #: A chain is an outlier if its mean log density is this many typical sds below the median chain's.
    max_log_density_deficit: float = 6.0
    #: Above this fraction of trajectories that leave the support, the density ends at a nearby boundary.
    max_exit_rate: float = 0.3
    #: Trajectories are shortened until about this fraction leaves it.
    target_exit_rate: float = 0.5


ADAPTATION = AdaptationConfig()


@storable("Tuning")
@dataclass(frozen=True)
class Tuning:
    """The parameters of a transition.

    Attributes:
        metric: The mass matrix of each mode.
        step_size: The largest leapfrog step size, in whitened coordinates.
        duration: The mean integration time: a quarter period of the widest whitened direction.
    """

    metric: Metric
    step_size: float
    duration: float = math.pi / 2

    @classmethod
    def from_metric(cls, metric: Metric) -> "Tuning":
        """Choose the initial tuning for a target close to the metric's Gaussians.

        Args:
            metric: The initial metric.

        Returns:
            A tuning with the step size dim^(-1/4).
        """
        return cls(metric, step_size=metric.loc.shape[1] ** -0.25)

    @property
    def mean_step_count(self) -> float:
        """The mean number of leapfrog steps in a transition."""
        mean_step_size = self.step_size * ADAPTATION.mean_step_fraction
        return min(max(self.duration / mean_step_size, 1.0), ADAPTATION.max_step_count / 1.5)

    def sample_trajectory(self, transition_index: int, chain_count: int) -> tuple[Tensor, int]:
        """Choose a trajectory. Its length follows a low-discrepancy sequence, which avoids resonance.

        Args:
            transition_index: The index into that sequence.
            chain_count: The number of chains.

        Returns:
            Each chain's step size, of shape (chains,), and the number of leapfrog steps.
        """
        exponents = self.metric.loc.new_empty(chain_count).uniform_() ** ADAPTATION.step_fraction_skew
        step_count = round(self.mean_step_count * (0.5 + transition_index * _GOLDEN_RATIO % 1))
        return self.step_size * ADAPTATION.min_step_fraction**exponents, max(1, step_count)


def adapt_step_size(tuning: Tuning, info: TransitionInfo, iteration: int) -> Tuning:
    """Move the step size toward the target acceptance rate. The rejection rate grows as its square.

    Args:
        tuning: The tuning of the transition.
        info: The statistics of the transition.
        iteration: The number of updates since the metric changed, which damps this one.

    Returns:
        The tuning with the next step size.
    """
    # No step size prevents a trajectory from crossing the boundary of the support.
    rejection_rate = float((1 - info.acceptance_rate).where(~info.is_outside_support, math.nan).nanmean())
    error = (
        -1.0 if math.isnan(rejection_rate) else 1 - rejection_rate / (1 - ADAPTATION.target_acceptance_rate)
    )
    step_size = tuning.step_size * math.exp(0.3 * max(error, -3.0) / math.sqrt(1 + iteration))
    return replace(tuning, step_size=min(step_size, tuning.duration))


def adapt_metric(tuning: Tuning, positions: Tensor, gradients: Tensor, exit_rate: float = 0.0) -> Tuning:
    """Fit each mode's Gaussian and weight to a window of states, and the duration to the result.

    Args:
        tuning: The tuning during the window.
        positions: Shape (states, dim).
        gradients: The gradients of the log density there.
        exit_rate: The fraction of the window's trajectories that ended outside the support.

    Returns:
        The tuning with the next metric and duration.
    """
    modes = tuning.metric.compute_log_responsibilities(positions).argmax(0)
    gaussians, counts, widths = tuning.metric.gaussians, [], [1.0]
    is_truncated = exit_rate > ADAPTATION.max_exit_rate
    for index, gaussian in enumerate(gaussians):
        is_member = modes == index
        counts.append(int(is_member.sum()))
        if counts[-1] >= 16:
            gaussians[index] = _fit_gaussian(
                gaussian, positions[is_member], gradients[is_member], is_truncated
            )
            widths.append(_estimate_max_sd(gaussians[index], positions[is_member]))
    metric = Metric.from_gaussians(gaussians, (positions.new_tensor(counts) + 0.01 * len(positions)).log())
    duration = math.pi / 2 * max(widths)
    if is_truncated:
        ratio = (1 - exit_rate) / (1 - ADAPTATION.target_exit_rate)
        duration = min(duration, tuning.duration * max(ratio, 0.25) ** 0.5)
    return replace(tuning, metric=metric, duration=duration)


def find_healthy_chains(log_densities: Tensor, acceptance_rates: Tensor) -> Tensor:
    """Find the chains that move and are in the typical set.

    Args:
        log_densities: Shape (transitions, chains).
        acceptance_rates: Shape (transitions, chains).

    Returns:
        A mask of shape (chains,).
    """
    acceptance_rate, level = acceptance_rates.mean(0), log_densities.mean(0)
    spread = (log_densities - level.median()).abs().median() / 0.6745
    is_moving = acceptance_rate >= ADAPTATION.min_relative_acceptance_rate * acceptance_rate.median()
    return is_moving & (level >= level.median() - ADAPTATION.max_log_density_deficit * spread)


def replace_chains(state: ChainState, is_kept: Tensor) -> ChainState:
    """Replace each discarded chain with a copy of a random kept one.

    Args:
        state: The current chains.
        is_kept: A mask of shape (chains,), with at least one true entry.

    Returns:
        A state with the same number of chains.
    """
    donors = torch.multinomial(is_kept.float(), len(is_kept), replacement=True)
    return state.update(~is_kept, state.select(donors))


def _fit_gaussian(gaussian: Gaussian, positions: Tensor, gradients: Tensor, is_truncated: bool) -> Gaussian:
    """Minimize the Fisher divergence: the covariance S solves S cov(gradient) S = cov(position).

    Both covariances are taken in the whitened coordinates of `gaussian` and shrunk toward the identity.
    The estimate is exact for a Gaussian target, wherever the positions are. The gradients do not show a
    boundary of the support, so for a target that `is_truncated` S is cov(position).
    """
    whitened, forces, rank = gaussian.to_noise(positions)[0], gaussian.pull_back(gradients), gaussian.rank
    prior_count = 5.0 + rank / 4
    identity = torch.eye(rank, dtype=positions.dtype, device=positions.device)

    def compute_scatter(values: Tensor) -> tuple[Tensor, Tensor]:
        dense, diagonal = (values - values.mean(0)).tensor_split([rank], dim=1)
        return dense.T @ dense + prior_count * identity, diagonal.square().sum(0) + prior_count

    (position_dense, position_diagonal), (force_dense, force_diagonal) = map(
        compute_scatter, (whitened, forces)
    )
    root, failure = torch.linalg.cholesky_ex(position_dense)
    if is_truncated and not failure:
        squared_count = (len(positions) + prior_count) ** 2
        force_dense, force_diagonal = (
            squared_count * root.cholesky_inverse(),
            squared_count / position_diagonal,
        )
    product = root.T @ force_dense @ root
    if failure or not (product.isfinite().all() and force_diagonal.isfinite().all()):
        return gaussian
    eigenvalues, eigenvectors = torch.linalg.eigh(product)
    factor = root @ eigenvectors * eigenvalues.clamp(min=prior_count**2) ** -0.25
    triangle = torch.linalg.qr(factor.T, mode="r").R.T
    columns = torch.nn.functional.pad(triangle * triangle.diagonal().sign(), (0, 0, 0, len(force_diagonal)))
    return gaussian.compose(Gaussian(whitened.mean(0), columns, (position_diagonal / force_diagonal) ** 0.25))


def _estimate_max_sd(gaussian: Gaussian, positions: Tensor) -> float:
    """Find the widest whitened direction on half of the states, and its sd on the other half."""
    first, second = gaussian.to_noise(positions)[0].chunk(2)
    direction = torch.randn_like(first[0])
    for _ in range(12):
        direction = torch.nn.functional.normalize(first @ direction @ first, dim=0)
    along_direction = (second @ direction).square().mean().sqrt()
    return float(along_direction.maximum((positions.std(0) / gaussian.sd).max()))
