"""Clamping indices, because on a GPU or a worker thread an out-of-range index aborts the process."""

from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from ppgen.engine.passes.analysis import get_packet
from ppgen.engine.passes.editing import insert_call
from ppgen.engine.recorder import aten

_ADVANCED_INDEXING = {aten.index, aten.index_put, aten.index_put_}
_SINGLE_DIM_INDEXING = {
    *(aten.index_select, aten.gather, aten.index_add, aten.index_add_, aten.index_copy, aten.index_copy_),
    *(aten.scatter, aten.scatter_, aten.scatter_add, aten.scatter_add_, aten.scatter_reduce),
}


def clamp_indices(graph: fx.Graph, constants: Collection[fx.Node]) -> list[fx.Node]:
    """Clamp every variable index and probability to its valid range.

    Args:
        graph: The graph to modify.
        constants: Nodes that need no clamping, since the recorded step ran with their values.

    Returns:
        Guards that are true while clamping changes no value.
    """
    guards = []
    for node in list(graph.nodes):
        for argument, low, high in _get_bounds(node):
            if argument in constants:
                continue
            with graph.inserting_before(node):
                finite = (
                    insert_call(graph, aten.nan_to_num.default, argument, 1.0) if high is None else argument
                )
                clamped = insert_call(graph, aten.clamp.default, finite, low, high)
                is_unchanged = insert_call(graph, aten.eq.Tensor, clamped, argument)
                guards.append(insert_call(graph, aten.all.default, is_unchanged))
            node.replace_input_with(argument, clamped)
    return guards


def _get_bounds(node: fx.Node) -> list[tuple[fx.Node, int, int | None]]:
    op, args = get_packet(node), list[Any](node.args)
    if op is aten.multinomial:
        return [(args[0], 0, None)]
    if op is aten.embedding:
        return [(args[1], 0, len(args[0].meta["tensor"]) - 1)]
    if op is aten.embedding_dense_backward:
        return [(args[1], 0, args[2] - 1)]
    if op in _SINGLE_DIM_INDEXING:
        return [(args[2], 0, torch.atleast_1d(args[0].meta["tensor"]).shape[args[1]] - 1)]
    bounds: list[tuple[fx.Node, int, int | None]] = []
    if op in _ADVANCED_INDEXING:
        sizes = args[0].meta["tensor"].shape
        for index in args[1]:
            is_mask = index is not None and index.meta["tensor"].dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                bounds.append((index, -sizes[0], sizes[0] - 1))
            sizes = sizes[index.meta["tensor"].dim() if is_mask else 1 :]
    return bounds
