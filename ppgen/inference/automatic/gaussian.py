"""The first inference stage: a Gaussian fitted by natural gradients, in the best layout."""

from functools import partial

import torch

from ppgen.inference.automatic.config import (
    GUIDE_CONFIG,
    LAYOUT_CONFIG,
    MODE_CONFIG,
    SEARCH_CONFIG,
    select_draw_count,
)
from ppgen.inference.automatic.guide import AutomaticGuide
from ppgen.inference.automatic.modes import ModeReport, add_mode, find_modes
from ppgen.inference.automatic.natural_gradient import sample_whitened_noise
from ppgen.inference.automatic.rank import select_ranks, widen_gaussian
from ppgen.inference.automatic.reparameterization import convert_gaussian, propose_layouts
from ppgen.inference.automatic.search import GaussianSearch
from ppgen.inference.stage import StageResult
from ppgen.nn.triangular import Gaussian
from ppgen.program.bound_model import BoundModel
from ppgen.program.fingerprint import compute_untrained_fingerprint
from ppgen.program.layout import LatentLayout
from ppgen.program.log_density import LogDensity
from ppgen.training.checkpoint import Checkpointer
from ppgen.training.history import History, Outcome
from ppgen.training.identity import RunIdentity
from ppgen.training.options import Options


def fit_gaussian(
    bound_model: BoundModel,
    previous: None,
    options: Options,
    *,
    layout: LatentLayout,
    kind: str = "auto",
    is_warm_start: bool = False,
) -> StageResult:
    """Fit a Gaussian to the posterior, and the model's own parameters to the marginal likelihood.

    If the importance ESS is low, non-centred layouts are fitted too. Dispersed starts then look for
    other modes.

    Args:
        bound_model: The model and its data.
        previous: None, as this is the first stage.
        options: The user's options. `steps` is an upper limit.
        layout: The centred layout of the latents.
        kind: One of `GUIDE_KINDS`, which selects the rank of the covariance.
        is_warm_start: Whether the result only initializes ELBO training. Then `options.steps` does not
            apply, and the layout stays centred.

    Returns:
        The result, which after Ctrl-C holds the best Gaussian so far.
    """
    with bound_model.parameters.activate_eval(bound_model.original):
        rows, max_rows, row_indices = bound_model.rows, GUIDE_CONFIG.max_warm_start_rows, None
        if rows and (rows.total_row_count or rows.row_count > max_rows):
            row_indices = torch.randperm(rows.row_count)[:max_rows]
        density = LogDensity(bound_model, layout, row_indices, allows_kernel=options.compile is not False)
        density(torch.zeros(1, density.dim))  # measures the element count
        element_count = density.vectorized.element_count
        max_steps = None if is_warm_start else options.steps
        identity = RunIdentity(
            options,
            {"data": bound_model.arguments.tensors.values()},
            {"guide": kind, "max steps": max_steps},
            compute_density=partial(compute_untrained_fingerprint, bound_model),
        )
        stage = _GaussianStage(
            density,
            kind,
            element_count,
            max_steps,
            not is_warm_start,
            Checkpointer(identity, stage="gaussian"),
        )
        try:
            stage.run()
            outcome = stage.modes[0].outcome
        except KeyboardInterrupt:
            outcome = Outcome.INTERRUPTED
        best = stage.modes[0]
        losses = torch.tensor(best.losses or [-best.estimate.elbo], device="cpu")
        history = History(losses, outcome, reason="there are too few natural-gradient steps to amortize it")
        gaussian, *other_modes = (mode.estimate.gaussian for mode in stage.modes)
        covariance = {0: "diagonal", density.dim: "full_rank"}.get(gaussian.rank, "low_rank")
        guide = AutomaticGuide(bound_model.model, best.density.layout, gaussian, covariance)
        weights = torch.tensor([mode.estimate.elbo for mode in stage.modes], dtype=torch.float64).softmax(0)
    modes = ModeReport(tuple(weights.tolist()), stage.has_all_modes)
    return StageResult(
        best.density, gaussian, guide, history, element_count, stage.ess_fraction, tuple(other_modes), modes
    )


