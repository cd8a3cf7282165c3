"""The file format: safetensors, with everything else as JSON in its metadata. Nothing is pickled.

Files hold stored names, which never change. `storable` and `stored_attributes` map Python names to them.
"""

import dataclasses
import enum
import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors.torch
import torch

VERSION = 2

FilePath = str | os.PathLike[str]
T = TypeVar("T", bound=type)

_CLASSES: dict[str, Any] = {}
_CLASS_NAMES: dict[type, str] = {}
_STORED_NAMES: dict[type, Mapping[str, str]] = {}


class BadFile(ValueError):
    """A file is damaged, was not written by ppgen, or does not match the program that loads it."""


def storable(name: str, fields: Mapping[str, str] | None = None) -> Callable[[T], T]:
    """Register a dataclass or an enum for serialization, under names that its Python names cannot change.

    Args:
        name: The stored name of the class.
        fields: Python name to stored name, for each field or member whose two names differ.

    Returns:
        A class decorator.
    """

    def register(cls: T) -> T:
        _CLASSES[name], _CLASS_NAMES[cls], _STORED_NAMES[cls] = cls, name, fields or {}
        return cls

    return register


def stored_attributes(**attributes: str) -> Callable[[T], T]:
    """Declare the stored names of a module class's submodules, parameters and buffers.

    Args:
        **attributes: Python name to stored name, for each attribute whose two names differ.

    Returns:
        A class decorator. Subclasses inherit the names.
    """

    def register(cls: T) -> T:
        _STORED_NAMES[cls] = attributes
        return cls

    return register


def get_stored_key(module: torch.nn.Module, key: str) -> str:
    """Translate a `state_dict` key to its stored form.

    Args:
        module: The module that `key` is relative to.
        key: A dotted path of Python attribute names.

    Returns:
        The same path in the names that `stored_attributes` declares.
    """
    attribute, _, rest = key.partition(".")
    stored = _get_stored_name(type(module), attribute)
    return f"{stored}.{get_stored_key(getattr(module, attribute), rest)}" if rest else stored


