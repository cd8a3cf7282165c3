"""Tracks the sites from which each tensor of a running program is computed.

Pyro's `ProvenanceTensor` propagates provenance through out-of-place operations. By itself it misses
in-place writes and conversions to Python numbers, and treats `zeros_like(z)` as dependent on z.
"""

import inspect
import linecache
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import torch
from pyro.ops.provenance import detach_provenance, get_provenance, track_provenance
from torch.func import debug_unwrap
from torch.overrides import TorchFunctionMode

from ppgen.data.tree import map_leaves

# fmt: off
_VALUE_READERS = {
    "item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "__array__", "__dlpack__",
    "__bool__", "__int__", "__index__", "__float__", "__complex__", "__contains__",
}
_SHAPE_READERS = {"shape", "size", "numel", "unbind", "__len__"}
_DYNAMIC_SHAPE_OPERATORS = {
    "nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "repeat_interleave", "bincount",
    "arange", "zeros", "ones",
}
_IN_PLACE_METHODS = {"__setitem__", "__iand__", "__ior__", "__ixor__"}
# fmt: on

# These modules read tensor values only for validation, or to select between equivalent formulas.
_EXEMPT_MODULES = ("torch.distributions", "pyro.distributions", "pyro.ops")


class Source(NamedTuple):
    """A site on which a tensor depends.

    Attributes:
        site: The name of the site.
        via: "value" for the site's return value, "data" for its `obs` tensor, or "shape" if the site
            determines the shape of the tensor.
    """

    site: str
    via: Literal["value", "data", "shape"] = "value"


Sources = frozenset[Source]


class ProvenanceMode(TorchFunctionMode):
    """Propagates sources through every torch call, and raises if a dependent value is converted to Python."""

    def __init__(self) -> None:
        super().__init__()
        self.shadow_memory = _ShadowMemory()

    def get_sources(self, value: Any) -> Sources:
        """Look up the sites on which `value` depends.

        Args:
            value: A tensor, or nested lists, tuples, dicts and slices of tensors.

        Returns:
            The union of the sources of all its tensors.
        """
        tensors = map(debug_unwrap, _iter_tensors(value))
        return frozenset().union(*(get_provenance(t) | self.shadow_memory.read(t) for t in tensors))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = _get_function_name(func)
        plain_args, plain_kwargs = _map_tensors(detach_provenance, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)

        if name in _VALUE_READERS:
            _check_untracked_read(self.get_sources((args, kwargs)))
        elif name in _SHAPE_READERS:
            _check_untracked_read(_filter_shape_sources(get_provenance(args[0] if args else kwargs["input"])))

        if name == "__setitem__" and self._has_constant_index(args):
            self.shadow_memory.write(args[0], self.get_sources(args[2]), plain_args[1])
        elif (target := _get_write_target(name, args, kwargs)) is not None:
            for tensor in _iter_tensors(target):
                self.shadow_memory.write(debug_unwrap(tensor), self.get_sources((args, kwargs)))

        if not any(True for _ in _iter_tensors(result)):
            return result
        sources = self._infer_result_sources(name, args, kwargs)
        return _map_tensors(lambda tensor: self._attach_sources(tensor, sources), result)

    def _attach_sources(self, tensor: torch.Tensor, sources: Sources) -> torch.Tensor:
        inner = debug_unwrap(tensor)
        if inner is tensor:
            return track_provenance(tensor, sources)
        # torch.vmap drops tensor subclasses.
        self.shadow_memory.write(inner, sources | self.shadow_memory.read(inner))
        return tensor

    def _has_constant_index(self, args: Any) -> bool:
        return not self.get_sources(args[1]) and all(debug_unwrap(t) is t for t in _iter_tensors(args))

    def _infer_result_sources(self, name: str, args: Any, kwargs: dict[str, Any]) -> Sources:
        if name == "__getitem__" and self._has_constant_index(args):
            return get_provenance(args[0]) | self.shadow_memory.read(args[0], args[1])
        if args and (name.endswith("_like") or name.startswith("new_")):
            return _filter_shape_sources(self.get_sources(args[0])) | self.get_sources((args[1:], kwargs))
        if name.endswith("_as") or name == "to":
            return self.get_sources(args[0]) | _filter_shape_sources(self.get_sources((args[1:], kwargs)))
        shape_sources = self.get_sources(_get_shape_arguments(name, args, kwargs))
        return self.get_sources((args, kwargs)) | {Source(source.site, "shape") for source in shape_sources}


