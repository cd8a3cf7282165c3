"""The base class of the families: data preparation, training and chunked evaluation."""

import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from ppgen import storage
from ppgen.data.streams import Stream, check_unambiguous_list
from ppgen.data.validation import check_argument, check_choice, check_integer, is_integer
from ppgen.families import datasets
from ppgen.families.datasets import ROW_LIMITS, Tensors, compute_batched_mean, select_rows
from ppgen.families.objective import Batches, FamilyObjective
from ppgen.families.serialization import get_stored_config, save_family
from ppgen.locking import synchronize_methods
from ppgen.program.data_buffers import find_data_buffers
from ppgen.program.parameters import Parameters, infer_dtype
from ppgen.program.placement import (
    PLACEMENT,
    Placement,
    get_chunk_factor,
    map_spans,
    release_gpu_memory,
    select_device,
)
from ppgen.program.vectorize import ElementCounter, check_memory_limit
from ppgen.runtime import use_seed, use_tensor_defaults
from ppgen.tables.codec import TableCodec
from ppgen.tables.context import ContextCodec, LabelCodec, align_rows
from ppgen.tables.numeric import NumericCodec
from ppgen.tables.schema import Schema, drop_unused_categories
from ppgen.training.adam import AdamConfig
from ppgen.training.checkpoint_file import read_sections
from ppgen.training.history import History
from ppgen.training.interrupts import protect_results
from ppgen.training.options import Options
from ppgen.training.source import Source
from ppgen.training.train import Validation, train

_CPU = torch.device("cpu")
# About the number of tensor elements that an evaluation computes for one chunk of rows on a CPU.
_CHUNK_ELEMENT_COUNT = 5e6
_FITTED_ATTRIBUTES = (
    "schema",
    "history",
    "codec",
    "context_codec",
    "encoder",
    "decoder",
    "generator",
    "flow",
)


class NotFittedError(AttributeError):
    """An attribute that `fit` creates was read before `fit`."""


