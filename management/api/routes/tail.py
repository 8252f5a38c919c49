"""Stream an exchange's traffic: a JSON object a line, for as long as the client reads."""

import secrets
from collections.abc import AsyncIterator

import trio
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from amqp_server.broker.inspect.tap import Sighting, Tap
from amqp_server.management.api.call import Call, Role, Routes
from amqp_server.management.api.errors import Refusal, from_amqp
from amqp_server.management.api.peers import ask_others, shared
from amqp_server.management.api.responses import encode, paced
from amqp_server.management.api.routes.peek import LONGEST_CHARACTER_BYTES, preview, truncation
from amqp_server.management.definitions.fields import Json
from amqp_server.runtime.scheduler import Timer
from amqp_server.wire.errors import AmqpError, access_refused

routes = Routes()

_MAX_TAILS = 16  # each holds one of the API's connections
_MAX_BODY_BYTES = 1024 * 1024
_PAUSE_S = 0.05
_KEEPALIVE_S = 2
_ABANDONED_MS = 8000

_taps_for_peers: dict[str, tuple[Tap, Timer]] = {}


def _view(sighting: Sighting, max_bytes: int) -> Json:
    destinations = sighting.destinations
    return preview(sighting.message, max_bytes) | {
        "event": "message",
        "payload_bytes": sighting.body_bytes,
        "sender": sighting.sender,
        "queues": [each.name for each in destinations if each.kind == "queue"],
        "delayed": any(each.kind == "delay" for each in destinations),
        "destinations": sighting.destination_count,
    }


def _line(event: Json) -> str:
    return encode(event) + "\n"


async def _news(tap: Tap, max_bytes: int) -> str:
    seen, dropped = tap.take()
    lines = await paced(seen, lambda each: _line(_view(each, max_bytes)))
    return "".join([*lines, _line({"event": "dropped", "count": dropped})] if dropped else lines)


def _new_tap(call: Call) -> Tap:
    pattern = call.query.short("pattern", "#").encode()
    keep_bytes = truncation(call, _MAX_BODY_BYTES) + LONGEST_CHARACTER_BYTES
    tap = Tap(call.session(), call.exchange(), pattern, keep_bytes)
    tap.check()
    return tap


@shared("tailing news_for_peer")
async def _news_for_peer(call: Call, token: str) -> str:
    """What has passed through the exchange here, for a tail that another node serves.

    The first request with a token installs a tap. It is removed when the requests stop.
    """
    if token not in _taps_for_peers:
        tap, taps = _new_tap(call), call.vhost().routing.taps

        def remove() -> None:
            taps.remove(tap.see)
            del _taps_for_peers[token]

        taps.append(tap.see)
        _taps_for_peers[token] = tap, Timer(call.broker.scheduler, remove, real_time=True)
    tap, timer = _taps_for_peers[token]
    call.node.now(lambda: timer.set_after(_ABANDONED_MS))
    return await _news(tap, truncation(call))


async def _events(call: Call, tap: Tap) -> AsyncIterator[str]:
    token = secrets.token_hex(8)
    await ask_others(call, _news_for_peer, token)
    yield _line({"event": "started"})
    quiet_since = trio.current_time()
    while True:
        await trio.sleep(_PAUSE_S)
        try:
            tap.check()
            if not Role.MANAGEMENT.includes(call.user):
                raise access_refused(f"user '{call.user.name}' may no longer use the HTTP API")
        except AmqpError as error:
            refusal = from_amqp(error)
            yield _line({"event": "ended", "status": refusal.status, **refusal.body})
            return
        far = await ask_others(call, _news_for_peer, token)
        lines = "".join([await _news(tap, truncation(call)), *far.values()])
        if lines or trio.current_time() > quiet_since + _KEEPALIVE_S:
            yield lines or "\n"
            quiet_since = trio.current_time()


class _Tail(StreamingResponse):
    """A response that installs its tap when sending starts, and removes it when sending ends."""

    def __init__(self, call: Call, tap: Tap) -> None:
        super().__init__(_events(call, tap), media_type="application/x-ndjson")
        self._taps, self._see = call.vhost().routing.taps, tap.see

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._taps.append(self._see)
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._taps.remove(self._see)


@routes.get("exchanges/{vhost}/{exchange}/tail")
def tail(call: Call) -> Response:
    tap = _new_tap(call)
    if sum(len(vhost.routing.taps) for vhost in call.broker.vhosts.values()) >= _MAX_TAILS:
        raise Refusal(503, "busy", f"{_MAX_TAILS} tails are running, which is the limit")
    return _Tail(call, tap)
