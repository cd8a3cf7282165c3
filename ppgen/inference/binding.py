"""Binding a model to its training data, with a validation split or a stream."""

import numbers
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ppgen.data.arguments import Arguments, Program, bind_arguments, check_signature
from ppgen.data.streams import Stream
from ppgen.program.bound_model import BoundModel, bind_model
from ppgen.program.checks import InvalidInputError
from ppgen.program.missing import FillMaskedMessenger
from ppgen.program.streaming import read_all_rows
from ppgen.runtime import use_generator_state
from ppgen.storage import storable


@storable("Setup", fields={"train_mask": "kept"})
@dataclass(frozen=True)
class BindingConfig:
    """How a model is bound to its data. Loading a fit repeats the binding."""

    dtype: torch.dtype
    batch_size: int | None
    #: The `rows=` option.
    row_names: tuple[str, ...]
    #: Only in format 1: True for the training rows, shape (rows,), if a fraction is held out.
    train_mask: Tensor | None = None
    #: The fraction of the rows that is held out, and the state of the generator that selected them.
    split: tuple[float, Tensor] | None = None
    #: The state of the generator before a stream was read, so that a loader repeats its order.
    read_state: Tensor | None = None


@dataclass(frozen=True)
class Binding:
    """A model bound to its training data, and the data that it does not hold."""

    bound_model: BoundModel
    config: BindingConfig
    validation_arguments: Arguments | None
    #: All the training data, if `bound_model` holds only a sample of it.
    stream: Stream | None


def bind_data(
    model: Program, arguments: Arguments, config: BindingConfig, stream: Stream | None, validation: Any = None
) -> Binding:
    """Split off the validation data, and bind the model to the rest.

    Args:
        model: A Pyro program.
        arguments: The data, or the sample of `stream`, in resolved dtypes.
        config: The settings. A `split` repeats an earlier split.
        stream: The data, if it is too large to hold in memory.
        validation: Validation data, the fraction of rows to hold out, or None.

    Returns:
        The binding, whose `config` records the split.
    """
    all_arguments, validation_arguments = arguments, None
    if isinstance(validation, numbers.Real) or config.split or config.train_mask is not None:
        if stream:
            raise InvalidInputError(
                f"validation={validation} requires in-memory data; for a stream, pass a validation dataset."
            )
        config, arguments, validation_arguments = _split_rows(model, arguments, config, validation)
    elif validation is not None:
        data = read_all_rows(model, validation)
        validation_arguments = bind_arguments(model, data, config.dtype, reference=arguments)
        check_signature(model, validation_arguments, "model")
    row_names = None if config.batch_size is None else config.row_names
    bound_model = bind_model(model, arguments, dtype=config.dtype, rows=row_names)
    bound_model = replace(bound_model, all_arguments=all_arguments)
    if stream and bound_model.rows:
        bound_model = replace(bound_model, rows=replace(bound_model.rows, total_row_count=stream.row_count))
        bound_model = bound_model.with_handler(FillMaskedMessenger())  # other batches may hold NaN
    return Binding(bound_model, config, validation_arguments, stream)


def _split_rows(
    model: Program, arguments: Arguments, config: BindingConfig, fraction: Any
) -> tuple[BindingConfig, Arguments, Arguments]:
    """Return `config` with its `split` set, the training rows and the validation rows."""
    rows = bind_model(model, arguments, dtype=config.dtype, rows=config.row_names).rows
    assert rows is not None
    if (train_mask := config.train_mask) is None:
        fraction, state = config.split or (float(fraction), None)
        config = replace(config, split=config.split or (fraction, torch.get_rng_state()))
        validation_count = round(fraction * rows.row_count) if 0 < fraction < 1 else 0
        if not 0 < validation_count < rows.row_count or not rows.argument_names:
            raise InvalidInputError(
                f"validation={fraction} cannot be split from {rows.row_count} rows. Pass a fraction between "
                "0 and 1 and a model that sizes its plate by the data, or pass a validation dataset."
            )
        with use_generator_state(state):
            train_mask = torch.randperm(rows.row_count, device="cpu").argsort() >= validation_count
    elif len(train_mask) != rows.row_count:
        raise InvalidInputError(
            f"data must have the {len(train_mask)} fitted rows; got {rows.row_count}. Pass the same data."
        )
    subsets = [rows.select_rows(arguments, mask.nonzero()[:, 0]) for mask in (train_mask, ~train_mask)]
    return config, subsets[0], subsets[1]
