"""Following the dimensions of tensors through torch functions."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

#: The dimensions of sites and arguments to whose elements the elements of one dimension correspond.
Axis = frozenset[Hashable]
Axes = tuple[Axis, ...]

_UNKNOWN: Axis = frozenset()
_REORDERING = frozenset({"flip", "roll", "sort", "argsort", "topk", "unique"})
_PROBE_SIZES = (2, 3, 5, 7, 11, 13)


class AxisClasses:
    """A disjoint-set forest of the dimensions that a program pairs element by element."""

    def __init__(self) -> None:
        self._parents: dict[Hashable, Hashable] = {}

    def find(self, member: Hashable) -> Hashable:
        """Find the class of a dimension.

        Args:
            member: A dimension's key. An unknown key is its own class.

        Returns:
            The representative of the class.
        """
        while (parent := self._parents.get(member, member)) != member:
            self._parents[member] = self._parents.get(parent, parent)
            member = parent
        return member

    def merge(self, members: Iterable[Hashable]) -> Axis:
        """Join the classes of several dimensions.

        Args:
            members: The dimensions' keys.

        Returns:
            `members` as one axis.
        """
        axis = frozenset(members)
        roots = [self.find(member) for member in axis]
        self._parents.update((root, roots[0]) for root in roots[1:])
        return axis


def get_function_name(function: Any) -> str:
    """Name a function that a `TorchFunctionMode` receives.

    Args:
        function: A torch function, a method, or the getter of a tensor's attribute.

    Returns:
        The name of the function or the attribute, without outer underscores.
    """
    name = getattr(function, "__name__", "")
    return (getattr(function.__self__, "__name__", "") if name == "__get__" else name).strip("_")


def split_subscript(subscript: Any, dim_count: int) -> list[tuple[int, Any]]:
    """Assign the items of a subscript to the dimensions of a tensor.

    Args:
        subscript: The argument of `Tensor.__getitem__`.
        dim_count: The number of dimensions of the tensor.

    Returns:
        Each item with the first dimension that it consumes. Omitted dimensions get a full slice.
    """

    def count_dims(item: Any) -> int:
        is_mask = isinstance(item, Tensor) and item.dtype is torch.bool
        return item.dim() if is_mask else int(item is not None and item is not ...)

    items = list(subscript) if isinstance(subscript, tuple) else [subscript]
    position = next((index for index, item in enumerate(items) if item is ...), len(items))
    items[position : position + 1] = [slice(None)] * (dim_count - sum(map(count_dims, items)))
    return [(sum(map(count_dims, items[:index])), item) for index, item in enumerate(items)]


def infer_axes(
    function: Any,
    name: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    operands: Sequence[tuple[Tensor, Axes]],
    output: Tensor,
    classes: AxisClasses,
) -> Axes:
    """Find the axes of one output of a call, and merge the axes that the call pairs.

    Args:
        function: The torch function.
        name: Its name, without outer underscores.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        operands: The tensors among those, each with its axes.
        output: One of its results.
        classes: The classes to update.

    Returns:
        One axis for each dimension of `output`. It is empty where the origin is unknown.
    """
    (first, first_axes), shape = operands[0], output.shape
    axes: Sequence[Axis]
    if name in _REORDERING:
        axes = ()
    elif name == "getitem":
        axes = _index_axes(first, first_axes, args[1], operands)
    elif name in ("setitem", "to", "type_as") or name.startswith(("scatter", "index_add", "index_reduce")):
        axes = first_axes
    elif name in ("matmul", "mm", "mv", "dot", "bmm") and len(operands) == 2:
        second_axes = operands[1][1]
        classes.merge(first_axes[-1] | second_axes[-min(2, len(second_axes))])
        axes = first_axes[:-1] + (second_axes[-1:] if len(second_axes) > 1 else ())
    elif len(operands) == 1 and len(set(first.shape)) < first.dim() and args and args[0] is first:
        axes = _probe_axes(function, args, kwargs, first_axes) or first_axes * (first.shape == shape)
    elif len(operands) > 1 and all(_is_broadcastable(tensor.shape, shape) for tensor, _ in operands):
        axes = [
            classes.merge(m for t, a in operands if t.dim() >= -dim and t.shape[dim] == size for m in a[dim])
            for dim, size in enumerate(shape, -len(shape))
        ]
    else:
        axes = [
            classes.merge(m for t, a in operands if t.shape.count(size) == 1 for m in a[t.shape.index(size)])
            if shape.count(size) == 1
            else _UNKNOWN
            for size in shape
        ]
    return tuple(axes) if len(axes) == len(shape) else (_UNKNOWN,) * len(shape)


def _is_broadcastable(shape: torch.Size, target: torch.Size) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, other) for size, other in pairs)


def _probe_axes(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], axes: Axes) -> Axes:
    """Repeat a unary call on a tensor with distinct sizes, which shows where each dimension goes."""
    with suppress(RuntimeError, ValueError, IndexError, AttributeError):
        by_size = dict(zip(_PROBE_SIZES[: len(axes)], axes, strict=True))
        result = function(args[0].new_ones(tuple(by_size)), *args[1:], **kwargs)
        return tuple(by_size.get(size, _UNKNOWN) for size in result.shape)
    return ()


def _index_axes(source: Tensor, axes: Axes, subscript: Any, operands: Sequence[tuple[Tensor, Axes]]) -> Axes:
    """Apply NumPy's rules: the index tensors' dimensions come first, unless the tensors are adjacent."""
    kept: list[Axis] = []
    positions, index_axes = [], []
    for dim, item in split_subscript(subscript, source.dim()):
        if item is None or isinstance(item, slice):
            kept.append(axes[dim] if item == slice(None) else _UNKNOWN)
        elif isinstance(item, Tensor) and item.dim():
            positions.append(len(kept))
            own_axes = next(own for tensor, own in operands if tensor is item)
            index_axes.append((_UNKNOWN,) if item.dtype is torch.bool else own_axes)
    position = positions[0] if len(set(positions)) == 1 else 0
    return (*kept[:position], *max(index_axes, key=len, default=()), *kept[position:])
