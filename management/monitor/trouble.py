"""Say in words what is going wrong, from successive readings. No I/O happens here.

Trouble is a trend, not a state: a backlog is fine unless it grows with no one to take it, and a
consumer at its prefetch limit is only busy unless it stays there without getting anything done.
"""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from amqp_server.management.monitor import words
from amqp_server.management.monitor.model import Record, Suspects, Vitals
from amqp_server.management.monitor.palette import BAD, WARNING
from amqp_server.management.text import printable

TREND_S = 30
STUCK_S = 10
RECENT_S = 60
FEWEST_REDELIVERIES = 3

_DAMAGE_ADVICE = (
    "Stop the broker, and put the file that its log names back from a backup, or run "
    "`amqp-server data repair` to give those messages up."
)
_READ_ADVICE = (
    "Nothing is lost, and the broker keeps trying. Check the disk and `ulimit -n`. For a sector "
    "that stays bad, see `amqp-server data repair --help`."
)


@dataclass(frozen=True)
class Trouble:
    subject: str
    sentence: str
    advice: str
    tag: str = ""
    severe: bool = False
    queue: tuple[str, str] | None = None

    @property
    def colour(self) -> str:
        return BAD if self.severe else WARNING


class Detector:
    def __init__(self) -> None:
        self._readings: dict[tuple[Any, ...], deque[tuple[float, Record]]] = {}
        self._still_since: dict[tuple[Any, ...], float] = {}

    def examine(self, suspects: Suspects, now_s: float) -> list[Trouble]:
        """Take in a reading, and forget whatever is no longer in it."""
        found = list(self._stuck(suspects.full_consumers, now_s))
        self._readings = {q.key: self._readings.get(q.key, deque()) for q in suspects.queues}
        for queue in suspects.queues:
            readings = self._readings[queue.key]
            if readings and _place(readings[-1][1]) != _place(queue):
                readings.clear()  # each node has its own counters
            readings.append((now_s, queue))
            while len(readings) > 2 and readings[0][0] < now_s - TREND_S:
                readings.popleft()
            found += _lacking(queue)
            found += [_about(queue, *each, severe=True) for each in _storage_problems(queue)]
            found += _looping(readings[0][1], queue)
            found += _growing([reading for _, reading in readings])
        return found

    def _stuck(self, consumers: list[Record], now_s: float) -> Iterator[Trouble]:
        """Find consumers that stay at their prefetch limit without settling anything.

        If one had settled a message, its queue and its channel would both have delivered another.
        """
        before, self._still_since = self._still_since, {}
        for consumer in consumers:
            identity = consumer.raw("channel_details.name"), consumer.raw("consumer_tag")
            marks = [
                (*identity, counter, consumer.raw(counter))
                for counter in ("queue_deliveries", "channel_deliveries")
                if consumer.raw(counter) is not None
            ]
            since = {mark: before.get(mark, now_s) for mark in marks}
            self._still_since |= since
            still_s = now_s - min(since.values(), default=now_s)
            if still_s >= STUCK_S:
                yield _stuck_consumer(consumer, still_s)


def _about(queue: Record, tag: str, sentence: str, advice: str, severe: bool = False) -> Trouble:
    address = queue.raw("vhost"), queue.raw("name")
    return Trouble(queue.label(), sentence, advice, tag, severe, address)


def _stuck_consumer(consumer: Record, still_s: float) -> Trouble:
    limit = words.count(consumer.number("prefetch_count"))
    return _about(
        Record(consumer.raw("queue")),
        "stuck",
        f"has a consumer stuck at its prefetch limit of {limit} for {words.duration(still_s)}",
        f"{consumer.text('consumer_tag')} on {consumer.text('channel_details.name')} is hung, slow "
        "or not acknowledging. Closing its connection requeues what it holds.",
    )


def _place(queue: Record) -> tuple[str, bool]:
    return queue.text("node"), queue.has_figures


