"""A fitted model and guide, with its draws, predictions and exports."""

import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Literal

import torch
from pyro import poutine
from torch import Tensor

from ppgen import storage
from ppgen.data.arguments import Program
from ppgen.data.validation import check_argument, check_choice
from ppgen.diagnostics import export, plots
from ppgen.diagnostics.report import Diagnosis, UntrustedFitWarning
from ppgen.diagnostics.summary import summarize_draws
from ppgen.inference.assessment.chains import ChainAssessment
from ppgen.inference.assessment.pool import DrawPool
from ppgen.inference.assessment.verdict import Assessment
from ppgen.inference.automatic.guide import VECTOR_SITE, AutomaticGuide
from ppgen.inference.automatic.modes import ModeReport
from ppgen.inference.binding import BindingConfig
from ppgen.inference.mcmc.draws import ChainDraws
from ppgen.inference.pair import ModelGuidePair
from ppgen.locking import synchronize_methods
from ppgen.program.draws import trace_program
from ppgen.program.new_data import NewData
from ppgen.program.parameters import BoundProgram
from ppgen.program.sites import describe_improper_prior, find_improper_sites, get_sites, is_observed
from ppgen.program.statistics import RowStatistics
from ppgen.program.variables import VariableSnapshot
from ppgen.program.vectorize import Tensors
from ppgen.results.arviz import GROUPS, check_export_size, sample_groups
from ppgen.results.chains import describe_chains, make_empirical_guide, select_export_chain_count, thin_chains
from ppgen.results.dimensions import DimensionNames
from ppgen.results.predictive import Posterior
from ppgen.results.serialization import restore_pair, serialize_pair
from ppgen.runtime import draw_seed, get_user_stacklevel, use_seed
from ppgen.training.history import History

Names = str | Collection[str] | None

# A larger site is usually a per-row latent, which is costly to draw and uninformative in a plot.
_MAX_PLOTTED_SITE_SIZE = 10_000
_DEFAULT_DRAW_COUNT = 4000


