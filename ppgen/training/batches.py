"""The order in which rows are visited."""

import numpy as np


class BatchSampler:
    """Batches of one size from consecutive shuffled epochs. A batch depends only on the seed and the step.

    Args:
        row_count: The number of rows.
        batch_size: The number of rows in a batch, which may span two epochs.
        seed: The seed of the permutations.
    """

    def __init__(self, row_count: int, batch_size: int, seed: int) -> None:
        self.row_count, self.batch_size, self.seed = row_count, batch_size, seed
        self._epoch, self._permutation = -1, np.empty(0, dtype=np.int32)

    def get_batches(self, first_step: int, count: int) -> np.ndarray:
        """Compute the batches of consecutive steps.

        Args:
            first_step: The index of the first step.
            count: The number of steps.

        Returns:
            Row indices, of shape `(count, batch_size)`.
        """
        position, end = first_step * self.batch_size, (first_step + count) * self.batch_size
        chunks = []
        while position < end:
            epoch, start = divmod(position, self.row_count)
            chunks.append(self._get_permutation(epoch)[start : start + end - position])
            position += len(chunks[-1])
        return np.concatenate(chunks).reshape(count, self.batch_size)

    def _get_permutation(self, epoch: int) -> np.ndarray:
        if epoch != self._epoch:
            dtype = np.int32 if self.row_count < 2**31 else np.int64
            self._epoch, self._permutation = epoch, np.arange(self.row_count, dtype=dtype)
            np.random.default_rng([self.seed, epoch]).shuffle(self._permutation)
        return self._permutation
