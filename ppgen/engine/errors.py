"""Errors that make the engine fall back to a slower back end."""


class NotCapturable(Exception):
    """A step has an effect that a graph cannot reproduce. The message names the effect and its line."""


def describe_error(error: Exception) -> str:
    """Format the reason for staying on a slower back end.

    Args:
        error: The failure of a capture or a build.

    Returns:
        A one-line reason.
    """
    if isinstance(error, NotCapturable | OSError):
        return str(error)
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"building the step failed ({type(error).__name__}: {first_line})"
