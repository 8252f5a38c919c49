"""Linux's epoll, and its interface on other systems.

`selectors` would do everywhere, but its wrapper costs more than the system call.
"""

# Compiled with mypyc.

from __future__ import annotations

import select
import selectors
from typing import Any, Final

READ: Final = 1  # the values of EPOLLIN and EPOLLOUT
WRITE: Final = 4
HANG_UP: Final = 0x2000  # EPOLLRDHUP; other systems report only that there is something to read


def _for_selector(events: int) -> int:
    reading = selectors.EVENT_READ if events & READ else 0
    return reading | (selectors.EVENT_WRITE if events & WRITE else 0)


def _from_selector(events: int) -> int:
    reading = READ if events & selectors.EVENT_READ else 0
    return reading | (WRITE if events & selectors.EVENT_WRITE else 0)


class PortablePoller:
    def __init__(self) -> None:
        self._selector: Any = selectors.DefaultSelector()
        self.unregister = self._selector.unregister
        self.fileno = self._selector.fileno
        self.close = self._selector.close

    def register(self, descriptor: int, events: int) -> None:
        self._selector.register(descriptor, _for_selector(events))

    def modify(self, descriptor: int, events: int) -> None:
        self._selector.modify(descriptor, _for_selector(events))

    def poll(self, wait_s: float) -> list[tuple[int, int]]:
        return [(key.fd, _from_selector(events)) for key, events in self._selector.select(wait_s)]


def make_poller() -> Any:
    return getattr(select, "epoll", PortablePoller)()
