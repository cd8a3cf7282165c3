"""Fitting a guide by stochastic gradient descent on the negative ELBO."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from pyro import poutine
from pyro.infer.autoguide import AutoGuide
from pyro.nn import PyroModule
from pyro.poutine.guide import GuideMessenger
from torch import Tensor, nn

from ppgen.data.arguments import Arguments, Program, bind_arguments
from ppgen.data.streams import Stream
from ppgen.inference.automatic.guide import AutomaticGuide
from ppgen.inference.binding import Binding
from ppgen.inference.elbo import ROWS, ElboObjective
from ppgen.inference.pair import ModelGuidePair, bind_guide
from ppgen.inference.registration import find_leaf_tensors, reject_unregistered
from ppgen.nn.triangular import Triangular
from ppgen.program.batching import RowPlate
from ppgen.program.bound_model import BoundModel
from ppgen.program.checks import InvalidInputError, annotate_nan_errors, check_observations
from ppgen.program.initialization import BoundedPriorMessenger
from ppgen.program.missing import FillMaskedMessenger
from ppgen.program.parameters import Parameters
from ppgen.program.plates import FullPlateMessenger, PlateRecorder
from ppgen.program.rows import find_row_plate
from ppgen.program.statistics import RowStatistics, make_dependent_site_error
from ppgen.runtime import use_seed
from ppgen.training.history import History, Outcome
from ppgen.training.options import Options
from ppgen.training.source import Source
from ppgen.training.train import Validation, train

# Bounds the memory of a validation pass.
_VALIDATION_BATCH_SIZE = 2048

_MAX_RETRY_COUNT = 8


def build_objective(
    bound_model: BoundModel, guide: Any, loss: Any = None, batch_size: int | None = None
) -> ElboObjective:
    """Bind a guide to a model, and check that their ELBO can be trained.

    Args:
        bound_model: The model and its data.
        guide: A Pyro program, an autoguide or an autoguide class.
        loss: The `loss=` option.
        batch_size: The number of rows per step, or None for all.

    Returns:
        The objective.

    Raises:
        InvalidInputError: If the programs are incompatible, or the loss depends on no parameter.
    """
    pair, rows = bind_guide(bound_model, guide), bound_model.rows
    if rows and rows.total_row_count and not supports_streaming(pair):
        raise InvalidInputError(
            "Streamed data requires a model that sizes its plate by the data, as in len(y), and a guide with "
            "no parameters for each row. Use an amortized guide, or pass in-memory data."
        )
    objective = ElboObjective(pair, loss, batch_size)
    if rows and rows.total_row_count:
        objective.notes.insert(0, f"draws, exports and checks cover {rows.row_count:,} of the rows")
    _check_gradients(objective)
    return objective


def train_guide(objective: ElboObjective, binding: Binding, options: Options) -> History:
    """Train the parameters of the guide and of the model.

    Args:
        objective: The result of `build_objective`.
        binding: Provides the stream and the validation data.
        options: The user's options.

    Returns:
        The history, with the notes of `objective`.
    """
    pair, parameters, sources = objective.pair, objective.parameters, dict(objective.sources)
    if options.kl_weight is not None:
        objective.prepare_kl_weight()
    if not parameters.unconstrained:
        with parameters.activate_eval():
            losses = torch.tensor([float(objective.backward({}))], device="cpu")
        reason, device = "every latent is summed out", str(parameters.device)
        return History(losses, Outcome.CONVERGED, reason=reason, notes=objective.notes, device=device)
    batch_size = sources[ROWS].batch_size if ROWS in sources else None
    if ROWS in sources:
        sources[ROWS] = _attach_rows(sources[ROWS], pair, binding.stream)
    arguments = binding.validation_arguments
    history = train(
        objective,
        sources,
        _build_validation(objective, arguments, binding.config.row_names) if arguments else None,
        options,
        placement=pair.bound_model.placement,
        element_count=pair.bound_model.estimate_element_count(objective.elbo.num_particles, batch_size),
        steps_per_epoch=objective.steps_per_epoch,
        networks=dict.fromkeys(_find_network_weights(parameters)),
        identity={"loss": (type(objective.elbo).__name__, objective.elbo.num_particles)},
    )
    history.notes[:0] = objective.notes
    return history


def _attach_rows(source: Source, pair: ModelGuidePair, stream: Stream | None) -> Source:
    """Return `source` with the per-row arguments, in order of name, or with a reader of them."""
    bound_model, dtype = pair.bound_model, pair.bound_model.parameters.dtype

    def get_row_tensors(arguments: Arguments) -> list[Tensor]:
        assert bound_model.rows
        return [arguments.tensors[name] for name in sorted(bound_model.rows.argument_names)]

    tensors = get_row_tensors(bound_model.arguments)
    if stream is None:
        return replace(source, tensors=tensors, allows_window=lambda: supports_streaming(pair))

    def read_batches() -> Iterator[list[Tensor]]:
        for batch in stream.iterate_batches():
            arguments = bind_arguments(bound_model.original, batch, dtype, reference=bound_model.arguments)
            yield get_row_tensors(arguments)

    return replace(source, read=read_batches, sample=tensors)


def supports_streaming(pair: ModelGuidePair) -> bool:
    """Test whether a fit can read its rows from a stream.

    Args:
        pair: The model and the guide.

    Returns:
        Whether both can run on any rows, without knowing their indices in the full data.
    """
    bound_model, rows = pair.bound_model, pair.bound_model.rows
    if rows is None or not rows.argument_names or _has_row_parameters(pair, rows):
        return False
    with (
        bound_model.parameters.activate_eval(),
        BoundedPriorMessenger(),
        bound_model.use_batch(torch.arange(1)) as batch,
        PlateRecorder() as plates,
    ):
        batch.call(bound_model.model)
    return plates.sizes[rows.name] == 1


def _has_row_parameters(pair: ModelGuidePair, rows: RowPlate) -> bool:
    parameters = pair.bound_model.parameters
    has_row_latents = any(name in pair.trace for name in replace(pair.bound_model, rows=rows).row_latents)
    non_network = set(parameters.unconstrained.values()) - _find_network_weights(parameters)
    has_row_shape = any(rows.row_count in tensor.shape for tensor in non_network)
    return bool(rows.parameter_dims) or (has_row_latents and has_row_shape)


def _check_gradients(objective: ElboObjective) -> None:
    """Run one backward pass, which also runs Pyro's checks, and report parameters that cannot be trained."""
    parameters = objective.parameters
    with parameters.activate_eval():
        leaves = find_leaf_tensors(objective.programs)
        previous_gradients = {tensor: tensor.grad for tensor in leaves}
        try:
            for tensor in leaves:
                tensor.grad = None
            _run_backward_pass(objective)
            registered = set(parameters.unconstrained.values())
            used = {tensor for tensor in (*leaves, *registered) if tensor.grad is not None}
        finally:
            for tensor in (*leaves, *parameters.get_tensors()):
                tensor.grad = previous_gradients.get(tensor)
        reject_unregistered(used - registered, objective.programs)
    if not used and (parameters.unconstrained or not objective.pair.bound_model.enumerated):
        raise InvalidInputError(
            "There is nothing to fit: the loss depends on no parameter. Declare parameters with pyro.param, "
            "and register each network with pyro.module."
        )


