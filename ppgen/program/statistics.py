"""Statistics that a model takes over its rows, such as `x.mean(0)`, which keep their fitted values."""

import sys
import warnings
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch
from pyro.poutine import Trace
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_factor, site_is_subsample
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ppgen.data.arguments import Arguments, Program
from ppgen.data.tensors import find_tensors
from ppgen.data.tree import map_leaves
from ppgen.program.axes import get_function_name
from ppgen.program.checks import InvalidInputError
from ppgen.program.draws import trace_program
from ppgen.program.placement import move_tensors
from ppgen.program.plates import set_plate_indices
from ppgen.program.sites import (
    Site,
    get_base_distribution,
    get_sites,
    is_deterministic,
    is_latent,
    is_sample_statement,
)
from ppgen.runtime import disable_validation, is_library_module

#: A torch function, and the code and the line number of the user's call to it.
_CallSite = tuple[Any, CodeType, int]

#: Lengths of the prefix of the rows: short, but above the usual number of lags, and rarely another size.
_PREFIX_LENGTHS = (17, 13, 11, 7, 5, 3, 2, 1)
#: Functions that read only the shape or the dtype of a tensor.
_METADATA = frozenset({"len", "size", "dim", "numel", "shape", "ndim", "dtype", "device"})
_ORIGIN_OPERATIONS = frozenset({"sub", "subtract", "div", "truediv", "divide"})


@dataclass(frozen=True)
class _Call:
    """One call in the run on the training data, whose result may be a statistic."""

    operand_shapes: list[torch.Size]
    result: Any


@dataclass(frozen=True)
class _Origin:
    """The second operand of a subtraction or a division, where it equals the first row of the first."""

    value: Any
    row_count: int


@dataclass
class Statistics:
    """The statistics of a model over the arguments of one length.

    Attributes:
        values: The fitted result of each such call, by call site and by the index of the call at that site.
            The index None stands for all further calls.
        dependent_sites: The sites whose rows depend on other rows, even with those values substituted.
    """

    values: dict[_CallSite, dict[int | None, Any]] = field(default_factory=dict)
    dependent_sites: list[str] = field(default_factory=list)


