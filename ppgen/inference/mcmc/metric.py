"""The Euclidean metric of HMC: a Gaussian approximation of each mode of the target."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ppgen.nn.triangular import Gaussian
from ppgen.storage import storable

# Heavy-tailed responsibilities change slowly between modes, so they reject few trajectories.
_RESPONSIBILITY_DEGREES_OF_FREEDOM = 5.0


@storable("Metric")
@dataclass(frozen=True)
class Metric:
    """Stacked `Gaussian`s of one rank. The inverse mass matrix in mode k is its covariance, A_k A_k^T.

    A `selector`, of shape (modes, chains, 1), is the one-hot encoding of each chain's mode.

    Attributes:
        loc: Shape (modes, dim).
        columns: Shape (modes, dim, rank).
        scale: Shape (modes, dim - rank).
        log_weights: The estimated log mass of each mode, of shape (modes,). Errors cost only efficiency.
    """

    loc: Tensor
    columns: Tensor
    scale: Tensor
    log_weights: Tensor

    @classmethod
    def from_gaussians(cls, gaussians: Sequence[Gaussian], log_weights: Tensor) -> "Metric":
        """Stack the Gaussians of the modes.

        Args:
            gaussians: One for each mode, all of one rank.
            log_weights: Unnormalized, of shape (modes,).

        Returns:
            The metric, with normalized weights.
        """
        parts = zip(
            *((gaussian.loc, gaussian.columns, gaussian.scale) for gaussian in gaussians), strict=True
        )
        loc, columns, scale = map(torch.stack, parts)
        return cls(loc, columns, scale, log_weights.to(loc).log_softmax(0))

    @property
    def gaussians(self) -> list[Gaussian]:
        """The Gaussian of each mode."""
        return [Gaussian(*parts) for parts in zip(self.loc, self.columns, self.scale, strict=True)]

    @property
    def mode_count(self) -> int:
        """The number of modes."""
        return len(self.loc)

    def compute_velocity(self, momentum: Tensor, selector: Tensor) -> Tensor:
        """Map whitened momenta to velocities.

        Args:
            momentum: p, of shape (chains, dim).
            selector: Shape (modes, chains, 1).

        Returns:
            A p, of shape (chains, dim).
        """
        rank = self.columns.shape[-1]
        velocity = momentum[:, :rank] @ self.columns.mT
        if self.scale.shape[-1]:
            velocity = velocity + torch.nn.functional.pad(momentum[:, rank:] * self.scale[:, None], (rank, 0))
        return _select(velocity, selector)

    def compute_force(self, gradient: Tensor, selector: Tensor) -> Tensor:
        """Map gradients to whitened coordinates.

        Args:
            gradient: g, of shape (chains, dim).
            selector: Shape (modes, chains, 1).

        Returns:
            A^T g, of shape (chains, dim).
        """
        force = gradient @ self.columns
        if self.scale.shape[-1]:
            force = torch.cat([force, gradient[:, force.shape[-1] :] * self.scale[:, None]], dim=-1)
        return _select(force, selector)

    def whiten(self, position: Tensor) -> tuple[Tensor, Tensor]:
        """Whiten positions under every mode.

        Args:
            position: x, of shape (chains, dim).

        Returns:
            A^-1 (x - loc), of shape (modes, chains, dim), and log |det A|, of shape (modes, 1).
        """
        whitened, log_abs_dets = zip(
            *(gaussian.to_noise(position) for gaussian in self.gaussians), strict=True
        )
        return torch.stack(whitened), -torch.stack(log_abs_dets)[:, None]

    def compute_log_responsibilities(self, position: Tensor) -> Tensor:
        """Assign positions to modes under a Student-t mixture.

        Args:
            position: Shape (chains, dim).

        Returns:
            log p(mode | position), of shape (modes, chains).
        """
        if self.mode_count == 1:
            return position.new_zeros(1, len(position))
        whitened, log_abs_det = self.whiten(position)
        degrees, dim = _RESPONSIBILITY_DEGREES_OF_FREEDOM, position.shape[-1]
        log_kernel = -0.5 * (degrees + dim) * (whitened.square().sum(-1) / degrees).log1p()
        return (self.log_weights[:, None] - log_abs_det + log_kernel).log_softmax(0)

    def sample_positions(self, count: int) -> Tensor:
        """Draw from the Gaussian mixture.

        Args:
            count: The number of draws.

        Returns:
            Shape (count, dim).
        """
        selector = sample_selector(self.log_weights[:, None].expand(-1, count))
        return self.unwhiten(self.loc.new_empty(count, self.loc.shape[1]).normal_(), selector)

    def unwhiten(self, whitened: Tensor, selector: Tensor) -> Tensor:
        """Map whitened positions back, each under its chain's mode.

        Args:
            whitened: u, of shape (chains, dim).
            selector: Shape (modes, chains, 1).

        Returns:
            loc + A u, of shape (chains, dim).
        """
        return _select(self.loc[:, None], selector) + self.compute_velocity(whitened, selector)


def sample_selector(log_probabilities: Tensor) -> Tensor:
    """Draw each chain's mode by the Gumbel-max trick.

    Args:
        log_probabilities: Shape (modes, chains).

    Returns:
        The one-hot selector, of shape (modes, chains, 1).
    """
    if len(log_probabilities) == 1:
        return torch.ones_like(log_probabilities)[..., None]
    scores = log_probabilities - torch.empty_like(log_probabilities).exponential_().log()
    return torch.zeros_like(scores).scatter_(0, scores.argmax(0, keepdim=True), 1.0)[..., None]


def _select(by_mode: Tensor, selector: Tensor) -> Tensor:
    return by_mode[0] if len(by_mode) == 1 else (by_mode * selector).sum(0)
