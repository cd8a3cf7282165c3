import itertools
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib import pyplot
from pyro import poutine
from pyro.distributions import constraints
from pyro.infer.reparam import LocScaleReparam
from pyro.nn import PyroModule, PyroSample
from pyro.ops.indexing import Vindex

from models import eight_schools, gaussian_mixture, hierarchical_regression, logistic_regression, vae
from ppgen.dag.graph import graph

ROWS = torch.linspace(-1, 1, 6)
GALLERY = [
    (eight_schools, eight_schools.model, eight_schools.DATA),
    (hierarchical_regression, hierarchical_regression.model, (torch.arange(6) % 3, ROWS, ROWS.exp())),
    (logistic_regression, logistic_regression.model, (np.ones((6, 2)), np.ones(6))),
    (gaussian_mixture, gaussian_mixture.model, ROWS),
    (vae, vae.VAE(4, 3, 2).model, torch.ones(6, 4)),
]


def sample_normal(name, loc=0.0, **options):
    return pyro.sample(name, dist.Normal(loc, 1.0), **options)


def confounded_model(x=None):
    z = sample_normal("z")
    y = sample_normal("y", 2 * z)
    sample_normal("x", 3 * y + z, obs=x)


def nested_plate_model(y):
    top = sample_normal("top")
    with pyro.plate("schools", 3):
        school = sample_normal("school", top)
        with pyro.plate("pupils", 4):
            mean = pyro.deterministic("mean", school + sample_normal("pupil"), event_dim=0)
            sample_normal("y", mean, obs=y)


def factor_model():
    a, b = sample_normal("a"), sample_normal("b")
    sample_normal("c")
    pyro.factor("tie", -((a - sample_normal("d", b)) ** 2))


def crossed_plate_model():
    users, items, days = (pyro.plate(name, 2, dim=-i) for i, name in enumerate(["users", "items", "days"], 1))
    scale = sample_normal("scale")
    with users, items:
        taste = sample_normal("taste", scale)
    with users, days:
        mood = sample_normal("mood", scale)
    with items, days:
        price = sample_normal("price")
    with users, items, days:
        sample_normal("rating", taste + mood + price + scale, obs=torch.zeros(2, 2, 2))


# Factorization


@pytest.mark.parametrize(("module", "model", "data"), GALLERY)
def test_gallery_factorization_matches_docstring(module, model, data):
    assert str(graph(model, data)) == module.__doc__.splitlines()[0]


def test_parents_are_direct_and_in_program_order():
    dag = graph(confounded_model, {"x": torch.tensor(0.0)})
    assert str(dag) == "p(x|z,y) p(y|z) p(z)"
    assert dag.parents == {"z": (), "y": ("z",), "x": ("z", "y")}


def assign_elements(a, b, k):
    buffer = torch.zeros(2)
    buffer[0], buffer[1] = a, b
    return buffer[0]


def add_through_view(a, b, k):
    buffer = torch.zeros(2)
    buffer[:1].add_(b)
    return buffer.sum()


def assign_at_latent_index(a, b, k):
    buffer = torch.zeros(2)
    buffer[k] = 1.0
    return buffer[0]


def write_to_out(a, b, k):
    buffer = torch.zeros(())
    torch.add(a, b, out=buffer)
    return buffer


def rebind_data(a, b, k):
    buffer = torch.zeros(())
    buffer.data = b
    return buffer


def compute_gradient(a, b, k):
    return torch.autograd.grad(a.requires_grad_() ** 2, a)[0]


def make_three_latent_model(function):
    def model():
        a, b = sample_normal("a"), sample_normal("b")
        k = pyro.sample("k", dist.Categorical(torch.ones(2)), infer={"enumerate": "parallel"})
        sample_normal("y", function(a, b, k))

    return model


