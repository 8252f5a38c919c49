"""The types of queue. A new one is a subclass of `QueueType`, and a line in `QUEUE_TYPES`."""

# Compiled with mypyc.

from __future__ import annotations

from typing import Final

from amqp_server.broker.arguments import ARGUMENTS
from amqp_server.broker.definitions import QueueStorage
from amqp_server.broker.queues.backend import LocalBackend
from amqp_server.broker.queues.local import open_local_queue
from amqp_server.broker.queues.queue import Queue

_NORMAL_PRIORITY: Final = 4  # a quorum queue has two ranks: above this, and the rest


class QueueType:
    """All in which one type of queue differs from another. The defaults are a classic one's."""

    def __init__(self, policy_target: str, own_arguments: list[str]) -> None:
        self.policy_target = policy_target  # the `apply-to` of policies for this type alone
        self.own_arguments = own_arguments  # those that it takes besides the common ones
        self.is_replicated = False  # a confirm needs a majority of its copies, so it is durable
        self.stores_all = False  # messages, whatever their delivery mode
        self.counts_returns = False  # also without a retry type
        self.elects_by_priority = False  # its single active consumer
        self.prefers_policy_overflow = False  # to its own `x-overflow`

    def takes(self, argument: str, has_retry_type: bool) -> bool:
        """Whether it acts on this argument. With a retry type, any queue counts deliveries."""
        is_counted = argument == "x-delivery-limit" and has_retry_type
        return is_counted or ARGUMENTS[argument].is_common or argument in self.own_arguments

    def rank(self, priority: int, max_priority: int) -> int:
        """Messages of a higher rank are delivered first."""
        return min(priority, max_priority)

    def open_backend(self, queue: Queue, storage: QueueStorage | None) -> LocalBackend:
        """On a single node. `storage` is None for a new queue."""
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


DEFAULT_TYPE: Final = "classic"
QUEUE_TYPES: Final[dict[str, QueueType]] = {
    "classic": QueueType("classic_queues", ["x-max-priority", "x-queue-mode", "x-queue-version"]),
    "quorum": Quorum(),
}
