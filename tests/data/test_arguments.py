"""Every supported data format gives the same fit as tensors."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoNormal

from tests.training.normal_mean import quick_fit

GROUP, X, Y = np.array([1, 0, 2, 1, 0]), np.array([1.0, -2, 3, 0, 2]), np.array([1, 0, 0, 1, 1])
FRAME = pd.DataFrame({"y": Y, "unused": pd.Timestamp(0), "x": X, "group": GROUP}, index=[9, 4, 7, 1, 3])


def model(group, x, y):
    effects = pyro.sample("effects", dist.Normal(torch.zeros(4), 1.0).to_event(1))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Bernoulli(logits=effects[group] + x[:, None] @ effects[3:]), obs=y)


def make_read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


FORMATS = {
    "float64 arrays": {"group": GROUP, "x": X, "y": Y.astype(float)},
    "float64 tensors": tuple(map(torch.tensor, (GROUP, X, Y.astype(float)))),
    "lists": (GROUP.tolist(), X.tolist(), Y.tolist()),
    "all integers": (GROUP, X.astype(int), Y),
    "narrow": (GROUP.astype(np.uint8), X.astype(np.float16), Y.astype(np.int8)),
    "bool outcome": (GROUP, X, Y.astype(bool)),
    "read-only": tuple(map(make_read_only, (GROUP, X, Y))),
    "reversed": tuple(a[::-1].copy()[::-1] for a in (GROUP, X, Y)),
    "big-endian": (GROUP.astype(">i4"), X.astype(">f8"), Y),
    "frame": FRAME,
    "series": {name: FRAME[name] for name in ("y", "x", "group")},
    "nullable": FRAME.astype({"group": "Int64", "x": "Float64", "y": "boolean"}),
    "objects": FRAME.astype(object),
    "strings": FRAME.assign(group=np.array(["a", "b", "c"])[GROUP]),
    "categories": FRAME.assign(group=pd.Categorical.from_codes(GROUP, ["z", "y", "x"])),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize("data", FORMATS.values(), ids=FORMATS.keys())
def test_data_format_matches_tensor_fit(data, batch_size):
    tensors = torch.tensor(GROUP), torch.tensor(X).float(), torch.tensor(Y).float()
    options = {"steps": 3, "batch_size": batch_size, "compile": False}
    fit, expected = (quick_fit(model, AutoNormal, data=d, **options) for d in (data, tensors))
    torch.testing.assert_close(fit.losses, expected.losses)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (FRAME.rename(columns=str.upper), "none of the model's arguments"),
        (FRAME.drop(columns="x"), "missing a required argument: 'x'"),
        (pd.concat([FRAME, FRAME.x], axis=1), "several columns named 'x'"),
        ({"group": FRAME.group, "x": FRAME.x.sort_index(), "y": Y}, "same index in different orders"),
        (FRAME.assign(x=FRAME.x.astype(str)), "'x' holds numbers stored as text"),
        (FRAME.assign(x=FRAME.unused), "'x' holds datetime"),
        (FRAME.assign(x=1e300), "'x' holds numbers too large"),
        (FRAME.assign(group=["a", None, "b", "a", "b"]), "'group' has no label in row 1"),
        (FRAME.assign(y=pd.array([1, 0, None, 1, 1], dtype="Int64")), "'y' observes NaN in row 2"),
    ],
)
def test_invalid_data_error_names_argument(data, message):
    with pytest.raises((ValueError, TypeError), match=message):
        quick_fit(model, AutoNormal, data=data, steps=1)


def test_single_dict_argument():
    def dict_model(batch):
        model(**batch)

    options = {"data": FORMATS["series"], "steps": 3, "batch_size": 2}
    assert torch.equal(*(quick_fit(m, AutoNormal, **options).losses for m in (dict_model, model)))


def test_float64_module_sets_fit_dtype_only():
    net = torch.nn.Linear(1, 1).double()

    def regression(x):
        pyro.sample("x", dist.Normal(pyro.module("net", net)(torch.ones(1)), 1.0).to_event(1), obs=x)

    assert quick_fit(regression, lambda x: None, data=torch.ones(1), steps=5).losses.dtype is torch.float64
    assert torch.get_default_dtype() is torch.float32
