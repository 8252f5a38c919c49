"""Events that are mostly work for the disk."""

import math
import threading
import time
from contextlib import suppress

import httpx
from pika import spec

from bystander.client import KIB, expect, messages, number_of, until
from bystander.definitions import names, queues
from bystander.event import MIB, QUEUE_BYTES, event
from support.load import data_bytes

_HANG_S = 7
_ALARM_WITHIN_S = 6
_DRAIN_TARGET = 100_000  # messages a second


def _force_checkpoint(trial):
    """Fill the journal with messages that are gone, until the snapshot has been replaced."""
    client, snapshot = trial.client, trial.broker.data_dir / "snapshot"

    def written_ns():
        return snapshot.stat().st_mtime_ns if snapshot.exists() else None

    before_ns = written_ns()
    client.declare("scratch")
    while written_ns() == before_ns:
        client.fill("scratch", 256, 16 * KIB)
        client.purge("scratch")


@event(1000, needs_bytes=QUEUE_BYTES)
def checkpoint_queues(trial, count):
    """N queues get one message each, and are checkpointed."""
    client, queue_names = trial.client, names(count)
    trial.define(queues=queues(queue_names))
    frames = [frames for name in queue_names for frames in messages(name, [0])]
    with trial.measured():
        client.write_all(frames)
        _force_checkpoint(trial)
    trial.expect_messages(count)


@event(500_000)
def checkpoint_backlog(trial, count):
    """A checkpoint is made beside a backlog of N small messages."""
    trial.client.declare("q")
    trial.client.fill("q", count)
    with trial.measured():
        _force_checkpoint(trial)
    trial.client.expect_count("q", count)


@event(100_000)
def page_out(trial, count):
    """N persistent messages of 1 KiB are published at full speed, and paged out."""
    trial.client.declare("q")
    with trial.measured():
        trial.client.fill("q", count, KIB)
    trial.client.expect_count("q", count)
    trial.remark(f"{count / trial.result.took_s:,.0f} messages/s")


@event(100_000)
def cold_drain(trial, count):
    """After a restart, N messages of 1 KiB are consumed and acknowledged."""
    trial.client.declare("q")
    trial.client.fill("q", count, KIB)
    trial.restart()
    client = trial.client
    with trial.measured():
        client.consume("q", 2000)
        numbers = [number_of(body) for body in client.bodies(count, 500)]
        client.sync()
    expect("all came in order", numbers == list(range(count)), True)
    client.expect_count("q", 0)
    trial.remark(f"{count / trial.result.took_s:,.0f} messages/s, of a target of {_DRAIN_TARGET:,}")


@event(100_000)
def compaction(trial, count):
    """Three quarters of N messages of 1 KiB are purged, and the rest are compacted."""
    client, queue_names, share = trial.client, names(4), count // 4 + 1
    trial.define(queues=queues(queue_names))
    rounds = zip(*(messages(name, range(share), KIB) for name in queue_names), strict=True)
    client.write_all(map(b"".join, rounds))
    client.sync()
    with trial.measured():
        for name in queue_names[1:]:
            client.purge(name)
        while data_bytes(trial.broker) > count * KIB // 2 + 20 * MIB:
            _force_checkpoint(trial)  # each copies only so much
    client.expect_count("q0", share)
    client.expect_first("q0", 0)


def _in_background(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _release(disk):
    time.sleep(_HANG_S)
    disk.set(hang=False)


def _visit(trial):
    """A client that stores nothing connects, uses a queue and closes."""
    client = trial.connect()
    client.declare("visitor", durable=False, exclusive=True)
    client.publish("visitor", b"hello")
    expect("the visitor's message", client.get("visitor")[1].pieces, [b"hello"])
    client.call(spec.Connection.Close(200, "", 0, 0), spec.Connection.CloseOk, 0)


def _seconds_to_alarm(trial, hung_at):
    while trial.disk.hung_calls:
        with suppress(httpx.TimeoutException):
            if trial.has_alarm():
                return time.monotonic() - hung_at
        time.sleep(0.05)
    return None


@event(50_000, hangs_disk=True)
def hung_disk(trial, count):
    """The disk hangs for 7 s, while N messages of 1 KiB are published and as many read."""
    writer, reader = trial.client, trial.connect()
    trial.define(queues=queues(["written", "read"]))
    writer.fill("read", count, KIB)
    with trial.measured():
        trial.disk.set(hang=True)
        _in_background(_release, trial.disk)
        writing = _in_background(writer.fill, "written", count, KIB)
        reading = _in_background(reader.drain, "read", count)
        until(lambda: trial.disk.hung_calls)
        hung_at = time.monotonic()
        _visit(trial)
        was_served = trial.disk.hung_calls > 0
        alarm_s = _seconds_to_alarm(trial, hung_at)
        writing.join()
        reading.join()
    trial.remark("no alarm" if alarm_s is None else f"the alarm showed after {alarm_s:.1f} s")
    assert was_served, "a new client had to wait for the disk"
    assert (alarm_s or math.inf) <= _ALARM_WITHIN_S, f"no alarm within {_ALARM_WITHIN_S} s"
    writer.expect_count("written", count)
    writer.expect_count("read", 0)
    until(lambda: not trial.has_alarm())
