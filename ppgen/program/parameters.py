"""The parameters that belong to one fit, and programs that are bound to them."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import pyro
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn
from torch.distributions import Transform

from ppgen import compat
from ppgen.data.arguments import Arguments, Program, bind_arguments, get_signature
from ppgen.data.tensors import find_tensors
from ppgen.data.tree import map_leaves
from ppgen.engine.object_graph import walk_object_graph
from ppgen.locking import synchronized
from ppgen.program.sites import Site
from ppgen.program.tensor_keys import Owners, assign_keys, match_tensors
from ppgen.program.variables import VariableSnapshot
from ppgen.runtime import use_tensor_defaults
from ppgen.storage import compute_checksum, copy_tensor


def find_modules(*programs: object) -> list[nn.Module]:
    """Find the modules that programs reach through attributes, containers, closures and globals.

    Args:
        *programs: Any objects, usually a model and a guide.

    Returns:
        Each module once, including submodules, in breadth-first order.
    """
    return [value for _, value in walk_object_graph(programs) if isinstance(value, nn.Module)]


def infer_dtype(*programs: object, default: torch.dtype | None = None) -> torch.dtype:
    """Choose the floating-point dtype in which to run programs.

    Args:
        *programs: As for `find_modules`.
        default: The result if their modules have no parameters, or mix dtypes. None is torch's default.

    Returns:
        The dtype that all parameters of their modules share, or else `default`.
    """
    dtypes = {p.dtype for module in find_modules(*programs) for p in module.parameters(recurse=False)}
    return dtypes.pop() if len(dtypes) == 1 else default or torch.get_default_dtype()


class _CopyInitialValueMessenger(Messenger):
    """Copies each initial value, because Pyro trains that tensor in place even if it is the user's data."""

    def _pyro_param(self, message: Site) -> None:
        name, *args = message["args"]
        if name in pyro.get_param_store():
            return
        initial = args[0] if args else message["kwargs"].pop("init_tensor", None)
        if initial is None:
            raise KeyError(
                f"pyro.param('{name}') has no initial value, and a fit does not read the global parameter "
                "store. Pass the initial value in the program."
            )
        initial = initial() if callable(initial) else initial
        message["args"] = (name, initial if isinstance(initial, nn.Parameter) else _copy(initial), *args[1:])