def _lacking(queue: Record) -> Iterator[Trouble]:
    if queue.raw("state") == "down":
        advice = "Start that node, or go on with another's copy: `amqp-server cluster promote`."
        if "cluster promote" in queue.text("reason"):
            advice = "Start all nodes, and promote the one whose copy is the most recent."
        yield _about(queue, "down", f"is down: {queue.text('reason')}", advice, severe=True)
    elif queue.raw("state") == "minority":
        sentence = f"can't confirm: {queue.text('reason')}"
        advice = "Start the nodes that are down."
        yield _about(queue, "no quorum", sentence, advice, severe=True)
    elif missing := queue.number("copies_missing"):
        wanted = queue.number("copies_wanted")
        advice = "Start the nodes that are down, or add one."
        if queue.raw("syncing"):
            advice = "A mirror is catching up, while the queue carries on."
        yield _about(queue, "few copies", f"has {wanted - missing} of {wanted} copies", advice)


def _storage_problems(record: Record) -> Iterator[tuple[str, str, str]]:
    """A tag, a sentence and advice for each storage problem of a queue or a node."""
    if damaged := record.number("messages_damaged"):
        yield "damaged", f"has {words.count(damaged)} damaged messages set aside", _DAMAGE_ADVICE
    if record.raw("read_error"):
        yield "unreadable", record.text("read_error"), _READ_ADVICE


def _growing(readings: list[Record]) -> Iterator[Trouble]:
    queue = readings[-1]
    unattended = [
        reading.number("messages") for reading in readings if not reading.raw("consumers")
    ]
    if not queue.raw("consumers") and queue.number("messages") > min(unattended):
        sentence = f"is growing with no consumer: {words.count(queue.number('messages'))} waiting"
        if not queue.rate("deliver_get"):  # Someone may be polling it with basic.get.
            advice = "Start a consumer, or bound the queue with a max-length or message-ttl policy."
            yield _about(queue, "no consumer", sentence, advice)


def _looping(earlier: Record, queue: Record) -> Iterator[Trouble]:
    """Find a redelivery loop: more redeliveries than acks and held messages can account for."""
    redelivered, acked = (
        queue.number(path) - earlier.number(path)
        for path in ("message_stats.redeliver", "message_stats.ack")
    )
    unexplained = redelivered - acked - queue.number("messages_unacknowledged")
    if queue.rate("redeliver") and unexplained >= FEWEST_REDELIVERIES:
        sentence = f"is in a redelivery loop: {words.rate(queue.rate('redeliver'))}/s come back"
        advice = "A consumer requeues what it can't handle. Reject it to a dead-letter exchange."
        yield _about(queue, "looping", sentence, advice, severe=True)


def broker_trouble(vitals: Vitals) -> list[Trouble]:
    return [*_alarms(vitals.nodes), *_unroutable(vitals)]


def _alarms(nodes: list[Record]) -> Iterator[Trouble]:
    for node in nodes:
        name = node.text("name")
        if node.raw("running") is False:
            yield Trouble(name, "is down", "Start it, or read its log.", severe=True)
        if node.raw("etcd_trouble"):
            advice = f"Declares and failovers wait for it. {node.text('etcd_trouble')}"
            yield Trouble(name, "can't use etcd", advice, severe=True)
        if node.raw("disk_trouble"):
            advice = f"Check or replace it: {node.text('disk_trouble')}."
            yield Trouble(name, "has a slow or failing disk", advice, severe=True)
        for _, sentence, advice in _storage_problems(node):
            yield Trouble(name, sentence, advice, severe=True)
        if unlinked := node.raw("partitions"):
            sentence = f"has no link to {printable(', '.join(unlinked))}"
            yield Trouble(name, sentence, "Check the network between them, and read its log.")
        for alarm, resource in (("mem_alarm", "memory"), ("disk_free_alarm", "disk space")):
            if node.raw(alarm):
                sentence = f"is short of {resource}: publishers are blocked"
                advice = f"Consumers are still served. Drain or purge queues, or add {resource}."
                yield Trouble(name, sentence, advice, severe=True)


def _unroutable(vitals: Vitals) -> Iterator[Trouble]:
    recent = [r for r in vitals.unroutable if vitals.age_s(r.number("time_ms")) < RECENT_S]
    latest = {(r.raw("vhost"), r.raw("exchange")): r for r in reversed(recent)}
    for address, _ in Counter((r.raw("vhost"), r.raw("exchange")) for r in recent).most_common():
        publish = latest[address]
        fate = "returned" if publish.raw("returned") else "dropped"
        yield Trouble(
            publish.label("exchange") if publish.raw("exchange") else "The default exchange",
            f"{fate} unroutable publishes, last with key '{publish.text('routing_key')}'",
            f"No queue is bound for that key. It came from {publish.text('sender')}.",
        )