class _GaussianStage:
    """Runs the searches of the stage, and checkpoints the state of each under its index.

    A resumed stage repeats its seeded set-up and skips only steps, which draw no random numbers.

    Attributes:
        modes: The best fit of each mode so far, all in one layout, by descending ELBO.
    """

    def __init__(
        self,
        density: LogDensity,
        kind: str,
        element_count: int,
        max_steps: int | None,
        selects_layout: bool,
        checkpointer: Checkpointer,
    ) -> None:
        self.element_count, self.max_steps, self.checkpointer = element_count, max_steps, checkpointer
        self.selects_layout = selects_layout
        self.ess_fraction: float | None = None
        self.has_all_modes, self._search_count = True, 0
        initial_rank, self.rank = select_ranks(kind, density, element_count)
        self._step_limit = SEARCH_CONFIG.max_preliminary_steps if initial_rank < self.rank else None
        self.modes = [GaussianSearch(density, initial_rank, self._sample_noise(density.dim, initial_rank))]
        self._state = checkpointer.stored_state or {"searches": {}}
        self._save_if_due(force=True)  # an invalid path fails before the first step

    def run(self) -> None:
        with self.checkpointer.defer_signals():
            self._run_search(self.modes[0])
            if len(self.modes[0].losses) != self.max_steps:
                # The layout comes first, as fixed noise gives a centred funnel spurious optima.
                self._select_layout()
                if self.modes[0].estimate.gaussian.rank < self.rank:
                    self._widen_covariance()
                first = self.modes[0]
                with torch.random.fork_rng(
                    devices=[]
                ):  # later stages draw the same noise with any start count
                    self._find_modes()
                if self.modes[0] is not first:
                    self._select_layout()
            self._save_if_due(force=True)

    def _widen_covariance(self) -> None:
        preliminary, dim = self.modes[0], self.rank
        start = widen_gaussian(preliminary.estimate.gaussian)
        self.modes = [GaussianSearch(preliminary.density, dim, self._sample_noise(dim, dim), start)]
        self._step_limit = max(
            SEARCH_CONFIG.min_full_rank_steps, int(SEARCH_CONFIG.max_factorization_cost / dim**3)
        )
        self._run_search(self.modes[0])
        if self.selects_layout:
            self.ess_fraction = self._evaluate_fit(self.modes[0])[1]

    def _evaluate_fit(self, search: GaussianSearch) -> tuple[float, float]:
        return search.evaluate_fit(select_draw_count(self.element_count, GUIDE_CONFIG.ess_draw_counts))

    def _find_modes(self) -> None:
        first = self.modes[0]
        start_count = select_draw_count(self.element_count, MODE_CONFIG.start_counts)
        self.modes, self.has_all_modes = find_modes(
            first, lambda start: self._fit_from(first.density, start), start_count
        )
        if first.parameters and self.modes[0] is not first:
            self._replace_best(
                self._fit_from(first.density, self.modes[0].estimate.gaussian, fits_parameters=True)
            )

    def _select_layout(self) -> None:
        """If the ESS is low, adopt the first non-centred layout that is about as good as the current one."""
        if not self.selects_layout:
            return
        current = self.modes[0]
        current_elbo, self.ess_fraction = self._evaluate_fit(current)
        if self.ess_fraction > GUIDE_CONFIG.min_ess_fraction:
            return
        density, gaussian, parameters = current.density, current.estimate.gaussian, current.get_parameters()
        for layout in propose_layouts(density, gaussian):
            start = convert_gaussian(density, gaussian, layout)
            search = self._fit_from(density.with_layout(layout), start, fits_parameters=True)
            elbo, ess_fraction = self._evaluate_fit(search)
            if elbo > current_elbo - LAYOUT_CONFIG.max_elbo_loss:
                self.ess_fraction = ess_fraction
                self._replace_best(search)
                return
            search.set_parameters(parameters)

    def _replace_best(self, best: GaussianSearch) -> None:
        """Refit the other modes in the layout of `best`, and at its values of the model's parameters."""
        others, self.modes = self.modes[1:], [best]
        for other in others:
            start = convert_gaussian(other.density, other.estimate.gaussian, best.density.layout)
            self.modes = add_mode(self.modes, self._fit_from(best.density, start))

    def _fit_from(
        self, density: LogDensity, start: Gaussian, fits_parameters: bool = False
    ) -> GaussianSearch:
        search = GaussianSearch(density, start.rank, self.modes[0].estimate.noise, start, fits_parameters)
        self._run_search(search)
        return search

    def _sample_noise(self, dim: int, rank: int) -> torch.Tensor:
        pair_count = select_draw_count(self.element_count, GUIDE_CONFIG.gaussian_pair_counts)
        return sample_whitened_noise(max(pair_count, rank + GUIDE_CONFIG.extra_pair_count), dim, rank)

    def _run_search(self, search: GaussianSearch) -> None:
        states, index = self._state["searches"], self._search_count
        self._search_count += 1
        if index in states:
            search.set_state(states[index])
        max_steps = min(filter(None, (self.max_steps, self._step_limit)), default=None)
        for is_resumable in search.iterate_steps(max_steps):
            if is_resumable:
                states[index] = search.get_state()
            self._save_if_due()

    def _save_if_due(self, force: bool = False) -> None:
        if self.checkpointer.save_if_due(lambda: self._state, force):
            raise KeyboardInterrupt