@pytest.mark.parametrize(
    ("function", "parents"),
    [
        (lambda a, b, k: ROWS[k], "k"),
        (lambda a, b, k: Vindex(torch.eye(2))[k, 0], "k"),
        (lambda a, b, k: ROWS[:k].sum(), "k"),
        (lambda a, b, k: torch.tensor([a, b]).sum(), "ab"),
        (lambda a, b, k: torch.where(a > 0, b, 0.0), "ab"),
        (lambda a, b, k: torch.stack([a, b]).max(0).values.detach(), "ab"),
        (lambda a, b, k: torch.zeros_like(a) + k.new_ones(k.shape) + b.expand_as(a).to(a), "b"),
        (lambda a, b, k: torch.ones_like(ROWS[a < ROWS]).sum(), "a"),
        (lambda a, b, k: torch.nn.GRU(1, 2)(b.reshape(1, 1))[0].sum(), "b"),
        (lambda a, b, k: torch.vmap(torch.mul, (0, None))(a * ROWS, b).sum(), "ab"),
        (lambda a, b, k: torch.vmap(torch.sin)(a * ROWS).sum(), "a"),
        (lambda a, b, k: dist.Normal(a, 1.0, validate_args=True).cdf(b), "ab"),
        (assign_elements, "a"),
        (add_through_view, "b"),
        (assign_at_latent_index, "k"),
        (write_to_out, "ab"),
        (rebind_data, "b"),
        (compute_gradient, "a"),
    ],
)
def test_dependencies_propagate_through_torch_operations(function, parents):
    assert graph(make_three_latent_model(function)).parents["y"] == tuple(parents)


@pytest.mark.parametrize(
    ("function", "site"),
    [
        (lambda a, b, k: a.item(), "a"),
        (lambda a, b, k: a if b > 0 else -a, "b"),
        (lambda a, b, k: [a, b][k], "k"),
        (lambda a, b, k: math.exp(a), "a"),
        (lambda a, b, k: float(np.asarray(b)), "b"),
        (lambda a, b, k: (a * ROWS).tolist()[0], "a"),
        (lambda a, b, k: torch.Tensor([a]), "a"),
        (lambda a, b, k: float(len(ROWS[a < ROWS])), "a"),
        (lambda a, b, k: float(ROWS[:k].shape[0]), "k"),
    ],
)
def test_non_tensor_conversion_raises_with_source_line(function, site):
    line = function.__code__.co_firstlineno
    with pytest.raises(
        ValueError, match=rf"'{site}' is converted to a non-tensor at .*test_graph.py:{line}\n.*lambda a"
    ):
        graph(make_three_latent_model(function))


@pytest.mark.parametrize(
    "distribution",
    [
        lambda a: dist.Uniform(a, a + 1),
        lambda a: dist.Binomial(5, logits=a),
        lambda a: dist.Categorical(logits=a * ROWS),
        lambda a: dist.Dirichlet((a * ROWS).exp()),
        lambda a: dist.MultivariateNormal(torch.zeros(2), a.exp() * torch.eye(2)),
        lambda a: dist.LKJCholesky(3, a.exp()),
        lambda a: dist.VonMises(a, 1.0),
        lambda a: dist.Stable(1.5, 0.0, loc=a),
        lambda a: dist.Delta(a),
        lambda a: dist.ImproperUniform(constraints.greater_than(a), (), ()),
    ],
)
def test_distributions_depend_on_their_parameters(distribution):
    assert str(graph(lambda: pyro.sample("x", distribution(sample_normal("a"))))) == "p(x|a) p(a)"


def test_chain_in_shared_buffer_is_markov():
    def model():
        states = torch.zeros(4)
        for t in pyro.plate("time", 3):
            states[t + 1] = sample_normal(f"s{t}", states[t])

    assert str(graph(model)) == "p(s2|s1) p(s1|s0) p(s0)"


def test_deterministic_and_reparameterized_sites_propagate_parents():
    assert (
        str(graph(nested_plate_model, torch.zeros(4, 3))) == "p(y|school,pupil) p(pupil) p(school|top) p(top)"
    )
    decentered = poutine.reparam(confounded_model, {"y": LocScaleReparam(0.0)})
    assert graph(decentered).parents["x"] == ("z", "y_decentered")


