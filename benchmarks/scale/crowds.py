"""Thousands of connections, queues and bindings."""

import resource
import time

from figures import cpu_s, peak_mb
from pika import spec

from support.load import LoadClient
from support.raw import HEARTBEAT, frame, method_frame

HEARTBEAT_S = 60


def _beat(clients):
    started = time.monotonic()
    for number, client in enumerate(clients):
        time.sleep(max(0, started + number / len(clients) * HEARTBEAT_S / 2 - time.monotonic()))
        client.write(frame(HEARTBEAT, 0, b""))


def connections(broker, figures, scale):
    """Each has a channel, and sends a heartbeat twice an interval, at evenly spread times."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    total = int(10_000 * scale)
    with figures.timed(f"open {total:,} connections"):
        clients = [LoadClient(broker.url, HEARTBEAT_S) for _ in range(total)]
    _beat(clients)  # a connection counts as idle after half an interval
    started, before_s = time.monotonic(), cpu_s(broker)
    _beat(clients)
    _beat(clients)
    share = (cpu_s(broker) - before_s) / (time.monotonic() - started)
    figures.show("share of a core over a minute", share * 100, "%", 2)
    memory_mb = figures.show("peak resident memory", peak_mb(broker), "MB", 250)
    for client in clients:
        client.round_trip()
        client.close()
    return f"{memory_mb:.0f} MB, and {share:.1%} of a core"


def _cost_s(broker, client, methods):
    frames = [method_frame(method) for method in methods]
    before_s = cpu_s(broker)
    client.write_all(frames)
    client.sync()
    return cpu_s(broker) - before_s


def _declare_and_delete(broker, figures, count):
    queues = [f"q{number}" for number in range(count)]
    keys = [(queue, f"{queue}.{number}.*") for queue in queues for number in range(10)]
    steps = {
        "declare": [spec.Queue.Declare(queue=q, durable=True, nowait=True) for q in queues],
        "bind": [spec.Queue.Bind(0, q, "amq.topic", key, True) for q, key in keys],
        "delete": [spec.Queue.Delete(queue=queue, nowait=True) for queue in queues],
    }
    with LoadClient(broker.url) as client:
        times_s = {name: _cost_s(broker, client, methods) for name, methods in steps.items()}
    for name, time_s in times_s.items():
        figures.show(f"{name}: {count:,} durable queues, {len(keys):,} bindings", time_s, "s")
    return list(times_s.values())


def topology(broker, figures, scale):
    """The times are the broker's processor time."""
    quarter_s = _declare_and_delete(broker, figures, int(2_500 * scale))
    whole_s = _declare_and_delete(broker, figures, int(10_000 * scale))
    ratio = figures.show("four times as many take", sum(whole_s) / sum(quarter_s), "x", 6)
    memory_mb = figures.show("peak resident memory", peak_mb(broker), "MB")
    times = "Declared in {:.1f} s, bound in {:.1f} s, deleted in {:.1f} s".format(*whole_s)
    return f"{times} of processor time: {ratio:.1f} times a quarter of them. {memory_mb:.0f} MB"
