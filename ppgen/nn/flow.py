"""A normalizing flow as a Pyro distribution."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, get_args

import pyro.distributions as dist
import torch
from torch import Tensor, nn

from ppgen.data.validation import check_argument, check_choice, check_integer, is_integer
from ppgen.locking import synchronized
from ppgen.nn.adapter import Adapter, flatten_transforms
from ppgen.nn.elementwise import Affine, Spline
from ppgen.nn.transforms import Autoregressive, Bijection, Chain, Coupling

FlowKind = Literal["affine_coupling", "affine_autoregressive", "spline_coupling", "spline_autoregressive"]
Direction = Literal["log_prob", "sample"]


class FlowDistribution(nn.Module):
    """A module that maps an optional context c to the distribution of x = G(z; c), with z ~ N(0, I):

        log p(x | c) = log N(z; 0, I) - log |det dG/dz|.

    Papamakarios et al. (2021), "Normalizing Flows for Probabilistic Modeling and Inference". G is
    initialized to the identity, and expects standardized x and c. Nothing is cached, so `log_prob` of a draw
    inverts G; `from_noise` gives a draw and its log-determinant in one pass.

        flow = FlowDistribution(3, context=2)
        pyro.module("flow", flow)
        pyro.sample("x", flow(c), obs=x)

    Args:
        features: The size of x.
        context: The size of c, or 0 for none.
        kind: "affine_coupling" (RealNVP), "affine_autoregressive" (MAF or IAF), "spline_coupling" or
            "spline_autoregressive" (NSF).
        layers: The number of transforms in G.
        hidden: The hidden widths of each transform's conditioner.
        bins: The number of bins in each spline.
        bound: Splines are the identity outside [-bound, bound].
        fast: The direction that takes one pass in an autoregressive flow: "log_prob" (MAF) or "sample"
            (IAF). The other takes one for each feature. Couplings take one pass either way.
        transforms: Your own Pyro transforms, from noise to x, in place of those that the six arguments
            above describe. They keep their initial values and become submodules. `log_prob`
            requires their inverses, which some, such as `planar`, lack.
    """

    origin: Tensor

    @synchronized
    def __init__(
        self,
        features: int,
        context: int = 0,
        *,
        kind: FlowKind = "spline_coupling",
        layers: int = 4,
        hidden: Sequence[int] = (64, 64),
        bins: int = 8,
        bound: float = 5.0,
        fast: Direction = "log_prob",
        transforms: Sequence[Any] | None = None,
    ) -> None:
        super().__init__()
        check_integer("features", features)
        check_integer("context", context, minimum=0)
        self.features, self.context = features, context
        if transforms is None:
            check_choice("kind", kind, get_args(FlowKind))
            check_choice("fast", fast, get_args(Direction))
            is_coupling = kind.endswith("coupling") and features > 1  # a coupling needs two columns
            check_integer("layers", layers, minimum=2 if is_coupling else 1)  # a coupling transforms half
            check_integer("bins", bins, minimum=2)
            check_argument("bound", bound, 0 < bound < math.inf, "a positive, finite number")
            is_valid = isinstance(hidden, Sequence) and len(hidden) > 0 and all(map(is_integer, hidden))
            check_argument("hidden", hidden, is_valid, "one or more positive widths, such as (64, 64)")

            elementwise = Spline(bins, bound) if kind.startswith("spline") else Affine()
            layer_class = Coupling if is_coupling else Autoregressive
            # A layer is cheapest forward, so with fast="log_prob" its forward direction maps x to noise.
            self.transform = Chain(
                (layer_class(elementwise, order, context, hidden), fast == "log_prob")
                for order in _generate_orders(features, layers)
            )
        else:
            self.transform = Chain(_adapt_transforms(features, context, transforms))
        # The base distribution's mean is a buffer, so that it follows to().
        floats = filter(torch.is_floating_point, [*self.parameters(), *self.buffers()])
        self.register_buffer("origin", next(floats, torch.empty(0)).new_zeros(features), persistent=False)

    def forward(self, context: Tensor | None = None) -> dist.TransformedDistribution:
        """Return p(x | context).

        Args:
            context: Shape (..., context), or None for an unconditional flow.

        Returns:
            A distribution with batch shape (...) and event shape (features,).
        """
        context = self._prepare_context(context)
        mean = self.origin if context is None else self.origin.expand(*context.shape[:-1], -1)
        base = dist.Normal(mean, torch.ones_like(self.origin), validate_args=False).to_event(1)
        return _FlowTransformedDistribution(base, [self.transform.condition(context)])

    def from_noise(self, noise: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Compute x = G(noise; context).

        Args:
            noise: Shape (..., features).
            context: Shape (..., context), broadcast against `noise`, or None for an unconditional flow.

        Returns:
            x, of shape (..., features), and log |det dx/dnoise|, of shape (...), which log p(x) subtracts
            from log N(noise).
        """
        _check_last_dim("noise", noise, self.features)
        return self.transform(noise, self._prepare_context(context), inverse=False)

    def to_noise(self, x: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Compute the noise that G maps to `x`.

        Args:
            x: Shape (..., features).
            context: Shape (..., context), broadcast against `x`, or None for an unconditional flow.

        Returns:
            The noise, of shape (..., features), and log |det dnoise/dx|, of shape (...), which log p(x) adds
            to log N(noise).
        """
        _check_last_dim("x", x, self.features)
        return self.transform(x, self._prepare_context(context), inverse=True)

    def _prepare_context(self, context: Tensor | None) -> Tensor | None:
        if context is None:
            if self.context:
                raise ValueError(f"context must have shape (..., {self.context}) for this flow; got None.")
            return None
        if not self.context:
            raise ValueError("context must be None for this flow. Omit it, or build the flow with context=.")
        _check_last_dim("context", context, self.context)
        return context.to(self.origin.dtype)


class _FlowTransformedDistribution(dist.TransformedDistribution):
    """Computes the noise and the Jacobian of `log_prob` in one pass; the base class takes two."""

    def log_prob(self, value: Tensor) -> Tensor:
        """Return the log density of `value`: (..., features) -> (...)."""
        _check_last_dim("value", value, self.event_shape[0])
        if self._validate_args:
            self._validate_sample(value)
        (transform,) = self.transforms
        noise, log_abs_det = transform.bijection(value, transform.context, inverse=True)
        return self.base_dist.log_prob(noise) + log_abs_det


def _generate_orders(features: int, layer_count: int) -> Iterator[Tensor]:
    """Yield column orders in reversed pairs, which transform every column; deinterleave between pairs."""
    order = torch.arange(features)
    for index in range(layer_count):
        if index % 2:
            yield order.flip(0)
            order = torch.cat([order[::2], order[1::2]])
        else:
            yield order


def _adapt_transforms(features: int, context: int, transforms: Sequence[Any]) -> list[tuple[Bijection, bool]]:
    parts = list(flatten_transforms(transforms))
    if not parts:
        raise ValueError("transforms is empty. Pass at least one Pyro transform, or omit it.")
    pyro_transforms = [part for part, _ in parts if not isinstance(part, Bijection)]
    is_conditional = any(isinstance(part, dist.ConditionalTransform) for part in pyro_transforms)
    if is_conditional and not context:
        raise ValueError("transforms has a conditional transform, but context=0. Pass its context size.")
    if context and pyro_transforms and not is_conditional:
        raise ValueError(f"context={context} requires a conditional transform. Add one to transforms.")
    return [
        (part if isinstance(part, Bijection) else Adapter(part, features), is_inverted)
        for part, is_inverted in parts
    ]


def _check_last_dim(name: str, tensor: Tensor, size: int) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor; got {type(tensor).__name__}. Use torch.as_tensor.")
    if tensor.shape[-1:] != (size,):
        raise ValueError(f"{name} must have shape (..., {size}); got {tuple(tensor.shape)}.")