class RowStatistics:
    """Finds the statistics of a fitted model by comparing runs on all rows and on the first few.

    A call is a statistic if it involves no latent, and the shape of its result stays the same while that of
    an operand changes. With those results substituted, the first rows must have the same densities in both
    runs. A time series passes that check; a statistic of a latent, or one computed by NumPy, does not.

    Args:
        model: The model.
        arguments: The arguments on which it was fitted.
        latents: One posterior draw, by site name.

    Attributes:
        trace: The run on all rows.
        unread_names: The arguments whose values the model only passes as observations, or ignores.
    """

    def __init__(self, model: Program, arguments: Arguments, latents: Mapping[str, Tensor]) -> None:
        self._model, self._arguments, self._recorder = model, arguments, _Recorder(arguments.tensors)
        with _RandomValueMessenger(self._recorder):
            self.trace = trace_program(_apply_mode(self._recorder, model), arguments, latents)
        self._latents = {name: site["value"] for name, site in get_sites(self.trace, is_latent).items()}
        outputs = {id(site["value"]) for site in get_sites(self.trace, is_deterministic).values()}
        self.unread_names = {name for key, name in self._recorder.unread.items() if key not in outputs}
        self._cache: dict[tuple[int, bool], Statistics] = {}

    def find_statistics(self, row_count: int, is_resized: bool) -> Statistics:
        """Analyze the model's dependence on the arguments of one length, once.

        Args:
            row_count: The length of those arguments in the training data.
            is_resized: Whether the new data has another length. If not, `len(x)` is harmless.

        Returns:
            The statistics.
        """
        if (row_count, is_resized) not in self._cache:
            with disable_validation(), warnings.catch_warnings(action="ignore"):
                self._cache[row_count, is_resized] = self._compare_runs(row_count, is_resized)
        return self._cache[row_count, is_resized]

    def substitute(self, statistics: Collection[Statistics], model: Program) -> Program:
        """Make a model use the fitted statistics.

        Args:
            statistics: Results of `find_statistics`.
            model: The model, or the model under further handlers.

        Returns:
            A program for one run.
        """
        values: dict[_CallSite, dict[int | None, Any]] = {}
        for call_site, results in (item for entry in statistics for item in entry.values.items()):
            values.setdefault(call_site, {}).update(results)
        return _apply_mode(_Replayer(values), model) if values else model

    def _compare_runs(self, row_count: int, is_resized: bool) -> Statistics:
        sizes = {size for tensor in self._arguments.tensors.values() for size in tensor.shape}
        lengths = [length for length in _PREFIX_LENGTHS if length < row_count]
        if not lengths:
            return Statistics()
        length = next((length for length in lengths if length not in sizes), lengths[0])
        finder, prefix = _Finder(self._recorder.calls), torch.arange(length)
        origins = self._find_origins(row_count, length)
        model = _apply_mode(finder, self._model) if self._recorder.calls else self._model
        trace = self._trace_rows(model, row_count, prefix)
        statistics = Statistics(origins | finder.values)
        if trace is None:  # the length is fixed, or an integer statistic is the size of a tensor
            statistics.values = origins | {
                call_site: results
                for call_site, results in finder.values.items()
                if any(tensor.is_floating_point() for tensor in find_tensors(results))
            }
            return statistics
        for call_site, results in finder.values.items():
            if len(results) == finder.counts[call_site] < self._recorder.counts[call_site]:
                results[None] = results[0]  # a loop over the rows repeats the call
        expected, actual = _get_row_terms(self.trace), _get_row_terms(trace)
        resized = [name for name in actual if name in expected and actual[name].shape != expected[name].shape]
        names = [name for name in resized if not _is_prefix(actual[name], expected[name])]
        if names and (repeated := self._trace_rows(self._model, row_count, torch.arange(row_count))):
            terms = _get_row_terms(repeated)  # a site with internal noise differs in any case
            names = [name for name in names if _is_prefix(terms[name], expected[name])]
        if names and not is_resized:
            model, tiled = self.substitute([statistics], self._model), torch.arange(row_count) % length
            if trace := self._trace_rows(model, row_count, tiled):
                terms = {
                    n: t[tuple(map(slice, actual[n].shape))]
                    for n, t in _get_row_terms(trace).items()
                    if n in names
                }
                names = [name for name in terms if not _is_prefix(terms[name], expected[name])]
        statistics.dependent_sites = names
        return statistics

    def _find_origins(self, row_count: int, length: int) -> dict[_CallSite, dict[int | None, Any]]:
        """Select the origins that change with the first row, such as `min(t)`, which a prefix conceals."""
        origins: dict[_CallSite, dict[int | None, Any]] = {}
        for start in (1, row_count - length) if self._recorder.origins else ():
            recorder = _Recorder({})
            self._trace_rows(_apply_mode(recorder, self._model), row_count, start + torch.arange(length))
            for key, origin in self._recorder.origins.items():
                shifted = recorder.origins.get(key, origin)
                is_along_rows = (origin.row_count, shifted.row_count) == (row_count, length)
                if is_along_rows and torch.as_tensor(shifted.value != origin.value).any():
                    origins.setdefault(key[0], {})[key[1]] = origin
        return origins

    def _trace_rows(self, model: Program, row_count: int, indices: Tensor) -> Trace | None:
        arguments = self._arguments.map(lambda _, t: t[indices] if t.shape[:1] == (row_count,) else t)
        try:
            return trace_program(_PrefixMessenger(self._latents, row_count, len(indices))(model), arguments)
        except Exception:
            return None


