"""p(y|w,b) p(b) p(w)

Logistic regression: y ~ Bernoulli(sigmoid(X w + b)). The guide is one full-rank Gaussian over (w, b).
"""

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints


def model(X: torch.Tensor, y: torch.Tensor) -> None:
    """The model, for `X` of shape (rows, features) and binary `y` of shape (rows,)."""
    w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([X.shape[1]]).to_event(1))
    b = pyro.sample("b", dist.Normal(0.0, 5.0))
    with pyro.plate("rows", len(X)):
        pyro.sample("y", dist.Bernoulli(logits=X @ w + b), obs=y)


def guide(X: torch.Tensor, y: torch.Tensor) -> None:
    """A full-rank Gaussian at an auxiliary site, split into w and b."""
    size = X.shape[1] + 1
    loc = pyro.param("loc", lambda: torch.zeros(size))
    scale_tril = pyro.param("scale_tril", lambda: 0.1 * torch.eye(size), constraints.lower_cholesky)
    joint = dist.MultivariateNormal(loc, scale_tril=scale_tril)
    coefficients = pyro.sample("w_and_b", joint, infer={"is_auxiliary": True})
    pyro.sample("w", dist.Delta(coefficients[..., :-1], event_dim=1))
    pyro.sample("b", dist.Delta(coefficients[..., -1]))
