"""Choosing the floating-point dtype of a fit, and the integer arguments to cast to it."""

import re
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from pyro import poutine
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ppgen.data.arguments import Arguments, Program, bind_arguments, get_arrays, is_dtype_error
from ppgen.data.precision import find_rounded_columns
from ppgen.data.tensors import find_tensors
from ppgen.program.checks import InvalidInputError, check_observations
from ppgen.program.initialization import BoundedPriorMessenger
from ppgen.program.labels import resolve_labels
from ppgen.program.missing import FillMaskedMessenger
from ppgen.program.parameters import Parameters, infer_dtype
from ppgen.program.rows import truncate_rows
from ppgen.program.sites import compute_log_prob, get_sites, is_deterministic, is_latent
from ppgen.program.trials import isolate_trial
from ppgen.runtime import is_library_module


def resolve_dtypes(
    model: Program,
    data: Any,
    guide: Any = None,
    *,
    preferred: torch.dtype | None = None,
    is_batched: bool = False,
) -> tuple[torch.dtype, Arguments]:
    """Bind `data` to `model` in dtypes that the model and the guide accept, and with a complete schema.

    Args:
        model: The Pyro model.
        data: Its arguments, in any form that `bind_arguments` takes.
        guide: The user's guide or its class, or None.
        preferred: The floating-point dtype to use unless the programs hold tensors of another.
            If None, the dtype is that of the programs' modules, or else torch's default; it is
            float64 if that default would round the data.
        is_batched: Whether the fit will use batches. If so, the trials run on a bounded number of rows.

    Returns:
        The floating-point dtype, and the arguments with the casts and the label codes that they need.

    Raises:
        InvalidInputError: If the programs require a dtype that cannot resolve the values of an argument.
    """

    def bind(dtype: torch.dtype) -> Arguments:
        return replace(bind_arguments(model, data, dtype), is_batched=is_batched)

    def bind_if_accepted(dtype: torch.dtype) -> Arguments | None:
        names = _find_float_arguments(model, guide, bound := bind(dtype), dtype)
        return None if names is None else bound.cast_tensors(names, dtype)

    default = torch.get_default_dtype()
    dtype, arguments = infer_dtype(model, guide, default=preferred), None
    if preferred is not None and dtype != default:
        arguments = bind_if_accepted(dtype)
        dtype = dtype if arguments else default
    if arguments is None:
        arguments = bind(dtype)
        rounded = {
            name: find_rounded_columns(value, name, dtype)
            for name, value in get_arrays(model, data).items()
            if arguments.schema[name].labels is None
        }
        may_widen = (
            any(rounded.values()) and infer_dtype(model, guide, default=torch.float64) is torch.float64
        )
        if may_widen and (widened := bind_if_accepted(torch.float64)):
            dtype, arguments = torch.float64, widened
        else:
            arguments = cast_integer_arguments(model, arguments, dtype, guide)
            _check_rounding(rounded, arguments, dtype)
    cast = partial(cast_integer_arguments, model, dtype=dtype, guide=guide)
    return dtype, resolve_labels(model, data, arguments, dtype, cast)


def _check_rounding(
    rounded: Mapping[str, Mapping[str, bool]], arguments: Arguments, dtype: torch.dtype
) -> None:
    for name, columns in rounded.items():
        for column, is_severe in columns.items():
            if is_severe and arguments.schema[name].kind == "float":
                raise InvalidInputError(
                    f"'{column}' varies too little relative to its magnitude for {dtype}, which the "
                    "program's tensors require. Subtract an origin from it, such as its minimum, or convert "
                    "those with .double()."
                )


def cast_integer_arguments(
    model: Program, arguments: Arguments, dtype: torch.dtype, guide: Any = None
) -> Arguments:
    """Cast the integer and boolean arguments that the programs require as floats, and no others.

    Only a run shows whether an integer column is an index or a Bernoulli outcome. For n such arguments
    there are at most 3n + 1 trials, which change neither parameters nor random generators. A program
    that fails with every choice is left to raise its error in the caller's first run.

    Args:
        model: The Pyro model.
        arguments: Its bound arguments.
        dtype: The floating-point dtype.
        guide: The user's guide or its class, or None.

    Returns:
        `arguments`, with those tensors cast to `dtype`.
    """
    if all(tensor.is_floating_point() for tensor in arguments.tensors.values()):
        return arguments
    return arguments.cast_tensors(_find_float_arguments(model, guide, arguments, dtype) or (), dtype)


