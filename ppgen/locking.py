"""One lock around ppgen's use of the process-wide state of Pyro and torch.

That state is the handler stack, the parameter store, the default dtype and the random generators.
"""

import functools
import inspect
import os
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_Class = TypeVar("_Class", bound=type)

# Long enough for another thread's `predict` to end. A fork must not wait for a whole fit.
_FORK_TIMEOUT_SECONDS = 5.0

_lock = threading.RLock()
#: Whether this process was forked while another thread had replaced the process-wide state.
_has_foreign_state = False


def synchronized(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Serialize a public call with all the others.

    Args:
        function: A function or a method.

    Returns:
        A wrapper that holds the re-entrant lock while `function` runs.
    """

    @functools.wraps(function)
    def run_locked(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        if _has_foreign_state:
            raise RuntimeError(
                "This process was forked while another thread was in a ppgen call, and has that call's Pyro "
                'handlers and parameters. Start it with multiprocessing.get_context("spawn").'
            )
        with _lock:  # unlike a context manager written in Python, Ctrl-C cannot leave it held
            return function(*args, **kwargs)

    return run_locked


def synchronize_methods(cls: _Class) -> _Class:
    """Apply `synchronized` to the public methods that a class defines. Properties are not methods.

    Args:
        cls: The class to modify.

    Returns:
        `cls`.
    """
    members: dict[str, Any] = dict(vars(cls))
    for name, member in members.items():
        if inspect.isfunction(member) and (name[0] != "_" or name in ("__init__", "__call__", "__repr__")):
            setattr(cls, name, synchronized(member))
    return cls


def _release_after_fork(is_child: bool) -> None:
    global _has_foreign_state
    try:
        _lock.release()
    except RuntimeError:  # the timeout expired
        _has_foreign_state |= is_child


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _lock.acquire(timeout=_FORK_TIMEOUT_SECONDS),
        after_in_parent=lambda: _release_after_fork(is_child=False),
        after_in_child=lambda: _release_after_fork(is_child=True),
    )
