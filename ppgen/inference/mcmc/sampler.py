"""Running HMC to convergence: warm-up windows, then sampling with fixed tuning."""

import math
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ppgen.diagnostics.convergence import (
    MIN_DRAW_COUNT,
    Convergence,
    compute_convergence,
    compute_split_r_hat,
)
from ppgen.inference.mcmc.adaptation import (
    Tuning,
    adapt_metric,
    adapt_step_size,
    find_healthy_chains,
    replace_chains,
)
from ppgen.inference.mcmc.draws import STOPPING, ChainDraws, StoppingCriteria
from ppgen.inference.mcmc.hmc import HMC, ChainState
from ppgen.inference.mcmc.metric import Metric
from ppgen.storage import storable
from ppgen.training.checkpoint import Checkpointer, get_random_state, set_random_state
from ppgen.training.history import Outcome


@dataclass(frozen=True)
class ScheduleConfig:
    """Thresholds of the warm-up and sampling schedule."""

    #: The transitions in the first warm-up window. Each later window is `window_growth` times longer.
    first_window_length: int = 8
    window_growth: float = 1.6
    min_window_count: int = 2
    #: Warm-up ends with a window of this split R-hat, which is a few autocorrelation times long.
    max_window_r_hat: float = 1.3
    #: Adaptation of the metric ends after this fraction of the budget.
    max_warmup_fraction: float = 0.2
    #: The transitions that adapt the step size to the final metric.
    final_window_length: int = 8
    #: After too many divergences sampling restarts with the step size scaled by this, a few times at most.
    step_size_decay: float = 0.6
    max_restart_count: int = 4
    #: Chains stick near even rare divergences, which inflates an sd. Within this fraction of the budget
    #: a restart is cheap, so a lower rate causes one.
    cheap_budget_fraction: float = 1 / 75
    cheap_divergence_rate: float = 0.0003
    #: Any divergence marks a stiff tail, which mixes more slowly than the ESS shows, so this much is spent.
    min_stiff_budget_fraction: float = 0.04
    #: The draws are thinned by two whenever they exceed this multiple of the minimum draw count.
    max_stored_multiple: int = 4
    #: The chains grow by at most this factor between checks, as an early estimate of the need is noisy.
    max_growth: float = 1.6
    #: Checks test this many of the slowest coordinates before they test all.
    screened_coordinate_count: int = 32
    #: A run that would need this multiple of the budget stops once it has spent half.
    hopeless_budget_multiple: float = 3.0
    #: A forecast of the remaining steps is uncertain, and a build that is not amortized doubles a short run.
    forecast_discount: float = 0.6


SCHEDULE = ScheduleConfig()


