"""Mixed precision: linear and convolutional layers run in bfloat16, and everything else in float32."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_AUTOCAST_LAYER_TYPES = (
    nn.Linear,
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)


def find_autocast_layers(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Select the layers that mixed precision applies to.

    Args:
        modules: Every module of the program. Submodules are not searched.

    Returns:
        The linear and convolutional layers.
    """
    return [module for module in modules if isinstance(module, _AUTOCAST_LAYER_TYPES)]


@contextmanager
def use_mixed_precision(modules: Iterable[nn.Module], device: torch.device) -> Iterator[None]:
    """Enable autocast inside each layer only: over a whole program it would also round the log-densities.

    Args:
        modules: Every module of the program. The hooks are removed on exit.
        device: The training device.

    Raises:
        ValueError: If no module is such a layer.
    """
    if not (layers := find_autocast_layers(modules)):
        raise ValueError(
            'precision="mixed" applies to nn.Linear and convolutional layers, and this fit has none. Omit '
            "precision=."
        )
    autocast = torch.autocast(device.type, torch.bfloat16, cache_enabled=False)

    def enter_autocast(*_: Any) -> None:
        autocast.__enter__()

    def exit_autocast(layer: nn.Module, _: Any, output: Tensor | None) -> Tensor | None:
        autocast.__exit__(None, None, None)
        return output.float() if output is not None and output.dtype is torch.bfloat16 else output

    with ExitStack() as stack:
        for layer in layers:
            stack.callback(layer.register_forward_pre_hook(enter_autocast).remove)
            stack.callback(layer.register_forward_hook(exit_autocast, always_call=True).remove)
        yield
