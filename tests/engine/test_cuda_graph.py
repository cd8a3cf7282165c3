import gc
import itertools
import threading
from contextlib import nullcontext
from unittest import mock

import pyro
import pyro.distributions as dist
import pytest
import torch

from models import gaussian_mixture, vae
from ppgen.engine.backends import TOOLCHAINS, Backend, inductor
from ppgen.engine.backends.cuda_graph import capture_cuda_graph
from ppgen.engine.errors import NotCapturable
from ppgen.engine.kernel import compile_kernel
from tests.engine.graphs import capture_function
from tests.training.normal_mean import assert_posterior, quick_fit


def test_launcher_rejects_cpu_draw():
    total = torch.zeros((), device="meta")
    graph = capture_function(lambda: total.add_(torch.randn((), device="cpu")), [], torch.device("meta"))
    with pytest.raises(NotCapturable, match="off its GPU"):
        capture_cuda_graph(graph.replay, graph)


class FakeCUDAGraph:
    """Stands in for the CUDA runtime: `capture` notes its options, and a replay counts itself."""

    def __init__(self):
        self.replay = mock.Mock()

    def capture(self, stream, capture_error_mode):
        self.options = stream, capture_error_mode
        return nullcontext()


def test_launcher_warms_up_captures_once_and_reuses_its_stream(monkeypatch):
    cuda = mock.MagicMock(CUDAGraph=FakeCUDAGraph, graph=FakeCUDAGraph.capture)
    cuda.Stream = lambda device: mock.Mock()
    total = torch.zeros(())
    graph = capture_function(lambda: total.add_(1), [], torch.device("cpu"))
    monkeypatch.setattr(torch, "cuda", cuda)
    first, second = (capture_cuda_graph(graph.replay, graph) for _ in range(2))
    first()
    assert total == 6 and first.cuda_graph.replay.call_count == 1
    assert first.cuda_graph.options == second.cuda_graph.options
    assert first.cuda_graph.options[1] == "thread_local"


def test_launcher_rejects_a_synchronizing_step_before_the_capture(monkeypatch):
    cuda, modes = mock.MagicMock(), [0]
    cuda.get_sync_debug_mode, cuda.set_sync_debug_mode = lambda: modes[-1], modes.append
    graph = capture_function(lambda: torch.zeros(()).add_(1), [], torch.device("cpu"))
    monkeypatch.setattr(torch, "cuda", cuda)

    def synchronize():
        if modes[-1] == "error":
            raise RuntimeError("called a synchronizing CUDA operation")

    with pytest.raises(RuntimeError, match="synchronizing"):
        capture_cuda_graph(synchronize, graph)
    assert not cuda.graph.called and modes[-1] == 0


def test_launcher_pauses_garbage_collection_during_the_capture(monkeypatch):
    graph, states = capture_function(lambda: torch.zeros(()).add_(1), [], torch.device("cpu")), []
    monkeypatch.setattr(torch, "cuda", mock.MagicMock(CUDAGraph=FakeCUDAGraph, graph=FakeCUDAGraph.capture))
    capture_cuda_graph(lambda: states.append(gc.isenabled()), graph)
    assert states == [True, True, False] and gc.isenabled()


def use_gpu_backends_on_cpu(monkeypatch, compiler=inductor.compile_fused_kernels):
    toolchains = {
        backend: chain._replace(launcher=lambda step, _: step)
        for backend, chain in TOOLCHAINS["cuda"].items()
    }
    toolchains[Backend.FUSED_CUDA_GRAPH] = toolchains[Backend.FUSED_CUDA_GRAPH]._replace(compiler=compiler)
    monkeypatch.setitem(TOOLCHAINS, "cpu", toolchains)


def fit_autoencoder(compile):
    torch.manual_seed(0)
    model, guide, data = build_autoencoder()
    return quick_fit(model, guide, data=data, steps=12, batch_size=16, compile=compile)


def test_fused_kernels_match_eager_and_are_cached(monkeypatch):
    use_gpu_backends_on_cpu(monkeypatch)
    built = fit_autoencoder(True)
    monkeypatch.setattr("ppgen.compat.build_inductor_artifact", lambda *_: pytest.fail("built again"))
    loaded = fit_autoencoder(True)
    assert built.history.backend is loaded.history.backend is Backend.FUSED_CUDA_GRAPH, built.history.reason
    torch.testing.assert_close(built.losses, fit_autoencoder(False).losses)
    assert torch.equal(loaded.losses, built.losses)