def test_deterministic_function_of_data_is_constant():
    def model(y):
        sample_normal("y", sample_normal("mu"), obs=pyro.deterministic("log_y", y.log()))

    assert str(graph(model, torch.ones(()))) == "p(y|mu) p(mu)"


def test_subsample_site_is_excluded_and_latent_mask_is_parent():
    def model(y):
        keep = pyro.sample("keep", dist.Bernoulli(0.5))
        with pyro.plate("rows", len(y), subsample_size=2) as rows, poutine.mask(mask=keep.bool()):
            sample_normal("y", obs=y[rows])

    assert str(graph(model, torch.full((6,), torch.nan))) == "p(y|keep) p(keep)"


def return_value_model(table):
    sample_normal("y", 2 * sample_normal("x", obs=table[:, 0]) + table[:, 2], obs=table[:, 1])


def obs_tensor_model(table):
    sample_normal("x", obs=table[:, 0])
    sample_normal("y", 2 * table[:, 0], obs=table[:, 1])


@pytest.mark.parametrize("model", [return_value_model, obs_tensor_model])
def test_observed_site_can_be_parent(model):
    assert str(graph(model, torch.zeros(1, 3).expand(2, 3))) == "p(y|x) p(x)"


def test_unobserved_table_columns_are_not_parents():
    def model(table):
        sample_normal("x", obs=table[:, 0])
        sample_normal("y", table[:, 2], obs=table[:, 1])
        sample_normal("repeated", obs=table[:, 0])

    assert str(graph(model, torch.zeros(1, 3))) == "p(repeated) p(y) p(x)"


def test_pyro_module_weights_are_sites():
    class Regression(PyroModule):
        def __init__(self):
            super().__init__()
            self.line = PyroModule[torch.nn.Linear](1, 1)
            self.line.weight = PyroSample(dist.Normal(0.0, 1.0).expand([1, 1]).to_event(2))

        def forward(self, x):
            sample_normal("y", self.line(x))

    assert str(graph(Regression(), torch.ones(1))) == "p(y|line.weight) p(line.weight)"


def test_param_store_is_read_and_global_state_is_unchanged():
    def model():
        sample_normal("x", pyro.param("trained") + 0 * pyro.param("new", lambda: torch.randn(())))

    with pyro.get_param_store().scope():
        pyro.param("trained", torch.tensor(100.0))
        state = torch.get_rng_state()
        assert graph(model).sample(10, seed=0)["x"].min() > 90
        assert list(pyro.get_param_store().keys()) == ["trained"]
        assert torch.equal(torch.get_rng_state(), state)


def test_empty_model_and_non_tensor_site_raise():
    with pytest.raises(ValueError, match="no sites"):
        graph(lambda: None)
    with pytest.raises(TypeError, match="'x' must be a tensor; got float"):
        graph(lambda: sample_normal("x", obs=1.0))


# Independence


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(st.lists(st.booleans(), min_size=6, max_size=6), st.sets(st.integers(0, 3), max_size=2))
def test_d_separation_matches_joint_table(edge_mask, factor_inputs):
    names, rng = "abcd", np.random.default_rng(0)
    edges = list(itertools.compress(itertools.combinations(range(4), 2), edge_mask))
    parents = [[i for i, j in edges if j == child] for child in range(4)]
    tables = [rng.dirichlet([2, 2], size=(2,) * len(indices)) for indices in parents]
    potential = rng.uniform(0.2, 5, size=(2,) * len(factor_inputs))

    def model():
        values = []
        for name, indices, table in zip(names, parents, tables, strict=True):
            probs = torch.tensor(table)[tuple(values[i] for i in indices)]
            values.append(pyro.sample(name, dist.Categorical(probs)))
        pyro.factor("potential", torch.tensor(potential).log()[tuple(values[i] for i in factor_inputs)])

    terms = [part for i, table in enumerate(tables) for part in (table, [*parents[i], i])]
    joint = np.einsum(*terms, potential, list(factor_inputs), range(4))
    dag = graph(model)
    for a, b in itertools.combinations(range(4), 2):
        for given_mask in itertools.product([False, True], repeat=2):
            given_indices = list(itertools.compress(sorted({0, 1, 2, 3} - {a, b}), given_mask))
            p = np.einsum(joint, range(4), [a, b, *given_indices])
            independent = np.allclose(p[0, 0] * p[1, 1], p[0, 1] * p[1, 0], rtol=1e-10, atol=0)
            assert dag.independent(names[a], names[b], [names[i] for i in given_indices]) == independent


