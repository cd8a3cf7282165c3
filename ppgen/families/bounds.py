"""Lower bounds on log p(x), row by row, for a Pyro pair with one latent `z` in a plate of rows."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import pyro
from pyro import poutine
from torch import Tensor

from ppgen.data.arguments import Program
from ppgen.diagnostics.collapse import compute_gaussian_kl
from ppgen.nn.amortized_posterior import AmortizedPosterior
from ppgen.program.sites import compute_log_prob, get_sites

BoundKind = Literal["elbo", "closed_form", "iwae"]


@dataclass(frozen=True)
class BoundTerms:
    """The terms of one run of a model and its guide. Each has shape (particles, label values, rows)."""

    z: Tensor
    posterior: AmortizedPosterior
    #: The distribution of x given z and any labels, and its log-density.
    likelihood: Any
    log_likelihood: Tensor
    log_prior: Tensor
    #: The log-density of any other sites, such as a label, given z.
    log_other_sites: Tensor | float

    @classmethod
    def trace_pair(cls, model: Program, guide: Program, *args: Any, particles: int) -> "BoundTerms":
        """Run the guide, and replay the model on its draws.

        Args:
            model: A program with the sites "z" and "x".
            guide: A program with the site "z".
            *args: The arguments of both.
            particles: The draws of z per row.

        Returns:
            The terms.
        """
        with pyro.plate("particles", particles, dim=-3):
            guide_trace = poutine.trace(guide).get_trace(*args)
            model_trace = poutine.trace(poutine.replay(model, guide_trace)).get_trace(*args)
        terms = {name: compute_log_prob(site) for name, site in get_sites(model_trace).items()}
        z, x = guide_trace.nodes["z"], model_trace.nodes["x"]
        return cls(z["value"], z["fn"], x["fn"], terms.pop("x"), terms.pop("z"), sum(terms.values()))

    @property
    def kl(self) -> Tensor:
        """log q(z|x) - log p(z), whose mean is the KL divergence."""
        return self.posterior.log_prob(self.z) - self.log_prior

    @property
    def log_weights(self) -> Tensor:
        """The log importance weights, log p(x, z) - log q(z|x)."""
        return self.log_likelihood + self.log_other_sites - self.kl

    def compute_bound(
        self,
        objective: BoundKind,
        kl_weight: Tensor | float = 1.0,
        free_bits: float = 0.0,
        is_normal_prior: bool = True,
    ) -> Tensor:
        """Reduce the particles to a training objective.

        Args:
            objective: The kind of bound.
            kl_weight: The weight of the KL term.
            free_bits: The floor on each latent's mean KL, in nats (Kingma et al. 2016).
            is_normal_prior: Whether p(z) is N(0, I). Otherwise each latent has an equal share of the KL.

        Returns:
            Shape (label values, rows).
        """
        if objective == "iwae":
            bound = self._compute_iwae_bound(kl_weight)
        else:
            is_exact = objective == "closed_form"
            kl = compute_gaussian_kl(self.posterior.gaussian).sum(-1) if is_exact else self.kl
            bound = (self.log_likelihood + self.log_other_sites - kl_weight * kl).mean(0)
        if free_bits and not is_normal_prior:
            bound = bound - kl_weight * (free_bits * self.z.shape[-1] - self.kl.mean()).relu()
        elif free_bits:
            latent_kl = compute_gaussian_kl(self.posterior.gaussian).flatten(0, -2).mean(0)
            bound = bound - kl_weight * (free_bits - latent_kl).relu().sum()
        return bound

    def _compute_iwae_bound(self, kl_weight: Tensor | float) -> Tensor:
        """log mean_k w_k (Burda et al. 2016), with doubly reparameterized gradients (Tucker et al. 2019).

        The guide's parameters get sum_k (w_k / sum w)^2 d log w_k / dz_k dz_k: no score term, and one
        more factor of the weight than the model's, which the hook supplies.
        """
        score = self.posterior.log_prob(self.z.detach())
        kl = self.kl - (score - score.detach())
        log_weights = self.log_likelihood + self.log_other_sites - kl_weight * kl
        if self.z.requires_grad:
            weights = log_weights.detach().softmax(0)[..., None]
            self.z.register_hook(lambda gradient: gradient * weights)
        return log_weights.logsumexp(0) - math.log(len(log_weights))
