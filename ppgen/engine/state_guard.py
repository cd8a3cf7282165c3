"""Detecting, in microseconds, a change between two steps to anything that a program can reach."""

import gc
import operator
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
from torch import Tensor

from ppgen.compat import get_gradient_hooks
from ppgen.engine.errors import NotCapturable
from ppgen.engine.object_graph import LEAF_TYPES, VALUE_TYPES, Namespace, walk_object_graph
from ppgen.engine.python_state import compute_checksum

# Beyond these, the check takes longer than an eager step.
_MAX_OBJECTS, _MAX_ARRAY_BYTES = 50_000, 1 << 20
_TENSOR_PROPERTIES: Any = Tensor.data_ptr, Tensor.stride, operator.attrgetter("shape", "requires_grad")


class StateGuard:
    """Guards the identity of reachable objects. A tensor's values may change; its memory and layout may not.

    Args:
        roots: The objects from which the program's state is reachable.
        attribute_names: The attributes that the program can read.
    """

    def __init__(self, roots: Iterable[object], attribute_names: Collection[str]) -> None:
        values = list({id(value): value for _, value in walk_object_graph(roots, attribute_names)}.values())
        namespaces = [value for value in values if isinstance(value, Namespace)]
        self._mappings = [namespace.mapping for namespace in namespaces for _ in namespace.keys]
        self._keys = [key for namespace in namespaces for key in namespace.keys]
        self._attribute_dicts = [namespace.mapping for namespace in namespaces if not namespace.is_global]
        self._containers = [
            value for value in values if not isinstance(value, (*LEAF_TYPES, Namespace, type))
        ]
        self._arrays = [value for value in values if isinstance(value, np.ndarray) and value.flags.writeable]
        self._tensors = [value for value in values if isinstance(value, Tensor)]
        self._parameters = [tensor for tensor in self._tensors if tensor.requires_grad and tensor.is_leaf]
        if any(any(get_gradient_hooks(tensor)) for tensor in self._parameters):
            raise NotCapturable("a parameter has a gradient hook")
        if any(tensor.is_sparse or tensor.is_sparse_csr for tensor in self._tensors):
            raise NotCapturable("the program holds a sparse tensor")
        if len(values) > _MAX_OBJECTS or sum(array.nbytes for array in self._arrays) > _MAX_ARRAY_BYTES:
            raise NotCapturable("the program holds lists or NumPy arrays too large to guard (use tensors)")
        self._objects, self._properties = self._read_state()

    def is_valid(self) -> bool:
        """Return whether the state is as it was when the guard was created."""
        try:
            objects, properties = self._read_state()
        except KeyError:
            return False
        if properties != self._properties:
            return False
        return all(map(operator.is_, objects, self._objects)) or all(
            actual is expected or (isinstance(actual, VALUE_TYPES) and repr(actual) == repr(expected))
            for actual, expected in zip(objects, self._objects, strict=True)
        )

    def _read_state(self) -> tuple[list[Any], list[Any]]:
        """Return objects to compare by identity, and properties to compare by equality."""
        objects = [*map(operator.getitem, self._mappings, self._keys), *gc.get_referents(*self._containers)]
        for tensor in self._parameters:
            objects += (tensor.grad, *get_gradient_hooks(tensor))
        properties = [len(objects), *map(len, self._attribute_dicts), *map(compute_checksum, self._arrays)]
        for get_property in _TENSOR_PROPERTIES:
            properties += map(get_property, self._tensors)
        return objects, properties
