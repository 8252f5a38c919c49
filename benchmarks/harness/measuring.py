"""Take one figure from one broker."""

import signal
import statistics
import time
from contextlib import contextmanager
from typing import NamedTuple

from amqp_server.client.address import parse_url
from amqp_server.management.perf.load import prepared
from amqp_server.management.perf.workload import Workload

QUORUM = {"x-queue-type": "quorum"}


class Sample(NamedTuple):
    value: float
    unit: str  # one that ends in "/s" is a rate; any other is a time
    cpu_us: float | None = None  # the broker's, for each message or operation
    client_cpu: float | None = None  # a share of one core


class NotOffered(Exception):
    """This broker lacks the feature."""


class NotDone(Exception):
    """The time is up."""


@contextmanager
def time_limit(seconds):
    def expire(*_):
        raise NotDone(f"not done after {seconds:.0f} s")

    signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds, 5)  # again, should the cleaning up hang too
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def attempt(measure, broker, seconds):
    """A sample, None if there is nothing to measure, or the reason for a failure."""
    try:
        with time_limit(120 + 5 * seconds):
            return measure(broker, seconds)
    except NotOffered:
        return None
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def median(samples):
    """The middle sample, unless any is a failure."""
    for sample in samples:
        if not isinstance(sample, Sample):
            return sample
    return statistics.median_low(samples)


def load(percentile=None, phase=0, tls=False, before=None, **settings):
    """A measure of the rate, or of a latency percentile, under `amqp-server perf`'s generator.

    `before` is given the broker and the topology, once that is declared.
    """

    def measure(broker, seconds):
        target = parse_url(broker.tls_url if tls else broker.url, broker.ca_file)
        with prepared(target, Workload(duration_s=seconds, timeout_s=60, **settings)) as run:
            if before:
                before(broker, run.topology)
            marks, reports = [broker.cpu_s()], []
            for report in run.phases():
                marks.append(broker.cpu_s())
                reports.append(report)
        report = reports[phase]
        cpu_us = (marks[phase + 1] - marks[phase]) * 1e6 / report.messages
        if percentile:
            value, unit = report.latency_us[percentile] / 1000, f"ms {percentile}"
        else:
            value, unit = report.per_second, "msg/s"
        return Sample(value, unit, cpu_us, report.client_cpu)

    return measure


def repeat(broker, seconds, step, unit="msg/s"):
    """Call `step` until the time is up. It returns how many messages or operations it completed."""
    count, started = 0, time.perf_counter()
    broker_s, client_s = broker.cpu_s(), time.process_time()
    while not count or time.perf_counter() - started < seconds:
        count += step()
    elapsed = time.perf_counter() - started
    cpu_us = (broker.cpu_s() - broker_s) * 1e6 / count
    return Sample(count / elapsed, unit, cpu_us, (time.process_time() - client_s) / elapsed)


def duration(broker, seconds, action):
    """The mean time of `action`, which runs at least once."""

    def step():
        action()
        return 1

    sample = repeat(broker, seconds, step)
    return Sample(1000 / sample.value, "ms", sample.cpu_us)


def in_turn(measure, brokers, seconds, rounds):
    """Each broker's median. They take turns, so that a change in the machine touches all."""
    runs = [[attempt(measure, broker, seconds) for broker in brokers] for _ in range(rounds)]
    return [median(samples) for samples in zip(*runs, strict=True)]
