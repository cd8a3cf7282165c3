"""The arguments of one `SVI.step`, and which calls can share a graph."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ppgen.compat import disable_torch_function
from ppgen.data.tree import map_leaves
from ppgen.svi.weak_float import WeakFloat

_VALUE_TYPES = (bool, int, float, str, type(None))


class Call:
    """The arguments of a step. A float or a tensor is a graph input once it has differed between calls.

    Args:
        args: Positional arguments.
        kwargs: Keyword arguments.
        previous: The previous call, if there was one.

    Attributes:
        leaves: The flattened arguments.
        input_indices: The indices of the leaves that are graph inputs.
        key: Equal for calls that differ only in the values of those inputs.
    """

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], previous: "Call | None") -> None:
        self.args, self.kwargs = args, kwargs
        self.leaves: list[Any] = []
        self.input_indices: list[int] = []
        self._structure = repr(self._map(self.leaves.append))
        self._varying: set[tuple[str, int]] = previous._varying if previous else set()
        comparable = previous.leaves if previous and previous._structure == self._structure else self.leaves
        key: list[Hashable] = [self._structure]
        for index, leaf in enumerate(self.leaves):
            is_float, identity = isinstance(leaf, float), _get_identity(leaf)
            if is_float or (type(leaf) is Tensor and not leaf.requires_grad and leaf.layout is torch.strided):
                if _get_identity(comparable[index]) != identity:
                    self._varying.add((self._structure, index))
                if (self._structure, index) in self._varying:
                    self.input_indices.append(index)
                    identity = float if is_float else (leaf.shape, leaf.dtype, leaf.device)
            key.append(identity)
        self.key = tuple(key)

    def allocate_buffers(self, device: torch.device) -> "Call":
        """Allocate the buffers that a graph reads its arguments from.

        Args:
            device: The device of the buffers for float arguments. A tensor's buffer stays on its device.

        Returns:
            This call with a buffer in place of each input.
        """
        leaves = list(self.leaves)
        for index in self.input_indices:
            leaf, scalar = leaves[index], torch.zeros((), dtype=torch.float64, device=device)
            leaves[index] = leaf.clone() if isinstance(leaf, Tensor) else scalar.as_subclass(WeakFloat)
        remaining = iter(leaves)
        args, kwargs = self._map(lambda _: next(remaining))
        return Call(args, kwargs, None)

    def copy_to(self, buffers: "Call") -> None:
        """Write this call's inputs into buffers.

        Args:
            buffers: From `allocate_buffers` of a call with the same structure, shapes and dtypes.
        """
        with disable_torch_function():
            for index in self.input_indices:
                buffer, leaf = buffers.leaves[index], self.leaves[index]
                buffer.copy_(leaf) if isinstance(leaf, Tensor) else buffer.fill_(leaf)

    def _map(self, function: Callable[[Any], Any]) -> Any:
        return map_leaves(lambda _, leaf: function(leaf), (self.args, self.kwargs), _is_custom_container)


def _is_custom_container(container: Any) -> bool:
    return type(container) not in (tuple, list, dict)


def _get_identity(leaf: Any) -> Any:
    return (type(leaf), leaf) if isinstance(leaf, _VALUE_TYPES) else id(leaf)
