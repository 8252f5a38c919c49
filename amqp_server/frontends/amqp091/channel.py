"""One channel: which frame goes where, and when.

`channel_state.py` says when it waits, and what becomes of its frames meanwhile. Changes with
`nowait` in a row share a sync, for which the next method waits.
"""

# Compiled with mypyc.

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Final, NamedTuple

from pamqp import commands

from amqp_server.broker.queues.backend import ACKNOWLEDGE, DISCARD, FAIL, RETURN, Delivery
from amqp_server.broker.session import Session
from amqp_server.frontends.amqp091 import channel_state as states
from amqp_server.frontends.amqp091.direct_reply import ReplyConsumer
from amqp_server.frontends.amqp091.handlers import HANDLERS, is_nowait_change
from amqp_server.frontends.amqp091.publishing import Publishing
from amqp_server.frontends.amqp091.transaction import Transaction
from amqp_server.frontends.base import ClientChannel
from amqp_server.frontends.turn_budget import METHOD_COST
from amqp_server.persistence.message import Message
from amqp_server.runtime.future import Future, all_of, resolved
from amqp_server.runtime.log_limit import limited_log
from amqp_server.wire import frames
from amqp_server.wire.errors import (
    ChannelError,
    FatalError,
    ReplyCode,
    precondition_failed,
    unexpected,
)
from amqp_server.wire.methods import decode_arguments, encode_close, encode_method, method_name

if TYPE_CHECKING:
    from amqp_server.frontends.amqp091.connection import Connection

log: Final = limited_log(__name__)

_HELD_FRAME_BYTES: Final = 100  # what Python adds to a held payload


class _Wait(NamedTuple):
    future: Future
    then: Callable[[Any], None]
    abandon: Callable[[Any], None] | None
    method_index: int

    def give_up(self) -> None:
        if self.abandon is not None and self.future.error is None:
            self.abandon(self.future.value)


