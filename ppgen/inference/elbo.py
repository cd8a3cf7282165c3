"""One of Pyro's ELBOs as a training objective."""

import copy
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from pyro import poutine
from pyro.infer import (
    ELBO,
    JitTrace_ELBO,
    JitTraceEnum_ELBO,
    JitTraceGraph_ELBO,
    JitTraceMeanField_ELBO,
    Trace_ELBO,
    Trace_MMD,
    TraceEnum_ELBO,
    TraceTailAdaptive_ELBO,
    TraceTMC_ELBO,
)
from pyro.poutine.messenger import Messenger
from torch import Tensor

from ppgen.data.arguments import Arguments, Program
from ppgen.inference.pair import ModelGuidePair
from ppgen.program.bound_model import apply_handler
from ppgen.program.checks import InvalidInputError, check_observations, find_non_finite_site
from ppgen.program.fingerprint import Fingerprint
from ppgen.program.plates import PlateIndicesMessenger
from ppgen.program.sites import Site, get_plate_dims, get_sites, is_enumerated, is_latent, is_sample_statement
from ppgen.runtime import disable_validation, use_seed
from ppgen.training.feeds import KL_WEIGHT
from ppgen.training.source import Source

#: The name under which a step is fed the row indices of its batch.
ROWS = "rows"
# Pyro permutes a whole plate to subsample it. Above this size that dominates the step, so indices are fed.
_MAX_PERMUTED_PLATE_SIZE = 4096
_JIT_ELBOS = JitTrace_ELBO, JitTraceEnum_ELBO, JitTraceGraph_ELBO, JitTraceMeanField_ELBO


def _select_elbo(loss: Any, pair: ModelGuidePair, notes: list[str]) -> ELBO:
    """Copy the user's ELBO, and change its class where it would give a wrong result."""
    loss = Trace_ELBO() if loss is None else loss() if isinstance(loss, type) else loss
    if not isinstance(loss, ELBO):
        raise TypeError(f"loss must be a Pyro ELBO, such as Trace_ELBO(num_particles=8); got {loss!r}.")
    if isinstance(loss, TraceTailAdaptive_ELBO):
        raise TypeError("loss=TraceTailAdaptive_ELBO computes no loss value. Use RenyiELBO or Trace_ELBO.")
    elbo, bound_model = copy.copy(loss), pair.bound_model
    if isinstance(elbo, _JIT_ELBOS):
        if type(elbo) not in _JIT_ELBOS:
            raise TypeError(
                f"loss={type(elbo).__name__} derives from a Jit ELBO, whose trace would freeze the batch and "
                "the KL weight. Derive it from the ELBO without Jit: ppgen compiles the step itself."
            )
        elbo.__class__ = type(elbo).__base__
        notes.append(f"used {type(elbo).__name__} for {type(loss).__name__}: ppgen compiles the step itself")
    enumerated = [name for name in bound_model.enumerated if name not in pair.trace]
    for name in enumerated:
        if bound_model.trace.nodes[name]["infer"]["enumerate"] == "sequential":
            raise InvalidInputError(
                f"Pyro does not support enumerate='sequential' in a model. Mark '{name}' as 'parallel'."
            )
    enumerated += get_sites(pair.trace, is_enumerated)
    if enumerated and not isinstance(elbo, TraceEnum_ELBO | TraceTMC_ELBO):
        if type(elbo) is not Trace_ELBO:
            raise InvalidInputError(
                f"Site '{enumerated[0]}' is marked for enumeration, which {type(elbo).__name__} does not "
                "support. Use TraceEnum_ELBO, or omit loss=."
            )
        elbo.__class__ = TraceEnum_ELBO
        notes.append(f"used TraceEnum_ELBO, to sum out {', '.join(map(repr, enumerated))}")
    if elbo.max_plate_nesting == math.inf and (elbo.vectorize_particles or enumerated):
        sites = [*get_sites(bound_model.trace).values(), *get_sites(pair.trace).values()]
        plate_depth = max((-dim for site in sites for dim in get_plate_dims(site).values()), default=0)
        elbo.max_plate_nesting = plate_depth + (elbo.vectorize_particles and elbo.num_particles > 1)
    return elbo


