"""The keys under which a fit's tensors are stored, and the matching of stored tensors to live ones."""

import re
from collections.abc import Mapping, Sequence
from itertools import chain, count

from torch import Tensor, nn

from ppgen.storage import BadFile, get_stored_key, to_stored_keys

#: For each parameter and buffer, in traversal order, its module and its attribute name.
Owners = Mapping[Tensor, tuple[nn.Module, str]]

# Format 1 keys a tensor that is not in Pyro's store by its attribute name and traversal index: "order #3".
_FORMAT_1_KEY = re.compile(r"(.+) #\d+")


def assign_keys(
    modules: Sequence[nn.Module], owners: Owners, store: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Give each tensor a key that does not depend on how the program reaches its module.

    A tensor in `store` has its name there. Any other has its path in the outermost module that Pyro knows,
    as in "encoder$$$1.running_mean", or else in the outermost module. Equal keys get " (2)", " (3)", ...

    Args:
        modules: Every module of the program, including submodules.
        owners: The tensors of `modules`.
        store: The unconstrained parameters, by their names in Pyro's store.

    Returns:
        Each tensor once, by key: those of `owners` in order, then the rest of `store`.
    """
    names = {tensor: name for name, tensor in store.items()}
    paths, prefixed_paths = dict[Tensor, str](), dict[Tensor, str]()
    for module in sorted(modules, key=lambda module: len(list(module.modules()))):  # so parents override
        tensors = to_stored_keys(module, chain(module.named_parameters(), module.named_buffers())).items()
        prefixes = [names[t].removesuffix(path) for path, t in tensors if names.get(t, "").endswith(path)]
        paths |= {tensor: path for path, tensor in tensors}
        prefixed_paths |= {tensor: prefixes[0] + path for path, tensor in tensors if prefixes}
    paths |= prefixed_paths
    keyed: dict[str, Tensor] = {}
    for tensor in dict.fromkeys([*owners, *names]):
        path = paths.get(tensor, "")
        keys = chain([path], (f"{path} ({number})" for number in count(2)))
        keyed[names.get(tensor) or next(key for key in keys if key not in keyed and key not in store)] = (
            tensor
        )
    return keyed


def match_tensors(
    stored: Mapping[str, Tensor], live: Mapping[str, Tensor], owners: Owners, store: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Pair stored tensors one-to-one with live tensors of the same shape.

    Args:
        stored: Tensors from a file of any format version, in the file's order.
        live: The result of `assign_keys`.
        owners: As for `assign_keys`.
        store: As for `assign_keys`. It may hold a tensor under several names, and each of them matches.

    Returns:
        The live tensor for each key of `stored`, in the same order.

    Raises:
        BadFile: If either side has a tensor that the other lacks, or two shapes differ.
    """
    unmatched = {tensor: key for key, tensor in live.items()}
    matched: dict[str, Tensor] = {}
    previous_module = None
    for key, value in stored.items():
        target = live.get(key, store.get(key))
        if target is None and (format_1_key := _FORMAT_1_KEY.fullmatch(key)):
            candidates = (
                tensor
                for tensor, name in unmatched.items()
                if name not in store
                and (get_stored_key(*owners[tensor]), tensor.shape) == (format_1_key[1], value.shape)
            )
            # The index shifts when modules are nested differently, but a module's tensors stay adjacent.
            target = min(
                candidates, key=lambda tensor: owners[tensor][0] is not previous_module, default=None
            )
        if target is None or target.shape != value.shape or unmatched.pop(target, None) is None:
            raise _make_mismatch_error(key, value, target)
        matched[key], previous_module = target, owners[target][0] if target in owners else None
    for target, key in unmatched.items():
        raise _make_mismatch_error(key, None, target)
    return matched


def _make_mismatch_error(key: str, stored: Tensor | None, target: Tensor | None) -> BadFile:
    in_file, in_program = (
        "is absent" if t is None else f"has shape {tuple(t.shape)}" for t in (stored, target)
    )
    return BadFile(
        f"The program does not match the file: parameter '{key}' {in_file} in the file and {in_program} in "
        "the program. Pass the model, guide, modules and data that were fitted."
    )
