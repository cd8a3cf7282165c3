"""The training driver of `fit` and the families: placement, data windows, validation and write-back."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from ppgen.program.placement import PLACEMENT, Placement
from ppgen.runtime import use_seed
from ppgen.training.adam import AdamConfig
from ppgen.training.history import History
from ppgen.training.options import Options
from ppgen.training.placement import bind_default_device, move_sources
from ppgen.training.source import Source
from ppgen.training.step_runner import Objective
from ppgen.training.trainer import make_trainer
from ppgen.training.window import DataWindow


class MovableObjective(Objective, Protocol):
    """An objective that `train` can move to another device."""

    def to(self, device: torch.device, sources: Mapping[str, Source]) -> "MovableObjective":
        """Return a copy that shares `parameters`, which are already on `device`.

        Args:
            device: The device for any data that is in no source.
            sources: The sources as tensors on `device`. The feed of the same name indexes their rows.
        """

    def dry_run(self) -> None:
        """Run `backward` once, so that a program that cannot run on its device raises RuntimeError."""


@dataclass(frozen=True)
class Validation:
    """Held-out data and its loss."""

    tensors: Sequence[Tensor]
    #: Maps `tensors`, on the training device, and the final KL weight (None if unset) to the loss. It runs
    #: with the parameters active, in evaluation mode, without gradients and with seed 0.
    compute_loss: Callable[[Sequence[Tensor], float | None], float]


def train(
    objective: MovableObjective,
    sources: Mapping[str, Source],
    validation: Validation | None,
    options: Options,
    *,
    placement: Placement,
    element_count: float,
    steps_per_epoch: float,
    networks: Mapping[Tensor, AdamConfig | None],
    identity: Mapping[str, Any] = {},
) -> History:
    """Train an objective on the best device, and write the result back to the user's modules.

    Args:
        objective: The loss. Its parameters end on the device on which they started.
        sources: The rows to shuffle. Each step is fed `batch_size` indices under each name.
        validation: The data for early stopping and for selecting the best parameters, if any.
        options: The user's options.
        placement: Selects the device.
        element_count: The number of tensor elements that one step's forward pass reads and computes.
        steps_per_epoch: The number of steps that visit each row once.
        networks: The weights of neural networks, each with its Adam settings or None for the defaults.
        identity: Further values, by name, that a checkpoint must match.

    Returns:
        The history of the run.
    """
    parameters, is_large = objective.parameters, element_count >= PLACEMENT.min_step_element_count
    sources = {name: bind_default_device(source) for name, source in sources.items()}
    datasets = {
        "validation data": validation.tensors if validation else (),
        "streamed data": [tensor for source in sources.values() for tensor in source.sample],
        "streamed rows": _read_streams(sources),
    }

    @functools.lru_cache(maxsize=1)  # the dry run and the training share one copy of the data
    def move_objective(device: torch.device) -> tuple[MovableObjective, dict[str, DataWindow]]:
        moved_sources, windows = move_sources(sources, device)
        return objective.to(device, moved_sources), windows

    def dry_run(device: torch.device) -> None:
        moved, _ = move_objective(device)
        with parameters.activate_eval():
            moved.dry_run()

    with placement.use_device(parameters, is_large, dry_run) as device:
        moved, windows = move_objective(device)
        with parameters.activate():
            history = make_trainer(
                moved,
                options,
                batches={name: (source.row_count, source.batch_size) for name, source in sources.items()},
                windows=windows,
                steps_per_epoch=steps_per_epoch,
                networks=networks,
                validate=_bind_validation(validation, moved, options) if validation else None,
                datasets=datasets,
                identity=identity,
            ).run()
    parameters.write_back()
    history.record_placement(placement, device)
    return history


def _read_streams(sources: Mapping[str, Source]) -> Iterator[Tensor]:
    """Yield one epoch of each stream. Only a checkpoint or a distributed job consumes it."""
    with use_seed(0):
        for read in filter(None, (source.read for source in sources.values())):
            for batch in read():
                yield from batch


def _bind_validation(validation: Validation, objective: Objective, options: Options) -> Callable[[], float]:
    tensors = [tensor.to(objective.parameters.device) for tensor in validation.tensors]
    kl_weight = options.final_kl_weight

    def compute_loss() -> float:
        with use_seed(0), objective.parameters.activate_eval(), torch.no_grad():
            return validation.compute_loss(tensors, kl_weight)

    return compute_loss
