"""The options and the evaluation methods that the VAE and the conditional VAE share."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor

from ppgen.data.validation import check_argument, check_choice, check_integer
from ppgen.diagnostics import export, family_plots
from ppgen.diagnostics.collapse import CollapseReport, diagnose_collapse
from ppgen.engine.kernel import Kernel, compile_kernel
from ppgen.families.amortized import AmortizedFamily
from ppgen.families.bounds import BoundKind, BoundTerms
from ppgen.families.family import check_networks
from ppgen.locking import synchronize_methods
from ppgen.nn import FlowDistribution
from ppgen.nn.networks import Network
from ppgen.program.placement import release_gpu_memory
from ppgen.program.vectorize import check_memory_limit
from ppgen.tables.context import align_rows
from ppgen.tables.schema import LikelihoodSpec


@dataclass(frozen=True)
class _EvaluationConfig:
    #: The decoder outputs of one importance-sampling pass, few enough to stay in the CPU cache.
    max_outputs_per_pass: int = 1 << 20
    #: A particle costs at least a hidden layer's activations, however narrow the row.
    min_outputs_per_particle: int = 256
    #: Bounds the cost of `diagnose` and the number of points in `plot`.
    max_diagnostic_rows: int = 1000
    #: An encoder without missing-value indicators needs this many reconstructions to fill its input.
    imputation_iterations: int = 10


_CONFIG = _EvaluationConfig()


class Elbo(NamedTuple):
    """Means over the rows, in nats: elbo = reconstruction - kl."""

    elbo: float
    reconstruction: float
    kl: float


@synchronize_methods
class Autoencoder(AmortizedFamily):
    """The encoder and the decoder are trained jointly on a lower bound of log p(x).

    Args:
        latent: The size of z. By default 24, or less for a narrow table.
        likelihood: "gaussian", "bernoulli", "categorical", "counts" or "pixels", or for a DataFrame a
            mapping from columns to those. By default it is inferred from the data: see `likelihoods`.
        network: "dense", or "conv" for images.
        hidden: The widths of both networks' hidden layers.
        encoder: Widths for the encoder alone, or your own module from rows to the mean and the log sd
            of z: a pair, or one tensor with the two concatenated.
        decoder: Widths for the decoder alone (`()` is linear), or your own module from z to the
            likelihood's parameters.
        prior: "normal" for N(0, I), "flow" for a learned one, or a `FlowDistribution`.
        posterior: "normal" for a Gaussian guide, or "flow" to transform its noise by a flow first.
        objective: "elbo" (as `Trace_ELBO`), "closed_form" (with the exact KL term) or "iwae" (importance
            weighted). By default "iwae" for narrow tables, where it is cheap, and otherwise "elbo".
        particles: The draws of z per row and step.
        free_bits: The nats of KL per latent that are not penalized, which prevents posterior collapse.
            A flow prior does not factorize, so under one the floor applies to the mean over the latents.
    """

    def __init__(
        self,
        latent: int | None = None,
        *,
        likelihood: LikelihoodSpec = "auto",
        network: Literal["dense", "conv"] = "dense",
        hidden: Sequence[int] | None = None,
        encoder: Network = None,
        decoder: Network = None,
        prior: Literal["normal", "flow"] | FlowDistribution = "normal",
        posterior: Literal["normal", "flow"] = "normal",
        objective: BoundKind | None = None,
        particles: int | None = None,
        free_bits: float = 0.0,
    ) -> None:
        super().__init__(
            latent=prior.features if isinstance(prior, FlowDistribution) else latent,
            likelihood=likelihood if isinstance(likelihood, str) else dict(likelihood),
            network=network,
            encoder=hidden if encoder is None else encoder,
            decoder=hidden if decoder is None else decoder,
            prior=prior,
            posterior=posterior,
            objective=objective,
            particles=particles,
            free_bits=free_bits,
        )
        for name, count in (("latent", latent), ("particles", particles)):
            check_integer(name, 1 if count is None else count)
        check_networks(network, hidden=hidden, encoder=encoder, decoder=decoder)
        is_valid = isinstance(prior, FlowDistribution) or prior in ("normal", "flow")
        check_argument("prior", prior, is_valid, "'normal', 'flow' or a FlowDistribution")
        if isinstance(prior, FlowDistribution):
            size = prior.features
            check_argument("latent", latent, latent in (None, size), f"{size}, as prior.features, or omitted")
            check_argument("prior.context", prior.context, not prior.context, "0")
        check_choice("posterior", posterior, ("normal", "flow"))
        check_choice("objective", objective, (*get_args(BoundKind), None))
        if objective == "closed_form":
            for name, kind in (("prior", prior), ("posterior", posterior)):
                check_argument(name, kind, kind == "normal", "'normal' with objective='closed_form'")
        check_argument("free_bits", free_bits, free_bits >= 0, "a non-negative number of nats")
        if free_bits:
            check_argument("posterior", posterior, posterior == "normal", "'normal' with free_bits > 0")

    @property
    def likelihoods(self) -> dict[Any, str]:
        """The likelihood of each column by name. An array is the single column "x"."""
        return dict(self.schema.kinds)

    @property
    def log_prob_kind(self) -> str:
        """Always "lower bound"."""
        return "lower bound"

    @property
    def measure(self) -> tuple[str, ...]:
        """The base measure of each cell's likelihood: "density", "mass" or "binarized"."""
        return tuple(cell.measure for cell in self.schema.cells)

    def elbo(self, x: Any, particles: int = 10, *, seed: int | None = 0) -> Elbo:
        """Estimate E_q[log p(x|z)] - KL(q(z|x) || p(z)), regardless of the training objective and weights.

        Args:
            x: Rows like the fitted ones.
            particles: The draws of z per row.
            seed: The seed, or None for the global generator.

        Returns:
            The ELBO and its two terms, as means over the rows.
        """
        with self._enter_evaluation(seed):
            return self._estimate_elbo(self.codec.encode(x), particles)

    def diagnose(self, x: Any = None, *, seed: int | None = 0) -> CollapseReport:
        """Check for posterior collapse, on up to 1,000 rows.

        Args:
            x: Rows like the fitted ones. By default rows retained by `fit`.
            seed: The seed, or None for the global generator.

        Returns:
            The KL of each latent, the active units, the mutual information, the ELBO's gap, and advice.
        """
        with self._enter_evaluation(seed):
            rows = self._get_diagnostic_rows(x)[0]
            indices = torch.randperm(len(rows)).cpu()[: _CONFIG.max_diagnostic_rows]
            rows = self.codec.binarize(rows[indices].to(self._device))
            moments, log_prob = self._compute_moments(rows), self._estimate_log_prob([rows], 200)
            _, reconstruction, kl = self._estimate_elbo(rows, 10)
            return diagnose_collapse(moments, reconstruction, kl, float(log_prob.mean()), self.history.advice)

    def encode(self, x: Any, *, sd: bool = False) -> Tensor | tuple[Tensor, Tensor]:
        """Compute the moments of q(z|x).

        Args:
            x: Rows like the fitted ones.
            sd: Whether to return the standard deviation too.

        Returns:
            The mean, or the mean and the standard deviation, each of shape (rows, latent).
        """

        def encode_chunk(rows: Tensor) -> tuple[Tensor, Tensor]:
            moments = self._compute_moments(self.codec.to_float(rows))
            return moments.loc, moments.scale

        with self._enter_evaluation(0):
            mean, scale = self._map_rows(encode_chunk, [self.codec.encode(x)])
        return (mean, scale) if sd else mean

    def reconstruct(self, x: Any) -> Any:
        """Decode the mean of q(z|x).

        Args:
            x: Rows like the fitted ones.

        Returns:
            Each cell's mean or most probable label, as a tensor or as a DataFrame with the index of `x`.
        """
        with self._enter_evaluation(0):
            (rows,) = self._map_rows(self._reconstruct_chunk, [self.codec.encode(x)])
        return self.codec.decode(rows, x.index if self.schema.is_table else None, cast=False)

    def impute(self, x: Any, particles: int = 500, *, seed: int | None = 0) -> Any:
        """Fill missing cells by self-normalized importance sampling (Mattei and Frellsen 2019).

        Args:
            x: Rows with missing cells. It is not modified.
            particles: The draws of z per row.
            seed: The seed, or None for the global generator.

        Returns:
            A copy of `x` with each missing cell at its posterior mean or most probable label.
        """
        with self._enter_evaluation(seed):
            rows = self.codec.encode(x)
            row_mask = rows.flatten(1).isnan().any(1)
            outputs = self._map_rows(partial(self._impute_chunk, particles), [rows[row_mask]], particles)
        return self.codec.fill_missing(x, row_mask, outputs[0] if outputs else None)

    def to_arviz(self, x: Any, draws: int = 1000, *, seed: int | None = 0) -> Any:
        """Export draws of q(z|x) to ArviZ.

        Args:
            x: Rows like the fitted ones.
            draws: The draws of z per row.
            seed: The seed, or None for the global generator.

        Returns:
            The groups `posterior`, with z of shape (1, draws, rows, latent), `log_likelihood` and
            `observed_data`.
        """

        def draw_chunk(chunk: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            chunk = self.codec.binarize(chunk)
            terms = self._trace_terms(chunk, self._predict_labels(chunk), draws)
            return chunk, terms.z[:, 0].transpose(0, 1), terms.log_likelihood[:, 0].T

        rows = self.codec.encode(x)
        size = draws * len(rows) * (self.latent + 1) * self._dtype.itemsize
        check_memory_limit(size, f"An export of {len(rows):,} rows", "Choose fewer rows, or lower draws=.")
        with self._enter_evaluation(seed):
            rows, z, log_likelihood = self._map_rows(draw_chunk, [rows], draws)
        cell_dims = ["column" if self.schema.is_table else None] * (rows.dim() - 1)
        groups: dict[str, dict[str, export.ArvizVariable]] = {
            "posterior": {"z": (z.transpose(0, 1), ["rows", "latent"])},
            "log_likelihood": {"x": (log_likelihood.T, ["rows"])},
            "observed_data": {"x": (rows, ["rows", *cell_dims])},
        }
        coords = {"rows": x.index, "column": list(self.likelihoods)} if self.schema.is_table else {}
        return export.to_arviz(groups, coords, {"inference_library": "ppgen"})

    def plot(self, x: Any = None, *, color: Any = None, seed: int | None = 0) -> Any:
        """Plot samples, reconstructions, the latent space and the KL of each latent.

        Args:
            x: Rows, of which the first 1,000 are shown. By default rows retained by `fit`.
            color: A label for each row of `x`, which colors the latent space.
            seed: The seed, or None for the global generator.

        Returns:
            A matplotlib Figure.
        """
        if color is not None:
            color = list(align_rows(color, x, "color"))
            is_valid = x is not None and len(color) == np.shape(x)[0]
            check_argument("color", len(color), is_valid, "passed with x, and have its length")
        with self._enter_evaluation(seed):
            has_rows, count = x is not None or self._training_rows, _CONFIG.max_diagnostic_rows
            rows = self._get_diagnostic_rows(x)[0] if has_rows else self._sample_encoded(count)[0]
            rows = self.codec.to_float(rows[:count].to(self._device))
            moments, samples = self._compute_moments(rows), self._sample_encoded(max(len(rows), 100))[0]
            reconstructions = self._reconstruct_chunk(rows)
        colors = None if color is None else color[: len(rows)]
        return family_plots.plot_autoencoder(self.schema, rows, reconstructions, samples, moments, colors)

    def _format_summary(self) -> str:
        kinds = ", ".join(f"{name}: {kind}" for name, kind in self.likelihoods.items())
        return f"{self.latent} latents, objective {self.objective}\n{kinds}"

    def _compute_moments(self, x: Tensor) -> dist.Normal:
        """Return the moments of q(z | x, most probable labels)."""
        return self._make_posterior(x, *self._predict_labels(x)).match_moments()

    def _sample_encoded(self, count: int) -> list[Tensor]:
        """Draw rows, and any labels, from the model."""
        self._check_sample_size(count)
        return self._map_rows(lambda x: self._run_model(None, row_count=len(x)), [torch.empty(count, 0)])

    def _decode_latents(self, z: Any, *labels: Tensor) -> Any:
        z = torch.as_tensor(z).to(self._dtype)
        check_argument("z", tuple(z.shape), z.shape[1:] == (self.latent,), f"of shape (rows, {self.latent})")
        with self._enter_evaluation(None):
            (rows,) = self._map_rows(self._decode_chunk, [z, *labels])
        return self.codec.decode(rows, cast=False)

    def _map_rows(
        self, function: Callable[..., Any], tensors: Sequence[Tensor], particles: int = 1
    ) -> list[Tensor]:
        return self._map_chunks(function, tensors, self._get_chunk_size(particles))

    def _get_chunk_size(self, particles: int) -> int:
        check_integer("particles", particles)
        return max(1, _CONFIG.max_outputs_per_pass // (particles * self._outputs_per_particle))

    @property
    def _outputs_per_particle(self) -> int:
        return max(_CONFIG.min_outputs_per_particle, self._output_count)

    def _decode_chunk(self, z: Tensor, *labels: Tensor) -> Tensor:
        return self._make_likelihood(z, *labels).compute_point_estimate()

    def _reconstruct_chunk(self, rows: Tensor) -> Tensor:
        x = self.codec.to_float(rows)
        labels = self._predict_labels(x)
        return self._decode_chunk(self._make_posterior(x, *labels).match_moments().loc, *labels)

    def _estimate_elbo(self, rows: Tensor, particles: int) -> Elbo:
        def estimate_terms(chunk: Tensor) -> tuple[Tensor, Tensor]:
            x = self.codec.binarize(chunk)
            labels, log_q = self._enumerate_labels(x)
            terms, label_probs = self._trace_terms(x, labels, particles), log_q.exp()
            kl = (terms.kl - terms.log_other_sites).mean(0) + log_q
            return (label_probs * terms.log_likelihood.mean(0)).sum(0), (label_probs * kl).sum(0)

        reconstruction, kl = (float(t.mean()) for t in self._map_rows(estimate_terms, [rows], particles))
        return Elbo(reconstruction - kl, reconstruction, kl)

    def _impute_chunk(self, particles: int, rows: Tensor) -> Tensor:
        filled = x = self.codec.binarize(rows)
        for _ in range(0 if self.codec.is_narrow else _CONFIG.imputation_iterations):
            filled = x.where(~x.isnan(), self._reconstruct_chunk(filled))
        labels, _ = self._enumerate_labels(filled)
        terms = BoundTerms.trace_pair(
            self._run_model, lambda _, *y: self._run_guide(filled, *y), x, *labels, particles=particles
        )
        weights = terms.log_weights.flatten(0, 1).softmax(0)
        return terms.likelihood.compute_point_estimate(
            lambda v: torch.einsum("pr,pr...->r...", weights, v.flatten(0, 1))
        )

    def _estimate_log_prob(self, tensors: Sequence[Tensor], particles: int) -> Tensor:
        """Importance-sample log p(rows, any labels) on a kernel, which compiles if the job is long."""
        pass_count = math.ceil(particles * self._outputs_per_particle / _CONFIG.max_outputs_per_pass)
        particles_per_pass = math.ceil(particles / pass_count)

        def add_particles(log_total: Tensor, x: Tensor, *labels: Tensor) -> list[Tensor]:
            terms = self._trace_terms(x, labels or self._enumerate_labels(x)[0], particles_per_pass)
            return [log_total.logaddexp(terms.log_weights.logsumexp((0, 1)))]

        def estimate_chunk(rows: Tensor, *labels: Tensor) -> Tensor:
            x, key = self.codec.binarize(rows), (len(rows), rows.device)
            inputs = x.new_full((len(x),), torch.finfo(x.dtype).min), x, *labels
            if key not in kernels:
                kernels[key] = compile_kernel(
                    add_particles,
                    inputs,
                    programs=[self],
                    compile="auto" if self._allows_compile else False,
                    expected_calls=len(tensors[0]) // len(x) * pass_count,
                    carry_count=1,
                )
            return kernels[key](*inputs, repeat=pass_count)[0] - math.log(particles_per_pass * pass_count)

        kernels: dict[tuple[int, torch.device], Kernel] = {}
        with release_gpu_memory():
            (log_prob,) = self._map_rows(estimate_chunk, tensors, particles)
            kernels.clear()
        return log_prob
