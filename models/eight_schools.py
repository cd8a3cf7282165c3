"""p(y|mu,tau,eta) p(eta) p(tau) p(mu)

The effect of coaching on test scores in eight schools. A school's effect is theta = mu + tau * eta:
this non-centred parameterization removes the posterior's funnel.

`DATA` is from Rubin (1981), "Estimation in parallel randomized experiments".
"""

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints

DATA = {
    "y": torch.tensor([28.0, 8.0, -3.0, 7.0, -1.0, 1.0, 18.0, 12.0]),
    "sigma": torch.tensor([15.0, 10.0, 16.0, 11.0, 9.0, 11.0, 10.0, 18.0]),
}


def model(y: torch.Tensor, sigma: torch.Tensor) -> None:
    """The model, for estimates `y` and standard errors `sigma`, each of shape (schools,)."""
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("rows", len(sigma)):
        eta = pyro.sample("eta", dist.Normal(0.0, 1.0))
        theta = pyro.deterministic("theta", mu + tau * eta, event_dim=0)
        pyro.sample("y", dist.Normal(theta, sigma), obs=y)


def guide(y: torch.Tensor, sigma: torch.Tensor) -> None:
    """A mean-field guide."""
    pyro.sample("mu", dist.Normal(*get_loc_and_scale("mu")))
    pyro.sample("tau", dist.LogNormal(*get_loc_and_scale("tau")))
    eta_loc, eta_scale = get_loc_and_scale("eta", len(sigma))
    with pyro.plate("rows", len(sigma)):
        pyro.sample("eta", dist.Normal(eta_loc, eta_scale))


def get_loc_and_scale(site: str, *shape: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the learned location and positive scale of `site`, each of shape `shape`."""
    loc = pyro.param(f"{site}_loc", lambda: torch.zeros(shape))
    scale = pyro.param(f"{site}_scale", lambda: torch.ones(shape), constraints.positive)
    return loc, scale
