"""Importance sampling of the posterior, with the guide as the proposal."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ppgen.data.arguments import Arguments
from ppgen.diagnostics.importance import ImportanceWeights, compute_importance_weights
from ppgen.inference.assessment.config import CONFIG
from ppgen.inference.automatic.guide import VECTOR_SITE, AutomaticGuide
from ppgen.inference.pair import ModelGuidePair
from ppgen.program.checks import InvalidInputError
from ppgen.program.draws import SubstituteMessenger, trace_program
from ppgen.program.enumeration import compute_log_terms, get_enumeration_depth, trace_enumerated
from ppgen.program.rows import find_row_parameters, find_row_plate
from ppgen.program.sites import Site, compute_log_prob, get_plate_dims, get_sites, is_deterministic, is_latent
from ppgen.program.vectorize import Tensors, VectorizedFunction
from ppgen.runtime import disable_validation

# Key prefixes in the flat dict that a `VectorizedFunction` returns.
_LATENT, _LOG_RATIO = "latent:", "log_ratio:"


@dataclass(frozen=True)
class WeightedSamples:
    """Draws of a proposal r, with their densities under the model p and the guide q. `+` concatenates.

    Attributes:
        latents: The values of each latent site, of shape (draws, *plates, *event).
        log_ratios: log p - log q at each site, of shape (draws,).
        log_weights: log p - log r, of shape (draws, blocks).
        guide_weights: q / r, of shape (draws,).
    """

    latents: Tensors
    log_ratios: Tensors
    log_weights: Tensor
    guide_weights: Tensor

    def __len__(self) -> int:
        return len(self.log_weights)

    def __add__(self, other: "WeightedSamples") -> "WeightedSamples":
        return WeightedSamples(
            {name: torch.cat([value, other.latents[name]]) for name, value in self.latents.items()},
            {name: torch.cat([ratio, other.log_ratios[name]]) for name, ratio in self.log_ratios.items()},
            torch.cat([self.log_weights, other.log_weights]),
            torch.cat([self.guide_weights, other.guide_weights]),
        )

    @property
    def elbo_by_site(self) -> dict[str, float]:
        """E_q[log p - log q] at each site."""
        weights = self.guide_weights / self.guide_weights.sum()
        return {name: float(weights @ ratio.double()) for name, ratio in self.log_ratios.items()}


class ImportanceSampler:
    """Draws and weights the latents of a fit. The fit's parameters must be active during its use.

    If one plate, `row_plate`, contains every site, its rows have independent posteriors. Each row is then a
    block with its own weights, because joint weights over many rows degenerate. Otherwise there is one block.

    Args:
        pair: The fitted model and guide.
    """

    def __init__(self, pair: ModelGuidePair) -> None:
        self.pair, self.bound_model, trace = pair, pair.bound_model, pair.bound_model.trace
        self.automatic_guide = pair.original if isinstance(pair.original, AutomaticGuide) else None
        self.latent_sites = get_sites(trace, lambda site: is_latent(site) and site["name"] in pair.trace)
        self.discrete_sites = [name for name, s in self.latent_sites.items() if s["fn"].support.is_discrete]
        self.row_plate = None if self.automatic_guide else _find_common_plate(pair)
        subsample = _subsample_rows(pair, self.row_plate) if self.row_plate else None
        self.arguments = subsample or self.bound_model.arguments
        self.enumeration_depth = get_enumeration_depth(trace)
        self.vectorized = VectorizedFunction(self._evaluate_draw, [self.bound_model.original, pair.original])

    def limit_draw_count(self, min_count: int, max_count: int) -> int:
        """Measure the cost of one draw, and apply the time and memory budgets.

        Args:
            min_count: The number of draws to take regardless of the budgets.
            max_count: The number of draws to take if the budgets allow it.

        Returns:
            The number of draws to take.
        """
        stored = sum(value.numel() for value in self.vectorized.measure(self._sample_proposal(1)).values())
        time_limit = CONFIG.max_computed_elements / self.vectorized.element_count
        return int(max(min_count, min(max_count, time_limit, CONFIG.max_stored_elements / stored)))

    def sample(self, count: int) -> WeightedSamples:
        """Draw from the proposal, and evaluate the model and the guide at each draw.

        Args:
            count: The number of draws.

        Returns:
            The draws and their unnormalized weights.
        """
        proposal = self._sample_proposal(count)
        outputs = self.vectorized(proposal, count)
        latents, log_ratios = (
            {key.removeprefix(prefix): value for key, value in outputs.items() if key.startswith(prefix)}
            for prefix in (_LATENT, _LOG_RATIO)
        )
        guide_weights = proposal.get("guide weight", torch.ones(count)).double()
        log_weights = outputs["log weight"] + guide_weights.log()[:, None]
        return WeightedSamples(latents, log_ratios, log_weights, guide_weights)

    def compute_weights(self, samples: WeightedSamples) -> ImportanceWeights:
        """Smooth the weights, and estimate the errors of the guide's moments.

        Args:
            samples: Draws from `sample`.

        Returns:
            The normalized weights and their statistics.
        """
        values = {
            name: self._split_blocks(site, samples.latents[name], len(site["fn"].event_shape), draw_dims=1)
            for name, site in self.latent_sites.items()
        }
        return compute_importance_weights(
            samples.log_weights, values, samples.guide_weights, self.discrete_sites
        )

    def _sample_proposal(self, count: int) -> Tensors:
        """Draw from a defensive mixture around the automatic guide. A user's guide samples for itself."""
        if not self.automatic_guide:
            return {}
        scale, fraction = CONFIG.wide_scale, CONFIG.wide_fraction
        noise = torch.randn(count, self.automatic_guide.layout.size)
        leading, wide_indices = noise[:, : CONFIG.max_wide_dims], torch.arange(round(fraction * count))
        leading[wide_indices, wide_indices % leading.shape[1]] *= scale
        wide_to_guide_ratio = (0.5 * leading.square() * (1 - scale**-2)).exp().mean(-1) / scale
        positions, log_abs_det = self.automatic_guide.flow.from_noise(noise)
        return {
            VECTOR_SITE: positions,
            "log q": -0.5 * (noise.square() + math.log(2 * math.pi)).sum(-1) - log_abs_det,
            "guide weight": 1 / (1 - fraction + fraction * wide_to_guide_ratio),
        }

    def _evaluate_draw(self, proposal: Tensors) -> Tensors:
        with disable_validation():
            guide_trace = trace_program(self.pair.guide, self.arguments, proposal)
            values = {name: guide_trace.nodes[name]["value"] for name in self.latent_sites}
            model, depth = self.bound_model.model, self.enumeration_depth
            model_trace = trace_enumerated(model, self.arguments, SubstituteMessenger(values), depth)
            ratios = compute_log_terms(model_trace, depth)
            for name, site in get_sites(guide_trace, lambda site: not is_deterministic(site)).items():
                if name == VECTOR_SITE:
                    ratios["(entropy)"] = -proposal["log q"]
                else:
                    ratios[name] = ratios.get(name, 0) - compute_log_prob(site)
        sites = {**guide_trace.nodes, **model_trace.nodes}
        blocks = [
            self._split_blocks(sites.get(name), ratio).sum(-1).double() for name, ratio in ratios.items()
        ]
        return {
            **{_LATENT + name: value for name, value in values.items()},
            **{_LOG_RATIO + name: ratio.sum() for name, ratio in ratios.items()},
            "log weight": torch.stack(blocks).sum(0),
        }

    def _split_blocks(
        self, site: Site | None, value: Tensor, event_dim: int = 0, draw_dims: int = 0
    ) -> Tensor:
        """Reshape `value` to (*draws, blocks, size), keeping its first `draw_dims` dimensions."""
        if self.row_plate is None or site is None:
            return value.reshape(*value.shape[:draw_dims], 1, -1)
        value = value.movedim(get_plate_dims(site)[self.row_plate] - event_dim, draw_dims)
        return value.reshape(*value.shape[: draw_dims + 1], -1)


