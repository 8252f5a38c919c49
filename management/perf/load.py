"""Run a workload: one thread, one selector, and a connection for each producer and consumer.

Producers stop when the time or the count is reached, and the run goes on until all that they sent
is confirmed and delivered. So a rate counts only messages that went the whole way.
"""

import math
import selectors
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from pamqp.commands import Basic, Confirm, Tx

from amqp_server.management.perf.errors import LoadError
from amqp_server.management.perf.link import Link, Target
from amqp_server.management.perf.report import SECOND_NS, Mark, Report, Watch
from amqp_server.management.perf.topology import Topology
from amqp_server.management.perf.traffic import CHECKSUM_MASK, Producer, Tally, Traffic
from amqp_server.management.perf.workload import Workload
from amqp_server.wire.tables import NO_ARGUMENTS


class _Client:
    """A connection under load."""

    def __init__(self, link: Link, traffic: Traffic, selector: selectors.BaseSelector) -> None:
        self.link = link
        self.traffic = traffic
        self._selector = selector
        self._is_clogged = False
        selector.register(link.socket, selectors.EVENT_READ, self)

    def read(self) -> None:
        self.link.unread = self.traffic.receive(self.link.read(), time.monotonic_ns())

    def flush(self) -> None:
        if self.link.flush() == self._is_clogged:
            self._is_clogged = not self._is_clogged
            writing = selectors.EVENT_WRITE if self._is_clogged else 0
            self._selector.modify(self.link.socket, selectors.EVENT_READ | writing, self)


class Load:
    """Get one from `prepared`. `each_second` is given the figures of the second just past."""

    def __init__(
        self, target: Target, workload: Workload, each_second: Callable[[Report], None] | None
    ) -> None:
        self.topology = Topology(workload)
        self._target = target
        self._workload = workload
        self._each_second = each_second
        self._tally = Tally()
        self._selector = selectors.DefaultSelector()
        self._clients: list[_Client] = []
        self._producers: deque[_Client] = deque()
        self._consumers: list[_Client] = []

    def set_up(self) -> None:
        workload = self._workload
        with self._briefly() as link:
            self.topology.declare(link)
            channels = range(1, workload.channels + 1)
            frames = [self.topology.frames(channel, link.output.frame_max) for channel in channels]
        for _ in range(workload.producers):
            self._add_producer(frames)
        for _ in range(max(workload.consumers, math.ceil(workload.queues / workload.channels))):
            self._add_consumer()
        if not workload.backlog:
            self._subscribe(wait=True)
        for client in self._clients:
            client.link.socket.setblocking(False)

    @contextmanager
    def _briefly(self) -> Iterator[Link]:
        link = Link(self._target, self._workload.timeout_s)
        try:
            yield link
        finally:
            link.close(1)

    def _connect(self) -> _Client:
        load = self._workload
        link = Link(self._target, load.timeout_s, load.channels)
        traffic = Traffic(
            link.output,
            self._tally,
            load.channels,
            load.size_bytes,
            not load.auto_ack,
            load.requeue,
        )
        self._clients.append(_Client(link, traffic, self._selector))
        return self._clients[-1]

    def _add_producer(self, frames: list[tuple[list[list[bytes]], bytes]]) -> None:
        confirm, transaction = self._workload.confirm, self._workload.transaction
        client = self._connect()
        for channel, (heads, tail) in enumerate(frames, 1):
            if confirm:
                client.link.call(channel, Confirm.Select, False)
            elif transaction:
                client.link.call(channel, Tx.Select)
            producer = Producer(channel, heads, tail, confirm or transaction, transaction > 0)
            client.traffic.producers.append(producer)
        self._producers.append(client)

    def _add_consumer(self) -> None:
        client = self._connect()
        for channel in range(1, self._workload.channels + 1):
            client.link.call(channel, Basic.Qos, 0, self._workload.prefetch, False)
        self._consumers.append(client)

    def _subscribe(self, wait: bool) -> None:
        """Where messages are waiting already, they would mix with the answers, so ask for none."""
        workload, queues = self._workload, deque(self.topology.queues)
        for client in self._consumers:
            ask = client.link.call if wait else client.link.send
            for channel in range(1, workload.channels + 1):
                flags = False, workload.auto_ack, False, not wait
                ask(channel, Basic.Consume, queues[0], "perf", *flags, NO_ARGUMENTS)
                queues.rotate()
            client.flush()

    def phases(self) -> Iterator[Report]:
        """Run. A backlog has two reports, of filling and of draining; any other load has one."""
        if self._workload.backlog:
            yield self._run(publishing=True, consuming=False)
            self._subscribe(wait=False)
        report = self._run(publishing=not self._workload.backlog, consuming=True)
        count, copies = self._tally.published, self._workload.copies
        squares = count * (count + 1) * (2 * count + 1) // 6
        if self._tally.checksum != (squares * copies) & CHECKSUM_MASK:
            raise LoadError("messages were lost, repeated or changed")
        yield report

    def _run(self, publishing: bool, consuming: bool) -> Report:
        workload, tally = self._workload, self._tally
        whole = Mark(tally)
        watch = Watch(tally, workload, self._each_second)
        started_ns = time.monotonic_ns()
        stop_ns = math.inf if workload.count else started_ns + workload.duration_s * SECOND_NS
        total, copies = workload.count or sys.maxsize, workload.copies
        while True:
            now_ns = time.monotonic_ns()
            publishing = publishing and now_ns < stop_ns and tally.published < total
            wait_s = 0.001
            if publishing:
                last = total
                if workload.rate:
                    last = min(last, (now_ns - started_ns) * workload.rate // SECOND_NS + 1)
                if consuming:
                    last = min(last, (tally.delivered + workload.window - 1) // copies + 1)
                if last > tally.published and self._publish(last - tally.published):
                    wait_s = 0
            elif not self._outstanding(consuming):
                return whole.since()
            for key, events in self._selector.select(wait_s):
                if events & selectors.EVENT_READ:
                    key.data.read()
                key.data.flush()
            if now_ns >= watch.next_ns:
                watch.look(self._outstanding(consuming))

    def _publish(self, most: int) -> bool:
        """Returns whether there may be more to publish at once."""
        left = most
        self._producers.rotate()
        for client in self._producers:
            if count := client.traffic.publish(left, time.monotonic_ns()):
                client.flush()
                left -= count
                if not left:
                    return False
        return left < most

    def _outstanding(self, consuming: bool) -> str:
        workload, tally = self._workload, self._tally
        if (workload.confirm or workload.transaction) and tally.confirmed < tally.published:
            return f"{tally.published - tally.confirmed:,} of {tally.published:,} confirms"
        due = tally.published * workload.copies
        if consuming and tally.delivered < due:
            return f"{due - tally.delivered:,} of {due:,} deliveries"
        return ""

    def close(self) -> None:
        self._selector.close()
        give_up_s = time.monotonic() + 5
        for client in self._clients:
            client.link.close(max(0, give_up_s - time.monotonic()))
        if self.topology.exists():
            with self._briefly() as link:
                self.topology.delete(link)


@contextmanager
def prepared(
    target: Target, workload: Workload, each_second: Callable[[Report], None] | None = None
) -> Iterator[Load]:
    """A load with its queues and connections in place. Both are gone afterwards."""
    load = Load(target, workload, each_second)
    try:
        load.set_up()
        yield load
    except BaseException:
        with suppress(OSError, LoadError):  # the first failure is the one to tell
            load.close()
        raise
    load.close()
