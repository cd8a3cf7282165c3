"""A model bound to its data and to a private parameter store, and validated."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from torch import Tensor

from ppgen.data.arguments import Arguments, Program, get_signature
from ppgen.program.batching import RowPlate
from ppgen.program.checks import annotate_nan_errors, check_densities, check_observations
from ppgen.program.initialization import BoundedPriorMessenger
from ppgen.program.missing import FillMaskedMessenger
from ppgen.program.parameters import Parameters
from ppgen.program.placement import Placement
from ppgen.program.plates import PlateRecorder
from ppgen.program.rows import find_row_parameters, find_row_plate
from ppgen.program.sites import compute_log_prob, get_sites, is_enumerated, is_latent, is_observed
from ppgen.program.vectorize import ElementCounter
from ppgen.runtime import disable_validation


def apply_handler(handler: Messenger, program: Program) -> Program:
    """Wrap a program in an effect handler.

    Args:
        handler: Entered for each call.
        program: A model or a guide.

    Returns:
        A program with the same signature.
    """

    def run(*args: Any, **kwargs: Any) -> Any:
        with handler:
            return program(*args, **kwargs)

    run.__signature__ = get_signature(program)  # type: ignore[attr-defined]
    return run


@dataclass(frozen=True)
class BoundModel:
    """A model, its data and the structure found in one run. Create one with `bind_model`.

    Copies share `parameters` and `placement`.

    Attributes:
        original: The user's callable.
        model: `original` under ppgen's handlers. Call it with `parameters` active.
        arguments: The data.
        parameters: The private parameter store.
        rows: The plate along which the data is batched, if it is.
        check_indices: The rows on which validation checks run, shape (count,), if the data is batched.
        trace: One run of the model on those rows, at bounded prior draws.
        plates: The plates of that run.
        element_count: The number of tensor elements that the run computed.
        all_arguments: The data as it was passed, before any validation split or move to a device.
        placement: Selects the device of each computation.
    """

    original: Program
    model: Program
    arguments: Arguments
    parameters: Parameters
    rows: RowPlate | None = None
    check_indices: Tensor | None = None
    trace: poutine.Trace = field(default_factory=poutine.Trace)
    plates: PlateRecorder = field(default_factory=PlateRecorder)
    element_count: int = 0
    all_arguments: Arguments | None = None
    placement: Placement = field(default_factory=Placement)

    @property
    def enumerated(self) -> list[str]:
        """The names of the sites marked for enumeration."""
        return list(get_sites(self.trace, is_enumerated))

    @property
    def row_latents(self) -> list[str]:
        """The names of the latent sites inside the plate `rows`."""
        latents = get_sites(self.trace, is_latent)
        return [name for name, site in latents.items() if self.rows and self.rows.contains_site(site)]

    def with_handler(self, handler: Messenger) -> Self:
        """Wrap the model in an effect handler.

        Args:
            handler: Entered for each call of `model`.

        Returns:
            A copy that shares the parameters and the arguments.
        """
        return replace(self, model=apply_handler(handler, self.model))

    def with_row_parameters(self, program: Program) -> Self:
        """Create the per-row parameters of `program` at full size.

        Args:
            program: The model or a guide. `parameters` must be active.

        Returns:
            A copy whose batches index those parameters by row.
        """
        if not self.rows or not (row_dims := find_row_parameters(program, self.arguments, self.rows)):
            return self
        self.arguments.call(program)
        return replace(self, rows=replace(self.rows, parameter_dims={**self.rows.parameter_dims, **row_dims}))

    def to(self, device: torch.device) -> Self:
        """Move the arguments. The shared `parameters` are moved separately.

        Args:
            device: The destination.

        Returns:
            A copy with its arguments on `device`.
        """
        return replace(self, arguments=self.arguments.to(device))

    def estimate_element_count(self, draw_count: int, row_count: int | None = None) -> float:
        """Estimate the number of tensor elements that a vectorized run reads and computes.

        Args:
            draw_count: The number of particles, draws or chains.
            row_count: The batch size, or None for all rows.

        Returns:
            The elements of the data, plus those that the model computes for all draws.
        """
        data_count = sum(tensor.numel() for tensor in self.arguments.tensors.values())
        if self.rows is None or self.check_indices is None:
            return data_count + draw_count * self.element_count
        per_row = data_count / self.rows.row_count + draw_count * self.element_count / len(self.check_indices)
        return per_row * (row_count or self.rows.row_count)

    def use_device(
        self,
        is_large: bool,
        dry_run: Callable[[torch.device], object] | None = None,
        datasets: Sequence[Arguments] = (),
        guide: Program | None = None,
    ) -> AbstractContextManager[torch.device]:
        """Move `parameters` and `arguments` to the device that `placement` selects, for one computation.

        Args:
            is_large: Whether the work reaches its threshold in `PLACEMENT`.
            dry_run: Tests the device. By default, the log-densities of the model and `guide` are computed.
            datasets: Further data to move.
            guide: A guide that the computation runs.

        Returns:
            A context that yields the device, and moves everything back on exit.
        """

        def compute_densities(device: torch.device) -> None:
            indices = None if self.check_indices is None else self.check_indices.to(device)
            with self.parameters.activate_eval(self.original), torch.no_grad(), disable_validation():
                for program in filter(None, (guide, BoundedPriorMessenger()(self.model))):
                    with self.use_batch(indices) as batch:
                        trace = batch.call(poutine.trace(program).get_trace)
                    for site in get_sites(trace).values():
                        compute_log_prob(site)

        datasets, is_batched = [self.arguments, *datasets], self.rows is not None
        return self.placement.use_device(
            self.parameters, is_large, dry_run or compute_densities, datasets, is_batched
        )

    def use_batch(self, row_indices: Tensor | None) -> AbstractContextManager[Arguments]:
        """Restrict the model to a batch of rows.

        Args:
            row_indices: Shape (batch_size,), or None for all rows.

        Returns:
            A context that yields the batch's arguments and scales the plate's terms to all rows.
        """
        if self.rows is None or row_indices is None:
            return nullcontext(self.arguments)
        return self.rows.use_batch(self.arguments, row_indices)


def bind_model(
    model: Program, data: Arguments, *, dtype: torch.dtype, rows: Collection[str] | None = None
) -> BoundModel:
    """Bind a model to its data and to a new parameter store, and validate one run of it.

    Args:
        model: A Pyro program.
        data: The model's arguments, as `resolve_dtypes` returns them.
        dtype: The default floating-point dtype under which the model runs.
        rows: None for full-batch use. Otherwise the names of the row plate or of the per-row arguments;
            if empty, the plate is inferred.

    Returns:
        The bound model, on the device of `data`.

    Raises:
        InvalidInputError: If an observation or a density is invalid, or the row plate is ambiguous.
    """
    parameters = Parameters(dtype, data.device)
    data = data.map(lambda _, tensor: tensor.detach() if tensor.requires_grad else tensor)
    bound_model = BoundModel(model, parameters.wrap_program(model), data, parameters).to(parameters.device)
    with parameters.activate_eval(model), BoundedPriorMessenger():
        if rows is not None:
            row_plate = find_row_plate(bound_model.model, bound_model.arguments, rows)
            check_indices = row_plate.select_check_indices(bound_model.arguments)
            bound_model = replace(bound_model, rows=row_plate, check_indices=check_indices)
        return _trace_and_validate(bound_model.with_row_parameters(bound_model.model))


def _trace_and_validate(bound_model: BoundModel) -> BoundModel:
    if any(tensor.isnan().any() for tensor in bound_model.arguments.tensors.values()):
        bound_model = bound_model.with_handler(FillMaskedMessenger())
    indices, plates = bound_model.check_indices, PlateRecorder()
    with bound_model.use_batch(indices) as batch, annotate_nan_errors(batch, indices), torch.no_grad():
        with ElementCounter() as counter:
            trace = batch.call(poutine.trace(apply_handler(plates, bound_model.model)).get_trace)
        if any(
            torch.as_tensor(site["value"]).isnan().any() for site in get_sites(trace, is_observed).values()
        ):
            bound_model = bound_model.with_handler(FillMaskedMessenger())  # the NaN is in a closure
            trace = batch.call(poutine.trace(bound_model.model).get_trace)
        check_observations(trace, indices, at_prior=True)
        check_densities(trace, batch, indices)
    return replace(bound_model, trace=trace, plates=plates, element_count=counter.element_count)
