from pathlib import Path

import pandas as pd
import pyro
import pyro.distributions as dist
import pyro.distributions.transforms as transforms
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro.infer.autoguide import AutoDelta, AutoIAFNormal, AutoNormal
from torch import nn

import ppgen
from models.vae import VAE
from ppgen import storage
from tests.saved_cases import LINE, NUMBERS, QUICK, SAVED_CASES, line

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.safetensors"


@pytest.mark.parametrize("name", ["fit", "automatic", "vae", "conditional", "flow", "gan"])
def test_round_trip_preserves_outputs(name, path):
    case = SAVED_CASES[name]
    original = case.fit()
    original.save(path)
    loaded = ppgen.load(path, **case.make_load_arguments())
    assert torch.equal(case.compute_outputs(loaded), case.compute_outputs(original))
    assert repr(loaded) == repr(original)
    assert torch.equal(loaded.losses, original.losses)
    if isinstance(original, ppgen.Fit):
        torch.testing.assert_close(loaded.predict(draws=5), original.predict(draws=5), rtol=0, atol=0)
    else:
        pd.testing.assert_frame_equal(
            *(model.sample(9, *case.context, seed=0) for model in (loaded, original))
        )


def test_load_fills_new_module_instances(path):
    x = torch.rand(50, 6).round()
    old, new = VAE(6, 4, 2), VAE(6, 4, 2)
    ppgen.fit(old.model, old.guide, data=x, batch_size=10, **QUICK).save(path)
    ppgen.load(path, new.model, new.guide, data=x)
    assert torch.equal(new.encoder(x), old.encoder(x))


def test_random_guide_masks_are_saved(path):
    def model():
        pyro.sample("z", dist.Normal(torch.zeros(6), 1.0).to_event(1))

    fit = ppgen.fit(model, AutoIAFNormal, **QUICK)
    fit.save(path)
    assert torch.equal(ppgen.load(path, model, AutoIAFNormal).sample(5)["z"], fit.sample(5)["z"])


def test_load_requires_matching_user_modules(path):
    def make_transforms():
        return [transforms.permute(3), transforms.affine_coupling(3)]

    flow = ppgen.Flow(transforms=make_transforms()).fit(NUMBERS, **QUICK)
    flow.save(path)
    assert torch.equal(
        ppgen.load(path, transforms=make_transforms()).log_prob(NUMBERS), flow.log_prob(NUMBERS)
    )
    with pytest.raises(TypeError, match="Pass transforms="):
        ppgen.load(path)
    ppgen.GAN(4, generator=nn.Linear(4, 3)).fit(NUMBERS, **QUICK).save(path)
    with pytest.raises(ppgen.BadFile, match="do not match"):
        ppgen.load(path, generator=nn.Linear(4, 3, bias=False))


def test_mismatched_program_raises(path):
    ppgen.fit(line, AutoNormal, data=LINE, **QUICK).save(path)
    with pytest.raises(
        ppgen.BadFile, match=r"parameter 'AutoNormal\.locs\.slope' has shape \(\) in the file"
    ):
        ppgen.load(path, line, AutoDelta, data=LINE)
    with pytest.raises(ppgen.BadFile, match="guide of your own"):
        ppgen.load(path, line, data=LINE)
    with pytest.raises(ppgen.BadFile, match="site 'y'"):
        ppgen.load(path, line, AutoNormal, data=LINE * 2)
    with pytest.raises(TypeError, match="holds a fit"):
        ppgen.load(path)


def test_load_rejects_truncated_foreign_and_newer_files(path, monkeypatch):
    valid_bytes = (FIXTURE_DIRECTORY / "format_1" / "vae.safetensors").read_bytes()
    for content in (
        b"",
        valid_bytes[:100],
        valid_bytes[:-1],
        b"a,b\n1,2\n",
        safetensors.torch.save({"a": torch.ones(1)}),
    ):
        path.write_bytes(content)
        with pytest.raises(ppgen.BadFile, match="truncated or corrupt, or ppgen did not write it"):
            ppgen.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(storage, "VERSION", 99)
        storage.write(path, "VAE", {})
    with pytest.raises(ppgen.BadFile, match="Upgrade ppgen"):
        ppgen.load(path)


keys = st.integers() | st.text() | st.booleans()
values = st.recursive(
    keys | st.none() | st.floats(allow_nan=False),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys, inner),
    max_leaves=8,
)


@given(values)
def test_round_trip_preserves_value_types(tmp_path_factory, value):
    path = tmp_path_factory.getbasetemp() / "values"
    storage.write(path, "values", value)
    assert repr(storage.read(path)) == repr(("values", value))


def test_any_damaged_byte_is_detected(path):
    storage.write(path, "values", {"steps": 1234, "weights": torch.arange(4.0), "mask": torch.ones(3).long()})
    contents = path.read_bytes()
    for index in range(len(contents)):
        path.write_bytes(contents[:index] + bytes([contents[index] ^ 3]) + contents[index + 1 :])
        with pytest.raises(ppgen.BadFile):
            storage.read(path)


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_saving_keeps_mode_and_symbolic_link(tmp_path, path, mode):
    path.touch()
    path.chmod(mode)
    (link := tmp_path / "link").symlink_to(path)
    storage.write(link, "values", 1)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == mode and storage.read(path) == ("values", 1)


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_buffers_round_trip(tmp_path, path, layout):
    class GraphLayer(nn.Linear):
        def __init__(self):
            super().__init__(3, 3)
            self.register_buffer("adjacency", (torch.rand(3, 3) * torch.eye(3)).to_sparse(layout=layout))

        def forward(self, x):
            return super().forward(x) @ self.adjacency.to_dense()

    def make_model(layer):
        def model(x, y):
            line(x, y - pyro.module("layer", layer)(torch.ones(3)).sum())

        return model

    old, new, options = GraphLayer(), GraphLayer(), QUICK | {"compile": False}
    for _ in range(2):
        fit = ppgen.fit(
            make_model(old), AutoNormal, data=LINE, validation=0.2, checkpoint=tmp_path / "run", **options
        )
    fit.save(path)
    ppgen.load(path, make_model(new), AutoNormal, data=LINE)
    assert new.adjacency.layout == layout and torch.equal(new(torch.ones(3)), old(torch.ones(3)))
    gan = ppgen.GAN(3, generator=nn.Linear(3, 3), discriminator=nn.Sequential(old, nn.Linear(3, 1)))
    gan.fit(NUMBERS, **options).save(path)
    new = GraphLayer()
    ppgen.load(path, generator=nn.Linear(3, 3), discriminator=nn.Sequential(new, nn.Linear(3, 1)))
    assert torch.equal(new(torch.ones(3)), old(torch.ones(3)))
