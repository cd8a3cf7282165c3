"""A guide bound to a model and validated against it."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from pyro import poutine
from pyro.infer.autoguide import AutoDiscreteParallel, AutoGuide
from pyro.infer.autoguide.initialization import InitMessenger
from pyro.poutine.guide import GuideMessenger
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import constraints

from ppgen import compat
from ppgen.data.arguments import Program, check_signature, is_dtype_error
from ppgen.engine.object_graph import walk_object_graph
from ppgen.inference.automatic.guide import AutomaticGuide
from ppgen.program.batching import check_batches
from ppgen.program.bound_model import BoundModel, apply_handler
from ppgen.program.checks import InvalidInputError, annotate_nan_errors, check_pair
from ppgen.program.data_buffers import find_model_data
from ppgen.program.fingerprint import Fingerprint, compute_fingerprint
from ppgen.program.initialization import BoundedPriorMessenger
from ppgen.program.parameters import find_modules
from ppgen.program.plates import PlateIndicesMessenger, PlateRecorder, set_plate_indices
from ppgen.program.sites import Site, is_latent, is_sample_statement


@dataclass(frozen=True)
class ModelGuidePair:
    """A bound model and a guide that shares its parameter store. Create one with `bind_guide`.

    Attributes:
        bound_model: The model and its data.
        original: The user's guide, instantiated if it was a class.
        guide: `original` under ppgen's handlers. Call it with the parameters active.
        trace: One run of the guide on `bound_model.check_indices`.
        plates: The plates of that run.
    """

    bound_model: BoundModel
    original: Any
    guide: Program
    trace: poutine.Trace
    plates: PlateRecorder

    def sample_traces(self, row_indices: Tensor | None) -> tuple[poutine.Trace, poutine.Trace]:
        """Run the guide, and replay the model at its draw.

        Args:
            row_indices: Shape (batch_size,), or None for all rows.

        Returns:
            The model's trace and the guide's.
        """
        with self.bound_model.use_batch(row_indices) as batch, annotate_nan_errors(batch, row_indices):
            guide_trace = batch.call(poutine.trace(self.guide).get_trace)
            model = poutine.replay(self.bound_model.model, guide_trace)
            return batch.call(poutine.trace(model).get_trace), guide_trace

    def compute_fingerprints(self, **options: Any) -> dict[str, Fingerprint]:
        """Return `compute_fingerprint` of the "model" and of the "guide", with the same `options`."""
        programs = {"model": self.bound_model.model, "guide": self.guide}
        if isinstance(self.original, AutomaticGuide):  # the model and the tensors determine it
            del programs["guide"]
        return {role: compute_fingerprint(self.bound_model, p, **options) for role, p in programs.items()}


def _is_autoguide(guide: Any) -> bool:
    return isinstance(guide, AutoGuide | GuideMessenger)


def bind_guide(bound_model: BoundModel, guide: Any) -> ModelGuidePair:
    """Create a guide's parameters in the model's store, and validate the guide against the model.

    Args:
        bound_model: The model and its data.
        guide: A Pyro program, an autoguide or an autoguide class.

    Returns:
        The pair. Its store holds copies of the tensors of all modules that the two programs use.

    Raises:
        InvalidInputError: If the two programs disagree on a site, or cannot be batched as requested.
    """
    parameters = bound_model.parameters
    with parameters.activate_eval(bound_model.original, guide):
        original = _instantiate_guide(guide, bound_model)
        check_signature(original, bound_model.arguments, "guide")
        program = parameters.wrap_program(_hide_non_latent_sites(original))
        bound_model = _create_row_parameters(bound_model, program, _is_autoguide(original))
        trace, plates = _trace_and_validate(bound_model, program)
        if plate_indices := _find_shared_plate_indices(bound_model, plates):
            program = apply_handler(PlateIndicesMessenger(plate_indices), program)
        if bound_model.rows:
            with torch.no_grad():
                with BoundedPriorMessenger():
                    check_batches(bound_model.model, bound_model.arguments, bound_model.rows, "model")
                check_batches(program, bound_model.arguments, bound_model.rows, "guide")
    parameters.copy_module_tensors(bound_model.original, original)
    parameters.mark_data(find_model_data(bound_model))
    return ModelGuidePair(bound_model, original, program, trace, plates)


def _create_row_parameters(bound_model: BoundModel, guide: Program, is_lazy: bool) -> BoundModel:
    """Create the guide's per-row parameters at full size. A lazy guide sizes them on its first call."""
    if not is_lazy:
        with _annotate_batch_errors(bound_model):
            return bound_model.with_row_parameters(guide)
    if set(bound_model.row_latents) - set(bound_model.enumerated):
        bound_model.arguments.call(guide)
        assert bound_model.check_indices is not None
        row_indices = bound_model.check_indices[::2]
        with _annotate_batch_errors(bound_model), bound_model.use_batch(row_indices) as batch:
            batch.call(guide)
    return bound_model


