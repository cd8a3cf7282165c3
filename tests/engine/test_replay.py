"""Graph replay takes the steps that stock Pyro takes, across distributions, guides, ELBOs and optimizers."""

from dataclasses import replace

import pyro
import pyro.distributions as dist
import pyro.distributions.transforms as T
import pytest
import torch
from pyro import infer, optim, poutine
from pyro.distributions import constraints
from pyro.infer import autoguide as auto
from pyro.nn import PyroModule, PyroParam, PyroSample
from torch import nn

from ppgen.engine.backends import Backend
from tests.engine.pyro_reference import Case, assert_fit_matches_pyro

pytestmark = pytest.mark.usefixtures("float64")


def assert_replays(build_case, **options):
    fit = assert_fit_matches_pyro(build_case, **options)
    assert fit.history.backend is Backend.REPLAY, fit.history.reason
    return fit


def parametrize_cases(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=cases.keys())


# Each maps three real numbers to a distribution.
CONTINUOUS = {
    "Normal": lambda t: dist.Normal(t[0], t[1].exp()),
    "LogNormal": lambda t: dist.LogNormal(t[0], t[1].exp()),
    "Gamma": lambda t: dist.Gamma(t[0].exp(), t[1].exp()),
    "InverseGamma": lambda t: dist.InverseGamma(3 + t[0].exp(), t[1].exp()),
    "Beta": lambda t: dist.Beta(t[0].exp(), t[1].exp()),
    "Dirichlet": lambda t: dist.Dirichlet(t.exp()),
    "StudentT": lambda t: dist.StudentT(2 + t[0].exp(), t[1], t[2].exp()),
    "Laplace": lambda t: dist.Laplace(t[0], t[1].exp()),
    "HalfCauchy": lambda t: dist.HalfCauchy(t[0].exp()),
    "Exponential": lambda t: dist.Exponential(t[0].exp()),
    "Weibull": lambda t: dist.Weibull(t[0].exp(), 1 + t[1].exp()),
    "MultivariateNormal": lambda t: dist.MultivariateNormal(t, torch.eye(3) + t.outer(t)),
    "LowRankNormal": lambda t: dist.LowRankMultivariateNormal(t, t[:, None], t.exp()),
    "LKJCholesky": lambda t: dist.LKJCholesky(3, t[0].exp()),
    "MixtureSameFamily": lambda t: dist.MixtureSameFamily(dist.Categorical(logits=t), dist.Normal(t, 1.0)),
    "RelaxedOneHot": lambda t: dist.RelaxedOneHotCategorical(torch.tensor(2.0), logits=t),
}
DISCRETE = {
    "Bernoulli": lambda t: dist.Bernoulli(logits=t[0]),
    "Categorical": lambda t: dist.Categorical(logits=t),
    "OneHotCategorical": lambda t: dist.OneHotCategorical(logits=t),
    "Poisson": lambda t: dist.Poisson(t[0].exp()),
    "NegativeBinomial": lambda t: dist.NegativeBinomial(t[0].exp(), logits=t[1]),
    "Binomial": lambda t: dist.Binomial(7, logits=t[0]),
    "BetaBinomial": lambda t: dist.BetaBinomial(t[0].exp(), t[1].exp(), 7),
    "GammaPoisson": lambda t: dist.GammaPoisson(t[0].exp(), t[1].exp()),
}
LIKELIHOODS = {
    "Uniform": lambda t: dist.Uniform(-5 - t[0].exp(), 5 + t[1].exp()),
    "ZeroInflatedPoisson": lambda t: dist.ZeroInflatedPoisson(t[0].exp(), gate_logits=t[1]),
    "ZeroInflatedNegativeBinomial": lambda t: dist.ZeroInflatedNegativeBinomial(
        t[0].exp(), logits=t[1], gate=t[2].sigmoid()
    ),
    "Multinomial": lambda t: dist.Multinomial(5, logits=t),
    "Geometric": lambda t: dist.Geometric(logits=t[0]),
    "OrderedLogistic": lambda t: dist.OrderedLogistic(t[0], t[1:].exp().cumsum(0)),
    "VonMises": lambda t: dist.VonMises(t[0], t[1].exp()),
}


@parametrize_cases(CONTINUOUS | DISCRETE | LIKELIHOODS)
def test_likelihoods(case):
    def model(y):
        t = pyro.sample("t", dist.Normal(torch.zeros(3), 1.0).to_event(1))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", case(t), obs=y)

    assert_replays(lambda: Case(model, auto.AutoNormal, (case(torch.zeros(3)).sample((9,)),)))


