"""The inputs that vary from step to step: learning rate, averaging weight, KL weight and batch indices."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor

from ppgen.runtime import draw_seed
from ppgen.training.annealing import KLSchedule
from ppgen.training.batches import BatchSampler
from ppgen.training.distributed import ProcessGroup
from ppgen.training.schedule import Schedule
from ppgen.training.window import DataWindow

#: The feed that holds the weight of an objective's KL term.
KL_WEIGHT = "kl_weight"


class FeedGenerator:
    """Computes the feeds of any step from its index, and keeps the data windows loaded.

    Args:
        batches: The row count and the batch size of each source.
        windows: The windows of some sources. Their feeds index the window's rows.
        kl_schedule: The KL weights, if `kl_weight=` is set.
    """

    def __init__(
        self,
        batches: Mapping[str, tuple[int, int]],
        windows: Mapping[str, DataWindow],
        kl_schedule: KLSchedule | None,
    ) -> None:
        self.windows, self._kl_schedule, self._processes = windows, kl_schedule, ProcessGroup.get_current()
        self._samplers = {
            name: BatchSampler(
                windows[name].row_count if name in windows else row_count, batch_size, draw_seed()
            )
            for name, (row_count, batch_size) in batches.items()
        }

    def generate(self, schedule: Schedule, first_step: int, count: int) -> dict[str, np.ndarray]:
        """Compute this process's feeds for consecutive steps.

        Args:
            schedule: The learning-rate schedule.
            first_step: The index of the first step.
            count: The number of steps.

        Returns:
            Arrays by name: `(count,)` for scalars, and `(count, batch_size)` for indices.
        """
        feeds = {
            "rate": schedule.get_rates(first_step, count),
            "weight": schedule.get_average_weights(first_step, count),
        }
        if self._kl_schedule:
            feeds[KL_WEIGHT] = self._kl_schedule.get_weights(first_step, count)
        for name, sampler in self._samplers.items():
            shard = self._processes.get_shard(sampler.batch_size)
            feeds[name] = sampler.get_batches(first_step, count)[:, shard]
        return feeds

    def load_windows(self, step: int) -> list[int]:
        """Load the rows that a step needs.

        Args:
            step: The index of the next step.

        Returns:
            The step at which each window is exhausted.
        """
        end_steps = []
        for window in self.windows.values():
            steps_per_window = window.row_count // window.batch_size
            window.load(step // steps_per_window)
            end_steps.append((step // steps_per_window + 1) * steps_per_window)
        return end_steps

    @contextmanager
    def use_fixed_feed(self) -> Iterator[dict[str, Tensor]]:
        """Yield a feed that selects the same rows at any point of the run, also from a window."""
        feed = {name: torch.as_tensor(values[0]) for name, values in self.generate(Schedule(), 0, 1).items()}
        with ExitStack() as stack:
            for name, window in self.windows.items():
                feed[name] = stack.enter_context(window.use_first_batch())
            yield feed
