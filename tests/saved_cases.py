"""Small fits that cover everything ppgen stores, each with outputs that a loaded copy must reproduce.

`python -m tests.saved_cases DIRECTORY` writes the fixtures of a new format version. It adds the files that
DIRECTORY lacks, except for `FORMAT_1_ONLY`, and never replaces one.
The cases use only the public API.
"""

import json
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pyro.distributions.transforms as transforms
import torch
from pyro.infer.autoguide import AutoIAFNormal, AutoNormal
from torch import nn
from tqdm.auto import tqdm

import ppgen
from models import eight_schools

QUICK = {"seed": 0, "progress": False, "compile": "replay", "device": "cpu", "steps": 8}
WAVE = np.sin(np.arange(60.0))
NUMBERS = pd.DataFrame({"a": WAVE, "b": np.cos(np.arange(60.0) ** 2), "n": np.arange(60) % 17})
KINDS = pd.Series(["up" if value > 0 else "down" for value in WAVE], dtype="category")
TABLE = NUMBERS.assign(kind=KINDS, flag=WAVE > 0.5)
LINE = NUMBERS.rename(columns={"a": "x", "b": "y"})
SCHOOLS = {"sigma": np.array([15.0, 10, 16, 11]), "y": np.array([28.0, 8, -3, 7])}
ARRAY = torch.tensor(NUMBERS.to_numpy(), dtype=torch.float32) / torch.tensor([1, 1, 10])
IMAGES = (torch.arange(60 * 16) ** 2 % 251).to(torch.uint8).view(60, 4, 4)
CODES = torch.arange(60) % 4
COLORS = np.array(["red", "green", "blue", "amber"], dtype=object)[CODES]
PARTIAL_COLORS = np.where(np.arange(60) % 3, COLORS, "unknown")
DATES = pd.Series(pd.to_datetime("2020-01-01") + pd.to_timedelta(CODES.numpy(), "D"))
LABEL_TABLE = pd.DataFrame(
    {
        "interval": pd.cut(WAVE, [-1, -0.5, 0.5, 1]),
        "date": DATES.astype("category"),
        "grade": pd.Categorical(COLORS, ["green", "amber", "red", "blue", "unused"], ordered=True),
        "text": COLORS,
        "year": 2000 + np.arange(60) % 3,
        "nullable": pd.array(np.where(WAVE > 0.9, None, np.arange(60) % 17), dtype="Int64"),
        7: WAVE.astype("float32"),
    }
)
LIKELIHOODS = {"a": "gaussian", "n": "counts", "kind": "categorical", "flag": "bernoulli", "grey": "pixels"}
LIKELIHOOD_TABLE = TABLE.assign(grey=IMAGES[:, 1, 1].numpy())


def line(x, y, padding=None):
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
    noise = pyro.param("noise", torch.tensor(1.0), constraint=dist.constraints.positive)
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(slope * x, noise), obs=y)


def centred_schools(y, sigma):
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(pyro.sample("theta", dist.Normal(mu, tau)), sigma), obs=y)


def standard_normal():
    pyro.sample("z", dist.Normal(torch.zeros(4), 1.0).to_event(1))


def make_batch_norm_network(input_size, output_size):
    return nn.Sequential(nn.Linear(input_size, 4, bias=False), nn.BatchNorm1d(4), nn.Linear(4, output_size))


