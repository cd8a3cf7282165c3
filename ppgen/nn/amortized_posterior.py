"""An amortized guide's distribution over a row's latents."""

import math
from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from ppgen.nn.flow import FlowDistribution

_ANTITHETIC_PAIR_COUNT = 32
# Keeps the variance and its reciprocal finite in float32.
_LOG_SCALE_RANGE = (-15, 10)


class AmortizedPosterior(dist.TorchDistribution):
    """The distribution of z = loc + exp(log_scale) eps, with eps ~ N(0, I) or eps ~ flow(loc).

    Args:
        loc: Shape (..., latent).
        log_scale: Shape (..., latent).
        flow: A flow over eps whose context is `loc`, or None for a Gaussian.
        batch_shape: The batch shape, to which (...) broadcasts.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.real_vector
    has_rsample = True

    def __init__(
        self, loc: Tensor, log_scale: Tensor, flow: FlowDistribution | None, batch_shape: Any
    ) -> None:
        self.loc, self.log_scale, self.flow = loc, log_scale, flow
        self.gaussian = dist.Normal(loc, log_scale.exp(), validate_args=False)
        super().__init__(torch.Size(batch_shape), loc.shape[-1:], validate_args=False)

    @classmethod
    def from_encoder_outputs(
        cls, outputs: Any, latent: int, flow: FlowDistribution | None
    ) -> "AmortizedPosterior":
        """Build the distribution from an encoder's outputs.

        Args:
            outputs: Means and log-scales: a pair of shape (..., latent) each, or their concatenation.
            latent: The expected size of z.
            flow: A flow over eps whose context is the mean, or None for a Gaussian.

        Returns:
            The distribution, with batch shape (...) and clamped log-scales.
        """
        loc, log_scale = outputs if isinstance(outputs, tuple | list) else outputs.tensor_split(2, dim=-1)
        if loc.shape[-1] != latent or log_scale.shape[-1] != latent:
            raise ValueError(
                f"encoder must return latent={latent} means and as many log-scales; got {loc.shape[-1]} "
                f"means and {log_scale.shape[-1]} log-scales."
            )
        return cls(loc, log_scale.clamp(*_LOG_SCALE_RANGE), flow, loc.shape[:-1])

    def expand(self, batch_shape: Any, _instance: Any = None) -> "AmortizedPosterior":
        """Broadcast the distribution.

        Args:
            batch_shape: The new batch shape.
            _instance: Unused; part of torch's signature.

        Returns:
            A distribution that shares this one's tensors.
        """
        return AmortizedPosterior(self.loc, self.log_scale, self.flow, batch_shape)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        """Draw reparameterized samples.

        Args:
            sample_shape: The leading dimensions of the result.

        Returns:
            Shape (*sample_shape, *batch_shape, latent).
        """
        noise = torch.randn(self.shape(sample_shape), dtype=self.loc.dtype, device=self.loc.device)
        return self._from_noise(noise)

    def log_prob(self, value: Tensor) -> Tensor:
        """Compute the log density.

        Args:
            value: Shape (..., latent).

        Returns:
            Shape (...).
        """
        noise = (value - self.loc) / self.gaussian.scale
        noise, log_abs_det = self.flow.to_noise(noise, self.loc) if self.flow else (noise, 0)
        return log_abs_det - (0.5 * (noise.square() + math.log(2 * math.pi)) + self.log_scale).sum(-1)

    def match_moments(self) -> dist.Normal:
        """Match the marginal moments.

        Returns:
            A Normal with each latent's mean and standard deviation: exact without a flow, and otherwise
            estimated from antithetic draws.
        """
        if not self.flow:
            return self.gaussian
        shape = (_ANTITHETIC_PAIR_COUNT, *[1] * len(self.batch_shape), *self.event_shape)
        noise = torch.randn(shape).to(self.loc)
        noise = noise / noise.square().mean(0).sqrt()
        draws = self._from_noise(torch.cat([noise, -noise]))
        return dist.Normal(draws.mean(0), draws.std(0, correction=0), validate_args=False)

    def _from_noise(self, noise: Tensor) -> Tensor:
        noise = self.flow.from_noise(noise, self.loc)[0] if self.flow else noise
        return self.loc + self.gaussian.scale * noise
