"""Effect handlers that set and record the indices of plates."""

import sys
from collections.abc import Mapping
from typing import Any

import pyro
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.subsample_messenger import SubsampleMessenger
from pyro.poutine.util import site_is_subsample

from ppgen import compat
from ppgen.program.sites import Site


class _FixedIndicesPlate(pyro.plate):
    """A plate that uses `fixed_indices`, and ignores the `subsample_size` that it was declared with."""

    fixed_indices: torch.Tensor
    subsample_size = property(lambda self: len(self.fixed_indices), lambda self, _: None)


setattr(_FixedIndicesPlate, compat.PLATE_INDICES, property(lambda self: self.fixed_indices, lambda *_: None))


def set_plate_indices(message: Site, indices: torch.Tensor) -> None:
    """Set the indices of a plate that is under construction.

    Args:
        message: The plate's subsample message.
        indices: The indices, of shape (count,). `count` may differ from the plate's `subsample_size`.
    """
    message["done"] = True
    if message["fn"].subsample_size in (None, len(indices)):
        message["value"] = indices
        return
    # Pyro rejects a count other than `subsample_size`, so find the plate on the call stack and override it.
    frame: Any = sys._getframe()
    while frame.f_code is not SubsampleMessenger.__init__.__code__:
        frame = frame.f_back
    plate = frame.f_locals["self"]
    plate.__class__, plate.fixed_indices, message["value"] = _FixedIndicesPlate, indices, None


class PlateIndicesMessenger(Messenger):
    """Sets the indices of plates.

    Args:
        indices: The indices of each plate, by name, each of shape (count,).
    """

    def __init__(self, indices: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self.indices = indices

    def _pyro_sample(self, message: Site) -> None:
        if message["name"] in self.indices and site_is_subsample(message):
            set_plate_indices(message, self.indices[message["name"]])


class FullPlateMessenger(Messenger):
    """Disables random subsampling: each plate with a `subsample_size` gets all its indices."""

    def _pyro_sample(self, message: Site) -> None:
        if site_is_subsample(message) and message["value"] is None and message["fn"].subsample_size:
            set_plate_indices(message, torch.arange(message["fn"].size))


class PlateRecorder(Messenger):
    """Records the declaration of each plate, by name.

    Attributes:
        sizes: The full size of each plate.
        subsample_sizes: The `subsample_size` of each plate that draws a proper subset of its indices.
        explicit_indices: The `subsample` of each plate to which the program passes indices.
    """

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[str, int] = {}
        self.subsample_sizes: dict[str, int] = {}
        self.explicit_indices: dict[str, torch.Tensor] = {}

    def _pyro_sample(self, message: Site) -> None:
        if site_is_subsample(message):
            name, subsample_size = message["name"], message["fn"].subsample_size
            self.sizes[name] = int(message["fn"].size)
            if message["value"] is not None and not message["done"]:
                self.explicit_indices[name] = torch.as_tensor(message["value"])
            elif subsample_size is not None and subsample_size < self.sizes[name]:
                self.subsample_sizes[name] = subsample_size
