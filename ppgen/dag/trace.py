"""Traces one run of a program into nodes and their dependencies."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.ops.provenance import detach_provenance, track_provenance
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample

from ppgen.dag.provenance import ProvenanceMode, Source, Sources
from ppgen.data.arguments import Arguments, Program
from ppgen.program.sites import find_improper_sites

SiteKind = Literal["latent", "observed", "deterministic", "factor"]


class Plate(NamedTuple):
    """A vectorized plate, with its full size."""

    name: str
    size: int


@dataclass(frozen=True)
class Node:
    """A site in the graph.

    Attributes:
        kind: The role of the site in the joint density.
        inputs: The sites with an edge to this one, including deterministic sites, in program order.
        data_inputs: The inputs whose `obs` tensor this site reads instead of their return value.
        plates: The plates that contain the site.
    """

    kind: SiteKind
    inputs: tuple[str, ...]
    data_inputs: tuple[str, ...]
    plates: frozenset[Plate]


def trace_sites(model: Program, arguments: Arguments) -> tuple[dict[str, Node], set[str]]:
    """Run `model` once and record the dependencies of each site.

    Args:
        model: A Pyro program.
        arguments: The arguments of `model`.

    Returns:
        The nodes by name, in program order, and the names of the sites that cannot be sampled.
    """
    # Validation is disabled because only dependencies matter: NaN data and overflowing draws are harmless.
    with (
        pyro.validation_enabled(False),
        ProvenanceMode() as provenance,
        _SiteRecorder(provenance) as recorder,
        poutine.trace() as tracer,
    ):
        arguments.call(model)
    factors = [name for name, site in recorder.sites.items() if site.kind == "factor"]
    return recorder.sites, {*find_improper_sites(tracer.trace), *factors}


class _SiteRecorder(Messenger):
    """Records the sources of each site's density, then makes the site the only source of its value."""

    def __init__(self, provenance: ProvenanceMode) -> None:
        super().__init__()
        self.provenance = provenance
        self.sites: dict[str, Node] = {}

    def _pyro_sample(self, msg: dict[str, Any]) -> None:
        fn = msg["fn"]
        if msg["value"] is None and isinstance(get_innermost_distribution(fn), dist.ImproperUniform):
            to_support = torch.distributions.transform_to(fn.support)
            msg["value"] = to_support(torch.zeros(to_support.inverse_shape(fn.shape())))

    def _pyro_post_sample(self, msg: dict[str, Any]) -> None:
        if site_is_subsample(msg):
            return
        name, value = msg["name"], msg["value"]
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"The value of site '{name}' must be a tensor; got {type(value).__name__}.")

        value_sources = self.provenance.get_sources(value)
        kind = _classify_site(msg, value_sources)
        sources = self.provenance.get_sources((_evaluate_density(msg), msg["mask"], msg["scale"]))
        if kind == "observed":
            self.provenance.shadow_memory.write(value, frozenset({Source(name, "data")}))
        else:
            sources |= value_sources
        frames = [frame for frame in msg["cond_indep_stack"] if frame.vectorized]
        self.sites[name] = Node(
            kind,
            inputs=self._sort_sites({source.site for source in sources}),
            data_inputs=self._sort_sites({source.site for source in sources if source.via == "data"}),
            plates=frozenset(Plate(frame.name, int(frame.full_size)) for frame in frames),
        )
        if sources or kind != "deterministic":  # A deterministic site without sources is a constant.
            msg["value"] = track_provenance(_clone_untracked(value), frozenset({Source(name)}))

    def _sort_sites(self, names: set[str]) -> tuple[str, ...]:
        return tuple(name for name in self.sites if name in names)


def _classify_site(msg: dict[str, Any], value_sources: Sources) -> SiteKind:
    fn = msg["fn"]
    if not msg["is_observed"]:
        return "latent"
    if isinstance(fn, dist.MaskedDistribution) and isinstance(get_innermost_distribution(fn), dist.Delta):
        return "deterministic"  # pyro.deterministic and Pyro's reparameterizers create masked Deltas.
    # An observed function of other sites reweights their joint density, so it is a factor.
    if isinstance(get_innermost_distribution(fn), dist.Unit) or any(
        source.via != "data" for source in value_sources
    ):
        return "factor"
    return "observed"


def _evaluate_density(msg: dict[str, Any]) -> torch.Tensor | None:
    """Return a tensor that depends on the distribution's parameters: `log_prob`, or else a sample."""
    fn = msg["fn"]
    if not hasattr(fn, "log_prob"):
        return None
    try:
        return fn.log_prob(_clone_untracked(msg["value"]))
    except NotImplementedError:
        return fn.sample()


def _clone_untracked(value: torch.Tensor) -> torch.Tensor:
    return detach_provenance(value.clone())


def get_innermost_distribution(fn: Any) -> Any:
    """Unwrap a distribution, including through transforms.

    Args:
        fn: The distribution of a site.

    Returns:
        The last distribution in its chain of `base_dist` attributes.
    """
    while hasattr(fn, "base_dist"):
        fn = fn.base_dist
    return fn
