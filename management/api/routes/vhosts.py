"""Virtual hosts and their limits."""

from collections.abc import Callable

from starlette.responses import Response

from amqp_server.broker.auth.users import FULL_ACCESS, VHOST_LIMITS
from amqp_server.broker.vhost import VirtualHost
from amqp_server.management.api.call import Call, Role, Routes, stored
from amqp_server.management.api.peers import gather, shared, summed
from amqp_server.management.api.responses import listing
from amqp_server.management.api.views import running_nodes, statistics
from amqp_server.management.definitions.export import parameters_json, vhost_json
from amqp_server.management.definitions.fields import Json
from amqp_server.management.definitions.parse import read_limits, read_vhost

routes = Routes()


@shared("vhosts figures")
async def _figures(call: Call, _: None) -> Json:
    return {it.name: statistics(await call.rates.measure_vhost(it)) for it in call.vhosts()}


async def _describer(call: Call) -> Callable[[VirtualHost], Json]:
    figures, nodes = summed(await gather(call, _figures)), running_nodes(call)
    states = {name: "running" if is_running else "nodedown" for name, is_running in nodes.items()}
    state = {"tracing": False, "cluster_state": states}
    return lambda vhost: vhost_json(vhost) | state | figures.get(vhost.name, {})


@routes.get("vhosts")
async def list_vhosts(call: Call) -> Response:
    return await listing(call, call.vhosts(), await _describer(call))


@routes.get("vhosts/{vhost}")
async def get_vhost(call: Call) -> Json:
    vhost = call.vhost()
    return (await _describer(call))(vhost)


@routes.put("vhosts/{vhost}", role=Role.ADMINISTRATOR)
def put_vhost(call: Call) -> Response:
    """Create or update a virtual host. Its creator gets full permissions in it."""
    settings = read_vhost(call.body(name=call.path["vhost"]), call.broker)
    existed = settings.name in call.broker.vhosts
    settings.apply(call.broker)
    if not existed:
        call.broker.users.set_permissions(call.user, settings.name, FULL_ACCESS)
    return stored(existed)


@routes.delete("vhosts/{vhost}", role=Role.ADMINISTRATOR)
def delete_vhost(call: Call) -> None:
    call.broker.delete_vhost(call.vhost())


@routes.get("vhost-limits", "vhost-limits/{vhost}")
def list_limits(call: Call) -> list[Json]:
    return [{"vhost": vhost.name, "value": vhost.limits} for vhost in call.vhosts() if vhost.limits]


@routes.put("vhost-limits/{vhost}/{limit}", role=Role.ADMINISTRATOR)
def put_limit(call: Call) -> None:
    vhost, limit = call.vhost(), {call.path["limit"]: call.body().number("value")}
    vhost.limits = vhost.limits | read_limits(limit, VHOST_LIMITS)
    vhost.save()


@routes.delete("vhost-limits/{vhost}/{limit}", role=Role.ADMINISTRATOR)
def delete_limit(call: Call) -> None:
    vhost = call.vhost()
    vhost.limits = {name: n for name, n in vhost.limits.items() if name != call.path["limit"]}
    vhost.save()


@routes.get("parameters", role=Role.ADMINISTRATOR)
def list_parameters(call: Call) -> list[Json]:
    return parameters_json(call.vhosts())
