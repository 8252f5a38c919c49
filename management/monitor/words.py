"""Format numbers, sizes, times and settings, briefly enough for a column."""

import json
import time
from itertools import pairwise

from rich.filesize import decimal

from amqp_server.management.monitor.model import Record
from amqp_server.management.text import printable

_TIME_UNITS = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))


def count(value: float) -> str:
    for suffix, scale in (("T", 1e12), ("G", 1e9), ("M", 1e6)):
        if value >= scale:
            return f"{value / scale:.1f}{suffix}"
    return f"{value / 1e3:.0f}k" if round(value) >= 100_000 else f"{value:,.0f}"


def rate(value: float) -> str:
    return f"{value:.1f}" if 0 < value < 9.95 else count(value)


def size(size_bytes: float) -> str:
    return decimal(int(size_bytes))


def duration(seconds: float) -> str:
    """In its two largest units, like `3m07s`."""
    whole = int(seconds)
    for (unit, length), (minor, minor_length) in pairwise(_TIME_UNITS):
        if whole >= length:
            return f"{whole // length}{unit}{whole % length // minor_length:02}{minor}"
    return f"{whole}s" if whole else "<1s"


def plural(number: float, noun: str) -> str:
    return f"{count(number)} {noun}{'' if number == 1 else 's'}"


def settings(record: Record, path: str) -> str:
    """A table of arguments or a policy's definition, on one line."""
    pairs = (record.raw(path) or {}).items()
    return printable(", ".join(f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in pairs))


def exchange_name(record: Record, path: str = "name") -> str:
    return record.text(path) or "(default)"


def kind(record: Record, *flags: str) -> str:
    """The type and lifetime of a queue or an exchange, and those of `flags` that are set."""
    lifetime = "durable" if record.raw("durable") else "transient"
    present = [flag.replace("_", "-") for flag in flags if record.raw(flag)]
    return ", ".join([record.text("type"), lifetime, *present])


def moment(time_ms: float) -> str:
    """The date and time, in the local time zone."""
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(time_ms / 1000))