class _ShadowMemory:
    """Tags each storage element with its sources, so that a write affects only overlapping views."""

    def __init__(self) -> None:
        self._sources: list[Sources] = [frozenset()]
        # The reference to each storage prevents the reuse of its address.
        self._tags: dict[tuple[int, torch.dtype], tuple[torch.UntypedStorage, torch.Tensor]] = {}

    def read(self, tensor: torch.Tensor, index: Any = ...) -> Sources:
        tags = self._get_tags(tensor, create=False)
        if tags is None:
            return frozenset()
        return frozenset().union(*(self._sources[tag] for tag in tags[index].unique().tolist()))

    def write(self, tensor: torch.Tensor, sources: Sources, index: Any = ...) -> None:
        tags = self._get_tags(tensor, create=bool(sources))
        if tags is not None:
            if index is ...:
                tags.fill_(len(self._sources))  # Unlike assignment, fill_ accepts an expanded tensor.
            else:
                tags[index] = len(self._sources)
            self._sources.append(sources)

    def _get_tags(self, tensor: torch.Tensor, create: bool) -> torch.Tensor | None:
        tensor = detach_provenance(tensor)
        if tensor.layout != torch.strided or not tensor.numel():
            return None
        storage = tensor.untyped_storage()
        key = storage.data_ptr(), tensor.dtype
        if key not in self._tags:
            if not create:
                return None
            size = storage.nbytes() // tensor.element_size()
            self._tags[key] = storage, tensor.new_zeros(size, dtype=torch.int32)
        return self._tags[key][1].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _get_function_name(func: Any) -> str:
    name = getattr(func, "__name__", "")
    if name not in ("__get__", "__set__"):
        return name
    attribute = getattr(func.__self__, "__name__", "")
    return attribute if name == "__get__" else f"set_{attribute}_"


def _get_write_target(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    is_in_place = name in _IN_PLACE_METHODS or (name.endswith("_") and not name.endswith("__"))
    return args[0] if is_in_place and args else kwargs.get("out")


def _get_shape_arguments(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return the arguments whose values determine the shape of the result."""
    if name in _DYNAMIC_SHAPE_OPERATORS or (name == "where" and len(args) + len(kwargs) == 1):
        return args, kwargs
    if name == "__getitem__":
        index = args[1] if isinstance(args[1], tuple) else (args[1],)
        return [part for part in index if isinstance(part, slice) or getattr(part, "dtype", 0) == torch.bool]
    return ()


def _filter_shape_sources(sources: Sources) -> Sources:
    return frozenset(source for source in sources if source.via == "shape")


def _check_untracked_read(sources: Sources) -> None:
    """Raise, with the calling line, if user code converts a value with `sources` to a Python object."""
    frame = inspect.currentframe() if sources else None
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith(_EXEMPT_MODULES):
            return
        if module != __name__ and module.partition(".")[0] not in ("torch", "pyro", "numpy"):
            file, line = frame.f_code.co_filename, frame.f_lineno
            sites = ", ".join(sorted({f"'{source.site}'" for source in sources}))
            raise ValueError(
                f"A value that depends on {sites} is converted to a non-tensor at {file}:{line}\n"
                f"    {linecache.getline(file, line).strip()}\n"
                "so its dependencies cannot be tracked. Use torch.where instead of `if`, index a tensor "
                "instead of a list, and avoid .item(), float() and NumPy."
            )
        frame = frame.f_back


def _iter_tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, slice):
        yield from _iter_tensors((value.start, value.stop, value.step))
    elif isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _iter_tensors(part)


def _map_tensors(function: Callable[[torch.Tensor], torch.Tensor], tree: Any) -> Any:
    return map_leaves(lambda _, leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, tree)
