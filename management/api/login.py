"""Log the caller in, and refuse requests that a web page or a proxy could have made in their name.

Any web page can make a browser send requests to this machine, and everyone knows guest's password.
So no request may come from another origin. A request as guest must also not come through a proxy,
and must be addressed to a host name that a stranger can't point here (DNS rebinding). Other users
have secret passwords, so they may use any host name and any proxy.
"""

import base64
import ipaddress
import socket
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import Request

from amqp_server.broker.auth.users import GUEST, User
from amqp_server.management.api.errors import Refusal, not_authorised
from amqp_server.server.node import Node

_FORWARDING = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip")


def _is_from_another_site(headers: Headers) -> bool:
    site, origin = headers.get("sec-fetch-site"), headers.get("origin")
    if site is not None:  # the browser's own verdict, which holds whatever a proxy rewrites
        return site not in ("same-origin", "none")
    hosts = headers.get("host"), headers.get("x-forwarded-host")
    return origin is not None and origin.partition("://")[2] not in hosts


def _names_this_machine(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        if name not in ("localhost", socket.gethostname().lower()):
            ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _credentials(headers: Headers, guest_by_default: bool) -> tuple[str, bytes]:
    if guest_by_default and "authorization" not in headers:
        return GUEST, GUEST.encode()
    scheme, _, encoded = headers.get("authorization", "").partition(" ")
    try:
        name, _, password = base64.b64decode(encoded).partition(b":")
        if scheme.lower() == "basic":
            return name.decode(), password
    except ValueError:
        pass
    raise not_authorised("log in with HTTP basic authentication")


async def log_in(node: Node, request: Request, guest_by_default: bool) -> User:
    headers = request.headers
    if _is_from_another_site(headers):
        raise Refusal(403, "forbidden", "requests from other sites' pages are refused")
    name, password = _credentials(headers, guest_by_default)
    if name == GUEST:
        is_relayed = any(header in headers for header in _FORWARDING)
        if is_relayed or not _names_this_machine(headers.get("host", "localhost")):
            raise not_authorised("guest can only log in at localhost, with no proxy; add a user")
    assert request.client is not None
    user = await node.authenticate(name, password, request.client.host)
    if user is None:
        raise not_authorised("Login failed")
    return user