def _trace_and_validate(bound_model: BoundModel, guide: Program) -> tuple[poutine.Trace, PlateRecorder]:
    indices, plates = bound_model.check_indices, PlateRecorder()
    with bound_model.use_batch(indices) as batch, annotate_nan_errors(batch, indices):
        with _annotate_batch_errors(bound_model):
            guide_trace = batch.call(poutine.trace(apply_handler(plates, guide)).get_trace)
        with torch.no_grad(), BoundedPriorMessenger(), _PartialReplayMessenger(guide_trace):
            model_trace = batch.call(poutine.trace(bound_model.model).get_trace)
        check_pair(model_trace, guide_trace)
    return guide_trace, plates


def _find_shared_plate_indices(bound_model: BoundModel, guide_plates: PlateRecorder) -> dict[str, Tensor]:
    """Return the indices that the model passes to plates which the guide would subsample independently."""
    model_indices = bound_model.plates.explicit_indices
    names = model_indices.keys() & guide_plates.sizes.keys() - guide_plates.explicit_indices.keys()
    names -= {bound_model.rows.name} if bound_model.rows else set()
    if names:
        with bound_model.use_batch(bound_model.check_indices) as batch, PlateRecorder() as second_run:
            batch.call(bound_model.model)
        for name in names:
            if not torch.equal(second_run.explicit_indices[name], model_indices[name]):
                raise InvalidInputError(
                    f"The model draws the rows of plate '{name}' itself, so the guide cannot use the same "
                    "indices. Use subsample_size= on the plate, or pass all rows and batch_size=."
                )
    return {name: model_indices[name] for name in names}


class _PartialReplayMessenger(Messenger):
    """Replays a guide's values and plate indices, except those whose shape or support is incompatible."""

    def __init__(self, guide_trace: poutine.Trace) -> None:
        super().__init__()
        self.guide_trace = guide_trace

    def _pyro_sample(self, message: Site) -> None:
        if message["value"] is not None or message["name"] not in self.guide_trace:
            return
        value, fn = self.guide_trace.nodes[message["name"]]["value"], message["fn"]
        if is_sample_statement(message):
            is_checkable = not constraints.is_dependent(fn.support)
            if value.shape == fn.shape() and is_checkable and fn.support.check(value).all():
                message["value"] = value
        elif value is not None and fn.subsample_size in (None, len(value)) and len(value) < fn.size:
            set_plate_indices(message, value)


@contextmanager
def _annotate_batch_errors(bound_model: BoundModel) -> Iterator[None]:
    """Attribute a guide's failure on a batch to its per-row parameters, if there are per-row latents."""
    try:
        yield
    except (RuntimeError, ValueError, IndexError, AssertionError) as error:
        if not bound_model.row_latents or isinstance(error, InvalidInputError) or is_dtype_error(error):
            raise
        raise InvalidInputError(
            f"The guide cannot draw '{bound_model.row_latents[0]}' for a batch of rows. Size its per-row "
            "parameters by the data, as in pyro.param('loc', torch.zeros(len(y))); use AutoNormal or an "
            "amortized guide; or omit batch_size."
        ) from error


def _instantiate_guide(guide: Any, bound_model: BoundModel) -> Any:
    model, enumerated = bound_model.original, bound_model.enumerated
    if inspect.isclass(guide):
        constructor: Callable[[Program], Any] = guide
        hides_sites = enumerated and not issubclass(guide, AutoDiscreteParallel)
        return constructor(poutine.block(model, hide=enumerated) if hides_sites else model)
    if not callable(guide):
        raise TypeError(
            f"guide must be a function, an autoguide or an autoguide class; got a {type(guide).__name__}. "
            "If this is the data, pass it as data=."
        )
    autoguides = list(filter(_is_autoguide, find_modules(guide))) if _is_autoguide(guide) else []
    if enumerated and not any(isinstance(autoguide, AutoDiscreteParallel) for autoguide in autoguides):
        for autoguide in autoguides:
            _hide_sites(autoguide, enumerated)
    return guide


def _hide_sites(autoguide: Any, names: list[str]) -> None:
    """Hide enumerated sites from `autoguide`, which would fail to initialize them."""
    for _, handler in walk_object_graph([autoguide.model]):
        if isinstance(handler, InitMessenger):
            handler.init_fn = functools.partial(_initialize_site, handler.init_fn, names)
    compat.set_autoguide_model(autoguide, poutine.block(autoguide.model, hide=names))


def _initialize_site(init_fn: Callable[[Site], Tensor], hidden_names: list[str], site: Site) -> Tensor | None:
    return None if site["name"] in hidden_names else init_fn(site)


def _hide_non_latent_sites(guide: Any) -> Program:
    """Make a `GuideMessenger`, which runs the model itself, behave as an ordinary guide."""
    if not isinstance(guide, GuideMessenger):
        return guide
    return poutine.block(guide, hide_fn=lambda site: is_sample_statement(site) and not is_latent(site))
