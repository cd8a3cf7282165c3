"""The schema that binds data in `fit`, `predict` and `load`, against tensors that are coded by hand."""

import io

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pyro.infer.autoguide import AutoNormal
from pyro.ops.indexing import Vindex
from torch.nn import functional

import ppgen
from ppgen.data.arguments import bind_arguments
from ppgen.program.dtypes import resolve_dtypes

pytestmark = pytest.mark.filterwarnings("ignore::ppgen.UntrustedFitWarning")

rng = np.random.default_rng(0)
SHOPS, CODES = ["east", "north", "west"], np.arange(12) % 3
SHOP = pd.Series(np.array(SHOPS)[CODES], name="shop")
AREA = pd.Series([0.0, 1.0, 2.0], index=SHOPS)
X = pd.DataFrame(rng.normal(size=(12, 3)), columns=["age", "dose", "weight"])
Y = pd.Series(rng.normal(size=12))
DATA = {"shop": SHOP, "area": AREA, "X": X, "y": Y}


def fit_model(model, data, guide=AutoNormal, **options):
    return ppgen.fit(model, guide, data=data, steps=2, seed=0, compile=False, progress=False, **options)


def resolve(model, data):
    return resolve_dtypes(model, data)[1]


def observe(mean, y):
    with pyro.plate("rows", len(mean)):
        pyro.sample("y", dist.Normal(pyro.deterministic("mean", mean, event_dim=0), 1.0), obs=y)


def sample_vector(name, size):
    with pyro.plate(f"{name}_plate", size):
        return pyro.sample(name, dist.Normal(0.0, 1.0))


def sample_scalar(name="slope"):
    return pyro.sample(name, dist.Normal(0.0, 1.0))


def shop_model(shop, area, X, y=None):
    with pyro.plate("shops", len(area)):
        level = pyro.sample("level", dist.Normal(area, 1.0))
    observe(level[shop] + X @ sample_vector("weights", 3), y)


def predict_mean(fit, data):
    return fit.predict(data, 3, sites="mean", seed=0)["mean"]


@pytest.fixture(scope="module")
def shop_fit():
    return fit_model(shop_model, DATA)


def permutations(size):
    return st.permutations(range(size)).map(list)


@settings(max_examples=10)
@given(permutations(3), permutations(12), permutations(12), st.permutations(list(DATA)))
def test_fit_is_invariant_to_index_order(shop_fit, areas, x_rows, y_rows, keys):
    data = DATA | {"area": AREA.iloc[areas], "X": X.iloc[x_rows], "y": Y.iloc[y_rows]}
    assert torch.equal(fit_model(shop_model, {key: data[key] for key in keys}).losses, shop_fit.losses)


@settings(max_examples=15)
@given(permutations(3), permutations(3), permutations(12), st.permutations(SHOPS))
def test_predict_is_invariant_to_column_index_and_label_order(shop_fit, areas, columns, rows, categories):
    shop = SHOP.astype(pd.CategoricalDtype(categories))
    data = {"shop": shop, "area": AREA.iloc[areas] + 1, "X": X.iloc[rows, columns]}
    tensors = {"shop": torch.tensor(CODES), "area": torch.arange(3.0) + 1, "X": torch.tensor(X.to_numpy())}
    assert torch.equal(predict_mean(shop_fit, data), predict_mean(shop_fit, tensors))


