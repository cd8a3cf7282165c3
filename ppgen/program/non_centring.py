"""Non-centred coordinates, in which a site that its prior dominates is independent of its parents."""

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import AffineTransform, ComposeTransform, Transform, biject_to, constraints

from ppgen.program.sites import Site, get_base_distribution, get_site_mask

_LOCATION_SCALE = (
    dist.Normal,
    dist.LogNormal,
    dist.StudentT,
    dist.Cauchy,
    dist.Laplace,
    dist.Logistic,
    dist.Gumbel,
)
_MULTIVARIATE = (dist.MultivariateNormal, dist.MultivariateStudentT)


def is_non_centrable(site: Site) -> bool:
    """Test whether a site has a non-centred parameterization.

    Args:
        site: A latent site.

    Returns:
        Whether it has an unmasked location-scale prior whose scale requires gradients.
    """
    prior = get_base_distribution(site["fn"])
    if type(prior) not in (*_LOCATION_SCALE, *_MULTIVARIATE):
        return False
    return (prior.scale_tril if is_multivariate(site) else prior.scale).requires_grad and get_site_mask(
        site
    ) is True


def is_multivariate(site: Site) -> bool:
    """Test whether a site can be non-centred only in full.

    Args:
        site: A latent site.

    Returns:
        Whether the scale of its prior is a matrix.
    """
    return type(get_base_distribution(site["fn"])) in _MULTIVARIATE


def make_non_centred_transform(site: Site, data_precision: Tensor | None = None) -> Transform:
    """Return the bijection u -> loc + scale * u, followed by the map to the support.

    With a `data_precision` q, the factor is (scale^-2 + q)^-1/2, the sd given a normal likelihood.
    Each element is then non-centred where the scale is small and centred where it is large, so neither end
    has a funnel (Kleppe 2019, "Dynamically rescaled Hamiltonian Monte Carlo").

    Args:
        site: A site for which `is_non_centrable` can hold.
        data_precision: Has the shape of the site. None is zero.

    Returns:
        The transform from the coordinates to the site's value.
    """
    prior = get_base_distribution(site["fn"])
    if is_multivariate(site):
        return _TriangularAffineTransform(prior.loc, prior.scale_tril)
    scale = prior.scale
    if data_precision is not None:
        scale = scale * (1 + data_precision.to(scale) * scale.square()).rsqrt()
    return ComposeTransform([AffineTransform(prior.loc, scale), biject_to(site["fn"].support)])


class _TriangularAffineTransform(Transform):
    """u -> loc + L u. Pyro's `LowerCholeskyAffine` takes no batch of matrices."""

    domain = codomain = constraints.real_vector
    bijective = True

    def __init__(self, loc: Tensor, scale_tril: Tensor) -> None:
        super().__init__()
        self.loc, self.scale_tril = loc, scale_tril

    def _call(self, x: Tensor) -> Tensor:
        return self.loc + (self.scale_tril @ x[..., None])[..., 0]

    def _inverse(self, y: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.scale_tril, (y - self.loc)[..., None], upper=False)[..., 0]

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self.scale_tril.diagonal(dim1=-2, dim2=-1).log().sum(-1).expand(y.shape[:-1])
