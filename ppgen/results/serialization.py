"""The contents of a saved fit, and rebinding them to a program."""

import math
from dataclasses import replace
from typing import Any

import torch

from ppgen.data.arguments import Program, bind_arguments
from ppgen.data.schema import redact_labels
from ppgen.data.streams import Stream
from ppgen.inference.automatic import selection
from ppgen.inference.automatic.guide import AutomaticGuide, GuideSpec
from ppgen.inference.binding import BindingConfig, bind_data
from ppgen.inference.elbo_training import build_objective, supports_streaming
from ppgen.inference.pair import ModelGuidePair
from ppgen.nn.triangular import Gaussian
from ppgen.program.bound_model import BoundModel
from ppgen.program.dtypes import cast_integer_arguments
from ppgen.program.fingerprint import find_changed_site
from ppgen.program.labels import find_labelled_dims, restore_schema
from ppgen.program.sites import compute_log_prob, get_sites, is_latent
from ppgen.program.streaming import is_stream_for, open_data
from ppgen.runtime import disable_validation, use_generator_state, use_seed
from ppgen.storage import BadFile
from ppgen.training.snapshot import create_late_parameters
from ppgen.training.validation import evaluate_or_nan

# Format 1's stored log-ratio covers this many rows.
_REFERENCE_ROW_COUNT = 256


def serialize_pair(pair: ModelGuidePair, config: BindingConfig) -> dict[str, Any]:
    """Collect what is needed to restore a fitted pair, other than its code and data.

    Args:
        pair: The fitted model and guide.
        config: How the model was bound to its data.

    Returns:
        Storable values under their stored names.
    """
    # The order of batched rows matters only to a guide with parameters for each row.
    with use_seed(0):
        is_ordered = isinstance(pair.original, AutomaticGuide) and bool(pair.bound_model.row_latents)
        is_ordered = is_ordered or not supports_streaming(pair)
    arguments, rows = pair.bound_model.all_arguments or pair.bound_model.arguments, pair.bound_model.rows
    return {
        "setup": config,
        "schema": redact_labels(arguments.schema, {} if rows and rows.total_row_count else arguments.tensors),
        "form": pair.original.spec if isinstance(pair.original, AutomaticGuide) else None,
        "latents": _get_global_latent_shapes(pair.bound_model),
        "tensors": pair.bound_model.parameters.export_tensors(),
        "densities": pair.compute_fingerprints(is_ordered=is_ordered),
        "is_ordered": is_ordered,
    }


def restore_pair(stored: dict[str, Any], model: Program, guide: Any, data: Any) -> ModelGuidePair:
    """Bind a model and a guide as they were fitted, and load their parameters.

    Args:
        stored: The result of `serialize_pair`.
        model: The model that was fitted.
        guide: The `guide` that `ppgen.fit` was given.
        data: The data that was fitted.

    Returns:
        The fitted pair.

    Raises:
        BadFile: If the kind of guide, a tensor, or a site's shape or density differs from the file's.
    """
    config, guide = stored["setup"], None if isinstance(guide, str) else guide
    if stored["form"] and guide is not None:
        raise BadFile("The saved fit has the automatic guide. Omit the guide argument.")
    is_batched = is_stream_for(model, data)
    with use_generator_state(config.read_state):
        data, _ = open_data(model, data, config.batch_size)
    stream, sample = (data, data.sample) if isinstance(data, Stream) else (None, data)
    if "schema" in stored:
        arguments = restore_schema(model, sample, stored["schema"], config.dtype, bool(config.batch_size))
    else:  # format 1 coded each argument separately
        arguments = replace(bind_arguments(model, sample, config.dtype), is_batched=bool(config.batch_size))
        arguments = cast_integer_arguments(model, arguments, config.dtype, guide)
        arguments = find_labelled_dims(model, arguments, config.dtype)
    bound_model = bind_data(model, arguments, config, stream).bound_model
    for name, shape in _get_global_latent_shapes(bound_model).items():
        if stored["latents"].get(name, shape) != shape:
            raise BadFile(
                f"The program does not match the file: site '{name}' has shape {stored['latents'][name]} "
                f"in the file, and {shape} in the program. Pass the model, guide and data that were fitted."
            )
    if guide is None:
        bound_model, guide = _build_automatic_guide(bound_model, stored["form"])
    with disable_validation():  # the untrained guide may put the data outside a support
        objective = build_objective(bound_model, guide, batch_size=config.batch_size)
        with objective.parameters.activate_eval():
            create_late_parameters(objective, stored["tensors"], objective.check_feed, max_attempts=200)
    for tensor in objective.parameters.load_tensors(stored["tensors"]).values():
        tensor.grad = None
    if "densities" in stored:
        _check_densities(stored, objective.pair)
    elif not is_batched:  # a loader's order is unknown
        _check_format_1_density(stored, objective.pair)
    objective.parameters.write_back()
    return objective.pair


