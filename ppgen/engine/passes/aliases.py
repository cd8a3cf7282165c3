"""Passing overwritten memory as one input, because a compiler assumes that inputs do not alias."""

from collections import defaultdict

from torch import Tensor, fx

from ppgen.compat import get_storage_id
from ppgen.engine.errors import NotCapturable
from ppgen.engine.passes.editing import insert_call
from ppgen.engine.recorder import aten


def merge_aliases(graph: fx.Graph, written_storages: set[int]) -> None:
    """Replace inputs that share overwritten memory with views of a single input.

    Args:
        graph: Modified in place.
        written_storages: The storage ids of the memory that the step overwrites.
    """
    aliases = defaultdict(list)
    for node in graph.find_nodes(op="placeholder"):
        aliases[get_storage_id(node.meta["tensor"])].append(node)
    for storage_id, nodes in aliases.items():
        if len(nodes) == 1 or storage_id not in written_storages:
            continue
        first = nodes[0].meta["tensor"]
        if any(node.meta["tensor"].dtype != first.dtype for node in nodes):
            raise NotCapturable("the step overwrites memory that it views under two dtypes")
        with graph.inserting_before(nodes[0]):
            memory = graph.placeholder("memory")
        memory.meta["tensor"] = first.new_empty(0).set_(first.untyped_storage())
        for node in nodes:
            with graph.inserting_before(node):
                view = _insert_view(graph, memory, node.meta["tensor"])
            node.replace_all_uses_with(view)
            graph.erase_node(node)


def _insert_view(graph: fx.Graph, memory: fx.Node, tensor: Tensor) -> fx.Node:
    offset, shape = tensor.storage_offset(), list(tensor.shape)
    if not tensor.is_contiguous():
        return insert_call(graph, aten.as_strided.default, memory, shape, tensor.stride(), offset)
    span = insert_call(graph, aten.slice.Tensor, memory, 0, offset, offset + tensor.numel())
    return insert_call(graph, aten.view.default, span, shape)
