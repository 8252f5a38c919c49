"""The one rule for bugs of ours: state that may be half changed is never served or stored.

An unexpected exception in a turn, a job, an action of `Node.now` or one of the node's tasks ends
the process on the spot. Nothing is unwound, because cleaning up would close connections, send what
they have buffered and save a snapshot. To the data directory this is a kill, so the next start
recovers all that was confirmed.

An `ExpectedError` is not a bug where there is someone to refuse: a client, or the caller of an
action.
"""

import logging
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from amqp_server.persistence.errors import SyncFailed

log = logging.getLogger(__name__)


def halt(error: BaseException) -> NoReturn:
    try:
        if isinstance(error, SyncFailed):
            log.critical("stopping, so as to confirm nothing that may be lost: %s", error)
        else:
            log.critical("stopping because of a bug; a restart recovers all that was confirmed")
            for line in describe_bug(error):
                log.critical("%s", line)
    finally:
        os._exit(1 if isinstance(error, SyncFailed) else os.EX_SOFTWARE)


@contextmanager
def halting_on_bugs(*expected: type[Exception]) -> Iterator[None]:
    """Let only those errors and cancellation out of the block, also from a nursery within it."""
    try:
        yield
    except BaseException as raised:
        for error in _leaves(raised):
            if isinstance(error, Exception) and not isinstance(error, expected):
                halt(error)
        raise


def _leaves(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for each in error.exceptions for leaf in _leaves(each)]
    return [error]


def describe_bug(error: BaseException) -> list[str]:
    """The lines of a traceback, less any text that could quote a password or a message."""
    frames = "".join(traceback.format_tb(error.__traceback__)).splitlines()
    text = "" if isinstance(error, KeyError | ValueError) else f": {error}"
    lines = ["Traceback (most recent call last):", *frames, type(error).__name__ + text]
    return lines if error.__cause__ is None else [*describe_bug(error.__cause__), *lines]
