"""The `optimizer=` option: its validation, and its translation to an `AdamConfig` where one is equivalent."""

import copy
from collections.abc import Callable
from dataclasses import astuple
from typing import Any

import pyro.optim
import torch
from pyro.optim.clipped_adam import ClippedAdam
from torch import Tensor

from ppgen import compat
from ppgen.training.adam import AdamConfig

_ADAM_ARGUMENTS = {"lr", "betas", "eps", "weight_decay"}
# For each class: its defaults where they differ from `AdamConfig`'s, and the arguments that are supported.
_ADAM_VARIANTS: dict[Callable[..., Any], tuple[dict[str, Any], set[str]]] = {
    torch.optim.Adam: ({}, _ADAM_ARGUMENTS),
    torch.optim.AdamW: ({"weight_decay": 0.01, "decoupled": True}, _ADAM_ARGUMENTS),
    ClippedAdam: ({"clip_norm": 10.0}, _ADAM_ARGUMENTS | {"clip_norm", "lrd"}),
}


def make_pyro_optimizer(optimizer: Any, lr: float | None) -> Any:
    """Build a private Pyro optimizer, so that a fit leaves no state in the user's.

    Args:
        optimizer: A Pyro optimizer or its factory, a class from `torch.optim`, or None.
        lr: The learning rate for a class or a factory.

    Returns:
        A new `PyroOptim`, or None if `optimizer` is None.
    """
    if optimizer is None:
        return None
    is_other_class = isinstance(optimizer, type) and not issubclass(optimizer, torch.optim.Optimizer)
    is_unsupported = isinstance(optimizer, pyro.optim.PyroLRScheduler | torch.optim.Optimizer)
    if is_other_class or is_unsupported or not callable(optimizer):
        name = getattr(optimizer, "__name__", type(optimizer).__name__)
        raise TypeError(
            "optimizer must be a Pyro optimizer, such as pyro.optim.Adam({'lr': 0.01}), or a class from "
            f"torch.optim; got {name}. Omit it for Adam with a schedule."
        )
    if not isinstance(optimizer, pyro.optim.PyroOptim):
        arguments = {} if lr is None else {"lr": lr}
        is_factory = not isinstance(optimizer, type) and optimizer.__module__.startswith("pyro.optim")
        return optimizer(arguments) if is_factory else pyro.optim.PyroOptim(optimizer, arguments)
    if lr is not None:
        raise TypeError(f"A Pyro optimizer has its own learning rate; got lr={lr}. Pass either it or lr=.")
    private = copy.copy(optimizer)  # keeps the class
    private.optim_objs, private.grad_clip = {}, {}
    pending_state = getattr(optimizer, compat.PENDING_OPTIMIZER_STATE)
    setattr(private, compat.PENDING_OPTIMIZER_STATE, copy.deepcopy(pending_state))
    return private


def to_adam_config(optimizer: pyro.optim.PyroOptim, parameter: Tensor) -> AdamConfig | None:
    """Translate an optimizer's update to one that a graph can hold.

    Args:
        optimizer: The Pyro optimizer.
        parameter: A tensor in the active parameter store.

    Returns:
        The equivalent settings for `parameter`, or None if there are none.
    """
    defaults, supported = _ADAM_VARIANTS.get(optimizer.pt_optim_constructor, (None, set()))
    arguments = dict(compat.get_optimizer_arguments(optimizer, parameter))
    if defaults is None or not arguments.keys() <= supported or optimizer.pt_clip_args:
        return None
    arguments["betas"] = tuple(arguments.get("betas", AdamConfig.betas))
    return AdamConfig(**defaults | arguments)


def is_customized(optimizer: pyro.optim.PyroOptim) -> bool:
    """Detect optimizer behavior that a graph would omit.

    Args:
        optimizer: The user's optimizer.

    Returns:
        Whether it is a subclass, has a loaded state, or runs under global step hooks.
    """
    has_state = bool(getattr(optimizer, compat.PENDING_OPTIMIZER_STATE))
    return type(optimizer) is not pyro.optim.PyroOptim or compat.has_global_step_hooks() or has_state


def describe_settings(optimizer: pyro.optim.PyroOptim, parameter: Tensor) -> str:
    """Resolve an optimizer's settings, including those that come from callables.

    Args:
        optimizer: The Pyro optimizer.
        parameter: A tensor in the active parameter store.

    Returns:
        A string that identifies the update rule for `parameter`.
    """
    prefix = "" if type(optimizer) is pyro.optim.PyroOptim else type(optimizer).__name__
    if config := to_adam_config(optimizer, parameter):
        return prefix + repr(astuple(config))
    instance = optimizer.pt_optim_constructor(
        [parameter], **compat.get_optimizer_arguments(optimizer, parameter)
    )
    clipping = compat.get_gradient_clip_arguments(optimizer, parameter)
    return prefix + repr((type(instance).__name__, instance.defaults, clipping))
