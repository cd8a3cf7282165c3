"""A tensor that stands for a Python float, so that a graph can take the float as an input."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ppgen.compat import disable_torch_function
from ppgen.data.tensors import find_tensors
from ppgen.data.tree import map_leaves


class WeakFloat(Tensor):
    """Holds float64, and follows the promotion rules of a Python float.

    Arithmetic among floats keeps all 64 bits. Where one meets a tensor, it takes that tensor's dtype.
    """

    def _decline_in_place(self, other: Any) -> Any:
        """A float is immutable, so `x *= 2` must fall back to `x = x * 2` and modify no alias."""
        return NotImplemented

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = __ipow__ = _decline_in_place  # type: ignore[assignment]

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func == Tensor.dtype.__get__:  # type: ignore[attr-defined]
            return torch.get_default_dtype()  # distributions give this dtype to their other parameters
        with disable_torch_function():
            tensors = [tensor for tensor in find_tensors((args, kwargs)) if not isinstance(tensor, cls)]
            if not tensors:
                return map_leaves(_wrap_float64, func(*args, **kwargs or {}))
            dtypes = [t.dtype for t in tensors if t.is_floating_point()] or [torch.get_default_dtype()]
            dtype = functools.reduce(torch.promote_types, dtypes)
            args, kwargs = map_leaves(
                lambda _, leaf: leaf.to(dtype).as_subclass(Tensor) if isinstance(leaf, cls) else leaf,
                (args, kwargs or {}),
            )
        return func(*args, **kwargs)


def _wrap_float64(_: object, value: Any) -> Any:
    is_float64 = isinstance(value, Tensor) and value.dtype is torch.float64
    return value.as_subclass(WeakFloat) if is_float64 else value