@synchronize_methods
class Fit:
    """The result of `ppgen.fit`.

    Args:
        pair: The fitted model and guide.
        config: How the model was bound to its data.
        history: The training history.
        is_seeded: Whether draws come from a stream of this fit's own, rather than the global generators.
        chains: The draws of HMC, if it ran.
        modes: The result of the automatic guide's search for modes.

    Attributes:
        model: The model, bound to this fit's parameters. Stock Pyro tools accept it.
        guide: The guide, likewise. After HMC it draws from the chains.
        history: The outcome of training, its back end, the validation losses and notes.
    """

    def __init__(
        self,
        pair: ModelGuidePair,
        config: BindingConfig,
        history: History,
        is_seeded: bool,
        chains: ChainDraws | None = None,
        modes: ModeReport | None = None,
    ) -> None:
        bound_model = pair.bound_model
        self._pair, self._bound_model, self._config, self.history = pair, bound_model, config, history
        self.model = BoundProgram(
            bound_model.model, bound_model.original, bound_model.parameters, bound_model.arguments
        )
        guide = make_empirical_guide(pair.guide, chains) if chains else pair.guide
        self.guide = BoundProgram(guide, pair.original, bound_model.parameters, bound_model.arguments)
        self._chains, self._modes = chains, modes
        programs = bound_model.original, pair.original, bound_model.arguments.values
        bound_model.parameters.variables = VariableSnapshot(programs)
        self._seed = draw_seed()
        self._call_count = 0 if is_seeded else None

    @property
    def method(self) -> Literal["svi", "hmc"]:
        """What produced the draws: "svi" for a guide, or "hmc" for Markov chains."""
        return "hmc" if self._chains else "svi"

    @property
    def losses(self) -> Tensor:
        """The training loss at each step, shape (steps,)."""
        return self.history.losses

    @property
    def compiled(self) -> bool:
        """Whether the step ran as Inductor's code or as a CUDA graph. If not, see `history.reason`."""
        return self.history.compiled

    @property
    def finished(self) -> bool:
        """False if training was interrupted or diverged."""
        return self.history.finished

    @property
    def params(self) -> dict[str, Tensor]:
        """A copy of each parameter's constrained value, under Pyro's name for it."""
        return self._bound_model.parameters.get_constrained()

    def __repr__(self) -> str:
        guide, diagnosis = self._pair.original, self.diagnose()
        name = getattr(guide, "__name__", type(guide).__name__)
        lines = [f"guide: {f'automatic, {guide.kind}' if isinstance(guide, AutomaticGuide) else name}"]
        self.history.record_placement(self._bound_model.placement)
        lines += str(self.history).splitlines()
        if self._chains:  # the first two lines describe only the start of the chains
            lines[:2] = describe_chains(self._chains)
        if diagnosis.resampled:
            lines.append("draws: importance-resampled; sample(resample=False) gives the guide's own")
        return "\n".join([*lines, f"verdict: {diagnosis.headline}"])

    def diagnose(self) -> Diagnosis:
        """Return whether the fit can be trusted (`.ok`), with the supporting statistics and advice."""
        return self._assessment.diagnosis

    def sample(
        self, draws: int = 1000, *, sites: Names = None, resample: bool = True, seed: int | None = None
    ) -> Tensors:
        """Draw the latent and deterministic sites from the posterior.

        Args:
            draws: The number of draws. Beyond the number that HMC stored, its draws repeat.
            sites: The names of the sites to return. By default, all.
            resample: Whether to apply importance resampling where `diagnose().resampled` is True.
            seed: Makes the draws reproducible.

        Returns:
            A tensor of shape (draws, *plates, *event) for each site.
        """
        pool = self._assessment.pool if resample or self._chains else None
        values = self._sample(draws, sites, self._select_seed(seed), pool)
        self._warn_if_untrusted()
        return values

    def predict(
        self, data: Any = None, draws: int = 1000, *, sites: Names = None, seed: int | None = None
    ) -> Tensors:
        """Draw from the posterior predictive distribution.

        New rows get new latents from their prior; latents of groups keep their posterior. A statistic
        that the model takes over its rows, such as `x.mean(0)`, keeps its training value.

        Args:
            data: New data, or None for the fitted rows. It may omit the observed arguments, and any that
                do not have one entry per row.
            draws: The number of draws.
            sites: The names of the sites to return. By default, the observed ones.
            seed: Makes the draws reproducible.

        Returns:
            A tensor of shape (draws, *plates, *event) for each site.
        """
        self._warn_if_untrusted()
        with self._use_posterior(self._select_seed(seed), self._assessment.pool) as posterior:
            if data is None:
                return posterior.predict_fitted_rows(draws, _normalize_names(sites))
            bound_model = self._bound_model
            new_data = NewData(
                bound_model.model,
                bound_model.arguments,
                self._row_statistics,
                data,
                bound_model.parameters.dtype,
            )
            return posterior.predict(new_data, draws, _normalize_names(sites))

    def summary(self, draws: int | None = None, *, sites: Names = None, mass: float = 0.9) -> Any:
        """Summarize the posterior.

        Args:
            draws: The number of draws. By default all those of HMC, or 4,000 of a guide.
            sites: The names of the sites to include. By default, all.
            mass: The probability of the central interval.

        Returns:
            A DataFrame with the mean, sd, median and interval of each element of each site. After HMC
            it also has R-hat and the bulk and tail ESS, which do not apply to a guide.
        """
        check_argument("mass", mass, 0 < mass < 1, "between 0 and 1")
        pool, draws, _ = self._select_ordered_draws(draws)
        values = self._sample(draws, sites, self._seed, pool)
        chain_count = len(self._chains.positions) if self._chains else None
        table = summarize_draws(values, self._get_labels(values), mass, chain_count)
        table.attrs.update(self._report_verdict())
        if not self.diagnose().ok:
            table.columns.name = "NOT OK"  # appears in every rendering of the table
        return table

    def to_arviz(
        self, draws: int | None = None, *, groups: Names = None, coords: Mapping[str, Any] | None = None
    ) -> Any:
        """Export the fit to ArviZ, with dimensions named by plates.

        Args:
            draws: The number of draws. By default all those of HMC, or 4,000 of a guide. For fewer, each
                chain is thinned to an equal length.
            groups: Any of "posterior", "posterior_predictive", "log_likelihood", "prior" and
                "prior_predictive". By default, all. The observed and constant data are always included.
            coords: Labels for each dimension.

        Returns:
            ArviZ's container. After HMC it has the chains and their `sample_stats`. A guide's independent
            draws are split into chains, whose R-hat says nothing about its accuracy.
        """
        group_names, attrs = list(_normalize_names(groups) or GROUPS), {}
        for group in group_names:
            check_choice("groups", group, list(GROUPS))
        if improper_sites := find_improper_sites(self._bound_model.trace):
            group_names = [group for group in group_names if not group.startswith("prior")]
            attrs["no_prior_groups"] = describe_improper_prior(improper_sites)
        pool, draws, stats = self._select_ordered_draws(draws)
        check_export_size(self._trace, draws, group_names)
        with self._use_posterior(self._seed, pool) as posterior:
            variables = sample_groups(posterior, self._trace, self._dimension_names, draws, group_names)
        variables["sample_stats"] = {name: (values.flatten(), ()) for name, values in stats.items()}
        return export.to_arviz(
            variables,
            self._dimension_names.coords | dict(coords or {}),
            attrs | self._report_verdict(),
            select_export_chain_count(*stats["lp"].shape) if stats else None,
        )

    def plot(self) -> Any:
        """Return a matplotlib Figure of the loss or the chains, and of the first few sites' posteriors."""
        unobserved = get_sites(self._trace, lambda site: not is_observed(site))
        names = [
            name for name, site in unobserved.items() if 0 < site["value"].numel() <= _MAX_PLOTTED_SITE_SIZE
        ]
        names = names[: plots.MAX_PLOTTED_SITES]
        draws = self._sample(1000, names, self._seed, self._assessment.pool) if names else {}
        title = f"verdict: {self.diagnose().headline}"
        labels, traces = self._get_labels(draws), self._chains.sample_stats["lp"] if self._chains else None
        return plots.plot_fit(self.losses, self.history.validation, draws, labels, title, traces)

    def save(self, path: storage.FilePath) -> None:
        """Write the parameters, history and chains for `ppgen.load`. The file holds no code and no data.

        Args:
            path: The file to create or replace.
        """
        state = {"history": self.history, "seed": self._seed, "calls": self._call_count}
        state |= {"chains": self._chains, "modes": self._modes}
        storage.write(path, "Fit", serialize_pair(self._pair, self._config) | state)

    @classmethod
    def _restore(cls, contents: dict[str, Any], model: Program, guide: Any, data: Any) -> "Fit":
        with use_seed(contents["seed"]):
            fit = cls(
                restore_pair(contents, model, guide, data),
                contents["setup"],
                contents["history"],
                is_seeded=False,
                chains=contents.get("chains"),
                modes=contents.get("modes"),
            )
        fit._seed, fit._call_count = contents["seed"], contents["calls"]
        return fit

    @cached_property
    def _assessment(self) -> Assessment | ChainAssessment:
        if self._chains:
            return ChainAssessment(self._pair, self._chains, self._modes, self._seed + 1)
        return Assessment(self._pair, self.history, self._modes, self._seed + 1)

    def _is_verified_by_weights(self) -> bool:
        return isinstance(self._assessment, Assessment) and self._assessment.is_verified_by_weights

    @cached_property
    def _trace(self) -> poutine.Trace:
        """One run of the model on all the data."""
        with self._use_posterior(self._seed, None) as posterior:
            return trace_program(
                self._bound_model.model, self._bound_model.arguments, posterior.sample_guide()
            )

    @cached_property
    def _row_statistics(self) -> RowStatistics:
        with self._use_posterior(self._seed, None) as posterior:
            return RowStatistics(
                self._bound_model.model, self._bound_model.arguments, posterior.sample_guide()
            )

    @cached_property
    def _dimension_names(self) -> DimensionNames:
        return DimensionNames(self._trace, self._bound_model.arguments)

    def _get_labels(self, draws: Tensors) -> dict[str, list[str]]:
        return {
            name: self._dimension_names.get_element_labels(name, value.shape[1:])
            for name, value in draws.items()
        }

    def _sample(self, draw_count: int, sites: Names, seed: int | None, pool: DrawPool | None) -> Tensors:
        with self._use_posterior(seed, pool) as posterior:
            return posterior.map_draws(posterior.complete_draw, draw_count, _normalize_names(sites))

    def _select_ordered_draws(self, draw_count: int | None) -> tuple[DrawPool | None, int, Tensors]:
        """Return a pool that keeps any chains end to end, the draw count, and the chains' statistics."""
        if not self._chains:
            return self._assessment.pool, _DEFAULT_DRAW_COUNT if draw_count is None else draw_count, {}
        positions, stats = thin_chains(self._chains, draw_count)
        return DrawPool({VECTOR_SITE: positions.flatten(0, 1)}), stats["lp"].numel(), stats

    @contextmanager
    def _use_posterior(self, seed: int | None, pool: DrawPool | None) -> Iterator[Posterior]:
        posterior = Posterior(self._pair, pool, torch.get_default_dtype())
        with use_seed(seed), self._bound_model.parameters.activate_eval(), torch.no_grad():
            yield posterior

    def _select_seed(self, seed: int | None) -> int | None:
        """Return `seed`, or else the next seed of a seeded fit, or else None for the global generators."""
        if seed is not None or self._call_count is None:
            return seed
        self._call_count += 1
        return self._seed + 1 + self._call_count

    def _warn_if_untrusted(self) -> None:
        if advice := self._assessment.advice:
            message = f"This fit is NOT OK. {' '.join(advice)}"
            warnings.warn(message, UntrustedFitWarning, stacklevel=get_user_stacklevel())

    def _report_verdict(self) -> dict[str, Any]:
        """Warn if the fit is not ok, and return the verdict as metadata."""
        diagnosis = self.diagnose()
        self._warn_if_untrusted()
        statistics = {"pareto_k": diagnosis.k_hat, "log_evidence": diagnosis.log_evidence}
        source = "importance-resampled" if diagnosis.resampled else "the guide's own"
        return {
            "inference_library": "ppgen",
            "verdict": diagnosis.headline,
            "draws": "HMC" if self._chains else source,
            **{name: value for name, value in statistics.items() if value is not None},
        }


def _normalize_names(names: Names) -> Collection[str] | None:
    return [names] if isinstance(names, str) else names
