"""Constant folding: values that are equal at every step, such as checks on the data, are computed once."""

from torch import Tensor, fx

from ppgen.compat import get_storage_id
from ppgen.engine.passes.analysis import FILL_OPERATORS, get_packet, has_side_effect, is_view
from ppgen.engine.recorder import aten


def find_constants(graph: fx.Graph, variable_storages: set[int]) -> set[fx.Node]:
    """Find the nodes whose values are the same at every step.

    Args:
        graph: A recorded step.
        variable_storages: The storage ids of the memory that changes between steps.

    Returns:
        The nodes that depend on neither that memory nor a random draw.
    """
    constants: set[fx.Node] = set()
    for node in graph.nodes:
        tensor = node.meta.get("tensor")
        is_variable = tensor is not None and get_storage_id(tensor) in variable_storages
        if not is_variable and not has_side_effect(node) and constants.issuperset(_get_value_inputs(node)):
            constants.add(node)
    return constants


def fold_constants(graph: fx.Graph, constants: set[fx.Node]) -> None:
    """Replace constant nodes with their recorded values.

    A value derived from data becomes an input, so that other data needs no new compilation. A uniform
    value derived from the program's literals is embedded in the graph.

    Args:
        graph: Modified in place.
        constants: From `find_constants`.
    """
    literals: set[fx.Node] = set()
    for node in graph.nodes:
        is_candidate = node.meta.get("literal") or (node.op != "placeholder" and node in constants)
        if is_candidate and literals.issuperset(_get_value_inputs(node)):
            literals.add(node)
    for node in reversed(list(graph.nodes)):
        tensor = node.meta.get("tensor")
        if node not in constants or tensor is None or is_view(node):
            continue
        with graph.inserting_before(node):
            value = _get_uniform_value(tensor) if node in literals and node.users else None
            if value is not None:
                options = {"dtype": tensor.dtype, "device": tensor.device}
                folded = graph.call_function(aten.full.default, (list(tensor.shape), value), options)
            else:
                folded = graph.placeholder("constant")
        folded.meta["tensor"] = tensor
        node.replace_all_uses_with(folded)
        graph.erase_node(node)


def _get_value_inputs(node: fx.Node) -> list[fx.Node]:
    return [] if get_packet(node) in FILL_OPERATORS else node.all_input_nodes


def _get_uniform_value(tensor: Tensor) -> float | None:
    if not tensor.numel() or not tensor.is_contiguous():
        return None
    first = tensor.reshape(-1)[0]
    return first.item() if (tensor == first).all() else None
