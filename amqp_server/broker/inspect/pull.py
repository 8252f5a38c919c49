"""Take messages from a queue for the HTTP API's get, over as many turns as that needs."""

from typing import NamedTuple

from amqp_server.broker.consuming.pending_settlements import PendingSettlements
from amqp_server.broker.consuming.settler import Settler
from amqp_server.broker.counters import Counters
from amqp_server.broker.queues.backend import ACKNOWLEDGE, DISCARD, Delivery
from amqp_server.broker.queues.local import LocalQueue
from amqp_server.persistence.errors import Unreadable
from amqp_server.persistence.message import Message
from amqp_server.runtime.chores import Steps
from amqp_server.runtime.future import Future

_MESSAGE_US = 4


class Pulled(NamedTuple):
    message: Message
    redelivered: bool
    left: int  # ready messages


class Pull:
    """Its messages are settled only at the end, so none is taken twice.

    If they are to go back, it holds the queue all along, so that no later message overtakes them.
    """

    def __init__(self, source: LocalQueue, how: int, vhost_counters: Counters) -> None:
        self.pulled: list[Pulled] = []
        self.problem: str | None = None  # why it ended early
        self._source = source
        self._how = how
        self._requeues = how not in (ACKNOWLEDGE, DISCARD)
        self._settled = Future()
        self._counters = [source.queue.counters, vhost_counters]
        self._services = source.queue.context.services
        self._postponed = PendingSettlements()

    def start(self, count: int, max_bytes: int) -> Future:
        """Ready once they are settled."""
        steps, chores = self._take(count, max_bytes), self._services.scheduler.chores
        taken = chores.run(steps, waits_for_disk=not self._requeues)
        self._settled.follow(lambda: taken.then(self._settle))
        return self._settled

    def _hold_queue(self) -> Steps:
        queue = self._source.queue
        while queue.requeued is not None:
            yield self._source.when_deliverable()
        queue.note_settling(self._settled)
        queue.hold_until(self._settled)

    def _take(self, count: int, left_bytes: int) -> Steps:
        source, chores = self._source, self._services.scheduler.chores
        if self._requeues:
            yield from self._hold_queue()
        while len(self.pulled) < count and left_bytes > 0:
            if source.is_closed:
                self.problem = "that has just moved to another node"
                return
            try:
                delivery = source.next_delivery(self._requeues)
            except Unreadable as error:
                if not (yield from self._wait_for_read()):
                    self.problem = str(error)
                    return
                continue
            if delivery is not None:
                left_bytes -= self._keep(delivery)
                chores.count(_MESSAGE_US)
                if not chores.may_go_on():
                    yield None
            elif source.is_empty(self._requeues):
                return
            else:
                yield source.when_deliverable(self._requeues)

    def _wait_for_read(self) -> Steps:
        """Gives whether to try again. While reads are failing, what it has is answer enough."""
        backlog = self._source.backlog
        if self.pulled and backlog.read_error is not None:
            return False
        yield (readable := self._services.stalls.readable(backlog))
        return readable.value

    def _keep(self, delivery: Delivery) -> int:
        message = delivery.hand_over()
        self.pulled.append(Pulled(message, delivery.redelivered, self._source.backlog.ready))
        self._postponed.add(delivery, self._how)
        for counters in self._counters:
            counters.count_delivery(True, self._how == ACKNOWLEDGE, delivery.redelivered)
        return message.memory_bytes

    def _settle(self, _: object) -> Future:
        settler, postponed = Settler(self._services), self._postponed
        steps = settler.settle_all(postponed, Delivery.settle, is_atomic=False)
        return settler.run(steps, postponed.refusals)
