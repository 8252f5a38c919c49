"""The arguments and policy keys that queues know, and what each may be."""

from collections.abc import Callable
from dataclasses import dataclass

from amqp_server.wire.errors import precondition_failed
from amqp_server.wire.properties import MAX_TTL_MS

# Says what is wrong with a value, or None.
Check = Callable[[object], str | None]

APPLY_TO = ("all", "exchanges", "queues", "classic_queues", "quorum_queues", "streams")
RETRY_TYPE = "x-delayed-retry-type"
_MAX_COUNT = (1 << 63) - 1


def whole_number(low: int, high: int = _MAX_COUNT) -> Check:
    limits = f"from {low} to {high}" if high < _MAX_COUNT else f"of at least {low}"
    return lambda value: (
        None
        if type(value) is int and low <= value <= high
        else f"expected a whole number {limits}, not {value!r}"
    )


def one_of(*choices: str) -> Check:
    return lambda value: (
        None if value in choices else f"expected one of {', '.join(choices)}, not {value!r}"
    )


def short_text(value: object) -> str | None:
    if isinstance(value, str) and len(value.encode(errors="replace")) <= 255:
        return None
    return f"expected text of at most 255 bytes, not {value!r}"


def _flag(value: object) -> str | None:
    return None if isinstance(value, bool) else f"expected true or false, not {value!r}"


@dataclass(frozen=True)
class Argument:
    check: Check
    is_common: bool = True  # to all types of queue; otherwise a type lists it as its own
    compared: bool = True  # a redeclare must give the same value
    in_policies: bool = True  # under its name without the "x-"
    is_checked: bool = True  # in a declare too; if RabbitMQ doesn't, programs send all sorts


_LOCATOR = one_of("client-local", "balanced", "min-masters", "least-leaders", "random")

# The last seven tune RabbitMQ's storage and placement, and change nothing that a client sees.
ARGUMENTS = {
    "x-message-ttl": Argument(whole_number(0, MAX_TTL_MS)),
    "x-expires": Argument(whole_number(1, MAX_TTL_MS)),
    "x-max-length": Argument(whole_number(0)),
    "x-max-length-bytes": Argument(whole_number(0)),
    "x-overflow": Argument(one_of("drop-head", "reject-publish", "reject-publish-dlx")),
    "x-dead-letter-exchange": Argument(short_text),
    "x-dead-letter-routing-key": Argument(short_text),
    "x-dead-letter-strategy": Argument(one_of("at-most-once", "at-least-once"), is_common=False),
    "x-delivery-limit": Argument(whole_number(-_MAX_COUNT), is_common=False),
    RETRY_TYPE: Argument(one_of("disabled", "all", "failed", "returned")),
    "x-delayed-retry-min": Argument(whole_number(1, MAX_TTL_MS)),
    "x-delayed-retry-max": Argument(whole_number(1, MAX_TTL_MS)),
    "x-max-priority": Argument(whole_number(0, 255), is_common=False, in_policies=False),
    "x-single-active-consumer": Argument(_flag, in_policies=False),
    "x-consumer-timeout": Argument(whole_number(1, MAX_TTL_MS), compared=False, is_checked=False),
    "x-queue-mode": Argument(one_of("default", "lazy"), is_common=False),
    "x-queue-version": Argument(whole_number(1, 2), is_common=False),
    "x-max-in-memory-length": Argument(whole_number(0), is_common=False),
    "x-max-in-memory-bytes": Argument(whole_number(0), is_common=False),
    "x-quorum-initial-group-size": Argument(whole_number(1), is_common=False, in_policies=False),
    "x-queue-master-locator": Argument(_LOCATOR, is_checked=False),
    "x-queue-leader-locator": Argument(_LOCATOR),
}

# The arguments by which a queue drops messages. Where definitions are in doubt, it does without.
LIMITS = {"x-message-ttl", "x-expires", "x-max-length", "x-max-length-bytes", "x-delivery-limit"}

# RabbitMQ acts on these, so ignoring them would mislead.
_STREAM_PREFIXES = ("x-max-age", "x-stream-", "x-initial-cluster-size")

_CONSUMER_ARGUMENTS = {"x-priority": whole_number(-_MAX_COUNT - 1)}


def refuse_argument(name: str, subject: str, problem: str | None) -> None:
    if problem is not None:
        raise precondition_failed(f"invalid arg '{name}' for {subject}: {problem}")


def _unsupported(name: str) -> str | None:
    return "stream queues are not supported" if name.startswith(_STREAM_PREFIXES) else None


def check_values(values: dict[str, object], subject: str) -> None:
    """Refuse what no queue could be declared with."""
    for name, value in values.items():
        known = ARGUMENTS.get(name)
        problem = known.check(value) if known and known.is_checked else _unsupported(name)
        refuse_argument(name, subject, problem)
    if "x-dead-letter-routing-key" in values and "x-dead-letter-exchange" not in values:
        refuse_argument("x-dead-letter-routing-key", subject, "routing_key_but_no_dlx_defined")


def check_consumer_values(values: dict[str, object], subject: str) -> None:
    for name, value in values.items():
        check = _CONSUMER_ARGUMENTS.get(name)
        refuse_argument(name, subject, check(value) if check else _unsupported(name))


def check_equivalent(subject: str, name: str, received: object, current: object) -> None:
    if received != current:
        raise precondition_failed(
            f"inequivalent arg '{name}' for {subject}: "
            f"received {_quoted(received)} but current is {_quoted(current)}"
        )


def _quoted(value: object) -> str:
    if value is None:
        return "none"
    return f"'{str(value).lower() if isinstance(value, bool) else value}'"
