"""Names for the dimensions of a model's sites, and labels for their elements."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from pyro import poutine

from ppgen.compat import get_storage_id
from ppgen.data.arguments import Arguments
from ppgen.program.draws import get_padding_dims, get_unpadded_value
from ppgen.program.sites import get_plate_dims, get_sites, is_deterministic, is_observed


class DimensionNames:
    """Names each site's dimensions by its plates, and their elements by the labels that index them.

    Args:
        trace: One run of the model on all the data.
        arguments: The arguments of that run.

    Attributes:
        constants: The tensor arguments that are not observations.
        coords: The labels of each dimension that has some.
    """

    def __init__(self, trace: poutine.Trace, arguments: Arguments) -> None:
        self._sites = get_sites(trace)
        frames = (frame for site in self._sites.values() for frame in site["cond_indep_stack"])
        self._plate_sizes = {frame.name: frame.size for frame in frames if frame.vectorized}
        observed = get_sites(trace, is_observed)
        storages = {get_storage_id(site["value"]) for site in observed.values()}
        self.constants = {
            name: tensor
            for name, tensor in arguments.tensors.items()
            if name not in observed and get_storage_id(tensor) not in storages
        }
        self.coords: dict[str, Sequence[Any]] = {}
        self._labelled_dims: dict[tuple[str, int], str] = {}
        self._assign_labels(arguments)

    def get_dims(self, name: str) -> list[str | None]:
        """Name the dimensions of one draw of a site.

        Args:
            name: The site's name.

        Returns:
            For each dimension of (*plates, *event), its name or None.
        """
        site = self._sites[name]
        shape, event_dim = site["value"].shape, len(site["fn"].event_shape)
        if is_deterministic(site) and event_dim == len(shape):  # the default of pyro.deterministic
            return self.infer_dims(name, get_unpadded_value(site).shape)
        event_dims = [self._labelled_dims.get((name, dim)) for dim in range(-event_dim, 0)]
        return _drop_repeats(self.get_batch_dims(name, shape[: len(shape) - event_dim]) + event_dims)

    def get_batch_dims(self, name: str, shape: torch.Size) -> list[str | None]:
        """Name the dimensions of a tensor with one element for each event of a site.

        Args:
            name: The site's name.
            shape: The tensor's shape, including the dimensions of size 1 that pad it between plates.

        Returns:
            For each dimension that is not padding, its plate or None.
        """
        site = self._sites[name]
        plates = {(dim, self._plate_sizes[plate]): plate for plate, dim in get_plate_dims(site).items()}
        padding = get_padding_dims(site, shape)
        event_dim = len(site["fn"].event_shape)
        return [
            plates.get((dim, shape[dim])) or self._labelled_dims.get((name, dim - event_dim))
            for dim in range(-len(shape), 0)
            if dim not in padding
        ]

    def infer_dims(self, name: str, shape: torch.Size) -> list[str | None]:
        """Name the dimensions of a tensor that is in no plate.

        Args:
            name: The name of its site or argument.
            shape: The tensor's shape.

        Returns:
            The name of each dimension that labels index. Otherwise, for the first dimension, the plate of
            its size if there is exactly one and it has no labels. None for all others.
        """
        dims = [self._labelled_dims.get((name, dim)) for dim in range(-len(shape), 0)]
        dims = [
            dim if dim and len(self.coords[dim]) == n else None for dim, n in zip(dims, shape, strict=True)
        ]
        plates = [plate for plate, size in self._plate_sizes.items() if (size,) == shape[:1]]
        if len(plates) == 1 and plates[0] not in self.coords:
            dims[0] = dims[0] or plates[0]
        return _drop_repeats(dims)

    def get_element_labels(self, name: str, shape: torch.Size) -> list[str]:
        """Label the elements of one draw of a site.

        Args:
            name: The site's name.
            shape: The draw's shape, (*plates, *event).

        Returns:
            One label for each element in row-major order, such as "cook, 2".
        """
        dims = ([None] * len(shape) + self.get_dims(name))[-len(shape) :] if shape else []
        labels = [self.coords.get(dim or "", range(size)) for dim, size in zip(dims, shape, strict=True)]
        return [", ".join(map(str, element)) for element in itertools.product(*labels)]

    def _assign_labels(self, arguments: Arguments) -> None:
        """Label the dimensions in the schema. One that is in no plate is named after the label argument."""
        claims = Counter(
            dim for dims in {(e.labels, e.dims) for e in arguments.schema.values()} for dim in dims[1]
        )
        for argument, entry in arguments.schema.items():
            # Two sets of labels may index one plate, which then has neither.
            dims = [dim for dim in entry.dims if claims[dim] == 1 and dim not in self._labelled_dims]
            site_dims = [(name, dim) for name, dim in dims if name in self._sites]
            if not entry.labels or not site_dims:
                continue
            plates = {(name, dim): self._find_plate(name, dim) for name, dim in site_dims}
            default = next(filter(None, plates.values()), f"{argument}_label")
            for name, dim in site_dims:
                dim_name = plates[name, dim] or default
                size = self._plate_sizes.get(dim_name) or self._sites[name]["value"].shape[dim]
                unused = range(len(entry.labels), size)
                labels = [*entry.labels[:size], *(f"#{index}" for index in unused)]
                self.coords.setdefault(dim_name, list(map(str, labels)) if unused else labels)
            self._labelled_dims |= {dim: plates.get(dim) or default for dim in dims}

    def _find_plate(self, name: str, dim: int) -> str | None:
        site = self._sites[name]
        batch_dim = dim + len(site["fn"].event_shape)
        return next((plate for plate, own in get_plate_dims(site).items() if own == batch_dim), None)


def _drop_repeats(dims: list[str | None]) -> list[str | None]:
    """Keep the first use of each name, as xarray requires."""
    return [None if dim in dims[:index] else dim for index, dim in enumerate(dims)]
