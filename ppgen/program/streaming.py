"""Reading `data=` for a model: whole if it fits in memory, and as a stream otherwise."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

from ppgen.data.arguments import Program, get_signature
from ppgen.data.streams import Stream, is_stream, stream_memory_maps
from ppgen.program.bound_model import bind_model
from ppgen.program.dtypes import resolve_dtypes
from ppgen.runtime import use_seed


def open_data(model: Program, data: Any, batch_size: int | None) -> tuple[Any, int | None]:
    """Load `data` into memory if it fits, and stream it otherwise.

    Args:
        model: A Pyro program.
        data: In-memory data, memory-mapped arrays or a re-iterable of batches.
        batch_size: The requested batch size, or None.

    Returns:
        The data or a `Stream`, and the batch size, which defaults to that of the batches.
    """
    if is_stream_for(model, data):
        stream = Stream.from_batches(data, accepts=partial(_accepts_data, model))
        return stream.sample if stream.fits_in_memory else stream, batch_size or stream.batch_size
    return (batch_size and stream_memory_maps(data, partial(_accepts_data, model))) or data, batch_size


def read_all_rows(model: Program, data: Any) -> Any:
    """Join batches, whatever their size.

    Args:
        model: A Pyro program.
        data: In-memory data or a re-iterable of batches.

    Returns:
        In-memory data.
    """
    if not is_stream_for(model, data):
        return data
    return Stream.from_batches(data, accepts=partial(_accepts_data, model), max_bytes=math.inf).sample


def is_stream_for(model: Program, data: Any) -> bool:
    """Apply `is_stream`, except to a list that may be the only argument of `model`.

    Args:
        model: A Pyro program.
        data: The user's data.

    Returns:
        Whether `data` is a re-iterable of batches of the model's arguments.
    """
    if not is_stream(data):
        return False
    names = get_signature(model).parameters.keys()
    if not isinstance(data, list) or len(names) != 1:
        return True
    first = data[0]
    return (
        first.keys() == names if isinstance(first, Mapping) else isinstance(first, tuple) and len(first) == 1
    )


def _accepts_data(model: Program, data: Any) -> bool:
    try:
        with use_seed(0):
            dtype, arguments = resolve_dtypes(model, data)
            bind_model(model, arguments, dtype=dtype)
    except (RuntimeError, ValueError, TypeError, IndexError, AssertionError):
        return False
    return True
