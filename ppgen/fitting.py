"""`ppgen.fit`: from a program and its data to a fitted posterior."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, get_args

import torch

from ppgen.data.arguments import Program
from ppgen.data.streams import Stream
from ppgen.data.validation import check_choice, check_integer
from ppgen.engine.policy import CompileMode
from ppgen.inference.automatic import selection
from ppgen.inference.automatic.flow import add_flow_layers, fit_flow
from ppgen.inference.automatic.format_1 import recompute_gaussian
from ppgen.inference.automatic.gaussian import fit_gaussian
from ppgen.inference.automatic.guide import GUIDE_KINDS
from ppgen.inference.binding import BindingConfig, bind_data
from ppgen.inference.elbo_training import build_objective, train_guide
from ppgen.inference.mcmc.stage import find_hmc_obstacle, fit_hmc
from ppgen.inference.registration import check_model_registration
from ppgen.inference.stage import StageResult, move_guide, use_stage_device
from ppgen.locking import synchronized
from ppgen.program.bound_model import BoundModel
from ppgen.program.dtypes import resolve_dtypes
from ppgen.program.layout import LatentLayout
from ppgen.program.parameters import find_modules
from ppgen.program.placement import Placement, move_tensors, release_gpu_memory
from ppgen.program.streaming import is_stream_for, open_data
from ppgen.program.trials import check_observed_columns
from ppgen.results.fit import Fit
from ppgen.runtime import use_seed
from ppgen.storage import BadFile, FilePath
from ppgen.training.annealing import KLWeightSpec
from ppgen.training.checkpoint_file import read_sections
from ppgen.training.history import Outcome
from ppgen.training.interrupts import protect_results
from ppgen.training.options import Options, Precision
from ppgen.training.precision import find_autocast_layers

Method = Literal["auto", "svi", "hmc"]


@synchronized
@release_gpu_memory()
def fit(
    model: Program,
    guide: Any = None,
    *,
    data: Any = None,
    method: Method = "auto",
    chains: int | None = None,
    steps: int | None = None,
    epochs: float | None = None,
    batch_size: int | None = None,
    rows: str | Sequence[str] = (),
    lr: float | None = None,
    optimizer: Any = None,
    loss: Any = None,
    kl_weight: KLWeightSpec | None = None,
    validation: Any = None,
    device: str | torch.device = "auto",
    compile: CompileMode = "auto",
    seed: int | None = None,
    progress: bool = True,
    checkpoint: FilePath | None = None,
    precision: Precision = "full",
) -> Fit:
    """Fit a Pyro model by maximizing the ELBO, E_q[log p(x, z) - log q(z)], and then by HMC if needed.

    Args:
        model: Any Pyro program.
        guide: Your guide, or a Pyro autoguide or its class. If omitted, ppgen builds one; select its kind
            with "full_rank", "low_rank", "diagonal" or "flow".
        data: The model's arguments: a mapping (keywords), a tuple (positions), one array, or a
            DataFrame (the columns that the signature names); or batches of those, as from a DataLoader.
        method: "auto" keeps the variational fit if it is shown to be right, and otherwise continues with
            Hamiltonian Monte Carlo. "svi" never runs HMC, and "hmc" always does. A guide, `steps`, `epochs`,
            `batch_size`, `optimizer`, `loss`, `kl_weight` and `validation` each select "svi".
        chains: The number of HMC chains. By default 16 to 64 on a CPU, and up to 512 on a GPU.
        steps: Run exactly this many steps. By default, training stops when the loss stops improving.
        epochs: Run this many passes over the rows instead.
        batch_size: Rows per step. The model needs no change: ppgen slices the data and scales the terms.
        rows: The plate that holds the rows, or the per-row arguments, where that is ambiguous.
        lr: The peak learning rate. By default it depends on each parameter's shape.
        optimizer: A Pyro optimizer or a class from `torch.optim`, used with no schedule.
        loss: One of Pyro's ELBOs. `Trace_ELBO` by default, or `TraceEnum_ELBO` if a site is marked for it.
        kl_weight: Scales the latent sites' terms: a constant beta, `ppgen.anneal(steps)`, or any function
            of the step that is eventually constant.
        validation: Validation data, or the fraction of the rows to hold out. The parameters with the
            lowest validation loss are kept.
        device: Where the fit and all its methods compute. "auto" uses a CUDA GPU for each call that is large
            enough to benefit. Results are on the device of `data`.
        compile: "auto" compiles if the run amortizes it, True compiles immediately, "replay" runs the
            captured graph without compiling it, and False runs eagerly.
        seed: Makes the fit and its draws reproducible, and leaves the global generators unchanged.
        progress: Whether to show a progress bar.
        checkpoint: A file to which the run is saved periodically, and from which the same call resumes.
        precision: "mixed" runs linear and convolutional layers in bfloat16.

    Returns:
        The fit. After Ctrl-C it holds the parameters so far, and `finished` is False.
    """
    options = Options(
        steps=steps,
        epochs=epochs,
        batch_size=batch_size,
        lr=lr,
        optimizer=optimizer,
        kl_weight=kl_weight,
        device=device,
        compile=compile,
        seed=seed,
        progress=progress,
        checkpoint=checkpoint,
        precision=precision,
    ).with_shared_seed()
    row_names = (rows,) if isinstance(rows, str) else tuple(rows)
    kind, guide = (guide or "auto", None) if guide is None or isinstance(guide, str) else ("auto", guide)
    check_choice("guide", kind, GUIDE_KINDS)
    check_choice("method", method, get_args(Method))
    if chains is not None:
        check_integer("chains", chains, minimum=2)

    with use_seed(options.seed), protect_results():
        read_state = torch.get_rng_state() if is_stream_for(model, data) else None
        data, batch_size = open_data(model, data, options.batch_size)
        if row_names and batch_size is None and validation is None:
            raise ValueError(
                f"rows={rows!r} applies only with batch_size=, validation= or data in batches. Pass one of "
                "those, or omit rows=."
            )
        stream, sample = (data, data.sample) if isinstance(data, Stream) else (None, data)
        preferred = torch.float64 if guide is None else None
        dtype, arguments = resolve_dtypes(
            model, sample, guide, preferred=preferred, is_batched=bool(batch_size)
        )
        check_observed_columns(model, arguments, dtype)
        is_format_1 = read_sections(checkpoint)[1]
        if is_format_1 and isinstance(sample, Mapping) and not arguments.positional_count:
            # Its checksum of the data follows the order of the keys, not that of the signature.
            arguments = replace(arguments, values={name: arguments.values[name] for name in sample})
        config = BindingConfig(dtype, batch_size, row_names, read_state=read_state)
        binding = bind_data(model, arguments, config, stream, validation)
        # Only ELBO training supports these options; the stages then provide its initial values.
        training_options = {"batch_size": batch_size, "epochs": epochs, "optimizer": optimizer, "loss": loss}
        training_options |= {"kl_weight": kl_weight, "validation": validation}
        is_warm_start = any(option is not None for option in training_options.values())
        method = _select_method(
            method, chains, {"guide": guide if kind == "auto" else kind, "steps": steps, **training_options}
        )
        bound_model = replace(binding.bound_model, placement=Placement(options.device))
        result, notes = None, list[str]()

        if guide is None:
            layout = selection.infer_layout(bound_model)
            guide, notes = selection.select_fallback_guide(bound_model, layout)
            if guide is not None and method == "hmc":
                cause = notes[0] if notes else "has no continuous latent"
                raise ValueError(
                    f'method="hmc" requires the automatic guide; this fit {cause}. Omit method=.'
                )
        if guide is None:
            check_model_registration(bound_model)
            bound_model = selection.disable_latent_subsampling(bound_model, layout)
        if guide is None and is_format_1 and method != "hmc" and chains is None:
            result, method = _resume_format_1(bound_model, layout, kind, options, is_warm_start), "svi"
            guide = result.guide
        elif guide is None:
            has_layers = is_warm_start and find_autocast_layers(find_modules(model))
            if options.precision == "mixed" and not has_layers:
                notes.append('precision="mixed" had no effect: the automatic guide uses full precision')
                options = replace(options, precision="full")
            with use_stage_device(bound_model) as stage_device:
                result = fit_gaussian(
                    bound_model, None, options, layout=layout, kind=kind, is_warm_start=is_warm_start
                )
                if method != "svi" and (obstacle := find_hmc_obstacle(bound_model, result)):
                    if method == "hmc":
                        raise ValueError(f'method="hmc" cannot sample this model: {obstacle}. Omit method=.')
                    method, notes = "svi", [*notes, f"HMC is unavailable, because {obstacle}"]
                gaussian_history = result.history
                if method == "svi":
                    result = _refine_guide(bound_model, result, kind, options, is_warm_start)
            if lr is not None and not is_warm_start and result.history is gaussian_history:
                notes.append(f"lr={lr} had no effect: no stage of this fit has a learning rate")
            result.history.record_placement(bound_model.placement, stage_device)
            guide = move_guide(result.guide, bound_model.parameters.device)

        objective = build_objective(bound_model, guide, loss, batch_size)
        is_trained = result is not None and not (is_warm_start and result.history.finished)
        history = result.history if result and is_trained else train_guide(objective, binding, options)
        history.notes[:0] = notes
        make_fit = partial(
            Fit,
            objective.pair,
            binding.config,
            is_seeded=seed is not None,
            modes=result.modes if result and not is_format_1 else None,
        )
        variational = make_fit(history)
        if result is None or method == "svi" or not history.finished:
            return variational
        try:
            if method == "auto" and result.is_nearly_gaussian and variational._is_verified_by_weights():
                return variational
        except KeyboardInterrupt:
            return make_fit(replace(history, outcome=Outcome.INTERRUPTED))
        with use_stage_device(bound_model, result):
            result = fit_hmc(bound_model, result, options, chain_count=chains)
        return make_fit(result.history, chains=move_tensors(result.chains, bound_model.parameters.device))


def _select_method(method: Method, chains: int | None, svi_options: Mapping[str, Any]) -> Method:
    """Return "svi" if any of `svi_options` is set. Raise a `ValueError` if that contradicts the arguments."""
    name = next((name for name, value in svi_options.items() if value is not None), None)
    if name and method == "hmc":
        raise ValueError(f'method="hmc" takes no {name}, which applies to method="svi". Omit one of the two.')
    if chains is not None and (name or method == "svi"):
        cause = name or 'method="svi"'
        raise ValueError(
            f"chains={chains} applies to HMC, which a fit with {cause} never runs. Omit one of the two."
        )
    return "svi" if name else method


def _refine_guide(
    bound_model: BoundModel, result: StageResult, kind: str, options: Options, is_warm_start: bool
) -> StageResult:
    """Add a flow to the Gaussian if it is requested or the ESS is low, and run the remaining steps."""
    if kind == "flow" or (kind == "auto" and result.has_low_ess):
        result = add_flow_layers(bound_model, result)
    return result if is_warm_start else fit_flow(bound_model, result, options)


def _resume_format_1(
    bound_model: BoundModel, layout: LatentLayout, kind: str, options: Options, is_warm_start: bool
) -> StageResult:
    """Run the stages of the version that wrote the checkpoint, which had no HMC and no search for modes."""
    result = recompute_gaussian(bound_model, options, layout=layout, kind=kind, is_warm_start=is_warm_start)
    result = _refine_guide(bound_model, result, kind, options, is_warm_start)
    if not is_warm_start and not options.stages:
        raise BadFile(
            f"The checkpoint '{options.checkpoint}' is from another run: it holds gradient steps, and this "
            "run has none. Repeat the call that wrote it, pass another checkpoint=, or delete the file."
        )
    result.history.record_placement(bound_model.placement, bound_model.parameters.device)
    return result
