"""The networks, the Pyro programs and the training bound that the autoencoders share."""

from collections.abc import Sequence
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from ppgen.families.bounds import BoundKind, BoundTerms
from ppgen.families.datasets import Tensors
from ppgen.families.family import Family
from ppgen.nn import FlowDistribution
from ppgen.nn.amortized_posterior import AmortizedPosterior
from ppgen.nn.networks import ConvDecoder, ConvEncoder, build_mlp
from ppgen.nn.row_likelihood import RowDistribution, count_block_outputs
from ppgen.storage import stored_attributes

# Masking cells in training teaches the encoder patterns of missing cells that the data may lack.
_MASKED_ROW_FRACTION, _MASKED_CELL_FRACTION = 0.5, 0.2


@stored_attributes(codec="observation", posterior_flow="bend")
class AmortizedFamily(Family):
    """A model p(x | z, labels) p(z) with an amortized guide q(z | x, labels). `labels` may be empty."""

    def _run_model(self, x: Tensor | None, *labels: Tensor | None, row_count: int = 1) -> Any:
        """Run the model on binarized rows, or draw `row_count` rows. Return the rows and the labels."""
        raise NotImplementedError

    def _run_guide(self, x: Tensor, *labels: Tensor) -> Tensor:
        self._register_guide()
        with pyro.plate("rows", len(x), dim=-1):
            return pyro.sample("z", self._make_posterior(x, *labels))

    def _register_guide(self) -> None:
        pyro.module("encoder", self.encoder)
        if self.posterior_flow:
            pyro.module("bend", self.posterior_flow)

    def _sample_latent(self) -> Tensor:
        if self.prior is None:
            origin = self.codec.one.new_zeros(self.latent)
            return pyro.sample("z", dist.Normal(origin, 1 + origin, validate_args=False).to_event(1))
        return pyro.sample("z", pyro.module("prior", self.prior)())

    def _run_encoder(self, x: Tensor, *labels: Tensor) -> Any:
        is_user_module = self.encoder is self._config["encoder"]
        return self.encoder(x.nan_to_num(0) if is_user_module else self.codec.to_features(x))

    def _make_posterior(self, x: Tensor, *labels: Tensor) -> AmortizedPosterior:
        """Return q(z | x, labels)."""
        return AmortizedPosterior.from_encoder_outputs(
            self._run_encoder(x, *labels), self.latent, self.posterior_flow
        )

    def _make_likelihood(self, z: Tensor, *labels: Tensor) -> RowDistribution:
        """Return p(x | z, labels)."""
        outputs = self.decoder(z.reshape(-1, z.shape[-1]))
        outputs = torch.stack(list(outputs), 1) if isinstance(outputs, tuple | list) else outputs
        if outputs.numel() != z.shape[:-1].numel() * self._output_count:
            raise ValueError(
                f"The decoder returns shape {tuple(outputs.shape[1:])} for each row, but the likelihood "
                f"takes {self._output_count} parameters. Change its last layer."
            )
        return RowDistribution(self.codec, outputs.reshape(*z.shape[:-1], -1))

    def _enumerate_labels(self, x: Tensor) -> tuple[Tensors, Tensor]:
        """Return all values of the labels, and log q(labels | x) of shape (label values, rows)."""
        return (), x.new_zeros(1, len(x))

    def _predict_labels(self, x: Tensor) -> Tensors:
        return ()

    def _build_decoder(self, sample: Tensors, class_count: int = 0) -> int:
        """Build all that the autoencoders share, and return the number of features of a row."""
        config, codec = self._config, self.codec
        codec.fit_features(sample[0])
        self.latent: int = config["latent"] or min(24, max(2, self.schema.size))
        self.objective: BoundKind = config["objective"] or ("iwae" if codec.is_narrow else "elbo")
        self.particles: int = config["particles"] or (10 if self.objective == "iwae" else 1)
        self._output_count = sum(count_block_outputs(codec))
        self.decoder = self._build_network("decoder", self.latent + class_count, self._output_count)
        prior = None if config["prior"] == "normal" else config["prior"]
        if prior == "flow":
            prior = FlowDistribution(self.latent, kind="affine_autoregressive", layers=3, hidden=(128, 128))
        self.prior: FlowDistribution | None = prior
        has_flow, size = config["posterior"] == "flow", self.latent
        self.posterior_flow = FlowDistribution(size, size, kind="affine_coupling") if has_flow else None
        return codec.to_features(sample[0][:1]).shape[-1]

    def _build_network(self, role: str, in_size: int, out_size: int, dropout: float = 0.0) -> nn.Module:
        spec = self._config.get(role)
        if isinstance(spec, nn.Module):
            return spec
        if self._config["network"] == "conv":
            network_type = ConvDecoder if role == "decoder" else ConvEncoder
            return network_type(self.schema.shape, in_size, (32, 64) if spec is None else spec, out_size)
        default_widths = (128, 128) if self.codec.is_narrow else (256, 256)
        return build_mlp(in_size, default_widths if spec is None else spec, out_size, dropout)

    def _ensure_encoded(self, x: Any) -> Tensor:
        is_encoded = isinstance(x, Tensor) and x.shape[1:] == self.schema.shape
        return (x if is_encoded else self.codec.encode(x)).to(self._device)

    def _prepare_batch(self, rows: Tensor) -> Tensor:
        """Binarize the rows and, in training, mask random cells."""
        x = self.codec.binarize(rows)
        if self.training and self.codec.is_narrow:
            cell_mask = torch.rand(x.shape) < _MASKED_CELL_FRACTION
            return x.masked_fill(cell_mask & (torch.rand(len(x), 1) < _MASKED_ROW_FRACTION), torch.nan)
        return x

    def _trace_terms(self, x: Tensor, labels: Sequence[Tensor], particles: int) -> BoundTerms:
        return BoundTerms.trace_pair(self._run_model, self._run_guide, x, *labels, particles=particles)

    def _compute_bound(self, x: Tensor, labels: Sequence[Tensor], kl_weight: Tensor | float) -> Tensor:
        terms = self._trace_terms(x, labels, self.particles)
        free_bits = self._config["free_bits"] * self.training
        return terms.compute_bound(self.objective, kl_weight, free_bits, is_normal_prior=self.prior is None)
