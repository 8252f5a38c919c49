"""Well-formed AMQP methods and HTTP requests, with odd values under the names that mean something.

Mutated bytes seldom get past a parser. These do, and reach the code that acts on the values.
"""

import struct
from urllib.parse import quote

import msgpack
from pamqp import commands

from amqp_server.broker.arguments import ARGUMENTS
from amqp_server.management.api.app import ENDPOINTS
from amqp_server.wire.properties import NAMES
from support.raw import BODY, HEADER, METHOD, frame, long_string, short_string

_QUEUES = ["q", "r", "d"]
_EXCHANGES = ["e", "f", "amq.topic", "amq.headers", "amq.fanout"]
_TYPES = ["direct", "topic", "headers", "fanout", "x-consistent-hash", "x-delayed-message"]
_ODD_TEXT = ["", " ", "a\nb", "\0", "é" * 127, "x" * 255, "%s{0}", "²", "٣", "9" * 255, "-1", "#.*"]
_ODD_TEXT += ["(", "(?au)", "a{99999999999}", "[[:x:]]", "amq.rabbitmq.reply-to", "1", "30", "a.b"]
_WORDS = [*_QUEUES, *_EXCHANGES, *_TYPES, "quorum", "all", "any", "reject-publish", "at-least-once"]
_WORDS += ["reject-publish-dlx", "message_id", "timestamp", "exactly", "nodes", "base64", "guest"]
_NUMBERS = [0, 1, 1, 2, 3, 30, -1, 255, 256, 1 << 31, 315_360_000_000, (1 << 63) - 1, -(1 << 63)]
_KEYS = [*ARGUMENTS, "x-queue-type", "x-match", "x-delayed-type", "alternate-exchange", "a", ""]
_KEYS += ["hash-header", "hash-property", "x-client-id", "x-topic", "x-exchange", "x-priority"]
_HEADERS = ["CC", "BCC", "x-death", "x-delay", "x-delivery-count", "x-first-death-queue", "a", ""]
_USEFUL = [
    {"x-dead-letter-exchange": "amq.fanout", "x-max-length": 1, "x-max-priority": 2},
    {"x-dead-letter-exchange": "e", "x-message-ttl": 3},
    {"x-queue-type": "quorum", "x-delivery-limit": 1, "x-dead-letter-exchange": "amq.topic"},
    {"x-delayed-retry-type": "all", "x-delayed-retry-min": 2},
    {"x-delayed-type": "topic"},
    {"x-client-id": "me", "x-topic": "#"},
    {"hash-header": "a"},
    {},
]
_ODD_FIELDS = [b"V", b"t\2", b"D\xff\xff\xff\xff\xff", b"T" + b"\xff" * 8, b"L" + b"\xff" * 8]
_ODD_FIELDS += [b"d" + struct.pack(">d", float(each)) for each in ("nan", "inf", "1e308", "0.5")]
_ODD_FIELDS += [tag + long_string(b"\xff\xfe" * size) for tag in (b"S", b"x") for size in (1, 127)]
_METHODS = [
    method
    for method in commands.INDEX_MAPPING.values()
    if not method.name.endswith("Ok") and not method.name.startswith(("Connection", "Channel"))
]
_WEIGHTS = {"Basic.Publish": 12, "Queue.Declare": 4, "Queue.Bind": 4, "Exchange.Declare": 3}
_WEIGHTS |= {"Basic.Get": 4, "Basic.Consume": 2, "Basic.Deliver": 0.1, "Basic.Return": 0.1}


def _text(random, usual=_WORDS):
    return random.choice(usual if random.random() < 0.85 else _ODD_TEXT)


def _field(random, depth=0):
    match random.randrange(7 if depth < 2 else 5):
        case 0 | 1:
            return _plain_field(_text(random))
        case 2 | 3:
            return _plain_field(random.choice(_NUMBERS))
        case 4:
            return random.choice(_ODD_FIELDS)
        case 5:
            return b"A" + long_string(_field(random, depth + 1) + _field(random, depth + 1))
    field = _field(random, depth + 1)
    for _ in range(random.choice([1, 1, 61, 62, 63])):
        field = b"F" + long_string(random.choice([b"\1a", b"\1\xff"]) + field)
    return field


def _plain_field(value):
    if isinstance(value, str):
        return b"S" + long_string(value.encode())
    return b"l" + value.to_bytes(8, signed=True)


def _table(random, keys, start):
    fields = {key: _plain_field(value) for key, value in start.items()}
    for _ in range(random.choice([0, 0, 1, 1, 2])):
        fields[random.choice([*keys, *list(start) * 10])] = _field(random)
    return long_string(b"".join(short_string(key.encode()) + it for key, it in fields.items()))


def _argument(random, name, kind):
    if kind == "table":
        return _table(random, _KEYS, random.choice(_USEFUL))
    if kind == "shortstr":
        usual = {"queue": _QUEUES, "routing_key": [*_QUEUES, "1"], "exchange_type": _TYPES}
        return short_string(_text(random, usual.get(name, [*_EXCHANGES, ""])).encode())
    size = {"short": 2, "long": 4, "longlong": 8}[kind]
    return random.choice([0, 0, 0, 1, 1, 2, (1 << 8 * size) - 1]).to_bytes(size)


