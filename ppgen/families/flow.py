"""A normalizing flow x = G(z), with the exact density p(x) = p(z) / |det J_G(z)|."""

import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import pyro
import torch
from torch import Tensor

from ppgen.data.validation import check_argument, check_integer
from ppgen.diagnostics import family_plots
from ppgen.diagnostics.sample_quality import SampleQuality
from ppgen.families.datasets import Tensors
from ppgen.families.numeric import NumericFamily
from ppgen.families.objective import Batches
from ppgen.locking import synchronize_methods
from ppgen.nn.flow import Direction, FlowDistribution, FlowKind
from ppgen.tables.context import ContextCodec
from ppgen.tables.numeric import UnstandardizedDistribution
from ppgen.training.adam import AdamConfig
from ppgen.training.options import Options


@dataclass(frozen=True)
class _FlowConfig:
    #: Splines are the most flexible and the most expensive per column, so they are the default up to here.
    max_nsf_columns: int = 24
    #: An autoregressive flow samples in one pass per column, so wider rows default to couplings.
    max_maf_columns: int = 128
    #: A continuous column with one value in a larger fraction of the rows has a point mass,
    max_tied_fraction: float = 0.02
    #: unless the ties are this few, which can occur by chance.
    max_tied_rows: int = 5
    #: Weights decay toward the identity map over this many epochs, which delays overfitting.
    decay_epochs: int = 10
    #: Caps the decay for small data, whose epochs are only a few steps long.
    max_weight_decay: float = 0.3


_CONFIG = _FlowConfig()


