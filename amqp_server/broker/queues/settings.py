"""How a queue behaves, given its arguments and its policy.

Where both set a number the smaller counts, and otherwise the argument does, as in RabbitMQ.
As there too, a quorum queue's overflow is the exception: its policy's counts.
"""

# Compiled with mypyc.

from __future__ import annotations

from typing import TYPE_CHECKING, Final

from amqp_server.broker.arguments import RETRY_TYPE
from amqp_server.wire.properties import MAX_TTL_MS
from amqp_server.wire.tables import to_bytes

if TYPE_CHECKING:
    from amqp_server.broker.queues.types import QueueType

UNLIMITED: Final = 1 << 60
_DEFAULT_RETRY_MS: Final = 1000


def ack_timeout_ms(value: object) -> int:
    """Any value may be declared, and all but a positive whole number mean no timeout."""
    if isinstance(value, bool) or not isinstance(value, int):
        return UNLIMITED
    return value if 0 < value <= MAX_TTL_MS else UNLIMITED


class QueueSettings:
    def __init__(self, queue_type: QueueType, arguments: dict[str, object]) -> None:
        self.single_active_consumer = arguments.get("x-single-active-consumer") is True
        self._queue_type = queue_type
        self._arguments = arguments
        self.apply({})

    def apply(self, policy: dict[str, object]) -> None:
        """The queue's parts share this object, so they all see the change."""
        self._policy = policy
        self._has_retry_type = RETRY_TYPE in self._arguments or "delayed-retry-type" in policy
        self.ttl_ms = self._number("message-ttl")
        self.expires_ms = self._number("expires")
        self.max_length = self._number("max-length")
        self.max_bytes = self._number("max-length-bytes")
        self.is_limited = min(self.max_length, self.max_bytes) < UNLIMITED
        self.overflow = self._text("overflow") or "drop-head"
        self.dead_letter_exchange = self._text("dead-letter-exchange")
        key = self._text("dead-letter-routing-key")
        self.dead_letter_key = None if key is None else to_bytes(key)
        self.keeps_dead_letters = (
            self._text("dead-letter-strategy") == "at-least-once" and self.overflow != "drop-head"
        )
        self.delivery_limit = self._number("delivery-limit")
        self.counts_returns = self._queue_type.counts_returns or self._has_retry_type
        self.retry_type = self._text("delayed-retry-type") or "disabled"
        self.retry_min_ms = self._number("delayed-retry-min") % UNLIMITED or _DEFAULT_RETRY_MS
        self.retry_max_ms = self._number("delayed-retry-max")
        self.consumer_timeout_ms = min(map(ack_timeout_ms, self._values("consumer-timeout")))
        self.max_priority = self._number("max-priority") % UNLIMITED

    def _values(self, key: str) -> list[object]:
        """What the arguments and the policy say, in that order."""
        counts = self._queue_type.takes("x-" + key, self._has_retry_type)
        return [self._arguments.get("x-" + key), self._policy.get(key) if counts else None]

    def _number(self, key: str) -> int:
        """A negative number is no limit."""
        return min([UNLIMITED] + [n for n in self._values(key) if isinstance(n, int) and n >= 0])

    def _text(self, key: str) -> str | None:
        texts = [value for value in self._values(key) if isinstance(value, str)]
        if key == "overflow" and self._queue_type.prefers_policy_overflow:
            texts.reverse()
        return texts[0] if texts else None

    def retry_delay_ms(self, returns: int, failed: bool) -> int:
        """How long a message waits when it comes back for that time; 0 if it doesn't."""
        if self.retry_type in ("all", "failed" if failed else "returned"):
            return min(self.retry_min_ms * returns, self.retry_max_ms, MAX_TTL_MS)
        return 0