def _check_densities(stored: dict[str, Any], pair: ModelGuidePair) -> None:
    for role, actual in pair.compute_fingerprints(is_ordered=stored["is_ordered"]).items():
        if site := find_changed_site(expected := stored["densities"][role], actual):
            in_file, in_program = (
                f"has a log-density of {sites[site][0]:.8g}" if site in sites else "is absent"
                for sites in (expected, actual)
            )
            raise BadFile(
                f"The {role} or the data does not match the file: at fixed latents, site '{site}' {in_file} "
                f"in the file and {in_program} in the {role}. Pass the model, guide and data that were "
                "fitted, and new data to predict."
            )


def _build_automatic_guide(bound_model: BoundModel, spec: GuideSpec | None) -> tuple[BoundModel, Any]:
    """Return the model and an untrained guide, as `ppgen.fit` selects them when it is given no guide."""
    layout = selection.infer_layout(bound_model)
    if fallback := selection.select_fallback_guide(bound_model, layout)[0]:
        return bound_model, fallback
    if spec is None:
        raise BadFile("The saved fit has a guide of your own. Pass it: ppgen.load(path, model, guide).")
    bound_model = selection.disable_latent_subsampling(bound_model, layout)
    layout, dim = (
        replace(layout, non_centred=spec.non_centred, data_precisions=spec.data_precisions),
        layout.size,
    )
    with bound_model.parameters.activate():
        gaussian = Gaussian.from_diagonal(torch.zeros(dim), torch.ones(dim), min(spec.rank, dim))
        return bound_model, AutomaticGuide(bound_model.model, layout, gaussian, spec.kind)


def _get_global_latent_shapes(bound_model: BoundModel) -> dict[str, tuple[int, ...]]:
    latents, row_latents = get_sites(bound_model.trace, is_latent), bound_model.row_latents
    return {name: tuple(site["value"].shape) for name, site in latents.items() if name not in row_latents}


def _check_format_1_density(stored: dict[str, Any], pair: ModelGuidePair) -> None:
    """Compare log p - log q on seeded noise, if this generator draws the file's noise."""
    rows = pair.bound_model.rows

    def compute_log_ratio() -> float:
        traces = pair.sample_traces(torch.arange(min(rows.row_count, _REFERENCE_ROW_COUNT)) if rows else None)
        log_p, log_q = (
            sum(float(compute_log_prob(site).sum()) for site in get_sites(trace).values()) for trace in traces
        )
        return log_p - log_q

    with use_seed(0), pair.bound_model.parameters.activate_eval(), torch.no_grad():
        (stored_noise, expected), noise = stored["probe"], float(torch.randn(100).sum())
        actual = evaluate_or_nan(compute_log_ratio)
    if math.isclose(stored_noise, noise, abs_tol=1e-4) and abs(expected - actual) > 1e-3 * (
        1 + abs(expected)
    ):
        raise BadFile(
            f"The model, guide or data does not match the file: log p - log q at a fixed draw is "
            f"{expected:.6g} in the file and {actual:.6g} in the program. Pass those that were fitted."
        )
