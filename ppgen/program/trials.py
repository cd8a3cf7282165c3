"""Runs of a program before it is bound, which change neither parameters nor random generators."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from pyro import poutine
from pyro.nn import PyroModule

from ppgen.data.arguments import Arguments, Program
from ppgen.program.checks import InvalidInputError
from ppgen.program.initialization import BoundedPriorMessenger
from ppgen.program.missing import FillMaskedMessenger
from ppgen.program.parameters import Parameters, find_modules
from ppgen.program.rows import truncate_rows
from ppgen.program.sites import get_sites, is_deterministic
from ppgen.runtime import disable_validation, use_seed


@contextmanager
def isolate_trial(parameters: Parameters, *programs: object) -> Iterator[None]:
    """Activate temporary parameters, and restore the generators and the state of each `PyroModule` on exit.

    Args:
        parameters: A new parameter store.
        *programs: The programs that will run. An autoguide among them builds its prototype lazily.
    """
    states = [(vars(m), dict(vars(m))) for m in find_modules(*programs) if isinstance(m, PyroModule)]
    for state, saved in states:
        state |= {key: copy.copy(value) for key, value in saved.items() if isinstance(value, dict)}
    try:
        with use_seed(torch.initial_seed()), parameters.activate_eval(*programs), disable_validation():
            yield
    finally:
        for state, saved in states:
            state.clear()
            state |= saved


def run_trial(
    model: Program, arguments: Arguments, dtype: torch.dtype, *contexts: AbstractContextManager[Any]
) -> poutine.Trace:
    """Run a model once at a bounded prior draw, which is the same in each call.

    Args:
        model: The Pyro model.
        arguments: Its arguments.
        dtype: The floating-point dtype.
        *contexts: Handlers and modes to enter around the model.

    Returns:
        The trace.
    """
    parameters = Parameters(dtype, arguments.device)
    program = FillMaskedMessenger()(parameters.wrap_program(model))
    with isolate_trial(parameters, model), torch.no_grad(), BoundedPriorMessenger(), ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        return arguments.call(poutine.trace(program).get_trace)


def check_observed_columns(model: Program, arguments: Arguments, dtype: torch.dtype) -> None:
    """Raise an `InvalidInputError` if the columns that a DataFrame lacks leave the model unconditioned.

    Args:
        model: The Pyro model.
        arguments: Its arguments, in dtypes that it accepts.
        dtype: The floating-point dtype.
    """
    for context in (truncate_rows(arguments), nullcontext(arguments)) if arguments.omitted else ():
        with context as subset:
            try:
                sites = get_sites(run_trial(model, subset, dtype), lambda site: site["is_observed"])
            except Exception:  # binding reports it, unless the truncation caused it
                continue
        if all(map(is_deterministic, sites.values())):
            raise InvalidInputError(
                f"The DataFrame has no column {' or '.join(map(repr, arguments.omitted))}, so the "
                "model observes nothing and its posterior is its prior. Add or rename that column; to draw "
                "from the prior, call ppgen.prior_predictive."
            )
        return