class _ProvenanceTracker(TorchFunctionMode):
    """Tracks the integer arguments from which each tensor derives, until it is mixed with other floats."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.sources = WeakIdKeyDictionary()
        for name, tensor in tensors.items():
            self.sources[tensor] = {name}
        self.operation_count = 0
        #: For each argument, the index of the last operation that read it or a tensor derived from it.
        self.last_read = dict.fromkeys(tensors, 0)
        #: The sources of the operands that may have caused the last error.
        self.failed_sources: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = find_tensors((args, kwargs))
        tracked = [self.sources[tensor] for tensor in operands if tensor in self.sources]
        sources = set().union(*tracked)
        self.operation_count += 1
        self.last_read |= dict.fromkeys(sources, self.operation_count)
        try:
            result = func(*args, **(kwargs or {}))
        except Exception as error:
            # The index follows the tensor that it indexes.
            self.failed_sources = tracked[-1] if tracked and _is_index_dtype_error(error) else sources
            raise
        is_mixed = any(tensor.is_floating_point() and tensor not in self.sources for tensor in operands)
        for tensor in find_tensors(result) if sources else ():
            if not (is_mixed and tensor.is_floating_point()):
                self.sources.setdefault(tensor, sources)
        return result


def _is_index_dtype_error(error: Exception) -> bool:
    return bool(re.search(r"indices must be|(dtype|type).*for index|'indices'|index tensor", str(error)))


def _find_float_arguments(
    model: Program, guide: Any, arguments: Arguments, dtype: torch.dtype
) -> list[str] | None:
    """Return a minimal set of arguments whose cast avoids every dtype error, or None if there is none."""
    integers = [name for name, tensor in arguments.tensors.items() if not tensor.is_floating_point()]
    device, is_truncated = arguments.device, True

    def find_failure(names: list[str]) -> tuple[Exception, _ProvenanceTracker] | None:
        nonlocal is_truncated
        with truncate_rows(arguments) if is_truncated else nullcontext(arguments) as subset:
            # Detaching gives each argument its own identity, because a tensor may be passed twice.
            trial = subset.to(device).cast_tensors(names, dtype).map(lambda _, tensor: tensor.detach())
            tracker = _ProvenanceTracker({k: v for k, v in trial.tensors.items() if k in integers})
            try:
                _run_trial(model, guide, trial, Parameters(dtype, device), tracker)
                return None
            except Exception as error:
                if is_dtype_error(error) or (names and _is_index_dtype_error(error)):
                    return error, tracker
        # Any other error is the caller's to report, unless the truncation caused it.
        is_truncated = False
        return None if subset is arguments else find_failure(names)

    cast: list[str] = []
    untried = list(integers)
    while failure := find_failure(cast):
        error, tracker = failure
        suspects = [name for name in cast if name in tracker.failed_sources]
        if suspects and (_is_index_dtype_error(error) or tracker.failed_sources.isdisjoint(untried)):
            cast.remove(suspects[-1])
        elif untried:
            cast.append(max(untried, key=tracker.last_read.__getitem__))
            untried.remove(cast[-1])
        else:
            return None
    for name in reversed(integers):
        if name in cast and not find_failure(remaining := [other for other in cast if other != name]):
            cast = remaining
    return cast


def _run_trial(
    model: Program, guide: Any, arguments: Arguments, parameters: Parameters, tracker: _ProvenanceTracker
) -> None:
    """Score the model at a prior draw and at a draw from the guide, and differentiate the result."""
    program = FillMaskedMessenger()(parameters.wrap_program(model))
    with isolate_trial(parameters, model, guide), tracker:
        with torch.no_grad(), BoundedPriorMessenger():
            proposal = arguments.call(poutine.trace(program).get_trace)
            check_observations(proposal, at_prior=True)
            _compute_log_probs(proposal)
        if isinstance(guide, type):  # Pyro's autoguides read the arguments only through the model
            guide = None if is_library_module(guide.__module__) else guide(model)
        if guide is not None:
            proposal = arguments.call(poutine.trace(parameters.wrap_program(guide)).get_trace)
        latents = [
            site for site in get_sites(proposal, is_latent).values() if site["value"].is_floating_point()
        ]
        for site in latents if guide is None else ():
            promoted = torch.promote_types(site["value"].dtype, parameters.dtype)
            site["value"] = site["value"].detach().to(promoted).requires_grad_()
        trace = arguments.call(poutine.trace(poutine.replay(program, proposal)).get_trace)
        terms = _compute_log_probs(trace) + (_compute_log_probs(proposal) if guide is not None else [])
        inputs = [*parameters.unconstrained.values(), *(site["value"] for site in latents)]
        outputs, inputs = ([tensor for tensor in group if tensor.requires_grad] for group in (terms, inputs))
        if outputs and inputs:
            torch.autograd.grad(outputs, inputs, allow_unused=True)


def _compute_log_probs(trace: poutine.Trace) -> list[Tensor]:
    sites = get_sites(trace, lambda site: not is_deterministic(site))
    return [compute_log_prob(site).sum() for site in sites.values()]
