"""How training data gets to its device."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ppgen.program.placement import fits_on_device
from ppgen.runtime import use_tensor_defaults
from ppgen.training.source import Source
from ppgen.training.stream_order import check_stream_order
from ppgen.training.window import DataWindow


def bind_default_device(source: Source) -> Source:
    """Make a stream's reader keep the current default device, wherever the training runs.

    Under a CUDA default, a `DataLoader` can neither shuffle with its CPU generator nor fork its workers.

    Args:
        source: The rows of a run.

    Returns:
        A copy with the wrapped reader, or `source` itself if it has no reader.
    """
    read, device = source.read, torch.get_default_device()
    if read is None:
        return source

    def iterate_batches() -> Iterator[Sequence[Tensor]]:
        yield from read()

    def read_batches() -> Iterator[Sequence[Tensor]]:
        batches = iterate_batches()
        while True:
            with use_tensor_defaults(torch.get_default_dtype(), device):
                batch = next(batches, None)
            if batch is None:
                return
            yield batch

    return replace(source, read=read_batches)


def move_sources(
    sources: Mapping[str, Source], device: torch.device
) -> tuple[dict[str, Source], dict[str, DataWindow]]:
    """Move each source to a device: whole, or through a window if it is a stream or too large.

    Args:
        sources: The sources by name.
        device: The target device.

    Returns:
        The sources as tensors on `device`, and the windows that refill some of them.
    """
    move = functools.cache(lambda tensor: tensor.to(device))  # sources may share tensors
    moved, windows = {}, {}
    for name, source in sources.items():
        if source.read or (not fits_on_device(device, source.tensors) and source.allows_window()):
            read = source.read or source.read_shuffled
            window = windows[name] = DataWindow(read, source.row_count, source.batch_size, device)
            check_stream_order(window.tensors, source.sample)
            moved[name] = Source(
                row_count=window.row_count, batch_size=source.batch_size, tensors=window.tensors
            )
        else:
            indices = None if source.indices is None else move(source.indices)
            moved[name] = replace(source, tensors=[*map(move, source.tensors)], indices=indices)
    return moved, windows
