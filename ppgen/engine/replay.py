"""Replaying a graph as a list of calls on preallocated tensors: the CPU's analogue of a CUDA graph."""

import functools
from collections.abc import Callable, Iterator
from functools import partial
from types import BuiltinFunctionType
from typing import Any

import torch
from torch import Tag, Tensor, fx

from ppgen.compat import CONVERT_TENSOR, get_operator_entry_point, get_operator_schema, get_storage_id
from ppgen.data.tensors import find_tensors
from ppgen.engine.passes.analysis import FILL_OPERATORS
from ppgen.engine.passes.memory import get_outputs, plan_memory
from ppgen.engine.recorder import aten

# Besides the pointwise ones, operators whose `out=` variants write in place and never resize.
_OUT_OPERATORS = {
    *(aten.mm, aten.addmm, aten.bmm, aten.mv, aten.cat, aten.stack, aten.gather, aten.index_select),
    *(aten.sum, aten.amax, aten.all, aten.any, aten.cumsum, aten.logsumexp, aten.index),
}
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_ARITHMETIC = {aten.add, aten.sub, aten.mul, aten.div, aten.rsub, aten.add_, aten.sub_, aten.mul_, aten.div_}
# The gradients of views, each of which is zero outside that view.
_VIEW_GRADIENTS = {
    aten.select_backward.default: aten.select.int,
    aten.slice_backward.default: aten.slice.Tensor,
}


class StaticReplay:
    """A callable that performs one step of a graph, without its views, literals and allocations.

    Args:
        graph: A graph for which `can_plan_memory` is true.
        written_storages: The memory that it overwrites.

    Attributes:
        calls: What a step runs, in order.
    """

    def __init__(self, graph: fx.Graph, written_storages: set[int]) -> None:
        with torch.inference_mode():  # tensors without version counters are quicker to write
            buffers, nodes = plan_memory(graph, written_storages)
            self.calls = [call for node in nodes for call in _bind_calls(node, buffers)]

    def __call__(self) -> None:
        """Perform one step."""
        with torch.inference_mode():
            for call in self.calls:
                call()


def _bind_calls(node: fx.Node, buffers: dict[fx.Node, Tensor]) -> Iterator[Callable[[], object]]:
    """Yield the calls that write the results of `node` into its buffers."""
    args, kwargs = fx.map_arg((node.args, node.kwargs), buffers.__getitem__)
    op, args = _normalize_call(node.target, args, kwargs)
    packet, out = op.overloadpacket, buffers.get(node)
    if out is None:
        call = partial(get_operator_entry_point(op), *args, **kwargs)
        items = [(item.args[1], buffers[item]) for item in get_outputs(node)]
        yield partial(_copy_results, call, items) if items else call
    elif get_operator_schema(op).is_mutable:
        call = partial(_find_in_place_method(op) or get_operator_entry_point(op), *args, **kwargs)
        is_in_place = get_storage_id(out) in map(get_storage_id, find_tensors((args, kwargs)))
        yield call if is_in_place else partial(_copy_result, call, out)
    elif packet in _ALLOCATIONS:
        return
    elif packet in FILL_OPERATORS or packet in (aten.zeros, aten.ones, aten.full):
        yield partial(out.fill_, args[-1] if "full" in op.name() else int("ones" in op.name()))
    elif packet in (aten.clone, CONVERT_TENSOR):
        yield partial(out.copy_, args[0])
    elif op in _VIEW_GRADIENTS:
        yield partial(out.zero_)
        yield partial(_VIEW_GRADIENTS[op](out, *args[2:], **kwargs).copy_, args[0])
    elif variant := _find_out_variant(op):
        function, out_name = variant
        yield partial(function, *args, **kwargs, **{out_name: out})
    else:
        yield partial(_copy_result, partial(get_operator_entry_point(op), *args, **kwargs), out)


def _normalize_call(op: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Select an overload that has an `out=` variant, and convert a Python number once, not at every call."""
    if op is aten.sum.default:
        return aten.sum.dim_IntList, (args[0], None)
    packet = op.overloadpacket
    if packet not in _ARITHMETIC or kwargs or len(args) != 2 or not isinstance(args[1], int | float):
        return op, args
    tensor, number = args
    # Arithmetic in other dtypes does not round the number to the dtype of the tensor.
    if getattr(tensor, "dtype", None) not in (torch.float32, torch.float64):
        return op, args
    operands = tensor, tensor.new_tensor(number)
    return (aten.sub.Tensor, operands[::-1]) if packet is aten.rsub else (packet.Tensor, operands)


@functools.cache
def _find_out_variant(op: Any) -> tuple[Callable[..., object], str] | None:
    """Return the variant of `op` that writes into a tensor without a copy, and that parameter's name."""
    packet, schema = op.overloadpacket, get_operator_schema(op)
    is_eligible = Tag.pointwise in op.tags or packet in _OUT_OPERATORS
    if not is_eligible or Tag.nondeterministic_seeded in op.tags:
        return None
    for overload in (getattr(packet, name) for name in packet.overloads()):
        parameters = get_operator_schema(overload).arguments
        is_variant = (
            _get_signature(parameters[:-1]) == _get_signature(schema.arguments) and parameters[-1].is_out
        )
        if is_variant and Tag.generated not in overload.tags:
            binding = getattr(torch, packet.__name__, None)  # parses its arguments in half the time
            is_bound = isinstance(binding, BuiltinFunctionType) and parameters[-1].name == "out"
            return binding if binding and is_bound else get_operator_entry_point(overload), parameters[
                -1
            ].name
    return None


def _get_signature(parameters: list[Any]) -> list[tuple[str, str]]:
    return [(parameter.name, str(parameter.type)) for parameter in parameters]


def _find_in_place_method(op: Any) -> Callable[..., object] | None:
    name = op.overloadpacket.__name__
    is_eligible = op is aten.copy_.default or (Tag.pointwise in op.tags and name.endswith("_"))
    return getattr(Tensor, name, None) if is_eligible else None


def _copy_result(call: Callable[[], Any], buffer: Tensor) -> None:
    buffer.copy_(call())


def _copy_results(call: Callable[[], Any], items: list[tuple[Any, Tensor]]) -> None:
    results = call()
    for index, buffer in items:
        buffer.copy_(results[index])
