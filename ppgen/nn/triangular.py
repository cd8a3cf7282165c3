"""The affine map from standard normal noise to a Gaussian with a structured Cholesky factor."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ppgen.nn.transforms import Bijection


@dataclass(frozen=True)
class Gaussian:
    """The Gaussian z = loc + A eps, with A lower triangular and diagonal past its first `rank` columns.

    The first `rank` coordinates are global and may correlate with all others. The remaining, local
    coordinates are independent given the global ones, like the groups of a hierarchical model. The covariance
    is full if rank = dim, diagonal if rank = 0, and low-rank plus diagonal in between.

    Attributes:
        loc: The mean, of shape (dim,).
        columns: The first `rank` columns of A, of shape (dim, rank).
        scale: The rest of the diagonal of A, of shape (dim - rank,).
    """

    loc: Tensor
    columns: Tensor
    scale: Tensor

    @classmethod
    def from_diagonal(cls, loc: Tensor, scale: Tensor, rank: int) -> "Gaussian":
        """Build a Gaussian with independent coordinates.

        Args:
            loc: The mean, of shape (dim,).
            scale: The standard deviations, of shape (dim,).
            rank: The number of global coordinates.

        Returns:
            The Gaussian with A = diag(scale).
        """
        return cls(loc, torch.eye(len(loc), rank, dtype=loc.dtype) * scale[:, None], scale[rank:])

    @property
    def rank(self) -> int:
        """The number of global coordinates."""
        return self.columns.shape[1]

    @property
    def log_abs_det(self) -> Tensor:
        """log |det A|, a scalar."""
        return self.columns.diagonal().log().sum() + self.scale.log().sum()

    @property
    def sd(self) -> Tensor:
        """The marginal standard deviations, of shape (dim,)."""
        return (self.columns.square().sum(1) + self._pad_global(self.scale.square())).sqrt()

    def from_noise(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Compute z = loc + A noise.

        Args:
            noise: Shape (..., dim).

        Returns:
            z, of shape (..., dim), and the scalar log |det A|.
        """
        global_part, local_part = noise[..., : self.rank], noise[..., self.rank :]
        z = self.loc + global_part @ self.columns.T + self._pad_global(self.scale * local_part)
        return z, self.log_abs_det

    def to_noise(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Solve z = loc + A noise for the noise.

        Args:
            z: Shape (..., dim).

        Returns:
            The noise, of shape (..., dim), and the scalar -log |det A|.
        """
        global_block, cross_block = self.columns[: self.rank], self.columns[self.rank :]
        x = (z - self.loc).reshape(-1, len(self.loc))
        global_part = torch.linalg.solve_triangular(global_block.T, x[:, : self.rank], upper=True, left=False)
        local_part = (x[:, self.rank :] - global_part @ cross_block.T) / self.scale
        return torch.cat([global_part, local_part], dim=-1).reshape(z.shape), -self.log_abs_det

    def pull_back(self, gradient: Tensor) -> Tensor:
        """Convert a gradient with respect to z into one with respect to the noise.

        Args:
            gradient: Shape (..., dim).

        Returns:
            gradient @ A, of shape (..., dim).
        """
        return torch.cat([gradient @ self.columns, gradient[..., self.rank :] * self.scale], dim=-1)

    def compose(self, inner: "Gaussian") -> "Gaussian":
        """Compose two affine maps.

        Args:
            inner: A Gaussian of the same dimension and rank.

        Returns:
            The distribution of loc + A w, with w ~ `inner`.
        """
        global_part, local_part = inner.columns[: self.rank], inner.columns[self.rank :]
        columns = self.columns @ global_part + self._pad_global(self.scale * local_part.T).T
        return Gaussian(self.from_noise(inner.loc)[0], columns, self.scale * inner.scale)

    def _pad_global(self, local_part: Tensor) -> Tensor:
        """Prepend a zero for each global coordinate."""
        return nn.functional.pad(local_part, (self.rank, 0))


class Triangular(Bijection):
    """The affine map of a `Gaussian`, with a trainable correction in its whitened coordinates.

    In those coordinates every parameter has unit scale, whatever the units and correlations of z.

    Args:
        base: The initial Gaussian, which is copied into buffers.
    """

    loc: Tensor
    columns: Tensor
    scale: Tensor

    def __init__(self, base: Gaussian) -> None:
        super().__init__()
        for name, tensor in vars(base).items():
            self.register_buffer(name, tensor.detach().clone())
        self.shift = nn.Parameter(torch.zeros_like(base.loc))
        self.log_scale = nn.Parameter(torch.zeros_like(base.loc))
        self.shear = nn.Parameter(torch.zeros_like(base.columns))

    def get_gaussian(self) -> Gaussian:
        """Return the base Gaussian composed with the trainable correction."""
        base = Gaussian(self.loc, self.columns, self.scale)
        diagonal = Gaussian.from_diagonal(self.shift, self.log_scale.exp(), base.rank)
        shear = self.shear.tril(-1) / max(1, base.rank) ** 0.5  # unit entries give rows of norm at most 1
        return base.compose(Gaussian(self.shift, diagonal.columns + shear, diagonal.scale))

    def forward(self, x: Tensor, context: Tensor | None, inverse: bool) -> tuple[Tensor, Tensor]:
        """Map noise to the Gaussian, or back.

        Args:
            x: Shape (..., features).
            context: Unused.
            inverse: Whether to map to noise.

        Returns:
            The result y, with the shape of `x`, and log |det dy/dx|, which broadcasts to shape (...).
        """
        gaussian = self.get_gaussian()
        return gaussian.to_noise(x) if inverse else gaussian.from_noise(x)
