"""Properties of a recorded graph's nodes."""

from typing import Any

from torch import Tag, fx

from ppgen.compat import get_operator_schema, get_storage_id
from ppgen.engine.recorder import aten

#: Operators that fill a new tensor with one value. Their tensor argument only supplies a layout.
FILL_OPERATORS = {
    aten.zeros_like,
    aten.ones_like,
    aten.full_like,
    aten.new_zeros,
    aten.new_ones,
    aten.new_full,
}
_STORAGE_ACCESSES = {aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter}


def get_packet(node: fx.Node) -> Any:
    """Identify a node's operator, regardless of overload.

    Args:
        node: Any node.

    Returns:
        The overload packet, such as `aten.add`, or None if the target has none.
    """
    return getattr(node.target, "overloadpacket", None)


def is_view(node: fx.Node) -> bool:
    """Detect a view operator.

    Args:
        node: Any node.

    Returns:
        Whether its result aliases the memory of its argument.
    """
    return getattr(node.target, "is_view", False)


def has_side_effect(node: fx.Node) -> bool:
    """Detect a node that must run even if its result is unused.

    Args:
        node: Any node.

    Returns:
        Whether it draws from a generator, mutates an argument, or is the graph's output.
    """
    if not hasattr(node.target, "tags"):
        return node.op == "output"
    return Tag.nondeterministic_seeded in node.target.tags or get_operator_schema(node.target).is_mutable


def get_layout(node: fx.Node) -> tuple[Any, ...]:
    """Read the properties of a result, other than its values, on which its users depend.

    Args:
        node: A node whose result is a tensor.

    Returns:
        The shape, strides, dtype, device, conjugate bit and negative bit.
    """
    tensor = node.meta["tensor"]
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.is_conj(), tensor.is_neg()


def find_pinned_storages(graph: fx.Graph, written_storages: set[int]) -> set[int]:
    """Find the memory that no equal tensor can replace.

    Args:
        graph: A recorded step.
        written_storages: The storage ids of the memory that the step overwrites.

    Returns:
        Those ids, and those of memory that is addressed by offset or viewed as another dtype.
    """
    accesses = (
        node
        for node in graph.nodes
        if get_packet(node) in _STORAGE_ACCESSES or node.target is aten.view.dtype
    )
    return written_storages | {get_storage_id(node.all_input_nodes[0].meta["tensor"]) for node in accesses}


def is_pure(node: fx.Node, pinned_storages: set[int]) -> bool:
    """Test whether a pass may merge or rewrite a node.

    Args:
        node: Any node.
        pinned_storages: From `find_pinned_storages`.

    Returns:
        Whether `node` has no side effect, and it and its inputs are tensors that are not pinned.
    """
    for each in (node, *node.all_input_nodes):
        if "tensor" not in each.meta or get_storage_id(each.meta["tensor"]) in pinned_storages:
            return False
    return not has_side_effect(node)


def count_elements(graph: fx.Graph) -> int:
    """Measure the size of a step.

    Args:
        graph: A recorded step.

    Returns:
        The number of elements that one run computes, excluding inputs and views.
    """
    computed = (node for node in graph.nodes if node.op != "placeholder" and not is_view(node))
    return sum(node.meta["tensor"].numel() for node in computed if "tensor" in node.meta)
