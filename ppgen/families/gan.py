"""A generative adversarial network: x = G(z), z ~ p(z), trained against a discriminator D."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NoReturn, Self, get_args

import numpy as np
import pyro
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from ppgen.data.tensors import is_pandas
from ppgen.data.validation import check_argument, check_choice, check_integer
from ppgen.diagnostics import family_plots
from ppgen.diagnostics.sample_quality import SampleQuality, estimate_knn_divergence
from ppgen.families.datasets import ROW_LIMITS, Tensors
from ppgen.families.family import check_networks
from ppgen.families.numeric import NumericFamily
from ppgen.families.objective import Batches
from ppgen.locking import synchronize_methods
from ppgen.nn.gan_networks import MAX_LOW_DIM_FEATURES, Discriminator, Generator, LatentPrior
from ppgen.nn.networks import Network
from ppgen.storage import stored_attributes
from ppgen.tables.context import ContextCodec, LabelCodec
from ppgen.training.adam import AdamConfig
from ppgen.training.options import Options
from ppgen.training.source import Source

Loss = Literal["minimax", "non_saturating", "wasserstein", "relativistic"]

#: Each maps D's logits on real and generated rows to the discriminator's loss and the generator's.
_ADVERSARIAL_LOSSES: dict[str, Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]] = {
    "minimax": lambda real, fake: (softplus(-real) + softplus(fake), -softplus(fake)),
    "non_saturating": lambda real, fake: (softplus(-real) + softplus(fake), softplus(-fake)),
    "wasserstein": lambda real, fake: (fake - real, -fake),
    "relativistic": lambda real, fake: (softplus(fake - real), softplus(real - fake)),
}


@dataclass(frozen=True)
class _GANConfig:
    #: The default limit on the prior's components, which exceeds the mode count of most narrow data.
    max_components: int = 256
    #: Fewer rows per component would let the prior memorize the data.
    min_rows_per_component: int = 20
    #: Decaying instance noise gives gradients to components far from any mode: its initial scale,
    instance_noise_scale: float = 0.5
    #: and its time constant in steps.
    instance_noise_steps: int = 1000
    #: The weight average covers about the last 1/20 of the steps, so its window grows with the run.
    average_rate: int = 20
    #: Above this AUC the discriminator saturates, and the generator's gradient vanishes.
    max_discriminator_auc: float = 0.98


_CONFIG = _GANConfig()


@synchronize_methods
@stored_attributes(prior="noise", update_count="updates")
class GAN(NumericFamily):
    """A generator of rows of numbers or of images, as the Pyro program `model`.

    Args:
        latent: The size of z.
        loss: "minimax" or "non_saturating" (Goodfellow et al. 2014), "wasserstein" with a gradient
            penalty (Gulrajani et al. 2017), or "relativistic" with R1 and R2 (Huang et al. 2024).
        penalty: The weight of the penalty on D's gradient. By default 0 for the first two losses, 1 for
            "wasserstein", and 0.01 per cell of a row for "relativistic".
        components: The number of Gaussians in p(z); 1 is N(0, I). By default up to 256 for narrow rows,
            unless the generator is your own.
        network: "dense", or "conv" for images.
        hidden: The widths of both networks' hidden layers.
        generator: Widths for the generator alone, or your own module from z to standardized rows.
        discriminator: Widths for the discriminator alone, or your own module from standardized rows to
            one logit each. With labels, both modules get them as a second argument: one-hot, with the
            classes in sorted order.
    """

    stored_kind = "GAN"
    _default_lr = 2e-3

    #: The moving averages of `prior` and `generator`, which produce the samples.
    average: nn.ModuleList
    update_count: Tensor

    def __init__(
        self,
        latent: int = 32,
        *,
        loss: Loss = "relativistic",
        penalty: float | None = None,
        components: int | None = None,
        network: Literal["dense", "conv"] = "dense",
        hidden: Sequence[int] | None = None,
        generator: Network = None,
        discriminator: Network = None,
    ) -> None:
        check_integer("latent", latent)
        check_choice("loss", loss, get_args(Loss))
        check_argument("penalty", penalty, penalty is None or penalty >= 0, "a non-negative number")
        if components is not None:
            check_integer("components", components)
        check_networks(network, hidden=hidden, generator=generator, discriminator=discriminator)
        super().__init__(
            latent=latent,
            loss=loss,
            penalty=penalty,
            components=components,
            network=network,
            generator=hidden if generator is None else generator,
            discriminator=hidden if discriminator is None else discriminator,
        )
        self.latent, self.loss = latent, loss

    def model(self, y: Any = None, *, rows: int = 1) -> Tensor:
        """Run the generator as a Pyro program, with the latent site "z" and the deterministic site "x".

        Args:
            y: One label for all rows, or one for each, if fitted with labels.
            rows: The number of rows.

        Returns:
            Unrounded rows in the data's units, of shape (rows, *row shape).
        """
        return self._generate_rows(rows, *self._encode_context(y, rows)).to(self._dtype)

    def fit(self, x: Any, y: Any = None, *, validation: Any = "auto", **options: Any) -> Self:
        """Train, and keep the moving average of the generator whose samples best match `validation`.

        Args:
            x: Complete rows of numbers, or images: an array, a tensor, a DataFrame, or re-iterable batches.
            y: A class label for each row: strings, integers or booleans. Floats, several columns or a
                DataFrame are a context as in `Flow.fit`.
            validation: A dataset (a pair, with labels), a fraction of the rows, or None. By default a
                tenth of the rows, up to 2,000.
            **options: The training options of `ppgen.fit`.

        Returns:
            This GAN, fitted.
        """
        return self._fit([x, y], validation, options)

    def sample(self, n: int, y: Any = None, *, seed: int | None = None) -> Any:
        """Draw rows from the generator.

        Args:
            n: The number of rows.
            y: One label for all rows, or one for each, if fitted with labels.
            seed: The seed, or None for the global generator.

        Returns:
            A DataFrame or a tensor, with the data's dtypes and units.
        """
        return self._sample_decoded(n, y, seed)

    def log_prob(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise a `TypeError` for any arguments: a GAN defines no density."""
        raise TypeError(
            "A GAN has no log_prob: its generator is not invertible, and its support may have zero volume, "
            "so it defines no density. Use a Flow or a VAE, or evaluate its samples with ppgen.compare."
        )

    def diagnose(self, x: Any = None, y: Any = None, *, seed: int | None = 0) -> SampleQuality:
        """Check for mode collapse, a saturated discriminator and copying, on up to 2,000 real rows.

        Args:
            x: Held-out rows. By default rows retained by `fit`.
            y: The labels of `x`.
            seed: The seed, or None for the global generator.

        Returns:
            The sample metrics, the discriminator's AUC, and advice.
        """
        with self._enter_evaluation(seed):
            quality, (real, *context), samples = self._evaluate_samples(x, y)
            features = self._get_context_features(*context)
            logits = [self._run_discriminator(self._standardize_rows(r), features) for r in (real, samples)]
            auc = float((logits[0][:, None] > logits[1]).double().mean())
        advice = [*self.history.advice, *quality.advice]
        if auc > _CONFIG.max_discriminator_auc:
            advice.append(
                f"The discriminator is saturated: it ranks a real row above a sample in {auc:.0%} of pairs, "
                "so the generator's gradient is weak. Raise penalty=, or make the discriminator smaller."
            )
        return replace(quality, advice=tuple(advice), family_statistics={"discriminator's AUC": auc})

    def plot(self, x: Any = None, y: Any = None, *, seed: int | None = 0) -> Any:
        """Plot samples beside real rows.

        Args:
            x: Real rows. By default rows retained by `fit`.
            y: The labels of `x`.
            seed: The seed, or None for the global generator.

        Returns:
            A matplotlib Figure.
        """
        with self._enter_evaluation(seed):
            real, samples = self._get_plot_data(x, y)
        return family_plots.plot_samples(self.schema, real[0], {"samples": samples})

    def _format_summary(self) -> str:
        return f"{self.latent} latents, {self.loss} loss, penalty {self.penalty:g}"

    def _fit_codecs(self, *data: Any, **codec_options: Any) -> None:
        super()._fit_codecs(*data)
        (x, y), context = data, self.context_codec
        # A DataFrame is matched by column name, and format 1 encoded all labels as a context.
        is_context = is_pandas(y, "DataFrame") or self._resumes_format_1
        if not is_context and isinstance(context, ContextCodec) and context.is_class_label:
            self.context_codec = LabelCodec.fit(y)
        is_builtin = not isinstance(self._config["generator"], nn.Module)
        is_mixture = is_builtin and self.codec.schema.size <= MAX_LOW_DIM_FEATURES
        default_count = min(_CONFIG.max_components, max(1, np.shape(x)[0] // _CONFIG.min_rows_per_component))
        self._component_count = self._config["components"] or (default_count if is_mixture else 1)

    def _train_networks(self, sources: dict[str, Source], validation_rows: Tensors, options: Options) -> None:
        super()._train_networks(sources, validation_rows, options)
        self._online_networks.load_state_dict(self.average.state_dict())

    @property
    def _online_networks(self) -> nn.ModuleList:
        """The networks that the optimizer updates, in the order of `average`."""
        return nn.ModuleList([self.prior, self.generator])

    def _build_networks(self, sample: Tensors) -> None:
        config, limits = self._config, self.codec.column_range
        shape, size = self.schema.shape, self.schema.size
        context_size = self._fit_features(sample, use_asinh=not isinstance(config["generator"], nn.Module))
        default_penalty = {"wasserstein": 1.0, "relativistic": 0.01 * size}.get(self.loss, 0.0)
        self.penalty: float = default_penalty if config["penalty"] is None else config["penalty"]
        is_conv = config["network"] == "conv"
        default_widths = (32, 64) if is_conv else (128, 128) if size <= 128 else (256, 256)
        specs = config["generator"], config["discriminator"]
        generator, discriminator = (default_widths if spec is None else spec for spec in specs)
        if not isinstance(generator, nn.Module):
            bounds = torch.stack([limits.minimum.min(), limits.maximum.max()]).repeat_interleave(size)
            is_bounded = limits.is_pixels and limits.step.all()
            output_range = self.codec.to_features(bounds.view(2, *shape), self._dtype) if is_bounded else None
            generator = Generator(shape, self.latent + context_size, generator, is_conv, output_range)
        if not isinstance(discriminator, nn.Module):
            discriminator = Discriminator(shape, context_size, discriminator, is_conv)
        self.generator, self.discriminator = generator, discriminator
        points = self.codec.to_features(sample[0], self._dtype)
        self.prior = LatentPrior(self.latent, self._component_count, points)
        self.average = copy.deepcopy(self._online_networks).requires_grad_(False)
        self.register_buffer("update_count", torch.zeros(()))

    def _apply_defaults(self, options: Options, row_count: int) -> Options:
        """Fix the step count in advance, because adversarial losses do not measure convergence."""
        max_steps = 10_000 if self.schema.size <= MAX_LOW_DIM_FEATURES else 20_000
        steps = options.steps or (None if options.epochs else min(max_steps, max(4000, row_count // 2)))
        options = replace(options, steps=steps, batch_size=options.batch_size or 128)
        return super()._apply_defaults(options, row_count)

    def _get_adam_config(self, parameter: Tensor, options: Options, epoch_steps: float) -> AdamConfig | None:
        """Momentum causes oscillation, and a high generator learning rate moves components off modes."""
        is_slow = self._component_count > 1 and parameter in set(self._online_networks.parameters())
        return AdamConfig((options.lr or self._default_lr) / (4 if is_slow else 1), betas=(0.0, 0.99))

    def _run_generator(
        self, networks: nn.ModuleList, count: int, features: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return standardized rows, and the log-probability of each one's prior component."""
        prior, generator = networks
        z, component_log_prob = prior(count)
        u = generator(z) if features is None else generator(z, features)
        if u.numel() != count * self.schema.size:
            raise ValueError(
                f"The generator returns shape {tuple(u.shape[1:])} for each row; expected the data's shape, "
                f"{self.schema.shape}. Change its last layer."
            )
        return u.flatten(1), component_log_prob

    def _generate_rows(self, count: int, *context: Tensor) -> Tensor:
        u, _ = self._run_generator(self.average, count, self._get_context_features(*context))
        rows, limits = self.codec.from_features(u), self.codec.column_range
        if limits.is_pixels:
            rows = rows.clamp(float(limits.minimum.min()), float(limits.maximum.max()))
        return pyro.deterministic("x", rows, event_dim=len(self.schema.shape))

    def _run_discriminator(self, u: Tensor, features: Tensor | None) -> Tensor:
        u = u.unflatten(1, self.schema.shape) if self.discriminator is self._config["discriminator"] else u
        logits = self.discriminator(u) if features is None else self.discriminator(u, features)
        if logits.numel() != len(u):
            raise ValueError(
                f"The discriminator returns shape {tuple(logits.shape[1:])} for each row. Return one logit."
            )
        return logits.reshape(-1)

    def _compute_loss(self, batches: Batches, kl_weight: Tensor | float) -> Tensor:
        """Return D's loss, with each network's own gradient: a simultaneous update from one pass of each."""
        x, *context = batches["rows"]
        count, features = len(x), self._get_context_features(*context)
        real = self._standardize_rows(self.codec.dequantize(x))
        fake, component_log_prob = self._run_generator(self._online_networks, count, features)
        if self._component_count > 1:
            scale = _CONFIG.instance_noise_scale * (-self.update_count / _CONFIG.instance_noise_steps).exp()
            real, fake = (u + scale * torch.randn_like(u) for u in (real, fake))
        points = [real, fake.detach()]
        if self.loss == "wasserstein" and self.penalty:
            points.append(torch.lerp(real, fake.detach(), torch.rand(count, 1)))
        inputs = torch.cat(points).requires_grad_()
        features = None if features is None else features.repeat(len(points), 1)
        logits = self._run_discriminator(inputs, features)
        (grads,) = torch.autograd.grad(logits.sum(), inputs, create_graph=self.penalty > 0, retain_graph=True)
        real_logits, fake_logits = logits.split(count)[:2]
        loss = _ADVERSARIAL_LOSSES[self.loss](real_logits, fake_logits)[0].mean()
        if self.loss == "wasserstein" and self.penalty:
            loss = loss + self.penalty * (grads[-count:].norm(dim=1) - 1).square().mean()
        elif self.penalty:
            loss = loss + self.penalty * grads.square().sum(1).mean()
        # G's gradient requires D(fake) only to first order, which the input gradients supply.
        linear_term = ((fake - fake.detach()) * grads[count : 2 * count].detach()).sum(1)
        losses = _ADVERSARIAL_LOSSES[self.loss](real_logits.detach(), fake_logits.detach() + linear_term)[1]
        generator_loss = (losses + component_log_prob * (losses - losses.mean()).detach()).mean()
        if self.training:
            self._update_average()
        return loss + (generator_loss - generator_loss.detach())

    @torch.no_grad()
    def _update_average(self) -> None:
        weight = (_CONFIG.average_rate / self.update_count.add_(1)).clamp(max=1)
        for mean, param in zip(self.average.parameters(), self._online_networks.parameters(), strict=True):
            mean.lerp_(param, weight)
        for buffer, value in zip(self.average.buffers(), self._online_networks.buffers(), strict=True):
            buffer.copy_(value)

    def _compute_validation_loss(self, tensors: Sequence[Tensor], kl_weight: float) -> float:
        real, *context = (tensor[: ROW_LIMITS.max_diagnostic_rows] for tensor in tensors)
        samples = self.codec.quantize(self._generate_rows(len(real), *context))
        return estimate_knn_divergence(self._embed_rows(real, *context), self._embed_rows(samples, *context))
