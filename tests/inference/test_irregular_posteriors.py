"""Default fits of posteriors with boundaries and spikes, against quadrature."""

import pyro
import pyro.distributions as dist
import pytest
import torch

import ppgen
from ppgen.program.supports import get_support

pytestmark = pytest.mark.usefixtures("float64")

OBSERVATIONS = [0.3, 2.9, 1.1, 2.2, 0.7]


def assert_fit_matches(model, grid, log_density, seed=0):
    weights = log_density.softmax(0)
    mean = weights @ grid
    sd = (weights @ (grid - mean).square()).sqrt()
    fit = ppgen.fit(model, seed=seed, compile="replay", progress=False)
    draws = fit.sample(4000)["x"]
    assert fit.diagnose().ok
    assert abs(draws.mean() - mean) / sd < 0.1 and abs(draws.std() / sd - 1) < 0.1
    return fit


def test_upper_bound_of_a_uniform_likelihood(tmp_path):
    def model():
        x = pyro.sample("x", dist.LogNormal(0.0, 0.5))
        pyro.sample("other", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Uniform(0.0, x).expand([5]).to_event(1), obs=torch.tensor(OBSERVATIONS))

    grid = torch.linspace(2.9, 30, 20_000)
    fit = assert_fit_matches(model, grid, dist.LogNormal(0.0, 0.5).log_prob(grid) - 5 * grid.log())
    fit.save(tmp_path / "fit.pt")
    assert torch.equal(ppgen.load(tmp_path / "fit.pt", model).sample(seed=0)["x"], fit.sample(seed=0)["x"])


def test_lower_bound_of_a_pareto_likelihood_ignores_masked_rows():
    def model():
        x, y = pyro.sample("x", dist.LogNormal(-2.0, 0.5)), torch.tensor([*OBSERVATIONS, 0.01])
        with pyro.plate("rows", 6), pyro.poutine.mask(mask=y > 0.1):
            pyro.sample("y", dist.Pareto(x, 1.0, validate_args=False), obs=y)

    grid = torch.linspace(1e-3, 0.3, 20_000)
    fit = assert_fit_matches(model, grid, dist.LogNormal(-2.0, 0.5).log_prob(grid) + 5 * grid.log())
    assert fit.sample(4000)["x"].max() <= 0.3


def test_shifted_exponential_prior():
    def model():
        shift = dist.transforms.AffineTransform(0.5, 1.0)
        pyro.sample("x", dist.TransformedDistribution(dist.Exponential(1.0), [shift]))

    grid = torch.linspace(0.5, 30, 20_000)
    assert_fit_matches(model, grid, -grid)


def make_spike_and_slab():
    return dist.Categorical(torch.tensor([0.7, 0.3])), torch.tensor([0.01, 3.0])


def sample_mixture():
    component, scales = make_spike_and_slab()
    return pyro.sample("x", dist.MixtureSameFamily(component, dist.Normal(0.0, scales)))


def sample_with_enumerated_component():
    component, scales = make_spike_and_slab()
    index = pyro.sample("index", component, infer={"enumerate": "parallel"})
    return pyro.sample("x", dist.Normal(0.0, scales[index]))


@pytest.mark.parametrize("sample_prior", [sample_mixture, sample_with_enumerated_component])
def test_spike_and_slab_prior(sample_prior):
    def model():
        pyro.sample("y", dist.Normal(sample_prior(), 1.0), obs=torch.tensor(3.0))

    (component, scales), grid = make_spike_and_slab(), torch.linspace(-5, 10, 30_000)
    log_prior = (component.logits + dist.Normal(0.0, scales).log_prob(grid[:, None])).logsumexp(1)
    assert_fit_matches(model, grid, log_prior - (grid - 3).square() / 2, seed=1)


def test_support_of_a_mixture_contains_those_of_its_components():
    components = dist.Uniform(torch.tensor([[0.0, 1], [5, 4]]), torch.tensor([[2.0, 3], [9, 6]]))
    mixture = dist.MixtureSameFamily(dist.Categorical(torch.ones(2, 2)), components).to_event(1)
    limits = torch.distributions.biject_to(get_support(mixture))(torch.tensor([[-50.0], [50]]).expand(2, 2))
    torch.testing.assert_close(limits, torch.tensor([[0.0, 4], [3, 9]]))


@pytest.mark.parametrize("seed", [0, 1])
def test_aliased_frequency(seed):
    times = torch.tensor([0.0, 0.9, 2.1, 3.0, 4.05, 5.0])
    signal = (1.3 * times).sin()

    def model():
        x = pyro.sample("x", dist.Uniform(0.0, 15.0))
        pyro.sample("y", dist.Normal((x * times).sin(), 0.4).to_event(1), obs=signal)

    grid = torch.linspace(0, 15, 30_000)
    assert_fit_matches(
        model, grid, dist.Normal((grid[:, None] * times).sin(), 0.4).log_prob(signal).sum(1), seed
    )
