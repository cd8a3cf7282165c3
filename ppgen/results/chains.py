"""The draws of HMC as a Pyro guide, and as chains of a requested length."""

import math
from functools import wraps
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from ppgen.data.arguments import Program
from ppgen.data.validation import check_integer
from ppgen.inference.automatic.guide import VECTOR_SITE
from ppgen.inference.mcmc.draws import ChainDraws
from ppgen.program.sites import Site
from ppgen.program.vectorize import Tensors
from ppgen.training.history import Outcome


def make_empirical_guide(guide: Program, chains: ChainDraws) -> Program:
    """Make the automatic guide draw its vector from the chains.

    The guide's log density is the model's unnormalized one, so importance weights against it are uniform.

    Args:
        guide: The automatic guide, in whose layout the chains ran.
        chains: The draws.

    Returns:
        A guide with the same signature.
    """

    @wraps(guide)
    def empirical_guide(*args: Any, **kwargs: Any) -> Any:
        with _EmpiricalVectorMessenger(chains):
            return guide(*args, **kwargs)

    return empirical_guide


class _EmpiricalVectorMessenger(Messenger):
    def __init__(self, chains: ChainDraws) -> None:
        super().__init__()
        self.positions = chains.positions.flatten(0, 1)
        self.log_densities = chains.sample_stats["lp"].flatten()

    def _pyro_sample(self, message: Site) -> None:
        if message["name"] == VECTOR_SITE:
            # Under a particle plate, a categorical index would take (particles, draws) of memory.
            uniform = dist.Uniform(self.positions.new_zeros(()), 1.0)
            quantile = pyro.sample("_quantile", uniform, infer={"is_auxiliary": True})
            index = (quantile * len(self.positions)).long().clamp(max=len(self.positions) - 1)
            message["fn"] = dist.Delta(self.positions[index], self.log_densities[index], event_dim=1)


def describe_chains(chains: ChainDraws) -> list[str]:
    """Summarize HMC for a printed fit.

    Args:
        chains: The stored draws and their convergence statistics.

    Returns:
        A line on the run's size and outcome, and a line on R-hat, ESS and divergences.
    """
    (chain_count, length, _), convergence = chains.positions.shape, chains.convergence
    outcome = "not converged" if chains.outcome is Outcome.STILL_IMPROVING else chains.outcome
    return [
        f"method: HMC, {chain_count} chains of {length:,} draws, {outcome}",
        f"max R-hat {convergence.r_hat.max():.3f}, min bulk ESS {convergence.bulk_ess.min():,.0f}, "
        f"divergences {chains.divergence_rate:.2%}",
    ]


def thin_chains(chains: ChainDraws, draw_count: int | None) -> tuple[Tensor, Tensors]:
    """Keep evenly spaced draws of every chain.

    Args:
        chains: The draws.
        draw_count: The total to keep, rounded up to a multiple of the chain count. None keeps all.

    Returns:
        The positions, of shape (chains, draws, dim), and the sample statistics, of shape (chains, draws).
        A draw is marked as diverging if it or one that was dropped after it diverged.
    """
    chain_count, length, _ = chains.positions.shape
    if draw_count is not None:
        check_integer("draws", draw_count)
    kept_length = min(length, math.ceil((draw_count or chain_count * length) / chain_count))
    bounds = torch.arange(kept_length + 1, device=chains.positions.device) * length // kept_length
    stats = {name: values[:, bounds[:-1]] for name, values in chains.sample_stats.items()}
    divergence_counts = torch.nn.functional.pad(chains.sample_stats["diverging"].cumsum(1), (1, 0))
    stats["diverging"] = divergence_counts[:, bounds].diff() > 0
    return chains.positions[:, bounds[:-1]], stats


def select_export_chain_count(chain_count: int, length: int) -> int:
    """Join chains end to end while they outnumber their draws, which ArviZ takes for transposed axes.

    Args:
        chain_count: The number of chains.
        length: The number of draws in each.

    Returns:
        A divisor of `chain_count`.
    """
    limit = min(chain_count, math.isqrt(chain_count * length))
    return next(count for count in range(limit, 0, -1) if chain_count % count == 0)
