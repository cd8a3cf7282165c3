"""Fit Pyro programs at compiled speed, and learn whether the fit can be trusted."""

from ppgen import divergences
from ppgen.comparison import compare, plot_comparison
from ppgen.dag.graph import graph
from ppgen.diagnostics.report import Diagnosis, UntrustedFitWarning
from ppgen.families.conditional import ConditionalVAE
from ppgen.families.flow import Flow
from ppgen.families.gan import GAN
from ppgen.families.vae import VAE
from ppgen.fitting import fit
from ppgen.inference.variance import gradient_variance
from ppgen.loading import load
from ppgen.nn import FlowDistribution
from ppgen.results.fit import Fit
from ppgen.results.prior import prior_predictive
from ppgen.storage import BadFile
from ppgen.svi.svi import SVI
from ppgen.training.annealing import anneal

__all__ = [
    "GAN",
    "SVI",
    "VAE",
    "BadFile",
    "ConditionalVAE",
    "Diagnosis",
    "Fit",
    "Flow",
    "FlowDistribution",
    "UntrustedFitWarning",
    "anneal",
    "compare",
    "divergences",
    "fit",
    "gradient_variance",
    "graph",
    "load",
    "plot_comparison",
    "prior_predictive",
]
