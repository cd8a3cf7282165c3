"""Adapts Pyro transforms to cache-free bijections that support training, `state_dict` and `to`."""

import copy
from collections.abc import Iterator
from typing import Any

from pyro.distributions import ConditionalTransform
from pyro.distributions.conditional import ConditionalComposeTransformModule, ConstantConditionalTransform
from pyro.distributions.transforms import ConditionalSplineAutoregressive, SplineAutoregressive
from pyro.nn import AutoRegressiveNN
from torch import Tensor, nn
from torch.distributions import constraints
from torch.distributions.transforms import ComposeTransform, IndependentTransform, Transform

from ppgen import compat
from ppgen.nn.transforms import Bijection


def flatten_transforms(transform: Any, is_inverted: bool = False) -> Iterator[tuple[Any, bool]]:
    """Flatten nested lists, compositions and inverses of transforms.

    The wrappers hide parameters from torch: `ComposeTransformModule([t.inv])` has none.

    Args:
        transform: A transform, a wrapper of transforms, or a list or tuple of either.
        is_inverted: Whether to flatten the inverse of `transform`.

    Yields:
        Each unwrapped transform, in order of application, and whether it is inverted.
    """
    match transform:
        case list() | tuple():
            for part in reversed(transform) if is_inverted else transform:
                yield from flatten_transforms(part, is_inverted)
        case compat.InverseTransform() | compat.ConditionalInverseTransform():
            yield from flatten_transforms(transform.inv, not is_inverted)
        case ComposeTransform():
            yield from flatten_transforms(transform.parts, is_inverted)
        case ConditionalComposeTransformModule():
            yield from flatten_transforms(transform.transforms, is_inverted)
        case ConstantConditionalTransform():
            yield from flatten_transforms(transform.transform, is_inverted)
        case IndependentTransform():
            yield from flatten_transforms(transform.base_transform, is_inverted)
        case _:
            yield transform, is_inverted


class Adapter(Bijection):
    """A `Bijection` that applies one Pyro transform.

    Args:
        transform: An unwrapped transform, conditional or not.
        features: The size of the vectors that it maps.
    """

    def __init__(self, transform: Any, features: int) -> None:
        super().__init__()
        _check_transform(transform, features)
        self.domain = getattr(transform, "domain", constraints.real_vector)
        self.codomain = getattr(transform, "codomain", constraints.real_vector)
        if isinstance(transform, nn.Module):
            self.transform = _patch_transform(transform)
            return
        # state_dict() and to() miss the tensors of a non-module transform such as Permute: register them.
        self.transform, self.tensors = copy.copy(transform), nn.Module()
        for name, value in vars(transform).items():
            if isinstance(value, Tensor | nn.Module):
                delattr(self.transform, name)
                if isinstance(value, nn.Parameter | nn.Module):
                    setattr(self.tensors, name, value)
                elif not hasattr(type(transform), name):  # a lazy property is recomputed instead
                    self.tensors.register_buffer(name, value.clone())

    def forward(self, x: Tensor, context: Tensor | None, inverse: bool) -> tuple[Tensor, Tensor]:
        """Apply the wrapped transform or its inverse.

        Args:
            x: Shape (..., features).
            context: Shape (..., context_size), or None.
            inverse: Whether to apply the inverse.

        Returns:
            The result y, with the shape of `x`, and log |det dy/dx|, which broadcasts to shape (...).
        """
        transform = self.transform
        if not isinstance(transform, nn.Module):
            transform = copy.copy(transform)
            for slots in compat.get_module_slots(self.tensors):
                vars(transform).update(slots)
        if isinstance(transform, ConditionalTransform):
            transform = transform.condition(context)
        # Pyro's cache lives for this call only, where it saves the log-determinant a second pass.
        _clear_caches(transform)
        try:
            if inverse:
                y = compat.invert_transform(transform, x)
                log_abs_det = -transform.log_abs_det_jacobian(y, x)
            else:
                y = transform(x)
                log_abs_det = transform.log_abs_det_jacobian(x, y)
        finally:
            _clear_caches(transform)
        return y, log_abs_det if transform.domain.event_dim else log_abs_det.expand_as(y).sum(-1)


def _check_transform(transform: Any, features: int) -> None:
    name = type(transform).__name__
    if not isinstance(transform, Transform | ConditionalTransform):
        raise TypeError(f"transforms must be a list of Pyro transforms; got an element of type {name}.")
    if isinstance(transform, Transform) and (
        not transform.bijective
        or max(transform.domain.event_dim, transform.codomain.event_dim) > 1
        or transform.forward_shape((features,)) != (features,)
    ):
        raise ValueError(
            f"transforms must be bijections between vectors of size {features}; got {name}. "
            "Remove it, or apply it to the flow's distribution afterwards."
        )


def _patch_transform(transform: Any) -> Any:
    """Fix, in place, the dtype and output-count errors of Pyro's autoregressive transforms."""
    for module in transform.modules():
        if isinstance(module, AutoRegressiveNN):
            module.register_forward_pre_hook(_cast_input)
    # Pyro's factories give a quadratic spline the four outputs of a linear one, and it unpacks three.
    if isinstance(transform, SplineAutoregressive) and transform.spline.order == "quadratic":
        del transform.arn.param_slices[3:]
    if (
        isinstance(transform, ConditionalSplineAutoregressive)
        and transform.kwargs.get("order") == "quadratic"
    ):
        del transform.nn.param_slices[3:]
    return transform


def _cast_input(network: AutoRegressiveNN, inputs: tuple[Tensor]) -> Tensor:
    """Cast to the network's dtype: AffineAutoregressive's inverse starts from default-dtype zeros."""
    return inputs[0].to(network.layers[0].weight.dtype)


def _clear_caches(transform: Any) -> None:
    for part in transform.modules() if isinstance(transform, nn.Module) else [transform]:
        if isinstance(part, Transform):
            # clear_cache() leaves the log-determinant, which each transform caches under its own name.
            for name, value in list(vars(part).items()):
                if name.startswith(compat.TRANSFORM_CACHE_PREFIX) and isinstance(value, Tensor):
                    setattr(part, name, None)
            compat.clear_transform_cache(part)
