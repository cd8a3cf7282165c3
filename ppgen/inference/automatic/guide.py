"""The automatic guide as a Pyro program."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn

from ppgen.data.arguments import Program
from ppgen.inference.automatic.config import FLOW_CONFIG
from ppgen.nn import FlowDistribution
from ppgen.nn.elementwise import Affine, Elementwise, Spline
from ppgen.nn.transforms import Autoregressive, Bijection, Coupling, LeadingColumnsBijection
from ppgen.nn.triangular import Gaussian, Triangular
from ppgen.program.layout import LatentLayout, UnflattenMessenger
from ppgen.program.sites import Site, is_sample_statement
from ppgen.storage import storable

#: The auxiliary site that holds all latents as one unconstrained vector.
VECTOR_SITE = "_vector"
GUIDE_KINDS = ("auto", "full_rank", "low_rank", "diagonal", "flow")


@storable("Form")
@dataclass(frozen=True)
class GuideSpec:
    """The settings that, with the model, determine the tensor shapes and layout of an automatic guide."""

    kind: str
    rank: int
    non_centred: tuple[str, ...]
    data_precisions: dict[str, Tensor] = field(default_factory=dict)


class AutomaticGuide(nn.Module):
    """Draws one vector from `flow`, and runs the model to map it to the latent sites.

    Running the model gives each site its plates, and a support that may depend on other latents.

    Args:
        model: The model, under its handlers.
        layout: The layout of the vector.
        gaussian: The initial distribution of the vector.
        kind: "flow" adds layers that start as the identity; "full_rank", "low_rank" and "diagonal" name
            the covariance of `gaussian`.
    """

    def __init__(self, model: Program, layout: LatentLayout, gaussian: Gaussian, kind: str) -> None:
        super().__init__()
        self._model = (model,)  # the tuple keeps a model that is a module from becoming a submodule
        self.layout, self.kind = layout, kind
        layers = _build_flow_layers(layout) if kind == "flow" else []
        self.flow = FlowDistribution(layout.size, transforms=[*layers, Triangular(gaussian)])
        self.spec = GuideSpec(kind, gaussian.rank, tuple(layout.non_centred), dict(layout.data_precisions))

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Sample the latents.

        Args:
            *args: The model's positional arguments.
            **kwargs: The model's keyword arguments.

        Returns:
            The value of each continuous latent site.
        """
        pyro.module("automatic_guide", self.flow)
        vector = pyro.sample(VECTOR_SITE, self.flow(), infer={"is_auxiliary": True})
        unflatten = UnflattenMessenger(self.layout, vector)
        with suppress(_AllLatentsSampled), _DeltaGuideMessenger(unflatten) as messenger, unflatten:
            self._model[0](*args, **kwargs)
        return messenger.values


def _build_flow_layers(layout: LatentLayout) -> list[Bijection]:
    """Build an autoregressive spline for the global coordinates, and couplings from them to the rest.

    The couplings shift, scale and skew the groups of a hierarchy as a function of its scales.
    """
    dim, config = layout.size, FLOW_CONFIG
    spline = Spline(bins=config.spline_bins, bound=config.spline_bound)
    global_dim = layout.get_prefix_size(config.max_global_dim) or min(dim, config.max_global_dim)
    layers: list[Bijection] = []
    if global_dim < dim:
        hidden_sizes = config.hidden_sizes if dim <= config.max_spline_dim else ()
        maps: list[Elementwise] = [spline, Affine()] if hidden_sizes else [Affine()]
        layers += [
            Coupling(elementwise, torch.arange(dim), 0, hidden_sizes, global_dim) for elementwise in maps
        ]
    maps = [spline, Affine()] if global_dim > 1 else [spline]
    for elementwise in maps:
        transform = Autoregressive(elementwise, torch.arange(global_dim), 0, config.hidden_sizes)
        layers.append(LeadingColumnsBijection(transform, global_dim))
    return layers


class _AllLatentsSampled(Exception):
    """Skips the rest of the model, which has no latents and is usually most of its cost."""


class _DeltaGuideMessenger(Messenger):
    """Replaces each latent by a point mass that carries its log-Jacobian, and hides the other sites."""

    def __init__(self, unflatten: UnflattenMessenger) -> None:
        super().__init__()
        self.unflatten = unflatten
        self.values: dict[str, Tensor] = {}

    def _pyro_sample(self, message: Site) -> None:
        name = message["name"]
        if name in self.unflatten.log_jacobians:
            value, event_dim = message["value"], len(message["fn"].event_shape)
            log_density = -self.unflatten.log_jacobians[name].expand(value.shape[: value.dim() - event_dim])
            message.update(fn=dist.Delta(value, log_density, event_dim), value=None, scale=1.0, mask=None)
        elif is_sample_statement(message):
            message["stop"] = True

    def _pyro_post_sample(self, message: Site) -> None:
        if message["name"] in self.unflatten.log_jacobians:
            self.values[message["name"]] = message["value"]
            if len(self.values) == len(self.unflatten.layout.blocks):
                raise _AllLatentsSampled
