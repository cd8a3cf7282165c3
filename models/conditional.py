"""p(x|z,y) p(y|z) p(z)

A conditional autoencoder for binary rows, whose label y depends on z. The guide is q(z|x).
Without labels, y is marginalized by enumeration.
"""

import pyro
import pyro.distributions as dist
import torch
from torch import nn


class Conditional(nn.Module):
    """The networks, with the model and guide as methods.

    Args:
        features: The size of x.
        hidden: The width of the hidden layers.
        latent: The size of z.
        classes: The number of labels.
    """

    def __init__(self, features: int = 784, hidden: int = 256, latent: int = 16, classes: int = 10) -> None:
        super().__init__()
        self.latent = latent
        self.encoder = nn.Sequential(nn.Linear(features, hidden), nn.SiLU(), nn.Linear(hidden, 2 * latent))
        self.label_predictor = nn.Linear(latent, classes)
        self.latent_projection = nn.Linear(latent, hidden)
        self.label_embedding = nn.Embedding(classes, hidden)
        self.decoder = nn.Sequential(nn.SiLU(), nn.Linear(hidden, features))

    def model(self, x: torch.Tensor, y: torch.Tensor | None = None) -> None:
        """The generative model, for `x` of shape (rows, features) and optional `y` of shape (rows,)."""
        pyro.module("conditional", self)
        infer = {"enumerate": "parallel"} if y is None else {}
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Normal(x.new_zeros(self.latent), 1.0).to_event(1))
            y = pyro.sample("y", dist.Categorical(logits=self.label_predictor(z)), obs=y, infer=infer)
            logits = self.decoder(self.latent_projection(z) + self.label_embedding(y))
            pyro.sample("x", dist.Bernoulli(logits=logits).to_event(1), obs=x)

    def guide(self, x: torch.Tensor, y: torch.Tensor | None = None) -> None:
        """q(z|x), a diagonal Gaussian. `y` is unused."""
        pyro.module("conditional", self)
        with pyro.plate("rows", len(x)):
            loc, log_scale = self.encoder(x).chunk(2, dim=-1)
            pyro.sample("z", dist.Normal(loc, log_scale.exp()).to_event(1))
