"""Detecting changes that a step makes to Python state, which a graph would not reproduce."""

import dis
import io
import pickle
import random
import zlib
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy as np
import torch

from ppgen.compat import get_storage_id
from ppgen.engine.object_graph import (
    GENERATOR_TYPES,
    VALUE_TYPES,
    ObjectPath,
    iter_code_objects,
    walk_object_graph,
)
from ppgen.runtime import is_library_module


def compute_checksum(array: np.ndarray) -> int | None:
    """Compute the CRC-32 of an array that a step could modify.

    Args:
        array: Any shape and layout.

    Returns:
        The checksum, or None if `array` is read-only, memory-mapped or holds objects.
    """
    can_change = array.flags.writeable and not array.dtype.hasobject and not isinstance(array, np.memmap)
    return zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data) if can_change else None


def _get_fingerprint(value: Any) -> object:
    """Return a value that compares equal for as long as `value` itself is unchanged."""
    if isinstance(value, VALUE_TYPES):
        return repr(value)
    if isinstance(value, np.ndarray):
        return compute_checksum(value)
    if isinstance(value, Iterator | random.SystemRandom) and not isinstance(value, io.IOBase):
        return object()  # its position cannot be inspected, so it always counts as changed
    if isinstance(value, GENERATOR_TYPES):
        return pickle.dumps(value)
    return len(value) if isinstance(value, list | dict | set | deque) else None


@dataclass(frozen=True)
class PythonState:
    """A snapshot of reachable Python state, and the user's functions that were found in it."""

    fingerprints: dict[ObjectPath, object]
    tensors: dict[ObjectPath, torch.Tensor]
    functions: list[FunctionType]

    @classmethod
    def capture(
        cls, roots: Iterable[object], attribute_names: Collection[str] | None = None
    ) -> "PythonState":
        """Snapshot Python's and NumPy's generators, and the objects that a step can reach.

        Args:
            roots: The objects to start from.
            attribute_names: From `record_attribute_names`. None follows every attribute.

        Returns:
            The snapshot.
        """
        generators = random.getstate(), pickle.dumps(np.random.get_state(legacy=False))
        state = cls({("random",): generators}, {}, [])
        for path, value in walk_object_graph(roots, attribute_names):
            if isinstance(value, torch.Tensor):
                state.tensors[path] = value
                continue
            if (fingerprint := _get_fingerprint(value)) is not None:
                state.fingerprints[path] = fingerprint
            if isinstance(value, FunctionType) and not is_library_module(value.__globals__.get("__name__")):
                state.functions.append(value)
        return state

    def describe_change(
        self, before: "PythonState", read_storages: Collection[int] | None = None
    ) -> str | None:
        """Compare with an earlier snapshot.

        Args:
            before: The earlier snapshot.
            read_storages: If given, a rebound tensor counts only if its previous storage is among these.

        Returns:
            The first change and its source line, or None if nothing changed.
        """
        changed = [
            path
            for path, fingerprint in self.fingerprints.items()
            if before.fingerprints.get(path) != fingerprint
        ]
        changed += [
            path
            for path, tensor in before.tensors.items()
            if self.tensors.get(path) is not tensor and tensor.layout is torch.strided
            if read_storages is None or get_storage_id(tensor) in read_storages
        ]
        if not changed:
            return None
        if changed[0] == ("random",):
            names = [name for name in dir(random) if not name.startswith("_")]
            return f"{self._find_line(['random', *names])} draws from Python's or NumPy's random generator"
        names = [name for name in reversed(changed[0]) if not name.startswith("<")]
        names = names or [changed[0][-1].strip("<>")]
        return f"{self._find_line(names)} changes the Python variable '{names[0]}' at each step"

    def _find_line(self, names: list[str]) -> str:
        uses = [
            (names.index(use.argval), not use.opname.startswith("STORE"), code.co_filename, use.positions)
            for function in self.functions
            for code in iter_code_objects(function.__code__)
            if code.co_name != "__init__"
            for use in dis.get_instructions(code)
            if isinstance(use.argval, str) and use.argval in names and use.positions and use.positions.lineno
        ]
        if not uses:
            return "the program"
        *_, filename, positions = min(uses, key=lambda use: use[:2])
        return f"{filename}:{positions.lineno}"
