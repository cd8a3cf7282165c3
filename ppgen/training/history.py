"""The record of a training run."""

import enum
from dataclasses import dataclass, field

import torch

from ppgen.engine.backends import Backend
from ppgen.program.placement import Placement
from ppgen.storage import storable


@storable("Outcome", fields={"STILL_IMPROVING": "STILL_MOVING"})
class Outcome(enum.StrEnum):
    """Why a run ended."""

    CONVERGED = "converged"
    COMPLETED = "ran the steps asked for"
    STILL_IMPROVING = "stopped while still improving"
    INTERRUPTED = "unfinished: interrupted"
    DIVERGED = "unfinished: diverged"


@storable("History")
@dataclass
class History:
    """The losses, the outcome and the back end of a run."""

    #: The objective at each step; NaN where the step was skipped as non-finite.
    losses: torch.Tensor
    outcome: Outcome
    backend: Backend = Backend.EAGER
    #: Why the step did not run compiled, or on a GPU, fused.
    reason: str | None = None
    #: The loss on the validation data, by step.
    validation: dict[int, float] = field(default_factory=dict)
    #: Automatic decisions that the user may not expect.
    notes: list[str] = field(default_factory=list)
    #: The device that ran the steps, such as "cuda:0". None in a file of format 1.
    device: str | None = None

    @property
    def compiled(self) -> bool:
        """Whether the last step ran as compiled code or as a CUDA graph."""
        return self.backend.is_compiled

    @property
    def finished(self) -> bool:
        """Whether the run was neither interrupted nor stopped by divergence."""
        return self.outcome not in (Outcome.INTERRUPTED, Outcome.DIVERGED)

    @property
    def advice(self) -> list[str]:
        """The remedy for an unfinished run, for diagnostic reports."""
        return [] if self.finished else [f"Training is {self.outcome}. Run it to its end."]

    def record_placement(self, placement: Placement, device: torch.device | None = None) -> None:
        """Record where the steps run.

        Args:
            placement: Its note is added to `notes`, once.
            device: The device of the steps. None keeps the recorded one.
        """
        self.device = str(device) if device else self.device
        if placement.note and placement.note not in self.notes:
            self.notes.append(placement.note)

    def __str__(self) -> str:
        recent_loss = self.losses[-max(1, len(self.losses) // 20) :].nanmean()
        device = f" on {self.device}" if self.device else ""
        reason = f", not {'fused' if self.compiled else 'compiled'}: {self.reason}" if self.reason else ""
        lines = [
            f"{len(self.losses):,} steps, {self.outcome}; loss {recent_loss:.6g}",
            f"step: {self.backend}{device}{reason}",
        ]
        return "\n".join(lines + [f"note: {note}" for note in self.notes])
