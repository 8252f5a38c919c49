"""Report a run's counts and latencies, for each second and for the whole."""

import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

from amqp_server.management.perf.errors import LoadError
from amqp_server.management.perf.traffic import Tally
from amqp_server.management.perf.workload import Workload

SECOND_NS = 1_000_000_000
_SHARES = {"p50": 0.5, "p95": 0.95, "p99": 0.99, "p99.9": 0.999, "max": 1.0}


@dataclass(frozen=True)
class Report:
    seconds: float
    published: int
    confirmed: int
    delivered: int
    latency_us: dict[str, int]
    client_cpu: float  # the generator's own share of one core

    @property
    def messages(self) -> int:
        """Deliveries, or while a backlog fills, publishes."""
        return self.delivered or self.published

    @property
    def per_second(self) -> float:
        return self.messages / self.seconds


Reporter = Callable[[Report], None]


def percentiles(counts: dict[int, int]) -> dict[str, int]:
    """The percentiles, by nearest rank, of values given with how often each occurred."""
    values = sorted(counts)
    ranks = list(accumulate(counts[value] for value in values))
    shares = _SHARES.items() if values else ()
    return {name: values[bisect_left(ranks, share * ranks[-1])] for name, share in shares}


class Mark:
    """The counts at one moment."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._counts = tally.published, tally.confirmed, tally.delivered
        self._latencies_us = Counter(tally.latencies_us)
        self._at_s, self._cpu_s = time.monotonic(), time.process_time()

    def since(self) -> Report:
        now = Mark(self._tally)
        seconds = now._at_s - self._at_s
        published, confirmed, delivered = map(int.__sub__, now._counts, self._counts)
        latency_us = percentiles(now._latencies_us - self._latencies_us)
        client_cpu = (now._cpu_s - self._cpu_s) / seconds
        return Report(seconds, published, confirmed, delivered, latency_us, client_cpu)


class Watch:
    """Once a second, reports and checks that the load still moves."""

    def __init__(self, tally: Tally, workload: Workload, each_second: Reporter | None) -> None:
        self.next_ns = time.monotonic_ns() + SECOND_NS
        self._tally = tally
        self._each_second = each_second
        self._patience_s = workload.timeout_s + (workload.delay_ms + workload.dead_letter_ms) / 1000
        self._mark = Mark(tally)
        self._still_s = 0.0

    def look(self, outstanding: str) -> None:
        self.next_ns = time.monotonic_ns() + SECOND_NS
        report, self._mark = self._mark.since(), Mark(self._tally)
        if self._each_second:
            self._each_second(report)
        is_stuck = outstanding and not (report.confirmed or report.delivered)
        self._still_s = self._still_s + report.seconds if is_stuck else 0
        if self._still_s >= self._patience_s:
            raise LoadError(
                f"{outstanding} are missing after {self._still_s:.0f} s of silence; "
                "the broker has dropped messages, or is blocking publishers"
            )
