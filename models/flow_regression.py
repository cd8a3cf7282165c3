"""p(y|slope) p(slope)

A line through the origin whose errors follow a learned flow, so that they may be skewed or multimodal.
"""

import pyro
import pyro.distributions as dist
import torch
from torch import nn

import ppgen


class FlowRegression(nn.Module):
    """The error distribution, with the model and guide as methods."""

    def __init__(self) -> None:
        super().__init__()
        self.errors = ppgen.FlowDistribution(1, layers=2, hidden=(8,))

    def model(self, x: torch.Tensor, y: torch.Tensor | None = None) -> None:
        """y = slope * x + error, for `x` and optional `y` of shape (rows,)."""
        pyro.module("errors", self.errors)
        slope = pyro.sample("slope", dist.Normal(0.0, 3.0))
        shift = dist.transforms.AffineTransform(slope * x[:, None], 1.0, event_dim=1)
        with pyro.plate("rows", len(x)):
            likelihood = dist.TransformedDistribution(self.errors().expand([len(x)]), [shift])
            pyro.sample("y", likelihood, obs=None if y is None else y[:, None])

    def guide(self, x: torch.Tensor, y: torch.Tensor | None = None) -> None:
        """A Gaussian over the slope."""
        scale = pyro.param("scale", torch.tensor(0.1), dist.constraints.positive)
        pyro.sample("slope", dist.Normal(pyro.param("loc", torch.tensor(0.0)), scale))
