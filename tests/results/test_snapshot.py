"""A fit does not change with the data and the variables that it was made from, and does not change them."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoNormal

import ppgen

pytestmark = pytest.mark.filterwarnings("ignore::ppgen.UntrustedFitWarning")

OFFSET = 1.0


def fit_offset(read_offset, data=None, guide=AutoNormal, compile=False):
    def model(x):
        offset = pyro.deterministic("offset", torch.as_tensor(read_offset(x), dtype=x.dtype))
        with pyro.plate("rows", len(x)):
            pyro.sample("x", dist.Normal(offset + pyro.sample("mean", dist.Normal(0.0, 1.0)), 1.0), obs=x)

    data = np.ones(2) if data is None else data
    return ppgen.fit(model, guide, data=data, steps=30, seed=0, compile=compile, progress=False)


def get_offset(fit):
    return fit.sample(2)["offset"][0].item()


def test_rebound_variables_keep_fitted_values(monkeypatch):
    class Settings:
        shared = 1.0

        def __init__(self):
            self.own = 1.0

    scale, settings, options, nested = 1.0, Settings(), SimpleNamespace(size=1.0), {"a": [torch.ones(())]}
    fit = fit_offset(
        lambda x: OFFSET + scale + settings.own + settings.shared + options.size + nested["a"][0]
    )
    monkeypatch.setitem(globals(), "OFFSET", 9.0)
    scale = settings.own = Settings.shared = nested["a"][0] = 9.0
    del options.size
    assert get_offset(fit) == 6
    assert pyro.poutine.trace(fit.model).get_trace(np.ones(2)).nodes["offset"]["value"] == 6
    assert OFFSET == scale == settings.own == Settings.shared == nested["a"][0] == 9 and not vars(options)


@pytest.mark.parametrize("container", [list, np.array, torch.tensor, pd.Series, lambda v: dict(enumerate(v))])
def test_edited_variable_keeps_fitted_value(container):
    values = container([1.0, 2.0])
    fit = fit_offset(lambda x: values[0])
    values[0] = 9.0
    assert get_offset(fit) == 1 and values[0] == 9


@pytest.mark.parametrize("container", [np.float32, torch.tensor, lambda v: pd.Series(v, dtype="float32")])
def test_edited_data_keeps_fitted_value(container):
    data = container([1.0, 2.0])
    fit = fit_offset(lambda x: x[0], data)
    data[0] = 9.0
    assert get_offset(fit) == 1


def test_program_keeps_its_own_state():
    calls, call_count = [], 0

    def count_call(x):
        nonlocal call_count
        call_count += 1
        calls.append(call_count)
        return 1.0

    fit = fit_offset(count_call)
    for _ in range(2):
        previous_count = call_count
        fit.sample(2)
        assert call_count > previous_count and calls == list(range(1, call_count + 1))


@pytest.mark.parametrize(
    ("guide", "compile"), [(AutoNormal, False), (AutoNormal, "replay"), (None, "replay")]
)
def test_in_place_write_applies_once_to_a_copy(guide, compile):
    data = torch.tensor([1.0, 2.0])
    fit = fit_offset(lambda x: x.mul_(2)[0], data, guide, compile)
    assert get_offset(fit) == 2 and data.tolist() == [1, 2]
    assert fit.predict(data, 2, sites="offset")["offset"].tolist() == [2, 2] and data.tolist() == [1, 2]
