"""Giving each result of a graph a fixed address, so that a step allocates nothing and creates no view."""

import operator
from collections import defaultdict

from torch import Tensor, UntypedStorage, fx

from ppgen.compat import get_storage_id
from ppgen.engine.passes.analysis import has_side_effect, is_view
from ppgen.engine.recorder import aten


def plan_memory(graph: fx.Graph, written_storages: set[int]) -> tuple[dict[fx.Node, Tensor], list[fx.Node]]:
    """Assign buffers with the recorded layouts and aliasing. A buffer is reused after its last reader.

    Args:
        graph: A graph on the CPU.
        written_storages: The memory that the graph overwrites.

    Returns:
        The buffer of each node that has a tensor, and the nodes that must run to fill the buffers.
    """
    storage_ids = {node: get_storage_id(node.meta["tensor"]) for node in graph.nodes if "tensor" in node.meta}
    last_users = {
        storage_ids[each]: node
        for node in graph.nodes
        for each in (node, *node.all_input_nodes)
        if each in storage_ids
    }
    storages: dict[int, UntypedStorage] = {}
    for node, storage_id in storage_ids.items():
        if node.op == "placeholder":
            storages[storage_id] = node.meta["tensor"].untyped_storage()
        elif node.target is aten.full.default and storage_id not in written_storages:
            # Cloned, because the program may still hold the recorded tensor.
            storages[storage_id] = node.meta["tensor"].untyped_storage().clone()
    expiring = defaultdict(list)
    for storage_id in last_users.keys() - storages.keys():
        expiring[last_users[storage_id]].append(storage_id)

    free_by_size = defaultdict[int, list[UntypedStorage]](list)
    buffers, computed = {}, []
    for node in graph.nodes:
        allocates = False
        for output in get_outputs(node):
            recorded, storage_id = output.meta["tensor"], storage_ids[output]
            if storage_id not in storages:
                free = free_by_size[size := recorded.untyped_storage().nbytes()]
                storages[storage_id] = free.pop() if free else UntypedStorage(size, device="cpu")
                allocates = True
            geometry = recorded.storage_offset(), recorded.shape, recorded.stride()
            buffers[output] = recorded.new_empty(0).set_(storages[storage_id], *geometry)
        if node.op == "call_function" and (allocates or has_side_effect(node)):
            computed.append(node)
        for storage_id in expiring[node]:
            free_by_size[storages[storage_id].nbytes()].append(storages[storage_id])
    return buffers, computed


def get_outputs(node: fx.Node) -> list[fx.Node]:
    """Find the nodes that hold the tensors which a call returns.

    Args:
        node: A node of a recorded graph.

    Returns:
        `node` if it is one tensor, or else its `getitem` users. Empty if `node` is a `getitem`.
    """
    if node.target is operator.getitem:
        return []
    return [node] if "tensor" in node.meta else [item for item in node.users if "tensor" in item.meta]


def can_plan_memory(graph: fx.Graph) -> bool:
    """Test whether a graph can run on preallocated buffers.

    Args:
        graph: A recorded step.

    Returns:
        Whether every result is plain CPU memory that a copy can fill.
    """
    for node in graph.nodes:
        if node.target is operator.getitem and node.users and "tensor" not in node.meta:  # a nested list
            return False
        for output in get_outputs(node):
            tensor = output.meta["tensor"]
            has_memory = tensor.is_cpu and (tensor.data_ptr() or not tensor.numel())
            if not has_memory or tensor.is_conj() or tensor.is_neg() or tensor.is_quantized:
                return False
            is_expanded = any(size > 1 and not tensor.stride(dim) for dim, size in enumerate(tensor.shape))
            if is_expanded and node.op != "placeholder" and not is_view(node):
                return False
    return True
