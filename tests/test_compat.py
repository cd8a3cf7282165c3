"""The private names of torch, Pyro and NumPy that `ppgen.compat` relies on."""

import pkgutil

import pyro
import pytest
import torch
from pyro.infer.autoguide import AutoNormal

NAMES = [
    "numpy._core._multiarray_umath:__cpu_features__",
    "pyro.distributions.transforms.spline:_monotonic_rational_spline",
    "pyro.infer.util:Dice.compute_expectation",
    "pyro.optim:PyroOptim._get_optim_args",
    "pyro.util:warn_if_inf",
    "pyro.util:warn_if_nan",
    "torch:_C._aoti.AOTIModelContainerRunnerCpu",
    "torch:_C.DisableTorchFunction",
    "torch:_C._len_torch_function_stack",
    "torch:ops.aten._is_all_true",
    "torch:ops.aten._linalg_check_errors",
    "torch:ops.aten._local_scalar_dense",
    "torch:ops.aten._native_batch_norm_legit",
    "torch._inductor:aot_compile",
    "torch._inductor.config:aot_inductor.precompile_headers",
    "torch._inductor.config:cpp.vec_isa_ok",
    "torch._inductor.config:fallback_random",
    "torch._inductor.config:memory_planning",
    "torch.distributions:Distribution._validate_args",
    "torch.distributions.utils:_standard_normal",
    "torch.utils._python_dispatch:TorchDispatchMode._should_skip_dynamo",
    "torch:_C._len_torch_dispatch_stack",
    "torch:_sample_dirichlet",
]
ATTRIBUTES = {
    "_cached_x_y": torch.distributions.ExpTransform(cache_size=1),
    "_cache_size": torch.distributions.ExpTransform(),
    "_backward_hooks": torch.zeros(1),
    "_post_accumulate_grad_hooks": torch.zeros(1),
    "_optimizer_step_pre_hooks": torch.optim.Adam([torch.zeros(1)]),
    "_optimizer_step_post_hooks": torch.optim.Adam([torch.zeros(1)]),
    "_cdata": torch.zeros(1).untyped_storage(),
    "_indices": pyro.plate("rows", 1),
    "_model": AutoNormal(lambda: None),
    "_params": pyro.get_param_store(),
    "_schema": torch.ops.aten.add.Tensor,
}


@pytest.mark.parametrize("name", NAMES)
def test_private_name_exists(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        pytest.fail(f"{name} has moved upstream. Update ppgen/compat.py.")


@pytest.mark.parametrize(("name", "owner"), ATTRIBUTES.items(), ids=ATTRIBUTES.keys())
def test_private_attribute_exists(name, owner):
    assert hasattr(owner, name), f"{type(owner).__name__}.{name} has moved upstream. Update ppgen/compat.py."
