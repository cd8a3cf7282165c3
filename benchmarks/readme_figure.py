"""The README's figure, docs/results.png: three fits with default settings."""

import matplotlib.pyplot as plt
import numpy as np
import pyro
import torch

import ppgen
from benchmarks.common import load_mnist, make_parser
from benchmarks.gans import sample_mixture
from models import eight_schools


def plot_eight_schools(axes):
    """Plot the posterior of tau: exact, from AutoNormal and from `ppgen.fit`."""
    model, data = eight_schools.model, eight_schools.DATA
    tau = torch.linspace(0.01, 60, 3000)
    covariances = 25 + (data["sigma"] ** 2 + tau[:, None] ** 2).diag_embed()
    likelihood = torch.distributions.MultivariateNormal(torch.zeros(8), covariances).log_prob(data["y"])
    exact = (likelihood - (tau**2 / 25).log1p()).softmax(0) / (tau[1] - tau[0])

    guide = pyro.infer.autoguide.AutoNormal(model)
    optimizer = pyro.optim.ClippedAdam({"lr": 0.05, "lrd": 0.999})
    svi = pyro.infer.SVI(model, guide, optimizer, pyro.infer.Trace_ELBO())
    for _ in range(4000):
        svi.step(**data)
    draws = {
        "stock Pyro, AutoNormal": torch.stack([guide(**data)["tau"].detach() for _ in range(8000)]),
        "ppgen.fit": ppgen.fit(model, data=data, seed=0).sample(8000)["tau"],
    }
    for (label, values), color in zip(draws.items(), ("C1", "C0"), strict=True):
        weights = torch.full([len(values)], 2 / len(values))
        axes.hist(values, bins=30, range=(0, 15), weights=weights, alpha=0.5, label=label, color=color)
    axes.plot(tau, exact, color="black", label="exact")
    axes.set(xlim=(0, 15), xlabel="tau", title="Eight schools: posterior density")
    axes.legend(frameon=False)


def save_figure(data_directory):
    """Write docs/results.png."""
    figure, (left, middle, right) = plt.subplots(1, 3, figsize=(12, 4), layout="constrained")
    plot_eight_schools(left)
    middle.scatter(*ppgen.GAN().fit(sample_mixture("grid", 0), seed=0).sample(2500).T, s=2, linewidths=0)
    middle.set(aspect=1, title="GAN: samples of 25 Gaussians")
    x, y, *_ = load_mnist(data_directory)
    partial_labels = np.where(np.arange(len(y)) < 3000, y.astype(int), -1)
    model = ppgen.ConditionalVAE(16, likelihood="bernoulli").fit(
        x, partial_labels, unlabelled=-1, steps=2000, seed=0
    )
    image_grid = model.sample(100, y=torch.arange(10).repeat(10), seed=0).view(10, 10, 28, 28)
    right.imshow(image_grid.transpose(1, 2).reshape(280, 280), cmap="gray_r")
    right.set(title="ConditionalVAE: sample(y=k), 5% labelled")
    right.axis("off")
    for axes in (left, middle):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig("docs/results.png", dpi=90)


if __name__ == "__main__":
    save_figure(make_parser(__doc__).parse_args().data_directory)
