"""The contents of a family's file. Every key here is a stored name, independent of the Python names."""

import numbers
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from ppgen import storage
from ppgen.runtime import use_seed, use_tensor_defaults
from ppgen.tables.codec import TableCodec
from ppgen.tables.context import ContextCodec, LabelCodec
from ppgen.tables.numeric import NumericCodec

if TYPE_CHECKING:
    from ppgen.families.family import Family

# Stored in place of a constructor argument that holds code.
_USER_MODULE = "the user's own"


def get_stored_config(family: "Family") -> dict[str, Any]:
    """Convert a family's constructor arguments to storable values.

    Args:
        family: Any family.

    Returns:
        The arguments by name, with a placeholder for each of the user's modules.
    """
    return {name: value if _is_storable(value) else _USER_MODULE for name, value in family._config.items()}


def save_family(family: "Family", path: storage.FilePath) -> None:
    """Write a family under the `stored_kind` of its ppgen base class.

    Args:
        family: A fitted family.
        path: The file to create or replace.
    """
    history, codec, context = family.history, family.codec, family.context_codec
    state = storage.to_stored_keys(family, family.state_dict().items())
    data = {key: state.pop(key) for key in family._data_keys}
    contents = {
        "history": history,
        "asked": get_stored_config(family),
        "form": {
            "schema": codec.schema,
            "_extent": codec.column_range if isinstance(codec, NumericCodec) else None,
            "_context_schema": context.schema if isinstance(context, ContextCodec) else None,
            "_classes": context.classes if isinstance(context, LabelCodec) else None,
            "_components": family._component_count,
        },
        "tensors": family._tensor_specs,
        "dtype": family._dtype,
        "compile": family._allows_compile,
        "state": state,
        "data checksums": {key: storage.compute_checksum([tensor]) for key, tensor in data.items()},
    }
    storage.write(path, family.stored_kind, contents)


def load_family(cls: type["Family"], contents: Mapping[str, Any], modules: Mapping[str, Any]) -> "Family":
    """Rebuild a family from a file of any format version.

    Args:
        cls: The class whose `stored_kind` is the file's kind.
        contents: The file's contents.
        modules: The user's modules, under the names of their constructor arguments.

    Returns:
        The fitted family, on the CPU and in evaluation mode.

    Raises:
        BadFile: If a stored tensor has no target, or a tensor of the family has no stored value.
    """
    required = {name for name, value in contents["asked"].items() if value == _USER_MODULE}
    if required != modules.keys():
        expected = ", ".join(f"{name}=" for name in sorted(required)) or "no module"
        raise TypeError(
            f"Pass {expected} to load this {cls.stored_kind}: the modules that it was built with."
        )
    family, spec = cls(**{**contents["asked"], **modules}), contents["form"]
    family.codec = (NumericCodec if spec.get("_extent") else TableCodec)(spec["schema"])
    if isinstance(family.codec, NumericCodec):
        family.codec.column_range = spec["_extent"]
    if spec.get("_classes"):
        family.context_codec = LabelCodec(spec["_classes"])
    else:  # the labels of a format-1 GAN are a context
        family.context_codec = spec.get("_context_schema") and ContextCodec(spec["_context_schema"])
    family.schema, family._component_count = spec["schema"], spec.get("_components", 1)
    with use_seed(0), use_tensor_defaults(contents["dtype"], torch.device("cpu")):
        sample = tuple(torch.zeros(2, *shape, dtype=dtype) for shape, dtype in contents["tensors"])
        family._build_networks(sample)
    state, checksums = (
        storage.to_stored_keys(family, family.state_dict().items()),
        contents.get("data checksums", {}),
    )
    for key, checksum in checksums.items():
        if key not in state or storage.compute_checksum([state[key]]) != checksum:
            raise storage.BadFile(
                f"The file omits the data in '{key}'. Pass a module that holds the fitted values."
            )
    family._data_keys = list(checksums)
    storage.load_module_state(family, contents["state"] | {key: state[key] for key in checksums})
    family.history, family._tensor_specs = contents["history"], contents["tensors"]
    family._allows_compile = contents.get("compile", True)
    return family.eval()


def _is_storable(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_storable, value))
    return value is None or isinstance(value, numbers.Real | str | dict)