@settings(max_examples=10)
@given(st.permutations(SHOPS), st.permutations(SHOPS), permutations(3))
def test_category_order_does_not_change_density(home_order, away_order, areas):
    def model(home, away, area, y):
        skill = pyro.sample("skill", dist.Normal(area, 1.0).to_event(1))
        observe(skill[home] - skill[away], y)

    away = pd.Series(np.roll(SHOP, 1))
    data = {"home": SHOP.astype(pd.CategoricalDtype(home_order)), "area": AREA.iloc[areas], "y": Y}
    arguments = resolve(model, data | {"away": away.astype(pd.CategoricalDtype(away_order))})
    trace = arguments.call(
        pyro.poutine.trace(pyro.condition(model, {"skill": arguments.values["area"]})).get_trace
    )
    np.testing.assert_array_equal(trace.nodes["mean"]["value"], SHOP.map(AREA) - away.map(AREA))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": X.rename(columns={"age": "Age"})}, r"columns of 'X' lack \['age'\] and add \['Age'\]"),
        ({"X": X.assign(height=1.0)}, r"add \['height'\]"),
        ({"area": AREA.drop("north")}, r"index labels of 'area' lack \['north'\]"),
        ({"X": X.set_axis(X.index + 1)}, r"index of 'X' differs from that of 'shop' and adds \[12\]"),
        ({"X": X[::-1], "y": Y.to_numpy()}, "'y' has no index"),
        ({"y": SHOP}, "'y' was fitted as numbers"),
    ],
)
def test_predict_names_mismatch(shop_fit, change, message):
    with pytest.raises(ValueError, match=message):
        shop_fit.predict(DATA | change)


def test_unnamed_and_disjoint_axes_match_by_position(shop_fit):
    expected = predict_mean(shop_fit, DATA)
    for change in (X.to_numpy(), pd.DataFrame(X.to_numpy()), X.set_axis(X.index + 100)):
        assert torch.equal(predict_mean(shop_fit, DATA | {"X": change}), expected)


def test_series_follows_columns_of_matrix():
    def model(X, scale, y):
        observe(X @ (scale * sample_vector("weights", 3)), y)

    scale = pd.Series({"weight": 3.0, "age": 1.0, "dose": 2.0})
    arguments = resolve(model, {"X": X, "scale": scale, "y": Y})
    assert arguments.values["scale"].tolist() == [1, 2, 3]
    assert bind_arguments(model, {"scale": scale}, reference=arguments).values["scale"].tolist() == [1, 2, 3]


def test_validation_data_and_bound_programs_use_schema(shop_fit):
    permuted = DATA | {"X": X.iloc[:, ::-1], "area": AREA[::-1]}
    first, second = (fit_model(shop_model, DATA, validation=data).history for data in (DATA, permuted))
    assert first.validation == second.validation
    model = pyro.condition(shop_fit.model, {"level": torch.zeros(3), "weights": torch.tensor([1.0, 0, 0])})
    trace = pyro.poutine.trace(model).get_trace(**permuted)
    np.testing.assert_allclose(trace.nodes["mean"]["value"], X.age, atol=1e-6)
    assert trace.nodes["level"]["fn"].loc.tolist() == [0, 1, 2]


def test_argument_keeps_its_kind():
    def model(dose, group, is_treated, y):
        observe(torch.where(is_treated, sample_scalar() * dose, sample_vector("level", 3)[group]), y)

    fit = fit_model(model, {"dose": np.arange(12), "group": CODES, "is_treated": CODES > 0, "y": Y})
    expected = predict_mean(fit, {"dose": [70, 80], "group": [2, 1], "is_treated": [True, False]})
    data = {"dose": pd.Categorical([70, 80]), "group": [2.0, 1.0], "is_treated": [1, 0]}
    assert torch.equal(predict_mean(fit, data), expected)


GAMES = pd.DataFrame({"home": list("ABCDAB"), "away": list("BCDBDC"), "y": 0.0})
DIFFERENCES = {
    "subscript": lambda skill, home, away: skill[home] - skill[away],
    "derived": lambda skill, home, away: (2 * skill)[home] - skill.exp()[..., away],
    "sum to zero": lambda skill, home, away: (
        (s := torch.cat([skill[1:], -skill.sum()[None]]))[home] - s[away]
    ),
    "stacked": lambda skill, home, away: skill[torch.stack([home, away], -1)].diff()[:, 0],
    "functions": lambda skill, home, away: skill.index_select(0, home) - torch.gather(skill, 0, away),
    "Vindex": lambda skill, home, away: Vindex(skill)[..., home] - Vindex(skill)[away],
    "one_hot": lambda skill, home, away: sum(functional.one_hot(c, 4).float() @ skill for c in (home, away)),
    "embedding": lambda skill, home, away: functional.embedding(home, skill[:, None])[:, 0] - skill[away],
    "loop": lambda skill, home, away: torch.stack(
        [skill[h] - skill[a] for h, a in zip(home, away, strict=True)]
    ),
}


