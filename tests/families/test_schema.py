"""Every call of a family applies the fitted schema, and every constructor argument has an effect."""

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro import poutine

import ppgen

OPTIONS = {"seed": 0, "progress": False, "compile": False, "steps": 3}
_RNG = np.random.default_rng(0)
X = pd.DataFrame(_RNG.normal(size=(60, 2)), columns=["a", "b"], index=np.arange(60) + 100)
CONTEXT = pd.DataFrame(_RNG.normal(size=(60, 2)), columns=["u", "v"], index=X.index)
LABELS = pd.Series(["low"] * 30 + ["high"] * 30, index=X.index, name="level")


def fit_flow(context, x=X, **options):
    return ppgen.Flow(layers=1, hidden=(4,)).fit(
        x, context, lr=0.1, **{"validation": None} | OPTIONS | options
    )


@pytest.fixture(scope="module")
def flow():
    return fit_flow(CONTEXT)


@pytest.fixture(scope="module")
def conditional():
    return ppgen.ConditionalVAE(2, hidden=(4,)).fit(X, LABELS, **OPTIONS)


@given(order=st.permutations(range(60)))
def test_index_and_column_order_do_not_change_log_prob(flow, conditional, order):
    shuffled, expected = CONTEXT.iloc[order, ::-1], flow.log_prob(X, CONTEXT)
    assert torch.equal(flow.log_prob(X[["b", "a"]], shuffled), expected)
    assert torch.equal(flow.log_prob(X, dict(shuffled.items())), expected)
    assert torch.equal(conditional.log_prob(X, LABELS.iloc[order], 2), conditional.log_prob(X, LABELS, 2))


def test_fit_validation_model_and_compare_align_by_index(flow):
    def evaluate(context):
        fitted = fit_flow(context, validation=(X[:20], context))
        model_log_prob = poutine.trace(flow.model).get_trace(X, context).log_prob_sum().item()
        table = ppgen.compare({"flow": flow}, X, context)
        return fitted.losses.tolist(), fitted.history.validation, model_log_prob, table.to_csv()

    assert evaluate(CONTEXT.iloc[::-1]) == evaluate(CONTEXT)


@pytest.mark.parametrize(
    ("context", "message"),
    [
        (CONTEXT.reset_index(drop=True), "lacks 100"),
        (pd.concat([CONTEXT, CONTEXT]), "duplicates"),
        (CONTEXT.rename(columns={"v": "w"}), "lacks column 'v'"),
        (np.zeros((61, 2)), "61 rows"),
    ],
)
def test_mismatched_context_error_names_mismatch(flow, context, message):
    for call in (flow.log_prob, lambda *data: ppgen.compare({"flow": flow}, *data)):
        with pytest.raises(ValueError, match=message):
            call(X, context)


@pytest.mark.parametrize("fitted_context", [CONTEXT, CONTEXT.to_numpy()], ids=["table", "array"])
def test_one_context_has_empty_batch_shape_in_any_container(fitted_context):
    flow, row, x = fit_flow(fitted_context), CONTEXT.iloc[0], torch.zeros(2)
    contexts = [row, row.tolist(), tuple(row), row.to_numpy(), torch.tensor(row.tolist())]
    contexts += [row[::-1], row[::-1].to_dict()] if fitted_context is CONTEXT else []
    expected = flow(CONTEXT[:1]).log_prob(x)
    assert expected.shape == (1,)
    for context in contexts:
        assert flow(context).batch_shape == ()
        torch.testing.assert_close(flow(context).log_prob(x), expected[0])
        torch.testing.assert_close(
            flow.log_prob(X * 0, context if fitted_context is CONTEXT else row.tolist())[0], expected[0]
        )


@pytest.mark.parametrize("fitted_context", [CONTEXT["u"], CONTEXT["u"].to_numpy()], ids=["table", "array"])
def test_scalar_context_has_shape_of_its_batch(fitted_context):
    flow, values = fit_flow(fitted_context), torch.ones(5, requires_grad=True)
    assert {flow(c).batch_shape for c in (1.0, [1.0], np.array(1.0), torch.tensor(1.0))} == {()}
    assert flow(values).batch_shape == flow(values.tolist()).batch_shape == (5,)
    assert torch.autograd.grad(flow(values).log_prob(torch.zeros(2)).sum(), values)[0].all()


