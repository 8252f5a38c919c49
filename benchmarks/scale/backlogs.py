"""Millions of waiting messages: memory, restart and disk."""

import os
import signal
import time
from contextlib import suppress

from figures import cpu_s, peak_mb
from pika import spec

from support.load import MB, PERSISTENT, LoadClient, data_bytes, message_frames, with_priority
from support.raw import NO_PROPERTIES
from support.waiting import wait_until

MESSAGES = 5_000_000
BODY = os.urandom(1024)
MEMORY_MB = 150
RESTART_S = 2
PEAK = "peak resident memory"
RESTART = "restart after {}, to the first message"
STOPS = {"kill -9": signal.SIGKILL, "a clean stop": signal.SIGTERM}


def _fill(broker, figures, messages, total):
    with LoadClient(broker.url) as client, figures.timed(f"publish {total:,} messages of 1 KiB"):
        client.repeat(messages, total)
        client.sync()
    figures.show("the broker's processor time", cpu_s(broker), "s")
    figures.show(PEAK, peak_mb(broker), "MB", MEMORY_MB)
    figures.show("data directory", data_bytes(broker) / MB, "MB")


def _restart(broker, figures, queue):
    for how, signal_number in STOPS.items():
        broker.stop(signal_number)
        label = RESTART.format(how)
        with figures.timed(label, RESTART_S), LoadClient(broker.start().url) as client:
            client.call(spec.Basic.Get(queue=queue), spec.Basic.GetOk)
        figures.show("processor time for that", cpu_s(broker), "s")
        figures.show(PEAK, peak_mb(broker), "MB", MEMORY_MB)


def _drain(broker, figures, queues, total):
    with LoadClient(broker.url) as client, figures.timed("consume and acknowledge them"):
        size_bytes = sum(client.drain(queue, client.count(queue)) for queue in queues)
    assert size_bytes == total * len(BODY), f"{size_bytes // len(BODY)} of {total} came back"
    figures.show(PEAK, peak_mb(broker), "MB", MEMORY_MB)
    wait_until(lambda: data_bytes(broker) < 10 * MB, 60)
    figures.show("data directory afterwards", data_bytes(broker) / MB, "MB")


def _run(broker, figures, scale, queues, properties, arguments=None):
    total = int(MESSAGES * scale)
    with LoadClient(broker.url) as client:
        for queue in queues:
            client.declare(queue, arguments=arguments)
    messages = [message_frames(queue, BODY, each) for queue in queues for each in properties]
    _fill(broker, figures, messages, total)
    restarts = ""
    if NO_PROPERTIES not in properties:
        _restart(broker, figures, queues[0])
        killed_s, stopped_s = (figures.last(RESTART.format(how)) for how in STOPS)
        restarts = f"; restarts in {killed_s:.1f} s after `kill -9`, {stopped_s:.1f} s after a stop"
    _drain(broker, figures, queues, total)
    return f"{max(figures.values[PEAK]):.0f} MB{restarts}"


def one_queue(broker, figures, scale, persistent=True):
    return _run(broker, figures, scale, ["q"], [PERSISTENT if persistent else NO_PROPERTIES])


def priorities(broker, figures, scale):
    properties = [with_priority(priority) for priority in range(10)]
    return _run(broker, figures, scale, ["q"], properties, {"x-max-priority": 9})


def many_queues(broker, figures, scale):
    return _run(broker, figures, scale, [f"q{number}" for number in range(1000)], [PERSISTENT])


def no_acks(broker, figures, scale):
    """A consumer with no prefetch limit takes all that it is given, and then vanishes."""
    total = int(1_000_000 * scale)
    with LoadClient(broker.url) as client:
        client.declare("q")
        _fill(broker, figures, [message_frames("q", BODY, PERSISTENT)], total)
        greedy = LoadClient(broker.url)
        greedy.consume("q")
        greedy.socket.settimeout(2)
        with suppress(TimeoutError):
            sum(1 for _ in greedy.bodies(total))
        given = figures.show("deliveries that it was given", total - client.count("q"))
        memory_mb = figures.show(PEAK, peak_mb(broker), "MB")
        greedy.close()
        wait_until(lambda: client.count("q") == total)
    return f"It is given {given:,}. {memory_mb:.0f} MB"


def offline_subscriber(broker, figures, scale):
    """One message in a thousand is also for a queue that nobody reads."""
    rounds, burst, most_bytes = max(1, int(40 * scale)), 100_000, 0
    messages = [message_frames("common", BODY, PERSISTENT, "amq.topic")] * 999
    messages.append(message_frames("rare", BODY, PERSISTENT, "amq.topic"))
    with LoadClient(broker.url) as client:
        for queue, key in ("busy", "#"), ("offline", "rare"):
            client.declare(queue)
            client.call(spec.Queue.Bind(0, queue, "amq.topic", key), spec.Queue.BindOk)
        for _ in range(rounds):
            client.repeat(messages, burst)
            client.sync()
            most_bytes = max(most_bytes, data_bytes(broker))
            client.drain("busy", burst)
        figures.show("through the busy queue, 100 MB at a time", rounds * burst * 1024 / MB, "MB")
        figures.show("waiting for the subscriber", client.count("offline") * 1024 / MB, "MB")
    most_mb = figures.show("data directory at its largest", most_bytes / MB, "MB", 500)
    time.sleep(3)
    last_mb = figures.show("data directory 3 s later", data_bytes(broker) / MB, "MB", 50)
    return f"The data directory peaks at {most_mb:.0f} MB, and ends at {last_mb:.0f} MB"
