"""A snapshot of the Python variables that a program reads: globals, closures and attributes."""

import argparse
import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from types import CellType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from ppgen.data.tensors import is_pandas
from ppgen.engine.object_graph import VALUE_TYPES, Namespace, Opaque, iter_code_objects, walk_object_graph
from ppgen.runtime import is_library_module

_MISSING = object()


@dataclass(frozen=True)
class _Variable:
    """One variable, with accessors that use `_MISSING` for a deleted one."""

    read: Callable[[], Any]
    write: Callable[[Any], None]
    #: The value at the time of the snapshot, and a copy of it if it is mutable data.
    original: Any
    saved: Any


class VariableSnapshot(Opaque):
    """The values of the variables that programs can read, and copies of the arrays among them.

    A variable that a program itself assigns, such as a counter, is its state, and is not restored.

    Args:
        roots: The programs, and their arguments that are not tensors.
    """

    def __init__(self, roots: Iterable[object] = ()) -> None:
        copies: dict[int, Any] = {}
        self._variables = [
            _Variable(read, write, value, _copy_data(value, copies))
            for read, write in _find_accessors(roots)
            if (value := read()) is not _MISSING
        ]

    @contextmanager
    def restore(self) -> Iterator[None]:
        """Give each variable its saved value, and its current value again on exit."""
        current_values = [variable.read() for variable in self._variables]
        installed_values = list(map(_select_value, self._variables, current_values))
        entries = list(zip(self._variables, current_values, installed_values, strict=True))
        for variable, current, installed in entries:
            if installed is not current:
                variable.write(installed)
        try:
            yield
        finally:
            self._variables = []
            for variable, current, installed in entries:
                if variable.read() is installed:
                    if installed is not current:
                        variable.write(current)
                    if installed is variable.saved or _select_value(variable, installed) is installed:
                        self._variables.append(variable)


def _select_value(variable: _Variable, current: Any) -> Any:
    """Prefer an unedited container to its copy: a program may add to a list, and a table has caches."""
    if is_pandas(current, "Series", "DataFrame") and current is variable.original:
        return current if current.equals(variable.saved) else variable.saved
    if type(current) in (list, dict) and current is variable.original:
        with suppress(ValueError, RuntimeError):  # an array among the items has no truth value
            if current == variable.saved:
                return current
    return variable.saved


def _is_plain(value: Any) -> bool:
    """Test for a list or a dict that holds only scalars, at any depth."""
    items = value.values() if type(value) is dict else value
    return type(value) in (list, dict) and all(isinstance(i, VALUE_TYPES) or _is_plain(i) for i in items)


def _copy_data(value: Any, copies: dict[int, Any]) -> Any:
    """Copy arrays, tables and containers of scalars, once for all the variables that hold them."""
    if id(value) not in copies:
        if isinstance(value, Tensor):
            copies[id(value)] = value if value.requires_grad else value.clone()
        elif type(value) is np.ndarray or is_pandas(value, "Series", "DataFrame"):
            copies[id(value)] = value.copy()
        elif type(value) is tuple and any(_copy_data(item, copies) is not item for item in value):
            copies[id(value)] = tuple(_copy_data(item, copies) for item in value)
        elif _is_plain(value) and value:
            copies[id(value)] = copy.deepcopy(value)
    return copies.get(id(value), value)


def _find_accessors(roots: Iterable[object]) -> Iterator[tuple[Callable[[], Any], Callable[[Any], None]]]:
    """Yield a reader and a writer for each variable that the user's code can name, once."""
    values = [value for _, value in walk_object_graph(roots)]
    functions = [
        value
        for value in values
        if isinstance(value, FunctionType) and not is_library_module(value.__globals__.get("__name__"))
    ]
    names = {name for f in functions for code in iter_code_objects(f.__code__) for name in code.co_names}
    names = {name for name in names if not name.startswith("__")} - {"training"}
    pending: list[tuple[Any, Any]] = [(cell, None) for f in functions for cell in f.__closure__ or ()]
    for value in values:
        if isinstance(value, Namespace):
            pending += [(value.mapping, key) for key in value.keys if value.is_global]
        elif isinstance(value, partial):
            pending += [(value.keywords, key) for key in value.keywords]
        elif isinstance(value, type):
            pending += [(value, key) for key in names & vars(value).keys() if _is_user_class(value)]
        elif isinstance(value, SimpleNamespace | argparse.Namespace) or _is_user_class(type(value)):
            attributes = getattr(value, "__dict__", {})
            pending += [(attributes, key) for key in names & attributes.keys()]
    seen = set()
    for owner, key in pending:
        if (id(owner), key) not in seen:
            seen.add((id(owner), key))
            yield _make_accessors(owner, key)
            if isinstance(value := _read(owner, key), dict | list) and not _is_plain(value):
                pending += [
                    (value, item) for item in (value if isinstance(value, dict) else range(len(value)))
                ]


def _is_user_class(cls: type) -> bool:
    return not is_library_module(cls.__module__)


def _make_accessors(owner: Any, key: Any) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    # Closures, because `copy.deepcopy` would descend into the arguments of a partial.
    return lambda: _read(owner, key), lambda value: _write(owner, key, value)


def _read(owner: Any, key: Any) -> Any:
    if isinstance(owner, list):
        return owner[key] if key < len(owner) else _MISSING
    if not isinstance(owner, CellType):
        return (vars(owner) if isinstance(owner, type) else owner).get(key, _MISSING)
    try:
        return owner.cell_contents
    except ValueError:
        return _MISSING


def _write(owner: Any, key: Any, value: Any) -> None:
    if isinstance(owner, CellType | type):
        name = key or "cell_contents"
        delattr(owner, name) if value is _MISSING else setattr(owner, name, value)
    elif isinstance(owner, list):
        if value is _MISSING:
            owner.pop()
        else:
            owner[key : key + 1] = [value]
    elif value is _MISSING:
        del owner[key]
    else:
        owner[key] = value