def _content(random, channel):
    flags, properties = 0, b""
    for at, name in enumerate(NAMES):
        if random.random() < {"headers": 0.7, "delivery_mode": 0.7, "user_id": 0.02}.get(name, 0.1):
            flags |= 0x8000 >> at
            if name == "headers":
                properties += _table(random, _HEADERS, random.choice([{}, {"x-delay": 2}]))
            elif name in ("delivery_mode", "priority", "timestamp"):
                properties += bytes([random.choice([2, 2, 255])] * (8 if "time" in name else 1))
            else:
                text = _text(random, ["0", "3"]).encode()
                properties += short_string(random.choice([text, text, text, b"\xff"]))
    header = struct.pack(">HHQH", 60, 0, 1, flags) + properties
    return frame(HEADER, channel, header) + frame(BODY, channel, b"x")


def odd_method(random, channel):
    """The frames of one method."""
    (method,) = random.choices(_METHODS, [_WEIGHTS.get(each.name, 1) for each in _METHODS])
    payload, bit = bytearray(method.index.to_bytes(4)), 0
    for name in method.attributes():
        if (kind := method.amqp_type(name)) == "bit":
            payload += b"" if bit else b"\0"
            payload[-1] |= (random.random() < (0.7 if name == "durable" else 0.15)) << bit
        else:
            payload += _argument(random, name, kind)
        bit = bit + 1 if kind == "bit" else 0
    content = _content(random, channel) if method is commands.Basic.Publish else b""
    return frame(METHOD, channel, bytes(payload)) + content


def _json(random, depth=0):
    match random.randrange(8 if depth < 2 else 6):
        case 0 | 1:
            return _text(random)
        case 2 | 3:
            return random.choice(_NUMBERS)
        case 4 | 5:
            return random.choice([None, True, 0.5, 1e308, 1 << 64, "é" * 200, "\udcff", *_ODD_TEXT])
        case 6:
            return [_json(random, depth + 1) for _ in range(random.randrange(4))]
    value = _json(random, depth + 1)
    for _ in range(random.choice([1, 1, 1, 62, 70, 400])):
        value = {_text(random, _KEYS): value}
    return value


def _good_body(random):
    """One that most endpoints accept."""
    arguments = dict(random.choice(_USEFUL))
    mirrors = {"ha-mode": random.choice(["all", "exactly"]), "ha-params": 2, "ha-other": 0}
    body = dict.fromkeys(["configure", "write", "read", "pattern"], ".*")
    body |= dict.fromkeys(["description", "tags", "password_hash", "payload"], "")
    return body | {
        "type": random.choice([*_TYPES, *[None] * 6]),
        "durable": True,
        "arguments": arguments,
        "definition": {key.removeprefix("x-"): it for key, it in arguments.items()} or mirrors,
        "properties": {"headers": {"x-delay": 1, "CC": ["q"]}, random.choice(NAMES): None},
        "headers": {"a": None},
        "routing_key": random.choice([*_QUEUES, "1"]),
        "exchange": "e",
        "to": random.choice(_QUEUES),
        "users": ["u"],
        "count": 1,
        "value": 1000,
        "cursor": [],
        "ackmode": random.choice(["ack_requeue_true", "reject_requeue_false"]),
        **dict.fromkeys(["limit", "priority", "apply-to", "truncate", "metadata", "encoding"]),
        **dict.fromkeys(["default_queue_type", "hashing_algorithm", "payload_encoding"]),
    }


def _packed_messages(random):
    header = _content(random, 1)[7:-10]
    parts = [_text(random).encode(), _text(random).encode() * random.choice([1, 2]), header, b"x"]
    parts[random.randrange(4)] = random.choice([*parts, b"\xff", b"", None, {"a": 1}])
    return msgpack.packb([parts])


_IN_PATHS = {"queue": _QUEUES, "exchange": _EXCHANGES, "source": _EXCHANGES, "user": ["u"]}
_IN_PATHS |= {"vhost": ["/"], "limit": ["max-queues", "max-connections", "max-channels"]}
_IN_QUERIES = ["columns", "count", "name", "offset", "page", "page_size", "pattern", "sort"]
_IN_QUERIES += ["state", "truncate", "use_regex", "routing_key", "headers", "if-empty"]
_REQUESTS = [
    (endpoint.method, path)
    for endpoint in ENDPOINTS
    for path in endpoint.paths
    for _ in range({"GET": 1, "DELETE": 1}.get(endpoint.method, 8))
    if not path.endswith(("/tail", "/drain"))  # the one never ends, and the other takes its time
    and (endpoint.method, path) != ("DELETE", "/api/vhosts/{vhost}")
]


class _Names:
    def __init__(self, random):
        self._random = random

    def __getitem__(self, kind):
        name = _text(self._random, _IN_PATHS.get(kind, _QUEUES))
        return quote(name * self._random.choice([*[1] * 30, 300]), safe="")[:4000]


def odd_request(random):
    """A verb, a path with its query, and a body, which is JSON's value unless it is bytes."""
    verb, path = random.choice(_REQUESTS)
    query = [f"{key}={quote(_text(random))}" for key in random.sample(_IN_QUERIES, 2)]
    body = _good_body(random)
    for _ in range(random.choice([0, 1, 1, 3])):
        holder = random.choice([body, *(it for it in body.values() if it and isinstance(it, dict))])
        holder[random.choice(list(holder))] = _json(random)
    url = f"{path.format_map(_Names(random))}?{'&'.join(query[: random.randrange(3)])}"
    return verb, url, _packed_messages(random) if path.endswith("/contents") else body