def _run_backward_pass(objective: ElboObjective) -> None:
    """Retry for the automatic guide, a few of whose draws may cross a boundary of the support."""
    for _ in range(_MAX_RETRY_COUNT * isinstance(objective.pair.original, AutomaticGuide)):
        with suppress(ValueError):
            objective.backward(objective.check_feed)
            return
    objective.backward(objective.check_feed)


def _build_validation(objective: ElboObjective, arguments: Arguments, row_names: Sequence[str]) -> Validation:
    """Check the validation data, and define its loss, scaled to the number of training rows."""
    pair, rows = objective.pair, _find_validation_rows(objective.pair, row_names)
    model = pair.bound_model.with_handler(FillMaskedMessenger()).model

    def average_batches(data: Arguments, evaluate: Callable[[Arguments, Tensor | None], float]) -> float:
        with FullPlateMessenger():
            if rows is None:
                return evaluate(data, None)
            total, row_count = 0.0, len(data.tensors[min(rows.argument_names)])
            for row_indices in torch.arange(row_count).split(_VALIDATION_BATCH_SIZE):
                with rows.use_batch(data, row_indices) as batch:
                    total += len(row_indices) * evaluate(batch, row_indices)
            return total / row_count

    def check_batch(program: Program, batch: Arguments, row_indices: Tensor | None) -> float:
        with BoundedPriorMessenger(), annotate_nan_errors(batch, row_indices):
            check_observations(batch.call(poutine.trace(program).get_trace), row_indices, at_prior=True)
        return 0.0

    def compute_loss(tensors: Sequence[Tensor], kl_weight: float | None) -> float:
        data = arguments.map(dict(zip(arguments.tensors, tensors, strict=True)).get)
        fixed_model = (has_statistics and _fix_statistics(pair.bound_model, data, model)) or model
        return average_batches(data, lambda batch, _: objective.evaluate(fixed_model, batch, kl_weight))

    try:
        with use_seed(0), objective.parameters.activate_eval(), torch.no_grad():
            # A model that takes statistics over its rows cannot have been bound to batches.
            fixed = None if pair.bound_model.rows else _fix_statistics(pair.bound_model, arguments, model)
            has_statistics = fixed is not None
            average_batches(arguments.to(objective.parameters.device), partial(check_batch, fixed or model))
    except InvalidInputError as error:
        raise InvalidInputError(f"In the validation data: {error}") from None
    return Validation(list(arguments.tensors.values()), compute_loss)


