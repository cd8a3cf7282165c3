"""Choosing how far to non-centre each site, and moving a fit from one layout to another."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ppgen.inference.automatic.config import LAYOUT_CONFIG
from ppgen.nn.triangular import Gaussian
from ppgen.program.layout import LatentLayout, UnflattenMessenger
from ppgen.program.log_density import LogDensity
from ppgen.program.non_centring import is_multivariate, is_non_centrable
from ppgen.program.sites import get_base_distribution, get_sites


def propose_layouts(density: LogDensity, gaussian: Gaussian) -> list[LatentLayout]:
    """Propose non-centred layouts, the most promising first.

    The ratio of an element's posterior to its prior variance gives the precision of its likelihood.

    Args:
        density: The target. If its layout is non-centred already, nothing is proposed.
        gaussian: Its approximation.

    Returns:
        A layout with every site that its prior influences, then one with those that their prior dominates.
    """
    layout, config = density.layout, LAYOUT_CONFIG
    with torch.enable_grad():
        trace, _ = density.trace(gaussian.loc.clone().requires_grad_())
    sites = {
        name: site
        for name, site in get_sites(trace, is_non_centrable).items()
        # A prior that depends on an enumerated site has extra dimensions.
        if name in layout.blocks and site["fn"].batch_shape == layout.blocks[name].batch_shape
    }
    if not sites or layout.non_centred:
        return []
    variances = (
        _sample_in_layout(density, gaussian, replace(layout, non_centred=tuple(sites))).var(0).nan_to_num(1)
    )
    dominated, influenced, precisions = [], [], {}
    for name, site in sites.items():
        ratio = layout.blocks[name].extract_value(variances)
        if not is_multivariate(site):
            # The variance of the parents inflates a small ratio. The centred estimate has the opposite bias.
            prior_variance = get_base_distribution(site["fn"]).scale.detach().square()
            centred_ratio = layout.blocks[name].extract_value(gaussian.sd).square() / prior_variance
            ratio = ratio.minimum(config.max_centred_bias * centred_ratio)
            if ratio.min() < config.max_partial_ratio:
                precisions[name] = (1 / ratio - 1 / config.max_partial_ratio).clamp(min=0) / prior_variance
        if ratio.median() > config.min_dominated_ratio:
            dominated.append(name)
        if name in dominated or (name in precisions and ratio.max() > config.min_influenced_ratio):
            influenced.append(name)
    return [
        replace(
            layout,
            non_centred=names,
            data_precisions={name: precisions[name] for name in names if name in precisions},
        )
        for names in dict.fromkeys([tuple(influenced), tuple(dominated)])
        if names
    ]


def convert_gaussian(density: LogDensity, gaussian: Gaussian, layout: LatentLayout) -> Gaussian:
    """Map a Gaussian to other coordinates, to start a fit of the same mode.

    Args:
        density: The density that `gaussian` approximates.
        gaussian: In the layout of `density`.
        layout: The new coordinates.

    Returns:
        A narrow Gaussian of the same rank, at the median of the mapped draws.
    """
    positions = _sample_in_layout(density, gaussian, layout)
    loc = positions.nanmedian(0).values
    spread = (positions - loc).abs().nanmedian(0).values
    return Gaussian.from_diagonal(loc, LAYOUT_CONFIG.initial_scale * spread, gaussian.rank)


def _sample_in_layout(density: LogDensity, gaussian: Gaussian, layout: LatentLayout) -> Tensor:
    noise = torch.randn(LAYOUT_CONFIG.pair_count, density.dim)
    positions, _ = gaussian.from_noise(torch.cat([noise, -noise]))
    return density.collect_positions(partial(UnflattenMessenger, density.layout), positions, layout)
