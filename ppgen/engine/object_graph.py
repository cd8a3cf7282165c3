"""Traversal of the Python objects that a program can reach."""

import dis
import functools
import gc
import io
import logging
import random
import sys
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from ppgen.compat import TRANSFORM_CACHE_PREFIX
from ppgen.runtime import is_library_module


class Opaque:
    """The base of objects that no program reads, and whose references the traversal does not follow."""


VALUE_TYPES = (
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    type(None),
    np.generic,
    torch.dtype,
    torch.device,
    range,
)
GENERATOR_TYPES = (random.Random, np.random.RandomState, np.random.BitGenerator)
LEAF_TYPES = (
    *VALUE_TYPES,
    *GENERATOR_TYPES,
    torch.Tensor,
    np.ndarray,
    Iterator,
    io.IOBase,
    logging.Logger,
    ModuleType,
    Opaque,
)

# Code that names one of these may read any attribute.
_REFLECTION = {"getattr", "vars", "__dict__", "asdict", "astuple", "attrgetter", "deepcopy", "eval"}
_WILDCARD = "*"

#: The names that lead from a root to an object.
ObjectPath = tuple[str, ...]


@dataclass(frozen=True)
class Namespace:
    """The `keys` that a program may look up in `mapping`: an object's attributes or a module's globals."""

    mapping: Mapping[str, Any]
    keys: list[str]
    is_global: bool = False


def walk_object_graph(
    roots: Iterable[object], attribute_names: Collection[str] | None = None
) -> Iterator[tuple[ObjectPath, Any]]:
    """Traverse attributes, containers, closures and referenced globals, breadth first.

    Args:
        roots: The objects to start from.
        attribute_names: From `record_attribute_names`. Attributes that the run cannot read are skipped.

    Yields:
        The path to each object, and the object.
    """
    queue: deque[tuple[ObjectPath, Any]] = deque(((f"<{index}>",), root) for index, root in enumerate(roots))
    seen: dict[int, Any] = {}
    while queue:
        path, value = queue.popleft()
        if isinstance(value, LEAF_TYPES):
            yield path, value
        elif id(value) not in seen:
            seen[id(value)] = value
            yield path, value
            queue.extend(((*path, name), child) for name, child in _iter_children(value, attribute_names))


@contextmanager
def record_attribute_names(attribute_names: set[str]) -> Iterator[None]:
    """Collect each attribute name that the code run in this context could read.

    Args:
        attribute_names: Updated in place. A profiler, or reflection in user code, adds a wildcard.
    """
    executed: dict[CodeType, bool] = {}

    def record_call(frame: FrameType, event: str, _: Any) -> None:
        if event == "call":
            executed[frame.f_code] = is_library_module(frame.f_globals.get("__name__"))

    if sys.getprofile() is not None:  # a profiler holds the hook
        attribute_names.add(_WILDCARD)
        yield
        return
    sys.setprofile(record_call)
    try:
        yield
    finally:
        sys.setprofile(None)
        for code, is_library in executed.items():
            attribute_names.update(code.co_names, (item for item in code.co_consts if isinstance(item, str)))
            if not is_library and _REFLECTION.intersection(code.co_names):
                attribute_names.add(_WILDCARD)


def _iter_children(value: Any, attribute_names: Collection[str] | None) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Namespace):
        yield from ((key, value.mapping[key]) for key in value.keys)
    elif isinstance(value, FunctionType):
        yield from zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        if not is_library_module(value.__globals__.get("__name__")):
            yield "<defaults>", (value.__defaults__, value.__kwdefaults__)
            yield "<attributes>", Namespace(vars(value), list(vars(value)))
            yield from (("<globals>", namespace) for namespace in _iter_referenced_globals(value))
    elif isinstance(value, MethodType):
        yield from (("<self>", value.__self__), ("<function>", value.__func__))
    elif isinstance(value, type):
        user_bases = (base for base in value.__mro__ if not is_library_module(base.__module__))
        yield from (
            ("<attributes>", _select_attributes(vars(base), base, attribute_names)) for base in user_bases
        )
    elif isinstance(value, np.random.Generator):
        yield "<bits>", value.bit_generator
    elif isinstance(value, dict):
        for index, (key, item) in enumerate(list(value.items())):
            yield f"<{key if isinstance(key, str | int | float) else index}>", item
    elif isinstance(value, list | tuple | deque):
        yield from ((f"<{index}>", item) for index, item in enumerate(value))
    else:
        attributes = getattr(value, "__dict__", None)
        yield "<class>", type(value)
        if attributes is not None:
            yield "<attributes>", _select_attributes(attributes, type(value), attribute_names)
        # Cells, slots, sets, partials and properties hold objects that no __dict__ shows.
        visible = {id(attributes), *map(id, (attributes or {}).values())}
        hidden = (item for item in gc.get_referents(value) if id(item) not in visible)
        yield from ((f"<{index}>", item) for index, item in enumerate(hidden))


def _select_attributes(
    mapping: Mapping[str, Any], owner: type, attribute_names: Collection[str] | None
) -> Namespace:
    def is_readable(name: str) -> bool:
        if name == "plates" and _has_library_base(owner, "AutoGuide", "EasyGuide"):
            return False  # every run creates them anew
        if attribute_names is None:
            return True
        if name.startswith(TRANSFORM_CACHE_PREFIX) and _has_library_base(owner, "Transform"):
            return False  # every run overwrites it
        return (
            name in attribute_names
            or _WILDCARD in attribute_names
            or name.startswith("_")
            or is_library_module(owner.__module__)
        )

    return Namespace(mapping, [name for name in mapping if name != "__slotnames__" and is_readable(name)])


def _has_library_base(owner: type, *names: str) -> bool:
    return any(base.__name__ in names and is_library_module(base.__module__) for base in owner.__mro__)


def iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    """Traverse nested code objects, depth first.

    Args:
        code: The root, such as a function's `__code__`.

    Yields:
        `code`, then the code of its inner functions, classes and comprehensions.
    """
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iter_code_objects(constant)


@functools.lru_cache(4096)
def _get_names(code: CodeType) -> tuple[list[str], list[str]]:
    """Return the global names that `code` uses, and all its names."""
    uses = (use for part in iter_code_objects(code) for use in dis.get_instructions(part))
    global_names = {use.argval for use in uses if use.opname.endswith(("_GLOBAL", "_NAME"))}
    return sorted(global_names), sorted({name for part in iter_code_objects(code) for name in part.co_names})


def _iter_referenced_globals(function: FunctionType) -> Iterator[Namespace]:
    """Yield the globals that `function` references in its module and in the user's other modules."""
    own_names, all_names = _get_names(function.__code__)
    pending, visited = [(function.__globals__, own_names)], set()
    while pending:
        mapping, names = pending.pop()
        yield Namespace(mapping, [name for name in names if name in mapping], is_global=True)
        for name in names:
            module = mapping.get(name, sys.modules.get(name))  # a module may be imported in the body
            if (
                isinstance(module, ModuleType)
                and not is_library_module(module.__name__)
                and module not in visited
            ):
                visited.add(module)
                pending.append((vars(module), all_names))
