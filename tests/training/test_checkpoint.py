import errno
import functools
import os
import random
import signal
import subprocess
import sys

import pyro
import pytest
import torch

import ppgen
from ppgen.training import checkpoint, trainer
from ppgen.training.checkpoint_file import TRAINING_STAGE, read_sections, write_sections
from ppgen.training.identity import RunIdentity
from ppgen.training.options import Options
from tests.training import jobs, normal_mean
from tests.training.normal_mean import quick_fit


def read_training_section(path):
    return read_sections(path)[0][TRAINING_STAGE]


def run_job(output_directory, name, **environment):
    command = [sys.executable, "-m", "tests.training.jobs", output_directory, name]
    return subprocess.run(command, env=os.environ | {k: str(v) for k, v in environment.items()}).returncode


def assert_bitwise_equal(first, second):
    torch.testing.assert_close((first[0].losses, first[1]), (second[0].losses, second[1]), rtol=0, atol=0)


@pytest.mark.parametrize("name, steps", [("fit_normal_mean", 1500), ("fit_gan", 200)])
def test_killed_run_resumes_bitwise(tmp_path, name, steps):
    first, second, third = sorted(random.Random(name).sample(range(1, steps - 25), 3))
    assert run_job(tmp_path, name, SIGNAL_STEP=first) == -signal.SIGKILL
    assert run_job(tmp_path, name, SIGNAL_STEP=-second) == -signal.SIGKILL
    assert list(tmp_path.glob(".*.partial"))
    assert run_job(tmp_path, name, SIGNAL_STEP=third, SIGNAL_NUMBER=int(signal.SIGTERM)) == -signal.SIGTERM
    path = tmp_path / f"{name}.checkpoint"
    assert read_training_section(path)["state"]["course"].step >= third
    resumed = getattr(jobs, name)(checkpoint=path)
    assert_bitwise_equal(resumed, getattr(jobs, name)())
    assert "resumed from step" in str(resumed[0]) and list(tmp_path.iterdir()) == [path]


def raise_sigint_at_step(patch, step):
    run_steps = trainer.Trainer._run_steps

    def run_steps_and_interrupt(self, count):
        run_steps(self, min(count, 20))
        if self.state.step >= step:
            signal.raise_signal(signal.SIGINT)

    patch.setattr(trainer.Trainer, "_run_steps", run_steps_and_interrupt)


@pytest.mark.parametrize(
    "options",
    [
        {"steps": None},
        {"steps": 200, "validation": 0.25, "kl_weight": ppgen.anneal(80)},
        {"steps": 100, "optimizer": pyro.optim.RMSprop({"lr": 0.01})},
        {"steps": 100, "seed": None},
        {"steps": 300, "compile": True},
    ],
    ids=["open-ended", "validation", "RMSprop", "no seed", "Inductor"],
)
def test_sigint_saves_and_same_call_resumes(tmp_path, monkeypatch, options):
    path, handler = tmp_path / "run", signal.getsignal(signal.SIGINT)
    with monkeypatch.context() as patch:
        raise_sigint_at_step(patch, 60)
        assert not jobs.fit_normal_mean(checkpoint=path, **options)[0].finished
    assert signal.getsignal(signal.SIGINT) is handler
    uninterrupted = jobs.fit_normal_mean(
        **options | {"seed": read_training_section(path)["identity"]["seed"]}
    )
    assert_bitwise_equal(jobs.fit_normal_mean(checkpoint=path, **options), uninterrupted)
    assert_bitwise_equal(
        jobs.fit_normal_mean(checkpoint=path, **options), uninterrupted
    )  # from the finished checkpoint


def test_mismatched_run_raises_and_preserves_file(tmp_path, monkeypatch):
    path = tmp_path / "run"
    jobs.fit_normal_mean(checkpoint=path, steps=20)
    original_bytes = path.read_bytes()
    for name, change in {"data": {"data": jobs.Y + 1}, "lr": {"lr": 0.5}, "seed": {"seed": 1}}.items():
        with pytest.raises(ppgen.BadFile, match=f"differ in {name}"):
            jobs.fit_normal_mean(checkpoint=path, steps=20, **change)
    monkeypatch.setattr(jobs, "model", pyro.poutine.scale(jobs.model, 2.0))
    with pytest.raises(ppgen.BadFile, match="differ in the model"):
        jobs.fit_normal_mean(checkpoint=path, steps=20)
    with pytest.raises(ppgen.BadFile, match="Repeat the fit"):
        ppgen.load(path)
    assert path.read_bytes() == original_bytes


def test_full_disk_preserves_last_checkpoint(tmp_path, monkeypatch):
    path, saves = tmp_path / "run", []

    def fail_after_four_saves(file):
        saves.append(file)
        if len(saves) > 4:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="No space"):
        patch.setattr(checkpoint, "SAVE_INTERVAL_SECONDS", 0)
        patch.setattr(os, "fsync", fail_after_four_saves)
        unsaved = jobs.fit_normal_mean(checkpoint=path, steps=400)
    assert list(tmp_path.iterdir()) == [path] and read_training_section(path)["state"]["course"].step > 0
    assert_bitwise_equal(jobs.fit_normal_mean(checkpoint=path, steps=400), unsaved)


