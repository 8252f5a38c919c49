"""Repeat a fetch in the background, so that the screen and the keys never wait for the broker.

A feed rests many times as long as its last fetch took, so a large or busy broker is asked less
often. Each fetch that is followed has a thread of its own: one that hangs delays no other.
"""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from amqp_server.management.client import Refused, Unreachable

T = TypeVar("T")
ApiError = Unreachable | Refused

REST_PER_WORK = 20
LONGEST_REST_S = 10
# Limits concurrent requests, since a held-down key changes the query many times a second.
MOST_AT_ONCE = 2


@dataclass
class Feed(Generic[T]):
    """Fetches in a thread. It passes each outcome to `receive` on the main loop, through `post`."""

    interval_s: float
    post: Callable[[Callable[[], None]], None]
    receive: Callable[[T | ApiError], None]
    rest_per_work: int = REST_PER_WORK

    def __post_init__(self) -> None:
        self._fetch: Callable[[], T] | None = None
        self._superseded = threading.Event()
        self._slots = threading.Semaphore(MOST_AT_ONCE)

    def follow(self, fetch: Callable[[], T] | None) -> None:
        """Switch to `fetch` at once. An answer to the one before is no longer delivered."""
        self._superseded.set()
        self._fetch, self._superseded = fetch, threading.Event()
        if fetch:
            threading.Thread(target=self._run, args=[fetch, self._superseded], daemon=True).start()

    def refresh(self) -> None:
        self.follow(self._fetch)

    def _run(self, fetch: Callable[[], T], superseded: threading.Event) -> None:
        while True:
            with self._slots:
                if superseded.is_set():
                    return
                started = time.monotonic()
                outcome = attempt(fetch)
            self.post(partial(self._deliver, superseded, outcome))
            work_s = 0 if isinstance(outcome, Exception) else time.monotonic() - started
            earned_s = min(work_s * self.rest_per_work, LONGEST_REST_S)
            superseded.wait(max(self.interval_s - work_s, earned_s))

    def _deliver(self, superseded: threading.Event, outcome: T | Exception) -> None:
        if not superseded.is_set():
            self.receive(expected(outcome))


def attempt(work: Callable[[], T]) -> T | Exception:
    """Run `work`, and return its result or its exception, for `expected` on the main thread."""
    try:
        return work()
    except Exception as error:
        return error


def expected(outcome: T | Exception) -> T | ApiError:
    """Pass on a result or an API error, and raise any other exception.

    That is a bug of ours. Raised on the main thread, it ends the monitor instead of freezing a
    feed.
    """
    if isinstance(outcome, Exception) and not isinstance(outcome, ApiError):
        raise outcome
    return outcome
