"""One request, or one message, that touches very many messages."""

from pika import spec

from bystander.client import KIB, NUMBER, expect, messages, number_of, until
from bystander.definitions import bindings, dead_letters_to, names, queues
from bystander.event import BINDING_BYTES, QUEUE_BYTES, UNACKED_BYTES, event
from support.load import message_frames, with_priority

_FANOUT_WIDTH = 5000
_FANOUT_DEPTH = 1000
_BLOCKED_FOR_GOOD_S = 15  # a publisher that waits so long has met an alarm that stays


def _backlog(trial, count, **options):
    trial.client.declare("q", **options)
    trial.client.fill("q", count)
    return trial.client


def _held(trial, count, **options):
    client = _backlog(trial, count, **options)
    client.hold("q", count)
    return client


def _fanout(trial, width, arguments=None):
    queue_names = names(width)
    trial.define(
        queues=queues(queue_names, arguments), bindings=bindings("amq.fanout", queue_names)
    )
    return queue_names


def _first_number(trial, queue):
    found = trial.api.client.get(f"queues/%2F/{queue}/peek", params={"count": 1}).json()
    return [number_of(message["payload"]) for message in found.get("messages", [])]


@event(200_000)
def purge(trial, count):
    """A queue of N messages is purged."""
    client = _backlog(trial, count)
    with trial.measured():
        expect("purged", client.purge("q"), count)
    client.expect_count("q", 0)


@event(200_000)
def delete_queue(trial, count):
    """A queue of N messages is deleted."""
    client = _backlog(trial, count)
    with trial.measured():
        reply = client.call(spec.Queue.Delete(queue="q"), spec.Queue.DeleteOk)
    expect("deleted", reply.message_count, count)


@event(100_000)
def max_length(trial, count):
    """A policy cuts a queue of N messages down to one, and dead-letters the rest."""
    trial.client.declare("dead")
    client = _backlog(trial, count, arguments=dead_letters_to("dead"))
    with trial.measured():
        trial.api.put("policies", "/", "short", pattern="^q$", definition={"max-length": 1})
        client.wait_for("dead", count - 1)
    client.expect_first("q", count - 1)
    client.expect_first("dead", 0)


@event(10_000)
def dead_letter_cycle(trial, count):
    """Two full queues of N messages dead-letter into each other, set off by one more."""
    client = trial.client
    client.declare("a", arguments=dead_letters_to("b") | {"x-max-length": count})
    client.declare("b", arguments=dead_letters_to("a") | {"x-max-length": count})
    client.fill("a", count)
    client.fill("b", count, first=count)
    with trial.measured():
        client.fill("a", 1, first=2 * count)
        # They change places, until message 0 would return to where it died, and is dropped.
        until(lambda: _first_number(trial, "b") == [1])
    client.expect_count("a", count)
    client.expect_count("b", count)
    client.expect_first("a", count)


@event(50_000)
def move(trial, count):
    """N messages are moved to another queue."""
    client = _backlog(trial, count)
    client.declare("target")
    with trial.measured():
        request = {"to": "target"}
        while cursor := trial.api.post("queues", "/", "q", "move", **request).json()["cursor"]:
            request["cursor"] = cursor
    client.expect_count("q", 0)
    client.expect_count("target", count)
    client.expect_first("target", 0)


@event(10_000)
def commit(trial, count):
    """A transaction of N publishes is committed."""
    client = trial.client
    client.declare("q")
    client.call(spec.Tx.Select(), spec.Tx.SelectOk)
    client.write_all(messages("q", range(count)))
    client.expect_count("q", 0)
    with trial.measured():
        client.call(spec.Tx.Commit(), spec.Tx.CommitOk)
    client.expect_count("q", count)
    client.expect_first("q", 0)


@event(4000, needs_bytes=UNACKED_BYTES)
def commit_rejects(trial, count):
    """A transaction that rejects N messages of 4 KiB is committed, which dead-letters them."""
    client = trial.client
    client.declare("dead")
    client.declare("q", arguments=dead_letters_to("dead"))
    client.fill("q", count, 4 * KIB)
    client.hold("q", count)
    client.call(spec.Tx.Select(), spec.Tx.SelectOk)
    with trial.measured():
        client.send(spec.Basic.Nack(0, multiple=True, requeue=False))
        client.call(spec.Tx.Commit(), spec.Tx.CommitOk)
        client.wait_for("dead", count)
    client.expect_first("dead", 0)


@event(40_000, needs_bytes=UNACKED_BYTES)
def requeue(trial, count):
    """A channel closes with N messages unacknowledged."""
    client = _held(trial, count)
    with trial.measured():
        client.sync()
        client.wait_for("q", count)
    client.expect_first("q", 0)


@event(40_000, needs_bytes=UNACKED_BYTES)
def multiple_ack(trial, count):
    """One ack settles N messages."""
    client = _held(trial, count)
    with trial.measured():
        client.send(spec.Basic.Ack(0, multiple=True))
        client.sync()
    trial.expect_messages(0)


@event(5000, needs_bytes=QUEUE_BYTES + BINDING_BYTES)
def wide_fanout(trial, width):
    """20 messages are published to a fanout of N queues."""
    _fanout(trial, width)
    with trial.measured():
        trial.client.fill("", 20, exchange="amq.fanout")
    trial.expect_messages(20 * width)


@event(1000, patience=3)
def nack_into_fanout(trial, count):
    """N messages are nacked into a fanout of 5,000 queues, which keep the last 1,000.

    Without that bound, the copies at ten times the size would take about 10 GB of disk.
    """
    kept = min(count, _FANOUT_DEPTH)
    queue_names = _fanout(trial, _FANOUT_WIDTH, {"x-max-length": kept} if kept < count else None)
    client = _held(trial, count, arguments={"x-dead-letter-exchange": "amq.fanout"})
    with trial.measured():
        client.send(spec.Basic.Nack(0, multiple=True, requeue=False))
        for name in queue_names[0], queue_names[-1]:
            client.wait_for(name, kept)
            until(lambda name=name: _first_number(trial, name) == [count - kept])
        client.sync()
    trial.expect_messages(kept * _FANOUT_WIDTH)


@event(650, needs_bytes=QUEUE_BYTES)
def priorities(trial, count):
    """N queues each see all of 255 priorities once, and are emptied."""
    publisher, consumer = trial.client, trial.connect()
    queue_names = [f"{number:0{len(NUMBER)}}" for number in range(count)]
    trial.define(queues=queues(queue_names, {"x-max-priority": 255}))
    burst = b"".join(message_frames(NUMBER, b"x", with_priority(each)) for each in range(255))
    publisher.socket.settimeout(_BLOCKED_FOR_GOOD_S)
    with trial.measured():
        for name in queue_names:
            publisher.write(burst.replace(NUMBER, name.encode()))
            publisher.expect_count(name, 255)
            consumer.consume(name, no_ack=True, consumer_tag=name)
            expect("delivered", len(list(consumer.bodies(255))), 255)
            consumer.call(spec.Basic.Cancel(name), spec.Basic.CancelOk)
    trial.expect_messages(0)
    expect("an alarm is up", trial.has_alarm(), False)
