"""A family's loss as the objective of the training driver."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ppgen.program.fingerprint import Fingerprint
from ppgen.program.parameters import Parameters
from ppgen.runtime import use_seed
from ppgen.training.feeds import KL_WEIGHT
from ppgen.training.source import Source

#: For each source, tensors with the same number of rows.
Batches = Mapping[str, Sequence[Tensor]]


@dataclass
class FamilyObjective:
    """Implements `training.train.MovableObjective`, which documents the methods."""

    #: Maps a batch from each source and the KL weight to the loss per row.
    compute_loss: Callable[[Batches, Tensor | float], Tensor]
    parameters: Parameters
    sources: Mapping[str, Source]
    programs: Sequence[object]
    data: Sequence[Tensor]

    def to(self, device: torch.device, sources: Mapping[str, Source]) -> "FamilyObjective":
        """Move the objective's data.

        Args:
            device: The destination.
            sources: The sources by name, already placed for `device`.

        Returns:
            A copy that reads `sources`.
        """
        return replace(self, sources=sources)

    def compute_fingerprints(self) -> Mapping[str, Fingerprint]:
        """Return none, as the constructor's arguments determine a family's programs."""
        return {}

    def dry_run(self) -> None:
        """Run `backward` on the first rows, without advancing the random generators."""
        with use_seed(0):
            self.backward({name: torch.arange(source.batch_size) for name, source in self.sources.items()})

    def backward(self, feed: Mapping[str, Tensor]) -> Tensor:
        """Compute one step's loss, and accumulate its gradients.

        Args:
            feed: The row indices of each source, and any KL weight.

        Returns:
            The scalar loss.
        """
        batches = {name: source.select_batch(feed[name]) for name, source in self.sources.items()}
        with torch.enable_grad():
            loss = self.compute_loss(batches, feed.get(KL_WEIGHT, 1.0))
            loss.backward()
        return loss

    def explain(self, feed: Mapping[str, Tensor]) -> str:
        """Explain a rejected step.

        Args:
            feed: The inputs of that step. Unused.

        Returns:
            The reason, for a message.
        """
        return "the loss or its gradient is not finite"
