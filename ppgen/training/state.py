"""The progress of a run, as a checkpoint stores it."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ppgen.storage import storable
from ppgen.training.schedule import Schedule
from ppgen.training.validation import BestParameters


@storable(
    "Course",
    fields={
        "is_improving": "is_moving",
        "next_check_step": "review_at",
        "next_validation_step": "validate_at",
        "last_check_step": "reviewed_at",
        "last_check_values": "positions",
    },
)
@dataclass
class TrainerState:
    """The step count, the losses and the decisions of the stopping rule so far."""

    schedule: Schedule
    step: int = 0
    #: The loss at each step, of shape `(step,)`; NaN where the step was skipped.
    losses: Tensor = field(default_factory=lambda: torch.empty(0, device="cpu"))
    is_improving: bool = False
    next_check_step: int = 0
    next_validation_step: float = math.inf
    last_check_step: int = 0
    #: The values of each parameter group at `last_check_step`.
    last_check_values: list[Tensor] = field(default_factory=list)
    best: BestParameters = field(default_factory=BestParameters)
