"""Process-wide state: scoped seeds and tensor defaults, and the user's frames on the call stack."""

import random
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

import numpy as np
import pyro
import torch

from ppgen import compat

_LIBRARIES = sys.stdlib_module_names | {"ppgen", "pyro", "torch", "numpy", "pandas", "scipy", "opt_einsum"}

#: For each active `use_seed` that precedes the initialization of CUDA, outermost first: seeds the GPUs.
_deferred_cuda_seeds: dict[Callable[[], None], None] = {}


@contextmanager
def use_seed(seed: int | None) -> Iterator[None]:
    """Seed the generators of Python, NumPy and torch, and restore their states on exit.

    Args:
        seed: The seed, or None to draw from the global generators and advance them.
    """
    if seed is None:
        yield
        return
    with ExitStack() as stack:

        def seed_generators(*generators: torch.Generator) -> None:
            for generator in generators:
                stack.callback(generator.set_state, generator.get_state())
                generator.manual_seed(seed)

        def seed_gpus() -> None:
            seed_generators(*torch.cuda.default_generators)

        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed % 2**32)
        seed_generators(torch.default_generator)
        _deferred_cuda_seeds[seed_gpus] = None
        stack.callback(_deferred_cuda_seeds.pop, seed_gpus, None)
        if torch.cuda.is_initialized() or torch.get_default_device().type == "cuda":
            initialize_cuda()
        yield


def initialize_cuda() -> None:
    """Initialize CUDA, and apply the seeds of the active `use_seed` contexts that preceded it."""
    torch.cuda.init()
    for seed_gpus in list(_deferred_cuda_seeds):
        del _deferred_cuda_seeds[seed_gpus]
        seed_gpus()


@contextmanager
def use_generator_state(state: torch.Tensor | None) -> Iterator[None]:
    """Repeat the draws of torch's CPU generator from `state`, and restore it on exit.

    Args:
        state: From `torch.get_rng_state`. None leaves the generator unchanged.
    """
    with torch.random.fork_rng(devices=[], enabled=state is not None):
        if state is not None:
            torch.set_rng_state(state)
        yield


def draw_seed() -> int:
    """Return a seed drawn from torch's CPU generator."""
    return int(torch.randint(2**62, (), device="cpu"))


@contextmanager
def use_tensor_defaults(dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """Set the defaults for a program's constants, such as `torch.zeros(3)`, and restore them on exit.

    Args:
        dtype: The default floating-point dtype.
        device: The default device.
    """
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(dtype)
        if device != torch.get_default_device():
            stack.enter_context(device)
        yield


@contextmanager
def disable_validation() -> Iterator[None]:
    """Disable the argument validation of Pyro and torch, and restore both flags on exit."""
    # On exit Pyro overwrites torch's flag with its own, although the user may have set them separately.
    torch_flag = compat.is_torch_validation_enabled()
    try:
        with pyro.validation_enabled(False):
            yield
    finally:
        torch.distributions.Distribution.set_default_validate_args(torch_flag)


def is_library_module(module_name: str | None) -> bool:
    """Distinguish library modules from the user's.

    Args:
        module_name: A module's dotted `__name__`, or None if it has none.

    Returns:
        Whether it is None or belongs to Python, ppgen or a dependency.
    """
    return module_name is None or module_name.partition(".")[0] in _LIBRARIES


def is_library_error(error: BaseException) -> bool:
    """Distinguish errors raised by a library from those of the user's code.

    Args:
        error: A caught exception. Its `__cause__` chain is followed to the root.

    Returns:
        Whether the root cause's innermost frame is in a library module.
    """
    while error.__cause__ is not None:
        error = error.__cause__
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return bool(frames) and is_library_module(frames[-1].f_globals.get("__name__"))


def get_user_stacklevel() -> int:
    """Return the `stacklevel` at which a warning from the caller names the user's line."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next((level for level, module in enumerate(modules, 1) if not is_library_module(module)), 1)


def get_calling_line(outermost: FrameType) -> str:
    """Locate the innermost frame of the user's code, or else of Pyro's.

    Args:
        outermost: The frame at which the search stops.

    Returns:
        "file:line", or "the step" if the stack holds neither.
    """
    frame: FrameType | None = sys._getframe(1)
    library_line = None
    while frame is not None and frame is not outermost:
        module = frame.f_globals.get("__name__", "")
        line = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        if not is_library_module(module):
            return line
        if module.startswith(("pyro.", "torch.distributions")):
            library_line = library_line or line
        frame = frame.f_back
    return library_line or "the step"
