"""The private names of torch, Pyro and NumPy that ppgen uses. An upstream rename is fixed here alone."""

import inspect
from collections.abc import Callable, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import pyro
import torch
from numpy._core._multiarray_umath import __cpu_features__ as CPU_FEATURES
from pyro.distributions.conditional import _ConditionalInverseTransformModule as ConditionalInverseTransform
from pyro.distributions.transforms.spline import _monotonic_rational_spline as pyro_rational_spline
from torch import Tensor, fx, nn
from torch.distributions.transforms import _InverseTransform as InverseTransform
from torch.distributions.utils import _standard_normal as sample_standard_normal
from torch.fx._lazy_graph_module import _LazyGraphModule as LazyGraphModule
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = [
    "CPU_FEATURES",
    "ConditionalInverseTransform",
    "InverseTransform",
    "LazyGraphModule",
    "pyro_rational_spline",
    "sample_standard_normal",
]

# Operators and the dispatcher.
IS_ALL_TRUE = torch.ops.aten._is_all_true.default
READ_SCALAR = torch.ops.aten._local_scalar_dense.default
CHECK_LINALG_ERRORS = torch.ops.aten._linalg_check_errors.default
CONVERT_TENSOR = torch.ops.aten._to_copy
MUTATING_BATCH_NORM = torch.ops.aten._native_batch_norm_legit.default
disable_torch_function = torch._C.DisableTorchFunction
count_dispatch_modes = torch._C._len_torch_dispatch_stack
count_function_modes = torch._C._len_torch_function_stack
is_batched = torch._C._functorch.is_batchedtensor
is_wrapped_by_transform = torch._C._functorch.is_functorch_wrapped_tensor
sample_dirichlet = torch._sample_dirichlet
get_operator_schema = attrgetter("_schema")
get_operator_entry_point = attrgetter("_op")

# Attributes of tensors, distributions and optimizers.
get_view_base = attrgetter("_base")
get_version_counter = attrgetter("_version")
get_gradient_hooks = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
get_distribution_mask = attrgetter("_mask")
get_transform_cache = attrgetter("_cached_x_y")
get_transform_cache_size = attrgetter("_cache_size")

#: A module's dicts of parameters, buffers and submodules, by attribute name.
get_module_slots: Callable[[nn.Module], tuple[dict[str, Any], ...]] = attrgetter(
    "_parameters", "_buffers", "_modules"
)
#: The einsum symbol of each dimension of one of Pyro's packed tensors.
get_packed_dims: Callable[[Tensor], str] = attrgetter("_pyro_dims")

#: The attribute in which a plate holds its indices.
PLATE_INDICES = "_indices"
#: The attribute in which a Pyro optimizer holds a loaded state until it first sees each parameter.
PENDING_OPTIMIZER_STATE = "_state_waiting_to_be_consumed"
#: The prefix of the attributes in which transforms cache values.
TRANSFORM_CACHE_PREFIX = "_cache"
# Keys of a site's `infer` dict.
INFER_DETERMINISTIC = "_deterministic"
INFER_ENUMERATE_SYMBOL = "_enumerate_symbol"
INFER_DIM_TO_SYMBOL = "_dim_to_symbol"


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that does not import Dynamo, which takes longer than a small fit."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def get_storage_id(tensor: Tensor) -> int:
    """Identify the memory of a tensor.

    Args:
        tensor: A strided tensor.

    Returns:
        An identifier that all views of that memory share.
    """
    return tensor.untyped_storage()._cdata


def is_torch_validation_enabled() -> bool:
    """Return whether torch's distributions validate their arguments by default."""
    return torch.distributions.Distribution._validate_args


def get_unconstrained_params() -> dict[str, Tensor]:
    """Return the live dict of unconstrained tensors in Pyro's parameter store."""
    return pyro.get_param_store()._params


def get_optimizer_arguments(optimizer: pyro.optim.PyroOptim, parameter: Tensor) -> dict[str, Any]:
    """Resolve a Pyro optimizer's per-parameter settings.

    Args:
        optimizer: An optimizer whose arguments are a dict or a callable.
        parameter: An unconstrained parameter.

    Returns:
        The constructor arguments of the torch optimizer for `parameter`.
    """
    return optimizer._get_optim_args(parameter)


