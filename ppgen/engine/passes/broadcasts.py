"""Computing before broadcasting, since plates and distributions expand their parameters first."""

from torch import Tag, Tensor, contiguous_format, fx

from ppgen.engine.passes.analysis import get_layout, is_pure
from ppgen.engine.passes.editing import evaluate_node, insert_call, replace_node
from ppgen.engine.recorder import aten

# Below this many elements, the added copy costs more than the computation that it avoids.
_MIN_ELEMENTS = 512


def narrow_broadcasts(graph: fx.Graph, pinned_storages: set[int]) -> None:
    """Rewrite `f(x.expand(shape))` as `f(x).expand(shape)` for each pointwise operator `f`.

    Args:
        graph: The graph to modify.
        pinned_storages: From `find_pinned_storages`.
    """
    for node in list(graph.nodes):
        if not _is_pointwise(node) or node.target is aten.clone.default or "tensor" not in node.meta:
            continue
        result = node.meta["tensor"]
        if result.numel() < _MIN_ELEMENTS or not is_pure(node, pinned_storages):
            continue
        operands = [operand.meta["tensor"] for operand in node.all_input_nodes]
        dims = [dim for dim in range(-result.dim(), 0) if result.shape[dim] > 1]
        dims = [dim for dim in dims if all(_is_uniform(operand, dim) for operand in operands)]
        if not dims:
            continue
        with graph.inserting_before(node):
            narrowed = {operand: _narrow(operand, dims) for operand in node.all_input_nodes}
            args, kwargs = fx.map_arg((node.args, node.kwargs), narrowed.__getitem__)
            computed = insert_call(graph, node.target, *args, **kwargs)
            expanded = insert_call(graph, aten.expand.default, computed, list(result.shape))
            dense = insert_call(graph, aten.clone.default, expanded, memory_format=contiguous_format)
        if get_layout(dense) == get_layout(node):
            replace_node(node, dense)
            _bypass_copy(dense, expanded, pinned_storages)


def _is_pointwise(node: fx.Node) -> bool:
    return Tag.pointwise in getattr(node.target, "tags", ())


def _is_uniform(tensor: Tensor, dim: int) -> bool:
    return tensor.dim() < -dim or tensor.shape[dim] == 1 or tensor.stride(dim) == 0


def _narrow(node: fx.Node, dims: list[int]) -> fx.Node:
    for dim in dims:
        if node.meta["tensor"].dim() >= -dim and node.meta["tensor"].shape[dim] > 1:
            node = insert_call(node.graph, aten.slice.Tensor, node, dim, 0, 1)
    return node


def _bypass_copy(dense: fx.Node, expanded: fx.Node, pinned_storages: set[int]) -> None:
    """Make the pointwise users of `dense` read `expanded`, unless that changes their results' strides."""
    for user in list(dense.users):
        if _is_pointwise(user) and is_pure(user, pinned_storages):
            args, kwargs = user.args, user.kwargs
            user.replace_input_with(dense, expanded)
            if evaluate_node(user).stride() != user.meta["tensor"].stride():
                user.args, user.kwargs = args, kwargs
