"""Run a workload: one thread, one selector, and a connection for each producer and consumer.

Producers stop when the time or the count is reached, and the run goes on until all that they sent
is confirmed and delivered. So a rate counts only messages that went the whole way.
"""

import math
import selectors
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from pamqp.commands import Basic, Confirm, Tx

from amqp_server.client.address import BrokerAddress
from amqp_server.client.blocking import BlockingClient
from amqp_server.client.errors import ClientError
from amqp_server.management.perf.errors import LoadError
from amqp_server.management.perf.report import SECOND_NS, Mark, Report, Reporter, Watch
from amqp_server.management.perf.topology import Topology
from amqp_server.management.perf.traffic import CHECKSUM_MASK, Producer, Tally, Traffic
from amqp_server.management.perf.workload import Workload
from amqp_server.wire.tables import NO_ARGUMENTS


class _LoadedClient:
    """A client under load: the run's selector says when it reads and when it sends."""

    def __init__(
        self, client: BlockingClient, traffic: Traffic, selector: selectors.BaseSelector
    ) -> None:
        self.client = client
        self.traffic = traffic
        self._selector = selector
        self._is_clogged = False
        selector.register(client.socket, selectors.EVENT_READ, self)

    def read(self) -> None:
        self.client.read()
        self.traffic.receive(time.monotonic_ns())

    def flush(self) -> None:
        if self.client.flush() == self._is_clogged:
            self._is_clogged = not self._is_clogged
            writing = selectors.EVENT_WRITE if self._is_clogged else 0
            self._selector.modify(self.client.socket, selectors.EVENT_READ | writing, self)


class Load:
    """One run of a workload, made by `prepared`. `each_second` gets a report every second."""

    def __init__(
        self, broker: BrokerAddress, workload: Workload, each_second: Reporter | None
    ) -> None:
        self.topology = Topology(workload)
        self._broker = broker
        self._workload = workload
        self._each_second = each_second
        self._tally = Tally()
        self._selector = selectors.DefaultSelector()
        self._clients: list[_LoadedClient] = []
        self._producers: deque[_LoadedClient] = deque()
        self._consumers: list[_LoadedClient] = []

    def set_up(self) -> None:
        workload = self._workload
        with closing(self._log_in()) as client:
            self.topology.declare(client)
            frame_max = client.connection.output.frame_max
        channels = range(1, workload.channels + 1)
        frames = [self.topology.frames(channel, frame_max) for channel in channels]
        for _ in range(workload.producers):
            self._add_producer(frames)
        for _ in range(max(workload.consumers, math.ceil(workload.queues / workload.channels))):
            self._add_consumer()
        if not workload.backlog:
            self._subscribe(wait=True)

    def _log_in(self, channels: int = 1) -> BlockingClient:
        return BlockingClient(self._broker, "amqp-server perf", self._workload.timeout_s, channels)

    def _connect(self) -> _LoadedClient:
        client = self._log_in(self._workload.channels)
        traffic = Traffic(client.connection, self._tally, self._workload)
        self._clients.append(_LoadedClient(client, traffic, self._selector))
        return self._clients[-1]

    def _add_producer(self, frames: list[tuple[list[list[bytes]], bytes]]) -> None:
        confirm, transaction = self._workload.confirm, self._workload.transaction
        loaded = self._connect()
        for channel, (heads, tail) in enumerate(frames, 1):
            if confirm:
                loaded.client.call(channel, Confirm.Select, False)
            elif transaction:
                loaded.client.call(channel, Tx.Select)
            producer = Producer(channel, heads, tail, confirm or transaction, transaction > 0)
            loaded.traffic.producers.append(producer)
        self._producers.append(loaded)

    def _add_consumer(self) -> None:
        loaded = self._connect()
        for channel in range(1, self._workload.channels + 1):
            loaded.client.call(channel, Basic.Qos, 0, self._workload.prefetch, False)
        self._consumers.append(loaded)

    def _subscribe(self, wait: bool) -> None:
        """Start the consumers.

        Without `wait`, no consume-ok is asked for, because a backlog's deliveries would mix with
        them.
        """
        workload, queues = self._workload, deque(self.topology.queues)
        for loaded in self._consumers:
            ask = loaded.client.call if wait else loaded.client.send
            for channel in range(1, workload.channels + 1):
                flags = False, workload.auto_ack, False, not wait
                ask(channel, Basic.Consume, queues[0], "perf", *flags, NO_ARGUMENTS)
                queues.rotate()
            loaded.flush()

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
        for loaded in self._producers:
            if count := loaded.traffic.publish(left, time.monotonic_ns()):
                loaded.flush()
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
        for loaded in self._clients:
            loaded.client.close(max(0, give_up_s - time.monotonic()))
        if self.topology.exists():
            with closing(self._log_in()) as client:
                self.topology.delete(client)


@contextmanager
def prepared(
    broker: BrokerAddress, workload: Workload, each_second: Reporter | None = None
) -> Iterator[Load]:
    """A load with its queues and connections in place. Both are gone afterwards."""
    load = Load(broker, workload, each_second)
    try:
        load.set_up()
        yield load
    except BaseException:
        with suppress(ClientError):  # report the first failure, not this one
            load.close()
        raise
    load.close()
