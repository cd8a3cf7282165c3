"""Draws from a fit's posterior and posterior predictive distributions."""

from collections.abc import Callable, Collection, Sequence
from functools import partial

import torch
from pyro.poutine import Trace

from ppgen.data.arguments import Arguments
from ppgen.inference.assessment.pool import DrawPool
from ppgen.inference.automatic.guide import VECTOR_SITE, AutomaticGuide
from ppgen.inference.pair import ModelGuidePair
from ppgen.program.draws import (
    SubstituteMessenger,
    check_draw_count,
    collect_draws,
    get_predictions,
    get_site_values,
    get_unpadded_value,
    trace_program,
)
from ppgen.program.enumeration import get_enumeration_depth, sample_enumerated, trace_enumerated
from ppgen.program.new_data import NewData
from ppgen.program.sites import get_sites, is_deterministic, is_latent
from ppgen.program.vectorize import Tensors


class Posterior:
    """A sampler of the approximate posterior. Use it with the fit's parameters active.

    Args:
        pair: The fitted model and guide.
        pool: Stored draws to select from, or None to draw from the guide.
        dtype: The floating-point dtype of the results.

    Attributes:
        enumerated_names: The latent sites that the guide lacks, because training sums them out.
    """

    def __init__(self, pair: ModelGuidePair, pool: DrawPool | None, dtype: torch.dtype) -> None:
        self.pair, self.bound_model, self.pool, self.dtype = pair, pair.bound_model, pool, dtype
        self._model, self._arguments = self.bound_model.model, self.bound_model.arguments
        self._latent_sites = get_sites(self.bound_model.trace, is_latent)
        self._has_deterministic_sites = bool(get_sites(self.bound_model.trace, is_deterministic))
        self.enumerated_names = [name for name in self._latent_sites if name not in pair.trace]
        self._enumeration_depth = get_enumeration_depth(self.bound_model.trace) or 0

    def map_draws(
        self,
        function: Callable[[Tensors], Tensors],
        draw_count: int,
        names: Collection[str] | None = None,
        datasets: Sequence[Arguments] = (),
    ) -> Tensors:
        """Apply a function to each of several posterior draws, vectorized where possible.

        Args:
            function: Maps one draw of the guide's latents to tensors by name.
            draw_count: The number of draws.
            names: The results to keep, or None for all.
            datasets: The data other than the fitted rows that `function` reads, to move to its device.

        Returns:
            Each result, with a leading dimension of size `draw_count`.
        """
        inputs, guide = {}, self.pair.original
        if self.pool:
            inputs = self.pool.select_draws(draw_count)
        elif isinstance(guide, AutomaticGuide):
            # As one batch, since each call of the flow composes its matrices again.
            check_draw_count(draw_count, [guide.flow.origin])
            inputs = {VECTOR_SITE: guide.flow().sample(torch.Size([draw_count]))}
        has_latents = self.pool is not None and VECTOR_SITE not in inputs
        return collect_draws(
            lambda values: function(values if has_latents else self.sample_guide(values)),
            inputs,
            draw_count,
            [self.bound_model.original, guide],
            partial(self.bound_model.use_device, datasets=datasets),
            names,
            self.dtype,
        )

    def predict_fitted_rows(self, draw_count: int, names: Collection[str] | None) -> Tensors:
        """Draw from the posterior predictive distribution of the fitted rows.

        Args:
            draw_count: The number of draws.
            names: The sites to return, or None for the observed sites.

        Returns:
            For each site, a tensor of shape (draw_count, *plates, *event).
        """
        return self.map_draws(
            lambda latents: _get_outputs(self.trace_replicate(latents), names), draw_count, names
        )

    def predict(self, new_data: NewData, draw_count: int, names: Collection[str] | None) -> Tensors:
        """Draw from the posterior predictive distribution of new rows.

        Args:
            new_data: The model bound to the new rows.
            draw_count: The number of draws.
            names: The sites to return, or None for the observed sites.

        Returns:
            For each site, a tensor of shape (draw_count, *plates, *event).
        """

        def complete(latents: Tensors) -> Tensors:
            # The enumerated sites of new rows come from their prior, so only global ones need a posterior.
            return latents if new_data.local >= set(self.enumerated_names) else self.add_enumerated(latents)

        new_data.check(complete(self.sample_guide()), names)
        return self.map_draws(
            lambda latents: _get_outputs(new_data.trace(complete(latents)), names),
            draw_count,
            names,
            [new_data.arguments],
        )

    def sample_guide(self, values: Tensors | None = None) -> Tensors:
        """Draw once from the guide.

        Args:
            values: Sites to hold fixed, by name.

        Returns:
            The value of each latent site, by name.
        """
        sites = get_sites(trace_program(self.pair.guide, self._arguments, values))
        return {name: site["value"] for name, site in sites.items() if name in self._latent_sites}

    def trace_replicate(self, latents: Tensors) -> Trace:
        """Run the model on the fitted rows, and resample its observations.

        Args:
            latents: One draw of the guide's latents.

        Returns:
            The model's trace.
        """
        return trace_program(
            self._model, self._arguments, self.add_enumerated(latents), resample_observed=True
        )

    def trace_enumerated(self, latents: Tensors) -> tuple[Trace, int]:
        """Run the model on the fitted rows, and enumerate the discrete sites that have no value.

        Args:
            latents: One draw of the sites to substitute.

        Returns:
            The model's trace, and the number of plate dimensions to the right of the enumerated ones.
        """
        depth = self._enumeration_depth
        return trace_enumerated(self._model, self._arguments, SubstituteMessenger(latents), depth), depth

    def add_enumerated(self, latents: Tensors) -> Tensors:
        """Draw the enumerated sites from their exact conditional posterior, p(k | z, x).

        Args:
            latents: One draw z of the guide's latents.

        Returns:
            One value for every latent site.
        """
        if latents.keys() >= set(self.enumerated_names):
            return latents
        return latents | sample_enumerated(*self.trace_enumerated(latents))

    def complete_draw(self, latents: Tensors) -> Tensors:
        """Complete a draw of the guide with the enumerated and the deterministic sites.

        Args:
            latents: One draw of the guide's latents.

        Returns:
            For each latent and deterministic site, a tensor of shape (*plates, *event).
        """
        latents = self.add_enumerated(latents)
        if not self._has_deterministic_sites:  # the model need not run
            sites = [(name, site) for name, site in self._latent_sites.items() if name in latents]
            return {name: get_unpadded_value({**site, "value": latents[name]}) for name, site in sites}
        trace = trace_program(self._model, self._arguments, latents)
        return get_site_values(trace, lambda site: is_latent(site) or is_deterministic(site))


def _get_outputs(trace: Trace, names: Collection[str] | None) -> Tensors:
    """Return the observed sites, or every site if `names` selects some or the model has no observations."""
    return get_site_values(trace) if names else get_predictions(trace) or get_site_values(trace)