def make_batch_norm_program():
    """A model and guide with equally named buffers in two networks, and a layer that Pyro does not know."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        encoder, decoder = make_batch_norm_network(3, 2), make_batch_norm_network(2, 3)
        frozen = nn.Linear(3, 3).requires_grad_(False)

    def model(x):
        pyro.module("decoder", decoder)
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Normal(torch.zeros(2), 1.0).to_event(1))
            mean = decoder(z.reshape(-1, 2)).reshape(*z.shape[:-1], 3)
            pyro.sample("x", dist.Normal(mean, 0.5).to_event(1), obs=x)

    def guide(x):
        pyro.module("encoder", encoder)
        with pyro.plate("rows", len(x)):
            pyro.sample("z", dist.Normal(encoder(frozen(x)), 0.5).to_event(1))

    return {"model": model, "guide": guide, "data": ARRAY}


def make_transforms():
    return [transforms.permute(3), transforms.affine_autoregressive(3, [4]), transforms.batchnorm(3)]


def make_gan_networks():
    return {"generator": make_batch_norm_network(4, 3), "discriminator": nn.Linear(3, 1)}


def make_prior():
    return ppgen.FlowDistribution(2, layers=2, hidden=(4,), bins=3)


def make_flow(kind=None, **options):
    bins = {} if kind and kind.startswith("affine") else {"bins": 3}
    return ppgen.Flow(kind, layers=2, hidden=(4,), **bins, **options)


class LargeStream:
    """Batches of `arrays`, each padded so that the stream is too large for ppgen to hold in memory."""

    def __init__(self, *arrays):
        self.arrays = arrays

    def __iter__(self):
        padding = torch.zeros(1, 1).expand(1, 1 << 23)
        return ((*(array[start : start + 20] for array in self.arrays), padding) for start in (0, 20, 40))


def concatenate(*values):
    return torch.cat([torch.tensor(np.asarray(value)).double().flatten() for value in values])


def draw_latents(fit):
    draws = fit.sample(2, resample=False, seed=0)
    return concatenate(*(draws[name].flatten()[:6] for name in sorted(draws)))


def apply_guide_flow(fit):
    """The guide's transform at fixed noise, which depends on no random stream."""
    flow = fit.guide.flow
    return flow.from_noise(torch.linspace(-1, 1, flow.features, dtype=torch.float64))[0].detach()


def apply_generator(gan):
    conditioned = pyro.poutine.condition(gan.model, {"z": torch.linspace(-1, 1, 4).expand(2, 4)})
    return conditioned(["up", "down"], rows=2)


def evaluate_autoencoder(data):
    return lambda model: concatenate(model.encode(data[:3]), model.elbo(data[:10]))


def evaluate_flow(*data):
    return lambda flow: flow.log_prob(*(part[:4] for part in data))


def evaluate_gan(*labels):
    return lambda gan: concatenate(gan.sample(4, *(part[:4] for part in labels), seed=0))


class SavedCase(NamedTuple):
    fit: Callable[[], Any]
    compute_outputs: Callable[[Any], torch.Tensor]
    make_load_arguments: Callable[[], dict] = dict
    #: The label that a round-trip test passes to `sample`.
    context: tuple = ()


def make_fit_case(make_arguments, compute_outputs=draw_latents, **options):
    return SavedCase(
        lambda: ppgen.fit(**make_arguments(), **QUICK | options), compute_outputs, make_arguments
    )


def make_vae_case(data, **options):
    return SavedCase(
        lambda: ppgen.VAE(2, hidden=(4,), **options).fit(data, **QUICK), evaluate_autoencoder(data)
    )


def make_flow_case(kind, *data, **options):
    return SavedCase(lambda: make_flow(kind, **options).fit(*data, **QUICK), evaluate_flow(*data))


def make_gan_case(x, *labels, **options):
    return SavedCase(
        lambda: ppgen.GAN(4, hidden=(4,), **options).fit(x, *labels, **QUICK, batch_size=16),
        evaluate_gan(*labels),
    )


def interrupt_at(interrupt_step):
    """Send SIGINT from the progress bar once it has reached `interrupt_step`."""
    step_counts = []

    def update(_, step_count):
        step_counts.append(step_count)
        if sum(step_counts) >= interrupt_step:
            signal.raise_signal(signal.SIGINT)

    return mock.patch.object(tqdm, "update", update)


def fit_short_chains():
    """An interrupted run stores the same classes as a finished one, with far fewer draws."""
    with interrupt_at(200):
        return ppgen.fit(line, data=LINE, method="hmc", chains=2, **QUICK | {"steps": None})


def make_schools_arguments(guide):
    return lambda: {"model": eight_schools.model, "guide": guide, "data": SCHOOLS}