@pytest.mark.parametrize("difference", DIFFERENCES.values(), ids=DIFFERENCES)
def test_columns_that_index_one_latent_share_codes(difference):
    arguments = resolve(
        lambda home, away, y: observe(difference(sample_vector("skill", 4), home, away), y), GAMES
    )
    assert arguments.values["away"].tolist() == [1, 2, 3, 1, 3, 2]


def test_columns_that_index_one_plate_share_codes_if_sized_by_data():
    def model(away, home, y):
        with pyro.plate("teams", int(away.max()) + 1):
            attack, defence = sample_scalar("attack"), sample_scalar("defence")
        observe(defence[away] - attack[home], y)

    assert resolve(model, GAMES).values["away"].tolist() == [1, 2, 3, 1, 3, 2]


def test_unrelated_columns_keep_separate_codes():
    def model(sex, smoker, y):
        with pyro.plate("levels", 2):
            first, second = sample_scalar("first"), sample_scalar("second")
        observe(first[sex] + second[smoker], y)

    for smoker in (["no", "yes"], ["m", "n"]):
        fit = fit_model(model, {"sex": ["f", "m"], "smoker": smoker, "y": [0.0, 1.0]})
        assert list(fit.summary(5, sites="second").index) == ["second[0]", "second[1]"]


@pytest.mark.parametrize(
    ("away", "message"), [("BCDBDE", "'away' with 'home' has 5 labels"), ("BCDBDa", "labels 'A' and 'a'")]
)
def test_inconsistent_shared_labels_raise(away, message):
    def model(home, away, y):
        observe(DIFFERENCES["subscript"](sample_vector("skill", 4), home, away), y)

    with pytest.raises(ValueError, match=message):
        resolve(model, GAMES.assign(away=list(away)))


def test_series_with_additional_group_extends_labels():
    fit = fit_model(shop_model, DATA | {"area": pd.concat([AREA, pd.Series({"central": 9.0})])})
    assert list(fit.summary(5, sites="level").index) == [f"level[{shop}]" for shop in ["central", *SHOPS]]
    assert predict_mean(fit, {"shop": ["central"], "X": X[:1]}).shape == (3, 1)


def test_nested_labels_and_square_tables_follow_codes():
    def model(shop, region, distance, y):
        observe(sample_vector("level", 2)[region[shop]] + distance[shop, shop.roll(1)], y)

    region = pd.Series({"west": "b", "east": "a", "north": "a"})
    distance = pd.DataFrame(np.arange(9.0).reshape(3, 3), SHOPS, SHOPS)
    data = {"shop": SHOP, "region": region, "distance": distance.iloc[[1, 2, 0], ::-1], "y": Y}
    arguments = resolve(model, data)
    assert arguments.values["region"].tolist() == [0, 0, 1]
    np.testing.assert_array_equal(arguments.values["distance"], distance)


def test_series_follows_codes_that_are_read_into_python():
    def model(shop, area, y):
        observe(sample_scalar() * torch.stack([area[code] for code in shop.tolist()]), y)

    assert resolve(model, (SHOP, AREA[::-1], Y)).values["area"].tolist() == [0, 1, 2]


def test_rows_in_plate_of_groups_keep_their_order():
    def model(shop, y):
        with pyro.plate("shops", 3):
            pyro.sample("y", dist.Normal(sample_scalar("level")[shop], 1.0), obs=y)

    assert resolve(model, (SHOPS[::-1], AREA[::-1])).values["y"].tolist() == [2, 1, 0]


def test_series_with_integer_index_follows_integer_codes():
    area = pd.Series({2: 2.0, 0: 0.0, 1: 1.0})
    data = DATA | {"shop": CODES}
    assert resolve(shop_model, data | {"area": area.rename_axis("shop")}).values["area"].tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match=r"area.sort_index\(\)"):
        resolve(shop_model, data | {"area": area})


