"""Many messages fall due together."""

import itertools
import random
import time
from contextlib import contextmanager

from pika import spec

from bystander.client import KIB, NUMBER, SMALL, expect, filled_in, until
from bystander.definitions import bindings, dead_letters_to, exchange, queues
from bystander.event import UNACKED_BYTES, event
from support.load import message_frames
from support.raw import long_string, short_string, table

_EXPIRING = b"\x11\x00\x02" + short_string(NUMBER)
_DELAYED = b"\x30\x00" + table((b"x-delay", b"S" + long_string(NUMBER))) + b"\x02"
_BATCH = 1000
_SPREAD_MS = 2000
_HOUR_MS = 3_600_000
_HEAD_START_S = 0.2


@contextmanager
def _falling_due(trial, frames, count, offsets_ms):
    """Publish messages that fall due at those offsets from one moment, and measure from then.

    The moment is chosen from a guess at the rate of publishing. If that was too hopeful, the last
    messages are published during the event.
    """
    client, offsets_ms = trial.client, itertools.islice(offsets_ms, count)
    due_at = time.monotonic() + 0.5 + count * (1 / 220_000 + len(frames) / 130e6)
    starts_at = due_at - _HEAD_START_S

    def publish_batch():
        left_ms = max(1, round((due_at - time.monotonic()) * 1000))
        waits_ms = [left_ms + each for each in itertools.islice(offsets_ms, _BATCH)]
        client.write(*filled_in(frames, waits_ms))
        return len(waits_ms)

    early = 0
    while early < count and time.monotonic() < starts_at:
        early += publish_batch()
    time.sleep(max(0, starts_at - time.monotonic()))
    if early < count:
        trial.remark(f"{count - early:,} were published during the event")
    with trial.measured():
        while publish_batch():
            pass
        time.sleep(max(0, due_at - time.monotonic()))
        client.sync()
        yield


def _expiring(trial, count, offsets_ms, size_bytes=SMALL):
    trial.client.declare("dead")
    trial.client.declare("q", arguments=dead_letters_to("dead"))
    frames = message_frames("q", bytes(size_bytes), _EXPIRING)
    return _falling_due(trial, frames, count, offsets_ms)


def _delayed(trial, count, offsets_ms, size_bytes=SMALL):
    later = exchange("later", "x-delayed-message") | {"arguments": {"x-delayed-type": "direct"}}
    trial.define(exchanges=[later], queues=queues(["q"]), bindings=bindings("later", ["q"]))
    frames = message_frames("q", bytes(size_bytes), _DELAYED, "later")
    return _falling_due(trial, frames, count, offsets_ms)


def _random_offsets_ms():
    generator = random.Random(0)
    while True:
        yield int(generator.random() * _SPREAD_MS)


@event(100_000)
def expiry(trial, count):
    """N messages expire together, and are dropped."""
    trial.client.declare("q")
    frames = message_frames("q", bytes(SMALL), _EXPIRING)
    with _falling_due(trial, frames, count, itertools.repeat(0)):
        trial.client.wait_for("q", 0)


@event(500_000, patience=2)
def get_during_expiry(trial, count):
    """One `basic.get` comes while N expired messages are being dead-lettered."""
    client = trial.client
    with _expiring(trial, count, itertools.repeat(0)):
        client.publish("q", b"alive")
        until(lambda: client.count("dead"))
        # Only the last few can still be alive, since the broker read them a little late.
        fetched = 0
        while client.get("q")[1].pieces != [b"alive"]:
            fetched += 1
        client.wait_for("dead", count - fetched)
    client.expect_count("q", 0)


@event(50_000)
def random_expiry(trial, count):
    """In a paged backlog of N messages of 1 KiB with random TTLs, one in 50 expires."""
    offsets_ms = (
        offset_ms + _HOUR_MS * bool(number % 50)
        for number, offset_ms in enumerate(_random_offsets_ms())
    )
    expiring = len(range(0, count, 50))
    with _expiring(trial, count, offsets_ms, KIB):
        trial.client.wait_for("dead", expiring)
    trial.client.expect_count("q", count - expiring)


@event(100_000)
def delays_in_order(trial, count):
    """N delayed messages fall due together."""
    with _delayed(trial, count, itertools.repeat(0)):
        trial.client.wait_for("q", count)
    expect("still delayed", trial.api.get("exchanges", "/", "later")["messages_delayed"], 0)


@event(20_000)
def delays_at_random(trial, count):
    """N delayed messages of 1 KiB fall due in random order, within 2 s."""
    with _delayed(trial, count, _random_offsets_ms(), KIB):
        trial.client.wait_for("q", count)
    expect("still delayed", trial.api.get("exchanges", "/", "later")["messages_delayed"], 0)


@event(40_000, needs_bytes=UNACKED_BYTES)
def retries(trial, count):
    """One nack returns N messages, which wait 1 s for their retry."""
    client = trial.client
    client.declare("q", arguments={"x-delayed-retry-type": "all", "x-delayed-retry-min": 1000})
    client.fill("q", count)
    client.hold("q", count)
    with trial.measured():
        client.send(spec.Basic.Nack(0, multiple=True, requeue=True))
        client.wait_for("q", count)
    client.expect_first("q", 0)