@parametrize_cases(CONTINUOUS | DISCRETE)
def test_latents_with_pathwise_or_score_function_gradients(case):
    def model(y):
        z = pyro.sample("z", case(torch.tensor([0.3, -0.2, 0.1])))
        pyro.sample("y", dist.Normal((1.0 * z).flatten()[-1], 1.0), obs=y)

    def guide(y):
        pyro.sample("z", case(pyro.param("t", torch.tensor([0.5, 0.1, -0.1]))))

    assert_replays(lambda: Case(model, guide, (torch.tensor(0.7),)))


def regression(x, y):
    w = pyro.sample("w", dist.Normal(torch.zeros(2), 1.0).to_event(1))
    sigma = pyro.sample("sigma", dist.LogNormal(0.0, 1.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal((x * w).sum(-1), sigma), obs=y)


def regression_guide(x, y):
    scale = pyro.param("scale", torch.full((3,), 0.3), constraints.positive)
    pyro.sample("w", dist.Normal(pyro.param("loc", torch.zeros(2)), scale[:2]).to_event(1))
    pyro.sample("sigma", dist.LogNormal(pyro.param("log_sigma", torch.tensor(0.1)), scale[2]))


def make_regression_case(guide=regression_guide, **changes):
    return Case(regression, guide, (torch.randn(8, 2), torch.randn(8)), **changes)


AUTOGUIDES = [
    auto.AutoNormal,
    auto.AutoDelta,
    auto.AutoDiagonalNormal,
    auto.AutoMultivariateNormal,
    auto.AutoLowRankMultivariateNormal,
    auto.AutoIAFNormal,
    auto.AutoStructured,
    auto.AutoGaussian,
    auto.AutoNormalMessenger,
    auto.AutoHierarchicalNormalMessenger,
    auto.AutoRegressiveMessenger,
]


@pytest.mark.parametrize("kind", AUTOGUIDES)
@pytest.mark.parametrize("as_class", [True, False], ids=["class", "instance"])
def test_autoguides(kind, as_class):
    assert_replays(lambda: make_regression_case(kind if as_class else kind(regression)))


def test_autoguide_list():
    def build_case():
        guide = auto.AutoGuideList(regression)
        guide.append(auto.AutoMultivariateNormal(poutine.block(regression, expose=["w"])))
        guide.append(auto.AutoDelta(poutine.block(regression, expose=["sigma"])))
        return make_regression_case(guide)

    assert_replays(build_case)


@pytest.mark.parametrize("kind", [auto.AutoNormal, auto.AutoMultivariateNormal])
def test_constrained_latents_under_an_autoguide(kind):
    def model(y):
        corr = pyro.sample("corr", dist.LKJCholesky(3, 2.0))
        shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
        high = pyro.sample("high", dist.Uniform(1.0, 3.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.MultivariateNormal(shares * high, scale_tril=corr), obs=y)

    def build_case(loss=infer.JitTrace_ELBO):
        return Case(model, kind, (torch.randn(5, 3),), loss())

    assert_replays(build_case, stock=lambda: build_case(infer.Trace_ELBO))


@pytest.mark.parametrize(
    "flow",
    [
        T.spline,
        T.spline_coupling,
        T.spline_autoregressive,
        T.affine_coupling,
        T.affine_autoregressive,
        T.planar,
    ],
)
def test_flow_guides(flow):
    def build_case():
        transform = flow(2)

        def guide(x, y):
            pyro.module("flow", transform)
            base = dist.Normal(torch.zeros(2), 2.0).to_event(1)
            pyro.sample("w", dist.TransformedDistribution(base, [transform]))
            pyro.sample("sigma", dist.LogNormal(0.0, 0.1))

        return make_regression_case(guide)

    assert_replays(build_case)


@parametrize_cases(
    {
        "particles": lambda: infer.Trace_ELBO(num_particles=3),
        "vectorized": lambda: infer.Trace_ELBO(3, max_plate_nesting=1, vectorize_particles=True),
        "vectorized, nesting guessed": lambda: infer.Trace_ELBO(3, vectorize_particles=True),
        "mean field": infer.TraceMeanField_ELBO,
        "graph": infer.TraceGraph_ELBO,
        "enum": lambda: infer.TraceEnum_ELBO(max_plate_nesting=1),
        "enum, nesting guessed": infer.TraceEnum_ELBO,
        "Renyi": lambda: infer.RenyiELBO(alpha=0.5, num_particles=3),
        "Renyi, vectorized": lambda: infer.RenyiELBO(num_particles=3, vectorize_particles=True),
    }
)
def test_elbos(case):
    assert_replays(lambda: make_regression_case(loss=case()))


@pytest.mark.parametrize("name", ["Trace_ELBO", "TraceGraph_ELBO", "TraceEnum_ELBO", "TraceMeanField_ELBO"])
def test_jit_elbos_match_their_base_classes(name):
    fit = assert_replays(
        lambda: make_regression_case(loss=getattr(infer, f"Jit{name}")()),
        stock=lambda: make_regression_case(loss=getattr(infer, name)()),
    )
    assert f"used {name} for Jit{name}" in str(fit.history)


def mixture(mark):
    def model(y):
        weights = pyro.param("weights", torch.tensor([0.2, 0.8, 0.5]), constraints.simplex)
        locs = pyro.sample("locs", dist.Normal(torch.arange(3.0), 1.0).to_event(1))
        with pyro.plate("rows", len(y)):
            k = pyro.sample("k", dist.Categorical(weights), infer=mark)
            pyro.sample("y", dist.Normal(locs[k], 1.0), obs=y)

    return model


def mixture_guide(mark):
    def guide(y):
        pyro.sample("locs", dist.Normal(pyro.param("loc", torch.arange(3.0)), 0.3).to_event(1))
        if mark is not None:
            with pyro.plate("rows", len(y)):
                pyro.sample("k", dist.Categorical(logits=pyro.param("q", torch.zeros(len(y), 3))), infer=mark)

    return guide


PARALLEL = {"enumerate": "parallel"}


@parametrize_cases(
    {
        "in the model": (PARALLEL, None),
        "in the guide": ({}, PARALLEL),
        "in both": (PARALLEL, PARALLEL),
        "in sequence": ({}, {"enumerate": "sequential"}),
    }
)
def test_default_loss_marginalizes_enumerated_sites(case):
    def build_case(loss=None):
        return Case(mixture(case[0]), mixture_guide(case[1]), (torch.randn(4),), loss)

    fit = assert_replays(build_case, stock=lambda: build_case(infer.TraceEnum_ELBO(max_plate_nesting=1)))
    assert "used TraceEnum_ELBO, to sum out 'k'" in str(fit.history)


@pytest.mark.parametrize("as_class", [True, False], ids=["class", "instance"])
def test_autoguide_omits_enumerated_sites(as_class):
    model = mixture(PARALLEL)

    def stock():
        guide = auto.AutoNormal(poutine.block(model, hide=["k"]))
        return Case(model, guide, (torch.randn(4),), infer.TraceEnum_ELBO(max_plate_nesting=1))

    guide = auto.AutoNormal if as_class else auto.AutoNormal(model)
    assert_replays(lambda: replace(stock(), guide=guide, loss=None), stock=stock)


def test_score_function_sites_under_tracegraph():
    assert_replays(lambda: Case(mixture({}), mixture_guide({}), (torch.randn(4),), infer.TraceGraph_ELBO()))


def test_decaying_baseline_in_parameter_store():
    guide = mixture_guide({"baseline": {"use_decaying_avg_baseline": True}})
    fit = assert_fit_matches_pyro(
        lambda: Case(mixture({}), guide, (torch.randn(4),), infer.TraceGraph_ELBO())
    )
    assert "baseline_avg_downstream_cost_k" in fit.history.reason


def test_markov_chain_with_zero_probability_transition():
    def model(y):
        free = pyro.param("moves", torch.tensor([[1.0, 2, 1], [2, 1, 1], [1, 1, 3]]), constraints.positive)
        moves, state = free * (1 - torch.eye(3)), 0
        locs = pyro.sample("locs", dist.Normal(torch.arange(3.0), 1.0).to_event(1))
        for t in pyro.markov(range(len(y))):
            state = pyro.sample(f"state_{t}", dist.Categorical(moves[state]), infer=PARALLEL)
            pyro.sample(f"y_{t}", dist.Normal(locs[state], 1.0), obs=y[t])

    loss = infer.TraceEnum_ELBO(max_plate_nesting=0)
    assert_replays(lambda: Case(model, mixture_guide(None), (torch.randn(4),), loss))


@parametrize_cases(
    {
        "Adam": lambda: optim.Adam({"lr": 0.1, "betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 0.3}),
        "AdamW": lambda: optim.AdamW({"lr": 0.1}),
        "ClippedAdam": lambda: optim.ClippedAdam({"lr": 0.1, "lrd": 0.8, "clip_norm": 1.0, "eps": 0.01}),
        "ClippedAdam, decay": lambda: optim.ClippedAdam({"lr": 0.1, "weight_decay": 0.5}),
        "by parameter": lambda: optim.Adam(lambda name: {"lr": 0.1 if name == "loc" else 0.01}),
        "amsgrad": lambda: optim.Adam({"lr": 0.1, "amsgrad": True}),
        "SGD": lambda: optim.SGD({"lr": 0.001, "momentum": 0.9}),
        "clip_args": lambda: optim.Adam({"lr": 0.1}, {"clip_norm": 0.5}),
        "AdagradRMSProp": lambda: optim.AdagradRMSProp({"eta": 0.1}),
    }
)
def test_optimizers(case):
    assert_replays(lambda: make_regression_case(optimizer=case()))


class LastState(nn.GRU):
    def forward(self, x):
        return super().forward(x[..., None])[0][:, -1]


@parametrize_cases(
    {
        "linear": lambda: [nn.Linear(6, 4), nn.ReLU(inplace=True)],
        "dropout": lambda: [nn.Linear(6, 4), nn.Dropout(0.3)],
        "batch norm": lambda: [nn.Linear(6, 4, bias=False), nn.BatchNorm1d(4)],
        "layer norm": lambda: [nn.Linear(6, 4), nn.LayerNorm(4), nn.GELU()],
        "conv": lambda: [nn.Unflatten(1, (1, 6)), nn.Conv1d(1, 2, 3), nn.MaxPool1d(2), nn.Flatten()],
        "GRU": lambda: [LastState(1, 4, batch_first=True)],
    }
)
def test_amortized_guides(case):
    def build_case():
        encoder, decoder = nn.Sequential(*case(), nn.Linear(4, 2)), nn.Linear(1, 6)

        def model(x):
            pyro.module("decoder", decoder)
            with pyro.plate("rows", len(x)):
                z = pyro.sample("z", dist.Normal(torch.zeros(1), 1.0).to_event(1))
                pyro.sample("x", dist.Normal(decoder(z), 1.0).to_event(1), obs=x)

        def guide(x):
            loc, log_scale = pyro.module("encoder", encoder)(x).chunk(2, -1)
            with pyro.plate("rows", len(x)):
                pyro.sample("z", dist.Normal(loc, log_scale.exp()).to_event(1))

        return Case(model, guide, (torch.randn(5, 6),))

    assert_replays(build_case)


class BayesianLinear(PyroModule):
    def __init__(self):
        super().__init__()
        self.linear = PyroModule[nn.Linear](2, 1)
        self.linear.weight = PyroSample(dist.Normal(0.0, 1.0).expand([1, 2]).to_event(2))
        self.sigma = PyroParam(torch.tensor(1.0), constraints.positive)

    def forward(self, x, y):
        mean = self.linear(x).squeeze(-1)
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(mean, self.sigma), obs=y)


def test_pyro_module():
    assert_replays(lambda: replace(make_regression_case(auto.AutoNormal), model=BayesianLinear()))


@pytest.mark.parametrize("automatic", [True, False], ids=["autoguide", "by hand"])
def test_plates_with_subsample_size(automatic):
    def model(y):
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(y), subsample_size=3) as rows:
            z = pyro.sample("z", dist.Normal(mu, 1.0))
            pyro.sample("y", dist.Normal(z, 1.0), obs=y[rows])

    def guide(y):
        pyro.sample("mu", dist.Normal(pyro.param("mu_loc", torch.tensor(0.0)), 0.3))
        with pyro.plate("rows", len(y), subsample_size=3):
            pyro.sample("z", dist.Normal(pyro.param("z_loc", torch.zeros(len(y)), event_dim=0), 0.5))

    def build_case():
        plates = lambda y: pyro.plate("rows", len(y), subsample_size=3)  # noqa: E731
        return Case(
            model, auto.AutoNormal(model, create_plates=plates) if automatic else guide, (torch.randn(9),)
        )

    assert_replays(build_case)


def test_masks_scales_factors_and_sequential_plates():
    def model(x, y):
        w = pyro.sample("w", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        sigma = pyro.sample("sigma", dist.LogNormal(0.0, 1.0))
        pyro.factor("smooth", -pyro.deterministic("gap", w[0] - w[1]).square())
        for i in pyro.plate("first", 2):
            pyro.sample(f"y_{i}", dist.Normal(x[i] @ w, sigma), obs=y[i])
        with pyro.plate("rows", len(y)), poutine.mask(mask=y > 0), poutine.scale(scale=0.5):
            pyro.sample("y", dist.Normal(x @ w + x[y > 0].mean(), sigma), obs=y)

    assert_replays(lambda: replace(make_regression_case(), model=model))
