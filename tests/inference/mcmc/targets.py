"""Targets and metrics for the tests of the sampler."""

import math

import torch

from ppgen.inference.mcmc.metric import Metric
from ppgen.nn.triangular import Gaussian


def make_value_and_grad(compute_log_density):
    def value_and_grad(positions):
        with torch.enable_grad():
            positions = positions.detach().requires_grad_()
            values = compute_log_density(positions)
            (gradients,) = torch.autograd.grad(values.sum(), positions)
        return values.detach().nan_to_num(-math.inf, -math.inf, -math.inf), gradients

    return value_and_grad


def make_metric(locs, scales, rank, weights=(1.0,)):
    """Return a metric with one Gaussian per loc and scale, whose global coordinates are correlated."""
    gaussians = []
    for loc, scale in zip(map(torch.tensor, locs), scales, strict=True):
        diagonal = Gaussian.from_diagonal(loc, torch.full_like(loc, scale), rank)
        shear = torch.full_like(diagonal.columns, 0.3 * scale).tril(-1)
        gaussians.append(Gaussian(loc, diagonal.columns + shear, diagonal.scale))
    return Metric.from_gaussians(gaussians, torch.tensor(weights).log())


def compute_funnel_log_density(positions):
    log_variance, rest = positions[:, :1], positions[:, 1:]
    return -log_variance[:, 0].square() / 18 - 0.5 * (rest.square() / log_variance.exp() + log_variance).sum(
        -1
    )