def _fix_statistics(bound_model: BoundModel, data: Arguments, model: Program) -> Program | None:
    """Return `model` with its statistics taken from the training rows, or None if it has no statistics.

    A statistic may involve parameters, so the result is valid only until the next step.
    """
    training = bound_model.arguments.to(bound_model.parameters.device)
    tensors = training.tensors
    row_counts = {
        len(tensors[name])
        for name, tensor in data.tensors.items()
        if name in tensors and tensors[name].dim() and not torch.equal(tensor.cpu(), tensors[name].cpu())
    }
    with use_seed(0), BoundedPriorMessenger():
        row_statistics = RowStatistics(model, training, {})
        statistics = [row_statistics.find_statistics(count, is_resized=True) for count in row_counts]
    for site in (site for entry in statistics for site in entry.dependent_sites):
        raise make_dependent_site_error(site)
    if not any(entry.values for entry in statistics):
        return None
    return lambda *args, **kwargs: row_statistics.substitute(statistics, model)(*args, **kwargs)


def _find_validation_rows(pair: ModelGuidePair, row_names: Sequence[str]) -> RowPlate | None:
    """Return the plate along which to batch the validation data, or None to evaluate it whole."""
    bound_model = pair.bound_model
    try:
        with bound_model.parameters.activate_eval():
            rows = bound_model.rows or find_row_plate(bound_model.model, bound_model.arguments, row_names)
    except InvalidInputError:
        return None
    if _has_row_parameters(pair, rows):
        raise InvalidInputError(
            "The guide has parameters for each training row, so it cannot score validation rows. Use an "
            "amortized guide, or omit validation=."
        )
    return rows if rows.argument_names else None


def _find_network_weights(parameters: Parameters) -> set[Tensor]:
    """Return the trainable parameters of all modules other than autoguides, if any of them is a matrix."""
    with parameters.activate():
        weights: set[Tensor] = {
            parameter
            for module in parameters.modules
            if not isinstance(module, AutoGuide | GuideMessenger)
            and type(module) not in (PyroModule, Triangular)
            for name, parameter in module.named_parameters(recurse=False)
            if parameter.requires_grad and not name.endswith("_unconstrained")
        }
    has_matrix = any(isinstance(weight, nn.Parameter) and weight.dim() > 1 for weight in weights)
    return weights if has_matrix else set()
