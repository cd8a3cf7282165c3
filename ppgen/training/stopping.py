"""The rule that decides when to validate, when to decay the learning rate, and when to stop."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ppgen.program.parameters import Parameters
from ppgen.training.distributed import ProcessGroup
from ppgen.training.history import Outcome
from ppgen.training.optimizer import Optimizer
from ppgen.training.schedule import Schedule
from ppgen.training.state import TrainerState
from ppgen.training.validation import evaluate_or_nan


@dataclass(frozen=True)
class StoppingConfig:
    """Thresholds of the stopping rule."""

    #: The length of a typical run, for deciding whether to compile. It also caps the two-epoch interval.
    typical_steps: int = 5000
    #: The epochs after which a network typically overfits, so that validation ends its run.
    typical_epochs: int = 150
    #: Steps between convergence checks: 20 blocks of 10 losses. Also a network's shortest cooldown.
    min_check_interval: int = 200
    #: A network's loss never stops decreasing. A smaller relative decrease per check counts as none.
    network_tolerance: float = 1e-3
    #: Only averaging removes gradient and batch noise: a posterior's sd needs over 100 averaged epochs.
    min_cooldown_steps: int = 2000
    min_cooldown_epochs: int = 200
    #: Validations in a run of fixed length, and the least steps between them, to bound their cost.
    planned_validation_count: int = 50
    min_planned_validation_interval: int = 10
    #: An open-ended run divides its step count by this for the interval, so the cost grows logarithmically.
    validation_interval_divisor: int = 20
    min_validation_interval: int = 25
    #: Consecutive non-finite steps that indicate divergence rather than a few outlying batches.
    max_skipped_steps: int = 50
    #: Blocks in each half of the losses: enough for a median, and long enough to absorb autocorrelation.
    block_count: int = 10
    #: Standard errors by which the loss must fall. Low, as stopping early costs more than continuing.
    min_standard_errors: float = 1.5
    #: A change in the loss, in nats, that has no practical effect on a posterior.
    negligible_loss: float = 0.02
    #: Standard deviations added to the expected maximum of the parameters' random walks.
    drift_margin: float = 2


_CONFIG = StoppingConfig()


@dataclass(frozen=True, kw_only=True)
class StoppingRule:
    """Advances a `TrainerState` from the losses, the parameters' drift and the validation loss."""

    parameters: Parameters
    optimizer: Optimizer
    #: The number of steps that the user asked for, or None to train until convergence.
    planned_steps: int | None
    steps_per_epoch: float
    #: The length of the KL warm-up. No check runs while the objective still changes.
    warm_up_steps: int
    #: Returns the loss on the validation data, if there is any.
    compute_validation_loss: Callable[[], float] | None

    def make_initial_state(self) -> TrainerState:
        """Return the state of a run that has taken no step."""
        is_constant = self.optimizer.user_optimizer is not None
        state = TrainerState(Schedule.from_step_count(self.planned_steps, is_constant))
        state.schedule.stage_start = self.warm_up_steps
        self._schedule_check(state)
        state.next_check_step += 0 if self.planned_steps else self.warm_up_steps
        state.next_validation_step = self.warm_up_steps + 1 if self.compute_validation_loss else math.inf
        return state

    def estimate_step_count(self) -> int:
        """Return the expected length of the run."""
        step_count = _CONFIG.typical_steps
        if self.compute_validation_loss and self.optimizer.networks:
            step_count = min(step_count, math.ceil(_CONFIG.typical_epochs * self.steps_per_epoch))
        return self.planned_steps or self.warm_up_steps + max(step_count, 2 * self._min_cooldown_steps)

    def has_diverged(self, state: TrainerState) -> bool:
        """Test for divergence.

        Args:
            state: The progress of the run.

        Returns:
            Whether all recent steps were skipped as non-finite.
        """
        count = min(_CONFIG.max_skipped_steps, self.planned_steps or _CONFIG.max_skipped_steps)
        return state.step >= count and bool(state.losses[-count:].isnan().all())

    def update(self, state: TrainerState) -> None:
        """Run the validation and the convergence check that are due.

        Args:
            state: The progress of the run, updated in place.
        """
        schedule = state.schedule
        if state.step == state.next_validation_step and state.step != schedule.end:
            self._validate(state)
            state.next_validation_step += self._get_validation_interval(state.step)
            if schedule.end is None and state.best.has_plateaued(schedule.stage_start):
                self._decay_learning_rate(state, is_improving=False)
        if state.step == state.next_check_step:
            self._check_convergence(state)

    def finish(self, state: TrainerState) -> Outcome:
        """Adopt and validate the averaged parameters.

        Args:
            state: The progress of a run that has reached the end of its schedule.

        Returns:
            The outcome of the run.
        """
        self.optimizer.apply_averages()
        self._validate(state)
        if state.is_improving:
            return Outcome.STILL_IMPROVING
        return Outcome.COMPLETED if self.planned_steps else Outcome.CONVERGED

    @property
    def _min_cooldown_steps(self) -> int:
        if self.optimizer.networks:
            return _CONFIG.min_check_interval
        return max(_CONFIG.min_cooldown_steps, math.ceil(_CONFIG.min_cooldown_epochs * self.steps_per_epoch))

    def _get_validation_interval(self, step: int) -> int:
        if steps := self.planned_steps:
            return max(_CONFIG.min_planned_validation_interval, steps // _CONFIG.planned_validation_count)
        return max(_CONFIG.min_validation_interval, step // _CONFIG.validation_interval_divisor)

    def _validate(self, state: TrainerState) -> None:
        if self.compute_validation_loss:
            loss = ProcessGroup.get_current().gather(evaluate_or_nan(self.compute_validation_loss))[0]
            state.best.record(state.step, loss, self.parameters.get_tensors())

    def _check_convergence(self, state: TrainerState) -> None:
        """Decay the learning rate if the steps since the last check made no progress."""
        schedule, groups = state.schedule, self.optimizer.groups
        rates = schedule.get_rates(state.last_check_step, state.step - state.last_check_step)
        has_drift = len(groups) == len(state.last_check_values) and any(
            is_drifting(group.values - previous.to(group.values), group.second_moment.sqrt(), adam.lr * rates)
            for group, previous in zip(groups, state.last_check_values, strict=True)
            if (adam := group.config) and adam.is_averaged
        )
        if self.planned_steps:
            state.is_improving = has_drift
        elif schedule.end is None:
            # The last two check intervals, as far as they ran at the current rate.
            losses = state.losses[max(schedule.stage_start, 2 * state.last_check_step - state.step) :]
            tolerance = _CONFIG.network_tolerance if self.optimizer.networks else 0.0
            state.is_improving = has_drift or is_decreasing(losses.numpy(), tolerance)
            if not state.is_improving or schedule.exceeds_step_limit(state.step):
                self._decay_learning_rate(state, state.is_improving)
        self._schedule_check(state)

    def _decay_learning_rate(self, state: TrainerState, is_improving: bool) -> None:
        state.is_improving = is_improving
        state.schedule.decay(state.step, self._min_cooldown_steps)
        self._schedule_check(state)

    def _schedule_check(self, state: TrainerState) -> None:
        """Set the next check: at 1/4 and 3/4 of a planned run, or else after 25% more steps."""
        if steps := self.planned_steps:
            interval = math.ceil(steps / 4) if state.step < steps / 4 else steps // 2 or 1
        else:
            two_epochs = min(math.ceil(2 * self.steps_per_epoch), _CONFIG.typical_steps)
            interval = max(_CONFIG.min_check_interval, state.step // 4, two_epochs)
        state.last_check_step, state.next_check_step = state.step, state.step + interval
        state.last_check_values = [group.values.clone() for group in self.optimizer.groups]


def is_decreasing(losses: np.ndarray, relative_tolerance: float = 0.0) -> bool:
    """Test whether the second half of the losses is significantly lower than the first.

    Block means absorb the correlation between steps, and medians across blocks resist outliers.

    Args:
        losses: Consecutive losses, of shape `(steps,)`. NaN values are ignored.
        relative_tolerance: The fraction of the loss that the decrease must also exceed.

    Returns:
        Whether the decrease exceeds the noise and the tolerances.
    """
    block_count = _CONFIG.block_count
    means = np.array([_compute_nanmean(block) for block in np.array_split(losses, 2 * block_count)])
    earlier, later = np.median(means[:block_count]), np.median(means[block_count:])
    differences = np.diff(means)
    # For normal noise, sd = 1.48 MAD, and a median has 1.25 times the standard error of a mean.
    block_sd = 1.48 * np.median(np.abs(differences - np.median(differences))) / math.sqrt(2)
    noise_threshold = _CONFIG.min_standard_errors * (1.25 * block_sd * math.sqrt(2 / block_count))
    threshold = max(noise_threshold, _CONFIG.negligible_loss, relative_tolerance * abs(later))
    return bool(earlier - later > threshold)


def is_drifting(displacement: Tensor, gradient_rms: Tensor, step_sizes: np.ndarray) -> bool:
    """Test whether a parameter has moved further than Adam's steps on pure noise would move it.

    This detects a persistent gradient that the noise of the loss hides. A drift that barely lowers the
    loss, as of a logit that diverges, does not count.

    Args:
        displacement: The change of each parameter, of shape `(size,)`.
        gradient_rms: The root mean square of each gradient, of shape `(size,)`.
        step_sizes: The learning rate at each step, of shape `(steps,)`.

    Returns:
        Whether any parameter drifts.
    """
    random_walk_sd = math.sqrt(np.square(step_sizes).sum())
    max_z_score = math.sqrt(2 * math.log(2 * len(displacement))) + _CONFIG.drift_margin
    loss_decrease = displacement.square() * gradient_rms / step_sizes.sum()
    is_significant = displacement.abs() > max_z_score * random_walk_sd
    return bool((is_significant & (loss_decrease > _CONFIG.negligible_loss)).any())


def _compute_nanmean(losses: np.ndarray) -> float:
    """Return `np.nanmean` in float64, without its warning for an all-NaN block."""
    committed = losses[~np.isnan(losses)]
    return committed.mean(dtype=np.float64) if len(committed) else math.nan