def test_collections_and_deterministic_sites_in_queries():
    dag = graph(nested_plate_model, torch.zeros(4, 3))
    assert dag.independent(["top", "school"], {"pupil"})
    assert not dag.independent(["top", "school"], {"pupil"}, given="y")
    assert dag.independent("y", ("top", "pupil"), given="mean")


def test_factor_couples_parents():
    dag = graph(factor_model)
    assert str(dag) == "tie(a,d) p(d|b) p(c) p(b) p(a)"
    assert not dag.independent("a", "b")
    assert dag.independent("a", "b", given="d")


def test_observed_function_of_latents_is_factor():
    dag = graph(lambda: sample_normal("gap", obs=sample_normal("a") - sample_normal("b")))
    assert str(dag) == "gap(a,b) p(b) p(a)"
    assert not dag.independent("a", "b")


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (("a", "e"), "no site 'e'. Its sites are 'a', 'b', 'c', 'd', 'tie'"),
        (("a", "b", "tie"), "'tie' is a factor"),
        (("a", "b", "a"), "share 'a'"),
    ],
)
def test_invalid_independence_query_raises(query, message):
    with pytest.raises(ValueError, match=message):
        graph(factor_model).independent(*query)


# Sampling


def test_draws_match_joint_covariance_and_ignore_observations():
    draws = graph(confounded_model, {"x": torch.tensor(50.0)}).sample(20_000, seed=0)
    covariance = torch.stack([draws[name] for name in "zyx"]).cov()
    expected = torch.tensor([[1.0, 2, 7], [2, 5, 17], [7, 17, 59]])
    torch.testing.assert_close(covariance, expected, rtol=0.05, atol=0)


def test_intervention_affects_only_descendants():
    draws = graph(confounded_model).sample(20_000, do={"y": 2}, seed=0)
    assert torch.equal(draws["y"], torch.full((20_000,), 2.0))
    # Conditioning on y = 2 would give 0.8 and 6.8.
    assert draws["z"].mean() == pytest.approx(0, abs=0.05)
    assert draws["x"].mean() == pytest.approx(6, abs=0.05)


def test_draw_shapes_match_plates():
    draws = graph(nested_plate_model, torch.zeros(4, 3)).sample(5, do={"school": np.array([1.0, 2.0, 3.0])})
    shapes = {"top": (5,), "school": (5, 3), "pupil": (5, 4, 3), "mean": (5, 4, 3), "y": (5, 4, 3)}
    assert {name: value.shape for name, value in draws.items()} == shapes
    torch.testing.assert_close(draws["mean"], draws["pupil"] + torch.tensor([1.0, 2.0, 3.0]))


def test_interventions_on_discrete_and_observed_sites():
    interventions = {"assignment": 1, "locs": [-9, 9], "scales": 0.01}
    mixture = graph(gaussian_mixture.model, ROWS).sample(3, do=interventions, seed=0)
    torch.testing.assert_close(mixture["x"], torch.full((3, 6), 9.0), rtol=0.01, atol=0)
    line = graph(return_value_model, torch.zeros(1, 3)).sample(2000, do={"x": 5.0}, seed=0)
    assert line["y"].mean() == pytest.approx(10, abs=0.1)


