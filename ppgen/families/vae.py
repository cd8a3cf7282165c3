"""The variational autoencoder p(x|z) p(z) (Kingma and Welling 2014)."""

from typing import Any, Self

import pyro
from torch import Tensor

from ppgen.families.autoencoder import Autoencoder
from ppgen.families.datasets import Tensors
from ppgen.families.objective import Batches
from ppgen.locking import synchronize_methods
from ppgen.tables.codec import TableCodec


@synchronize_methods
class VAE(Autoencoder):
    __doc__ = f"p(x|z) p(z), with the amortized guide z = mu(x) + sigma(x) eps.\n\n{Autoencoder.__doc__}"

    stored_kind = "VAE"

    def model(self, x: Any = None, *, rows: int = 1) -> Tensor:
        """Run the Pyro model, which has the sites "z" and "x" in the plate "rows".

        Args:
            x: The observed rows, or None to draw them.
            rows: The number of rows to draw without `x`.

        Returns:
            The value of "x": encoded rows of shape (rows, *row shape).
        """
        observed = None if x is None else self.codec.binarize(self._ensure_encoded(x))
        return self._run_model(observed, row_count=rows)[0]

    def guide(self, x: Any) -> Tensor:
        """Run the Pyro guide q(z|x).

        Args:
            x: The observed rows.

        Returns:
            The value of "z", of shape (rows, latent).
        """
        return self._run_guide(self.codec.to_float(self._ensure_encoded(x)))

    def fit(self, x: Any, *, validation: Any = "auto", **options: Any) -> Self:
        """Train the encoder and the decoder.

        Args:
            x: One row per example: an array, a tensor, a DataFrame, or re-iterable batches.
            validation: A dataset, a fraction of the rows, or None. By default a tenth, up to 2,000 rows.
            **options: The training options of `ppgen.fit`.

        Returns:
            This VAE, fitted.
        """
        return self._fit([x], validation, options)

    def sample(self, n: int, *, seed: int | None = None) -> Any:
        """Draw rows from p(x).

        Args:
            n: The number of rows.
            seed: The seed, or None for the global generator.

        Returns:
            A DataFrame or a tensor, with the data's dtypes and units.
        """
        with self._enter_evaluation(seed):
            return self.codec.decode(self._sample_encoded(n)[0])

    def log_prob(self, x: Any, particles: int = 1000, *, seed: int | None = 0) -> Tensor:
        """Estimate log p(x) by importance sampling: log mean_k p(x, z_k) / q(z_k|x), a lower bound.

        Args:
            x: Rows like the fitted ones. Missing cells are marginalized; grey levels are binarized once.
            particles: The draws of z per row. More give a tighter bound.
            seed: The seed, or None for the global generator.

        Returns:
            Nats in the data's units, of shape (rows,).
        """
        with self._enter_evaluation(seed):
            return self._estimate_log_prob([self.codec.encode(x)], particles)

    def decode(self, z: Any) -> Any:
        """Compute a point estimate under p(x|z).

        Args:
            z: Shape (rows, latent).

        Returns:
            Each cell's mean or most probable label, as a DataFrame or a tensor.
        """
        return self._decode_latents(z)

    def _run_model(self, x: Tensor | None, *labels: Tensor | None, row_count: int = 1) -> tuple[Tensor]:
        pyro.module("decoder", self.decoder)
        with pyro.plate("rows", row_count if x is None else len(x), dim=-1):
            return (pyro.sample("x", self._make_likelihood(self._sample_latent()), obs=x),)

    def _fit_codecs(self, *data: Any, **codec_options: Any) -> None:
        self.codec, self.context_codec = TableCodec.fit(data[0], self._config["likelihood"]), None

    def _build_networks(self, sample: Tensors) -> None:
        feature_count = self._build_decoder(sample)
        self.encoder = self._build_network("encoder", feature_count, 2 * self.latent)

    def _compute_loss(self, batches: Batches, kl_weight: Tensor | float) -> Tensor:
        return -self._compute_bound(self._prepare_batch(*batches["rows"]), (), kl_weight).mean()
