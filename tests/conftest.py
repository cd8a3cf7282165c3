import os

import hypothesis
import pyro
import pytest
import torch

from ppgen.program.vectorize import VectorizedFunction

hypothesis.settings.register_profile("quick", derandomize=True, database=None, deadline=None, max_examples=40)
hypothesis.settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU, and torch finds none")


@pytest.fixture(scope="session", autouse=True)
def empty_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(os.environ, "PPGEN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def seeded_and_isolated():
    with torch.random.fork_rng(devices=[]), pyro.get_param_store().scope():
        torch.manual_seed(0)
        yield


@pytest.fixture
def float64():
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(before)


@pytest.fixture
def never_loops(monkeypatch):
    """Fails the test if vmap refuses a program, which gives the same draws a hundred times more slowly."""
    mapped = VectorizedFunction._map

    def checked(self, inputs, count):
        draws = mapped(self, inputs, count)
        assert not self.is_looped
        return draws

    monkeypatch.setattr(VectorizedFunction, "_map", checked)
