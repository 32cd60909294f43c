"""Holds back Ctrl-C and SIGTERM for as long as it takes to save."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from typing import TypeVar

from fedjax_dp.engine import hosts

T = TypeVar("T")


class _Abandon(KeyboardInterrupt):
    """Ends the round in progress, of which nothing has been written."""


class Signals:
    """Remembers the number of the signal that was `caught`, or 0."""

    def __init__(self) -> None:
        self.caught = 0
        self._computing = False

    def until_caught(self, steps: Iterator[T]) -> Iterator[T]:
        """Yields the steps. A signal cuts short one being computed, but never the caller's work."""
        with contextlib.suppress(StopIteration, _Abandon):
            while not self.caught:
                try:
                    self._computing = True
                    step = next(steps)
                except Exception:  # A library that is cut short may fail in a way of its own.
                    if not self.caught:
                        raise
                    return
                finally:
                    self._computing = False
                yield step

    def catch(self, number: int) -> None:
        self.caught = number
        if self._computing:
            self._computing = False
            raise _Abandon


@contextlib.contextmanager
def held_signals() -> Iterator[Signals]:
    """Delays a first signal until the block ends. A second one acts at once."""
    signals = Signals()
    in_main = threading.current_thread() is threading.main_thread()
    in_main &= hosts.leads()  # The other processes have nothing to save.
    usual = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM) if in_main}
    usual = {n: handler for n, handler in usual.items() if handler not in (None, signal.SIG_IGN)}

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def hold(number: int, _: object) -> None:
        restore()
        signals.catch(number)

    def unless_abandoned(unraisable: "sys.UnraisableHookArgs") -> None:
        """Hides an `_Abandon` raised in a finaliser. The loop then ends after the round."""
        if unraisable.exc_type is not _Abandon:
            usual_hook(unraisable)

    usual_hook, sys.unraisablehook = sys.unraisablehook, unless_abandoned
    for number in usual:
        signal.signal(number, hold)
    try:
        yield signals
    finally:
        restore()
        sys.unraisablehook = usual_hook
    if signals.caught:
        signal.raise_signal(signals.caught)
        raise KeyboardInterrupt  # The program's own handler returned, but the run is unfinished.