class _ScaleLatentsMessenger(Messenger):
    def __init__(self, weight: Tensor | float, summed_out: Collection[str]) -> None:
        super().__init__()
        self.weight, self.summed_out = weight, summed_out

    def _pyro_sample(self, message: Site) -> None:
        # A site that the guide lacks is part of a marginal likelihood, not of a KL term.
        if is_sample_statement(message) and is_latent(message) and message["name"] not in self.summed_out:
            message["scale"] = message["scale"] * self.weight


def _is_observation(message: Site) -> bool:
    return message["type"] == "sample" and message["is_observed"]


class ElboObjective:
    """The negative ELBO of a model and a guide, as `train` requires it.

    Args:
        pair: The model and the guide.
        loss: The `loss=` option.
        batch_size: The number of rows per step, or None for all.

    Attributes:
        sources: The row count and batch size of each index that a step is fed.
        notes: The changes to the user's request, for the history.
    """

    def __init__(self, pair: ModelGuidePair, loss: Any, batch_size: int | None) -> None:
        bound_model, rows = pair.bound_model, pair.bound_model.rows
        self.pair, self.parameters, self.notes = pair, bound_model.parameters, list[str]()
        self.elbo = _select_elbo(loss, pair, self.notes)
        self._summed_out = [name for name in bound_model.enumerated if name not in pair.trace]
        self._has_mixture_prior = False
        batch_sizes = {**bound_model.plates.subsample_sizes, **pair.plates.subsample_sizes}
        sizes = {**bound_model.plates.sizes, **pair.plates.sizes}
        self.sources: dict[str, Source] = {}
        self.steps_per_epoch = max((sizes[name] / size for name, size in batch_sizes.items()), default=1)
        if (
            rows
            and batch_size
            and (rows.total_row_count or batch_size < rows.row_count or rows.name in batch_sizes)
        ):
            batch_sizes.pop(rows.name, None)
            row_count = rows.total_row_count or rows.row_count
            self.sources[ROWS] = Source(row_count=row_count, batch_size=min(batch_size, row_count))
            self.steps_per_epoch = row_count / self.sources[ROWS].batch_size
        self._fed_plates = [name for name in batch_sizes if sizes[name] > _MAX_PERMUTED_PLATE_SIZE]
        for name in self._fed_plates:
            self.sources[f"plate {name}"] = Source(row_count=sizes[name], batch_size=batch_sizes[name])

    @property
    def programs(self) -> Sequence[object]:
        """Roots from which all the Python state that `backward` uses is reachable."""
        bound_model = self.pair.bound_model
        return bound_model.original, self.pair.original, self.elbo, bound_model.arguments.values

    @property
    def data(self) -> Sequence[Tensor]:
        """The tensors by which a checkpoint identifies the data."""
        return list(self.pair.bound_model.arguments.tensors.values())

    @property
    def check_feed(self) -> dict[str, Tensor]:
        """The feed of the rows on which validation checks run."""
        check_indices = self.pair.bound_model.check_indices
        return {} if check_indices is None else {ROWS: check_indices}

    def to(self, device: torch.device, sources: Mapping[str, Source]) -> Self:
        """Move the objective's data.

        Args:
            device: The destination.
            sources: The sources by name, already placed. They provide the per-row arguments.

        Returns:
            A copy with its other arguments on `device`.
        """
        bound_model, moved = self.pair.bound_model, copy.copy(self)
        if bound_model.rows and ROWS in sources:
            row_tensors = dict(
                zip(sorted(bound_model.rows.argument_names), sources[ROWS].tensors, strict=True)
            )
            bound_model = replace(bound_model, arguments=bound_model.arguments.map(row_tensors.get))
        moved.pair = replace(self.pair, bound_model=bound_model.to(device))
        return moved

    def backward(self, feed: Mapping[str, Tensor]) -> Tensor | float:
        """Compute the loss, and accumulate its gradients on the parameters.

        Args:
            feed: This step's indices, under the names of `sources`, and its KL weight. Each is optional.

        Returns:
            The scalar loss.
        """
        bound_model, row_indices = self.pair.bound_model, feed.get(ROWS)
        with torch.enable_grad(), self._use_plate_indices(feed), bound_model.use_batch(row_indices) as batch:
            weight = feed.get(KL_WEIGHT)
            programs = self._apply_kl_weight(bound_model.model, weight)
            loss = batch.call(partial(self.elbo.loss_and_grads, *programs))
            if weight is not None and self._has_mixture_prior:
                kl = self._estimate_kl(self.elbo.differentiable_loss, bound_model.model, batch)
                correction = (weight - 1) * kl
                correction.backward()
                loss = loss + correction.detach()
            return loss

    def evaluate(self, model: Program, arguments: Arguments, kl_weight: float | None) -> float:
        """Estimate -E_q[log p(x | z)] + kl_weight * KL(q(z) || p(z)), without gradients.

        Args:
            model: The model, under any further handlers.
            arguments: The data.
            kl_weight: The weight, or None for 1.

        Returns:
            The loss.
        """
        loss = float(arguments.call(partial(self.elbo.loss, *self._apply_kl_weight(model, kl_weight))))
        if kl_weight is not None and self._has_mixture_prior:
            loss += (kl_weight - 1) * self._estimate_kl(self.elbo.loss, model, arguments)
        return loss

    def prepare_kl_weight(self) -> None:
        """Find how to weight the KL term, and raise an `InvalidInputError` if the loss has none."""
        bound_model, latents = self.pair.bound_model, get_sites(self.pair.trace, is_latent)
        if not latents or isinstance(self.elbo, Trace_MMD):
            cause = "Trace_MMD replaces it" if latents else "the guide samples no latent"
            raise InvalidInputError(f"kl_weight= requires a KL term, but {cause}. Omit kl_weight=.")
        if self._summed_out:
            depth = self.elbo.max_plate_nesting
            model = poutine.enum(poutine.replay(bound_model.model, self.pair.trace), -1 - depth)
            with self.parameters.activate_eval(), bound_model.use_batch(bound_model.check_indices) as batch:
                sites = get_sites(batch.call(poutine.trace(model).get_trace), lambda s: s["name"] in latents)
            self._has_mixture_prior = any(len(site["fn"].batch_shape) > depth for site in sites.values())

    def compute_fingerprints(self) -> dict[str, Fingerprint]:
        """Evaluate the model and the guide on one batch, as a checkpoint has a checksum of the data.

        Returns:
            The fingerprint of each program.
        """
        return self.pair.compute_fingerprints(max_batches=1)

    def dry_run(self) -> None:
        """Run `backward` on the first batch."""
        self.backward({ROWS: torch.arange(self.sources[ROWS].batch_size)} if ROWS in self.sources else {})

    def explain(self, feed: Mapping[str, Tensor]) -> str:
        """Find why the loss is not finite.

        Args:
            feed: The feed of the failed step.

        Returns:
            The cause, which names the site where possible.

        Raises:
            InvalidInputError: If an observation is invalid.
        """
        row_indices = feed.get(ROWS)
        with use_seed(0), torch.enable_grad(), self._use_plate_indices(feed), disable_validation():
            for _ in range(10):  # the failure may occur on only some draws
                try:
                    model_trace, guide_trace = self.pair.sample_traces(row_indices)
                    check_observations(model_trace, row_indices)
                    if cause := find_non_finite_site(guide_trace, model_trace):
                        return cause
                except torch.linalg.LinAlgError as error:
                    return str(error).partition("\n")[0]
        return "the loss or its gradient is not finite"

    def _apply_kl_weight(self, model: Program, weight: Tensor | float | None) -> list[Program]:
        """Scale the latent sites of both programs, unless a sum, which has one scale, holds the prior."""
        programs = [model, self.pair.guide]
        if weight is None or self._has_mixture_prior:
            return programs
        return [apply_handler(_ScaleLatentsMessenger(weight, self._summed_out), p) for p in programs]

    def _estimate_kl(self, compute_loss: Program, model: Program, arguments: Arguments) -> Any:
        """KL(q(z) || sum_c p(z | c) p(c)) is the negative ELBO of the model without its observations."""
        prior = poutine.block(model, hide_fn=_is_observation)
        return arguments.call(partial(compute_loss, prior, self.pair.guide))

    def _use_plate_indices(self, feed: Mapping[str, Tensor]) -> PlateIndicesMessenger:
        names = [name for name in self._fed_plates if f"plate {name}" in feed]
        return PlateIndicesMessenger({name: feed[f"plate {name}"] for name in names})
