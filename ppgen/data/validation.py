"""Checks of scalar arguments, with one message format: "<name> must be <requirement>; got <value>."."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any


def is_integer(value: Any, minimum: int = 1) -> bool:
    """Test for an integer with a lower bound.

    Args:
        value: Any object. NumPy integers count as integers.
        minimum: The smallest valid value.

    Returns:
        Whether `value` is an integer of at least `minimum`.
    """
    return isinstance(value, Integral) and int(value) >= minimum


def check_argument(name: str, value: Any, is_valid: bool, requirement: str) -> None:
    """Raise a `ValueError` that reads "<name> must be <requirement>; got <value>." unless `is_valid`.

    Args:
        name: The argument's name.
        value: The argument's value.
        is_valid: Whether `value` meets the requirement.
        requirement: A description of the valid values, such as "a non-negative number".
    """
    if not is_valid:
        raise ValueError(f"{name} must be {requirement}; got {value!r}.")


def check_integer(name: str, value: Any, minimum: int = 1) -> None:
    """Raise a `ValueError` unless `value` is an integer of at least `minimum`.

    Args:
        name: The argument's name.
        value: The argument's value.
        minimum: The smallest valid value.
    """
    requirement = "a positive integer" if minimum == 1 else f"an integer of at least {minimum}"
    check_argument(name, value, is_integer(value, minimum), requirement)


def check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    """Raise a `ValueError` unless `value` is one of `choices`.

    Args:
        name: The argument's name.
        value: The argument's value.
        choices: The valid values.
    """
    check_argument(name, value, value in choices, f"one of {', '.join(map(repr, choices))}")
