"""Keep clients from filling the log, however fast they make their mistakes."""

import logging
from collections import Counter

LINES_PER_PERIOD = 200  # of one kind
PERIOD_MS = 10_000
MAX_LINE_CHARACTERS = 2000


class LogLimit(logging.Filter):
    """Lines from one place in the code are of one kind. Debug lines are not limited."""

    def __init__(self) -> None:
        super().__init__()
        self._period = 0
        self._counts: Counter[object] = Counter()

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno <= logging.DEBUG:
            return True
        period = int(record.relativeCreated) // PERIOD_MS
        if period != self._period:
            self._period = period
            self._counts.clear()
        self._counts[record.msg] += 1
        count = self._counts[record.msg]
        if count > LINES_PER_PERIOD:
            return False
        record.msg, record.args = record.getMessage()[:MAX_LINE_CHARACTERS], None
        if count == LINES_PER_PERIOD:
            record.msg += f" (more lines like this are left out, for up to {PERIOD_MS // 1000} s)"
        return True


_LIMIT = LogLimit()


def limited_log(name: str) -> logging.Logger:
    """The logger for a module whose lines a client can cause."""
    log = logging.getLogger(name)
    log.addFilter(_LIMIT)
    return log
