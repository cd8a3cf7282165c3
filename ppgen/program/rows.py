"""Detecting the row plate and the per-row parameters of a program, by trial runs on a few rows."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import pyro
import torch
from pyro import poutine
from pyro.poutine.indep_messenger import CondIndepStackFrame
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_factor, site_is_subsample
from torch import Tensor

from ppgen.data.arguments import Arguments, Program, is_dtype_error
from ppgen.program.batching import TRIAL_CONFIG, RowPlate
from ppgen.program.checks import InvalidInputError, annotate_nan_errors
from ppgen.program.initialization import BoundedPriorMessenger
from ppgen.program.plates import set_plate_indices
from ppgen.program.sites import Site, get_plate_dims, get_sites, is_observed


def find_row_plate(model: Program, arguments: Arguments, row_names: Collection[str] = ()) -> RowPlate:
    """Find the plate that indexes the rows, by slicing the arguments of each length in turn.

    Args:
        model: The model.
        arguments: Its arguments.
        row_names: The user's `rows=`: the name of the plate, of the per-row arguments, or both.

    Returns:
        The row plate, without per-row parameters.

    Raises:
        InvalidInputError: Unless exactly one plate qualifies.
    """
    row_counts = arguments.row_counts
    argument_names = frozenset(row_names) & row_counts.keys()
    plate_names = set(row_names) - argument_names
    counts = {row_counts[name] for name in argument_names or row_counts}
    if argument_names and len(counts) > 1:
        actual = ", ".join(f"'{name}' has {row_counts[name]}" for name in sorted(argument_names))
        raise InvalidInputError(f"The arguments in rows= must have the same number of rows, but {actual}.")
    errors: list[Exception] = []

    def find_candidates(count: int, sliced: frozenset[str]) -> list[RowPlate]:
        plates = _find_resizable_plates(model, arguments, count, sliced, errors)
        return [RowPlate(plate, count, sliced) for plate in plates if not plate_names or plate in plate_names]

    candidates: list[RowPlate] = []
    for count in sorted(counts, reverse=True):
        same_length = frozenset(name for name in row_counts if row_counts[name] == count)
        candidates += find_candidates(count, argument_names or same_length)
    if not candidates and not argument_names:  # the model may index the full data with its plate
        with _isolate_trial(), annotate_nan_errors(arguments):
            frames = _get_likelihood_frames(arguments.call(poutine.trace(model).get_trace))
        for count in {int(frame.full_size or frame.size) for frame in frames}:
            candidates += find_candidates(count, frozenset())
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        choices = " or ".join(f"rows={rows.name!r} ({rows.row_count} rows)" for rows in candidates)
        raise InvalidInputError(
            f"More than one plate could index the rows. Name the one to batch: {choices}."
        )
    for error in filter(is_dtype_error, errors):
        raise error
    hint = next((str(error) for error in errors if isinstance(error, _NoRowPlateError)), "")
    raise InvalidInputError(
        f"Found no plate{''.join(f' {plate!r}' for plate in plate_names)} that indexes the rows. {hint}Put "
        "the observed sites in `with pyro.plate('rows', len(y))`, give each per-row argument its rows on "
        "the first dimension, and name those arguments if others have the same length: rows=['x', 'y']."
    ) from next(iter(errors), None)


def find_row_parameters(program: Program, arguments: Arguments, rows: RowPlate) -> dict[str, int]:
    """Find the parameters whose shapes depend on the number of rows.

    Args:
        program: The model or the guide.
        arguments: The arguments for all rows.
        rows: The row plate.

    Returns:
        The row dimension of each such parameter, by name.

    Raises:
        InvalidInputError: If such a parameter does not have exactly one entry per row.
    """
    sizes = _choose_probe_sizes(arguments, rows.row_count)
    first, second = (_trace_trial(program, rows, arguments, size) for size in sizes)
    row_dims = {}
    for name, site in first.nodes.items():
        if site["type"] == "param" and torch.is_tensor(site["value"]):
            size_pairs = zip(site["value"].shape, second.nodes[name]["value"].shape, strict=True)
            varying = {dim: list(pair) for dim, pair in enumerate(size_pairs) if pair[0] != pair[1]}
            if list(varying.values()) not in ([], [sizes]):
                raise InvalidInputError(
                    f"Parameter '{name}' has shape {tuple(site['value'].shape)} for {sizes[0]} rows, so it "
                    "cannot be indexed by batch. Give it exactly one row dimension, or omit batch_size."
                )
            if varying:
                row_dims[name] = min(varying)
    return row_dims


@contextmanager
def truncate_rows(arguments: Arguments) -> Iterator[Arguments]:
    """Bound the cost of a trial run by truncating the longest arguments, and the plates of their length.

    Args:
        arguments: The bound arguments. The longest are assumed to be the per-row arguments.

    Yields:
        The truncated arguments, or `arguments` itself if none is too long or they are not batched: a
        full-batch program may cache values, or build its guide, on its first call.
    """
    row_counts, max_rows = arguments.row_counts, TRIAL_CONFIG.max_rows
    count = max(row_counts.values(), default=0)
    if count <= max_rows or not arguments.is_batched:
        yield arguments
        return
    tensors = {name: tensor for name, tensor in arguments.tensors.items() if row_counts.get(name) == count}
    # A plate may be sized by the largest code.
    maxima = {int(t.argmax()) for t in tensors.values() if t.dtype is torch.long and t.dim() == 1}
    indices = sorted(maxima.union(range(max_rows)))
    with _FixedSizePlateMessenger(count, torch.arange(len(indices))):
        yield arguments.map(lambda name, tensor: tensor[indices] if name in tensors else tensor)


class _NoRowPlateError(Exception):
    """An observed site is in no plate with one index per row."""


class _FixedSizePlateMessenger(Messenger):
    """Sets `indices` for every plate that is declared with size `size`."""

    def __init__(self, size: int, indices: Tensor) -> None:
        super().__init__()
        self.size, self.indices = size, indices

    def _pyro_sample(self, message: Site) -> None:
        if site_is_subsample(message) and message["fn"].size == self.size:
            set_plate_indices(message, self.indices)


def _find_resizable_plates(
    model: Program, arguments: Arguments, count: int, sliced: frozenset[str], errors: list[Exception]
) -> list[str]:
    """Return the likelihood's plates that shrink with the `sliced` arguments. Append failures to `errors`."""
    size = _choose_probe_sizes(arguments, count)[0]
    try:
        with _FixedSizePlateMessenger(count, _space_indices(count, size)):
            trace = _trace_trial(model, RowPlate("", count, sliced), arguments, size)
        sites = [site for site in _get_likelihood_sites(trace) if size in site["value"].shape]
    except InvalidInputError:
        raise
    except Exception as error:
        errors.append(error)
        return []
    names = dict.fromkeys(frame.name for frame in _get_likelihood_frames(trace) if frame.size == size)
    plates = [name for name in names if any(name in get_plate_dims(site) for site in sites)]
    errors += [
        _NoRowPlateError(f"Given {size} rows, site '{name}' has shape {tuple(site['value'].shape)}. ")
        for name, site in get_sites(trace, is_observed).items()
        if not plates
    ]
    return plates


