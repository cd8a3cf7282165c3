"""The second part of an assessment: a comparison of a fit's draws with HMC.

A short run starts from the draws. If they were right its chains would be stationary, so any drift refutes
them. Draws that pass are compared with converged chains, which start from every mode that a search finds.
"""

import math
from collections import deque
from dataclasses import dataclass, replace

import torch
from pyro.poutine import Trace
from torch import Tensor

from ppgen.diagnostics.shifts import MomentShifts, compare_with_chains
from ppgen.engine.policy import CompileMode
from ppgen.inference.assessment.config import CONFIG, EARLY_STOPPING, HMC_CONFIG
from ppgen.inference.assessment.pool import DrawPool
from ppgen.inference.automatic.config import GUIDE_CONFIG, MODE_CONFIG, select_draw_count
from ppgen.inference.automatic.guide import AutomaticGuide
from ppgen.inference.automatic.modes import ModeReport, find_modes
from ppgen.inference.automatic.natural_gradient import sample_whitened_noise
from ppgen.inference.automatic.search import GaussianSearch
from ppgen.inference.mcmc.adaptation import Tuning, adapt_step_size
from ppgen.inference.mcmc.draws import STOPPING, ChainDraws
from ppgen.inference.mcmc.hmc import HMC
from ppgen.inference.mcmc.metric import Metric
from ppgen.inference.mcmc.sampler import Sampler
from ppgen.inference.pair import ModelGuidePair
from ppgen.nn.triangular import Gaussian, Triangular
from ppgen.program.draws import get_site_values, trace_program
from ppgen.program.layout import LatentLayout
from ppgen.program.log_density import LogDensity
from ppgen.program.sites import Site, get_sites, is_deterministic
from ppgen.program.vectorize import Tensors, VectorizedFunction
from ppgen.runtime import disable_validation
from ppgen.training.history import Outcome


@dataclass(frozen=True)
class HmcComparison:
    """The result of `HmcCheck.run`.

    Attributes:
        shifts: The errors of the fit's draws.
        is_converged: Whether the chains are accurate enough to show that the errors are small.
        modes: The modes that the chains covered, or None if there was no search.
    """

    shifts: MomentShifts
    is_converged: bool = False
    modes: ModeReport | None = None


