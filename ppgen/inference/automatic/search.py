"""The search for the best Gaussian in one layout, and for the model's own parameters."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from ppgen.diagnostics.pareto import smooth_weights
from ppgen.inference.automatic.config import SEARCH_CONFIG
from ppgen.inference.automatic.lbfgs import minimize_lbfgs
from ppgen.inference.automatic.natural_gradient import (
    ElboEstimate,
    estimate_elbo,
    maximize_elbo,
)
from ppgen.inference.automatic.starts import sample_model_positions
from ppgen.nn.triangular import Gaussian
from ppgen.program.checks import InvalidInputError, find_non_finite_site
from ppgen.program.log_density import LogDensity
from ppgen.runtime import disable_validation
from ppgen.training.history import Outcome


class GaussianSearch:
    """Natural-gradient ascent on the ELBO. Use it with the model's parameters active.

    Args:
        density: The target.
        rank: The number of coordinates that correlate with all others.
        noise: From `sample_whitened_noise`. Searches that share it have comparable ELBOs.
        start: The initial Gaussian. If it is None or its ELBO is not finite, the start is random.
        fits_parameters: Whether to fit the model's own parameters too.

    Attributes:
        estimate: The best Gaussian so far.
        losses: The negative ELBO after each step.
        outcome: `Outcome.INTERRUPTED` until the search ends.
    """

    def __init__(
        self,
        density: LogDensity,
        rank: int,
        noise: Tensor,
        start: Gaussian | None = None,
        fits_parameters: bool = True,
    ) -> None:
        self.density, self.losses, self.outcome = density, list[float](), Outcome.INTERRUPTED
        parameters = density.model.parameters.unconstrained.values()
        self.parameters = [tensor for tensor in parameters if tensor.requires_grad and fits_parameters]
        estimate = start and estimate_elbo(density, start, noise)
        self.estimate = (
            estimate
            if estimate and math.isfinite(estimate.elbo)
            else _find_initial_estimate(density, rank, noise)
        )

    def iterate_steps(self, max_steps: int | None) -> Iterator[bool]:
        """Fit the Gaussian and then the model's parameters.

        Args:
            max_steps: A limit on `len(losses)`, in addition to the default one.

        Yields:
            After each step and at the end, whether `get_state` is resumable. During L-BFGS it is not.
        """
        if self.outcome is not Outcome.INTERRUPTED:
            return
        limit = min(max_steps or SEARCH_CONFIG.max_steps, SEARCH_CONFIG.max_steps)
        for estimate in itertools.islice(
            maximize_elbo(self.density, self.estimate), limit - len(self.losses)
        ):
            self.estimate = estimate
            self.losses.append(-estimate.elbo)
            yield True
        if self.parameters:
            limit = min(max_steps or 2 * SEARCH_CONFIG.max_steps, 2 * SEARCH_CONFIG.max_steps)
            yield from self._fit_parameters(limit)
        self.outcome = Outcome.CONVERGED if len(self.losses) < limit else Outcome.STILL_IMPROVING
        yield True

    def get_parameters(self) -> Tensor:
        """Return a copy of the model's trainable parameters as one vector, which may be empty."""
        return parameters_to_vector(self.parameters or [torch.empty(0)]).detach()

    def set_parameters(self, vector: Tensor) -> None:
        """Overwrite the model's parameters, and zero their gradients.

        Args:
            vector: Their flattened values, as `get_parameters` returns them.
        """
        sizes = [parameter.numel() for parameter in self.parameters]
        for parameter, values in zip(self.parameters, vector.split(sizes), strict=True):
            parameter.data.copy_(values.view_as(parameter))
            parameter.grad = torch.zeros_like(parameter)

    def get_state(self) -> dict[str, Any]:
        """Return a storable copy of the progress, including the model's parameters."""
        gaussian = self.estimate.gaussian
        return {
            "gaussian": [gaussian.loc, gaussian.columns, gaussian.scale],
            "step_size": self.estimate.step_size,
            "losses": list(self.losses),
            "outcome": self.outcome,
            "parameters": self.get_parameters(),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        """Resume a search.

        Args:
            state: From `get_state` of a search with the same arguments and seed.
        """
        self.set_parameters(state["parameters"])
        noise = self.estimate.noise
        gaussian = Gaussian(*(tensor.to(noise.device) for tensor in state["gaussian"]))
        self.estimate = replace(estimate_elbo(self.density, gaussian, noise), step_size=state["step_size"])
        self.losses, self.outcome = list(state["losses"]), state["outcome"]

    def evaluate_fit(self, draw_count: int) -> tuple[float, float]:
        """Score the Gaussian on new draws.

        Args:
            draw_count: The number of draws.

        Returns:
            The ELBO up to a constant, and the Pareto-smoothed importance ESS as a fraction of the draws.
        """
        noise = torch.randn(draw_count, self.density.dim)
        draws, log_abs_det = self.estimate.gaussian.from_noise(noise)
        log_weights = self.density(draws) + log_abs_det + 0.5 * noise.square().sum(-1)
        ess = 1 / float(smooth_weights(log_weights[:, None])[0].square().sum())
        return float(log_weights.nan_to_num(neginf=math.nan).nanmean()), ess / draw_count

    def _fit_parameters(self, max_steps: int) -> Iterator[bool]:
        """Maximize the best Gaussian's ELBO, which approximates the marginal likelihood, by L-BFGS."""
        parameters, density, noise = self.parameters, self.density, self.estimate.noise
        trial, best_vector, first_step = self.estimate, self.get_parameters(), len(self.losses)

        def compute_loss(vector: Tensor) -> tuple[float, Tensor]:
            nonlocal trial
            self.set_parameters(vector)
            trial = estimate_elbo(density, self.estimate.gaussian, noise)
            if math.isfinite(trial.elbo):
                *_, trial = (
                    trial,
                    *itertools.islice(maximize_elbo(density, trial), SEARCH_CONFIG.max_inner_steps),
                )
                estimate_elbo(density, trial.gaussian, noise, parameters)
            gradient = parameters_to_vector(tensor.grad for tensor in parameters if tensor.grad is not None)
            return -trial.elbo, -gradient / len(noise)

        try:
            for vector, loss in itertools.islice(
                minimize_lbfgs(compute_loss, best_vector), max_steps - first_step
            ):
                best_vector, self.estimate = vector, trial
                self.losses.append(loss)
                yield False
                if (
                    len(self.losses) > first_step + 5
                    and self.losses[-6] - loss < SEARCH_CONFIG.elbo_tolerance / 10
                ):
                    break
        finally:
            self.set_parameters(best_vector)


def _find_initial_estimate(density: LogDensity, rank: int, noise: Tensor) -> ElboEstimate:
    """Centre a Gaussian on the best of some points near the origin, or else from the prior."""
    near_origin = 0.1 * torch.randn(1, density.dim)
    uniform = 4 * torch.rand(SEARCH_CONFIG.candidate_count, density.dim) - 2
    from_prior = torch.arange(8 * SEARCH_CONFIG.candidate_count) % 4 > 0
    # Prior draws come last, because a hierarchical prior is densest in its funnel.
    for use_prior in (False, True):
        points = (
            sample_model_positions(density, from_prior) if use_prior else torch.cat([near_origin, uniform])
        )
        for loc in points[density(points).argsort(descending=True)[:3]]:
            starts = (
                Gaussian.from_diagonal(loc, scale * (1 + loc.abs()), rank)
                for scale in SEARCH_CONFIG.initial_scales
            )
            estimate = max(
                (estimate_elbo(density, start, noise) for start in starts), key=lambda each: each.elbo
            )
            if math.isfinite(estimate.elbo):
                return estimate
    with disable_validation():
        cause = find_non_finite_site(density.trace(near_origin[0])[0]) or "a gradient is not finite"
    raise InvalidInputError(
        f"Found no values of the latents at which the model's density is finite: {cause}. Check that the "
        "priors allow the data, and rescale data that would overflow."
    )
