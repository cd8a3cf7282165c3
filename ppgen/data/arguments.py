"""Binding `data=` to the signature of a program."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from ppgen.data.alignment import align_arrays, find_column_source
from ppgen.data.schema import Schema, apply_axis_order, convert_argument
from ppgen.data.tensors import check_separator, is_array, is_pandas, normalize_text
from ppgen.data.tree import map_leaves

#: A Pyro model or guide.
Program = Callable[..., Any]

_DTYPE_ERROR = re.compile(r"dtype|scalar type|result type|not implemented for|bool tensor|same type", re.I)
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@dataclass(frozen=True)
class Arguments:
    """The arguments of a program, with arrays converted to tensors.

    Attributes:
        values: The value of each argument, by name.
        positional_count: The number of leading `values` that are passed by position.
        schema: How each tensor was converted.
        omitted: The parameters for which a DataFrame had no column.
        is_batched: Whether the program will get batches of the rows, so that a trial may use a few too.
    """

    values: dict[str, Any]
    positional_count: int = 0
    schema: Schema = field(default_factory=dict)
    omitted: tuple[str, ...] = ()
    is_batched: bool = False

    @property
    def args(self) -> tuple[Any, ...]:
        """The positional arguments."""
        return tuple(self.values.values())[: self.positional_count]

    @property
    def kwargs(self) -> dict[str, Any]:
        """The keyword arguments."""
        return dict(list(self.values.items())[self.positional_count :])

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        """Every tensor by name. A nested tensor has a dotted name, such as "batch.x"."""
        tensors: dict[str, torch.Tensor] = {}
        self.map(tensors.setdefault)
        return tensors

    @property
    def row_counts(self) -> dict[str, int]:
        """The length of each tensor that has at least one dimension."""
        return {name: len(tensor) for name, tensor in self.tensors.items() if tensor.dim()}

    @property
    def device(self) -> torch.device:
        """The accelerator that holds any of the tensors, or else torch's default device."""
        devices = (tensor.device for tensor in self.tensors.values() if not tensor.is_cpu)
        return next(devices, torch.get_default_device())

    def call(self, program: Program) -> Any:
        """Call a program with these arguments.

        Args:
            program: Any callable that accepts them.

        Returns:
            Its return value.
        """
        return program(*self.args, **self.kwargs)

    def map(self, function: Callable[[str, torch.Tensor], torch.Tensor]) -> "Arguments":
        """Transform each tensor.

        Args:
            function: Maps the name and the value of a tensor to its replacement.

        Returns:
            A copy that holds the replacements.
        """

        def transform_leaf(name: str, value: Any) -> Any:
            return function(name, value) if isinstance(value, torch.Tensor) else value

        return replace(self, values=_map_named_leaves(transform_leaf, self.values))

    def cast_tensors(self, names: Collection[str], dtype: torch.dtype) -> "Arguments":
        """Cast some of the tensors.

        Args:
            names: The names of the tensors to cast.
            dtype: The floating-point dtype.

        Returns:
            A copy that holds the cast tensors.
        """
        schema = {name: replace(e, kind="float") if name in names else e for name, e in self.schema.items()}
        return replace(self, schema=schema).map(lambda name, t: t.to(dtype) if name in names else t)

    def to(self, device: torch.device) -> "Arguments":
        """Move the tensors.

        Args:
            device: The target device.

        Returns:
            A copy whose tensors are on `device`.
        """
        return self.map(lambda _, tensor: tensor.to(device))


def bind_arguments(
    program: Program, data: Any, dtype: torch.dtype | None = None, reference: Arguments | None = None
) -> Arguments:
    """Match `data` to the signature of `program`, and copy its arrays into tensors.

    Args:
        program: The model.
        data: A mapping (keywords), a tuple (positions), one array, a DataFrame (the columns that the
            signature names) or None.
        dtype: The dtype of floating-point tensors; by default, torch's.
        reference: Previously bound arguments, whose schema is applied. If given, `data` may omit required
            arguments.

    Returns:
        The bound arguments.

    Raises:
        TypeError: If `data` does not match the signature.
        ValueError: If an array is empty, cannot be converted, or does not match the others or the schema.
    """
    dtype = dtype or torch.get_default_dtype()
    values, positional_count = _assign_names(program, data)
    schema = dict(reference.schema) if reference else {}
    arrays = {name: apply_axis_order(value, name, schema) for name, value in _find_arrays(values).items()}
    is_ordered = {name for name in arrays if name in schema and schema[name].index_source}
    arrays |= align_arrays({name: value for name, value in arrays.items() if name not in is_ordered})
    is_training_frame = is_pandas(data, "DataFrame") and not positional_count and reference is None
    omitted = _find_omitted_parameters(program, data) if is_training_frame else ()

    def convert_leaf(name: str, value: Any) -> Any:
        if name not in arrays:
            return value.item() if isinstance(value, np.generic) else value
        tensor, schema[name] = convert_argument(arrays[name], name, dtype, schema.get(name))
        if tensor.dim() and not len(tensor):
            raise ValueError(f"'{name}' is empty: it has shape {tuple(tensor.shape)}. Pass at least one row.")
        if reference is None and (source := find_column_source(arrays[name], arrays)):
            schema[name] = replace(schema[name], index_source=source)
        return tensor

    arguments = Arguments(_map_named_leaves(convert_leaf, values), positional_count, schema, omitted)
    if reference:
        arguments = replace(arguments, omitted=reference.omitted, is_batched=reference.is_batched)
    check_signature(program, arguments, "model", partial=reference is not None)
    return arguments


