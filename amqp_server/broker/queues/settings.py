"""How a queue behaves, given its arguments and its policy.

Where both set a number the smaller counts, and otherwise the argument does, as in RabbitMQ.
As there too, a quorum queue's overflow is the exception: its policy's counts.
"""

# Compiled with mypyc.

from __future__ import annotations

from typing import Final

from amqp_server.broker.arguments import RETRY_TYPE
from amqp_server.broker.queues.queue_type import QueueType
from amqp_server.wire.properties import MAX_TTL_MS
from amqp_server.wire.tables import to_bytes

UNLIMITED: Final = 1 << 60
_DEFAULT_RETRY_MS: Final = 1000


def ack_timeout_ms(value: object) -> int:
    """Any value may be declared, and all but a positive whole number mean no timeout."""
    if isinstance(value, bool) or not isinstance(value, int):
        return UNLIMITED
    return value if 0 < value <= MAX_TTL_MS else UNLIMITED


class _Sources:
    def __init__(
        self, queue_type: QueueType, arguments: dict[str, object], policy: dict[str, object]
    ) -> None:
        self._queue_type = queue_type
        self._arguments = arguments
        self._policy = policy
        self.has_retry_type = RETRY_TYPE in arguments or "delayed-retry-type" in policy

    def values(self, key: str) -> list[object]:
        counts = self._queue_type.takes("x-" + key, self.has_retry_type)
        return [self._arguments.get("x-" + key), self._policy.get(key) if counts else None]

    def number(self, key: str) -> int:
        """A negative number is no limit."""
        return min([UNLIMITED] + [n for n in self.values(key) if isinstance(n, int) and n >= 0])

    def text(self, key: str) -> str | None:
        texts = [value for value in self.values(key) if isinstance(value, str)]
        if key == "overflow" and self._queue_type.prefers_policy_overflow:
            texts.reverse()
        return texts[0] if texts else None


class QueueSettings:
    def __init__(self, queue_type: QueueType, arguments: dict[str, object]) -> None:
        self.single_active_consumer = arguments.get("x-single-active-consumer") is True
        self._queue_type = queue_type
        self._arguments = arguments
        self.apply({})

    def apply(self, policy: dict[str, object]) -> None:
        """The queue's parts share this object, so they all see the change."""
        sources = _Sources(self._queue_type, self._arguments, policy)
        self.ttl_ms = sources.number("message-ttl")
        self.expires_ms = sources.number("expires")
        self.max_length = sources.number("max-length")
        self.max_bytes = sources.number("max-length-bytes")
        self.is_limited = min(self.max_length, self.max_bytes) < UNLIMITED
        self.overflow = sources.text("overflow") or "drop-head"
        self.dead_letter_exchange = sources.text("dead-letter-exchange")
        key = sources.text("dead-letter-routing-key")
        self.dead_letter_key = None if key is None else to_bytes(key)
        self.keeps_dead_letters = (
            sources.text("dead-letter-strategy") == "at-least-once" and self.overflow != "drop-head"
        )
        self.delivery_limit = sources.number("delivery-limit")
        self.counts_returns = self._queue_type.counts_returns or sources.has_retry_type
        self.retry_type = sources.text("delayed-retry-type") or "disabled"
        self.retry_min_ms = sources.number("delayed-retry-min") % UNLIMITED or _DEFAULT_RETRY_MS
        self.retry_max_ms = sources.number("delayed-retry-max")
        self.consumer_timeout_ms = min(
            [ack_timeout_ms(value) for value in sources.values("consumer-timeout")]
        )
        self.max_priority = sources.number("max-priority") % UNLIMITED

    def retry_delay_ms(self, returns: int, failed: bool) -> int:
        """How long a message waits when it comes back for that time; 0 if it doesn't."""
        if self.retry_type in ("all", "failed" if failed else "returned"):
            return min(self.retry_min_ms * returns, self.retry_max_ms, MAX_TTL_MS)
        return 0
