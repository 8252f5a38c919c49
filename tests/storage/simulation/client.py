"""A client that does random things in real frames, and keeps a ledger of the answers."""

import struct
from collections import deque
from functools import partial

from pika import BasicProperties, spec
from storage.simulation.ledger import Entry, Transaction, body_of, key_of, require

from support import raw

CONFIRMING, TRANSACTING, CONSUMING, DECLARING, CLOSING = CHANNELS = range(1, 6)


def _dead_letters_to(queue):
    return {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue}


QUEUES = {
    "plain": {},
    "copy": {},
    "slow": {},  # seldom read, so that it leaves sparse page files behind
    "ranked": {"x-max-priority": 2},
    "source": _dead_letters_to("dead") | {"x-max-length": 6},
    "quorum": _dead_letters_to("buried")
    | {
        "x-queue-type": "quorum",
        "x-delivery-limit": 1,
        "x-dead-letter-strategy": "at-least-once",
        "x-overflow": "reject-publish",
    },
    "retried": {
        "x-delayed-retry-type": "all",
        "x-delayed-retry-min": 50,
        "x-delayed-retry-max": 400,
    },
    "expiring": _dead_letters_to("expired"),
    "late": {},  # behind a delayed exchange
    "dead": {},
    "buried": {},
    "expired": {},
}
ROUTES = {"both": ["plain", "copy"]} | {name: [name] for name in list(QUEUES)[2:9]}
SMALL_SIZES = [*[0, 40, 300, 1500] * 10, 20_000]  # the last is over the whole memory budget
LARGE_SIZES = [40, 1500, 2_100_000]  # two of those fill one answer of `due_messages`
_FRAME_BYTES = 131_072