def convert_to_sparse(frame):
    return frame.astype({"real": pd.SparseDtype(float, 0.0), "count": pd.SparseDtype(int, 0)})


@pytest.mark.parametrize("backend", ["numpy_nullable", "pyarrow", "sparse"])
def test_extension_dtypes_match_numpy(backend, tmp_path):
    if backend == "pyarrow":
        pytest.importorskip("pyarrow")
    plain = pd.DataFrame({"real": X["a"], "count": np.arange(60) % 17, "level": LABELS, "flag": X["b"] > 0})
    plain.iloc[3, 0] = np.nan
    frame = convert_to_sparse(plain) if backend == "sparse" else plain.convert_dtypes(dtype_backend=backend)
    expected, vae = (ppgen.VAE(2, hidden=(4,)).fit(data, **OPTIONS) for data in (plain, frame))
    assert torch.equal(vae.log_prob(frame, 2), expected.log_prob(plain, 2))
    assert vae.impute(frame, 2)["real"].notna().all()
    vae.save(tmp_path / "vae")
    samples = ppgen.load(tmp_path / "vae").sample(9, seed=0)
    assert vae.sample(9).dtypes.equals((plain if backend == "sparse" else frame).dtypes)
    assert samples.to_numpy().tolist() == expected.sample(9, seed=0).to_numpy().tolist()
    arguments = [(data[["count", "level", "flag"]], data["level"]) for data in (plain, frame)]
    for fit in (lambda c, _: fit_flow(c), lambda _, y: ppgen.GAN(2, hidden=(4,)).fit(X, y, **OPTIONS)):
        assert torch.equal(*(fit(*pair).losses for pair in arguments))


@pytest.mark.parametrize("convert", [scipy.sparse.csr_array, lambda x: torch.tensor(x).to_sparse()])
def test_sparse_matrix_matches_dense(convert):
    x = X.to_numpy()
    assert torch.equal(fit_flow(None, convert(x)).losses, fit_flow(None, x).losses)


@pytest.mark.parametrize(("free_bits", "penalty"), [(2.0, 0.0), (60.0, 20.0)])
def test_free_bits_floor_is_relative_to_flow_prior(free_bits, penalty):
    class ZeroEncoder(torch.nn.Module):
        def forward(self, x):
            return x.new_zeros(len(x), 4)

    def compute_loss(free_bits):
        prior = ppgen.FlowDistribution(2, transforms=[dist.transforms.AffineTransform(10.0, 1.0)])
        vae = ppgen.VAE(encoder=ZeroEncoder(), prior=prior, particles=200, free_bits=free_bits)
        return vae.fit(X, **OPTIONS).losses[0]

    # KL(N(0, 1) || N(10, 1)) is 50 nats for each of the two latents.
    assert compute_loss(free_bits) - compute_loss(0.0) == pytest.approx(penalty, abs=0.6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: ppgen.VAE(5, prior=ppgen.FlowDistribution(3)), "latent must be 3"),
        (lambda _: ppgen.VAE(prior=ppgen.FlowDistribution(3, 1)), "prior.context"),
        (lambda _: ppgen.VAE(hidden=(4,), encoder=(8,), decoder=(8,)), "hidden must be omitted"),
        (lambda _: ppgen.GAN(hidden=(4,), generator=(8,), discriminator=(8,)), "hidden must be omitted"),
        (lambda _: ppgen.Flow("affine_coupling", bins=4).fit(X), "bins must be omitted"),
        (lambda _: ppgen.Flow(layers=2, transforms=[dist.transforms.spline(2)]).fit(X), "layers must be"),
        (lambda flow: flow.diagnose(context=CONTEXT), "Pass x too"),
        (lambda _: ppgen.VAE(hidden=(4,)).fit(X, **OPTIONS).plot(color=LABELS), "color must be"),
    ],
)
def test_argument_without_effect_is_rejected(flow, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(flow)
