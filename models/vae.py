"""p(x|z) p(z)

A variational autoencoder for binary rows, with the amortized guide q(z|x).
"""

import pyro
import pyro.distributions as dist
import torch
from torch import nn


class VAE(nn.Module):
    """The networks, with the model and guide as methods.

    Args:
        features: The size of x.
        hidden: The width of the hidden layers.
        latent: The size of z.
    """

    def __init__(self, features: int = 784, hidden: int = 400, latent: int = 50) -> None:
        super().__init__()
        self.latent = latent
        self.encoder = nn.Sequential(
            nn.Linear(features, hidden), nn.Softplus(), nn.Linear(hidden, 2 * latent)
        )
        self.decoder = nn.Sequential(nn.Linear(latent, hidden), nn.Softplus(), nn.Linear(hidden, features))

    def model(self, x: torch.Tensor) -> None:
        """The generative model, for `x` of shape (rows, features)."""
        pyro.module("decoder", self.decoder)
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Normal(x.new_zeros(self.latent), 1.0).to_event(1))
            pyro.sample("x", dist.Bernoulli(logits=self.decoder(z)).to_event(1), obs=x)

    def guide(self, x: torch.Tensor) -> None:
        """q(z|x), a diagonal Gaussian."""
        pyro.module("encoder", self.encoder)
        with pyro.plate("rows", len(x)):
            loc, log_scale = self.encoder(x).chunk(2, dim=-1)
            pyro.sample("z", dist.Normal(loc, log_scale.exp()).to_event(1))