class Client:
    def __init__(self, ledger, random, numbers):
        self.ledger, self.random, self.numbers = ledger, random, numbers
        self.unsent = raw.PROTOCOL_HEADER
        self._awaited = {channel: deque() for channel in [0, *CHANNELS]}
        self._held = {TRANSACTING: [], CONSUMING: []}  # delivery tag, queue, key
        self._unconfirmed = deque()  # publish tag, keys
        self._published = 0
        self._content, self._body, self._body_bytes = None, b"", 0
        self._awaited[0].append(None)
        self._call(0, spec.Connection.StartOk({}, "PLAIN", "\0guest\0guest", "en_US"))
        self._send(0, spec.Connection.TuneOk(100, _FRAME_BYTES, 0))
        self._call(0, spec.Connection.Open("/"))
        self._set_up()

    def _set_up(self):
        for channel in CHANNELS:
            self._call(channel, spec.Channel.Open())
        self._call(CONFIRMING, spec.Confirm.Select())
        self._call(TRANSACTING, spec.Tx.Select())
        delayed = {"type": "x-delayed-message", "arguments": {"x-delayed-type": "direct"}}
        self._call(DECLARING, spec.Exchange.Declare(exchange="routes", durable=True, **delayed))
        for name, arguments in QUEUES.items():
            self._declare(name, arguments)
        for key, names in ROUTES.items():
            for name in names:
                self._call(DECLARING, spec.Queue.Bind(0, name, "routes", key))

    def is_waiting(self):
        return any(self._awaited.values())

    def _send(self, channel, method):
        self.unsent += raw.method_frame(method, channel)

    def _call(self, channel, method, then=None):
        self._send(channel, method)
        self._awaited[channel].append(then)

    # What it does

    def act(self):
        actions = {
            self._publish_confirmed: 5,
            self._get: 9,
            self._settle: 10,
            self._transact: 1,
            self._publish_and_close: 0.5,
            self._declare_or_delete: 0.4,
        }
        self.random.choices(list(actions), actions.values())[0]()

    def cause_a_death(self):
        """The message dies in the turn in which it arrives."""
        self._publish_confirmed(route="source", expiration="0")

    def publish_large_burst(self):
        """Messages that fall due together and out of order, more than one answer holds."""
        route = self.random.choice(["late", "expiring"])
        for _ in range(18):
            self._publish_confirmed(route=route, sizes=LARGE_SIZES)

    def _publish(
        self, channel, may_be_transient=False, route=None, expiration=None, sizes=SMALL_SIZES
    ):
        random, number = self.random, next(self.numbers)
        route = route or random.choices(list(ROUTES), [3, 1, 2, 3, 2, 1, 1, 2])[0]
        wait_ms = random.randrange(1, 600)
        lifetimes = {"source": random.choice([None, "5", "300"]), "expiring": str(wait_ms)}
        is_persistent = not may_be_transient or route == "quorum" or random.random() < 0.8
        properties = BasicProperties(
            message_id=str(number),
            headers={"x-delay": wait_ms} if route == "late" else None,
            delivery_mode=2 if is_persistent else 1,
            priority=random.randrange(3) if route == "ranked" else 0,
            expiration=expiration or lifetimes.get(route),
        )
        body = body_of(number, random.choice(sizes))
        header = struct.pack(">HHQ", 60, 0, len(body)) + b"".join(properties.encode())
        self._send(channel, spec.Basic.Publish(exchange="routes", routing_key=route))
        self.unsent += raw.frame(raw.HEADER, channel, header)
        for at in range(0, len(body), _FRAME_BYTES - 8):
            self.unsent += raw.frame(raw.BODY, channel, body[at : at + _FRAME_BYTES - 8])
        for name in ROUTES[route]:
            entry = Entry(body, header, channel, properties.priority, is_persistent)
            entry.expires = properties.expiration is not None
            self.ledger.entries[name, number] = entry
        return [(name, number) for name in ROUTES[route]]

    def _publish_confirmed(self, **choices):
        self._published += 1
        self._unconfirmed.append((self._published, self._publish(CONFIRMING, True, **choices)))

    def _publish_and_close(self):
        if not self._awaited[CLOSING]:
            self._call(CLOSING, spec.Channel.Close(200, "", 0, 0), self._on_closed(CLOSING))

    def _on_closed(self, channel):
        keys = self._publish(channel)

        def confirm_and_reopen():
            self._confirm(keys)
            self._call(channel, spec.Channel.Open())

        return confirm_and_reopen

    def _get(self):
        channel = self.random.choice([TRANSACTING, CONSUMING, CONSUMING])
        (name,) = self.random.choices(list(QUEUES), [4, 4, 0.3, 3, 2, 3, 2, 0.5, 1, 3, 2, 1])
        self._call(channel, spec.Basic.Get(queue=name), name)

    def _take_held(self, channel):
        held = self._held[channel]
        return held.pop(self.random.randrange(len(held)))

    def _settle(self):
        if not self._held[CONSUMING]:
            return
        tag, queue, key = self._take_held(CONSUMING)
        choice = self.random.random()
        if choice < (0.6 if queue == "retried" else 0.15):
            self._send(CONSUMING, spec.Basic.Reject(tag, requeue=True))
        elif choice < 0.7 and queue in ("source", "quorum"):
            self._send(CONSUMING, spec.Basic.Reject(tag, requeue=False))
        else:
            self._acknowledge(CONSUMING, tag, key)

    def _acknowledge(self, channel, tag, key):
        self._send(channel, spec.Basic.Ack(tag))
        self.ledger.entries[key].is_released = True

    def _transact(self):
        transaction = Transaction()
        for _ in range(self.random.randrange(1, 4)):
            transaction.published += self._publish(TRANSACTING)
        while self._held[TRANSACTING]:
            tag, _, key = self._take_held(TRANSACTING)
            self._acknowledge(TRANSACTING, tag, key)
            transaction.acknowledged.append(key)
        self.ledger.transactions.append(transaction)
        self._call(TRANSACTING, spec.Tx.Commit(), partial(self._on_committed, transaction))

    def _declare_or_delete(self):
        name, queues = f"extra-{self.random.randrange(3)}", self.ledger.queues
        if self._awaited[DECLARING]:
            return
        if queues.pop(name, False):
            deleted = partial(queues.__setitem__, name, False)
            self._call(DECLARING, spec.Queue.Delete(queue=name), deleted)
        else:
            self._declare(name, {})

    def _declare(self, name, arguments):
        declare = spec.Queue.Declare(queue=name, durable=True, arguments=arguments)
        self._call(DECLARING, declare, partial(self.ledger.queues.__setitem__, name, True))

    # What it hears

    def receive(self, data):
        at = 0
        while at < len(data):
            kind, channel, size_bytes = struct.unpack_from(">BHI", data, at)
            payload, at = data[at + 7 : at + 7 + size_bytes], at + 8 + size_bytes
            if kind == raw.METHOD:
                method = spec.methods[int.from_bytes(payload[:4])]()
                self._on_method(channel, method.decode(payload, 4))
            elif kind == raw.HEADER:
                self._body, self._body_bytes = b"", int.from_bytes(payload[4:12])
            elif kind == raw.BODY:
                self._body += payload
                if len(self._body) == self._body_bytes:
                    self._on_delivery(channel, *self._content, self._body)

    def _on_method(self, channel, method):
        assert not isinstance(method, spec.Channel.Close | spec.Connection.Close), method
        if isinstance(method, spec.Basic.Ack):
            while self._unconfirmed and self._unconfirmed[0][0] <= method.delivery_tag:
                self._confirm(self._unconfirmed.popleft()[1])
            return
        then = self._awaited[channel].popleft()
        if isinstance(method, spec.Basic.GetOk):
            self._content = method.delivery_tag, then
        elif callable(then):
            then()

    def _on_delivery(self, channel, tag, queue, body):
        key = key_of(queue, body)
        entry = self.ledger.entries.get(key)
        require(entry and entry.body == body, f"changed: {key}")
        entry.delivered_from.add(queue)
        self._held[channel].append((tag, queue, key))

    def _confirm(self, keys):
        for key in keys:
            self.ledger.entries[key].is_confirmed = True

    def _on_committed(self, transaction):
        self._confirm(transaction.published)
        for key in transaction.acknowledged:
            self.ledger.entries[key].is_gone = True
        self.ledger.transactions.remove(transaction)
