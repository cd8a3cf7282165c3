"""Deferring Ctrl-C while trained parameters are not yet in the user's hands."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class _InterruptState(threading.local):
    #: Whether a stage has ended, so that an exception would discard its result.
    is_deferring = False
    is_pending = False


_STATE = _InterruptState()


@contextmanager
def use_signal_handler(number: int, handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Install a signal handler in this context. Off the main thread, do nothing.

    Args:
        number: The signal, such as `signal.SIGINT`.
        handler: Called with the signal number and the current frame.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, signal.SIG_DFL if previous is None else previous)


@contextmanager
def protect_results() -> Iterator[None]:
    """Enclose a fit. Ctrl-C after a stage stops the next stage, if any; a second Ctrl-C raises at once."""
    previous = signal.getsignal(signal.SIGINT)

    def handle_interrupt(number: int, frame: Any) -> None:
        if _STATE.is_deferring and not _STATE.is_pending:
            _STATE.is_pending = True
        elif callable(previous):
            previous(number, frame)

    _STATE.is_deferring = _STATE.is_pending = False
    try:
        if callable(previous):
            with use_signal_handler(signal.SIGINT, handle_interrupt):
                yield
        else:  # the process ignores the signal, or leaves it to the operating system
            yield
    finally:
        _STATE.is_deferring = _STATE.is_pending = False


@contextmanager
def allow_interrupt() -> Iterator[None]:
    """Enclose the steps of a stage, whose caller catches `KeyboardInterrupt`. A deferred one is raised."""
    is_pending, _STATE.is_deferring, _STATE.is_pending = _STATE.is_pending, False, False
    try:
        if is_pending:
            raise KeyboardInterrupt
        yield
    finally:
        _STATE.is_deferring = True
