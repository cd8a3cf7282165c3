"""The last inference stage: HMC in the coordinates of the variational fit, started from its modes."""

import math
from dataclasses import dataclass, replace

import torch

from ppgen.inference.mcmc.draws import STOPPING
from ppgen.inference.mcmc.hmc import HMC
from ppgen.inference.mcmc.metric import Metric
from ppgen.inference.mcmc.sampler import Sampler
from ppgen.inference.stage import StageResult
from ppgen.program.bound_model import BoundModel
from ppgen.program.vectorize import check_memory_limit
from ppgen.training.checkpoint import Checkpointer
from ppgen.training.distributed import ProcessGroup
from ppgen.training.history import Outcome
from ppgen.training.identity import RunIdentity
from ppgen.training.options import Options


@dataclass(frozen=True)
class ChainCountConfig:
    """Chains are nearly free until their arithmetic outweighs the fixed cost of a step."""

    #: The elements per step, over all chains, at which the two costs are about equal.
    element_count: int
    min_chain_count: int
    max_chain_count: int


CHAIN_COUNTS = {"cpu": ChainCountConfig(250_000, 16, 64), "cuda": ChainCountConfig(1 << 27, 32, 512)}
# A model that vmap cannot batch runs once per chain, so further chains only add warm-up.
_LOOPED_CHAIN_COUNT = 4


def fit_hmc(
    bound_model: BoundModel, previous: StageResult, options: Options, *, chain_count: int | None = None
) -> StageResult:
    """Sample the posterior, with the model's own parameters fixed at their fitted values.

    Args:
        bound_model: The model and its data.
        previous: The result of the Gaussian stage.
        options: The user's options.
        chain_count: The number of chains, or None to select it by the device and the model's size.

    Returns:
        `previous` with `chains`, and with their outcome and back end in its history. After an immediate
        Ctrl-C it has no `chains`.
    """
    density, notes = previous.density, list(previous.history.notes)
    with bound_model.parameters.activate_eval(bound_model.original), torch.no_grad():
        chain_count = chain_count or _select_chain_count(previous)
        weights = previous.gaussian.loc.new_tensor(previous.modes.weights)
        metric = Metric.from_gaussians([previous.gaussian, *previous.other_modes], weights.log())
        compile = False if density.vectorized.is_looped else options.compile
        kernel = HMC(density.value_and_grad, metric, chain_count, density.programs, compile)
        identity = RunIdentity(
            options, {"data": bound_model.arguments.tensors.values()}, {"chains": chain_count}
        )
        checkpointer = Checkpointer(identity, stage="hmc")
        if stored := checkpointer.stored_state:
            notes.append(f"resumed HMC from transition {stored['sampler'].transition_count:,}")
        is_shown = options.progress and not ProcessGroup.get_current().rank
        try:
            chains = Sampler(kernel, metric, chain_count).run(is_shown, checkpointer)
        except KeyboardInterrupt:  # before the chains exist
            return replace(previous, history=replace(previous.history, outcome=Outcome.INTERRUPTED))
    history = replace(
        previous.history, outcome=chains.outcome, backend=chains.backend, reason=chains.reason, notes=notes
    )
    return replace(previous, history=history, chains=chains)


def find_hmc_obstacle(bound_model: BoundModel, result: StageResult) -> str | None:
    """Check that HMC can sample the target.

    Args:
        bound_model: The model and its data.
        result: The result of the Gaussian stage.

    Returns:
        The reason why it cannot, or None.
    """
    loc = result.gaussian.loc
    with bound_model.parameters.activate_eval(bound_model.original):
        first, second = result.density(loc.expand(2, -1))
    if not torch.isclose(first, second, rtol=100 * torch.finfo(loc.dtype).eps, atol=1e-6):
        return "the model's density is random: it draws numbers outside of pyro.sample"
    try:
        check_memory_limit(STOPPING.min_draw_count * loc.nbytes, f"{STOPPING.min_draw_count:,} draws", "")
    except MemoryError as error:
        return str(error).rstrip(". ")
    return None


def _select_chain_count(result: StageResult) -> int:
    if result.density.vectorized.is_looped:
        return _LOOPED_CHAIN_COUNT
    config = CHAIN_COUNTS[result.gaussian.loc.device.type]
    chain_count = 2 ** math.floor(math.log2(max(1, config.element_count / result.element_count)))
    return max(config.min_chain_count, min(config.max_chain_count, chain_count))
