"""The Gaussian stage of a run that a format-1 checkpoint resumes.

Such a file stores neither the layout nor the Gaussian to which its flow is relative, and its batch order
depends on the random numbers that this stage consumes. So the stage is recomputed with the starts, the rank
and the layouts of version 0.1.0. Its constants belong to the format, and do not follow `config`.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from ppgen.inference.automatic.guide import AutomaticGuide
from ppgen.inference.automatic.natural_gradient import estimate_elbo, sample_whitened_noise
from ppgen.inference.automatic.search import GaussianSearch
from ppgen.inference.stage import StageResult
from ppgen.nn.triangular import Gaussian
from ppgen.program.bound_model import BoundModel
from ppgen.program.layout import LatentLayout
from ppgen.program.log_density import LogDensity
from ppgen.program.non_centring import is_non_centrable
from ppgen.program.sites import get_base_distribution, get_sites
from ppgen.training.history import History
from ppgen.training.interrupts import allow_interrupt
from ppgen.training.options import Options

_NON_CENTRED_PRIORS = (dist.Normal, dist.LogNormal, dist.StudentT, dist.Cauchy, dist.Laplace, dist.Logistic)


def recompute_gaussian(
    bound_model: BoundModel, options: Options, *, layout: LatentLayout, kind: str, is_warm_start: bool
) -> StageResult:
    """Fit the Gaussian from which the checkpoint's training started. The trainer verifies it by its loss.

    Args:
        bound_model: The model and its data, on the device of the data.
        options: The user's options.
        layout: The centred layout of the latents.
        kind: One of `GUIDE_KINDS`.
        is_warm_start: As for `fit_gaussian`.

    Returns:
        The result, without a search for other modes.
    """
    with bound_model.parameters.activate_eval(bound_model.original), allow_interrupt():
        rows, row_indices, ess_fraction = bound_model.rows, None, None
        if rows and (rows.total_row_count or rows.row_count > 20_000):
            row_indices = torch.randperm(rows.row_count)[:20_000]
        density = LogDensity(bound_model, layout, row_indices, allows_kernel=False)
        density(torch.zeros(1, density.dim))  # measures the element count
        element_count = max(density.vectorized.element_count, bound_model.element_count)
        rank, max_steps = _select_rank(kind, layout, element_count), None if is_warm_start else options.steps
        pair_count = max(rank + 8, 16, min(32, 960_000 // element_count))
        best = _run_search(density, rank, pair_count, max_steps)
        if not is_warm_start and len(best.losses) != max_steps:
            draw_count = max(128, min(1000, 30_000_000 // element_count))
            best_elbo, ess_fraction = best.evaluate_fit(draw_count)
            for candidate in [] if ess_fraction > 0.7 else _propose_layouts(best):
                parameters = best.get_parameters()
                search = _run_search(density.with_layout(candidate), rank, pair_count, max_steps)
                if (scores := search.evaluate_fit(draw_count))[0] > best_elbo:
                    best, (best_elbo, ess_fraction) = search, scores
                else:
                    best.set_parameters(parameters)
        gaussian, covariance = best.estimate.gaussian, {0: "diagonal", density.dim: "full_rank"}
        history = History(torch.tensor(best.losses or [-best.estimate.elbo], device="cpu"), best.outcome)
        guide = AutomaticGuide(
            bound_model.model, best.density.layout, gaussian, covariance.get(rank, "low_rank")
        )
    return StageResult(best.density, gaussian, guide, history, element_count, ess_fraction)


def _select_rank(kind: str, layout: LatentLayout, element_count: int) -> int:
    dim = layout.size
    if kind == "low_rank":
        return layout.get_prefix_size(min(24, dim - 1)) or min(24, math.isqrt(dim))
    if kind == "diagonal":
        return 0
    is_full_rank = kind == "full_rank" or dim <= 24 or (dim <= 1024 and dim * element_count <= 1e9)
    return dim if is_full_rank else layout.get_prefix_size(24)


def _run_search(density: LogDensity, rank: int, pair_count: int, max_steps: int | None) -> GaussianSearch:
    noise = sample_whitened_noise(pair_count, density.dim, rank)
    starts = (
        Gaussian.from_diagonal(loc, scale * (1 + loc.abs()), rank)
        for points in _generate_candidates(density)
        for loc in points[density(points).argsort(descending=True)[:3]]
        for scale in (1e-2, 1e-5)
    )
    start = next((each for each in starts if math.isfinite(estimate_elbo(density, each, noise).elbo)), None)
    search = GaussianSearch(density, rank, noise, start)
    for _ in search.iterate_steps(max_steps):
        pass
    return search


def _generate_candidates(density: LogDensity) -> Iterator[Tensor]:
    """Yield points near the origin, and then draws from the prior."""
    yield torch.cat([0.1 * torch.randn(1, density.dim), 4 * torch.rand(32, density.dim) - 2])
    yield density.collect_positions(lambda _: Messenger(), torch.zeros(256), density.layout)


def _propose_layouts(search: GaussianSearch) -> list[LatentLayout]:
    """Non-centre all the sites that their prior dominates, and then each of two or three alone."""
    density, gaussian, layout = search.density, search.estimate.gaussian, search.density.layout
    with torch.enable_grad():
        trace, _ = density.trace(gaussian.loc.clone().requires_grad_())
    names = tuple(
        name
        for name, site in get_sites(trace, is_non_centrable).items()
        if name in layout.blocks and density.enumeration_depth is None
        if type(prior := get_base_distribution(site["fn"])) in _NON_CENTRED_PRIORS
        if (layout.blocks[name].extract_value(gaussian.sd) / prior.scale).median() > 0.5
    )
    subsets = [names, *((name,) for name in names if 1 < len(names) <= 3)]
    return [replace(layout, non_centred=subset) for subset in subsets if subset]
