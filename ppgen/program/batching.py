"""Running an unmodified program on a batch of rows, as an unbiased estimate of a run on all rows."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field

import torch
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ppgen.data.arguments import Arguments, Program
from ppgen.program.checks import InvalidInputError
from ppgen.program.plates import set_plate_indices
from ppgen.program.sites import Site, get_plate_dims, get_sites, is_deterministic, is_latent


@dataclass(frozen=True)
class TrialConfig:
    """The sizes of the trial runs that precede training."""

    #: Rows in one trial, so that its cost does not grow with the data.
    max_rows: int = 1024
    #: Row counts that identify the row dimension. Primes rarely equal the size of another dimension.
    probe_sizes: tuple[int, ...] = (37, 31, 29, 23, 19, 17, 13, 11, 7, 5, 3, 2, 1)
    #: `check_batches` splits n rows at n // divisor: very unequal batches have different statistics.
    split_divisors: tuple[int, ...] = (64, 3)


TRIAL_CONFIG = TrialConfig()


@dataclass(frozen=True)
class RowPlate:
    """The plate that indexes the rows of a program, and the tensors with one entry per row.

    Attributes:
        name: The plate's name.
        row_count: The number of rows in the arguments.
        argument_names: The names of the per-row arguments, which have the rows along dimension 0.
        parameter_dims: The row dimension of each per-row parameter, by name.
        total_row_count: The number of rows in the stream, if the arguments are a sample of one.
    """

    name: str
    row_count: int
    argument_names: frozenset[str]
    parameter_dims: Mapping[str, int] = field(default_factory=dict)
    total_row_count: int | None = None

    @contextmanager
    def use_batch(self, arguments: Arguments, indices: Tensor) -> Iterator[Arguments]:
        """Restrict the plate to a batch, and scale its log-densities by row count / batch size.

        Args:
            arguments: The arguments for all rows.
            indices: The batch's row indices, of shape (batch_size,).

        Yields:
            The arguments for the batch.
        """
        with _BatchMessenger(self, indices):
            yield self.select_rows(arguments, indices)

    def select_rows(self, arguments: Arguments, indices: Tensor) -> Arguments:
        """Index the per-row arguments.

        Args:
            arguments: The arguments for all rows.
            indices: Row indices, of shape (batch_size,).

        Returns:
            The arguments for those rows.
        """
        return arguments.map(lambda name, tensor: tensor[indices] if name in self.argument_names else tensor)

    def contains_site(self, site: Site) -> bool:
        """Test for a per-row site.

        Args:
            site: A sample site.

        Returns:
            Whether it is inside the plate.
        """
        return self.name in get_plate_dims(site)

    def select_check_indices(self, arguments: Arguments) -> Tensor:
        """Choose a bounded set of rows for the checks: random rows, and those with extreme or NaN values.

        Args:
            arguments: The arguments for all rows.

        Returns:
            Sorted, distinct row indices, of shape (check_count,).
        """
        if self.row_count <= TRIAL_CONFIG.max_rows:
            return torch.arange(self.row_count)
        indices = [torch.randint(self.row_count, (TRIAL_CONFIG.max_rows,))]
        for name, tensor in arguments.tensors.items():
            if name in self.argument_names and tensor.dtype is not torch.bool:
                # Both reductions return the index of a NaN, if there is one.
                indices.append(torch.stack([tensor.argmin(), tensor.argmax()]) // tensor[0].numel())
        return torch.cat(indices).unique()


class _BatchMessenger(Messenger):
    """Sets the indices and the scale of the row plate, and indexes the per-row parameters."""

    def __init__(self, rows: RowPlate, indices: Tensor) -> None:
        super().__init__()
        self.rows, self.indices = rows, indices

    def _pyro_sample(self, message: Site) -> None:
        rows, batch_size = self.rows, len(self.indices)
        if not site_is_subsample(message):
            for frame in message["cond_indep_stack"]:
                if frame.name == rows.name:
                    message["scale"] = (
                        message["scale"] * (rows.total_row_count or rows.row_count) / int(frame.full_size)
                    )
        elif message["name"] == rows.name:
            # A plate sized by the sliced arguments indexes the batch; any other indexes the full data.
            is_sliced = rows.argument_names and message["fn"].size == batch_size
            set_plate_indices(message, torch.arange(batch_size) if is_sliced else self.indices)

    def _pyro_post_param(self, message: Site) -> None:
        if message["name"] in self.rows.parameter_dims:
            parameter = message["value"]
            message["value"] = parameter.index_select(self.rows.parameter_dims[message["name"]], self.indices)
            message["value"].unconstrained = parameter.unconstrained


def check_batches(program: Program, arguments: Arguments, rows: RowPlate, role: str) -> None:
    """Raise an `InvalidInputError` if splitting the rows changes a log-density at fixed latents.

    Args:
        program: The model or the guide.
        arguments: The arguments for all rows.
        rows: The row plate.
        role: "model" or "guide", for the message.
    """
    indices = rows.select_check_indices(arguments)
    all_positions = torch.arange(len(indices))

    def select_rows(site: Site, tensor: Tensor, positions: Tensor, event_dim: int = 0) -> Tensor:
        dim = get_plate_dims(site).get(rows.name)
        return tensor if dim is None else tensor.index_select(dim - event_dim, positions)

    def trace_batch(positions: Tensor, reference: Mapping[str, Site]) -> dict[str, Site]:
        latents = {
            name: select_rows(site, site["value"], positions, len(site["fn"].event_shape))
            for name, site in reference.items()
            if is_latent(site)
        }
        # After an error the partial trace is compared, so that the message names the site.
        error_handler = suppress(ValueError, RuntimeError, IndexError) if reference else nullcontext()
        tracer = poutine.trace()
        with error_handler, rows.use_batch(arguments, indices[positions]) as batch, tracer:
            batch.call(poutine.condition(program, data=latents))
        return get_sites(tracer.trace, lambda site: not is_deterministic(site))

    def compute_terms(site: Site, positions: Tensor) -> Tensor:
        scale = site["scale"] * (len(positions) / rows.row_count if rows.contains_site(site) else 1)
        return scale_and_mask(site["fn"].log_prob(site["value"]), scale, site["mask"])

    def matches_reference(site: Site, batch: Mapping[str, Site], positions: Tensor) -> bool:
        try:
            actual = compute_terms(batch[site["name"]], positions)
            expected = select_rows(site, compute_terms(site, all_positions), positions)
            tolerance = torch.finfo(actual.dtype).eps ** 0.5
            return actual.shape == expected.shape and actual.allclose(expected, tolerance, tolerance, True)
        except (ValueError, RuntimeError, IndexError, KeyError):
            return False

    reference = trace_batch(all_positions, {})
    # A site that differs between two runs on the same rows has internal noise, and cannot be compared.
    repeated = trace_batch(all_positions, reference)
    comparable = [site for site in reference.values() if matches_reference(site, repeated, all_positions)]
    split_points = sorted({max(2, len(indices) // divisor) for divisor in TRIAL_CONFIG.split_divisors})
    for positions in filter(len, torch.randperm(len(indices)).tensor_split(split_points)):
        batch = trace_batch(positions, reference)
        for site in comparable:
            if not matches_reference(site, batch, positions):
                raise InvalidInputError(
                    f"batch_size would alter the {role}: site '{site['name']}' changes when the rows are "
                    "split into batches. It may use a statistic of all rows, such as X.mean(0), len(y) or "
                    "group.max(), or an adjacent row, or lie outside the row plate. Precompute that value "
                    "and pass it in data=, or omit batch_size."
                )
