"""The types of queue. A new one is a subclass of `QueueType`, and a line in `QUEUE_TYPES`."""

# Compiled with mypyc.

from __future__ import annotations

from typing import Final

from amqp_server.broker.definitions import QueueStorage
from amqp_server.broker.queues.backend import LocalBackend
from amqp_server.broker.queues.local import open_local_queue
from amqp_server.broker.queues.queue import Queue
from amqp_server.broker.queues.queue_type import QueueType

_NORMAL_PRIORITY: Final = 4  # a quorum queue has two ranks: above this, and the rest


class Classic(QueueType):
    def __init__(self) -> None:
        super().__init__("classic_queues", ["x-max-priority", "x-queue-mode", "x-queue-version"])

    def open_backend(self, queue: Queue, storage: QueueStorage | None) -> LocalBackend:
        return open_local_queue(queue, storage)


class Quorum(QueueType):
    def __init__(self) -> None:
        acted_on = ["x-dead-letter-strategy", "x-delivery-limit", "x-quorum-initial-group-size"]
        ignored = ["x-max-in-memory-length", "x-max-in-memory-bytes"]
        super().__init__("quorum_queues", acted_on + ignored)
        self.is_replicated = self.stores_all = self.counts_returns = True
        self.elects_by_priority = self.prefers_policy_overflow = True

    def rank(self, priority: int, max_priority: int) -> int:
        return 1 if priority > _NORMAL_PRIORITY else 0

    def open_backend(self, queue: Queue, storage: QueueStorage | None) -> LocalBackend:
        return open_local_queue(queue, storage)


DEFAULT_TYPE: Final = "classic"
QUEUE_TYPES: Final[dict[str, QueueType]] = {"classic": Classic(), "quorum": Quorum()}