def to_stored_keys(module: torch.nn.Module, items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Key a module's tensors by their stored names.

    Args:
        module: The module that the keys are relative to.
        items: Pairs of a dotted key and a value, such as `module.named_parameters()`.

    Returns:
        The values by stored key, in the same order.
    """
    return {get_stored_key(module, key): value for key, value in items}


def copy_tensor(target: torch.Tensor, value: torch.Tensor) -> None:
    """Overwrite a tensor in place, without recording a gradient.

    Args:
        target: A dense or sparse tensor.
        value: A tensor of the same shape, in any layout. One on the meta device has no values to copy.
    """
    if not value.is_meta:
        with torch.no_grad():
            if target.layout is torch.strided:
                target.data.copy_(value.to_dense())
            else:  # `data` of a sparse tensor does not share its indices
                target.copy_(value.to_sparse_coo().to_sparse(layout=target.layout))


def load_module_state(module: torch.nn.Module, state: Mapping[str, Any]) -> None:
    """Load a stored `state_dict` into `module`.

    Args:
        module: The target.
        state: A `state_dict` with the keys of `to_stored_keys`.

    Raises:
        BadFile: If either side has a tensor that the other lacks, or two shapes differ.
    """
    targets = module.state_dict()
    python_keys = {get_stored_key(module, key): key for key in targets}
    state = {python_keys.get(key, key): value for key, value in state.items()}
    for key in state.keys() & targets.keys():
        if state[key].is_sparse:
            state[key] = state[key].to_sparse(layout=targets[key].layout)
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        raise BadFile(f"The modules do not match the file. Pass those that were fitted. {error}") from None


def _get_stored_name(cls: type, name: str) -> str:
    tables = (_STORED_NAMES.get(base, {}) for base in cls.__mro__)
    return next((table[name] for table in tables if name in table), name)


def _get_python_name(cls: type, stored: str) -> str:
    return next((name for name, other in _STORED_NAMES[cls].items() if other == stored), stored)


def compute_checksum(tensors: Iterable[torch.Tensor], checksum: int = 0) -> int:
    """Compute the CRC-32 of shapes, dtypes and bytes, copying about 2**22 elements at a time.

    Args:
        tensors: Dense or sparse tensors, on any device.
        checksum: The checksum of the preceding data.

    Returns:
        The checksum.
    """
    for tensor in tensors:
        checksum = zlib.crc32(repr((tuple(tensor.shape), tensor.dtype)).encode(), checksum)
        if tensor.layout is not torch.strided:
            checksum = compute_checksum(_split_sparse(tensor), checksum)
            continue
        rows = torch.atleast_1d(tensor.detach())
        for chunk in rows.split(max(1, len(rows) * 2**22 // max(1, rows.numel()))):
            flat = chunk.cpu().clone(memory_format=torch.contiguous_format).view(-1)
            checksum = zlib.crc32(flat.view(torch.uint8).numpy(), checksum)
    return checksum


def _compute_file_checksum(header: str, tensors: Mapping[str, torch.Tensor]) -> str:
    return str(compute_checksum((tensors[key] for key in sorted(tensors)), zlib.crc32(header.encode())))


def _split_sparse(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    coalesced = tensor.detach().to_sparse_coo().coalesce()
    return coalesced.indices(), coalesced.values()


def write(path: FilePath, kind: str, contents: Any) -> None:
    """Write a file atomically, so that a crash or a full disk leaves the previous file intact.

    Args:
        path: The target. Missing directories are created, and an existing file's mode is kept.
        kind: The stored name of what the file holds, such as "Fit" or "checkpoint".
        contents: JSON values, tuples, dicts, tensors, dtypes, pandas labels and `storable` objects, nested.
            A tensor on the meta device stores only its shape.
    """
    tensors: dict[str, torch.Tensor] = {}
    header = json.dumps({"version": VERSION, "kind": kind, "contents": _encode(contents, tensors)})
    metadata = {"ppgen": header, "checksum": _compute_file_checksum(header, tensors)}
    payload = safetensors.torch.save(tensors, metadata)
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            file.write(payload)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_files(path: FilePath) -> None:
    """Delete the temporary files of `write` calls whose process was killed.

    Args:
        path: The target of those calls.
    """
    target = Path(path).resolve()
    for file in target.parent.glob(".*.partial"):
        if file.name.rsplit(".", 2)[0] == f".{target.name}":
            file.unlink(missing_ok=True)


def read(path: FilePath) -> tuple[str, Any]:
    """Read a file of this format version or an earlier one.

    Args:
        path: A file that `write` wrote.

    Returns:
        Its kind, and its contents with the tensors on the CPU.

    Raises:
        BadFile: If the file is damaged, foreign or of a later version.
    """
    try:
        # `open` raises the usual errors, with the path, for a directory or a file without permission.
        with open(path, "rb"), safetensors.safe_open(os.fspath(path), "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        header = json.loads(metadata["ppgen"])
        if header["version"] <= VERSION:
            has_checksum = header["version"] > 1 or "checksum" in metadata
            if has_checksum and metadata["checksum"] != _compute_file_checksum(metadata["ppgen"], tensors):
                raise ValueError("the checksum does not match")
            return header["kind"], _decode(header["contents"], tensors)
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise BadFile(f"'{path}' is truncated or corrupt, or ppgen did not write it ({error}).") from error
    raise BadFile(
        f"'{path}' has format version {header['version']}; expected at most {VERSION}. Upgrade ppgen."
    )


def _encode(value: Any, tensors: dict[str, torch.Tensor]) -> Any:
    """Return JSON values unchanged, and any other as {tag: arguments}. Tensors are added to `tensors`."""

    def encode_tagged(tag: str, *arguments: Any) -> dict[str, Any]:
        return {tag: [_encode(argument, tensors) for argument in arguments]}

    if name := _CLASS_NAMES.get(cls := type(value)):
        if isinstance(value, enum.Enum):
            return encode_tagged("enum", name, _get_stored_name(cls, value.name))
        fields = {_get_stored_name(cls, f.name): getattr(value, f.name) for f in dataclasses.fields(value)}
        return encode_tagged("object", name, fields)
    if isinstance(value, np.generic):
        return _encode(value.item(), tensors)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [_encode(item, tensors) for item in value]
    if isinstance(value, tuple | range):
        return encode_tagged("tuple", *value)
    if isinstance(value, dict):
        return encode_tagged("dict", *map(list, value.items()))
    if isinstance(value, torch.Tensor):
        if value.is_meta:
            return encode_tagged("shape", *value.shape)
        if value.layout is not torch.strided:
            return encode_tagged("sparse", *_split_sparse(value), list(value.shape))
        tensors[key := str(len(tensors))] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
        return encode_tagged("tensor", key)
    if isinstance(value, torch.dtype):
        return encode_tagged("torch_dtype", str(value).removeprefix("torch."))
    return encode_tagged(*_decompose_pandas(value))


def _decompose_pandas(value: Any) -> tuple[Any, ...]:
    import pandas as pd

    if isinstance(value, pd.CategoricalDtype):
        return "categories", value.categories.tolist(), value.ordered
    if isinstance(value, np.dtype | pd.api.extensions.ExtensionDtype):
        return "dtype", str(value)
    if isinstance(value, pd.Interval):
        return "interval", value.left, value.right, value.closed
    if isinstance(value, pd.Timestamp):
        return "timestamp", value.isoformat()
    raise TypeError(f"{value!r} cannot be saved. Use strings or numbers for labels and column names.")


def _decode(value: Any, tensors: dict[str, torch.Tensor]) -> Any:
    if isinstance(value, list):
        return [_decode(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, arguments),) = value.items()
    match [tag, *_decode(arguments, tensors)]:
        case ["enum", name, member]:
            return _CLASSES[name][_get_python_name(_CLASSES[name], member)]
        case ["object", name, fields]:
            cls = _CLASSES[name]
            return cls(**{_get_python_name(cls, key): item for key, item in fields.items()})
        case ["tuple", *items]:
            return tuple(items)
        case ["dict", *items]:
            return dict(items)
        case ["tensor", key]:
            return tensors[key]
        case ["shape", *shape]:
            return torch.empty(shape, device="meta")
        case ["sparse", indices, values, shape]:
            return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True).coalesce()
        case ["torch_dtype", name]:
            return vars(torch)[name]
        case [_, *parts]:
            import pandas as pd

            constructors = {"categories": pd.CategoricalDtype, "dtype": pd.api.types.pandas_dtype}
            return (constructors | {"interval": pd.Interval, "timestamp": pd.Timestamp})[tag](*parts)