def test_seeded_draws_are_reproducible():
    first, repeated, other = (graph(confounded_model).sample(3, seed=seed)["x"] for seed in (1, 1, 2))
    assert torch.equal(first, repeated)
    assert not torch.equal(first, other)


@pytest.mark.parametrize(
    "flat", [dist.Normal(0.0, 1.0).mask(False), dist.ImproperUniform(constraints.real, (), ())]
)
def test_flat_prior_requires_intervention(flat):
    dag = graph(lambda: sample_normal("y", pyro.sample("b", flat)))
    with pytest.raises(ValueError, match="'b' has a flat prior"):
        dag.sample(1)
    assert dag.sample(2000, do={"b": 7.0}, seed=0)["y"].mean() == pytest.approx(7, abs=0.1)


@pytest.mark.parametrize(
    ("model", "data", "options", "message"),
    [
        (factor_model, None, {}, "'tie' is a factor"),
        (obs_tensor_model, torch.zeros(1, 3), {}, "'y' reads the data observed at 'x'"),
        (confounded_model, None, {"n": 0}, "n must be a positive integer; got 0"),
        (confounded_model, None, {"do": {"w": 1.0}}, "no site 'w'"),
        (nested_plate_model, torch.zeros(4, 3), {"do": {"mean": 1.0}}, "'mean' is deterministic"),
        (
            nested_plate_model,
            torch.zeros(4, 3),
            {"do": {"school": [1.0, 2.0]}},
            r"'school'.*\(3,\); got \(2,\)",
        ),
        (gaussian_mixture.model, ROWS, {"do": {"assignment": 0.5}}, "'assignment'.*must be an integer in"),
    ],
)
def test_invalid_sample_request_raises(model, data, options, message):
    with pytest.raises(ValueError, match=message):
        graph(model, data).sample(**{"n": 2} | options)


# Plotting


@pytest.fixture
def plot_patches():
    def plot_model(model, data=None):
        figure = graph(model, data).plot()
        figure.canvas.draw()
        return [patch for patch in figure.axes[0].patches if patch.get_label()]

    yield plot_model
    pyplot.close("all")


@pytest.mark.parametrize(
    ("model", "data", "plates"),
    [
        (
            nested_plate_model,
            torch.zeros(4, 3),
            {"schools (3)": "school pupil mean y", "pupils (4)": "pupil mean y"},
        ),
        (*GALLERY[3][1:], {"components (2)": "locs scales", "rows (6)": "assignment x"}),
        (
            crossed_plate_model,
            None,
            {
                "users (2)": "taste mood rating",
                "items (2)": "taste price rating",
                "days (2)": "mood price rating",
            },
        ),
    ],
)
def test_plate_boxes_contain_exactly_their_sites(plot_patches, model, data, plates):
    artists = [(patch.get_label(), patch.get_window_extent()) for patch in plot_patches(model, data)]
    nodes = {label: extent for label, extent in artists if label not in plates}
    for plate, members in plates.items():
        boxes = [extent for label, extent in artists if label == plate]
        overlapping = {name for name, node in nodes.items() if any(box.overlaps(node) for box in boxes)}
        contained = {
            name
            for name, node in nodes.items()
            if any(box.count_contains(node.corners()) == 4 for box in boxes)
        }
        assert overlapping == contained == set(members.split())


def test_only_observed_sites_are_shaded_and_names_are_plain_text(plot_patches):
    before = dict(pyplot.rcParams)
    artists = plot_patches(
        lambda: sample_normal(r"$\nonsense$", sample_normal("net$$$w"), obs=torch.zeros(()))
    )
    shaded = {patch.get_label(): patch.get_facecolor() != (1, 1, 1, 1) for patch in artists}
    assert shaded == {"net$$$w": False, r"$\nonsense$": True}
    assert dict(pyplot.rcParams) == before


def test_matplotlib_and_networkx_are_imported_lazily():
    code = "import sys, ppgen.dag.graph; sys.exit('matplotlib' in sys.modules or 'networkx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2]).returncode == 0
