"""Completing the schema from a trace: shared codes, indexes that follow them, and labelled dimensions."""

import itertools
from collections.abc import Callable, Hashable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import torch

from ppgen.data.arguments import Arguments, Program, bind_arguments, check_signature, get_arrays
from ppgen.data.schema import Schema, check_label_digests
from ppgen.data.tensors import Labels, check_similar_labels, format_rows, is_pandas, normalize_text
from ppgen.program.axes import AxisClasses
from ppgen.program.checks import InvalidInputError
from ppgen.program.rows import truncate_rows
from ppgen.program.sites import compute_log_prob, get_sites
from ppgen.program.trials import run_trial
from ppgen.program.usage import SiteUsageMessenger, Usage, UsageTracker

#: A run that fails on unshared codes shows only the first uses, so each round may reveal more.
_MAX_ROUNDS = 4


def resolve_labels(
    model: Program,
    data: Any,
    arguments: Arguments,
    dtype: torch.dtype,
    cast: Callable[[Arguments], Arguments] = lambda arguments: arguments,
) -> Arguments:
    """Recode the label arguments according to their use in the model, and reject ambiguous uses.

    Args:
        model: The Pyro model.
        data: Its data, in any form that `bind_arguments` takes.
        arguments: `data`, bound in dtypes that the model accepts.
        dtype: The floating-point dtype.
        cast: Restores those dtypes after the arguments are recoded.

    Returns:
        The arguments, with a complete schema.

    Raises:
        InvalidInputError: If labels are used as numbers, a code is negative, or a latent has too few entries.
    """
    arrays = get_arrays(model, data)
    negative_names = [
        name for name, t in arguments.tensors.items() if t.dtype is torch.long and (t < 0).any()
    ]
    has_labels = any(entry.labels for entry in arguments.schema.values())
    if not (has_labels or negative_names or any(map(_is_permuted_range, arrays.values()))):
        return arguments

    def apply_schema(schema: Schema) -> tuple[Arguments, Usage]:
        rebound = cast(bind_arguments(model, data, dtype, replace(arguments, schema=schema)))
        return rebound, _trace_usage(model, rebound, dtype)

    usage = _trace_usage(model, arguments, dtype)
    for _ in range(_MAX_ROUNDS):
        if (schema := _derive_schema(arguments.schema, arrays, usage, True)) == arguments.schema:
            break
        recoded, recoded_usage = apply_schema(schema)
        if recoded_usage.error and not usage.error:  # unrelated columns may index one plate
            arguments, usage = apply_schema(_derive_schema(arguments.schema, arrays, usage, False))
            break
        arguments, usage = recoded, recoded_usage
    _check_labels(arguments, arrays, usage)
    for name in negative_names:
        if name in usage.sizes:
            _check_negative_codes(model, arguments, dtype, name)
    return _record_dims(arguments, usage)


def restore_schema(
    model: Program, data: Any, schema: Schema, dtype: torch.dtype, is_batched: bool
) -> Arguments:
    """Bind data with the schema from a file.

    Args:
        model: The Pyro model.
        data: The data that was fitted.
        schema: The result of `redact_labels`.
        dtype: The floating-point dtype.
        is_batched: Whether the fit used batches.

    Returns:
        The arguments, with the fitted codes.

    Raises:
        BadFile: If the data has other labels in an argument whose labels the file does not hold.
    """
    arguments = bind_arguments(model, data, dtype, Arguments({}, schema=schema, is_batched=is_batched))
    check_signature(model, arguments, "model")
    if any(entry.labels_digest for entry in schema.values()):
        arguments = resolve_labels(model, data, arguments, dtype)
        check_label_digests(arguments.schema)
    return arguments


def find_labelled_dims(model: Program, arguments: Arguments, dtype: torch.dtype) -> Arguments:
    """Record the dimensions that each label argument indexes, without recoding or rejecting any.

    Args:
        model: The Pyro model.
        arguments: Its arguments, in dtypes that it accepts.
        dtype: The floating-point dtype.

    Returns:
        The arguments, with those dimensions in their schema.
    """
    has_labels = any(entry.labels for entry in arguments.schema.values())
    return _record_dims(arguments, _trace_usage(model, arguments, dtype)) if has_labels else arguments


def _trace_usage(model: Program, arguments: Arguments, dtype: torch.dtype) -> Usage:
    """Trace the model on a bounded number of rows, or on all if that fails. The caller reports errors."""
    code_names = {name for name, entry in arguments.schema.items() if entry.labels or entry.kind == "integer"}
    for context in (truncate_rows(arguments), nullcontext(arguments)):
        with context as subset:
            tracker = UsageTracker(subset.tensors, code_names)
            try:
                run_trial(model, subset, dtype, tracker, SiteUsageMessenger(tracker))
            except Exception as error:
                tracker.usage.error = error
        if tracker.usage.error is None or subset is arguments:
            break
    return tracker.usage