def _find_common_plate(pair: ModelGuidePair) -> str | None:
    """Return the leftmost plate that contains every random site, or None."""
    sites = [*get_sites(pair.bound_model.trace).values(), *get_sites(pair.trace).values()]
    plate_dims = [get_plate_dims(site) for site in sites if not is_deterministic(site)]
    common_plates = () if pair.bound_model.enumerated else set.intersection(*map(set, plate_dims))
    return min(common_plates, key=plate_dims[0].__getitem__, default=None)


def _subsample_rows(pair: ModelGuidePair, plate: str) -> Arguments | None:
    """Select `max_row_count` random rows, if the data has more and the guide is amortized."""
    bound_model, arguments, row_count = pair.bound_model, pair.bound_model.arguments, CONFIG.max_row_count
    if bound_model.plates.sizes.get(plate, 0) <= row_count:
        return None
    try:
        rows = bound_model.rows or find_row_plate(bound_model.model, arguments, [plate])
        if not rows.argument_names or rows.parameter_dims or find_row_parameters(pair.guide, arguments, rows):
            return None
        subset = rows.select_rows(arguments, torch.randperm(rows.row_count)[:row_count])
        sites = get_sites(trace_program(pair.guide, subset)).values()
    except (InvalidInputError, RuntimeError, ValueError, IndexError):
        return None
    sizes = {frame.size for site in sites for frame in site["cond_indep_stack"] if frame.name == plate}
    return subset if sizes <= {row_count} else None
