"""Edits that keep each node's `meta["tensor"]` true to the layout and the aliasing of its result."""

from typing import Any

from torch import Tensor, fx

from ppgen.engine.passes.analysis import is_view


def evaluate_node(node: fx.Node) -> Any:
    """Run a node on the recorded values of its inputs.

    Args:
        node: A call that has no side effect.

    Returns:
        The operator's result.
    """
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda argument: argument.meta["tensor"])
    return node.target(*args, **kwargs)  # type: ignore[operator]


def insert_call(graph: fx.Graph, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """Insert a call at the graph's insertion point, and record its value.

    Args:
        graph: Modified in place.
        op: An operator that returns one tensor and has no side effect.
        *args: Its positional arguments, with nodes in place of tensors.
        **kwargs: Its keyword arguments.

    Returns:
        The new node.
    """
    node = graph.call_function(op, args, kwargs)
    node.meta["tensor"] = evaluate_node(node)
    return node


def replace_node(node: fx.Node, replacement: fx.Node) -> None:
    """Point the users and the views of a node to another node.

    Args:
        node: The node to erase.
        replacement: A node with the same layout.
    """
    users = node.replace_all_uses_with(replacement)
    node.graph.erase_node(node)
    views = list(filter(is_view, users))
    while views:
        view = views.pop()
        result = evaluate_node(view)
        if isinstance(result, Tensor):
            outputs = {view: result}
        else:
            outputs = {item: result[item.args[1]] for item in view.users}
        for output, tensor in outputs.items():
            output.meta["tensor"] = tensor
            views += filter(is_view, output.users)
