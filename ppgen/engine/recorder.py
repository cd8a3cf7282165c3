"""Recording the ATen calls of one real step, backward pass included, as an FX graph.

`make_fx` does the same, but imports Dynamo and builds a fake tensor for each node, which takes longer
than most compiled fits do. Tensors are identified here by the memory that they view, so aliases
that bypass the dispatcher (`.data`, one tensor under two names) are recognized.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tag, Tensor, fx

from ppgen import compat
from ppgen.compat import get_operator_schema, get_storage_id
from ppgen.data.tensors import find_tensors
from ppgen.engine.errors import NotCapturable

aten = torch.ops.aten


class Branch(NamedTuple):
    """A Python branch on a tensor's value: its source line, and the recorded value of its condition."""

    line: str
    is_taken: bool


class HostRead(NamedTuple):
    """Values that left torch or determined a shape. The graph is valid only if they are constants."""

    nodes: tuple[fx.Node, ...]
    reason: str


def _get_view_key(tensor: Tensor) -> tuple[Any, ...]:
    if tensor.layout is not torch.strided:
        raise NotCapturable("the step uses a sparse tensor")
    geometry = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj()
    return get_storage_id(tensor), *geometry


def add_call(graph: fx.Graph, target: Any, args: tuple[Any, ...], kwargs: Any = None) -> fx.Node:
    """`graph.call_function` in a third of the time: it neither derives a name nor inspects the arguments.

    Args:
        graph: The graph to extend, at its insertion point.
        target: The operator.
        args: Its positional arguments, with nodes in place of tensors.
        kwargs: Its keyword arguments, or None.

    Returns:
        The new node.
    """
    node = graph.create_node("call_function", target, name="call")
    node.args = args
    if kwargs:
        node.kwargs = kwargs
    return node


