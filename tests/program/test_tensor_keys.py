"""Stored tensors reach their targets by key, or loading fails."""

import pyro
import pytest
import torch
from torch import nn

import ppgen
from ppgen import storage
from ppgen.program.parameters import Parameters


@storage.stored_attributes(scale="spread")
class Scaler(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(2))


def make_parameters(*roots, **registered):
    parameters = Parameters(torch.float32, torch.device("cpu"))
    with parameters.activate():
        for name, module in registered.items():
            pyro.module(name, module)
    parameters.copy_module_tensors(*roots)
    return parameters


def make_network():
    return nn.Sequential(nn.BatchNorm1d(2), Scaler())


def fill_distinct(tensors):
    return {key: torch.full_like(tensor, index + 2) for index, (key, tensor) in enumerate(tensors.items())}


def test_keys_do_not_depend_on_traversal_order():
    first, second = make_network(), make_network()
    stored = fill_distinct(make_parameters(first, second, a=first, b=second).get_stored_tensors())
    reordered = make_parameters(second[1], second, [[first]], a=first, b=second)
    assert list(reordered.load_tensors(stored)) == list(stored)
    reordered.write_back()
    for name, network in {"a": first, "b": second}.items():
        assert torch.equal(network[0].running_mean, stored[f"{name}$$$0.running_mean"])
        assert torch.equal(network[1].scale, stored[f"{name}$$$1.spread"])


def test_unregistered_modules_get_distinct_keys():
    parameters = make_parameters(Scaler(), Scaler())
    parameters.unconstrained["spread (2)"] = torch.zeros(1)
    assert list(parameters.get_stored_tensors()) == ["spread", "spread (3)", "spread (2)"]


def test_format_1_buffers_follow_the_parameters_of_their_module():
    first, second = nn.BatchNorm1d(2), nn.BatchNorm1d(2)
    stored = {}
    for name in "ab":
        for key, tensor in first.state_dict().items():
            is_parameter = key in ("weight", "bias")
            stored[f"{name}$$${key}" if is_parameter else f"{key} #{len(stored)}"] = tensor
    stored = fill_distinct(stored | {"spread #10": torch.ones(2)})
    scaler = Scaler()
    parameters = make_parameters(scaler, second, [first], a=first, b=second)
    parameters.load_tensors(stored)
    parameters.write_back()
    assert torch.equal(first.running_var, stored["running_var #3"])
    assert torch.equal(second.running_var, stored["running_var #8"])
    assert torch.equal(scaler.scale, stored["spread #10"])


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"extra": torch.ones(3)}, r"'extra' has shape \(3,\) in the file and is absent"),
        ({"spread #9": torch.ones(2)}, r"'spread #9' has shape \(2,\) in the file and is absent"),
        ({"1.spread": None}, r"'1.spread' is absent in the file and has shape \(2,\)"),
        ({"1.spread": torch.ones(1)}, r"'1.spread' has shape \(1,\) in the file and has shape \(2,\)"),
    ],
)
def test_mismatch_raises_and_changes_no_tensor(changes, message):
    parameters = make_parameters(make_network())
    before = [tensor.clone() for tensor in parameters.get_tensors()]
    stored = fill_distinct(parameters.get_stored_tensors()) | changes
    with pytest.raises(ppgen.BadFile, match=message):
        parameters.load_tensors({key: tensor for key, tensor in stored.items() if tensor is not None})
    torch.testing.assert_close(parameters.get_tensors(), before)


def test_module_state_uses_stored_attribute_names():
    network = nn.Sequential(Scaler())
    assert list(storage.to_stored_keys(network, network.state_dict().items())) == ["0.spread"]
    storage.load_module_state(network, {"0.spread": torch.zeros(2)})
    assert not network[0].scale.any()
    with pytest.raises(ppgen.BadFile, match=r"Unexpected key.*0\.extra"):
        storage.load_module_state(network, {"0.spread": torch.zeros(2), "0.extra": torch.zeros(2)})
