"""`ppgen.prior_predictive`: draws from a model's prior and prior predictive distributions."""

from functools import partial
from typing import Any

import torch

from ppgen.data.arguments import Program
from ppgen.locking import synchronized
from ppgen.program.checks import InvalidInputError
from ppgen.program.draws import sample_prior, trace_program
from ppgen.program.dtypes import resolve_dtypes
from ppgen.program.initialization import BoundedPriorMessenger
from ppgen.program.parameters import Parameters
from ppgen.program.placement import Placement
from ppgen.program.sites import describe_improper_prior, find_improper_sites
from ppgen.program.vectorize import Tensors
from ppgen.runtime import use_seed


@synchronized
def prior_predictive(
    model: Program, *, data: Any = None, draws: int = 1000, seed: int | None = None
) -> Tensors:
    """Draw every site from the prior, z ~ p(z) and x ~ p(x | z), including the observed sites.

    Args:
        model: Any Pyro program with a proper prior.
        data: The model's arguments, as for `ppgen.fit`. Only the shapes of the observations are used.
        draws: The number of draws.
        seed: Makes the draws repeatable, and leaves the global generators unchanged.

    Returns:
        For each site, a tensor of shape (draws, *plates, *event).
    """
    dtype, arguments = resolve_dtypes(model, data)
    parameters, arguments = Parameters(dtype, arguments.device), arguments.to(arguments.device)
    program = parameters.wrap_program(model)
    with use_seed(seed), torch.no_grad():
        with parameters.activate_eval(model):
            trace = trace_program(BoundedPriorMessenger()(program), arguments)
        if improper := find_improper_sites(trace):
            reason = describe_improper_prior(improper)
            raise InvalidInputError(f"The prior cannot be sampled: {reason}. Give it a proper prior.")
        parameters.copy_module_tensors(model)  # placement moves the copies, not the user's tensors
        use_device = partial(Placement().use_device, parameters, datasets=[arguments])
        with parameters.activate_eval():
            return sample_prior(program, arguments, draws, use_device)
