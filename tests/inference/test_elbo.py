"""`loss=` and `kl_weight=`, and parameters that the loss uses but that are not registered."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import JitTrace_ELBO, Trace_ELBO, TraceEnum_ELBO
from pyro.infer.autoguide import AutoNormal
from torch.distributions import constraints

import ppgen

OPTIONS = {"seed": 0, "progress": False, "compile": "replay"}
Y = torch.tensor(2.0)


def normal_model(y):
    pyro.sample("y", dist.Normal(pyro.sample("mean", dist.Normal(0.0, 1.0)), 1.0), obs=y)


def test_elbo_subclass_keeps_its_override():
    class JitteredELBO(Trace_ELBO):
        def loss_and_grads(self, *args, **kwargs):
            return super().loss_and_grads(*args, **kwargs) + 1e6

    assert (
        ppgen.fit(normal_model, AutoNormal, data=Y, loss=JitteredELBO(), steps=2, **OPTIONS).losses[0] > 1e6
    )


def test_subclass_of_jit_elbo_is_rejected():
    class TracedELBO(JitTrace_ELBO):
        pass

    with pytest.raises(TypeError, match="TracedELBO"):
        ppgen.fit(normal_model, AutoNormal, data=Y, loss=TracedELBO(), **OPTIONS)


@pytest.mark.parametrize("weight", [0.25, 3.0])
def test_kl_weight_scales_enumerated_mixture_prior(weight):
    def model(y):
        component = pyro.sample("component", dist.Bernoulli(0.3), infer={"enumerate": "parallel"})
        z = pyro.sample("z", dist.Normal(component, 1.0))
        pyro.sample("y", dist.Normal(z + component, 1.0), obs=y)

    def guide(y):
        pyro.sample("z", dist.Delta(pyro.param("z_value", torch.zeros(()))))

    fit = ppgen.fit(model, guide, data=Y, kl_weight=weight, validation=Y, steps=300, **OPTIONS)
    z, components = torch.linspace(-1, 3, 4001)[:, None], torch.tensor([0.0, 1.0])
    terms = dist.Bernoulli(0.3).log_prob(components) + dist.Normal(components, 1.0).log_prob(z)
    log_joint = (terms + dist.Normal(z + components, 1.0).log_prob(Y)).logsumexp(1)
    losses = -log_joint - (weight - 1) * terms.logsumexp(1)
    assert fit.params["z_value"].item() == pytest.approx(z[losses.argmin()].item(), abs=0.01)
    assert fit.losses[-1].item() == pytest.approx(losses.min().item(), abs=1e-3)
    assert min(fit.history.validation.values()) == pytest.approx(losses.min().item(), abs=1e-3)


def test_kl_weight_scales_site_that_guide_enumerates():
    def model(y):
        pyro.sample("y", dist.Normal(pyro.sample("switch", dist.Bernoulli(0.3)), 1.0), obs=y)

    def guide(y):
        probs = pyro.param("probs", torch.tensor(0.5), constraint=constraints.unit_interval)
        pyro.sample("switch", dist.Bernoulli(probs), infer={"enumerate": "parallel"})

    fit = ppgen.fit(model, guide, data=Y, kl_weight=2.0, loss=TraceEnum_ELBO(), steps=400, lr=0.1, **OPTIONS)
    expected_logit = torch.tensor(0.3).logit() + 1.5 / 2.0  # the likelihood is tempered by 1 / kl_weight
    assert fit.params["probs"].logit().item() == pytest.approx(expected_logit.item(), abs=0.02)


def test_kl_weight_without_latents_is_rejected():
    def model(y):
        pyro.sample("y", dist.Normal(pyro.param("mean", torch.zeros(())), 1.0), obs=y)

    with pytest.raises(ValueError, match="kl_weight= requires a KL term"):
        ppgen.fit(model, data=Y, kl_weight=0.5, **OPTIONS)


@pytest.mark.parametrize("guide", [None, AutoNormal])
@pytest.mark.parametrize("kind", ["Linear", "Tensor"])
def test_unregistered_parameter_raises_unless_frozen(kind, guide):
    shift = torch.nn.Linear(1, 1) if kind == "Linear" else torch.zeros(1, requires_grad=True)

    def model(y):
        normal_model(y + (shift(torch.ones(1)) if kind == "Linear" else shift)[0])

    with pytest.raises(ValueError, match=rf"a {kind} that .* pyro\.module"):
        ppgen.fit(model, guide, data=Y, steps=2, **OPTIONS)
    shift.requires_grad_(False)
    assert ppgen.fit(model, guide, data=Y, steps=2, **OPTIONS).finished
