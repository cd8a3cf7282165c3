"""The layout of a model's continuous latents in one unconstrained vector."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import pyro.distributions as dist
import torch
from pyro.poutine import Trace
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import Transform, biject_to

from ppgen.program.checks import InvalidInputError
from ppgen.program.non_centring import make_non_centred_transform
from ppgen.program.sites import (
    Site,
    get_sites,
    get_unconstrained_shape,
    is_enumerated,
    is_latent,
    is_sample_statement,
)
from ppgen.program.supports import get_support


@dataclass(frozen=True)
class Block:
    """The slice of the vector that holds one site, and the site's unconstrained shape."""

    span: slice
    batch_shape: torch.Size
    event_shape: torch.Size

    def extract_value(self, vector: Tensor) -> Tensor:
        """Select this site's coordinates.

        Args:
            vector: Shape (*particles, dim). Under a particle plate, unit dimensions precede `dim` at the
                positions of the site's plates.

        Returns:
            Shape (*particles, *batch_shape, *event_shape).
        """
        particle_shape = vector.shape[: max(0, vector.dim() - 1 - len(self.batch_shape))]
        return vector[..., self.span].reshape(particle_shape + self.batch_shape + self.event_shape)


@dataclass(frozen=True)
class LatentLayout:
    """The block of each site, in order of size: small sites tend to be the parents of large ones."""

    blocks: Mapping[str, Block]
    #: Sites parameterized by their prior's location and scale: z = loc + scale * coordinate.
    non_centred: Collection[str] = ()
    #: For the sites among those that the data informs too, the precision of each element's likelihood.
    data_precisions: Mapping[str, Tensor] = field(default_factory=dict)

    @classmethod
    def from_trace(cls, trace: Trace) -> "LatentLayout":
        """Lay out the latent sites that are not enumerated.

        Args:
            trace: One run of the model.

        Returns:
            A layout in which every site is centred.

        Raises:
            InvalidInputError: If one of those sites is discrete.
        """
        shapes = {}
        for name, site in get_sites(trace, lambda site: is_latent(site) and not is_enumerated(site)).items():
            prior = site["fn"]
            if prior.support.is_discrete:
                raise InvalidInputError(
                    f"Site '{name}' is discrete, but the automatic guide requires continuous latents. Sum it "
                    "out with infer={'enumerate': 'parallel'}, pass obs= if it is data, or write a guide."
                )
            shapes[name] = get_unconstrained_shape(biject_to(get_support(prior)), prior.shape())
        blocks, start = {}, 0
        for name, shape in sorted(shapes.items(), key=lambda item: item[1].numel()):
            batch_shape = trace.nodes[name]["fn"].batch_shape
            blocks[name] = Block(slice(start, start + shape.numel()), batch_shape, shape[len(batch_shape) :])
            start += shape.numel()
        return cls(blocks)

    @property
    def size(self) -> int:
        """The length of the vector."""
        return max((block.span.stop for block in self.blocks.values()), default=0)

    def get_prefix_size(self, max_size: int) -> int:
        """Find the longest prefix of the vector that splits no site.

        Args:
            max_size: The upper bound on its length.

        Returns:
            Its length, which may be 0.
        """
        ends = (block.span.stop for block in self.blocks.values())
        return max((end for end in ends if end <= max_size), default=0)

    def make_transform(self, site: Site) -> Transform:
        """Build the bijection of one site, given the site's parents.

        Args:
            site: A latent site of the running model.

        Returns:
            The map from its coordinates to its value.
        """
        if site["name"] in self.non_centred:
            return make_non_centred_transform(site, self.data_precisions.get(site["name"]))
        return biject_to(get_support(site["fn"]))


class UnflattenMessenger(Messenger):
    """Sets each continuous latent from an unconstrained vector, and records `log_jacobians` by site.

    Args:
        layout: The layout of `vector`.
        vector: Shape (*particles, dim).
    """

    def __init__(self, layout: LatentLayout, vector: Tensor) -> None:
        super().__init__()
        self.layout, self.vector = layout, vector
        self.log_jacobians: dict[str, Tensor] = {}

    def _pyro_sample(self, message: Site) -> None:
        name = message["name"]
        if not is_sample_statement(message) or not is_latent(message) or is_enumerated(message):
            return
        block = self.layout.blocks.get(name)
        if block is None:
            raise InvalidInputError(
                f"Site '{name}' is sampled in some runs of the model and not others, but the automatic guide "
                "requires a fixed set of sites. Write a guide."
            )
        transform, unconstrained = self.layout.make_transform(message), block.extract_value(self.vector)
        message["value"] = transform(unconstrained)
        event_dim = len(message["fn"].event_shape) - transform.codomain.event_dim
        log_jacobian = _sum_rightmost(
            transform.log_abs_det_jacobian(unconstrained, message["value"]), event_dim
        )
        if torch.is_tensor(message["mask"]):
            # A masked element has no density term; a standard normal keeps its posterior proper.
            log_normal = _sum_rightmost(dist.Normal(0.0, 1.0).log_prob(unconstrained), len(block.event_shape))
            log_jacobian = torch.where(message["mask"], log_jacobian, log_normal)
        self.log_jacobians[name] = log_jacobian


class FlattenMessenger(Messenger):
    """Collects the unconstrained coordinates of the latents of one run.

    Args:
        layout: The layout of the resulting `vector`.
    """

    def __init__(self, layout: LatentLayout) -> None:
        super().__init__()
        self.layout = layout
        self._values: dict[str, Tensor] = {}

    def _pyro_post_sample(self, message: Site) -> None:
        if message["name"] in self.layout.blocks:
            self._values[message["name"]] = self.layout.make_transform(message).inv(message["value"])

    @property
    def vector(self) -> Tensor:
        """The coordinates, shape (dim,)."""
        return torch.cat([self._values[name].reshape(-1) for name in self.layout.blocks])


def _sum_rightmost(tensor: Tensor, dim_count: int) -> Tensor:
    return tensor.sum(tuple(range(-dim_count, 0))) if dim_count > 0 else tensor
