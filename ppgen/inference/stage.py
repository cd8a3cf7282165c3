"""The result that one inference stage passes to the next.

A stage is a function `(BoundModel, StageResult | None, Options) -> StageResult`. It activates the model's
parameters itself, and `ppgen.fit` decides which stages run.
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

import torch

from ppgen.inference.automatic.config import GUIDE_CONFIG
from ppgen.inference.automatic.guide import AutomaticGuide
from ppgen.inference.automatic.modes import ModeReport
from ppgen.inference.mcmc.draws import ChainDraws
from ppgen.nn.triangular import Gaussian
from ppgen.program.bound_model import BoundModel
from ppgen.program.log_density import LogDensity
from ppgen.program.placement import PLACEMENT, Placement, move_tensors
from ppgen.training.history import History


@dataclass(frozen=True)
class StageResult:
    """An approximation to the posterior, and the target that it was fitted to.

    Attributes:
        density: The target, in the selected layout.
        gaussian: The fitted Gaussian in that layout.
        guide: The best approximation so far.
        history: The steps of all stages so far.
        element_count: The number of tensor elements that one evaluation of the model computes.
        ess_fraction: The importance ESS of `gaussian` as a fraction of the draws, if it was measured.
        other_modes: The Gaussians of the other modes that hold mass, in the order of `modes.weights[1:]`.
        modes: The result of the search for modes.
        chains: The draws of HMC, if it ran.
    """

    density: LogDensity
    gaussian: Gaussian
    guide: AutomaticGuide
    history: History
    element_count: int
    ess_fraction: float | None = None
    other_modes: tuple[Gaussian, ...] = ()
    modes: ModeReport = field(default_factory=ModeReport)
    chains: ChainDraws | None = None

    @property
    def is_nearly_gaussian(self) -> bool:
        """Whether there is one mode, and the importance weights are even enough to verify the Gaussian."""
        return not self.other_modes and (self.ess_fraction or 0) >= GUIDE_CONFIG.min_trusted_ess_fraction

    @property
    def has_low_ess(self) -> bool:
        """Whether `ess_fraction` is NaN, or too low for resampling to correct the Gaussian."""
        return self.ess_fraction is not None and not self.ess_fraction > GUIDE_CONFIG.min_ess_fraction


def use_stage_device(
    bound_model: BoundModel, previous: StageResult | None = None
) -> AbstractContextManager[torch.device]:
    """Move a model to the device of its stages.

    Args:
        bound_model: The model and its data.
        previous: The result of an earlier stage, whose tensors determine the device.

    Returns:
        A context that yields the device. A `StageResult` keeps its tensors there after the exit.
    """
    if previous:
        bound_model = replace(bound_model, placement=Placement(previous.gaussian.loc.device))
    rows = bound_model.rows
    row_count = min(rows.row_count, GUIDE_CONFIG.max_warm_start_rows) if rows else None
    element_count = bound_model.estimate_element_count(2 * GUIDE_CONFIG.gaussian_pair_counts[1], row_count)
    return bound_model.use_device(element_count >= PLACEMENT.min_stage_element_count)


def move_guide(guide: AutomaticGuide, device: torch.device) -> AutomaticGuide:
    """Move the tensors of a guide, including those of its layout.

    Args:
        guide: Modified in place.
        device: The destination.

    Returns:
        `guide` itself.
    """
    guide.layout, guide.spec = move_tensors((guide.layout, guide.spec), device)
    return guide.to(device)
