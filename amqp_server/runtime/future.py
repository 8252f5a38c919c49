"""Results that may come in a later turn: after a sync, or from another node."""

# Compiled with mypyc.

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from amqp_server.wire.errors import AmqpError


class Future:
    """It is resolved or failed once. Callbacks run at that moment, so most only schedule a job."""

    def __init__(self) -> None:
        self.is_ready = False
        self.value: Any = None
        self.error: AmqpError | None = None
        self._callbacks: list[Callable[[], None]] | None = None

    def resolve(self, value: object = None) -> None:
        if not self.is_ready:
            self.is_ready = True
            self.value = value
            callbacks, self._callbacks = self._callbacks, None
            for callback in callbacks or []:
                callback()

    def fail(self, error: AmqpError) -> None:
        if not self.is_ready:
            self.error = error
            self.resolve()

    def result(self) -> Any:
        """Whoever catches its error drops the traceback, which makes a cycle with this future."""
        if self.error is not None:
            raise self.error
        return self.value

    def when_ready(self, callback: Callable[[], None]) -> None:
        if self.is_ready:
            callback()
        elif self._callbacks is None:
            self._callbacks = [callback]
        else:
            self._callbacks.append(callback)

    def follow(self, step: Callable[[], Future]) -> None:
        """Take the outcome of `step`, which may also raise."""
        try:
            other = step()
        except AmqpError as error:
            self.fail(error.with_traceback(None))  # one that is raised often would collect frames
            return
        other.when_ready(lambda: self._copy(other))

    def _copy(self, other: Future) -> None:
        if other.error is None:
            self.resolve(other.value)
        else:
            self.fail(other.error)

    def then(self, step: Callable[[Any], Future]) -> Future:
        """The outcome of `step`, which gets this one's value. An error skips it."""
        last = Future()
        self.when_ready(lambda: last.follow(lambda: step(self.result())))
        return last

    def returning(self, value: object) -> Future:
        return self.then(lambda _: resolved(value))


def resolved(value: object = None) -> Future:
    future = Future()
    future.resolve(value)
    return future


class _Gathering:
    def __init__(self, futures: list[Future]) -> None:
        self.whole = Future()
        self._futures = futures
        self._missing = len(futures)

    def count_one(self) -> None:
        self._missing -= 1
        if not self._missing:
            outcome = 0
            for future in self._futures:
                outcome |= future.value or 0
            self.whole.resolve(outcome)


def all_of(futures: list[Future]) -> Future:
    """Ready when they all are, failed or not. Their values, outcomes or None, combine with `|`."""
    if not futures:
        return resolved(0)
    gathering = _Gathering(futures)
    for future in futures:
        future.when_ready(gathering.count_one)
    return gathering.whole
