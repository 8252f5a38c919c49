"""What the monitor asks the broker, and what it keeps of the answers."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from amqp_server.management.text import printable

HISTORY_LENGTH = 300


@dataclass
class Record:
    """One object from the API, read by dotted path. A missing field is empty, never an error."""

    fields: dict[str, Any] = field(default_factory=dict)

    def raw(self, path: str) -> Any:
        value: Any = self.fields
        for part in path.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return value

    def text(self, path: str) -> str:
        """The field as it is safe to show. Whatever is drawn comes through here."""
        value = self.raw(path)
        return "" if value is None else printable(str(value))

    def number(self, path: str) -> float:
        value = self.raw(path)
        return value if isinstance(value, int | float) else 0

    def rate(self, event: str) -> float:
        return self.number(rate_path(event))

    def records(self, path: str) -> list["Record"]:
        return [Record(fields) for fields in self.raw(path) or []]

    @property
    def has_figures(self) -> bool:
        """False for a queue or node that is down, whose missing figures must not be shown as 0."""
        return self.raw("state") not in ("down", "unreachable") and self.raw("running") is not False

    @property
    def key(self) -> tuple[Any, ...]:
        """What tells this object from the others in its list."""
        return tuple(self.fields.get(name) for name in ("vhost", "name", "queue", "time_ms"))

    def label(self, path: str = "name") -> str:
        """The name, with its vhost unless that is the default one."""
        vhost = self.text("vhost")
        return self.text(path) + ("" if vhost in ("", "/") else f" in {vhost}")


def rate_path(event: str) -> str:
    return f"message_stats.{event}_details.rate"


@dataclass(frozen=True)
class Query:
    """The part of a list that is wanted."""

    sort: str = ""
    descending: bool = False
    search: str = ""
    rows: range = range(0)


@dataclass
class RowPage:
    """Consecutive rows of a list of `total`, by their position in it."""

    rows: dict[int, Record] = field(default_factory=dict)
    total: int = 0


@dataclass
class Vitals:
    """The broker as a whole, at one moment."""

    overview: Record = field(default_factory=Record)
    nodes: list[Record] = field(default_factory=list)
    unroutable: list[Record] = field(default_factory=list)

    def age_s(self, time_ms: float) -> float:
        """Seconds since `time_ms`, by the broker's clock, which may differ from ours."""
        return max(0, self.overview.number("now_ms") - time_ms) / 1000


@dataclass
class Suspects:
    """The queues where trouble is likeliest, fullest first, and the consumers at their limit."""

    queues: list[Record] = field(default_factory=list)
    full_consumers: list[Record] = field(default_factory=list)


class History(deque[Record]):
    """The latest readings of one object, oldest first."""

    def __init__(self) -> None:
        super().__init__(maxlen=HISTORY_LENGTH)

    def series(self, path: str) -> list[float]:
        return [record.number(path) for record in self]


def drain_time_s(queue: Record) -> float | None:
    """How long the ready messages will last at the present rates. None if they aren't falling."""
    leaving = queue.rate("deliver_get") - queue.rate("redeliver") - queue.rate("publish")
    return queue.number("messages_ready") / leaving if leaving > 0 else None
