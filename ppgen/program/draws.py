"""Sampling the sites of a program, one draw or many."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_factor
from torch import Tensor

from ppgen import compat
from ppgen.data.arguments import Arguments, Program
from ppgen.data.validation import check_integer
from ppgen.program.placement import PLACEMENT, move_tensors
from ppgen.program.plates import FullPlateMessenger
from ppgen.program.sites import (
    Site,
    get_base_distribution,
    get_plate_dims,
    get_sites,
    is_observed,
    is_sample_statement,
)
from ppgen.program.vectorize import Tensors, VectorizedFunction, check_memory_limit
from ppgen.runtime import disable_validation

#: The key of `site["infer"]` that marks an observed site whose value was resampled.
_RESAMPLED = "ppgen_resampled"

#: Has the leading parameters of `BoundModel.use_device`: `is_large` and `dry_run`.
DeviceSelector = Callable[[bool, Callable[[torch.device], object]], AbstractContextManager[torch.device]]


class SubstituteMessenger(Messenger):
    """Sets the values of latent sites. Unlike `poutine.condition`, it does not mark them as observed.

    Args:
        values: The values, by site name.
    """

    def __init__(self, values: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.values = values

    def _pyro_sample(self, message: Site) -> None:
        if message["value"] is None and message["name"] in self.values:
            message["value"] = self.values[message["name"]]


class _SampleMessenger(Messenger):
    """Samples the sites without a value, and optionally the observed sites, in a vmap-compatible way."""

    def __init__(self, resample_observed: bool) -> None:
        super().__init__()
        self.resample_observed = resample_observed

    def _pyro_sample(self, message: Site) -> None:
        if not is_sample_statement(message):
            return
        if self.resample_observed and is_observed(message):
            distribution, infer = _expand_to_observations(message), {**message["infer"], _RESAMPLED: True}
            message.update(fn=distribution, infer=infer, value=None, is_observed=False)
        if message["value"] is None and not torch.is_grad_enabled():
            message["value"] = _sample_dirichlet_family(message["fn"])


def _expand_to_observations(site: Site) -> dist.Distribution:
    """Expand the site's distribution over the batch dimensions of its value that no plate declares."""
    distribution, shape = site["fn"], torch.as_tensor(site["value"]).shape
    batch_shape = shape[: max(0, len(shape) - len(distribution.event_shape))]
    plate_dims = get_plate_dims(site).values()
    undeclared = [1 if dim in plate_dims else size for dim, size in enumerate(batch_shape, -len(batch_shape))]
    return distribution.expand(torch.broadcast_shapes(distribution.batch_shape, undeclared))


def _sample_dirichlet_family(distribution: dist.Distribution) -> Tensor | None:
    """Sample Dirichlet and Beta without the autograd function that vmap rejects; else return None."""
    base = get_base_distribution(distribution)
    if type(base) is dist.Dirichlet:
        return compat.sample_dirichlet(base.concentration.expand(distribution.shape()))
    if type(base) in (dist.Beta, dist.BetaBinomial):
        concentration = torch.stack([base.concentration1, base.concentration0], -1)
        probs = compat.sample_dirichlet(concentration.expand(*distribution.shape(), 2))[..., 0]
        return probs if type(base) is dist.Beta else dist.Binomial(base.total_count, probs).sample()
    return None


def trace_program(
    program: Program,
    arguments: Arguments,
    latents: Mapping[str, Tensor] | None = None,
    resample_observed: bool = False,
) -> poutine.Trace:
    """Run a program once, without subsampling.

    Args:
        program: The model or the guide.
        arguments: Its arguments.
        latents: Values of latent sites. The other latents are sampled.
        resample_observed: Whether to resample the observed sites.

    Returns:
        The trace.
    """
    substitution = SubstituteMessenger(latents or {})
    with poutine.trace() as tracer, FullPlateMessenger(), _SampleMessenger(resample_observed), substitution:
        arguments.call(program)
    return tracer.trace


def get_site_values(
    trace: poutine.Trace, predicate: Callable[[Site], bool] = lambda site: not site_is_factor(site)
) -> Tensors:
    """Extract values from a trace.

    Args:
        trace: A trace of a program.
        predicate: Selects the sites; by default, all except factors.

    Returns:
        The value of each site, of shape (*plates, *event).
    """
    return {name: get_unpadded_value(site) for name, site in get_sites(trace, predicate).items()}


