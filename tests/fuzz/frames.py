"""Whatever a client sends, the broker has no internal error and keeps nothing of that client's.

An input that starts with `A` is a connection's bytes. Any other is pieces of type, channel and
payload, which are framed here and sent after a login, so that mutations get past the framing.
"""

from fuzz.bench import Bench
from pika import spec

from amqp_server.broker.auth.logins import Logins
from amqp_server.frontends.amqp091.connection import Connection
from amqp_server.frontends.client_info import ClientInfo
from support.raw import BODY, HEADER, METHOD, PROTOCOL_HEADER, frame, method_frame, method_payload

SEPARATOR = b"\xfe\xfd"
LOGIN = PROTOCOL_HEADER + b"".join(
    method_frame(method, channel)
    for method, channel in [
        (spec.Connection.StartOk({"capabilities": {}}, "PLAIN", "\0guest\0guest", "en_US"), 0),
        (spec.Connection.TuneOk(0, 4096, 0), 0),
        (spec.Connection.Open("/"), 0),
        (spec.Channel.Open(), 1),
    ]
)


def framed(data):
    pieces = [piece for piece in data.split(SEPARATOR) if len(piece) >= 2]
    return [frame(piece[0], piece[1], piece[2:]) for piece in pieces]


def connect(bench):
    logins = Logins(bench.broker.users, lambda _, done: done(False))  # no slow hash can match
    return Connection(bench.broker, logins, ClientInfo("127.0.0.1", 1, "::1", 2), 0, lambda: None)


def converse(bench, chunks):
    connection = connect(bench)
    for chunk in chunks:
        connection.receive(chunk)
        bench.settle()
    connection.abort("the input has ended")
    bench.settle()
    return connection


def check(data):
    bench = Bench()
    chunks = [data[:99], data[99:]] if data.startswith(b"A") else [LOGIN, *framed(data)]
    connection = converse(bench, chunks)
    flow = connection.flow
    assert (flow.held_bytes, flow.unfinished_bytes, connection.channels) == (0, 0, {})
    queues = bench.broker.vhosts["/"].queues
    assert not any(queue.local.backlog.out or queue.consumers.all for queue in queues.values())
    durable = {name for name, queue in queues.items() if queue.durable}
    assert set(bench.restarted().broker.vhosts["/"].queues) == durable
    bench.broker.delete_vhost(bench.broker.vhosts["/"])
    assert bench.broker.quota.used_bytes == 0


def pieces(*steps):
    """Each step is a method, or a message's exchange, key, body and properties."""
    found = []
    for step in steps:
        if isinstance(step, tuple):
            exchange, key, body, properties = step
            header = b"\0\x3c\0\0" + len(body).to_bytes(8)
            found += [
                (METHOD, method_payload(spec.Basic.Publish(0, exchange, key, True))),
                (HEADER, header + b"".join(spec.BasicProperties(**properties).encode())),
                (BODY, body[:2]),
                (BODY, body[2:]),
            ]
        else:
            found.append((METHOD, method_payload(step)))
    return SEPARATOR.join(bytes([kind, 1]) + payload for kind, payload in found)


_RICH = {"delivery_mode": 2, "priority": 1, "expiration": "30", "user_id": "guest"}
_HEADERS = {"headers": {"CC": ["d"], "BCC": ["q"], "a": {"b": [1, None, True]}, "x-death": []}}
_LIMITS = {"x-max-length": 2, "x-message-ttl": 90, "x-dead-letter-exchange": "amq.fanout"}
_TRAFFIC = [
    spec.Queue.Declare(queue="d", durable=True),
    spec.Queue.Bind(0, "d", "amq.fanout"),
    ("", "q", b"first", _RICH),
    ("", "q", b"second", _HEADERS),
    spec.Basic.Get(queue="q"),
    spec.Basic.Qos(prefetch_count=1),
    spec.Basic.Consume(0, "q", "t", arguments={"x-priority": 1}),
    spec.Basic.Nack(1, requeue=True),
    spec.Basic.Reject(2, requeue=False),
    spec.Basic.Ack(0, True),
]
_QUEUE = spec.Queue.Declare(queue="q", durable=True, arguments=_LIMITS | {"x-max-priority": 2})
_QUORUM = {"x-queue-type": "quorum", "x-delivery-limit": 1, "x-single-active-consumer": True}
_CONVERSATIONS = [
    pieces(_QUEUE, spec.Confirm.Select(), *_TRAFFIC, spec.Basic.Recover(True)),
    pieces(
        _QUEUE, spec.Tx.Select(), *_TRAFFIC[:4], spec.Tx.Commit(), *_TRAFFIC[4:], spec.Tx.Rollback()
    ),
    pieces(
        spec.Queue.Declare(queue="q", durable=True, arguments=_LIMITS | _QUORUM),
        *_TRAFFIC,
        spec.Basic.Cancel("t"),
        spec.Queue.Purge(queue="q"),
        spec.Queue.Delete(queue="q"),
        spec.Channel.Close(200, "", 0, 0),
    ),
    pieces(
        spec.Exchange.Declare(0, "h", "headers", arguments={"alternate-exchange": "amq.topic"}),
        spec.Exchange.Declare(0, "c", "x-consistent-hash", arguments={"hash-header": "a"}),
        spec.Queue.Declare(queue="", exclusive=True),
        spec.Queue.Bind(0, "", "c", "2"),
        spec.Exchange.Bind(0, "c", "h", arguments={"x-match": "any", "a": None}),
        spec.Basic.Consume(0, "news", arguments={"x-client-id": "me", "x-topic": "a.#.*"}),
        spec.Basic.Consume(0, "amq.rabbitmq.reply-to", no_ack=True),
        ("h", "a.b", b"routed", _HEADERS | {"reply_to": "amq.rabbitmq.reply-to"}),
        ("h", "a.b", b"alternate", {}),
        spec.Exchange.Delete(0, "c"),
    ),
]
SEEDS = [*_CONVERSATIONS, LOGIN + b"".join(framed(_CONVERSATIONS[0]))]
