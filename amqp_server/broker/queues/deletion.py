"""Delete a queue, if the conditions that were asked for hold."""

# Compiled with mypyc.

from __future__ import annotations

from amqp_server.broker.queues.queue import Queue
from amqp_server.wire.errors import not_found, precondition_failed


def check_and_delete(queue: Queue, if_unused: bool, if_empty: bool) -> int:
    """Call this within the catalog's `change`. Returns how many messages went with the queue."""
    if queue.is_deleted:
        return 0
    subject, figures = queue.describe(), queue.figures()
    if (if_unused or if_empty) and queue.local is None:
        raise not_found(f"{subject} can't be checked: it is down, or has just moved")
    for count, detail in (
        (figures.ready + figures.delayed, ""),
        (figures.damaged, f": {figures.damaged} messages are set aside as damaged"),
        (figures.dead_letters, f": {figures.dead_letters} dead letters have yet to leave"),
    ):
        if if_empty and count:
            raise precondition_failed(f"{subject} not empty{detail}")
    if if_unused and queue.consumers.all:
        raise precondition_failed(f"{subject} in use")
    queue.context.delete_queue(queue)
    return figures.ready + figures.delayed + figures.damaged
