"""Detection of posterior collapse, in which the decoder ignores z and q(z|x) equals the prior."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import pyro.distributions as dist
import torch
from torch import Tensor

from ppgen.diagnostics.report import Report


@dataclass(frozen=True)
class CollapseConfig:
    """Thresholds below which a posterior counts as collapsed.

    Attributes:
        min_active_variance: A latent is active if the variance of its mean across rows is larger
            (Burda et al. 2016).
        min_mutual_information: In nats. Below it, z encodes a small fraction of one bit about x.
    """

    min_active_variance: float = 0.01
    min_mutual_information: float = 0.1


_CONFIG = CollapseConfig()


@dataclass(frozen=True, repr=False)
class CollapseReport(Report):
    """The diagnosis of an autoencoder. Information and likelihood terms are means over rows, in nats.

    Attributes:
        kl_by_latent: The KL of each latent from N(0, 1), of shape (latent,).
        active_units: The number of latents whose mean varies across rows.
        mutual_information: I(x; z). On n rows the estimate cannot exceed log n.
        reconstruction: E_q[log p(x|z)].
        kl: KL(q(z|x) || p(z)).
        log_likelihood: An estimate of log p(x).
    """

    kl_by_latent: Tensor
    active_units: int
    mutual_information: float
    reconstruction: float
    kl: float
    log_likelihood: float

    @property
    def elbo(self) -> float:
        """The evidence lower bound, `reconstruction - kl`."""
        return self.reconstruction - self.kl

    @property
    def gap(self) -> float:
        """`log_likelihood - elbo`, which equals KL(q(z|x) || p(z|x))."""
        return self.log_likelihood - self.elbo

    def _format_rows(self) -> dict[str, str]:
        return {
            "active units": f"{self.active_units} of {len(self.kl_by_latent)}",
            "mutual information": f"{self.mutual_information:.2f}",
            "ELBO": f"{self.elbo:.2f}",
            "  reconstruction": f"{self.reconstruction:.2f}",
            "  minus KL": f"{self.kl:.2f}",
            "log-likelihood": f"{self.log_likelihood:.2f}, {self.gap:.2f} above the ELBO",
            "KL by latent": " ".join(f"{kl:.2f}" for kl in self.kl_by_latent.sort(descending=True).values),
        }


def diagnose_collapse(
    q: dist.Normal, reconstruction: float, kl: float, log_likelihood: float, advice: Sequence[str]
) -> CollapseReport:
    """Test an amortized posterior for collapse.

    Args:
        q: q(z|x), with batch shape (rows, latent).
        reconstruction: The mean of E_q[log p(x|z)] over the rows.
        kl: The mean of KL(q(z|x) || p(z)) over the rows.
        log_likelihood: The mean of log p(x) over the rows.
        advice: Problems that are already known, such as those of training.

    Returns:
        The report, with `advice` extended if the posterior has collapsed.
    """
    if len(q.loc) < 2:
        raise ValueError(f"diagnose requires at least 2 rows, preferably a few hundred; got {len(q.loc)}.")
    active_units = int((q.loc.var(0) > _CONFIG.min_active_variance).sum())
    information, kl_by_latent = estimate_mutual_information(q), compute_gaussian_kl(q).mean(0)
    advice = tuple(advice)
    if not active_units or information < _CONFIG.min_mutual_information:
        advice += (
            f"The posterior has collapsed: {active_units} active units, mutual information {information:.2f} "
            "nats. Anneal the KL term with fit(kl_weight=ppgen.anneal(steps)), lower it with kl_weight=0.5, "
            "give each latent free_bits=0.5, or reduce the decoder's capacity with decoder=(32,).",
        )
    return CollapseReport(advice, kl_by_latent, active_units, information, reconstruction, kl, log_likelihood)


def compute_gaussian_kl(q: dist.Normal) -> Tensor:
    """Compute KL(q || N(0, 1)) = (mu^2 + sigma^2 - 2 log sigma - 1) / 2.

    Args:
        q: Normal distributions with means mu and sds sigma.

    Returns:
        The elementwise KL in nats, with the batch shape of `q`.
    """
    return (q.loc.square() + q.scale.square() - 2 * q.scale.log() - 1) / 2


def estimate_mutual_information(q: dist.Normal) -> float:
    """Estimate I(x; z) = E[log q(z|x) - log q(z)] (Hoffman and Johnson 2016).

    Args:
        q: q(z|x), with batch shape (rows, latent). q(z) is the uniform mixture over these rows.

    Returns:
        The estimate in nats, from one draw per row.
    """
    z = q.sample()
    log_mixture = torch.cat([q.log_prob(chunk[:, None]).sum(-1).logsumexp(1) for chunk in z.split(100)])
    return float((q.log_prob(z).sum(-1) - log_mixture).mean()) + math.log(len(z))
