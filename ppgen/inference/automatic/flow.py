"""The second inference stage: gradient descent on the guide's flow, with many particles."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ppgen.inference.automatic.config import FLOW_CONFIG, GUIDE_CONFIG, select_draw_count
from ppgen.inference.automatic.guide import AutomaticGuide
from ppgen.inference.stage import StageResult
from ppgen.nn import FlowDistribution
from ppgen.program.bound_model import BoundModel
from ppgen.program.fingerprint import Fingerprint
from ppgen.program.log_density import LogDensity
from ppgen.program.parameters import Parameters
from ppgen.training.history import Outcome
from ppgen.training.options import Options
from ppgen.training.trainer import make_trainer


def add_flow_layers(bound_model: BoundModel, result: StageResult) -> StageResult:
    """Extend a fitted Gaussian with untrained flow layers.

    Args:
        bound_model: The model and its data.
        result: The result of the Gaussian stage.

    Returns:
        `result` with a guide of kind "flow", which starts as that Gaussian.
    """
    with bound_model.parameters.activate():
        guide = AutomaticGuide(bound_model.model, result.density.layout, result.gaussian, "flow")
    return replace(result, guide=guide)


def fit_flow(bound_model: BoundModel, previous: StageResult, options: Options) -> StageResult:
    """Train `previous.guide` in place: its nonlinear layers, if it has any, and its affine map.

    Args:
        bound_model: The model and its data.
        previous: The result of the Gaussian stage.
        options: The user's options. `steps` counts the steps of both stages. Without it, a Gaussian guide
            is trained only if its ESS is low.

    Returns:
        `previous` with the history of both stages, or unchanged if it is unfinished or no step remains.
    """
    density, flow, history = previous.density, previous.guide.flow, previous.history
    default_steps = FLOW_CONFIG.default_steps if previous.guide.kind == "flow" or previous.has_low_ess else 0
    steps = options.steps - len(history.losses) if options.steps else default_steps
    if not steps or not history.finished:
        return previous
    compile = False if density.vectorized.is_looped else options.compile
    stage_options = replace(options, steps=steps, lr=options.lr or FLOW_CONFIG.default_lr, compile=compile)
    with bound_model.parameters.activate_eval(bound_model.original):
        objective = _PathGradientObjective(density, flow, previous.element_count)
        history = make_trainer(objective, stage_options, networks=dict.fromkeys(flow.parameters())).run()
    history.losses = torch.cat([previous.history.losses, history.losses])
    if not options.steps and history.outcome is Outcome.COMPLETED:
        history.outcome = Outcome.CONVERGED
    return replace(previous, history=history)


class _PathGradientObjective:
    """The negative ELBO, with a gradient whose variance vanishes at the posterior (Roeder et al. 2017)."""

    def __init__(self, density: LogDensity, flow: FlowDistribution, element_count: int) -> None:
        self.density, self.flow, self.programs = density, flow, density.programs
        self.pair_count = select_draw_count(element_count, GUIDE_CONFIG.flow_pair_counts)
        self.parameters = Parameters(flow.origin.dtype, flow.origin.device)
        self.parameters.unconstrained.update(flow.named_parameters())

    @property
    def data(self) -> Sequence[Tensor]:
        with self.density.model.use_batch(self.density.row_indices) as arguments:
            return list(arguments.tensors.values())

    def compute_fingerprints(self) -> Mapping[str, Fingerprint]:
        return {}  # the Gaussian stage has checked the model

    def backward(self, feed: Mapping[str, Tensor]) -> Tensor:
        noise = torch.randn(self.pair_count, self.density.dim)
        draws, _ = self.flow.from_noise(torch.cat([noise, -noise]))
        log_p, log_p_gradient = self.density.value_and_grad(draws)
        detached_draws = draws.detach().requires_grad_()
        noise, log_abs_det = self.flow.to_noise(detached_draws)
        log_q = log_abs_det - 0.5 * (noise.square() + math.log(2 * math.pi)).sum(-1)
        (log_q_gradient,) = torch.autograd.grad(log_q.sum(), detached_draws)
        draws.backward((log_q_gradient - log_p_gradient) / len(draws))
        return (log_q.detach() - log_p).mean()

    def explain(self, feed: Mapping[str, Tensor]) -> str:
        return "the model's density is not finite at some of the guide's draws"