class Channel(ClientChannel):
    def __init__(self, connection: Connection, session: Session, number: int) -> None:
        super().__init__(connection, session, number)
        self.last_queue = ""  # what an empty queue name means
        self.transaction: Transaction | None = None
        self._state = states.RUNNING
        self._owner = connection  # the same as `connection`, but with AMQP's own methods
        self._catalog = session.broker.catalog
        self._awaited: _Wait | None = None
        self._unsynced: Future | None = None  # the last of a row of changes with `nowait`
        self._held: deque[tuple[int, bytes]] = deque()
        self.publishing = Publishing(self)
        self.reply_consumer: ReplyConsumer | None = None
        self._held_cancels: list[str] | None = None  # consumer tags
        self._unsafe: list[Future] = []  # what it had under way when it was released

    def _step(self, event: states.Event) -> bool:
        """The only place where the state changes. Say whether it did."""
        before = self._state
        self._state = event.get(before, before)
        return self._state != before

    @property
    def is_waiting(self) -> bool:
        return self._state >= states.WAITING

    @property
    def is_closing(self) -> bool:
        return self._state in (states.CLOSING, states.CLOSING_WAITING, states.CLOSED)

    def held(self) -> list[Delivery]:
        uncommitted = [] if self.transaction is None else self.transaction.uncommitted()
        return uncommitted + super().held()

    def describe(self) -> dict[str, object]:
        confirms, transaction = self.publishing.confirms, self.transaction
        return {
            "state": "closing" if self.is_closing else "running",
            "confirm": confirms.is_on,
            "transactional": transaction is not None,
            "prefetch_count": self.deliveries.consumer_prefetch,
            "global_prefetch_count": self.deliveries.shared.count,
            "messages_unconfirmed": confirms.unconfirmed(),
            "messages_uncommitted": 0 if transaction is None else len(transaction.publishes),
            "acks_uncommitted": 0 if transaction is None else len(transaction.postponed.hows),
        }

    # Frames

    def on_frame(self, kind: int, data: bytes, at: int, end: int) -> None:
        if self._state >= states.WAITING and not self._overtakes(kind, data, at, end):
            self._held.append((kind, data[at:end]))
            self.connection.flow.held_bytes += end - at + _HELD_FRAME_BYTES
            return
        try:
            if self._state == states.CLOSING:
                self._on_frame_while_closing(kind, data, at, end)
            elif kind == frames.METHOD:
                self._on_method(data, at, end)
            elif kind == frames.HEADER:
                self.publishing.on_header(data[at:end])
            elif kind == frames.BODY:
                self.publishing.on_body(data, at, end)
            else:
                raise unexpected(f"a heartbeat is not expected on channel {self.number}")
        except ChannelError as error:
            self.fail(error, self._owner.method_index if kind == frames.METHOD else frames.PUBLISH)

    def _on_method(self, data: bytes, at: int, end: int) -> None:
        index = self._owner.method_index = frames.read_index(data, at, end)
        if self.publishing.expects_content:
            raise self.publishing.interrupted()
        if self._unsynced is not None and not is_nowait_change(index, data[at + 4 : end]):
            unsynced, self._unsynced = self._unsynced, None
            if not unsynced.is_ready:
                self._put_off(data[at:end], states.WAIT)
                self.reply_after(unsynced, None)
                return
        if index == frames.PUBLISH:
            if self.session.broker.alarms.is_raised:
                self._block(data[at:end])
            else:
                self.publishing.on_publish(data, at + 4, end)
        elif index == frames.ACK:
            self._settle(frames.read_tag(data, at + 4, end), data[end - 1] & 1 != 0, ACKNOWLEDGE)
        elif index == frames.NACK:
            tag = frames.read_tag(data, at + 4, end)
            self._settle(tag, data[end - 1] & 1 != 0, RETURN if data[end - 1] & 2 else DISCARD)
        elif index == frames.REJECT:
            tag = frames.read_tag(data, at + 4, end)
            self._settle(tag, False, FAIL if data[end - 1] & 1 else DISCARD)
        elif index == frames.GET and self.connection.flow.is_full():
            self._put_off(data[at:end], states.WAIT)
            self.connection.flow.when_drained(self)
        else:
            self._on_control_method(index, decode_arguments(index, data[at + 4 : end]))
            self.spend(METHOD_COST + (end - at) // 16)

    def _settle(self, tag: int, multiple: bool, how: int) -> None:
        postponed = None if self.transaction is None else self.transaction.postponed
        unfinished = self.deliveries.settle_tag(tag, multiple, how, postponed)
        if unfinished is not None and not self.is_waiting:
            self.reply_after(unfinished, None)

    def _on_control_method(self, index: int, arguments: list[object]) -> None:
        if index == commands.Channel.Close.index:
            self._release()
            self.wait_for(self._released(), lambda _: self._close_ok())
            return
        handler = HANDLERS.get(index)
        if handler is None:
            raise self._unexpected_method(index)
        self.scheduler.settle()  # so that it sees the effects of all that came before it
        if not self.is_closing:
            handler(self, *arguments)

    def _unexpected_method(self, index: int) -> FatalError:
        if index == commands.Channel.Open.index:
            return FatalError(ReplyCode.CHANNEL_ERROR, "second 'channel.open' seen")
        return FatalError(
            ReplyCode.COMMAND_INVALID,
            f"unexpected method '{method_name(index)}' on channel {self.number}",
        )

    def send(self, payload: bytes) -> None:
        self._owner.send(self.number, payload)

    # Consumers

    def deliver(self, consumer_tag: bytes, tag: int, redelivered: bool, message: Message) -> None:
        self.output.deliver(self.number, consumer_tag, tag, redelivered, message.address)
        self.output.content(self.number, message.header, message.body)

    def tell_cancelled(self, consumer_tag: str) -> None:
        if self._held_cancels is not None:
            self._held_cancels.append(consumer_tag)
        elif self.connection.peer.supports("consumer_cancel_notify"):
            self.send(encode_method(commands.Basic.Cancel, consumer_tag, True))

    def hold_cancels(self) -> None:
        """Send none until a delete has its reply: py-amqp would raise the cancel from that call."""
        self._held_cancels = []

    def send_held_cancels(self) -> None:
        tags, self._held_cancels = self._held_cancels or [], None
        for tag in tags:
            self.tell_cancelled(tag)

    # Waiting

    def wait_for(
        self,
        future: Future,
        then: Callable[[Any], None],
        abandon: Callable[[Any], None] | None = None,
    ) -> None:
        """Give its value to `then`, or to `abandon` if the channel ends first. Its error raises."""
        if future.is_ready:
            then(future.result())
            return
        self._step(states.WAIT)
        self._awaited = _Wait(future, then, abandon, self._owner.method_index)
        future.when_ready(lambda: self.scheduler.wake(self))

    def reply_after(self, future: Future, payload: bytes | None) -> None:
        self.wait_for(future, lambda _: self.reply(payload))

    def reply(self, payload: bytes | None) -> None:
        """None is the reply to a method with `nowait`."""
        if payload is not None:
            self.send(payload)

    def change(self, action: Callable[[], object]) -> Future:
        """Change definitions, unless the channel has ended by the time that can be done."""
        return self._catalog.change(lambda: None if self.is_closing else action())

    def unless_nowait(self, change: Future, nowait: bool) -> Future:
        """What the method that made `change` must wait for."""
        if not nowait or change.is_ready or not self._catalog.may_share_sync(change):
            return change
        self._unsynced = change
        return resolved(change.value)

    def spend(self, cost: int) -> None:
        budget = self.connection.flow.budget
        if budget.spend(cost) and self._step(states.WAIT):
            budget.wait(self)

    def _put_off(self, method: bytes, event: states.Event) -> None:
        self._step(event)
        self._held.appendleft((frames.METHOD, method))
        self.connection.flow.held_bytes += len(method) + _HELD_FRAME_BYTES

    def _block(self, publish: bytes) -> None:
        self._put_off(publish, states.BLOCK)
        if self.transaction is not None:
            self._step(states.KEEP_ORDER)
        self.connection.flow.block()
        for _ in range(len(self._held)):  # those that were held for another reason
            kind, payload = self._take_held()
            self.on_frame(kind, payload, 0, len(payload))

    def unblock(self) -> None:
        if self._step(states.UNBLOCK):
            self.scheduler.wake(self)

    def _overtakes(self, kind: int, data: bytes, at: int, end: int) -> bool:
        """Let an ack pass held publishes. Once another method is held, no ack passes any more."""
        if self._state != states.BLOCKED or kind != frames.METHOD:
            return False
        index = frames.read_index(data, at, end)
        if index == frames.ACK or index == frames.NACK or index == frames.REJECT:
            return True
        if index != frames.PUBLISH:
            self._step(states.KEEP_ORDER)
        return False

    def _take_held(self) -> tuple[int, bytes]:
        kind, payload = self._held.popleft()
        self.connection.flow.held_bytes -= len(payload) + _HELD_FRAME_BYTES
        return kind, payload

    def run(self) -> None:
        """The wait is over."""
        if not self._step(states.RESUME):
            return
        awaited, self._awaited = self._awaited, None
        if awaited is not None:
            try:
                self._owner.method_index = awaited.method_index
                awaited.then(awaited.future.result())
            except ChannelError as error:
                self.fail(error, awaited.method_index)
            except FatalError as error:
                self.connection.fail(error)
        while self._held and not self.is_waiting:
            kind, payload = self._take_held()
            self._owner.on_frame(kind, self.number, payload, 0, len(payload))
        self.connection.touch()
        self._owner.finish_if_idle()

    # Closing

    def fail(self, error: ChannelError, method_index: int) -> None:
        error.with_traceback(None)  # see `Future.result`
        client = self.connection.peer.describe()
        log.info("closing channel %d of the connection from %s: %s", self.number, client, error)
        if self.transaction is not None:  # a commit that fails may have stored a part
            self.may_have_stored = True
        self._release()
        self.unblock()
        self._step(states.CLOSE)
        self.publishing.confirms.close()
        self.send(encode_close(commands.Channel.Close, error, method_index))

    def on_ack_timeout(self, timeout_ms: int) -> None:
        detail = (
            f"delivery acknowledgement on channel {self.number} timed out. "
            f"Timeout value used: {timeout_ms} ms"
        )
        self.fail(precondition_failed(detail), 0)

    def fail_uncommitted(self, error: ChannelError) -> None:
        if self.transaction is not None and self.transaction.publishes:
            self.fail(error, commands.Tx.Commit.index)

    def _on_frame_while_closing(self, kind: int, data: bytes, at: int, end: int) -> None:
        index = frames.read_index(data, at, end) if kind == frames.METHOD else 0
        if index == commands.Channel.Close.index:
            close_ok = encode_method(commands.Channel.CloseOk)
            self.reply_after(self._released(), close_ok)
        elif index == commands.Channel.CloseOk.index:
            self._end()
        elif index == commands.Channel.Open.index:
            self._owner.method_index = index
            raise self._unexpected_method(index)

    def _close_ok(self) -> None:
        self._end()
        self._owner.just_closed.add(self.number)
        self.send(encode_method(commands.Channel.CloseOk))

    def stop_replies(self) -> None:
        consumer, self.reply_consumer = self.reply_consumer, None
        if consumer is not None:
            consumer.stop()

    def _release(self) -> None:
        if self.transaction is not None:
            self.transaction.rollback()
        self.publishing.forget_content()
        self.stop_replies()
        self.deliveries.release()
        awaited, self._awaited = self._awaited, None
        if awaited is not None:
            awaited.future.when_ready(awaited.give_up)
            self.may_have_stored = self.may_have_stored or self.transaction is not None
        unsafe = self.publishing.confirms.awaited() + self.deliveries.barriers()
        if self._unsynced is not None:
            unsafe.append(self._unsynced.returning(None))
        self._unsafe += unsafe
        self.connection.note_unsafe(unsafe, self.safe_position())

    def _released(self) -> Future:
        """Ready once all that it did is safe."""
        return all_of([*self._unsafe, self._catalog.synced(self.safe_position())])

    def _end(self) -> None:
        self._step(states.END)
        self.publishing.close()
        self.transaction = None
        self._owner.remove_channel(self)

    def discard(self) -> None:
        self._release()
        self._end()
        while self._held:
            self._take_held()