def _choose_probe_sizes(arguments: Arguments, count: int) -> list[int]:
    """Return two row counts below `count` that, if possible, equal no dimension of the arguments."""
    used_sizes = {size for tensor in arguments.tensors.values() for size in tensor.shape}
    sizes = [size for size in TRIAL_CONFIG.probe_sizes if size < count]
    return ([size for size in sizes if size not in used_sizes] + sizes + [count, count])[:2]


def _space_indices(count: int, size: int) -> Tensor:
    """Return `size` evenly spaced indices into `count` rows."""
    return torch.linspace(0, count - 1, size, dtype=torch.float64).long()


@contextmanager
def _isolate_trial() -> Iterator[None]:
    """Restore the parameter store and torch's generator on exit, and bound the latents' values."""
    with pyro.get_param_store().scope(), torch.no_grad(), torch.random.fork_rng([]), BoundedPriorMessenger():
        yield


def _trace_trial(program: Program, rows: RowPlate, arguments: Arguments, size: int) -> poutine.Trace:
    indices = _space_indices(rows.row_count, size)
    with _isolate_trial(), rows.use_batch(arguments, indices) as batch, annotate_nan_errors(batch, indices):
        return batch.call(poutine.trace(program).get_trace)


def _get_likelihood_sites(trace: poutine.Trace) -> list[Site]:
    """Return the observed sites, or the factors of a model that has no observed site."""
    return list((get_sites(trace, is_observed) or get_sites(trace, site_is_factor)).values())


def _get_likelihood_frames(trace: poutine.Trace) -> list[CondIndepStackFrame]:
    sites = _get_likelihood_sites(trace)
    return [frame for site in sites for frame in site["cond_indep_stack"] if frame.vectorized]