def _find_written_tensors(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    if op is aten.native_batch_norm.default and args[5]:  # its schema omits this mutation
        return find_tensors(args[3:5])
    if not get_operator_schema(op).is_mutable:
        return []
    parameters = get_operator_schema(op).arguments
    values = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    return find_tensors([values.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write])


def _get_out_of_place_operator(op: Any) -> Any:
    """Return the view equivalent to an in-place shape change such as `transpose_`, or None for a resize."""
    packet = getattr(aten, op.overloadpacket.__name__.removesuffix("_"), None)
    if packet is None or op.overloadpacket in (aten.resize_, aten.set_):
        return None
    names = [argument.name for argument in get_operator_schema(op).arguments]
    overloads = (getattr(packet, name) for name in packet.overloads())
    return next(
        (o for o in overloads if [argument.name for argument in get_operator_schema(o).arguments] == names),
        None,
    )


class Recorder(compat.DispatchMode):
    """Runs each ATen call and appends it to a graph.

    Args:
        get_line: Returns the user's current source line, for messages.

    Attributes:
        graph: The calls. A node's `meta["tensor"]` is its recorded result.
        guards: Boolean nodes that must be true for the graph to be valid, each with its branch.
        host_reads: Values that must be constant for the graph to be valid.
        written_storages: The memory that the step overwrote.
        input_storages: The memory that the step used and did not allocate.
    """

    def __init__(self, get_line: Callable[[], str]) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.guards: dict[fx.Node, Branch] = {}
        self.host_reads: list[HostRead] = []
        self.written_storages: set[int] = set()
        self.input_storages: set[int] = set()
        self._get_line = get_line
        self._views: dict[tuple[Any, ...], fx.Node] = {}
        self._allocations: dict[int, fx.Node] = {}
        self._overwritten: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        with compat.disable_torch_function():
            return self._dispatch(op, args, kwargs or {})

    def _dispatch(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op is aten.lift_fresh.default:
            return self._record_literal(args[0])
        if op is compat.IS_ALL_TRUE:
            return self._record(aten.all.default, *args)
        if op is aten.equal.default and args[0].shape == args[1].shape:
            return self._record_branch(self._record(aten.all.default, self._record(aten.eq.Tensor, *args)))
        if op is compat.READ_SCALAR and args[0].dtype is torch.bool:
            return self._record_branch(args[0])
        if op is compat.CHECK_LINALG_ERRORS:
            self._record_branch(self._record(aten.any.default, self._record(aten.ne.Scalar, args[0], 0)))
            return op(*args, **kwargs)
        if Tag.data_dependent_output in op.tags:
            self.record_host_read(find_tensors(args), "reads a tensor's value into Python")
            return op(*args, **kwargs)
        if Tag.dynamic_output_shape in op.tags:
            shape_inputs = find_tensors(args)
            if op is aten.index.Tensor:
                shape_inputs = [
                    index for index in shape_inputs[1:] if index.dtype in (torch.bool, torch.uint8)
                ]
            self.record_host_read(shape_inputs, "makes a tensor whose shape depends on values")
        if any(isinstance(leaf, torch.Generator) for leaf in (*args, *kwargs.values())):
            raise NotCapturable(f"{self._get_line()} draws from its own torch.Generator")
        return self._record(op, *args, **kwargs)

    def record_host_read(self, tensors: Iterable[Tensor], action: str) -> None:
        """Record that values leave the graph.

        Args:
            tensors: The tensors that Python reads.
            action: A description of the read, which follows the source line in a message.
        """
        if nodes := tuple(self.get_node(tensor) for tensor in tensors):
            self.host_reads.append(HostRead(nodes, f"{self._get_line()} {action}"))

    def undo(self) -> None:
        """Restore the pre-existing tensors that the step overwrote."""
        for tensor, before in reversed(self._overwritten):
            tensor.data.copy_(before)

    def get_node(self, tensor: Tensor) -> fx.Node:
        """Look up or create the node for a tensor.

        Args:
            tensor: A tensor that the step uses.

        Returns:
            Its node, which is a placeholder if the step did not allocate its memory.
        """
        known = self._views.get(_get_view_key(tensor))
        if known is not None:
            return known
        allocation = self._allocations.get(get_storage_id(tensor))
        if allocation is None:
            self.input_storages.add(get_storage_id(tensor))
            return self._bind(self.graph.placeholder("input"), tensor)
        geometry = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
        return self._bind(self.graph.call_function(aten.as_strided.default, (allocation, *geometry)), tensor)

    def _bind(self, node: fx.Node, tensor: Tensor) -> fx.Node:
        node.meta["tensor"] = tensor.detach()  # also prevents reuse of its storage id
        return self._views.setdefault(_get_view_key(tensor), node)

    def _convert_argument(self, value: Any) -> Any:
        return self.get_node(value) if isinstance(value, Tensor) else value

    def _record(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = fx.node.map_aggregate((args, kwargs), self._convert_argument)
        if Tag.inplace_view in op.tags:
            target, written = _get_out_of_place_operator(op), []
            if target is None:
                raise NotCapturable(f"{self._get_line()} resizes a tensor in place")
        else:
            target, written = op, _find_written_tensors(op, args, kwargs)
        for tensor in written:
            self.written_storages.add(get_storage_id(tensor))
            if get_storage_id(tensor) not in self._allocations:
                self._overwritten.append((tensor, tensor.clone()))

        result = op(*args, **kwargs)

        if op is aten.native_batch_norm.default and written:
            target = compat.MUTATING_BATCH_NORM
        if written or not isinstance(result, Tensor) or _get_view_key(result) not in self._views:
            argument_storages = {get_storage_id(tensor) for tensor in find_tensors((args, kwargs))}
            self._bind_outputs(add_call(self.graph, target, *inputs), result, argument_storages)
        return result

    def _bind_outputs(self, node: fx.Node, result: Any, argument_storages: set[int]) -> None:
        if isinstance(result, Tensor):
            if get_storage_id(result) not in argument_storages:
                self._allocations.setdefault(get_storage_id(result), node)
            self._bind(node, result)
        elif isinstance(result, tuple | list):
            for index, item in enumerate(result):
                self._bind_outputs(
                    add_call(self.graph, operator.getitem, (node, index)), item, argument_storages
                )

    def _record_literal(self, tensor: Tensor) -> Tensor:
        """`torch.tensor(...)` creates a new tensor at each step, which the step may overwrite."""
        source = self.get_node(tensor.clone())
        source.meta["literal"] = True
        self._bind_outputs(self.graph.call_function(aten.clone.default, (source,)), tensor, set())
        return tensor

    def _record_branch(self, condition: Tensor) -> bool:
        is_taken = bool(condition)
        guard = self._record(aten.clone.default if is_taken else aten.logical_not.default, condition)
        self.guards[self.get_node(guard)] = Branch(self._get_line(), is_taken)
        return is_taken
