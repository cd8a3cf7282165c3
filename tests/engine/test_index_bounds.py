import pytest
import torch
from torch.nn.functional import embedding

from ppgen.engine import capture
from tests.engine.graphs import capture_function

TABLE = torch.arange(12.0).view(3, 4)
LOOKUPS = {
    "index": lambda i: TABLE[i],
    "second dimension": lambda i: TABLE.T[:, i],
    "index_select": lambda i: TABLE.index_select(0, i),
    "gather": lambda i: TABLE.gather(0, i[:, None]),
    "embedding": lambda i: embedding(i, TABLE),
    "index_add": lambda i: torch.zeros(3).index_add(0, i, i.float()),
    "multinomial": lambda i: torch.multinomial((torch.tensor([2.0, 0]) - i).sqrt(), 1),
}


@pytest.mark.parametrize("lookup", LOOKUPS.values(), ids=LOOKUPS.keys())
def test_out_of_range_index_fails_guard_in_parallel_step(lookup, monkeypatch):
    monkeypatch.setattr(capture, "MIN_PARALLEL_ELEMENTS", 0)
    index, total = torch.tensor([1, 0]), torch.zeros(())
    step = capture_function(lambda: total.copy_(lookup(index).sum()), [index], torch.device("cpu"))
    step.replay()
    assert (step.steps_since_guard_failure, total) == (0, lookup(index).sum())
    index[0] = 3
    step.replay()
    assert step.steps_since_guard_failure == 1
