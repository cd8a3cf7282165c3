"""Running a fitted model on new rows."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from pyro.poutine import Trace
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ppgen.data.arguments import Arguments, Program, bind_arguments
from ppgen.program.checks import InvalidInputError
from ppgen.program.draws import get_predictions, trace_program
from ppgen.program.plates import set_plate_indices
from ppgen.program.sites import (
    Site,
    get_base_distribution,
    get_plate_dims,
    get_sites,
    is_deterministic,
    is_latent,
    is_observed,
)
from ppgen.program.statistics import RowStatistics, make_dependent_site_error
from ppgen.program.vectorize import Tensors
from ppgen.runtime import disable_validation, use_seed

#: Exceeds any plausible number of groups, so that indexing with it raises an `IndexError`.
_OUT_OF_RANGE_INDEX = 2**20


class NewData:
    """A fitted model bound to new rows, which belong to the groups of the training data.

    An argument that `data` omits keeps its training value. If it is a per-row argument, a placeholder
    replaces it, and `check` verifies that the predictions do not depend on the placeholder. A statistic
    that the model takes over its rows keeps its training value.

    Args:
        model: The model.
        training_arguments: The arguments on which it was fitted.
        statistics: The model's run on all training rows.
        data: The new data, in any form that `bind_arguments` takes.
        dtype: The floating-point dtype of the fit.

    Attributes:
        arguments: The arguments for the new rows.
        local: The names of the per-row latents, which are sampled from their prior.
    """

    def __init__(
        self,
        model: Program,
        training_arguments: Arguments,
        statistics: RowStatistics,
        data: Any,
        dtype: torch.dtype,
    ) -> None:
        device = training_arguments.device
        values = bind_arguments(model, data, dtype, reference=training_arguments).to(device).values
        supplied = Arguments({name: value for name, value in values.items() if value is not None})
        self._model, self._training, self._supplied = model, training_arguments.tensors, supplied.tensors
        self._new_lengths = _match_lengths(self._training, self._supplied)
        self._placeholders = [
            name
            for name, count in training_arguments.row_counts.items()
            if name not in self._supplied and count in self._new_lengths
        ]
        self._probed_placeholders = [
            name for name in self._placeholders if name not in statistics.unread_names
        ]
        defaults = training_arguments.map(
            lambda name, tensor: self._make_placeholder(name, 0) if name in self._placeholders else tensor
        )
        self.arguments = replace(defaults, values=_merge_trees(defaults.values, supplied.values))
        changed_sizes = {
            len(tensor)
            for name, tensor in self._training.items()
            if name in self._supplied and tensor.dim() and not _is_equal(self._supplied[name], tensor)
        }
        self._row_statistics, trace = statistics, statistics.trace
        sizes = changed_sizes | {len(self._training[name]) for name in self._probed_placeholders}
        self._statistics = {
            old: statistics.find_statistics(old, self._new_lengths[old] != old) for old in sizes
        }
        self._dependent_sites = [
            site for old in changed_sizes for site in self._statistics[old].dependent_sites
        ]
        self._row_plates, self._row_counts = self._find_row_plates(trace, changed_sizes)
        self._truncate_latents = False
        latents = get_sites(trace, is_latent)
        self.local = {
            name for name, site in latents.items() if self._row_plates & _get_plate_sizes(site).keys()
        }
        self.local |= self._find_resized_latents({name: site["value"] for name, site in latents.items()})

    def trace(self, latents: Mapping[str, Tensor], arguments: Arguments | None = None) -> Trace:
        """Run the model on the new rows, and resample its observed sites.

        Args:
            latents: One posterior draw, by site name. The values of `local` sites are ignored.
            arguments: A substitute for `self.arguments`.

        Returns:
            The trace.

        Raises:
            InvalidInputError: If the data refers to a group that is not in the training data.
        """
        model = self._make_messenger(latents, self._row_counts)(self._substitute_statistics())
        try:
            return trace_program(model, arguments or self.arguments, resample_observed=True)
        except IndexError as error:
            raise _make_unknown_group_error(str(error)) from error

    def check(self, latents: Mapping[str, Tensor], names: Collection[str] | None) -> None:
        """Raise an `InvalidInputError` for data that would silently give wrong predictions.

        Args:
            latents: One posterior draw, by site name.
            names: The sites to predict; by default, the observed sites.
        """
        try:
            expected = self._compute_fingerprint(latents, names, self.arguments)
        except (RuntimeError, ValueError):
            # Data with only the first groups may shrink their plate. Truncation is the fallback,
            # because it would change a mean over the groups.
            self._truncate_latents = True
            expected = self._compute_fingerprint(latents, names, self.arguments)
        for site in self._dependent_sites:
            if site in expected or site in self.local:
                raise make_dependent_site_error(site)
        for name in self._probed_placeholders:
            for indices in _choose_probe_rows(self._training[name]):
                arguments = self._replace_tensor(name, self._make_placeholder(name, indices))
                actual = self._compute_fingerprint(latents, names, arguments)
                if not all(_is_equal(actual.get(site), value) for site, value in expected.items()):
                    raise InvalidInputError(f"data lacks '{name}', on which the predictions depend. Add it.")
        for name, tensor in self._supplied.items():
            if tensor.dtype is torch.long and tensor.min() < 0 <= self._training.get(name, tensor).min():
                # A negative index would wrap around, so make it raise. A covariate can at most overflow.
                with suppress(RuntimeError), disable_validation():
                    out_of_range = tensor.where(tensor >= 0, _OUT_OF_RANGE_INDEX)
                    self.trace(latents, self._replace_tensor(name, out_of_range))

    def _compute_fingerprint(
        self, latents: Mapping[str, Tensor], names: Collection[str] | None, arguments: Arguments
    ) -> Tensors:
        """Return the log-densities of a seeded draw, which are more sensitive than discrete values."""
        with use_seed(0):
            trace = self.trace(latents, arguments)
        return {
            name: site["value"]
            if is_deterministic(site)
            else get_base_distribution(site["fn"]).log_prob(site["value"])
            for name, site in get_sites(trace).items()
            if name in (names or get_predictions(trace))
        }

    def _substitute_statistics(self) -> Program:
        return self._row_statistics.substitute(self._statistics.values(), self._model)

    def _make_messenger(self, latents: Mapping[str, Tensor], counts: Mapping[int, int]) -> "_ResizeMessenger":
        global_latents = {name: value for name, value in latents.items() if name not in self.local}
        return _ResizeMessenger(global_latents, self._row_plates, counts, self._truncate_latents)

    def _replace_tensor(self, name: str, tensor: Tensor) -> Arguments:
        return self.arguments.map(lambda key, original: tensor if key == name else original)

    def _make_placeholder(self, name: str, indices: int | Tensor) -> Tensor:
        """Return the rows at `indices` of a training argument, tiled to the new length."""
        tensor, indices = self._training[name], torch.as_tensor(indices).reshape(-1)
        return tensor[indices[torch.arange(self._new_lengths[len(tensor)]) % len(indices)]].nan_to_num(0)

    def _find_row_plates(self, trace: Trace, changed_sizes: set[int]) -> tuple[set[str], dict[int, int]]:
        """Return the names of the row plates, and a mapping from their training sizes to their new sizes.

        Groups may have observations too, so choose the plates whose data changed, or else the largest.
        """
        plates = dict(_get_outermost_plate(site) for site in get_sites(trace, is_observed).values())
        sizes = changed_sizes & set(plates.values()) or {max(plates.values(), default=0)}
        row_counts = {old: new for old, new in self._new_lengths.items() if old in sizes}
        return {plate for plate, size in plates.items() if size in sizes}, row_counts

    def _find_resized_latents(self, latents: Tensors) -> set[str]:
        """Find the per-row latents outside plates by their shapes. An unchanged row count is incremented."""
        shapes = [value.shape for name, value in latents.items() if name not in self.local]
        row_counts = {old: new + (old == new) for old, new in self._row_counts.items()}
        messenger = self._make_messenger(latents, row_counts)

        def append_row(_: str, tensor: Tensor) -> Tensor:
            is_unchanged = tensor.dim() and self._row_counts.get(len(tensor)) == len(tensor)
            return torch.cat([tensor, tensor[:1]]) if is_unchanged else tensor

        if any(old in shape for shape in shapes for old in row_counts):
            with suppress(RuntimeError, ValueError, IndexError), use_seed(0):  # the row count may be fixed
                trace_program(
                    messenger(self._substitute_statistics()),
                    self.arguments.map(append_row),
                    resample_observed=True,
                )
        return messenger.resized


class _ResizeMessenger(Messenger):
    """Resizes the row plates, and substitutes the latents whose shapes do not depend on the row count."""

    def __init__(
        self, latents: Mapping[str, Tensor], plates: set[str], row_counts: Mapping[int, int], truncate: bool
    ) -> None:
        super().__init__()
        self.latents, self.plates, self.row_counts, self.truncate = latents, plates, row_counts, truncate
        #: The latents whose shapes changed with the row count, and which were sampled from their prior.
        self.resized: set[str] = set()

    def _pyro_sample(self, message: Site) -> None:
        name, distribution, counts = message["name"], message["fn"], self.row_counts
        if site_is_subsample(message):
            # A plate that still has its training size was declared with a constant.
            if name in self.plates and int(distribution.size) in counts.keys() - counts.values():
                set_plate_indices(message, torch.arange(counts[int(distribution.size)]))
        elif name in self.latents:
            message["value"] = self._resize_latent(name, distribution.shape())

    def _resize_latent(self, name: str, shape: torch.Size) -> Tensor | None:
        value = self.latents[name]
        if value.dim() != len(shape):
            return value
        changes = [(old, new) for old, new in zip(value.shape, shape, strict=True) if old != new]
        if any(change in self.row_counts.items() for change in changes):
            self.resized.add(name)
            return None
        if any(new > old for old, new in changes):
            raise _make_unknown_group_error(
                f"'{name}' has shape {tuple(shape)}, but was fitted with shape {tuple(value.shape)}"
            )
        return value[tuple(map(slice, shape))] if self.truncate else value


def _make_unknown_group_error(cause: str) -> Exception:
    return InvalidInputError(
        f"data refers to a group that the fit has not seen: {cause}. Drop those rows, or refit with that "
        "group in the plate."
    )


def _get_plate_sizes(site: Site) -> dict[str, int]:
    return {frame.name: frame.size for frame in site["cond_indep_stack"]}


def _get_outermost_plate(site: Site) -> tuple[str, int]:
    """Return the name and the size of the plate on the first dimension of a site. The name may be empty."""
    shape, dims = site["value"].shape, get_plate_dims(site)
    first_dim = len(site["fn"].event_shape) - len(shape)
    plates = [item for item in _get_plate_sizes(site).items() if dims.get(item[0], first_dim) == first_dim]
    return plates[-1] if plates else ("", shape[0] if shape else 0)


def _match_lengths(training: Tensors, supplied: Tensors) -> dict[int, int]:
    """Map the training length of each supplied argument to its new length."""
    first_names: dict[int, str] = {}
    for name, tensor in supplied.items():
        original = training.get(name)
        if original is None or not original.dim():
            continue
        if tensor.shape[1:] != original.shape[1:] or not tensor.dim():
            raise InvalidInputError(
                f"'{name}' has shape {tuple(tensor.shape)}, but was fitted with shape "
                f"{tuple(original.shape)}. Only the first dimension, which indexes the rows, may differ."
            )
        first_name = first_names.setdefault(len(original), name)
        if len(supplied[first_name]) != len(tensor):
            raise InvalidInputError(
                f"'{first_name}' has {len(supplied[first_name])} rows and '{name}' has {len(tensor)}. "
                "Pass the same rows for both."
            )
    return {length: len(supplied[name]) for length, name in first_names.items()}


def _choose_probe_rows(tensor: Tensor) -> list[Tensor]:
    """Return the indices of the two extreme rows, so that rare values are tested, and of all rows."""
    sums = tensor.nan_to_num(0).reshape(len(tensor), -1).double().sum(1)
    return [sums.argmax(), sums.argmin(), torch.arange(len(tensor)).flip(0)]


def _merge_trees(defaults: Any, overrides: Any) -> Any:
    if isinstance(defaults, dict) and isinstance(overrides, dict):
        return defaults | {key: _merge_trees(defaults.get(key), value) for key, value in overrides.items()}
    return overrides


def _is_equal(first: Tensor | None, second: Tensor) -> bool:
    """Compare two tensors exactly, with NaN equal to NaN."""
    if first is None or first.shape != second.shape:
        return False
    return bool(((first == second) | (first.isnan() & second.isnan())).all())
