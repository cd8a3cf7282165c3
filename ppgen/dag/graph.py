"""The directed graph of a Pyro program: its factorization, independences and interventions."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger

from ppgen.dag.trace import get_innermost_distribution, trace_sites
from ppgen.data.arguments import Arguments, Program, bind_arguments
from ppgen.data.tensors import to_tensor
from ppgen.data.validation import check_integer
from ppgen.locking import synchronize_methods, synchronized
from ppgen.program.draws import sample_prior
from ppgen.runtime import use_seed

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Names = str | Iterable[str]


@synchronized
def graph(model: Program, data: Any = None) -> "Graph":
    """Run `model` once and extract its directed graph. The parameter store and the RNG state are unchanged.

    Args:
        model: A Pyro program.
        data: The arguments of `model`, in any form that `ppgen.fit` accepts.

    Returns:
        The graph, which prints as its factorization, such as "p(x|z,y) p(y|z) p(z)".
    """
    return Graph(model, bind_arguments(model, data))


@synchronize_methods
class Graph:
    """The sites of a program, with an edge from each site to every site whose density depends on it.

    Args:
        model: A Pyro program.
        arguments: The arguments of `model`.

    Attributes:
        parents: The parents of each factor of the joint density, both in program order. A deterministic
            site is replaced by its own parents.
    """

    def __init__(self, model: Program, arguments: Arguments) -> None:
        self._model, self._arguments = model, arguments
        with use_seed(0), _isolate_param_store():
            self._nodes, self._improper_sites = trace_sites(model, arguments)
        if not self._nodes:
            raise ValueError("The model has no sites. Pass a function that calls pyro.sample.")
        self.parents: Mapping[str, tuple[str, ...]] = MappingProxyType(self._find_random_parents())

    def __repr__(self) -> str:
        return " ".join(map(self._format_term, reversed(list(self.parents))))

    def independent(self, a: Names, b: Names, given: Names = ()) -> bool:
        """Test for d-separation. A factor always couples its parents.

        Args:
            a: A site name, or a collection of names.
            b: A site name, or a collection of names.
            given: The sites to condition on. An observed site is conditioned on only if it is listed.

        Returns:
            Whether the graph implies that `a` and `b` are conditionally independent.
        """
        import networkx

        a, b, given = self._resolve_names(a), self._resolve_names(b), self._resolve_names(given)
        if repeated := a & b | a & given | b & given:
            raise ValueError(f"a, b and given must be disjoint; they share {_quote_names(sorted(repeated))}.")
        dag = networkx.DiGraph({name: site.inputs for name, site in self._nodes.items()}).reverse()
        factors = {name for name, site in self._nodes.items() if site.kind == "factor"}
        return networkx.is_d_separator(dag, a, b, given | factors)

    def plot(self) -> "Figure":
        """Plot the graph in plate notation.

        Returns:
            A Figure in which observed sites are shaded, deterministic sites dashed and factors rectangular.
        """
        from ppgen.dag.plot import plot_graph

        return plot_graph(self._nodes)

    def sample(
        self, n: int, do: Mapping[str, Any] | None = None, seed: int | None = None
    ) -> dict[str, torch.Tensor]:
        """Draw every site by ancestral sampling. Observed sites are sampled too.

        Args:
            n: The number of draws.
            do: Interventions: a fixed value by site name. They affect descendants, not ancestors.
            seed: The random seed. None uses the global generator.

        Returns:
            The draws of each site, of shape (n, *plates, *event).
        """
        check_integer("n", n)
        do = do or {}
        self._check_can_sample(self._resolve_names(do))
        with use_seed(seed), _isolate_param_store():
            return sample_prior(_InterventionMessenger(do)(self._model), self._arguments, int(n))

    def _find_random_parents(self) -> dict[str, tuple[str, ...]]:
        parents: dict[str, tuple[str, ...]] = {}
        random_sources: dict[str, set[str]] = {}
        for name, site in self._nodes.items():
            ancestors = set().union(*(random_sources[other] for other in site.inputs))
            if site.kind == "deterministic":
                random_sources[name] = ancestors
            else:
                random_sources[name] = {name}
                parents[name] = tuple(other for other in parents if other in ancestors)
        return parents

    def _format_term(self, name: str) -> str:
        parents = ",".join(self.parents[name])
        if self._nodes[name].kind == "factor":
            return f"{name}({parents})"
        return f"p({name}|{parents})" if parents else f"p({name})"

    def _resolve_names(self, names: Names) -> set[str]:
        names = [names] if isinstance(names, str) else list(names)
        for name in names:
            if name not in self._nodes:
                raise ValueError(
                    f"The model has no site {name!r}. Its sites are {_quote_names(self._nodes)}."
                )
            if self._nodes[name].kind == "factor":
                raise ValueError(f"'{name}' is a factor, which has no value. Pass its parents instead.")
        return set(names)

    def _check_can_sample(self, intervened: Collection[str]) -> None:
        for name, site in self._nodes.items():
            if name in intervened:
                if site.kind == "deterministic":
                    raise ValueError(f"'{name}' is deterministic. Intervene on its inputs instead.")
            elif site.kind == "factor":
                raise ValueError(
                    f"'{name}' is a factor, which ancestral sampling would ignore. Write it as the "
                    "distribution of a site, or fit the model and draw from the fit."
                )
            elif name in self._improper_sites:
                raise ValueError(
                    f"'{name}' has a flat prior, so it cannot be sampled. Give it a proper prior, or fix "
                    f"its value with do={{'{name}': ...}}."
                )
            elif site.data_inputs:
                parent = site.data_inputs[0]
                raise ValueError(
                    f"'{name}' reads the data observed at '{parent}', so it would ignore new draws of that "
                    f"site. Use the value that pyro.sample('{parent}', ...) returns."
                )


class _InterventionMessenger(Messenger):
    """Fixes the values of sites. Unlike `poutine.do`, it does not sample them, so flat priors work."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__()
        dtype = torch.get_default_dtype()
        self.values = {name: to_tensor(value, name, dtype)[0] for name, value in values.items()}

    def _pyro_sample(self, msg: dict[str, Any]) -> None:
        name, fn = msg["name"], msg["fn"]
        if name not in self.values:
            return
        value = self.values[name]
        if isinstance(categorical := get_innermost_distribution(fn), dist.Categorical):
            if not categorical.support.check(value).all():
                max_index = categorical.param_shape[-1] - 1
                raise ValueError(f"do['{name}'] must be an integer in [0, {max_index}]; got {value}.")
            value = value.long()
        elif not value.is_floating_point():
            value = value.to(torch.get_default_dtype())
        try:
            value = value.expand(fn.shape())
        except RuntimeError:
            shapes = f"shape {tuple(fn.shape())}; got {tuple(value.shape)}"
            raise ValueError(f"do['{name}'] must broadcast to the site's {shapes}.") from None
        msg.update(fn=dist.Delta(value, event_dim=fn.event_dim), value=value, is_observed=False)


@contextmanager
def _isolate_param_store() -> Iterator[None]:
    """Expose the global parameters to the program, and discard those that it creates."""
    store = pyro.get_param_store()
    with store.scope(store.get_state()):
        yield


def _quote_names(names: Iterable[str]) -> str:
    return ", ".join(f"'{name}'" for name in names)
