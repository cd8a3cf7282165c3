"""p(y|b,sigma_y,a) p(a|mu_a,sigma_a) p(sigma_y) p(b) p(sigma_a) p(mu_a)

A linear regression with an intercept for each group and one slope: y ~ Normal(a[group] + b x, sigma_y).
`group` holds indices from 0. Pass `groups` if the last group may be missing from the rows, as in a batch.
"""

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints


def model(group: torch.Tensor, x: torch.Tensor, y: torch.Tensor, groups: int | None = None) -> None:
    """The model, for `group`, `x` and `y` of shape (rows,), with `groups` intercepts."""
    mu_a = pyro.sample("mu_a", dist.Normal(0.0, 10.0))
    sigma_a = pyro.sample("sigma_a", dist.HalfNormal(1.0))
    b = pyro.sample("b", dist.Normal(0.0, 10.0))
    sigma_y = pyro.sample("sigma_y", dist.HalfNormal(1.0))
    with pyro.plate("groups", groups or int(group.max()) + 1):
        a = pyro.sample("a", dist.Normal(mu_a, sigma_a))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(a[group] + b * x, sigma_y), obs=y)


def guide(group: torch.Tensor, x: torch.Tensor, y: torch.Tensor, groups: int | None = None) -> None:
    """A mean-field guide."""
    groups = groups or int(group.max()) + 1
    pyro.sample("mu_a", dist.Normal(*get_loc_and_scale("mu_a")))
    pyro.sample("sigma_a", dist.LogNormal(*get_loc_and_scale("sigma_a")))
    pyro.sample("b", dist.Normal(*get_loc_and_scale("b")))
    pyro.sample("sigma_y", dist.LogNormal(*get_loc_and_scale("sigma_y")))
    a_loc, a_scale = get_loc_and_scale("a", groups)
    with pyro.plate("groups", groups):
        pyro.sample("a", dist.Normal(a_loc, a_scale))


def get_loc_and_scale(site: str, *shape: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the learned location and positive scale of `site`, each of shape `shape`."""
    loc = pyro.param(f"{site}_loc", lambda: torch.zeros(shape))
    scale = pyro.param(f"{site}_scale", lambda: torch.full(shape, 0.1), constraints.positive)
    return loc, scale