def test_negative_code_raises_unless_masked():
    def masked_model(shop, y):
        observe(torch.where(shop == -1, 0.0, sample_vector("level", 3)[shop]), y)

    codes = np.r_[CODES[:-1], -1]
    with pytest.raises(ValueError, match=r"'shop' is used as an index, but holds the code -1 in row 11"):
        resolve(shop_model, DATA | {"shop": codes})
    assert resolve(masked_model, (codes, Y)).values["shop"][-1] == -1
    assert resolve(lambda x, y: observe(sample_scalar() * x, y), (codes, Y)).values["x"][-1] == -1


@pytest.mark.parametrize(
    "use",
    [
        lambda shop: sample_scalar() * shop,
        lambda shop: (shop.float() - shop.float().mean()) + sample_scalar(),
        lambda shop: torch.stack([shop, shop**2], -1).float() @ sample_vector("weights", 2),
    ],
)
def test_labels_in_arithmetic_raise(use):
    with pytest.raises(ValueError, match=r"'shop' holds 3 labels.*site 'y' uses their codes as numbers"):
        resolve(lambda shop, y: observe(use(shop), y), (SHOP, Y))
    assert resolve(lambda shop, y: observe(use(shop), y), (SHOP.replace("west", "east"), Y))
    doses = resolve(lambda shop, y: observe(use(shop), y), (pd.Categorical(10 * CODES), Y)).values["shop"]
    assert doses.tolist() == (10 * CODES).tolist()


@pytest.mark.parametrize(
    "use",
    [
        lambda shop: sample_scalar() * (shop == 1),
        lambda shop: sample_vector("level", 9)[3 * shop + shop],
        lambda shop: sample_vector("level", 3)[shop] / (shop.max() + 1) + torch.zeros_like(shop),
        lambda shop: sample_vector("level", 3)[shop] / torch.bincount(shop)[shop],
        lambda shop: torch.zeros(3).index_add_(0, shop, torch.ones(12))[shop] * sample_scalar(),
        lambda shop: dist.Categorical(logits=sample_vector("level", 3)).log_prob(shop),
    ],
)
def test_labels_as_indices_are_accepted(use):
    assert resolve(lambda shop, y: observe(use(shop), y), (SHOP, Y)).values["shop"].tolist() == CODES.tolist()


def test_ordinal_outcome_requires_declared_order():
    def model(y):
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.OrderedLogistic(sample_scalar(), torch.arange(2.0)), obs=y)

    grades = ["low", "mid", "high"]
    with pytest.raises(ValueError, match="ranks the labels of 'y'"):
        resolve(model, pd.Series(grades))
    assert resolve(model, pd.Categorical(grades, grades)).values["y"].tolist() == [0, 1, 2]


def test_labels_name_only_indexed_dimensions():
    def model(shop, X, y):
        weights = sample_vector("weights", 3)
        pyro.deterministic("doubled", 2 * weights)
        raw = pyro.sample("raw", dist.Normal(torch.zeros(3, 3), 1.0).to_event(2))
        effects = pyro.deterministic("effects", (torch.eye(3) @ raw).T)
        observe((effects[shop] * X).sum(-1) + X @ weights, y)

    fit = fit_model(model, {"shop": SHOP, "X": X, "y": Y})
    assert {"weights[0]", "doubled[0]", "raw[1, west]", "effects[west, 1]"} <= set(fit.summary(5).index)
    assert list(fit.to_arviz(5, groups="posterior").posterior["shop_label"].values) == SHOPS


def test_labels_are_traced_on_many_rows():
    shop = np.repeat(SHOPS, 1500)
    model = lambda shop, area, y: observe((sample_vector("level", int(shop.max()) + 1) + area)[shop], y)  # noqa: E731
    assert resolve_dtypes(model, (shop, AREA[::-1], np.zeros(4500)), is_batched=True)[1].values[
        "area"
    ].tolist() == [0, 1, 2]


