"""`ppgen.SVI` off the CPU: on the meta device here, and as a CUDA graph where there is a GPU."""

import pyro
import pytest
import torch
from pyro.infer import Trace_ELBO
from torch._subclasses import FakeTensorMode

import ppgen
from models.vae import VAE
from ppgen.engine.capture import capture_graph, record
from ppgen.runtime import disable_validation
from ppgen.svi.call import Call
from ppgen.svi.step import SVIStep

OPTIMIZERS = {
    "Adam": lambda: pyro.optim.Adam({"lr": 0.01}),
    "AdamW": lambda: pyro.optim.AdamW({"lr": 0.01}, {"clip_norm": 5.0}),
    "ClippedAdam": lambda: pyro.optim.ClippedAdam({"lr": 0.01, "lrd": 0.99}),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_captured_step_holds_no_cpu_tensor(name, monkeypatch):
    meta = torch.device("meta")
    vae, x = VAE(6, 4, 2).to(meta), torch.zeros(8, 6, device=meta)
    svi, parameters = ppgen.SVI(vae.model, vae.guide, OPTIMIZERS[name](), Trace_ELBO()), [*vae.parameters()]
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    svi.optim(parameters)
    # Meta tensors have no values to fold or to stage.
    monkeypatch.setattr("ppgen.engine.passes.constants._get_uniform_value", lambda _: None)
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "cpu", lambda self: torch.zeros_like(self, device="cpu"))
        step = SVIStep(svi, Call((x,), {}, None), parameters, [], set())
    with disable_validation():
        recording = record(step.function)
    graph = capture_graph(recording, step.get_inputs(recording), meta, is_atomic=True)
    assert graph.variable_devices == {tensor.device for tensor in graph.inputs} == {meta}
    assert len(graph.state) > 3 * len(parameters)  # the optimizer is in the graph
    with FakeTensorMode():
        graph.module(
            *(torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=meta) for t in graph.inputs)
        )


def run_steps(svi, batches):
    return [svi.step(batch) for batch in batches]


@pytest.mark.gpu
@pytest.mark.parametrize(("compile", "backend"), [("auto", "CUDA graph"), (True, "fused CUDA graph")])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_cuda_graph_matches_pyro_and_pyro_resumes_from_its_state(name, compile, backend, tmp_path):
    batches, results = torch.rand(80, 16, 6, device="cuda").round(), []
    for options in ({}, {"compile": compile}):
        pyro.clear_param_store()
        torch.manual_seed(0)
        vae = VAE(6, 4, 2).cuda()
        svi_class = ppgen.SVI if options else pyro.infer.SVI
        svi = svi_class(vae.model, vae.guide, OPTIMIZERS[name](), Trace_ELBO(), **options)
        losses = run_steps(svi, batches[:70])
        torch.save(svi.optim.get_state(), tmp_path / "optimizer")
        resumed = pyro.infer.SVI(vae.model, vae.guide, OPTIMIZERS[name](), Trace_ELBO())
        resumed.optim.set_state(torch.load(tmp_path / "optimizer"))
        results.append((losses + run_steps(resumed, batches[70:]), vae.state_dict()))
    assert svi.backend == backend, svi.reason
    torch.testing.assert_close(results[1], results[0], rtol=1e-3, atol=1e-4)