def test_changed_validation_data_raises(tmp_path):
    options = {"checkpoint": tmp_path / "run", "steps": 5, "compile": False}
    jobs.fit_normal_mean(validation=jobs.Y, **options)
    with pytest.raises(ppgen.BadFile, match="differ in validation data"):
        jobs.fit_normal_mean(validation=jobs.Y + 1, **options)


@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda value: pyro.optim.Adam(lambda name: {"lr": value}),
        lambda value: pyro.optim.SGD({"lr": 1e-3}, lambda module, name: {"clip_norm": value}),
        lambda value: lambda parameters: torch.optim.SGD(parameters, momentum=value),
    ],
    ids=["arguments", "clipping", "constructor"],
)
def test_changed_callable_optimizer_settings_raise(tmp_path, make_optimizer):
    options = {"checkpoint": tmp_path / "run", "steps": 5, "compile": False}
    first, resumed = (jobs.fit_normal_mean(optimizer=make_optimizer(0.1), **options) for _ in range(2))
    assert_bitwise_equal(first, resumed)
    with pytest.raises(ppgen.BadFile, match="differ in optimizer settings"):
        jobs.fit_normal_mean(optimizer=make_optimizer(0.2), **options)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_changed_prior_raises_when_likelihood_dominates(tmp_path, monkeypatch, is_streamed):
    monkeypatch.setattr("ppgen.data.streams.WINDOW_BYTES", 4000)
    y = torch.randn(20_000)
    data = [(batch,) for batch in y.split(500)] if is_streamed else y
    options = {"data": data, "checkpoint": tmp_path / "run", "steps": 7, "compile": False}

    def fit_with_prior(prior_sd):
        return quick_fit(functools.partial(normal_mean.model, prior_sd=prior_sd), **options)

    assert torch.equal(fit_with_prior(10.0).losses, fit_with_prior(10.0).losses)
    with pytest.raises(ppgen.BadFile, match="differ in the model"):
        fit_with_prior(100.0)


def test_changed_stream_of_family_raises(tmp_path, monkeypatch):
    monkeypatch.setattr("ppgen.data.streams.WINDOW_BYTES", 400)
    batch = torch.randn(20, 2)
    options = {"checkpoint": tmp_path / "run", "steps": 3, "seed": 0, "compile": False, "progress": False}
    ppgen.VAE(1, hidden=(4,)).fit([(batch,)] * 10, **options)
    with pytest.raises(ppgen.BadFile, match="differ in streamed data"):
        ppgen.VAE(1, hidden=(4,)).fit([(batch + 1,)] * 10, **options)


def test_stages_share_one_file(tmp_path):
    def open_stage(stage, value, seed=3, offset=0):
        options = Options(checkpoint=tmp_path / "run", seed=seed, steps=value, stages=["first"])
        return checkpoint.Checkpointer(RunIdentity(options, {"data": [torch.tensor(value + offset)]}), stage)

    for stage, value in (("first", 1), ("second", 2)):
        checkpointer = open_stage(stage, value)
        assert checkpointer.stored_state is None
        checkpointer.save(lambda value=value: {"value": value})
    assert open_stage("first", 1).stored_state == {"value": 1}
    assert open_stage("second", 2).stored_state == {"value": 2}
    assert Options(checkpoint=tmp_path / "run").with_shared_seed().seed == 3
    with pytest.raises(ppgen.BadFile, match="differ in data"):
        open_stage("first", 1, offset=1)
    with pytest.raises(ppgen.BadFile, match="differ in seed"):
        open_stage("second", 2, seed=4)
    with pytest.raises(ppgen.BadFile, match="differ in the guide or the method"):
        open_stage("third", 1)


@pytest.mark.parametrize("guides", [(None, normal_mean.guide), (normal_mean.guide, None)])
def test_checkpoint_of_other_stages_raises(tmp_path, guides):
    options = {"data": jobs.Y, "checkpoint": tmp_path / "run", "steps": 1, "compile": False}
    quick_fit(guide=guides[0], **options)
    with pytest.raises(ppgen.BadFile, match="differ in the guide or the method"):
        quick_fit(guide=guides[1], **options)


def test_stored_tensor_without_target_raises(tmp_path):
    options = {"checkpoint": tmp_path / "run", "steps": 5, "compile": False}
    jobs.fit_normal_mean(**options)
    section = read_training_section(tmp_path / "run")
    tensors = section["state"]["tensors"]
    tensors["renamed"] = tensors.pop("AutoNormal.locs.mean")
    write_sections(tmp_path / "run", {TRAINING_STAGE: section})
    with pytest.raises(ppgen.BadFile, match="'renamed'"):
        jobs.fit_normal_mean(**options)


def test_resume_creates_parameter_of_rare_branch(tmp_path):
    def model(y):
        has_offset = torch.rand(()) < 0.05
        normal_mean.model(y - pyro.param("offset", torch.tensor(0.0)) if has_offset else y)

    options = {"data": jobs.Y, "checkpoint": tmp_path / "run", "steps": 100, "compile": False}
    first, resumed = (quick_fit(model, **options) for _ in range(2))
    assert "resumed from step 100" in str(resumed.history)
    assert first.params["offset"] != 0 and first.params == resumed.params
