"""VAE and ConditionalVAE on MNIST and on tables, against standard baselines."""

import statistics

import numpy as np
import pandas as pd
import pyro
import torch

import ppgen
from benchmarks.common import (
    load_mnist,
    print_header,
    print_row,
    run_benchmarks,
    time_call,
    train_digit_classifier,
)
from models.vae import VAE as TutorialVAE

QUICK_FIT_OPTIONS = {"epochs": 25}
BEST_MODEL_OPTIONS = {"latent": 32, "hidden": (400, 400), "prior": "flow"}
BEST_FIT_OPTIONS = {"epochs": 60}


def train_tutorial_vae(x):
    """Train the VAE of Pyro's tutorial: 784-400-50, Adam, 100 epochs, dynamic binarization."""
    vae = TutorialVAE()
    with pyro.get_param_store().scope():
        svi = pyro.infer.SVI(vae.model, vae.guide, pyro.optim.Adam({"lr": 1e-3}), pyro.infer.Trace_ELBO())
        probabilities = torch.tensor(x).flatten(1) / 255
        for _ in range(100):
            for indices in torch.randperm(len(x)).split(256):
                svi.step(probabilities[indices].bernoulli())
    return vae


@torch.no_grad()
def estimate_tutorial_log_prob(vae, x, particles):
    """Return the importance-sampling estimate of log p(x) for each image."""
    chunks = []
    for batch in (torch.tensor(x).flatten(1) / 255).bernoulli().split(10):
        loc, log_scale = vae.encoder(batch).chunk(2, dim=-1)
        q, prior = torch.distributions.Normal(loc, log_scale.exp()), torch.distributions.Normal(0, 1)
        z = q.sample([particles])
        likelihood = torch.distributions.Bernoulli(logits=vae.decoder(z), validate_args=False).log_prob(batch)
        log_weights = likelihood.sum(-1) + (prior.log_prob(z) - q.log_prob(z)).sum(-1)
        chunks.append(log_weights.logsumexp(0) - np.log(particles))
    return torch.cat(chunks)


def benchmark_quick(data_directory):
    """Compare training time and test log-likelihood with Pyro's tutorial."""
    x, _, x_test, _ = load_mnist(data_directory)
    print_header("", "training: s", "test nats, 200 particles")
    for name in ("ppgen, first run", "ppgen, second run"):
        vae, seconds = time_call(
            ppgen.VAE(likelihood="bernoulli").fit, x, seed=0, progress=False, **QUICK_FIT_OPTIONS
        )
        print_row(
            f"{name} ({vae.history.backend})", f"{seconds:.1f}", f"{-vae.log_prob(x_test, 200).mean():.2f}"
        )
    torch.manual_seed(0)
    vae, seconds = time_call(train_tutorial_vae, x)
    print_row(
        "Pyro's tutorial", f"{seconds:.1f}", f"{-estimate_tutorial_log_prob(vae, x_test, 200).mean():.2f}"
    )


def benchmark_best(data_directory):
    """Report the test log-likelihood of a larger VAE with a flow prior."""
    x, _, x_test, _ = load_mnist(data_directory)
    vae = ppgen.VAE(likelihood="bernoulli", **BEST_MODEL_OPTIONS)
    _, training_seconds = time_call(vae.fit, x, seed=0, progress=False, **BEST_FIT_OPTIONS)
    log_prob, scoring_seconds = time_call(vae.log_prob, x_test, 5000)
    print_header("training: s", "test nats, 5,000 particles", "scoring: s")
    print_row(f"{training_seconds:.0f}", f"{-log_prob.mean():.2f}", f"{scoring_seconds:.0f}")


def benchmark_labels(data_directory):
    """Report semi-supervised accuracy with 3,000 and with 100 labels."""
    x, y, x_test, y_test = load_mnist(data_directory)
    classifier = train_digit_classifier(x, y)
    print_header(
        "labels", "seed", "training: s", "accuracy", "supervised baseline", "sample(y=k) classified as k"
    )
    for label_count in (3000, 100):
        for seed in range(3):
            order = np.random.default_rng(seed).permutation(len(y))
            labelled_indices = np.concatenate(
                [order[y[order] == digit][: label_count // 10] for digit in range(10)]
            )
            partial_labels = np.full(len(y), -1)
            partial_labels[labelled_indices] = y[labelled_indices]
            model = ppgen.ConditionalVAE(latent=16, likelihood="bernoulli")
            _, seconds = time_call(
                model.fit, x, partial_labels, unlabelled=-1, steps=3000, seed=seed, progress=False
            )
            requested_labels = torch.arange(10).repeat(200)
            baseline = train_digit_classifier(x[labelled_indices], y[labelled_indices])
            samples = model.sample(len(requested_labels), y=requested_labels, seed=0)
            accuracies = (
                (model.predict(x_test).numpy() == y_test).mean(),
                (baseline(x_test).numpy() == y_test).mean(),
                (classifier(samples) == requested_labels).float().mean(),
            )
            print_row(label_count, seed, f"{seconds:.0f}", *(f"{accuracy:.1%}" for accuracy in accuracies))


def benchmark_imputation(data_directory):
    """Compare imputation error with scikit-learn, with 10% of the cells masked."""
    from sklearn.experimental import enable_iterative_imputer  # noqa: F401
    from sklearn.impute import IterativeImputer

    print_header("table", "ppgen: error", "s", "IterativeImputer: error", "s")
    for name, seed_count in (("penguins", 5), ("california_housing", 1)):
        table, measurements = pd.read_csv(data_directory / "data" / f"{name}.csv"), []
        numeric_table = table.select_dtypes("number")
        for seed in range(seed_count):
            masked_table = table.mask(np.random.default_rng(seed).random(table.shape) < 0.1)
            is_scored = (masked_table[numeric_table.columns].isna() & numeric_table.notna()).to_numpy()

            def impute_with_ppgen(masked_table=masked_table, seed=seed):
                return ppgen.VAE().fit(masked_table, seed=seed, progress=False).impute(masked_table)

            def impute_with_sklearn(masked_table=masked_table):
                """IterativeImputer requires numeric input, so categorical columns are one-hot encoded."""
                one_hot_columns = [
                    pd.get_dummies(column, dtype=float).where(column.notna(), axis=0)
                    for _, column in masked_table.select_dtypes(exclude="number").items()
                ]
                encoded = pd.concat([masked_table.select_dtypes("number"), *one_hot_columns], axis=1)
                scaled = IterativeImputer(max_iter=30).fit_transform(
                    (encoded - encoded.mean()) / encoded.std()
                )
                return pd.DataFrame(scaled, columns=encoded.columns) * encoded.std() + encoded.mean()

            measurements.append([])
            for imputed, seconds in map(time_call, (impute_with_ppgen, impute_with_sklearn)):
                errors = ((imputed[numeric_table.columns] - numeric_table) / numeric_table.std()).to_numpy()
                measurements[-1] += [np.sqrt(np.mean(errors[is_scored] ** 2)), seconds]
        print_row(name, *(f"{statistics.mean(column):.3f}" for column in zip(*measurements, strict=True)))


if __name__ == "__main__":
    run_benchmarks(__doc__, benchmark_quick, benchmark_best, benchmark_labels, benchmark_imputation)
