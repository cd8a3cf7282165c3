"""Removing calls whose results other nodes already hold. Results stay the same bit for bit."""

from typing import Any

from torch import fx

from ppgen.engine.passes.analysis import get_layout, get_packet, is_pure, is_view
from ppgen.engine.passes.editing import replace_node
from ppgen.engine.recorder import aten

# The right operand that returns the left one. Addition is absent, because -0.0 + 0.0 is 0.0.
_NEUTRAL_OPERANDS = {aten.mul: 1, aten.div: 1, aten.pow: 1, aten.sub: 0}


def remove_identities(graph: fx.Graph, pinned_storages: set[int]) -> None:
    """Replace `x * 1`, `x / 1`, `x ** 1`, `x - 0`, `-(-x)` and `x.clone()` with `x`.

    Args:
        graph: The graph to modify, with its constants folded.
        pinned_storages: From `find_pinned_storages`.
    """
    for node in list(graph.nodes):
        source = _find_identity_source(node)
        if not isinstance(source, fx.Node) or get_layout(source) != get_layout(node):
            continue
        # The inner node of a double negation must still hold the negated source.
        if all(is_pure(each, pinned_storages) for each in (node, *node.all_input_nodes)):
            replace_node(node, source)


def _find_identity_source(node: fx.Node) -> Any:
    op, args = get_packet(node), list[Any](node.args)
    if op is aten.clone:
        return args[0]
    if op is aten.neg and args[0].target is node.target:
        return args[0].args[0]
    if op not in _NEUTRAL_OPERANDS or node.kwargs or len(args) != 2 or node.meta["tensor"].is_complex():
        return None
    if _is_literal(args[1], _NEUTRAL_OPERANDS[op]):
        return args[0]
    return args[1] if op is aten.mul and _is_literal(args[0], 1) else None


def _is_literal(operand: Any, value: int) -> bool:
    while isinstance(operand, fx.Node) and is_view(operand) and operand.target is not aten.view.dtype:
        operand = operand.args[0]
    if isinstance(operand, fx.Node) and operand.target is aten.full.default:
        operand = operand.args[1]
    return repr(operand) in (repr(value), repr(float(value)))  # unlike ==, this excludes -0.0


def merge_duplicates(graph: fx.Graph, pinned_storages: set[int]) -> None:
    """Eliminate common subexpressions. The passes of torch that do so assume a graph without mutation.

    Args:
        graph: The graph to modify.
        pinned_storages: From `find_pinned_storages`.
    """
    originals: dict[tuple[Any, str], fx.Node] = {}
    for node in list(graph.nodes):
        if getattr(node.target, "namespace", None) == "aten" and is_pure(node, pinned_storages):
            # Unlike ==, repr distinguishes 1 from 1.0 and 0.0 from -0.0. That of a node is its name.
            original = originals.setdefault((node.target, repr((node.args, node.kwargs))), node)
            if original is not node and get_layout(original) == get_layout(node):
                replace_node(node, original)