@pytest.mark.parametrize(
    ("compiler", "reason"),
    [(lambda graph: 1 / 0, "ZeroDivisionError"), (lambda graph: lambda: None, "different result")],
    ids=["build error", "mismatch"],
)
def test_failed_fusion_keeps_unfused_graph_and_gives_reason(compiler, reason, monkeypatch):
    use_gpu_backends_on_cpu(monkeypatch, compiler)
    fit = fit_autoencoder(True)
    assert fit.history.backend is Backend.CUDA_GRAPH and reason in str(fit.history)
    torch.testing.assert_close(fit.losses, fit_autoencoder(False).losses)


@pytest.mark.parametrize(
    ("count", "backend"), [(1000, Backend.CUDA_GRAPH), (10**9, Backend.FUSED_CUDA_GRAPH)]
)
def test_fusion_is_built_only_if_expected_steps_amortize_it(count, backend, monkeypatch):
    use_gpu_backends_on_cpu(monkeypatch, lambda graph: graph.replay)
    kernel = compile_kernel(lambda x: (x + 1,), [torch.zeros(())], carry_count=1)
    kernel(torch.zeros(()), repeat=50)
    kernel.executor.expect_steps(count)
    assert kernel(torch.zeros(()), repeat=50) == (50,)
    assert kernel.executor.backend is backend


def build_mixture():
    return gaussian_mixture.model, gaussian_mixture.guide, torch.randn(64)


def build_autoencoder():
    pair = vae.VAE(16, 8, 2)
    return pair.model, pair.guide, torch.rand(64, 16).round()


@pytest.mark.gpu
@pytest.mark.parametrize("build_program", [build_mixture, build_autoencoder])
def test_cuda_graph_matches_eager(build_program):
    def fit(compile):
        torch.manual_seed(0)
        model, guide, data = build_program()
        return quick_fit(model, guide, data=data, steps=30, batch_size=16, device="cuda", compile=compile)

    graphed = fit(True)
    assert graphed.history.backend is Backend.FUSED_CUDA_GRAPH, graphed.history.reason
    torch.testing.assert_close(graphed.losses, fit(False).losses, rtol=1e-3, atol=1e-3)


@pytest.mark.gpu
def test_fit_returns_to_data_device_and_preserves_generator():
    y, before = 3 + torch.randn(50), torch.cuda.get_rng_state()
    fit = quick_fit(data=y, device="cuda", compile=True)
    assert fit.params["loc"].is_cpu
    assert torch.equal(torch.cuda.get_rng_state(), before)
    assert_posterior(fit, y)


@pytest.mark.gpu
def test_cpu_tensor_in_closure_raises():
    x = torch.randn(5)

    def model(y):
        pyro.sample("y", dist.Normal(pyro.param("b", torch.zeros(5)) * x, 1.0).to_event(1), obs=y)

    with pytest.raises(RuntimeError, match="Pass its tensors through data="):
        quick_fit(model, lambda y: None, data=x, device="cuda", steps=2)


@pytest.mark.gpu
def test_capture_survives_pin_memory_thread():
    is_done = threading.Event()

    def pin_batches():
        for size in itertools.takewhile(lambda _: not is_done.is_set(), itertools.count(1000, 1000)):
            torch.zeros(size % 1_000_000).pin_memory().cuda(non_blocking=True)
            torch.cuda.current_stream().query()

    thread = threading.Thread(target=pin_batches)
    thread.start()
    try:
        model, guide, data = build_autoencoder()
        fit = quick_fit(model, guide, data=data, steps=60, device="cuda", compile="auto")
    finally:
        is_done.set()
        thread.join()
    assert fit.history.backend is Backend.CUDA_GRAPH, fit.history.reason


@pytest.mark.gpu
def test_operator_that_synchronizes_stays_on_replay_and_leaves_generator_usable():
    matrix = torch.eye(4, device="cuda")
    kernel = compile_kernel(lambda a: torch.linalg.eigh(a + torch.rand_like(a)), [matrix])
    kernel(matrix, repeat=40)
    assert kernel.executor.backend is Backend.REPLAY
    assert torch.randn(3, device="cuda").isfinite().all()
