"""Marginalizing and sampling enumerated sites, with vmap-compatible operations.

Variable elimination is Pyro's. Only its log-sum-exp, an autograd function that vmap rejects, is replaced.
"""

import functools
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import nullcontext

import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.ops import packed
from pyro.ops.contract import contract_to_tensor
from pyro.ops.rings import LogRing
from pyro.poutine.messenger import Messenger
from torch import Tensor

from ppgen.compat import INFER_DIM_TO_SYMBOL, INFER_ENUMERATE_SYMBOL, get_packed_dims, set_packed_dims
from ppgen.data.arguments import Arguments, Program
from ppgen.program.plates import FullPlateMessenger
from ppgen.program.sites import (
    Site,
    compute_log_prob,
    get_plate_dims,
    get_sites,
    is_deterministic,
    is_enumerated,
    is_sample_statement,
)
from ppgen.program.supports import restrict_to_support
from ppgen.program.vectorize import Tensors

#: The einsum symbols of a site's plates, and its log-density as one of Pyro's packed tensors.
_Factor = tuple[frozenset[str], Tensor]


def get_enumeration_depth(trace: poutine.Trace) -> int | None:
    """Find the `max_plate_nesting` that enumeration requires.

    Args:
        trace: A trace of the model.

    Returns:
        The number of dimensions that the plates use, or None if no site is enumerated.
    """
    return max(map(_get_plate_depth, get_sites(trace).values())) if get_sites(trace, is_enumerated) else None


def trace_enumerated(
    model: Program, arguments: Arguments, latents: Messenger, depth: int | None
) -> poutine.Trace:
    """Run the model on all rows, with its marked sites enumerated in parallel.

    Args:
        model: The model.
        arguments: Its arguments.
        latents: The handler that sets the values of the other latents.
        depth: The result of `get_enumeration_depth`.

    Returns:
        The trace, in which enumerated values occupy the dimensions to the left of the plates.
    """
    enumeration = nullcontext() if depth is None else poutine.enum(first_available_dim=-1 - depth)
    with poutine.trace() as tracer, FullPlateMessenger(), enumeration, _ParallelMessenger(), latents:
        arguments.call(model)
    return tracer.trace


def compute_log_terms(trace: poutine.Trace, depth: int | None) -> Tensors:
    """Compute the terms of the log joint density, with the enumerated sites marginalized.

    Args:
        trace: A result of `trace_enumerated`.
        depth: The result of `get_enumeration_depth`, or None to marginalize nothing.

    Returns:
        The log-density of each site, of its batch shape. The sites that depend on enumerated values
        share one scalar term, log sum_z p(z, x), with a name such as "z + x".
    """
    sites = get_sites(trace, lambda site: not is_deterministic(site))
    terms = {name: restrict_to_support(site, compute_log_prob(site)) for name, site in sites.items()}
    if depth is None or not (factors := _pack_factors(trace, terms, depth)):
        return terms
    marginal = {" + ".join(factors): _contract_factors(factors.values(), frozenset(), set())}
    return {name: term for name, term in terms.items() if name not in factors} | marginal


def sample_enumerated(trace: poutine.Trace, depth: int) -> Tensors:
    """Sample the joint posterior of the enumerated sites, each conditional on those sampled before it.

    Args:
        trace: A result of `trace_enumerated`.
        depth: The result of `get_enumeration_depth`.

    Returns:
        One draw of each enumerated site, of shape (*batch, *event).
    """
    factors, values = _pack_factors(trace, compute_log_terms(trace, None), depth), {}
    # Outer sites come first, because the rows of a plate are independent only conditional on them.
    for site in sorted(get_sites(trace, is_enumerated).values(), key=lambda site: len(get_plate_dims(site))):
        symbol = site["infer"][INFER_ENUMERATE_SYMBOL]
        logits = _contract_factors(factors.values(), factors[site["name"]][0], {symbol})
        dims = get_packed_dims(logits)
        marginal = dist.Categorical(logits=logits.movedim(dims.index(symbol), -1), validate_args=False)
        indices = set_packed_dims(marginal.sample(), dims.replace(symbol, ""))
        for name, (plates, term) in factors.items():
            if symbol in get_packed_dims(term):
                factors[name] = plates, packed.gather(term, indices, symbol)
        values[site["name"]] = _index_support(site, packed.unpack(indices, trace.symbol_to_dim))
    return values


class _ParallelMessenger(Messenger):
    """Selects parallel enumeration for each marked site without a value, even if it requests sequential."""

    def _pyro_sample(self, message: Site) -> None:
        if is_sample_statement(message) and is_enumerated(message):
            strategy = "parallel" if message["value"] is None else None
            message["infer"] = {**message["infer"], "enumerate": strategy, "expand": False}


def _get_plate_depth(site: Site) -> int:
    return -min(get_plate_dims(site).values(), default=0)


def _index_support(site: Site, indices: Tensor) -> Tensor:
    """Return the values at `indices` of the enumerated support of `site`."""
    batch_shape, event_shape = site["fn"].batch_shape, site["fn"].event_shape
    plate_shape = batch_shape[len(batch_shape) - _get_plate_depth(site) :]
    return site["value"].reshape(-1, *event_shape)[indices.reshape(-1)].reshape(plate_shape + event_shape)


def _pack_factors(trace: poutine.Trace, terms: Tensors, depth: int) -> dict[str, _Factor]:
    """Pack the terms that have an enumeration dimension."""
    trace.symbolize_dims()
    factors = {}
    for name, term in terms.items():
        if term.dim() > depth:
            site = trace.nodes[name]
            frames = [frame for frame in site["cond_indep_stack"] if frame.vectorized and frame.size > 1]
            plates = frozenset(trace.plate_to_symbol[frame.name] for frame in frames)
            factors[name] = plates, packed.pack(term, site["infer"][INFER_DIM_TO_SYMBOL])
    return factors


def _contract_factors(
    factors: Iterable[_Factor], output_plates: frozenset[str], output_dims: set[str]
) -> Tensor:
    """Eliminate every plate and enumeration dimension except those of the output."""
    tree: OrderedDict[frozenset[str], list[Tensor]] = OrderedDict()
    sum_dims: set[str] = set()
    for plates, term in factors:
        tree.setdefault(plates, []).append(term)
        sum_dims |= set(get_packed_dims(term)) - plates
    return contract_to_tensor(tree, sum_dims, output_plates, output_dims, ring=_VmapLogRing())


class _VmapLogRing(LogRing):
    def sumproduct(self, terms: list[Tensor], dims: set[str]) -> Tensor:
        """Compute log sum_dims exp(sum of terms), eliminating the dimension of minimum degree first."""
        remaining = sorted(dims)
        while remaining:
            adjacent = {dim: [term for term in terms if dim in get_packed_dims(term)] for dim in remaining}
            dim = min(remaining, key=lambda dim: len(set("".join(map(get_packed_dims, adjacent[dim])))))
            joint = _add_packed(adjacent[dim])
            joint_dims = get_packed_dims(joint)
            # Without the clamp, a state of probability zero has a NaN gradient.
            marginal = joint.clamp(min=torch.finfo(joint.dtype).min / 4).logsumexp(joint_dims.index(dim))
            terms = [term for term in terms if dim not in get_packed_dims(term)]
            terms.append(set_packed_dims(marginal, joint_dims.replace(dim, "")))
            remaining.remove(dim)
        return _add_packed(terms)


def _add_packed(terms: list[Tensor]) -> Tensor:
    aligned = packed.broadcast_all(*terms)
    return set_packed_dims(functools.reduce(torch.add, aligned), get_packed_dims(aligned[0]))
