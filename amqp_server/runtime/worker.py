"""A thread for one kind of blocking work, which reports back within a turn.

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
    def __init__(self, name: str, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self._tasks: SimpleQueue[tuple[Callable[[], Any], Callable[[Any], None]] | None]
        self._tasks = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._thread.start()

    def submit(self, task: Callable[[], Result], done: Callable[[Result], None]) -> None:
        """An exception in `task` is raised in the turn, and stops the server."""
        self._tasks.put((task, done))

    def _work(self) -> None:
        for task, done in iter(self._tasks.get, None):
            try:
                self._mailbox.post(partial(done, task()))
            except Exception as error:
                self._mailbox.post(partial(_raise, error))
                return
            del task, done

    def stop(self) -> None:
        """Wait for the work that was submitted."""
        self._tasks.put(None)
        self._thread.join()
