"""The views, in the order of their number keys."""

from amqp_server.management.monitor.views.base import View
from amqp_server.management.monitor.views.connections import Connections
from amqp_server.management.monitor.views.exchanges import Exchanges
from amqp_server.management.monitor.views.nodes import Nodes
from amqp_server.management.monitor.views.overview import Overview
from amqp_server.management.monitor.views.policies import Policies
from amqp_server.management.monitor.views.queues import Queues
from amqp_server.management.monitor.views.subscriptions import Subscriptions
from amqp_server.management.monitor.views.unroutable import Unroutable

VIEWS: tuple[View, ...] = (
    Overview(),
    Queues(),
    Subscriptions(),
    Exchanges(),
    Connections(),
    Policies(),
    Nodes(),
    Unroutable(),
)
