"""Finding the data that a program holds in its modules, which files must omit."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ppgen.program.bound_model import BoundModel
from ppgen.program.sites import get_sites, is_observed
from ppgen.program.tensor_keys import Owners

# The buffers of these modules are running statistics, masks and permutations, whatever their sizes.
_STATEFUL_MODULES = (
    "torch.nn.modules.batchnorm",
    "torch.nn.modules.instancenorm",
    "torch.nn.utils",
    "pyro.nn.auto_reg_nn",
    "pyro.distributions",
    "pyro.infer",
    "ppgen.",
)


def find_model_data(bound_model: BoundModel) -> list[Tensor]:
    """Apply `find_data_buffers` to a model's modules.

    Args:
        bound_model: Its arguments and observed values are the data.

    Returns:
        The buffers and frozen parameters that hold data.
    """
    arguments = bound_model.all_arguments or bound_model.arguments
    data, row_counts = list(arguments.tensors.values()), set(arguments.row_counts.values())
    for site in get_sites(bound_model.trace, is_observed).values():
        data.append(value := torch.as_tensor(site["value"]))
        plates = [int(frame.full_size or frame.size) for frame in site["cond_indep_stack"]]
        row_counts.update([max(plates)] if plates else value.shape[:1])
    return find_data_buffers(bound_model.parameters.get_owners(), data, row_counts)


def find_data_buffers(owners: Owners, data: Iterable[Tensor], row_counts: set[int]) -> list[Tensor]:
    """Find the buffers and frozen parameters that have an entry for each row, or consist of data values.

    Other constants, such as random features, cannot be rebuilt on loading, and so are not data.

    Args:
        owners: The tensors of a program's modules.
        data: The training data.
        row_counts: The sizes that a row dimension may have.

    Returns:
        Those tensors.
    """
    candidates = [
        tensor
        for tensor, (module, _) in owners.items()
        if not tensor.requires_grad
        and not type(module).__module__.startswith(_STATEFUL_MODULES)
        and not (isinstance(tensor, nn.Parameter) and type(module).__module__.startswith("torch.nn"))
    ]
    if not candidates:
        return []
    per_row = dict.fromkeys(tensor for tensor in candidates if (row_counts - {1}).intersection(tensor.shape))
    data_values = _get_informative_values([*data, *per_row])
    return [
        tensor
        for tensor in candidates
        if tensor in per_row
        or torch.isin(_get_informative_values([tensor]), data_values).float().mean() > 0.5
    ]


def _get_informative_values(tensors: Iterable[Tensor]) -> Tensor:
    """Return the values in float32, except small integers, which a mask or a permutation shares by chance."""
    dense = (t if t.layout is torch.strided else t.to_sparse_coo().coalesce().values() for t in tensors)
    values = torch.cat(
        [torch.empty(0, device="cpu"), *(t.detach().real.flatten().cpu() for t in dense)]
    ).float()
    return values[(values.frac() != 0) | (values.abs() > 2**16)]
