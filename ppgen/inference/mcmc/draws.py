"""The result of a run of HMC, and the criteria under which it is trusted."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ppgen.diagnostics.convergence import Convergence
from ppgen.engine.backends import Backend
from ppgen.storage import storable
from ppgen.training.history import Outcome


@dataclass(frozen=True)
class StoppingCriteria:
    """Sampling ends when every coordinate meets all of these, or when the budget is spent."""

    #: The default number of draws of `Fit.summary` and `Fit.to_arviz`.
    min_draw_count: int = 4000
    #: R-hat^2 - 1 is about 2 * chains / ESS for converged chains, so many short chains exceed 1.01.
    max_r_hat: float = 1.03
    #: The standard error of a mean is then 0.025 sd.
    min_bulk_ess: float = 1600.0
    min_tail_ess: float = 1000.0
    #: The standard error of a Gaussian's sd is then 2.2%.
    min_scale_ess: float = 1000.0
    #: Under heavy tails sampling continues toward this error of an sd, but only up to `sufficient_scale_ess`
    #: and `max_refinement_fraction` of the budget, as the fourth moment may be infinite.
    target_sd_error: float = 0.03
    sufficient_scale_ess: float = 3000.0
    max_refinement_fraction: float = 0.3
    #: Above this error a few draws determine the sd, and the tails are probably not explored.
    max_sd_error: float = 0.15
    #: Divergences mark a region that the chains cannot enter, which biases every estimate.
    max_divergence_rate: float = 0.005
    #: The budget of each chain, warm-up included.
    max_gradient_count: int = 75_000

    def compute_required_growth(self, convergence: Convergence, gradient_count: int = 0) -> Tensor:
        """Estimate how much longer the chains must be.

        Args:
            convergence: The statistics of the draws so far.
            gradient_count: The part of the budget that is spent.

        Returns:
            The factor for each coordinate, of shape (dim,). It is at most 1 where the criteria hold.
        """
        factors = [
            (convergence.r_hat.square() - 1) / (self.max_r_hat**2 - 1),
            self.min_bulk_ess / convergence.bulk_ess,
            self.min_tail_ess / convergence.tail_ess,
            self.min_scale_ess / convergence.scale_ess,
        ]
        if gradient_count < self.max_refinement_fraction * self.max_gradient_count:
            sd_factor = (convergence.sd_error / self.target_sd_error).square()
            factors.append(sd_factor.minimum(self.sufficient_scale_ess / convergence.scale_ess))
        return torch.stack(factors).nan_to_num(math.inf, math.inf).amax(0)


STOPPING = StoppingCriteria()


@storable("ChainDraws")
@dataclass(frozen=True)
class ChainDraws:
    """Equally weighted posterior draws, by chain.

    Attributes:
        positions: Shape (chains, draws, dim), in the coordinates of the log density's layout.
        sample_stats: Tensors of shape (chains, draws) under ArviZ's names: "lp", "energy", "diverging",
            "acceptance_rate", "step_size" and "n_steps".
        convergence: R-hat and the effective sample sizes of each coordinate.
        divergence_rate: The fraction of the transitions after warm-up that diverged.
        mode_weights: The fraction of the draws in each mode, of shape (modes,).
        outcome: CONVERGED if the stopping criteria hold, INTERRUPTED, or else STILL_IMPROVING.
        warmup_count: The number of discarded transitions of each chain.
        thinning: The number of transitions per stored draw.
        gradient_count: The number of gradient evaluations of each chain, warm-up included.
        backend: What ran the leapfrog step.
        reason: Why that step was not compiled, if it was not.
    """

    positions: Tensor
    sample_stats: dict[str, Tensor]
    convergence: Convergence
    divergence_rate: float
    mode_weights: Tensor
    outcome: Outcome
    warmup_count: int
    thinning: int
    gradient_count: int
    backend: Backend
    reason: str | None
