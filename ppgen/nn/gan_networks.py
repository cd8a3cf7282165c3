"""The latent prior, generator and discriminator of a GAN."""

from collections.abc import Sequence
from functools import partial

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from ppgen.nn.networks import ConvDecoder, ConvEncoder, build_mlp
from ppgen.storage import stored_attributes

#: Rows with at most this many features are low-dimensional: they get Fourier features and a mixture prior.
MAX_LOW_DIM_FEATURES = 32
_FREQUENCY_COUNT = 32
_make_activation = partial(nn.LeakyReLU, 0.2)


class LatentPrior(nn.Module):
    """The Pyro program p(z): N(0, I), or a learned mixture of isotropic Gaussians.

    A continuous generator puts mass between the data's modes unless p(z) is multimodal too
    (Gurumurthy et al. 2017).

    Args:
        latent: The size of z.
        components: The number of mixture components; 1 gives a fixed N(0, I).
        points: Training rows, of shape (rows, features). Their clustering sets the initial component scale.
    """

    def __init__(self, latent: int, components: int, points: Tensor) -> None:
        super().__init__()
        is_learned = components > 1
        scale = _estimate_component_scale(points, components) if is_learned else 1.0
        self.means = nn.Parameter((1 - scale**2) ** 0.5 * torch.randn(components, latent), is_learned)
        self.log_sds = nn.Parameter(torch.full((components, 1), scale).log(), is_learned)
        self.logits = nn.Parameter(torch.zeros(components), is_learned)

    def forward(self, row_count: int) -> tuple[Tensor, Tensor]:
        """Sample z in the plate "rows".

        Args:
            row_count: The number of draws.

        Returns:
            z, of shape (row_count, latent), and the log-weight of each draw's component, of shape
            (row_count,), or (1,) with one component.
        """
        log_weights = self.logits.log_softmax(0)
        with pyro.plate("rows", row_count):
            component = log_weights.new_zeros(1, dtype=torch.long)
            if len(log_weights) > 1:
                # One uniform draw for each row, whereas Categorical would draw one for each component.
                uniform = pyro.sample("component", dist.Uniform(0.0, 1.0, validate_args=False))
                component = torch.searchsorted(log_weights.detach().exp().cumsum(0)[:-1], uniform)
            normal = dist.Normal(self.means[component], self.log_sds[component].exp(), validate_args=False)
            return pyro.sample("z", normal.to_event(1)), log_weights[component]


def _estimate_component_scale(points: Tensor, component_count: int) -> float:
    """Return the scaled ratio of nearest-neighbor to mean distance; 1 means no clustering."""
    distances = torch.cdist(points[-1000:], points[:component_count])
    nearest = distances.where(distances > 0, torch.inf).amin(1).median()
    return float((4 * nearest / distances.mean()).nan_to_num(1).clamp(0.02, 1))


@stored_attributes(output_range="ends")
class Generator(nn.Module):
    """A network from noise and an optional context to a flattened row.

    Args:
        shape: The shape of one row.
        in_size: The size of the noise plus that of the context.
        hidden: The hidden widths, or channel counts if convolutional.
        is_conv: Whether to use a `ConvDecoder` instead of an MLP.
        output_range: For pixels, the encoded values of black and white, stacked on the first dimension,
            which bound the output. None leaves it unbounded.
    """

    output_range: Tensor | None

    def __init__(
        self,
        shape: Sequence[int],
        in_size: int,
        hidden: Sequence[int],
        is_conv: bool,
        output_range: Tensor | None,
    ) -> None:
        super().__init__()
        self.register_buffer("output_range", output_range)
        out_size = torch.Size(shape).numel()
        self.layers = (
            ConvDecoder(shape, in_size, hidden, out_size)
            if is_conv
            else build_mlp(in_size, hidden, out_size, 0, _make_activation)
        )

    def forward(self, z: Tensor, context: Tensor | None = None) -> Tensor:
        """Generate rows.

        Args:
            z: Shape (rows, latent).
            context: Shape (rows, context_size), or None.

        Returns:
            Shape (rows, prod(shape)).
        """
        outputs = self.layers(z if context is None else torch.cat([z, context], dim=-1))
        if self.output_range is None:
            return outputs
        low, high = self.output_range
        return torch.lerp(low, high, (outputs + (low / (low - high)).logit(0.01)).sigmoid())


@stored_attributes(amplitudes="heights")
class Discriminator(nn.Module):
    """A network from a flattened row and an optional context to a logit.

    Low-dimensional rows also get random Fourier features, which resolve fine structure.

    Args:
        shape: The shape of one row.
        context_size: The size of the context, or 0 for none.
        hidden: The hidden widths, or channel counts if convolutional.
        is_conv: Whether a `ConvEncoder` precedes the MLP.
    """

    frequencies: Tensor
    amplitudes: Tensor

    def __init__(self, shape: Sequence[int], context_size: int, hidden: Sequence[int], is_conv: bool) -> None:
        super().__init__()
        feature_count = torch.Size(shape).numel()
        frequency_count = _FREQUENCY_COUNT if feature_count <= MAX_LOW_DIM_FEATURES and not is_conv else 0
        scales = torch.logspace(0, 1.5, frequency_count)
        directions = torch.randn(feature_count, frequency_count)
        self.register_buffer("frequencies", directions * scales / feature_count**0.5)
        self.register_buffer("amplitudes", scales.rsqrt())
        self.trunk = ConvEncoder(shape, feature_count, hidden, 128) if is_conv else None
        in_size = (128 if is_conv else feature_count + 2 * frequency_count) + context_size
        self.layers = build_mlp(in_size, (128,) if is_conv else hidden, 1, 0, _make_activation)

    def forward(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        """Score rows.

        Args:
            x: Shape (rows, prod(shape)).
            context: Shape (rows, context_size), or None.

        Returns:
            Logits, of shape (rows, 1).
        """
        features = [self.trunk(x) if self.trunk else x]
        if self.frequencies.numel():
            phases = x @ self.frequencies
            features += [phases.sin() * self.amplitudes, phases.cos() * self.amplitudes]
        features += [] if context is None else [context]
        return self.layers(features[0] if len(features) == 1 else torch.cat(features, dim=-1))
