import numpy as np
import pandas as pd
import pytest

import ppgen

FIT_OPTIONS = {"seed": 0, "progress": False, "compile": "replay"}


def make_table(rows, seed):
    generator = np.random.default_rng(seed)
    return pd.DataFrame({"a": generator.normal(1000, 50, rows), "b": generator.normal(size=rows)})


def test_only_correct_model_matches_real_data_baseline():
    train, test = make_table(1000, 0), make_table(1000, 1)
    families = {
        "correct": ppgen.Flow(hidden=(8,)).fit(train, steps=5, lr=1e-3, **FIT_OPTIONS),
        "shifted": ppgen.Flow(hidden=(8,)).fit(train.add([0, 3]), steps=5, **FIT_OPTIONS),
        "gan": ppgen.GAN(hidden=(8,)).fit(train[["b", "a"]], steps=5, **FIT_OPTIONS),
    }
    result = ppgen.compare(families, test)
    correct, shifted, gan, baseline = (result.loc[name] for name in (*families, "real data"))
    assert correct["log_likelihood"] == pytest.approx(-2 * 1.419 - np.log(50), abs=0.1)
    assert (correct["rank"], shifted["rank"], correct["bound"], gan["bound"]) == (1, 2, "exact", "none")
    assert pd.isna(gan["log_likelihood"]) and pd.isna(gan["rank"])
    for name in ("wasserstein", "mmd", "precision", "recall", "two_sample_score"):
        assert abs(correct[name] - baseline[name]) < 0.1 < abs(shifted[name] - baseline[name]) / 3
    assert shifted["wasserstein"] == pytest.approx(3, abs=0.3)
    assert len(ppgen.plot_comparison(families, test).axes) == 9


def test_mass_and_density_are_ranked_separately():
    counts = np.random.default_rng(0).poisson(4, (300, 2))
    kinds = {kind: ppgen.VAE(likelihood=kind, hidden=(8,)) for kind in ("counts", "gaussian")}
    families = {
        name: family.fit(counts, steps=5, **FIT_OPTIONS)
        for name, family in (kinds | {"flow": ppgen.Flow()}).items()
    }
    result = ppgen.compare(families, counts)
    assert result["measure"][:3].tolist() == ["mass", "density", "mass"]
    assert result.loc["gaussian", "rank"] == 1 and {
        result.loc[name, "rank"] for name in ("counts", "flow")
    } == {1, 2}


def test_families_with_different_columns_raise():
    fits = {
        name: ppgen.Flow(hidden=(4,)).fit(make_table(50, 0)[[name]], steps=1, **FIT_OPTIONS) for name in "ab"
    }
    with pytest.raises(ValueError, match="different columns"):
        ppgen.compare(fits, make_table(50, 0))
