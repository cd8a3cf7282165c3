"""The base class of flows and GANs: rows of numbers, an optional context, and sample diagnostics."""

from typing import Any

import torch
from torch import Tensor

from ppgen.diagnostics.sample_quality import SampleQuality, evaluate_samples
from ppgen.families.datasets import ROW_LIMITS, Tensors, sample_diagnostic_rows, select_rows
from ppgen.families.family import Family
from ppgen.storage import stored_attributes
from ppgen.tables.context import ContextCodec
from ppgen.tables.numeric import NumericCodec
from ppgen.training.options import Options


@stored_attributes(codec="units", context_codec="context")
class NumericFamily(Family):
    """A family that models the invertible features of complete rows of numbers."""

    codec: NumericCodec

    @property
    def takes_context(self) -> bool:
        """Whether the family was fitted with a context or with labels."""
        return self.context_codec is not None

    def _fit_codecs(self, *data: Any, **codec_options: Any) -> None:
        x, context = data
        self.codec = NumericCodec.fit(x)
        self.context_codec = None if context is None else ContextCodec.fit(context)

    def _fit_features(self, sample: Tensors, use_asinh: bool) -> int:
        """Fit both codecs' features, and return the number of context features."""
        self.codec.fit_features(sample[0], use_asinh)
        if isinstance(self.context_codec, ContextCodec):
            self.context_codec.fit_features(sample[1])
        return self.context_codec.to_features(sample[1][:1]).shape[-1] if self.context_codec else 0

    def _apply_defaults(self, options: Options, row_count: int) -> Options:
        if options.kl_weight is not None:
            raise TypeError(f"A {type(self).__name__} has no KL term. Omit kl_weight=.")
        return super()._apply_defaults(options, row_count)

    def _encode_context(self, context: Any, row_count: int) -> Tensors:
        if self.takes_context == (context is None):
            fitted, remedy = ("with", "Pass one") if context is None else ("without", "Omit it")
            raise TypeError(f"The model was fitted {fitted} a context. {remedy}.")
        return super()._encode_context(context, row_count)

    def _get_context_features(self, *context: Tensor) -> Tensor | None:
        codec = self.context_codec
        return codec.to_features(context[0].to(self._device), self._dtype) if codec else None

    def _generate_rows(self, count: int, *context: Tensor) -> Tensor:
        """Draw unrounded rows in the data's units."""
        raise NotImplementedError

    @property
    def _chunk_size(self) -> int:
        return max(64, min(4096, 2**16 // self.schema.size))

    def _sample_encoded(self, count: int, *context: Tensor) -> Tensor:
        def generate_chunk(placeholder: Tensor, *context: Tensor) -> Tensor:
            return self.codec.quantize(self._generate_rows(len(placeholder), *context))

        return self._map_chunks(generate_chunk, [torch.empty(count, 0), *context], self._chunk_size)[0]

    def _sample_decoded(self, count: int, context: Any, seed: int | None) -> Any:
        self._check_sample_size(count)
        with self._enter_evaluation(seed):
            rows = self._sample_encoded(count, *self._encode_context(context, count))
        return self.codec.decode(rows)

    def _standardize_rows(self, rows: Tensor) -> Tensor:
        return self.codec.to_features(rows.to(self._device), self._dtype)

    def _embed_rows(self, rows: Tensor, *context: Tensor) -> Tensor:
        """Concatenate the features of rows and of their context, for Euclidean distances."""
        u, features = self._standardize_rows(rows), self._get_context_features(*context)
        return u if features is None else torch.cat([u, features], dim=1)

    def _evaluate_samples(self, x: Any, context: Any) -> tuple[SampleQuality, Tensors, Tensor]:
        """Return the samples' quality, the real rows that they were compared with, and the samples."""
        real = sample_diagnostic_rows(self._get_diagnostic_rows(x, context))
        samples = self._sample_encoded(len(real[0]), *real[1:])
        unseen, seen = real if x is not None else self._validation_rows, self._training_rows
        references = (self._embed_rows(*seen), self._embed_rows(*unseen)) if seen and unseen else None
        quality = evaluate_samples(self._embed_rows(*real), self._embed_rows(samples, *real[1:]), references)
        return quality, real, samples

    def _get_plot_data(self, x: Any, context: Any) -> tuple[Tensors, Tensor]:
        """Return real rows, of which a loaded family may have none, and samples."""
        count = ROW_LIMITS.max_diagnostic_rows
        if x is None and not self._training_rows:
            encoded = self._encode_context(context, count)
            return (torch.empty(0, *self.schema.shape), *encoded), self._sample_encoded(count, *encoded)
        real = select_rows(self._get_diagnostic_rows(x, context), slice(count))
        return real, self._sample_encoded(len(real[0]), *real[1:])
