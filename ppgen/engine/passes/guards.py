"""Evaluating a graph's guards on its device, so that the host reads one counter after many steps."""

from torch import fx

from ppgen.compat import get_storage_id
from ppgen.engine.passes.editing import insert_call
from ppgen.engine.recorder import aten


def count_guard_failures(graph: fx.Graph, counter: fx.Node, conditions: list[fx.Node]) -> fx.Node:
    """Increment a counter at every step from the first at which a condition is false.

    Args:
        graph: The graph to append to.
        counter: An integer scalar input.
        conditions: Boolean nodes of any shape.

    Returns:
        A boolean scalar node that is true while no guard has failed.
    """
    is_valid = insert_call(graph, aten.eq.Scalar, counter, 0)
    for condition in conditions:
        if condition.target is not aten.all.default and condition.meta["tensor"].dim():
            condition = insert_call(graph, aten.all.default, condition)
        is_valid = insert_call(graph, aten.logical_and.default, is_valid, condition)
    graph.call_function(aten.add_.Tensor, (counter, insert_call(graph, aten.logical_not.default, is_valid)))
    return is_valid


def revert_on_failure(graph: fx.Graph, is_valid: fx.Node, written_storages: set[int]) -> None:
    """Make a graph restore the inputs that it overwrites whenever a guard fails.

    Args:
        graph: Modified in place.
        is_valid: The node of a boolean scalar that is true if every guard holds.
        written_storages: The storage ids of the memory that the step overwrites.
    """
    for state in graph.find_nodes(op="placeholder"):
        if get_storage_id(state.meta["tensor"]) in written_storages:
            with graph.inserting_after(state):
                initial = insert_call(graph, aten.clone.default, state)
            final = insert_call(graph, aten.where.self, is_valid, state, initial)
            graph.call_function(aten.copy_.default, (state, final))