SAVED_CASES = {
    "fit": make_fit_case(
        lambda: {"model": line, "guide": AutoNormal, "data": LINE},
        lambda fit: torch.stack([fit.params["noise"], fit.guide.median()["slope"]]),
        validation=0.2,
    ),
    "fit_batch_norm": make_fit_case(make_batch_norm_program, batch_size=20),
    "fit_random_masks": make_fit_case(lambda: {"model": standard_normal, "guide": AutoIAFNormal}),
    "automatic": make_fit_case(make_schools_arguments("flow"), apply_guide_flow, steps=60),
    "automatic_low_rank": make_fit_case(make_schools_arguments("low_rank")),
    "automatic_batches": make_fit_case(lambda: {"model": line, "data": LINE}, batch_size=20),
    "hmc": SavedCase(
        fit_short_chains,
        lambda fit: concatenate(fit.sample(6, seed=0)["slope"]),
        lambda: {"model": line, "data": LINE},
    ),
    "vae": SavedCase(
        lambda: ppgen.VAE(2, hidden=(4,)).fit(TABLE, **QUICK), lambda vae: vae.encode(TABLE[:3])
    ),
    "vae_flows": make_vae_case(ARRAY, prior="flow", posterior="flow"),
    "vae_flow_posterior": make_vae_case(ARRAY, posterior="flow"),
    "vae_likelihoods": make_vae_case(LIKELIHOOD_TABLE, likelihood=LIKELIHOODS),
    "vae_labels": make_vae_case(LABEL_TABLE),
    "vae_conv": make_vae_case(IMAGES, network="conv"),
    "vae_binarized": make_vae_case(IMAGES, likelihood="bernoulli", objective="closed_form", free_bits=0.1),
    "vae_categorical_array": make_vae_case(IMAGES.long() % 3, likelihood="categorical"),
    "vae_own_modules": SavedCase(
        lambda: ppgen.VAE(encoder=make_batch_norm_network(3, 4), decoder=(), prior=make_prior()).fit(
            ARRAY, **QUICK
        ),
        evaluate_autoencoder(ARRAY),
        lambda: {"encoder": make_batch_norm_network(3, 4), "prior": make_prior()},
    ),
    "conditional": SavedCase(
        lambda: ppgen.ConditionalVAE(2, hidden=(2,)).fit(NUMBERS, KINDS, **QUICK),
        lambda model: model.predict_proba(NUMBERS[:3]),
    ),
    "conditional_unlabelled": SavedCase(
        lambda: ppgen.ConditionalVAE(2, hidden=(2,)).fit(
            ARRAY, PARTIAL_COLORS, unlabelled="unknown", **QUICK
        ),
        lambda model: concatenate(model.log_prob(ARRAY[:4], COLORS[:4], 5), model.sample(2, "red", seed=0)),
    ),
    "flow": SavedCase(
        lambda: make_flow().fit(NUMBERS, KINDS, **QUICK),
        lambda flow: flow.to_noise(NUMBERS[:3], KINDS[:3]),
        context=("up",),
    ),
    "flow_affine_coupling": make_flow_case("affine_coupling", ARRAY[:, :2], ARRAY[:, 2:]),
    "flow_spline_coupling": make_flow_case("spline_coupling", NUMBERS, LABEL_TABLE[["interval", "date", 7]]),
    "flow_fast_sample": make_flow_case("affine_autoregressive", ARRAY.double().exp() ** 3, fast="sample"),
    "flow_images": make_flow_case("affine_coupling", IMAGES, CODES),
    "flow_own_transforms": SavedCase(
        lambda: ppgen.Flow(transforms=make_transforms()).fit(ARRAY, **QUICK),
        evaluate_flow(ARRAY),
        lambda: {"transforms": make_transforms()},
    ),
    "gan": SavedCase(
        lambda: ppgen.GAN(4, hidden=(4,)).fit(NUMBERS, KINDS, **QUICK), apply_generator, context=("up",)
    ),
    "gan_images": make_gan_case(IMAGES, network="conv", loss="wasserstein", components=1),
    "gan_string_labels": make_gan_case(NUMBERS, COLORS, components=5),
    "gan_integer_labels": make_gan_case(ARRAY, torch.arange(60) % 15, loss="non_saturating"),
    "gan_own_modules": SavedCase(
        lambda: ppgen.GAN(4, **make_gan_networks()).fit(ARRAY, **QUICK), evaluate_gan(), make_gan_networks
    ),
}


class CheckpointCase(NamedTuple):
    #: Takes the options of `ppgen.fit`.
    fit: Callable[..., Any]
    compute_outputs: Callable[[Any], torch.Tensor]
    steps: int | None = 60
    #: The fixture is written at the first progress update from this step on.
    interrupt_step: int = 25

    def run(self, checkpoint=None):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return self.fit(**QUICK | {"steps": self.steps, "checkpoint": checkpoint})


def bind_fit(*args, **kwargs):
    return lambda **options: ppgen.fit(*args, **kwargs, **options)


def bind_family(make_family, *args, **kwargs):
    return lambda **options: make_family().fit(*args, **kwargs, **options)


