"""Equivalent tables give identical fits, and invalid tables give an error that names the column."""

import io

import numpy as np
import pandas as pd
import pytest
import torch

import ppgen
from ppgen.tables.schema import infer_schema

FIT_OPTIONS = {"seed": 0, "progress": False, "compile": "replay", "steps": 10}
FAMILIES = [ppgen.VAE, ppgen.Flow, ppgen.GAN]


def make_numeric_table(rows=120):
    generator = np.random.default_rng(0)
    size = generator.normal(50, 10, rows)
    return pd.DataFrame(
        {"size": size, "$cost_[<$": 3 * size + generator.normal(size=rows), "n": generator.poisson(8, rows)}
    )


def make_mixed_table(rows=400):
    frame = make_numeric_table(rows)
    return frame.assign(
        kind=np.where(frame["size"] > 50, "large", "small"),
        sold=frame["size"] > 45,
        grade=pd.Categorical(np.arange(rows) % 3, ordered=True),
        stock=pd.array(frame["n"] ** 2 - frame["n"].min() ** 2, dtype="Int32"),
    )


def test_mixed_table_keeps_dtypes_and_imputes_missing_cells():
    frame = make_mixed_table().set_axis(np.arange(400)[::-1] * 3)
    incomplete = frame.copy()
    incomplete.iloc[:40, 0], incomplete.iloc[40:80, 3], incomplete.iloc[80:90, 6] = np.nan, None, pd.NA
    vae = ppgen.VAE(hidden=(32,)).fit(incomplete, **FIT_OPTIONS | {"steps": 400})
    assert [vae.likelihoods[name] for name in ("size", "kind", "sold", "stock")] == [
        "gaussian",
        "categorical",
        "bernoulli",
        "counts",
    ]
    samples, filled = vae.sample(2000), vae.impute(incomplete)
    assert samples.dtypes.equals(frame.dtypes) and filled.dtypes.equals(frame.dtypes)
    assert samples["size"].mean() == pytest.approx(50, abs=2)
    assert (filled["size"] - frame["size"])[:40].abs().mean() < 2
    assert (filled["kind"] == frame["kind"])[40:80].mean() > 0.85
    pd.testing.assert_frame_equal(filled[90:], frame[90:])


