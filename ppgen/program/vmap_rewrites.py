"""Replacing calls that `torch.vmap` rejects, or runs once for each draw, with equivalents that it batches."""

import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ppgen.compat import get_storage_id, is_batched, is_wrapped_by_transform

#: A code object, and the offset of an instruction in it.
CallSite = tuple[CodeType, int]

_RANDOM_FILLS = {Tensor.normal_, Tensor.uniform_, Tensor.exponential_, Tensor.cauchy_, Tensor.bernoulli_}
# In-place methods without a batching rule, whose out-of-place variants have one.
_OUT_OF_PLACE = {
    getattr(Tensor, f"{name}_"): getattr(Tensor, name)
    for name in (
        "addcdiv",
        "addcmul",
        "clamp",
        "clip",
        "cumprod",
        "cumsum",
        "lerp",
        "scatter",
        "tril",
        "triu",
    )
}


class VmapRewriteMode(TorchFunctionMode):
    """Rewrites torch calls inside `torch.vmap`.

    vmap cannot write a batched value into an unbatched tensor, as in `p = torch.zeros(3); p[0] = latent`.
    Such a write raises, and adds the call site that allocated the tensor to `batched_call_sites`, so that
    the caller's next attempt allocates one tensor for each draw.

    Args:
        batched_tensor: Any tensor that is batched.
        batched_call_sites: The calls whose results are to be batched.
    """

    def __init__(self, batched_tensor: Tensor, batched_call_sites: set[CallSite]) -> None:
        super().__init__()
        self._batched_tensor, self._batched_call_sites = batched_tensor, batched_call_sites
        # By storage id, which is not reused while the tensor is held.
        self._allocations: dict[int, tuple[CallSite, Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        caller, kwargs = sys._getframe(1), kwargs or {}
        while caller.f_code.co_name == "__torch_function__" and caller.f_back:  # an inner mode
            caller = caller.f_back
        if func == Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0].detach()
        if func in _RANDOM_FILLS and ".distributions." in caller.f_globals.get("__name__", ""):
            args = (self._batched_tensor.new_empty(args[0].shape, dtype=args[0].dtype), *args[1:])
        try:
            result = _call_batchable(func, args, kwargs)
        except RuntimeError:
            is_write = getattr(func, "__name__", "").endswith("_") and args and _is_unbatched(args[0])
            if is_write and (allocation := self._allocations.get(get_storage_id(args[0]))):
                self._batched_call_sites.add(allocation[0])
            raise
        if not _is_unbatched(result) or _is_alias(result, (*args, *kwargs.values())):
            return result
        call_site = caller.f_code, caller.f_lasti
        if call_site in self._batched_call_sites:
            options: dict[str, Any] = {"dtype": result.dtype, "device": result.device}
            return self._batched_tensor.new_empty(result.shape, **options).copy_(result)
        self._allocations.setdefault(get_storage_id(result), (call_site, result))
        return result


def _is_unbatched(value: Any) -> bool:
    return isinstance(value, Tensor) and not is_wrapped_by_transform(value) and value.layout is torch.strided


def _is_alias(result: Tensor, arguments: tuple[Any, ...]) -> bool:
    return get_storage_id(result) in map(get_storage_id, filter(_is_unbatched, arguments))


def _call_batchable(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if func is Tensor.__setitem__:
        target, index, value = args
        is_mask = isinstance(index, Tensor) and index.dtype is torch.bool and is_batched(index)
        if is_mask and isinstance(value, int | float):
            return target.masked_fill_(index[(..., *[None] * (target.dim() - index.dim()))], value)
    if func in _OUT_OF_PLACE and is_batched(args[0]):
        # Cloned, because the backward pass may need the overwritten value.
        return args[0].copy_(_OUT_OF_PLACE[func](args[0].clone(), *args[1:], **kwargs))
    return func(*args, **kwargs)
