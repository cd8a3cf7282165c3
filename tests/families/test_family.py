"""Behaviour that the families share: refitting, saving and the table codec."""

import numpy as np
import pandas as pd
import pytest
import torch

import ppgen
from ppgen import storage
from ppgen.engine.kernel import compile_kernel
from ppgen.tables.codec import TableCodec
from ppgen.tables.context import align_rows

FIT_OPTIONS = {"seed": 0, "progress": False, "compile": False, "steps": 3}
FAMILIES = [ppgen.VAE, ppgen.Flow, ppgen.GAN]


class InterruptedLoader:
    def __iter__(self):
        raise KeyboardInterrupt


@pytest.mark.parametrize("family", FAMILIES)
def test_interrupted_refit_keeps_previous_state(family):
    model = family(hidden=(4,)).fit(torch.randn(60, 2), **FIT_OPTIONS)
    state, samples = model.state_dict(), model.sample(5, seed=0)
    with pytest.raises(KeyboardInterrupt):
        model.fit(torch.randn(60, 3), validation=InterruptedLoader(), **FIT_OPTIONS)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(model.sample(5, seed=0), samples)


@pytest.mark.parametrize("family", FAMILIES)
def test_subclass_loads_as_base_class(family, tmp_path):
    model = type("Subclass", (family,), {})(hidden=(4,)).fit(torch.randn(60, 2), **FIT_OPTIONS)
    model.save(tmp_path / "model")
    loaded = ppgen.load(tmp_path / "model")
    assert type(loaded) is family and torch.equal(loaded.sample(5, seed=0), model.sample(5, seed=0))


def test_stored_tensor_without_target_raises(tmp_path):
    ppgen.VAE(hidden=(4,)).fit(torch.randn(60, 2), **FIT_OPTIONS).save(path := tmp_path / "model")
    kind, contents = storage.read(path)
    contents["state"]["observation.extra"] = torch.zeros(1)
    storage.write(path, kind, contents)
    with pytest.raises(ppgen.BadFile, match=r"observation\.extra"):
        ppgen.load(path)


def test_log_prob_honours_compile_false(tmp_path, monkeypatch):
    kernels = []

    def record_kernel(*args, **kwargs):
        kernels.append(compile_kernel(*args, **kwargs))
        return kernels[-1]

    monkeypatch.setattr("ppgen.families.autoencoder.compile_kernel", record_kernel)
    vae = ppgen.VAE(hidden=(4,)).fit(x := torch.randn(60, 2), **FIT_OPTIONS)
    vae.save(tmp_path / "model")
    assert torch.equal(vae.log_prob(x, 5), ppgen.load(tmp_path / "model").log_prob(x, 5))
    assert [kernel.executor.reason for kernel in kernels] == ["compile=False"] * 2


def test_codec_round_trips_and_computes_features():
    frame = pd.DataFrame({"size": [1.5, 3.5, np.nan] * 3, "kind": ["b", "a", "b"] * 3}, index=range(7, 16))
    codec = TableCodec.fit(frame)
    rows = codec.encode(frame)
    codec.fit_features(rows)
    pd.testing.assert_frame_equal(codec.decode(rows, frame.index), frame)
    assert codec.to_features(rows).tolist() == [[-1, 0, 1, 0, 0], [1, 1, 0, 0, 0], [0, 0, 1, 1, 0]] * 3
    assert align_rows(frame["kind"][::-1], frame).equals(frame["kind"])
    with pytest.raises(ValueError, match="index"):
        align_rows(frame["kind"][1:], frame)