class HmcCheck:
    """Compares the draws of a fit with HMC. The fit's parameters must be active during its use.

    Args:
        pair: The fitted model and guide, with no discrete latent other than enumerated ones.
        pool: The importance-weighted draws that the fit returns in place of the guide's, if any.
    """

    def __init__(self, pair: ModelGuidePair, pool: DrawPool | None) -> None:
        self._pair, self._pool = pair, pool
        self._guide = pair.original if isinstance(pair.original, AutomaticGuide) else None
        layout = self._guide.layout if self._guide else LatentLayout.from_trace(self._trace_draw({}))
        self._density = density = LogDensity(pair.bound_model, layout)
        density(torch.zeros(1, density.dim))  # measures the cost
        self._cost = estimate_evaluation_cost(density.vectorized)
        self._chain_count = select_draw_count(self._cost // 4 + 1, HMC_CONFIG.chain_counts)

        limit = min(
            CONFIG.max_stored_elements / density.dim, HMC_CONFIG.max_computed_elements / 8 / self._cost
        )
        positions = self._sample_positions(int(max(CONFIG.min_draw_count, min(CONFIG.draw_count, limit))))
        self._positions = positions[positions.isfinite().all(1)]
        self._values = self._compute_values(self._positions)
        is_correlated = self._guide and self._guide.kind != "diagonal"
        self._gaussian = (
            get_gaussian(self._guide)
            if self._guide and is_correlated
            else _match_moments(self._positions, layout)
        )
        self._metric = Metric.from_gaussians([self._gaussian], torch.zeros(1))
        self._kernel = self._build_kernel(self._metric)

    def run(self, modes: ModeReport | None, is_refuted: bool) -> HmcComparison:
        """Run chains until they show an error, converge, or spend their budget.

        Args:
            modes: The result of the fit's search for modes, or None if there was none.
            is_refuted: Whether the fit is known to be wrong, so that the short run suffices.

        Returns:
            The comparison.
        """
        shifts = replace(compare_with_chains(self._values, self._run_short_chains()), tail=None)
        if is_refuted or shifts.max_size > CONFIG.max_shift:
            return HmcComparison(shifts, modes=modes)
        metric, kernel = self._metric, self._kernel
        is_cheap = self._cost <= HMC_CONFIG.max_cheap_element_count
        if modes is None and is_cheap and self._density.dim <= HMC_CONFIG.max_searched_dim:
            metric, modes = self._find_modes()
            if not modes.is_complete:
                return HmcComparison(shifts, modes=modes)
            kernel = kernel if metric.mode_count == 1 else self._build_kernel(metric)

        return replace(self._compare_with_long_chains(kernel, metric), modes=modes)

    def _compare_with_long_chains(self, kernel: HMC, metric: Metric) -> HmcComparison:
        """Sample to a low ESS, which shows a large error, and otherwise on to convergence."""
        minimum, maximum = HMC_CONFIG.gradient_counts
        budget = int(HMC_CONFIG.max_computed_elements / self._cost / self._chain_count)
        criteria = replace(STOPPING, max_gradient_count=max(minimum, min(maximum, budget)))
        early_criteria = replace(EARLY_STOPPING, max_gradient_count=criteria.max_gradient_count)
        first = Sampler(kernel, metric, self._chain_count, early_criteria)
        shifts = compare_with_chains(self._values, self._compute_values(_run_sampler(first).positions))
        if shifts.max_size > CONFIG.max_shift:
            return HmcComparison(shifts)
        second = Sampler(kernel, metric, self._chain_count, criteria)
        second.state = replace(first.state, outcome=None)
        chains = _run_sampler(second)
        is_converged = chains.outcome is Outcome.CONVERGED or (
            chains.divergence_rate <= criteria.max_divergence_rate
            and float(chains.convergence.bulk_ess.min()) >= HMC_CONFIG.min_ess
        )
        values = self._compute_values(chains.positions)
        return HmcComparison(compare_with_chains(self._values, values, CONFIG.noise_margin), is_converged)

    def _run_short_chains(self) -> Tensors:
        kernel, metric, chain_count = self._kernel, self._metric, self._chain_count
        state, tuning = kernel.init(self._positions[:chain_count], metric), Tuning.from_metric(metric)
        positions = deque[Tensor](maxlen=HMC_CONFIG.short_transition_count // 2)
        for index in range(HMC_CONFIG.short_transition_count):
            step_size, step_count = tuning.sample_trajectory(index, chain_count)
            state, info = kernel.step(
                state, metric, step_size, min(step_count, HMC_CONFIG.max_short_step_count)
            )
            tuning = adapt_step_size(tuning, info, iteration=0)
            positions.append(state.position)
        return self._compute_values(torch.stack(list(positions), dim=1))

    def _find_modes(self) -> tuple[Metric, ModeReport]:
        density, rank = self._density, self._gaussian.rank
        pair_count = max(GUIDE_CONFIG.gaussian_pair_counts[0], rank + GUIDE_CONFIG.extra_pair_count)
        noise = sample_whitened_noise(pair_count, density.dim, rank)

        def fit_mode(start: Gaussian) -> GaussianSearch:
            search = GaussianSearch(density, rank, noise, start, fits_parameters=False)
            deque(search.iterate_steps(None), maxlen=0)
            return search

        start_count = select_draw_count(self._cost, MODE_CONFIG.start_counts)
        # The guide's own Gaussian may span several modes, and would then hide them.
        scale = torch.full_like(self._gaussian.loc, MODE_CONFIG.initial_scale)
        start = Gaussian.from_diagonal(self._gaussian.to_noise(self._positions[0])[0], scale, rank)
        searches, is_complete = find_modes(fit_mode(self._gaussian.compose(start)), fit_mode, start_count)
        elbos = torch.tensor([search.estimate.elbo for search in searches], dtype=torch.float64)
        metric = Metric.from_gaussians([search.estimate.gaussian for search in searches], elbos - elbos.max())
        return metric, ModeReport(tuple(elbos.softmax(0).tolist()), is_complete)

    def _build_kernel(self, metric: Metric) -> HMC:
        density = self._density
        compile: CompileMode = False if density.vectorized.is_looped else "replay"
        return HMC(density.value_and_grad, metric, self._chain_count, density.programs, compile)

    def _trace_draw(self, latents: Tensors) -> Trace:
        """Run the model at `latents`, or at a new draw of the guide if that is empty."""
        bound_model = self._pair.bound_model
        with disable_validation():
            if not latents:
                sites = get_sites(trace_program(self._pair.guide, bound_model.arguments))
                latents = {name: site["value"] for name, site in sites.items()}
            return trace_program(bound_model.model, bound_model.arguments, latents)

    def _sample_positions(self, count: int) -> Tensor:
        """Draw as `Fit.sample` does, in the coordinates of the density."""
        if self._guide and not self._pool:
            return self._guide.flow().sample(torch.Size([count]))

        def flatten_draw(latents: Tensors) -> Tensors:
            layout, sites = self._density.layout, self._trace_draw(latents).nodes
            parts = [layout.make_transform(sites[name]).inv(sites[name]["value"]) for name in layout.blocks]
            return {"position": torch.cat([part.reshape(-1) for part in parts])}

        vectorized = VectorizedFunction(flatten_draw, [*self._density.programs, self._pair.original])
        return vectorized(self._pool.select_draws(count) if self._pool else {}, count)["position"]

    def _compute_values(self, positions: Tensor) -> Tensors:
        """Map positions of shape (..., dim) to the values of the latent and small deterministic sites."""
        density = self._density

        def is_compared(site: Site) -> bool:
            value = torch.as_tensor(site["value"])
            is_small = value.is_floating_point() and value.numel() <= HMC_CONFIG.max_deterministic_size
            is_derived = is_deterministic(site) and is_small and density.enumeration_depth is None
            return value.numel() > 0 and (site["name"] in density.layout.blocks or is_derived)

        def constrain_position(inputs: Tensors) -> Tensors:
            return get_site_values(density.trace(inputs["position"])[0], is_compared)

        flat = positions.flatten(0, -2)
        values = VectorizedFunction(constrain_position, density.programs)({"position": flat}, len(flat))
        # A deterministic site may be undefined for some rows.
        return {
            name: value.unflatten(0, positions.shape[:-1]).nan_to_num(0, 0, 0)
            for name, value in values.items()
        }


def estimate_evaluation_cost(function: VectorizedFunction) -> int:
    """Estimate the cost of one draw.

    Args:
        function: A function whose `element_count` has been measured.

    Returns:
        The cost in tensor elements, with a lower bound if `function` loops over its draws.
    """
    return max(function.element_count, 2 * HMC_CONFIG.max_cheap_element_count * function.is_looped)


def get_gaussian(guide: AutomaticGuide) -> Gaussian:
    """Extract the Gaussian of an automatic guide.

    Args:
        guide: A guide of any kind.

    Returns:
        Its Gaussian, without any flow layers that precede it.
    """
    return next(module for module in guide.flow.modules() if isinstance(module, Triangular)).get_gaussian()


def _run_sampler(sampler: Sampler) -> ChainDraws:
    """Propagate Ctrl-C, because the verdict of a partial run would be cached."""
    chains = sampler.run()
    if chains.outcome is Outcome.INTERRUPTED:
        raise KeyboardInterrupt
    return chains


def _match_moments(positions: Tensor, layout: LatentLayout) -> Gaussian:
    """Fit a Gaussian to draws: with a full covariance if there are enough of them."""
    is_full_rank = HMC_CONFIG.min_draws_per_dim * layout.size <= len(positions)
    rank = layout.size if is_full_rank else layout.get_prefix_size(GUIDE_CONFIG.max_low_rank)
    sd, mean = torch.std_mean(positions.double(), 0)
    sd = sd.clamp(min=math.sqrt(torch.finfo(positions.dtype).tiny))
    scores, jitter = (positions - mean) / sd, 1e-9
    correlation = scores.T @ scores[:, :rank] / len(scores) + jitter * torch.eye(layout.size, rank).to(sd)
    root = torch.linalg.cholesky(correlation[:rank])
    cross = torch.linalg.solve_triangular(root.T, correlation[rank:], upper=True, left=False)
    scale = (1 - cross.square().sum(1)).clamp(min=jitter).sqrt() * sd[rank:]
    return Gaussian(*(part.to(positions) for part in (mean, torch.cat([root, cross]) * sd[:, None], scale)))
