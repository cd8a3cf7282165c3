"""A program's log-density at fixed latent values, site by site, by which files identify the program.

The values come from a formula, not from a random generator, so every machine computes the same
fingerprint up to rounding.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import biject_to

from ppgen.data.arguments import Program
from ppgen.program.bound_model import BoundModel
from ppgen.program.plates import FullPlateMessenger
from ppgen.program.sites import (
    Site,
    compute_log_prob,
    get_base_constraint,
    get_base_distribution,
    get_plate_dims,
    is_deterministic,
    is_sample_statement,
)
from ppgen.program.supports import get_support
from ppgen.runtime import disable_validation, use_seed

#: For each site, its log-density and the error that rounding or the program's own noise can cause.
Fingerprint = dict[str, tuple[float, float]]


@dataclass(frozen=True)
class _FingerprintConfig:
    #: Relative to the sum of a site's absolute terms: about 40 ulps of float32.
    tolerance: float = 5e-6
    #: A GPU may convolve float32 in TF32, which keeps 10 bits.
    cuda_tolerance: float = 1e-3
    #: Runs with other seeds, and latents that differ by an ulp each, measure noise and ill-conditioning,
    run_count: int = 3
    #: and this multiple of their range is tolerated.
    range_factor: float = 100
    #: Bounds the memory of a batched program. Part of the file format, as are the fixed values.
    batch_size: int = 1024


_CONFIG = _FingerprintConfig()


def compute_fingerprint(
    bound_model: BoundModel, program: Program, *, max_batches: int | None = None, is_ordered: bool = True
) -> Fingerprint:
    """Evaluate each site of a program at fixed latent values and the current parameters.

    Args:
        bound_model: The data, its row plate and the parameters. The data is taken before any validation
            split. A stream's sample is random, so fixed values replace its rows.
        program: The model or a guide.
        max_batches: The number of batches to evaluate if the data is batched, or None for all.
        is_ordered: Whether the latents of a batch differ by row, so that the order of the rows counts.

    Returns:
        The fingerprint. It omits any sites after an error, and accepts any value for a site that only some
        runs sample.
    """
    arguments, rows, parameters = bound_model.all_arguments, bound_model.rows, bound_model.parameters
    arguments = arguments or bound_model.arguments
    if rows and (names := rows.argument_names):
        if rows.total_row_count:
            arguments = arguments.map(lambda name, t: _make_fixed_rows(t) if name in names else t)
        rows = replace(rows, row_count=arguments.row_counts[min(names)])
    bound_model = replace(bound_model, arguments=arguments, rows=rows)

    def evaluate_batch(indices: Tensor | None, run_index: int) -> dict[str, Tensor]:
        messenger = _FixedLatentMessenger(run_index, rows.name if rows and not is_ordered else None)
        with bound_model.use_batch(indices) as batch, use_seed(run_index), messenger, FullPlateMessenger():
            batch = batch.to(parameters.device)
            with suppress(Exception):  # the program may reject the fixed values, which must not fail a save
                batch.call(program)
        return messenger.sums

    with parameters.activate_eval(bound_model.original), torch.no_grad(), disable_validation():
        batches: Sequence[Tensor | None] = [None]
        if rows:
            batches = torch.arange(rows.row_count, device="cpu").split(_CONFIG.batch_size)[:max_batches]
        runs = [evaluate_batch(batches[0], index) for index in range(_CONFIG.run_count)]
        results = [runs[0], *(evaluate_batch(indices, 0) for indices in batches[1:])]
    # Each batch is scaled to all rows, so the total is their mean, weighted by size.
    sizes = [1 if indices is None else len(indices) for indices in batches]
    is_tf32 = parameters.device.type == "cuda" and parameters.dtype is torch.float32
    tolerance, fingerprint = _CONFIG.cuda_tolerance if is_tf32 else _CONFIG.tolerance, {}
    for name in dict.fromkeys(name for run in runs for name in run):
        terms = (size * sums[name] for size, sums in zip(sizes, results, strict=True) if name in sums)
        value, magnitude = (sum(terms, torch.zeros(2, device="cpu")) / sum(sizes)).tolist()
        values = [float(run[name][0]) for run in runs if name in run]
        value_range = max(values) - min(values) if len(values) == len(runs) else math.inf
        fingerprint[name] = value, tolerance * (1 + magnitude) + _CONFIG.range_factor * value_range
    return fingerprint


def find_changed_site(stored: Mapping[str, tuple[float, float]], actual: Fingerprint) -> str | None:
    """Compare two fingerprints.

    Args:
        stored: The fingerprint in a file.
        actual: The fingerprint of the program.

    Returns:
        The first site whose log-densities differ, or None. An absent site has a log-density of 0.
    """
    for name in {**actual, **stored}:
        (first, first_error), (second, second_error) = (f.get(name, (0, 0)) for f in (stored, actual))
        if abs(first - second) > first_error + second_error:
            return name
    return None


def compute_untrained_fingerprint(bound_model: BoundModel) -> Fingerprint:
    """Evaluate one batch at fixed parameters, whatever their initialization.

    Args:
        bound_model: A model whose parameters are active. Their values are restored.

    Returns:
        The fingerprint of each site's density.
    """
    parameters = bound_model.parameters.unconstrained.values()
    originals = {parameter: parameter.data for parameter in parameters if parameter.requires_grad}
    try:
        for index, parameter in enumerate(originals):
            values = _make_fixed_values(parameter.shape, index) / math.sqrt(
                max(1, parameter.shape[1:].numel())
            )
            parameter.data = values.to(parameter)
        return compute_fingerprint(bound_model, bound_model.model, max_batches=1)
    finally:
        for parameter, data in originals.items():
            parameter.data = data


def _make_fixed_values(shape: torch.Size, offset: int) -> Tensor:
    """Return a low-discrepancy sequence in (-1, 1): the fractional parts of multiples of the golden ratio."""
    indices = torch.arange(shape.numel(), dtype=torch.float64, device="cpu") + offset + 1
    return (2 * (indices * 0.6180339887498949).frac() - 1).view(shape)


def _make_fixed_rows(tensor: Tensor) -> Tensor:
    """Return two rows like those of `tensor`: floats between 0 and 1, true masks and integers of 0."""
    values = _make_fixed_values(torch.Size([2, *tensor.shape[1:]]), 0).abs()
    return values.to(tensor)


class _FixedLatentMessenger(Messenger):
    """Sets each latent to a fixed value, and records each site's sum of terms and of absolute terms."""

    def __init__(self, run_index: int, unordered_plate: str | None) -> None:
        super().__init__()
        self.run_index, self.unordered_plate = run_index, unordered_plate
        self.sums: dict[str, Tensor] = {}

    def _pyro_sample(self, message: Site) -> None:
        is_delta = isinstance(get_base_distribution(message["fn"]), dist.Delta)
        if is_sample_statement(message) and message["value"] is None and not is_delta:
            with suppress(NotImplementedError, AttributeError):  # with no known support, it is a seeded draw
                message["value"] = self._make_value(message)

    def _pyro_post_sample(self, message: Site) -> None:
        if not is_sample_statement(message) or is_deterministic(message):
            return
        # Some flows have no inverse, and so no density at a given value.
        with suppress(NotImplementedError, KeyError, AttributeError):
            is_delta = isinstance(get_base_distribution(message["fn"]), dist.Delta)
            terms = message["value"] * message["scale"] if is_delta else compute_log_prob(message)
            terms = torch.as_tensor(terms).double().nan_to_num(0, 0, 0)
            self.sums[message["name"]] = torch.stack([terms.sum(), terms.abs().sum()]).cpu()

    def _make_value(self, site: Site) -> Tensor:
        fn, support = site["fn"], get_support(site["fn"])
        batch_shape = list(fn.batch_shape)
        if (row_dim := get_plate_dims(site).get(self.unordered_plate or "")) is not None:
            batch_shape[row_dim] = 1
        offset = sum(site["name"].encode())
        if fn.has_enumerate_support:
            values = fn.enumerate_support(expand=False).reshape(-1, *fn.event_shape)
            indices = (_make_fixed_values(torch.Size(batch_shape), offset).abs() * len(values)).long()
            return values[indices].expand(fn.shape()).contiguous()
        if support.is_discrete:
            lower_bound = getattr(get_base_constraint(support), "lower_bound", 0)
            return torch.ones(fn.shape()) + lower_bound
        transform = biject_to(support)
        shape = torch.Size(transform.inverse_shape(torch.Size([*batch_shape, *fn.event_shape])))
        unconstrained = _make_fixed_values(shape, offset).to(torch.empty(0))
        unconstrained = unconstrained * (1 + self.run_index * torch.finfo(unconstrained.dtype).eps)
        return transform(unconstrained).expand(fn.shape()).contiguous()