def make_dependent_site_error(site: str) -> InvalidInputError:
    """Build the error for a site that cannot be evaluated on new rows.

    Args:
        site: One of `Statistics.dependent_sites`.

    Returns:
        An error that names the site and the remedy.
    """
    return InvalidInputError(
        f"Site '{site}' depends on a statistic of the rows that cannot keep its training value, "
        "such as len(x), a NumPy function of x, or a mean over rows that involves a latent. "
        "Compute it before the fit, and pass it in data=."
    )


def _get_row_terms(trace: Trace) -> dict[str, Tensor]:
    """Return the elementwise log-density of each site, or the value of a deterministic one."""
    return {
        name: site["value"]
        if is_deterministic(site)
        else get_base_distribution(site["fn"]).log_prob(site["value"])
        for name, site in get_sites(trace, lambda site: not site_is_factor(site)).items()
    }


def _is_prefix(actual: Tensor, expected: Tensor) -> bool:
    expected = expected[tuple(map(slice, actual.shape))] if actual.dim() == expected.dim() else expected
    if actual.shape != expected.shape or not actual.is_floating_point():
        return actual.shape != expected.shape or torch.equal(actual, expected)
    tolerance = torch.finfo(actual.dtype).eps ** 0.5
    return actual.allclose(expected, 10 * tolerance, tolerance, equal_nan=True)


class _PrefixMessenger(Messenger):
    """Truncates the plates that are declared with the training size, and the latents, to the first rows."""

    def __init__(self, latents: Mapping[str, Tensor], row_count: int, length: int) -> None:
        super().__init__()
        self.latents, self.row_count, self.length = latents, row_count, length

    def _pyro_sample(self, message: Site) -> None:
        if site_is_subsample(message):
            if message["fn"].size == self.row_count:
                set_plate_indices(message, torch.arange(self.length))
        elif message["value"] is None and message["name"] in self.latents:
            value, shape = self.latents[message["name"]], message["fn"].shape()
            message["value"] = value[tuple(map(slice, shape))] if value.dim() == len(shape) else value


def _apply_mode(mode: TorchFunctionMode, model: Program) -> Program:
    def run(*args: Any, **kwargs: Any) -> Any:
        with mode:
            return model(*args, **kwargs)

    return run


