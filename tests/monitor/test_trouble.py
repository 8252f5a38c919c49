"""What counts as trouble and what doesn't, on a clock of our own."""

import pytest

from amqp_server.management.monitor.model import Record, Suspects, Vitals, drain_time_s
from amqp_server.management.monitor.trouble import Detector, broker_trouble


def queue(messages=0, consumers=0, unacked=0, rates=None, **totals):
    stats = totals | {f"{event}_details": {"rate": rate} for event, rate in (rates or {}).items()}
    counts = {"messages_ready": messages - unacked, "messages_unacknowledged": unacked}
    fields = {"vhost": "/", "name": "q", "messages": messages, "consumers": consumers}
    return Record(fields | counts | {"message_stats": stats})


def full_consumer(queue_deliveries, channel_deliveries):
    fields = {"queue": {"vhost": "/", "name": "q"}, "consumer_tag": "c", "prefetch_count": 1}
    counts = {"queue_deliveries": queue_deliveries, "channel_deliveries": channel_deliveries}
    return Record(fields | counts)


def tags_after(readings, step_s=5):
    detector = Detector()
    found = [detector.examine(reading, step * step_s) for step, reading in enumerate(readings)]
    return [trouble.tag for trouble in found[-1]]


LOOP = {"redeliver": 20}
QUEUE_STORIES = {
    "growing alone": ([queue(1), queue(2)], ["no consumer"]),
    "a still backlog": ([queue(9), queue(9)], []),
    "growth long ago": ([queue(1), *[queue(2)] * 8], []),
    "growing with a consumer": ([queue(1, 1), queue(9, 1)], []),
    "its consumer has only just left": ([queue(1, 1), queue(9)], []),
    "polled with get": ([queue(1), queue(9, rates={"deliver_get": 3})], []),
    "a loop": ([queue(1, 1), queue(1, 1, rates=LOOP, redeliver=100)], ["looping"]),
    "a loop that ended": ([queue(1, 1), queue(1, 1, redeliver=100)], []),
    "redelivered once": ([queue(99, 1), queue(9, 1, 9, LOOP, redeliver=99, ack=90)], []),
}


@pytest.mark.parametrize("story", QUEUE_STORIES)
def test_a_queue_is_in_trouble_only_for_a_bad_trend(story):
    readings, tags = QUEUE_STORIES[story]
    assert tags_after([Suspects([reading]) for reading in readings]) == tags


CONSUMER_STORIES = {
    "nothing moves": ([(1, 1)] * 3, ["stuck"]),
    "not for long": ([(1, 1)] * 2, []),
    "busy": ([(1, 1), (2, 2), (3, 3)], []),
    "busy, on a channel not looked at": ([(1, None), (2, None), (3, None)], []),
    "while its queue's other consumers work": ([(1, 1), (2, 1), (3, 1)], ["stuck"]),
    "while its channel's other consumers work": ([(1, 1), (1, 2), (1, 3)], ["stuck"]),
}


@pytest.mark.parametrize("story", CONSUMER_STORIES)
def test_a_full_consumer_is_stuck_only_if_it_gets_nothing_done(story):
    readings, tags = CONSUMER_STORIES[story]
    assert tags_after([Suspects([], [full_consumer(*counts)]) for counts in readings]) == tags


def test_alarms_and_recent_unroutable_publishes_are_trouble():
    publishes = [("shop", "new", 99_000), ("shop", "older", 98_000), ("forgotten", "k", 1_000)]
    vitals = Vitals(
        Record({"now_ms": 100_000}),
        [Record({"name": "a", "mem_alarm": True}), Record({"name": "b", "running": True})],
        [Record({"exchange": e, "routing_key": key, "time_ms": at}) for e, key, at in publishes],
    )
    assert [f"{trouble.subject} {trouble.sentence}" for trouble in broker_trouble(vitals)] == [
        "a is short of memory: publishers are blocked",
        "shop dropped unroutable publishes, last with key 'new'",
    ]


def test_time_to_drain_counts_only_messages_that_leave_for_good():
    assert drain_time_s(queue(100, rates={"deliver_get": 35, "publish": 10, "redeliver": 5})) == 5
    assert drain_time_s(queue(100, rates={"deliver_get": 10, "publish": 10})) is None
