"""Accuracy of `Fit.diagnose` on accurate and inaccurate fits of posteriors with known moments."""

import collections
import functools
import itertools
import runpy
import time
import warnings

import torch
from pyro.infer.autoguide import AutoMultivariateNormal, AutoNormal

import ppgen
from benchmarks.common import load_reference_programs, make_parser, print_header, print_row
from tests import known_posteriors

FIT_VARIANTS = {
    "default": {},
    "svi": {"method": "svi"},
    "full_rank": {"guide": "full_rank"},
    "low_rank": {"guide": "low_rank"},
    "diagonal": {"guide": "diagonal"},
    "flow": {"guide": "flow"},
    "2_steps": {"steps": 2},
    "6_steps": {"steps": 6},
    "AutoNormal_100_steps": {"guide": AutoNormal, "steps": 100},
    "AutoNormal_1500_steps": {"guide": AutoNormal, "steps": 1500},
    "AutoMultivariateNormal_1500_steps": {"guide": AutoMultivariateNormal, "steps": 1500},
}
#: The upper bound of each category on the worst error of a mean, in sds, or of an sd.
CATEGORIES = {"accurate": 0.1, "borderline": 0.2, "inaccurate": float("inf")}


def iterate_posteriors(data_directory):
    """Yield each posterior's name, model, data, and a function from draws to (mean error, sd error)."""
    for make_posterior in known_posteriors.POSTERIOR_FACTORIES:
        known = make_posterior()
        yield make_posterior.__name__, known.model, known.data, known.compute_errors
    programs = load_reference_programs(data_directory)
    hard_programs = runpy.run_path(str(data_directory / "posteriors" / "hard_programs.py"))
    posteriors = programs.POSTERIORS | hard_programs["HARD_POSTERIORS"]
    for name in posteriors:
        model, data, reference = programs.load(name, posteriors)
        yield name, model, data, functools.partial(programs.score, reference=reference)


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--variants", nargs="+", choices=FIT_VARIANTS, default=list(FIT_VARIANTS))
    parser.add_argument("--posteriors", nargs="+", default=[""], help="substrings of their names")
    options = parser.parse_args()
    torch.set_default_dtype(torch.float64)
    warnings.simplefilter("ignore", ppgen.UntrustedFitWarning)
    counts = collections.defaultdict(collections.Counter)
    print_header("posterior", "fit", "error", "ok", "fit: CPU s", "verdict: CPU s", "advice")
    for posterior, variant in itertools.product(iterate_posteriors(options.data_directory), options.variants):
        name, model, data, compute_errors = posterior
        if not any(substring in name for substring in options.posteriors):
            continue
        start_time, fit_options = time.process_time(), FIT_VARIANTS[variant]
        fit = ppgen.fit(model, data=data, seed=options.seed, progress=False, compile="replay", **fit_options)
        fit_time, diagnosis = time.process_time(), fit.diagnose()
        seconds = f"{fit_time - start_time:.1f}", f"{time.process_time() - fit_time:.1f}"
        error = max(compute_errors(fit.sample(4000)))
        category = next(category for category, bound in CATEGORIES.items() if error <= bound)
        for key in (variant, "all"):
            counts[key].update([category, *[f"{category} ok"] * diagnosis.ok])
        cause = diagnosis.advice[-1].partition(". ")[0] if diagnosis.advice else ""
        print_row(name, variant, f"{error:.2f}", diagnosis.ok, *seconds, cause)
    print_header("fit", *(f"{category}: reported ok" for category in CATEGORIES))
    for variant in (*options.variants, "all"):
        counter = counts[variant]
        print_row(variant, *(f"{counter[f'{name} ok']} of {counter[name]}" for name in CATEGORIES))


if __name__ == "__main__":
    main()