class _CallSiteMode(TorchFunctionMode):
    """Numbers the calls that each line of the user's code makes to each torch function."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[_CallSite] = Counter()

    def locate_call(self, function: Any) -> tuple[_CallSite, int] | None:
        """Return the call site and the index of the current call, or None if a library makes it."""
        frame: FrameType | None = sys._getframe(2)
        while frame and is_library_module(module := frame.f_globals.get("__name__")):
            if not module or module.startswith(("pyro.", "ppgen.", "torch.distributions")):
                return None
            frame = frame.f_back
        if frame is None:
            return None
        call_site = function, frame.f_code, frame.f_lineno
        self.counts[call_site] += 1
        return call_site, self.counts[call_site] - 1


class _Recorder(_CallSiteMode):
    """Records the calls that reduce tensors which do not depend on a latent."""

    def __init__(self, arguments: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.calls: dict[tuple[_CallSite, int], _Call] = {}
        self.origins: dict[tuple[_CallSite, int], _Origin] = {}
        self.random = WeakIdKeyDictionary()
        self.unread = {id(tensor): name for name, tensor in arguments.items()}
        #: The last selection of one element, such as `t[0]`: its call, its operand and its result.
        self._selection: tuple[tuple[_CallSite, int], Tensor, Tensor] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = get_function_name(func)
        origin = _read_origin(*args) if name in _ORIGIN_OPERATIONS and len(args) == 2 else None
        result = func(*args, **(kwargs or {}))
        if name in _METADATA or not (operands := find_tensors((args, kwargs))):
            return result
        for tensor in operands:
            self.unread.pop(id(tensor), None)
        call, outputs = self.locate_call(func), [args[0]] if name == "setitem" else find_tensors(result)
        is_random = any(tensor in self.random for tensor in operands)
        if origin and call and not is_random:
            self.origins[call] = origin
        if is_random:
            self.random.update(dict.fromkeys(outputs, True))
        elif call is None or name == "setitem" or name.startswith("new_"):
            pass
        elif name == "getitem":
            self._selection = (call, args[0], result) if isinstance(args[1], int) else None
        elif name in _ORIGIN_OPERATIONS and self._selection and len(operands) == 2:
            selection, source, element = self._selection
            if operands[0] is source and operands[1] is element:  # t - t[0]
                self.calls[selection] = _Call([source.shape], element)
        elif outputs and _is_reduction(operands, outputs):
            self.calls[call] = _Call([tensor.shape for tensor in operands], _copy_result(result))
        return result


def _read_origin(rows: Any, operand: Any) -> _Origin | None:
    """Copy `operand` if it equals the first of several `rows`."""
    if not isinstance(rows, Tensor) or not rows.dim() or len(rows) < 2:
        return None
    if not isinstance(operand, Tensor | int | float | np.number):
        return None
    # A scalar is compared in the dtype of the operation, which an integer `rows` may not have.
    value = torch.as_tensor(
        operand, dtype=rows.dtype if rows.is_floating_point() else None, device=rows.device
    )
    is_first = value.numel() == rows[0].numel() and (value.flatten() == rows[0].flatten()).all()
    return _Origin(_copy_result(operand), len(rows)) if is_first else None


def _is_reduction(operands: list[Tensor], outputs: list[Tensor]) -> bool:
    """Exclude tests and counts of masks, which control the flow and the shapes of a run."""
    is_test = outputs[0].dtype is torch.bool or (operands[0].dtype is torch.bool and len(operands) == 1)
    return not is_test and max(map(torch.numel, outputs)) < max(map(torch.numel, operands))


def _copy_result(result: Any) -> Any:
    return map_leaves(lambda _, leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, result)


def _return_saved(function: Any, args: Any, saved: Any) -> Any:
    is_in_place = function.__name__.endswith("_") and not function.__name__.endswith("__")
    return (
        args[0].copy_(saved) if is_in_place else move_tensors(_copy_result(saved), torch.get_default_device())
    )


class _RandomValueMessenger(Messenger):
    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def _pyro_post_sample(self, message: Site) -> None:
        if is_sample_statement(message) and is_latent(message):
            self.recorder.random[message["value"]] = True


class _Finder(_CallSiteMode):
    """Selects and substitutes the recorded calls whose results do not shrink with their operands."""

    def __init__(self, calls: Mapping[tuple[_CallSite, int], _Call]) -> None:
        super().__init__()
        self.calls, self.functions = calls, {call_site[0] for call_site, _ in calls}
        self.values: dict[_CallSite, dict[int | None, Any]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        key = self.locate_call(func) if func in self.functions else None
        call = self.calls.get(key) if key else None
        if not key or not call or call.operand_shapes == [t.shape for t in find_tensors((args, kwargs))]:
            return func(*args, **(kwargs or {}))
        try:
            result = func(*args, **(kwargs or {}))
        except (RuntimeError, IndexError):  # such as the maximum of an empty selection
            result = call.result
        if [t.shape for t in find_tensors(result)] != [t.shape for t in find_tensors(call.result)]:
            return result
        self.values.setdefault(key[0], {})[key[1]] = call.result
        return _return_saved(func, args, call.result)


class _Replayer(_CallSiteMode):
    """Substitutes the fitted statistics."""

    def __init__(self, values: Mapping[_CallSite, Mapping[int | None, Any]]) -> None:
        super().__init__()
        self.values, self.functions = values, {call_site[0] for call_site in values}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        key = self.locate_call(func) if func in self.functions else None
        if key and (results := self.values.get(key[0])):
            saved = results.get(key[1], results.get(None))
            if isinstance(saved, _Origin):
                args = args[0], move_tensors(saved.value, args[0].device)
            elif saved is not None:
                return _return_saved(func, args, saved)
        return func(*args, **(kwargs or {}))
