"""Rates per second, from running totals and two samples of them.

A rate is the change from the older sample until now, so it covers 2.5 to 5 seconds, and is as
true for a caller's first request as for the next. Sampling a thing that hasn't changed costs one
look at its *mark*, which moves whenever its totals do. Even that adds up, so thousands of things
are sampled less often. Samples know a thing by a small part of it, its *key*, so that they don't
keep a closed connection or a deleted queue in memory.
"""

from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any, NamedTuple

import trio

from amqp_server.broker.queues.queue import Queue
from amqp_server.broker.routing.exchange import Exchange
from amqp_server.broker.vhost import VirtualHost
from amqp_server.frontends.base import ClientChannel, ClientConnection
from amqp_server.management.api.pacing import pacer
from amqp_server.server.node import Node

Totals = dict[str, int]
Measured = Queue | Exchange | ClientConnection | ClientChannel

DEPTHS = ("messages", "messages_ready", "messages_unacknowledged")
_INTERVAL_S = 2.5
_THINGS_PER_S = 2000


def _depths(ready: int, unacked: int) -> Totals:
    return dict(zip(DEPTHS, (ready + unacked, ready, unacked), strict=True))


def _queue_totals(queue: Queue) -> Totals:
    figures = queue.figures()
    return queue.counters.totals() | _depths(figures.ready, figures.unacked)


async def _vhost_totals(vhost: VirtualHost) -> Totals:
    ready = unacked = 0
    for queue in list(vhost.queues.values()):
        figures = queue.figures()
        ready += figures.ready
        unacked += figures.unacked
        if pacer.is_due():
            await pacer.pause()
    if pacer.is_due():  # there may be very many virtual hosts without queues
        await pacer.pause()
    return vhost.counters.totals() | _depths(ready, unacked)


def _queue_mark(queue: Queue) -> object:
    now, counters = queue.figures(), queue.counters
    return now.received + counters.get_empty + counters.redeliver, now.ready, now.unacked


def _traffic(connection: ClientConnection) -> int:
    return connection.received_bytes + connection.sent_bytes


class _Meter(NamedTuple):
    totals: Callable[[Any], Totals]
    mark: Callable[[Any], object]
    key: Callable[[Any], object] = attrgetter("counters")


_METERS: dict[type, _Meter] = {
    Queue: _Meter(_queue_totals, _queue_mark),
    Exchange: _Meter(
        lambda it: {"publish_in": it.publish_in, "publish_out": it.publish_out},
        lambda it: it.publish_in,
        lambda it: it,
    ),
    ClientConnection: _Meter(
        lambda it: {"recv_oct": it.received_bytes, "send_oct": it.sent_bytes},
        _traffic,
        attrgetter("peer"),
    ),
    ClientChannel: _Meter(lambda it: it.counters.totals(), lambda it: _traffic(it.connection)),
}


def _meter_of(thing: object) -> _Meter:
    return next(_METERS[kind] for kind in type(thing).__mro__ if kind in _METERS)


_UNUSED = (0, (0, 0, 0))  # the marks of things whose totals are all zero


class _Sample(NamedTuple):
    time_s: float
    readings: dict[object, tuple[object, tuple[int, ...]]]  # by key: a mark, and the totals then


class Rates:
    def __init__(self, node: Node) -> None:
        self.node = node
        self._count = 0  # how many things the last sample covered
        self._older = self._newer = _Sample(trio.current_time(), {})

    async def keep_sampling(self) -> None:
        self._older = self._newer = await self._sample()
        while True:
            await trio.sleep(max(_INTERVAL_S, self._count / _THINGS_PER_S))
            sample = await self._sample()
            self._older, self._newer = self._newer, sample

    def _things(self) -> Iterator[Measured]:
        for vhost in list(self.node.broker.vhosts.values()):
            # By name, so that a garbage collection during a sample frees the deleted ones.
            yield from filter(None, map(vhost.exchanges.get, list(vhost.exchanges)))
            yield from filter(None, map(vhost.queues.get, list(vhost.queues)))
        for connection in self.node.connections():
            yield connection
            yield from connection.open_channels()

    async def _sample(self) -> _Sample:
        sample, before = _Sample(trio.current_time(), {}), self._newer.readings
        for vhost in list(self.node.broker.vhosts.values()):
            sample.readings[vhost.counters] = None, tuple((await _vhost_totals(vhost)).values())
        count = 0
        for thing in self._things():
            count += 1
            meter = _meter_of(thing)
            mark = meter.mark(thing)
            if mark not in _UNUSED:
                key = meter.key(thing)
                reading = before.get(key)
                if reading is None or reading[0] != mark:
                    reading = mark, tuple(meter.totals(thing).values())
                sample.readings[key] = reading
            if pacer.is_due():
                await pacer.pause()
        self._count = count
        return sample

    def measure(self, thing: Measured) -> dict[str, tuple[int, float]]:
        """Each of its totals, with its rate."""
        meter = _meter_of(thing)
        return self._with_rates(meter.totals(thing), meter.key(thing))

    async def measure_vhost(self, vhost: VirtualHost) -> dict[str, tuple[int, float]]:
        return self._with_rates(await _vhost_totals(vhost), vhost.counters)

    def _with_rates(self, totals: Totals, key: object) -> dict[str, tuple[int, float]]:
        reading = self._older.readings.get(key)
        before = (0,) * len(totals) if reading is None else reading[1]
        elapsed_s = max(trio.current_time() - self._older.time_s, 1)
        return {
            name: (total, 0.0 if total == then else round((total - then) / elapsed_s, 1))
            for (name, total), then in zip(totals.items(), before, strict=True)
        }
