import copy
import typing

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.functional import softplus

import ppgen
from ppgen.families.gan import Loss

FIT_OPTIONS = {"seed": 0, "progress": False, "compile": "replay"}


class FixedGenerator(nn.Module):
    """A generator without parameters."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, z):
        return self.function(z)


def make_clusters(rows):
    return torch.randn(rows, 2) * 0.2 + 3 * torch.randint(2, (rows, 2))


@pytest.mark.parametrize("loss", ["minimax", "non_saturating"])
def test_discriminator_converges_to_density_ratio(loss):
    discriminator = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))
    gan = ppgen.GAN(
        1, loss=loss, generator=FixedGenerator(lambda z: 1 + 0.7 * z), discriminator=discriminator
    )
    gan.fit(torch.randn(20_000, 1), steps=800, lr=0.03, validation=None, **FIT_OPTIONS)
    u = torch.linspace(-1, 2, 13)
    real, fake = (torch.distributions.Normal(*moments).log_prob(u).exp() for moments in ((0, 1), (1, 0.7)))
    torch.testing.assert_close(
        discriminator(u[:, None]).sigmoid()[:, 0], real / (real + fake), atol=0.05, rtol=0
    )


@pytest.mark.parametrize("loss", typing.get_args(Loss))
def test_gradients_match_reference_losses(loss, float64):
    x = torch.randn(16, 3)
    gan = ppgen.GAN(4, loss=loss, components=1, hidden=(8,)).fit(x, steps=3, validation=None, **FIT_OPTIONS)
    generator, discriminator = copy.deepcopy(gan.generator), copy.deepcopy(gan.discriminator)
    torch.manual_seed(1)
    gan._compute_loss({"rows": [x]}, 1.0).backward()

    def compute_input_gradients(points):
        points = points.detach().requires_grad_()
        return torch.autograd.grad(discriminator(points).sum(), points, create_graph=True)[0]

    torch.manual_seed(1)
    data, generated = gan._standardize_rows(x), generator(torch.randn(16, 4))
    real, fake = discriminator(data), discriminator(generated)
    if loss == "wasserstein":
        interpolated_gradients = compute_input_gradients(data.lerp(generated, torch.rand(16, 1)))
        losses = (
            (fake - real).mean() + gan.penalty * (interpolated_gradients.norm(dim=1) - 1).square().mean(),
            -fake,
        )
    elif loss == "relativistic":
        r1, r2 = (compute_input_gradients(points).square().sum(1).mean() for points in (data, generated))
        losses = softplus(fake - real).mean() + gan.penalty / 2 * (r1 + r2), softplus(real - fake)
    else:
        value = real.sigmoid().log() + (1 - fake.sigmoid()).log()
        losses = -value, value if loss == "minimax" else -fake.sigmoid().log()
    for network, reference, reference_loss in zip(
        (gan.discriminator, gan.generator), (discriminator, generator), losses, strict=True
    ):
        expected = torch.autograd.grad(reference_loss.mean(), list(reference.parameters()), retain_graph=True)
        torch.testing.assert_close([p.grad for p in network.parameters()], list(expected))


def diagnose_generator(x, generate):
    """`generate` maps noise and the standardized training rows to samples."""
    rows = (x[:500] - x[:500].mean(0)) / x[:500].std(0)
    gan = ppgen.GAN(3, generator=FixedGenerator(lambda z: generate(z, rows)), discriminator=(32, 32))
    return gan.fit(x[:500], validation=x[500:], steps=150, **FIT_OPTIONS).diagnose()


def test_diagnose_reports_mode_collapse_copying_and_saturation():
    x = make_clusters(1500)

    def sample_true_distribution(z, rows):
        return (0.2 * z[:, :2] + 3 * torch.randint(2, (len(z), 2)) - x[:500].mean(0)) / x[:500].std(0)

    assert diagnose_generator(x, sample_true_distribution).ok
    assert (
        "Mode collapse"
        in diagnose_generator(x, lambda z, rows: sample_true_distribution(z, rows).abs()).advice[0]
    )
    (copying,) = diagnose_generator(
        x, lambda z, rows: rows[torch.randint(500, (len(z),))] + 1e-4 * z[:, :2]
    ).advice[-1:]
    assert "Copying" in copying
    assert "is saturated" in diagnose_generator(x, lambda z, rows: 0.1 * z[:, :2]).advice[-1]


def test_samples_depend_on_label():
    y = torch.randint(2, (2000,))
    x = 100 + torch.randn(2000, 2) + 8 * y[:, None]
    gan = ppgen.GAN(4, hidden=(32, 32)).fit(
        x, [("low", "high")[i] for i in y], steps=600, batch_size=64, **FIT_OPTIONS
    )
    assert gan.sample(1000, "low").mean() == pytest.approx(100, abs=1)
    assert gan.model("high", rows=1000).mean() == pytest.approx(108, abs=1)
    assert min(gan.history.validation.values()) < next(iter(gan.history.validation.values()))


def test_image_samples_stay_in_range_and_log_prob_raises():
    x = torch.randint(10, 200, (60, 8, 8), dtype=torch.uint8)
    gan = ppgen.GAN(4, network="conv", hidden=(4, 4)).fit(x, steps=10, **FIT_OPTIONS)
    samples = gan.sample(50)
    assert (
        samples.dtype is torch.uint8
        and samples.shape[1:] == (8, 8)
        and 10 <= samples.min() < samples.max() < 200
    )
    assert gan.history.backend == "graph replay" and str(ppgen.graph(gan.model)).endswith("p(z)")
    with pytest.raises(TypeError, match="defines no density"):
        gan.log_prob(x)
    with pytest.raises(TypeError, match="no KL term"):
        gan.fit(x, kl_weight=0.5)


class RecordingGenerator(nn.Linear):
    def forward(self, z, y):
        self.labels = y
        return super().forward(z)


@pytest.mark.parametrize("classes", [["a", "b", "c"], list(range(-1, 11)), [False, True]])
def test_labels_are_one_hot_classes(classes, tmp_path):
    gan = ppgen.GAN(4, generator=RecordingGenerator(4, 2), discriminator=(4,))
    gan.fit(torch.randn(120, 2), np.resize(classes[::-1], 120), steps=2, **FIT_OPTIONS).save(tmp_path / "gan")
    for model in (gan, ppgen.load(tmp_path / "gan", generator=RecordingGenerator(4, 2))):
        model.sample(len(classes), classes)
        assert torch.equal(model.average[1].labels, torch.eye(len(classes)))
        with pytest.raises(ValueError, match="99, which is not among the classes"):
            model.sample(1, 99)


def test_dataframe_labels_are_matched_by_name():
    y = pd.DataFrame({"kind": ["a", "b"] * 30})
    gan = ppgen.GAN(4, hidden=(4,)).fit(torch.randn(60, 2), y, steps=2, **FIT_OPTIONS)
    expected = gan.sample(3, "b", seed=0)
    assert not torch.equal(gan.sample(3, "a", seed=0), expected)
    for labels in ({"kind": "b"}, pd.DataFrame({"other": ["a"], "kind": ["b"]})):
        assert torch.equal(gan.sample(3, labels, seed=0), expected)


def test_one_hot_labels_resume_from_checkpoint(tmp_path):
    x, y = torch.randn(60, 2), torch.arange(60) % 12
    options = {"steps": 3, "checkpoint": tmp_path / "checkpoint", **FIT_OPTIONS}
    first, resumed = (ppgen.GAN(4, hidden=(4,)).fit(x, y, **options) for _ in range(2))
    assert "resumed from step 3" in str(resumed.history)
    assert torch.equal(resumed.sample(5, 3, seed=0), first.sample(5, 3, seed=0))
