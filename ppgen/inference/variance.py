"""`ppgen.gradient_variance`: a comparison of two estimators of the ELBO's gradient."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from torch import Tensor

from ppgen.data.arguments import Program
from ppgen.data.validation import check_integer
from ppgen.inference.elbo_training import build_objective
from ppgen.locking import synchronized
from ppgen.program.bound_model import apply_handler, bind_model
from ppgen.program.dtypes import resolve_dtypes
from ppgen.program.sites import Site, get_base_distribution, is_latent, is_sample_statement
from ppgen.runtime import use_seed


@dataclass(frozen=True, repr=False)
class GradientVariance:
    """Moments of the gradient of the negative ELBO.

    Both attributes are keyed by estimator, "score_function" or "reparameterized", and then by guide
    parameter. Each tensor has the shape of the unconstrained parameter.

    Attributes:
        mean: The sample mean of each element.
        variance: The sample variance of each element.
    """

    mean: dict[str, dict[str, Tensor]]
    variance: dict[str, dict[str, Tensor]]

    def summary(self) -> Any:
        """Return a DataFrame of each parameter's total variance under each estimator, and their ratio."""
        import pandas as pd

        totals = {
            estimator: {name: float(variance.sum()) for name, variance in variances.items()}
            for estimator, variances in self.variance.items()
        }
        return pd.DataFrame(totals).assign(ratio=lambda table: table.score_function / table.reparameterized)

    def __repr__(self) -> str:
        return f"variance of the gradient\n{self.summary()}"


class _ScoreFunctionMessenger(Messenger):
    def _pyro_sample(self, message: Site) -> None:
        is_sampled = is_sample_statement(message) and is_latent(message)
        if is_sampled and not isinstance(get_base_distribution(message["fn"]), dist.Delta):
            # Wrap the distribution rather than modify it, since the guide may reuse it.
            message["fn"] = _NotReparameterized(message["fn"], 0)


class _NotReparameterized(dist.Independent):
    has_rsample = False


@synchronized
def gradient_variance(
    model: Program, guide: Any, *, data: Any = None, draws: int = 1000, seed: int | None = None
) -> GradientVariance:
    """Compare two estimators of the gradient of the negative ELBO, at the guide's current parameters.

    The score-function estimator is E_q[(log q - log p) grad log q]. The reparameterized one differentiates
    through z = g(noise), and uses the score function at sites that cannot be reparameterized.

    Args:
        model: A Pyro program.
        guide: A Pyro program, an autoguide or an autoguide class.
        data: The model's arguments, as for `fit`.
        draws: The number of single-draw gradients per estimator; at least 2.
        seed: Makes the result reproducible, and leaves the global generators unchanged.

    Returns:
        The mean and variance of each estimator.
    """
    check_integer("draws", draws, minimum=2)
    with use_seed(seed):
        dtype, arguments = resolve_dtypes(model, data, guide)
        objective = build_objective(bind_model(model, arguments, dtype=dtype), guide)
        pair, arguments = objective.pair, objective.pair.bound_model.arguments
        guides = {
            "score_function": apply_handler(_ScoreFunctionMessenger(), pair.guide),
            "reparameterized": pair.guide,
        }
        result = GradientVariance({}, {})
        with objective.parameters.activate_eval(), torch.enable_grad():
            sites = arguments.call(poutine.trace(pair.guide, param_only=True).get_trace).nodes
            names = [name for name, site in sites.items() if site["type"] == "param"]
            leaves = [sites[name]["value"].unconstrained() for name in names]
            for estimator, program in guides.items():
                compute_loss = partial(objective.elbo.differentiable_loss, pair.bound_model.model, program)
                moments = [torch.zeros(2, *leaf.shape, dtype=torch.float64) for leaf in leaves]
                for _ in range(draws):
                    loss = arguments.call(compute_loss)
                    gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
                    for moment, gradient in zip(moments, gradients, strict=True):
                        moment += torch.stack([gradient.double(), gradient.double().square()]) / draws
                result.mean[estimator], result.variance[estimator] = {}, {}
                for name, (mean, mean_square) in zip(names, moments, strict=True):
                    result.mean[estimator][name] = mean
                    result.variance[estimator][name] = (mean_square - mean.square()) * draws / (draws - 1)
    return result
