from unittest import mock

import pyro
import pytest
import torch

from tests.training.normal_mean import quick_fit


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps must be a positive integer"),
        ({"steps": 2.5}, "steps must be a positive integer"),
        ({"steps": True}, "steps must be a positive integer"),
        ({"batch_size": -1}, "batch_size must be"),
        ({"lr": float("nan")}, "lr must be"),
        ({"steps": 1, "epochs": 1}, "not both"),
        ({"compile": "yes"}, "compile must be"),
        ({"compile": 0}, "compile must be"),
        ({"seed": -1}, "seed must be"),
        ({"device": "cuda:99"}, "not available"),
        ({"device": "gpu"}, "not available"),
        ({"loss": "elbo"}, "must be a Pyro ELBO"),
        ({"optimizer": "adam"}, "optimizer must be"),
        ({"optimizer": pyro.optim.Adam({}), "lr": 0.1}, "either it or lr="),
        ({"rows": "rows"}, "rows='rows' applies only with batch_size"),
        ({"precision": "mixed"}, 'precision="mixed" applies to nn.Linear'),
    ],
)
def test_invalid_option_error_names_option(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        quick_fit(data=torch.zeros(3), **options)


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, pyro.optim.Adam], ids=["torch", "pyro"])
def test_optimizer_class_accepts_lr(optimizer):
    fit = quick_fit(data=torch.full((3,), 50.0), optimizer=optimizer, lr=0.25, steps=1)
    assert fit.params["loc"] == pytest.approx(0.25)


def test_user_optimizer_keeps_no_state():
    optimizer = pyro.optim.SGD({"lr": 0.01, "momentum": 0.9})
    assert quick_fit(data=torch.ones(3), optimizer=optimizer, steps=3).params["loc"] != 0
    assert optimizer.get_state() == {}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"lr": 0.01}, ["lr=0.01"]),
        ({"precision": "mixed", "batch_size": 5, "steps": 3}, ['precision="mixed"']),
        ({"lr": 0.01, "batch_size": 5, "steps": 3}, []),
        ({"lr": 0.01, "guide": "flow", "steps": 100}, []),
    ],
)
def test_automatic_guide_notes_unused_options(options, expected):
    fit = quick_fit(data=torch.randn(10), method="svi", **{"guide": None} | options)
    assert [note.split()[0] for note in fit.history.notes if "had no effect" in note] == expected


@pytest.mark.parametrize("registration", [None, "pyro.module", "PyroModule", "frozen"])
def test_unregistered_module_is_rejected_before_gaussian_stage(registration, monkeypatch):
    layer = (pyro.nn.PyroModule[torch.nn.Linear] if registration == "PyroModule" else torch.nn.Linear)(1, 1)
    layer.requires_grad_(registration != "frozen")

    def model(y):
        if registration == "pyro.module":
            pyro.module("layer", layer)
        scale = pyro.sample("scale", pyro.distributions.HalfNormal(1.0))
        pyro.sample("y", pyro.distributions.Normal(layer(y), scale).to_event(2), obs=y)

    monkeypatch.setattr("ppgen.fitting.fit_gaussian", mock.Mock(side_effect=ValueError("stage started")))
    with pytest.raises(ValueError, match="stage started" if registration else "Linear that requires"):
        quick_fit(model, None, data=torch.randn(5, 1))
