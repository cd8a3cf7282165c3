"""p(x|locs,scales,assignment) p(assignment|weights) p(scales) p(locs) p(weights)

A univariate Gaussian mixture. The assignments are marginalized by enumeration, so the guide omits them.
"""

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints


def model(x: torch.Tensor, components: int = 2) -> None:
    """A mixture of `components` Gaussians, for `x` of shape (rows,)."""
    weights = pyro.sample("weights", dist.Dirichlet(torch.ones(components)))
    with pyro.plate("components", components):
        locs = pyro.sample("locs", dist.Normal(0.0, 10.0))
        scales = pyro.sample("scales", dist.LogNormal(0.0, 1.0))
    with pyro.plate("rows", len(x)):
        assignment = pyro.sample("assignment", dist.Categorical(weights), infer={"enumerate": "parallel"})
        pyro.sample("x", dist.Normal(locs[assignment], scales[assignment]), obs=x)


def guide(x: torch.Tensor, components: int = 2) -> None:
    """A mean-field guide over the weights, locations and scales."""

    def compute_initial_locs() -> torch.Tensor:
        # Quantiles break the symmetry: identically initialized components get identical gradients.
        return x.quantile((torch.arange(components, dtype=x.dtype) + 0.5) / components)

    def get_positive_param(name: str, initial_value: float) -> torch.Tensor:
        return pyro.param(name, lambda: torch.full((components,), initial_value), constraints.positive)

    locs_loc = pyro.param("locs_loc", compute_initial_locs)
    locs_scale = get_positive_param("locs_scale", 0.1)
    scales_loc = pyro.param("scales_loc", lambda: torch.zeros(components))
    scales_scale = get_positive_param("scales_scale", 0.1)

    pyro.sample("weights", dist.Dirichlet(get_positive_param("weights_concentration", 10.0)))
    with pyro.plate("components", components):
        pyro.sample("locs", dist.Normal(locs_loc, locs_scale))
        pyro.sample("scales", dist.LogNormal(scales_loc, scales_scale))
