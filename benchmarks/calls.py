"""Time of every public call at two input sizes, against stock Pyro where it has an equivalent."""

import compileall
import subprocess
import sys
import tempfile
import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoMultivariateNormal

import ppgen
from benchmarks.common import print_header, print_row, run_benchmarks, time_call

ROW_COUNTS = 2000, 20_000
FIT_OPTIONS = {"seed": 0, "progress": False}


def poisson_regression(X, shop, y=None):
    """A Poisson regression with an intercept for each shop."""
    weights = pyro.sample("weights", dist.Normal(torch.zeros(X.shape[1]), 1.0).to_event(1))
    with pyro.plate("shops", 12):
        intercept = pyro.sample("intercept", dist.Normal(0.0, 2.0))
    with pyro.plate("rows", len(X)):
        pyro.sample("y", dist.Poisson(((X * weights).sum(-1) + intercept[shop]).exp()), obs=y)


def make_program_calls(row_count, path):
    """Return name -> (ppgen call, Pyro call). Pyro fits for 2,000 steps and loops over draws."""
    import arviz

    torch.manual_seed(0)
    X, shop = torch.randn(row_count, 6), torch.randint(12, (row_count,))
    data = X, shop, torch.poisson((0.2 * X.sum(1) + shop / 10).exp())
    fit, guide = None, AutoMultivariateNormal(poisson_regression)
    svi = pyro.infer.SVI(poisson_regression, guide, pyro.optim.Adam({"lr": 0.01}), pyro.infer.Trace_ELBO())

    def sample_predictive(draw_count, *args):
        return pyro.infer.Predictive(poisson_regression, guide=guide, num_samples=draw_count)(*args)

    def run_fit():
        nonlocal fit
        fit = ppgen.fit(poisson_regression, data=data, **FIT_OPTIONS)

    def export_with_pyro():
        values = {name: value[None].numpy() for name, value in sample_predictive(1000, X, shop).items()}
        return arviz.convert_to_inference_data(values)

    def compute_ess_with_pyro():
        return (
            pyro.infer.importance.Importance(poisson_regression, guide, num_samples=1000).run(*data).get_ESS()
        )

    param_store = pyro.get_param_store()
    return {
        "fit": (run_fit, lambda: [svi.step(*data) for _ in range(2000)]),
        "diagnose": (lambda: fit.diagnose(), compute_ess_with_pyro),
        "sample": (lambda: fit.sample(1000), lambda: pyro.infer.Predictive(guide, num_samples=1000)(*data)),
        "predict": (lambda: fit.predict((X, shop)), lambda: sample_predictive(1000, X, shop)),
        "to_arviz": (
            lambda: fit.to_arviz(1000, groups=["posterior", "posterior_predictive"]),
            export_with_pyro,
        ),
        "save": (lambda: fit.save(path), lambda: param_store.save(f"{path}.pt")),
        "load": (lambda: ppgen.load(path, poisson_regression, data=data), None),
    }


def make_family_calls(row_count, path):
    """Return name -> (ppgen call, None). A fit is 500 steps; each family's own benchmark has baselines."""
    generator = np.random.default_rng(0)
    x = np.tanh(generator.normal(size=(row_count, 3)) @ generator.normal(size=(3, 8)))
    x += generator.normal(0, 0.1, (row_count, 8))
    y, x_with_missing = (x[:, 0] > 0).astype(int), np.where(generator.random(x.shape) < 0.1, np.nan, x)
    families = {
        "VAE": ppgen.VAE(),
        "ConditionalVAE": ppgen.ConditionalVAE(),
        "Flow": ppgen.Flow(),
        "GAN": ppgen.GAN(),
    }
    calls = {}
    for name, family in families.items():
        labels = [y] * (name == "ConditionalVAE")
        calls[f"{name}.fit"] = lambda f=family, labels=labels: f.fit(x, *labels, steps=500, **FIT_OPTIONS)
        calls[f"{name}.sample"] = lambda f=family: f.sample(row_count)
        if name != "GAN":
            calls[f"{name}.log_prob"] = lambda f=family: f.log_prob(x, particles=100)
        calls[f"{name}.diagnose"] = family.diagnose
    vae = families["VAE"]
    calls |= {
        "VAE.impute": lambda: vae.impute(x_with_missing),
        "VAE.to_arviz": lambda: vae.to_arviz(x, draws=100),
        "ConditionalVAE.predict": lambda: families["ConditionalVAE"].predict(x),
        "compare": lambda: ppgen.compare(families, x),
        "VAE.save": lambda: vae.save(path),
        "load, a VAE": lambda: ppgen.load(path),
    }
    return {name: (call, None) for name, call in calls.items()}


def benchmark_calls(data_directory):
    """Time each call once at each of `ROW_COUNTS`."""
    warnings.simplefilter("ignore")
    print_header(
        "seconds",
        *(f"{row_count:,} rows{suffix}" for row_count in ROW_COUNTS for suffix in ("", ": stock Pyro")),
    )
    for make_calls in (make_program_calls, make_family_calls):
        table = {}
        for row_count in ROW_COUNTS:
            pyro.clear_param_store()
            with tempfile.TemporaryDirectory() as temporary_directory:
                for name, pair in make_calls(row_count, f"{temporary_directory}/saved").items():
                    table.setdefault(name, []).extend(
                        f"{time_call(call)[1]:.3f}" if call else "" for call in pair
                    )
        for name, cells in table.items():
            print_row(name, *cells)


def benchmark_import(data_directory):
    """Time `import ppgen` after `import pyro`."""
    compileall.compile_dir(ppgen.__path__[0], quiet=True)  # as pip does
    code = "import pyro, time; start = time.perf_counter(); import ppgen; print(time.perf_counter() - start)"
    print_header("import ppgen after import pyro: s")
    print_row(f"{min(float(subprocess.check_output([sys.executable, '-c', code])) for _ in range(3)):.3f}")


if __name__ == "__main__":
    run_benchmarks(__doc__, benchmark_calls, benchmark_import)
