"""The conditional model p(x|z,y) p(y|z) p(z), trained on labelled and unlabelled rows together."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from ppgen.families.autoencoder import Autoencoder
from ppgen.families.datasets import Tensors, compute_batched_mean
from ppgen.families.objective import Batches
from ppgen.families.tilted import sample_tilted_normal
from ppgen.locking import synchronize_methods
from ppgen.nn.networks import build_mlp
from ppgen.nn.row_likelihood import RowDistribution
from ppgen.storage import stored_attributes
from ppgen.tables.codec import TableCodec
from ppgen.tables.context import UNLABELLED, UNSET, LabelCodec, align_rows
from ppgen.training.source import Source


@dataclass(frozen=True)
class _ConditionalConfig:
    #: The weight of log q(y|x) on labelled rows, whose bound does not train the classifier.
    classifier_weight: float = 10
    #: Regularizes the classifier, which may see few labels.
    classifier_dropout: float = 0.2
    #: The width at which the encoder adds the label; only later layers run once per class.
    embedding_size: int = 128


_CONFIG = _ConditionalConfig()


@synchronize_methods
@stored_attributes(label_predictor="labeller")
class ConditionalVAE(Autoencoder):
    __doc__ = f"""p(x|z,y) p(y|z) p(z), with the guide q(y|x) q(z|x,y). The label y depends on z.

    Your own encoder is called as `encoder(x, y)`, and your own decoder on z and y concatenated, with y
    one-hot in both. {Autoencoder.__doc__}"""

    stored_kind = "ConditionalVAE"
    context_codec: LabelCodec

    def model(self, x: Any = None, y: Tensor | None = None, *, rows: int = 1) -> tuple[Tensor, Tensor]:
        """Run the Pyro model, which has the sites "z", "y" and "x" in the plate "rows".

        Args:
            x: The observed rows, or None to draw them.
            y: Indices into `classes`, of shape (rows,), or None to draw them.
            rows: The number of rows to draw without `x` and `y`.

        Returns:
            The values of "x" and "y".
        """
        observed = None if x is None else self.codec.binarize(self._ensure_encoded(x))
        return self._run_model(observed, y, row_count=rows)

    def guide(self, x: Any, y: Tensor | None = None) -> Tensor:
        """Run the Pyro guide q(y|x) q(z|x,y).

        Args:
            x: The observed rows.
            y: Indices into `classes`, of shape (rows,), or None to draw them.

        Returns:
            The value of "z", of shape (rows, latent).
        """
        x = self.codec.to_float(self._ensure_encoded(x))
        self._register_guide()
        pyro.module("classifier", self.classifier)
        with pyro.plate("rows", len(x), dim=-1):
            label = pyro.sample("y", dist.Categorical(logits=self._classify_rows(x))) if y is None else y
            return pyro.sample("z", self._make_posterior(x, label))

    def fit(
        self, x: Any, y: Any = None, *, unlabelled: Any = UNSET, validation: Any = "auto", **options: Any
    ) -> Self:
        """Train on the semi-supervised objective of Kingma et al. (2014).

        Args:
            x: One row per example: an array, a tensor, a DataFrame, or re-iterable batches (x, y).
            y: An integer or string label per row, with None or NaN for unlabelled rows.
            unlabelled: A further value that marks unlabelled rows, such as -1.
            validation: A pair (x, y), a fraction of the rows, or None. By default a tenth, up to 2,000 rows.
            **options: The training options of `ppgen.fit`.

        Returns:
            This model, fitted.
        """
        return self._fit([x, y], validation, options, unlabelled=unlabelled)

    @property
    def classes(self) -> tuple[Any, ...]:
        """The labels, in the order of `predict_proba`'s columns."""
        return self.context_codec.classes.names

    def predict_proba(self, x: Any) -> Tensor:
        """Compute q(y|x).

        Args:
            x: Rows like the fitted ones.

        Returns:
            Probabilities of shape (rows, len(classes)).
        """
        with self._enter_evaluation(None):
            return self._map_rows(lambda rows: self._classify_rows(rows).exp(), [self.codec.encode(x)])[0]

    def predict(self, x: Any) -> Any:
        """Compute argmax_y q(y|x).

        Args:
            x: Rows like the fitted ones.

        Returns:
            A label per row: a tensor if the classes are integers, and otherwise an array.
        """
        return self.context_codec.decode(self.predict_proba(x).argmax(1))

    def sample(self, n: int, y: Any = None, *, do: Any = None, seed: int | None = None) -> Any:
        """Draw rows from p(x), p(x|y) or p(x|do(y)).

        Args:
            n: The number of rows.
            y: One label, or one per row, to condition on: z is drawn from p(z|y).
            do: One label, or one per row, to intervene with: z is drawn from p(z).
            seed: The seed, or None for the global generator.

        Returns:
            A DataFrame or a tensor, with the data's dtypes and units.
        """
        if y is not None and do is not None:
            raise TypeError("Pass y= to condition on a label or do= to intervene on it, not both.")

        def compute_log_likelihood(code: int, noise: Tensor) -> Tensor:
            return self.label_predictor(self._transform_noise(noise)).log_softmax(-1)[:, code]

        def sample_chunk(noise: Tensor, codes: Tensor) -> Tensor:
            return self._make_likelihood(self._transform_noise(noise), codes).sample()

        with self._enter_evaluation(seed):
            if y is None and do is None:
                return self.codec.decode(self._sample_encoded(n)[0])
            self._check_sample_size(n)
            codes = self.context_codec.encode_rows(do if y is None else y, n, allow_missing=False)
            noise = torch.randn(n, self.latent)
            for code in codes.unique().tolist() if y is not None else ():
                mask, log_likelihood = codes == code, functools.partial(compute_log_likelihood, code)
                noise[mask] = sample_tilted_normal(log_likelihood, int(mask.sum()), self.latent)
            return self.codec.decode(self._map_rows(sample_chunk, [noise, codes])[0])

    def sample_joint(self, n: int, *, seed: int | None = None) -> tuple[Any, Any]:
        """Draw pairs from p(x, y).

        Args:
            n: The number of pairs.
            seed: The seed, or None for the global generator.

        Returns:
            The rows, as from `sample`, and their labels, as from `predict`.
        """
        with self._enter_evaluation(seed):
            x, y = self._sample_encoded(n)
        return self.codec.decode(x), self.context_codec.decode(y)

    def log_prob(self, x: Any, y: Any = None, particles: int = 1000, *, seed: int | None = 0) -> Tensor:
        """Estimate log p(x), or log p(x, y), by importance sampling, which gives a lower bound.

        Args:
            x: Rows like the fitted ones.
            y: One label for all rows, or one for each. None sums over the classes.
            particles: The draws of z per row. More give a tighter bound.
            seed: The seed, or None for the global generator.

        Returns:
            Nats in the data's units, of shape (rows,).
        """
        with self._enter_evaluation(seed):
            rows, y = self.codec.encode(x), align_rows(y, x)
            labels = [] if y is None else [self.context_codec.encode_rows(y, len(rows), allow_missing=False)]
            return self._estimate_log_prob([rows, *labels], particles)

    def decode(self, z: Any, y: Any) -> Any:
        """Compute a point estimate under p(x|z,y).

        Args:
            z: Shape (rows, latent).
            y: One label for all rows, or one for each.

        Returns:
            Each cell's mean or most probable label, as a DataFrame or a tensor.
        """
        return self._decode_latents(z, self.context_codec.encode_rows(y, len(z), allow_missing=False))

    def _run_model(
        self, x: Tensor | None, *labels: Tensor | None, row_count: int = 1
    ) -> tuple[Tensor, Tensor]:
        (y,) = labels or (None,)
        pyro.module("decoder", self.decoder)
        pyro.module("labeller", self.label_predictor)
        with pyro.plate("rows", len(x) if x is not None else row_count if y is None else len(y), dim=-1):
            z = self._sample_latent()
            y = pyro.sample("y", dist.Categorical(logits=self.label_predictor(z), validate_args=False), obs=y)
            return pyro.sample("x", self._make_likelihood(z, y), obs=x), y

    def _fit_codecs(self, *data: Any, **codec_options: Any) -> None:
        x, y = data
        if y is None:
            raise TypeError("ConditionalVAE requires labels y for some of the rows. Without any, use VAE.")
        self.codec = TableCodec.fit(x, self._config["likelihood"])
        self.context_codec = LabelCodec.fit(y, **codec_options)
        if len(self.classes) < 2:
            raise ValueError(f"y must label rows of at least two classes; got {len(self.classes)}.")

    def _split_indices(self, tensors: Tensors, validation_count: int) -> tuple[Tensor, Tensor]:
        """Hold out unlabelled rows first, then labelled ones, and the first row of each class last."""
        order = torch.randperm(len(tensors[0]))
        codes = tensors[1][order]
        first_indices = torch.stack([(codes == code).long().argmax() for code in range(len(self.classes))])
        order = order[(codes != UNLABELLED).long().index_fill(0, first_indices, 2).argsort(stable=True)]
        indices = order[validation_count:]
        return indices[torch.randperm(len(indices))], order[:validation_count]

    def _make_sources(self, source: Source) -> dict[str, Source]:
        parts = {
            "labelled": source.filter_rows(lambda codes: codes != UNLABELLED),
            "unlabelled": source.filter_rows(lambda codes: codes == UNLABELLED),
        }
        self._source_weights = {name: part.row_count / source.row_count for name, part in parts.items()}
        return {name: part for name, part in parts.items() if part.row_count}

    def _compute_loss(self, batches: Batches, kl_weight: Tensor | float) -> Tensor:
        """Every step has a batch from each source, weighted by the source's fraction of the rows."""
        x, y = batches["labelled"]
        x = self._prepare_batch(x)
        total = self._source_weights["labelled"] * self._compute_bound(x, (y,), kl_weight).mean()
        total = total + _CONFIG.classifier_weight * self._classify_rows(x).gather(1, y[:, None]).mean()
        if "unlabelled" in batches:
            _, bound = self._compute_class_bounds(self._prepare_batch(batches["unlabelled"][0]), kl_weight)
            total = total + self._source_weights["unlabelled"] * bound.mean()
        return -total

    def _compute_class_bounds(self, x: Tensor, kl_weight: Tensor | float) -> tuple[Tensor, Tensor]:
        """Return L(x, y) for every class y, and the unlabelled bound sum_y q(y|x) L(x, y) + H(q(y|x))."""
        labels, log_q = self._enumerate_labels(x)
        probs, bounds = log_q.exp(), self._compute_bound(x, labels, kl_weight)
        return bounds, (probs * (bounds - log_q)).sum(0)

    def _compute_validation_loss(self, tensors: Sequence[Tensor], kl_weight: float) -> float:
        """Bound p(x, y) on labelled rows, and p(x) on unlabelled rows."""

        def compute_batch_loss(x: Tensor, y: Tensor) -> Tensor:
            bounds, unlabelled_bound = self._compute_class_bounds(self._prepare_batch(x), kl_weight)
            return -unlabelled_bound.where(y == UNLABELLED, bounds.gather(0, y.clamp(min=0)[None])[0]).mean()

        return compute_batched_mean(tensors, compute_batch_loss)

    def _build_networks(self, sample: Tensors) -> None:
        class_count, dropout = len(self.classes), _CONFIG.classifier_dropout
        feature_count = self._build_decoder(sample, class_count)
        self.label_predictor = build_mlp(self.latent, (64,), class_count)
        self.classifier = self._build_network("classifier", feature_count, class_count, dropout)
        self.encoder = self._build_network("encoder", feature_count, _CONFIG.embedding_size)
        if self.encoder is not self._config["encoder"]:
            self.encoder = _LabelledEncoder(self.encoder, class_count, 2 * self.latent)

    def _run_encoder(self, x: Tensor, *labels: Tensor) -> Any:
        y = self.context_codec.to_features(labels[0], x.dtype)
        if isinstance(self.encoder, _LabelledEncoder):
            return self.encoder(self.codec.to_features(x), y)
        batch_shape = (*y.shape[:-2], len(x))
        inputs = x.nan_to_num(0).expand(*batch_shape, *x.shape[1:]).flatten(0, len(batch_shape) - 1)
        outputs = self.encoder(inputs, y.expand(*batch_shape, -1).flatten(0, -2))
        outputs = torch.cat(list(outputs), -1) if isinstance(outputs, tuple | list) else outputs
        return outputs.unflatten(0, batch_shape)

    def _make_likelihood(self, z: Tensor, *labels: Tensor) -> RowDistribution:
        y = self.context_codec.to_features(labels[0], z.dtype)
        shape = torch.broadcast_tensors(z[..., 0], y[..., 0])[0].shape
        return super()._make_likelihood(torch.cat([z.expand(*shape, -1), y.expand(*shape, -1)], -1))

    def _enumerate_labels(self, x: Tensor) -> tuple[Tensors, Tensor]:
        return (torch.arange(len(self.classes))[:, None],), self._classify_rows(x).T

    def _predict_labels(self, x: Tensor) -> Tensors:
        return (self._classify_rows(x).argmax(-1),)

    @property
    def _outputs_per_particle(self) -> int:
        return len(self.classes) * super()._outputs_per_particle

    def _classify_rows(self, x: Tensor) -> Tensor:
        """Return log q(y|x), of shape (rows, classes)."""
        return self.classifier(self.codec.to_features(x)).log_softmax(-1)

    def _transform_noise(self, noise: Tensor) -> Tensor:
        """Map standard normal noise to a draw from p(z)."""
        return noise if self.prior is None else self.prior.from_noise(noise)[0]


class _LabelledEncoder(nn.Module):
    """Adds the label after the trunk, so that enumerating the classes runs the trunk only once."""

    def __init__(self, trunk: nn.Module, class_count: int, out_size: int) -> None:
        super().__init__()
        self.trunk, self.label = trunk, nn.Linear(class_count, _CONFIG.embedding_size, bias=False)
        self.head = nn.Sequential(nn.SiLU(), nn.Linear(_CONFIG.embedding_size, out_size))

    def forward(self, features: Tensor, y: Tensor) -> Tensor:
        return self.head(self.trunk(features) + self.label(y))
