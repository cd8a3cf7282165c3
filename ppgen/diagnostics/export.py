"""Export of draws and data to ArviZ."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor

#: A tensor, and a name or None for each of its trailing dimensions.
ArvizVariable = tuple[Tensor, Sequence[str | None]]

_DATA_GROUPS = ("observed_data", "constant_data")
_SAMPLE_DIMS = ("chain", "draw")
# The chain counts for independent draws, in order of preference.
_SPLIT_COUNTS = (4, 2, 3, 5, 7)


def to_arviz(
    groups: Mapping[str, Mapping[str, ArvizVariable]],
    coords: Mapping[str, Any],
    attrs: Mapping[str, Any],
    chain_count: int | None = None,
) -> Any:
    """Convert tensors to ArviZ's container.

    Args:
        groups: The variables of each ArviZ group, by name. Outside "observed_data" and "constant_data",
            the first dimension of each tensor indexes draws.
        coords: The labels of each dimension. The default is a range.
        attrs: Attributes of the container and of each group.
        chain_count: The number of chains that lie end to end in the draws. By default the draws are
            independent, and are split evenly, because ArviZ's diagnostics reject a single chain.

    Returns:
        An `InferenceData` under ArviZ 0.x, and a `DataTree` under 1.x.
    """
    import arviz
    import xarray

    coords = {_sanitize_name(name): labels for name, labels in coords.items()}
    datasets = {}
    sizes: dict[Any, int] = {}
    for group, variables in groups.items():
        has_draws = group not in _DATA_GROUPS
        arrays = {
            name: _to_array(name, *variable, has_draws, chain_count) for name, variable in variables.items()
        }
        dim_names = {dim for dims, _ in arrays.values() for dim in dims}
        dataset = xarray.Dataset({_sanitize_name(k, dim_names): v for k, v in arrays.items()}, attrs=attrs)
        sizes |= dict(dataset.sizes)
        for dim, size in dataset.sizes.items():
            labels = list(coords.get(str(dim), range(size)))
            if len(labels) != size:
                raise ValueError(f"coords['{dim}'] has {len(labels)} labels for {size} entries. Pass {size}.")
            dataset.coords[dim] = labels
        if variables:
            datasets[group] = dataset
    if unknown := coords.keys() - sizes.keys():
        raise ValueError(f"coords has the key '{min(unknown)}', but the dimensions are {list(sizes)}.")
    tree = xarray.DataTree.from_dict(datasets)
    tree.attrs = dict(attrs)
    return arviz.from_datatree(tree) if hasattr(arviz, "from_datatree") else tree


def _sanitize_name(name: str, reserved: Collection[str] = _SAMPLE_DIMS) -> str:
    """xarray reads a slash as a subgroup, and a variable with a dimension's name as a coordinate."""
    name = name.replace("/", ".")
    return f"{name}_data" if name in reserved else name


def _to_array(
    name: str, tensor: Tensor, dim_names: Sequence[str | None], has_draws: bool, chain_count: int | None
) -> tuple[Any, Any]:
    """Return the (dims, array) pair from which xarray builds a variable."""
    padded_names = [None] * (tensor.dim() - has_draws - len(dim_names)) + list(dim_names)
    dims = [_sanitize_name(dim or f"{name}_dim_{index}") for index, dim in enumerate(padded_names)]
    array = tensor.detach().cpu().numpy()
    if not has_draws:
        return dims, array.copy()
    chain_count = chain_count or next(
        (n for n in _SPLIT_COUNTS if len(array) % n == 0 and len(array) >= n * n), 1
    )
    return [*_SAMPLE_DIMS, *dims], array.reshape(chain_count, len(array) // chain_count, *array.shape[1:])
