"""Threads for one kind of blocking work, which report back within a turn.

`trio.to_thread` would add several task switches to every sync, and so to every confirm.
"""

# Compiled with mypyc.

import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from mypy_extensions import mypyc_attr

from amqp_server.runtime.loop import Mailbox

Result = TypeVar("Result")


def _raise(error: Exception) -> None:
    raise error


@mypyc_attr(allow_interpreted_subclasses=True)
class Worker:
    """Threads start when they are needed. With one, tasks are done in order."""

    def __init__(self, name: str, mailbox: Mailbox, max_threads: int = 1) -> None:
        self.unfinished = 0  # tasks whose result the turn hasn't had yet
        self._name = name
        self._mailbox = mailbox
        self._max_threads = max_threads
        self._tasks: SimpleQueue[tuple[Callable[[], Any], Callable[[Any], None]] | None]
        self._tasks = SimpleQueue()
        self._threads: list[threading.Thread] = []

    def submit(self, task: Callable[[], Result], done: Callable[[Result], None]) -> None:
        """An exception in `task` is raised in the turn, and stops the server."""
        self.unfinished += 1
        self.start(task, done)

    def start(self, task: Callable[[], Any], done: Callable[[Any], None]) -> None:
        if len(self._threads) < min(self.unfinished, self._max_threads):
            self._add_thread()
        self._tasks.put((task, done))

    def _add_thread(self) -> None:
        thread = threading.Thread(target=self._work, name=self._name, daemon=True)
        try:
            thread.start()
            self._threads.append(thread)
        except RuntimeError:  # the system allows no more, so those that there are must do
            if not self._threads:
                raise
            self._max_threads = len(self._threads)

    def _work(self) -> None:
        for task, done in iter(self._tasks.get, None):
            try:
                self.report(done, task())
            except Exception as error:
                self._mailbox.post(partial(_raise, error))
                return
            del task, done

    def report(self, done: Callable[[Any], None], result: object) -> None:
        self._mailbox.post(partial(self._finish, done, result))

    def _finish(self, done: Callable[[Any], None], result: object) -> None:
        self.unfinished -= 1
        done(result)

    def stop(self) -> None:
        """Wait for the work that was submitted."""
        for _ in self._threads:
            self._tasks.put(None)
        for thread in self._threads:
            thread.join()