EQUIVALENT_CONVERSIONS = {
    "nullable": lambda frame: frame.convert_dtypes(),
    "another index": lambda frame: frame.set_axis([f"row {i // 2}" for i in range(len(frame))]),
    "objects": lambda frame: frame.astype(object),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_equivalent_tables_give_identical_fits(family):
    reference = family(hidden=(8,)).fit(make_numeric_table(), **FIT_OPTIONS)
    for convert in EQUIVALENT_CONVERSIONS.values():
        assert torch.equal(
            family(hidden=(8,)).fit(convert(make_numeric_table()), **FIT_OPTIONS).losses, reference.losses
        )
    array = make_numeric_table().to_numpy()
    negative_strides = array[::-1].copy()[::-1]
    negative_strides.flags.writeable = False
    assert torch.equal(*(family(hidden=(8,)).fit(a, **FIT_OPTIONS).losses for a in (array, negative_strides)))
    reference.plot().savefig(io.BytesIO())  # a name with $ would be parsed, and fail


@pytest.mark.parametrize("family", [ppgen.VAE, ppgen.Flow])
def test_columns_are_matched_by_name(family):
    frame = make_numeric_table()
    model = family(hidden=(8,)).fit(frame, **FIT_OPTIONS)
    assert torch.equal(model.log_prob(frame[frame.columns[::-1]].assign(extra="a")), model.log_prob(frame))
    assert model.log_prob(frame[:1]).shape == (1,)
    with pytest.raises(ValueError, match="lacks column 'n'"):
        model.log_prob(frame.drop(columns="n"))


INVALID_COLUMNS = {
    "text": lambda n: [f"note {i}" for i in range(n)],
    "dates": lambda n: pd.date_range("2020-01-01", periods=n),
    "empty": lambda n: np.full(n, np.nan),
    "numbers as text": lambda n: np.linspace(0, 1, n).astype(str),
    "an infinity": lambda n: np.r_[np.inf, np.linspace(0, 1, n - 1)],
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("case", INVALID_COLUMNS)
def test_invalid_column_error_names_column(family, case):
    with pytest.raises(ValueError, match="'invalid'"):
        family().fit(make_numeric_table().assign(invalid=INVALID_COLUMNS[case](120)), **FIT_OPTIONS)


@pytest.mark.parametrize(
    "family, column, message",
    [
        (ppgen.VAE, np.arange(120), "identifier"),
        (ppgen.Flow, 1.5, "in every row"),
        (ppgen.Flow, ["a", "b"] * 60, "holds labels"),
        (ppgen.GAN, np.r_[np.nan, np.linspace(0, 1, 119)], "missing in row 0"),
    ],
)
def test_failed_refit_names_column_and_keeps_previous_fit(family, column, message):
    model = family(hidden=(8,)).fit(make_numeric_table(), **FIT_OPTIONS)
    expected = model.sample(5, seed=0)
    with pytest.raises(ValueError, match=f"'invalid'.*{message}"):
        model.fit(make_numeric_table().assign(invalid=column), **FIT_OPTIONS)
    pd.testing.assert_frame_equal(model.sample(5, seed=0), expected)


def test_unseen_label_raises_and_missing_row_has_zero_log_prob():
    frame = make_mixed_table()
    vae = ppgen.VAE(hidden=(8,)).fit(frame, **FIT_OPTIONS)
    with pytest.raises(ValueError, match="'kind' holds the label 'huge'"):
        vae.log_prob(frame.assign(kind="huge"))
    assert vae.log_prob(frame[:0].reindex([0]), 5000).item() == pytest.approx(0, abs=0.05)


@pytest.mark.parametrize("family", FAMILIES)
def test_large_offset_keeps_precision(family):
    x = 1.7e9 + np.random.default_rng(0).normal(size=(300, 2))
    samples = family(hidden=(8,)).fit(x, **FIT_OPTIONS).sample(1000).numpy()
    assert np.abs(samples - 1.7e9).max() < 20 and len(np.unique(samples)) > 1000


@pytest.mark.parametrize("typo", ["Large", "large ", "large.", "\uff4carge"])
def test_similar_labels_raise(typo):
    frame = make_mixed_table()
    frame.loc[0, "kind"] = typo
    with pytest.raises(ValueError, match=r"'kind' holds the labels .* Make them equal"):
        ppgen.VAE(hidden=(8,)).fit(frame, **FIT_OPTIONS)


def test_impute_uses_median_for_ordered_and_mode_for_unordered_labels():
    years = pd.Series([2007, 2007, 2007, 2007, 2008, 2008, 2008, 2009, 2009, 2009] * 30)
    frame = pd.DataFrame({"year": years, "label": years.sample(frac=1, random_state=0).to_numpy()})
    frame["label"] = frame["label"].astype("category")
    filled = ppgen.VAE(hidden=(4,)).fit(frame, **FIT_OPTIONS).impute(frame[:0].reindex([0]))
    assert filled.iloc[0].tolist() == [2008, 2007]


@pytest.mark.parametrize(
    "pattern", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y %H:%M", "%d.%m.%Y", "%d-%b-%y", "%B %d, %Y"]
)
def test_vae_rejects_date_strings_unless_categorical(pattern):
    days = pd.date_range("2021-03-01", periods=4).repeat(30).strftime(pattern)
    table = make_numeric_table().assign(day=days)
    with pytest.raises(ValueError, match="'day' holds dates stored as text"):
        ppgen.VAE(hidden=(4,)).fit(table, **FIT_OPTIONS)
    assert infer_schema(table.astype({"day": "category"})).kinds["day"] == "categorical"
    assert infer_schema(table, {"day": "categorical"}).kinds["day"] == "categorical"


@pytest.mark.parametrize(
    "labels", [["1.2.3", "1.10.2"], ["10-19", "20-29"], ["May", "June"], ["4-4-2", "3-5-2"]]
)
def test_labels_that_resemble_dates_are_categories(labels):
    assert infer_schema(pd.DataFrame({"label": labels * 20})).kinds["label"] == "categorical"
