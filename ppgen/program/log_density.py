"""A model's log joint density in unconstrained coordinates, with its enumerated sites summed out."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ppgen import compat
from ppgen.engine.kernel import Kernel, compile_kernel
from ppgen.program.bound_model import BoundModel
from ppgen.program.enumeration import compute_log_terms, get_enumeration_depth, trace_enumerated
from ppgen.program.layout import FlattenMessenger, LatentLayout, UnflattenMessenger
from ppgen.program.vectorize import Tensors, VectorizedFunction
from ppgen.runtime import disable_validation


@dataclass(frozen=True)
class _KernelConfig:
    """When `value_and_grad` is replayed as a graph, which removes the overhead of Python and of vmap."""

    #: Recording costs about as much as this many eager calls of one shape.
    min_call_count: int = 12
    #: In a larger evaluation the overhead is negligible, and a recording would hold every intermediate.
    max_element_count: int = 2_000_000


_KERNEL_CONFIG = _KernelConfig()


class LogDensity:
    """log p(x, T(u)) + log |det T'(u)|, where T maps a position u to the latents.

    Call it with the model's parameters active.

    Args:
        model: The model and its data.
        layout: The layout of a position.
        row_indices: A fixed batch of rows, scaled to the full data; None for all rows.
        allows_kernel: Whether repeated calls may leave eager mode.

    Attributes:
        dim: The length of a position.
        programs: Roots from which all the Python state that the density uses is reachable.
    """

    def __init__(
        self,
        model: BoundModel,
        layout: LatentLayout,
        row_indices: Tensor | None = None,
        allows_kernel: bool = True,
    ) -> None:
        self.model, self.layout, self.row_indices = model, layout, row_indices
        self.dim, self.programs = layout.size, [model.original]
        self.enumeration_depth = get_enumeration_depth(model.trace)
        self.vectorized = VectorizedFunction(self._compute_log_prob, self.programs)
        # A kernel would treat the model's own parameters as constants.
        self._allows_kernel = allows_kernel and not model.parameters.unconstrained
        self._kernels: dict[int, Kernel] = {}
        self._call_counts = Counter[int]()

    def with_layout(self, layout: LatentLayout) -> "LogDensity":
        """Change the coordinates of the density.

        Args:
            layout: Another parameterization of the same latent sites.

        Returns:
            The density of the same model and rows in the coordinates of `layout`.
        """
        return LogDensity(self.model, layout, self.row_indices, self._allows_kernel)

    def trace(self, position: Tensor) -> tuple[poutine.Trace, UnflattenMessenger]:
        """Run the model at one position.

        Args:
            position: Shape (dim,).

        Returns:
            The trace, and the handler that holds each latent's log-Jacobian.
        """
        unflatten = UnflattenMessenger(self.layout, position)
        with disable_validation(), self.model.use_batch(self.row_indices) as arguments:
            return trace_enumerated(self.model.model, arguments, unflatten, self.enumeration_depth), unflatten

    def collect_positions(
        self, make_handler: Callable[[Tensor], Messenger], inputs: Tensor, layout: LatentLayout
    ) -> Tensor:
        """Run the model once for each row of `inputs`, and flatten the values of its latents.

        Args:
            make_handler: Maps a row to the handler that sets the latents.
            inputs: Shape (draws, ...).
            layout: The layout of the result.

        Returns:
            Shape (draws, dim).
        """

        def collect_position(row: Tensors) -> Tensors:
            flatten, handler = FlattenMessenger(layout), make_handler(row["input"])
            with disable_validation(), self.model.use_batch(self.row_indices) as arguments, flatten:
                trace_enumerated(self.model.model, arguments, handler, self.enumeration_depth)
            return {"position": flatten.vector}

        with torch.no_grad(), _UncheckedLinalgMode():
            return VectorizedFunction(collect_position, self.programs)({"input": inputs}, len(inputs))[
                "position"
            ]

    def __call__(self, positions: Tensor) -> Tensor:
        """Evaluate the density without gradients.

        Args:
            positions: Shape (chains, dim).

        Returns:
            Shape (chains,). Every non-finite value is replaced by minus infinity.
        """
        with torch.no_grad():
            return self._evaluate(positions)[0]

    def value_and_grad(self, positions: Tensor, parameters: Sequence[Tensor] = ()) -> tuple[Tensor, Tensor]:
        """Evaluate the density and its gradient. A step that is being recorded may call this.

        Args:
            positions: Shape (chains, dim).
            parameters: Model parameters whose `grad` accumulates the gradient of the sum over chains.

        Returns:
            The values as `__call__` returns them, shape (chains,), and the gradients, shape (chains, dim),
            which are zero where the value is not finite.
        """
        with torch.enable_grad():
            if not parameters and (kernel := self._select_kernel(positions)):
                values, gradients = kernel(positions)
                return values, gradients
            return self._evaluate(positions, parameters)

    def _select_kernel(self, positions: Tensor) -> Kernel | None:
        """Count a call, and return the kernel for its shape once recording one is amortized."""
        chain_count = len(positions)
        is_large = chain_count * self.vectorized.element_count > _KERNEL_CONFIG.max_element_count
        if not self._allows_kernel or is_large or self.vectorized.is_looped or compat.count_dispatch_modes():
            return None
        self._call_counts[chain_count] += 1
        if self._call_counts[chain_count] == _KERNEL_CONFIG.min_call_count:
            kernel = compile_kernel(self._evaluate, [positions], programs=self.programs, compile="replay")
            self._kernels[chain_count] = kernel
        return self._kernels.get(chain_count)

    def _compute_log_prob(self, inputs: Tensors) -> Tensors:
        trace, unflatten = self.trace(inputs["position"])
        with disable_validation():
            site_terms = compute_log_terms(trace, self.enumeration_depth)
        terms = [*unflatten.log_jacobians.values(), *site_terms.values()]
        return {"log_prob": torch.stack([term.sum() for term in terms]).sum()}

    def _evaluate(self, positions: Tensor, parameters: Sequence[Tensor] = ()) -> tuple[Tensor, Tensor]:
        positions = positions.detach().requires_grad_(torch.is_grad_enabled())
        values = positions.new_full(positions.shape[:1], -math.inf)
        try:
            with _UncheckedLinalgMode():
                for chains, chunk in self.vectorized.chunks({"position": positions}, len(positions)):
                    values[chains] = chunk["log_prob"].detach()
                    if chunk["log_prob"].requires_grad:
                        chunk["log_prob"].sum().backward(inputs=[positions, *parameters])
        except torch.linalg.LinAlgError:
            if len(positions) > 1 and not positions.requires_grad:  # bisect to isolate a failed decomposition
                values = torch.cat([self(half) for half in positions.chunk(2)])
        gradients = torch.zeros_like(positions) if positions.grad is None else positions.grad
        values = values.nan_to_num(-math.inf, -math.inf, -math.inf)
        return values, gradients.masked_fill(values[:, None] == -math.inf, 0)


class _UncheckedLinalgMode(TorchFunctionMode):
    """Makes a singular matrix give NaN rather than an error, which would discard the rest of its batch."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.linalg.cholesky:
            factor, error_codes = torch.linalg.cholesky_ex(*args, **kwargs)
            return factor.masked_fill(error_codes[..., None, None] != 0, math.nan)
        if func in (torch.linalg.inv, torch.inverse, Tensor.inverse):
            return torch.linalg.inv_ex(*args, **kwargs).inverse
        if func is torch.linalg.solve:
            return torch.linalg.solve_ex(*args, **kwargs).result
        return func(*args, **kwargs)