@storable("SamplerState")
@dataclass
class SamplerState:
    """Everything that the rest of a run depends on, other than the random generators.

    Attributes:
        chains: The current state of the chains.
        tuning: The parameters of the next transition.
        phase: "metric" and "step_size" in warm-up, then "sampling".
        window_end: The length at which the current window is next examined.
        window_length: The number of transitions in the current window. Sampling is one window.
        records: The stored transitions of the current window.
        outcome: Set once the run has ended.
    """

    chains: ChainState
    tuning: Tuning
    phase: str = "metric"
    window_end: int = SCHEDULE.first_window_length
    window_length: int = 0
    window_count: int = 0
    records: list[dict[str, Tensor]] = field(default_factory=list)
    thinning: int = 1
    transition_count: int = 0
    gradient_count: int = 0
    divergence_count: int = 0
    restart_count: int = 0
    outcome: Outcome | None = None

    def stack_records(self, name: str) -> Tensor:
        """Stack one quantity over the stored transitions.

        Args:
            name: A key of the records, such as "position".

        Returns:
            Shape (transitions, chains, ...).
        """
        return torch.stack([record[name] for record in self.records])

    def to(self, device: torch.device) -> "SamplerState":
        """Move the chains, the metric and the records.

        Args:
            device: The destination.

        Returns:
            A copy with every tensor on `device`.
        """

        def move(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            return {name: tensor.to(device) for name, tensor in tensors.items()}

        tuning = replace(self.tuning, metric=Metric(**move(vars(self.tuning.metric))))
        chains, records = ChainState(**move(vars(self.chains))), list(map(move, self.records))
        return replace(self, chains=chains, tuning=tuning, records=records)

    def start_window(self, phase: str, length: int) -> None:
        """Discard the current window and start another.

        Args:
            phase: The phase of the new window.
            length: The transition count at which it is first examined.
        """
        self.phase, self.window_end, self.records = phase, length, []
        self.window_length, self.divergence_count, self.thinning = 0, 0, 1


class Sampler:
    """Adapts an HMC kernel, and samples until the stopping criteria hold or the budget is spent.

    Every decision depends on counts and draws, never on the clock, so a seeded run repeats.

    Args:
        kernel: The transition kernel.
        metric: The initial metric, from whose Gaussians the chains start.
        chain_count: The kernel's number of chains.
        criteria: When to stop.
    """

    def __init__(
        self, kernel: HMC, metric: Metric, chain_count: int, criteria: StoppingCriteria = STOPPING
    ) -> None:
        self.kernel, self.chain_count, self.criteria = kernel, chain_count, criteria
        self.min_length = max(math.ceil(criteria.min_draw_count / chain_count), 4 * MIN_DRAW_COUNT)
        self.state = SamplerState(self._initialize_chains(metric), Tuning.from_metric(metric))
        self._convergence: Convergence | None = None

    def run(self, progress: bool = False, checkpointer: Checkpointer | None = None) -> ChainDraws:
        """Run to the end, or until Ctrl-C.

        Args:
            progress: Whether to show a progress bar.
            checkpointer: Saves the run as it goes, and may hold one to resume.

        Returns:
            The draws after warm-up. A run that is interrupted in warm-up returns its last window.
        """
        if checkpointer and checkpointer.stored_state:
            self._set_state(checkpointer)
        with (
            suppress(KeyboardInterrupt),
            checkpointer.defer_signals() if checkpointer else nullcontext(),
            tqdm(desc="HMC", unit="transition", leave=False, disable=not progress) as bar,
        ):
            while self.state.outcome is None:
                self._advance()
                self._report(bar)
                if checkpointer and checkpointer.save_if_due(self._get_state, self.state.outcome is not None):
                    break
        return self._collect_draws()

    def _get_state(self) -> dict[str, Any]:
        return {"sampler": self.state, "random": get_random_state(self.state.chains.position.device)}

    def _set_state(self, checkpointer: Checkpointer) -> None:
        stored, example = checkpointer.stored_state, self.state.chains.position
        self.state = stored["sampler"].to(example.device)
        chains = self.state.chains
        actual = self.kernel.init(chains.position, self.state.tuning.metric).log_density
        if not torch.allclose(
            actual, chains.log_density, rtol=torch.finfo(example.dtype).eps ** 0.5, atol=1e-3
        ):
            raise checkpointer.make_mismatch_error("the model")
        set_random_state(stored["random"], example.device)

    def _initialize_chains(self, metric: Metric) -> ChainState:
        """Draw from the metric's Gaussians. Chains at zero density move toward the first Gaussian's mean."""
        chains = self.kernel.init(metric.sample_positions(self.chain_count), metric)
        for fraction in (0.5, 0.1, 0.0):
            if (is_valid := chains.log_density.isfinite() & chains.gradient.isfinite().all(-1)).any():
                return replace_chains(chains, is_valid)
            chains = self.kernel.init(metric.loc[0].lerp(chains.position, fraction), metric)
        return chains

    def _advance(self) -> None:
        state = self.state
        step_size, step_count = state.tuning.sample_trajectory(state.transition_count, self.chain_count)
        state.chains, info = self.kernel.step(state.chains, state.tuning.metric, step_size, step_count)
        record = {
            "position": state.chains.position,
            "lp": state.chains.log_density,
            "energy": info.energy,
            "diverging": info.is_divergent,
            "acceptance_rate": info.acceptance_rate,
            "step_size": step_size,
            "n_steps": torch.full_like(info.is_divergent, step_count, dtype=torch.long),
        }
        if state.phase == "metric":
            record |= {"gradient": state.chains.gradient, "exited": info.is_outside_support}
        if state.phase != "sampling":
            state.tuning = adapt_step_size(state.tuning, info, state.window_length)
        self._store(record)
        state.window_length += 1
        state.transition_count += 1
        state.gradient_count += step_count + (state.tuning.metric.mode_count > 1)
        state.divergence_count += int(info.is_divergent.sum())

        is_overdue = state.gradient_count > SCHEDULE.max_warmup_fraction * self.criteria.max_gradient_count
        if state.phase == "sampling":
            self._check_sampling()
        elif state.window_length == state.window_end or (
            is_overdue and state.window_length >= SCHEDULE.final_window_length
        ):
            self._end_warmup_window(is_overdue)
            self._expect_transitions(state.window_end + self.min_length * (state.phase != "sampling"))

    def _store(self, record: dict[str, Tensor]) -> None:
        """A thinned draw is marked as diverging if any transition that it stands for diverged."""
        state = self.state
        if state.window_length % state.thinning:
            state.records[-1] = _merge_records(state.records[-1], record)
            return
        if len(state.records) == SCHEDULE.max_stored_multiple * self.min_length:
            state.records = list(map(_merge_records, state.records[::2], state.records[1::2]))
            state.thinning *= 2
        state.records.append(record)

    def _end_warmup_window(self, is_overdue: bool) -> None:
        state = self.state
        if state.phase == "step_size":
            state.start_window("sampling", self.min_length)
            return
        settled = slice(len(state.records) // 4, None)
        positions, gradients, log_densities, acceptance_rates = (
            state.stack_records(name)[settled] for name in ("position", "gradient", "lp", "acceptance_rate")
        )
        is_healthy = find_healthy_chains(log_densities, acceptance_rates)
        state.chains = replace_chains(state.chains, is_healthy)
        positions, gradients = positions[:, is_healthy], gradients[:, is_healthy]
        exit_rate = float(state.stack_records("exited")[settled].double().mean())
        state.tuning = adapt_metric(state.tuning, positions.flatten(0, 1), gradients.flatten(0, 1), exit_rate)
        state.window_count += 1

        is_mixing = compute_split_r_hat(positions.transpose(0, 1)).max() <= SCHEDULE.max_window_r_hat
        if is_overdue or (is_mixing and state.window_count >= SCHEDULE.min_window_count):
            state.start_window("step_size", SCHEDULE.final_window_length)
        else:
            state.start_window("metric", round(SCHEDULE.window_growth * state.window_length))

    def _check_sampling(self) -> None:
        state, criteria = self.state, self.criteria
        remaining_count = criteria.max_gradient_count - state.gradient_count
        spent_fraction = state.gradient_count / criteria.max_gradient_count
        is_early = spent_fraction < 0.5
        is_diverging = (
            state.divergence_count > criteria.max_divergence_rate * self.chain_count * state.window_end
        )
        is_sticking = spent_fraction < SCHEDULE.cheap_budget_fraction and (
            state.divergence_count > SCHEDULE.cheap_divergence_rate * self.chain_count * state.window_end
        )
        if (is_diverging or is_sticking) and is_early and state.restart_count < SCHEDULE.max_restart_count:
            state.tuning = replace(state.tuning, step_size=SCHEDULE.step_size_decay * state.tuning.step_size)
            state.restart_count += 1
            state.start_window("sampling", self.min_length)
            return
        if state.window_length < state.window_end and remaining_count > 0:
            return
        growth, convergence = self._estimate_required_growth()
        if state.restart_count or state.divergence_count:
            growth = max(growth, SCHEDULE.min_stiff_budget_fraction / spent_fraction)
        required_count = growth * state.window_length * state.tuning.mean_step_count
        is_hopeless = required_count > SCHEDULE.hopeless_budget_multiple * criteria.max_gradient_count
        if growth <= 1 and state.window_length >= self.min_length:
            is_reliable = not is_diverging and convergence.sd_error.max() <= criteria.max_sd_error
            state.outcome, self._convergence = (
                Outcome.CONVERGED if is_reliable else Outcome.STILL_IMPROVING,
                convergence,
            )
        elif remaining_count <= 0 or (is_hopeless and not is_early):
            state.outcome = Outcome.STILL_IMPROVING
        else:
            state.window_end = math.ceil(
                state.window_length * min(max(1.03 * growth, 1.1), SCHEDULE.max_growth)
            )
            self._expect_transitions((min(growth, 4) - 1) * state.window_length)

    def _expect_transitions(self, count: float) -> None:
        """Tell the engine how much work remains, so that it compiles only if that is amortized."""
        remaining_count = self.criteria.max_gradient_count - self.state.gradient_count
        step_count = min(count * self.state.tuning.mean_step_count, remaining_count)
        self.kernel.leapfrog.executor.expect_steps(int(SCHEDULE.forecast_discount * step_count))

    def _estimate_required_growth(self) -> tuple[float, Convergence]:
        """The statistics cover every coordinate if the growth is at most 1."""
        state, count = self.state, SCHEDULE.screened_coordinate_count
        draws = state.stack_records("position").transpose(0, 1)
        subsets = [draws]
        if draws.shape[1] >= MIN_DRAW_COUNT and draws.shape[2] > 2 * count:
            subsets.insert(0, draws[..., compute_split_r_hat(draws).topk(count).indices])
        for subset in subsets:
            convergence = compute_convergence(subset)
            growth = float(self.criteria.compute_required_growth(convergence, state.gradient_count).max())
            if growth > 1:
                break
        return growth, convergence

    def _collect_draws(self) -> ChainDraws:
        state, executor = self.state, self.kernel.leapfrog.executor
        while not state.records:  # interrupted between two windows
            self._advance()
        stats = {
            name: state.stack_records(name).transpose(0, 1).contiguous()
            for name in state.records[0]
            if name not in ("gradient", "exited")
        }
        positions, metric = stats.pop("position"), state.tuning.metric
        return ChainDraws(
            positions,
            stats,
            self._convergence or compute_convergence(positions),
            state.divergence_count / (self.chain_count * max(1, state.window_length)),
            metric.compute_log_responsibilities(positions.flatten(0, 1)).exp().mean(1),
            state.outcome or Outcome.INTERRUPTED,
            state.transition_count - state.window_length,
            state.thinning,
            state.gradient_count,
            executor.backend,
            executor.reason,
        )

    def _report(self, bar: tqdm) -> None:
        state = self.state
        bar.total = state.transition_count - state.window_length + state.window_end
        bar.set_postfix_str("sampling" if state.phase == "sampling" else "warm-up", refresh=False)
        bar.update(state.transition_count - bar.n)


def _merge_records(kept: dict[str, Tensor], dropped: dict[str, Tensor]) -> dict[str, Tensor]:
    return kept | {"diverging": kept["diverging"] | dropped["diverging"]}