CHECKPOINT_CASES = {
    "fit": CheckpointCase(
        bind_fit(line, AutoNormal, data=LINE, batch_size=16, validation=0.2, kl_weight=ppgen.anneal(10)),
        draw_latents,
    ),
    # The validation data is shifted, so that the best parameters are those held in the checkpoint.
    "fit_batch_norm": CheckpointCase(
        lambda **options: ppgen.fit(
            **make_batch_norm_program(), batch_size=20, validation=-ARRAY[:20] - 2, **options
        ),
        draw_latents,
    ),
    "fit_rmsprop": CheckpointCase(
        bind_fit(line, AutoNormal, data=LINE, optimizer=pyro.optim.RMSprop({"lr": 0.01, "momentum": 0.5})),
        draw_latents,
    ),
    "fit_stream": CheckpointCase(bind_fit(line, AutoNormal, data=LargeStream(*ARRAY.T[:2])), draw_latents),
    "automatic_flow": CheckpointCase(bind_fit(line, "flow", data=LINE), draw_latents, 80),
    # Format 1 non-centres theta and then trains a flow. The keys are not in the order of the signature.
    "automatic_non_centred": CheckpointCase(bind_fit(centred_schools, data=SCHOOLS), apply_guide_flow, None),
    "automatic_batches": CheckpointCase(bind_fit(line, data=LINE, batch_size=20), draw_latents),
    "vae": CheckpointCase(bind_family(lambda: ppgen.VAE(2, hidden=(4,)), TABLE), evaluate_autoencoder(TABLE)),
    "vae_flows": CheckpointCase(
        bind_family(
            lambda: ppgen.VAE(hidden=(4,), prior=make_prior(), posterior="flow"),
            ARRAY[:, :2],
            validation=None,
        ),
        evaluate_autoencoder(ARRAY[:, :2]),
    ),
    "conditional": CheckpointCase(
        bind_family(
            lambda: ppgen.ConditionalVAE(2, hidden=(2,)),
            ARRAY,
            PARTIAL_COLORS,
            unlabelled="unknown",
            validation=None,
        ),
        evaluate_autoencoder(ARRAY),
    ),
    "flow_early_stopping": CheckpointCase(
        bind_family(lambda: make_flow("spline_coupling"), NUMBERS, COLORS, lr=0.05),
        evaluate_flow(NUMBERS, COLORS),
        steps=None,
        interrupt_step=150,
    ),
    "flow_stream": CheckpointCase(
        bind_family(make_flow, LargeStream(ARRAY, CODES)), evaluate_flow(ARRAY, CODES)
    ),
    "gan": CheckpointCase(
        bind_family(lambda: ppgen.GAN(4, hidden=(4,)), NUMBERS, COLORS), evaluate_gan(COLORS)
    ),
    "gan_images": CheckpointCase(
        bind_family(lambda: ppgen.GAN(4, hidden=(4,), components=1), IMAGES), evaluate_gan()
    ),
}


#: Large fixtures whose stored classes and keys the other cases cover, and stages that only format 1 runs.
FORMAT_1_ONLY = {
    "vae_flows.safetensors",
    "conditional_unlabelled.safetensors",
    "gan_images.safetensors",
    "automatic_batches.checkpoint",
    "automatic_non_centred.checkpoint",
    "conditional.checkpoint",
    "flow_early_stopping.checkpoint",
    "flow_stream.checkpoint",
    "gan_images.checkpoint",
    "vae_flows.checkpoint",
}


def write_checkpoint(case, path):
    with interrupt_at(case.interrupt_step):
        assert not case.run(path).history.finished


def write_fixtures(directory):
    directory.mkdir(exist_ok=True)
    outputs_path = directory / "outputs.json"
    outputs = json.loads(outputs_path.read_text()) if outputs_path.exists() else {}
    for name, case in SAVED_CASES.items():
        if not (path := directory / f"{name}.safetensors").exists() and path.name not in FORMAT_1_ONLY:
            fitted = case.fit()
            fitted.save(path)
            outputs[name] = case.compute_outputs(fitted).tolist()
    for name, case in CHECKPOINT_CASES.items():
        if not (path := directory / f"{name}.checkpoint").exists() and path.name not in FORMAT_1_ONLY:
            write_checkpoint(case, path)
            uninterrupted = case.run()
            outputs[path.name] = {
                "losses": uninterrupted.losses.tolist(),
                "outputs": case.compute_outputs(uninterrupted).tolist(),
            }
    outputs_path.write_text(json.dumps(outputs) + "\n")


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]))
