"""Large float32 matrix products by oneDNN. MKL, torch's default, leaves AVX-512 unused on AMD."""

import math

import torch
from torch import Tensor, fx

from ppgen.compat import apply_onednn_linear
from ppgen.engine.recorder import aten

# Below this, oneDNN's setup costs more than it saves.
_MIN_MULTIPLICATIONS = 1 << 22


def _multiply(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    return apply_onednn_linear(left, right.t(), bias)


# A custom operator, since Inductor accepts oneDNN's only for constant weights.
_library = torch.library.Library("ppgen", "FRAGMENT")
_library.define("product(Tensor left, Tensor right, Tensor? bias) -> Tensor")
_library.impl("product", _multiply, "CPU")
_library.impl("product", lambda left, right, bias: left.new_empty(len(left), right.shape[1]), "Meta")


def _is_onednn_faster(result: Tensor, shape: tuple[int, ...]) -> bool:
    """Return whether oneDNN wins for `shape` (rows, columns, inner) with the dtype and device of `result`."""
    if (
        math.prod(shape) < _MIN_MULTIPLICATIONS
        or min(shape) < 16
        or result.dtype is not torch.float32
        or not result.is_cpu
    ):
        return False
    is_enabled = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return bool(is_enabled) and torch.backends.cpu.get_cpu_capability() == "AVX512"


def apply_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Compute a linear layer outside a graph. oneDNN has no gradient, so it is used only in inference mode.

    Args:
        x: Shape (..., in_features).
        weight: Shape (out_features, in_features).
        bias: Shape (out_features,).

    Returns:
        `x @ weight.T + bias`, of shape (..., out_features).
    """
    if torch.is_inference_mode_enabled() and _is_onednn_faster(x, (x.shape[:-1].numel(), *weight.shape)):
        return _multiply(x, weight.t(), bias)
    return torch.nn.functional.linear(x, weight, bias)


def use_onednn(graph: fx.Graph) -> None:
    """Retarget the matrix products that oneDNN computes faster.

    Args:
        graph: Modified in place.
    """
    for node in [node for node in graph.nodes if node.target in (aten.mm.default, aten.addmm.default)]:
        *bias, left, right = node.args
        result, inner = node.meta["tensor"], left.meta["tensor"].shape[1]
        is_linear = not node.kwargs and all(b.meta["tensor"].shape == result.shape[1:] for b in bias)
        if is_linear and _is_onednn_faster(result, (*result.shape, inner)):
            node.target, node.args = torch.ops.ppgen.product.default, (left, right, bias[0] if bias else None)
