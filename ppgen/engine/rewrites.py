"""Replacing calls, during recording, with equivalents that have static shapes and no host reads."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from pyro.infer.util import Dice
from pyro.util import warn_if_inf, warn_if_nan
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ppgen import compat
from ppgen.data.tensors import find_tensors
from ppgen.engine.recorder import Recorder

_NAN_WARNINGS = {warn_if_nan.__code__, warn_if_inf.__code__}
_EXPECTATION = Dice.compute_expectation.__code__
_SPLINE = compat.pyro_rational_spline.__code__

_STANDARD_NORMAL = compat.sample_standard_normal.__code__
# These access a tensor's memory without dispatching an operator.
_EXPORTS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr}
_CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new}
_SCALAR_CONVERSIONS = {Tensor.__float__, Tensor.__int__, Tensor.__index__}


class RewriteMode(TorchFunctionMode):
    """Rewrites torch calls, and reports to `recorder` the host reads that bypass the dispatcher."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        caller, kwargs = sys._getframe(1), kwargs or {}
        code = caller.f_code
        if func is Tensor.item and caller.f_globals.get("__name__", "").startswith("pyro.infer."):
            return args[0].detach()  # keeps an ELBO's summation of its loss in the graph
        if func is Tensor.__bool__ and (code in _NAN_WARNINGS or code is _EXPECTATION):
            return False  # the step checks for NaN itself, and an expectation takes its masked branch
        if func is Tensor.masked_select and code is _EXPECTATION:
            return torch.where(args[1], args[0], 0).reshape(-1)
        if func is Tensor.normal_ and code is _STANDARD_NORMAL:
            return torch.randn(args[0].shape, dtype=args[0].dtype, device=args[0].device)  # saves a node
        if func is torch.nn.functional.one_hot:
            return _encode_one_hot(*args, **kwargs)
        if func is Tensor.__getitem__:
            return args[0] if code is _SPLINE and _is_mask(args[1]) else _get_item(*args)
        if func is Tensor.__setitem__ and isinstance(args[2], Tensor) and args[2].dim():
            target, index, value = args
            if code is _SPLINE and _is_mask(index):  # outputs[outside] = inputs[outside]
                return target.copy_(torch.where(index, value, target))
            return func(target, _replace_masks(index), value)
        if func in _EXPORTS or func in _SCALAR_CONVERSIONS:
            self.recorder.record_host_read(args[:1], "reads a tensor's value into Python")
        elif func in _CONSTRUCTORS:
            tensors = find_tensors([a for a in (*args, *kwargs.values()) if isinstance(a, list | tuple)])
            self.recorder.record_host_read(
                tensors, "builds a tensor from a list of tensors (use torch.stack)"
            )
        return func(*args, **kwargs)


def _encode_one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 0 or not ((input >= 0) & (input < num_classes)).all():
        return torch.nn.functional.one_hot(input, num_classes)
    return (input[..., None] == torch.arange(num_classes, device=input.device)).long()


def _is_mask(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype is torch.bool and index.dim() > 0


def _replace_masks(index: Any) -> Any:
    """Replace masks with indices, which become constants of the graph if the masks are constant."""
    parts = index if isinstance(index, tuple) else (index,)
    if not any(_is_mask(part) for part in parts):
        return index
    return tuple(item for part in parts for item in (part.nonzero().unbind(1) if _is_mask(part) else [part]))


def _get_item(tensor: Tensor, index: Any) -> Tensor:
    """`tensor[index]`, gathering for each 0-dim index where torch would read it as a Python int."""
    index = _replace_masks(index)
    parts = list(index) if isinstance(index, tuple) else [index]
    dim = 0
    for position, part in enumerate(parts):
        if isinstance(part, Tensor) and part.dim() == 0 and part.dtype in (torch.int32, torch.int64):
            tensor = tensor[(slice(None),) * dim + (part.reshape(1),)]
            parts[position] = 0
            index = tuple(parts)
        if part is Ellipsis:
            dim = tensor.dim() - sum(later is not None for later in parts[position + 1 :])
        elif part is not None:
            dim += 1
    return tensor[index]