def _derive_schema(schema: Schema, arrays: Mapping[str, Any], usage: Usage, is_inclusive: bool) -> Schema:
    """Return the schema in which the arguments on one axis have the same labels in the same order."""
    result, quantities = dict(schema), usage.numeric_sites.keys() - usage.sizes.keys() - usage.outcomes
    for name, entry in schema.items():
        if not entry.labels:
            for other in _find_integer_followers(arrays, usage, name) if name in usage.sizes else ():
                result[other] = replace(result[other], index_source=name)
        elif name in quantities and all(isinstance(label, Real) for label in entry.labels):
            result[name] = replace(result[name], kind="float", labels=None)  # a Categorical of numbers
    for names in _group_arguments(result, usage, is_inclusive):
        labels = _merge_labels([result[name].labels or () for name in names])
        followers = _find_followers(arrays, usage, names, labels)
        keys = [tuple(arrays[name].axes[axis].unique()) for name, axis in followers]
        if keys and not set(keys[0]).issuperset(labels):  # a Categorical may have unused categories
            used = set(keys[0]).union(*(np.ravel(arrays[name]).tolist() for name in names))
            labels = tuple(label for label in labels if label in used)
        extended = _merge_labels([labels, *keys], labels)
        if len(extended) <= min((usage.sizes[name] for name in names if name in usage.sizes), default=0):
            labels = extended  # the model has entries for groups without rows
        for name in names:
            result[name] = replace(result[name], labels=labels)
        for name, axis in followers:
            changes: dict[str, Any] = {"columns": labels} if axis else {"index_source": names[0]}
            result[name] = replace(result[name], **changes)
    return result


def _group_arguments(schema: Schema, usage: Usage, is_inclusive: bool) -> list[list[str]]:
    """Partition the label arguments. Unless `is_inclusive`, group only those that certainly share codes."""
    labels = {name: set(entry.labels) for name, entry in schema.items() if entry.labels}
    groups = AxisClasses()
    for first, second in itertools.combinations(labels, 2):
        is_same_latent = not usage.targets[first].isdisjoint(usage.targets[second])
        is_same_axis = usage.classes.find(first) == usage.classes.find(second)
        if labels[first].isdisjoint(labels[second]):
            is_shared = is_same_latent and is_inclusive
        else:
            is_likely = is_same_axis or {first, second} <= usage.compared
            is_likely = is_likely or _may_share_axis(
                usage, {first, second}, len(labels[first] | labels[second])
            )
            is_shared = is_same_latent or (is_inclusive and is_likely)
        if is_same_latent and (first_only := labels[first] - labels[second]):
            spellings = {normalize_text(str(label)): label for label in labels[second] - labels[first]}
            for label in first_only:
                check_similar_labels(
                    [label, spellings.get(normalize_text(str(label)))], f"{first}' with '{second}"
                )
        if is_shared:
            groups.merge({first, second})
    roots = dict.fromkeys(map(groups.find, labels))
    return [[name for name in labels if groups.find(name) == root] for root in roots]


def _may_share_axis(usage: Usage, names: set[str], label_count: int) -> bool:
    """Test for indexes that have room for `label_count` labels, and that were not all traced to a latent."""
    is_index = names <= (usage.sizes.keys() | usage.exported) - usage.numeric_sites.keys()
    has_room = all(usage.sizes.get(name, label_count) >= label_count for name in names)
    return is_index and has_room and not set(map(usage.classes.find, names)) <= _find_latent_roots(usage)


def _find_latent_roots(usage: Usage) -> set[Hashable]:
    """Return the classes of the dimensions of latents and parameters."""
    members = (member for _, _, axis in usage.dims for member in axis)
    return {usage.classes.find(m) for m in members if isinstance(m, tuple) and m[0] == "site"}


def _merge_labels(candidates: list[Labels], declared: Labels = ()) -> Labels:
    """Return the union: in the order of a candidate that has all labels, or else sorted."""
    union = set().union(*candidates)
    for labels in [declared] if declared else candidates:
        if len(labels) == len(union):
            return labels

    def sort_labels(labels: Any) -> Labels:
        is_numeric = all(isinstance(label, Real) for label in labels)
        return tuple(sorted(labels, key=None if is_numeric else str))

    if declared != sort_labels(declared):  # the order of a Categorical is the user's choice
        return declared + sort_labels(union.difference(declared))
    return sort_labels(union)


def _find_followers(
    arrays: Mapping[str, Any], usage: Usage, names: list[str], labels: Labels
) -> list[tuple[str, int]]:
    """Return the pandas axes that lie along the codes of `names`, and whose keys are their labels."""
    find, followers = usage.classes.find, []
    roots, code_roots = set(map(find, names)), set(map(find, usage.sizes))
    if not roots.isdisjoint(find((name, 0)) for name in names):  # one plate holds the rows and the groups
        return []
    for name, value in arrays.items():
        for axis, keys in enumerate(value.axes if is_pandas(value, "Series", "DataFrame") else ()):
            is_text = isinstance(keys[0], str)
            if (root := find((name, axis))) not in roots:
                # The codes may select entries in a way that the trace misses, such as through `.item()`.
                is_per_group = (len(keys),) == (len(labels),) != np.shape(arrays[names[0]])[:1]
                is_keyed = is_text and is_per_group and not axis and root not in code_roots
                is_keyed = is_keyed and set(keys) == set(labels)
            elif keys.dtype.kind in "iu":  # may be row numbers
                is_keyed = set(labels) <= set(keys)
            else:
                is_keyed = is_text == isinstance(labels[0], str)
            if is_keyed:
                followers.append((name, axis))
    return followers


