"""The options that every kind of fit takes."""

import math
import numbers
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

import torch

from ppgen.data.validation import check_argument, check_choice, check_integer
from ppgen.engine.policy import CompileMode
from ppgen.program.placement import select_device
from ppgen.runtime import draw_seed
from ppgen.storage import FilePath
from ppgen.training.annealing import KLSchedule, KLWeightSpec
from ppgen.training.checkpoint_file import read_sections
from ppgen.training.distributed import ProcessGroup

Precision = Literal["full", "mixed"]


@dataclass(frozen=True, kw_only=True)
class Options:
    """The validated training options. `ppgen.fit` documents each."""

    steps: int | None = None
    epochs: float | None = None
    batch_size: int | None = None
    lr: float | None = None
    optimizer: Any = None
    kl_weight: KLWeightSpec | None = None
    device: str | torch.device = "auto"
    compile: CompileMode = "auto"
    seed: int | None = None
    progress: bool = True
    checkpoint: FilePath | None = None
    precision: Precision = "full"
    #: The stages of the run that have started, in order. Copies of the options share the list.
    stages: list[str] = field(default_factory=list, compare=False)

    def __post_init__(self) -> None:
        for name, cast in (("steps", int), ("batch_size", int), ("epochs", float), ("lr", float)):
            if (value := getattr(self, name)) is not None:
                is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
                is_valid = is_number and 0 < value < math.inf and cast(value) == value
                check_argument(name, value, is_valid, f"a positive {'integer' if cast is int else 'number'}")
                object.__setattr__(self, name, cast(value))
        if self.steps and self.epochs:
            raise ValueError(f"Pass steps= or epochs=, not both; got {self.steps} and {self.epochs}.")
        is_mode = isinstance(self.compile, bool) or self.compile in ("auto", "replay")
        check_argument("compile", self.compile, is_mode, '"auto", True, False or "replay"')
        if self.seed is not None:
            check_integer("seed", self.seed, minimum=0)
        check_choice("precision", self.precision, get_args(Precision))
        if self.device != "auto":
            select_device(self.device, False, torch.device("cpu"))

    @property
    def final_kl_weight(self) -> float | None:
        """The KL weight after any warm-up, or None if `kl_weight` is unset."""
        return None if self.kl_weight is None else KLSchedule(self.kl_weight).final_weight

    def get_planned_steps(self, steps_per_epoch: float) -> int | None:
        """Resolve `steps` and `epochs`.

        Args:
            steps_per_epoch: The number of steps that visit each row once.

        Returns:
            The length of the run, or None to train until convergence.
        """
        return math.ceil(self.epochs * steps_per_epoch) if self.epochs else self.steps

    def with_shared_seed(self) -> "Options":
        """Return options whose seed is common to all processes and to every resumption of a checkpoint."""
        processes, seed = ProcessGroup.get_current(), self.seed
        if self.checkpoint is None and processes.count == 1:
            return self
        if seed is None:
            sections, _ = read_sections(self.checkpoint)
            seed = next(iter(sections.values()))["identity"]["seed"] if sections else draw_seed()
        return replace(self, seed=processes.gather(seed)[0])
