"""Tracing how a model uses its integer arguments: which dimensions they index, and whether as numbers."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ppgen.data.tensors import find_tensors
from ppgen.data.tree import map_leaves
from ppgen.program.axes import Axes, Axis, AxisClasses, get_function_name, infer_axes, split_subscript
from ppgen.program.sites import (
    Site,
    get_base_distribution,
    get_plate_dims,
    is_deterministic,
    is_latent,
    is_sample_statement,
)

#: For each indexing function, the names of its leading parameters. The dimension defaults to 0.
_INDEXING = {
    **dict.fromkeys(("index_select", "gather", "index_fill", "index_copy"), ("input", "dim", "index")),
    **dict.fromkeys(("index_add", "index_reduce"), ("input", "dim", "index")),
    **dict.fromkeys(("scatter", "scatter_add", "scatter_reduce"), ("input", "dim", "index")),
    **dict.fromkeys(("embedding", "embedding_bag"), ("index", "input")),
    **dict.fromkeys(("one_hot", "bincount"), ("index",)),
    **dict.fromkeys(("take", "cross_entropy", "nll_loss"), ("input", "index")),
    "take_along_dim": ("input", "index", "dim"),
}
#: Functions that return elements of their first argument unchanged.
_PRESERVING = frozenset(
    {"to", "type", "type_as", "long", "int", "float", "double", "cpu", "cuda", "clone", "detach", "data"}
    | {"view", "view_as", "reshape", "reshape_as", "flatten", "ravel", "squeeze", "unsqueeze", "contiguous"}
    | {"expand", "expand_as", "broadcast_to", "repeat", "repeat_interleave", "tile", "as_tensor", "tensor"}
    | {"t", "T", "mT", "transpose", "permute", "movedim", "flip", "roll", "masked_select"}
    | {"select", "narrow", "unbind", "split", "chunk", "getitem"}
)
_JOINING = frozenset({"cat", "concat", "concatenate", "stack", "hstack", "vstack", "column_stack", "where"})
#: Functions after which the trace cannot follow the values.
_EXPORTING = frozenset({"item", "tolist", "numpy", "array", "index", "int"})
#: Functions whose results are sizes, positions or constants, rather than quantities computed from codes.
_COUNTING = frozenset({"max", "amax", "min", "amin", "unique", "unique_consecutive", "argsort", "nonzero"})


@dataclass(frozen=True)
class _Flow:
    """The origin of one tensor."""

    axes: Axes
    #: The arguments whose codes it holds unchanged.
    codes: frozenset[str] = frozenset()
    #: The arguments whose codes determine its magnitude.
    magnitudes: frozenset[str] = frozenset()
    is_fitted: bool = False


@dataclass
class Usage:
    """The uses of the integer arguments in one run. The axis `name` is the range of that argument's codes.

    Attributes:
        classes: The axes that the run pairs element by element.
        dims: The axis of each dimension of the sites and the arguments, by name and negative dimension.
        targets: The axes that each argument indexes directly.
        sizes: The size of the smallest dimension that each argument indexes.
        latent_indexes: The arguments that index a latent or a parameter.
        compared: The arguments that are compared with other tensors.
        exported: The arguments whose codes are converted to Python or NumPy values.
        outcomes: The arguments that a site observes as categories.
        numeric_sites: For each argument, the first site whose density depends on the magnitude of its codes.
        ranked_sites: For each argument, a site that observes it as ordered categories.
        error: The exception that ended the run early, if any.
    """

    classes: AxisClasses = field(default_factory=AxisClasses)
    dims: list[tuple[str, int, Axis]] = field(default_factory=list)
    targets: dict[str, set[Hashable]] = field(default_factory=lambda: defaultdict(set))
    sizes: dict[str, int] = field(default_factory=dict)
    latent_indexes: set[str] = field(default_factory=set)
    compared: set[str] = field(default_factory=set)
    exported: set[str] = field(default_factory=set)
    outcomes: set[str] = field(default_factory=set)
    numeric_sites: dict[str, str] = field(default_factory=dict)
    ranked_sites: dict[str, str] = field(default_factory=dict)
    error: Exception | None = None


class UsageTracker(TorchFunctionMode):
    """Propagates axes and codes through torch functions. Use it together with `SiteUsageMessenger`.

    Args:
        tensors: The arguments, by name. Dimension d of an argument has the axis `(name, d)`.
        code_names: The names of those that hold integers or labels.
        clamped_name: An argument whose negative codes are to select the first entry instead of wrapping.
    """

    def __init__(
        self, tensors: Mapping[str, Tensor], code_names: Iterable[str], clamped_name: str | None = None
    ) -> None:
        super().__init__()
        self.usage, self._clamped_name = Usage(), clamped_name
        # Holding each tensor prevents the reuse of its id.
        self._flows: dict[int, tuple[Tensor, _Flow]] = {}
        for name, tensor in tensors.items():
            codes = frozenset({name}.intersection(code_names))
            axes = tuple(frozenset({(name, dim)}) for dim in range(tensor.dim()))
            self.set_flow(tensor, _Flow(axes, codes, codes))
            self.usage.dims += [(name, dim, axis) for dim, axis in enumerate(axes, -len(axes))]

    def get_flow(self, tensor: Tensor) -> _Flow:
        """Look up the origin of a tensor.

        Args:
            tensor: A tensor that the program uses.

        Returns:
            Its recorded origin. An unknown tensor counts as a constant or a module's parameter.
        """
        entry = self._flows.get(id(tensor))
        return entry[1] if entry else _Flow((frozenset(),) * tensor.dim(), is_fitted=tensor.requires_grad)

    def set_flow(self, tensor: Tensor, flow: _Flow) -> None:
        """Record the origin of a tensor.

        Args:
            tensor: Kept alive, so that its `id` stays unique.
            flow: Its origin.
        """
        self._flows[id(tensor)] = tensor, flow

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, operands = kwargs or {}, find_tensors((args, kwargs))
        if not any(id(tensor) in self._flows or tensor.requires_grad for tensor in operands):
            return func(*args, **kwargs)
        name = get_function_name(func)
        # Indices are recorded first, because codes that are not shared yet may be out of range.
        indices = self._record_indices(name, args, kwargs)
        if self._clamped_name and indices and name == "getitem":
            args = args[0], map_leaves(self._clamp_index, args[1])
            operands, indices = find_tensors(args), find_tensors(args[1])
        result = func(*args, **kwargs)
        outputs = [args[0]] if name == "setitem" else find_tensors(result)
        if name.endswith("_like") or name.startswith("new_"):
            return result
        inputs = [(tensor, self.get_flow(tensor)) for tensor in operands]
        values = [flow for tensor, flow in inputs if not any(tensor is index for index in indices)]
        if name in ("eq", "ne", "equal", "isin") and sum(tensor.dim() > 0 for tensor in operands) > 1:
            self.usage.compared.update(*(flow.codes for flow in values))
        if name in _EXPORTING and not outputs:
            self.usage.exported.update(*(flow.codes for flow in values))
        for position, output in enumerate(outputs):
            sources = values[:1] if name in _PRESERVING else values
            sources = [values[position]] if name == "broadcast_tensors" else sources
            is_exact = name in _PRESERVING or name in _JOINING or name == "broadcast_tensors" or indices
            has_magnitude = output.dtype is not torch.bool and (name not in _COUNTING or len(operands) > 1)
            operand_axes = [(tensor, flow.axes) for tensor, flow in inputs]
            axes = infer_axes(func, name, args, kwargs, operand_axes, output, self.usage.classes)
            if name in ("one_hot", "bincount"):
                axes = (*axes[:-1], inputs[0][1].codes)
            flow = _Flow(
                axes,
                frozenset().union(*(source.codes for source in sources if is_exact)),
                frozenset().union(*(source.magnitudes for source in sources if has_magnitude)),
                any(source.is_fitted for source in sources),
            )
            self.set_flow(output, flow)
        return result

    def _clamp_index(self, _: object, item: Any) -> Any:
        is_clamped = isinstance(item, Tensor) and self._clamped_name in self.get_flow(item).codes
        return item.clamp(min=0) if is_clamped else item

    def _record_indices(self, name: str, args: Any, kwargs: Mapping[str, Any]) -> list[Tensor]:
        """Record the dimensions that a call indexes, and return its index tensors."""
        if name in ("getitem", "setitem", "index_put"):
            items = split_subscript(args[1], args[0].dim())
            source, pairs = args[0], [(dim, item) for dim, item in items if isinstance(item, Tensor)]
        elif name in _INDEXING:
            bound = {
                "index": kwargs.get("indices"),
                **kwargs,
                **dict(zip(_INDEXING[name], args, strict=False)),
            }
            default_dim = -1 if name in ("cross_entropy", "nll_loss") else 0
            source, pairs = bound.get("input"), [(bound.get("dim") or default_dim, bound["index"])]
        else:
            return []
        for dim, index in pairs:
            if isinstance(index, Tensor) and isinstance(source, Tensor) and source.dim():
                self._record_index(source, dim % source.dim(), self.get_flow(index).codes)
        return [index for _, index in pairs]

    def _record_index(self, source: Tensor, dim: int, names: frozenset[str]) -> None:
        usage, flow = self.usage, self.get_flow(source)
        if names and not flow.axes[dim]:  # such as the result of torch.cat
            flow = replace(
                flow, axes=(*flow.axes[:dim], frozenset({(id(source), dim)}), *flow.axes[dim + 1 :])
            )
            self.set_flow(source, flow)
        for name in names:
            usage.classes.merge({name, *flow.axes[dim]})
            usage.sizes[name] = min(usage.sizes.get(name, source.shape[dim]), source.shape[dim])
            if flow.is_fitted:
                usage.targets[name] |= flow.axes[dim]
                usage.latent_indexes.add(name)


class SiteUsageMessenger(Messenger):
    """Gives axes to each site and parameter, and scores each site, so that `tracker` sees its operations.

    Args:
        tracker: The active tracker.
    """

    def __init__(self, tracker: UsageTracker) -> None:
        super().__init__()
        self.tracker = tracker

    def _pyro_post_param(self, message: Site) -> None:
        if isinstance(message["value"], Tensor):
            self._set_fitted(message)

    def _pyro_post_sample(self, message: Site) -> None:
        tracker, usage, name, value = self.tracker, self.tracker.usage, message["name"], message["value"]
        if not is_sample_statement(message) or not isinstance(value, Tensor):
            return
        if is_latent(message):
            self._set_fitted(message)
        flow, distribution = tracker.get_flow(value), message["fn"]
        usage.dims += [(name, dim, axis) for dim, axis in enumerate(flow.axes, -len(flow.axes))]
        if is_deterministic(message):
            return
        for plate, batch_dim in get_plate_dims(message).items():
            if -(dim := batch_dim - len(distribution.event_shape)) <= len(flow.axes):
                usage.classes.merge({("plate", plate), *flow.axes[dim]})
        base = get_base_distribution(distribution)
        if isinstance(base, dist.Bernoulli | dist.Categorical):
            usage.outcomes |= flow.codes
            tracker.set_flow(value, replace(flow, magnitudes=flow.magnitudes - flow.codes))
        with suppress(NotImplementedError):
            for argument in tracker.get_flow(torch.as_tensor(distribution.log_prob(value))).magnitudes:
                usage.numeric_sites.setdefault(argument, name)
        tracker.set_flow(value, flow)
        if isinstance(base, dist.OrderedLogistic):
            usage.ranked_sites.update((argument, name) for argument in flow.codes)

    def _set_fitted(self, message: Site) -> None:
        value = message["value"]
        axes = tuple(frozenset({("site", message["name"], dim)}) for dim in range(value.dim()))
        self.tracker.set_flow(value, _Flow(axes, is_fitted=True))
