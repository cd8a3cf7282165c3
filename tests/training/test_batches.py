import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ppgen.training.batches import BatchSampler


@given(st.integers(1, 30), st.integers(1, 30), st.integers(0, 99))
def test_each_epoch_visits_each_row_once(row_count, batch_size, seed):
    epochs = (
        BatchSampler(row_count, batch_size, seed).get_batches(0, row_count).reshape(batch_size, row_count)
    )
    assert (np.sort(epochs) == np.arange(row_count)).all()


@given(st.integers(1, 30), st.integers(1, 30), st.integers(0, 19))
def test_batch_depends_only_on_step(row_count, batch_size, first_step):
    assert (
        BatchSampler(row_count, batch_size, 0).get_batches(first_step, 20 - first_step)
        == BatchSampler(row_count, batch_size, 0).get_batches(0, 20)[first_step:]
    ).all()