def test_full_batch_model_is_first_called_on_all_rows():
    row_counts = []

    def model(shop, y=None, weights=None):
        row_counts.append(len(shop))
        observe(sample_vector("level", 3)[shop], y)

    fit_model(model, pd.DataFrame({"shop": np.repeat(SHOPS, 500), "y": 0.0}))
    assert row_counts[0] == 1500


def sales_model(x, sales=None):
    observe(sample_scalar() * x, sales)


@pytest.mark.parametrize(
    ("column", "message"),
    [("Sales", "column 'Sales'"), (" sales", "column ' sales'"), ("revenue", "no column 'sales'")],
)
def test_missing_observed_column_raises(column, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit_model(sales_model, pd.DataFrame({"x": X.age, column: Y}))


def test_load_applies_saved_schema(shop_fit, tmp_path):
    shop_fit.save(tmp_path / "fit")
    shop = SHOP.astype(pd.CategoricalDtype(SHOPS[::-1]))
    data = DATA | {"shop": shop, "area": AREA[::-1], "X": X.iloc[:, ::-1]}
    loaded = ppgen.load(tmp_path / "fit", shop_model, AutoNormal, data=data)
    assert torch.equal(predict_mean(loaded, DATA), predict_mean(shop_fit, DATA))
    assert loaded.summary(5).equals(shop_fit.summary(5))


def test_file_holds_only_labels_of_latent_entries(tmp_path):
    def model(shop, email, income, y):
        observe(sample_vector("level", 3)[shop] + income[email], y)

    email = pd.Series([f"user{index}@example.com" for index in range(12)])
    shop = SHOP.astype(pd.CategoricalDtype([*SHOPS, "unused"]))
    data = {"shop": shop, "email": email, "income": pd.Series(np.arange(12.0), email), "y": Y}
    fit = fit_model(model, data)
    fit.save(path := tmp_path / "fit")
    assert b"north" in path.read_bytes()
    assert b"example.com" not in path.read_bytes() and b"unused" not in path.read_bytes()
    assert torch.equal(
        predict_mean(ppgen.load(path, model, AutoNormal, data=data), None), predict_mean(fit, None)
    )
    renamed = {"email": email + "x", "income": data["income"].set_axis(email + "x")}
    with pytest.raises(ppgen.BadFile, match="'email' has other labels"):
        ppgen.load(path, model, AutoNormal, data=data | renamed)


def test_date_labels_are_saved(tmp_path):
    data = DATA | {"shop": pd.Categorical(pd.period_range("2020", periods=3)[CODES]), "area": np.zeros(3)}
    fit = fit_model(shop_model, data)
    fit.save(tmp_path / "fit")
    assert ppgen.load(tmp_path / "fit", shop_model, AutoNormal, data=data).summary(5).equals(fit.summary(5))


@pytest.mark.parametrize(
    "times", [1.7e9 + np.arange(12.0), 1_700_000_000 + np.arange(12), 1.7e9 + 1e6 * np.arange(12) + 1]
)
@pytest.mark.parametrize("container", [np.array, pd.DataFrame, torch.tensor, np.ndarray.tolist])
def test_timestamps_keep_resolution(times, container):
    def model(time, y):
        observe(sample_scalar() * pyro.deterministic("elapsed", time.flatten() - 1.7e9) / 1e7, y)

    fit = fit_model(model, (container(times), Y))
    assert fit.sample(1)["elapsed"][0].tolist() == (times - 1.7e9).tolist()


def test_timestamps_raise_with_float32_module():
    network = torch.nn.Linear(2, 1)

    def model(X, y):
        observe(pyro.module("network", network)(X)[:, 0], y)

    assert resolve_dtypes(model, (X[["age"]].assign(constant=0.1), Y))[0] is torch.float32
    with pytest.raises(ValueError, match=r"'X\[time\]' varies too little"):
        resolve(model, (X[["age"]].assign(time=1.7e9 + np.arange(12)), Y))


def convert_to_arrow(frame):
    pytest.importorskip("pyarrow")
    return frame.convert_dtypes(dtype_backend="pyarrow")


def convert_to_arrow_dictionary(frame):
    pyarrow = pytest.importorskip("pyarrow")
    return pyarrow.table(frame.astype({"shop": "category"})).to_pandas(types_mapper=pd.ArrowDtype)


@pytest.mark.parametrize(
    "convert",
    [
        convert_to_arrow,
        convert_to_arrow_dictionary,
        pd.DataFrame.convert_dtypes,
        lambda frame: {name: pd.Series(pd.arrays.SparseArray(c.to_numpy())) for name, c in frame.items()},
        lambda frame: {name: column.array for name, column in frame.convert_dtypes().items()},
    ],
)
def test_extension_columns_match_numpy(convert):
    frame = pd.DataFrame({"shop": SHOP, "count": CODES, "flag": CODES > 0, "x": X.age.where(CODES > 0)})
    expected, actual = (bind_arguments(lambda shop, count, flag, x: None, d) for d in (frame, convert(frame)))
    torch.testing.assert_close(actual.values, expected.values, equal_nan=True)
    assert actual.schema == expected.schema


def test_similar_labels_raise_unless_categorical():
    shop = SHOP.replace("north", "East ")
    with pytest.raises(ValueError, match="'shop' holds the labels 'east' and 'East '"):
        resolve(shop_model, DATA | {"shop": shop, "area": np.zeros(3)})
    assert resolve(shop_model, DATA | {"shop": shop.astype("category"), "area": np.zeros(3)})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("shop;y\n0;1,5\n1;2,5\n", "sep=';'"),
        ("shop\ty\n0\t1.5\n1\t2.5\n", "another separator"),
        ("Report,\nshop,y\n0,1.5\n", "line of its header"),
        ("shop,y\n0,1.5\n1,2.5\n,\n", "'shop' holds NaN or inf in row 2"),
        ("shop,y\n0.0,1.5\n1.0,2.5\n", "'shop' holds whole numbers as floats"),
        ("shop,y\n0,1.5\n1,2.5\n2,#REF!\n", "'y' holds numbers stored as text.*'#REF!'"),
    ],
)
def test_misread_csv_error_names_cause(text, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit_model(lambda shop, y: observe(sample_vector("level", 3)[shop], y), pd.read_csv(io.StringIO(text)))


def test_family_rejects_csv_with_other_separator():
    with pytest.raises(ValueError, match="sep=';'"):
        ppgen.VAE(1).fit(pd.read_csv(io.StringIO("a;b\n0;1,5\n1;2,5\n")))


SELECTIONS = {
    "identity matrix": lambda skill, team: torch.eye(4)[team] @ skill,
    "comparison": lambda skill, team: (team[:, None] == torch.arange(4)).to(skill.dtype) @ skill,
    "reference level": lambda skill, team: torch.cat([torch.zeros(1), skill[1:]])[team],
    "subscript": lambda skill, team: torch.stack([skill[team[row]] for row in range(len(team))]),
    "list": lambda skill, team: torch.stack([skill[code] for code in team.tolist()]),
    "NumPy": lambda skill, team: skill[team.numpy()],
}


@pytest.mark.filterwarnings("ignore::ppgen.UntrustedFitWarning")
@pytest.mark.parametrize("name", SELECTIONS)
def test_label_columns_share_codes_however_they_select(name):
    def model(home, away, y):
        skill = pyro.sample("skill", dist.Normal(0.0, 1.0).expand([4]).to_event(1))
        pyro.deterministic("away_codes", away)
        with pyro.plate("rows", len(y)):
            margin = SELECTIONS[name](skill, home) - SELECTIONS[name](skill, away)
            pyro.sample("y", dist.Normal(margin, 1.0), obs=y)

    data = {"home": list("ABCDAB"), "away": list("BCDBDC"), "y": np.zeros(6)}
    fit = ppgen.fit(model, AutoNormal, data=data, steps=1, seed=0, compile=False, progress=False)
    assert fit.predict(draws=1, sites="away_codes")["away_codes"].flatten().tolist() == [1, 2, 3, 1, 3, 2]