def _find_integer_followers(arrays: Mapping[str, Any], usage: Usage, name: str) -> list[str]:
    """Return the shuffled Series from which the integer codes `name` select, as pandas would by index."""
    find = usage.classes.find
    followers = [
        other
        for other, value in arrays.items()
        if find((other, 0)) == find(name) != find((name, 0)) and _is_permuted_range(value)
    ]
    for other in followers:
        if arrays[other].index.name is None:  # the result of groupby or set_index has a name
            raise InvalidInputError(
                f"The codes in '{name}' select entries of '{other}', whose integer index is not sorted. Pass "
                f"{other}.sort_index() to select by index, or {other}.to_numpy() to select by position."
            )
    return followers


def _is_permuted_range(value: Any) -> bool:
    if not is_pandas(value, "Series", "DataFrame") or value.index.dtype.kind not in "iu":
        return False
    index = value.index
    return not index.is_monotonic_increasing and (index.min(), index.max()) == (0, len(index) - 1)


def _check_labels(arguments: Arguments, arrays: Mapping[str, Any], usage: Usage) -> None:
    for name, entry in arguments.schema.items():
        labels = entry.labels or ()
        examples = ", ".join(map(repr, labels[:3]))
        if len(labels) > 2 and name in usage.numeric_sites:
            raise InvalidInputError(
                f"'{name}' holds {len(labels)} labels, such as {examples}, but site "
                f"'{usage.numeric_sites[name]}' uses their codes as numbers. Convert it to numbers (with "
                f"Series.map, .cat.codes, or pandas.to_datetime and a subtraction), or use it as an index: "
                f"effect[{name}]."
            )
        is_declared = hasattr(getattr(arrays.get(name), "dtype", None), "ordered")
        if len(labels) > 2 and name in usage.ranked_sites and not is_declared:
            raise InvalidInputError(
                f"Site '{usage.ranked_sites[name]}' ranks the labels of '{name}', such as {examples}, which "
                "have no declared order. Pass pandas.Categorical(values, categories=[lowest, ..., highest])."
            )
        if (
            labels
            and usage.error
            and (size := usage.sizes.get(name, len(labels))) <= arguments.tensors[name].max()
        ):
            others = [
                f"'{other}'" for other, e in arguments.schema.items() if e.labels is labels and other != name
            ]
            raise InvalidInputError(
                f"'{name}'{''.join(f' with {other}' for other in others)} has {len(labels)} labels, "
                f"{list(labels[:10])}, but indexes a dimension of size {size}. Correct the labels, or give "
                "that plate or array one entry for each."
            ) from usage.error


def _check_negative_codes(model: Program, arguments: Arguments, dtype: torch.dtype, name: str) -> None:
    """Reject negative indices, unless the model masks them, as it may for padding."""
    codes = arguments.tensors[name]

    def compute_log_density(clamped_name: str | None) -> float:
        tracker = UsageTracker(arguments.tensors, [name], clamped_name)
        sites = get_sites(run_trial(model, arguments, dtype, tracker))
        return sum(float(compute_log_prob(site).sum()) for site in sites.values())

    with suppress(IndexError, RuntimeError):
        if compute_log_density(None) == compute_log_density(name):
            return
    rows = (codes < 0).reshape(len(torch.atleast_1d(codes)), -1).any(1).nonzero()[:, 0]
    raise InvalidInputError(
        f"'{name}' is used as an index, but holds the code {int(codes.min())} in {format_rows(rows)}, which "
        "would select a group from the end. pandas gives -1 to a missing label: drop those rows, or give "
        "them a code of their own."
    )


def _record_dims(arguments: Arguments, usage: Usage) -> Arguments:
    schema, find = dict(arguments.schema), usage.classes.find
    latent_roots = _find_latent_roots(usage)
    for name, entry in arguments.schema.items():
        if entry.labels and name in arguments.tensors:
            dims = [(owner, dim) for owner, dim, axis in usage.dims if find(name) in map(find, axis)]
            # Unused categories beyond the last entry of a latent name nothing.
            is_followed = any(name == e.index_source or entry.labels == e.columns for e in schema.values())
            size = None if usage.error or is_followed else usage.sizes.get(name)
            schema[name] = replace(
                entry,
                labels=entry.labels[: max(size, int(arguments.tensors[name].max()) + 1) if size else None],
                dims=tuple(dict.fromkeys(dims)),
                indexes_latent=name in usage.latent_indexes or find(name) in latent_roots,
            )
    return replace(arguments, schema=schema)