@synchronize_methods
class Family(nn.Module):
    """A generative model that infers its shapes from the data that it is fitted on.

    Args:
        **config: The subclass's constructor arguments, which `ppgen.load` passes to it again.
    """

    #: The kind of this class's files and checkpoints. A user's subclass inherits it.
    stored_kind: ClassVar[str]
    _default_lr: ClassVar[float] = 3e-3

    schema: Schema
    codec: TableCodec
    #: The codec of the second argument of `fit`, if there is one.
    context_codec: ContextCodec | LabelCodec | None
    history: History

    def __init__(self, **config: Any) -> None:
        super().__init__()
        self._config, self._placement = config, Placement()
        #: The number of Gaussians in a mixture prior.
        self._component_count = 1
        #: Subsets of the training and validation rows, for `diagnose` and `plot`. They are not saved.
        self._training_rows: Tensors = ()
        self._validation_rows: Tensors = ()
        #: The stored keys of the tensors in the user's modules that hold data. They are not saved either.
        self._data_keys: list[str] = []

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name in _FITTED_ATTRIBUTES:
                raise NotFittedError(f"This {type(self).__name__} is not fitted. Call .fit(data).") from None
            raise

    def __repr__(self) -> str:
        if hasattr(self, "history"):
            self.history.record_placement(self._placement)
        summary = f"{self._format_summary()}\n{self.history}" if hasattr(self, "history") else "not fitted"
        return f"{type(self).__name__}, {summary}"

    @property
    def losses(self) -> Tensor:
        """The training loss per row, of shape (steps,)."""
        return self.history.losses

    @property
    def compiled(self) -> bool:
        """Whether the training step ran compiled."""
        return self.history.compiled

    @property
    def log_prob_kind(self) -> str:
        """What `log_prob` returns: "exact", "lower bound" or "none"."""
        return "none"

    @property
    def measure(self) -> tuple[str, ...]:
        """The base measure of `log_prob` for each cell of a row: "density", "mass" or "binarized"."""
        return ()

    @property
    def takes_context(self) -> bool:
        """Whether `sample` and `log_prob` require a context or a label for each row."""
        return False

    def save(self, path: storage.FilePath) -> None:
        """Write the fitted model, without training rows, for `ppgen.load`. A subclass loads as its base.

        Args:
            path: The file to create or replace.
        """
        save_family(self, path)

    def _format_summary(self) -> str:
        raise NotImplementedError

    def _fit_codecs(self, *data: Any, **codec_options: Any) -> None:
        """Set `codec` and `context_codec` from the data arguments of `fit`."""
        raise NotImplementedError

    def _build_networks(self, sample: Tensors) -> None:
        """Fit the codecs' features to the training rows `sample`, and create the networks."""
        raise NotImplementedError

    def _compute_loss(self, batches: Batches, kl_weight: Tensor | float) -> Tensor:
        """Return the loss per row, given a batch from each source."""
        raise NotImplementedError

    def _compute_validation_loss(self, tensors: Sequence[Tensor], kl_weight: float) -> float:
        return compute_batched_mean(tensors, lambda *batch: self._compute_loss({"rows": batch}, kl_weight))

    def _encode_data(self, x: Any, context: Any = None) -> Tensors:
        rows = self.codec.encode(x)
        return rows, *self._encode_context(self._align_context(context, x), len(rows))

    def _align_context(self, context: Any, x: Any) -> Any:
        is_one_row = isinstance(self.context_codec, ContextCodec) and self.context_codec.is_named_row(context)
        return context if is_one_row else align_rows(context, x)

    def _encode_context(self, context: Any, row_count: int) -> Tensors:
        return (self.context_codec.encode_rows(context, row_count),) if self.context_codec else ()

    def _split_indices(self, tensors: Tensors, validation_count: int) -> tuple[Tensor, Tensor]:
        """Return the indices of the training rows and of the validation rows."""
        order = torch.randperm(len(tensors[0]))
        return order[validation_count:], order[:validation_count]

    def _make_sources(self, source: Source) -> dict[str, Source]:
        """Partition the training rows. Each step takes a batch from each part."""
        return {"rows": source}

    def _apply_defaults(self, options: Options, row_count: int) -> Options:
        lr = options.lr or (None if options.optimizer else self._default_lr)
        return replace(options, lr=lr, batch_size=options.batch_size or min(256, max(32, row_count // 8)))

    def _get_adam_config(self, parameter: Tensor, options: Options, epoch_steps: float) -> AdamConfig | None:
        return None

    def _get_identity(self) -> dict[str, Any]:
        """Return the values that a checkpoint must match, by stored name."""
        return {"family": (self.stored_kind, repr(get_stored_config(self)))}

    @release_gpu_memory()
    def _fit(
        self, data: Sequence[Any], validation: Any, arguments: Mapping[str, Any], **codec_options: Any
    ) -> Self:
        """Fit on `data`. An exception, or Ctrl-C before the first step, restores the previous fit."""
        options = Options(**arguments).with_shared_seed()
        # Fitting rebinds attributes, also in the dicts of submodules and buffers, and trains on copies.
        state = {key: value.copy() if isinstance(value, dict) else value for key, value in vars(self).items()}
        with protect_results():
            try:
                self._resumes_format_1 = read_sections(options.checkpoint)[1]
                with use_seed(options.seed), use_tensor_defaults(infer_dtype(self._config), _CPU):
                    sources, validation_rows = self._prepare_fit(data, validation, codec_options)
                with use_seed(None if options.seed is None else options.seed + 1):
                    self._train_networks(sources, validation_rows, options)
                if not len(self.losses):
                    raise KeyboardInterrupt
            except BaseException:
                self.__dict__ = state
                raise
        return self

    def _prepare_fit(
        self, data: Sequence[Any], validation: Any, codec_options: Mapping[str, Any]
    ) -> tuple[dict[str, Source], Tensors]:
        """Create the codecs and the networks. Return the training sources and the validation rows."""

        def encode_batch(batch: Any) -> Tensors:
            return self._encode_data(*datasets.unpack_batch(batch, len(data)))

        def read_batches(stream: Stream) -> Iterator[list[Tensor]]:
            for batch in map(encode_batch, stream.iterate_batches()):  # the sample has the widest dtypes
                yield [part.to(sampled.dtype) for part, sampled in zip(batch, tensors, strict=True)]

        check_unambiguous_list(data[0])
        if stream := datasets.open_stream(data[0], len(data)):
            if any(argument is not None for argument in data[1:]):
                raise TypeError("With data in batches, put the labels or context in each batch: (x, y).")
            data = stream.sample
        data = [data[0], *(align_rows(argument, data[0]) for argument in data[1:])]
        is_streamed = stream is not None and not stream.fits_in_memory
        if not is_streamed and not self._resumes_format_1:  # a stream may use them outside its sample
            data = [drop_unused_categories(argument) for argument in data]
        self._fit_codecs(*data, **codec_options)
        self.schema = self.codec.schema
        tensors = tuple(tensor.cpu() for tensor in self._encode_data(*data))
        self._tensor_specs = [(tuple(tensor.shape[1:]), tensor.dtype) for tensor in tensors]
        validation_count = datasets.count_validation_rows(len(tensors[0]), validation, is_streamed)
        indices, validation_indices = self._split_indices(tensors, validation_count)
        sample = select_rows(tensors, indices[: ROW_LIMITS.max_statistics_rows])
        # A NumericCodec standardizes x in float64, whatever the dtype of the networks.
        is_double = any(map(datasets.requires_float64, sample[isinstance(self.codec, NumericCodec) :]))
        dtype = infer_dtype(self._config, default=torch.float64 if is_double else None)
        with use_tensor_defaults(dtype, _CPU):
            self._build_networks(sample)
        if validation is None or isinstance(validation, numbers.Real | str):
            validation_rows = select_rows(tensors, validation_indices) if validation_count else ()
        else:
            validation_stream = datasets.open_stream(validation, len(data), max_bytes=math.inf)
            validation_rows = encode_batch(validation_stream.sample if validation_stream else validation)
        self._training_rows = select_rows(tensors, *datasets.sample_diagnostic_rows((indices,)))
        self._validation_rows = datasets.sample_diagnostic_rows(validation_rows)
        source = Source(row_count=len(indices), tensors=tensors, indices=indices)
        if stream and is_streamed:
            source = Source.from_reader(partial(read_batches, stream), tensors)
        return self._make_sources(source), validation_rows

    def _train_networks(self, sources: dict[str, Source], validation_rows: Tensors, options: Options) -> None:
        options = self._apply_defaults(options, sum(source.row_count for source in sources.values()))
        batch_size = math.ceil((options.batch_size or 1) / len(sources))
        sources = {name: replace(s, batch_size=min(batch_size, s.row_count)) for name, s in sources.items()}
        steps_per_epoch = max(source.row_count / source.batch_size for source in sources.values())
        parameters = Parameters(self._dtype, _CPU)
        parameters.unconstrained.update(storage.to_stored_keys(self, self.cpu().named_parameters()))
        parameters.copy_module_tensors(self)
        with parameters.activate_eval():
            with ElementCounter() as counter:
                self._compute_loss({name: source.read_first_batch() for name, source in sources.items()}, 1.0)
            networks: dict[Tensor, AdamConfig | None] = {
                p: self._get_adam_config(p, options, steps_per_epoch) for p in self.parameters()
            }
        # Checkpoints of every format fingerprint a stream's indices as this tensor.
        empty = torch.empty(0, dtype=infer_dtype(self._config))
        data = [t for s in sources.values() for t in (*s.tensors, empty if s.indices is None else s.indices)]
        row_tensors = [tensor for source in sources.values() for tensor in (*source.tensors, *source.sample)]
        owners = parameters.get_owners()
        parameters.mark_data(find_data_buffers(owners, row_tensors, {len(t) for t in row_tensors}))
        validation = Validation(
            validation_rows,
            lambda rows, weight: self._compute_validation_loss(rows, 1.0 if weight is None else weight),
        )
        self._placement = Placement(options.device)
        self.train()
        try:
            self.history = train(
                FamilyObjective(self._compute_loss, parameters, sources, [self], data),
                sources,
                validation if validation_rows else None,
                options,
                placement=self._placement,
                element_count=counter.element_count,
                steps_per_epoch=steps_per_epoch,
                networks=networks,
                identity=self._get_identity(),
            )
        finally:
            self.eval()
        with parameters.activate():
            state = storage.to_stored_keys(self, self.state_dict(keep_vars=True).items())
            self._data_keys = [key for key, tensor in state.items() if parameters.redact_data(tensor).is_meta]
        self._allows_compile = options.compile is not False
        self.to(select_device(options.device, False, torch.get_default_device()))

    @contextmanager
    def _enter_evaluation(self, seed: int | None) -> Iterator[None]:
        """Run the Pyro programs without gradients, in a private parameter store."""
        with use_seed(seed), Parameters(self._dtype, self._device).activate(), torch.no_grad():
            yield

    def _get_diagnostic_rows(self, x: Any, context: Any = None) -> Tensors:
        """Encode `x`, or if it is None return retained rows: validation rows if there are enough."""
        if x is not None:
            return self._encode_data(x, context)
        if context is not None:
            raise TypeError("The labels or context describe the rows x. Pass x too, or omit them.")
        if not self._training_rows:
            raise TypeError(f"A loaded {type(self).__name__} holds no data. Pass some rows as x.")
        has_enough = self._validation_rows and len(self._validation_rows[0]) >= ROW_LIMITS.min_diagnostic_rows
        return self._validation_rows if has_enough else self._training_rows

    def _map_chunks(self, function: Callable[..., Any], tensors: Sequence[Tensor], size: int) -> list[Tensor]:
        """Apply `function` to `size` rows at a time, or more on a GPU; gather its outputs on the CPU."""
        row_count, outputs = len(tensors[0]), list[Tensor]()

        def map_span(span: slice) -> Sequence[Tensor]:
            parts = function(*(tensor[span].to(self._device) for tensor in tensors))
            return parts if isinstance(parts, tuple) else [parts]

        is_large = row_count / size * _CHUNK_ELEMENT_COUNT >= PLACEMENT.min_evaluation_element_count
        stays_on_cpu = self._device == _CPU and not is_large  # skips the overhead for a call on a few rows
        with nullcontext() if stays_on_cpu else self._use_device(is_large, lambda _: map_span(slice(1))):
            for span, parts in map_spans(map_span, row_count, size * get_chunk_factor(self._device)):
                outputs = outputs or [t.new_empty(row_count, *t.shape[1:], device="cpu") for t in parts]
                for output, part in zip(outputs, parts, strict=True):
                    output[span] = part
        return outputs

    @contextmanager
    def _use_device(self, is_large: bool, dry_run: Callable[[torch.device], object]) -> Iterator[None]:
        """Evaluate on the networks' device, or with "auto" and a large job, on GPU copies of the networks."""
        parameters, placement = Parameters(self._dtype, self._device), self._placement
        if placement.requested == "auto" and placement.choose_device(is_large, self._device) != self._device:
            parameters.copy_module_tensors(self)
        else:
            placement = Placement(self._device)
        with parameters.activate(), placement.use_device(parameters, is_large, dry_run):
            yield

    def _check_sample_size(self, count: int) -> None:
        check_integer("n", count)
        check_memory_limit(count * self.schema.size * 8, f"{count:,} samples", "Draw them in parts.")

    @property
    def _reference_tensor(self) -> Tensor:
        """A tensor with the networks' dtype and device."""
        return next(self.parameters(), torch.empty(0))

    @property
    def _dtype(self) -> torch.dtype:
        return self._reference_tensor.dtype

    @property
    def _device(self) -> torch.device:
        return self._reference_tensor.device


def check_networks(network: str, **networks: Any) -> None:
    """Validate a family's network arguments.

    Args:
        network: "dense" or "conv".
        **networks: By argument name: the widths of hidden layers, a module, or None.
    """
    check_choice("network", network, ("dense", "conv"))
    hidden = networks.get("hidden")
    is_used = any(value is None for name, value in networks.items() if name != "hidden")
    check_argument("hidden", hidden, hidden is None or is_used, "omitted if both networks are specified")
    for name, value in networks.items():
        is_widths = isinstance(value, Sequence) and all(map(is_integer, value))
        is_valid = value is None or is_widths or isinstance(value, nn.Module)
        check_argument(name, value, is_valid, "a sequence of positive widths, such as (64, 64)")
