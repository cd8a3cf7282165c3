"""The score-function and reparameterized gradient estimators: equal means, very different variances."""

import matplotlib.pyplot as plt
import pyro
import pyro.distributions as dist
import torch

import ppgen


def model(y):
    z = pyro.sample("z", dist.Normal(torch.zeros(len(y)), 1.0).to_event(1))
    pyro.sample("y", dist.Normal(z, 1.0).to_event(1), obs=y)


def guide(y):
    pyro.sample("z", dist.Normal(pyro.param("loc", torch.zeros(len(y))), 1.0).to_event(1))


def main(draws=1000):
    latent_sizes = [1, 4, 16, 64]
    results = [
        ppgen.gradient_variance(model, guide, data=torch.ones(n), draws=draws, seed=0) for n in latent_sizes
    ]
    print(results[-1])

    figure, (mean_axes, variance_axes) = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
    for estimator in ("score_function", "reparameterized"):
        means = [result.mean[estimator]["loc"].mean() for result in results]
        variances = [result.variance[estimator]["loc"].mean() for result in results]
        mean_axes.semilogx(latent_sizes, means, "o-", label=estimator)
        variance_axes.loglog(latent_sizes, variances, "o-")
    mean_axes.axhline(-1, color="black", linewidth=1, label="exact")
    mean_axes.set(xlabel="latents", title="mean of the gradient", ylim=(-2, 0))
    variance_axes.set(xlabel="latents", title="variance of the gradient")
    mean_axes.legend()
    figure.savefig("gradient_variance.png")


if __name__ == "__main__":
    main()
