"""Files and checkpoints of every format version give the results of the code that wrote them."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

import ppgen
from ppgen import storage
from ppgen.storage import VERSION
from tests import saved_cases
from tests.saved_cases import CHECKPOINT_CASES, LABEL_TABLE, SAVED_CASES

pytestmark = pytest.mark.filterwarnings("ignore::ppgen.UntrustedFitWarning")
DIRECTORIES = [Path(__file__).parent / f"fixtures/format_{version + 1}" for version in range(VERSION)]
for_each_format = pytest.mark.parametrize("directory", DIRECTORIES, ids=lambda path: path.name)


def for_each_file(suffix):
    paths = [path for directory in DIRECTORIES for path in sorted(directory.glob(f"*.{suffix}"))]
    cases = [pytest.param(path.parent, path.stem, id=f"{path.parent.name}-{path.stem}") for path in paths]
    return pytest.mark.parametrize("directory, name", cases)


def read_expected(directory, name):
    return json.loads((directory / "outputs.json").read_text())[name]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, torch.tensor(expected, dtype=actual.dtype), atol=1e-4, rtol=1e-4)


@for_each_file("safetensors")
def test_saved_file_gives_recorded_outputs(directory, name, tmp_path):
    case, expected = SAVED_CASES[name], read_expected(directory, name)
    loaded = ppgen.load(directory / f"{name}.safetensors", **case.make_load_arguments())
    assert_close(case.compute_outputs(loaded), expected)
    loaded.save(tmp_path / "copy")
    assert_close(case.compute_outputs(ppgen.load(tmp_path / "copy", **case.make_load_arguments())), expected)


@for_each_format
def test_saved_labels_keep_their_dtypes(directory):
    samples = ppgen.load(directory / "vae_labels.safetensors").sample(50, seed=0)
    grades = (
        LABEL_TABLE.grade
        if directory.name == "format_1"
        else LABEL_TABLE.grade.cat.remove_categories("unused")
    )
    assert samples.dtypes.to_dict() == LABEL_TABLE.assign(grade=grades).dtypes.to_dict()
    assert not samples.isna().any(axis=None)


@for_each_file("checkpoint")
def test_resumed_checkpoint_matches_uninterrupted_run(directory, name, tmp_path):
    case, expected = CHECKPOINT_CASES[name], read_expected(directory, f"{name}.checkpoint")
    resumed = case.run(shutil.copy(directory / f"{name}.checkpoint", tmp_path))
    resumed_step = int(re.search(r"resumed from step (\d+)", str(resumed))[1])
    assert case.interrupt_step <= resumed_step < len(expected["losses"]) - 10
    assert_close(resumed.losses, expected["losses"])
    assert_close(case.compute_outputs(resumed), expected["outputs"])


@for_each_format
def test_files_load_when_modules_are_reached_in_another_order(directory, tmp_path, monkeypatch):
    make_program = saved_cases.make_batch_norm_program

    def make_nested_program():
        program = make_program()
        model = program["model"]
        return program | {"model": lambda x: model(x)}  # the decoder is found after the encoder

    loaded = ppgen.load(directory / "fit_batch_norm.safetensors", **make_nested_program())
    assert_close(saved_cases.draw_latents(loaded), read_expected(directory, "fit_batch_norm"))
    monkeypatch.setattr(saved_cases, "make_batch_norm_program", make_nested_program)
    test_resumed_checkpoint_matches_uninterrupted_run(directory, "fit_batch_norm", tmp_path)


@for_each_format
@pytest.mark.parametrize("name", ["fit_batch_norm", "vae"])
@pytest.mark.parametrize("suffix", ["safetensors", "checkpoint"])
def test_stored_tensor_without_target_raises(directory, name, suffix, tmp_path):
    kind, contents = storage.read(directory / f"{name}.{suffix}")
    section = contents["stages"]["training"] if "stages" in contents else contents
    state = section.get("state", section)
    state.get("tensors", state)["orphan"] = torch.zeros(2)
    storage.write(path := tmp_path / "edited", kind, contents)
    with pytest.raises(ppgen.BadFile, match="orphan"):
        if suffix == "checkpoint":
            CHECKPOINT_CASES[name].run(path)
        else:
            ppgen.load(path, **SAVED_CASES[name].make_load_arguments())


@pytest.mark.parametrize(
    "changes",
    [
        {"model": saved_cases.eight_schools.model},
        {"model": saved_cases.standard_normal, "data": None},  # needs no flow stage
        {"data": saved_cases.SCHOOLS | {"y": saved_cases.SCHOOLS["y"] + 1}},
        {"method": "hmc"},
    ],
    ids=["layout", "gaussian", "data", "method"],
)
def test_format_1_checkpoint_of_another_automatic_fit_raises(changes, tmp_path):
    original = DIRECTORIES[0] / "automatic_non_centred.checkpoint"
    path = Path(shutil.copy(original, tmp_path))
    arguments = {"model": saved_cases.centred_schools, "data": saved_cases.SCHOOLS, "steps": None}
    with pytest.raises(ppgen.BadFile, match="another run"):
        ppgen.fit(**saved_cases.QUICK | arguments | changes, checkpoint=path)
    assert path.read_bytes() == original.read_bytes()
