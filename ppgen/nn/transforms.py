"""Pyro transforms that return their value and log-determinant together, and so need no cache."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import torch
from pyro.distributions import ConditionalTransformModule
from pyro.nn.auto_reg_nn import MaskedLinear, create_mask
from torch import Tensor, nn
from torch.distributions import Transform, constraints

from ppgen.engine.passes.onednn import apply_linear
from ppgen.nn.elementwise import Elementwise
from ppgen.storage import stored_attributes

# Unbounded, an outlier in one column scales or shifts the other columns until rounding erases them.
_MAX_CONDITIONER_INPUT = 8


class Bijection(ConditionalTransformModule):
    """An invertible map of vectors, given an optional context."""

    domain = codomain = constraints.real_vector
    bijective = True

    def forward(self, x: Tensor, context: Tensor | None, inverse: bool) -> tuple[Tensor, Tensor]:
        """Apply the map f or its inverse.

        Args:
            x: Shape (..., features).
            context: Shape (..., context_size), or None.
            inverse: Whether to apply the inverse of f.

        Returns:
            The result y, of shape (..., features), and log |det dy/dx|, which broadcasts to shape (...).
        """
        raise NotImplementedError

    def condition(self, context: Tensor | None) -> "ConditionedBijection":
        """Fix the context.

        Args:
            context: Shape (..., context_size), or None.

        Returns:
            A torch `Transform` that shares this module's parameters.
        """
        return ConditionedBijection(self, context)


class ConditionedBijection(Transform):
    """A bijection with a fixed context, as a `Transform` for `TransformedDistribution`.

    Args:
        bijection: The map.
        context: Shape (..., context_size), or None.
    """

    bijective = True

    def __init__(self, bijection: Bijection, context: Tensor | None) -> None:
        super().__init__()
        self.bijection, self.context = bijection, context
        self.domain, self.codomain = bijection.domain, bijection.codomain

    def _call(self, x: Tensor) -> Tensor:
        return self.bijection(x, self.context, inverse=False)[0]

    def _inverse(self, y: Tensor) -> Tensor:
        return self.bijection(y, self.context, inverse=True)[0]

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        """Compute the log-determinant by a forward pass.

        Args:
            x: The input, of shape (..., features).
            y: The output; unused.

        Returns:
            log |det dy/dx|, of shape (...).
        """
        return self.bijection(x, self.context, inverse=False)[1]


class Chain(Bijection):
    """A composition of bijections.

    Args:
        steps: Each bijection, in order of application, and whether it is inverted.
    """

    def __init__(self, steps: Iterable[tuple[Bijection, bool]]) -> None:
        super().__init__()
        layers, self.is_inverted = zip(*steps, strict=True)
        self.layers = nn.ModuleList(layers)
        support = layers[-1].domain if self.is_inverted[-1] else layers[-1].codomain
        self.codomain = support if support.event_dim else constraints.independent(support, 1)

    def forward(self, x: Tensor, context: Tensor | None, inverse: bool) -> tuple[Tensor, Tensor]:
        """Apply the layers in order, or their inverses in reverse. `x` and `context` are broadcast.

        Args:
            x: Shape (..., features).
            context: Shape (..., context_size), or None.
            inverse: Whether to apply the inverse.

        Returns:
            The result y, of shape (..., features), and log |det dy/dx|, which broadcasts to shape (...).
        """
        if context is not None and context.shape[:-1] != x.shape[:-1]:
            batch_shape = torch.broadcast_tensors(x[..., 0], context[..., 0])[0].shape
            x, context = x.expand(*batch_shape, -1), context.expand(*batch_shape, -1)
        steps = list(zip(self.layers, self.is_inverted, strict=True))
        total_log_abs_det = x.new_zeros(x.shape[:-1])
        for layer, is_inverted in reversed(steps) if inverse else steps:
            x, log_abs_det = layer(x, context, inverse != is_inverted)
            total_log_abs_det = total_log_abs_det + log_abs_det
        return x, total_log_abs_det


class Conditioner(nn.Module):
    """A ReLU network from columns and context to the parameters of an elementwise map.

    Args:
        linears: The layers. The last is zeroed, so that the map is initially the identity.
        parameter_count: The number of parameters for each transformed column.
    """

    def __init__(self, linears: Sequence[nn.Linear], parameter_count: int) -> None:
        super().__init__()
        self.hidden, self.output = nn.ModuleList(linears[:-1]), linears[-1]
        self.parameter_count = parameter_count
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)

    def forward(self, x: Tensor, context: Tensor | None, column: Tensor | None = None) -> Tensor:
        """Compute the parameters.

        Args:
            x: Shape (..., input_columns).
            context: Shape (..., context_size), or None.
            column: For a masked network, the index of the only output column to compute, of shape (1,).

        Returns:
            Shape (parameter_count, ..., output_columns), or (parameter_count, ..., 1) with `column`.
        """
        x = _MAX_CONDITIONER_INPUT * (x / _MAX_CONDITIONER_INPUT).tanh_()
        if context is not None:
            x = torch.cat([context, x], dim=-1)
        for layer in self.hidden:
            x = _apply_layer(layer, x).relu_()
        if column is None:
            return _apply_layer(self.output, x).unflatten(-1, (self.parameter_count, -1)).movedim(-2, 0)
        weight, mask, bias = (
            tensor.unflatten(0, (self.parameter_count, -1)).index_select(1, column)[:, 0]
            for tensor in (self.output.weight, self.output.get_buffer("mask"), self.output.bias)
        )
        outputs = torch.addmm(bias[:, None], weight * mask, x.reshape(-1, x.shape[-1]).T)
        return outputs.view(self.parameter_count, *x.shape[:-1], 1)


def _apply_layer(layer: Any, x: Tensor) -> Tensor:
    """Apply a linear layer; in inference mode, through `apply_linear`, which may use oneDNN."""
    if not torch.is_inference_mode_enabled():
        return layer(x)
    weight = layer.weight * layer.mask if isinstance(layer, MaskedLinear) else layer.weight
    return apply_linear(x, weight, layer.bias)


@stored_attributes(inverse_permutation="undo")
class Coupling(Bijection):
    """y_a = x_a and y_b = f(x_b; net(x_a, context)), where a is a prefix of `order` and b is the rest.

    Dinh et al. (2017), "Density estimation using Real NVP". One pass in either direction.

    Args:
        elementwise: The scalar map f.
        order: A permutation of the columns, of shape (features,).
        context_size: The size of the context, or 0 for none.
        hidden: The hidden widths of the conditioner.
        unchanged_count: The size of a; 0 means half of the columns.
    """

    def __init__(
        self,
        elementwise: Elementwise,
        order: Tensor,
        context_size: int,
        hidden: Sequence[int],
        unchanged_count: int = 0,
    ) -> None:
        super().__init__()
        self.elementwise = elementwise
        unchanged_count = unchanged_count or len(order) // 2
        self.split_sizes = unchanged_count, transformed_count = unchanged_count, len(order) - unchanged_count
        widths = [context_size + unchanged_count, *hidden, elementwise.parameter_count * transformed_count]
        linears = [nn.Linear(*shape) for shape in pairwise(widths)]
        self.conditioner = Conditioner(linears, elementwise.parameter_count)
        self.register_buffer("order", order.clone())
        self.register_buffer("inverse_permutation", order.argsort())

    def forward(self, x: Tensor, context: Tensor | None, inverse: bool) -> tuple[Tensor, Tensor]:
        """Transform some columns given the others, in one pass in either direction.

        Args:
            x: Shape (..., features).
            context: Shape (..., context_size), or None.
            inverse: Whether to apply the inverse.

        Returns:
            The result y, with the shape of `x`, and log |det dy/dx|, which broadcasts to shape (...).
        """
        unchanged, transformed = x.index_select(-1, self.order).split(self.split_sizes, dim=-1)
        transformed, log_slopes = self.elementwise(transformed, self.conditioner(unchanged, context), inverse)
        y = torch.cat([unchanged, transformed], dim=-1).index_select(-1, self.inverse_permutation)
        return y, log_slopes.sum(-1)


class Autoregressive(Bijection):
    """y_i = f(x_i; net(x_<i, context)), with the columns taken in `order`.

    Kingma et al. (2016), "Improved Variational Inference with Inverse Autoregressive Flow";
    Papamakarios et al. (2017), "Masked Autoregressive Flow for Density Estimation". One pass
    forward, and one for each column in the inverse.

    Args:
        elementwise: The scalar map f.
        order: A permutation of the columns, of shape (features,).
        context_size: The size of the context, or 0 for none.
        hidden: The hidden widths of the conditioner.
    """

    order: Tensor

    def __init__(
        self, elementwise: Elementwise, order: Tensor, context_size: int, hidden: Sequence[int]
    ) -> None:
        super().__init__()
        self.elementwise = elementwise
        masks, _ = create_mask(len(order), context_size, list(hidden), order, elementwise.parameter_count)
        linears = [MaskedLinear(mask.shape[1], mask.shape[0], mask) for mask in masks]
        self.conditioner = Conditioner(linears, elementwise.parameter_count)
        self.register_buffer("order", order.clone())

    def forward(self, x: Tensor, context: Tensor | None, inverse: bool) -> tuple[Tensor, Tensor]:
        """Transform each column given the preceding ones. The inverse takes one pass for each column.

        Args:
            x: Shape (..., features).
            context: Shape (..., context_size), or None.
            inverse: Whether to apply the inverse.

        Returns:
            The result y, with the shape of `x`, and log |det dy/dx|, which broadcasts to shape (...).
        """
        if not inverse:
            y, log_slopes = self.elementwise(x, self.conditioner(x, context), inverse)
            return y, log_slopes.sum(-1)
        y, total_log_abs_det = x, x.new_zeros(())
        for column in self.order.split(1):
            parameters = self.conditioner(y, context, column)
            value, log_slope = self.elementwise(x.index_select(-1, column), parameters, inverse)
            y, total_log_abs_det = y.index_copy(-1, column, value), total_log_abs_det + log_slope[..., 0]
        return y, total_log_abs_det


class LeadingColumnsBijection(Bijection):
    """A bijection of the leading columns, and the identity on the rest.

    Args:
        bijection: The map of the leading columns.
        column_count: The number of leading columns.
    """

    def __init__(self, bijection: Bijection, column_count: int) -> None:
        super().__init__()
        self.bijection, self.column_count = bijection, column_count

    def forward(self, x: Tensor, context: Tensor | None, inverse: bool) -> tuple[Tensor, Tensor]:
        """Transform the first `column_count` columns, and leave the others unchanged.

        Args:
            x: Shape (..., features).
            context: Shape (..., context_size), or None.
            inverse: Whether to apply the inverse.

        Returns:
            The result y, with the shape of `x`, and log |det dy/dx|, which broadcasts to shape (...).
        """
        head, log_abs_det = self.bijection(x[..., : self.column_count], context, inverse)
        return torch.cat([head, x[..., self.column_count :]], dim=-1), log_abs_det
