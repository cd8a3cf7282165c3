"""The Inductor compilers: a shared library for a CPU, and fused Triton kernels for a GPU."""

import functools
import hashlib
import logging
import os
import platform
import shutil
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ppgen import compat
from ppgen.engine.backends.cache import get_or_build_entry
from ppgen.engine.capture import CapturedGraph, StepCallable

# Draws come from torch's generator in the order of the eager step. Before 2.13, Inductor reorders them.
_EAGER_RANDOMNESS = {"fallback_random": True} | (
    {"reorder_for_locality": False, "reorder_for_peak_memory": False} if torch.__version__ < "2.13" else {}
)
_LIBRARY_OPTIONS = _EAGER_RANDOMNESS | {
    "memory_planning": True,
    # Probing the vector instructions and precompiling headers take longer than the build.
    "cpp.vec_isa_ok": True,
    "aot_inductor.precompile_headers": False,
}
_FUSION_OPTIONS = _EAGER_RANDOMNESS | {
    "combo_kernels": True,  # small steps are bound by their kernel count
}


def compile_library(graph: CapturedGraph) -> StepCallable:
    """Build a graph as a shared library, or load it from the cache.

    Args:
        graph: A step on the CPU.

    Returns:
        A callable that performs one step.
    """
    options = _LIBRARY_OPTIONS | {"cpp.threads": graph.thread_count}
    key = _compute_cache_key(graph, options)
    directory = get_or_build_entry(key, functools.partial(_build_library, graph, options))
    return functools.partial(compat.load_aot_library(directory / "step.so"), graph.inputs)


def compile_fused_kernels(graph: CapturedGraph) -> StepCallable:
    """Build a graph as fused kernels, or load them from the cache.

    Unlike a shared library, they need no CUDA toolkit. A CUDA graph hides the cost of their Python wrapper.

    Args:
        graph: The step.

    Returns:
        A callable that launches the kernels of one step.
    """
    built: list[Callable[..., Any]] = []

    def build(directory: Path) -> None:
        artifact = compat.build_inductor_artifact(_copy_module(graph), graph.inputs, _FUSION_OPTIONS)
        artifact.save(path=str(directory / "step.bin"))
        built.append(artifact)

    with _isolate_build(graph):
        directory = get_or_build_entry(_compute_cache_key(graph, _FUSION_OPTIONS), build)
        kernels = built[0] if built else compat.load_inductor_artifact(directory / "step.bin")
    return functools.partial(torch.no_grad()(kernels), *graph.inputs)


def _compute_cache_key(graph: CapturedGraph, options: Mapping[str, Any]) -> str:
    description = (
        graph.module.code,
        [(t.shape, t.stride(), t.storage_offset(), t.dtype, t.device) for t in graph.inputs],
        options,
        (torch.__version__, torch.version.git_version, torch.__file__),
        (torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled()),
        (platform.platform(), compat.CPU_FEATURES, torch.backends.cpu.get_cpu_capability()),
        torch.backends.cuda.matmul.fp32_precision,
        graph.device.type == "cuda" and torch.cuda.get_device_name(graph.device),
    )
    return hashlib.sha256(repr(description).encode()).hexdigest()[:32]


def _copy_module(graph: CapturedGraph) -> torch.fx.GraphModule:
    return torch.fx.GraphModule({}, graph.module.graph.__deepcopy__())


@contextmanager
def _isolate_build(graph: CapturedGraph) -> Iterator[None]:
    """Keep Inductor from the user's generators, and from logging fallbacks on which the user cannot act."""
    disabled_level = logging.root.manager.disable
    gpus = [graph.device] if graph.device.type == "cuda" else []
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(gpus), torch.no_grad():
        logging.disable(max(disabled_level, logging.WARNING))
        try:
            yield
        finally:
            logging.disable(disabled_level)


def _build_library(graph: CapturedGraph, options: dict[str, Any], directory: Path) -> None:
    compiler = os.environ.get("CXX") or {"Darwin": "clang++", "Windows": "cl"}.get(platform.system(), "g++")
    if not shutil.which(compiler):
        raise FileNotFoundError(f"there is no C++ compiler ({compiler}); install one for much faster steps")
    with _isolate_build(graph):
        options = options | {"aot_inductor.output_path": str(directory / "step.so")}
        compat.build_aot_library(_copy_module(graph), graph.inputs, options)
    for file in directory.iterdir():
        if file.name.endswith(".wrapper.json"):  # describes the fallbacks to ATen kernels
            file.rename(directory / "step.json")
        elif file.is_dir():
            shutil.rmtree(file)
        elif file.stem != "step":
            file.unlink()
