"""From a DataFrame to a LOO comparison, with no guide: do longer iris sepals tend to be wider?

Within each species they do, although Anderson's 150 flowers, pooled, show a weak negative slope.
Writes hierarchical_*.png to the current directory.
"""

import arviz as az
import matplotlib.pyplot as plt
import pandas as pd
import pyro
import pyro.distributions as dist
from sklearn.datasets import load_iris

import ppgen


def pooled(length, width):
    intercept = pyro.sample("intercept", dist.Normal(3.0, 1.0))
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
    residual_sd = pyro.sample("residual_sd", dist.HalfNormal(1.0))
    with pyro.plate("flowers", len(length)):
        pyro.sample("width", dist.Normal(intercept + slope * (length - 6), residual_sd), obs=width)


def hierarchical(species, length, width):
    intercept_mean = pyro.sample("intercept_mean", dist.Normal(3.0, 1.0))
    intercept_sd = pyro.sample("intercept_sd", dist.HalfNormal(1.0))
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
    residual_sd = pyro.sample("residual_sd", dist.HalfNormal(1.0))
    with pyro.plate("species", 3):
        intercept = pyro.sample("intercept", dist.Normal(intercept_mean, intercept_sd))
    with pyro.plate("flowers", len(length)):
        pyro.sample("width", dist.Normal(intercept[species] + slope * (length - 6), residual_sd), obs=width)


def main():
    iris = load_iris()
    flowers = pd.DataFrame(iris.data[:, :2], columns=["length", "width"])
    flowers["species"] = iris.target_names[iris.target]

    fits = {model.__name__: ppgen.fit(model, data=flowers, seed=0) for model in (pooled, hierarchical)}
    for name, fit in fits.items():
        print(name, fit, fit.summary().round(2), sep="\n", end="\n\n")

    exports = {name: fit.to_arviz() for name, fit in fits.items()}
    print(az.compare(exports))

    new_flowers = pd.DataFrame({"species": ["setosa", "virginica"], "length": 5.5})
    widths = fits["hierarchical"].predict(new_flowers)["width"]
    print(new_flowers.assign(width=widths.mean(0), sd=widths.std(0)))

    az.plot_forest(exports["hierarchical"], var_names=["intercept"], combined=True)
    plt.savefig("hierarchical_posterior.png", bbox_inches="tight")
    plot_ppc = getattr(az, "plot_ppc_dist", None) or az.plot_ppc  # ArviZ 1 renamed it
    plot_ppc(exports["hierarchical"].isel(draw=slice(100)))
    plt.savefig("hierarchical_predictive.png", bbox_inches="tight")


if __name__ == "__main__":
    main()
