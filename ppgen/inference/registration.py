"""Detecting tensors that a loss depends on, but that no program registers for training."""

from collections.abc import Collection, Sequence

import torch
from pyro import poutine
from torch import Tensor

from ppgen.engine.object_graph import walk_object_graph
from ppgen.program.bound_model import BoundModel
from ppgen.program.checks import InvalidInputError
from ppgen.program.initialization import BoundedPriorMessenger
from ppgen.program.parameters import find_modules
from ppgen.program.sites import compute_log_prob, get_sites
from ppgen.runtime import disable_validation, use_seed


def find_leaf_tensors(programs: Sequence[object]) -> list[Tensor]:
    """Find the trainable tensors that programs can reach.

    Args:
        programs: The roots of the search, such as a model and a guide.

    Returns:
        The leaf tensors that require gradients.
    """
    reachable = (value for _, value in walk_object_graph(programs))
    return [t for t in reachable if isinstance(t, Tensor) and t.requires_grad and t.is_leaf]


def reject_unregistered(tensors: Collection[Tensor], programs: Sequence[object]) -> None:
    """Raise an `InvalidInputError` that names the owner of one of `tensors`, if there are any.

    Args:
        tensors: The unregistered tensors that received a gradient.
        programs: The programs that use them.
    """
    if tensors := set(tensors):
        modules = (m for m in find_modules(*programs) if tensors.intersection(m.parameters(recurse=False)))
        owner = next(modules, next(iter(tensors)))
        raise InvalidInputError(
            f"The loss uses a {type(owner).__name__} that requires gradients but is not registered, "
            "so it would not be trained. Register it in the program with pyro.module or pyro.param, or "
            "freeze it with .requires_grad_(False)."
        )


def check_model_registration(bound_model: BoundModel) -> None:
    """Apply `reject_unregistered` to the log-density of a model that has no guide yet.

    Args:
        bound_model: The model and its data.
    """
    parameters, programs = bound_model.parameters, [bound_model.original]
    with parameters.activate_eval(*programs):
        candidates = list(set(find_leaf_tensors(programs)) - set(parameters.unconstrained.values()))
        if not candidates:
            return
        with use_seed(0), disable_validation(), BoundedPriorMessenger():
            with bound_model.use_batch(bound_model.check_indices) as batch:
                trace = batch.call(poutine.trace(bound_model.model).get_trace)
            terms = [compute_log_prob(site).sum() for site in get_sites(trace).values()]
        if terms := [term for term in terms if term.requires_grad]:
            gradients = torch.autograd.grad(terms, candidates, allow_unused=True, retain_graph=True)
            used = [t for t, gradient in zip(candidates, gradients, strict=True) if gradient is not None]
            reject_unregistered(used, programs)
