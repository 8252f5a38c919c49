"""Which protocol each kind of listener speaks. No other module names a protocol's classes."""

from collections.abc import Callable

from amqp_server.broker.auth.logins import Logins
from amqp_server.broker.broker import Broker
from amqp_server.frontends.amqp091.connection import Connection
from amqp_server.frontends.base import ClientConnection
from amqp_server.frontends.client_info import ClientInfo

# The number is the heartbeat interval to propose, in seconds, and the callback is `on_touch`.
NewConnection = Callable[[Broker, Logins, ClientInfo, int, Callable[[], None]], ClientConnection]

PROTOCOLS: dict[str, NewConnection] = {"amqp": Connection, "amqps": Connection}  # by scheme