@synchronize_methods
class Flow(NumericFamily):
    """A density over rows of numbers, trained by maximum likelihood. Calling it gives a Pyro distribution.

    Args:
        kind: "affine_coupling" (RealNVP), "affine_autoregressive" (MAF or IAF), "spline_coupling" or
            "spline_autoregressive" (NSF). By default NSF up to 24 columns, MAF up to 128, then RealNVP.
        layers: The number of transforms in G.
        hidden: The widths of each transform's network.
        bins: The number of bins in each spline.
        fast: The direction that takes one pass in an autoregressive flow: "log_prob" (MAF) or "sample"
            (IAF). The other takes one pass per column, and training uses `log_prob`.
        transforms: Your own Pyro transforms, from noise to standardized rows, in place of all the above.
    """

    stored_kind = "Flow"
    _default_lr = 8e-3
    context_codec: ContextCodec | None

    def __init__(
        self,
        kind: FlowKind | None = None,
        *,
        layers: int = 4,
        hidden: Sequence[int] = (128, 128),
        bins: int = 8,
        fast: Direction = "log_prob",
        transforms: Sequence[Any] | None = None,
    ) -> None:
        super().__init__(kind=kind, layers=layers, hidden=hidden, bins=bins, fast=fast, transforms=transforms)
        with torch.random.fork_rng(devices=[]):
            self._build_flow(2, 0, transforms=None)  # validates the arguments before fit

    def forward(self, context: Any = None) -> UnstandardizedDistribution:
        """Return p(x | context) in the data's units, for `pyro.sample`.

        Args:
            context: One context or a batch of them, if fitted with one. A float tensor receives gradients.

        Returns:
            A distribution with the context's batch shape, whose event shape is that of a row.
        """
        if self.context_codec is None or context is None:
            return self._make_distribution(*self._encode_context(context, 1))
        return self._make_distribution(self.context_codec.encode_batch(context))

    def model(self, x: Any = None, context: Any = None, *, rows: int = 1) -> Tensor:
        """Run the Pyro model, which has the site "x" in the plate "rows".

        Args:
            x: The observed rows, or None to draw them.
            context: One context for all rows, or one for each.
            rows: The number of rows to draw without `x`.

        Returns:
            The value of "x", of shape (rows, *row shape).
        """
        pyro.module("flow", self.flow)
        observed = None
        if x is not None:
            observed, context = self.codec.encode(x).to(self._device), self._align_context(context, x)
        count = rows if observed is None else len(observed)
        distribution = self._make_distribution(*self._encode_context(context, count))
        with pyro.plate("rows", count):
            return pyro.sample("x", distribution, obs=observed)

    def fit(self, x: Any, context: Any = None, *, validation: Any = "auto", **options: Any) -> Self:
        """Train by maximum likelihood.

        Args:
            x: Complete rows of numbers: an array, a tensor, a DataFrame, or re-iterable batches.
            context: Numbers or labels to condition on, one entry per row.
            validation: A dataset (a pair, with a context), a fraction of the rows, or None. By default a
                tenth of the rows, up to 2,000.
            **options: The training options of `ppgen.fit`.

        Returns:
            This flow, fitted.
        """
        return self._fit([x, context], validation, options)

    @property
    def log_prob_kind(self) -> str:
        """Whether `log_prob` is "exact", or a "lower bound" because some columns are discrete."""
        return "lower bound" if self.codec.is_discrete else "exact"

    @property
    def measure(self) -> tuple[str, ...]:
        """For each cell of a row, "mass" if it is discrete and otherwise "density"."""
        return tuple("mass" if step else "density" for step in self.codec.column_range.step.tolist())

    def log_prob(self, x: Any, context: Any = None, particles: int = 10, *, seed: int | None = 0) -> Tensor:
        """Compute log p(x | context) in the data's units.

        With discrete columns the result is a lower bound on their log mass: see `log_prob_kind`.

        Args:
            x: Rows like the fitted ones.
            context: One context for all rows, or one for each.
            particles: With discrete columns, the number of dequantized copies of a row to average over.
            seed: The seed of the dequantization noise, or None for the global generator.

        Returns:
            Nats, of shape (rows,).
        """
        check_integer("particles", particles)
        tensors = self._encode_data(x, context)
        if not self.codec.is_discrete:
            return self._map_chunks(self._score_chunk, tensors, self._chunk_size)[0]
        self._check_discrete_values(tensors[0])

        def average_particles(*chunk: Tensor) -> Tensor:
            copies = (tensor.expand(particles, *tensor.shape) for tensor in chunk)
            return self._score_chunk(*copies).logsumexp(0) - math.log(particles)

        with self._enter_evaluation(seed):
            return self._map_chunks(average_particles, tensors, max(1, self._chunk_size // particles))[0]

    def sample(self, n: int, context: Any = None, *, seed: int | None = None) -> Any:
        """Draw rows from p(x | context).

        Args:
            n: The number of rows.
            context: One context for all rows, or one for each.
            seed: The seed, or None for the global generator.

        Returns:
            A DataFrame or a tensor, with the data's dtypes and units.
        """
        return self._sample_decoded(n, context, seed)

    def to_noise(self, x: Any, context: Any = None) -> Tensor:
        """Compute z = G^-1(x).

        Args:
            x: Rows like the fitted ones.
            context: One context for all rows, or one for each.

        Returns:
            Shape (rows, cells).
        """
        return self._map_chunks(self._invert_chunk, self._encode_data(x, context), self._chunk_size)[0]

    def from_noise(self, z: Any, context: Any = None) -> Any:
        """Compute x = G(z).

        Args:
            z: Shape (rows, cells).
            context: One context for all rows, or one for each.

        Returns:
            A DataFrame or a tensor in the data's units, without rounding.
        """
        noise, size = torch.as_tensor(z).to(self._dtype), self.schema.size
        check_argument("z", tuple(noise.shape), noise.shape[1:] == (size,), f"of shape (rows, {size})")
        tensors = noise, *self._encode_context(context, len(noise))
        (rows,) = self._map_chunks(self._transform_chunk, tensors, self._chunk_size)
        return self.codec.decode(rows, cast=False)

    def diagnose(self, x: Any = None, context: Any = None, *, seed: int | None = 0) -> SampleQuality:
        """Compare samples with up to 2,000 real rows, and look for point masses.

        Args:
            x: Held-out rows. By default rows retained by `fit`.
            context: The context of `x`.
            seed: The seed, or None for the global generator.

        Returns:
            The sample metrics, the mean log-likelihood, and advice.
        """
        with self._enter_evaluation(seed):
            quality, real, _ = self._evaluate_samples(x, context)
            log_prob = float(self._map_chunks(self._score_chunk, real, self._chunk_size)[0].mean())
        advice = (*self.history.advice, *self._describe_point_masses(real[0]), *quality.advice)
        return replace(
            quality, advice=advice, family_statistics={f"log-likelihood ({self.log_prob_kind})": log_prob}
        )

    def plot(self, x: Any = None, context: Any = None, *, seed: int | None = 0) -> Any:
        """Plot samples beside real rows, with the density if rows have one or two columns.

        Args:
            x: Real rows. By default rows retained by `fit`.
            context: The context of `x`.
            seed: The seed, or None for the global generator.

        Returns:
            A matplotlib Figure.
        """
        with self._enter_evaluation(seed):
            real, samples = self._get_plot_data(x, context)

        @torch.no_grad()
        def compute_density(grid: Tensor) -> Tensor:
            contexts = [(row,) for row in real[1][:20]] if self.takes_context else [()]
            points = grid.to(self._device).view(-1, *self.schema.shape)
            log_probs = torch.stack([self._make_distribution(*c).log_prob(points) for c in contexts])
            return log_probs.exp().mean(0).cpu()

        return family_plots.plot_samples(self.schema, real[0], {"samples": samples}, compute_density)

    @property
    def _reference_tensor(self) -> Tensor:
        return self.flow.origin  # iterating over the parameters would add 10% to a one-row call

    def _format_summary(self) -> str:
        kind = "your transforms" if self._config["transforms"] else self._select_kind(self.schema.size)
        return f"{kind} on {self.schema.size} columns; log_prob is {self.log_prob_kind}"

    def _fit_codecs(self, *data: Any, **codec_options: Any) -> None:
        super()._fit_codecs(*data)
        self._reject_unused_arguments(self._select_kind(self.codec.schema.size))
        limits = self.codec.column_range
        is_constant = limits.minimum == limits.maximum
        if is_constant.any() and not (limits.is_pixels and limits.step.all()):
            cell = int(is_constant.int().argmax())
            raise ValueError(
                f"{self.codec.schema.describe_cell(cell)} is {limits.minimum[cell]:g} in every row, so it "
                "has no density. Drop it, and add it back to the samples."
            )

    def _reject_unused_arguments(self, kind: FlowKind) -> None:
        if self._config["transforms"] is not None:
            names, cause = ["kind", "layers", "hidden", "bins", "fast"], "transforms="
        else:
            names, cause = ["bins"] if kind.startswith("affine") else [], f"kind={kind!r}"
        for name in names:
            value, default = self._config[name], inspect.signature(Flow).parameters[name].default
            is_default = (tuple(value) if name == "hidden" else value) == default
            check_argument(name, value, is_default, f"omitted, as it has no effect with {cause}")

    def _select_kind(self, size: int) -> FlowKind:
        affine: FlowKind = "affine_autoregressive" if size <= _CONFIG.max_maf_columns else "affine_coupling"
        default: FlowKind = "spline_autoregressive" if size <= _CONFIG.max_nsf_columns else affine
        return self._config["kind"] or default

    def _build_flow(self, size: int, context_size: int, **overrides: Any) -> FlowDistribution:
        config: dict[str, Any] = {**self._config, "kind": self._select_kind(size), **overrides}
        return FlowDistribution(size, context_size, **config)

    def _build_networks(self, sample: Tensors) -> None:
        self.flow = self._build_flow(self.schema.size, self._fit_features(sample, use_asinh=True))

    def _get_adam_config(self, parameter: Tensor, options: Options, epoch_steps: float) -> AdamConfig | None:
        decay = min(_CONFIG.max_weight_decay, 1 / (_CONFIG.decay_epochs * epoch_steps * self._default_lr))
        lr, decay = options.lr or self._default_lr, 0.0 if self._config["transforms"] else decay
        return AdamConfig(lr, betas=(0.9, 0.99), weight_decay=decay, decoupled=True)

    def _make_distribution(self, *context: Tensor) -> UnstandardizedDistribution:
        base = self.flow(self._get_context_features(*context))
        return UnstandardizedDistribution(base, self.codec, self._dtype)

    def _compute_log_prob(self, rows: Tensor, *context: Tensor) -> Tensor:
        """With discrete columns, a one-sample lower bound on the log mass (Theis et al. 2016)."""
        codec = self.codec
        log_density = self._make_distribution(*context).log_prob(codec.dequantize(rows))
        if not codec.is_discrete:
            return log_density
        return log_density + codec.step.where(codec.step > 0, 1).log().sum().to(log_density.dtype)

    def _compute_loss(self, batches: Batches, kl_weight: Tensor | float) -> Tensor:
        return -self._compute_log_prob(*batches["rows"]).mean()

    # A flow runs many small operations, for which inference mode has less overhead than no_grad.
    _score_chunk = torch.inference_mode()(_compute_log_prob)

    @torch.inference_mode()
    def _invert_chunk(self, rows: Tensor, *context: Tensor) -> Tensor:
        return self.flow.to_noise(self._standardize_rows(rows), self._get_context_features(*context))[0]

    @torch.inference_mode()
    def _transform_chunk(self, noise: Tensor, *context: Tensor) -> Tensor:
        return self.codec.from_features(self.flow.from_noise(noise, self._get_context_features(*context))[0])

    def _generate_rows(self, count: int, *context: Tensor) -> Tensor:
        return self._transform_chunk(torch.randn(count, self.schema.size), *context)

    def _check_discrete_values(self, rows: Tensor) -> None:
        step = self.codec.column_range.step.to(rows.device)
        for chunk in rows.flatten(1).split(self._chunk_size) if rows.is_floating_point() else ():
            is_fractional = (((chunk / step) - (chunk / step).round()).abs() > 1e-3).any(0)
            if is_fractional.any():
                raise ValueError(
                    f"{self.schema.describe_cell(int(is_fractional.int().argmax()))} was fitted on integers "
                    "or grey levels, so other values have no mass. Round it, or use flow().log_prob for the "
                    "density."
                )

    def _describe_point_masses(self, rows: Tensor) -> list[str]:
        cells = rows.flatten(1)
        modes = cells.mode(0).values
        counts = (cells == modes).sum(0) * (self.codec.column_range.step == 0)
        cell = int(counts.argmax())
        if counts[cell] <= max(_CONFIG.max_tied_rows, _CONFIG.max_tied_fraction * len(rows)):
            return []
        return [
            f"{self.schema.describe_cell(cell)} is exactly {modes[cell]:g} in {counts[cell] / len(rows):.0%} "
            "of the rows. The density diverges at a point mass, which inflates log_prob. Drop those rows if "
            "the value is a cap, or scale the column to integers if it is rounded."
        ]
