"""Dense and convolutional networks on flattened rows."""

import math
from collections.abc import Callable, Sequence
from itertools import chain, pairwise

from torch import Tensor, nn

#: Widths of a built-in network's hidden layers, or the user's own module.
Network = Sequence[int] | nn.Module | None


def build_mlp(
    in_size: int,
    hidden: Sequence[int],
    out_size: int,
    dropout: float = 0.0,
    activation: Callable[[], nn.Module] = nn.SiLU,
) -> nn.Sequential:
    """Build a multilayer perceptron.

    Args:
        in_size: The number of input features.
        hidden: The widths of the hidden layers.
        out_size: The number of output features.
        dropout: The dropout probability after each activation; 0 adds no dropout layers.
        activation: A factory for the activation after each hidden layer.

    Returns:
        A module from (..., in_size) to (..., out_size).
    """
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise([in_size, *hidden]):
        layers += [nn.Linear(fan_in, fan_out), activation(), *[nn.Dropout(dropout)] * (dropout > 0)]
    return nn.Sequential(*layers, nn.Linear([in_size, *hidden][-1], out_size))


class ImageLayout:
    """Converts between flattened images and the NCHW layout of convolutions.

    Args:
        shape: (height, width), (channels, height, width) or (height, width, channels). Channels are last
            if the last size is smaller than the first.
    """

    def __init__(self, shape: Sequence[int]) -> None:
        if len(shape) not in (2, 3):
            raise ValueError(f'network="conv" requires 2-D or 3-D rows; got {tuple(shape)}. Use "dense".')
        self.channels_last = len(shape) == 3 and shape[2] < shape[0]
        self.channels, *self.size = (shape[2], *shape[:2]) if self.channels_last else (1, *shape)[-3:]

    def unflatten_images(self, flat: Tensor) -> Tensor:
        """Convert flattened images to NCHW.

        Args:
            flat: Shape (rows, copies * prod(shape)): one or more concatenated images for each row.

        Returns:
            Shape (rows, copies * channels, height, width).
        """
        if self.channels_last:
            flat = flat.unflatten(1, (-1, *self.size, self.channels)).movedim(-1, 2)
        return flat.reshape(len(flat), -1, *self.size)

    def flatten_images(self, images: Tensor) -> Tensor:
        """Invert `unflatten_images`.

        Args:
            images: Shape (rows, copies * channels, height, width).

        Returns:
            Shape (rows, copies * prod(shape)).
        """
        if self.channels_last:
            images = images.unflatten(1, (-1, self.channels)).movedim(2, -1)
        return images.flatten(1)

    def get_downsampled_size(self, layer_count: int) -> list[int]:
        """Compute the image size after strided convolutions.

        Args:
            layer_count: The number of stride-2 layers.

        Returns:
            The height and width.
        """
        return [math.ceil(length / 2**layer_count) for length in self.size]


class ConvEncoder(nn.Module):
    """A convolutional network from flattened images to vectors.

    Args:
        shape: The shape of one image.
        in_size: The number of input features, a multiple of prod(shape).
        hidden: The channel count of each layer. Each layer halves the height and width.
        out_size: The number of output features.
    """

    def __init__(self, shape: Sequence[int], in_size: int, hidden: Sequence[int], out_size: int) -> None:
        super().__init__()
        self.layout = ImageLayout(shape)
        widths = [in_size // math.prod(self.layout.size), *hidden]
        layers = [(nn.Conv2d(*pair, 3, stride=2, padding=1), nn.SiLU()) for pair in pairwise(widths)]
        flat_size = widths[-1] * math.prod(self.layout.get_downsampled_size(len(hidden)))
        self.layers = nn.Sequential(*chain(*layers), nn.Flatten(), nn.Linear(flat_size, out_size))

    def forward(self, flat: Tensor) -> Tensor:
        """Encode images.

        Args:
            flat: Shape (rows, in_size).

        Returns:
            Shape (rows, out_size).
        """
        return self.layers(self.layout.unflatten_images(flat))


class ConvDecoder(nn.Module):
    """A transposed convolutional network from vectors to flattened images.

    Args:
        shape: The shape of one image.
        in_size: The number of input features.
        hidden: The channel counts of the matching `ConvEncoder`, which are applied in reverse.
        out_size: The number of output features, a multiple of prod(shape).
    """

    def __init__(self, shape: Sequence[int], in_size: int, hidden: Sequence[int], out_size: int) -> None:
        super().__init__()
        self.layout = ImageLayout(shape)
        widths = [*reversed(hidden), out_size // math.prod(self.layout.size)]
        initial_shape = (widths[0], *self.layout.get_downsampled_size(len(hidden)))
        layers = [(nn.SiLU(), nn.ConvTranspose2d(*pair, 4, stride=2, padding=1)) for pair in pairwise(widths)]
        input_layer = nn.Linear(in_size, math.prod(initial_shape))
        self.layers = nn.Sequential(input_layer, nn.Unflatten(1, initial_shape), *chain(*layers))

    def forward(self, vectors: Tensor) -> Tensor:
        """Decode vectors.

        Args:
            vectors: Shape (rows, in_size).

        Returns:
            Shape (rows, out_size).
        """
        height, width = self.layout.size
        return self.layout.flatten_images(self.layers(vectors)[..., :height, :width])