class Parameters:
    """A private parameter store, and private copies of the tensors in the modules that a program uses.

    Args:
        dtype: The default dtype while these parameters are active.
        device: The default device while these parameters are active.

    Attributes:
        store: The state of Pyro's parameter store while these parameters are active.
        modules: The modules whose tensors were copied, including submodules.
        variables: The Python variables that are restored while these parameters are active.
    """

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self.store: dict[str, Any] = {"params": {}, "constraints": {}}
        self.modules: list[nn.Module] = []
        self.variables = VariableSnapshot()
        #: For each parameter and buffer: its module, the module's dict that holds it, and its name there.
        self._slots: list[tuple[nn.Module, dict[str, Any], str]] = []
        #: The tensor that is not in each slot: the copy while inactive, and the user's while active.
        self._swapped_out: list[Tensor] = []
        self._is_active = False
        #: The tensors that hold data, each with its checksum before training.
        self._data_checksums: dict[Tensor, int] = {}
        #: The transforms whose caches the last run of a program filled, each with that program.
        self._cache_writers: dict[nn.Module, Program] = {}

    @property
    def unconstrained(self) -> dict[str, Tensor]:
        """The live dict of trainable tensors, by their names in Pyro's store."""
        return compat.get_unconstrained_params() if self._is_active else self.store["params"]

    @synchronized
    def get_constrained(self) -> dict[str, Tensor]:
        """Return a copy of each parameter's constrained value, by its name in Pyro's store."""
        with self.activate():
            return {name: value.detach().clone() for name, value in pyro.get_param_store().items()}

    def get_tensors(self) -> list[Tensor]:
        """Return each parameter and buffer once, in the order of `get_stored_tensors`."""
        return list(dict.fromkeys([*self.get_owners(), *self.unconstrained.values()]))

    def get_stored_tensors(self) -> dict[str, Tensor]:
        """Return each parameter and buffer once, by stored key. Parameters created in training come last."""
        with self.activate():
            return assign_keys(self.modules, self.get_owners(), self.unconstrained)

    def mark_data(self, tensors: Iterable[Tensor]) -> None:
        """Declare tensors to be data, which the program supplies again when it is loaded.

        Args:
            tensors: Buffers and frozen parameters. They replace any earlier declaration.
        """
        self._data_checksums = {tensor: compute_checksum([tensor]) for tensor in tensors}

    def export_tensors(self) -> dict[str, Tensor]:
        """Return `get_stored_tensors` for a file: data that training left unchanged has only its shape."""
        return {key: self.redact_data(tensor) for key, tensor in self.get_stored_tensors().items()}

    def redact_data(self, tensor: Tensor, value: Tensor | None = None) -> Tensor:
        """Keep data out of a file.

        Args:
            tensor: A parameter or a buffer.
            value: The copy of `tensor` to store. By default `tensor` itself.

        Returns:
            A meta tensor of that shape if `value` is unchanged since `mark_data`, and otherwise `value`.
        """
        value, checksum = tensor if value is None else value, self._data_checksums.get(tensor)
        is_data = checksum is not None and not value.is_meta and checksum == compute_checksum([value])
        return torch.empty(value.shape, device="meta") if is_data else value

    def load_tensors(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Copy stored values into these tensors in place. On an error, no tensor is changed.

        Args:
            stored: The result of `export_tensors`, from a file of any format version.

        Returns:
            The tensor that each key of `stored` was copied into, in the same order.

        Raises:
            BadFile: If either side has a tensor that the other lacks, or two shapes differ.
        """
        targets = match_tensors(stored, self.get_stored_tensors(), self.get_owners(), self.unconstrained)
        for key, target in targets.items():
            copy_tensor(target, stored[key])
        return targets

    def copy_module_tensors(self, *programs: object) -> None:
        """Make private copies of the parameters and buffers of modules. Shared tensors stay shared.

        Args:
            *programs: As for `find_modules`. They must have run once, so that lazy modules are built.
        """
        self.modules = find_modules(*programs)
        self._slots = [
            (module, tensors, name)
            for module in self.modules
            for tensors in compat.get_module_slots(module)[:2]
            for name in tensors
            if tensors[name] is not None
        ]
        originals = [tensors[name] for _, tensors, name in self._slots]
        copies = {tensor: _copy(tensor) for tensor in set(originals)}
        self._swapped_out = [copies[tensor] for tensor in originals]
        self.store["params"] = {name: copies.get(p, p) for name, p in self.unconstrained.items()}

    def write_back(self) -> None:
        """Copy the trained values into the user's modules, as Pyro does. Call it while inactive."""
        for (_, tensors, name), copy in zip(self._slots, self._swapped_out, strict=True):
            copy_tensor(tensors[name], copy)

    def share_new_parameters(self, known_count: int, gather: Callable[[Any], list[Any]]) -> None:
        """Give all processes the parameters that any has created, with equal values and in equal order.

        Args:
            known_count: The number of leading parameters in the active store that all processes have.
            gather: Exchanges a value among the processes.
        """
        store, module_tensors = pyro.get_param_store(), list(self.get_owners())
        indices, constraints = {t: i for i, t in enumerate(module_tensors)}, store.get_state()["constraints"]
        own = dict(list(self.unconstrained.items())[known_count:])
        specs = {name: (indices.get(t), t.detach().cpu(), constraints[name]) for name, t in own.items()}
        for name in own:
            del store[name]
        for name, (index, value, constraint) in ChainMap(*gather(specs)).items():
            tensor = value.to(self.device).requires_grad_() if index is None else module_tensors[index]
            tensor = own.get(name, tensor)
            tensor.data.copy_(value)
            store.set_state({"params": {name: tensor}, "constraints": {name: constraint}})

    def move_to(self, device: torch.device) -> None:
        """Move every tensor in place, and discard its gradient.

        Args:
            device: The target device.
        """
        for tensor in self.get_tensors():
            tensor.data, tensor.grad = tensor.data.to(device), None
        self.device = device

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Put these parameters into Pyro's store and the modules, and restore both on exit. Re-entrant."""
        if self._is_active:
            yield
            return
        with ExitStack() as stack:
            stack.enter_context(use_tensor_defaults(self.dtype, self.device))
            stack.enter_context(pyro.settings.context(module_local_params=False))
            store = pyro.get_param_store()
            stack.enter_context(store.scope(self.store))
            stack.callback(lambda: self.store.update(store.get_state()))  # Pyro skips this on an error
            stack.enter_context(self.variables.restore())
            self._swap_tensors()
            stack.callback(self._swap_tensors)
            yield

    @contextmanager
    def activate_eval(self, *programs: object) -> Iterator[None]:
        """As `activate`, with the modules in evaluation mode: no dropout, and frozen batch statistics.

        Args:
            *programs: Programs whose modules have not been copied yet, and need evaluation mode too.
        """
        training_modules = [module for module in self.modules + find_modules(*programs) if module.training]
        with self.activate():
            try:
                for module in training_modules:
                    module.training = False
                yield
            finally:
                for module in training_modules:
                    module.training = True

    def wrap_program(self, program: Program) -> Program:
        """Make a program safe to run repeatedly while these parameters are active.

        Args:
            program: A model or a guide.

        Returns:
            A program with the same signature that copies initial values, clears stale transform caches,
            and leaves its arguments unchanged.
        """
        protected = _protect_arguments(program)

        def run(*args: Any, **kwargs: Any) -> Any:
            # A cache is stale once the weights change. The guide's caches must survive the model's next
            # run, though, because some flows have no other inverse.
            transforms = [
                m for m in self.modules if isinstance(m, Transform) and compat.get_transform_cache_size(m)
            ]
            for transform in transforms:
                if self._cache_writers.get(transform, run) is run:
                    compat.clear_transform_cache(transform)
            caches = {transform: compat.get_transform_cache(transform) for transform in transforms}
            with _CopyInitialValueMessenger():
                result = protected(*args, **kwargs)
            self._cache_writers = {t: run for t in caches if compat.get_transform_cache(t) is not caches[t]}
            return result

        run.__signature__ = get_signature(program)  # type: ignore[attr-defined]
        return run

    def get_owners(self) -> Owners:
        """Return the module and the attribute name of each copied parameter and buffer."""
        with self.activate():
            return {tensors[name]: (module, name) for module, tensors, name in self._slots}

    def _swap_tensors(self) -> None:
        for index, (_, tensors, name) in enumerate(self._slots):
            tensors[name], self._swapped_out[index] = self._swapped_out[index], tensors[name]
        self._is_active = not self._is_active


def _protect_arguments(program: Program) -> Program:
    """Pass copies of the tensor arguments in the first run, and in every run if that one writes to them."""
    is_writing: bool | None = None

    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_writing
        if is_writing is False:
            return program(*args, **kwargs)
        copies: list[Tensor] = []

        def copy_leaf(_: object, leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                copies.append(leaf := leaf.clone())
            return leaf

        args, kwargs = map_leaves(copy_leaf, (args, kwargs), lambda node: not find_tensors(node))
        result = program(*args, **kwargs)
        is_writing = is_writing or any(
            copy.is_inference() or compat.get_version_counter(copy) for copy in copies
        )
        return result

    return run


def _copy(tensor: Tensor) -> Tensor:
    copy = tensor.detach().clone()
    copy = nn.Parameter(copy, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else copy
    registrars = copy.register_hook, copy.register_post_accumulate_grad_hook
    for register, hooks in zip(registrars, compat.get_gradient_hooks(tensor), strict=True):
        for hook in hooks.values() if hooks and copy.requires_grad else ():
            register(hook)
    return copy


class BoundProgram:
    """A Pyro program that runs with its fit's parameters, and takes data in any form that `fit` takes.

    Args:
        program: The program to call.
        original: The user's model or guide, whose public attributes this object forwards.
        parameters: The fit's parameters, which are active during each call.
        arguments: The training data, whose schema is applied to new data.
    """

    def __init__(self, program: Program, original: Any, parameters: Parameters, arguments: Arguments) -> None:
        self._program, self._original = program, original
        self._parameters, self._arguments = parameters, arguments
        self.__signature__ = get_signature(program)

    @synchronized
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Convert the arguments to tensors, run the program on them, and return its result."""
        dtype = self._parameters.dtype
        positional, keywords = (bind_arguments(self, data, dtype, self._arguments) for data in (args, kwargs))
        with self._parameters.activate():
            return self._program(*positional.args, **keywords.kwargs)

    @synchronized
    def __getattr__(self, name: str) -> Any:
        """Forward a public attribute, such as an autoguide's `median`, with the fit's parameters active."""
        if name.startswith("_"):
            raise AttributeError(name)
        with self._parameters.activate():
            attribute = getattr(self._original, name)
        if not callable(attribute) or isinstance(attribute, nn.Module):
            return attribute
        return synchronized(self._parameters.activate()(attribute))
