"""Fit your own model and guide by SVI: a logistic regression on the Wisconsin breast cancer data."""

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints
from sklearn.datasets import load_breast_cancer

import ppgen


def model(X, y):
    weights = pyro.sample("weights", dist.Normal(torch.zeros(X.shape[1]), 2.5).to_event(1))
    with pyro.plate("rows", len(X)):
        pyro.sample("y", dist.Bernoulli(logits=X @ weights), obs=y)


def guide(X, y):
    loc = pyro.param("loc", torch.zeros(X.shape[1]))
    scale_tril = pyro.param("scale_tril", 0.1 * torch.eye(X.shape[1]), constraints.lower_cholesky)
    pyro.sample("weights", dist.MultivariateNormal(loc, scale_tril=scale_tril))


def main(steps=50_000, compile="auto"):
    tumours, benign = load_breast_cancer(return_X_y=True, as_frame=True)
    X = tumours[["mean radius", "mean texture", "mean smoothness"]]
    X = ((X - X.mean()) / X.std()).assign(intercept=1.0)

    fit = ppgen.fit(model, guide, data={"X": X, "y": benign}, steps=steps, compile=compile, seed=0)
    print(fit)
    print(fit.summary().set_axis(X.columns).round(2))


if __name__ == "__main__":
    main()