def get_predictions(trace: poutine.Trace) -> Tensors:
    """Extract the resampled observations from a trace.

    Args:
        trace: A result of `trace_program` with resampling.

    Returns:
        The value of each resampled site, of shape (*plates, *event).
    """
    return get_site_values(trace, lambda site: _RESAMPLED in site["infer"])


def get_unpadded_value(site: Site) -> Tensor:
    """Apply `remove_padding` to the value of a site.

    Args:
        site: A sample site.

    Returns:
        The value, of shape (*plates, *event).
    """
    return remove_padding(site, torch.as_tensor(site["value"]), len(site["fn"].event_shape))


def remove_padding(site: Site, tensor: Tensor, event_dim: int = 0) -> Tensor:
    """Squeeze the dimensions that `get_padding_dims` finds.

    Args:
        site: A sample site.
        tensor: Its value or its log-density, of shape (*batch, *event).
        event_dim: The number of event dimensions of `tensor`.

    Returns:
        `tensor` without those dimensions.
    """
    padding_dims = get_padding_dims(site, tensor.shape[: tensor.dim() - event_dim])
    return tensor.squeeze([dim - event_dim for dim in padding_dims]) if padding_dims else tensor


def get_padding_dims(site: Site, batch_shape: torch.Size) -> list[int]:
    """Find the singleton dimensions that only align a site with the plates that do not contain it.

    Args:
        site: A sample site. One that is in no plate has no padding.
        batch_shape: The batch shape of its value or its log-density.

    Returns:
        Negative indices into `batch_shape`.
    """
    plate_dims = get_plate_dims(site).values()
    dims = range(-len(batch_shape), 0) if plate_dims else ()
    return [dim for dim in dims if dim not in plate_dims and batch_shape[dim] == 1]


def collect_draws(
    sample_once: Callable[[Tensors], Tensors],
    inputs: Mapping[str, Tensor],
    count: int,
    programs: Sequence[object],
    use_device: DeviceSelector,
    names: Collection[str] | None = None,
    dtype: torch.dtype | None = None,
) -> Tensors:
    """Stack many draws, without gradients.

    Args:
        sample_once: Maps the inputs of one draw to its site values.
        inputs: Tensors of shape (count, ...), if any.
        count: The number of draws.
        programs: The roots of the Python state that `sample_once` uses.
        use_device: Moves the parameters and the data that `sample_once` uses.
        names: The sites to return; by default, all.
        dtype: The dtype to which floating-point values are cast, if any.

    Returns:
        The draws of each site, of shape (count, *plates, *event), on the default device.
    """

    def sample_selected(draw_inputs: Tensors) -> Tensors:
        draw = sample_once(draw_inputs)
        if unknown := set(names or ()) - set(draw):
            raise KeyError(f"There is no site '{min(unknown)}' to draw. The sites are {', '.join(draw)}.")
        return {
            name: draw[name].to(dtype) if dtype and draw[name].is_floating_point() else draw[name]
            for name in names or draw
        }

    vectorized = VectorizedFunction(sample_selected, programs)
    check_draw_count(count, vectorized.measure(inputs).values())
    is_large = count * vectorized.element_count >= PLACEMENT.min_evaluation_element_count
    result_device = torch.get_default_device()

    def dry_run(device: torch.device) -> None:
        sample_selected({name: values[0].to(device) for name, values in inputs.items()})

    with torch.no_grad(), use_device(is_large, dry_run) as device:
        return vectorized(move_tensors(inputs, device), count, result_device)


def check_draw_count(count: int, example: Iterable[Tensor]) -> None:
    """Raise an error unless `count` is a positive integer and that many draws fit in memory.

    Args:
        count: The number of draws.
        example: The tensors of one draw.
    """
    check_integer("draws", count)
    byte_count = count * sum(value.nbytes for value in example)
    check_memory_limit(byte_count, f"{count:,} draws", "Ask for fewer, or select sites with sites=.")


def sample_prior(
    model: Program, arguments: Arguments, count: int, use_device: DeviceSelector | None = None
) -> Tensors:
    """Sample the prior predictive distribution.

    Args:
        model: The model.
        arguments: Its arguments. Observations supply only their shapes.
        count: The number of draws.
        use_device: Moves `arguments` and the model's parameters. By default they stay on their device.

    Returns:
        The draws of every site, latent or observed, of shape (count, *plates, *event).
    """
    with disable_validation():  # draws from a vague prior may round to the boundary of the support
        return collect_draws(
            lambda _: get_site_values(trace_program(model, arguments, resample_observed=True)),
            {},
            count,
            [model],
            use_device or (lambda *_: nullcontext(arguments.device)),
        )