def get_gradient_clip_arguments(optimizer: pyro.optim.PyroOptim, parameter: Any) -> dict[str, Any] | None:
    """Resolve a Pyro optimizer's per-parameter gradient clipping.

    Args:
        optimizer: An optimizer whose `clip_args` are a dict, a callable or None.
        parameter: An unconstrained parameter.

    Returns:
        The clipping arguments for `parameter`, or None without clipping.
    """
    return optimizer._get_grad_clip_args(parameter)


def get_live_clip_arguments(clip_function: Callable[..., None]) -> dict[str, Any]:
    """Read the closure of Pyro's gradient-clipping function.

    Args:
        clip_function: A function that a `PyroOptim` created for one parameter.

    Returns:
        The dict that it reads at each step, which may be the user's.
    """
    return inspect.getclosurevars(clip_function).nonlocals["grad_clip_args"]


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Detect hooks around `optimizer.step`.

    Args:
        optimizer: A torch optimizer.

    Returns:
        Whether a pre-hook or post-hook is registered, on it or globally.
    """
    has_own_hooks = bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
    return has_own_hooks or has_global_step_hooks()


def has_global_step_hooks() -> bool:
    """Return whether a hook runs around the `step` of every optimizer."""
    return bool(_global_optimizer_pre_hooks or _global_optimizer_post_hooks)


def set_autoguide_model(autoguide: Any, model: Callable[..., Any]) -> None:
    """Replace the model that an autoguide traces.

    Args:
        autoguide: A Pyro `AutoGuide`, modified in place.
        model: The new model.
    """
    autoguide._model = (model,)


def set_packed_dims(tensor: Tensor, dims: str) -> Tensor:
    """Label the dimensions of a tensor for Pyro's packed operations.

    Args:
        tensor: Modified in place.
        dims: One einsum symbol for each dimension.

    Returns:
        `tensor` itself.
    """
    tensor._pyro_dims = dims  # type: ignore[attr-defined]
    return tensor


def clear_transform_cache(transform: torch.distributions.Transform) -> None:
    """Discard a transform's cached input and output.

    Args:
        transform: Modified in place, unless its cache size is 0.
    """
    if transform._cache_size:
        transform._cached_x_y = None, None


def invert_transform(transform: torch.distributions.Transform, value: Tensor) -> Tensor:
    """Apply the inverse of a transform, bypassing `inv`, which copies share.

    Args:
        transform: A bijection f.
        value: A point y in its codomain.

    Returns:
        The x with f(x) = y.
    """
    return transform._inv_call(value)


def apply_onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute a linear layer with oneDNN.

    Args:
        inputs: Shape (..., in_features).
        weight: Shape (out_features, in_features).
        bias: Shape (out_features,), or None.

    Returns:
        `inputs @ weight.T + bias`, of shape (..., out_features).
    """
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def build_aot_library(module: fx.GraphModule, inputs: Sequence[Tensor], options: dict[str, Any]) -> None:
    """Compile a graph to a shared library with AOTInductor.

    Args:
        module: The graph.
        inputs: Example inputs, which fix the shapes and strides.
        options: Inductor's configuration, including the output path.
    """
    from torch._inductor import aot_compile

    aot_compile(module, tuple(inputs), options=options)


def load_aot_library(path: Path) -> Callable[[list[Tensor]], object]:
    """Load a CPU library that AOTInductor built.

    Args:
        path: The shared library.

    Returns:
        Its entry point, which takes the list of inputs.
    """
    return torch._C._aoti.AOTIModelContainerRunnerCpu(str(path), 1).run


def build_inductor_artifact(module: fx.GraphModule, inputs: Sequence[Tensor], options: dict[str, Any]) -> Any:
    """Compile a graph with Inductor.

    Args:
        module: The graph.
        inputs: Example inputs, which fix the shapes and strides.
        options: Inductor's configuration.

    Returns:
        A callable on such inputs, with a `save` method.
    """
    from torch._inductor import standalone_compile

    return standalone_compile(
        module, list(inputs), dynamic_shapes="from_example_inputs", options={"config_patches": options}
    )


def load_inductor_artifact(path: Path) -> Callable[..., Any]:
    """Load a graph that `build_inductor_artifact` compiled.

    Args:
        path: The file that its `save` method wrote.

    Returns:
        The compiled callable.
    """
    from torch._inductor import CompiledArtifact

    return CompiledArtifact.load(path=str(path))