def get_arrays(program: Program, data: Any) -> dict[str, Any]:
    """Find the arrays from which `bind_arguments` makes its tensors.

    Args:
        program: The model.
        data: Its data.

    Returns:
        Each unconverted array, by dotted name.
    """
    return _find_arrays(_assign_names(program, data)[0])


def get_signature(program: Program) -> inspect.Signature:
    """Inspect the parameters of a program.

    Args:
        program: A function or a module.

    Returns:
        The signature of the function, or of the module's `forward`.
    """
    return inspect.signature(program.forward if isinstance(program, torch.nn.Module) else program)


def check_signature(program: Program, arguments: Arguments, role: str, partial: bool = False) -> None:
    """Raise a `TypeError` unless `program` accepts `arguments`.

    Args:
        program: The model or the guide.
        arguments: The bound arguments.
        role: "model" or "guide", for the message.
        partial: Whether required arguments may be omitted.
    """
    signature = get_signature(program)
    try:
        arguments.call(signature.bind_partial if partial else signature.bind)
    except TypeError as error:
        raise TypeError(
            f"data= does not match the {role}: {error}. Expected ({', '.join(signature.parameters)}); got "
            f"({', '.join(arguments.values)}). Change data= or the {role}'s signature so that they agree."
        ) from None


def is_dtype_error(error: Exception) -> bool:
    """Classify an error by its message, because torch has no exception class for dtypes.

    Args:
        error: Any exception.

    Returns:
        Whether a torch operation rejected the dtype of an operand.
    """
    return isinstance(error, RuntimeError) and bool(_DTYPE_ERROR.search(str(error)))


def _assign_names(program: Program, data: Any) -> tuple[dict[str, Any], int]:
    """Return the values in `data` by parameter name, and the number that are positional."""
    parameters = get_signature(program).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind not in _VARIADIC]
    if data is None:
        return {}, 0
    if isinstance(data, Mapping):
        if len(names) == 1 and names[0] not in data and len(data) > 1 and len(parameters) == 1:
            return {names[0]: data}, 1  # the model takes its data as one dict
        # The signature's order, so that the order of the keys does not choose the order of the rows.
        return {name: data[name] for name in names if name in data} | dict(data), 0
    if is_pandas(data, "DataFrame"):
        check_separator(data)
        columns = {name: data[name] for name in names if name in data.columns}
        for name, column in columns.items():
            if column.ndim > 1:
                raise ValueError(f"The DataFrame has several columns named '{name}'. Rename all but one.")
        if columns:
            return columns, 0
        if len(names) != 1:
            raise TypeError(
                f"The DataFrame has none of the model's arguments ({', '.join(names)}) among its columns "
                f"({', '.join(map(str, data.columns))}). Rename the columns, or pass a dict. If they "
                "come from a file, check its separator and the line of its header."
            )
    args = data if isinstance(data, tuple) else (data,)
    names += [f"argument {index}" for index in range(len(names), len(args))]
    return dict(zip(names, args, strict=False)), len(args)


def _find_omitted_parameters(program: Program, frame: Any) -> tuple[str, ...]:
    """Return the parameters that have no column and no default value. Reject a misspelled column."""
    parameters = get_signature(program).parameters
    unused = {normalize_text(str(column)): column for column in frame.columns if column not in parameters}
    omitted = tuple(
        name
        for name, parameter in parameters.items()
        if name not in frame.columns and parameter.kind not in _VARIADIC
        if parameter.default is None or parameter.default is parameter.empty
    )
    for name in omitted:
        if (column := unused.get(normalize_text(name))) is not None:
            raise TypeError(
                f"The DataFrame has the column {column!a}, but the model's argument is '{name}'. Rename the "
                "column, or drop it if the model is not to receive it."
            )
    return omitted


def _find_arrays(values: dict[str, Any]) -> dict[str, Any]:
    leaves: dict[str, Any] = {}
    _map_named_leaves(leaves.setdefault, values)
    return {name: leaf for name, leaf in leaves.items() if is_array(leaf)}


def _map_named_leaves(function: Callable[[str, Any], Any], values: dict[str, Any]) -> dict[str, Any]:
    """Apply `function` to the dotted name and the value of each leaf."""
    return map_leaves(lambda path, leaf: function(".".join(map(str, path)), leaf), values, _is_leaf)


def _is_leaf(node: Any) -> bool:
    """Return whether a container is one value: a list of numbers, or a subclass such as `torch.Size`."""
    return not isinstance(node, Mapping) and (type(node) not in (tuple, list) or is_array(node))
